"""The words of one prompt at a route's positions, for its figure."""

from collections.abc import Iterable
from copy import copy
from itertools import groupby

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.results.route_figures import ends_of
from gps_metrics.data.sites import Position
from gps_metrics.engine.text.positions import Positions, stretches_between
from gps_metrics.experiments.circuits.routes import require_the_routes_names
from gps_metrics.experiments.harness.arguments import require_model
from gps_metrics.model import Model


def with_words(model: Model, pair: Pair, route: Circuit) -> Circuit:
    """The same `route`, to be drawn along the `pair`'s clean prompt: in its order, with its words.

    A route from `find_circuit` has those of its first pair. They are saved with it, and change no
    measurement. The `model` only divides the prompt into tokens.
    """
    require_model(model)
    if not isinstance(pair, Pair):
        raise CircuitError(f"with_words got a {type(pair).__name__}. Pass one pair, as pairs[0].")
    if not (isinstance(route, Circuit) and route.flows):
        raise CircuitError(f"{route!s:.60} is not a route. Pass a Circuit of flows.")
    (item,) = model.backend.encode([pair])
    require_the_routes_names(route, item)
    prompt, stretches = item.positions("clean"), stretches_between(pair.positions)
    used = dict.fromkeys(end for flow in route.flows for end in ends_of(flow))
    # Between the stretches of a route stand those that it leaves out, so the prompt reads on.
    shown: list[Position] = [x for x in stretches if x in used or prompt.within(x)]
    shown = shown if any(stretch in used for stretch in stretches) else []
    shown += [position for position in used if position not in shown]
    worded = copy(route)
    worded._words = {
        str(position): _text_of(prompt, position) for position in _in_order(prompt, shown)
    }
    return worded


def _in_order(prompt: Positions, positions: list[Position]) -> list[Position]:
    """By their first tokens. An empty stretch stays behind what it is listed after."""
    starts: dict[Position, int] = {}
    start = 0
    for position in positions:
        tokens = prompt.within(position)
        start = tokens[0] if tokens else start
        starts[position] = len(prompt.encoded.tokens) if position == "[last]" else start
    return sorted(starts, key=starts.__getitem__)


def _text_of(prompt: Positions, position: Position) -> str:
    """A stretch may have another's tokens in its middle."""
    return "…".join(prompt.encoded.text_of(x[0], x[-1]) for x in _runs(prompt.within(position)))


def _runs(tokens: Iterable[int]) -> list[list[int]]:
    """Those that follow each other."""
    groups = groupby(enumerate(tokens), lambda entry: entry[1] - entry[0])
    return [[token for _, token in run] for _, run in groups]
