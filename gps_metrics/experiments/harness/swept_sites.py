"""What a sweep runs over: its sites, at one position or at each of several."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side, by_item
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.sites import Position, Site, Sites, as_sites, require_position
from gps_metrics.experiments.harness.arguments import (
    groups_by_key,
    require_model,
    require_side,
    sites_in,
)
from gps_metrics.experiments.harness.loop import testing
from gps_metrics.model import Model

# A sweep's `at=`. "each" is every token index in turn, unless the pairs name a position so.
SweptPositions = Position | Sequence[Position] | None


class SweptSites:
    """`groups` has the sites that are run together, under the key that their result will have."""

    def __init__(
        self,
        model: Model,
        pairs: Iterable[Pair],
        entries: Iterable[Sites],
        at: SweptPositions,
        side: Side = "clean",
    ) -> None:
        require_model(model)
        require_side("into", side)
        self._model, self._side, self.pairs = model, side, list(by_item(pairs).values())
        listed = [entries] if isinstance(entries, Site | str) else list(entries)
        # They remember the pairs that they were chosen on, which their parts do not.
        self._circuits = [each for each in [entries, *listed] if isinstance(each, Circuit)]
        if isinstance(at, str) and at == "each" and at not in self.pairs[0].positions:
            at = self._every_index()
        if isinstance(at, str) or not isinstance(at, Sequence):
            self.groups = groups_by_key(model, listed, at)
        else:
            self.groups = groups_by_key(model, _at_each(listed, at), None)
        self.sites = sites_in(self.groups.values())

    def result(self, measured: Iterable[Measurement]) -> Sweep:
        """From a measurement for each group in turn."""
        return self.labelled(dict(zip(self.groups, measured, strict=True)))

    def labelled(self, by_key: Mapping[object, Measurement]) -> Sweep:
        """From the measurements of some of the groups."""
        swept = Sweep(
            (key, testing(each, *self._circuits, *self.groups[key])) for key, each in by_key.items()
        )
        swept._labels = replace(swept._labels, tokens=self._tokens())
        return swept

    def _every_index(self) -> range:
        items = self._model.backend.encode(self.pairs)
        lengths = sorted({len(item.indices("all", self._side)) for item in items})
        if len(lengths) > 1:
            raise CircuitError(
                f'at="each" needs equally long prompts, and these have {lengths[0]} to'
                f' {lengths[-1]} tokens. Pass one pair, or named positions: at=["subject", "last"].'
            )
        return range(lengths[0])

    def _tokens(self) -> dict[Position, str]:
        """The text at each token index that is swept, where all the prompts agree on it."""
        indices = {site.position for site in self.sites if isinstance(site.position, int)}
        items = self._model.backend.encode(self.pairs) if indices else []
        texts = {at: {item.pieces_at(at, self._side)[0] for item in items} for at in indices}
        return {at: its.pop() for at, its in texts.items() if len(its) == 1}


def _at_each(entries: Iterable[Sites], positions: Sequence[Position]) -> list[Sites]:
    """Each entry at each position in turn. A site that has its own position keeps it."""
    if not positions:
        raise CircuitError("at= lists no position, so there is nothing to measure. Give one.")
    placed: list[Sites] = []
    for entry in entries:
        sites = as_sites(entry)
        for position in positions:
            require_position(position)
            group = tuple(site.at(position) if site.position is None else site for site in sites)
            placed.append(group[0] if isinstance(entry, Site | str) else group)
    return placed
