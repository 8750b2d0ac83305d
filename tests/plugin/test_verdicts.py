"""Verdicts, exit codes, the summary and run.json."""

import shutil
from types import SimpleNamespace

import pytest
import transformers as hf
from support.many_claims import field_of, run_each, views_of
from support.suite import run
from support.tiny import SHAPE, tiny_module

from gps_metrics.plugin.models import Models

HOLDS = "def test_holds(claim):\n    assert claim(1) > 0\n"


ENDINGS = {
    "assert claim(0.5) >= 0.4": "holds",
    "assert claim(0.3) >= 0.4": "fails",
    "claim(0.3) >= 0.4 or pytest.skip('not today')": "fails",
    "claim(0.3) >= 0.4": "fails",
    "assert not claim(0.3) >= 0.4": "fails",
    "assert claim(0.3)": "fails",
    "pass": "fails",
    "assert claim(1) > 0; assert False": "fails",
    ("@pytest.mark.xfail", "assert claim(0) > 1"): "fails",
    ("@pytest.mark.skip", "assert claim(1) > 0"): "inconclusive",
    "assert 0 < claim(1) < 2": "inconclusive",
    "raise Inconclusive('too few')": "inconclusive",
    "1 / 0": "inconclusive",
    "pytest.skip('not today')": "inconclusive",
}


def test_however_a_test_ends_only_a_claim_that_holds_is_green(pytester):
    outcome, claims = run_each(pytester, ENDINGS)
    assert (field_of(claims, "verdict"), outcome.exit) == (ENDINGS, 1)
    assert [case for case in claims if claims[case]["expected"]] == ["assert claim(0.5) >= 0.4"]


def test_a_claim_that_pytest_counts_as_skipped_is_enough_to_turn_the_run_red(pytester):
    outcome, _ = run_each(pytester, ["assert claim(1) > 0", "raise Inconclusive('too few')"])
    assert (outcome.exit, "1 passed, 1 inconclusive" in outcome.output) == (1, True)


def test_a_run_whose_claims_are_all_about_other_models_is_red(pytester):
    source = (
        "@pytest.mark.circuit_model('big')\ndef test_it(circuit_model):\n    assert circuit_model"
    )
    outcome = run(pytester, "--circuit-model=small", source=source)
    assert outcome.exit == pytest.ExitCode.NO_TESTS_COLLECTED
    assert "Claims about other models, deselected: 1 (big)" in outcome.output


def test_a_run_in_which_nothing_held_or_failed_is_red(pytester):
    source = (
        "def test_it(circuit_snapshot): assert {'a': 0} == circuit_snapshot(1, if_recorded=True)"
    )
    outcome = run(pytester, "--circuit-model=small", source=source)
    assert outcome.verdicts == {"test_it": "not run"}
    assert outcome.exit == 1
    assert "nothing was verified" in outcome.output


def test_the_record_and_the_summary_give_the_numbers(pytester, checkpoint):
    source = '''
        @pytest.mark.finding("F10")
        @pytest.mark.parametrize("phrasing", ["a"])
        def test_it(circuit_model, phrasing, claim):
            """Four heads."""
            claim.explain("the heads are L1H1")
            assert claim(Measurement({"good": 0.4, "poor": 0.2}, "share"), published=0.41) >= 0.4
    '''
    outcome = run(
        pytester,
        f"--circuit-model=mine={checkpoint}",
        "--circuit-dtype=float32",
        "-kF10",
        source=source,
    )
    claim, (model,) = outcome.claims["F10[a]"], outcome.record["provenance"]["models"]
    assert (outcome.record["format"], claim["model"], claim["kind"]) == (1, "mine", "finding")
    reach = 0.1 * 12.7062  # Student's t for two items
    assert [claim["value"], *claim["interval"]] == pytest.approx(
        [0.3, 0.3 - reach, 0.3 + reach], abs=1e-5
    )
    assert claim["bound"] == {"op": ">=", "value": 0.4, "of": "value"}
    assert (model["source"], model["dtype"], model["bos"]) == (str(checkpoint), "float32", True)
    text = " ".join(outcome.output.split())
    assert "fails F10[a] 30% -97.1% to 157.1% >= 40% 41% Four heads" in text
    assert "the heads are L1H1 worst items: 20% poor 40% good" in text


def test_models_run_in_order_and_each_is_freed_before_the_next(pytester, checkpoint):
    source = """
        import weakref
        LOADED = []

        @pytest.fixture(scope="session", params=[1, 2])
        def other(request):
            return request.param

        def test_it(other, circuit_model, claim):
            if not LOADED or LOADED[-1]() is not circuit_model.module:
                LOADED.append(weakref.ref(circuit_model.module))
            logit_diff(circuit_model, PAIRS)
            claim.explain(f"{len(LOADED)} loaded, {sum(ref() is not None for ref in LOADED)} alive")
            assert claim(0) > 1
    """
    models = [f"--circuit-model={name}={checkpoint}" for name in "za"]
    outcome = run(pytester, *models, source=source, subprocess=True)
    seen = [(claim["model"], *claim["details"]) for claim in outcome.record["claims"]]
    assert seen == [("z", "1 loaded, 1 alive")] * 2 + [("a", "2 loaded, 1 alive")] * 2


