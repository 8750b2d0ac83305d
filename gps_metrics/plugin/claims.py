"""The `claim` fixture: it states a test's value, and adds what the report shows beside it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.results.measurement import Count, Measurement
from gps_metrics.figures.kinds import finite
from gps_metrics.plugin import plots
from gps_metrics.plugin.claim_state import ClaimState
from gps_metrics.plugin.comparing import Claimed, require_evidence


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
    ) -> Claimed:
        """`published` is shown beside the value.

        `unit` is a plain number's, such as "logits" or "layers"; "share" prints it as a percentage.
        `in_sample` allows a circuit or a direction to be tested on pairs that it was chosen on, and
        every view of the claim then says so.

        A strict bound that is met by less than 0.00001 is inconclusive; for `minimality` and
        `against_random` against 0, by less than 0.01. Against a result of other items, `.low` and
        `.high` take that result's value alone.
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
        require_evidence(measured, in_sample)
        self._state.is_stated, record = True, self._record
        record.in_sample = bool(in_sample)
        self._state.record_value(measured)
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
        self, title: str, rows: plots.ByLabel, *, axis: str | None = None, caption: str = ""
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
        """Draw a circuit in the report; a route along the prompt that `with_words` gave it."""
        self._record.attachments.append(plots.circuit(title, circuit, caption))

    def show(self, title: str, result: object, *, caption: str = "") -> None:
        """Put a sweep, a lens, an attention pattern, top tokens or continuations in the report."""
        self._record.attachments.append(plots.shown(title, result, caption))
