"""What every source of values does, and the simplest: zero, the other prompt, another model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Side
from gps_metrics.data.sites import Flow, Position, Site
from gps_metrics.engine.request import Blocking, Edit, Needs, Prompt, Runs, Whole
from gps_metrics.engine.text.alignment import matching_tokens
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import position_of
from gps_metrics.experiments.harness.loop import write
from gps_metrics.experiments.metrics.scoring import Scorer
from gps_metrics.model import Model

OTHER: dict[Side, Side] = {"clean": "corrupted", "corrupted": "clean"}
ALIGNED = ", with prompts of unequal length aligned"


class TargetTokens(NamedTuple):
    """Token `indices` of an item's prompt or, past its end, `only_in` one pass with an answer."""

    indices: Sequence[int]
    only_in: Prompt | None = None


class Values(ABC):
    """Values for some sites, each with its position, in the `side` prompt of the `items`."""

    description: str
    # Other prompts of an item that must run beside its `side`.
    read_sides: Sequence[Side] = ()
    # How a measurement's method ends, if some tokens took their values by alignment.
    alignment = ""

    def __init__(self, items: Sequence[EncodedPair], side: Side = "clean") -> None:
        self.items, self.side = items, side
        self._latest: tuple[EncodedPair | None, dict[Site, list[Edit]]] = None, {}

    def prepare(self, items: Sequence[EncodedPair]) -> None:
        """Is told which items are asked about next."""
        self._latest = None, {}

    def edits(self, runs: Runs, item: EncodedPair, sites: Iterable[Site]) -> list[Edit]:
        """Those that put the values in. An item's many interventions share them."""
        if self._latest[0] is not item:
            self._latest = item, {}
        by_site, edits = self._latest[1], []
        for site in sites:
            if site not in by_site:
                by_site[site] = self._edits(runs, item, site)
            edits += by_site[site]
        return edits

    def edited_for(self, sites: Sequence[Site]) -> tuple[Site, ...]:
        """The sites that `edits` is to be given, to put the values into those."""
        return tuple(sites)

    def first_changed(self, item: EncodedPair, sites: Iterable[Site]) -> int:
        """Before this token, edits of those sites put in the very activations that they replace.

        That holds if the runs share prefixes. It is one of the prompt's tokens.
        """
        return 0

    @abstractmethod
    def _edits(self, runs: Runs, item: EncodedPair, site: Site) -> list[Edit]:
        """For one site, which may be a `Whole`."""


class ActivationValues(Values):
    """Values that are some run's activations, or made of those."""

    @abstractmethod
    def rows(self, runs: Runs, item: EncodedPair, site: Site) -> Tensor:
        """[token, feature], for each of the target's `tokens` in turn."""

    def tokens(self, item: EncodedPair, site: Site) -> list[TargetTokens]:
        """Those that take the values: the tokens at the site's position."""
        return [TargetTokens(item.indices(position_of(site), self.side))]

    def own_rows(self, runs: Runs, item: EncodedPair, site: Site) -> Tensor:
        """What the target has there itself."""
        prompt, tokens = item.prompt(self.side), self.tokens(item, site)
        return torch.cat([runs.read(each.only_in or prompt, site, each.indices) for each in tokens])

    def placed(self, item: EncodedPair, site: Site, rows: Tensor, adds: bool = False) -> list[Edit]:
        """The edits that put those rows at the target's `tokens`, or add them."""
        tokens = self.tokens(item, site)
        parts = rows.split([len(each.indices) for each in tokens]) if tokens[1:] else [rows]
        both = zip(tokens, parts, strict=True)
        return [Edit(site, indices, part, adds, only_in) for (indices, only_in), part in both]

    def transplant(self, runs: Runs, item: EncodedPair, sites: Sequence[Site]) -> list[Edit]:
        """`edits`, or none if all would put in the very activations that they replace."""
        is_idle = all(self._are_the_targets(runs, item, site) for site in sites)
        return [] if is_idle else self.edits(runs, item, sites)

    def _are_the_targets(self, runs: Runs, item: EncodedPair, site: Site) -> bool:
        return False

    def _edits(self, runs: Runs, item: EncodedPair, site: Site) -> list[Edit]:
        return self.placed(item, site, self.rows(runs, item, site))