def test_a_claim_about_one_model_runs_on_it_or_on_one_held_to_it(pytester, checkpoint):
    source = HOLDS + (
        "@pytest.mark.circuit_model('big')\ndef test_it(circuit_model, claim):\n    assert"
        " claim(1) > 0"
    )
    model = f"--circuit-model={checkpoint}"
    other = run(pytester, model, source=source)
    assert (other.verdicts, other.exit) == ({"test_holds": "holds"}, 0)
    assert "Not tested: 1 about other models" in other.output
    assert run(pytester, model, "--circuit-baseline=big").verdicts["test_it"] == "holds"
    assert run(pytester, f"--circuit-model=big={checkpoint}").verdicts["test_it"] == "holds"


@pytest.mark.parametrize(
    ("marked", "asked", "is_meant"),
    [
        ("m@main", "m@main", True),
        ("m@main", "m", True),
        ("m", "m@v2", True),
        ("m@v2", "x=m@v2", True),
        ("m@v2", "m", False),
        ("./old", "old", True),
        ("old", "./old/", True),
        ("old/", "mine=./old", True),
        ("./old", "./other/old", False),
        ("Org/Model", "org/model", True),
    ],
)
def test_a_marker_means_a_model_however_it_is_spelt(tmp_path, monkeypatch, marked, asked, is_meant):
    for folder in ("old", "other/old"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    config = SimpleNamespace(rootpath=tmp_path, invocation_params=SimpleNamespace(dir=tmp_path))
    models = Models(config, [asked], held_to=None, null=False)
    assert [models.is_among(name, [marked]) for name in models] == [is_meant]


def test_a_tolerance_an_estimate_and_a_shares_interval_are_shown(pytester):
    shown = {
        "assert claim(30) == pytest.approx(29, abs=2)": "== 29 +-2",
        "assert claim(ESTIMATE.largest) < 1": "0.2 (estimate)",
        "assert claim(1) > ESTIMATE": "> 0.15 (estimate)",
        "assert claim(1) > 2 * ESTIMATE.largest": "> 0.4 (estimate)",
        "assert claim(Count({str(n): n == 0 for n in range(10)}).share) >= 0.9": (
            "measured 10% (95% CI 1.8% to 40.4%)"
        ),
    }
    before = "ESTIMATE = Measurement({'a': 0.1, 'b': 0.2}, estimated=True)"
    outcome, claims = run_each(pytester, shown, before=before)
    assert [text for text in shown.values() if text not in outcome.output] == []
    assert [case for case in claims if claims[case].get("estimated")] == list(shown)[1:4]
    assert outcome.claims["test_0"]["bound"] == {
        "op": "==",
        "value": 29,
        "of": "value",
        "tolerance": 2,
    }


def test_every_view_shows_a_claim_in_sample(pytester):
    outcome, _ = run_each(pytester, ["assert claim(1, in_sample=True) > 0"])
    for view in views_of(pytester, outcome):
        assert "1 claim holds (1 in sample)" in view
        assert "(in sample)" in view


MISS = "@pytest.mark.circuit_miss('small', reason='As published.')"
OF_AN_INSTRUMENT = f"@pytest.mark.instrument\n{MISS}"
AS_PUBLISHED = [
    (MISS, "assert claim(0.38, published=0.38) > 0.4"),
    (MISS, "assert claim(0.39, published=0.38) > 0.4"),
    (MISS, "assert claim(Count({'a': False, 'b': True})) == 2"),
    (MISS, "raise Inconclusive('no gate', known_on='small')"),
]
NOT_AS_PUBLISHED = [
    (MISS, "assert claim(-50, published=0.38) > 0.4"),
    (MISS, "assert abs(claim(-0.6, published=0.6)) < 0.4"),
    (MISS, "assert claim(0.39, published=0.5) > 0.4"),
    (MISS, "assert claim(0) > 1"),
    (MISS, "raise Inconclusive('no gate', known_on=['smaller'])"),
    (MISS, "assert claim(float('nan')) > 1"),
    (MISS, "1 / 0"),
    (OF_AN_INSTRUMENT, "assert claim(0, published=0) > 1"),
    (OF_AN_INSTRUMENT, "raise Inconclusive('no gate', known_on='small')"),
]


def green_among(pytester, cases, *args):
    outcome, claims = run_each(pytester, cases, *args, before=HOLDS, fixtures="baseline, claim")
    return [case for case in cases if claims[case]["expected"]], outcome.exit


def test_a_published_miss_is_known_as_published_and_on_its_own_model_alone(pytester):
    small = "--circuit-model=small"
    assert green_among(pytester, AS_PUBLISHED, small) == (AS_PUBLISHED, 0)
    assert green_among(pytester, NOT_AS_PUBLISHED, small) == ([], 1)
    assert green_among(pytester, AS_PUBLISHED, "--circuit-model=other") == ([], 1)
    without_a_figure = [(MISS, "assert claim(0) > 1")]
    assert green_among(pytester, without_a_figure, small, "--snapshot-update")[1] == 0


def test_a_published_miss_does_not_excuse_a_claim_that_held_in_the_baseline(pytester):
    small, holding = (
        "--circuit-model=small",
        [(MISS, f"assert claim({n}) > 0") for n in range(1, 5)],
    )
    assert (
        green_among(pytester, holding, small, "--circuit-model=mine", "--snapshot-update")[1] == 0
    )
    assert green_among(pytester, AS_PUBLISHED, small) == ([], 1)
    assert green_among(pytester, AS_PUBLISHED, small, "--circuit-baseline=mine") == ([], 1)


def without_a_weight(folder):
    module = tiny_module("llama")
    module.save_pretrained(
        folder, state_dict={k: v for k, v in module.state_dict().items() if "1.mlp.up" not in k}
    )


def with_a_nan(folder):
    module = tiny_module("llama")
    module.model.norm.weight.data[0] = float("nan")
    module.save_pretrained(folder)


def as_an_encoder(folder):
    hf.BertForMaskedLM(hf.BertConfig(**SHAPE)).save_pretrained(folder)


DAMAGE = {
    shutil.rmtree: "there is no such folder",
    without_a_weight: "missing or of the wrong shape (model.layers.1.mlp.up_proj",
    as_an_encoder: "this is an encoder-only model",
    with_a_nan: "gave NaN",
}


def test_an_error_is_told_once_however_many_claims_it_stops(pytester, checkpoint, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    models = ["openai-community/gtp2", checkpoint]
    for damage in DAMAGE:
        models.append(shutil.copytree(checkpoint, pytester.path / damage.__name__))
        damage(models[-1])
    source = """
        @pytest.mark.parametrize("n", range(3))
        def test_it(circuit_model, n, claim):
            logit_diff(circuit_model, PAIRS)
            assert claim(patch(circuit_model, PAIRS, [Head(40, 0)], at="last")) > -100
    """
    outcome = run(pytester, *(f"--circuit-model={each}" for each in models), source=source)
    messages = ["Check the spelling and the network", "L40H0 is out of range", *DAMAGE.values()]
    assert {each: outcome.output.count(each) for each in messages} == dict.fromkeys(messages, 1)
    assert (outcome.exit, "2 failed, 4 errors, 12 inconclusive" in outcome.output) == (1, True)
    assert "gps_metrics/" not in outcome.output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "No model is named"),
        (["--circuit-model=a/b", "--circuit-model=a/b@v2"], 'two models are named "a/b"'),
        (["--circuit-model=a/b", "--circuit-baseline=c", "--snapshot-update"], "Drop one of them"),
        (["--circuit-model=a/b", "--circuit-baseline=c"], "there is no baseline"),
        (["--circuit-model", "/"], "Write --circuit-model=/"),
        (["--circuit-report=test_claims.py"], "Choose a folder that can be written"),
    ],
)
def test_bad_options_name_the_remedy(pytester, args, message):
    outcome = run(pytester, *args, source="def test_it(circuit_model):\n    assert circuit_model")
    assert outcome.exit != 0
    assert message in outcome.output


