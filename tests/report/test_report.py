"""report.html, as a browser shows it."""

import json
import re
import shlex
import shutil
from xml.etree import ElementTree

import pytest
from report_records import claim_of, run_of
from support.browser import opened
from support.suite import ROOT, run

from gps_metrics import CircuitError, Introduction, Measurement
from gps_metrics.garden_path.stimuli import load_stimuli
from gps_metrics.plugin import plots
from gps_metrics.report.__main__ import main as remake_report
from gps_metrics.report.markdown import markdown
from gps_metrics.report.wording.provenance import repeat_command
from gps_metrics.report.writing import write_views
from gps_metrics.verdicts.record import (
    Attachment,
    Bound,
    Change,
    Chapter,
    ClaimRecord,
    ModelRecord,
    Run,
    StimulusSet,
)
from gps_metrics.verdicts.snapshot import Snapshot

RECORDED = ROOT / "reports" / "default"
TEXTS = [
    '</script><b id="x">"\'&amp;{{7*7}}',
    "<img src=x onerror=alert(1)>",
    "a.b[0]\\",
    "__proto__",
    "toString",
]


@pytest.fixture(scope="module")
def default_report(tmp_path_factory):
    """Made from a copy of the committed record, with nothing beside it."""
    folder = tmp_path_factory.mktemp("report")
    shutil.copy(RECORDED / "english-2" / "run.json", folder)
    remake_report([str(folder), "--figures"])
    return folder


def full_of(text):
    """Two models, with `text` in every place that a user fills."""
    measured = Measurement({text: 0.2, "b": 0.4}, "share", text)
    curve = Snapshot(series={text: [0, 1]}, baseline={text: [0, 0]}, tolerance=0.1, over=text)
    attachments = [
        Attachment(
            title=text, kind="table", data=[{text: text, "list": [text]}], caption=text, flag=text
        ),
        Attachment(title=text, kind="snapshot", data=curve.model_dump(), caption=text),
        plots.dots(text, {text: measured, "draws": [measured]}, text, text),
        plots.words(text, [text, text], {text: [0.3, 0.7]}, text),
    ]
    shared = {
        "id": text,
        "title": text,
        "test": text,
        "kind": "finding",
        "verdict": "fails",
        "expected": False,
    }
    shared |= {
        "value": 0.3,
        "bound": Bound(op=">", value=1),
        "by_item": measured.by_item,
        "attachments": attachments,
    }
    shared |= {"reason": text, "method": text, "details": [text], "item_names": {"b": text}}
    shared |= {"group": Chapter(title=text, about=text), "divisor": text, "weights": [1, 1]}
    change = Change(verdict_was="holds", value_was=2, flipped={text: (1, -1)})
    names = [text, "other"]
    models = [
        ModelRecord(name=name, source=text, dtype=text, baseline=text, notes=[text], why=text)
        for name in names
    ]
    introduction = Introduction(
        title=text, paragraphs=[text], example={text: text}, result=text, terms={text: text}
    )
    claims = [ClaimRecord(model=name, change=change, **shared) for name in names]
    record = run_of(claims, models, text, introduction=introduction)
    record.provenance.stimuli, record.provenance.versions = StimulusSet(name=text), {text: text}
    return record


@pytest.mark.parametrize("width", [1280, 360])
def test_the_default_report_shows_everything_offline_and_fits(browser, default_report, width):
    record = json.loads((default_report / "run.json").read_text())
    with opened(browser, default_report / "report.html", width) as page:
        titles = page.locator("figure .role-title-text").all_text_contents()
        kinds = {
            "Restore": 2,
            "Break": 1,
            "Each head": 1,
            "Garden path": 2,
            "Attention": 3,
            "Heads ablated": 2,
        }
        assert {kind: sum(title.startswith(kind) for title in titles) for kind in kinds} == kinds
        chapters = [
            each.locator(".verdict").all_text_contents() for each in page.locator(".claims").all()
        ]
        assert chapters == [sorted(verdicts) for verdicts in chapters]
        assert sum(map(len, chapters)) == sum(
            claim["verdict"] in ("holds", "fails") for claim in record["claims"]
        )
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == width
        shown = page.inner_text("body")
    stimuli = load_stimuli(ROOT / "fixtures" / "english-2")
    sentences = [
        sentence for item in stimuli.items for sentence in (item.garden_path, item.twin, item.clear)
    ]
    sentences += [control.sentence for control in stimuli.controls]
    assert len(sentences) == 3 * 122 + 40
    assert [sentence for sentence in sentences if sentence not in shown] == []
    assert "twin read as a verb" in shown
    assert record["provenance"]["models"][0]["revision"] in shown


