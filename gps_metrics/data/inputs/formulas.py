"""SyntaxGym's prediction formulas, such as `(5;%ambiguous%) > (5;%comma%)`."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

from lark import Lark, Tree, UnexpectedInput

from gps_metrics.data.errors import CircuitError

MOST_TERMS = 1_000

# A claim and an amount are told apart here, so that `[a > b] + c` is malformed.
_GRAMMAR = r"""
    ?claim: simple_claim | claim AND_OR simple_claim -> operation
    ?simple_claim: amount COMPARE amount -> operation | "[" claim "]" | "(" claim ")"
    ?amount: term | amount PLUS_MINUS term -> operation
    ?term: region | number | PLUS_MINUS term -> signed | "[" amount "]" | "(" amount ")"
    region: REGION_NUMBER "%" /[^%]+/ "%" ")"
    number: NUMBER
    REGION_NUMBER.2: /\(\s*(\d+|\*)\s*;/
    AND_OR: "&" | "|"
    COMPARE: "<" | ">" | "="
    PLUS_MINUS: "+" | "-"
    %import common (NUMBER, WS)
    %ignore WS
"""


def _is_equal(left: float, right: float) -> bool:
    """Within SyntaxGym's own tolerances."""
    return math.fabs(left - right) <= 1e-3 + 1e-5 * math.fabs(right)


# As in SyntaxGym, "&" and "|" bind equally, from the left.
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "&": operator.and_,
    "|": operator.or_,
    "<": operator.lt,
    ">": operator.gt,
    "=": _is_equal,
    "+": operator.add,
    "-": operator.sub,
}


class FormulaRegion(NamedTuple):
    """A region of one condition's sentence. Without a number, it is the whole sentence."""

    condition: str
    number: int | None


class Formula:
    """A prediction about the surprisals of an item's `regions`."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self._tree = _parser().parse(text)
        except UnexpectedInput as error:
            is_cut_short = getattr(getattr(error, "token", None), "type", "") == "$END"
            rest = text[error.pos_in_stream or 0 :]
            fault = "ends too soon" if is_cut_short else f"cannot go on with {rest[:20]!r}"
            raise CircuitError(
                f"the formula {text!r:.200} {fault}. Compare regions such as (5;%condition%) with"
                " <, > or =, and join comparisons with & or |."
            ) from None
        n_terms = sum(tree.data in ("region", "number") for tree in self._tree.iter_subtrees())
        if n_terms > MOST_TERMS:
            raise CircuitError(
                f"the formula {text!r:.60} has {n_terms:,} terms, and the limit is {MOST_TERMS:,}."
                " Split it into several predictions."
            )
        self.regions = list(dict.fromkeys(map(_region, self._tree.find_data("region"))))
        if not self.regions:
            raise CircuitError(f"the formula {text!r} names no region. Add one: (5;%condition%).")

    def holds(self, surprisals: Mapping[FormulaRegion, float]) -> bool:
        """Whether it is true of those surprisals, in bits."""
        values: dict[int, Any] = {}
        for tree in self._tree.iter_subtrees():  # from the leaves up, and so without recursion
            operands = [values.get(id(child), child) for child in tree.children]
            values[id(tree)] = _value(tree, operands, surprisals)
        return bool(values[id(self._tree)])

    def __repr__(self) -> str:
        return f"Formula({self.text!r})"


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, start="claim", parser="lalr")


def _region(tree: Tree[Any]) -> FormulaRegion:
    opening, condition = map(str, tree.children)
    number = opening[1:-1].strip()
    return FormulaRegion(condition.strip(), None if number == "*" else int(number))


def _value(tree: Tree[Any], operands: list[Any], surprisals: Mapping[FormulaRegion, float]) -> Any:
    if tree.data == "region":
        return surprisals[_region(tree)]
    if tree.data == "number":
        return float(operands[0])
    left, symbol, right = [0, *operands] if tree.data == "signed" else operands
    return _OPERATIONS[str(symbol)](left, right)
