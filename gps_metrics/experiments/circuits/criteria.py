"""Tests of a circuit, after Wang et al. 2022 (arXiv 2211.00593) and Shi et al. 2024 (2410.13032).

Each is a share of the gap between the intact model's score and the empty circuit's, in which all
is ablated.
"""

import math
import random
from collections.abc import Iterable, Mapping
from dataclasses import replace

from gps_metrics.data.errors import CircuitError, Inconclusive, as_seed
from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.results.circuit_parts import CircuitPart
from gps_metrics.data.results.circuits import Circuit, SizeSweep
from gps_metrics.data.results.intervals import SEED
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.experiments.circuits.random_circuits import random_circuits
from gps_metrics.experiments.circuits.remainders import (
    NOTHING,
    CircuitAblations,
    Remainder,
    require_circuit,
)
from gps_metrics.experiments.circuits.subsets import Parts, parts_to_test, within
from gps_metrics.experiments.harness.arguments import is_a_count, require_count
from gps_metrics.experiments.harness.loop import testing
from gps_metrics.experiments.harness.values.choosing import Fill
from gps_metrics.experiments.metrics.predictions import Metric
from gps_metrics.figures.text import listed
from gps_metrics.model import Model

# The fewest draws at which beating them all passes Shi et al.'s test: 0.9 ** 29 is under 0.05.
_DRAWS, _QUANTILE = 29, 0.9
# Any part changes the score a little, and any circuit is a little better or worse than another.
_NEGLIGIBLE = 0.01
_MOST_PARTS_NAMED = 6


def faithfulness_error(
    model: Model,
    pairs: Iterable[Pair],
    circuit: Circuit,
    *,
    to: Fill = "resample",
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
) -> Measurement:
    """How far the circuit's score is from the model's, item by item, in either direction.

    0 is a perfect match, and 1 is as far off as the empty circuit is on average. Errors of both
    signs cancel in `faithfulness`, but not here.

    Args:
        model: what `load_model` gives.
        pairs: the items, which should not be those that the circuit was chosen on.
        circuit: nodes or edges.
        to: what the parts outside it are ablated to, as in `ablate`.
        over: the pairs to take a mean over, or to resample from.
        metric: what a run is scored by; by default the logit difference.
    """
    ablations = CircuitAblations(model, pairs, circuit, to, over, metric)
    intact, empty, alone = ablations.scores([NOTHING, Remainder(circuit)])
    method = f"error per item of {circuit}{ablations.how}"
    error = _share(_sizes(alone - intact), _positive(intact - empty), method)
    return replace(error, _range=(0.0, math.inf))


def necessity(
    model: Model,
    pairs: Iterable[Pair],
    circuit: Circuit,
    *,
    to: Fill = "resample",
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
) -> Measurement:
    """The share of the behaviour that is lost when the circuit is ablated and all else is kept.

    1 is all of it, and 0 none. It cannot tell a circuit from a bottleneck: one edge that all the
    input passes through is necessary too. So the method also says what the circuit keeps alone,
    and a claim about this belongs beside one about `faithfulness`.

    `model`, `pairs`, `circuit`, `to`, `over` and `metric` are as in `faithfulness_error`.
    """
    ablations = CircuitAblations(model, pairs, circuit, to, over, metric)
    remainders = [NOTHING, Remainder(circuit, removed=True), Remainder(circuit)]
    intact, empty, without, alone = ablations.scores(remainders)
    lost, gap = replace(intact - without, scores=without.scores), intact - empty
    kept = _share(alone - empty, gap, "")
    return _share(lost, gap, f"lost without {circuit}{ablations.how}; alone it keeps {kept:z.0%}")


