"""Which token of a source prompt each token of a target takes its value from.

Prompts of equal length match index by index. For others:

1. The last tokens match, and so do the positions that both prompts name.
2. Between those, stretches with equally many words match word by word, and others by the fewest
   words replaced, added or dropped. A diff would match a swapped name with itself, and miss it.
3. Within a word, or words that differ, tokens match from the end. One that is left over takes the
   first of its counterpart; without a counterpart, the token before the gap, or the prompt's first.

A mean aligns every source to every target. So steps 1 and 2 see only two prompts' outlines and
which of their words are equal, which the prompts of a few templates share. Step 3 is arithmetic,
for all sources at once.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import combinations, pairwise, repeat
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from gps_metrics.data.sites import Position
from gps_metrics.engine.text.positions import Positions

# A place between pieces or words, in the target and in the source: the indices of those after it.
_Cut = tuple[int, int]
# A prompt's spelling has a letter for each word, which is the same for words that are equal. These
# two stand for no word, and for any that the target lacks.
_PADDING, _OTHER_WORD = 0, 1
_REMEMBERED = 2**15


def matching_tokens(target: Positions, source: Positions, position: Position) -> list[int]:
    """For each of the target's tokens at a position, the index of the source's."""
    if len(target.indices(position)) == len(source.indices(position)):
        return source.indices(position)
    return Sources([source], position).matching(target)[0].tolist()


class Sources:
    """Prompts whose tokens at a position are aligned to those of any target."""

    def __init__(self, prompts: Sequence[Positions], position: Position) -> None:
        self._position, self._blocks = position, lru_cache(_REMEMBERED)(_blocks)
        pieces = [_Pieces(prompt, position) for prompt in prompts]
        self._outlines = np.array([each.outline for each in pieces])
        self._edges = _padded([each.edges for each in pieces])
        self._counts = np.array([each.edges[-1] - each.edges[0] for each in pieces])
        self._after_bos = np.array([[prompt.encoded.after_bos.start] for prompt in prompts])
        texts = dict.fromkeys(text for each in pieces for text in each.texts)
        self._number_of = {text: number for number, text in enumerate(texts, start=_PADDING + 1)}
        self._words = _padded([[self._number_of[text] for text in each.texts] for each in pieces])

    def matching(self, target: Positions) -> np.ndarray:
        """[source, token]: `matching_tokens` in each."""
        ours = _Pieces(target, self._position)
        matches = self._edges[:, :1] + np.arange(ours.edges[-1] - ours.edges[0], dtype=np.int32)
        (unequal,) = np.nonzero(self._counts != matches.shape[1])
        if len(unequal):
            matches[unequal] = self._aligned(ours, unequal)
        return matches

    def _aligned(self, ours: "_Pieces", sources: np.ndarray) -> np.ndarray:
        spelling, spellings = self._spellings(ours.texts, sources)
        outlines = self._outlines[sources]
        found = map(self._blocks, repeat(ours.outline), repeat(spelling), outlines, spellings)
        by_piece = np.frombuffer(b"".join(found), np.int32).reshape(len(sources), -1, 3)

        # Each is [source, token]: the edges of the block that the token is in.
        our_edges, rows = np.array(ours.edges, np.int32), sources[:, None] * self._edges.shape[1]
        by_token = by_piece.repeat(np.diff(our_edges), axis=1)
        our_stop = our_edges.take(by_token[..., 0])
        start, stop = (self._edges.take(rows + by_token[..., column]) for column in (1, 2))
        from_the_end = stop - our_stop + np.arange(our_edges[0], our_edges[-1], dtype=np.int32)
        before_the_gap = np.maximum(start - 1, self._after_bos[sources])
        matches = np.where(start < stop, np.maximum(from_the_end, start), before_the_gap)
        if ours.outline.is_whole:
            matches[:, -1] = self._edges[sources, 0] + self._counts[sources] - 1
        return matches

    def _spellings(self, texts: Sequence[str], sources: np.ndarray) -> tuple[str, list[str]]:
        """Of a target with those words, and in its letters, of each source."""
        letter_of = {text: letter for letter, text in enumerate(texts, start=_OTHER_WORD + 1)}
        letters = np.full(len(self._number_of) + 1, _OTHER_WORD, np.uint32)
        letters[[self._number_of.get(text, _PADDING) for text in letter_of]] = [*letter_of.values()]
        letters[_PADDING] = _PADDING
        spelt = letters.take(self._words[sources]).view(f"U{self._words.shape[1]}")
        return "".join(chr(letter_of[text]) for text in texts), spelt[:, 0].tolist()


class _Pieces:
    """A prompt's tokens at a position, cut at the `edges` of its words and its named positions.

    `texts` are those of its outline's `parts`.
    """

    def __init__(self, prompt: Positions, position: Position) -> None:
        tokens, is_whole = _as_range(prompt.indices(position)), position == "all"
        words = prompt.encoded.words_within(tokens)
        given = prompt.named.items() if is_whole else ()
        named = {name: _as_range(its) for name, its in given if its[0] in tokens}
        spans = [*words, *named.values()]
        self.edges = sorted({edge for span in spans for edge in (span.start, span.stop)})
        number_of = {edge: number for number, edge in enumerate(self.edges)}

        def in_pieces(span: range) -> range:
            return range(number_of[span.start], number_of[span.stop])

        widest_first = sorted(named, key=lambda name: -len(named[name]))
        anchors = tuple((name, in_pieces(named[name])) for name in widest_first)
        self.outline = _shared_outline(tuple(map(in_pieces, words)), anchors, is_whole)
        in_tokens = (range(self.edges[x.start], self.edges[x.stop]) for x in self.outline.parts)
        self.texts = list(map(prompt.encoded.word_text, in_tokens))


class _Outline:
    """The pieces of each word and of each named position, whatever their tokens and texts."""

    def __init__(
        self, words: Sequence[range], named: Sequence[tuple[str, range]], is_whole: bool
    ) -> None:
        self.words, self.named, self.is_whole = words, dict(named), is_whole

    @cached_property
    def parts(self) -> dict[range, int]:
        """The words, and all that a cut may leave of one, each with its place in a spelling."""
        edges = (range(word.start, word.stop + 1) for word in self.words)
        parts = (range(*ends) for of_word in edges for ends in combinations(of_word, 2))
        return {part: place for place, part in enumerate(parts)}

    def within(self, pieces: range) -> "_Stretch":
        """Its words, cut down to those pieces."""
        cut = (range(max(w.start, pieces.start), min(w.stop, pieces.stop)) for w in self.words)
        words = list(filter(None, cut))
        return _Stretch([*(w.start for w in words), pieces.stop], [self.parts[w] for w in words])


# So that outlines are compared by identity, which is quick.
_shared_outline = lru_cache(_REMEMBERED)(_Outline)


class _Stretch(NamedTuple):
    """Adjacent words: their `edges` in pieces, and their `places` in the prompt's spelling."""

    edges: list[int]
    places: list[int]


