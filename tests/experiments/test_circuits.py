"""Circuits: their files, their tests and the search, on a model with only three working parts."""

import json
from itertools import combinations
from unittest import mock

import pytest
import torch
from support.suite import run
from support.tiny import tiny_model, tiny_module, word_tokenizer

from gps_metrics import (
    Circuit,
    CircuitError,
    CircuitWarning,
    Head,
    MlpOut,
    Pair,
    ablate,
    activations,
    against_random,
    completeness,
    faithfulness,
    faithfulness_error,
    find_circuit,
    load_model,
    logit_diff,
    minimality,
    necessity,
    random_circuits,
    site_means,
    sweep_parts,
    worst_subset,
)
from gps_metrics.data.results.circuits import CircuitChange, SearchRecord

NODES = Circuit(["L0H1", "L1mlp", "L2H2"])
EDGES = Circuit(
    [
        *(f"embed->L0H1{kind}" for kind in "qkv"),
        *(f"embed->{target}" for target in ("L1mlp_in", "L2H2k", "L2H2v")),
        *(f"{source}->L2H2{kind}" for source in ("L0H1", "L1mlp") for kind in "qkv"),
        *("L0H1->L1mlp_in", "L0H1->output", "L1mlp->output", "L2H2->output"),
    ]
)


@pytest.fixture(scope="module")
def model():
    module = tiny_module("llama")
    with torch.no_grad():
        for layer, block in enumerate(module.model.layers):
            works = torch.tensor([Head(layer, head) in NODES for head in range(4)])
            block.self_attn.o_proj.weight *= works.repeat_interleave(12)
            block.mlp.down_proj.weight *= 0.3 * (MlpOut(layer) in NODES)
    return load_model(module, word_tokenizer())


@pytest.fixture(scope="module")
def pairs(model):
    """Only their first words differ, and each has the answer that its clean word favours."""
    drawn = [Pair(f"w{n} w4 w5", f"w{n + 15} w4 w5", " w1", " w2") for n in range(6, 22)]
    gaps = logit_diff(model, drawn) - logit_diff(model, drawn, on="corrupted")
    return [
        pair if gap > 0 else Pair(pair.corrupted, pair.clean, " w1", " w2")
        for pair, gap in zip(drawn, gaps.by_item.values(), strict=True)
    ]


@pytest.mark.parametrize(
    ("right", "lacking", "idle", "wrong"),
    [
        (NODES, "L0H1", "L3H0", ["L0H2", "L2mlp", "L3H2"]),
        (EDGES, "embed->L0H1v", "embed->L3H0v", ["embed->L0H2v", "L0H2->output"]),
    ],
    ids=["nodes", "edges"],
)
def test_each_test_passes_the_right_circuit_and_fails_another(
    model, pairs, right, lacking, idle, wrong
):
    small, padded, wrong = right - [lacking], right | [idle], Circuit(wrong)

    def kept(circuit):
        return faithfulness(model, pairs, keep=circuit, floor="empty").value

    assert [kept(right), kept(padded), kept(wrong)] == pytest.approx([1, 1, 0], abs=1e-3)
    assert kept(small) < 0.7
    assert faithfulness_error(model, pairs, right).value == pytest.approx(0, abs=1e-3)
    assert faithfulness_error(model, pairs, small).value > 0.3
    assert necessity(model, pairs, right).value == pytest.approx(1, abs=1e-3)
    assert necessity(model, pairs, wrong).value == pytest.approx(0, abs=1e-3)
    assert completeness(model, pairs, right, draws=3).value == pytest.approx(1, abs=1e-3)
    assert completeness(model, pairs, small, draws=3).value < 0.7
    assert minimality(model, pairs, right).value > 1e-4
    least = minimality(model, pairs, padded)
    assert least.value == pytest.approx(0, abs=1e-5)
    assert f"without {idle}" in least.method
    assert against_random(model, pairs, right, draws=5).value > 0.2
    assert against_random(model, pairs, wrong, draws=5).value <= 1e-3


