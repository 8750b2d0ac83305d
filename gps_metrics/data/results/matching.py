"""Telling pairs that have no id apart by their content, since their index changes when a list is
reordered.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping

from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.inputs.spaces import SPACES

# For each item that is named by its index: a digest of its prompts and answers.
Contents = Mapping[str, str]


def contents_of(pairs: Mapping[str, Pair]) -> dict[str, str]:
    return {
        item: digest(pair.clean, pair.corrupted, pair.answer, pair.foil)
        for item, pair in pairs.items()
        if pair.id is None
    }


def prompt_digest(prompt: str) -> str:
    """By which a circuit or a direction knows a prompt that it was chosen on, however spaced."""
    return digest(prompt.rstrip(SPACES))


def digest(*content: object) -> str:
    """A short name for some text, which is the same in every process."""
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:12]


def moved(first: Contents, other: Contents) -> dict[str, str]:
    """For each of `first` that stands at another index in `other`, that index."""
    places = defaultdict(list)
    for item, content in other.items():
        if first.get(item) != content:
            places[content].append(item)
    now_at = {}
    for item, content in first.items():
        if other.get(item) != content and places[content]:
            now_at[item] = places[content].pop(0)
    return now_at