def test_a_flag_overrides_its_ini_key(pytester, checkpoint):
    pytester.makeini(
        f"[pytest]\ncircuit_model = {checkpoint}\ncircuit_dtype = bfloat16\ncircuit_device = cpu"
    )
    source = "def test_it(circuit_model, claim):\n    assert claim(1) > 0"
    (model,) = run(pytester, "--circuit-dtype=float32", source=source).record["provenance"][
        "models"
    ]
    assert (model["name"], model["dtype"], model["device"]) == ("tiny", "float32", "cpu")


def test_the_plugin_costs_other_projects_nothing(pytester):
    pytester.makepyfile("""
        import sys, pytest

        @pytest.fixture
        def claim():
            return "an insurance claim"

        def test_it(claim):
            assert claim and "torch" not in sys.modules
    """)
    result = pytester.runpytest_subprocess()
    assert result.ret == 0
    assert "circuit" not in result.stdout.str()
    assert not (pytester.path / "reports").exists()


def test_the_garbage_collector_skips_what_was_imported_and_nothing_later(pytester):
    pytester.makepyfile("""
        import gc, weakref, torch

        def test_it():
            assert not any(each is vars(torch) for each in gc.get_objects())
            assert gc.get_threshold()[0] < 10_000
            model = torch.nn.Linear(1, 1)
            model.cycle, watched = [model], weakref.ref(model)
            del model
            gc.collect()
            assert watched() is None
    """)
    pytester.runpytest_subprocess("--circuit-model=unused").assert_outcomes(passed=1)