def test_necessity_shows_a_bottleneck_by_what_it_keeps_alone(model, pairs):
    bottleneck = necessity(model, pairs, Circuit(["embed->L0H1v"]))
    assert (bottleneck.value > 0.3, bottleneck.method.endswith("alone it keeps 0%")) == (True, True)


def test_random_circuits_are_as_many_as_the_cited_test_needs(model, pairs):
    assert against_random(model, pairs, NODES).method.endswith("p = 0.047")
    assert against_random(model, pairs, NODES, draws=5).method.endswith("p = 0.59")


def test_a_greedy_search_with_every_candidate_finds_the_worst_subset(model, pairs):
    circuit = Circuit(["L0H1", "L2H2", "L3H0"])
    subsets = [some for size in range(4) for some in combinations(circuit, size)]
    found = worst_subset(model, pairs, circuit)
    exhaustive, greedy = (
        completeness(model, pairs, circuit, subsets=tried, draws=0) for tried in (subsets, [found])
    )
    assert greedy.value == pytest.approx(exhaustive.value, abs=1e-4)
    assert (greedy < 0.99, found.was_chosen_on(pairs[0])) == (True, True)
    assert set(worst_subset(model, pairs, circuit, parts=["L2H2"])) <= {Head(2, 2)}


def test_a_search_that_finds_no_circuit_says_so(model, pairs):
    with pytest.warns(CircuitWarning, match="its 1 edges keep 0% of the behaviour"):
        find_circuit(model, pairs, edges=1, steps=2)


def test_a_circuit_remembers_the_pairs_that_it_was_chosen_on(model, pairs, tmp_path):
    dev, holdout = pairs[:10], pairs[10:]
    found = find_circuit(model, dev, nodes=3, steps=2)
    found.save(tmp_path / "circuit.json")
    for circuit in (found, Circuit.load(tmp_path / "circuit.json"), NODES & found, found - []):
        assert list(map(circuit.was_chosen_on, pairs)) == [True] * len(dev) + [False] * len(holdout)


CHOSEN = """
    DEV = [Pair(f"w{{n}} w4 w5", "w39 w4 w5", " w1", " w2") for n in range(6, 9)]
    CHOSEN = Circuit(["L0H1", "L1mlp"], chosen_on=DEV)

    def test_it(circuit_model, baseline, claim):
        circuit = baseline.keep("circuit", lambda: CHOSEN)
        assert claim({}) != 99
"""


@pytest.mark.parametrize(
    ("measure", "is_refused"),
    [
        ("ablate(circuit_model, PAIRS, keep=circuit)", False),
        ("ablate(circuit_model, PAIRS + DEV[:2], keep=circuit)", True),
        ("ablate(circuit_model, DEV[:2], circuit, at='all').largest", True),
        ("patch(circuit_model, DEV[:2], circuit, at='all', unit='raw')", True),
    ],
)
def test_a_claim_on_those_pairs_is_refused(pytester, checkpoint, measure, is_refused):
    model, source = f"--circuit-model={checkpoint}", CHOSEN.format(measure)
    for outcome in (run(pytester, model, "--snapshot-update", source=source), run(pytester, model)):
        assert (outcome.exit, "chosen on 2 of" in outcome.output) == (is_refused, is_refused)


def test_a_part_can_be_tested_after_others_are_taken_out(model, pairs):
    lost = sweep_parts(model, pairs, NODES, parts=["L2H2"], without={"L2H2": ["L0H1", "L1mlp"]})
    alone = faithfulness(model, pairs, keep=Circuit(["L2H2"]), floor="empty")
    assert list(lost) == [Head(2, 2)]
    assert lost["L2H2"].by_item == pytest.approx(alone.by_item, abs=1e-4)


