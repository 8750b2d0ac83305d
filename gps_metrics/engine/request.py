"""What experiments ask of an executor, and what they get back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from gps_metrics.data.sites import OfHead, Site

Prompt = tuple[int, ...]
# The prompts of one item, which always run in the same batch.
PromptGroup = Sequence[Prompt]
# Is told how many more requests have been answered.
Progress = Callable[[float], object]


class Unsupported(Exception):
    """The model, or one executor, cannot do what is asked. The message completes "since ..."."""


class FinalState(Site):
    """The unembedding's input. `Model.logits` turns it into some logits, or into all."""

    @property
    def name(self) -> str:
        return "the final state"


class Pattern(OfHead):
    """A head's attention weights: at each query token, one for every key. It can only be read."""

    @property
    def name(self) -> str:
        return f"the attention pattern of L{self.layer}H{self.head}"


@dataclass(frozen=True, repr=False)
class Whole(Site):
    """All of a layer's sites of one kind, side by side, such as all its heads."""

    kind: type[Site]

    @classmethod
    def around(cls, site: Site) -> "Whole":
        """The one that has `site` in it, at the same position."""
        return cls(site.layer, type(site.host), position=site.position)

    @property
    def name(self) -> str:
        return f"every {self.kind.__name__} of layer {self.layer}"


FINAL_STATE = FinalState(-1)


@dataclass(frozen=True, eq=False)
class Readout:
    """Asks for a site's activations, with a row for each of the token `indices`."""

    site: Site
    indices: Sequence[int]


# From the activations at an edit's tokens, and the readouts made so far in that pass, to new ones.
Change = Callable[[Tensor, Mapping[Readout, Tensor]], Tensor]


@dataclass(frozen=True)
class Edit:
    """Replaces a site's activations at the token `indices`, or else `adds` to them.

    `values` has a row for each index, or is a function that gives those rows.
    """

    site: Site
    indices: Sequence[int]
    values: Tensor | Change
    adds: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.site, FinalState | Pattern):
            raise ValueError(f"{self.site} can only be read")

    def is_same_as(self, other: "Edit") -> bool:
        """Whether both are known to write the same values in the same place."""
        if callable(self.values) or callable(other.values) or self.adds or other.adds:
            return False
        same_place = self.site == other.site and list(self.indices) == list(other.indices)
        return same_place and self.values.equal(other.values)


@dataclass(frozen=True)
class Request:
    """One forward pass of a prompt.

    Every site of a kind in `held` keeps its unpatched value, unless an edit replaces it.
    Readouts see a site after its edits.
    """

    prompt: Prompt
    readouts: Sequence[Readout]
    edits: Sequence[Edit] = ()
    held: tuple[type[Site], ...] = ()


@dataclass(frozen=True)
class Needs:
    """What an experiment will ask for, by which an executor is chosen and checked.

    `sites` are all that it will read, edit or hold, apart from the final state.
    """

    sites: Sequence[Site] = ()
    gradients: bool = False


class Runs(Protocol):
    """Answers requests about a batch of prompts."""

    # Whether prompts that start alike share those tokens' activations by construction.
    shares_prefixes: bool

    def read(self, prompt: Prompt, site: Site, indices: Sequence[int]) -> Tensor:
        """The site's unpatched activations, with a row for each token index."""

    def answer(self, requests: Sequence[Request], progress: Progress = ...) -> list[list[Tensor]]:
        """For each request, the values of its readouts."""


class Executor(Protocol):
    """One way to run a model. It raises `Unsupported` for what it cannot do exactly."""

    def needs_eager_attention(self, needs: Needs) -> bool:
        """Whether the whole experiment must use that kernel in place of the model's own."""

    def batches(self, groups: Sequence[PromptGroup], needs: Needs) -> Iterator[tuple[range, Runs]]:
        """Each batch's indices into `groups`, and its runs, which last until the next batch."""


def no_progress(count: float) -> None:
    """For requests that a progress bar does not count."""
