"""A result outside a report: as a plot, in a notebook and as a data frame."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gps_metrics.data.errors import CircuitError, CircuitWarning
from gps_metrics.data.inputs.tables.table import label_of
from gps_metrics.data.results.sample import Sample
from gps_metrics.figures.drawing import draw
from gps_metrics.figures.kinds import Figure


@dataclass(frozen=True)
class Plot:
    """A drawn figure. Jupyter shows it, and `save` writes it."""

    title: str
    svg: str = field(repr=False)

    @classmethod
    def of(cls, figure: Figure) -> "Plot":
        """The `figure`, drawn."""
        return cls(figure.heading, draw(figure))

    def save(self, path: str | Path) -> None:
        """Write it as SVG, PNG or PDF, by the `path`'s ending."""
        import vl_convert  # pytest loads this module in every project

        path = Path(path).expanduser()
        converters: dict[str, Callable[[str], bytes]] = {
            ".svg": str.encode,
            ".png": lambda svg: vl_convert.svg_to_png(svg, scale=3),
            ".pdf": vl_convert.svg_to_pdf,
        }
        if path.suffix.lower() not in converters:
            raise CircuitError(
                f"{path}: a plot is not saved like that. End it in .svg, .png or .pdf."
            )
        try:
            path.write_bytes(converters[path.suffix.lower()](self.svg))
        except OSError as error:
            raise CircuitError(f"{path}: {error.strerror}. Check the path.") from None

    def _repr_svg_(self) -> str:
        return self.svg


class HasFigure:
    """A result that gives its own chart or table, which `claim.show` puts in the report."""

    def _figure(self) -> Figure:
        raise NotImplementedError


class Plottable(HasFigure):
    """One whose figure is a chart. A notebook shows that, unless the result has a text for it."""

    def plot(self) -> Plot:
        """Its figure, which a notebook shows and `.save(path)` writes."""
        return Plot.of(self._figure())

    def _repr_html_(self) -> str | None:
        return None

    def _repr_svg_(self) -> str | None:
        return None if self._repr_html_() else self.plot().svg


def data_frame(rows: Any) -> Any:
    """A pandas data frame of the rows."""
    import pandas as pd  # pytest loads this module in every project

    return pd.DataFrame(rows)


def frame_of_items(results: Iterable[tuple[str, Mapping[str, Any]]], sample: Sample) -> Any:
    """A row for each item's name and results: the item, its factors, those, and the user's columns.

    A user's column whose name is taken gets "_input" after it.
    """
    rows, theirs = [], []
    for name, result in results:
        cell = sample.cells.get(name)
        levels = dict(cell.levels) if cell else {}
        levels = {f"{f}_input" if f in ("item", *result) else f: x for f, x in levels.items()}
        rows.append({"item": cell.item if cell else name, **levels, **result})
        theirs.append(sample.columns_of(name))
    taken = {column for row in rows for column in row}
    for column in dict.fromkeys(column for columns in theirs for column in columns):
        cells = [columns.get(column) for columns in theirs]
        heading = column
        if column in taken:
            if list(map(label_of, cells)) == [label_of(row.get(column)) for row in rows]:
                continue
            heading = f"{column}_input"
        if column == "item" and not sample.cells:
            message = (
                'The column "item" of this frame names the rows, and your own is "item_input". Pass'
                ' item="item" and factors= to load_pairs, and it holds yours.'
            )
            warnings.warn(message, CircuitWarning, stacklevel=3)
        for row, cell_of_theirs in zip(rows, cells, strict=True):
            row.setdefault(heading, cell_of_theirs)
    return data_frame(rows)
