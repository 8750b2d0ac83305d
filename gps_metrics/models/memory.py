"""Unpatched passes that an engine keeps, so that a later batch need not compute them again."""

from typing import Protocol, TypeVar


class Pass(Protocol):
    """The activations of some tokens at every layer."""

    @property
    def n_tokens(self) -> int: ...


Kind = TypeVar("Kind", bound=Pass)


class Memory:
    """The passes used most recently, up to `limit` tokens in all. The latest is kept whatever its size."""

    def __init__(self, limit: int = 0) -> None:
        self.limit = limit
        self._passes: list[Pass] = []  # the latest first

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        return [kept for kept in self._passes if isinstance(kept, kind)]

    def keep(self, used: Pass) -> None:
        """Add a pass, or mark it as the latest."""
        self._passes = [used, *(kept for kept in self._passes if kept is not used)]

    def make_room(self, n_tokens: int) -> None:
        """Forget the oldest passes. Called before a new one is computed, so that memory never holds both."""
        while self._passes and sum(kept.n_tokens for kept in self._passes) + n_tokens > self.limit:
            self._passes.pop()

    def forget(self) -> bool:
        """Drop every pass, and make no room for more. False if there was no room already."""
        had_room = self.limit > 0
        self.limit, self._passes = 0, []
        return had_room
