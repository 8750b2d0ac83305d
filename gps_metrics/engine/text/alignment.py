"""Which token of a source prompt each token of a target takes its value from.

Prompts of equal length match index by index. For others:

1. The last tokens match, and so do the positions that both prompts name.
2. Between those, stretches with equally many words match word by word, and others by the fewest
   words replaced, added or dropped. A diff would match a swapped name with itself, and miss it.
3. Within a word, or words that differ, tokens match from the end. One that is left over takes the
   first of its counterpart; without a counterpart, the token before the gap, or the prompt's first.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from rapidfuzz.distance import Levenshtein

from gps_metrics.data.sites import Position
from gps_metrics.engine.text.positions import Positions
from gps_metrics.engine.text.prompts import EncodedPrompt

# A place between tokens or words, in the target and in the source: the indices of those after it.
_Cut = tuple[int, int]


def matching_tokens(target: Positions, source: Positions, position: Position) -> list[int]:
    """For each of the target's tokens at a position, the index of the source's."""
    wanted, offered = target.indices(position), source.indices(position)
    if len(wanted) == len(offered):
        return offered
    if position == "all":
        return _align_prompts(target, source)
    return _align(target.encoded, source.encoded, _as_range(wanted), _as_range(offered))


def _align_prompts(target: Positions, source: Positions) -> list[int]:
    ours, theirs = target.encoded, source.encoded
    names = [name for name in target.named if name in source.named]
    anchors = [(_as_range(target.named[name]), _as_range(source.named[name])) for name in names]
    wanted, offered = ours.after_bos, theirs.after_bos
    anchors = [(a, b) for a, b in anchors if a.start in wanted and b.start in offered]
    anchors.append((ours.words[-1], theirs.words[-1]))

    # Anchors that have changed places cut nothing, though they still match each other below.
    cuts = {cut for a, b in anchors for cut in [(a.start, b.start), (a.stop, b.stop)]}
    in_order = sorted(cut for cut in cuts if not any(_cross(cut, other) for other in cuts))
    bounds = [(wanted.start, offered.start), *in_order, (wanted.stop, offered.stop)]
    matches: list[int] = []
    for (our_start, their_start), (our_stop, their_stop) in pairwise(bounds):
        matches += _align(ours, theirs, range(our_start, our_stop), range(their_start, their_stop))

    # The narrowest has the last word, and then the last token.
    match_of = dict(zip(wanted, matches, strict=True))
    for word, counterpart in sorted(anchors[:-1], key=lambda anchor: -len(anchor[0])):
        match_of.update(zip(word, _align(ours, theirs, word, counterpart), strict=True))
    match_of[ours.own[-1]] = theirs.own[-1]
    return list(match_of.values())


def _cross(cut: _Cut, other: _Cut) -> bool:
    return (cut[0] - other[0]) * (cut[1] - other[1]) < 0


def _align(ours: EncodedPrompt, theirs: EncodedPrompt, wanted: range, offered: range) -> list[int]:
    """For a stretch of the target's tokens, and the source's stretch."""
    our_words, their_words = ours.words_within(wanted), theirs.words_within(offered)
    blocks = [(our_words, their_words, offered.start)]
    if len(our_words) != len(their_words):
        texts = list(map(ours.word_text, our_words)), list(map(theirs.word_text, their_words))
        starts = [*(word.start for word in their_words), offered.stop]
        cuts = pairwise(_around_equal_words(*texts))
        blocks = [(our_words[a:b], their_words[c:d], starts[c]) for (a, c), (b, d) in cuts]

    matches: list[int] = []
    for some, counterparts, their_start in blocks:
        if len(some) == len(counterparts):
            for word, counterpart in zip(some, counterparts, strict=True):
                matches += _from_the_end(len(word), counterpart)
        elif counterparts:
            matches += _from_the_end(sum(map(len, some)), range(their_start, counterparts[-1].stop))
        else:
            matches += [max(their_start - 1, theirs.after_bos.start)] * sum(map(len, some))
    return matches


def _around_equal_words(ours: Sequence[str], theirs: Sequence[str]) -> Iterator[_Cut]:
    """Cuts between words: at both ends, and around those that the fewest edits leave in place."""
    yield 0, 0
    # The last block is an empty one, at the end.
    for our_start, their_start, size in Levenshtein.editops(ours, theirs).as_matching_blocks():
        yield our_start, their_start
        yield our_start + size, their_start + size


def _from_the_end(count: int, offered: range) -> list[int]:
    return [max(index, offered.start) for index in range(offered.stop - count, offered.stop)]


def _as_range(adjacent: list[int]) -> range:
    return range(adjacent[0], adjacent[-1] + 1)
