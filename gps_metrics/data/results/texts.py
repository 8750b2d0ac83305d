"""Results that are text: a model's continuations, and its likeliest next tokens."""

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.results.measurement import Count
from gps_metrics.data.results.sample import CountedTexts, Sample
from gps_metrics.data.results.views import HasFigure, frame_of_items
from gps_metrics.figures.drawing import draw
from gps_metrics.figures.kinds import Figure, Tabular


class _OfAPrompt:
    """`item` is the `pair`'s name in results, and `prompt` its text outside any chat template."""

    item: str
    pair: Pair
    prompt: str

    def _following(self, item: str, pair: Pair, prompt: str) -> Self:
        self.item, self.pair, self.prompt = item, pair, prompt
        return self

    def __eq__(self, other: object) -> bool:
        """A plain list's `count(condition)` would compare each with it, and give 0."""
        if callable(other):
            raise CircuitError(
                "count(condition) was called on a plain list, such as a slice or a sum of results."
                " Count each whole result, or pass all the prompts in one call."
            )
        return super().__eq__(other)


class Continuation(_OfAPrompt, str):
    """The text that a model wrote. It is `finished` if the model ended it before `max_tokens`."""

    finished = False
    __hash__ = str.__hash__


class LikeliestTokens(_OfAPrompt, list[str]):
    """The likeliest next tokens, from the likeliest down, with their `probabilities`."""

    probabilities: Sequence[float] = ()
    _has_answer: bool | None = None

    @property
    def has_answer(self) -> bool:
        """Whether the pair's answer, or any of its answers, is among them."""
        if self._has_answer is None:
            raise CircuitError(
                f'Pair "{self.item}": it has no answer, or one of several tokens, which cannot be'
                " among next tokens. Give it answers of one token, or use generate."
            )
        return self._has_answer

    def __str__(self) -> str:
        both = zip(self, self.probabilities, strict=True)
        return ", ".join(f"{token!r} {probability:.1%}" for token, probability in both)


Member = TypeVar("Member", bound=_OfAPrompt)


class _ByPrompt(list[Member], HasFigure):
    """One for each prompt, in their order. `method` says in words how they were made."""

    _heading: str
    _name = ""

    def __init__(self, members: Iterable[Member], method: str, sample: Sample) -> None:
        super().__init__(members)
        self.method, self._sample = method, sample

    def named(self, name: str) -> Self:
        """The same texts, which a report's tables then head with that `name`, such as "steered"."""
        renamed = copy.copy(self)
        renamed._name = str(name)
        return renamed

    def count(self, condition: Callable[[Member], object], /) -> Count:  # type: ignore[override]
        """Those that meet the `condition`.

        A claim about the count shows every text in its report, with the condition's name and the
        first line of its docstring.
        """
        if not callable(condition):
            raise CircuitError(
                f"count({condition!r:.60}) is given no condition. Pass a function, such as"
                f" lambda text: {condition!r:.60} in text."
            )
        meets_it = {each.item: bool(condition(each)) for each in self}
        if len(meets_it) < len(self):
            raise CircuitError(
                "The list has results of several calls, with the same names for their items. Pass"
                " all the prompts in one call."
            )
        rows = {each.item: (each.prompt, str(each), meets_it[each.item]) for each in self}
        name = self._name or self._heading
        shown = CountedTexts(self.method, self._heading, rows, name, *_in_words(condition))
        return Count(meets_it, replace(self._sample, texts=(shown,)))

    def _rows(self) -> list[dict[str, str]]:
        return [{"prompt": each.prompt, self._heading: str(each)} for each in self]

    def _figure(self) -> Figure:
        return Figure(self.method, Tabular(rows=self._rows()), caption=f"{self.method}.")

    def _repr_html_(self) -> str:
        return draw(self._figure())


def _in_words(condition: Callable[..., object]) -> tuple[str, str]:
    """Its name and its docstring's first line. A lambda or a built-in has none to give."""
    if not (inspect.isfunction(condition) and condition.__name__.isidentifier()):
        return "", ""
    first_line = (inspect.getdoc(condition) or "").partition("\n")[0]
    return condition.__name__.replace("_", " ").strip(), first_line


class Generations(_ByPrompt[Continuation]):
    """What `generate` gives: a list of each prompt's continuation."""

    _heading = "continuation"

    def to_frame(self) -> Any:
        """A pandas data frame with the columns item, prompt, continuation, finished and yours."""
        results = [
            (each.item, row | {"finished": each.finished})
            for each, row in zip(self, self._rows(), strict=True)
        ]
        return frame_of_items(results, self._sample)


class TopTokens(_ByPrompt[LikeliestTokens]):
    """What `top_tokens` gives: for each prompt, a list of its likeliest next tokens."""

    _heading = "likeliest tokens"

    def to_frame(self) -> Any:
        """A pandas data frame with the columns item, rank, token, probability and yours."""
        results = [
            (each.item, {"rank": number + 1, "token": token, "probability": probability})
            for each in self
            for number, (token, probability) in enumerate(
                zip(each, each.probabilities, strict=True)
            )
        ]
        return frame_of_items(results, self._sample)

    def __repr__(self) -> str:
        return "\n".join(f"{each.prompt!r}: {each}" for each in self)
