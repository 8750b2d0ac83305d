"""Claims that are false or say nothing, though each would pass as a plain assertion."""

import pytest
from support.suite import run

from gps_metrics.verdicts.comparison import measurement_of
from gps_metrics.verdicts.record import ClaimRecord

RESULTS = """
    ONE_OF_TEN = Count({str(n): n == 0 for n in range(10)})
    ZERO = Measurement({"a": 1.0, "b": -1.0})
    SURPRISAL = Measurement({"a": 3.0, "b": 5.0}, "bits", _range=(0, float("inf")))
    ATTENTION = Measurement({"a": 0.3, "b": 0.5}, "share", _range=(0, 1))
    ESTIMATE = Measurement({"a": 0.1, "b": 0.2}, estimated=True)
"""


def one_claim(pytester, statement, *args, fixtures="claim"):
    source = f"{RESULTS}\n    @pytest.mark.finding\n    def test_it({fixtures}):\n"
    outcome = run(pytester, *args, source=f"{source}        {statement}")
    return outcome, outcome.claims["test_it"]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("assert claim(ONE_OF_TEN) >= 0.9", "claim(count.share)"),
        ("assert claim(ONE_OF_TEN).low > 0.1", "claim(count.share)"),
        ("assert claim(ONE_OF_TEN) >= Count({'a': True}).share", "claim(count.share)"),
        ("assert claim(0.9) < ONE_OF_TEN", "claim(count.share)"),
        ("assert claim(ONE_OF_TEN.share) >= 0.9", "measured 10% (95% CI 1.8% to 40.4%)"),
        ("assert claim(Count({})) == 0", "of no items"),
        ("assert claim(0) == Count({})", "of no items"),
        ("assert claim(ZERO.by({'a': 1, 'b': 1})).high < 9", "all repeats, or of one group"),
    ],
)
def test_a_claim_is_red(pytester, statement, message):
    outcome, claim = one_claim(pytester, statement)
    assert (outcome.exit, claim["verdict"] == "holds") == (1, False)
    assert message in outcome.output


@pytest.mark.parametrize("statement", ["ZERO", "ZERO.count(lambda x: x > 5)", "not ONE_OF_TEN"])
def test_a_result_has_no_truth_value(pytester, statement):
    outcome, claim = one_claim(pytester, f"assert {statement}", fixtures="")
    assert (outcome.exit, "neither true nor false" in claim["reason"]) == (1, True)


def test_an_ordinary_test_is_listed_apart_and_verifies_nothing(pytester):
    alone, claim = one_claim(pytester, "assert ZERO == 0", fixtures="")
    assert (alone.exit, claim["verdict"], "Verified: none." in alone.output) == (1, "passes", True)
    pytester.makepyfile(test_more="def test_more(claim):\n    assert claim(1) > 0")
    beside = run(pytester)
    assert beside.exit == 0
    files = [(pytester.path / "out" / name).read_text() for name in ("summary.md", "report.html")]
    for view in (beside.output, *files):
        assert "Verified: 1 claim holds." in view
        assert "1 ordinary test passes, which verifies nothing." in view


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("claim(ONE_OF_TEN) >= 0", "cannot fail"),
        ("claim(ONE_OF_TEN) <= 10", "cannot fail"),
        ("claim(ONE_OF_TEN) != 11", "cannot fail"),
        ("claim(ONE_OF_TEN) != 2.5", "cannot fail"),
        ("claim(ZERO, unit='share') < ATTENTION", '"logits" and the other in "share"'),
        ("claim(ONE_OF_TEN.share) <= 1", "cannot fail"),
        ("claim(ONE_OF_TEN.share) == pytest.approx(0.5, abs=0.5)", "cannot fail"),
        ("claim(ONE_OF_TEN.share.share_of(ONE_OF_TEN.share)).low >= 0", "cannot fail"),
        ("abs(claim(ZERO)) >= 0", "cannot fail"),
        ("claim(SURPRISAL) >= 0", "cannot fail"),
        ("claim(SURPRISAL) > 0", "cannot fail"),
        ("claim(-SURPRISAL / 2) < 1", "cannot fail"),
        ("claim(ATTENTION) <= 5", "cannot fail"),
        ("abs(claim(ATTENTION - ATTENTION)) <= 1", "cannot fail"),
        ("claim(ONE_OF_TEN) >= 1.0", "one item or all"),
        ("claim(ONE_OF_TEN) == 1.0", "one item or all"),
        ("claim(ONE_OF_TEN.share).high > 0.2", "cannot fail"),
        ("claim(ONE_OF_TEN.share).low < 0.8", "cannot fail"),
        ("claim(ONE_OF_TEN).high >= 2", "cannot fail"),
        ("claim(ZERO) >= ZERO", "compared with itself"),
        ("claim(ATTENTION) > ZERO", '"logits" and the other in "share"'),
        ("claim(ATTENTION - ZERO) > 0", '"logits" and the other in "share"'),
        ("claim(0.5, unit='share') > ZERO", '"logits" and the other in "share"'),
        ("claim(SURPRISAL) > ONE_OF_TEN", '"bits" and the other in "count"'),
        ("claim(ONE_OF_TEN) >= Count({'a': True})", "1 in 10 items is compared with one of 1 in 1"),
        ("claim(Count({'a': 0.7, 'b': 0.9})) >= 1", "Give True or False"),
        ("claim(Count({'a': ZERO})) == 0", "Give True or False"),
        ("claim(ZERO + 1e-7) > 0", "rounding"),
        ("claim(ZERO + 1e-7) != 0", "rounding"),
        ("claim(SURPRISAL + 1e-7) > SURPRISAL", "rounding"),
        ("claim(SURPRISAL + 1e-7) > 4", "rounding"),
    ],
)
def test_a_bound_that_says_nothing_is_not_verified(pytester, statement, reason):
    outcome, claim = one_claim(pytester, f"assert {statement}")
    assert (outcome.exit, claim["verdict"]) == (1, "inconclusive")
    assert reason in claim["reason"]