def _blocks(ours: _Outline, our_spelling: str, theirs: _Outline, their_spelling: str) -> bytes:
    """For each of our pieces: where its block ends, and where the counterpart starts and ends."""
    blocks = [(0, 0, 0)] * ours.words[-1].stop
    for wanted, offered in _stretches(ours, theirs):
        cuts: Sequence[_Cut] = [(0, 0), (len(wanted.places), len(offered.places))]
        if len(wanted.places) != len(offered.places):
            our_words = [our_spelling[place] for place in wanted.places]
            their_words = [their_spelling[place] for place in offered.places]
            cuts = list(_around_equal_words(our_words, their_words))
        for (a, c), (b, d) in pairwise(_word_by_word(cuts)):
            start, stop = wanted.edges[a], wanted.edges[b]
            blocks[start:stop] = [(stop, offered.edges[c], offered.edges[d])] * (stop - start)
    return np.array(blocks, np.int32).tobytes()


@lru_cache(_REMEMBERED)
def _stretches(ours: _Outline, theirs: _Outline) -> list[tuple[_Stretch, _Stretch]]:
    """Those that match: between the anchors, and then the named ones, the narrowest last."""
    named = [(its, theirs.named[name]) for name, its in ours.named.items() if name in theirs.named]
    anchors = [*named, (ours.words[-1], theirs.words[-1])] if ours.is_whole else []
    # Anchors that have changed places cut nothing, though they still match each other.
    cuts = {cut for a, b in anchors for cut in [(a.start, b.start), (a.stop, b.stop)]}
    in_order = sorted(cut for cut in cuts if not any(_cross(cut, other) for other in cuts))
    bounds = [(0, 0), *in_order, (ours.words[-1].stop, theirs.words[-1].stop)]
    between = [(range(a, b), range(c, d)) for (a, c), (b, d) in pairwise(bounds) if a < b]
    return [(ours.within(a), theirs.within(b)) for a, b in [*between, *named]]


def _cross(cut: _Cut, other: _Cut) -> bool:
    return (cut[0] - other[0]) * (cut[1] - other[1]) < 0


def _around_equal_words(ours: Sequence[str], theirs: Sequence[str]) -> Iterator[_Cut]:
    """Cuts between words: at both ends, and around those that the fewest edits leave in place."""
    yield 0, 0
    # The last block is an empty one, at the end.
    for our_start, their_start, size in Levenshtein.editops(ours, theirs).as_matching_blocks():
        yield our_start, their_start
        yield our_start + size, their_start + size


def _word_by_word(cuts: Sequence[_Cut]) -> Iterator[_Cut]:
    """The cuts, and where two have equally many words between them, one after each of those."""
    yield cuts[0]
    for (a, c), (b, d) in pairwise(cuts):
        if b - a == d - c:
            yield from zip(range(a + 1, b + 1), range(c + 1, d + 1), strict=True)
        else:
            yield b, d


def _padded(rows: Sequence[list[int]]) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([row + [_PADDING] * (width - len(row)) for row in rows], np.int32)


def _as_range(adjacent: list[int]) -> range:
    return range(adjacent[0], adjacent[-1] + 1)
