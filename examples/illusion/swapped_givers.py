"""Indirect-object prompts that differ in who gives, and so in where the answer was named."""

from dataclasses import astuple

from ioi_prompts import ioi_pairs

from gps_metrics import Pair


def swapped_givers(count: int, seed: int) -> list[Pair]:
    """For "Anna and Ben ..., Ben gave a key to", the same with "Anna gave a key to"."""
    pairs = []
    for pair in ioi_pairs(count, seed=seed):
        start, end = astuple(pair.place("S2", "clean"))
        swapped = pair.clean[:start] + pair.answer.strip() + pair.clean[end:]
        pairs.append(Pair(pair.clean, swapped, pair.answer, pair.foil))
    return pairs
