"""Indirect-object prompts.

The templates and word lists are model-written, in the manner of the paper's.
"""

import random
from itertools import cycle, islice, product

from gps_metrics import Pair, Span

TEMPLATES = [
    "When {0} and {1} arrived at the {place}, {2} gave a {thing} to",
    "After {0} and {1} walked to the {place}, {2} handed a {thing} to",
    "While {0} and {1} were waiting at the {place}, {2} gave a {thing} to",
    "Later, {0} and {1} drove to the {place}. {2} gave a {thing} to",
    "Yesterday, {0} and {1} spent the day at the {place}. {2} wanted to give a {thing} to",
    "Once {0} and {1} had left the {place}, {2} offered a {thing} to",
    "Today {0} and {1} bought a {thing} at the {place}. {2} gave it to",
    "Then {0} and {1} met outside the {place}, and {2} said to",
]
NAMES = [
    *(
        "Alice",
        "Anna",
        "Ben",
        "Carl",
        "Claire",
        "Dan",
        "David",
        "Diana",
        "Emma",
        "Eric",
        "Frank",
        "George",
        "Grace",
    ),
    *(
        "Hannah",
        "Helen",
        "Henry",
        "Jack",
        "James",
        "Jane",
        "John",
        "Julia",
        "Karen",
        "Kate",
        "Kevin",
        "Laura",
        "Lucy",
    ),
    *(
        "Luke",
        "Maria",
        "Martin",
        "Mary",
        "Nancy",
        "Oliver",
        "Paul",
        "Peter",
        "Rachel",
        "Sam",
        "Sarah",
        "Simon",
        "Tom",
    ),
]
PLACES = ["market", "library", "beach", "airport", "museum", "park", "hotel", "bank"]
THINGS = ["book", "key", "ticket", "flower", "letter", "coin", "sandwich", "pen"]


def ioi_pairs(count: int, *, seed: int = 0, templates: list[str] = TEMPLATES) -> list[Pair]:
    """Prompts in which the subject S is named twice and the answer IO once, against three unrelated
    names.

    Every template comes in both orders of IO and S; `frame` numbers those. All words are one GPT-2
    token.
    """
    draw, pairs = random.Random(seed), []
    for frame, (template, io_first) in islice(
        cycle(enumerate(product(templates, (True, False)))), count
    ):
        io, subject, *others = draw.sample(NAMES, 5)
        words = {"place": draw.choice(PLACES), "thing": draw.choice(THINGS)}
        order = ["IO", "S1", "S2"] if io_first else ["S1", "IO", "S2"]
        names = [io if position == "IO" else subject for position in order]
        clean, corrupted = (template.format(*each, **words) for each in (names, others))
        positions = {
            position: (_span(template, slot, names, words), _span(template, slot, others, words))
            for slot, position in enumerate(order)
        }
        pairs.append(
            Pair(clean, corrupted, f" {io}", f" {subject}", positions=positions, frame=frame)
        )
    return pairs


def _span(template: str, slot: int, names: list[str], words: dict[str, str]) -> Span:
    start = len(template.partition(f"{{{slot}}}")[0].format(*names, **words))
    return Span(start, start + len(names[slot]))
