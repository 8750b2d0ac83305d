"""The ways in which an experiment stops without a result, or advises on the one that it gives."""

from collections.abc import Sequence
from numbers import Integral

MOST_PROBLEMS_SHOWN = 20


class CircuitError(ValueError):
    """Bad input or an unusable model. The message gives the subject, the fact and the next step."""


class CircuitWarning(UserWarning):
    """Advice, beside a number that is right for what was asked. Reports show these."""


class Inconclusive(ValueError):
    """A precondition failed. Raised in a test or a fixture, it makes the claim inconclusive.

    On the models in `known_on` that is the published outcome, and so it does not turn the run red.
    """

    def __init__(self, *args: object, known_on: Sequence[str] = ()) -> None:
        super().__init__(*args)
        self.known_on = [known_on] if isinstance(known_on, str) else known_on


class NotApplicable(CircuitError):
    """The stimuli lack an optional part that this experiment needs.

    A claim that needs it is not run.
    """


def raise_all(problems: Sequence[str]) -> None:
    """Report every problem at once, so that one round of edits mends them."""
    lines = list(dict.fromkeys(problems))
    if len(lines) > MOST_PROBLEMS_SHOWN:
        lines[MOST_PROBLEMS_SHOWN:] = [f"...and {len(lines) - MOST_PROBLEMS_SHOWN} more."]
    if lines:
        raise CircuitError("\n".join(lines))


def as_seed(seed: object) -> int:
    """A plain int, so that numpy's gives the same draws."""
    if not isinstance(seed, Integral):
        raise CircuitError(f"seed={seed!r:.60} is not a seed. Give a whole number.")
    return int(seed)