def test_a_circuit_ablates_mlps_and_a_list_does_not(model, pairs):
    options = {"to": "resample", "floor": "empty"}
    assert faithfulness(model, pairs, keep=["L0H1", "L2H2"], **options).value == pytest.approx(
        1, abs=1e-3
    )
    assert abs(faithfulness(model, pairs, keep=NODES - ["L1mlp"], **options).value - 1) > 0.01
    only_at_first = Circuit([node.at(0) for node in NODES])
    assert faithfulness(model, pairs, keep=only_at_first, **options).value == pytest.approx(
        0, abs=1e-3
    )


@pytest.mark.parametrize(("size", "expected"), [({"nodes": 3}, NODES), ({"edges": 16}, EDGES)])
def test_the_search_finds_the_working_parts(model, pairs, size, expected):
    found = find_circuit(model, pairs, steps=8, **size)
    assert (found, found.shape) == (expected, (4, 4))


@pytest.mark.filterwarnings("ignore:find_circuit. its 60 edges keep")
def test_descent_improves_on_the_gradients_alone():
    model = load_model(tiny_module("llama"), word_tokenizer())
    drawn = [Pair(f"w{n} w4 w5", "w39 w4 w5", " w1", " w2") for n in range(6, 38)]
    gaps = logit_diff(model, drawn) - logit_diff(model, drawn, on="corrupted")
    sign = 1 if gaps.value > 0 else -1
    pairs = [pair for pair, gap in zip(drawn, gaps.by_item.values(), strict=True) if sign * gap > 0]
    first, last = (find_circuit(model, pairs, edges=60, steps=steps) for steps in (0, 60))
    assert len(first) == len(last) == 60
    assert faithfulness_error(model, pairs, last) < faithfulness_error(model, pairs, first)


@pytest.mark.parametrize("kind", [{}, {"nodes": 20}], ids=["edges", "nodes"])
def test_a_size_is_chosen_that_keeps_what_was_asked_on_dev(model, pairs, kind):
    found = find_circuit(model, pairs, faithfulness=0.95, steps=8, **kind)
    kept, by_size = (
        faithfulness(model, pairs, keep=found, floor="empty"),
        found.faithfulness_by_size,
    )
    assert 0.95 <= kept.value <= 1.05
    assert by_size[len(found)] == pytest.approx(kept.value, abs=1e-4)
    assert len(found) <= len(NODES if kind else EDGES)
    smaller = [size for size in by_size if size < len(found)]
    assert all(abs(1 - by_size[size]) > 0.05 for size in smaller)
    assert max(smaller) >= min(len(found) - 1, len(found) / 1.2)


def test_a_size_that_cannot_keep_what_was_asked_gets_a_warning(model, pairs):
    with pytest.warns(CircuitWarning, match="its 3 edges keep .* and 99% was asked for"):
        assert len(find_circuit(model, pairs, edges=3, faithfulness=0.99, steps=2)) == 3


@pytest.mark.filterwarnings("ignore:find_circuit. its 1 edges keep")
@pytest.mark.parametrize(("edges", "n_steps"), [(30, 0), (1, 21)], ids=["faultless", "stuck"])
def test_steps_that_cannot_help_are_not_taken(model, pairs, edges, n_steps):
    with mock.patch.object(torch.optim.lr_scheduler.LinearLR, "step", autospec=True) as step:
        find_circuit(model, pairs, edges=edges, steps=40)
    assert max(step.call_count - 1, 0) == n_steps  # it takes one as it is made


def test_a_weight_is_the_slope_of_faithfulness_by_that_part(model, pairs):
    options = {"floor": "empty", "to": "mean"}
    found = find_circuit(model, pairs, nodes=3, steps=0, to="mean")
    gap = -ablate(model, pairs, keep=Circuit([]), to="mean").value
    assert faithfulness(model, pairs, keep=found, **options).value == pytest.approx(1, abs=1e-4)
    for node, weight in found.weights.items():
        own = activations(model, pairs, node, at="all")[node]
        mean = site_means(model, pairs, node, at="all")[node.at("all")]
        nudged = ablate(model, pairs, node, at="all", to=own + 0.003 * (mean - own))
        assert weight == pytest.approx(-nudged.value / 0.003 / gap, rel=0.03, abs=0.003)
    assert list(map(abs, found.weights.values())) == sorted(map(abs, found.weights.values()))[::-1]
    assert (found - ["L0H1"]).weights == {}