class Tie(NamedTuple):
    """A site whose activations belong at their own token index, and why."""

    site: Site
    cause: str


def ties_among(model: Model, sites: Iterable[Site]) -> dict[Site, Tie]:
    """Those of the sites, by the `Whole` around each."""
    causes = {
        whole: (site, model.backend.tie_to_index(site.host))
        for whole, site in {Whole.around(site): site for site in sites}.items()
    }
    return {whole: Tie(site, cause) for whole, (site, cause) in causes.items() if cause}


def moved_error(item: EncodedPair, tie: Tie, source: str) -> CircuitError:
    """For values that would come from another token index of the `source`."""
    return item.error(
        f"{tie.site.name} {tie.cause}, and {tie.site.position!r} is at other token indices in"
        f" {source}. Use prompts that have equally many tokens up to there, or the head's Value"
        " or output."
    )


class OtherPrompt(ActivationValues):
    """From the item's other prompt."""

    description = "another prompt's values"

    def __init__(
        self, model: Model, items: Sequence[EncodedPair], sites: Sequence[Site], side: Side
    ) -> None:
        super().__init__(items, side)
        self._ties = ties_among(model, sites)
        self.read_sides = [OTHER[side]]
        self._matches: dict[tuple[EncodedPair, Position], list[int]] = {}
        # So that a sweep of an SAE's features encodes a prompt once.
        self._joints: dict[tuple[EncodedPair, Site], Tensor] = {}
        for position in set(map(position_of, sites)):
            if any(len({len(item.indices(position, s)) for s in OTHER}) > 1 for item in items):
                self.alignment = ALIGNED

    def rows(self, runs: Runs, item: EncodedPair, site: Site) -> Tensor:
        if not site.joint:
            return self._read(runs, item, site)
        key = item, Whole.around(site)
        if key not in self._joints:
            self._joints[key] = self._read(runs, *key)
        return self._joints[key][:, site.columns]

    def prepare(self, items: Sequence[EncodedPair]) -> None:
        super().prepare(items)
        self._joints.clear()

    def _read(self, runs: Runs, item: EncodedPair, site: Site) -> Tensor:
        # Not before now, since a site that is only held takes nothing from the other prompt.
        if self._ties and (tie := self._ties.get(Whole.around(site))) and self._moved(item, site):
            raise moved_error(item, tie, "the other prompt")
        return runs.read(item.prompt(OTHER[self.side]), site, self._source_tokens(item, site))

    def first_changed(self, item: EncodedPair, sites: Iterable[Site]) -> int:
        at_each_position = {position_of(site): site for site in sites}.values()
        moved = (token for site in at_each_position for token in self._moved(item, site))
        return min(item.shared, len(item.prompt(self.side)) - 1, *moved)

    def _are_the_targets(self, runs: Runs, item: EncodedPair, site: Site) -> bool:
        is_in_shared_start = item.indices(position_of(site), self.side)[-1] < item.shared
        return is_in_shared_start and not self._moved(item, site) and runs.shares_prefixes

    def _moved(self, item: EncodedPair, site: Site) -> list[int]:
        """The site's tokens that take their values from another index."""
        tokens = item.indices(position_of(site), self.side)
        matches = zip(tokens, self._source_tokens(item, site), strict=True)
        return [token for token, source in matches if token != source]

    def _source_tokens(self, item: EncodedPair, site: Site) -> list[int]:
        position = position_of(site)
        if (item, position) not in self._matches:
            target, source = item.positions(self.side), item.positions(OTHER[self.side])
            self._matches[item, position] = matching_tokens(target, source, position)
        return self._matches[item, position]


