"""A baseline knows what it measured, so other inputs are never taken for another model."""

import json

import pytest
from support.many_claims import run_each
from support.on_record import claim_of
from support.suite import run
from support.tiny import tiny_module

from gps_metrics.loading.fingerprint import fingerprint_of
from gps_metrics.verdicts.baselines.files import RecordedClaim
from gps_metrics.verdicts.comparison import changed_items
from gps_metrics.verdicts.record import Origin

SOURCE = """
    ITEMS, POOL = load_pairs("items.csv"), load_pairs("pool.csv")

    def test_value(circuit_model, claim):
        assert abs(claim(logit_diff(circuit_model, ITEMS))) < 99

    def test_count(circuit_model, claim):
        assert claim(logit_diff(circuit_model, ITEMS).count(lambda x: x < 99).share) > 0.5

    def test_heads(circuit_model, circuit_snapshot):
        lost = sweep_ablations(circuit_model, ITEMS, ["L0H0", "L1H0"], at=-1, to="mean", over=POOL)
        assert lost == circuit_snapshot(0.001)

    def test_plain(circuit_model, circuit_snapshot):
        assert {"a": logit_diff(circuit_model, ITEMS).value} == circuit_snapshot(0.001)
"""
ROWS = {"a": "w3 w4,w1,w2", "b": "w5 w6,w1,w2", "c": "w7 w8,w1,w2"}


@pytest.fixture
def measure(pytester, checkpoint):
    def go(*args, rows=ROWS, pool=ROWS):
        for name, its in [("items", rows), ("pool", pool)]:
            lines = [f"{item},{row}" for item, row in its.items()]
            pytester.makefile(".csv", **{name: "\n".join(["id,clean,answer,foil", *lines])})
        return run(pytester, f"--circuit-model=m={checkpoint}", *args, source=SOURCE)

    assert go("--snapshot-update").exit == 0
    return go


def test_the_run_names_the_items_that_changed_and_compares_nothing(measure):
    rows = {"a": "w3 w9,w1,w2", "b": "w5 w6,w1,w9", "d": "w8 w7,w1,w2"}
    outcome = measure("-knot plain", "--circuit-blame", rows=rows)
    assert (outcome.exit, outcome.verdicts["test_heads"]) == (1, "inconclusive")
    fact = '(edited: "a", "b"; added: "d"; removed: "c")'
    for claim in outcome.claims.values():
        assert (fact in claim["other_inputs"], claim["change"], "blame" in claim) == (True, None, 0)
    assert "noise" not in outcome.output


def test_a_repeat_of_an_item_is_another_input():
    recorded = RecordedClaim(verdict="holds", inputs={"a": "1", "b": "2"})
    repeated = claim_of("F1", inputs={"a": "1", "b": "2", "d": "1"})
    assert '(added: "d")' in changed_items(recorded, repeated)


def test_the_pairs_that_an_ablation_draws_on_are_inputs_too(measure):
    outcome = measure(pool=ROWS | {"b": "w5 w9,w1,w2"})
    assert 'edited: "the pairs ablated from"' in outcome.claims["test_heads"]["reason"]
    assert measure(pool=dict(reversed(ROWS.items()))).exit == 0


def test_so_are_a_bounds_pairs_those_of_a_choice_and_a_means_groups(pytester, checkpoint):
    statements = [
        "claim(logit_diff(model, PAIRS)) < logit_diff(model, OTHERS) + 99",
        "claim(ablate(model, PAIRS, keep=Circuit(['L0H1'], chosen_on=OTHERS))) < 99",
        "claim(ablate(model, PAIRS, 'L0H1@-1', to=site_means(model, OTHERS, 'L0H1@-1'))) < 99",
        "claim(ablate(model, GROUPED, 'L0H1', at=-1, to=MeanBy('group'))) < 99",
    ]
    pairs = """
        OTHERS = [Pair("w{0} w4", None, " w1", " w2")]
        GROUPED = [Pair(f"w{{n}} w4", None, " w1", " w2", group=n < {0}) for n in range(5, 10)]
    """

    def have_other_inputs(number, *args):
        bodies = [f"model = circuit_model; assert {each}" for each in statements]
        args, before = (f"--circuit-model={checkpoint}", *args), pairs.format(number)
        _, claims = run_each(
            pytester, bodies, *args, before=before, fixtures="circuit_model, claim"
        )
        return ["other_inputs" in claim for claim in claims.values()]

    have_other_inputs(7, "--snapshot-update")
    assert (have_other_inputs(7), have_other_inputs(8)) == ([False] * 4, [True] * 4)