def completeness(
    model: Model,
    pairs: Iterable[Pair],
    circuit: Circuit,
    *,
    subsets: Iterable[Parts] = (),
    parts: Parts | None = None,
    draws: int = 10,
    seed: int = SEED,
    to: Fill = "resample",
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
) -> Measurement:
    """Whether circuit and model score alike when the same parts are taken out of both.

    It is 1 less the largest difference between the two, so 1 is complete, and a backup that the
    circuit lacks lowers it. The parts taken out are: none, all, each of your `subsets`, and `draws`
    random halves. The method names the worst. Another subset may be far worse than any that was
    tried: `worst_subset` searches for one.

    `parts` limits "all" and the halves to those, and the same `seed` gives the same halves.
    `model`, `pairs`, `circuit`, `to`, `over` and `metric` are as in `faithfulness_error`.
    """
    require_count("draws", draws, least=0)
    ablations = CircuitAblations(model, pairs, circuit, to, over, metric)
    generator = random.Random(as_seed(seed))
    pool = circuit if parts is None else within(circuit, parts)
    halves = [[part for part in pool if generator.random() < 0.5] for _ in range(draws)]
    given: list[Parts] = [[], pool, *subsets, *halves]
    tried = [within(circuit, each) for each in given]
    in_circuit = [Remainder(circuit - subset) for subset in tried]
    in_model = [Remainder(subset, removed=True) for subset in tried]
    intact, empty, *scores = ablations.scores([NOTHING, *in_circuit, *in_model])
    of_circuit, of_model = scores[: len(tried)], scores[len(tried) :]
    differences = list(map(Measurement.__sub__, of_circuit, of_model))
    subset, worst = max(zip(tried, differences, strict=True), key=lambda both: abs(both[1].value))
    gap = _positive(intact - empty)
    method = (
        f"completeness of {circuit}, lowest of {len(set(tried))} with {_named(subset)} taken out"
    )
    return testing(_share(gap - _positive(worst), gap, method + ablations.how), *given)


def sweep_parts(
    model: Model,
    pairs: Iterable[Pair],
    circuit: Circuit,
    *,
    parts: Parts | None = None,
    without: Mapping[CircuitPart | str, Parts] | None = None,
    to: Fill = "resample",
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
) -> Sweep:
    """For each node or edge of the circuit, the share that the circuit alone loses without it.

    It is negative for a part that works against the behaviour. `parts` limits the test to
    those. `without` maps a part to others to take out first, such as those that it backs up.
    `model`, `pairs`, `circuit`, `to`, `over` and `metric` are as in `faithfulness_error`.
    """
    ablations = CircuitAblations(model, pairs, circuit, to, over, metric)
    given = {
        part: others for key, others in (without or {}).items() for part in within(circuit, [key])
    }
    tested = parts_to_test(circuit, parts)
    with_it = {part: circuit - (within(circuit, given.get(part, ())) - [part]) for part in tested}
    both = [Remainder(each) for part, rest in with_it.items() for each in (rest, rest - [part])]
    intact, empty, *scores = ablations.scores([NOTHING, *both])
    gap = intact - empty
    return Sweep(
        (part, _share(before - after, gap, f"lost from {circuit} without {part}{ablations.how}"))
        for part, before, after in zip(with_it, scores[::2], scores[1::2], strict=True)
    )


def sweep_sizes(
    model: Model,
    pairs: Iterable[Pair],
    circuit: Circuit,
    *,
    sizes: Iterable[int] | None = None,
    to: Fill = "resample",
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
) -> SizeSweep:
    """For each size, the `faithfulness` of `circuit.top(size)`. Its plot is a curve.

    Each is a share: 1 is all of the behaviour, and 0 is the empty circuit's. The `circuit` needs
    the weights that `find_circuit` gives it. `sizes` are numbers of its parts, by default 1, 2, 4
    and so on, and then all. Each costs one pass of the pairs. `model`, `pairs`, `to`, `over` and
    `metric` are as in `faithfulness_error`.
    """
    require_circuit(model, circuit)
    smaller = {size: circuit.top(size) for size in _sizes_to_test(circuit, sizes)}
    ablations = CircuitAblations(model, pairs, circuit, to, over, metric)
    intact, empty, *scores = ablations.scores([NOTHING, *map(Remainder, smaller.values())])
    curve, gap = SizeSweep(), intact - empty
    curve.circuit = circuit
    for size, left in zip(smaller, scores, strict=True):
        method = f"left with only the strongest {size} in {circuit}{ablations.how}"
        curve[size] = _share(replace(left - empty, scores=left.scores), gap, method)
    return curve


