"""A circuit: some of a model's heads and MLPs, of the edges between them, or of its flows.

Also its file, and how a fresh one differs from one on record.
"""

import operator
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, field_validator

from gps_metrics.data.errors import CircuitError, CircuitWarning
from gps_metrics.data.files import parse_json, read_text, save_json, validated
from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.results.circuit_figures import circuit_figure, parts_table
from gps_metrics.data.results.circuit_parts import (
    CircuitPart,
    Edge,
    as_parts,
    in_order,
    noun_of,
)
from gps_metrics.data.results.eap_graphs import from_eap_graph, is_eap_graph
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sample import prompt_digest
from gps_metrics.data.results.sweeps import PlotLabels, Sweep
from gps_metrics.data.results.views import Plot, Plottable
from gps_metrics.data.sites import Flow, Site
from gps_metrics.figures import text
from gps_metrics.figures.kinds import Figure, SizeCurve, Tabular

_MOST_NAMED = 4


class SearchRecord(BaseModel):
    """What a search learnt of the circuit that it found. Parts go by their names."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    weights: dict[str, FiniteFloat] = {}
    # For each repeat of the search, 1 if it found the part and else 0, as in "1101".
    found_again: dict[str, str] = Field(default={}, exclude_if=operator.not_)
    faithfulness_by_size: dict[int, FiniteFloat] = Field(default={}, exclude_if=operator.not_)

    @field_validator("found_again")
    @classmethod
    def _has_a_mark_for_each_repeat(cls, by_part: dict[str, str]) -> dict[str, str]:
        is_well_marked = all(marks and set(marks) <= {"0", "1"} for marks in by_part.values())
        if not is_well_marked or len(set(map(len, by_part.values()))) > 1:
            raise ValueError("each part needs a 0 or a 1 for each repeat")
        return by_part

    def is_of(self, names: set[str]) -> bool:
        """Whether all that it says of parts, it says of exactly those."""
        return all(set(each) == names for each in (self.weights, self.found_again) if each)

    def __bool__(self) -> bool:
        return bool(self.weights or self.found_again or self.faithfulness_by_size)


class StoredCircuit(BaseModel):
    """A circuit's file, and its entry in a baseline or a report. `shape` is layers and heads."""

    model_config = ConfigDict(extra="forbid")
    format: int = 4
    shape: tuple[int, int] | None = None
    nodes: list[str]
    edges: list[str]
    # A digest of each prompt that the search saw. It is all that format 2 adds.
    chosen_on: list[str] = Field(default=[], exclude_if=operator.not_)
    # All that format 3 adds.
    search: SearchRecord = Field(default=SearchRecord(), exclude_if=operator.not_)
    # Format 4 adds a route, and the named positions that made its stretches.
    flows: list[str] = Field(default=[], exclude_if=operator.not_)
    positions: list[str] = Field(default=[], exclude_if=operator.not_)
    # It also adds one prompt's words by position, in that prompt's order.
    words: list[tuple[str, str]] = Field(default=[], exclude_if=operator.not_)


class GraphShape(NamedTuple):
    """Of the model that a circuit was found in."""

    layers: int
    heads: int

    def __str__(self) -> str:
        return f"{self.layers} layers of {self.heads} heads"


