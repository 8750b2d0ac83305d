"""What some requests ask of the pass in which each is one row, place by place."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain

from torch import Tensor

from gps_metrics.engine.anatomy.layout import Layout, Place
from gps_metrics.engine.executors.passes import Visits
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.request import Edit, Prompt, Readout, Request


class RequestVisits:
    """`unpatched` gives a prompt's activations, for the sites that a request holds."""

    def __init__(
        self,
        layout: Layout,
        requests: Sequence[Request],
        unpatched: Callable[[Prompt], Mapping[Place, Tensor]],
    ) -> None:
        self._layout, self._requests = layout, requests
        self.token_edits = TokenEdits(layout, chain.from_iterable(r.prompt for r in requests))
        # At each place, with the row of its request.
        self._holds: dict[Place, list[tuple[int, Tensor]]] = defaultdict(list)
        self._edits: dict[Place, list[tuple[int, Edit]]] = defaultdict(list)
        self._readouts: dict[Place, list[tuple[int, Readout]]] = defaultdict(list)
        for row, request in enumerate(requests):
            for place in chain.from_iterable(map(layout.places_of, request.held)):
                self._holds[place].append((row, unpatched(request.prompt)[place]))
            for edit in request.edits:
                self._edits[layout.tap(edit.site).place].append((row, edit))
            for readout in request.readouts:
                self._readouts[layout.tap(readout.site).place].append((row, readout))
        self._seen: dict[tuple[int, Readout], Tensor] = {}

    def editing_and_reading(self) -> Visits:
        """Visits that do all that is asked."""

        def visit(place: Place, activation: Tensor) -> Tensor:
            return self._read(place, self.edited(place, activation))

        places = {**self._holds, **self._edits, **self._readouts}
        return {place: partial(visit, place) for place in places}

    def reading(self) -> Visits:
        """Visits that only make the readouts."""
        return {place: partial(self._read, place) for place in self._readouts}

    def edited(self, place: Place, activation: Tensor) -> Tensor:
        """The activation, [request, token, feature], after the holds and edits at a place."""
        holds, edits = self._holds.get(place, ()), self._edits.get(place, ())
        if holds or edits:
            activation = activation.clone()
        for row, unpatched in holds:
            activation[row] = unpatched
        for row, edit in edits:
            tap = self._layout.tap(edit.site)
            tap.write(activation[row], list(edit.indices), edit.values, edit.adds)
        return activation

    def answers(self) -> list[list[Tensor]]:
        """After the pass: for each request, the values of its readouts."""
        requests = enumerate(self._requests)
        return [[self._seen[row, each] for each in request.readouts] for row, request in requests]

    def _read(self, place: Place, activation: Tensor) -> Tensor:
        for row, readout in self._readouts.get(place, ()):
            tap = self._layout.tap(readout.site)
            self._seen[row, readout] = tap.read(activation[row], list(readout.indices))
        return activation
