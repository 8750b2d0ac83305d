"""Claims that no mutant makes fail, each given made-up measurements on either side of its bound."""

import inspect
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
from support.mutants import MUTANTS
from support.suite import ROOT

from fixtures.sweeps import AgainstRandom
from gps_metrics import Circuit, Head, Inconclusive, Measurement
from gps_metrics.data.results.item_mean import Scores
from gps_metrics.data.results.measurement import Count
from gps_metrics.garden_path.stimuli import Control
from gps_metrics.plugin.claims import Claim, ClaimState
from gps_metrics.verdicts.judging import meets_bound
from gps_metrics.verdicts.record import ClaimRecord

MODULES = [
    import_module(f"circuit_tests.{path.stem}")
    for path in sorted(ROOT.glob("circuit_tests/test_*.py"))
]
CLAIMS = {
    mark.args[0]: function
    for module in MODULES
    for name, function in vars(module).items()
    if name.startswith("test_")
    for mark in function.pytestmark
    if mark.name in ("instrument", "finding", "published")
}
HEADS = [Head(0, 0)]
DISAMBIGUATED_TITLE = "The diffusion of language actually models human migrations."


def measured(*values):
    """A measurement with those items, or three alike. Before any ablation, each item scored 1."""
    by_item = dict(zip("abc", values * 3, strict=False))
    return Measurement(by_item, "share", scores={item: Scores(1, None, 0) for item in by_item})


def giving(value):
    return lambda *_, **__: value


def curves(**values):
    return {
        "curves": giving(
            {position: [measured(v) for v in curve] for position, curve in values.items()}
        )
    }


def right(count, of):
    return Count({str(n): n < count for n in range(of)})


def generated(*scores):
    """50 words' scores as a verb and as a noun. Those not given are right."""
    scores = [*scores, *[(1, -1)] * (50 - len(scores))]
    controls = [(Control(f"v{n}", "", "verb"), Control(f"n{n}", "", "noun")) for n in range(50)]
    outcomes = {
        pair: dict(zip(pair, each, strict=True))
        for pair, each in zip(controls, scores, strict=True)
    }
    trial = SimpleNamespace(
        outcomes=outcomes,
        smallest=lambda is_wrong: next(
            (pair for pair in outcomes if is_wrong(outcomes[pair])), None
        ),
        measure=lambda pairs: [outcomes[pair] for pair in pairs],
    )
    return {"generated": trial}


def ablated(garden_path=(-1,), clear=(-0.5,), draws=(0,)):
    tops = {"garden_path": measured(*garden_path), "clear": measured(*clear)}
    return {
        "ablated": lambda sentence, _: AgainstRandom(
            tops[sentence], [measured(draw) for draw in draws]
        )
    }


def at_random(*draws):
    return {
        "restored_at_random": giving([measured(draw) for draw in draws]),
        "restored": giving(measured(0.4)),
    }


def screening(**answers):
    return {
        "screening": SimpleNamespace(
            table=giving([]), **{name: giving(each) for name, each in answers.items()}
        )
    }


DEFAULTS = {
    "split": "dev",
    "direction": "break",
    "sentence": "clear",
    "rounding": 1e-3,
    "holdout": "abc",
    "sample": {"holdout": []},
    "top_heads": HEADS,
    "draws": ["a draw"],
    "whole_band": measured(1),
    "stimuli": SimpleNamespace(study=SimpleNamespace(sample=SimpleNamespace(dev=12))),
    "baseline": SimpleNamespace(compare=giving(None), keep=lambda _, choose: choose()),
}

