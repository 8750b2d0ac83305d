"""A circuit's strongest parts, and their faithfulness against their number."""

from unittest import mock

import numpy as np
import pytest
from support.suite import run
from support.tiny import tiny_model

from gps_metrics import (
    Circuit,
    CircuitError,
    Pair,
    faithfulness,
    find_circuit,
    logit_diff,
    sweep_sizes,
)
from gps_metrics.data.results.circuits import SearchRecord
from gps_metrics.experiments.harness.scores import ScoringLoop

pytestmark = pytest.mark.filterwarnings("ignore:find_circuit. its")


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def pairs(model):
    """Their clean prompts are those that favour the answer most, and the others least."""
    prompts = [f"w{n} w4 w5" for n in range(6, 38)]
    ranked = sorted(prompts, key=lambda text: logit_diff(model, [Pair(text, None, " w1", " w2")]))
    return [Pair(ranked[-1 - n], ranked[n], " w1", " w2") for n in range(8)]


def weighted(weights, **options):
    circuit = Circuit(weights, **options)
    circuit._search = SearchRecord(weights=weights)
    return circuit


NODES = weighted({"L0H1": 0.1, "L1mlp": -0.9, "L2H2": 0.5, "L3H0@last": -0.01}, shape=(4, 4))


def test_the_strongest_parts_are_of_either_sign():
    assert [NODES.top(1), NODES.top(np.int64(2))] == [
        Circuit(["L1mlp"]),
        Circuit(["L1mlp", "L2H2"]),
    ]
    assert (NODES.top(9), NODES.top(2).shape) == (NODES, (4, 4))


@pytest.mark.parametrize("size", [{"nodes": 12}, {"edges": 12}], ids=["nodes", "edges"])
@pytest.mark.parametrize("to", ["resample", "mean"])
def test_each_point_is_the_faithfulness_of_that_many_from_one_set_of_runs(model, pairs, size, to):
    dev, holdout = pairs[::2], pairs[1::2]
    found = find_circuit(model, dev, steps=0, to=to, **size)
    spy = {"autospec": True, "side_effect": ScoringLoop.score_plans}
    with mock.patch.object(ScoringLoop, "score_plans", **spy) as runs:
        curve = sweep_sizes(model, iter(holdout), found, to=to)
    assert (list(curve), runs.call_count) == ([1, 2, 4, 8, 12], 1)
    for count, point in curve.items():
        alone = faithfulness(model, holdout, keep=found.top(count), to=to)
        assert point.by_item == pytest.approx(alone.by_item, abs=1e-4)
        assert point.interval == pytest.approx(alone.interval, abs=1e-4)


@pytest.mark.parametrize(("sizes", "has_ring"), [([4, 1, 4], True), (np.array([3, 1]), False)])
def test_it_is_drawn_as_a_curve_of_the_sizes_asked_for(model, pairs, sizes, has_ring):
    curve = sweep_sizes(model, pairs, NODES, sizes=sizes)
    svg, frame = curve._repr_svg_(), curve.to_frame()
    assert f"{max(sizes)} nodes: {curve[max(sizes)].value:.1%}" in svg
    assert ("Ring" in svg) == has_ring
    assert dict(zip(frame["size"], frame["value"], strict=True)) == {
        size: curve[size].value for size in (1, max(sizes))
    }


SUITE = """
    from gps_metrics.data.results.circuits import SearchRecord

    DEV = [Pair("w6 w4 w5", "w21 w4 w5", " w1", " w2")]
    HOLDOUT = [Pair("w7 w4 w5", "w22 w4 w5", " w1", " w2")]

    @pytest.fixture
    def circuit(circuit_model):
        nodes = [*circuit_model.heads, *circuit_model.mlps]
        found = Circuit(nodes, chosen_on=DEV)
        found._search = SearchRecord(weights={{str(x): 1 + n for n, x in enumerate({})}})
        return found

    def test_curve(circuit_model, circuit, claim, circuit_snapshot):
        curve = sweep_sizes(circuit_model, HOLDOUT, circuit)
        claim.show("By size", curve)
        assert curve == circuit_snapshot(0.01)

    def test_point(circuit_model, circuit, claim):
        assert claim(sweep_sizes(circuit_model, {pairs}, circuit)[2]) != 99

    def test_top(circuit_model, circuit, claim):
        assert claim(faithfulness(circuit_model, {pairs}, keep=circuit.top(2))) != 99
"""


def test_a_curve_is_shown_and_held_to_its_snapshot_and_remembers_dev(pytester, checkpoint):
    model, source = f"--circuit-model={checkpoint}", SUITE.format("nodes", pairs="HOLDOUT")
    assert run(pytester, model, "--snapshot-update", source=source).exit == 0
    assert run(pytester, model).exit == 0
    assert "Ring: the whole circuit" in (pytester.path / "out" / "report.html").read_text()

    outcome = run(pytester, model, source=SUITE.format("nodes[::-1]", pairs="DEV"))
    assert outcome.verdicts["test_curve"] == "fails"
    assert "16 nodes lost" in outcome.output or "16 nodes gained" in outcome.output
    for test in ("test_point", "test_top"):
        assert "chosen on" in outcome.claims[test]["reason"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, p: NODES.top(0), r"top\(0\) is not a number of parts"),
        (lambda m, p: NODES.top(0.5), "not a number of parts"),
        (lambda m, p: NODES.top(3).top(2), "has no weights"),
        (lambda m, p: sweep_sizes(m, p, Circuit(["embed->output"])), "its edges have no rank"),
        (lambda m, p: sweep_sizes(m, p, Circuit([])), "is empty"),
        (lambda m, p: sweep_sizes(m, p, ["L0H1"]), "not a circuit"),
        (lambda m, p: sweep_sizes(m, p, NODES, sizes=[2, 5]), "from 1 to 4"),
        (lambda m, p: sweep_sizes(m, p, NODES, sizes=[0, 2]), "from 1 to 4"),
        (lambda m, p: sweep_sizes(m, p, NODES, sizes=3), "List whole numbers"),
    ],
)
def test_bad_input_names_the_cause(model, pairs, call, message):
    with pytest.raises(CircuitError, match=message):
        call(model, pairs)
