"""The package in another project: what a wheel holds, and the tutorial as a reader follows it, on
real GPT-2.
"""

import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest
from hatchling.builders.wheel import WheelBuilder
from nbclient import NotebookClient
from support.suite import ROOT, run

import gps_metrics


def blocks_of(page):
    """Each fenced block's language, title and code."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(r'```(\w+)(?: title="(.*?)")?\n(.*?)```', text, re.DOTALL)


def test_the_tutorial_works_as_written(tmp_path):
    def output_of(program, *arguments):
        command = [sys.executable, *(["-m", program] if program != "python" else []), *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    printed = ""
    for language, title, code in blocks_of("tutorial.md"):
        if title == "prints":
            assert output_of("python", "explore.py") == code
        elif title:
            (tmp_path / title).write_text(code)
        elif language == "sh":
            printed += "".join(output_of(*line.split()) for line in code.splitlines())
    assert re.findall(r"holds: (\d+)", printed) == ["1", "2", "3", "1"]
    *_, with_curves, with_circuit = sorted(tmp_path.glob("reports/*/report.html"))
    assert "resid@subject, layer 0" in with_curves.read_text()
    assert "a circuit of 300 edges" in with_circuit.read_text()


def test_the_example_of_surprisal_works_as_written(tmp_path, monkeypatch, capsys):
    for _, title, code in blocks_of("surprisal.md")[:2]:
        (tmp_path / title).write_text(code)
    monkeypatch.chdir(tmp_path)
    runpy.run_path("effect.py")
    assert re.search(r"<Measurement \d\S* bits.*L\d+H\d+", capsys.readouterr().out, re.DOTALL)
    assert (tmp_path / "deer.png").exists()


def test_the_example_of_a_design_works_as_written(tmp_path, monkeypatch, capsys):
    for _, title, code in blocks_of("designs.md"):
        (tmp_path / title).write_text(code)
    monkeypatch.chdir(tmp_path)
    runpy.run_path("design.py")
    assert re.search(r"3 items: .* the interaction .*L5resid", capsys.readouterr().out, re.DOTALL)
    assert (tmp_path / "for_r.csv").read_text().startswith("item,ambiguity,length,value,sentence")
    assert "Means of 3 items" in (tmp_path / "interaction.svg").read_text()


def test_the_example_of_activations_works_as_written(tmp_path, capsys):
    _, title, code = blocks_of("interventions.md")[0]
    (tmp_path / title).write_text(code)
    runpy.run_path(tmp_path / title)
    put_in, steered = map(float, re.findall(r"<Measurement (\S+) logits", capsys.readouterr().out))
    assert put_in < -1 and steered > 1


def test_the_example_of_a_first_look_works_as_written(tmp_path, monkeypatch, capsys):
    _, title, code = blocks_of("looking.md")[0]
    (tmp_path / title).write_text(code)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(title)
    assert "' Anna' 22.0%" in capsys.readouterr().out
    for name in ("lens.svg", "attention.svg", "trace.svg"):
        made, shown = (folder / name for folder in (tmp_path, ROOT / "docs" / "pictures"))
        assert made.read_text().count("aria-label") == shown.read_text().count("aria-label")


def test_the_steering_claim_holds_as_written_in_under_20_lines(pytester):
    _, _, code = blocks_of("steering.md")[0]
    pytester.makepyfile(test_steering=code)
    outcome = run(pytester, "--circuit-model=openai-community/gpt2")
    assert (outcome.exit, list(outcome.verdicts.values())) == (0, ["holds"])
    assert len(code.splitlines()) < 20


def test_the_notebook_runs_and_shows_what_it_is_saved_with(tmp_path, monkeypatch):
    def kinds_shown(notebook):
        cells = (cell for cell in notebook.cells if cell.cell_type == "code")
        return [
            [sorted(each.data) for each in cell.outputs if "data" in each][-1:] for cell in cells
        ]

    notebook = nbformat.read(ROOT / "docs" / "first_look.ipynb", as_version=4)
    as_saved = kinds_shown(notebook)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert kinds_shown(notebook) == as_saved
    (record,) = tmp_path.glob("report/run.json")
    assert [claim["verdict"] for claim in json.loads(record.read_text())["claims"]] == ["holds"]


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_a_wheel_has_every_file_of_the_package_and_the_plugin(tmp_path):
    (built,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    wheel = zipfile.Path(built)
    files = [path for path in (ROOT / "gps_metrics").rglob("*.*") if path.suffix != ".pyc"]
    assert [
        path for path in files if not (wheel / path.relative_to(ROOT).as_posix()).exists()
    ] == []
    package, metadata = sorted(wheel.iterdir(), key=lambda folder: folder.name)
    assert package.name == "gps_metrics"
    assert "gps_metrics.plugin" in (metadata / "entry_points.txt").read_text()


def test_every_public_function_names_its_arguments():
    functions = [getattr(gps_metrics, name) for name in gps_metrics.__all__]
    functions += [gps_metrics.Model.with_edits, gps_metrics.Model.with_engine]
    left_out = [
        f"{function.__name__}({argument})"
        for function in filter(inspect.isfunction, functions)
        for argument in inspect.signature(function).parameters.keys() - {"self"}
        if not re.search(rf"`{argument}`|\n +{argument}:", function.__doc__)
    ]
    assert left_out == []


def test_the_reference_names_every_export():
    page = (ROOT / "docs" / "library.md").read_text()
    assert [name for name in gps_metrics.__all__ if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize(
    ("sweep", "shown"),
    [
        ("{Head(1, 1): 0.4, Head(1, 0): 0.2}", "L1H1: 40%"),
        ("{MlpOut(1): 0.4, MlpOut(0): 0.2}", "mlp, layer 1: 40%"),
        ("{MlpOut(0): Measurement({'a': -1.5}, 'logits')}", "mlp: -1.5"),
        ("{Head(1, 1): 0.4, 'L1H1': 0.5}", "sites have one name"),
        ("{Head(1, 0): None}", "maps names to finite numbers"),
        ("{'by item': {'1': 0.4, '2': 0.2}}", "is a dict. Give a list of numbers"),
    ],
)
def test_a_sweep_is_a_snapshot_as_it_is(pytester, sweep, shown):
    run(
        pytester,
        "--circuit-model=m",
        source=f"def test_it(circuit_snapshot):\n    assert {sweep} == circuit_snapshot(1)",
    )
    assert shown in (pytester.path / "out" / "report.html").read_text()
