"""Greater-than prompts, after Hanna, Liu and Variengien 2023. The nouns are model-written."""

import random
from collections.abc import Callable
from typing import Any

from gps_metrics import Pair, Prediction, Span

NOUNS = """war siege voyage reign feud famine expedition rebellion trial drought marriage campaign
    dispute occupation project journey conflict plague alliance construction decline exile
    friendship investigation blockade dynasty pilgrimage rivalry truce migration""".split()  # noqa: SIM905


def year_pairs(tokenizer: Any, count: int, *, seed: int = 0) -> list[Pair]:
    """Such as "The war lasted from the year 1732 to the year 17", against 1701.

    A year must be read as its century and two digits, which rules out the commonest ones. The same
    `seed` gives the same pairs, and no two of them are alike.
    """

    def splits(century: int, year: int) -> bool:
        tokens = tokenizer.encode(f" {century}{year:02}", add_special_tokens=False)
        return [tokenizer.decode(token) for token in tokens] == [f" {century}", f"{year:02}"]

    centuries = [century for century in range(11, 18) if splits(century, 1)]
    years = [(c, year) for c in centuries for year in range(2, 99) if splits(c, year)]
    every = [(noun, *year) for noun in NOUNS for year in years]
    return [_pair(*drawn) for drawn in random.Random(seed).sample(every, count)]


def _pair(noun: str, century: int, year: int) -> Pair:
    start = f"The {noun} lasted from the year {century}"
    clean, corrupted = (f"{start}{digits:02} to the year {century}" for digits in (year, 1))
    return Pair(clean, corrupted, positions={"year": Span(len(start), len(start) + 2)}, year=year)


def probability_difference(tokenizer: Any) -> Callable[[Prediction], Any]:
    """A metric: the probability of the years after the clean prompt's, less that of the others."""
    tokens = tokenizer.convert_tokens_to_ids([f"{year:02}" for year in range(100)])

    def later_minus_earlier(prediction: Prediction) -> Any:
        probabilities, first_later = prediction.log_probs[tokens].exp(), prediction.pair.year + 1
        return probabilities[first_later:].sum() - probabilities[:first_later].sum()

    return later_minus_earlier
