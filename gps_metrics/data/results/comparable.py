"""How results behave beside plain numbers, and what a number taken from one keeps of it."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any, SupportsFloat

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.results.sample import Sample


class EqualToItsValue:
    """A dataclass that equals a number if its value does, and one of its kind field by field."""

    by_item: Mapping[str, Any]

    @property
    def value(self) -> float:
        raise NotImplementedError

    def __eq__(self, other: Any) -> Any:
        if not (is_dataclass(other) and other.__class__ is self.__class__):
            if isinstance(other, Real) and not self.by_item:
                raise Inconclusive("A result of no items is compared with a number.")
            return self.value == other
        compared = [each.name for each in fields(other) if each.compare]
        return all(getattr(self, name) == getattr(other, name) for name in compared)

    def __bool__(self) -> bool:
        kind = self.__class__.__name__.lower()
        raise CircuitError(
            f"A {kind} is neither true nor false. Compare it with a bound,"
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


def _keeping_marks(operation: Callable[..., Any]) -> Callable[..., Any]:
    def marked(self: "MarkedNumber", *others: Any) -> Any:
        result = operation(self, *others)
        if result is NotImplemented:
            return result
        operands = [each for each in (self, *others) if isinstance(each, MarkedNumber)]
        sample = max((each._sample for each in operands), key=lambda its: len(its.chosen_on))
        return with_marks(result, any(each.estimated for each in operands), sample)

    return marked


class MarkedNumber(float):
    """A float that is `estimated`, or was measured on pairs that its circuit was chosen on."""

    estimated: bool
    _sample: Sample

    __neg__, __abs__ = _keeping_marks(float.__neg__), _keeping_marks(float.__abs__)
    __add__, __radd__ = _keeping_marks(float.__add__), _keeping_marks(float.__radd__)
    __sub__, __rsub__ = _keeping_marks(float.__sub__), _keeping_marks(float.__rsub__)
    __mul__, __rmul__ = _keeping_marks(float.__mul__), _keeping_marks(float.__rmul__)
    __truediv__ = _keeping_marks(float.__truediv__)
    __rtruediv__ = _keeping_marks(float.__rtruediv__)


def with_marks(number: float, estimated: bool, sample: Sample) -> float:
    """The number, which stays a plain float if there is nothing to say about it."""
    if not (estimated or sample.chosen_on):
        return number
    marked = MarkedNumber(number)
    marked.estimated, marked._sample = estimated, sample
    return marked
