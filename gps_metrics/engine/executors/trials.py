"""The one way to try something on a model: run it, compare with a plain pass, and remember.

A trial is a function that raises `Unsupported`, with the cause, if it fails. Every tolerance that a
trial allows is in this file.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import ResidPost
from gps_metrics.engine.anatomy.layout import Layout
from gps_metrics.engine.executors.passes import run_pass
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.memory import is_out_of_memory
from gps_metrics.engine.numerics.settings import quiet_transformers
from gps_metrics.engine.request import Prompt, Unsupported

TrialRun = Callable[[], None]


class Trials:
    """The outcomes of some trials, each of which runs the first time that its key is asked for."""

    def __init__(self) -> None:
        self._faults: dict[object, str | None] = {}

    @property
    def passed(self) -> set[object]:
        """The keys of those that have."""
        return {key for key, fault in self._faults.items() if fault is None}

    def trust(self, key: object) -> None:
        """Take it to have passed, on the evidence of other weights in the same modules."""
        self._faults.setdefault(key, None)

    def fault(self, key: object, trial: TrialRun) -> str | None:
        """Why it failed, or None. A lack of memory, or a NaN, is raised and not remembered."""
        if key not in self._faults:
            try:
                with trying():
                    trial()
                self._faults[key] = None
            except Unsupported as cause:
                self._faults[key] = str(cause)
        return self._faults[key]

    def require(self, key: object, trial: TrialRun) -> None:
        """For what the work cannot do without: raise `Unsupported` if it failed."""
        if (fault := self.fault(key, trial)) is not None:
            raise Unsupported(fault)

    def passes(self, key: object, trial: TrialRun) -> bool:
        """For what only saves time: a trial that cannot be finished counts as failed, this once."""
        try:
            return self.fault(key, trial) is None
        except (CircuitError, RuntimeError):  # a NaN, or a lack of memory
            return False


class Evidence:
    """For trials that are made on the work itself, and so come in all sizes.

    One that passes stands for later work with the same key that is no larger in any respect.
    """

    def __init__(self) -> None:
        self._passed: dict[object, list[tuple[int, ...]]] = defaultdict(list)

    def covers(self, key: object, sizes: tuple[int, ...]) -> bool:
        """Whether such work needs no trial."""
        return any(all(map(operator.ge, tried, sizes)) for tried in self._passed[key])

    def require(self, key: object, sizes: tuple[int, ...], trial: TrialRun) -> None:
        """Run the trial, unless it is covered. If it fails, none of the earlier ones counts."""
        if self.covers(key, sizes):
            return
        try:
            trial()
        except Unsupported:
            self._passed.clear()
            raise
        self._passed[key].append(sizes)


@contextmanager
def trying(failure: str = "a trial pass fails") -> Iterator[None]:
    """Run code that an unknown model may break in any way, and call that `Unsupported`."""
    try:
        with quiet_transformers():
            yield
    except (Unsupported, CircuitError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        fact = shorten(str(error).strip().partition("\n")[0], 200).rstrip(".")
        raise Unsupported(f"{failure} ({type(error).__name__}: {fact})") from error


@dataclass(frozen=True)
class Tolerance:
    """How far some values may be from those expected, in each dtype.

    The error is the root mean square of (found - expected) / unit(expected): over all the values,
    or `by_token` over each token's, of which the worst counts.
    """

    unit: Callable[[Tensor], Tensor]
    float32: float
    bfloat16: float
    by_token: bool = False

    def error(self, found: Tensor, expected: Tensor) -> float:
        """As a share of the unit. Features are on the last axis."""
        found, expected = (each.float().reshape(-1, each.shape[-1]) for each in (found, expected))
        shares = (found - expected) / self.unit(expected)
        return float(_rms(shares, dim=1).max() if self.by_token else _rms(shares))

    def allowed(self, dtype: torch.dtype) -> float:
        """The largest error of a model in that dtype."""
        return {torch.float32: self.float32, torch.bfloat16: self.bfloat16}[dtype]

    def require(self, found: Tensor, expected: Tensor, dtype: torch.dtype, subject: str) -> None:
        """Raise `Unsupported` if the error is larger, or NaN. `subject` is a plural."""
        if not (error := self.error(found, expected)) <= self.allowed(dtype):
            raise Unsupported(f"{subject} are off by {error:.1%} in a trial")


def _rms(values: Tensor, dim: int | None = None) -> Tensor:
    return values.square().mean(dim=dim).sqrt()


def _largest_spread_of_a_token(logits: Tensor) -> Tensor:
    return logits.std(dim=1).max().clamp(min=torch.finfo(logits.dtype).tiny)


def _spread_of_each_feature(states: Tensor) -> Tensor:
    """Averaged with the median feature's, since one that is constant has none."""
    spread = states.std(dim=0)
    return (spread + spread.median()) / 2


