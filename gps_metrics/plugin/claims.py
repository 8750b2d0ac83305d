"""The `claim` fixture: a comparison that leaves a record."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

import pytest

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.results.matching import digest
from gps_metrics.data.results.measurement import Count, Measurement
from gps_metrics.plugin import bounds, plots
from gps_metrics.verdicts.figures import finite, weights_of
from gps_metrics.verdicts.judging import meets_bound
from gps_metrics.verdicts.record import Bound, ClaimRecord, Subject

_APPROX: Any = type(pytest.approx(0.0))


@dataclass
class ClaimState:
    """What a test has stated so far. Its fixtures fill it in, and the plugin judges it."""

    record: ClaimRecord
    order: int = 0
    is_stated: bool = False
    # The text of a snapshot that an update is to write.
    new_snapshot: str | None = None
    # It runs for --circuit-blame, only for what it has `measured`. Any comparison is then true, so
    # that the test goes on to its end, and cleans up.
    is_rerun: bool = False
    measured: Any = None

    @property
    def has_compared(self) -> bool:
        return bool(self.record.bound or self.new_snapshot)

    def require_first_comparison(self) -> None:
        if self.has_compared:
            raise CircuitError(
                "This test makes two comparisons, and a claim is one. Split it in two tests."
            )


class Claim:
    """`assert claim(measured) >= bound`.

    Value, interval and bound are recorded whether it holds or not.
    """

    def __init__(self, state: ClaimState) -> None:
        self._state, self._record = state, state.record

    def __call__(
        self,
        measured: Measurement | Count | SupportsFloat,
        *,
        published: float | None = None,
        unit: str | None = None,
        in_sample: bool = False,
    ) -> "Claimed":
        """`published` is shown beside the value.

        `unit` is a plain number's, such as "logits" or "layers"; "share" prints it as a percentage.
        `in_sample` allows a circuit or a direction to be tested on pairs that it was chosen on, and
        every view of the claim then says so.
        """
        if self._state.is_stated:
            raise CircuitError(
                "This test calls claim() twice, and a test is one claim. Split it in two tests."
            )
        if not isinstance(measured, Count | SupportsFloat):
            raise CircuitError(
                f"claim() got a {type(measured).__name__}. Pass a measurement or a number."
            )
        if isinstance(measured, Count) and unit == "share":
            raise CircuitError('unit="share" does not turn a count into one. Claim count.share.')
        bounds.require_items(measured)
        if not in_sample:
            bounds.require_holdout(measured)
        self._state.is_stated, record = True, self._record
        record.in_sample = bool(in_sample)
        _record_value(self._state, measured)
        record.unit = "count" if isinstance(measured, Count) else unit or record.unit
        record.published = None if published is None else finite(published)
        return Claimed(self._state, "value", measured)

    def disclose(self, text: str) -> None:
        """Put a sentence on the report's first screen, such as how many items were left out."""
        self._record.disclosures.append(str(text))

    def explain(self, text: str) -> None:
        """Add a line to the record, shown if the claim fails."""
        self._record.details.append(str(text))

    def name_items(self, names: Mapping[Any, str]) -> None:
        """Have reports show items as `{id: name}` says.

        Ids still pair measurements, and match the baseline.
        """
        self._record.item_names |= {str(item): str(name) for item, name in names.items()}

    def attach(
        self,
        title: str,
        rows: Iterable[Mapping[str, Any]],
        *,
        caption: str = "",
        flag: str | None = None,
    ) -> None:
        """Add a table to the report.

        Rows with something in the column `flag` are marked, and come first.
        """
        self._record.attachments.append(plots.table(title, rows, caption, flag))

    def plot(
        self, title: str, rows: plots.Rows, *, axis: str | None = None, caption: str = ""
    ) -> None:
        """Add rows of dots to the report's figure of that title, which several claims may share.

        A measurement gives a dot for each item, and a list of measurements a dot for each. If a row
        is this claim's own measurement, its bound is drawn on that row.
        """
        self._record.attachments.append(plots.dots(title, rows, axis, caption))

    def plot_interaction(
        self, title: str, measured: Measurement, *factors: str, caption: str = ""
    ) -> None:
        """Draw each condition's mean, of a measurement of a design, as its `.plot` does."""
        self._record.attachments.append(plots.interaction(title, measured, factors, caption))

    def plot_words(
        self,
        title: str,
        words: Sequence[str],
        shares: Mapping[Any, Sequence[SupportsFloat]],
        *,
        caption: str = "",
    ) -> None:
        """Draw a share for each word, such as a head's attention, under each name."""
        self._record.attachments.append(plots.words(title, words, shares, caption))

    def plot_circuit(self, title: str, circuit: Circuit, *, caption: str = "") -> None:
        """Draw a circuit in the report."""
        self._record.attachments.append(plots.circuit(title, circuit, caption))

    def show(self, title: str, result: object, *, caption: str = "") -> None:
        """Put a sweep, a lens, an attention pattern, top tokens or continuations in the report."""
        self._record.attachments.append(plots.shown(title, result, caption))


def _record_value(state: ClaimState, measured: Measurement | Count | SupportsFloat) -> None:
    record = state.record
    if state.is_rerun:
        state.measured = measured
    record.value = finite(measured.value if isinstance(measured, Count) else measured)
    record.estimated |= _is_estimated(measured)
    if isinstance(measured, Measurement | Count):
        _record_items(record, measured)
        _record_texts(record, measured)


