"""Make report.html and summary.md from a run.json, without the model."""

import argparse
import sys
from pathlib import Path

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.files import read_json, write_whole
from gps_metrics.data.model_names import slug
from gps_metrics.figures.drawing import draw
from gps_metrics.report.gallery import (
    by_file_name,
    figures,
    figures_across_models,
    figures_of_changes,
)
from gps_metrics.report.wording import labels
from gps_metrics.report.writing import write_views
from gps_metrics.verdicts.record import Run


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m gps_metrics.report", description=__doc__)
    parser.add_argument(
        "record", type=Path, help="a run.json, or its folder; the files are written beside it"
    )
    parser.add_argument(
        "--figures", action="store_true", help="also write each figure as an SVG file, in figures/"
    )
    options = parser.parse_args(arguments)
    path = options.record / "run.json" if options.record.is_dir() else options.record
    try:
        run = read_json(path, Run)
        print(write_views(run, path.parent))
        if options.figures:
            _write_figures(run, path.parent / "figures")
    except CircuitError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{path.parent}: {error.strerror}. Copy run.json to a folder that can be written.")


def _write_figures(run: Run, folder: Path) -> None:
    """With several models, each has a folder, and the figures across them stand beside those."""
    in_folder = {folder: figures_across_models(run)}
    for model, claims in labels.by_model(run):
        subfolder = slug(model.name) if model and len(run.provenance.models) > 1 else ""
        drawn = in_folder.setdefault(folder / subfolder, [])
        drawn += [figure for _, figure in figures(model, claims)]
        drawn += figures_of_changes(model, claims)
    for its_folder, drawn in in_folder.items():
        for number, (name, figure) in enumerate(by_file_name(drawn).items(), start=1):
            write_whole(path := its_folder / f"{number:02}-{name}.svg", draw(figure) + "\n")
            print(path)


if __name__ == "__main__":
    main()
