"""Are the curves and the heads as the baseline has them?

On a recorded sample these need no gate, so that they can say what moved in a model that now fails
it. A model's first run has no baseline yet, and only draws them.
"""

import pytest

from fixtures.introduction import ATTENTION_HEADS, RESIDUAL_STREAM

TITLES = {
    "restore": "Restore: garden path patched into twin",
    "break": "Break: twin patched into garden path",
}
CURVES = (
    "Each line is one position in the prompt, patched at one layer at a time. Where a line is high,"
    " that position holds the reading at that layer."
)
GRID = (
    "Each square is one head of the band, patched alone. Blue brings the verb reading back, and red"
    " works against it."
)


@RESIDUAL_STREAM
@pytest.mark.finding("curves")
@pytest.mark.parametrize(
    ("split", "direction"), [("dev", "restore"), ("dev", "break"), ("holdout", "restore")]
)
def test_the_curves_are_as_on_record(curves, split, direction, circuit_snapshot):
    """Every layer's effect is within tolerance of the baseline ({split}, {direction})."""
    title = f"{TITLES[direction]} ({split})"
    on_record = circuit_snapshot(tolerance=0.03, if_recorded=True, title=title, caption=CURVES)
    assert curves(split, direction) == on_record


@ATTENTION_HEADS
@pytest.mark.finding("head-grid")
@pytest.mark.usefixtures("top_heads")  # for the report to mark
def test_the_head_grid_is_as_on_record(head_sweep, band, circuit_snapshot):
    """Every head's effect is within tolerance of the baseline (dev)."""
    grid = {
        f"L{layer}": [share for head, share in head_sweep.items() if head.layer == layer]
        for layer in band
    }
    title = "Each head alone, restored at the quoted word (dev)"
    assert grid == circuit_snapshot(tolerance=0.02, if_recorded=True, title=title, caption=GRID)
