"""Flows and routes, on a model with two working heads. tests/laws holds them to the reference."""

import json
from dataclasses import replace

import pytest
import torch
from support.suite import run
from support.tiny import tiny_module, word_tokenizer

import gps_metrics as gps
from gps_metrics import Circuit, CircuitError, Flow, Head, Pair

# The subject's number can go to the last token directly, or by way of the token after it.
WORKING = [Head(0, 1), Head(2, 2)]
FLOW = Flow("L2H2", "subject", "last")


@pytest.fixture(scope="module")
def model():
    module = tiny_module("llama")
    with torch.no_grad():
        for layer, block in enumerate(module.model.layers):
            works = torch.tensor([Head(layer, head) in WORKING for head in range(4)])
            block.self_attn.o_proj.weight *= works.repeat_interleave(12)
    return gps.load_model(module, word_tokenizer())


@pytest.fixture(scope="module")
def pairs(model):
    """Only their subjects differ, and each has the answer that its clean one favours."""

    def pair(one, other):
        return Pair(f"w3 {one} w4 w5", f"w3 {other} w4 w5", " w1", " w2", positions={"subject": 1})

    words = [(f"w{n}", f"w{n + 15}") for n in range(6, 22)]
    drawn = [pair(*both) for both in words]
    gaps = gps.logit_diff(model, drawn) - gps.logit_diff(model, drawn, on="corrupted")
    signed = zip(words, gaps.by_item.values(), strict=True)
    return [pair(*both) if gap > 0 else pair(*both[::-1]) for both, gap in signed]


@pytest.fixture(scope="module")
def route(model, pairs):
    return gps.find_circuit(model, pairs, flows=12, steps=8, repeats=1)


@pytest.mark.parametrize(
    "flow", [FLOW, Flow("L0H1@-1", 2), Flow(Head(1, 0), "[after S1]", "all of a>b")], ids=str
)
def test_a_flow_is_parsed_as_it_prints(flow):
    assert gps.parse_site(str(flow)) == flow != flow.at("elsewhere")


def test_each_token_is_in_one_stretch(model):
    places = {"outer": gps.Span(3, 11), "inner": "w6", "late": "w8", "end": -1}
    pair = Pair("w3 w4 w5 w6 w7 w8 w9", positions=places)
    tokens = {
        name: gps.tokens_at(model, pair, name)
        for name in ["[start]", "[outer]", "[after inner]", "[end]"]
    }
    assert [" ".join(map(str.strip, each)) for each in tokens.values()] == [
        "w3",
        "w4 w5",
        "w7",
        "w9",
    ]
    for taken in ("[after outer]", "[after late]", "[last]"):
        with pytest.raises(CircuitError, match="is empty in the clean prompt"):
            gps.tokens_at(model, pair, taken)
    with pytest.raises(
        CircuitError, match=r'no stretch "\[verb\]". Use one of: \[start\], \[outer\]'
    ):
        gps.tokens_at(model, pair, "[verb]")


def test_the_search_finds_the_working_heads_and_they_do_the_task(model, pairs, route):
    assert len(route.flows) == len(route) == 12
    assert {flow.part_of for flow, weight in route.weights.items() if weight} == set(WORKING)
    assert Flow("L0H1", "[subject]", "[last]") in route
    kept = gps.faithfulness(model, pairs, keep=route)
    assert kept.value == pytest.approx(1, abs=0.05) and "MLPs whole" in kept.method
    assert route.stability.value > 0.5


def test_with_no_flow_the_corrupted_score_is_left(model, pairs, route):
    left = gps.ablate(model, pairs, keep=route - route, to="resample").scores.values()
    expected = gps.logit_diff(model, pairs, on="corrupted").by_item.values()
    assert [each.patched for each in left] == pytest.approx(list(expected), abs=1e-4)


def test_every_test_of_a_circuit_takes_a_route(model, pairs, route):
    leader = next(iter(route.weights))
    assert gps.faithfulness_error(model, pairs, route) < 0.1
    assert gps.necessity(model, pairs, route) > 0.9
    assert gps.completeness(model, pairs, route, draws=2) > 0.9
    assert gps.against_random(model, pairs, route, draws=3) > 0.01
    assert gps.minimality(model, pairs, route, parts=[leader]) > 0.1
    assert set(gps.worst_subset(model, pairs, route, searches=1, steps=1)) <= set(route)
    curve = gps.sweep_sizes(model, pairs, route, sizes=[1, 12])
    assert curve[1].value == pytest.approx(gps.faithfulness(model, pairs, keep=route.top(1)).value)