def test_bounds_beside_those_are_verified(pytester):
    statements = [
        "claim(ONE_OF_TEN) >= 1",
        "claim(ONE_OF_TEN) > 0",
        "claim(ONE_OF_TEN) != 10",
        "claim(ONE_OF_TEN) >= Count(dict.fromkeys('abcdefghij', False))",
        "claim(ONE_OF_TEN.share).high > 0.3",
        "claim(ONE_OF_TEN.share) < 1",
        "claim(mean_of([ONE_OF_TEN.share] * 7)) < 1",
        "claim(SURPRISAL - SURPRISAL / 2) > 0",
        "claim(ATTENTION.share_of(ATTENTION)) <= 5",
        "abs(claim(ZERO + 1e-7)) < 1e-6",
        "claim(ZERO) >= 0",
    ]
    tests = [f"    def test_{n}(claim): assert {each}\n" for n, each in enumerate(statements)]
    outcome = run(pytester, source=RESULTS + "".join(tests))
    assert list(outcome.verdicts.values()) == ["holds"] * len(statements)


@pytest.mark.parametrize(
    ("other", "holds", "low"),
    # Its own interval is 9.52 to 14.48, which clears the first mean and not the second.
    [("dict(a=2, b=20, c=2)", False, -21.94), ("dict(a=10.5, b=11.5, c=12.4)", True, 0.39)],
)
def test_a_claim_about_an_interval_is_paired_with_a_measurement_of_its_items(
    pytester, other, holds, low
):
    own = "Measurement(dict(a=11, b=12, c=13))"
    outcome, claim = one_claim(pytester, f"assert claim({own}).low > Measurement({other})")
    assert (outcome.exit == 0, claim["bound"]["value"]) == (holds, 0)
    assert claim["interval"][0] == pytest.approx(low, abs=0.01)


@pytest.mark.parametrize(
    "statement",
    [
        "claim(attention(model, PAIRS, 'L0H0', query='last', key=0)) > -1",
        "claim(attention(model, PAIRS, 'L0H0', query=0, key='last')) < 0.01",
        "claim(ablate(model, PAIRS, 'L0H0', at='last', metric=kl_from_clean)) >= 0",
        "claim(ablate(model, PAIRS, 'L0H0', at='last', metric=prob_diff)) <= 2",
        "claim(patch(model, PAIRS, 'L0H0', at='last', metric=prob_diff, unit='raw')) <= 2",
        "claim(score(model, PAIRS, metric=interchange_accuracy)) >= 0",
    ],
)
def test_an_experiment_knows_its_range(pytester, checkpoint, statement):
    body, model = f"model = circuit_model; assert {statement}", f"--circuit-model={checkpoint}"
    _, claim = one_claim(pytester, body, model, fixtures="circuit_model, claim")
    assert "cannot fail" in claim["reason"]


IN_SAMPLE = """
    DEV = [Pair(f"w{{n}} w4 w5", "w39 w4 w5", " w1", " w2") for n in range(6, 9)]

    def test_it(circuit_model, claim):
        lost = ablate(circuit_model, DEV, keep=Circuit(["L0H1"], chosen_on=DEV[:2]))
        assert {}
"""


