"""Prompts to experiment on, and the named places in their text."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeGuard

from gps_metrics.data.errors import CircuitError, raise_all
from gps_metrics.data.inputs.writing_systems import spans_in_unspaced_text

Side = Literal["clean", "corrupted"]
SIDES: tuple[Side, Side] = ("clean", "corrupted")
RESERVED_POSITIONS = ("last", "first_difference", "all")


@dataclass(frozen=True)
class Span:
    """The characters `start:end` of a prompt.

    As a position it is the last token that they touch.
    """

    start: int
    end: int

    def shifted(self, by: int) -> "Span":
        return Span(self.start + by, self.end + by)


Location = str | int | Span


@dataclass(frozen=True)
class TokenId:
    """An answer or a foil that is given by its number in the model's vocabulary."""

    number: int

    def __post_init__(self) -> None:
        if not isinstance(self.number, Integral) or self.number < 0:
            raise CircuitError(f"{self.number!r} is not a token id. Give a whole number from 0 up.")


Answer = str | TokenId
Answers = Answer | tuple[Answer, ...]


class DesignCell(NamedTuple):
    """A row's place in a design: its item, and its level of each factor."""

    item: str
    levels: Mapping[str, str]

    @property
    def name(self) -> str:
        """It does not depend on the order in which the factors were given."""
        return "/".join([self.item, *(self.levels[factor] for factor in sorted(self.levels))])

    def without(self, factors: Collection[str]) -> "DesignCell":
        kept = {factor: level for factor, level in self.levels.items() if factor not in factors}
        return DesignCell(self.item, kept)


class GivenWord(NamedTuple):
    """A word as the user gave it, and where it stands in the text that was joined from such."""

    text: str
    span: Span


@dataclass(frozen=True)
class Facts:
    """What is known of a pair besides its text. One that `dataclasses.replace` makes has it too."""

    origin: str = ""  # the file and row, for errors
    names: tuple[str, str] = ("clean", "corrupted")  # of the prompts, in results
    cell: DesignCell | None = None  # its place in a design
    row: Mapping[str, Any] = field(default_factory=dict)  # all its file's columns, for data frames
    # For a token index, how many tokens its file says the prompt has.
    counted_in: Mapping[str, int] = field(default_factory=dict)
    words: tuple[GivenWord, ...] = ()  # if its prompt was given as a list of words
    # If `in_chat` has wrapped its prompts: what they were, and what the template put before them.
    before_chat: Mapping[str, str | None] = field(default_factory=dict)
    chat_opening: str = ""
    # For each position and side that is a `Span`: it, and the prompt that it was given for.
    spans: Mapping[tuple[str, Side], tuple[Span, str]] = field(default_factory=dict)
    skips_thought: bool = False  # `in_chat` turned the model's thinking off, or closed its thought


_NO_FACTS = Facts()


def each_of(answers: Answers) -> tuple[Answer, ...]:
    """A pair's answers or foils as a tuple, whether it has one or several."""
    return answers if isinstance(answers, tuple) else (answers,)


def occurrences(word: str, text: str, at_least: int = 1) -> list[Span]:
    """Where `word` stands in `text` as a whole word.

    Short of `at_least` such places, it is also looked for within text that has no spaces.
    """
    word = word.strip()
    spans = [match.span() for match in re.finditer(rf"(?<!\w){re.escape(word)}(?!\w)", text)]
    if len(spans) < at_least:
        spans = spans_in_unspaced_text(word, text) or spans
    return [Span(*span) for span in spans]


def find_word(word: str, text: str) -> Span:
    """Where `word` stands in `text`. It must stand there once, as a whole word."""
    if not word.strip():
        raise CircuitError("The word to find is empty.")
    spans = occurrences(word, text)
    if len(spans) != 1:
        raise CircuitError(
            f'"{word}" occurs {len(spans)} times in "{text}", and must occur once, as a whole word.'
        )
    return spans[0]


