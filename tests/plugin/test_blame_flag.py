"""--circuit-blame, and a snapshot's interval, in a suite that knows nothing of them."""

import json
import re
import shutil

import pytest
import torch
from support.browser import opened
from support.remote_worker import remote_worker
from support.suite import run
from support.tiny import tiny_module, word_tokenizer

SUITE = '''
from functools import cache

MANY = [Pair(f"w{n} w4 w5", f"w{n + 15} w4 w5", " w1", " w2") for n in range(6, 18)]

@pytest.fixture(scope="session")
def size_of(circuit_model, tmp_path_factory):
    """As the study's sweeps are: cached, for the whole session."""
    @cache
    def measure(site):
        rows = activations(circuit_model, MANY, site, at="last")[site]
        return Measurement({pair.clean: float(row.norm()) for pair, row in zip(MANY, rows)})
    return measure

@pytest.mark.parametrize("site", ["L2H1", "L0H0"])
def test_size(size_of, site, claim, circuit_gate, tmp_path):
    if size_of("L2H1") < 0.001:
        circuit_gate("closed")
    assert claim(size_of(site)) >= 1

def test_grid(size_of, circuit_snapshot):
    grid = {f"L{layer}": [size_of(f"L{layer}H{head}") for head in range(4)] for layer in range(3)}
    assert grid == circuit_snapshot(tolerance=0.3)
'''
HELD = ("--circuit-model=./new", "--circuit-baseline=old")


def save(folder, damage=None):
    module = tiny_module("llama", num_key_value_heads=4)
    generator = torch.Generator().manual_seed(1)
    for weight in module.parameters() if damage is not None else ():
        weight.data += 0.0005 * torch.randn(weight.shape, generator=generator)
    if damage is not None:
        module.model.layers[2].self_attn.v_proj.weight.data[12:24] *= damage
    module.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    save(folder / "old")
    save(folder / "new", damage=0.05)
    return folder


@pytest.fixture
def unrecorded(pytester, versions):
    shutil.copytree(versions, pytester.path, dirs_exist_ok=True)
    return pytester


@pytest.fixture
def project(pytester, unrecorded):
    assert run(pytester, "--circuit-model=./old", "--snapshot-update", source=SUITE).exit == 0
    return pytester


def test_the_flag_names_the_head_and_changes_no_verdict(project, browser):
    plain, blamed = run(project, *HELD), run(project, *HELD, "--circuit-blame")
    assert re.search("--circuit-baseline=old .*--circuit-blame\n", plain.output)
    assert "--circuit-blame" not in blamed.output
    before = blamed.output.partition("circuit claims")[0]
    assert "test_size[L2H1], test_grid, in at most 96 runs" in before
    for claim in ("test_size[L2H1]", "test_grid, L2H1"):
        assert f"{claim}: Old weights in L2H1 undo 100% of this change" in blamed.output

    found = {name: claim.pop("blame", None) for name, claim in blamed.claims.items()}
    assert (blamed.exit, blamed.claims) == (1, plain.claims)
    assert "= 2 failed, 1 passed in" in blamed.output
    assert found["test_size[L0H0]"] is None
    assert found["test_grid"]["runs"] <= 48
    assert "Old weights in L2H1" in (project.path / "out" / "summary.md").read_text()
    with opened(browser, project.path / "out" / "report.html") as page:
        assert "Old weights in L2H1 undo 100%" in page.inner_text("header")
        assert page.locator(
            'figure path[aria-label^="L2H1: 99"], [aria-label^="L2H1: 100"]'
        ).count()


def test_it_also_runs_on_a_worker(project):
    with remote_worker(project.path) as remote:
        outcome = run(project, *HELD, "--circuit-blame", "-d", remote, "-kL2H1")
    assert "in at most 144 more runs" in outcome.output
    assert outcome.claims["test_size[L2H1]"]["blame"]["outcome"] == "located"


def test_results_that_outlive_the_fixtures_name_no_culprit(project):
    suite = project.path / "test_claims.py"
    text = suite.read_text().replace("    return measure", "    return KEPT.setdefault(0, measure)")
    suite.write_text(text + "\nKEPT = {}\n")
    blamed = run(project, *HELD, "--circuit-blame").claims["test_size[L2H1]"]["blame"]
    assert (blamed["outcome"], blamed["shares"]) == (None, [])
    assert "No culprit is named" in blamed["summary"]


SKIPS = """
import pytest

def pytest_circuit_load_model(device):
    if device == "cpu":
        pytest.skip("it needs a GPU")
"""


def test_old_weights_that_cannot_be_had_leave_the_run_as_it_is(project):
    faults = {
        "no longer those of the baseline": lambda: save(project.path / "old", damage=1),
        "no such folder": lambda: shutil.rmtree(project.path / "old"),
        "a GPU": lambda: project.makeconftest(SKIPS),
    }
    for fault, cause in faults.items():
        cause()
        outcome = run(project, *HELD, "--circuit-blame", "-ksize")
        assert re.search(f"note: --circuit-blame stopped.*{fault}", outcome.output)
        assert (outcome.exit, "Old weights" in outcome.output) == (1, False)


