"""A circuit: some of a model's heads and MLPs, or some of the edges between them."""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from gps_metrics.data.errors import CircuitError, CircuitWarning
from gps_metrics.data.files import parse_json, read_text
from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.results.circuit_files import (
    SearchRecord,
    StoredCircuit,
    read_circuit,
    write_circuit,
)
from gps_metrics.data.results.circuit_parts import (
    Edge,
    Part,
    as_parts,
    in_order,
)
from gps_metrics.data.results.eap_graphs import from_eap_graph, is_eap_graph
from gps_metrics.data.results.matching import prompt_digest
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.views import notebook_views
from gps_metrics.data.sites import Site


class GraphShape(NamedTuple):
    """Of the model that a circuit was found in."""

    layers: int
    heads: int

    def __str__(self) -> str:
        return f"{self.layers} layers of {self.heads} heads"


class Circuit:
    """Nodes, such as `["L9H9", "L8mlp"]`, or edges, such as `["L8H6->L9H9q"]`.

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

    def __init__(
        self,
        parts: Iterable[Part | str],
        *,
        shape: tuple[int, int] | None = None,
        chosen_on: Iterable[Pair] = (),
    ) -> None:
        prompts = (text for pair in chosen_on for text in (pair.clean, pair.corrupted) if text)
        self._chosen_on = frozenset(map(prompt_digest, prompts)) | _chosen_on(parts)
        self._parts = tuple(sorted(set(as_parts(parts)), key=in_order))
        self.shape = GraphShape(*shape) if shape else None
        if len({isinstance(part, Edge) for part in self._parts}) > 1:
            raise CircuitError("A circuit has both nodes and edges in it. Give it only one kind.")

    @property
    def edges(self) -> list[Edge]:
        """Its edges. A circuit of nodes has none."""
        return [part for part in self._parts if isinstance(part, Edge)]

    @property
    def nodes(self) -> list[Site]:
        """Its heads and MLPs, or those that its edges join, from the first layer to the last."""
        ends = {end for edge in self.edges for end in edge.ends}
        return sorted((n for n in {*self._parts, *ends} if isinstance(n, Site)), key=in_order)

    @property
    def weights(self) -> dict[Part, float]:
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

    def was_chosen_on(self, pair: Pair) -> bool:
        """Whether the `pair`'s clean prompt is among those that the circuit was chosen on."""
        return prompt_digest(pair.clean) in self._chosen_on

    def plot(self) -> Any:
        """A drawing of it: its edges with the input at the bottom, or its nodes as a grid."""
        return notebook_views().circuit(self)

    def plot_sizes(self) -> Any:
        """A curve of `faithfulness_by_size`."""
        if not self.faithfulness_by_size:
            raise CircuitError(
                "The circuit's size was given, so no others were tried. Find it with faithfulness=."
            )
        return notebook_views().circuit_sizes(self)

    def save(self, path: str | Path) -> None:
        """Write it as JSON."""
        write_circuit(Path(path).expanduser(), self._stored())

    @classmethod
    def load(cls, path: str | Path, *, edges: int | None = None) -> "Circuit":
        """Read what `save` wrote at `path`, or a graph that EAP-IG's `to_json` wrote.

        Of such a graph, `edges` takes that many by their absolute scores, in place of those that
        it has selected. Loading one warns of EAP-IG's own conventions for scoring it.
        """
        file = Path(path).expanduser()
        content = parse_json(file, read_text(file))
        if is_eap_graph(content):
            stored = from_eap_graph(file, content, edges)
        elif edges is None:
            stored = read_circuit(file)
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
        names = list(map(str, self._parts))
        nodes, edges = ([], names) if self.edges else (names, [])
        return StoredCircuit(
            format=3 if self._search else 2 if self._chosen_on else 1,  # the oldest that holds it
            shape=self.shape,
            nodes=nodes,
            edges=edges,
            chosen_on=sorted(self._chosen_on),
            search=self._search,
        )

    @classmethod
    def _from_stored(cls, stored: StoredCircuit) -> "Circuit":
        circuit = cls([*stored.nodes, *stored.edges], shape=stored.shape)
        circuit._chosen_on = frozenset(stored.chosen_on)
        if stored.search.is_of(set(map(str, circuit))):
            circuit._search = stored.search
        else:
            problem = (
                f"The parts of {circuit} were edited after its search, whose weights and stability"
                ' are therefore not used. Remove its "search" entry, or restore the parts.'
            )
            warnings.warn(problem, CircuitWarning, stacklevel=3)
        return circuit

    def _combined(self, combine: Callable[[set[Part], set[Part]], set[Part]], other: Any) -> Self:
        combined = type(self)(combine(set(self), set(as_parts(other))), shape=self.shape)
        combined._chosen_on = self._chosen_on | _chosen_on(other)
        combined._expects_bos = self._expects_bos
        return combined

    def __iter__(self) -> Iterator[Part]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __contains__(self, part: Part | str) -> bool:
        return as_parts([part])[0] in self._parts

    def __sub__(self, other: Iterable[Part | str]) -> "Circuit":
        return self._combined(operator.sub, other)

    def __or__(self, other: Iterable[Part | str]) -> "Circuit":
        return self._combined(operator.or_, other)

    def __and__(self, other: Iterable[Part | str]) -> "Circuit":
        return self._combined(operator.and_, other)

    def __eq__(self, other: object) -> bool:
        return self._parts == other._parts if isinstance(other, Circuit) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._parts)

    def __str__(self) -> str:
        return (
            f"a circuit of {len(self)} {'edge' if self.edges else 'node'}{'s' * (len(self) != 1)}"
        )

    def __repr__(self) -> str:
        return f"Circuit({list(map(str, self._parts))})"

    def _repr_svg_(self) -> str:
        return str(self.plot().svg)


def _chosen_on(parts: object) -> frozenset[str]:
    return parts._chosen_on if isinstance(parts, Circuit) else frozenset()