# An executor's logits. A wrong mask, norm or name moves them all, and a failure can refuse the
# model, so this leaves a deep model's bfloat16 the most room.
LOGITS = Tolerance(_largest_spread_of_a_token, float32=1e-3, bfloat16=0.15)
# A shortcut's final states. It may be wrong at one token alone, and a few features may be hundreds
# of times the size of the others. A failure only costs time, so this is the strictest.
STATES = Tolerance(_spread_of_each_feature, float32=1e-3, bfloat16=0.08, by_token=True)
# A device against the CPU, on one tiny model whose rounding is known. It is by size, since effects
# and gradients are compared too.
DEVICES = Tolerance(_rms, float32=1e-3, bfloat16=0.1)
# What a quantised layer's gradient predicts of a step, against the step's effect. Rounding an input
# to 8 bits costs under 1% in either dtype, and a lost gradient 100%.
SLOPES = Tolerance(_rms, float32=0.05, bfloat16=0.05)

# Past `STATES`, an error may be this many times the model's own rounding. But it may not be more
# than this share of the spread, or else a wrong pass could meet it too.
_ROUNDINGS_OF_STATES, _LARGEST_ERROR = 2, 0.5
# A cut of edges may be off by half its effect, plus this many times the rounding of a pass with all
# edges kept, plus this share of the logits' spread.
_ROUNDINGS_OF_A_CUT, _LEAST_ROUNDING = 3, 1e-5


def require_same_states(
    module: Any, layout: Layout, prompt: Prompt, found: Tensor, expected: Tensor
) -> None:
    """Raise `Unsupported` unless they differ by rounding. They are of `prompt`, or of its like.

    A GPU sums a product in an order that depends on its shape, so two right passes round
    differently, and a deep model makes much of that. No fixed tolerance suits every model.
    """
    error = STATES.error(found, expected)
    if error <= STATES.allowed(module.dtype):
        return
    may_be_rounding = error <= _LARGEST_ERROR
    if not (may_be_rounding and error <= _ROUNDINGS_OF_STATES * rounding(module, layout, prompt)):
        raise Unsupported(f"its final states are off by {error:.1%} in a trial")


@torch.no_grad()
def rounding(module: Any, layout: Layout, prompt: Prompt) -> float:
    """The `STATES` error of a plain pass whose first layer's output is rounded otherwise."""
    edits, first_output = TokenEdits(layout, prompt), layout.address(ResidPost(0)).place
    (plain,) = run_pass(module, [prompt], edits.before({}))
    (nudged,) = run_pass(module, [prompt], edits.before({first_output: _nudged}))
    return STATES.error(nudged, plain)


def _nudged(activation: Tensor) -> Tensor:
    """With half of its numbers one step up or down in their dtype."""
    drawn = torch.randint(4, activation.shape, generator=torch.Generator().manual_seed(0))
    toward = torch.tensor([-math.inf, math.inf])[drawn % 2].to(activation)
    return torch.where(drawn.to(activation.device) < 2, activation.nextafter(toward), activation)


def cut_has_its_effect(cut: Tensor, patched: Tensor, all_kept: Tensor, intact: Tensor) -> bool:
    """Whether the logits with some edges `cut` moved from `intact` as the `patched` ones did.

    `LOGITS` alone would pass a cut that does nothing, where it should do little.
    """
    by_rounding = _ROUNDINGS_OF_A_CUT * _rms(all_kept - intact) + _LEAST_ROUNDING * intact.std()
    return bool(_rms(cut - patched) <= _rms(patched - intact) / 2 + by_rounding)
