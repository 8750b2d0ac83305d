"""Patched runs as branches off the unpatched one, carried through the layers side by side."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from gps_metrics.data.sites import AttnOut, Head, HeadInput, Key, MlpOut, Query, ResidPost, Site, Value
from gps_metrics.models.engine import Cells, Edit, Variant, columns_of
from gps_metrics.models.layers import Visits, from_heads, up_to_heads
from gps_metrics.models.packing import Pack
from gps_metrics.models.trace import Trace


class Branch:
    """The part of a variant that can differ from the unpatched run: from `token` and `layer` on.

    With a `stem`, a branch that has made the variant's earliest edits, it is the part that can differ from that.
    """

    def __init__(self, variant: Variant, trace: Trace, stem: "Branch | None" = None) -> None:
        self.variant, self.stem, self._trace = variant, stem, trace
        self.edits: Sequence[Edit] = variant.edits[len(stem.edits) :] if stem else variant.edits
        # A branch joins a layer after its heads. To change what heads read, it must join a layer earlier.
        self.layer: int = min(edit.site.layer - isinstance(edit.site, HeadInput) for edit in variant.edits)
        self.token: int = min(min(edit.indices) for edit in self.edits)
        self.earlier_rows: Tensor = trace.rows[variant.prompt][: (stem or self).token]
        self.rows = trace.rows[variant.prompt][self.token :]

    def beside(self, others: Iterable["Branch"]) -> "Branch":
        """This branch, grown from the first of `others` that computes its earlier tokens, if one does."""
        stem = next(filter(self._continues, others), None) if len(self.edits) > 1 else None
        return Branch(self.variant, self._trace, stem) if stem else self

    def _continues(self, other: "Branch") -> bool:
        """Whether it makes the other's edits, and then more that are all at later tokens."""
        shared, own = self.edits[: len(other.edits)], self.edits[len(other.edits) :]
        is_path = self.variant.receivers or other.variant.receivers
        if not own or is_path or other.stem or other.variant.prompt != self.variant.prompt:
            return False
        later = min(min(edit.indices) for edit in own) > max(max(edit.indices) for edit in shared)
        return later and other.layer == self.layer and all(map(Edit.is_same_as, shared, other.edits))


