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
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gps_metrics.data.sites import Head, Site
from gps_metrics.engine.anatomy.layout import WITHIN_ATTENTION, Address, Layout, Place, Stage
from gps_metrics.engine.executors.packed.packing import Pack
from gps_metrics.engine.executors.packed.unpatched import ActivationCache
from gps_metrics.engine.executors.passes import Hooks
from gps_metrics.engine.numerics.transfers import as_index, index_for, take
from gps_metrics.engine.request import Edit, Readout, Request, Unsupported


def joining_layer(place: Place) -> int:
    """The last layer at which a run can start and still pass through `place`.

    A run joins a layer after its heads, so to reach anything before them it joins a layer earlier.
    """
    return place.layer - (place.stage < Stage.HEADS)


class PatchedRuns:
    """Runs of the request with that `number`, computed from `first_layer` and `first_token` on.

    A single run may continue a `parent`, which makes the same first edits. It then attends to the
    parent's tokens, and starts where its own further edits do.
    """

    def __init__(
        self, number: int, request: Request, layout: Layout, parent: "PatchedRuns | None" = None
    ) -> None:
        self.number, self.request, self.parent, self._layout = number, request, parent, layout
        n_inherited = len(parent.request.edits) if parent else 0
        self.own_edits: Sequence[Edit] = request.edits[n_inherited:]
        places = [layout.address(edit.site).place for edit in request.edits]
        self.first_layer: int = min(map(joining_layer, places))
        self.first_token: int = _first_token(self.own_edits)
        # Tokens after the last that is edited or read cannot matter.
        used: list[Edit | Readout] = [*request.edits, *request.readouts]
        self.last_token: int = max(max(each.indices) for each in used)
        self.n_tokens = self.last_token + 1 - self.first_token  # that each run computes anew
        self.n_rows = self.n_tokens * request.n_runs

    def only(self, start: int, stop: int) -> "PatchedRuns":
        """Those of its runs."""
        some = self.request.of_runs(start, stop)
        return self if some is self.request else PatchedRuns(self.number, some, self._layout)

    def beside(self, others: Iterable["PatchedRuns"]) -> "PatchedRuns":
        """This run as a continuation of the first of `others` that it can continue, if any."""
        may_continue = self.request.n_runs == 1 and len(self.own_edits) > 1
        parent = next(filter(self._continues, others), None) if may_continue else None
        return PatchedRuns(self.number, self.request, self._layout, parent) if parent else self

    def _continues(self, other: "PatchedRuns") -> bool:
        """Whether it makes the other's edits, and edits and reads only later tokens besides."""
        n_shared = len(other.own_edits)
        shared, further = self.own_edits[:n_shared], self.own_edits[n_shared:]
        if not further or other.parent or other.first_layer != self.first_layer:
            return False
        if other.request.prompt != self.request.prompt or other.request.n_runs > 1:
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
class _Write:
    """At some rows of the pack, each of which has its own one of the place's `parts`."""

    address: Address
    rows: list[int]
    parts: list[int]
    values: list[Any]  # tensors for the rows in turn, or one function
    adds: bool

    def make(self, activation: Tensor) -> None:
        values = torch.cat(self.values) if self.values[1:] else self.values[0]
        if len(set(self.parts)) > 1:
            self.address.write_parts(activation, self.rows, self.parts, values, self.adds)
        else:
            self.address._replace(part=self.parts[0]).write(
                activation, self.rows, values, self.adds
            )


