"""Making the edits that a pass's tokens carry, which is how every executor runs `with_edits`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from gps_metrics.engine.anatomy.layout import Layout, Place
from gps_metrics.engine.anatomy.points import Hook
from gps_metrics.engine.batching import grouped
from gps_metrics.engine.executors.passes import Hooks
from gps_metrics.engine.request import Edit, TokenEdit, edits_of, features_together

_EVERY_TOKEN = slice(None)


class TokenEdits:
    """The edits of some tokens, which are numbered in their order.

    An activation's rows are those tokens, unless `numbers` says which token each row is of.
    """

    def __init__(self, layout: Layout, tokens: Iterable[int]) -> None:
        self._layout, tokens = layout, list(tokens)
        carriers: dict[TokenEdit, list[int]] = defaultdict(list)
        for number, token in enumerate(tokens):
            for edit in edits_of(token):
                carriers[edit].append(number)

        # At each place, the edits in their order, each with whether each token carries it.
        self._edits: dict[Place, list[tuple[TokenEdit, Tensor]]] = {}
        for edit in sorted(carriers, key=lambda each: each.order):
            carries_it = torch.zeros(len(tokens), dtype=torch.bool)
            carries_it[carriers[edit]] = True
            self._edits.setdefault(layout.address(edit.site).place, []).append((edit, carries_it))

    @property
    def places(self) -> list[Place]:
        """Where there is something to edit."""
        return list(self._edits)

    def apply(
        self, place: Place, activation: Tensor, numbers: Tensor | slice = _EVERY_TOKEN
    ) -> Tensor:
        """The activation, [..., feature], after the edits at that place."""
        if place not in self._edits:
            return activation
        edited = activation.flatten(0, -2).clone()
        # Each call of `with_edits` edits the model that the last one gave.
        for of_one_call in grouped(self._edits[place], key=lambda entry: entry[0].call):
            edits = [
                Edit(edit.site, rows, edit.transform)
                for edit, carries_it in of_one_call
                if (rows := carries_it[numbers].nonzero()[:, 0].tolist())
            ]
            for edit in features_together(edits):
                self._layout.address(edit.site).write(edited, edit.indices, edit.values)
        return edited.view(activation.shape)

    def before(
        self,
        hooks: Hooks,
        numbers: Tensor | slice = _EVERY_TOKEN,
        only: Callable[[Place], bool] = lambda _: True,
    ) -> Hooks:
        """Hooks that make these edits, at the places that `only` takes, and then the `hooks`."""

        def edit_and_call(place: Place, activation: Tensor) -> Tensor:
            edited = self.apply(place, activation, numbers)
            return hooks[place](edited) if place in hooks else edited

        editing: dict[Place, Hook] = {
            place: partial(edit_and_call, place) for place in filter(only, self._edits)
        }
        return {**hooks, **editing}