class Bundle:
    """Branches, sorted by first layer, in one pack. A token's slot is its place in that pack."""

    def __init__(self, trace: Trace, branches: Sequence[Branch]) -> None:
        self._trace, self._branches = trace, branches
        self._rows = torch.cat([branch.rows for branch in branches])
        self._edits: dict[tuple[int, type[Site]], list[tuple[list[int], Edit]]] = defaultdict(list)
        self._slot_0: list[int] = []  # where each branch's prompt would start
        self._ends: list[int] = []
        for branch in branches:
            start = self._ends[-1] + 1 if self._ends else 0
            self._slot_0.append(start - branch.token)
            self._ends.append(start + len(branch.rows) - 1)
            for edit in branch.edits:
                slots = [self._slot_0[-1] + index for index in edit.indices]
                self._edits[edit.site.layer, type(edit.site)].append((slots, edit))
        self._joined_by = {branch.layer: end + 1 for branch, end in zip(branches, self._ends, strict=True)}
        self._pack, self._context_rows = self._lay_out()

    def finish(self) -> Tensor:
        """Each branch's last state."""
        hidden = self._trace.entering(0)[:0]
        for layer in range(self._branches[0].layer, len(self._trace.stack.blocks)):
            hidden = self._complete(layer, hidden, self._attend(layer, hidden, self._write_inputs(layer)))
        return hidden[self._ends]

    def follow_paths(self) -> list[list[Edit]]:
        """What reaches each branch's receivers while all heads are held: as edits of those receivers."""
        arrived: list[list[Edit]] = [[] for _ in self._branches]
        wanted: dict[tuple[int, type[Site]], list[tuple[int, Cells]]] = defaultdict(list)
        for number, branch in enumerate(self._branches):
            for site, indices in branch.variant.receivers:
                reachable = [index for index in indices if index >= branch.token]
                if reachable and site.layer >= branch.layer + isinstance(site, HeadInput):
                    wanted[site.layer, type(site)].append((number, (site, reachable)))

        def read(layer: int, kind: type[Site], source: Tensor) -> None:
            for number, (site, indices) in wanted[layer, kind]:
                slots = [self._slot_0[number] + index for index in indices]
                arrived[number].append(Edit(site, indices, source[slots, self._columns(site, source)]))

        hidden = self._trace.entering(0)[:0]
        for layer in range(self._branches[0].layer, max((layer for layer, _ in wanted), default=-1) + 1):
            if any(wanted[layer, kind] for kind in (Query, Key, Value)):
                self._attend(layer, hidden, {kind: partial(read, layer, kind) for kind in (Query, Key, Value)})
            hidden = self._complete(layer, hidden, self._trace.heads(layer)[self._rows[: len(hidden)]])
            read(layer, ResidPost, hidden)
        return arrived

    def _attend(self, layer: int, hidden: Tensor, visits: Visits) -> Tensor:
        if not len(hidden):
            return self._trace.heads(layer)[:0]
        call = self._pack.call(layer, len(hidden), self._trace.context(layer, self._context_rows))
        return up_to_heads(self._trace.stack.blocks[layer], hidden, call, visits)

    def _complete(self, layer: int, hidden: Tensor, heads: Tensor) -> Tensor:
        """The rest of a layer, for the branches under way and for those that join here."""
        trace, under_way = self._trace, len(hidden)
        joining = self._rows[under_way : self._joined_by.get(layer, under_way)]
        if len(joining):
            entering = trace.entering(layer)[joining]
            hidden, heads = torch.cat([hidden.to(entering), entering]), torch.cat([heads, trace.heads(layer)[joining]])
        self._write(layer, Head, heads)

        # Where a branch joins, only its edited tokens change. After the last layer, only last tokens matter.
        changed = set(range(under_way))
        changed.update(slot for kind in (Head, AttnOut, MlpOut) for at, _ in self._edits[layer, kind] for slot in at)
        slots = sorted(changed.intersection(self._ends) if layer == len(trace.stack.blocks) - 1 else changed)
        edited = [kind for kind in (AttnOut, MlpOut) if self._edits[layer, kind]]
        visits: Visits = {kind: partial(self._write, layer, kind, among=slots) for kind in edited}
        run = partial(from_heads, trace.stack.blocks[layer], call=trace.calls[layer], visits=visits)
        if len(slots) == len(hidden):
            output = run(hidden, heads)
        else:
            output = trace.entering(layer + 1)[self._rows[: len(hidden)]]
            if slots:
                output[slots] = run(hidden[slots], heads[slots])
        self._write(layer, ResidPost, output)
        return output

    def _write_inputs(self, layer: int) -> Visits:
        edited = any(self._edits[layer, kind] for kind in (Query, Key, Value))
        return {kind: partial(self._write, layer, kind) for kind in (Query, Key, Value) if edited}

    def _write(self, layer: int, kind: type[Site], target: Tensor, among: list[int] | None = None) -> None:
        """Make the edits in `target`, whose rows are the slots in `among`, or else all slots."""
        if among is not None:
            whole = target.new_zeros(len(self._rows), target.shape[1])
            whole[among] = target
            self._write(layer, kind, whole)
            target.copy_(whole[among])
            return
        for slots, edit in self._edits[layer, kind]:
            target[slots, self._columns(edit.site, target)] = edit.values.to(target)

    def _columns(self, site: Site, activation: Tensor) -> slice:
        return columns_of(site, activation.shape[1], self._trace.stack.n_heads)

    def _lay_out(self) -> tuple[Pack, Tensor]:
        """A branch sees its own tokens, and before them its stem's and its prompt's unpatched ones."""
        positions = self._trace.positions
        sees = torch.zeros(len(self._branches), len(positions), dtype=torch.bool)
        for number, branch in enumerate(self._branches):
            sees[number, branch.earlier_rows] = True
        context_rows = sees.any(dim=0).nonzero()[:, 0]
        owner = torch.repeat_interleave(torch.tensor([len(branch.rows) for branch in self._branches]))
        in_pack = torch.arange(len(self._branches))[:, None] == owner
        for number, branch in enumerate(self._branches):
            if branch.stem:
                slot_0 = self._slot_0[self._branches.index(branch.stem)]
                in_pack[number, slot_0 + branch.stem.token : slot_0 + branch.token] = True
        visible = torch.cat([sees[:, context_rows], in_pack], dim=1)[owner]
        return Pack(self._trace.calls, positions[torch.cat([context_rows, self._rows])], visible), context_rows
