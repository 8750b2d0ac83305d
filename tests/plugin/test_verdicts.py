"""Verdicts, exit codes, the summary and run.json."""

import shutil

import pytest
import transformers as hf
from support.suite import run
from support.tiny import SHAPE, tiny_module

HOLDS = "def test_holds(claim):\n    assert claim(1) > 0\n"


@pytest.mark.parametrize(
    ("body", "verdict", "exit"),
    [
        ("assert claim(0.5) >= 0.4", "holds", 0),
        ("assert 0.4 <= claim(0.5)", "holds", 0),
        ("assert claim(0.3) >= 0.4", "fails", 1),
        ("assert abs(claim(-0.3)) <= 0.1", "fails", 1),
        ("assert claim(Measurement({'a': 1, 'b': 1.1})).low > 0", "holds", 0),
        ("assert claim(Measurement({'a': 1, 'b': 2})).low > 0", "fails", 1),
        ("assert claim(Measurement({'a': -1, 'b': 9})).low > 0", "fails", 1),
        ("assert claim(Measurement({'a': 1, 'b': -9})).high < 0", "fails", 1),
        ("assert claim(Measurement({'a': 1})).low > 0", "inconclusive", 1),
        ("assert claim(Count({'a': True, 'b': False})) == 2", "fails", 1),
        ("assert claim(float('nan')) != 0", "fails", 1),
        ("assert claim(0) != float('nan')", "fails", 1),
        ("assert claim(Measurement({'a': 1, 'b': float('nan')})).low < 5", "fails", 1),
        ("assert claim(0.5) == pytest.approx(0.58, abs=0.1)", "holds", 0),
        ("assert claim(0.7) == pytest.approx(0.58, abs=0.1)", "fails", 1),
        ("assert claim(0.5) != pytest.approx(0.58, abs=0.1)", "fails", 1),
        ("assert claim(float('nan')) == pytest.approx(0, abs=9)", "fails", 1),
        ("assert claim(0.5) >= pytest.approx(0.5)", "inconclusive", 1),
        ("assert abs(claim(Measurement({'a': -5, 'b': -4}))).high < 0.1", "inconclusive", 1),
        ("assert abs(claim(Measurement({'a': -5, 'b': -4})).high) < 0.1", "inconclusive", 1),
        ("assert claim(Measurement({'a': 0, 'b': float('nan')}).largest) == 0", "fails", 1),
        (
            "assert claim(Measurement({'a': float('nan')}).count(lambda x: x > 0)) == 0",
            "inconclusive",
            1,
        ),
        ("claim(0.3) >= 0.4 or pytest.skip('not today')", "fails", 1),
        ("claim(0.3) >= 0.4", "fails", 1),
        ("assert not claim(0.3) >= 0.4", "fails", 1),
        ("assert claim(0.3)", "fails", 1),
        ("pass", "fails", 1),
        ("assert claim(1) > 0; assert False", "fails", 1),
        ("assert 0 < claim(1) < 2", "inconclusive", 1),
        ("raise Inconclusive('too few')", "inconclusive", 1),
        ("1 / 0", "inconclusive", 1),
        ("pytest.skip('not today')", "inconclusive", 1),
        ("low, high = claim(0.1), claim(0.9); assert low >= 0.4", "inconclusive", 1),
    ],
)
def test_the_verdict_and_the_exit_code(pytester, body, verdict, exit):
    outcome = run(pytester, source=f"{HOLDS}def test_it(claim):\n    {body}")
    assert (outcome.verdicts["test_it"], outcome.exit) == (verdict, exit)


def test_an_xfail_marker_does_not_excuse_a_claim(pytester):
    assert (
        run(
            pytester, source="@pytest.mark.xfail\ndef test_it(claim):\n    assert claim(0) > 1"
        ).exit
        == 1
    )


def test_a_skip_marker_does_not_either(pytester):
    outcome = run(
        pytester, source=f"{HOLDS}@pytest.mark.skip\ndef test_it(claim):\n    assert claim(1) > 0"
    )
    assert (outcome.verdicts["test_it"], outcome.exit) == ("inconclusive", 1)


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
    assert run(pytester, model, source=source).verdicts == {"test_holds": "holds"}
    assert run(pytester, model, "--circuit-baseline=big").verdicts["test_it"] == "holds"
    assert run(pytester, f"--circuit-model=big={checkpoint}").verdicts["test_it"] == "holds"


