"""Hypothesis strategies for sentences.

They fill frames, so whatever they shrink to is grammatical.
"""

from collections.abc import Sequence

from hypothesis import strategies as st

from gps_metrics.data.errors import NotApplicable
from gps_metrics.garden_path.stimuli import Control, Item, Reading, Stimuli, WordLists, slots_of


def word_lists(stimuli: Stimuli) -> WordLists:
    if stimuli.words is None:
        raise NotApplicable(
            "The stimuli have no word lists to generate sentences from. Add a words.toml."
        )
    return stimuli.words


def _fillers(
    stimuli: Stimuli, frames: Sequence[str], word: str
) -> st.SearchStrategy[dict[str, str]]:
    """A word for each slot of the frames; none repeats `word`,
    which must stand in a sentence once.
    """
    slots = dict.fromkeys(slot for frame in frames for slot in slots_of(frame))
    lists = word_lists(stimuli).lists
    others = {
        slot: st.sampled_from(lists[slot]).filter(lambda filler: filler != word) for slot in slots
    }
    return st.fixed_dictionaries(others | {"word": st.just(word)})


def words(stimuli: Stimuli) -> st.SearchStrategy[str]:
    """Words that can be a verb or a noun."""
    return st.sampled_from(word_lists(stimuli).lists["word"])


@st.composite
def controls(
    draw: st.DrawFn, stimuli: Stimuli, reading: Reading, word: str | None = None
) -> Control:
    """A sentence in which the word clearly has that reading."""
    word = word or draw(words(stimuli))
    frame = draw(st.sampled_from(getattr(word_lists(stimuli).frames, reading)))
    return Control(frame.format(**draw(_fillers(stimuli, [frame], word))), word, reading)


@st.composite
def control_pairs(draw: st.DrawFn, stimuli: Stimuli) -> tuple[Control, Control]:
    """One word in a verb frame and in a noun frame."""
    word = draw(words(stimuli))
    return draw(controls(stimuli, "verb", word)), draw(controls(stimuli, "noun", word))


@st.composite
def items(draw: st.DrawFn, stimuli: Stimuli) -> Item:
    """A garden path with its twin and its clear sentence."""
    known = word_lists(stimuli).frames
    frames = [known.garden_path, known.twin, known.clear]
    word = draw(words(stimuli))
    fillers = draw(_fillers(stimuli, frames, word))
    return Item(word, *(frame.format(**fillers) for frame in frames))
