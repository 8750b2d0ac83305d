"""The findings of Wang et al. 2022 (arXiv 2211.00593) on GPT-2 small.

README.md has the method and the results.
"""

import pytest
from ioi_prompts import ioi_pairs

from gps_metrics import (
    Circuit,
    Count,
    Head,
    Key,
    Measurement,
    Pair,
    Query,
    Value,
    ablate,
    attention,
    completeness,
    logit_diff,
    path_patch,
    score,
    sweep_parts,
    sweep_paths,
)


def heads(names):
    return [Head(*map(int, name.split("."))) for name in names.split()]


NAME_MOVERS = heads("9.9 9.6 10.0")
NEGATIVE_NAME_MOVERS = heads("10.7 11.10")
BACKUP_NAME_MOVERS = heads("9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9")
S_INHIBITION = heads("7.3 7.9 8.6 8.10")
DUPLICATE_TOKEN = heads("0.1 0.10 3.0")
INDUCTION = heads("5.5 5.8 5.9 6.9")
PREVIOUS_TOKEN = heads("2.2 4.11")
AT_THE_END = NAME_MOVERS + NEGATIVE_NAME_MOVERS + BACKUP_NAME_MOVERS + S_INHIBITION
CIRCUIT = [
    *(head.at("last") for head in AT_THE_END),
    *(head.at("S2") for head in DUPLICATE_TOKEN + INDUCTION),
    *(head.at("S1+1") for head in PREVIOUS_TOKEN),
]
CLASSES = [
    NAME_MOVERS,
    NEGATIVE_NAME_MOVERS,
    BACKUP_NAME_MOVERS,
    S_INHIBITION,
    DUPLICATE_TOKEN,
    INDUCTION,
    PREVIOUS_TOKEN,
]
MANY = ioi_pairs(960)
SOME = MANY[:96]
FEW = MANY[:16]  # one of each frame


def ranked(effects):
    return sorted(effects, key=lambda head: effects[head].value, reverse=True)


def of_name_movers(kind):
    return [kind(head.layer, head.head) for head in NAME_MOVERS]


@pytest.fixture(scope="session")
def logit_difference(circuit_model):
    return logit_diff(circuit_model, MANY)


@pytest.fixture(scope="session")
def to_output(circuit_model):
    """The share of the logit difference that is lost when a head's direct path is corrupted."""
    return sweep_paths(circuit_model, SOME, circuit_model.heads, at="last", into="clean")


@pytest.fixture(scope="session")
def to_queries(circuit_model):
    earlier = [head for head in circuit_model.heads if head.layer < 9]
    return sweep_paths(
        circuit_model, SOME, earlier, to=of_name_movers(Query), at="last", into="clean"
    )


@pytest.mark.finding("W1")
def test_the_model_does_the_task(logit_difference, claim):
    """Mean logit difference."""
    assert claim(logit_difference, published=3.56) == pytest.approx(3.56, abs=0.5)


@pytest.mark.finding("W2")
def test_on_nearly_every_prompt(logit_difference, claim):
    """IO above S."""
    right = logit_difference.count(lambda difference: difference > 0)
    assert claim(right.value / len(MANY), unit="share", published=0.993) >= 0.97


@pytest.mark.finding("W3")
def test_the_answer_is_likely(circuit_model, claim):
    """Probability of IO."""

    def probability(prediction):
        return prediction.log_probs[prediction.answer].exp().sum()

    likely = score(circuit_model, MANY, metric=probability)
    assert claim(likely, unit="share", published=0.49) == pytest.approx(0.49, abs=0.1)


@pytest.mark.finding("W4")
def test_the_name_movers_write_the_answer(to_output, claim):
    """Name movers in the top 3, to the output."""
    first = ranked(to_output)[:3]
    claim.plot(
        "Direct effect on the output",
        {str(head): to_output[head] for head in first},
        axis="share lost",
    )
    assert claim(len(set(first) & set(NAME_MOVERS)), published=3) == 3


