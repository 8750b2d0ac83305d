"""Several patched runs, carried through the layers side by side in one pack.

A pack has a row for each token that a run computes anew. Up to a run's first edit it is the
unpatched run, so it joins the pack only in the layer of that edit, with its rows from the cache.
Runs are sorted by that layer, so the rows under way are always the pack's first ones:

                 run A, edited in layer 1     run B, edited in layer 3
    layer 1      joins after the heads
    layer 2      attends, and completes
    layer 3      attends, and completes       joins after the heads
    layer 4      attends, and completes       attends, and completes

A row of the pack stands for the row of the cache that has the same token of the same prompt.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from gps_metrics.engine.anatomy.layout import Address, Layout, Place, Stage
from gps_metrics.engine.executors.packed.packing import Pack
from gps_metrics.engine.executors.packed.unpatched import ActivationCache
from gps_metrics.engine.executors.passes import Hooks
from gps_metrics.engine.numerics.transfers import index_for, take
from gps_metrics.engine.request import Edit, Readout, Request


def joining_layer(place: Place) -> int:
    """The last layer at which a run can start and still pass through `place`.

    A run joins a layer after its heads, so to reach anything before them it joins a layer earlier.
    """
    return place.layer - (place.stage < Stage.HEADS)


class PatchedRun:
    """A request with edits, which is computed from `first_layer` and `first_token` on.

    A run may continue a `parent`, which makes the same first edits. It then attends to the
    parent's tokens, and starts where its own further edits do.
    """

    def __init__(
        self,
        request: Request,
        layout: Layout,
        cache: ActivationCache,
        parent: "PatchedRun | None" = None,
    ) -> None:
        self.request, self.parent = request, parent
        self._layout, self._cache = layout, cache
        n_inherited = len(parent.request.edits) if parent else 0
        self.own_edits: Sequence[Edit] = request.edits[n_inherited:]
        places = [layout.address(edit.site).place for edit in request.edits]
        self.first_layer: int = min(map(joining_layer, places))
        self.first_token: int = _first_token(self.own_edits)
        # Tokens after the last that is edited or read cannot matter.
        used: list[Edit | Readout] = [*request.edits, *request.readouts]
        self.last_token: int = max(max(each.indices) for each in used)
        rows = cache.rows[request.prompt][: self.last_token + 1]
        # Rows of the cache: those that it attends to as they are, and those that it computes anew.
        self.unchanged_rows = rows[: (parent or self).first_token]
        self.recomputed_rows = rows[self.first_token :]

    def beside(self, others: Iterable["PatchedRun"]) -> "PatchedRun":
        """This run as a continuation of the first of `others` that it can continue, if any."""
        parent = next(filter(self._continues, others), None) if len(self.own_edits) > 1 else None
        return PatchedRun(self.request, self._layout, self._cache, parent) if parent else self

    def _continues(self, other: "PatchedRun") -> bool:
        """Whether it makes the other's edits, and edits and reads only later tokens besides."""
        n_shared = len(other.own_edits)
        shared, further = self.own_edits[:n_shared], self.own_edits[n_shared:]
        if not further or other.parent or other.first_layer != self.first_layer:
            return False
        if (other.request.prompt, other.request.held) != (self.request.prompt, self.request.held):
            return False
        start = _first_token(further)
        edits_later = all(max(edit.indices) < start <= other.last_token + 1 for edit in shared)
        reads_later = all(min(readout.indices) >= start for readout in self.request.readouts)
        return edits_later and reads_later and all(map(_are_same, shared, other.own_edits))


def _are_same(edit: Edit, other: Edit) -> bool:
    # Runs mostly share the very edit, and to compare its values would wait for a GPU.
    return (edit is other and not edit.adds) or edit.is_same_as(other)


def _first_token(edits: Iterable[Edit]) -> int:
    return min(min(edit.indices) for edit in edits)


@dataclass
class _Access:
    """A write or a read of a site, at some rows of the pack. A read fills in `values`."""

    address: Address
    rows: list[int]
    values: Any = None
    adds: bool = False


