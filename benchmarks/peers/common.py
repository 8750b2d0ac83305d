"""What the peers are given."""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gps_metrics import Head, Model, Pair
from gps_metrics.data.inputs.pairs import Side
from gps_metrics.data.sites import Site
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import position_of


class Prompts(NamedTuple):
    """The pairs as tokens."""

    items: list[EncodedPair]
    n_heads: int
    device: str

    @classmethod
    def of(cls, model: Model, pairs: Sequence[Pair]) -> "Prompts":
        return cls(model.backend.encode(pairs), model.n_heads, model.device)

    def tokens(self, side: Side) -> Tensor:
        """Padded on the right, where no real token can see it."""
        rows = [torch.tensor(item.prompt(side)) for item in self.items]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.device)

    def at(self, site: Site, side: Side) -> tuple[list[int], list[int]]:
        """Indexes the site's token in each row of `tokens`."""
        return list(range(len(self.items))), [
            item.indices(position_of(site), side)[0] for item in self.items
        ]

    def part(self, site: Site, activation: Tensor) -> Tensor:
        """A view of the site's features."""
        return (
            activation.unflatten(-1, (self.n_heads, -1))[..., site.head, :]
            if isinstance(site, Head)
            else activation
        )

    def logit_diffs(self, logits: Tensor) -> Tensor:
        """From the logits of the corrupted `tokens`."""
        rows = [
            (row[len(i.prompt("corrupted")) - 1], *answer_and_foil(i))
            for row, i in zip(logits, self.items, strict=True)
        ]
        return torch.cat([last[answer].float() - last[foil].float() for last, answer, foil in rows])


def answer_and_foil(item: EncodedPair) -> tuple[list[int], list[int]]:
    """The workloads' answers are one token each."""
    (answer,), (foil,) = item.answers_and_foils
    return list(answer), list(foil)


class Peer(Protocol):
    def __init__(self, module: Any, prompts: Prompts) -> None:
        """Loading, which is not timed."""

    def prepare(self, sites: Sequence[Site]) -> None:
        """The unpatched runs, which a sweep needs once."""

    def shifts(self, sites: Sequence[Site]) -> Tensor:
        """Patched minus unpatched logit difference, clean into corrupted: site by pair."""


def twin_of(module: Any, attention: str) -> Any:
    twin = copy.deepcopy(module, {id(t): t for t in chain(module.parameters(), module.buffers())})
    twin.set_attn_implementation(attention)
    return twin


def path_of(module: Any, site: Site) -> str:
    """The module whose input is a head's output, or whose output is the residual stream."""
    layer, projection = (
        ("transformer.h", "attn.c_proj")
        if module.config.model_type == "gpt2"
        else ("model.layers", "self_attn.o_proj")
    )
    return (
        f"{layer}.{site.layer}.{projection}" if isinstance(site, Head) else f"{layer}.{site.layer}"
    )
