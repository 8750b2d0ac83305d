"""Texts of which one starts with all the tokens of another, and so is part of its probability."""

from collections.abc import Collection, Sequence

from gps_metrics.engine.request import Prompt


def overlap(one: Prompt, other: Prompt, enders: Collection[int] | None = None) -> bool:
    """Whether the shorter cannot be the less probable. With `enders`, one of those follows each."""
    shorter, longer = sorted((one, other), key=len)
    if len(shorter) == len(longer) or longer[: len(shorter)] != shorter:
        return False
    return enders is None or longer[len(shorter)] in enders


def distinct_events(texts: Sequence[Prompt], enders: Collection[int] | None = None) -> list[int]:
    """The indices of the texts whose probabilities add up to that of any of them."""
    index_of = {tokens: index for index, tokens in enumerate(texts)}

    def continues_another(tokens: Prompt) -> bool:
        starts = (tokens[:length] for length in range(1, len(tokens)))
        return any(start in index_of and overlap(start, tokens, enders) for start in starts)

    return [index for tokens, index in index_of.items() if not continues_another(tokens)]