class Circuit(Plottable):
    """Nodes, such as `["L9H9", "L8mlp"]`; edges, such as `["L8H6->L9H9q"]`; or flows.

    One of flows, such as `["subject>L9H6@last"]`, is a route. Outside it, all that heads carry is
    ablated, and the embedding and the MLPs stay whole.

    A node may have a position (`"L9H9@last"`), and is then in the circuit only there. `shape` is
    the number of layers and of heads in its model; if given, other models are refused.
    `chosen_on` are the pairs that it was chosen on, as `find_circuit` gives them: a claim that
    tests it on those needs `in_sample=True`. Its file, and circuits made from it, remember them.

    It is a collection of those parts: it has a length, and `a - b`, `a | b` and `a & b` are
    circuits. Those have no `weights`, which hold only in the circuit that they were measured in.
    """

    _chosen_on = frozenset[str]()  # a digest of each prompt
    _expects_bos = False  # it was found by a tool that always adds one
    _search = SearchRecord()
    _positions = frozenset[str]()  # the names that a route's stretches lie between, if known

    def __init__(
        self,
        parts: Iterable[CircuitPart | str],
        *,
        shape: tuple[int, int] | None = None,
        chosen_on: Iterable[Pair] = (),
    ) -> None:
        chosen_on = list(chosen_on)
        prompts = (each for pair in chosen_on for each in (pair.clean, pair.corrupted) if each)
        self._chosen_on = frozenset(map(prompt_digest, prompts)) | _chosen_on(parts)
        # For a route's figure: one prompt's words at each position, in that prompt's order.
        self._words: dict[str, str] = _words_of(parts)
        self._parts = tuple(sorted(set(as_parts(parts)), key=in_order))
        self.shape = GraphShape(*shape) if shape else None
        # What one of its parts is called.
        self._noun, *others = sorted(set(map(noun_of, self._parts)), reverse=True) or ["node"]
        if others:
            raise CircuitError(
                f"A circuit has both {self._noun}s and {others[0]}s in it. Give it only one kind."
            )
        if isinstance(parts, Circuit):
            self._noun, self._positions = parts._noun, parts._positions
        if self.flows:
            self._positions = self._positions or frozenset().union(
                *(x.positions for x in chosen_on)
            )

    @property
    def edges(self) -> list[Edge]:
        """Its edges. A circuit of nodes has none."""
        return [part for part in self._parts if isinstance(part, Edge)]

    @property
    def flows(self) -> list[Flow]:
        """Its flows, if it is a route."""
        return [part for part in self._parts if isinstance(part, Flow)]

    @property
    def nodes(self) -> list[Site]:
        """Its heads and MLPs, or those of its edges or flows, from the first layer to the last."""
        if flows := self.flows:
            return sorted({flow.part_of for flow in flows}, key=in_order)
        ends = {end for edge in self.edges for end in edge.ends}
        return sorted((n for n in {*self._parts, *ends} if isinstance(n, Site)), key=in_order)

    @property
    def weights(self) -> dict[CircuitPart, float]:
        """For a circuit that `find_circuit` gave, each part's weight, from the strongest down.

        That is an estimate, by gradients on dev, of `sweep_parts`: the share of the behaviour that
        the circuit loses without the part. It is negative for one that opposes the answer.
        """
        by_name = self._search.weights
        weights = {part: by_name[str(part)] for part in self._parts} if by_name else {}
        return dict(sorted(weights.items(), key=lambda entry: -abs(entry[1])))

    @property
    def stability(self) -> Measurement:
        """The share of its parts that a search finds again, with an item for each of `repeats=`."""
        by_repeat = enumerate(zip(*self._found_again().values(), strict=True), start=1)
        shares = {f"search {n}": marks.count("1") / len(self) for n, marks in by_repeat}
        method = f"the share of {self} that a search with another seed and resampled pairs finds"
        return Measurement(shares, "share", method)

    @property
    def stable(self) -> "Circuit":
        """Those of its parts that every one of its `repeats=` found again."""
        return self & [name for name, marks in self._found_again().items() if "0" not in marks]

    @property
    def faithfulness_by_size(self) -> dict[int, float]:
        """For each size that `find_circuit(faithfulness=)` searched, what it kept on dev."""
        return dict(sorted(self._search.faithfulness_by_size.items()))

    def top(self, count: int) -> "Circuit":
        """Its `count` strongest parts, by the size of their `weights`, of either sign.

        The result remembers the pairs that this circuit was chosen on, and has no weights of its
        own. It is no new search: an edge stays even if those that it leads on to are gone.
        """
        if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
            raise CircuitError(f"top({count!r}) is not a number of parts. Ask for 1 or more.")
        if not (ranked := list(self.weights)):
            raise CircuitError(
                f"The circuit has no weights, so its {self._noun}s have no rank. Use one just as"
                " find_circuit gave it: those made by top, -, | or & have none."
            )
        return self & ranked[:count]

    def was_chosen_on(self, pair: Pair) -> bool:
        """Whether the `pair`'s clean prompt is among those that the circuit was chosen on."""
        return prompt_digest(pair.clean) in self._chosen_on

    def plot_sizes(self) -> Plot:
        """A curve of `faithfulness_by_size`."""
        if not self.faithfulness_by_size:
            raise CircuitError(
                "The circuit's size was given, so no others were tried. Find it with faithfulness=."
            )
        return Plot.of(self._figure_of_sizes())

    def save(self, path: str | Path) -> None:
        """Write it as JSON."""
        save_json(Path(path).expanduser(), self._stored())

    @classmethod
    def load(cls, path: str | Path, *, edges: int | None = None) -> "Circuit":
        """Read what `save` wrote at `path`, or a graph that EAP-IG's `to_json` wrote.

        Of such a graph, `edges` takes that many by their absolute scores, in place of those that
        it has selected. Loading one warns of EAP-IG's own conventions for scoring it.
        """
        file = Path(path).expanduser()
        content = parse_json(file, read_text(file))
        if is_eap_graph(content):
            names, shape = from_eap_graph(file, content, edges)
            stored = StoredCircuit(shape=shape, nodes=[], edges=names)
        elif edges is None:
            stored = validated(file, content, StoredCircuit)
        else:
            raise CircuitError(f"{path}: it has no scores to choose edges by. Leave out edges=.")
        try:
            circuit = cls._from_stored(stored)
        except CircuitError as error:
            raise CircuitError(f"{path}: {error}") from None
        circuit._expects_bos = is_eap_graph(content)
        return circuit

    def _found_again(self) -> dict[str, str]:
        if not self._search.found_again:
            raise CircuitError(
                "The circuit is of one search at most, which says nothing of its stability. Find it"
                " with find_circuit(..., repeats=4)."
            )
        return self._search.found_again

    def _stored(self) -> StoredCircuit:
        names = {self._noun: list(map(str, self._parts))}
        oldest_format = 4 if self.flows else 3 if self._search else 2 if self._chosen_on else 1
        return StoredCircuit(
            format=oldest_format,
            shape=self.shape,
            nodes=names.get("node", []),
            edges=names.get("edge", []),
            flows=names.get("flow", []),
            positions=sorted(self._positions if self.flows else ()),
            words=list(self._words.items()) if self.flows else [],
            chosen_on=sorted(self._chosen_on),
            search=self._search,
        )

    @classmethod
    def _from_stored(cls, stored: StoredCircuit) -> "Circuit":
        circuit = cls([*stored.nodes, *stored.edges, *stored.flows], shape=stored.shape)
        circuit._chosen_on = frozenset(stored.chosen_on)
        circuit._positions = frozenset(stored.positions)
        circuit._words = dict(stored.words)
        if stored.search.is_of(set(map(str, circuit))):
            circuit._search = stored.search
        else:
            problem = (
                f"The parts of {circuit} were edited after its search, whose weights and stability"
                ' are therefore not used. Remove its "search" entry, or restore the parts.'
            )
            warnings.warn(problem, CircuitWarning, stacklevel=3)
        return circuit

    def _combined(
        self, combine: Callable[[set[CircuitPart], set[CircuitPart]], set[CircuitPart]], other: Any
    ) -> Self:
        combined = type(self)(combine(set(self), set(as_parts(other))), shape=self.shape)
        combined._chosen_on = self._chosen_on | _chosen_on(other)
        combined._words = self._words or _words_of(other)
        combined._expects_bos = self._expects_bos
        combined._positions = self._positions or getattr(other, "_positions", frozenset())
        if not combined._parts:  # with no edges nothing is left, and with no nodes the embedding
            combined._noun = self._noun
        return combined

    def __iter__(self) -> Iterator[CircuitPart]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __contains__(self, part: CircuitPart | str) -> bool:
        return as_parts([part])[0] in self._parts

    def __sub__(self, other: Iterable[CircuitPart | str]) -> "Circuit":
        return self._combined(operator.sub, other)

    def __or__(self, other: Iterable[CircuitPart | str]) -> "Circuit":
        return self._combined(operator.or_, other)

    def __and__(self, other: Iterable[CircuitPart | str]) -> "Circuit":
        return self._combined(operator.and_, other)

    def __eq__(self, other: object) -> bool:
        return self._parts == other._parts if isinstance(other, Circuit) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._parts)

    def __str__(self) -> str:
        return f"a circuit of {text.count(len(self), self._noun)}"

    def __repr__(self) -> str:
        return f"Circuit({list(map(str, self._parts))})"

    def _figure(self) -> Figure:
        """Its edges with the input at the bottom, its flows along a prompt, or a grid of nodes."""
        about = "" if self.edges or self.flows else "Each square is a head or an MLP."
        drawn = circuit_figure(self._parts, self.weights, self.shape, words=self._words)
        return Figure(str(self).capitalize(), drawn, caption=about)

    def _figure_of_sizes(self) -> Figure:
        curve = SizeCurve(
            parts=f"{self._noun}s",
            measure="faithfulness on dev",
            shares=self.faithfulness_by_size,
            chosen=len(self),
            note="One search for each size, which stops once it keeps enough. Ring: the chosen.",
        )
        return Figure("Faithfulness by size", curve, caption="How much each size kept on dev.")

    def _table(self) -> Tabular:
        """Its nodes or its flows, ranked."""
        return parts_table(self._parts, self.weights)