class _Accesses:
    """All that a pack's runs write and read, by place."""

    def __init__(self) -> None:
        self.writes: dict[Place, list[_Access]] = defaultdict(list)
        self.reads: dict[Place, list[_Access]] = defaultdict(list)

    def places(self, layer: int, *stages: Stage) -> list[Place]:
        """Those in a layer that have an access, in the order of the `stages`."""
        in_layer = [place for place in {**self.writes, **self.reads} if place.layer == layer]
        return [place for stage in stages for place in in_layer if place.stage == stage]

    def rows_written(self, layer: int, *stages: Stage) -> set[int]:
        writes = chain.from_iterable(self.writes.get(at, ()) for at in self.places(layer, *stages))
        return {row for write in writes for row in write.rows}

    def rows_read(self, layer: int, *stages: Stage) -> set[int]:
        reads = chain.from_iterable(self.reads.get(at, ()) for at in self.places(layer, *stages))
        return {row for read in reads for row in read.rows}

    def make(self, place: Place, activation: Tensor) -> Tensor:
        """The activation, [row, feature], after the writes at a place. The reads there see that."""
        if place in self.writes:
            activation = activation.clone()  # the layer may use it elsewhere, as its residual
        for write in self.writes.get(place, ()):
            write.address.write(activation, write.rows, write.values, write.adds)
        for read in self.reads.get(place, ()):
            read.values = read.address.read(activation, read.rows)
        return activation

    def make_at(self, layer: int, stages: Sequence[Stage], activation: Tensor) -> Tensor:
        """`make`, at each place of those stages in turn."""
        for place in self.places(layer, *stages):
            activation = self.make(place, activation)
        return activation


# Both are of a layer's output, since the final norm is applied later.
_AT_THE_END = (Stage.LAYER_OUTPUT, Stage.FINAL_STATE)


