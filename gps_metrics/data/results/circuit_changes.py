"""How a fresh circuit differs from one on record, node by node."""

from collections import Counter
from collections.abc import Iterable

from gps_metrics.data.results.circuit_parts import Edge, Part
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.sites import Site

_MOST_NAMED = 4


class CircuitChange:
    """Searches differ by seed. So where a circuit has repeats, only its stable parts can count.

    `lost` are those of the recorded one that the fresh one lacks, and `gained` the other way round.
    """

    def __init__(self, recorded: Circuit, fresh: Circuit) -> None:
        self.recorded, self.fresh = recorded, fresh
        self.lost, self.gained = _sure_of(recorded) - fresh, _sure_of(fresh) - recorded

    def __str__(self) -> str:
        """It follows "a fresh selection"."""
        recorded, fresh = self.recorded, self.fresh
        noun = "edges" if recorded.edges or fresh.edges else "nodes"
        kind = "stable " * _has_repeats(recorded) + noun
        losses = f"loses {len(self.lost)} of the {len(_sure_of(recorded))} {kind}"
        gains = f"gains {len(self.gained)}" + " stable" * _has_repeats(fresh)
        caveat = ", some perhaps by chance, which find_circuit(repeats=) would tell"
        is_by_chance = any(each.weights and not _has_repeats(each) for each in (recorded, fresh))
        return (
            f"{losses}{_by_node('lost', self.lost, recorded)},"
            f" and {gains}{_by_node('gained', self.gained, fresh)}{caveat * is_by_chance}"
        )


def _has_repeats(circuit: Circuit) -> bool:
    return bool(circuit._search.found_again)


def _sure_of(circuit: Circuit) -> Circuit:
    return circuit.stable if _has_repeats(circuit) else circuit


def _by_node(verb: str, changed: Circuit, among: Circuit) -> str:
    """A few parts by name, and more of them by the heads and MLPs at their ends."""
    if len(changed) <= _MOST_NAMED or not changed.edges:
        phrases = list(map(str, changed))
    else:
        n_changed, n_in_all = _count_ends(changed), _count_ends(_sure_of(among))
        edge = "stable edge" if _has_repeats(among) else "edge"
        # Both how many edges it lost, and how much of its own that is.
        worst_first = sorted(n_changed, key=lambda node: -(n_changed[node] ** 2) / n_in_all[node])
        phrases = [
            f"{node} {verb} {_so_many(n_changed[node], n_in_all[node], edge)}"
            for node in worst_first
        ]
    if len(phrases) > _MOST_NAMED:
        phrases[_MOST_NAMED:] = [f"and {len(phrases) - _MOST_NAMED} more nodes"]
    return f" ({', '.join(phrases)})" if phrases else ""


def _count_ends(parts: Iterable[Part]) -> Counter[Site]:
    ends = (end for part in parts if isinstance(part, Edge) for end in part.ends)
    return Counter(end for end in ends if isinstance(end, Site))


def _so_many(some: int, in_all: int, edge: str) -> str:
    if in_all == 1:
        return f"its one {edge}"
    return f"all {some} of its {edge}s" if some == in_all else f"{some} of its {in_all} {edge}s"
