"""The `claim` fixture: a comparison that leaves a record."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, SupportsFloat

import pytest

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.measurement import Count, Measurement
from gps_metrics.data.record import Bound, ClaimRecord
from gps_metrics.plugin import plots
from gps_metrics.plugin.plots import finite

_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
_APPROX: Any = type(pytest.approx(0.0))


class NotRun(pytest.skip.Exception):  # type: ignore[name-defined]
    """The plugin's own reasons to leave a claim out. Any other skip leaves it inconclusive."""


class Claim:
    """`assert claim(measured) >= bound`. Value, interval and bound are recorded whether it holds or not."""

    def __init__(self, record: ClaimRecord, order: int) -> None:
        self._record, self._order = record, order
        self._stated = False
        self._met: bool | None = None
        self._new_snapshot: str | None = None

    def __call__(
        self,
        measured: Measurement | Count | SupportsFloat,
        *,
        published: float | None = None,
        unit: str | None = None,
    ) -> "Claimed":
        """`published` is shown beside the value. `unit="share"` prints a plain number as a percentage."""
        if self._stated:
            raise CircuitError("This test calls claim() twice, and a test is one claim. Split it in two tests.")
        self._stated, record = True, self._record
        if isinstance(measured, Measurement | Count):
            record.value = finite(measured.value)
            record.by_item = {str(item): finite(value) for item, value in measured.by_item.items()}
            record.unit = "count"
        elif isinstance(measured, SupportsFloat):
            record.value = finite(measured)
        else:
            raise CircuitError(f"claim() got a {type(measured).__name__}. Pass a measurement or a number.")
        if isinstance(measured, Measurement):
            record.unit, record.method = measured.unit, measured.method
            record.interval = None if record.value is None else measured.interval
            record.weights, record.divisor = plots.weights_of(measured), measured._divisor
        record.unit = unit or record.unit
        record.published = None if published is None else finite(published)
        return Claimed(self, "value")

    def explain(self, text: str) -> None:
        """Add a line to the record, shown if the claim fails."""
        self._record.details.append(str(text))

    def name_items(self, names: Mapping[Any, str]) -> None:
        """Have reports show items as `{id: name}` says. Ids still pair measurements, and match the baseline."""
        self._record.item_names |= {str(item): str(name) for item, name in names.items()}

    def attach(
        self, title: str, rows: Iterable[Mapping[str, Any]], *, caption: str = "", flag: str | None = None
    ) -> None:
        """Add a table to the report. Rows with something in the column `flag` are marked, and come first."""
        self._record.attachments.append(plots.table(title, rows, caption, flag))

    def plot(self, title: str, rows: plots.Rows, *, axis: str | None = None, caption: str = "") -> None:
        """Add rows of dots to the report's figure of that title, which several claims may share.

        A measurement gives a dot for each item, and a list of measurements a dot for each. If a row is this
        claim's own measurement, its bound is drawn on that row.
        """
        self._record.attachments.append(plots.dots(title, rows, axis, caption))

    def plot_words(
        self, title: str, words: Sequence[str], shares: Mapping[Any, Sequence[SupportsFloat]], *, caption: str = ""
    ) -> None:
        """Draw a share for each word, such as a head's attention, under each name."""
        self._record.attachments.append(plots.words(title, words, shares, caption))

    def _require_first(self) -> None:
        if self._met is not None or self._new_snapshot:
            raise CircuitError("This test makes two comparisons, and a claim is one. Split it in two tests.")

    def _compare(self, of: Any, op: Any, limit: Any) -> bool:
        self._require_first()
        record = self._record
        limit = limit.value if isinstance(limit, Count) else limit
        tolerance = None
        if isinstance(limit, _APPROX) and op in ("==", "!="):
            limit, tolerance = limit.expected, finite(limit.tolerance)
        if not isinstance(limit, SupportsFloat):
            raise CircuitError(f"A claim is compared with {limit!r}. Use a number or a measurement.")
        subject = record.value
        if subject is not None and of in ("low", "high"):
            if record.interval is None:
                raise Inconclusive("The claim is about an interval, which needs two items or more.")
            subject = record.interval[of == "high"]
        elif subject is not None and of == "abs":
            subject = abs(subject)
        record.bound = Bound(op=op, value=finite(limit), of=of, tolerance=tolerance)
        limit = record.bound.value
        if limit is not None and tolerance is not None:
            limit = pytest.approx(limit, abs=tolerance)
        self._met = subject is not None and limit is not None and _OPERATORS[op](subject, limit)
        return self._met


class Claimed:
    """Compare this with the bound: as it is, under `abs()`, or by `.low` or `.high` of its interval."""

    def __init__(self, claim: Claim, of: Literal["value", "abs", "low", "high"]) -> None:
        self._claim, self._of = claim, of

    @property
    def low(self) -> "Claimed":
        return Claimed(self._claim, "low")

    @property
    def high(self) -> "Claimed":
        return Claimed(self._claim, "high")

    def __abs__(self) -> "Claimed":
        if self._of in ("low", "high"):
            raise CircuitError("abs() of an interval's end is not supported. Compare .low or .high itself.")
        return Claimed(self._claim, "abs")

    def __lt__(self, limit: SupportsFloat) -> bool:
        return self._claim._compare(self._of, "<", limit)

    def __le__(self, limit: SupportsFloat) -> bool:
        return self._claim._compare(self._of, "<=", limit)

    def __eq__(self, limit: object) -> bool:
        return self._claim._compare(self._of, "==", limit)

    def __ne__(self, limit: object) -> bool:
        return self._claim._compare(self._of, "!=", limit)

    def __ge__(self, limit: SupportsFloat) -> bool:
        return self._claim._compare(self._of, ">=", limit)

    def __gt__(self, limit: SupportsFloat) -> bool:
        return self._claim._compare(self._of, ">", limit)

    def __repr__(self) -> str:
        return f"claim({self._claim._record.value})"
