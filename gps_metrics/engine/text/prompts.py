"""A prompt as tokens, and the way between its characters, its words and those tokens."""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from gps_metrics.data.inputs.pairs import Span
from gps_metrics.data.inputs.writing_systems import SPACED_WORD_OR_CHARACTER, WORD, takes_a_space
from gps_metrics.engine.request import Prompt


@dataclass(frozen=True, eq=False)
class EncodedPrompt:
    """A prompt's text and tokens. Token indices count an added BOS."""

    text: str
    tokens: Prompt
    # The start and end in `text` of each token but an added BOS. As tuples they would take ten
    # times the memory, which shows with long prompts.
    offsets: np.ndarray
    starts_with_bos: bool = False  # an added one, or the text's own

    @property
    def own(self) -> range:
        """The indices of the tokens that spell the text."""
        return range(len(self.tokens) - len(self.offsets), len(self.tokens))

    @property
    def after_bos(self) -> range:
        """The indices of all its tokens but a BOS, unless that is the only one."""
        return range(int(self.starts_with_bos and len(self.tokens) > 1), len(self.tokens))

    @cached_property
    def starts(self) -> list[bytes]:
        """For each token, a digest of the tokens up to and including it."""
        digest, digests = hashlib.sha256(), []
        for token in self.tokens:
            digest.update(token.to_bytes(4))
            digests.append(digest.digest()[:8])
        return digests

    def span_of(self, first: int, last: int) -> Span:
        """The characters of the tokens from `first` through `last`."""
        added = self.own.start
        return Span(int(self.offsets[first - added, 0]), int(self.offsets[last - added, 1]))

    def text_of(self, first: int, last: int) -> str:
        """The characters of the tokens from `first` through `last`, as text."""
        span = self.span_of(first, last)
        return self.text[span.start : span.end]

    @cached_property
    def words(self) -> list[range]:
        """The token indices of each word. A punctuation mark counts as one."""
        spans = [word.span() for word in WORD.finditer(self.text)]
        start_of_word = {at: start for start, end in spans for at in range(start, end)}

        def word_of(index: int) -> int:
            last_character = self.span_of(index, index).end - 1
            return start_of_word.get(last_character, last_character)

        groups = [list(indices) for _, indices in groupby(self.own, word_of)]
        return [range(indices[0], indices[-1] + 1) for indices in groups]

    def words_within(self, tokens: range) -> list[range]:
        """`words`, cut down to those tokens."""
        parts = (range(max(w.start, tokens.start), min(w.stop, tokens.stop)) for w in self.words)
        return list(filter(None, parts))

    def word_text(self, word: range) -> str:
        """The text of those tokens, without the space around it."""
        return self.text_of(word[0], word[-1]).strip()

    def is_a_space(self, index: int) -> bool:
        """Whether that token is a space and no more. Some tokenizers give it no characters."""
        return self.text_of(index, index) in ("", " ")

    def ends_a_word(self, index: int) -> bool:
        """Whether a space could follow that token, and no letter or digit does."""
        end = self.span_of(index, index).end
        following = self.text[end : end + 1]
        goes_on = bool(following) and unicodedata.category(following)[0] in "LNM"
        is_in_a_character = index + 1 in self.own and self.span_of(index + 1, index + 1).start < end
        return end > 0 and takes_a_space(self.text[end - 1]) and not (goes_on or is_in_a_character)

    def touching(self, span: Span) -> list[int]:
        """The indices of the tokens that have a character in the span."""
        starts, ends = self.offsets.T
        (numbers,) = np.nonzero((starts < span.end) & (ends > span.start))
        return (numbers + self.own.start).tolist()


def labelled_words(encoded: EncodedPrompt, start: int) -> list[tuple[str, list[int]]]:
    """Its `words` with their tokens, for a figure. What precedes the character `start` is one."""
    earlier = [index for index in encoded.own if encoded.span_of(index, index).end <= start]
    labelled = [("(BOS)", [0])] if encoded.own.start else []
    labelled += [("(earlier text)", earlier)] if earlier else []
    for word in encoded.words_within(encoded.own[len(earlier) :]):
        label = encoded.word_text(word) or repr(encoded.text_of(word[0], word[-1]))
        labelled.append((label, list(word)))
    return labelled


class SpacedWord(NamedTuple):
    """A word as a reader meets it: with its punctuation, unlike one of `EncodedPrompt.words`.

    Its `tokens` include the white space before it.
    """

    text: str
    tokens: range


def tokens_of_words(encoded: EncodedPrompt, spans: Sequence[Span]) -> list[range]:
    """For each of the spans, which are in order, the tokens that start before its end and not
    before that of the one before it. So no token is counted twice, or left out between them.
    """
    token_starts = np.maximum.accumulate(encoded.offsets[:, 0])
    stops = np.searchsorted(token_starts, [span.end for span in spans]) + encoded.own.start
    return list(map(range, [encoded.own.start, *stops[:-1].tolist()], stops.tolist()))


def shares_a_token(encoded: EncodedPrompt, span: Span, tokens: range) -> bool:
    """Whether the word at `span`, which has those `tokens`, starts within an earlier token."""
    previous = tokens.start - 1
    return previous in encoded.own and encoded.span_of(previous, previous).end > span.start


def words_of(encoded: EncodedPrompt, markers: frozenset[int]) -> list[SpacedWord]:
    """What stands between spaces and `markers`; each marker; and any white space at the end.

    Words that share a token are one.
    """
    spans, start = [], 0
    for index in (index for index in encoded.own if encoded.tokens[index] in markers):
        marker = encoded.span_of(index, index)
        spans += [*_spans_between(encoded.text, start, marker.start), marker]
        start = marker.end
    spans += _spans_between(encoded.text, start, len(encoded.text))

    merged: list[range] = []
    for span, tokens in zip(spans, tokens_of_words(encoded, spans), strict=False):
        if merged and shares_a_token(encoded, span, tokens):
            merged[-1] = range(merged[-1].start, tokens.stop)
        elif tokens:
            merged.append(tokens)
    words = [SpacedWord(encoded.word_text(tokens), tokens) for tokens in merged]
    rest = range(merged[-1].stop if merged else encoded.own.start, encoded.own.stop)
    ending = encoded.text[len(encoded.text.rstrip()) :]
    return [*words, SpacedWord(ending, rest)] if rest else words


def _spans_between(text: str, start: int, end: int) -> list[Span]:
    return [Span(*word.span()) for word in SPACED_WORD_OR_CHARACTER.finditer(text, start, end)]
