"""The slow reference's prompts, and how it aligns them. It imports nothing from the library."""

from itertools import groupby
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

SUFFIX = "s"  # a word that ends in it has two tokens


class Text(NamedTuple):
    """A prompt's words, of which the one at `named` has the position "name"."""

    words: tuple[str, ...]
    named: int

    def __str__(self):
        return " ".join(self.words)

    def tokens_by_word(self):
        """Indices into the prompt, in which the BOS is 0."""
        indices = iter(range(1, 100))
        return [[next(indices) for _ in range(1 + word.endswith(SUFFIX))] for word in self.words]

    def indices(self, position):
        by_word = self.tokens_by_word()
        return {
            "all": [index for word in by_word for index in word],
            "all of name": by_word[self.named],
            "name": by_word[self.named][-1:],
            "last": by_word[-1][-1:],
        }[position]


def matching(target, source, position):
    """The source's token for each of the target's at that position."""
    wanted, offered = target.indices(position), source.indices(position)
    if position != "all" or len(wanted) == len(offered):
        return _from_the_end(wanted, offered)
    matched = []
    for stretches in zip(_stretches(target), _stretches(source), strict=True):
        matched += _match_stretches(target, source, *stretches)
    return matched


def _stretches(text):
    last = len(text.words) - 1
    cuts = [0, text.named, text.named + 1, last, last + 1]
    return [range(cuts[n], cuts[n + 1]) for n in range(4)]


def _match_stretches(target, source, ours, theirs):
    our_tokens, their_tokens = target.tokens_by_word(), source.tokens_by_word()
    blocks = [(ours, theirs)]
    if len(ours) != len(theirs):
        words = [target.words[n] for n in ours], [source.words[n] for n in theirs]
        by_kind = groupby(Levenshtein.opcodes(*words), key=lambda edit: edit.tag == "equal")
        blocks = [
            (ours[run[0].src_start : run[-1].src_end], theirs[run[0].dest_start : run[-1].dest_end])
            for run in [list(edits) for _, edits in by_kind]
        ]
    matched = []
    for some, others in blocks:
        if len(some) == len(others):
            for one, other in zip(some, others, strict=True):
                matched += _from_the_end(our_tokens[one], their_tokens[other])
        else:
            before = their_tokens[others.start - 1][-1] if others.start else 1
            offered = [index for n in others for index in their_tokens[n]] or [before]
            matched += _from_the_end([index for n in some for index in our_tokens[n]], offered)
    return matched


def _from_the_end(wanted, offered):
    padded = offered[:1] * len(wanted) + offered
    return padded[len(padded) - len(wanted) :]