@dataclass(frozen=True, init=False)
class Pair:
    """A clean prompt, its corrupted counterpart, and the continuations that are compared.

    `answer` and `foil` are text of any length or a `TokenId`, or lists of those. Surprisal needs
    neither, and only patching needs `corrupted`. A space that strays before or after a word among
    them is mended, and one that may be missing is refused, unless the pair is `literal`.
    `positions` maps a name to a word, a token index or a `Span`, or to a (clean,
    corrupted) tuple of those. Other keywords are kept in `extra`, and read as attributes.
    """

    clean: str
    corrupted: str | None
    answer: Answers
    foil: Answers
    id: str | None
    positions: Mapping[str, Location | tuple[Location, Location]]
    extra: Mapping[str, Any]
    literal: bool
    _facts: Facts = field(compare=False, repr=False)

    def __init__(
        self,
        clean: str,
        corrupted: str | None = None,
        answer: Answer | Sequence[Answer] = (),
        foil: Answer | Sequence[Answer] = (),
        *,
        id: str | None = None,
        positions: Mapping[str, Location | tuple[Location, Location]] | None = None,
        extra: Mapping[str, Any] | None = None,
        literal: bool = False,
        _facts: Facts = _NO_FACTS,
        **more: Any,
    ) -> None:
        if (
            not isinstance(clean, str)
            or not isinstance(corrupted, str | None)
            or "" in (clean, corrupted)
        ):
            raise CircuitError(
                f"Pair({clean!r}, {corrupted!r}): a prompt is empty or not text. Fill it in."
            )
        for name in set(positions or ()) & set(RESERVED_POSITIONS):
            raise CircuitError(
                f'Pair({clean!r}): the position name "{name}" is reserved. Choose another.'
            )
        if not isinstance(literal, bool):
            raise CircuitError(
                f"Pair({clean!r}): literal= is True or False. For a column of that name, write"
                ' extra={"literal": ...}.'
            )
        vars(self).update(
            clean=clean,
            corrupted=corrupted,
            answer=tuple(answer) if _is_a_list(answer) else answer,
            foil=tuple(foil) if _is_a_list(foil) else foil,
            id=id,
            positions=dict(positions or {}),
            extra={**(extra or {}), **more},
            literal=literal,
            _facts=_facts,
        )
        if self.positions:
            vars(self).update(_facts=replace(_facts, spans=self._checked_spans()))

    def _checked_spans(self) -> dict[tuple[str, Side], tuple[Span, str]]:
        """`dataclasses.replace` may have moved the words under a span that it kept."""
        spans = {}
        for name, side in product(self.positions, SIDES):
            span, text = self.place(name, side), getattr(self, side)
            if isinstance(span, Span) and text:
                old_span, old = self._facts.spans.get((name, side), (span, text))
                was, now = (each[span.start : span.end].strip() for each in (old, text))
                if span == old_span and len(old) != len(text) and was != now:
                    raise CircuitError(
                        f'Pair({text!r:.60}): its position "{name}" was on {was!r}, and in this'
                        f" text would be on {now!r}. Give positions= anew, or change the text"
                        " before in_chat or in its file."
                    )
                spans[name, side] = span, text
        return spans

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("extra", ()):
            raise AttributeError(f"this pair has no field {name!r}")
        return self.extra[name]

    def __hash__(self) -> int:
        return hash((self.clean, self.corrupted, self.answer, self.foil, self.id))

    def _plain(self, side: Side) -> str:
        """That prompt as a reader knows it: outside any chat template."""
        plain, text = self._facts.before_chat.get(side), getattr(self, side)
        return plain if plain and plain in text else text

    def _noting(self, **facts: Any) -> "Pair":
        """An equal pair, with these `Facts` about it."""
        return replace(self, _facts=replace(self._facts, **facts))

    def with_names(self, clean: str, corrupted: str = "corrupted") -> "Pair":
        """The same pair, whose prompts results and reports call by these names, such as "plural"
        and "singular".
        """
        return self._noting(names=(clean, corrupted))

    def place(self, name: str, side: Side) -> Location:
        place = self.positions[name]
        return place[side == "corrupted"] if isinstance(place, tuple | list) else place


def _is_a_list(answers: object) -> TypeGuard[Iterable[Answer]]:
    return isinstance(answers, Iterable) and not isinstance(answers, str)


def name_of_side(pairs: Iterable[Pair], side: Side) -> str:
    """What the pairs call that prompt, if they agree."""
    names = {pair._facts.names[side == "corrupted"] for pair in pairs}
    return names.pop() if len(names) == 1 else side


def by_item(pairs: Pair | Iterable[Pair]) -> dict[str, Pair]:
    """The pairs under the names that measurements use: their ids, or else their indices."""
    if isinstance(pairs, str | Path):
        raise CircuitError(
            f"{pairs!r:.80} is not a list of pairs. Read a file with load_pairs, or use Pair(...)."
        )
    given = [pairs] if isinstance(pairs, Pair) else list(pairs)
    if not given:
        raise CircuitError(
            "No pairs were given, so there is nothing to measure. Pass at least one."
        )
    for pair in given:
        if not isinstance(pair, Pair):
            raise CircuitError(f"{pair!r} is not a pair. Use Pair(clean, corrupted, answer, foil).")
    names = [str(index if pair.id is None else pair.id) for index, pair in enumerate(given)]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    raise_all([f'Several pairs have the id "{name}". Give each its own.' for name in repeated])
    return dict(zip(names, given, strict=True))


def listed(pairs: Pair | Iterable[Pair]) -> list[Pair]:
    """The pairs as a list, once `by_item` has checked them."""
    return list(by_item(pairs).values())
