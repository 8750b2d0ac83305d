"""Save an altered copy of a model, to see what a regression check makes of it.

python examples/altered_copy.py MODEL FOLDER --zero-head=L10H19
python examples/altered_copy.py MODEL FOLDER --bits=4
"""

import argparse

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from gps_metrics import CircuitError, Head, Model, load_model, parse_site

GROUP = 64


def as_stored(source: str) -> Model:
    """In the checkpoint's own precision, so that the copy differs only where it is altered."""
    name, _, revision = source.partition("@")
    try:
        stored = AutoConfig.from_pretrained(name, revision=revision or None).dtype
    except (OSError, ValueError):  # load_model says better what is wrong, or finds an adapter
        stored = None
    return load_model(source, dtype=stored if stored == torch.bfloat16 else "float32", device="cpu")


def zero_heads(model: Model, names: list[str]) -> Model:
    """The model with those heads' weights at zero: they then write nothing, at any token."""
    heads = list(map(parse_site, names))
    for head in heads:
        if not isinstance(head, Head) or head not in model.heads:
            raise CircuitError(
                f"{head} is not a head of {model.source}. Choose one up to {model.heads[-1]}."
            )
    all_zeros = as_stored(f"{model.source}@{model.revision}" if model.revision else model.source)
    for weight in all_zeros.module.parameters():
        weight.data = weight.new_zeros(()).expand_as(weight)  # which takes no memory
    return model.with_weights(all_zeros, heads)


def rounded(weight: Tensor, bits: int) -> Tensor:
    """Each run of `GROUP` weights in a row, rounded to the nearest of 2**bits even steps from its
    least to its greatest.
    """
    groups = []
    for group in weight.float().split(GROUP, dim=-1):
        least, greatest = group.aminmax(dim=-1, keepdim=True)
        step = ((greatest - least) / (2**bits - 1)).clamp(min=torch.finfo(torch.float32).tiny)
        groups.append(((group - least) / step).round() * step + least)
    return torch.cat(groups, dim=-1)


def round_weights(model: Model, bits: int) -> Model:
    """Round its matrices. Embeddings and norms stay, as in the usual weight-only schemes."""
    unembedding = model.module.get_output_embeddings()
    for part in model.module.modules():
        if part is not unembedding and not isinstance(part, torch.nn.Embedding):
            for weight in (each for each in part.parameters(recurse=False) if each.ndim > 1):
                by_output = weight.T if isinstance(part, Conv1D) else weight
                by_output.copy_(rounded(by_output, bits))
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hugging Face id or a folder")
    parser.add_argument("folder", help="where the copy goes")
    parser.add_argument("--zero-head", metavar="HEAD", action="append", help="repeatable")
    parser.add_argument("--bits", type=int, choices=range(2, 9))
    options = parser.parse_args(arguments)
    if not (options.zero_head or options.bits):
        parser.error("nothing would change. Give --zero-head, --bits or both.")
    try:
        model = as_stored(options.model)
        with torch.no_grad():
            model = round_weights(model, options.bits) if options.bits else model
        model = zero_heads(model, options.zero_head) if options.zero_head else model
    except CircuitError as error:
        parser.error(str(error))
    model.module.save_pretrained(options.folder)
    model.tokenizer.save_pretrained(options.folder)


if __name__ == "__main__":
    main()
