"""Means over prompts, as values to ablate to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.inputs.tables.table import label_of
from gps_metrics.data.results.sample import no_column
from gps_metrics.data.results.sweeps import BySite
from gps_metrics.data.sites import Position, Site, Sites, as_sites
from gps_metrics.engine.batching import grouped, split
from gps_metrics.engine.numerics.transfers import to_host
from gps_metrics.engine.reading import read_all
from gps_metrics.engine.request import Needs, Progress, Runs, Whole
from gps_metrics.engine.text.alignment import Sources
from gps_metrics.engine.text.items import EncodedPair, and_more_pairs
from gps_metrics.engine.text.positions import Positions
from gps_metrics.experiments.harness.arguments import check, located, position_of, sites_in
from gps_metrics.experiments.harness.flows import marking_sources
from gps_metrics.experiments.harness.loop import Loop
from gps_metrics.experiments.harness.values.kinds import (
    ALIGNED,
    ActivationValues,
    moved_error,
    ties_among,
)
from gps_metrics.model import Model

# Of activations that are copied to the host together.
_ROWS_AT_ONCE = 2**14
# How many prompts, or sums of prompts, are added up in one step.
_TERMS = 8
# Many sums are done a few features at a time, so that this many numbers stay in a CPU's cache.
_IN_CACHE, _FEWEST_FEATURES = 2**20, 32


class Means(BySite[Tensor]):
    """What `site_means` gives: for each site, [token, feature]."""

    _over: Sequence[Pair] = ()


def site_means(
    model: Model, pairs: Iterable[Pair], sites: Sites, *, at: Position | None = None
) -> Means:
    """Each site's mean activation, to pass as `to=`, so that several experiments share one pass.

    Args:
        model: what `load_model` gives.
        pairs: the mean is over both prompts of each.
        sites: one, or several.
        at: the position of each site that has none of its own. Under "all" there is a mean for
            each token index, and so the prompts must be equally long.

    Returns:
        For each site with its position, a float32 tensor of token by feature, on the CPU.
    """
    placed = sites_in(located(model, one, at) for one in as_sites(sites))
    model = marking_sources(model, placed)
    items = model.backend.encode(pairs)
    prompts = _prompts_of(items, placed)
    for position in set(map(position_of, placed)):
        counts = sorted({len(prompt.indices(position)) for prompt in prompts})
        if len(counts) > 1:
            raise CircuitError(
                f"site_means at={position!r} needs equally many tokens in each prompt, and they "
                f'have {counts[0]} to {counts[-1]}. Pass to="mean" and over= to the experiment '
                "instead, which aligns them to each of its prompts."
            )
    mean = Mean(model, items[:1], placed, items)
    means = Means({site: mean.at(items[0], site).clone() for site in placed})
    means._over = [item.pair for item in items]
    return means


def mean_to_ablate_to(
    model: Model,
    items: Sequence[EncodedPair],
    sites: Sequence[Site],
    over: Sequence[EncodedPair],
    column: str | None,
) -> ActivationValues:
    """Over all of `over`, or over those with each item's value in a `column`."""
    arguments = model, items, sites, over
    mean = Mean(*arguments) if column is None else MeanOfGroup(*arguments, column)
    if mean.unchanged:
        raise mean.unchanged[0].error(
            "its mean is over its own prompt alone, so to ablate to that changes nothing. Put other"
            f" prompts in over=.{and_more_pairs(len(mean.unchanged) - 1)}"
        )
    return mean


