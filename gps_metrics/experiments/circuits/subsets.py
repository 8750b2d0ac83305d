"""Subsets of a circuit: by their parts' names, and the one at which it is least complete."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence

from gps_metrics.data.errors import CircuitError, as_seed
from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.results.circuit_parts import CircuitPart, as_parts
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.results.intervals import SEED
from gps_metrics.experiments.circuits.remainders import CircuitAblations, Remainder
from gps_metrics.experiments.harness.arguments import require_count
from gps_metrics.experiments.harness.values.choosing import Fill
from gps_metrics.experiments.metrics.predictions import Metric
from gps_metrics.model import Model

Parts = Iterable[CircuitPart | str]


def worst_subset(
    model: Model,
    pairs: Iterable[Pair],
    circuit: Circuit,
    *,
    parts: Parts | None = None,
    searches: int = 10,
    steps: int = 10,
    candidates: int = 10,
    seed: int = SEED,
    to: Fill = "resample",
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
) -> Circuit:
    """The parts without which circuit and model differ most, by Wang et al.'s greedy search.

    Each of the `searches` takes one more part out in each of its `steps`: of some random
    `candidates`, the one that changes the circuit's score most. Of all the subsets on the way, it
    gives the one at which the model's score is furthest from the circuit's. Pass that to
    `completeness` in `subsets=`, on other pairs: it remembers these.

    It takes up to `searches * steps * (candidates + 1)` passes of the pairs. `model`, `pairs`,
    `circuit`, `parts`, `seed`, `to`, `over` and `metric` are as in `completeness`.
    """
    for name, count in {"searches": searches, "steps": steps, "candidates": candidates}.items():
        require_count(name, count)
    ablations = CircuitAblations(model, pairs, circuit, to, over, metric)
    pool, generator = parts_to_test(circuit, parts), random.Random(as_seed(seed))
    score_with: dict[Remainder, float] = {}

    def measure(remainders: Iterable[Remainder]) -> None:
        new = [each for each in dict.fromkeys(remainders) if each not in score_with]
        _, *scores = ablations.scores(new)
        score_with.update(zip(new, map(float, scores), strict=True))

    def of_circuit(taken_out: Circuit) -> float:
        return score_with[Remainder(circuit - taken_out)]

    def with_one_more(subset: Circuit) -> list[Circuit]:
        rest = list(pool - subset)
        return [subset | [part] for part in generator.sample(rest, min(candidates, len(rest)))]

    def most_changed(subset: Circuit, larger: Sequence[Circuit]) -> Circuit:
        return max(larger, key=lambda each: abs(of_circuit(each) - of_circuit(subset)))

    # The searches go in step, so that their passes run together.
    subsets = [circuit & []] * searches
    visited = [subsets[0]]
    for _ in range(min(steps, len(pool))):
        choices = list(map(with_one_more, subsets))
        measure(Remainder(circuit - each) for some in [subsets, *choices] for each in some)
        subsets = list(map(most_changed, subsets, choices))
        visited += subsets
    measure(Remainder(subset, removed=True) for subset in visited)
    worst = max(
        visited, key=lambda each: abs(of_circuit(each) - score_with[Remainder(each, removed=True)])
    )
    return Circuit(worst, shape=circuit.shape, chosen_on=ablations.pairs)


def parts_to_test(circuit: Circuit, parts: Parts | None) -> Circuit:
    """Those in an argument `parts=`, which by default are all."""
    tested = circuit if parts is None else within(circuit, parts)
    if not tested:
        raise CircuitError("There is no part to test. Give a circuit, and any parts=, with some.")
    return tested


def within(circuit: Circuit, parts: Parts) -> Circuit:
    """The circuit's parts that these name. A node need not be named with its position."""
    by_name: dict[str, list[CircuitPart]] = defaultdict(list)
    for its in circuit:
        for name in {str(its), str(its).partition("@")[0]}:
            by_name[name].append(its)
    named: list[CircuitPart] = []
    for part in as_parts(parts):
        if str(part) not in by_name:
            raise CircuitError(f"{part} is not in the circuit. Name only parts of it.")
        named += by_name[str(part)]
    return Circuit(named)
