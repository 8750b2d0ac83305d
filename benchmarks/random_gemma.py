"""Gemma-3's published shapes, and a tokenizer to go with random weights. Nothing is downloaded."""

from collections.abc import Iterable
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import Gemma3TextConfig, PreTrainedTokenizerFast

_FIELDS = (
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_size",
    "intermediate_size",
    "sliding_window",
    "query_pre_attn_scalar",
    "vocab_size",
)
TINY = "tiny"  # no Gemma's: it is for rehearsals
SHAPES = {
    TINY: (8, 8, 4, 8, 32, 8, 64, 8, 1024),
    "1b": (26, 4, 1, 256, 1152, 6912, 512, 256, 262144),
    "4b": (34, 8, 4, 256, 2560, 10240, 1024, 256, 262208),
    "12b": (48, 16, 8, 256, 3840, 15360, 1024, 256, 262208),
    "27b": (62, 32, 16, 128, 5376, 21504, 1024, 168, 262208),
}


def gemma_config(shape: str, **changes: Any) -> Gemma3TextConfig:
    """The text model of that size.

    From 4b up the checkpoints also have a vision tower, which no sweep runs.
    """
    fields: dict[str, Any] = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    if shape != "1b":
        fields["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    if shape == TINY:
        fields["initializer_range"] = 0.3  # so that its logits are of some size
    return Gemma3TextConfig(**fields | changes)


def word_tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    """A token for each word and mark of the texts.

    As in Gemma's, it holds its leading space, and BOS is added.
    """
    split = pre_tokenizers.Split(Regex(r" ?\w+| ?[^\w\s]|\s"), "isolated")
    words = sorted({word for text in texts for word, _ in split.pre_tokenize_str(text)})
    vocabulary = {
        token: number for number, token in enumerate(["<pad>", "<eos>", "<bos>", "<unk>", *words])
    }
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = split, decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", 2)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", unk_token="<unk>")
