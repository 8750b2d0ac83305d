"""A baseline knows what it measured, so other inputs are never taken for another model."""

import json

import pytest
from support.suite import run
from support.tiny import tiny_module

from gps_metrics.loading.fingerprint import fingerprint_of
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


@pytest.mark.parametrize(
    ("rows", "fact"),
    [
        (ROWS | {"b": "w5 w9,w1,w2"}, '(edited: "b")'),
        (ROWS | {"b": "w5 w6,w1,w9"}, '(edited: "b")'),
        (ROWS | {"d": ROWS["a"]}, '(added: "d")'),
        ({"a": ROWS["a"], "c": ROWS["c"]}, '(removed: "b")'),
    ],
)
def test_the_run_names_the_items_that_changed_and_compares_nothing(measure, rows, fact):
    outcome = measure("-knot plain", "--circuit-blame", rows=rows)
    assert (outcome.exit, outcome.verdicts["test_heads"]) == (1, "inconclusive")
    for claim in outcome.claims.values():
        assert (fact in claim["other_inputs"], claim["change"], "blame" in claim) == (True, None, 0)
    assert "noise" not in outcome.output
    assert (measure("--snapshot-update", rows=rows).exit, measure(rows=rows).exit) == (0, 0)


def test_the_pairs_that_an_ablation_draws_on_are_inputs_too(measure):
    outcome = measure(pool=ROWS | {"b": "w5 w9,w1,w2"})
    assert 'edited: "the pairs ablated from"' in outcome.claims["test_heads"]["reason"]
    assert measure(pool=dict(reversed(ROWS.items()))).exit == 0


@pytest.mark.parametrize(
    "statement",
    [
        "claim(logit_diff(model, PAIRS)) < logit_diff(model, OTHERS) + 99",
        "claim(ablate(model, PAIRS, keep=Circuit(['L0H1'], chosen_on=OTHERS))) < 99",
        "claim(ablate(model, PAIRS, 'L0H1@-1', to=site_means(model, OTHERS, 'L0H1@-1'))) < 99",
        "claim(ablate(model, GROUPED, 'L0H1', at=-1, to=MeanBy('group'))) < 99",
    ],
)
def test_so_are_a_bounds_pairs_those_of_a_choice_and_a_means_groups(
    pytester, checkpoint, statement
):
    source = """
        OTHERS = [Pair("w{0} w4", None, " w1", " w2")]
        GROUPED = [Pair(f"w{{n}} w4", None, " w1", " w2", group=n < {0}) for n in range(5, 10)]

        def test_it(circuit_model, claim):
            model = circuit_model
            assert {1}
    """
    model = f"--circuit-model={checkpoint}"
    run(pytester, model, "--snapshot-update", source=source.format(7, statement))
    assert "other inputs" not in run(pytester, model).output
    assert "other inputs" in run(pytester, model, source=source.format(8, statement)).output


@pytest.mark.parametrize(("control", "exit"), [(1.1, 0), (1.05, 0), (1.15, 0), (50, 1)])
@pytest.mark.parametrize("is_listed", [False, True])
def test_a_known_miss_grows_with_a_bound_that_is_measured(pytester, control, exit, is_listed):
    source = """
        @pytest.mark.circuit_miss("m")
        def test_it(baseline, claim):
            assert claim(Measurement({{"a": 1.0}})) > Measurement({{"a": {}}})
    """
    run(pytester, "--circuit-model=m", "--snapshot-update", source=source.format(1.1))
    (pytester.path / "baselines/default/m/known_misses.toml").write_text(
        '[misses.test_it]\nvalue = 1\ntolerance = 0.01\nreason = "Small."' * is_listed
    )
    assert run(pytester, "--circuit-model=m", source=source.format(control)).exit == exit


def test_items_that_have_only_moved_or_got_other_ids_are_paired_as_before(measure):
    outcome = measure(rows={"b": ROWS["a"], "z": ROWS["c"], "a": ROWS["b"]})
    assert outcome.exit == 0
    assert outcome.claims["test_value"]["change"]["interval"] == pytest.approx([0, 0], abs=1e-5)


def test_another_bos_is_no_drift(measure):
    outcome = measure("--circuit-bos=no")
    assert outcome.labels("inconclusive") == {"test_heads", "test_plain"}
    assert "had a BOS (--circuit-bos=yes)" in outcome.claims["test_plain"]["reason"]
    assert "or BOS" in measure("--circuit-bos=no", "--snapshot-update", "-kvalue").output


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


def test_a_name_in_another_case_hides_no_drift(pytester):
    source = (
        "def test_it(circuit_snapshot): assert {'a': 1} == circuit_snapshot(1, if_recorded=True)"
    )
    run(pytester, "--circuit-model=m", "--snapshot-update", source=source)
    if not (pytester.path / "baselines/default/M").exists():  # as it does where case is ignored
        assert 'but "m" has' in run(pytester, "--circuit-model=M").output


def test_a_fingerprint_tells_exchanged_columns():
    module = tiny_module("llama")
    before = Origin(source="m", fingerprint=fingerprint_of(module))
    weight = module.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.flip(1)
    assert not before.may_have_weights(fingerprint_of(module))
    assert fingerprint_of(module)[:16] == before.fingerprint[:16]
