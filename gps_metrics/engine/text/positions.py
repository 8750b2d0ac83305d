"""From a position, such as "last", "S1+1", "all of S1", "before verb" or "[S1]", to its tokens."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from numbers import Integral

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import RESERVED_POSITIONS, Location, Pair, Side, Span, find_word
from gps_metrics.data.sites import Position
from gps_metrics.engine.request import Prompt
from gps_metrics.engine.text.prompts import EncodedPrompt

_WITH_OFFSET = re.compile(r"(?P<anchor>.+?) *(?P<sign>[+-]) *(?P<distance>\d+)")
_BEFORE, _ALL_OF = "before ", "all of "
_FIRST_STRETCH, _LAST_STRETCH = "[start]", "[last]"


def stretches_between(names: Iterable[str]) -> list[str]:
    """Positions that divide any prompt, so that each of its tokens is in one.

    "[NAME]" has that position's tokens, less any of a shorter one, and "[after NAME]" those
    from there to the next. "[start]" is what comes before them all, and "[last]" the last token.
    """
    of_names = (stretch for name in names for stretch in (f"[{name}]", f"[after {name}]"))
    return list(dict.fromkeys([_FIRST_STRETCH, *of_names, _LAST_STRETCH]))


def is_a_stretch(position: Position) -> bool:
    """Whether it is written as one of those."""
    return isinstance(position, str) and position.startswith("[") and position.endswith("]")


def is_an_index(position: Position) -> bool:
    """An index means the same place in two prompts only if they are equally long."""
    return not isinstance(position, str)


def has_several_tokens(position: Position) -> bool:
    """Whether a position can stand for more than one."""
    return position == "all" or str(position).startswith(_ALL_OF) or is_a_stretch(position)


def count_shared(first: Prompt, second: Prompt) -> int:
    """How many tokens two prompts start with in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class Positions:
    """Finds positions in one prompt of a pair. Token indices count an added BOS.

    `encode` gives either of the pair's prompts, and `error` names the pair before a problem.
    """

    def __init__(
        self,
        pair: Pair,
        side: Side,
        encode: Callable[[Side], EncodedPrompt],
        error: Callable[[str], CircuitError],
    ) -> None:
        self._pair, self._side, self._encode, self._error = pair, side, encode, error
        self.encoded = encode(side)
        self._tokens_at: dict[Position, list[int]] = {}

    def indices(self, position: Position) -> list[int]:
        """The tokens that an experiment at this position uses. Of a word, that is its last."""
        is_whole = has_several_tokens(position) and position not in self._pair.positions
        return self.tokens_at(position) if is_whole else self.tokens_at(position)[-1:]

    def within(self, position: Position) -> list[int]:
        """`indices`, but a stretch may have none, or have another's tokens in its middle."""
        if not is_a_stretch(position) or position in self._pair.positions:
            return self.indices(position)
        if position not in self._stretches:
            names = ", ".join(map(str, self._stretches))
            raise self._error(f'it has no stretch "{position}". Use one of: {names}.')
        return self._stretches[position]

    def as_keys(self, position: Position) -> list[int]:
        """The tokens that a flow from there reads. A BOS belongs to the start, and to "all"."""
        has_bos = position in ("all", _FIRST_STRETCH)
        return [*range(self.encoded.after_bos.start * has_bos), *self.within(position)]

    @cached_property
    def _stretches(self) -> dict[Position, list[int]]:
        tokens: dict[Position, list[int]] = {x: [] for x in stretches_between(self._pair.positions)}
        if "start" in self._pair.positions:
            raise self._error(
                f'its position "start" would be taken for {_FIRST_STRETCH}. Rename it.'
            )
        # Of two as long, the first in the alphabet, so that the order of `positions=` is no matter.
        longest_first = sorted(self.named, key=lambda x: (len(self.named[x]), x), reverse=True)
        name_at = {index: name for name in longest_first for index in self.named[name]}
        between = _FIRST_STRETCH
        for index in self.encoded.after_bos:
            if index in name_at:
                stretch, between = f"[{name_at[index]}]", f"[after {name_at[index]}]"
            else:
                stretch = _LAST_STRETCH if index == self.encoded.own[-1] else between
            tokens[stretch].append(index)
        return tokens

    def tokens_at(self, position: Position) -> list[int]:
        """Every token of the word at a position."""
        if position not in self._tokens_at:
            self._tokens_at[position] = self._find(position)
        return self._tokens_at[position]

    @cached_property
    def named(self) -> dict[str, list[int]]:
        """The tokens of each of the pair's positions that this prompt has."""
        tokens_by_name = {}
        for name in self._pair.positions:
            with suppress(CircuitError):  # such as a region that is empty in one condition
                tokens_by_name[name] = self.tokens_at(name)
        return tokens_by_name

    def _find(self, position: Position) -> list[int]:
        if not isinstance(position, str):
            return self._tokens_of(position)
        if position == "all":
            return list(self.encoded.after_bos)
        if position == "last":
            return [self.encoded.own[-1]]
        if position == "first_difference":
            return [self._first_difference()]
        if position in self._pair.positions:
            return self._named(position)
        if is_a_stretch(position):
            return self._stretch(position)
        if with_offset := _WITH_OFFSET.fullmatch(position):
            return [self._beside(with_offset)]
        if position.startswith(_BEFORE):
            return [self._before(position.removeprefix(_BEFORE))]
        if position.startswith(_ALL_OF):
            return self.tokens_at(position.removeprefix(_ALL_OF))
        if position == "each":
            raise self._error('at="each" is for sweeps. For all tokens together, use at="all".')
        names = ", ".join([*self._pair.positions, *RESERVED_POSITIONS])
        raise self._error(f'it has no position "{position}". Use a token index or one of: {names}.')

    def with_leading_space(self, tokens: list[int]) -> list[int]:
        """A word's tokens, and its leading space where that is a token of its own."""
        previous = tokens[0] - 1
        is_a_space = previous in self.encoded.own and self.encoded.is_a_space(previous)
        return [previous, *tokens] if is_a_space else tokens

    def span_of(self, position: Position) -> Span | None:
        """The characters that a position names, if it is given by characters or as a word."""
        if not isinstance(position, str):
            return None
        if position not in self._pair.positions:
            name = position.removeprefix(_ALL_OF)
            return self.span_of(name) if name != position else None
        place = self._pair.place(position, self._side)
        if isinstance(place, str):
            try:
                return find_word(place, self.encoded.text)
            except CircuitError as error:
                remedy = f'Give "{position}" as a Span or a token index.'
                raise self._error(f"{error} {remedy}") from None
        return place if isinstance(place, Span) else None

    def _before(self, name: str) -> int:
        """The token at which the model predicts the start of that word."""
        index = self.with_leading_space(self.tokens_at(name))[0] - 1
        if index not in self.encoded.own:
            raise self._error(
                f'no token is before "{name}" in the {self._side} prompt. Use another position.'
            )
        return index

    def _stretch(self, position: str) -> list[int]:
        tokens = self.within(position)
        if not tokens or tokens[-1] - tokens[0] >= len(tokens):
            fact = "has another in its middle" if tokens else "is empty"
            raise self._error(
                f'the stretch "{position}" {fact} in the {self._side} prompt. Use another position,'
                " or leave out this pair."
            )
        return tokens

    def _first_difference(self) -> int:
        clean, corrupted = self._encode("clean").tokens, self._encode("corrupted").tokens
        n_shared = count_shared(clean, corrupted)
        if n_shared == min(len(clean), len(corrupted)):
            raise self._error("no token differs between its prompts. Use another position.")
        return n_shared

    def _beside(self, with_offset: re.Match[str]) -> int:
        anchor = self.tokens_at(with_offset["anchor"])[-1]
        index = anchor + int(with_offset["sign"] + with_offset["distance"])
        if index not in self.encoded.own:
            raise self._error(
                f'"{with_offset[0]}" is outside the {self._side} prompt. Use a smaller offset.'
            )
        return index

    def _named(self, name: str) -> list[int]:
        n_tokens = len(self.encoded.own)
        if (counted := self._pair._facts.counted_in.get(name, n_tokens)) != n_tokens:
            raise self._error(
                f'"{name}" was counted in a prompt of {counted} tokens, by the file\'s '
                f'"seq_labels", and this model reads {n_tokens}. Use the model that the file was '
                'made for, or give words in "word_idxs".'
            )
        span = self.span_of(name)
        if span and span.start == span.end and not self.encoded.touching(span):
            raise self._error(
                f'"{name}" is empty in the {self._side} prompt. Use a position that has words.'
            )
        return self._tokens_of(span or self._pair.place(name, self._side))

    def _tokens_of(self, place: Location) -> list[int]:
        """The tokens that a span touches, or the one at an index into the prompt's own tokens."""
        indices, tokens = self.encoded.own, []
        if isinstance(place, Span):
            tokens = self.encoded.touching(place)
        elif isinstance(place, Integral) and -len(indices) <= place < len(indices):
            tokens = [indices[place]]
        if not tokens:
            raise self._error(
                f"{place!r} is outside the {self._side} prompt's {len(indices)} tokens. "
                "Correct the position."
            )
        return tokens
