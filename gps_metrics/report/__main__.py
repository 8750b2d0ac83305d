"""Make a report from a run.json, or one history from several, without the models."""

import argparse
import shlex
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
from gps_metrics.report.history import history
from gps_metrics.report.wording import labels
from gps_metrics.report.writing import PAGE, RECORD, write_run, write_views
from gps_metrics.verdicts.record import Run


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m gps_metrics.report", description=__doc__)
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a run.json, or its folder"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="where a history goes; a run's own views go beside it",
    )
    parser.add_argument(
        "--figures", action="store_true", help="also write each figure as an SVG file, in figures/"
    )
    options = parser.parse_args(arguments)
    paths = [each / RECORD if each.is_dir() else each for each in options.runs]
    if options.out is None and len(paths) > 1:
        parser.error("several runs make a history, which needs a folder. Add --out=DIR.")
    folder = options.out or paths[0].parent
    try:
        runs = {path: read_json(path, Run) for path in paths}
        if options.out:
            command = [*parser.prog.split(), *map(str, options.runs), f"--out={folder}"]
            run = _write_history(runs, folder, shlex.join(command))
        else:
            write_views(run := runs[paths[0]], folder)
        print(folder / PAGE)
        if options.figures:
            _write_figures(run, folder / "figures")
    except CircuitError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{folder}: {error.strerror}. Give a folder that can be written, with --out=DIR.")


def _write_history(runs: dict[Path, Run], folder: Path, command: str) -> Run:
    if (folder / RECORD).exists() and not read_json(folder / RECORD, Run).provenance.history:
        raise CircuitError(
            f"{folder}: it has a run's own record, which a history would overwrite. Choose another"
            " --out."
        )
    joined = history(runs, command)
    write_run(joined, folder)
    for line in map(labels.printable, joined.warnings):
        print(f"warning: {line}", file=sys.stderr)
    return joined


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
