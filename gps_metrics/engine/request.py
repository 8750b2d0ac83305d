"""What experiments ask of an executor, and what they get back."""

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Protocol, Self

import torch
from torch import Tensor

from gps_metrics.data.sites import Flow, Head, OfHead, Position, Site, parse_site
from gps_metrics.engine.batching import grouped

# Its tokens, of which some may be `EditedToken`s.
Prompt = tuple[int, ...]
# The prompts of one item, which always run in the same batch.
PromptGroup = Sequence[Prompt]
# Is told how many more runs have been answered.
Progress = Callable[[float], object]


class Unsupported(Exception):
    """The model, or one executor, cannot do what is asked. The message completes "since ..."."""


class FinalState(Site):
    """The unembedding's input. `Backend.logits` turns it into some logits, or into all."""

    @property
    def name(self) -> str:
        return "the final state"


class Weights(OfHead):
    """A head's `Pattern` as its attention module returns it, which can only be read.

    That needs no attention function, so more families have it. It is as wide as the prompt is long.
    """

    @property
    def name(self) -> str:
        return f"the attention pattern of L{self.layer}H{self.head}"


class Blocking(Flow):
    """A switch: 0 as the model runs, and 1 where the head cannot attend to the flow's source."""


@dataclass(frozen=True, repr=False)
class Whole(Site):
    """All of a layer's sites of one kind, side by side, such as all its heads.

    Flows are those of one source, their `origin`.
    """

    kind: type[Site]
    origin: Position | None = None

    @classmethod
    def around(cls, site: Site) -> Site:
        """The one that has `site` in it, at the same position; or else its `joint`."""
        if joint := site.joint:
            return joint.at(site.position)
        kind = site.kind if isinstance(site, Whole) else type(site.host)
        return cls(site.layer, kind, site.source, position=site.position)

    @property
    def source(self) -> Position | None:
        return self.origin

    @property
    def siblings(self) -> Hashable:
        return self

    @property
    def first_part(self) -> Site:
        """The first site in it, such as head 0."""
        if issubclass(self.kind, Flow) and self.origin is not None:
            return self.kind(Head(self.layer, 0), self.origin)
        return parse_site((self.kind.prefix + self.kind.suffix).format(self.layer, 0))

    @property
    def name(self) -> str:
        return f"every {self.kind.__name__} of layer {self.layer}"


FINAL_STATE = FinalState(-1)


@dataclass(frozen=True, eq=False)
class Readout:
    """Asks for a site's activations, with a row for each of the token `indices`."""

    site: Site
    indices: Sequence[int]


# From a site's activations, [token, feature], to new ones. It acts on each token alone.
Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class KeptEdges:
    """A weight for each edge of the model's `Graph`: 1 keeps it, and 0 cuts it.

    The edges at the `cells` have the `weights`, which may take a gradient. A pass's cost grows with
    their number, so all `others` share one.
    """

    cells: Tensor
    weights: Tensor | float = 1
    others: float = 0


@dataclass(frozen=True)
class Edit:
    """Replaces a site's activations at the token `indices`, or else `adds` to them.

    `values` has a row for each index, or is a function of the rows that the pass has there. An edit
    of an answer's tokens is `only_in` the pass that has them.

    In a request of several runs, `values` has those rows for each run in turn. Each run may also
    have a site of its own, in `site_by_run`. Those are parts of one `Whole`, and `site` is any.
    """

    site: Site
    indices: Sequence[int]
    values: Tensor | Transform
    adds: bool = False
    only_in: Prompt | None = None
    site_by_run: Sequence[Site] = ()

    def __post_init__(self) -> None:
        if isinstance(self.site, FinalState | Weights):
            raise ValueError(f"{self.site} can only be read")

    def is_same_as(self, other: "Edit") -> bool:
        """Whether both are known to write the same values in the same place."""
        same_place = self.site == other.site and list(self.indices) == list(other.indices)
        if not same_place or self.adds or other.adds:
            return False
        if callable(self.values) or callable(other.values):
            return self.values is other.values
        return self.values.equal(other.values)

    def only_at(self, tokens: Container[int]) -> "Edit":
        """The same edit, at those of its token indices that are among `tokens`."""
        rows = [row for row, index in enumerate(self.indices) if index in tokens]
        if len(rows) == len(self.indices):
            return self
        is_the_end = bool(rows) and rows[0] + len(rows) == len(self.indices)
        which = slice(rows[0], None) if is_the_end else rows
        values = self.values if callable(self.values) else self.values[which]
        return replace(self, indices=[self.indices[row] for row in rows], values=values)

    def of_runs(self, start: int, stop: int) -> "Edit":
        """What it does in those of its request's runs."""
        rows = slice(start * len(self.indices), stop * len(self.indices))
        values = self.values if callable(self.values) else self.values[rows]
        sites = self.site_by_run[start:stop] or [self.site]
        return Edit(sites[0], self.indices, values, self.adds, self.only_in, sites[1:] and sites)

    def applied_to(self, present: Tensor) -> Tensor:
        """What it makes of the site's activations at its tokens."""
        values = self.values(present) if callable(self.values) else self.values
        return values.to(present) + present if self.adds else values.to(present)


def features_together(edits: Sequence[Edit]) -> Sequence[Edit]:
    """The edits, with all those of one `joint` as one, in the place of the first.

    One by one, each of an SAE's features would encode what the last had written, and their order
    would matter.
    """
    if len(edits) < 2 or not any(edit.site.joint for edit in edits):
        return edits
    by_joint = grouped(edits, key=lambda edit: edit.site.joint or id(edit))
    return [alike[0] if len(alike) == 1 else _as_one(alike) for alike in by_joint]