@pytest.mark.filterwarnings("ignore:.*bfloat16 can change")
def test_a_baseline_in_another_dtype_is_known_by_its_weights_also_after_a_first_failure(unrecorded):
    update = "--circuit-model=./old", "--snapshot-update", "--circuit-dtype=bfloat16"
    run(unrecorded, *update, "-ksize", source=SUITE)
    assert "Old weights in L2H1 undo" in run(unrecorded, *HELD, "--circuit-blame", "-x").output


CLEANS_UP = """
def test_halved(circuit_model, size_of, claim):
    weight = circuit_model.module.model.layers[2].input_layernorm.weight.data.mul_(0.5)
    assert claim(size_of("L2H1")) >= 0.001
    weight.mul_(2)
"""


def test_a_test_goes_on_after_its_claim_and_so_cleans_up(unrecorded):
    only = ("-k", "halved")
    run(unrecorded, "--circuit-model=./old", "--snapshot-update", *only, source=SUITE + CLEANS_UP)
    outcome = run(unrecorded, *HELD, "--circuit-blame", *only)
    assert (outcome.exit, "test_halved: Old weights in L2H1 undo 100%" in outcome.output) == (
        0,
        True,
    )


WRITES = """
import logging, shutil
LOG = logging.getLogger("results")
LOG.handlers = [logging.FileHandler("logged.txt", "w")]

def test_writer(size_of, claim, pytestconfig, tmp_path_factory):
    import pathlib, torch
    size = size_of("L2H1")
    pathlib.Path("size.txt").write_text(str(size.value))
    pathlib.Path(f"at-{size.value}.txt").touch()
    with open("log.txt", "a") as log:
        print(size.value, file=log)
    LOG.warning(size.value)
    shutil.rmtree("anew", ignore_errors=True)
    pathlib.Path("anew").mkdir()
    pathlib.Path("anew/size.txt").write_text(str(size.value))
    torch.save(size.value, "size.pt")
    assert claim(size) >= 1
"""


def test_it_leaves_the_files_that_tests_write_as_the_run_wrote_them(unrecorded):
    def written():
        texts = {file: file.read_text() for file in unrecorded.path.rglob("*.txt")}
        for file in texts:
            file.unlink()
        return texts, torch.load(unrecorded.path / "size.pt")

    run(unrecorded, "--circuit-model=./old", "--snapshot-update", "-kwriter", source=SUITE + WRITES)
    written()
    run(unrecorded, *HELD, "-kwriter")
    without_blame = written()
    assert "Old weights in L2H1" in run(unrecorded, *HELD, "--circuit-blame", "-kwriter").output
    assert written() == without_blame


def test_it_says_why_it_does_not_run(project):
    for flags, exit_code, message in [
        (["--circuit-model=./old"], 0, "did not run, since no value or snapshot differs"),
        (["--circuit-model=./new"], 1, "did not run, since the model has no baseline"),
        (["--circuit-model=./old", "--snapshot-update"], 4, "neither an update nor a null run"),
        ([*HELD, "--circuit-blame-runs=3"], 4, "a whole number from 10 up"),
    ]:
        outcome = run(project, *flags, "--circuit-blame")
        assert (outcome.exit, message in outcome.output) == (exit_code, True), message


def snapshot_of(outcome):
    return outcome.claims["test_grid"]["attachments"][0]["data"]


def test_a_snapshots_worst_cell_has_the_paired_interval_that_a_claim_on_it_has(project):
    suite = project.path / "test_claims.py"
    suite.write_text(suite.read_text().replace("range(6, 18)", "reversed(range(6, 18))"))
    outcome = run(project, *HELD)
    of_claim = outcome.claims["test_size[L2H1]"]["change"]["interval"]
    assert snapshot_of(outcome)["worst_interval"] == pytest.approx(of_claim, abs=1e-5)
    assert "so beyond noise)" in outcome.output


def test_there_is_no_interval_without_the_same_items_on_record(project):
    suite, (file,) = project.path / "test_claims.py", project.path.glob("baselines/*/*/*/*.json")
    source = suite.read_text()
    suite.write_text(source.replace("range(6, 18)", "range(10, 22)"))
    of_other_items = run(project, *HELD, "-kgrid")
    suite.write_text(source)
    file.write_text(json.dumps({"format": 1, "series": json.loads(file.read_text())["series"]}))
    for outcome in (of_other_items, run(project, *HELD, "-kgrid")):
        assert outcome.verdicts == {"test_grid": "fails"}
        assert "worst_interval" not in snapshot_of(outcome)


def test_the_page_says_where_each_claim_first_changes_verdict(project):
    save(project.path / "middle", damage=0.95)
    run(project, *(f"--circuit-model=./{name}" for name in ("old", "middle", "new")), "-k", "size")
    for view in ("report.html", "summary.md"):
        text = (project.path / "out" / view).read_text()
        assert (text.count("at new: holds -"), "at middle:" in text) == (1, False)
