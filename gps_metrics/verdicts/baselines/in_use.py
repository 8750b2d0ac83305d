"""A run's use of a baseline, and the `baseline` fixture through which a suite keeps its choices
there.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gps_metrics.data.directions import Direction
from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.circuits import Circuit, CircuitChange
from gps_metrics.verdicts.baselines.files import RecordedClaim, from_plain, to_plain
from gps_metrics.verdicts.baselines.stored import StoredBaseline
from gps_metrics.verdicts.comparison import changed_items
from gps_metrics.verdicts.record import ClaimRecord, KeptCircuit, Origin

T = TypeVar("T")


@dataclass
class BaselineInUse:
    """A stored baseline as it applies to the model under test, with what the run has chosen and
    noted so far.
    """

    stored: StoredBaseline
    # If the model has none: the sign that it was looked for in the wrong place.
    misplaced: str | None = None
    other_shape: bool = False
    other_bos: bool = False
    choices: dict[str, Any] = field(default_factory=dict)
    # The recorded choices in use that suit only a model of the baseline's shape.
    bound_to_shape: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    circuits: dict[str, KeptCircuit] = field(default_factory=dict)

    def note_model(self, model: Origin) -> None:
        """Note how the model under test differs from the baseline's, once it is loaded."""
        recorded = self.stored.recorded
        self.other_shape = bool(recorded and recorded.shape not in (None, model.shape))
        self.other_bos = bool(recorded and recorded.bos not in (None, model.bos))
        if self.other_shape and self.bound_to_shape:
            raise CircuitError(
                f'The choice "{self.bound_to_shape[0]}" was taken from the baseline before the'
                " model was loaded, and the model is of another shape. Have the fixture that keeps"
                " it ask for circuit_model."
            )

    def recorded_choices(self, any_shape: bool) -> dict[str, Any]:
        recorded = self.stored.recorded
        return recorded.choices if recorded and (any_shape or not self.other_shape) else {}

    def recorded_claim(self, claim: str) -> RecordedClaim | None:
        """For a model of another shape, only the verdict and its reason."""
        entry = self.stored.claims.get(claim)
        return (
            RecordedClaim(verdict=entry.verdict, reason=entry.reason)
            if entry and self.other_shape
            else entry
        )

    def other_inputs(self, claim: ClaimRecord) -> str | None:
        """How what the model was given for it differs from the record; None if it does not."""
        if self.stored.recorded and self.other_bos:
            had, flag = ("had a", "yes") if self.stored.recorded.bos else ("had no", "no")
            return f"The baseline's prompts {had} BOS (--circuit-bos={flag}), unlike this run's."
        entry = self.stored.claims.get(claim.id)
        return changed_items(entry, claim) if entry else None


class Baseline:
    """The `baseline` fixture. A model that has none gets an empty one, whose `exists` is false."""

    def __init__(self, in_use: BaselineInUse) -> None:
        self._in_use = in_use
        self.name, self.folder = in_use.stored.name, in_use.stored.folder
        self.exists = in_use.stored.recorded is not None

    def keep(self, name: str, choose: Callable[[], T], *, any_shape: bool = False) -> T:
        """The recorded choice of that name, or else `choose()`. Sequences come back as lists.

        A model of another shape than the baseline's chooses anew, unless the choice suits
        `any_shape`, as sentences do.
        """
        in_use = self._in_use
        if name not in in_use.choices:
            recorded = in_use.recorded_choices(any_shape)
            in_use.choices[name] = recorded[name] if name in recorded else to_plain(choose())
            if name in recorded and not any_shape:
                in_use.bound_to_shape.append(name)
            for path, circuit in _circuits_in(name, from_plain(recorded.get(name))).items():
                in_use.circuits.setdefault(path, KeptCircuit(recorded=circuit._stored()))
        return from_plain(in_use.choices[name])

    def compare(self, name: str, fresh: Any, *, any_shape: bool = False) -> None:
        """Report it if a fresh selection differs from the recorded choice.

        The recorded one stays in use. Two circuits are compared by node, and drawn.
        """
        recorded = self._in_use.recorded_choices(any_shape)
        if name not in recorded:
            return
        now, was = from_plain(to_plain(fresh)), from_plain(recorded[name])
        if now != was:
            self._in_use.notes.append(
                f"a fresh selection of {name} {_difference(now, was)}; the claims use the"
                " baseline's"
            )
        fresh_circuits = _circuits_in(name, now)
        for path, circuit in _circuits_in(name, was).items():
            if _are_of_one_kind(found := fresh_circuits.get(path), circuit) and found != circuit:
                both = KeptCircuit(recorded=circuit._stored(), fresh=fresh_circuits[path]._stored())
                self._in_use.circuits[path] = both


def _circuits_in(name: str, choice: Any) -> dict[str, Circuit]:
    """Each by the choice's name, and the keys or indices that lead to it."""
    if not isinstance(choice, dict | list):
        return {name: choice} if isinstance(choice, Circuit) else {}
    entries = choice.items() if isinstance(choice, dict) else enumerate(choice)
    inside = (_circuits_in(f"{name}, {key}", entry) for key, entry in entries)
    return {path: circuit for circuits in inside for path, circuit in circuits.items()}


def _are_of_one_kind(one: object, other: object) -> bool:
    """Whether both are circuits, and of one kind of part."""
    if not (isinstance(one, Circuit) and isinstance(other, Circuit)):
        return False
    return not (one and other) or one._noun == other._noun


def _difference(fresh: Any, recorded: Any) -> str:
    """Only the entries that differ, since a sample is too long to compare by eye."""
    if isinstance(fresh, dict) and isinstance(recorded, dict) and fresh.keys() == recorded.keys():
        differing = [key for key in fresh if fresh[key] != recorded[key]]
        return ", and ".join(
            f"in {key} {_difference(fresh[key], recorded[key])}" for key in differing
        )
    if _are_of_one_kind(fresh, recorded):
        return str(CircuitChange(recorded, fresh))
    if (
        isinstance(fresh, Direction)
        and isinstance(recorded, Direction)
        and (fresh.host == recorded.host)
    ):
        return f"lies {fresh.angle_to(recorded):.0f} degrees from the recorded direction"
    if isinstance(fresh, list) and isinstance(recorded, list):
        added, dropped = (
            [e for e in fresh if e not in recorded],
            [e for e in recorded if e not in fresh],
        )
        if added or dropped:
            parts = {"adds": added, "drops": dropped}
            return " and ".join(f"{verb} {entries}" for verb, entries in parts.items() if entries)
    return f"gives {fresh} for {recorded}"