class _Read:
    """Of one site, for several readouts. `make` gives it the `values` of each."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self.counts: list[int] = []
        self.values: Sequence[Tensor] = ()

    def make(self, address: Address, activation: Tensor) -> None:
        self.values = address.read(activation, self.rows).split(self.counts)


class _Accesses:
    """All that a pack's runs write and read, by place. What is alike takes one operation."""

    def __init__(self) -> None:
        self._writes: dict[Place, dict[tuple[Any, ...], _Write]] = defaultdict(dict)
        self._reads: dict[Place, dict[Address, _Read]] = defaultdict(dict)
        self._places: dict[int, dict[Place, None]] = defaultdict(dict)  # by layer

    def add_write(self, turn: int, address: Address, rows: list[int], edit: Edit) -> None:
        """A run's edits of one place are made in their `turn`. Two runs' edits cannot meet."""
        values, place = edit.values, address.place
        kind: object = rows[0]  # which no other edit has in this turn
        if isinstance(values, Tensor) and not address.coordinates:
            kind = address.n_parts, edit.adds, values.dtype, values.device
        if (write := self._writes[place].get((turn, kind))) is None:
            write = self._writes[place][turn, kind] = _Write(address, [], [], [], edit.adds)
            self._places[place.layer][place] = None
        parts = [site.part for site in edit.site_by_run for _ in edit.indices]
        write.rows += rows
        write.parts += parts or [address.part] * len(rows)
        write.values.append(values)

    def add_read(self, address: Address, rows: list[int]) -> tuple[_Read, int]:
        """The read that will have those rows, and which of its `values` they will be."""
        self._places[address.place.layer][address.place] = None
        read = self._reads[address.place].setdefault(address, _Read())
        read.rows += rows
        read.counts.append(len(rows))
        return read, len(read.counts) - 1

    @property
    def last_layer_read(self) -> int:
        return max((place.layer for place in self._reads), default=-1)

    def places(self, layer: int, *stages: Stage) -> list[Place]:
        """Those in a layer that have an access, in the order of the `stages`."""
        return [place for stage in stages for place in self._places[layer] if place.stage == stage]

    def rows_written(self, layer: int, *stages: Stage) -> list[int]:
        by_place = (self._writes.get(place, {}) for place in self.places(layer, *stages))
        return list(chain.from_iterable(each.rows for at in by_place for each in at.values()))

    def rows_read(self, layer: int, *stages: Stage) -> list[int]:
        by_place = (self._reads.get(place, {}) for place in self.places(layer, *stages))
        return list(chain.from_iterable(each.rows for at in by_place for each in at.values()))

    def make(self, place: Place, activation: Tensor) -> Tensor:
        """The activation, [row, feature], after the writes at a place. The reads there see that."""
        if writes := self._writes.get(place):
            activation = activation.clone()  # the layer may use it elsewhere, as its residual
            for turn_and_kind in sorted(writes, key=lambda each: each[0]):
                writes[turn_and_kind].make(activation)
        for address, read in self._reads.get(place, {}).items():
            read.make(address, activation)
        return activation

    def make_at(self, layer: int, stages: Sequence[Stage], activation: Tensor) -> Tensor:
        """`make`, at each place of those stages in turn."""
        for place in self.places(layer, *stages):
            activation = self.make(place, activation)
        return activation


# Both are of a layer's output, since the final norm is applied later.
_AT_THE_END = (Stage.LAYER_OUTPUT, Stage.FINAL_STATE)