class PatchedBatch:
    """Runs that are sorted by first layer.

    With `holds_heads`, every head that is not edited keeps its unpatched output.
    """

    def __init__(
        self, runs: Sequence[PatchedRun], layout: Layout, cache: ActivationCache, holds_heads: bool
    ) -> None:
        self._runs, self._layout, self._cache, self._holds_heads = runs, layout, cache, holds_heads
        # For each row of the pack, the row of the cache that it stands for.
        self._cache_rows = torch.cat([run.recomputed_rows for run in runs])
        # A run's token i is the pack's row `offset + i`.
        self._offset: dict[PatchedRun, int] = {}
        # By layer, how many rows are under way once its runs have joined.
        self._n_rows_after: dict[int, int] = {}
        self._accesses = _Accesses()
        self._read_for: dict[tuple[PatchedRun, Readout], _Access] = {}
        n_rows = 0
        for run in runs:
            self._offset[run] = n_rows - run.first_token
            n_rows += len(run.recomputed_rows)
            self._n_rows_after[run.first_layer] = n_rows
            self._add_writes(run)
            self._add_reads(run)
        self._last_layer = max((place.layer for place in self._accesses.reads), default=-1)
        self._pack, self._attended_rows = self._lay_out()

    def answers(self) -> list[list[Tensor]]:
        """Run the batch, and give each run's readouts. Final states still lack the final norm."""
        from_the_start = self._cache_rows[: self._n_rows_after.get(-1, 0)]
        hidden = take(self._cache.entering(0), from_the_start)  # [row under way, feature]
        hidden = self._accesses.make_at(0, [Stage.EMBEDDING], hidden)
        for layer in range(max(0, self._runs[0].first_layer), self._last_layer + 1):
            heads = self._attend(layer, hidden)
            hidden = self._complete(layer, hidden, heads)
        return [[self._value(run, each) for each in run.request.readouts] for run in self._runs]

    def _add_writes(self, run: PatchedRun) -> None:
        """What it holds after the heads, and then its edits, which have the last word."""
        offset, recomputed = self._offset[run], range(run.first_token, run.last_token + 1)
        for place in chain.from_iterable(map(self._layout.places_of, run.request.held)):
            if place.stage == Stage.AFTER_HEADS and place.layer >= run.first_layer:
                unpatched = self._cache.read(run.request.prompt, Address(place), recomputed)
                rows = [offset + index for index in recomputed]
                self._accesses.writes[place].append(_Access(Address(place), rows, unpatched))
        for edit in run.own_edits:
            address, rows = (
                self._layout.address(edit.site),
                [offset + index for index in edit.indices],
            )
            self._accesses.writes[address.place].append(
                _Access(address, rows, edit.values, edit.adds)
            )

    def _add_reads(self, run: PatchedRun) -> None:
        """Of those layers and tokens that its edits can reach."""
        offset = self._offset[run]
        for readout in run.request.readouts:
            address = self._layout.address(readout.site)
            rows = [offset + index for index in readout.indices if index >= run.first_token]
            if rows and run.first_layer <= joining_layer(address.place):
                self._read_for[run, readout] = _Access(address, rows)
                self._accesses.reads[address.place].append(self._read_for[run, readout])

    def _value(self, run: PatchedRun, readout: Readout) -> Tensor:
        """What the run's edits cannot have reached comes from the unpatched run."""
        read = self._read_for.get((run, readout))
        if read and len(read.rows) == len(readout.indices):
            return read.values
        address = self._layout.address(readout.site)
        values = self._cache.read(run.request.prompt, address, readout.indices)
        if read:
            recomputed = [n for n, index in enumerate(readout.indices) if index >= run.first_token]
            values[index_for(values, recomputed)] = read.values
        return values

    def _attend(self, layer: int, hidden: Tensor) -> Tensor:
        """The heads' outputs, [row, feature], for the rows that are under way."""
        cache, cache_rows = self._cache, self._cache_rows[: len(hidden)]
        hooks = self._hooks(layer, Stage.HEAD_INPUTS)
        # Held heads need no attention, unless what they read is asked for.
        if len(hidden) and (hooks or not self._holds_heads):
            earlier = cache.keys_and_values(layer, self._attended_rows)
            heads = cache.up_to_heads(layer, cache_rows, hidden, self._pack, earlier, hooks)
            if not self._holds_heads:
                return heads
        return take(cache.heads(layer), cache_rows)

    def _complete(self, layer: int, hidden: Tensor, heads: Tensor) -> Tensor:
        """The layer's output, for the rows under way and for those that join here."""
        cache, n_under_way = self._cache, len(hidden)
        cache_rows = self._cache_rows[: self._n_rows_after.get(layer, n_under_way)]
        if len(joining := cache_rows[n_under_way:]):
            entering = take(cache.entering(layer), joining)
            hidden = torch.cat([hidden.to(entering), entering])
            heads = torch.cat([heads, take(cache.heads(layer), joining)])
        heads = self._accesses.make_at(layer, [Stage.HEADS], heads)

        rows = self._rows_to_complete(layer, n_under_way)
        if rows and len(rows) == len(hidden):
            hooks = self._hooks(layer, Stage.AFTER_HEADS)
            output = cache.from_heads(layer, cache_rows, hidden, heads, hooks)
        else:
            output = take(cache.entering(layer + 1), cache_rows)
            if rows:
                hooks = self._hooks(layer, Stage.AFTER_HEADS, rows)
                inputs = cache_rows[rows], take(hidden, rows), take(heads, rows)
                output[index_for(output, rows)] = cache.from_heads(layer, *inputs, hooks)
        return self._accesses.make_at(layer, _AT_THE_END, output)

    def _rows_to_complete(self, layer: int, n_under_way: int) -> list[int]:
        """Where a run joins, only edited tokens change. In the last layer, only read ones count."""
        edited = self._accesses.rows_written(layer, Stage.HEADS, Stage.AFTER_HEADS)
        changed = edited.union(range(n_under_way))
        if layer == self._last_layer:
            changed &= self._accesses.rows_read(layer, *_AT_THE_END)
        return sorted(changed | self._accesses.rows_read(layer, Stage.AFTER_HEADS))

    def _hooks(self, layer: int, stage: Stage, rows: list[int] | None = None) -> Hooks:
        """For a part of a layer that runs on those `rows` of the pack, or on its first ones."""

        def hook(place: Place, activation: Tensor) -> Tensor:
            if rows is None:
                return self._accesses.make(place, activation[0])[None]
            # Accesses go by the pack's rows, so the others are filled in, and then dropped.
            whole_pack = activation.new_zeros(len(self._cache_rows), activation.shape[2])
            index = index_for(whole_pack, rows)
            whole_pack[index] = activation[0]
            return self._accesses.make(place, whole_pack)[None, index]

        return {place: partial(hook, place) for place in self._accesses.places(layer, stage)}

    def _lay_out(self) -> tuple[Pack, Tensor]:
        """The pack, and the rows of the cache that it attends to.

        A run sees its own tokens, and before them its parent's and its prompt's unpatched ones.
        """
        runs, positions = self._runs, self._cache.positions
        run_of_row = torch.repeat_interleave(torch.tensor([len(r.recomputed_rows) for r in runs]))
        sees_in_cache = torch.zeros(len(runs), len(positions), dtype=torch.bool)  # [run, its row]
        sees_in_pack = torch.arange(len(runs))[:, None] == run_of_row  # [run, row of the pack]
        for number, run in enumerate(runs):
            sees_in_cache[number, run.unchanged_rows] = True
            if parent := run.parent:
                offset = self._offset[parent]
                sees_in_pack[number, offset + parent.first_token : offset + run.first_token] = True
        attended_rows = sees_in_cache.any(dim=0).nonzero()[:, 0]
        run_sees = torch.cat([sees_in_cache[:, attended_rows], sees_in_pack], dim=1)
        all_positions = positions[torch.cat([attended_rows, self._cache_rows])]
        return Pack(self._cache.arguments, all_positions, run_sees[run_of_row]), attended_rows