@pytest.mark.finding("W5")
def test_the_negative_name_movers_write_against_it(to_output, claim):
    """Negative name movers in the last 2."""
    last = ranked(to_output)[-2:]
    claim.plot(
        "Direct effect on the output",
        {str(head): to_output[head] for head in last},
        axis="share lost",
    )
    assert claim(len(set(last) & set(NEGATIVE_NAME_MOVERS)), published=2) == 2


@pytest.mark.finding("W6")
def test_the_name_movers_attend_to_the_answer(circuit_model, claim):
    """Their mean attention to IO."""
    weights = [
        attention(circuit_model, SOME, head, query="last", key="IO").value for head in NAME_MOVERS
    ]
    assert claim(sum(weights) / 3, unit="share", published=0.59) == pytest.approx(0.59, abs=0.1)


@pytest.mark.finding("W7")
def test_the_s_inhibition_heads_act_through_their_queries(to_queries, claim):
    """S-inhibition in the top 4, to the queries."""
    first = ranked(to_queries)[:4]
    claim.plot(
        "Effect through the name movers' queries",
        {str(h): to_queries[h] for h in first},
        axis="share lost",
    )
    assert claim(len(set(first) & set(S_INHIBITION)), published=4) == 4


@pytest.mark.finding("W8")
@pytest.mark.parametrize("kind", [Key, Value])
def test_and_not_through_their_keys_or_values(circuit_model, kind, claim):
    """S-inhibition, at every token."""
    lost = path_patch(
        circuit_model, SOME, S_INHIBITION, to=of_name_movers(kind), at="all", into="clean"
    )
    assert abs(claim(lost)) <= 0.05


@pytest.mark.finding("W9")
def test_the_circuit_is_faithful(circuit_model, claim):
    """Share left with only the 26 heads."""
    left, whole = {}, {}
    # As in the paper, each frame has its own means, taken from its corrupted prompts.
    for frame in {pair.frame for pair in MANY}:
        pairs = [pair for pair in MANY if pair.frame == frame]
        ablated = ablate(
            circuit_model,
            pairs[:6],
            keep=CIRCUIT,
            to="mean",
            over=[Pair(p.corrupted) for p in pairs[:20]],
        )
        for item, scores in ablated.scores.items():
            left[f"{frame}.{item}"], whole[f"{frame}.{item}"] = scores.patched, scores.clean
    assert claim(Measurement(left).share_of(Measurement(whole)), published=0.87) == pytest.approx(
        0.87, abs=0.1
    )


@pytest.fixture(scope="session")
def with_mlps(circuit_model):
    """The paper ablates no MLP."""
    return Circuit([*CIRCUIT, *circuit_model.mlps])


@pytest.mark.finding("W10")
def test_the_circuit_is_complete(circuit_model, with_mlps, claim):
    """How alike circuit and model score, without the class of heads at which they differ most."""
    claim.plot_circuit("The paper's circuit", Circuit(CIRCUIT))
    assert claim(completeness(circuit_model, FEW, with_mlps, subsets=CLASSES, draws=0)) >= 0.8


@pytest.mark.finding("W11")
def test_the_circuit_is_minimal(circuit_model, with_mlps, claim):
    """Heads that change the circuit's score by 1% or more."""
    # A backup only steps in once the name movers are gone.
    without = dict.fromkeys(BACKUP_NAME_MOVERS, NAME_MOVERS)
    lost = sweep_parts(circuit_model, FEW, with_mlps, parts=CIRCUIT, without=without)
    claim.attach(
        "Each head's part", [{"head": str(head), "lost": lost[head]} for head in lost.top()]
    )
    matter = Count({str(head): abs(share.value) >= 0.01 for head, share in lost.items()})
    assert claim(matter, published=26) == 26


@pytest.mark.finding("head-grid")
def test_every_heads_direct_effect_is_as_on_record(to_output, circuit_snapshot):
    """Drift from baseline."""
    assert to_output == circuit_snapshot(
        tolerance=0.02, title="Each head's direct effect on the output"
    )