class Mean(ActivationValues):
    """Over every prompt of the items in `over`, each aligned to the target. It is measured here.

    `unchanged` are the items whose own prompt is the only one.
    """

    description = "the mean"

    def __init__(
        self,
        model: Model,
        items: Sequence[EncodedPair],
        sites: Sequence[Site],
        over: Sequence[EncodedPair],
    ) -> None:
        super().__init__(items)
        self._model, prompts = model, _prompts_of(over, sites)
        for tie in ties_among(model, sites).values():
            position = position_of(tie.site)
            in_prompts = {tuple(prompt.indices(position)) for prompt in prompts}
            for item in (x for x in items if {tuple(x.indices(position, "clean"))} != in_prompts):
                raise moved_error(item, tie, "a prompt of the mean")
        texts = {getattr(item.meant, side) for item in over for side in _sides_of(item)}
        self.unchanged = [item for item in items if {item.meant.clean} == texts]
        wholes = list(dict.fromkeys(map(Whole.around, sites)))
        self._sums = {
            position_of(alike[0]): _Sums(items, prompts, alike)
            for alike in grouped(wholes, key=position_of)
        }
        if any(each.is_aligned for each in self._sums.values()):
            self.alignment = ALIGNED

        needs = Needs(wholes, n_keys=max(len(prompt.encoded.tokens) for prompt in prompts))
        for some in grouped(over, key=lambda item: item.pair.corrupted is None):
            loop = Loop(model, some, _sides_of(some[0]), needs)
            loop.run("averaging", self._add)
        self._means = {
            whole: total.div_(len(prompts))
            for sums in self._sums.values()
            for whole, total in sums.totals().items()
        }

    def rows(self, runs: Runs, item: EncodedPair, site: Site) -> Tensor:
        return self.at(item, site)

    def at(self, item: EncodedPair, site: Site) -> Tensor:
        """[token, feature], on the CPU, for the item's clean tokens at the site's position."""
        rows = self._sums[position_of(site)].rows_of[item]
        return self._model.backend.part_of(site, self._means[Whole.around(site)], rows)

    def _add(self, runs: Runs, batch: Sequence[EncodedPair], progress: Progress) -> Iterator[None]:
        def n_rows(item: EncodedPair, _: object) -> int:
            return sum(sums.n_rows(item) for sums in self._sums.values())

        for some in split(batch, _ROWS_AT_ONCE, n_rows):
            # All is read before any is added, since items come again after running out of memory.
            seen = {sums: sums.read(runs, some) for sums in self._sums.values()}
            for sums, rows in seen.items():
                sums.add(some, rows)
            progress(len(some))
            yield from [None] * len(some)


class MeanOfGroup(ActivationValues):
    """For each item, the `Mean` over those in `over` that have its value in a column."""

    def __init__(
        self,
        model: Model,
        items: Sequence[EncodedPair],
        sites: Sequence[Site],
        over: Sequence[EncodedPair],
        column: str,
    ) -> None:
        super().__init__(items)

        def group_of(item: EncodedPair) -> str:
            if not (label := label_of(item.pair.extra.get(column))):
                raise CircuitError(no_column(item.subject, column, item.pair.extra))
            return label

        pools = {group_of(some[0]): some for some in grouped(over, key=group_of)}
        for item in (item for item in items if group_of(item) not in pools):
            raise item.error(f'over= has no pair whose {column} is "{group_of(item)}". Add some.')
        self._mean_for: dict[EncodedPair, Mean] = {}
        self.unchanged: list[EncodedPair] = []
        for alike in grouped(items, key=group_of):
            mean = Mean(model, alike, sites, pools[group_of(alike[0])])
            self._mean_for |= dict.fromkeys(alike, mean)
            self.alignment = self.alignment or mean.alignment
            self.unchanged += mean.unchanged
        self.description = f"the mean of each {column}"

    def rows(self, runs: Runs, item: EncodedPair, site: Site) -> Tensor:
        return self._mean_for[item].at(item, site)


