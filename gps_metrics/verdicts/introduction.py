"""What a suite tells a reader of its report who has not seen the study."""

import operator

from pydantic import BaseModel, ConfigDict, Field


class Introduction(BaseModel):
    """What `pytest_circuit_introduction` returns. Each part is optional, and shown as plain text.

    Args:
        title: The study's name, which heads the report.
        paragraphs: The question, and what else to know first, such as where the published
            figures are from.
        example: One item, as `{label: text}`. Line breaks are kept, so a prompt shows whole.
        result: The id of the claim that states the main result, shown with value and verdict.
        figure: The id of a claim whose figures lead the page of one model, if it was judged.
        answers: What the suite expects to find, as `{question: {statement: claims' labels}}`. The
            first screen gives each statement only as far as those claims hold.
        terms: The suite's own words, as `{term: meaning}`.
    """

    model_config = ConfigDict(extra="forbid")
    title: str = ""
    paragraphs: list[str] = []
    example: dict[str, str] = {}
    result: str | None = None
    figure: str | None = Field(default=None, exclude_if=operator.not_)
    answers: dict[str, dict[str, list[str]]] = Field(default={}, exclude_if=operator.not_)
    terms: dict[str, str] = {}
