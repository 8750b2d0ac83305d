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


@pytest.mark.parametrize(
    ("statement", "holds"),
    [
        ("assert ZERO", False),
        ("assert ZERO.count(lambda x: x > 5)", False),
        ("assert ZERO and ONE_OF_TEN, 'both'", False),
        ("assert Sweep({Head(0, 0): ZERO})", False),
        ("assert ZERO != 0", False),
        ("assert ONE_OF_TEN != 1", False),
        ("assert Count({}) == 0", False),
        ("assert ZERO == 0", True),
        ("assert ZERO and ZERO.value < 1", True),
        ("assert ZERO; assert ONE_OF_TEN == 1", True),
        ("assert all(x < 2 for x in ZERO.by_item.values())", True),
    ],
)
def test_to_assert_a_result_itself_is_no_check(pytester, statement, holds):
    outcome, claim = one_claim(pytester, statement, fixtures="")
    assert (outcome.exit == 0, claim["verdict"] == "holds") == (holds, holds)


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("claim(ONE_OF_TEN) >= 0", "cannot fail"),
        ("claim(ONE_OF_TEN) <= 10", "cannot fail"),
        ("claim(ONE_OF_TEN) != 11", "cannot fail"),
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
        "claim(ONE_OF_TEN) >= ZERO.count(lambda x: x > 5)",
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
        assert {{"a": [{}]}} == circuit_snapshot(0.01)
"""


def test_a_snapshot_without_a_baseline_is_said_first_and_is_red_under_strict(pytester, checkpoint):
    model, strict = f"--circuit-model={checkpoint}", "--circuit-strict"
    assert run(pytester, model, strict, "--snapshot-update", source=DRIFTS.format(0)).exit == 0
    assert run(pytester, model, strict).exit == 0
    (pytester.path / "baselines").rename(pytester.path / "elsewhere")
    lenient = run(pytester, model, source=DRIFTS.format(5.0))
    first_line = lenient.output.partition(" circuit claims =")[2].splitlines()[1]
    assert (lenient.exit, "No snapshot was compared with a baseline." in first_line) == (0, True)
    assert run(pytester, model, strict).exit == 1


RETRIED = """
    ATTEMPTS = []

    def test_it(claim):
        ATTEMPTS.append(len(ATTEMPTS))
        claim.explain(f"attempt {{ATTEMPTS[-1]}}")
        assert claim({}) > 0
"""


@pytest.mark.parametrize("workers", [[], ["-n1"]], ids=["alone", "on a worker"])
@pytest.mark.parametrize(
    ("value", "exit", "attempt", "warns"),
    [("0", 1, 2, False), ("ATTEMPTS[-1]", 0, 1, True), ("1 / ATTEMPTS[-1]", 0, 1, False)],
    ids=["false", "true by chance", "stopped once"],
)
def test_under_reruns_the_last_attempt_counts(pytester, workers, value, exit, attempt, warns):
    source = RETRIED.format(value)
    flags = ["--reruns=2", "--junitxml=junit.xml", *workers]
    outcome = run(pytester, *flags, source=source, subprocess=True)
    junit = (pytester.path / "junit.xml").read_text()
    assert (junit.count("<failure"), "circuit_red" in junit) == (exit, False)
    (claim,) = outcome.record["claims"]
    assert (outcome.exit, claim["details"]) == (exit, [f"attempt {attempt}"])
    assert ("twice" in outcome.output, "chance decides" in outcome.output) == (False, warns)