class OtherModel(ActivationValues):
    """From the same prompt, in another model of the same shape and tokenizer.

    Two models differ at a BOS too, and at the tokens of an answer that the `scorer` forces. So
    "all" is here every token that is run.
    """

    description = "another model's values"

    def __init__(
        self,
        model: Model,
        source: Model,
        items: Sequence[EncodedPair],
        sites: Sequence[Site],
        side: Side,
        scorer: Scorer,
    ) -> None:
        super().__init__(items, side)
        self._model, self._source, self._scorer = model, source, scorer
        self._wholes = list(dict.fromkeys(map(Whole.around, sites)))
        as_source_reads = source.backend.encode(item.pair for item in items)
        self._in_source = dict(zip(items, as_source_reads, strict=True))
        self._read: dict[EncodedPair, dict[Site, Tensor]] = {}
        self._require_alike(sites)
        in_both = [*items, *self._in_source.values()]
        self._every_token = {item: self._every_token_of(item) for item in in_both}

    def tokens(self, item: EncodedPair, site: Site) -> list[TargetTokens]:
        return self._every_token[item] if site.position == "all" else super().tokens(item, site)

    def _every_token_of(self, item: EncodedPair) -> list[TargetTokens]:
        n_tokens, passes = len(item.prompt(self.side)), self._scorer.passes(item, self.side)
        longer = [each.tokens for each in passes if len(each.tokens) > n_tokens]
        return [
            TargetTokens(range(n_tokens)),
            *(TargetTokens(range(n_tokens, len(p)), p) for p in longer),
        ]

    def prepare(self, items: Sequence[EncodedPair]) -> None:
        def work(runs: Runs, numbers: list[int]) -> Iterator[dict[Site, Tensor]]:
            for source_item in map(source_items.__getitem__, numbers):
                yield {whole: self.own_rows(runs, source_item, whole) for whole in self._wholes}

        super().prepare(items)
        source_items = [self._in_source[item] for item in items]
        groups = [
            [
                each.only_in or source_item.prompt(self.side)
                for each in self._every_token[source_item]
            ]
            for source_item in source_items
        ]
        by_item = self._source.backend.run(groups, Needs(self._wholes), work)
        self._read = dict(zip(items, by_item, strict=True))

    def rows(self, runs: Runs, item: EncodedPair, site: Site) -> Tensor:
        return self._model.backend.part_of(site, self._read[item][Whole.around(site)])

    def _require_alike(self, sites: Sequence[Site]) -> None:
        model, source = self._model, self._source
        if _shape_of(source) != _shape_of(model):
            raise CircuitError(
                f"source= has {_shape_of(source)}, and the model has {_shape_of(model)}. Use two "
                "versions of one model."
            )
        for site in {Whole.around(site): site for site in sites}.values():
            source.backend.require_site(site.joint or site.host)
            model.backend.require_one_width(site)
            whole = Whole.around(site)
            theirs, ours = (each.backend.sample_of(whole).shape[1] for each in (source, model))
            if theirs != ours:
                raise CircuitError(
                    f"{whole.name} is [{theirs}] in source=, and [{ours}] in the "
                    "model. Use two versions of one model."
                )
        for item, source_item in self._in_source.items():
            if item.encoded(self.side).tokens != source_item.encoded(self.side).tokens:
                raise item.error(
                    f"source= reads its {self.side} prompt as other tokens than the model does. "
                    "Load both with the same tokenizer, and the same bos=."
                )


def _shape_of(model: Model) -> str:
    width = model.module.get_input_embeddings().weight.shape[1]
    return f"{model.n_layers} layers of {model.n_heads} heads, {width} wide"


def from_token(first: int, runs: Runs, edits: Sequence[Edit]) -> list[Edit]:
    """The edits without their tokens before `first`, which is at most their `first_changed`."""
    if not any(min(edit.indices) < first for edit in edits) or not runs.shares_prefixes:
        return list(edits)
    later = (edit.only_at(range(first, max(edit.indices) + 1)) for edit in edits)
    return [edit for edit in later if edit.indices]


class Zeros(Values):
    description = "zero"

    def _edits(self, runs: Runs, item: EncodedPair, site: Site) -> list[Edit]:
        return [write(item, site, self.side, torch.zeros_like)]


class Blocked(Values):
    """For flows: the head cannot attend to their source (Geva et al. 2023, arXiv 2304.14767)."""

    description = "no attention"

    def edited_for(self, sites: Sequence[Site]) -> tuple[Site, ...]:
        switches = []
        for site in sites:
            if not isinstance(site, Flow):
                raise CircuitError(
                    f'to="blocked" masks the source of a flow, and {site} is none. Give'
                    " Flow(head, source, target)."
                )
            switches.append(Blocking(site.part_of, site.source, site.position))
        return tuple(switches)

    def _edits(self, runs: Runs, item: EncodedPair, site: Site) -> list[Edit]:
        return [write(item, site, self.side, torch.ones_like)]
