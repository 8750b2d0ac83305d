"""The study's suite, unmodified and run as a user runs it, on a model whose circuit is known
(planted.py).
"""

import shutil

import pytest
from support.mutants import ALONE, MUTANTS, moved
from support.planted import (
    BYPASS,
    GARDEN_PATH_CUES,
    OTHER_CUES,
    READER,
    STIMULI,
    THE_FOUR,
    WEAK,
    Circuit,
    logit_difference,
    toy_tokenizer,
)
from support.suite import study
from support.tiny import tiny_module
from support.watch_loads import loads_in

from fixtures.gemma import GEMMA_27B, SMALL_SIZES
from gps_metrics import Flow, Head
from gps_metrics.garden_path.stimuli import load_stimuli
from gps_metrics.verdicts.baselines.files import from_plain

SNAPSHOTS = {"curves", "head-grid"}
# No double has the real 12b's surprisal.
WITHOUT_P10 = "--deselect=circuit_tests/test_6_published_figures.py::test_the_titles_surprisal"
# Its clear sentences have their cue before the word, where a route from garden paths does not read.
WITHOUT_F21B = "--deselect=circuit_tests/test_5_the_route.py::test_at_least_half_as_well"
DEV_SNAPSHOTS = "as_on_record and not break and not holdout"
SHORT = Circuit(is_short=True)


def in_short_model(head):
    return str(Head(SHORT.layer_of(head), head.head))


def toy_study(folder, *args, **environment):
    fixed = [f"--gps-stimuli={STIMULI}", "--circuit-device=cpu", "--circuit-dtype=float32"]
    (folder / "baselines").mkdir(exist_ok=True)
    environment["OMP_NUM_THREADS"] = "2" if "-n2" in args else "1"  # one for each process
    return study(
        folder, *fixed, f"--circuit-baseline-dir={folder / 'baselines'}", *args, **environment
    )


