"""Tests of a circuit, after Wang et al. 2022 (arXiv 2211.00593) and Shi et al. 2024 (2410.13032).

Each is a share of the gap between the intact model's score and the empty circuit's, in which all
is ablated.
"""

import random
from collections.abc import Iterable, Mapping
from dataclasses import replace

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.results.circuits import Circuit, Part, as_parts
from gps_metrics.data.results.measurement import SEED, Measurement
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.engine.model import Model
from gps_metrics.experiments.circuits.random_circuits import random_circuits
from gps_metrics.experiments.circuits.remainders import NOTHING, CircuitAblations, Remainder
from gps_metrics.experiments.controls import DRAWS
from gps_metrics.experiments.harness.values.choosing import Fill
from gps_metrics.experiments.metrics.predictions import Metric

Parts = Iterable[Part | str]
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
    return _share(_sizes(alone - intact), _positive(intact - empty), method)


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

    1 is all of it, and 0 none. `model`, `pairs`, `circuit`, `to`, `over` and `metric` are as in
    `faithfulness_error`.
    """
    ablations = CircuitAblations(model, pairs, circuit, to, over, metric)
    intact, empty, without = ablations.scores([NOTHING, Remainder(circuit, removed=True)])
    lost = replace(intact - without, scores=without.scores)
    return _share(lost, intact - empty, f"lost without {circuit}{ablations.how}")


def completeness(
    model: Model,
    pairs: Iterable[Pair],
    circuit: Circuit,
    *,
    subsets: Iterable[Parts] = (),
    draws: int = 10,
    seed: int = SEED,
    to: Fill = "resample",
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
) -> Measurement:
    """Whether circuit and model score alike when the same parts are taken out of both.

    It is 1 less the largest difference between the two, so 1 is complete, and a backup that the
    circuit lacks lowers it. The parts taken out are: none, all, each of your `subsets`, and `draws`
    random halves. The method names the worst. Another subset may be worse than any that was tried.

    The same `seed` gives the same halves. `model`, `pairs`, `circuit`, `to`, `over` and `metric`
    are as in `faithfulness_error`.
    """
    ablations, generator = (
        CircuitAblations(model, pairs, circuit, to, over, metric),
        random.Random(seed),
    )
    halves = [[part for part in circuit if generator.random() < 0.5] for _ in range(draws)]
    given: list[Parts] = [[], circuit, *subsets, *halves]
    tried = [_within(circuit, parts) for parts in given]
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
    return _share(gap - _positive(worst), gap, method + ablations.how)


def sweep_parts(
    model: Model,
    pairs: Iterable[Pair],
    circuit: Circuit,
    *,
    parts: Parts | None = None,
    without: Mapping[Part | str, Parts] | None = None,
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
        part: others for key, others in (without or {}).items() for part in _within(circuit, [key])
    }
    tested = circuit if parts is None else _within(circuit, parts)
    if not tested:
        raise CircuitError("There is no part to test. Give a circuit, and any parts=, with some.")
    with_it = {part: circuit - (_within(circuit, given.get(part, ())) - [part]) for part in tested}
    both = [Remainder(each) for part, rest in with_it.items() for each in (rest, rest - [part])]
    intact, empty, *scores = ablations.scores([NOTHING, *both])
    gap = intact - empty
    return Sweep(
        (part, _share(before - after, gap, f"lost from {circuit} without {part}{ablations.how}"))
        for part, before, after in zip(with_it, scores[::2], scores[1::2], strict=True)
    )


def minimality(
    model: Model,
    pairs: Iterable[Pair],
    circuit: Circuit,
    *,
    parts: Parts | None = None,
    without: Mapping[Part | str, Parts] | None = None,
    to: Fill = "resample",
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
) -> Measurement:
    """How much the circuit's least needed part matters: the smallest in size of `sweep_parts`.

    It is 0 if some part could go. The method names that part. `model`, `pairs`, `circuit`, `parts`,
    `without`, `to`, `over` and `metric` are as in `sweep_parts`.
    """
    lost = sweep_parts(
        model, pairs, circuit, parts=parts, without=without, to=to, over=over, metric=metric
    )
    least = _positive(min(lost.values(), key=lambda each: abs(each.value)))
    return replace(least, method=f"the least change of all parts: {least.method}")


def against_random(
    model: Model,
    pairs: Iterable[Pair],
    circuit: Circuit,
    *,
    draws: int = DRAWS,
    seed: int = SEED,
    to: Fill = "resample",
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
) -> Measurement:
    """By how much the circuit's `faithfulness_error` is below that of the best random circuit.

    There are `draws` of those, from `random_circuits`. Above 0 the circuit beats them all, which
    one more random circuit would do once in `draws + 1` times. The same `seed` gives the same
    draws. `model`, `pairs`, `circuit`, `to`, `over` and `metric` are as in `faithfulness_error`.
    """
    ablations = CircuitAblations(model, pairs, circuit, to, over, metric)
    others = random_circuits(model, circuit, draws=draws, seed=seed)
    intact, empty, *scores = ablations.scores([NOTHING, *map(Remainder, [circuit, *others])])
    of_circuit, *of_others = (_sizes(each - intact) for each in scores)
    method = f"error of the best of {draws} random circuits, less that of {circuit}{ablations.how}"
    return _share(min(of_others, key=float) - of_circuit, _positive(intact - empty), method)


def require_gap(gap: Measurement) -> None:
    """Raise `Inconclusive` unless the intact score is clearly apart from the empty circuit's."""
    _share(gap, gap, "")


def _share(part: Measurement, gap: Measurement, method: str) -> Measurement:
    try:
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


def _within(circuit: Circuit, parts: Parts) -> Circuit:
    """The circuit's parts that these name. A node need not be named with its position."""
    named: list[Part] = []
    for part in as_parts(parts):
        matches = [its for its in circuit if str(part) in (str(its), str(its).partition("@")[0])]
        if not matches:
            raise CircuitError(f"{part} is not in the circuit. Name only parts of it.")
        named += matches
    return Circuit(named)


def _named(subset: Circuit) -> str:
    names, n_more = list(map(str, subset)), len(subset) - _MOST_PARTS_NAMED
    more = f" and {n_more} more" if n_more > 0 else ""
    return ", ".join(names[:_MOST_PARTS_NAMED]) + more or "nothing"
