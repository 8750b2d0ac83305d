"""Sentences for finding a direction, and for testing it. All are model-written."""

import re

from gps_metrics import Pair

# Each frame is filled once with something of the sea, and once with something else.
_FRAMES = [
    ("We spent the whole day {}", "on the beach", "in the office"),
    ("She painted a picture of {}", "the ocean", "the station"),
    ("He told us a long story about {}", "the sea", "the bank"),
    ("From the window you can see {}", "the waves", "the traffic"),
    ("The children were looking for {}", "seashells", "pencils"),
    ("My uncle used to work on {}", "a fishing boat", "a building site"),
    ("The book is mostly about {}", "whales", "taxes"),
    ("In the morning we walked along {}", "the shore", "the corridor"),
    ("They made a film about {}", "coral reefs", "card games"),
    ("I still remember the sound of {}", "the surf", "the printer"),
    ("Nobody had warned us about {}", "the tide", "the rent"),
    ("Last summer she learned to {}", "sail", "type"),
    ("The photograph shows {}", "a dolphin", "a bicycle"),
    ("He has always wanted to live by {}", "the coast", "the library"),
    ("The teacher asked us to draw {}", "the harbour", "the kitchen"),
    ("There was a strong smell of {}", "seaweed", "coffee"),
]
CONTRASTS = [Pair(frame.format(sea), frame.format(other)) for frame, sea, other in _FRAMES]

DEV = [
    "Describe a place that you like.",
    "Give me an idea for the weekend.",
    "Write a line of poetry.",
    "Suggest a name for a new cafe.",
    "What should I draw today?",
    "Tell me something interesting.",
    "Start a bedtime story.",
    "What is a good hobby?",
]
HOLDOUT = [
    "Write the first sentence of a novel.",
    "What should I photograph tomorrow?",
    "Suggest a theme for a party.",
    "Describe a beautiful view.",
    "Give me a topic for a school essay.",
    "Tell me about a happy memory.",
    "Where should I go for a walk?",
    "Invent a title for a song.",
    "Name an animal and describe it.",
    "What would make a good present?",
    "Describe a dream.",
    "Suggest a job that I might enjoy.",
    "Write a short greeting for a postcard.",
    "What could a documentary be about?",
    "Describe a sound that helps people relax.",
    "Give me an idea for a painting.",
    "Tell me a fact about nature.",
    "Make up a character for a game.",
    "What should I read about next?",
    "Describe a perfect morning.",
]
# For the side effect. None is about the sea.
ORDINARY = [
    "The meeting was moved to Thursday because the manager was ill.",
    "Boil the potatoes for twenty minutes, and then drain them.",
    "The train to the capital leaves from the second platform.",
    "She saved the file and turned off her computer.",
    "Prices rose more slowly this year than most people had expected.",
    "The boy tied his shoes and ran to catch the bus.",
    "A triangle has three sides, and its angles add up to 180 degrees.",
    "They painted the bedroom yellow before the baby was born.",
    "The court will hear the case again in the spring.",
    "He plays the piano well, but he cannot read music.",
    "Please keep your receipt in case you need to return the coat.",
    "The team scored twice in the last ten minutes of the match.",
]

_SEA_WORDS = re.compile(
    r"\b(seas?|oceans?|oceanic|beach(es)?|waves?|shores?|shoreline|coasts?|coastal|coastline|tides?"
    r"|marine|underwater|corals?|reefs?|whales?|dolphins?|sail(s|ing|ors?)?|seashells?|seaweed)\b",
    re.IGNORECASE,
)


def mentions_the_sea(text: str) -> bool:
    """It has one of a fixed list of words, such as "ocean", "waves" or "sail"."""
    return bool(_SEA_WORDS.search(text))


def is_fluent(text: str) -> bool:
    """A crude test: it has words, and at least two thirds of them differ."""
    words = re.findall(r"\w+", text.lower())
    return len(words) >= 3 and len(set(words)) >= 2 / 3 * len(words)
