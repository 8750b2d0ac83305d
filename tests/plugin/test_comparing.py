"""What `assert claim(x) >= bound` comes to, without a run of pytest around it."""

import pytest
from support.tiny import tiny_module, word_tokenizer

import gps_metrics
from gps_metrics import Circuit, Count, Measurement, Pair, ablate, load_model
from gps_metrics.plugin.claim_state import ClaimState
from gps_metrics.plugin.claims import Claim
from gps_metrics.plugin.endings import Checks, ending_of, quiet_ending
from gps_metrics.verdicts.comparison import measurement_of
from gps_metrics.verdicts.judging import judge
from gps_metrics.verdicts.record import ClaimRecord

NAMES = {name: getattr(gps_metrics, name) for name in gps_metrics.__all__} | {
    "pytest": pytest,
    "PAIRS": [Pair("w3 w4 w5", "w3 w6 w5", " w1", " w2")],
    "ONE_OF_TEN": Count({str(n): n == 0 for n in range(10)}),
    "ZERO": Measurement({"a": 1.0, "b": -1.0}),
    "SURPRISAL": Measurement({"a": 3.0, "b": 5.0}, "bits", _range=(0, float("inf"))),
    "ATTENTION": Measurement({"a": 0.3, "b": 0.5}, "share", _range=(0, 1)),
}


def judged(statement, **names):
    """The claim of a test that asserts this."""
    state = ClaimState(ClaimRecord(id="F1", title="", test="", model=None, kind="finding"))
    try:
        assert eval(statement, NAMES | names | {"claim": Claim(state)})
    except Exception as raised:
        return judge(state.record, ending_of(raised, "call"))
    return judge(state.record, quiet_ending(state, Checks()))


@pytest.fixture(scope="module")
def model():
    return load_model(tiny_module("llama"), word_tokenizer())


@pytest.mark.parametrize(
    ("statement", "verdict"),
    [
        ("claim(0.5) >= 0.4", "holds"),
        ("0.4 <= claim(0.5)", "holds"),
        ("claim(0.3) >= 0.4", "fails"),
        ("abs(claim(-0.3)) <= 0.1", "fails"),
        ("claim(Measurement({'a': 1, 'b': 1.1})).low > 0", "holds"),
        ("claim(Measurement({'a': 1, 'b': 2})).low > 0", "fails"),
        ("claim(Measurement({'a': -1, 'b': 9})).low > 0", "fails"),
        ("claim(Measurement({'a': 1, 'b': -9})).high < 0", "fails"),
        ("claim(Measurement({'a': 1})).low > 0", "inconclusive"),
        ("claim(Count({'a': True, 'b': False})) == 2", "fails"),
        ("claim(float('nan')) != 0", "fails"),
        ("claim(0) != float('nan')", "fails"),
        ("claim(Measurement({'a': 1, 'b': float('nan')})).low < 5", "fails"),
        ("claim(0.5) == pytest.approx(0.58, abs=0.1)", "holds"),
        ("claim(0.7) == pytest.approx(0.58, abs=0.1)", "fails"),
        ("claim(0.5) != pytest.approx(0.58, abs=0.1)", "fails"),
        ("claim(float('nan')) == pytest.approx(0, abs=9)", "fails"),
        ("claim(0.5) >= pytest.approx(0.5)", "inconclusive"),
        ("abs(claim(Measurement({'a': -5, 'b': -4}))).high < 0.1", "inconclusive"),
        ("abs(claim(Measurement({'a': -5, 'b': -4})).high) < 0.1", "inconclusive"),
        ("claim(Measurement({'a': 0, 'b': float('nan')}).largest) == 0", "fails"),
        ("claim(Measurement({'a': float('nan')}).count(lambda x: x > 0)) == 0", "inconclusive"),
    ],
)
def test_the_verdict(statement, verdict):
    claim = judged(statement)
    assert (claim.verdict, claim.expected) == (verdict, verdict == "holds")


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
        ("claim(ONE_OF_TEN) >= 0.9", "claim(count.share)"),
        ("claim(ONE_OF_TEN).low > 0.1", "claim(count.share)"),
        ("claim(ONE_OF_TEN) >= Count({'a': True}).share", "claim(count.share)"),
        ("claim(0.9) < ONE_OF_TEN", "claim(count.share)"),
        ("claim(Count({})) == 0", "of no items"),
        ("claim(0) == Count({})", "of no items"),
        ("claim(ZERO.by({'a': 1, 'b': 1})).high < 9", "all repeats, or of one group"),
        ("0 < claim(1) < 2", "makes two comparisons"),
        ("claim(0.1) and claim(0.9) >= 0.4", "calls claim() twice"),
        ("ZERO", "neither true nor false"),
        ("ZERO.count(lambda x: x > 5)", "neither true nor false"),
        ("not ONE_OF_TEN", "neither true nor false"),
    ],
)
def test_a_comparison_that_says_nothing_is_not_verified(statement, reason):
    claim = judged(statement)
    assert (claim.verdict, claim.expected) == ("inconclusive", False)
    assert reason in claim.reason


@pytest.mark.parametrize(
    "statement",
    [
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
    ],
)
@pytest.mark.filterwarnings("ignore:the whole is 0.40")
def test_bounds_beside_those_are_verified(statement):
    assert judged(statement).verdict == "holds"


@pytest.mark.parametrize(
    ("other", "holds", "low"),
    # Its own interval is 9.52 to 14.48, which clears the first mean and not the second.
    [("dict(a=2, b=20, c=2)", False, -21.94), ("dict(a=10.5, b=11.5, c=12.4)", True, 0.39)],
)
def test_a_claim_about_an_interval_is_paired_with_a_measurement_of_its_items(other, holds, low):
    claim = judged(f"claim(Measurement(dict(a=11, b=12, c=13))).low > Measurement({other})")
    assert (claim.expected, claim.bound.value) == (holds, 0)
    assert claim.interval[0] == pytest.approx(low, abs=0.01)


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
def test_an_experiment_knows_its_range(model, statement):
    assert "cannot fail" in judged(statement, model=model).reason


@pytest.mark.parametrize(
    "statement", ["claim(lost{}) < 99", "claim(lost.largest{}) < 99", "claim(99{}) > lost"]
)
def test_a_claim_in_sample_must_say_so(model, statement):
    dev = [Pair(f"w{n} w4 w5", "w39 w4 w5", " w1", " w2") for n in range(6, 9)]
    lost = ablate(model, dev, keep=Circuit(["L0H1"], chosen_on=dev[:2]))
    refused = judged(statement.format(""), lost=lost)
    assert (refused.expected, "chosen on 2 of the pairs" in refused.reason) == (False, True)
    declared = judged(statement.format(", in_sample=True"), lost=lost)
    assert (declared.verdict, declared.in_sample) == ("holds", True)


def test_a_ratio_of_counts_keeps_its_interval_on_record():
    few, most = (Count({str(n): n < hits for n in range(8)}).share for hits in (1, 7))
    claim = judged("claim(ratio).low > 0.5", ratio=few.share_of(most))
    record = ClaimRecord.model_validate_json(claim.model_dump_json())
    assert measurement_of(record, record).interval == pytest.approx(record.interval)
    assert record.interval[0] == 0
