"""A result has one figure, wherever it is drawn."""

import re
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from report_records import claim_of, run_of

from gps_metrics import (
    Circuit,
    CircuitError,
    Direction,
    Head,
    Measurement,
    Neuron,
    ResidPost,
    Sweep,
)
from gps_metrics.data.results.circuits import CircuitChange
from gps_metrics.data.results.looks import AttentionPattern
from gps_metrics.data.results.views import Plottable
from gps_metrics.figures.kinds import Bar, Bars, Figure
from gps_metrics.figures.text import at_most, listed
from gps_metrics.plugin import plots
from gps_metrics.report.page import page
from gps_metrics.report.wording.drift import chosen_heads
from gps_metrics.report.wording.numbers import what_is_measured
from gps_metrics.verdicts.record import Attachment, ModelRecord, Run
from gps_metrics.verdicts.snapshot import Snapshot, as_series


def sweep_of(sites):
    return Sweep(
        (site, Measurement({"a": n / 100, "b": n / 50}, "share")) for n, site in enumerate(sites)
    )


def marks_in(markup):
    """What each mark says, and its shape."""
    return re.findall(r'<path aria-label="([^"]+)"[^>]* d="([^"]+)"', markup)


def page_with(attachment):
    """By way of the record's JSON."""
    run = run_of([claim_of(attachments=[attachment])])
    return page(Run.model_validate_json(run.model_dump_json()))


@dataclass
class NewKindOfResult(Plottable):
    size: float

    def _figure(self):
        return Figure("Size", Bars(unit="bits", bars=[Bar(name="it", value=self.size)]))


HEADS = [Head(layer, head) for layer in (4, 5) for head in range(3)]


@pytest.mark.parametrize(
    ("result", "kind", "mark"),
    [
        (sweep_of(HEADS), "heatmap", "L5H1: 6%"),
        (sweep_of(map(ResidPost, range(6))), "curves", "resid, layer 4: 6%"),
        (sweep_of([HEADS[1], HEADS[4]]), "dots", "b: 2% (L5H1)"),
        (sweep_of(Neuron(0, 2 * n) for n in range(40)), "dots", "a: 39% (L0N78)"),
        (AttentionPattern("L0H0", ["a", " b"], np.eye(2)), "heatmap", "b, b: 100%"),
        (Circuit(["L1H2", "L0mlp"]), "heatmap", "L1H2"),
        (Circuit(["L4mlp@subject", "L4mlp@last"]), "heatmap", "L4mlp@last"),
        (NewKindOfResult(3), "bars", "it: 3"),
    ],
)
def test_the_report_draws_what_plot_does(result, kind, mark):
    shown, plotted = plots.shown("Title", result), marks_in(result.plot().svg)
    assert (shown.kind, mark in dict(plotted)) == (kind, True)
    assert marks_in(page_with(shown)) == plotted


def test_a_node_has_a_square_at_each_of_its_positions():
    circuit = Circuit(["L4mlp@subject", "L4mlp@last", "L4mlp", "L4H2@last", "L1H0@-2"])
    grid = circuit._figure().content
    assert {
        cell.label: (grid.rows[cell.row], grid.columns[cell.column]) for cell in grid.cells
    } == {
        "L1H0@-2": ("L1@-2", "0"),
        "L4H2@last": ("L4@last", "2"),
        "L4mlp@last": ("L4@last", "MLP"),
        "L4mlp@subject": ("L4@subject", "MLP"),
        "L4mlp": ("L4", "MLP"),
    }


def test_numbered_positions_are_drawn_in_the_order_of_the_prompt():
    circuit = Circuit([f"L0mlp@{at}" for at in (-1, -2, 10, 2)] + ["L1mlp"])
    assert circuit._figure().content.rows == ["L1", "L0@2", "L0@10", "L0@-2", "L0@-1"]


def test_a_node_that_moved_is_lost_at_one_position_and_gained_at_the_other():
    change = CircuitChange(Circuit(["L4mlp@subject"]), Circuit(["L4mlp@last"]))
    grid = change.figure("").content
    fates = {grid.rows[cell.row]: cell.category for cell in grid.cells}
    assert fates == {"L4@subject": "lost", "L4@last": "gained"}


def test_every_row_of_a_large_circuit_at_positions_shows_its_name():
    rows = [f"L{layer}@{at}" for layer in range(30) for at in ("subject", "disambiguating", "last")]
    svg = Circuit([row.replace("@", "mlp@") for row in rows]).plot().svg
    assert set(rows) <= set(re.findall(r'opacity="1">([^<]+)</text>', svg))


def test_a_snapshot_of_heads_is_the_same_grid():
    swept = sweep_of(HEADS)
    series = {name: list(map(float, row)) for name, row in as_series(swept).items()}
    data = Snapshot(series=series, baseline=None, tolerance=0).model_dump()
    drawn = page_with(Attachment(title="Title", kind="snapshot", data=data))
    assert marks_in(drawn) == marks_in(swept.plot().svg) != []


def test_a_sweep_of_two_units_is_not_drawn_on_one_axis():
    mixed = Sweep({HEADS[0]: Measurement({"a": 1}, "share"), HEADS[1]: Measurement({"a": 1})})
    with pytest.raises(CircuitError, match="in 2 units"):
        mixed.plot()


def test_only_heads_count_as_chosen_heads():
    choices = {"a": [{"site": "L0H1@last"}, {"site": "L0H0q"}], "b": {"site": "a word"}}
    grid = Snapshot(series={"L0": [0, 1]}, baseline=None, tolerance=0)
    assert chosen_heads(ModelRecord(name="", source="", choices=choices), grid) == [Head(0, 1)]


def test_a_long_list_says_how_many_it_leaves_out():
    assert [listed("abc", most) for most in (2, 3)] == ["a, b and 1 more", "a, b, c"]
    assert at_most("abc", 1, "nodes") == ["a", "and 2 more nodes"]


def test_only_drawing_imports_what_draws():
    code = (
        "import sys, gps_metrics.plugin, gps_metrics.report.page; from gps_metrics import Sweep;"
        " print(*{'altair', 'vl_convert', 'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


@pytest.mark.parametrize("n_layers", [1, 3])
def test_a_sweep_with_a_nan_is_not_drawn(n_layers):
    swept = sweep_of(Head(layer, head) for layer in range(n_layers) for head in range(3))
    swept[Head(0, 1)] = Measurement({"a": float("nan")}, "share")
    with pytest.raises(CircuitError, match="L0H1 is NaN"):
        plots.shown("Heads", swept)


def test_directions_in_different_heads_make_no_curve():
    sites = [Direction(Head(layer, layer + 1), [1, 0], "d") for layer in range(6)]
    assert [row.label for row in sweep_of(sites)._figure().content.rows] == list(map(str, sites))


def test_one_value_for_each_layer_is_not_called_a_heads():
    snapshot = Snapshot(
        series={"L0": [0.3], "L1": [0.3]}, baseline={"L0": [0.1], "L1": [0.3]}, tolerance=0.01
    )
    assert snapshot.name_of(snapshot.worst_departure()) == "L0"


def test_a_snapshot_with_other_series_is_not_said_to_measure_a_change():
    snapshot = Snapshot(series={"a": [0, 1], "b": [0, 1]}, baseline={"a": [0, 2]}, tolerance=0.01)
    attached = Attachment(title="", kind="snapshot", data=snapshot.model_dump())
    assert "not those of the baseline" in what_is_measured(claim_of(attachments=[attached]))
