"""Means over prompts, as values to ablate to."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.inputs.tables.table import label_of
from gps_metrics.data.results.sample import no_column
from gps_metrics.data.results.sweeps import BySite
from gps_metrics.data.sites import Position, Site, Sites, as_sites
from gps_metrics.engine.batching import grouped, split
from gps_metrics.engine.numerics.transfers import to_host
from gps_metrics.engine.request import Needs, Progress, Runs, Whole
from gps_metrics.engine.text.alignment import matching_tokens
from gps_metrics.engine.text.items import EncodedPair, and_more_pairs
from gps_metrics.engine.text.positions import Positions
from gps_metrics.experiments.harness.arguments import check, located, position_of, sites_in
from gps_metrics.experiments.harness.loop import Loop, read
from gps_metrics.experiments.harness.values.kinds import ALIGNED, ActivationValues
from gps_metrics.model import Model

# Of activations that are copied to the host together.
_ROWS_AT_ONCE = 4096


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
        texts = {getattr(item.meant, side) for item in over for side in _sides_of(item)}
        self.unchanged = [item for item in items if {item.meant.clean} == texts]
        self._matching = {
            position: _Matching(items, prompts, position)
            for position in set(map(position_of, sites))
        }
        if any(each.is_aligned for each in self._matching.values()):
            self.alignment = ALIGNED

        self._wholes = list(dict.fromkeys(map(Whole.around, sites)))
        # For each whole, [row of its position's matching, feature], on the CPU.
        self._means: dict[Site, Tensor] = {}
        for some in grouped(over, key=lambda item: item.pair.corrupted is None):
            loop = Loop(model, some, _sides_of(some[0]), Needs(self._wholes))
            loop.run("averaging", self._add)
        self._means = {whole: total / len(prompts) for whole, total in self._means.items()}

    def rows(self, runs: Runs, item: EncodedPair, site: Site) -> Tensor:
        return self.at(item, site)

    def at(self, item: EncodedPair, site: Site) -> Tensor:
        """[token, feature], for the item's clean tokens at the site's position."""
        rows = self._matching[position_of(site)].rows_of[item]
        return self._model.backend.part_of(site, self._means[Whole.around(site)][rows])

    def _add(self, runs: Runs, batch: Sequence[EncodedPair], progress: Progress) -> Iterator[None]:
        def n_rows(item: EncodedPair, _: object) -> int:
            positions = map(position_of, self._wholes)
            return sum(len(item.indices(at, side)) for at in positions for side in _sides_of(item))

        for some in split(batch, _ROWS_AT_ONCE, n_rows):
            # All is read before any is added, since items come again after running out of memory.
            asked = [(item, at, s) for item in some for at in self._wholes for s in _sides_of(item)]
            seen = to_host([read(runs, *each) for each in asked])
            for (item, whole, side), activations in zip(asked, seen, strict=True):
                rows = self._matching[position_of(whole)].taken_from[item.positions(side)]
                self._means[whole] = activations[rows].float().add_(self._means.get(whole, 0))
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


class _Matching:
    """Which of each prompt's tokens at a position go into each target's mean.

    Targets that all the prompts match in the same way share a mean. The means' rows follow one
    another: `rows_of[target]` are a target's, and `taken_from[prompt]` has a token for every row.
    """

    def __init__(
        self, targets: Sequence[EncodedPair], prompts: Sequence[Positions], position: Position
    ) -> None:
        self._prompts, self._position = prompts, position
        self._first_tokens = torch.tensor([[each.indices(position)[0]] for each in prompts])
        self._counts = {len(each.indices(position)) for each in prompts}
        self.is_aligned = False
        self._tables: dict[Hashable, Tensor] = {}
        key_of = {target: self._add_table(target.positions("clean")) for target in targets}

        widths = [table.shape[1] for table in self._tables.values()]
        stops = dict(zip(self._tables, accumulate(widths), strict=True))
        self.rows_of = {
            target: slice(stops[key] - self._tables[key].shape[1], stops[key])
            for target, key in key_of.items()
        }
        side_by_side = torch.cat(list(self._tables.values()), dim=1)
        self.taken_from = dict(zip(prompts, side_by_side, strict=True))

    def _add_table(self, target: Positions) -> Hashable:
        """Note [prompt, target's token], counted from each prompt's first token at the position."""
        n_tokens = len(target.indices(self._position))
        if self._counts == {n_tokens}:
            self._tables[n_tokens] = torch.arange(n_tokens).expand(len(self._prompts), -1)
            return n_tokens
        self.is_aligned = True
        matches = [matching_tokens(target, prompt, self._position) for prompt in self._prompts]
        table = torch.tensor(matches) - self._first_tokens
        self._tables[key := table.numpy().tobytes()] = table
        return key


def _sides_of(item: EncodedPair) -> list[Side]:
    return ["clean"] if item.pair.corrupted is None else ["clean", "corrupted"]


def _prompts_of(items: Sequence[EncodedPair], sites: Sequence[Site]) -> list[Positions]:
    """Every prompt of the items, once each is seen to have the sites' positions."""
    check(items, ["clean"], map(position_of, sites))
    paired = [item for item in items if item.pair.corrupted is not None]
    check(paired, ["corrupted"], map(position_of, sites))
    return [item.positions(side) for item in items for side in _sides_of(item)]
