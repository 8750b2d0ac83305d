"""What --snapshot-update may touch, and when it is refused."""

import shutil

import pytest
from support.many_claims import field_of, run_each
from support.on_record import content, record, stored
from support.suite import run
from support.tiny import tiny_module

from gps_metrics import CircuitError

SOURCE = """
    def test_value(baseline, claim):
        assert claim({0}) >= 0.4

    def test_curve(circuit_snapshot):
        assert {{"quoted": [{0}]}} == circuit_snapshot(tolerance=0.03)
"""


@pytest.fixture
def update(pytester):
    def go(value, names, *args):
        named = [f"--circuit-model={name}" for name in names]
        return run(pytester, *named, "--snapshot-update", *args, source=SOURCE.format(value))

    return go


@pytest.fixture
def folder(pytester):
    return pytester.path / "baselines" / "default" / "m"


@pytest.mark.parametrize(
    ("names", "args"), [("m", ["-kcurve"]), ("om", ["-k[m]"]), ("om", ["-n1", "-k[m]"])]
)
def test_an_update_never_touches_another_models_baseline(update, folder, names, args):
    update(0.5, "om")
    before = content(folder.with_name("o"))
    assert update(0.9, names, *args).exit == 0
    assert content(folder.with_name("o")) == before
    assert "0.9" in content(folder)["snapshots/test_curve.json"]
    assert {path.name for path in folder.parent.iterdir()} == {"o", "m"}


def test_nor_one_whose_name_gives_the_same_folder(update, pytester):
    update(0.5, ["org/a", "a b"])
    before = content(pytester.path / "baselines")
    outcome = update(0.9, ["org--a", "a_b"])
    assert (outcome.exit, content(pytester.path / "baselines")) == (1, before)
    for owner in ("org/a", "a b"):
        assert f'it belongs to "{owner}"' in outcome.output


def test_two_folders_with_one_name_do_not_share_a_baseline(update, pytester):
    for parent in "ab":
        (pytester.path / parent / "final").mkdir(parents=True)
    assert update(0.5, ["./a/final"]).exit == 0
    before = content(pytester.path / "baselines")
    assert 'belongs to "./a/final"' in update(0.5, ["./b/final"]).output
    assert content(pytester.path / "baselines") == before
    assert run(pytester, "--circuit-model=./b/final", "--circuit-baseline=./a/final").exit == 0
    other_way = run(pytester, "--circuit-model=./a/final", "--circuit-baseline=./b/final")
    assert "of another folder" in other_way.output


def test_a_partial_update_leaves_the_rest_as_it_was(tmp_path):
    record(tmp_path, ["first", "second"], {"curve": 1}, choices={"layer": 1})
    before = content(tmp_path)
    record(tmp_path, ["first"])
    assert content(tmp_path) == before


def test_an_update_makes_no_miss_known_and_no_known_miss_wider(pytester, update, folder):
    misses = folder / "known_misses.toml"
    assert (update(0.3, "m").exit, update(0.3, "m").exit, misses.exists()) == (1, 1, False)
    assert run(pytester, "--circuit-model=m").exit == 1
    text = '[misses.test_value]\nvalue = 0.3\ntolerance = 0.03\nreason = "small"'
    misses.write_text(text)
    assert [update(value, "m").exit for value in (0.3, 0.2, 0.2)] == [0, 1, 1]
    assert misses.read_text() == text


@pytest.mark.parametrize(
    "other", [{"dtype": "bfloat16"}, {"bos": False}, {"fingerprint": "b"}, {"revision": "v2"}]
)
def test_results_of_two_models_are_never_mixed(tmp_path, other):
    first = {"bos": True, "fingerprint": "a"}
    record(tmp_path, ["value"], {"curve": 0.5}, **first)
    before = content(tmp_path)
    with pytest.raises(CircuitError, match="1 of its claims did not run"):
        record(tmp_path, ["value"], **first | other)
    assert content(tmp_path) == before
    record(tmp_path, ["value"], {"curve": 0.51}, **first | other)
    assert stored(tmp_path).snapshot_of("curve").series == {"a": [0.51]}


def test_new_weights_in_the_same_folder_are_not_mixed_with_the_old(pytester, checkpoint):
    def update(*args):
        source = SOURCE.format(0.5).replace("baseline, claim", "circuit_model, claim")
        return run(pytester, "--circuit-model=./m", "--snapshot-update", *args, source=source)

    folder = shutil.copytree(checkpoint, pytester.path / "m")
    assert (update().exit, update("-kvalue").exit) == (0, 0)
    module = tiny_module("llama")
    module.model.layers[2].mlp.up_proj.weight.data[7, 3] += 1e-3
    module.save_pretrained(folder)
    refused = update("-kvalue")
    assert (refused.exit, "it is of other weights" in refused.output) == (1, True)


def test_an_update_is_refused_if_one_that_finished_meanwhile_chose_otherwise(tmp_path):
    record(tmp_path, ["first"], choices={"layer": 1})
    with pytest.raises(CircuitError, match='another choice of "layer"'):
        record(tmp_path, ["second"], choices={"layer": 2})
    assert list(stored(tmp_path).claims) == ["first"]
    record(tmp_path, ["second"], choices={"layer": 1})
    assert list(stored(tmp_path).claims) == ["first", "second"]


def test_a_result_gives_way_only_to_another(pytester, folder):
    def update(body):
        args = "--circuit-model=m", "--snapshot-update"
        return run_each(pytester, [body, "assert claim(1) > 0"], *args, fixtures="baseline, claim")[
            0
        ]

    update("assert claim(0.5) > 0")
    before = content(folder)
    for body, why in {
        "1 / 0": "an error stopped some claims",
        "pytest.skip('no gap')": "some claims were skipped",
        "pytest.xfail('no gap')": "some claims were skipped",
        "pass": "compared nothing",
        "raise Inconclusive('no gap')": "that have none in this run",
        "assert False": "that have none in this run",
    }.items():
        outcome = update(body)
        assert (outcome.exit, why in outcome.output, content(folder)) == (1, True, before), body


def test_what_is_inconclusive_on_record_is_known_for_that_reason_and_a_skip_never(pytester):
    def green(bodies, *args):
        before = "def test_holds(claim): assert claim(1) > 0"
        args = "--circuit-model=m", *args
        outcome, claims = run_each(
            pytester, bodies, *args, before=before, fixtures="baseline, claim"
        )
        return outcome.exit, list(field_of(claims, "expected").values())

    no_gap = [f"raise Inconclusive('no gap of {n}')" for n in range(3)]
    assert green(no_gap, "--snapshot-update") == (1, [False] * 3)
    assert green(no_gap) == (0, [True] * 3)
    others = [no_gap[0], "raise Inconclusive('no gate')", "pytest.skip('no gap of 2')"]
    assert green(others) == (1, [True, False, False])


def test_claims_with_like_names_keep_a_snapshot_each(tmp_path):
    words = ["are", "are?", "Are", "a re", "a_re", "are" * 100]
    curves = {f"test_it[{word}]": number for number, word in enumerate(words)}
    record(tmp_path, [], curves)
    assert len({file.name.casefold() for file in tmp_path.glob("snapshots/*")}) == 6
    record(tmp_path, [], {"test_it[are?]": 1})
    baseline = stored(tmp_path)
    assert {name: baseline.snapshot_of(name).series["a"][0] for name in curves} == curves
