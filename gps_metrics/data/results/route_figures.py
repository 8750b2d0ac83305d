"""A route's flows as a figure, along the words of a prompt."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from gps_metrics.data.results.circuit_parts import CircuitPart, target_of
from gps_metrics.data.sites import Flow, Position
from gps_metrics.figures.kinds import Colour, Network
from gps_metrics.figures.routes import Arrow, Column, Route

_FOR, _AGAINST = "for the answer", "against it"
_BY_SIGN: dict[str, Colour] = {_FOR: "blue", _AGAINST: "red"}
_MOST_DRAWN, _MOST_NAMED = 400, 14
# A route with no more flows than this has room for all their names.
_ALL_NAMED = 30


def ends_of(flow: Flow) -> tuple[Position, Position]:
    """Its source and its target."""
    return flow.source, target_of(flow)


def route_figure(
    flows: Sequence[Flow],
    weights: Mapping[CircuitPart, float],
    n_layers: int,
    words: Mapping[str, str],
    label: Callable[[Flow], str],
    fates: Mapping[CircuitPart, str] | None,
    colours_of_fates: dict[str, Colour],
) -> Network:
    """`words` has those of each position, in the prompt's order, or is empty."""
    # Of two versions, those that differ come first.
    first = {flow for flow in flows if not fates or fates[flow] in ("lost", "gained")}
    ranked = sorted(flows, key=lambda flow: (flow not in first, -abs(weights.get(flow, 0))))
    shown = ranked[:_MOST_DRAWN]
    n_named = min(_MOST_NAMED, len(first)) if weights else 0
    n_named = len(shown) if len(shown) <= _ALL_NAMED else n_named
    arrows = [
        Arrow(
            source=str(ends_of(flow)[0]),
            target=str(ends_of(flow)[1]),
            layer=flow.layer,
            name=str(flow.part_of) if rank < n_named else "",
            category=fates[flow] if fates else _AGAINST if weights.get(flow, 0) < 0 else _FOR,
            weight=weights.get(flow),
            label=label(flow),
        )
        for rank, flow in enumerate(shown)
    ]
    n_out, n_in = (Counter(str(ends_of(flow)[end]) for flow in flows) for end in (0, 1))
    has_order = {*n_out, *n_in} <= set(words)
    columns = []
    for place, name in enumerate(words if has_order else _order_of_flows(arrows)):
        its_words = words.get(name, "")
        quoted = f" {_shortened(its_words.strip() or its_words)!r}" if its_words else ""
        about = f"{name}{quoted}: {n_in[name]} in, {n_out[name]} out"
        columns.append(Column(name=name, place=place, words=its_words, label=about))

    which = "the strongest" if weights else "the earliest, as it has no weights"
    of_which = " of those lost or gained" if fates else ""
    notes = {
        f"Only {len(shown)} of the {len(flows):,} flows are drawn: {which}.": shown != ranked,
        f"Named: the {n_named} strongest{of_which}.": 0 < n_named < len(shown),
        "No prompt is known, so columns are in an order that the flows allow.": not has_order,
    }
    route = Route(
        nodes=columns,
        links=arrows,
        n_layers=max(n_layers, *(flow.layer + 1 for flow in flows)),
        colours=colours_of_fates or (_BY_SIGN if weights else {}),
        is_cut=shown != ranked,
        note=" ".join(note for note, applies in notes.items() if applies),
    )
    if fates:
        ends = ((str(end), fates[flow]) for flow in flows for end in set(ends_of(flow)))
        return route.as_change(ends)
    return route


def _shortened(words: str) -> str:
    return words if len(words) <= 60 else f"{words[:25]} … {words[-30:]}"


def _order_of_flows(arrows: Sequence[Arrow]) -> list[str]:
    """Attention only looks back, so next comes the position that least flows into from the rest."""
    by_layer = sorted(arrows, key=lambda arrow: arrow.layer)
    rest = list(dict.fromkeys(end for arrow in by_layer for end in (arrow.source, arrow.target)))
    ways = Counter((arrow.source, arrow.target) for arrow in arrows if arrow.source != arrow.target)
    order: list[str] = []

    def rank(name: str) -> tuple[bool, ...]:
        follows_the_latest = bool(order) and name == f"[after {order[-1][1:-1]}]"
        is_early = name.startswith("[after ") and f"[{name[len('[after ') :]}" in rest
        is_last = name in ("[last]", "last", "-1")
        return name != "[start]", is_last, not follows_the_latest, is_early

    def index_of(name: str) -> tuple[bool, int]:
        index = int(name) if name.removeprefix("-").isdecimal() else 0
        return index < 0, index

    while rest:
        inflow = {name: sum(ways[source, name] for source in rest) for name in rest}
        order.append(min(rest, key=lambda name: (rank(name), inflow[name], index_of(name))))
        rest.remove(order[-1])
    return order