# For each claim: what stands in for its fixtures and experiments, given x; an x that holds; and
# those that fail.
CASES = {
    "I1": (
        lambda x: {"logit_diff": giving(measured(x, -x, 0)), "log_odds": giving(measured(0))},
        0.0009,
        0.0011,
    ),
    "F1": (
        lambda x: {"controls_right": giving(right(x, 20)), "control_scores": giving({})},
        18,
        17,
    ),
    "F2a": (lambda x: generated(*[(2, 1)] * x), 10, 11),
    "F2b": (lambda x: generated((x, -1)), -0.9, -1),
    "F3": (lambda x: screening(understood=right(x, 60)), 12, 11),
    "F4a": (lambda x: curves(disambiguating=[0, x, -0.9]), 0.51, 0.49),
    "F4b": (lambda x: curves(end=[0.1, x]), 0.14, 0.16, -0.16),
    "F5": (lambda x: curves(disambiguating=[1] * 6 + [x, 0]), 0.04, 0.06, -0.06),
    "F6a": (
        lambda x: curves(
            disambiguating=[0, 1, 0, 0, 0], quoted=[n == x for n in range(5)], last=[0, 0, 0, 1, 0]
        ),
        *(2, 0, 1, 3, 4, None),
    ),
    "F6b": (lambda x: curves(quoted=[0, x, -0.9]), 0.26, 0.24),
    "F7": (lambda x: curves(last=[1, x, 1]), 0.91, 0.89),
    "F9": (lambda x: {"patch": giving(measured(x))}, 0.61, 0.59),
    "F11": (lambda x: {"restored": giving(measured(0.9, 0.9, x))}, 0.01, 0),
    "F12a": (lambda x: at_random(2 * x, 0), 0.04, 0.06, -0.06),
    "F12b": (lambda x: at_random(0, x), 0.39, 0.4),
    "F13": (lambda x: {"attention": giving(measured(x))}, 0.51, 0.49),
    "F14a": (lambda x: ablated(garden_path=x), (-1, -1, -0.6), (-1, -1, -0.1), (1,)),
    "F14b": (lambda x: ablated(draws=(0, x)), -0.9, -1),
    "F15a": (lambda x: ablated(clear=x, draws=(-0.2, 0)), (-0.11,), (-0.09,), (-1, -1, 1)),
    "F15b": (lambda x: ablated(clear=x), (-0.9,), (-1.1,), (0, 0, -2)),
    "F16a": (lambda x: {"restored": giving(measured(*x))}, (1, 1, 0.6), (1, 1, 0.1)),
    "F16b": (
        lambda x: {"restored": {"clear": measured(x), "garden_path": measured(0.4)}.get},
        0.21,
        0.19,
    ),
    "F18a": (lambda x: {"removed": {tuple(HEADS): measured(x)}}, 0.26, 0.24),
    "F18b": (
        lambda x: {"removed": {tuple(HEADS): measured(0.5), "a draw": measured(x)}},
        0.49,
        0.5,
    ),
    "F19a": (
        lambda x: {"blocked": AgainstRandom(measured(*x), [])},
        (-1, -1, -0.6),
        (-1, -1, -0.1),
    ),
    "F19b": (
        lambda x: {"blocked": AgainstRandom(measured(-1), [measured(0), measured(x)])},
        -0.9,
        -1,
    ),
    "F20": (
        lambda x: {"on_garden_paths": measured(x), "route": Circuit(["L0H0"])},
        0.71,
        0.69,
        1.31,
    ),
    "F21a": (lambda x: {"on_clear_sentences": measured(*x)}, (1, 1, 0.6), (1, 1, 0.1)),
    "F21b": (
        lambda x: {"on_clear_sentences": measured(x), "on_garden_paths": measured(0.8)},
        0.41,
        0.39,
    ),
    "P1a": (lambda x: {"worst_controls": right(x, 20)}, 18, 17),
    "P1b": (lambda x: {"worst_controls": right(x, 20)}, 17, 18),
    "P2a": (lambda x: screening(readings=right(x, 4)), 4, 3),
    "P2b": (lambda x: screening(readings=right(x, 4)), 3, 4),
    "P3b": (lambda x: {"fading": [measured(v) for v in [1] * 29 + [x, 0]]}, 0.09, 0.11, -0.11),
    "P8b": (lambda x: {"from_the_four": measured(0.9, 0.9, x)}, 0.01, 0),
    # In bits. 4.832 nats are 6.971.
    "P10": (
        lambda x: {"surprisal": giving(measured(x)), "sentence": DISAMBIGUATED_TITLE},
        *(7.39, 7.42, 6.52, 4.832),
    ),
    # Mutants miss these two on one side only.
    "P4": (lambda x: curves(quoted=[0.79] * x + [0.81, 1]), 31, 32, 26),
    "P5": (lambda x: {"from_the_band": measured(x)}, 0.67, 0.69, 0.47),
}


def holds(label, made_up):
    function, record = (
        CLAIMS[label],
        ClaimRecord(id=label, title="", test="", model=None, kind="finding"),
    )
    arguments = {
        name: (DEFAULTS | made_up).get(name) for name in inspect.signature(function).parameters
    }
    experiments = {name: value for name, value in made_up.items() if name not in arguments}
    experiments |= dict.fromkeys(["plot_attention", "disclose_sample"], giving(None))
    try:
        with mock.patch.dict(function.__globals__, experiments):
            function(**arguments | {"claim": Claim(ClaimState(record))})
    except AssertionError:
        assert meets_bound(record) is False
        return False
    return meets_bound(record)


@pytest.mark.parametrize("label", CASES)
def test_a_claim_holds_on_one_side_of_its_bound_and_fails_on_the_other(label):
    make, good, *bad = CASES[label]
    assert [holds(label, make(x)) for x in (good, *bad)] == [True] + [False] * len(bad)


def test_every_claim_is_seen_to_fail():
    by_mutants = {label for mutant in MUTANTS.values() for label in mutant.fails}
    against_a_baseline = {"curves", "head-grid"}  # in test_known_answer.py
    assert set(CLAIMS) == by_mutants | against_a_baseline | set(CASES)


def test_a_curve_with_no_peak_says_nothing_of_where_it_rises():
    with pytest.raises(Inconclusive, match="never rises above 0"):
        holds("P4", curves(quoted=[-1] * 29 + [-0.1] * 33))


def test_the_posts_numbers_are_not_tried_on_another_shape():
    gemma = inspect.unwrap(CLAIMS["P5"].__globals__["gemma"])
    with pytest.raises(Inconclusive, match="48 layers of 16 heads"):
        gemma(SimpleNamespace(n_layers=48, n_heads=16))
