"""What a test has stated so far, as it is put on record."""

from dataclasses import dataclass
from typing import Any, SupportsFloat

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.divergences import Divergence
from gps_metrics.data.results.measurement import Count, Measurement, weights_of
from gps_metrics.data.results.sample import digest
from gps_metrics.figures.kinds import finite
from gps_metrics.plugin import plots
from gps_metrics.verdicts.record import Bound, ClaimRecord


@dataclass
class ClaimState:
    """A test's fixtures fill it in, and the plugin judges it."""

    record: ClaimRecord
    order: int = 0
    is_stated: bool = False
    # The text of a snapshot that an update is to write.
    new_snapshot: str | None = None
    # It runs for --circuit-blame, only for what it has `measured`. Any comparison is then true, so
    # that the test goes on to its end, and cleans up.
    is_rerun: bool = False
    measured: Any = None
    # It asks for `circuit_reference`, and that is its own model: whatever it compares is alike.
    is_own_reference: bool = False

    @property
    def has_compared(self) -> bool:
        return bool(self.record.bound or self.new_snapshot)

    def require_first_comparison(self) -> None:
        if self.has_compared:
            raise CircuitError(
                "This test makes two comparisons, and a claim is one. Split it in two tests."
            )

    def record_value(self, measured: Measurement | Count | SupportsFloat) -> None:
        record = self.record
        if self.is_rerun:
            self.measured = measured
        record.value = number_of(measured)
        record.estimated |= is_estimated(measured)
        if isinstance(measured, Measurement | Count):
            self._record_items(measured)
            self._record_texts(measured)
        if isinstance(measured, Divergence) and not (measured._is_derived or self.is_rerun):
            self._record_words(measured)

    def record_bound(self, bound: Bound, limit: object) -> None:
        """`limit` is what the test compared its value with."""
        record = self.record
        record.bound = bound
        record.estimated |= bound.estimated
        if not isinstance(limit, Measurement | Count):
            return
        self._record_texts(limit)
        if limit._sample.digests != record.inputs:
            # With digests of their own, so that none is taken for an item of the claim that moved.
            record.inputs = record.inputs | {
                f"{item} of the bound": digest("bound", its)
                for item, its in limit._sample.digests.items()
            }

    def _record_items(self, measured: Measurement | Count) -> None:
        record, sample = self.record, measured._sample
        record.by_item = {str(item): finite(value) for item, value in measured.by_item.items()}
        record.inputs, record.contents = dict(sample.digests), dict(sample.contents)
        if isinstance(measured, Measurement):
            record.unit, record.method = measured.unit, measured.method
            record.weights, record.divisor = weights_of(measured), measured._divisor
        if record.value is None:
            return
        # All that it takes to compute the interval again, of these values or of a baseline's.
        mean = measured.share if isinstance(measured, Count) else measured
        groups = mean._sample.groups(list(mean.by_item))
        record.interval, record.limits = measured.interval, mean._counted_limits
        record.never_negative = bool(record.limits and record.limits[0] < 0 <= mean._range[0])
        if from_gaps := mean._from_gaps:
            record.from_gaps = [float(from_gaps.get(item, 0)) for item in mean.by_item]
        record.groups = groups if len(set(groups)) < len(groups) else []

    def _record_words(self, measured: Divergence) -> None:
        if measured.value > 0:
            record, words = self.record, measured.words
            record.attachments.append(plots.shown("Where the versions differ most", words))
            record.details.append(f"They differ most in item {words[0].item}, by {words[0]}")

    def _record_texts(self, result: Measurement | Count) -> None:
        """Those that were counted for it."""
        record = self.record
        for texts in result._sample.texts:
            if (shown := plots.counted_texts(texts)) not in record.attachments:
                record.attachments.append(shown)
            for item, (prompt, text, _) in texts.rows.items():
                if item in record.by_item:
                    record.item_names.setdefault(item, f"{prompt!r} -> {text!r}")


def number_of(result: Measurement | Count | SupportsFloat) -> float | None:
    return finite(result.value if isinstance(result, Count) else result)


def is_estimated(number: object) -> bool:
    return getattr(number, "estimated", False) is True