def choices(outcome, model):
    (record,) = (each for each in outcome.record["provenance"]["models"] if each["name"] == model)
    return from_plain(record["choices"])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder with the planted model, its short form, its mutants,
    and a random Gemma-3 that cannot pass the gate.
    """
    folder = tmp_path_factory.mktemp("known-answer")
    Circuit().save(folder / "planted")
    SHORT.save(folder / "short")
    for name, mutant in MUTANTS.items():
        mutant.circuit.save(folder / name)
    tokenizer = toy_tokenizer()
    tiny_module("gemma3", vocab_size=len(tokenizer)).save_pretrained(folder / "random")
    tokenizer.save_pretrained(folder / "random")
    return folder


def four_sizes(models, as_27b):
    """27b is not last, so that it has to be freed after the whole study has used it."""
    small = [f"--circuit-model={name}={models / 'random'}" for name in SMALL_SIZES]
    return [*small[:2], f"--circuit-model={GEMMA_27B}={models / as_27b}", small[2], WITHOUT_P10]


@pytest.fixture(scope="module")
def as_published(models):
    watched = {"LOADS": str(models / "loads")}
    sizes = four_sizes(models, "planted")
    return toy_study(models, *sizes, WITHOUT_F21B, "-psupport.watch_loads", **watched)


def recording(folder, models, *args):
    """Some of the study on the short model, which records its baselines in `folder`."""
    selected = f"-ktest_the_gate or F3 or F10 or P1 or ({DEV_SNAPSHOTS})"
    return toy_study(folder, *four_sizes(models, "short"), selected, "--snapshot-update", *args)


@pytest.fixture(scope="module")
def distributed(tmp_path_factory, models):
    """A run on two workers, and the folder of its baselines."""
    folder = tmp_path_factory.mktemp("distributed")
    return recording(folder, models, "-n2"), folder


@pytest.fixture(scope="module")
def mutated(models):
    """Each mutant, held to the claims about 27b.

    There is no baseline, so its heads are chosen afresh.
    """
    selected = " or ".join(f"({name} and ({mutant.selected}))" for name, mutant in MUTANTS.items())
    named = [f"--circuit-model={models / name}" for name in MUTANTS]
    return toy_study(
        models,
        *named,
        f"--circuit-baseline={GEMMA_27B}",
        "-psupport.broken_engine",
        f"-k{selected}",
    )


def test_a_run_that_comes_out_as_the_post_says_exits_0(as_published):
    assert as_published.exit == 0, as_published.output
    large = as_published.of(GEMMA_27B)
    assert set(large.verdicts.values()) == {"holds", "not run"}
    assert large.labels("not run") == SNAPSHOTS
    assert {label.rstrip("abc") for label in large.labels("holds")} >= {
        f"P{n}" for n in range(1, 10)
    }


@pytest.mark.parametrize("size", SMALL_SIZES)
def test_a_small_size_fails_the_gate_and_that_is_known(as_published, size):
    small = as_published.of(size)
    assert small.labels("fails") == {"F1"}
    assert small.labels("holds") - {"F1"} == {"P1b", "I1", "I2a", "I2b", "I2c", "I3a", "I3b", "I4"}
    assert {"F2a", "F10", "F18b"} <= small.labels("inconclusive")


def test_the_planted_heads_are_found_unaided(as_published):
    found = choices(as_published, GEMMA_27B)
    assert set(found["heads"]) == set(THE_FOUR)
    assert found["band"] == list(range(20, 32))
    assert "The old man the boat." not in found["sample"]["dev"]


def test_the_planted_route_is_found_unaided(as_published):
    planted = {Flow(head, "[disambiguating]", "[quoted]") for head in THE_FOUR | WEAK}
    planted |= {Flow(head, "[disambiguating]", "[last]") for head in BYPASS}
    planted.add(Flow(READER, "[quoted]", "[last]"))
    assert set(choices(as_published, GEMMA_27B)["route"].top(len(planted))) == planted


@pytest.mark.parametrize(
    ("claim", "heads"),
    [("F10[long]", THE_FOUR), ("P8a", THE_FOUR), ("F8", THE_FOUR | WEAK), ("P5", THE_FOUR | WEAK)],
)
def test_each_sentence_recovers_what_the_weights_say(as_published, claim, heads):
    measured = as_published.of(GEMMA_27B).claims[claim]["by_item"]
    twins = {item.garden_path: item.twin for item in load_stimuli(STIMULI).items}

    def cue_of(sentence):
        (cue,) = (cue for word, cue in (GARDEN_PATH_CUES | OTHER_CUES).items() if word in sentence)
        return cue

    def shift(garden_path, share):
        verb, noun = cue_of(garden_path), cue_of(twins[garden_path])
        return logit_difference(noun + share * (verb - noun)) - logit_difference(noun)

    gap = sum(shift(sentence, 1) for sentence in measured) / len(measured)
    assert measured == pytest.approx(
        {each: shift(each, sum(heads.values())) / gap for each in measured}, abs=0.002
    )


def test_the_attention_figure_shows_the_planted_heads_looking_at_the_cue(as_published):
    figures = [each["data"] for each in as_published.of(GEMMA_27B).claims["F13"]["attachments"]]
    assert len(figures) == 3
    for figure in figures:
        assert figure["words"][:2] == ["(BOS)", "(earlier text)"]
        assert set(figure["shares"]) == set(map(str, THE_FOUR))
        for shares in figure["shares"].values():
            assert sum(shares) == pytest.approx(1, abs=1e-4)
            assert f" {figure['words'][shares.index(max(shares))]}" in GARDEN_PATH_CUES


def test_each_size_is_loaded_once_and_freed_before_the_next(as_published, models):
    loads = [(load["model"], load["others alive"]) for load in loads_in(models / "loads")]
    assert loads == [("random", 0), ("random", 0), ("planted", 0), ("random", 0)]


def test_two_workers_give_the_same_claims_in_one_record(models, distributed, tmp_path):
    outcome, _ = distributed
    alone = recording(tmp_path, models).record["claims"]
    assert len(alone) == 4 * 11
    fields = ("model", "id", "test", "verdict", "expected")
    assert [[claim[f] for f in fields] for claim in outcome.record["claims"]] == [
        [c[f] for f in fields] for c in alone
    ]
    values = [claim["value"] for claim in outcome.record["claims"]]
    assert values == pytest.approx([claim["value"] for claim in alone], abs=1e-4)
    assert outcome.exit == 0


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_fails_the_right_claims_and_no_others(mutated, name):
    outcome = mutated.of(name)
    assert outcome.labels("fails") == MUTANTS[name].fails
    assert not outcome.labels("inconclusive")
    assert not any(
        claim["expected"] for claim in outcome.record["claims"] if claim["verdict"] == "fails"
    )


def test_the_failures_point_at_what_was_changed(mutated):
    assert mutated.exit == 1
    assert set(choices(mutated, "shifted")["heads"]) == set(moved(THE_FOUR))
    assert [
        head for head, alone in mutated.of("specialised").claims["F17"]["by_item"].items() if alone
    ] == [in_short_model(ALONE)]
    assert mutated.of("leaking").claims["I2b"]["value"] > 0.5


def test_the_snapshots_hold_for_a_copy_and_name_the_missing_heads_even_past_a_failed_gate(
    distributed, models
):
    _, folder = distributed
    copy = shutil.copytree(models / "short", folder / "copy")
    # It reads every noun as a verb, and so fails the gate.
    Circuit(movers=WEAK, lean=0.9, is_short=True).save(folder / "removed")
    named = [f"--circuit-model={folder / name}" for name in (copy, "removed")]
    selected = f"-k({DEV_SNAPSHOTS}) or (removed and not instrument and not as_on_record)"
    outcome = toy_study(folder, *named, f"--circuit-baseline={GEMMA_27B}", selected)
    assert outcome.of("copy").labels("holds") == SNAPSHOTS | {"F1"}
    assert outcome.of("removed").labels("fails") == SNAPSHOTS | {"F1", "P1a"}
    assert outcome.of("removed").labels("holds") == {"F1"}
    worst, *_ = outcome.of("removed").claims["head-grid"]["details"]
    assert worst.startswith(f"{in_short_model(Head(23, 18))} lost")


def test_the_gate_coming_out_otherwise_than_published_turns_the_run_red(models, tmp_path):
    swapped = {GEMMA_27B: "random", SMALL_SIZES[0]: "short"}
    named = [f"--circuit-model={name}={models / folder}" for name, folder in swapped.items()]
    outcome = toy_study(tmp_path, *named, "-ktest_the_gate or P1a or P1b or (P9 and 27b)")
    red = {
        (c["model"], c["id"].partition("[")[0], c["verdict"])
        for c in outcome.record["claims"]
        if not c["expected"]
    }
    assert red == {
        (GEMMA_27B, "F1", "fails"),
        (GEMMA_27B, "P1a", "fails"),
        (GEMMA_27B, "P9", "inconclusive"),
        (SMALL_SIZES[0], "P1b", "fails"),
    }
    assert outcome.exit == 1


def test_claims_that_need_an_optional_part_of_the_stimuli_are_not_run(models, tmp_path):
    folder = shutil.copytree(
        STIMULI, tmp_path / "bare", ignore=shutil.ignore_patterns("words.toml")
    )
    items = folder / "items.csv"
    items.write_text(items.read_text().replace("clear", "remark", 1))
    selected = "-kI2c or F2a or F2b or F3 or F10 or F16"
    outcome = toy_study(
        tmp_path, f"--gps-stimuli={folder}", f"--circuit-model={models / 'short'}", selected
    )
    assert outcome.exit == 0, outcome.output
    assert (outcome.labels("holds"), outcome.labels("not run")) == (
        {"F1", "F3", "F10"},
        {"I2c", "F2a", "F2b", "F16a", "F16b"},
    )
