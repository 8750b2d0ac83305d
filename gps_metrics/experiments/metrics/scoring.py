"""What all metrics have in common: they ask for some final states of a run, and score those."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.results.item_mean import UNBOUNDED
from gps_metrics.engine.request import Prompt
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.model import Model

SPACES_MENDED = "with stray spaces mended"


class ScoredPass(NamedTuple):
    """A prompt, with any tokens that are forced after it, and the states to read in it."""

    tokens: Prompt
    indices: Sequence[int]


@dataclass(frozen=True)
class FinalStates:
    """Of one run of an item's prompt. `states` has the rows of each of its passes in turn.

    `clean` is the item's unpatched clean run, unless that is this one, or was not run. For the
    source of a patch between models, it is the target's.

    A sweep's has those rows for each of `n_runs` in turn.
    """

    model: Model
    item: EncodedPair
    side: Side
    states: Tensor  # [token, feature]
    clean: "FinalStates | None" = None
    n_runs: int = 1

    def compared_with(self, clean: "FinalStates") -> "FinalStates":
        """The same, with that as its `clean`."""
        return FinalStates(self.model, self.item, self.side, self.states, clean, self.n_runs)

    def apart(self) -> list["FinalStates"]:
        """One for each run."""
        if self.n_runs == 1:
            return [self]
        by_run = self.states.chunk(self.n_runs)
        return [FinalStates(self.model, self.item, self.side, its, self.clean) for its in by_run]

    @property
    def clean_run(self) -> "FinalStates":
        """What a metric compares it with."""
        return self.clean or self


class Scorer(ABC):
    """A metric as experiments use it."""

    name: str
    unit: str
    range = UNBOUNDED  # the least and the most that a score can be
    compares_with_clean = False
    is_0_when_clean = False  # as a distance from the clean run is
    # If not, pairs that differ only in their answers are repeats.
    reads_answers = True
    # Whether its gradient can vanish, as at a minimum or where a probability is near 0 or 1.
    can_be_flat = True

    @abstractmethod
    def passes(self, item: EncodedPair, side: Side) -> list[ScoredPass]:
        """What scoring that prompt takes. Raises `CircuitError` if the item cannot be scored."""

    @abstractmethod
    def scores(self, model: Model, runs: Sequence[FinalStates]) -> list[Tensor]:
        """Each run's score. It has a gradient if the run's states have one."""

    def numbers(self, model: Model, runs: Sequence[FinalStates]) -> list[float]:
        """`scores` as plain numbers. Each of `runs` may have several, whose scores come in turn."""
        return list(map(float, self.scores(model, [one for run in runs for one in run.apart()])))

    def reader(self, model: Model, pairs: Sequence[Pair]) -> Model:
        """The model, as it has to read those pairs for this metric."""
        return model

    def require_one_measure(self, item: EncodedPair) -> None:  # noqa: B027
        """Raise unless it measures one thing in both prompts, as a share of their gap needs."""

    def without_edits(self) -> "Scorer":
        """The same, for runs that nothing edits. Its passes may end before their prompts do."""
        return self

    def differentiable_scores(self, model: Model, runs: Sequence[FinalStates]) -> Tensor:
        """`scores` as one tensor, of runs whose states have gradients."""
        no_gradient = CircuitError(
            f"{self.name} has no gradient. Compute it from the prediction's tensors with torch, "
            "without float(), .item(), .numpy() or a comparison; or measure with a plain sweep."
        )
        try:
            scores = torch.stack(self.scores(model, runs))
        except RuntimeError as error:
            if "requires grad" not in str(error):
                raise
            raise no_gradient from error
        if not scores.requires_grad:
            raise no_gradient
        return scores

    def with_impossible_answers(
        self, model: Model, clean_runs: Sequence[FinalStates]
    ) -> list[EncodedPair]:
        """The items whose answers the model rules out, if the metric goes by answers."""
        return []

    @property
    def by_name(self) -> str:
        """How a measurement's method names it."""
        return f", by {self.name}"

    def notes(self, items: Sequence[EncodedPair]) -> list[str]:
        """What a measurement's method says of how those items were scored, where it is unusual."""
        return []


def how_read(model: Model, items: Sequence[EncodedPair], scorer: Scorer | None = None) -> str:
    """The end of a measurement's method: what was decided for the user, if anything was."""
    notes = scorer.notes(items) if scorer else []
    if model.backend.document_start:
        notes.append(f"read after {model.backend.document_start}")
    if any(item.meant is not item.pair for item in items):
        notes.append(SPACES_MENDED)
    if any(item.pair._facts.skips_thought for item in items):
        notes.append("with no thought before the answer")
    return "".join(f", {note}" for note in dict.fromkeys(notes))