def _chosen_on(parts: object) -> frozenset[str]:
    return parts._chosen_on if isinstance(parts, Circuit) else frozenset()


def _words_of(parts: object) -> dict[str, str]:
    return parts._words if isinstance(parts, Circuit) else {}


class SizeSweep(Sweep):
    """What `sweep_sizes` gives: for each size, the faithfulness of `circuit.top(size)`."""

    circuit: Circuit
    _labels = PlotLabels("Faithfulness of the strongest parts", "faithfulness")

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each size: its value and its 95% interval."""
        frame = super().to_frame().drop(columns=["site", "layer", "head", "position"])
        frame.insert(0, "size", list(self))
        return frame

    def _name_of(self, key: Any) -> str:
        return text.count(key, self.circuit._noun)

    def _figure(self, curves: bool = False) -> Figure:
        self._require_numbers()
        curve = SizeCurve(
            parts=f"{self.circuit._noun}s",
            measure=self._labels.measure,
            shares={size: kept.value for size, kept in self.items()},
            chosen=len(self.circuit),
            note="Ring: the whole circuit." if len(self.circuit) in self else "",
        )
        about = "How much is kept by that many of the circuit's parts, from the strongest down."
        return Figure(self._labels.title, curve, caption=about)

    def _repr_html_(self) -> None:
        """None, so that a notebook shows the curve and not a table."""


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
        noun = f"{(recorded or fresh)._noun}s"
        kind = f"stable {noun}" if _has_repeats(recorded) else noun
        losses = f"loses {len(self.lost)} of the {len(_sure_of(recorded))} {kind}"
        gains = f"gains {len(self.gained)}" + (" stable" if _has_repeats(fresh) else "")
        caveat = ", some perhaps by chance, which find_circuit(repeats=) would tell"
        is_by_chance = any(each.weights and not _has_repeats(each) for each in (recorded, fresh))
        return (
            f"{losses}{_by_node('lost', self.lost, recorded)},"
            f" and {gains}{_by_node('gained', self.gained, fresh)}{caveat if is_by_chance else ''}"
        )

    def figure(self, title: str) -> Figure:
        """The parts of both circuits, coloured by what became of them."""
        recorded, fresh = self.recorded, self.fresh
        fates = dict.fromkeys([*recorded, *fresh], "not stable")
        for fate, parts in ("kept", recorded & fresh), ("lost", self.lost), ("gained", self.gained):
            fates |= dict.fromkeys(parts, fate)
        both, on_record = fresh | recorded, set(recorded - fresh)
        weights = {part: weight for part, weight in recorded.weights.items() if part in on_record}
        drawn = circuit_figure(
            list(both), weights | fresh.weights, recorded.shape, fates, on_record, both._words
        )
        return Figure(title, drawn, caption=f"A fresh selection {self}.")


def _has_repeats(circuit: Circuit) -> bool:
    return bool(circuit._search.found_again)


def _sure_of(circuit: Circuit) -> Circuit:
    return circuit.stable if _has_repeats(circuit) else circuit


def _by_node(verb: str, changed: Circuit, among: Circuit) -> str:
    """A few parts by name, and more of them by the heads and MLPs at their ends."""
    noun = "flows" if changed.flows else "nodes"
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
    return f" ({', '.join(text.at_most(phrases, _MOST_NAMED, noun))})" if phrases else ""


def _count_ends(parts: Iterable[CircuitPart]) -> Counter[Site]:
    ends = (end for part in parts if isinstance(part, Edge) for end in part.ends)
    return Counter(end for end in ends if isinstance(end, Site))


def _so_many(some: int, in_all: int, edge: str) -> str:
    if in_all == 1:
        return f"its one {edge}"
    return f"all {some} of its {edge}s" if some == in_all else f"{some} of its {in_all} {edge}s"