def test_taking_flows_out_of_the_model_is_ablating_them(model, pairs):
    route = Circuit([Flow("L0H1", "subject", "all"), FLOW])
    without = gps.necessity(model, pairs, route).scores.values()
    expected = gps.ablate(model, pairs, route.flows, to="resample").scores.values()
    assert [x.patched for x in without] == pytest.approx([x.patched for x in expected], abs=1e-4)


def test_a_route_is_saved_in_a_format_of_its_own(route, tmp_path):
    route.save(path := tmp_path / "route.json")
    loaded = Circuit.load(path)
    assert (loaded, loaded.weights, json.loads(path.read_text())["format"]) == (
        route,
        route.weights,
        4,
    )


def columns_of(route):
    return [(column.name, column.words.strip()) for column in route._figure().content.nodes]


def test_a_route_is_drawn_under_its_first_pairs_words_wherever_it_goes(route, pairs, tmp_path):
    stretches = ["[start]", "[subject]", "[after subject]", "[last]"]
    expected = list(zip(stretches, pairs[0].clean.split(), strict=True))
    route.save(path := tmp_path / "route.json")
    for each in route, Circuit.load(path), route.top(1), Circuit(route):
        assert columns_of(each) == expected


def test_columns_follow_the_prompt_and_not_the_order_of_its_names(model, route):
    pair = Pair("w3 w4 w5 w6 w7", "w3 w9 w5 w6 w7", positions={"verb": 2, "subject": 1})
    found = Circuit(["[after subject]>L0H0@[last]", "[subject]>L1H0@[verb]"])
    assert columns_of(gps.with_words(model, pair, found)) == [
        ("[start]", "w3"),
        ("[subject]", "w4"),
        ("[after subject]", ""),
        ("[verb]", "w5"),
        ("[after verb]", "w6"),
        ("[last]", "w7"),
    ]
    written = Circuit(["verb>L0H0@last", "subject>L1H0@-2", "0>L2H0@last"])
    assert columns_of(gps.with_words(model, pair, written)) == list(
        zip(["0", "subject", "verb", "-2", "last"], pair.clean.split(), strict=True)
    )
    assert {words for _, words in columns_of(written)} == {""}
    with pytest.raises(CircuitError, match='no position "object"'):
        gps.with_words(model, pair, Circuit(["object>L0H0@last"]))
    with pytest.raises(CircuitError, match="Name exactly those"):
        gps.with_words(model, pair, route)
    assert columns_of(Circuit([Flow("L0H0", "subject")])) == [("subject", ""), ("all", "")]
    with pytest.raises(CircuitError, match="is not a route"):
        gps.with_words(model, pair, Circuit(["L0H0"]))


SUITE = """
from gps_metrics import *
PAIRS = [Pair(f"w3 w{n} w4", "w3 w30 w4", positions={"it": 1}) for n in range(6, 14)]

def test_it(circuit_model, baseline, claim):
    search = lambda: find_circuit(circuit_model, PAIRS, flows=60, steps=0, metric=kl_from_clean)
    route = baseline.keep("route", search)
    claim.plot_circuit("The route", route)
    kept = faithfulness(circuit_model, PAIRS, keep=route, metric=kl_from_clean)
    assert len(route.flows) == 60 and claim(kept) >= 0.5
"""


def test_a_route_is_kept_in_a_baseline_and_refused_on_its_own_pairs(pytester, checkpoint):
    pytester.makepyfile(SUITE.replace("claim(kept)", "claim(kept, in_sample=True)"))
    assert run(pytester, f"--circuit-model={checkpoint}", "--snapshot-update").exit == 0
    pytester.makepyfile(SUITE.replace("find_circuit", "not_searched_again"))
    refused = run(pytester, f"--circuit-model={checkpoint}")
    assert refused.exit == 1 and "in_sample=True" in refused.output


