"""Claims from model to model: in one run, and in a history of saved ones."""

import csv
import shutil

import pytest
from report_records import claim_of, run_of
from scipy.stats import ttest_rel
from support.suite import ROOT

from gps_metrics.report.__main__ import main
from gps_metrics.report.markdown import markdown
from gps_metrics.report.metrics import metrics_csv
from gps_metrics.report.terminal import summary
from gps_metrics.report.wording import across
from gps_metrics.verdicts.record import Change, ModelRecord, Origin, Run, StimulusSet

VALUES = {6: [1.0, 2.5, 3.0, 7.0], 12: [0.5, 2.25, 2.0, 6.5], 18: [-9.0, -3.0, 1.0, 2.0]}


def at_step(step, name=None, texts="abcd", claims=("size",)):
    """The run of one checkpoint, which is held to a baseline."""
    name, values = name or f"checkpoint-{step}", VALUES[step]
    mean = sum(values) / len(values)
    facts = {"by_item": dict(zip("1234", values, strict=True)), "value": mean, "unit": "logits"}
    facts |= {"inputs": dict(zip("1234", texts, strict=True)), "model": name}
    facts |= {"verdict": "holds" if mean > 0 else "fails", "expected": mean > 0}
    facts |= {"change": Change(verdict_was="holds", value_was=3.5)}
    model = ModelRecord(name=name, source=f"out/{name}", step=step, dtype="float32")
    model.baseline, model.baseline_origin = "base", Origin(source="base")
    return run_of([claim_of(claim, **facts) for claim in claims], [model])


def together(*runs):
    models = [model for run in runs for model in run.provenance.models]
    return run_of([claim for run in runs for claim in run.claims], models)


def history_of(folder, *runs):
    for number, run in enumerate(runs):
        (folder / f"{number}.json").write_text(run.model_dump_json())
    main([*(str(folder / f"{n}.json") for n in range(len(runs))), f"--out={folder / 'all'}"])
    return Run.model_validate_json((folder / "all/run.json").read_text())


def test_the_first_change_starts_from_the_baseline():
    (row,) = across.rows_of(together(at_step(18, "a"), at_step(18, "b")))
    assert row.first_change == "at a: holds -> fails"


def test_a_history_is_in_order_of_step_with_paired_intervals(tmp_path):
    run = history_of(tmp_path, at_step(18), at_step(6), at_step(12), at_step(6))
    (row,) = across.rows_of(run)
    assert [claim.model for claim in row.claims] == [f"checkpoint-{n}" for n in (6, 12, 18)]
    assert row.first_change == "at checkpoint-18: holds -> fails"
    change = row.cells[1].against_the_last.change
    assert change.interval == pytest.approx(ttest_rel(VALUES[12], VALUES[6]).confidence_interval())
    assert change.interval[1] < 0, "unpaired, it would reach far above 0"
    assert row.cells[1].change in (tmp_path / "all/report.html").read_text()


def test_runs_of_one_name_are_told_apart(tmp_path):
    runs = [at_step(step, "nightly") for step in (12, 6)]
    names = [model.name for model in history_of(tmp_path, *runs).provenance.models]
    assert names == ["nightly@step6", "nightly@step12"]
    for run in runs:
        run.provenance.models[0].step = None
    run = history_of(tmp_path, *runs)
    assert len({claim.model for claim in run.claims}) == 2


@pytest.mark.parametrize("other", ["items", "stimuli", "BOS", "units"])
def test_runs_on_other_inputs_are_not_compared(tmp_path, other):
    first, second = at_step(6), at_step(18, texts="abcX" if other == "items" else "abcd")
    first.provenance.models[0].bos, second.provenance.models[0].bos = True, other != "BOS"
    second.provenance.stimuli = StimulusSet(hash="new" if other == "stimuli" else None)
    second.claims[0].unit = "bits" if other == "units" else "logits"
    second.claims[0].change = None
    run = history_of(tmp_path, first, second)
    assert [len(row.tested) for row in across.rows_of(run)] == [1, 1]
    (warning,) = run.warnings
    assert warning.startswith("checkpoint-18 is not compared with checkpoint-6 on size")
    assert other in warning
    assert "holds ->" not in " ".join(across.news(run))