def _record_texts(record: ClaimRecord, result: object) -> None:
    """Those that were counted for it."""
    for texts in result._sample.texts if isinstance(result, Measurement | Count) else ():
        if (shown := plots.counted_texts(texts)) not in record.attachments:
            record.attachments.append(shown)
        for item, (prompt, text, _) in texts.rows.items():
            if item in record.by_item:
                record.item_names.setdefault(item, f"{prompt!r} -> {text!r}")


def _record_items(record: ClaimRecord, measured: Measurement | Count) -> None:
    record.by_item = {str(item): finite(value) for item, value in measured.by_item.items()}
    record.inputs, record.contents = dict(measured._sample.digests), dict(measured._sample.contents)
    if isinstance(measured, Measurement):
        record.unit, record.method = measured.unit, measured.method
        record.weights, record.divisor = weights_of(measured), measured._divisor
    if record.value is None:
        return
    mean = measured.share if isinstance(measured, Count) else measured
    groups = mean._sample.groups(list(mean.by_item))
    record.interval, record.limits = measured.interval, mean._counted_limits
    record.never_negative = bool(record.limits and record.limits[0] < 0 <= mean._range[0])
    if from_gaps := mean._from_gaps:
        record.from_gaps = [float(from_gaps.get(item, 0)) for item in mean.by_item]
    record.groups = groups if len(set(groups)) < len(groups) else []


def _inputs_of_bound(record: ClaimRecord, limit: Measurement | Count) -> dict[str, str]:
    """With digests of their own, so that none is taken for an item of the claim that has moved."""
    digests = {} if limit._sample.digests == record.inputs else limit._sample.digests
    return {f"{item} of the bound": digest("bound", its) for item, its in digests.items()}


def _is_estimated(number: object) -> bool:
    return getattr(number, "estimated", False) is True


class Claimed:
    """Compare this with the bound: as it is, under `abs()`, or by `.low` or `.high` of its
    interval.
    """

    def __init__(self, state: ClaimState, of: Subject, measured: Any) -> None:
        self._state, self._of, self._measured = state, of, measured

    @property
    def low(self) -> "Claimed":
        return self._narrowed("low")

    @property
    def high(self) -> "Claimed":
        return self._narrowed("high")

    def __abs__(self) -> "Claimed":
        return self._narrowed("abs")

    def __lt__(self, limit: SupportsFloat) -> bool:
        return self._compare("<", limit)

    def __le__(self, limit: SupportsFloat) -> bool:
        return self._compare("<=", limit)

    def __eq__(self, limit: object) -> bool:
        return self._compare("==", limit)

    def __ne__(self, limit: object) -> bool:
        return self._compare("!=", limit)

    def __ge__(self, limit: SupportsFloat) -> bool:
        return self._compare(">=", limit)

    def __gt__(self, limit: SupportsFloat) -> bool:
        return self._compare(">", limit)

    def __repr__(self) -> str:
        return f"claim({self._state.record.value})"

    def _narrowed(self, of: Subject) -> "Claimed":
        if self._of not in ("value", of):
            raise CircuitError(
                "abs(), .low and .high do not combine. To hold an interval near 0, make two claims:"
                " claim(x).high < bound, and claim(x).low > -bound."
            )
        return Claimed(self._state, of, self._measured)

    def _require_a_bound(self, limit: object) -> None:
        if not isinstance(limit, Count | SupportsFloat):
            raise CircuitError(
                f"A claim is compared with {limit!r}. Use a number or a measurement."
            )
        bounds.require_items(limit)
        if not self._state.record.in_sample:
            bounds.require_holdout(limit)
        bounds.require_like_with_like(self._measured, self._state.record.unit, limit)

    def _paired_with(self, other: Measurement | Count) -> "Claimed":
        """The claim about their difference. One's own interval leaves out how the other varies."""
        self._state.require_first_comparison()
        self._require_a_bound(other)
        own, its = (
            each.share if isinstance(each, Count) else each for each in (self._measured, other)
        )
        difference = own - its
        _record_value(self._state, difference)
        self._state.record.published = None  # it is of the measurement, and not of the difference
        return Claimed(self._state, self._of, difference)

    def _compare(self, op: Any, limit: Any) -> bool:
        if self._of in ("low", "high") and bounds.are_of_the_same_items(self._measured, limit):
            return self._paired_with(limit)._compare(op, 0)
        if self._state.is_rerun:
            return True
        self._state.require_first_comparison()
        record, tolerance = self._state.record, None
        if isinstance(limit, _APPROX) and op in ("==", "!="):
            limit, tolerance = limit.expected, finite(limit.tolerance)
        self._require_a_bound(limit)
        if record.value is not None and record.subject(self._of) is None:
            are_alike = " Its items are all repeats, or of one group." if record.groups else ""
            raise Inconclusive(
                f"The claim is about an interval, which needs two items or more.{are_alike}"
            )
        bound = Bound(
            op=op,
            value=finite(limit.value if isinstance(limit, Count) else limit),
            of=self._of,
            tolerance=tolerance,
            measured=isinstance(limit, Measurement | Count),
            estimated=_is_estimated(limit) and not record.estimated,
        )
        # Another measurement could have come out otherwise, wherever it lies in this run.
        if not bound.measured:
            bounds.require_a_way_to_fail(self._measured, bound)
        bounds.require_more_than_rounding(self._measured, record.subject(self._of), bound)
        record.bound = bound
        record.estimated |= bound.estimated
        if bound.measured:
            _record_texts(record, limit)
            record.inputs = record.inputs | _inputs_of_bound(record, limit)
        return bool(meets_bound(record))
