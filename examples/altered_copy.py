"""Save an altered copy of a Llama-style model, to see what a regression check makes of it.

python examples/altered_copy.py MODEL FOLDER --zero-head=L10H19
python examples/altered_copy.py MODEL FOLDER --bits=4
"""

import argparse

import torch
from torch import Tensor

from gps_metrics import CircuitError, Head, Model, load_model, parse_site

GROUP = 64


def zero_head(model: Model, name: str) -> None:
    """Zero the head's columns of the attention output projection: it then writes nothing, at any
    token.
    """
    head = parse_site(name)
    if not isinstance(head, Head) or head not in model.heads:
        raise CircuitError(
            f"{name} is not a head of {model.source}. Choose one up to {model.heads[-1]}."
        )
    projection = model.module.get_decoder().layers[head.layer].self_attn.o_proj
    projection.weight.unflatten(1, (model.n_heads, -1))[:, head.head] = 0


def rounded(weight: Tensor, bits: int) -> Tensor:
    """Each run of `GROUP` weights, rounded to the nearest of 2**bits even steps from its least to
    its greatest.
    """
    groups = weight.float().reshape(-1, GROUP)
    least, greatest = groups.aminmax(dim=1, keepdim=True)
    step = ((greatest - least) / (2**bits - 1)).clamp(min=torch.finfo(torch.float32).tiny)
    return (((groups - least) / step).round() * step + least).reshape(weight.shape)


def round_weights(model: Model, bits: int) -> None:
    """Round every block's linear layers.

    Embeddings and norms stay, as in the usual weight-only schemes.
    """
    for part in model.module.get_decoder().layers.modules():
        if isinstance(part, torch.nn.Linear):
            part.weight.copy_(rounded(part.weight, bits))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hugging Face id or a folder")
    parser.add_argument("folder", help="where the copy goes, in bfloat16")
    change = parser.add_mutually_exclusive_group(required=True)
    change.add_argument("--zero-head", metavar="HEAD")
    change.add_argument("--bits", type=int, choices=range(2, 9))
    options = parser.parse_args(arguments)
    try:
        model = load_model(options.model, dtype="bfloat16", device="cpu")
        with torch.no_grad():
            if options.zero_head:
                zero_head(model, options.zero_head)
            else:
                round_weights(model, options.bits)
    except CircuitError as error:
        parser.error(str(error))
    model.module.save_pretrained(options.folder)
    model.tokenizer.save_pretrained(options.folder)


if __name__ == "__main__":
    main()