def test_a_record_of_the_first_release_serves(tmp_path):
    old = Run.model_validate_json((ROOT / "tests/support/released/run.json").read_text())
    later = old.model_copy(deep=True)
    later.provenance.started = "2030-01-01T00:00:00+00:00"
    run = history_of(tmp_path, old, later)
    of_models = [claim for claim in old.claims if claim.model]
    assert len([claim for claim in run.claims if claim.model]) == 2 * len(of_models) > 0
    assert not [line for line in run.warnings if "not compared" in line]


def test_a_history_overwrites_no_run_and_takes_no_null_run(tmp_path):
    history_of(tmp_path, at_step(6))
    shutil.copy(tmp_path / "0.json", tmp_path / "all/run.json")
    with pytest.raises(SystemExit, match="would overwrite"):
        history_of(tmp_path, at_step(6), at_step(12))
    (null := at_step(6)).provenance.null = True
    (tmp_path / "all/run.json").unlink()
    with pytest.raises(SystemExit, match="null run"):
        history_of(tmp_path, null, at_step(12))


def test_a_summary_opens_with_what_changed_and_folds_the_rest():
    claims = "a", "b", "c"
    steps = [(6, None), (12, None), (18, "broken"), (18, "later")]
    run = together(*(at_step(step, name, claims=claims) for step, name in steps))
    opening, _, folded = markdown(run).partition("<details>")
    assert len(list(filter(None, opening.splitlines()))) <= 10
    assert opening.count("holds -\\> fails at broken") == 3
    assert "## Provenance" in folded
    for view in (markdown(run), "\n".join(line for line, _ in summary(run))):
        (hint,) = [line for line in view.splitlines() if "--circuit-blame" in line]
        assert "out/broken" in hint
        assert "later" not in hint


def test_metrics_keep_numbers_exact_and_text_as_text():
    title = '=HYPERLINK("x"), é\r\n'
    run = together(at_step(18, "@model", claims=["-1+1"]))
    run.claims[0].title = title
    (row,) = csv.DictReader(metrics_csv(run).removeprefix("\ufeff").splitlines())
    assert (row["model"], row["claim"]) == ("'@model", "'-1+1")
    assert row["title"] == "'" + title.replace("\r\n", "\\r\\n")
    assert (float(row["value"]), row["step"], row["verdict"]) == (-2.25, "18", "fails")


def test_an_error_is_news_and_no_change_of_verdict():
    run = together(at_step(6, claims=["gate", "size"]), at_step(12, claims=["gate", "size"]))
    for claim in run.claims[2:]:
        claim.verdict, claim.expected, claim.value = "inconclusive", False, None
    run.claims[2].gate, run.claims[2].error, run.claims[2].reason = True, True, "Out of memory."
    assert "- gate: an error at checkpoint-12. Out of memory." in markdown(run)
    assert [row.first_change for row in across.rows_of(run)] == ["none", "none"]


def test_two_trainings_are_not_shuffled_together(tmp_path):
    first, second = together(at_step(6), at_step(12)), together(at_step(6), at_step(12))
    for claim in second.claims:
        claim.value += 1
    run = history_of(tmp_path, first, second)
    assert [model.step for model in run.provenance.models] == [6, 12, 6, 12]
    assert "several trainings" in run.warnings[0]


def test_another_value_on_the_same_weights_is_another_measurement(tmp_path):
    runs = at_step(6), at_step(18)
    for day, run in enumerate(runs):
        run.provenance.started, run.provenance.models[0].fingerprint = f"2030-01-0{day}", "same"
    assert "the test or the config has changed" in history_of(tmp_path, *runs).warnings[0]