class _Sums:
    """For each of the targets' tokens, the sum of its match in each of the prompts.

    It is of some `sites`, which have one position. Tokens that have the same matches share a sum:
    `rows_of[target]` are a target's.
    """

    def __init__(
        self, targets: Sequence[EncodedPair], prompts: Sequence[Positions], sites: Sequence[Site]
    ) -> None:
        self._sites, position = sites, position_of(sites[0])
        in_all = [*prompts, *(target.positions("clean") for target in targets)]
        self.is_aligned = len({len(each.indices(position)) for each in in_all}) > 1
        self.rows_of: dict[EncodedPair, slice | Tensor] = dict.fromkeys(targets, slice(None))
        if self.is_aligned:
            matches = self._align(targets, prompts, position)
        else:
            matches = np.array([each.indices(position) for each in prompts])

        # Of each prompt, the tokens that are read, and which of those goes into each sum.
        ends = zip(prompts, matches.min(axis=1).tolist(), matches.max(axis=1).tolist(), strict=True)
        self._tokens_of = {prompt: range(first, last + 1) for prompt, first, last in ends}
        matches -= matches.min(axis=1, keepdims=True)
        self._matches_in, self._n_sums = dict(zip(prompts, matches, strict=True)), matches.shape[1]
        self._totals: dict[Site, Tensor] = {}
        # Prompts that are yet to be added, and their activations.
        self._waiting: list[Positions] = []
        self._rows: dict[Site, list[Tensor]] = defaultdict(list)

    def n_rows(self, item: EncodedPair) -> int:
        """How many it reads of the item's prompts."""
        n_tokens = sum(len(self._tokens_of[item.positions(side)]) for side in _sides_of(item))
        return n_tokens * len(self._sites)

    def read(self, runs: Runs, items: Sequence[EncodedPair]) -> list[Tensor]:
        """For each site, on the CPU, the rows of each of the items' prompts in turn."""
        asked = [
            (item.prompt(side), self._tokens_of[item.positions(side)])
            for item in items
            for side in _sides_of(item)
        ]
        return to_host([read_all(runs, site, asked) for site in self._sites])

    def add(self, items: Sequence[EncodedPair], by_site: Sequence[Tensor]) -> None:
        """What was read. Prompts are quicker to add together, so they wait to outgrow the sums."""
        self._waiting += [item.positions(side) for item in items for side in _sides_of(item)]
        for site, rows in zip(self._sites, by_site, strict=True):
            self._rows[site].append(rows)
        if sum(map(len, self._rows[self._sites[0]])) >= self._n_sums:
            self.totals()

    def totals(self) -> dict[Site, Tensor]:
        """For each site, [sum, feature], of all that has been added."""
        prompts, self._waiting = self._waiting, []
        if prompts:
            starts = np.cumsum([0, *(len(self._tokens_of[each]) for each in prompts[:-1])])
            matches = np.stack([self._matches_in[each] for each in prompts])
            alike_together = sorted(range(len(prompts)), key=lambda n: matches[n].tobytes())
            sum_up = _summing(matches[alike_together].T, starts[alike_together])
            width = _FEWEST_FEATURES * max(1, _IN_CACHE // (self._n_sums * _FEWEST_FEATURES))
            for site in self._sites:
                by_width = torch.cat(self._rows.pop(site)).split(width, dim=1)
                sums = torch.cat([sum_up(each.float().contiguous()) for each in by_width], dim=1)
                self._totals[site] = sums.add_(self._totals.get(site, 0))
        return self._totals

    def _align(
        self, targets: Sequence[EncodedPair], prompts: Sequence[Positions], position: Position
    ) -> np.ndarray:
        """[prompt, sum], of token indices. It also finds the `rows_of` each target."""
        sources, distinct = Sources(prompts, position), _DistinctRows()
        dtype = np.min_scalar_type(max(len(each.encoded.tokens) for each in prompts))
        for target in targets:
            by_token = sources.matching(target.positions("clean")).T.astype(dtype)
            self.rows_of[target] = torch.from_numpy(distinct.add(by_token))
        return distinct.rows(dtype).T.copy()


class _DistinctRows:
    """Numbers the rows of tables, so that equal rows get one number."""

    def __init__(self) -> None:
        self._number_of: dict[bytes, int] = {}

    def add(self, table: np.ndarray) -> np.ndarray:
        """The number of each of its rows."""
        rows = np.ascontiguousarray(table).view(f"V{table[0].nbytes}")[:, 0].tolist()
        known = self._number_of
        return np.array([known.setdefault(row, len(known)) for row in rows])

    def rows(self, dtype: np.dtype) -> np.ndarray:
        """A table of them, by number."""
        return np.frombuffer(b"".join(self._number_of), dtype).reshape(len(self._number_of), -1)


def _summing(matches: np.ndarray, starts: np.ndarray) -> Callable[[Tensor], Tensor]:
    """A function of some prompts' activations, whose rows begin at `starts`: it gives the sums.

    `matches` is [sum, prompt]. Within a few prompts, most sums have the same terms as some other.
    So the prompts are added up in parts, and each part does each of its distinct sums once.
    """
    if len(starts) <= _TERMS:
        return partial(embedding_bag, torch.from_numpy(matches + starts), mode="sum")
    parts, terms, n_rows = [], [], 0
    size = max(_TERMS, -(-len(starts) // _TERMS))
    for some in (slice(first, first + size) for first in range(0, len(starts), size)):
        distinct = _DistinctRows()
        terms.append(n_rows + distinct.add(matches[:, some]))
        parts.append(_summing(of_part := distinct.rows(matches.dtype), starts[some]))
        n_rows += len(of_part)
    by_sum = torch.from_numpy(np.stack(terms, axis=1))
    return lambda rows: embedding_bag(by_sum, torch.cat([part(rows) for part in parts]), mode="sum")


def _sides_of(item: EncodedPair) -> list[Side]:
    return ["clean"] if item.pair.corrupted is None else ["clean", "corrupted"]


def _prompts_of(items: Sequence[EncodedPair], sites: Sequence[Site]) -> list[Positions]:
    """Every prompt of the items, once each is seen to have the sites' positions."""
    check(items, ["clean"], map(position_of, sites))
    paired = [item for item in items if item.pair.corrupted is not None]
    check(paired, ["corrupted"], map(position_of, sites))
    return [item.positions(side) for item in items for side in _sides_of(item)]
