"""A direction as JSON: in a file of its own, or in a baseline."""

import operator
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from gps_metrics.data.errors import CircuitError

DirectionMethod = Literal["das", "mean", "probe"]
ControlKind = Literal["task", "weights"]


class DirectionSearch(BaseModel):
    """How `find_direction` found it, and how it sorts prompts into two classes."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    method: DirectionMethod
    control: ControlKind | None = Field(default=None, exclude_if=operator.not_)
    # The component along the first vector that parts the classes.
    threshold: FiniteFloat
    # If all dev pairs had the same two answers: the one whose prompts lie above the threshold.
    # Otherwise those are the clean prompts.
    upper_answer: str | None = Field(default=None, exclude_if=operator.not_)
    # Dev's pairs came in both orders, so that "clean" was no class.
    counterbalanced: bool = Field(default=False, exclude_if=operator.not_)

    @property
    def has_classes(self) -> bool:
        """Whether it can tell which of a new pair's prompts should lie above the threshold."""
        return self.upper_answer is not None or not self.counterbalanced

    def require_classes(self, direction: object) -> None:
        """Raise unless it `has_classes`."""
        if not self.has_classes:
            raise CircuitError(
                f"{direction} has no probe accuracy: its pairs came in both orders, and did not all"
                " have the same two answers, so no prompt's class is known. Find it on pairs that"
                " put the same class first."
            )


class StoredDirection(BaseModel):
    model_config = ConfigDict(extra="forbid")
    format: int = 1
    site: str
    name: str
    search: DirectionSearch | None = Field(default=None, exclude_if=operator.not_)
    # A digest of each prompt that the search saw.
    chosen_on: list[str] = Field(default=[], exclude_if=operator.not_)
    vectors: list[list[FiniteFloat]]