def test_another_named_position_would_change_its_stretches(model, pairs, route, tmp_path):
    more = [replace(pair, positions={"subject": 1, "verb": -1}) for pair in pairs]
    route.save(tmp_path / "route.json")
    for same in (route, route.top(3), Circuit.load(tmp_path / "route.json")):
        with pytest.raises(CircuitError, match=r"stretches lie between \['subject'\]"):
            gps.faithfulness(model, more, keep=same)


def test_whatever_is_given_a_route_knows_the_pairs_that_it_was_chosen_on(model, pairs):
    route = Circuit([FLOW], chosen_on=pairs)
    results = [
        *gps.sweep(model, pairs, route).values(),
        *gps.sweep_ablations(model, pairs, [route], to="blocked").values(),
        *gps.attribute(model, pairs, route).values(),
        *gps.mediation(model, pairs, "embed@subject", through=[route]).values(),
        *gps.random_vectors(model, pairs, route, draws=1),
    ]
    assert [len(each._sample.chosen_on) for each in results] == [len(pairs)] * 5


def test_a_flow_without_a_target_takes_that_of_the_experiment(model, pairs):
    as_route = gps.patch(model, pairs, Circuit(["subject>L0H1"]), at="last")
    assert as_route.by_item == gps.patch(model, pairs, "subject>L0H1@last").by_item


@pytest.mark.parametrize("name", ["subject>L2H{}@last", "L2H{}v@subject", "L2H{}pattern", "L2H{}"])
def test_random_heads_have_the_same_site_in_other_heads(model, name):
    drawn = {str(site) for (site,) in gps.random_heads(model.heads[8:12], [name.format(2)])}
    assert drawn == {name.format(head) for head in (0, 1, 3)}


def test_a_sweep_of_one_flow_in_every_head_is_a_grid(model, pairs):
    flows = [Flow(head, "subject") for head in model.heads]
    swept = gps.sweep_ablations(model, pairs, flows, at="last", to="blocked")
    assert {flow.part_of for flow, change in swept.items() if change.largest > 1e-4} == set(WORKING)
    assert len(swept._figure().content.cells) == len(model.heads)


UNNAMED = [Pair("w3 w4", "w5 w4", " w1", " w2")]
BACKWARD = Flow("L2H2", "last", "subject")
TWICE = [FLOW, Flow("L2H2", "all", "last")]
REFUSALS = {
    "source first": lambda m, p: gps.patch(m, p, BACKWARD),
    "No flow of": lambda m, p: gps.necessity(m, p, Circuit([BACKWARD])),
    "carries nothing": lambda m, p: gps.mediation(m, p, "embed@subject", through=[BACKWARD]),
    "can only be 0": lambda m, p: gps.ablate(
        m, p, Flow("L0H1", "last", "all"), to="blocked", metric=gps.surprisal_of(2)
    ),
    "would count twice": lambda m, p: gps.patch(m, p, TWICE),
    "count twice": lambda m, p: gps.faithfulness(m, p, keep=Circuit(TWICE)),
    "L2H2@last is none": lambda m, p: gps.ablate(m, p, "L2H2@last", to="blocked"),
    "outside a route": lambda m, p: gps.ablate(m, p, keep=Circuit([FLOW]), to="blocked"),
    "of which a part is ablated": lambda m, p: gps.ablate(m, p, FLOW, keep="L2H2"),
    "only an experiment can edit": lambda m, p: m.with_edits({FLOW: torch.zeros_like}),
    "takes no flows": lambda m, p: gps.find_direction(m, p, FLOW, method="mean"),
    "flows": lambda m, p: gps.direct_effects(m, p, [FLOW]),
    "these pairs have none": lambda m, p: gps.find_circuit(m, UNNAMED, flows=3),
    'no position "subject"': lambda m, p: gps.patch(m, UNNAMED, FLOW),
    "both nodes and flows": lambda m, p: Circuit([FLOW, "L0mlp"]),
    "is not a head": lambda m, p: Flow("L0mlp", "subject"),
    "list a flow from each": lambda m, p: Flow("L0H0", ["subject", "last"]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_has_no_meaning_is_refused(model, pairs, message):
    with pytest.raises(CircuitError, match=message):
        REFUSALS[message](model, pairs)
