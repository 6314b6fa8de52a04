"""Arithmetic on named values, such as `reflectivity / 255`. It is parsed, never run as code.

Its functions use only operations that IEEE 754 rounds exactly, for the same bits everywhere.
"""

import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from spcli.data.elementary import atan2
from spcli.errors import SpcliError


@dataclass(frozen=True)
class Function:
    compute: Callable[..., Any]
    arguments: int
    takes_more: bool = False


def remainder(value: Any, divisor: Any) -> Any:
    """Python's `%`. By a power of two, plain arithmetic gives the same bits much faster."""
    if np.ndim(value) and isinstance(divisor, int | float) and math.frexp(divisor)[0] == 0.5:
        with suppress(FloatingPointError), np.errstate(over="raise", under="raise"):
            multiple = value / divisor
            np.floor(multiple, out=multiple)
            multiple *= divisor
            return np.subtract(value, multiple, out=multiple)
    return value % divisor


def _truncate(value: Any) -> Any:
    return np.trunc(value) if np.ndim(value) or value != value else int(value)


def _sqrt(value: Any) -> Any:
    if np.ndim(value) == 0 and value < 0:
        raise ArithmeticError(f"{value} has no square root")
    return np.sqrt(value) if np.ndim(value) else math.sqrt(value)


def _choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    if np.ndim(condition):
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


# Which of 0.0 and -0.0 np.minimum returns depends on the processor. A NaN stays, as it does there.
def _minimum(*values: Any) -> Any:
    return reduce(lambda a, b: _choose((b < a) | (b != b), b, a), values)


def _maximum(*values: Any) -> Any:
    return reduce(lambda a, b: _choose((b > a) | (b != b), b, a), values)


FUNCTIONS = {
    "int": Function(_truncate, 1),
    "sqrt": Function(_sqrt, 1),
    "abs": Function(abs, 1),
    "atan2": Function(atan2, 2),
    "min": Function(_minimum, 2, takes_more=True),
    "max": Function(_maximum, 2, takes_more=True),
}


MAX_TOKENS = 200

_TOKEN = re.compile(
    r"""\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
            |(?P<name>\$?[^\W\d]\w*)
            |(?P<quoted>"[^"]+"|'[^']+')
            |(?P<sign>[<>=!]=|[-+*/%(),<>]))""",
    re.VERBOSE,
)
_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": remainder,
}
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}

Lookup = Callable[[str], Any]
_Term = Callable[[Lookup], Any]


class Expression:
    """Numbers, names, + - * / %, brackets, functions, and comparisons, which give 1 or 0.

    A name with other characters than letters, digits and `_` needs quotes.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: list[str] = []
        self._tokens = self._split(text.rstrip())
        self.is_name = len(self._tokens) == 1 and self._tokens[0][0] in ("name", "quoted")
        self._term = self._comparison()
        if self._tokens:
            self._refuse(f"'{self._tokens[0][1]}' is out of place")

    def evaluate(self, lookup: Lookup) -> Any:
        try:
            with np.errstate(all="ignore"):
                return self._term(lookup)
        except ArithmeticError as error:
            raise SpcliError(f"cannot compute '{self.text}': {error}") from None

    def _refuse(self, cause: str) -> NoReturn:
        raise SpcliError(
            f"cannot read the expression '{self.text[:80]}': {cause}",
            "An expression, such as reflectivity/255, has numbers, names, + - * / %, brackets, "
            f"{' '.join(_COMPARISONS)} and the functions {', '.join(FUNCTIONS)}.",
        )

    def _split(self, text: str) -> list[tuple[str, str]]:
        tokens: list[tuple[str, str]] = []
        position = 0
        while position < len(text):
            match = _TOKEN.match(text, position)
            if match is None:
                self._refuse(f"'{text[position:].lstrip()[0]}' is not allowed")
            if len(tokens) == MAX_TOKENS or len(match[0]) > 300:
                self._refuse(f"it is longer than the limit of {MAX_TOKENS} parts")
            tokens.append((str(match.lastgroup), match[0].strip()))
            position = match.end()
        return tokens

    def _take(self, *signs: str) -> str | None:
        if self._tokens and self._tokens[0][0] == "sign" and self._tokens[0][1] in signs:
            return self._tokens.pop(0)[1]
        return None

    def _comparison(self) -> _Term:
        sides, signs = [self._sum()], []
        while sign := self._take(*_COMPARISONS):
            signs.append(sign)
            sides.append(self._sum())
        return _compare(signs, sides) if signs else sides[0]

    def _sum(self) -> _Term:
        term = self._product()
        while sign := self._take("+", "-"):
            term = _combine(sign, term, self._product())
        return term

    def _product(self) -> _Term:
        term = self._factor()
        while sign := self._take("*", "/", "%"):
            term = _combine(sign, term, self._factor())
        return term

    def _close_bracket(self) -> None:
        if not self._take(")"):
            self._refuse("a bracket is not closed")

    def _call(self, name: str) -> _Term:
        if (function := FUNCTIONS.get(name)) is None:
            self._refuse(f"there is no function '{name}'")
        arguments = [self._comparison()]
        while self._take(","):
            arguments.append(self._comparison())
        self._close_bracket()
        surplus = len(arguments) - function.arguments
        if surplus < 0 or (surplus and not function.takes_more):
            wanted = "1 argument" if function.arguments == 1 else f"{function.arguments} arguments"
            more = " or more" if function.takes_more else ""
            self._refuse(f"{name} takes {wanted}{more}, not {len(arguments)}")
        return lambda lookup: function.compute(*(argument(lookup) for argument in arguments))

    def _factor(self) -> _Term:
        if sign := self._take("+", "-"):
            return _combine(sign, lambda _: 0, self._factor())
        if self._take("("):
            inner = self._comparison()
            self._close_bracket()
            return inner
        if not self._tokens:
            self._refuse("it ends too early")
        kind, text = self._tokens.pop(0)
        if kind == "sign":
            self._refuse(f"'{text}' is out of place")
        if kind == "number":
            number = int(text) if text.isdigit() else float(text)
            return lambda _: number
        if kind == "name" and self._take("("):
            return self._call(text)
        name = text[1:-1] if kind == "quoted" else text
        self.names.append(name)
        return lambda lookup: lookup(name)


def _combine(sign: str, left: _Term, right: _Term) -> _Term:
    def term(lookup: Lookup) -> Any:
        divisor = right(lookup)
        if sign in "/%" and np.ndim(divisor) == 0 and divisor == 0:
            raise ZeroDivisionError("division by zero")
        return _OPERATORS[sign](left(lookup), divisor)

    return term


def _compare(signs: list[str], sides: list[_Term]) -> _Term:
    """As in mathematics, `a < b < c` holds where both comparisons do."""

    def term(lookup: Lookup) -> Any:
        values, holds = [side(lookup) for side in sides], True
        for sign, (left, right) in zip(signs, pairwise(values), strict=True):
            holds = holds & _COMPARISONS[sign](left, right)
        return np.asarray(holds, np.float64) if np.ndim(holds) else int(holds)

    return term
