"""How results behave beside plain numbers."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any, SupportsFloat

from gps_metrics.data.errors import CircuitError, Inconclusive


class EqualToItsValue:
    """A dataclass that equals a number if its value does, and one of its kind field by field."""

    by_item: Mapping[str, Any]

    @property
    def value(self) -> float:
        raise NotImplementedError

    def __eq__(self, other: Any) -> Any:
        if not (is_dataclass(other) and type(other) is type(self)):
            if isinstance(other, Real) and not self.by_item:
                raise Inconclusive("A result of no items is compared with a number.")
            return self.value == other
        compared = [each.name for each in fields(other) if each.compare]
        return all(getattr(self, name) == getattr(other, name) for name in compared)

    def __bool__(self) -> bool:
        raise CircuitError(
            f"A {type(self).__name__.lower()} is neither true nor false. Compare it with a bound,"
            ' or ask whether it "is None".'
        )


class OrderedByValue(EqualToItsValue):
    """It also orders, converts and formats as its value."""

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else repr(self)

    def __lt__(self, other: SupportsFloat) -> bool:
        return self.value < float(other) if isinstance(other, SupportsFloat) else NotImplemented

    def __le__(self, other: SupportsFloat) -> bool:
        return self.value <= float(other) if isinstance(other, SupportsFloat) else NotImplemented

    def __gt__(self, other: SupportsFloat) -> bool:
        return self.value > float(other) if isinstance(other, SupportsFloat) else NotImplemented

    def __ge__(self, other: SupportsFloat) -> bool:
        return self.value >= float(other) if isinstance(other, SupportsFloat) else NotImplemented
