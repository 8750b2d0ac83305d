"""The package in another project: what a wheel holds, and the manual as a reader follows it, on
real GPT-2.

A block with a `title` is saved as that file, and one titled "prints" is the output of the block
before it. Other Python runs as in a notebook, but for a `sketch`, which needs what only the reader
has.
"""

import ast
import inspect
import io
import json
import re
import shlex
import zipfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
import transformers.models.gpt2.modeling_gpt2  # noqa: F401  (see support.suite)
from hatchling.builders.wheel import WheelBuilder
from IPython.core.formatters import DisplayFormatter
from support.suite import ROOT, run

import gps_metrics

pytestmark = pytest.mark.filterwarnings("error::gps_metrics.CircuitWarning")

DOCS = ROOT / "docs"
GPT2 = "--circuit-model=openai-community/gpt2"


class Block(NamedTuple):
    language: str
    sketch: str
    title: str
    code: str


def blocks_of(page):
    fence = r'```(\w+)( sketch)?(?: title="(.*?)")?\n(.*?)```'
    return [Block(*found) for found in re.findall(fence, page.read_text(), re.DOTALL)]


def run_command(pytester, line):
    _, *arguments = shlex.split(line, comments=True)
    return run(pytester, *arguments)


def follow(pytester, page, *, with_commands=False):
    """Do what a page says. It gives the variables of its code, and its pytest runs' outcomes."""
    variables, outcomes, printed = {}, [], None
    for language, sketch, title, code in blocks_of(page):
        if title == "prints":
            assert printed == code
        elif title:
            (pytester.path / title).write_text(code)
        elif language == "python" and not sketch:
            with redirect_stdout(io.StringIO()) as output:
                exec(code, variables)
            printed = output.getvalue()
        elif language == "sh" and with_commands:
            outcomes += [run_command(pytester, line) for line in re.findall("(?m)^pytest.*", code)]
    return variables, outcomes


def n_holding(outcome):
    assert outcome.exit == 0, outcome.output
    return list(outcome.verdicts.values()).count("holds")


@pytest.fixture
def reader(pytester):
    """A folder that has the tutorial's file of pairs."""
    pairs = blocks_of(DOCS / "tutorial.md")[0]
    (pytester.path / pairs.title).write_text(pairs.code)
    return pytester


def test_the_readmes_example_runs_alone(pytester):
    _, outcomes = follow(pytester, ROOT / "README.md", with_commands=True)
    assert [n_holding(outcome) for outcome in outcomes] == [1]


def test_the_tutorial_works_as_written(pytester):
    _, outcomes = follow(pytester, DOCS / "tutorial.md", with_commands=True)
    assert [n_holding(outcome) for outcome in outcomes] == [2, 4]
    report = (pytester.path / "out" / "report.html").read_text()
    assert "resid@subject, layer 0" in report
    assert "a circuit of 300 edges" in report


@pytest.mark.parametrize(
    "page",
    ["concepts", "files", "surprisal", "circuits", "routes", "directions", "intervals", "blame"],
)
def test_a_page_works_as_written(reader, page):
    variables, _ = follow(reader, DOCS / f"{page}.md")
    assert variables.keys() & set(gps_metrics.__all__)


def test_the_guides_experiment_is_a_patch_in_part(reader):
    reader.syspathinsert()
    found, _ = follow(reader, DOCS / "extending.md")
    half = found["partial_patch"](found["model"], found["pairs"], "L7H4", fraction=0.5, at="last")
    assert 0.3 < half.value / found["whole"].value < 0.7


def test_the_examples_of_interventions_work_as_written(reader):
    variables, _ = follow(reader, DOCS / "interventions.md")
    assert variables["swapped"] < -1
    assert "L7H4" in map(str, variables["leaders"])


def test_the_page_on_attention_finds_what_it_says(reader):
    variables, _ = follow(reader, DOCS / "attention.md")
    assert variables["through"][variables["patterns"]] < 0.1


def test_the_example_of_a_design_works_as_written(pytester):
    variables, _ = follow(pytester, DOCS / "designs.md")
    assert re.search(r"3 items: .* the interaction ", repr(variables["interaction"]))
    assert Path("for_r.csv").read_text().startswith("item,ambiguity,length,value,sentence")
    assert "Means of 3 items" in Path("interaction.svg").read_text()


def test_a_first_look_draws_the_pictures_that_it_shows(pytester):
    follow(pytester, DOCS / "looking.md")
    for name in ("lens.svg", "attention.svg", "trace.svg"):
        made, shown = (folder / name for folder in (pytester.path, DOCS / "pictures"))
        assert made.read_text().count("aria-label") == shown.read_text().count("aria-label")


def test_the_steering_claim_holds_as_written_in_under_20_lines(pytester):
    follow(pytester, DOCS / "steering.md")
    assert n_holding(run(pytester, GPT2)) == 1
    assert len(Path("test_steering.py").read_text().splitlines()) < 20


def test_the_example_suite_holds_and_introduces_itself(reader):
    for page in ("suites.md", "report.md"):
        follow(reader, DOCS / page)
    assert n_holding(run(reader, GPT2)) == 2
    assert "Three heads carry much of it." in Path("out/report.html").read_text()


def test_every_sketch_calls_the_library_as_it_can_be_called():
    sketches = [each.code for page in DOCS.glob("*.md") for each in blocks_of(page) if each.sketch]
    calls = [
        node
        for code in sketches
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in gps_metrics.__all__
    ]
    assert len(calls) > 10
    for call in calls:
        signature = inspect.signature(getattr(gps_metrics, call.func.id))
        signature.bind(*call.args, **{keyword.arg: keyword.value for keyword in call.keywords})


def test_the_notebook_runs_and_shows_what_it_is_saved_with(pytester):
    """Its cells run in this process, since a kernel and a pytest would each import torch anew."""
    variables, outcomes = {}, []
    for cell in json.loads((DOCS / "first_look.ipynb").read_text())["cells"]:
        if cell["cell_type"] != "code":
            continue
        first, *others = cell["source"]
        if first.startswith("%%writefile"):
            Path(first.split()[1]).write_text("".join(others))
        elif first.startswith("!pytest"):
            outcomes.append(run_command(pytester, first.replace("report=report", "report=out")))
        else:
            *statements, last = map(ast.unparse, ast.parse("".join(cell["source"])).body)
            exec("\n".join(statements), variables)
            shown, _ = DisplayFormatter().format(eval(last, variables))
            assert shown.keys() == cell["outputs"][-1]["data"].keys()
    assert [n_holding(outcome) for outcome in outcomes] == [1]


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    pages = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/*.ipynb", "reports/*.md"]
    pages += ["circuit_tests/README.md", "examples/*/README.md"]
    broken = []
    for page in (page for pattern in pages for page in ROOT.glob(pattern)):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {file}#{anchor}")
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
    page = (DOCS / "library.md").read_text()
    assert [name for name in gps_metrics.__all__ if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize(
    ("sweep", "shown"),
    [
        ("{Head(1, 1): 0.4, Head(1, 0): 0.2}", "L1H1: 40%"),
        ("{MlpOut(1): 0.4, MlpOut(0): 0.2}", "mlp, layer 1: 40%"),
        ("{MlpOut(0): Measurement({'a': -1.5}, 'logits')}", "mlp: -1.5"),
        ("{Head(1, 1): 0.4, 'L1H1': 0.5}", "sites have one name"),
        ("{'a': []}", "maps names to finite numbers"),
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
