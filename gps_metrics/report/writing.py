"""A run's record and its views, as files."""

from pathlib import Path

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.files import write_whole
from gps_metrics.report.markdown import markdown
from gps_metrics.report.metrics import metrics_csv
from gps_metrics.verdicts.record import Run

RECORD, SUMMARY, METRICS, PAGE = "run.json", "summary.md", "metrics.csv", "report.html"
VIEWS = (SUMMARY, METRICS, PAGE)
FILES = (RECORD, *VIEWS)
# What each file has had in it in every release.
_SIGNS = {
    RECORD: (b'"provenance"', b'"claims"'),
    SUMMARY: (b"## Provenance", b"To repeat the run:"),
    METRICS: (b"model,step,claim,",),
    PAGE: (b"<h2>Provenance</h2>", b"<h3>To repeat the run</h3>"),
}


def require_own_files(folder: Path, names: tuple[str, ...] = FILES) -> None:
    """Raise if writing a run there would overwrite a file that no run wrote."""
    for name in names:
        content = (folder / name).read_bytes() if (folder / name).exists() else b""
        if content.strip() and not all(sign in content for sign in _SIGNS[name]):
            raise CircuitError(
                f"{folder / name}: it is not a report of circuit claims, and would be overwritten. "
                "Choose another folder, or move that file."
            )


def write_so_far(run: Run, folder: Path) -> None:
    """Write all but the page, which is slow to make."""
    require_own_files(folder, (RECORD, SUMMARY, METRICS))
    write_whole(folder / RECORD, run.model_dump_json(indent=1) + "\n")
    write_whole(folder / SUMMARY, markdown(run))
    write_whole(folder / METRICS, metrics_csv(run))


def write_run(run: Run, folder: Path) -> None:
    """Write the views and then `run.json`. If that fails, no view is left without its record."""
    require_own_files(folder)
    try:
        write_views(run, folder)
        write_whole(folder / RECORD, run.model_dump_json(indent=1) + "\n")
    except OSError:
        for view in VIEWS:
            (folder / view).unlink(missing_ok=True)
        raise


def write_views(run: Run, folder: Path) -> Path:
    """Write the `VIEWS`, and give the page's path."""
    from gps_metrics.report.page import page  # pytest loads this module in every project

    require_own_files(folder, VIEWS)
    write_whole(folder / SUMMARY, markdown(run))
    write_whole(folder / METRICS, metrics_csv(run))
    write_whole(folder / PAGE, page(run))
    return folder / PAGE
