"""Interchange accuracy: whether a patch gives the target the source's answer."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

from gps_metrics.data.errors import CircuitWarning, Inconclusive
from gps_metrics.data.inputs.pairs import Side
from gps_metrics.data.results.measurement import Count, Measurement

# The shares of prompts that may count without a patch: at all, and without a warning.
_MOST_FREE, _MOST_FREE_UNSAID = 0.5, 0.25


def interchanged(shift: Measurement, into: Side) -> Measurement:
    """The interchange accuracy of a patch whose `shift` of the logit difference was measured."""
    patched = {item: _is_the_sources(raw.patched, into) for item, raw in shift.scores.items()}
    method = f"interchange accuracy of {shift.method}; {without_the_patch({into: shift})}"
    return replace(Count(patched, shift._sample).share, method=method, scores=shift.scores)


def without_the_patch(shifts: Mapping[Side, Measurement]) -> str:
    """How a method ends. `shifts` are those of a patch into each of those prompts."""
    n_free, n_prompts = _count_free(shifts)
    return f"without the patch it is {n_free} of {n_prompts}"


def require_a_task(shift: Measurement, into: Side) -> None:
    """Raise `Inconclusive` if most pairs would count under a patch that does nothing."""
    share, problem = _free_interchanges({into: shift})
    if share > _MOST_FREE:
        raise Inconclusive(problem)
    warn_of_free_interchanges({into: shift})


def warn_of_free_interchanges(shifts: Mapping[Side, Measurement]) -> None:
    """Warn if many would. The accuracy is as the field defines it, but says little."""
    share, problem = _free_interchanges(shifts)
    if share > _MOST_FREE_UNSAID:
        warnings.warn(problem, CircuitWarning, stacklevel=2)


def _free_interchanges(shifts: Mapping[Side, Measurement]) -> tuple[float, str]:
    n_free, n_prompts = _count_free(shifts)
    return n_free / n_prompts, (
        f"{n_free} of {n_prompts} {' and '.join(shifts)} prompts give the other prompt's answer"
        " without any patch, and interchange accuracy would count them. Use pairs that the model"
        " gets right on both sides."
    )


def _count_free(shifts: Mapping[Side, Measurement]) -> tuple[int, int]:
    """How many prompts count without a patch, and of how many."""
    are_free = [
        _is_the_sources(getattr(raw, into), into)
        for into, shift in shifts.items()
        for raw in shift.scores.values()
    ]
    return sum(are_free), len(are_free)


def _is_the_sources(logit_difference: float, into: Side) -> bool:
    return logit_difference > 0 if into == "corrupted" else logit_difference < 0
