"""What experiments ask of an engine."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from gps_metrics.data.sites import Head, OfHead, Site
from gps_metrics.models.memory import Memory

Prompt = tuple[int, ...]
Cells = tuple[Site, Sequence[int]]  # a site at token indices


@dataclass(frozen=True)
class Edit:
    """Overwrite a site at token `indices` with `values`, one row for each index."""

    site: Site
    indices: Sequence[int]
    values: Tensor

    def is_same_as(self, other: "Edit") -> bool:
        same_place = self.site == other.site and list(self.indices) == list(other.indices)
        return same_place and self.values.equal(other.values)


@dataclass(frozen=True)
class Variant:
    """A prompt run with edits; with none, it is the unpatched run.

    With `receivers`, it is a path patch. The edits are made while all other heads keep their unpatched
    outputs, and what then reaches the receivers is put into an otherwise unpatched run.
    """

    prompt: Prompt
    edits: Sequence[Edit] = ()
    receivers: Sequence[Cells] = ()


class Runs(Protocol):
    """The unpatched runs of a batch of prompts."""

    # Whether prompts that start alike share those tokens' activations by construction.
    shares_prefixes: bool

    def read(self, prompt: Prompt, site: Site, indices: Sequence[int]) -> Tensor:
        """The site's activations, a row for each token index."""

    def attention(self, prompt: Prompt, head: Head) -> Tensor:
        """The head's weights, query by key."""

    def finish(self, variants: Sequence[Variant], done: Callable[[int], object]) -> Tensor:
        """The unembedding's input at each variant's last token. Calls `done` with counts as it goes."""


class Engine(Protocol):
    def run(self, groups: Sequence[Sequence[Prompt]], memory: Memory | None = None) -> Iterator[tuple[range, Runs]]:
        """Run the groups batch by batch, never splitting one. Yields each batch's indices and runs.

        The runs are valid until the next batch is asked for. Unpatched passes are taken from `memory`, and
        left in it.
        """

    def shrink(self) -> bool:
        """Do less at once from now on, to need less memory. False if there is no less to do."""


def columns_of(site: Site, width: int, n_heads: int) -> slice:
    """The site's part of a layer's `width` features. Heads times head width need not be the hidden size."""
    if not isinstance(site, OfHead):
        return slice(None)
    head_width = width // n_heads
    return slice(site.head * head_width, (site.head + 1) * head_width)
