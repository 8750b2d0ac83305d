"""The one way in which work is divided into batches."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

Member = TypeVar("Member")


def split(
    members: Iterable[Member], most: float, size: Callable[[Member, Sequence[Member]], float]
) -> Iterator[list[Member]]:
    """The members in their order, in batches whose sizes add up to `most` at most.

    `size(member, batch)` is what a member adds to a batch, which may depend on those that are in
    it. A member that is too large by itself gets a batch of its own.
    """
    batch: list[Member] = []
    total: float = 0
    for member in members:
        total += size(member, batch)
        if batch and total > most:
            yield batch
            batch, total = [], size(member, [])
        batch.append(member)
    if batch:
        yield batch


def split_evenly(members: Iterable[Member], most: float, size: float) -> Iterator[list[Member]]:
    """`split`, for members that all have that size."""
    return split(members, most, lambda *_: size)


def grouped(members: Iterable[Member], key: Callable[[Member], Hashable]) -> list[list[Member]]:
    """The members with equal keys, such as their lengths, together."""
    groups: dict[Hashable, list[Member]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return list(groups.values())