def _as_one(edits: Sequence[Edit]) -> Edit:
    indices = sorted({index for edit in edits for index in edit.indices})
    row_of = {index: row for row, index in enumerate(indices)}

    def edited(features: Tensor) -> Tensor:  # with a row for each of the indices
        features = features.clone()
        for edit in edits:
            cells = [row_of[index] for index in edit.indices], edit.site.columns
            features[cells] = edit.applied_to(features[cells])
        return features

    return Edit(Whole.around(edits[0].site), indices, edited)


@dataclass(frozen=True)
class TokenEdit:
    """One of the edits of `Model.with_edits`. They are made by `order`, before a request's own."""

    order: int
    call: int  # which call of `with_edits` it is from
    site: Site
    transform: Transform


class EditedToken(int):
    """A token, with the edits that a model makes where it stands, and the `sources` it is in.

    It equals only a token with the same of both. So what shares work between prompts that start
    alike need know nothing of either.
    """

    edits: tuple[TokenEdit, ...]
    sources: tuple[Position, ...]

    def __new__(
        cls, token: int, edits: tuple[TokenEdit, ...], sources: tuple[Position, ...] = ()
    ) -> Self:
        edited = super().__new__(cls, token)
        edited.edits, edited.sources = edits, sources
        return edited

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, EditedToken):
            return False
        return (int(self), self.edits, self.sources) == (int(other), other.edits, other.sources)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def edits_of(token: int) -> tuple[TokenEdit, ...]:
    """Those that it carries."""
    return token.edits if isinstance(token, EditedToken) else ()


def without_edits(token: int) -> int:
    """It is still in its sources."""
    return EditedToken(token, (), sources) if (sources := sources_of(token)) else int(token)


def sources_of(token: int) -> tuple[Position, ...]:
    """Those that it is marked as being in."""
    return token.sources if isinstance(token, EditedToken) else ()


@dataclass(frozen=True)
class Request:
    """One forward pass of a prompt, or `n_runs` of them that differ in what their edits put where.

    So a sweep asks for all of a layer's heads at once. Each readout has its rows for each run in
    turn.

    Every site of a kind in `held` keeps its unpatched value, unless an edit replaces it.
    Readouts see a site after its edits.

    With `kept_edges`, the edits are of sources (the embedding, heads and MLPs), and a target gets a
    source's edited output only as far as their edge is cut. Only the final state is read then.
    """

    prompt: Prompt
    readouts: Sequence[Readout]
    edits: Sequence[Edit] = ()
    held: tuple[type[Site], ...] = ()
    kept_edges: KeptEdges | None = None
    n_runs: int = 1

    def __post_init__(self) -> None:
        if self.n_runs == 1:
            vars(self).update(edits=features_together(self.edits))

    @property
    def most_at_once(self) -> int:
        """How many of its runs can be made as one. Features are set together, a run at a time."""
        return 1 if any(edit.site.joint for edit in self.edits) else self.n_runs

    def of_runs(self, start: int, stop: int) -> "Request":
        """The request for only those of its runs."""
        if stop - start == self.n_runs:
            return self
        edits = [edit.of_runs(start, stop) for edit in self.edits]
        return Request(self.prompt, self.readouts, edits, self.held, self.kept_edges, stop - start)


def run_by_run(
    requests: Sequence[Request], answer: Callable[[list[Request]], list[list[Tensor]]]
) -> list[list[Tensor]]:
    """Their answers, from a way to `answer` requests of one run each."""
    answers = iter(
        answer([each.of_runs(n, n + 1) for each in requests for n in range(each.n_runs)])
    )
    return [joined_answers(list(islice(answers, request.n_runs))) for request in requests]


def joined_answers(of_some_runs: Sequence[list[Tensor]]) -> list[Tensor]:
    """A request's answer, from those for its runs in turn."""
    first, *others = of_some_runs
    return [torch.cat(values) for values in zip(first, *others, strict=True)] if others else first


@dataclass(frozen=True)
class Needs:
    """What an experiment will ask for, by which an executor is chosen and checked.

    `sites` are all that it will read, edit or hold, apart from the final state. With
    `only_final_states` it edits nothing, and any sites are those of the model's own edits. Each
    `Pattern` is filled up with zeros to `n_keys` weights, or to the longest prompt's length.
    """

    sites: Sequence[Site] = ()
    gradients: bool = False
    edges: bool = False
    only_final_states: bool = False
    n_keys: int = 0


class Runs(Protocol):
    """Answers requests about a batch of prompts."""

    # The most tokens that one pass with edits computes, or one backward pass should have.
    tokens_at_once: int

    @property
    def shares_prefixes(self) -> bool:
        """Whether later tokens are known not to change earlier ones, which a run need not redo."""

    def read(self, prompt: Prompt, site: Site, indices: Sequence[int]) -> Tensor:
        """The site's unpatched activations, with a row for each token index."""

    def answer(self, requests: Sequence[Request], progress: Progress = ...) -> list[list[Tensor]]:
        """For each request, the values of its readouts."""


class Executor(Protocol):
    """One way to run a model. It raises `Unsupported` for what it cannot do exactly."""

    def needs_eager_attention(self, needs: Needs) -> bool:
        """Whether the whole experiment must use that kernel in place of the model's own."""

    def batches(
        self, groups: Sequence[PromptGroup], needs: Needs
    ) -> Iterator[tuple[list[int], Runs]]:
        """Each batch's indices into `groups`, and its runs, which last until the next batch."""


def longest_in(groups: Sequence[PromptGroup]) -> int:
    """How many tokens the longest of their prompts has."""
    return max((len(prompt) for group in groups for prompt in group), default=0)


def no_progress(count: float) -> None:
    """For requests that a progress bar does not count."""