def test_a_tolerance_is_on_record(pytester):
    outcome = run(
        pytester, source="def test_it(claim):\n    assert claim(30) == pytest.approx(29, abs=2)"
    )
    assert outcome.claims["test_it"]["bound"] == {
        "op": "==",
        "value": 29,
        "of": "value",
        "tolerance": 2,
    }
    assert "== 29 +-2" in outcome.output


@pytest.mark.parametrize(
    ("kind", "body", "args", "exit"),
    [
        ("finding", "assert claim(0.38, published=0.38) > 0.4", [], 0),
        ("finding", "assert claim(0.39, published=0.38) > 0.4", [], 0),
        ("finding", "assert claim(-50, published=0.38) > 0.4", [], 1),
        ("finding", "assert abs(claim(-0.6, published=0.6)) < 0.4", [], 1),
        ("finding", "assert claim(0.39, published=0.5) > 0.4", [], 1),
        ("finding", "assert claim(0) > 1", [], 1),
        ("finding", "assert claim(0) > 1", ["--snapshot-update"], 0),
        ("finding", "assert claim(Count({'a': False, 'b': True})) == 2", [], 0),
        ("finding", "raise Inconclusive('no gate', known_on='small')", [], 0),
        ("finding", "raise Inconclusive('no gate', known_on=['smaller'])", [], 1),
        ("finding", "assert claim(float('nan')) > 1", [], 1),
        ("finding", "1 / 0", [], 1),
        ("instrument", "assert claim(0, published=0) > 1", [], 1),
        ("instrument", "raise Inconclusive('no gate', known_on='small')", [], 1),
        ("finding", "assert claim(0, published=0) > 1", ["--circuit-model=other"], 1),
    ],
)
def test_a_published_miss_is_known_on_its_own_model_alone(pytester, kind, body, args, exit):
    markers = f"@pytest.mark.{kind}\n@pytest.mark.circuit_miss('small', reason='As published.')"
    source = f"{HOLDS}{markers}\ndef test_it(baseline, claim):\n    {body}"
    assert run(pytester, "--circuit-model=small", *args, source=source).exit == exit


@pytest.mark.parametrize(
    "body", ["assert claim(0, published=0) > 1", "raise Inconclusive('no gate', known_on='small')"]
)
def test_a_published_miss_does_not_excuse_a_claim_that_held_in_the_baseline(
    pytester, checkpoint, body
):
    source = HOLDS + "@pytest.mark.circuit_miss('small')\ndef test_it(circuit_model, claim):\n    "
    small, mine = (f"--circuit-model={name}={checkpoint}" for name in ("small", "mine"))
    assert run(pytester, small, source=source + body).exit == 0
    assert (
        run(pytester, small, mine, "--snapshot-update", source=source + "assert claim(2) > 1").exit
        == 0
    )
    assert run(pytester, small, source=source + body).exit == 1
    assert run(pytester, small, "--circuit-baseline=mine").exit == 1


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


@pytest.mark.parametrize(
    ("damage", "measure", "message"),
    [
        (shutil.rmtree, "logit_diff(m, PAIRS)", "there is no such folder"),
        (
            without_a_weight,
            "logit_diff(m, PAIRS)",
            "missing or of the wrong shape (model.layers.1.mlp.up_proj",
        ),
        (as_an_encoder, "logit_diff(m, PAIRS)", "this is an encoder-only model"),
        (with_a_nan, "logit_diff(m, PAIRS)", "gave NaN"),
        (str, "logit_diff(m, [Pair('w3', None, ' unheard', ' w2')])", "cannot spell"),
        (str, "patch(m, PAIRS, [Head(40, 0)], at='last')", "L40H0 is out of range"),
    ],
)
def test_an_error_is_told_once_however_many_claims_it_stops(
    pytester, checkpoint, damage, measure, message
):
    folder = shutil.copytree(checkpoint, pytester.path / "model")
    damage(folder)
    source = f"""
        @pytest.mark.parametrize("n", range(6))
        def test_it(circuit_model, n, claim):
            m = circuit_model
            assert claim({measure}) > -100
    """
    outcome = run(pytester, f"--circuit-model={folder}", source=source)
    assert (outcome.exit, outcome.output.count(message)) == (1, 1)
    assert "5 inconclusive" in outcome.output
    assert "gps_metrics/" not in outcome.output


def test_an_unreachable_model_is_told_once(pytester, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    source = (
        "@pytest.mark.parametrize('n', range(3))\ndef test_it(circuit_model, n):\n    assert"
        " circuit_model"
    )
    outcome = run(pytester, "--circuit-model=openai-community/gtp2", source=source, subprocess=True)
    assert (outcome.exit, outcome.output.count("Check the spelling and the network")) == (1, 1)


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
