"""A page says what applies to its run, and whose each number is."""

import html
import re
from types import SimpleNamespace

import pytest
from report_records import claim_of, run_of
from support.browser import opened
from support.suite import ROOT

from fixtures.figures import disclose_sample
from gps_metrics import Circuit, Pair
from gps_metrics.data.files import read_json
from gps_metrics.data.results.circuits import SearchRecord
from gps_metrics.data.results.sample import Sample
from gps_metrics.data.results.texts import Continuation, Generations
from gps_metrics.garden_path.stimuli import load_stimuli
from gps_metrics.plugin import plots
from gps_metrics.report.markdown import markdown
from gps_metrics.report.page import page
from gps_metrics.report.terminal import summary
from gps_metrics.report.writing import write_views
from gps_metrics.verdicts import record
from gps_metrics.verdicts.snapshot import Snapshot


def views_of(run):
    terminal = "\n".join(line for line, _ in summary(run))
    return terminal, markdown(run).replace("\\", ""), html.unescape(page(run))


@pytest.mark.parametrize("published", [None, 0])
def test_published_figures_have_a_column_only_if_there_are_any(published):
    views = views_of(run_of([claim_of(published=published), claim_of("other")]))
    columns = ("publ.", "| published |", ">published<")
    assert [c in view for c, view in zip(columns, views, strict=True)] == [published == 0] * 3
    assert not any("Did not replicate" in view for view in views)


def regression(fingerprint="new"):
    """A model that has lost a head, against another's baseline."""
    circuit = Circuit(["embed->L0H1v", "L0H1->output"])
    circuit._search = SearchRecord(weights={"embed->L0H1v": 0.123, "L0H1->output": 0.456})
    grid = Snapshot(series={"L0": [0.1, 0.005]}, baseline={"L0": [0.1, 0.3]}, tolerance=0.02)
    failed = claim_of(
        "grid",
        model="new",
        verdict="fails",
        expected=False,
        value=0.295,
        unit="share",
        bound=record.Bound(op="<=", value=0.02),
        attachments=[
            record.Attachment(title="grid", kind="snapshot", data=grid.model_dump()),
            plots.circuit("circuit", circuit),
        ],
        blame=record.Blamed(subject="L0H1", summary="Old weights in L0H1 undo 99%."),
    )
    model = record.ModelRecord(
        name="new",
        source="new",
        dtype="float32",
        fingerprint=fingerprint,
        baseline="old",
        baseline_origin=record.Origin(source="old", dtype="float32", fingerprint="old"),
        circuits={"circuit": record.KeptCircuit(recorded=circuit._stored())},
    )
    return run_of([failed], [model])


def test_a_regression_names_the_culprit_first_and_says_what_is_measured():
    what = "the largest change of any of its values from the baseline, at L0H1"
    for view in views_of(regression())[1:]:
        assert view.index("Old weights in L0H1") < view.index("measured 29.5%") < view.index(what)


@pytest.mark.parametrize(("weights", "are_shown"), [("new", False), ("old", True)])
def test_a_circuits_weights_are_shown_only_for_the_model_that_they_are_of(weights, are_shown):
    shown = views_of(regression(weights))[2]
    assert "L0H1->output" in shown
    assert ("45.6%" in shown, "not measured on this model" in shown) == (are_shown, not are_shown)


@pytest.mark.parametrize(
    ("difference", "are_shown"),
    [
        ({}, True),
        ({"dtype": "float32"}, False),
        ({"revision": "later"}, False),
        ({"source": "other"}, False),
        ({"edits": ["L0H1"]}, False),
        ({"base": "other"}, False),
        ({"by_hook": True}, False),
        ({"null": True}, False),
    ],
    ids=str,
)
def test_one_commit_in_another_dtype_is_the_same_model(difference, are_shown):
    run = regression()
    (model,) = run.provenance.models
    model.baseline_origin.revision = "commit"
    as_loaded = {"source": "old", "revision": "commit", "dtype": "bfloat16"} | difference
    run.provenance.models[0] = model.model_copy(update=as_loaded)
    shown = views_of(run)[2]
    assert ("45.6%" in shown, "not measured on this model" in shown) == (are_shown, not are_shown)
    assert ("from old in float32" in shown) == ("dtype" not in difference)


def mentions_the_sea(text):
    """It has the word "sea"."""
    return "sea" in text


def counted(name, replies, condition=mentions_the_sea):
    texts = [
        Continuation(reply)._following(str(n), Pair(f"prompt {n}"), f"prompt {n}")
        for n, reply in enumerate(replies)
    ]
    generations = Generations(texts, "Greedily", Sample())
    (of_count,) = (generations.named(name) if name else generations).count(condition)._sample.texts
    return plots.counted_texts(of_count)


def test_a_prompts_replies_stand_side_by_side_with_what_was_counted(browser, tmp_path):
    named = [counted("steered", ["the sea", "a wave"]), counted("plain", ["a cat", "a dog"])]
    unnamed = [counted("", [reply], lambda text: text == "a") for reply in "ab"]
    run = run_of([claim_of("S1", attachments=named), claim_of("S2", attachments=unnamed)])
    with opened(browser, write_views(run, tmp_path)) as shown:
        first, second = (table.inner_text() for table in shown.locator("details.table").all())
    assert [line.split("\t") for line in first.splitlines() if line] == [
        ['S1: steered beside plain, counted by "mentions the sea" 2 rows'],
        ['"mentions the sea": It has the word "sea".'],
        ["steered: 1 of 2 counted. Greedily."],
        ["plain: 0 of 2 counted. Greedily."],
        ["prompt", "steered", "steered: mentions the sea", "plain", "plain: mentions the sea"],
        ["prompt 0", "the sea", "yes", "a cat", "no"],
        ["prompt 1", "a wave", "no", "a dog", "no"],
    ]
    assert second.splitlines()[-1].split("\t") == ["prompt 0", "a", "yes", "b", "no"]


def test_the_studys_header_accounts_for_every_item():
    run = read_json(ROOT / "reports" / "default" / "english-2" / "run.json", record.Run)
    understood = {i: x for c in run.claims if c.id[:3] == "F3[" for i, x in c.by_item.items()}
    sample, said = run.provenance.models[0].choices["sample"], []
    disclose_sample(
        SimpleNamespace(disclose=said.append),
        SimpleNamespace(misreadings=lambda item: not understood[item.garden_path]),
        load_stimuli(ROOT / "fixtures" / "english-2"),
        sample["dev"] + sample["holdout"],
    )
    assert re.findall(r"\d+", said[0]) == ["82", "122", "25", "12", "13", "15"]