def test_repeats_tell_the_working_edges_from_those_that_fill_up_the_size(model, pairs, tmp_path):
    once, found = (find_circuit(model, pairs, edges=12, steps=8, repeats=n) for n in (0, 3))
    assert (found, found.weights) == (once, once.weights)
    assert len(found.stability.by_item) == 3
    assert 0 < len(found.stable) / len(found) <= min(found.stability.by_item.values())
    assert set(found.stable) <= set(EDGES)
    found.save(path := tmp_path / "circuit.json")
    loaded = Circuit.load(path)
    assert (loaded.weights, loaded.stable) == (found.weights, found.stable)
    assert loaded.stability == found.stability

    edited = json.loads(path.read_text())
    path.write_text(json.dumps(edited | {"edges": edited["edges"][1:]}))
    with pytest.warns(CircuitWarning, match="edited after its search"):
        assert Circuit.load(path).weights == {}


def test_only_stable_edges_are_reported_as_lost_and_by_node():
    of_head = [f"L0H{source}->L1H1{kind}" for source in (0, 1) for kind in "qkv"]
    recorded = Circuit([*of_head, "L0H0->output", "L0H2->output", "L0H3->output"])
    fresh = Circuit(["L0H0->output", "L0H2->output", "L0mlp->output"])
    assert "loses 7 of the 9 edges (L1H1 lost all 6 of its edges," in str(
        CircuitChange(recorded, fresh)
    )
    marks = dict.fromkeys(map(str, recorded), "11") | {"L0H3->output": "10"}
    recorded._search = SearchRecord(found_again=marks)
    assert recorded.stability.by_item == {"search 1": 1, "search 2": 8 / 9}
    change = CircuitChange(recorded, fresh)
    assert (change.lost, change.gained) == (Circuit(of_head), Circuit(["L0mlp->output"]))
    assert "loses 6 of the 8 stable edges (L1H1 lost all 6 of its stable edges," in str(change)


def test_random_circuits_have_its_shape(model):
    drawn = random_circuits(model, like=EDGES)
    assert drawn == random_circuits(model, like=EDGES) != random_circuits(model, like=EDGES, seed=1)
    assert EDGES not in drawn
    shapes = {
        (len(each), *map(type, each.nodes), str(each.edges).count("output")) for each in drawn
    }
    assert shapes == {(16, Head, MlpOut, Head, 3)}


def as_a_float(prediction):
    return (prediction.logits[prediction.answer] - prediction.logits[prediction.foil]).item()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, p: Circuit(["L3H1->L2H1q"]), "runs backward"),
        (lambda m, p: Circuit(["L2mlp->L2mlp_in"]), "runs backward"),
        (lambda m, p: Circuit(["L1H1->L2H1"]), "is not an edge"),
        (lambda m, p: Circuit(["L1H1", "embed->output"]), "both nodes and edges"),
        (lambda m, p: Circuit(["L1resid"]), "cannot be in a circuit"),
        (lambda m, p: necessity(m, p, Circuit(NODES, shape=(12, 12))), "12 layers of 12 heads"),
        (lambda m, p: necessity(m, p, Circuit(["L7H0->output"])), "out of range"),
        (lambda m, p: necessity(m, p, ["L1H1"]), "not a circuit"),
        (lambda m, p: completeness(m, p, NODES, subsets=[["L3H3"]]), "not in the circuit"),
        (lambda m, p: find_circuit(m, p, edges=1000), "edges=1000, and .* has 479"),
        (lambda m, p: find_circuit(m, p, nodes=21), "nodes=21, and .* has 20"),
        (lambda m, p: find_circuit(m, p), "needs one size"),
        (lambda m, p: find_circuit(m, p, faithfulness=90), "not a share between 0 and 1"),
        (lambda m, p: find_circuit(m, p, edges=5, repeats=-1), "not a number of repeats"),
        (lambda m, p: EDGES.stability, "says nothing of its stability"),
        (lambda m, p: EDGES.plot_sizes(), "no others were tried"),
        (lambda m, p: find_circuit(m, p, edges=5, metric=as_a_float), "has no gradient"),
        (lambda m, p: faithfulness(m, p, keep=NODES, floor="low"), "not a floor"),
    ],
)
def test_bad_input_names_the_cause(model, pairs, call, message):
    with pytest.raises(CircuitError, match=message):
        call(model, pairs)