@pytest.mark.parametrize(
    "statement", ["claim(lost{}) < 99", "claim(lost.largest{}) < 99", "claim(99{}) > lost"]
)
def test_a_claim_in_sample_must_say_so_and_every_view_shows_it(pytester, checkpoint, statement):
    def run_with(option):
        source = IN_SAMPLE.format(statement.format(option))
        return run(pytester, f"--circuit-model={checkpoint}", source=source)

    refused = run_with("")
    assert (refused.exit, "chosen on 2 of the pairs" in refused.output) == (1, True)
    declared = run_with(", in_sample=True")
    assert (declared.exit, declared.claims["test_it"]["in_sample"]) == (0, True)
    files = [(pytester.path / "out" / name).read_text() for name in ("summary.md", "report.html")]
    for view in (declared.output, *files):
        assert "1 claim holds (1 in sample)" in view
        assert "(in sample)" in view


def test_a_ratio_of_counts_keeps_its_interval_on_record(pytester):
    source = """
        def test_it(claim):
            few, most = (Count({str(n): n < hits for n in range(8)}).share for hits in (1, 7))
            assert claim(few.share_of(most)).low > 0.5
    """
    outcome = run(pytester, source=source)
    record = ClaimRecord.model_validate(outcome.claims["test_it"])
    assert measurement_of(record, record).interval == pytest.approx(record.interval)
    assert record.interval[0] == 0


@pytest.mark.parametrize(
    ("statement", "shown"),
    [
        ("assert claim(ESTIMATE.largest) < 1", "0.2 (estimate)"),
        ("assert claim(1) > ESTIMATE", "> 0.15 (estimate)"),
        ("assert claim(1) > 2 * ESTIMATE.largest", "> 0.4 (estimate)"),
    ],
)
def test_a_claim_that_rests_on_an_estimate_says_so(pytester, statement, shown):
    outcome, claim = one_claim(pytester, statement)
    assert (claim["estimated"], shown in outcome.output) == (True, True)


DRIFTS = """
    def test_holds(claim):
        assert claim(1) > 0

    def test_curve(circuit_model, circuit_snapshot):
        assert {{"a": [{}]}} == circuit_snapshot(0.01, if_recorded={})
"""


def test_a_snapshot_without_a_baseline_is_red_unless_its_code_allows_that(pytester, checkpoint):
    model, strict = f"--circuit-model={checkpoint}", "--circuit-strict"
    recording = run(pytester, model, strict, "--snapshot-update", source=DRIFTS.format(0, False))
    assert (recording.exit, run(pytester, model, strict).exit) == (0, 0)
    (pytester.path / "baselines").rename(pytester.path / "elsewhere")
    assert run(pytester, model).exit == 1
    lenient = run(pytester, model, source=DRIFTS.format(5.0, True))
    first_line = lenient.output.partition(" circuit claims =")[2].splitlines()[1]
    assert "No snapshot was compared with a baseline (if_recorded=True)." in first_line
    assert (lenient.exit, run(pytester, model, strict).exit) == (0, 1)


RETRIED = """
    ATTEMPTS = []

    def test_it(claim):
        ATTEMPTS.append(len(ATTEMPTS))
        claim.explain(f"attempt {{ATTEMPTS[-1]}}")
        assert claim({}) > 0
"""


@pytest.mark.parametrize("workers", [[], ["-n1"]], ids=["alone", "on a worker"])
@pytest.mark.parametrize(
    ("value", "exit", "attempt", "by_chance"),
    [("0", 1, 2, False), ("ATTEMPTS[-1]", 1, 1, True), ("1 / ATTEMPTS[-1]", 0, 1, False)],
    ids=["false", "true by chance", "stopped once"],
)
def test_a_second_attempt_can_mend_an_error_but_not_a_miss(
    pytester, workers, value, exit, attempt, by_chance
):
    source = RETRIED.format(value)
    flags = ["--reruns=2", "--junitxml=junit.xml", *workers]
    outcome = run(pytester, *flags, source=source, subprocess=True)
    junit = (pytester.path / "junit.xml").read_text()
    # One by chance also leaves the run with nothing verified.
    assert (junit.count("<failure"), "circuit_red" in junit) == (exit + by_chance, False)
    (claim,) = outcome.record["claims"]
    assert (outcome.exit, claim["details"]) == (exit, [f"attempt {attempt}"])
    assert ("twice" in outcome.output, "chance decides" in outcome.output) == (False, by_chance)