class PatchedBatch:
    """Runs that are sorted by first layer. In all of them, those kinds of site are `held`."""

    def __init__(
        self,
        patched: Sequence[PatchedRuns],
        layout: Layout,
        cache: ActivationCache,
        held: tuple[type[Site], ...],
    ) -> None:
        self._patched, self._layout, self._cache = patched, layout, cache
        self._holds_heads = Head in held
        self._held = [at for kind in held if kind is not Head for at in layout.places_of(kind)]
        if any(place.stage != Stage.AFTER_HEADS for place in self._held):
            raise Unsupported("a layer's output, or what its heads read, is held")

        self._first_row: dict[PatchedRuns, int] = {}
        # By layer, how many rows are under way once its runs have joined.
        self._n_rows_after: dict[int, int] = {}
        self._accesses = _Accesses()
        self._read_for: dict[tuple[PatchedRuns, Readout], tuple[_Read, int]] = {}
        # For each row of the pack, the row of the cache that it stands for.
        stands_for: list[int] = []
        for runs in patched:
            self._first_row[runs] = len(stands_for)
            recomputed = cache.rows[runs.request.prompt][runs.first_token : runs.last_token + 1]
            stands_for += recomputed * runs.request.n_runs
            self._n_rows_after[runs.first_layer] = len(stands_for)
            self._add_writes(runs)
            self._add_reads(runs)
        self._cache_rows = as_index(stands_for)
        self._last_layer = self._accesses.last_layer_read

    def answers(self) -> list[list[Tensor]]:
        """Run the batch, and give each request's readouts. Final states lack the final norm."""
        from_the_start = self._cache_rows[: self._n_rows_after.get(-1, 0)]
        hidden = take(self._cache.entering(0), from_the_start)  # [row under way, feature]
        hidden = self._accesses.make_at(0, [Stage.EMBEDDING], hidden)
        for layer in range(max(0, self._patched[0].first_layer), self._last_layer + 1):
            heads = self._attend(layer, hidden)
            hidden = self._complete(layer, hidden, heads)
        return [[self._value(runs, at) for at in runs.request.readouts] for runs in self._patched]

    def _rows(self, runs: PatchedRuns, indices: Sequence[int]) -> list[int]:
        """The pack's rows for those tokens, in each of the runs in turn."""
        start = self._first_row[runs] - runs.first_token
        offsets = range(start, start + runs.n_rows, runs.n_tokens)
        return [offset + index for offset in offsets for index in indices]

    def _add_writes(self, runs: PatchedRuns) -> None:
        turns: dict[Place, int] = {}
        for edit in runs.own_edits:
            address = self._layout.address(edit.site)
            turn = turns[address.place] = turns.get(address.place, 0) + 1
            self._accesses.add_write(turn, address, self._rows(runs, edit.indices), edit)

    def _add_reads(self, runs: PatchedRuns) -> None:
        """Of those layers and tokens that their edits can reach."""
        for readout in runs.request.readouts:
            address = self._layout.address(readout.site)
            if address.place.stage == Stage.WEIGHTS:
                raise Unsupported("a patched run's attention pattern is asked for")
            reached = [index for index in readout.indices if index >= runs.first_token]
            if reached and runs.first_layer <= joining_layer(address.place):
                rows = self._rows(runs, reached)
                self._read_for[runs, readout] = self._accesses.add_read(address, rows)

    def _value(self, runs: PatchedRuns, readout: Readout) -> Tensor:
        """What the edits cannot have reached comes from the unpatched run."""
        if (runs, readout) not in self._read_for:
            return self._cache.answer(runs.request, readout)
        read, number = self._read_for[runs, readout]
        if min(readout.indices) >= runs.first_token:
            return read.values[number]
        values = self._cache.answer(runs.request, readout)
        indices = list(readout.indices) * runs.request.n_runs
        reached = [row for row, index in enumerate(indices) if index >= runs.first_token]
        values[index_for(values, reached)] = read.values[number]
        return values

    def _attend(self, layer: int, hidden: Tensor) -> Tensor:
        """The heads' outputs, [row, feature], for the rows that are under way."""
        cache, cache_rows = self._cache, self._cache_rows[: len(hidden)]
        hooks = self._hooks(layer, WITHIN_ATTENTION, cache_rows)
        # Held heads need no attention, unless what they read is asked for.
        if len(hidden) and (hooks or not self._holds_heads):
            pack, attended_rows = self._laid_out
            earlier = cache.keys_and_values(layer, attended_rows)
            heads = cache.up_to_heads(layer, cache_rows, hidden, pack, earlier, hooks)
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

        is_wanted = self._rows_to_complete(layer, n_under_way, len(hidden))
        if len(hidden) and is_wanted.all():
            hooks = self._hooks(layer, [Stage.AFTER_HEADS], cache_rows)
            output = cache.from_heads(layer, cache_rows, hidden, heads, hooks)
        else:
            output = take(cache.entering(layer + 1), cache_rows)
            if len(rows := torch.from_numpy(np.flatnonzero(is_wanted))):
                hooks = self._hooks(layer, [Stage.AFTER_HEADS], cache_rows[rows], rows)
                inputs = cache_rows[rows], take(hidden, rows), take(heads, rows)
                output[index_for(output, rows)] = cache.from_heads(layer, *inputs, hooks)
        return self._accesses.make_at(layer, _AT_THE_END, output)

    def _rows_to_complete(self, layer: int, n_under_way: int, n_rows: int) -> NDArray[np.bool_]:
        """Where a run joins, only edited tokens change. In the last layer, only read ones count."""
        is_wanted = np.arange(n_rows) < n_under_way
        is_wanted[self._accesses.rows_written(layer, Stage.HEADS, Stage.AFTER_HEADS)] = True
        if layer == self._last_layer:
            is_read = np.zeros(n_rows, dtype=bool)
            is_read[self._accesses.rows_read(layer, *_AT_THE_END)] = True
            is_wanted &= is_read
        is_wanted[self._accesses.rows_read(layer, Stage.AFTER_HEADS)] = True
        return is_wanted

    def _hooks(
        self, layer: int, stages: Sequence[Stage], cache_rows: Tensor, rows: Tensor | None = None
    ) -> Hooks:
        """For a part of a layer that runs on those `rows` of the pack, or on its first ones.

        They stand for the `cache_rows`. What is held comes first, so edits have the last word.
        """
        accessed = self._accesses.places(layer, *stages)
        # Computing these runs the layer, which a hook cannot do.
        held = {
            at: self._cache.at(at) for at in self._held if at.layer == layer and at.stage in stages
        }

        def hook(place: Place, activation: Tensor) -> Tensor:
            by_row = take(held[place], cache_rows) if place in held else activation[0]
            if rows is None or place not in accessed:
                return self._accesses.make(place, by_row)[None]
            # Accesses go by the pack's rows, so the others are filled in, and then dropped.
            whole_pack = by_row.new_zeros(len(self._cache_rows), by_row.shape[1])
            index = index_for(whole_pack, rows)
            whole_pack[index] = by_row
            return self._accesses.make(place, whole_pack)[None, index]

        return {place: partial(hook, place) for place in [*accessed, *held]}

    @cached_property
    def _laid_out(self) -> tuple[Pack, Tensor]:
        """The pack, and the rows of the cache that it attends to.

        A run sees its own tokens, and before them its parent's and its prompt's unpatched ones.
        """
        patched, cache = self._patched, self._cache
        n_runs, n_tokens = [x.request.n_runs for x in patched], [x.n_tokens for x in patched]
        request_of_run = np.repeat(np.arange(len(patched)), n_runs)
        run_of_row = np.repeat(np.arange(len(request_of_run)), np.repeat(n_tokens, n_runs))

        sees_in_cache = np.zeros((len(patched), cache.n_tokens), dtype=bool)  # [request, its row]
        sees_in_pack = run_of_row[:, None] == run_of_row  # [row, row]
        for number, runs in enumerate(patched):
            n_unchanged = (runs.parent or runs).first_token
            sees_in_cache[number, cache.rows[runs.request.prompt][:n_unchanged]] = True
            if parent := runs.parent:
                own, theirs = self._first_row[runs], self._first_row[parent]
                n_inherited = runs.first_token - parent.first_token
                sees_in_pack[own : own + runs.n_rows, theirs : theirs + n_inherited] = True
        attended_rows = np.flatnonzero(sees_in_cache.any(axis=0))
        row_sees = sees_in_cache[:, attended_rows][request_of_run[run_of_row]]
        in_cache = np.concatenate([attended_rows, self._cache_rows.numpy()])
        pack = cache.pack_of(in_cache, np.hstack([row_sees, sees_in_pack]))
        return pack, torch.from_numpy(attended_rows)