def test_a_known_miss_grows_with_a_bound_that_is_measured(pytester):
    def are_known(controls, *args):
        body = "assert claim(Measurement({{'a': 1.0}})) > Measurement({{'a': {}}})  # {}"
        marker = "@pytest.mark.circuit_miss('m')"
        cases = [(marker, body.format(control, n)) for n, control in enumerate(controls)]
        _, claims = run_each(
            pytester, cases, "--circuit-model=m", *args, fixtures="baseline, claim"
        )
        return [claim["expected"] for claim in claims.values()]

    are_known([1.1] * 8, "--snapshot-update")
    # The first four are listed, and the others known by their marker.
    entry = '[misses.test_{}]\nvalue = 1\ntolerance = 0.01\nreason = "Small."\n'
    misses = pytester.path / "baselines/default/m/known_misses.toml"
    misses.write_text("".join(map(entry.format, range(4))))
    assert are_known([1.1, 1.05, 1.15, 50] * 2) == [True, True, True, False] * 2


def test_items_that_have_only_moved_or_got_other_ids_are_paired_as_before(measure):
    outcome = measure(rows={"b": ROWS["a"], "z": ROWS["c"], "a": ROWS["b"]})
    assert outcome.exit == 0
    assert outcome.claims["test_value"]["change"]["interval"] == pytest.approx([0, 0], abs=1e-5)


def test_another_bos_is_no_drift(measure):
    outcome = measure("--circuit-bos=no")
    assert outcome.labels("inconclusive") == {"test_heads", "test_plain"}
    assert "had a BOS (--circuit-bos=yes)" in outcome.claims["test_plain"]["reason"]


def test_a_plain_number_that_moves_under_the_same_weights_is_not_blamed_on_them(measure):
    outcome = measure("-kplain", rows=ROWS | {"b": "w5 w9,w1,w2"})
    assert (outcome.exit, "so they are not the cause" in outcome.output) == (1, True)


def test_a_miss_is_known_only_on_the_inputs_on_record(measure, pytester, checkpoint):
    value = measure().claims["test_value"]["value"]
    (pytester.path / "baselines/default/m/known_misses.toml").write_text(
        f'[misses.test_value]\nvalue = {value}\ntolerance = 50\nreason = "Small."'
    )
    missing = SOURCE.replace("ITEMS))) < 99", "ITEMS))) > 99")
    model = f"--circuit-model=m={checkpoint}"
    assert run(pytester, model, "-kvalue", source=missing).exit == 0
    items = pytester.path / "items.csv"
    items.write_text(items.read_text().replace("w6", "w9"))
    assert "known only on the baseline's inputs" in run(pytester, model, "-kvalue").output


def test_a_baseline_without_digests_opens_and_gets_them_at_its_next_update(measure, pytester):
    file = pytester.path / "baselines/default/m/baseline.json"
    today = json.loads(file.read_text())
    claims = {
        name: {key: field for key, field in entry.items() if key not in ("inputs", "file")}
        for name, entry in today["claims"].items()
        if "snapshot" not in entry
    }
    # It had an entry beside a snapshot only if that claim had since been inconclusive.
    claims["test_plain"] = {"verdict": "inconclusive"}
    older = {"claims": claims, "bos": None, "fingerprint": today["fingerprint"][:16]}
    file.write_text(json.dumps(today | older))
    assert list(measure().verdicts.values()) == ["holds"] * 4
    assert measure("--snapshot-update", "-kheads").exit == 0
    assert list(measure().verdicts.values()) == ["holds"] * 4
    measure("--snapshot-update")
    assert json.loads(file.read_text()) == today


def test_a_fingerprint_tells_exchanged_columns():
    module = tiny_module("llama")
    before = Origin(source="m", fingerprint=fingerprint_of(module))
    weight = module.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.flip(1)
    assert not before.may_have_weights(fingerprint_of(module))
    assert fingerprint_of(module)[:16] == before.fingerprint[:16]