FORMAT_1 = '{"format": 1, "shape": [4, 4], "nodes": [], "edges": ["embed->L0H1v", "L0H1->output"]}'


def test_a_circuit_is_saved_and_loaded(tmp_path):
    path = tmp_path / "circuit.json"
    for circuit in (EDGES, Circuit(["L9H9@last", "L2mlp"], shape=(12, 12))):
        circuit.save(path)
        assert (Circuit.load(path), Circuit.load(path).shape) == (circuit, circuit.shape)
    path.write_text(FORMAT_1)
    assert Circuit.load(path).nodes == [Head(0, 1)]
    path.write_text(FORMAT_1.replace('"format": 1', '"format": 5'))
    with pytest.raises(CircuitError, match=r"circuit\.json: it is in format 5"):
        Circuit.load(path)


@pytest.mark.parametrize("node", [True, {"in_graph": True}])
def test_eap_igs_graph_is_read(tmp_path, node):
    names = ["input->a0.h1<v>", "a0.h1->m1", "m1->a10.h2<q>", "m1->logits", "input->m0"]
    edges = {name: {"score": 0.5, "in_graph": name != "input->m0"} for name in names}
    graph = {"cfg": {"n_layers": 12, "n_heads": 12}, "nodes": {"m1": node}, "edges": edges}
    (tmp_path / "graph.json").write_text(json.dumps(graph))
    with pytest.warns(CircuitWarning, match="always adds a BOS"):
        circuit = Circuit.load(tmp_path / "graph.json")
    assert circuit == Circuit(["embed->L0H1v", "L0H1->L1mlp_in", "L1mlp->L10H2q", "L1mlp->output"])
    assert circuit.shape == (12, 12)


KEEPS = """
def test_it(circuit_model, baseline, claim):
    fresh = Circuit({})
    kept = baseline.keep("circuit", lambda: fresh)
    baseline.compare("circuit", fresh)
    claim.plot_circuit("The circuit", kept)
    assert claim(Measurement({{"a": len(kept - fresh)}}, "number", estimated=True)) == 0
"""


def test_a_regression_check_names_the_lost_edges_and_the_report_draws_them(pytester, checkpoint):
    old, new = ["embed->L0H1v", "L0H1->output"], ["embed->L0H1v", "L0H12->output"]
    model = f"--circuit-model=tiny={checkpoint}"
    assert run(pytester, model, "--snapshot-update", source=KEEPS.format(old)).exit == 0
    outcome = run(pytester, model, source=KEEPS.format(new))
    assert outcome.exit == 1
    assert "loses 1 of the 2 edges (L0H1->output), and gains 1 (L0H12->output)" in outcome.output
    page = (pytester.path / "out" / "report.html").read_text()
    for text in ("On record, from tiny", "L0H1-&gt;output: lost", "L0H12-&gt;output: gained"):
        assert text in page
    assert outcome.record["claims"][0]["estimated"]
    assert all("1 (estimate)" in text for text in (page, outcome.output))


def test_a_circuit_whose_edges_are_all_taken_out_keeps_no_embedding():
    model, circuit = tiny_model("llama"), Circuit(["embed->output"])
    pairs = [Pair("w3 w4 w5", "w3 w4 w6", " w1", " w2")]
    emptied = ablate(model, pairs, keep=circuit - circuit, to="resample")
    gap = logit_diff(model, pairs, on="corrupted").value - logit_diff(model, pairs).value
    assert emptied.value == pytest.approx(gap, abs=1e-4) != 0
