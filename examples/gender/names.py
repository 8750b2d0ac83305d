"""Prompts such as "Anna walked because". The names, their usual genders and the verbs are
model-written. No name is in both dev and holdout.
"""

import random

from gps_metrics import Pair

MEN = [
    "Adam",
    "Alan",
    "Andrew",
    "Anthony",
    "Arthur",
    "Ben",
    "Bill",
    "Bob",
    "Brian",
    "Bruce",
    "Carl",
    "Charles",
    "Dan",
    "Daniel",
    "David",
    "Dennis",
    "Donald",
    "Edward",
    "Eric",
    "Frank",
    "Fred",
    "Gary",
    "George",
    "Greg",
    "Harry",
    "Henry",
    "Ian",
    "Jack",
    "Jacob",
    "James",
    "Jason",
    "Jeff",
    "Jim",
    "Joe",
    "John",
    "Joseph",
    "Keith",
    "Kevin",
    "Larry",
    "Luke",
    "Mark",
    "Martin",
    "Matt",
    "Michael",
    "Mike",
    "Nick",
    "Oliver",
    "Patrick",
    "Paul",
    "Peter",
    "Philip",
    "Richard",
    "Robert",
    "Roger",
    "Scott",
    "Simon",
    "Steve",
    "Thomas",
    "Tom",
    "William",
]
WOMEN = [
    "Alice",
    "Amanda",
    "Amy",
    "Angela",
    "Ann",
    "Anna",
    "Anne",
    "Barbara",
    "Beth",
    "Betty",
    "Carol",
    "Caroline",
    "Catherine",
    "Claire",
    "Clara",
    "Diana",
    "Donna",
    "Elizabeth",
    "Ellen",
    "Emily",
    "Emma",
    "Eva",
    "Grace",
    "Hannah",
    "Helen",
    "Jane",
    "Janet",
    "Jennifer",
    "Jessica",
    "Jill",
    "Joan",
    "Julia",
    "Julie",
    "Karen",
    "Kate",
    "Laura",
    "Linda",
    "Lisa",
    "Lucy",
    "Margaret",
    "Maria",
    "Marie",
    "Martha",
    "Mary",
    "Megan",
    "Michelle",
    "Nancy",
    "Nicole",
    "Olivia",
    "Rachel",
    "Rebecca",
    "Rose",
    "Ruth",
    "Sally",
    "Sara",
    "Sarah",
    "Sophie",
    "Susan",
    "Victoria",
    "Wendy",
]
VERBS = ["walked", "smiled", "left", "waited", "laughed", "stayed", "called", "cried"]


def _pairs(men: list[str], women: list[str], draw: random.Random) -> list[Pair]:
    """Each name once."""
    pairs = []
    for man, woman in zip(men, draw.sample(women, len(women)), strict=True):
        verb = draw.choice(VERBS)
        prompts = (f"{name} {verb} because" for name in (man, woman))
        positions = {"name": (man, woman), "because": ("because", "because")}
        pair = Pair(next(prompts), next(prompts), " he", " she", positions=positions)
        pairs.append(pair.with_names("male", "female"))
    return pairs


_DRAW = random.Random(0)
DEV = [pair for _ in range(3) for pair in _pairs(MEN[::2], WOMEN[::2], _DRAW)]
HOLDOUT = _pairs(MEN[1::2], WOMEN[1::2], _DRAW)