def test_the_figures_show_the_recorded_values(browser, default_report):
    claims = {
        claim["id"]: claim
        for claim in json.loads((default_report / "run.json").read_text())["claims"]
    }
    with opened(browser, default_report / "report.html") as page:
        figure = page.locator("figure[data-name*=post-phrasing]")
        centre = "el => el.getBoundingClientRect().x + el.getBoundingClientRect().width / 2"
        zero, bound = (
            figure.locator(line).first.evaluate(centre)
            for line in (".role-mark line", "[stroke-dasharray]")
        )
        for sentence, share in claims["F10[post]"]["by_item"].items():
            x = figure.locator(f'path[aria-label^="{sentence}"]').evaluate(centre)
            assert (x - zero) / (bound - zero) * 0.40 == pytest.approx(share, abs=0.005)
        assert figure.locator(".mark-symbol path[aria-label]").count() == 13 + 20 + 20 + 1
        grid = page.locator("figure", has_text="Each head")
        outlined = grid.locator('path[stroke="#1c2128"]').evaluate_all(f"all => all.map({centre})")
        chosen = ("L6H7", "L10H1", "L10H19", "L12H21")
        cells = [grid.locator(f'path[aria-label^="{head}:"]').evaluate(centre) for head in chosen]
        assert outlined == pytest.approx(cells, abs=1)


@pytest.mark.parametrize(("kind", "start"), [("PNG", b"\x89PNG"), ("SVG", b"<svg")])
def test_a_figure_can_be_saved(browser, default_report, kind, start):
    with opened(browser, default_report / "report.html") as page:
        with page.expect_download() as download:
            page.get_by_text(f"Save {kind}").first.click()
        saved = download.value.path().read_bytes()
    assert (saved[:4], len(saved) > 10_000) == (start, True)


def test_the_committed_views_are_those_of_the_committed_records(default_report):
    def marks(path):  # where text sits depends on a machine's fonts
        return [
            (mark.get("d"), mark.get("aria-label"))
            for mark in ElementTree.parse(path).iterfind(".//{*}path")
        ]

    (figure,) = re.findall(r"!\[.*\]\((.*\.svg)\)", (ROOT / "README.md").read_text())
    drawn = default_report / "figures" / figure.rpartition("/")[2]
    assert [m for m in marks(ROOT / figure) if m[1]] == [m for m in marks(drawn) if m[1]] != []
    for record in [*RECORDED.glob("*/run.json"), ROOT / "reports" / "olmo-2" / "run.json"]:
        assert (
            markdown(Run.model_validate_json(record.read_text()))
            == record.with_name("summary.md").read_text()
        )


def test_users_text_stays_text(browser, tmp_path):
    def structure_and_text(text):
        with opened(browser, write_views(full_of(text), tmp_path)) as page:
            tags = page.evaluate(
                "[...document.querySelectorAll('body *:not(tspan)')].map(each => each.tagName)"
            )
            figures = [
                " ".join(each.split()) for each in page.locator("figure").all_text_contents()
            ]
            return tags, page.locator("td").all_text_contents(), figures

    plain_tags, plain_cells, _ = structure_and_text("plain")
    for text in TEXTS:
        tags, cells, figures = structure_and_text(text)
        assert tags == plain_tags
        assert cells == [cell.replace("plain", text) for cell in plain_cells]
        assert [text in figure for figure in figures] == [True] * 7


def test_a_control_character_leaves_the_figures_valid(tmp_path):
    (tmp_path / "run.json").write_text(full_of("a\x1b\x00b").model_dump_json())
    remake_report([str(tmp_path), "--figures"])
    assert len([ElementTree.parse(path) for path in tmp_path.glob("figures/*/*.svg")]) == 6


