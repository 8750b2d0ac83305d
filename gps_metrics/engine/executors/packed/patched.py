"""Several patched runs, carried through the layers side by side in one pack."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gps_metrics.engine.anatomy.layout import Layout, Place, Stage, Tap
from gps_metrics.engine.executors.packed.layers import from_heads, up_to_heads
from gps_metrics.engine.executors.packed.packing import Pack
from gps_metrics.engine.executors.packed.patched_run import PatchedRun, joining_layer
from gps_metrics.engine.executors.packed.unpatched import ActivationCache
from gps_metrics.engine.executors.passes import Visits
from gps_metrics.engine.request import Readout


@dataclass
class _Access:
    """A write or a read of a site, at some rows of the pack."""

    tap: Tap
    rows: list[int]
    values: Any = None
    adds: bool = False


class PatchedBatch:
    """Runs that are sorted by first layer, so that those under way are the pack's first rows.

    With `holds_heads`, every head that is not edited keeps its unpatched output.
    """

    def __init__(
        self, runs: Sequence[PatchedRun], layout: Layout, cache: ActivationCache, holds_heads: bool
    ) -> None:
        self._runs, self._layout, self._cache, self._holds_heads = runs, layout, cache, holds_heads
        self._cache_rows = torch.cat([run.recomputed_rows for run in runs])
        self._writes: dict[Place, list[_Access]] = defaultdict(list)
        self._reads: dict[Place, list[_Access]] = defaultdict(list)
        self._read_for: dict[tuple[PatchedRun, Readout], _Access] = {}
        # A run's token i is the pack's row `offset + i`.
        self._offset: dict[PatchedRun, int] = {}
        # By layer, how many rows are under way once its runs have joined.
        self._rows_after: dict[int, int] = {}
        n_rows = 0
        for run in runs:
            self._offset[run] = n_rows - run.first_token
            n_rows += len(run.recomputed_rows)
            self._rows_after[run.first_layer] = n_rows
            self._add_accesses(run)

        self._places: dict[tuple[int, Stage], list[Place]] = defaultdict(list)
        for place in {**self._writes, **self._reads}:
            self._places[place.layer, min(place.stage, Stage.LAYER_OUTPUT)].append(place)
        self._last_layer = max((place.layer for place in self._reads), default=-1)
        self._pack, self._attended_rows = self._lay_out()

    def answers(self) -> list[list[Tensor]]:
        """Run the batch, and give each run's readouts. Final states still lack the final norm."""
        from_the_start = self._cache_rows[: self._rows_after.get(-1, 0)]
        hidden = self._cache.entering(0)[from_the_start]
        for layer in range(max(0, self._runs[0].first_layer), self._last_layer + 1):
            heads = self._attend(layer, hidden)
            hidden = self._complete(layer, hidden, heads)
        return [[self._value(run, each) for each in run.request.readouts] for run in self._runs]

    def _add_accesses(self, run: PatchedRun) -> None:
        offset, recomputed = self._offset[run], range(run.first_token, run.last_token + 1)
        for place in (each for kind in run.request.held for each in self._layout.places_of(kind)):
            if place.stage == Stage.AFTER_HEADS and place.layer >= run.first_layer:
                unpatched = self._cache.read(run.request.prompt, Tap(place), recomputed)
                rows = [offset + index for index in recomputed]
                self._writes[place].append(_Access(Tap(place), rows, unpatched))
        for edit in run.own_edits:
            tap, rows = self._layout.tap(edit.site), [offset + index for index in edit.indices]
            self._writes[tap.place].append(_Access(tap, rows, edit.values, edit.adds))
        for readout in run.request.readouts:
            tap = self._layout.tap(readout.site)
            rows = [offset + index for index in readout.indices if index >= run.first_token]
            if rows and run.first_layer <= joining_layer(tap.place):
                self._read_for[run, readout] = _Access(tap, rows)
                self._reads[tap.place].append(self._read_for[run, readout])

    def _value(self, run: PatchedRun, readout: Readout) -> Tensor:
        """What the run's edits cannot have reached comes from the unpatched run."""
        read = self._read_for.get((run, readout))
        if read and len(read.rows) == len(readout.indices):
            return read.values
        tap = self._layout.tap(readout.site)
        values = self._cache.read(run.request.prompt, tap, readout.indices)
        if read:
            recomputed = [n for n, index in enumerate(readout.indices) if index >= run.first_token]
            values[recomputed] = read.values
        return values

    def _attend(self, layer: int, hidden: Tensor) -> Tensor:
        """The heads' outputs for the runs that are under way."""
        visits = self._visits(layer, Stage.HEAD_INPUTS)
        if len(hidden) and (visits or not self._holds_heads):
            keys_and_values = self._cache.keys_and_values(layer, self._attended_rows)
            arguments = self._pack.arguments(layer, len(hidden), keys_and_values)
            block = self._cache.decoder.blocks[layer]
            heads = up_to_heads(block, hidden, arguments, visits, self._pack.n_cached)
            if not self._holds_heads:
                return heads
        return self._cache.heads(layer)[self._cache_rows[: len(hidden)]]

    def _complete(self, layer: int, hidden: Tensor, heads: Tensor) -> Tensor:
        """The layer's output, for the runs under way and for those that join here."""
        cache, n_under_way = self._cache, len(hidden)
        joining = self._cache_rows[n_under_way : self._rows_after.get(layer, n_under_way)]
        if len(joining):
            entering = cache.entering(layer)[joining]
            hidden = torch.cat([hidden.to(entering), entering])
            heads = torch.cat([heads, cache.heads(layer)[joining]])
        for place in self._places[layer, Stage.HEADS]:
            heads = self._access(place, heads)

        rows = self._rows_to_complete(layer, n_under_way)
        block, arguments = cache.decoder.blocks[layer], cache.arguments[layer]
        if rows and len(rows) == len(hidden):
            visits = self._visits(layer, Stage.AFTER_HEADS)
            output = from_heads(block, hidden, heads, arguments, visits)
        else:
            output = cache.entering(layer + 1)[self._cache_rows[: len(hidden)]]
            if rows:
                visits = self._visits(layer, Stage.AFTER_HEADS, rows)
                output[rows] = from_heads(block, hidden[rows], heads[rows], arguments, visits)
        # Sorted, since the final state is read after the last layer's output is edited.
        for place in sorted(self._places[layer, Stage.LAYER_OUTPUT], key=lambda each: each.stage):
            output = self._access(place, output)
        return output

    def _rows_to_complete(self, layer: int, n_under_way: int) -> list[int]:
        """Where a run joins, only edited tokens change. In the last layer, only read ones count."""
        edited = self._rows_of(self._writes, layer, Stage.HEADS, Stage.AFTER_HEADS)
        changed = edited.union(range(n_under_way))
        if layer == self._last_layer:
            changed &= self._rows_of(self._reads, layer, Stage.LAYER_OUTPUT)
        return sorted(changed | self._rows_of(self._reads, layer, Stage.AFTER_HEADS))

    def _rows_of(
        self, accesses: dict[Place, list[_Access]], layer: int, *stages: Stage
    ) -> set[int]:
        places = [place for stage in stages for place in self._places[layer, stage]]
        return {row for place in places for access in accesses[place] for row in access.rows}

    def _visits(self, layer: int, stage: Stage, rows: list[int] | None = None) -> Visits:
        """For a part of a layer that runs on those `rows` of the pack, or on its first ones."""

        def visit(place: Place, activation: Tensor) -> Tensor:
            if rows is None:
                return self._access(place, activation[0])[None]
            whole_pack = activation.new_zeros(len(self._cache_rows), activation.shape[2])
            whole_pack[rows] = activation[0]
            return self._access(place, whole_pack)[None, rows]

        return {place: partial(visit, place) for place in self._places[layer, stage]}

    def _access(self, place: Place, activation: Tensor) -> Tensor:
        """The activation after the edits at a place. The reads there see that."""
        if self._writes[place]:
            activation = activation.clone()  # the layer may use it elsewhere, as its residual
        for write in self._writes[place]:
            write.tap.write(activation, write.rows, write.values, write.adds)
        for read in self._reads[place]:
            read.values = read.tap.read(activation, read.rows)
        return activation

    def _lay_out(self) -> tuple[Pack, Tensor]:
        """The pack, and the rows of the cache that it attends to.

        A run sees its own tokens, and before them its parent's and its prompt's unpatched ones.
        """
        runs, positions = self._runs, self._cache.positions
        sees_in_cache = torch.zeros(len(runs), len(positions), dtype=torch.bool)
        run_of_row = torch.repeat_interleave(torch.tensor([len(r.recomputed_rows) for r in runs]))
        sees_in_pack = torch.arange(len(runs))[:, None] == run_of_row
        for number, run in enumerate(runs):
            sees_in_cache[number, run.unchanged_rows] = True
            if parent := run.parent:
                offset = self._offset[parent]
                sees_in_pack[number, offset + parent.first_token : offset + run.first_token] = True
        attended_rows = sees_in_cache.any(dim=0).nonzero()[:, 0]
        visible = torch.cat([sees_in_cache[:, attended_rows], sees_in_pack], dim=1)[run_of_row]
        all_positions = positions[torch.cat([attended_rows, self._cache_rows])]
        return Pack(self._cache.arguments, all_positions, visible), attended_rows
