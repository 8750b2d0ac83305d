"""Results that are text: a model's continuations, and its likeliest next tokens."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.results.measurement import Count
from gps_metrics.data.results.sample import CountedTexts, Sample
from gps_metrics.data.results.views import frame_of_items, notebook_views


class _OfAPrompt:
    """`item` is the `pair`'s name in results, and `prompt` its text outside any chat template."""

    item: str
    pair: Pair
    prompt: str

    def _following(self, item: str, pair: Pair, prompt: str) -> Self:
        self.item, self.pair, self.prompt = item, pair, prompt
        return self


class Continuation(_OfAPrompt, str):
    """The text that a model wrote. It is `finished` if the model ended it before `max_tokens`."""

    finished = False


class Tokens(_OfAPrompt, list[str]):
    """The likeliest next tokens, from the likeliest down, with their `probabilities`."""

    probabilities: Sequence[float] = ()

    def __str__(self) -> str:
        both = zip(self, self.probabilities, strict=True)
        return ", ".join(f"{token!r} {probability:.1%}" for token, probability in both)


Member = TypeVar("Member", bound=_OfAPrompt)


class _ByPrompt(list[Member]):
    """One for each prompt, in their order. `method` says in words how they were made."""

    _heading: str

    def __init__(self, members: Iterable[Member], method: str, sample: Sample) -> None:
        super().__init__(members)
        self.method, self._sample = method, sample

    def count(self, condition: Callable[[Member], object] | Any, /) -> Any:
        """A `Count` of those that meet the `condition`. A claim about it shows them in its report.

        Given no function, it is a list's own `count`.
        """
        if not callable(condition):
            return super().count(condition)
        meets_it = {each.item: bool(condition(each)) for each in self}
        rows = {each.item: (each.prompt, str(each), meets_it[each.item]) for each in self}
        shown = CountedTexts(self.method, self._heading, rows)
        return Count(meets_it, replace(self._sample, texts=(shown,)))

    def _rows(self) -> list[dict[str, str]]:
        return [{"prompt": each.prompt, self._heading: str(each)} for each in self]

    def _repr_html_(self) -> str:
        return str(notebook_views().text_table(self.method, self._rows()))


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


class TopTokens(_ByPrompt[Tokens]):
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