def _sizes_to_test(circuit: Circuit, sizes: Iterable[int] | None) -> list[int]:
    """Those in an argument `sizes=`, from the smallest up."""
    whole = len(circuit)
    if not whole:
        raise CircuitError("The circuit is empty, so it has no sizes to test. Give one with parts.")
    if sizes is None:
        return sorted({whole, *(2**power for power in range(whole.bit_length()))})
    given = list(sizes) if isinstance(sizes, Iterable) else []
    if not (given and all(is_a_count(size) and size <= whole for size in given)):
        raise CircuitError(
            f"sizes={sizes!r:.60} are not sizes within {circuit}. List whole numbers from 1 to"
            f" {whole}."
        )
    return sorted(set(map(int, given)))


def minimality(
    model: Model,
    pairs: Iterable[Pair],
    circuit: Circuit,
    *,
    parts: Parts | None = None,
    without: Mapping[CircuitPart | str, Parts] | None = None,
    to: Fill = "resample",
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
) -> Measurement:
    """How much the circuit's least needed part matters: the smallest in size of `sweep_parts`.

    It is near 0 if some part could go, and the method names that part. Being a size, it is above 0
    for any circuit: claim at least 0.01, as Wang et al. do. `model`, `pairs`, `circuit`, `parts`,
    `without`, `to`, `over` and `metric` are as in `sweep_parts`.
    """
    lost = sweep_parts(
        model, pairs, circuit, parts=parts, without=without, to=to, over=over, metric=metric
    )
    least = _positive(min(lost.values(), key=lambda each: abs(each.value)))
    method = f"the least change of all parts: {least.method}"
    return replace(least, method=method, _negligible=_NEGLIGIBLE)


def against_random(
    model: Model,
    pairs: Iterable[Pair],
    circuit: Circuit,
    *,
    draws: int = _DRAWS,
    seed: int = SEED,
    to: Fill = "resample",
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
) -> Measurement:
    """By how much the circuit's `faithfulness_error` is below that of the best random circuit.

    There are `draws` of those, from `random_circuits`. Above 0 the circuit beats them all. With
    29 draws or more, that passes Shi et al.'s test, at p < 0.05, of being better than 90% of
    random circuits. Among circuits that all do nothing, rounding decides: claim at least 0.01.

    The same `seed` gives the same draws. `model`, `pairs`, `circuit`, `to`, `over` and `metric` are
    as in `faithfulness_error`.
    """
    ablations = CircuitAblations(model, pairs, circuit, to, over, metric)
    others = random_circuits(model, circuit, draws=draws, seed=seed)
    intact, empty, *scores = ablations.scores([NOTHING, *map(Remainder, [circuit, *others])])
    of_circuit, *of_others = (_sizes(each - intact) for each in scores)
    method = (
        f"error of the best of {draws} random circuits, less that of {circuit}{ablations.how};"
        f" beating them all has p = {_QUANTILE**draws:.2g}"
    )
    margin = _share(min(of_others, key=float) - of_circuit, _positive(intact - empty), method)
    return replace(margin, _negligible=_NEGLIGIBLE)


def require_gap(gap: Measurement) -> None:
    """Raise `Inconclusive` unless the intact score is clearly apart from the empty circuit's."""
    _share(gap, gap, "")


def _share(part: Measurement, gap: Measurement, method: str) -> Measurement:
    try:
        gap = gap.named("The gap between the intact model and the empty circuit")
        return replace(part.share_of(gap), method=method, _divisor="gap")
    except Inconclusive:
        raise Inconclusive(
            f"The intact model and the empty circuit score {abs(gap.value):.2f} apart, which is "
            "too little or too uneven to take a share of. Use more pairs, or clearer ones."
        ) from None


def _sizes(differences: Measurement) -> Measurement:
    return replace(differences, by_item={item: abs(x) for item, x in differences.by_item.items()})


def _positive(measured: Measurement) -> Measurement:
    return -measured if measured.value < 0 else measured


def _named(subset: Circuit) -> str:
    return listed(list(map(str, subset)), _MOST_PARTS_NAMED) or "nothing"