def test_the_figures_across_models_are_written_too(tmp_path):
    (tmp_path / "run.json").write_text(full_of("mine").model_dump_json())
    remake_report([str(tmp_path), "--figures"])
    (across,) = tmp_path.glob("figures/*.svg")
    assert (across.name, "other: 0.3, fails" in across.read_text()) == ("01-mine.svg", True)
    on_the_page = (tmp_path / "report.html").read_text().count("<figure")
    assert len(list(tmp_path.rglob("*.svg"))) == on_the_page == 7


def test_several_models_get_a_grid_and_a_line_in_their_order(browser, tmp_path):
    names = [f"step-{n}" for n in (5, 20, 900, 1000)]
    untested = {"verdict": "inconclusive", "reason": "too early", "value": None, "bound": None}
    untested["expected"] = False
    failed = {"verdict": "fails", "expected": False, "value": 0.02}
    claims = [
        claim_of("test_it", model=name, unit="share", **{"bound": Bound(op=">", value=0.1)} | facts)
        for name, facts in zip(names, [untested, failed, {"value": 0.9}, {"value": 1}], strict=True)
    ]
    claims += [claim_of("test_that_no_model_reaches", model=name, **untested) for name in names]
    record = run_of(claims, [ModelRecord(name=name, source=name) for name in names])
    with opened(browser, write_views(record, tmp_path), java_script_enabled=False) as page:
        cells = [" ".join(cell.split()) for cell in page.locator(".across td").all_text_contents()]
        assert cells.pop() == "at step-20: inconclusive -> fails"
        later = ["holds 90% (+88 points)", "holds 100% (+10 points)"]
        assert cells == ["test_it", "inconclusive", "fails 2%", *later]
        points = [point.bounding_box() for point in page.locator("#across .mark-symbol path").all()]
        assert [p["x"] for p in points] == sorted(p["x"] for p in points)
        assert len(points) == 3
        assert points[0]["y"] > points[1]["y"] > points[2]["y"]
        first_line = "Failed: 1 claim (test_it). Verified: 1 claim holds on 2 models."
        assert first_line in page.inner_text("header")
    assert "| **fails 2%** | holds 90%<br>(+88 points) | holds 100%<br>" in markdown(record)


def test_curves_are_drawn_for_a_model_without_a_baseline(pytester):
    source = (
        "def test_it(circuit_snapshot):\n    assert {'a': [0, 0.5]} == circuit_snapshot(0.1,"
        " over='step', if_recorded=True)"
    )
    assert run(pytester, "--circuit-model=m", source=source).verdicts == {"test_it": "not run"}
    assert "a, step 1: 50%" in (pytester.path / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plots.dots("t", {"a": 0.5}, None), "not measurements of one unit"),
        (lambda: plots.dots("t", {}, None), "not measurements of one unit"),
        (lambda: plots.words("t", ["a", "b"], {"h": [1]}), "do not match its 2 words"),
        (lambda: plots.table("t", [{"wrong": 1}], flag="bad"), 'no column "bad"'),
        (lambda: plots.shown("t", 0.5), "cannot be shown"),
    ],
)
def test_a_figure_that_cannot_be_drawn_is_refused_where_it_is_asked_for(call, message):
    with pytest.raises(CircuitError, match=message):
        call()


@pytest.mark.parametrize(
    ("command", "name", "repeated"),
    [
        (
            "pytest -k 'F1 or F2'",
            "org/m",
            "--circuit-model=org/m@abc --circuit-dtype=bfloat16 -k 'F1 or F2'",
        ),
        (
            "pytest --circuit-model old=org/m --snapshot-update -x --circuit-report=out",
            "old",
            "--circuit-model=old=org/m@abc --circuit-dtype=bfloat16 -x",
        ),
    ],
)
def test_the_command_to_repeat_a_run_pins_what_defaults_chose(command, name, repeated):
    model = ModelRecord(name=name, source="org/m", revision="abc", dtype="bfloat16")
    assert shlex.split(repeat_command(run_of([], [model], command))) == [
        "pytest",
        *shlex.split(repeated),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{", "", "it is damaged"),
        ('"format":1', '"format":2', "in format 2"),
        ('"rows"', '"r"', "attachments.2"),
    ],
)
def test_an_unusable_record_is_refused_with_the_cause(tmp_path, old, new, message):
    (tmp_path / "run.json").write_text(full_of("a").model_dump_json().replace(old, new, 1))
    with pytest.raises(SystemExit, match=message):
        remake_report([str(tmp_path)])
