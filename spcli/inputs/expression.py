"""Arithmetic on named values, such as `reflectivity / 255`. It is parsed, never run as code.

Its functions use only operations that IEEE 754 rounds exactly, for the same bits everywhere.
"""

import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from spcli.data.elementary import atan2
from spcli.errors import SpcliError

MAX_TOKENS = 200

Lookup = Callable[[str], Any]
_Function = Callable[..., Any]
_Term = int | float | str | tuple[Any, ...]  # A number, a name, or a function and its arguments.


def _checked_divisor(divisor: Any) -> Any:
    if np.ndim(divisor) == 0 and divisor == 0:
        raise ZeroDivisionError("division by zero")
    return divisor


def _divide(value: Any, divisor: Any) -> Any:
    return value / _checked_divisor(divisor)


def _remainder(value: Any, divisor: Any) -> Any:
    """Python's `%`. By a power of two, plain arithmetic gives the same bits much faster."""
    if np.ndim(value) and isinstance(divisor, int | float) and math.frexp(divisor)[0] == 0.5:
        with suppress(FloatingPointError), np.errstate(over="raise", under="raise"):
            multiple = value / divisor
            np.floor(multiple, out=multiple)
            multiple *= divisor
            return np.subtract(value, multiple, out=multiple)
    return value % _checked_divisor(divisor)


def _truncate(value: Any) -> Any:
    return np.trunc(value) if np.ndim(value) or value != value else int(value)


def _sqrt(value: Any) -> Any:
    if np.ndim(value) == 0 and value < 0:
        raise ArithmeticError(f"{value} has no square root")
    return np.sqrt(value) if np.ndim(value) else math.sqrt(value)


def _extreme(beats: _Function, *values: Any) -> Any:
    """As np.minimum or np.maximum, whose choice between 0.0 and -0.0 depends on the processor."""

    def better(a: Any, b: Any) -> Any:
        takes_b = beats(b, a) | (b != b)
        return np.where(takes_b, b, a) if np.ndim(takes_b) else b if takes_b else a

    return reduce(better, values)


def _compare(signs: list[str], *values: Any) -> Any:
    """As in mathematics, `a < b < c` holds where both comparisons do."""
    holds = True
    for sign, (left, right) in zip(signs, pairwise(values), strict=True):
        holds = holds & _COMPARISONS[sign](left, right)
    return np.asarray(holds, np.float64) if np.ndim(holds) else int(holds)


# Each with its count of arguments, and whether it takes more.
_FUNCTIONS: dict[str, tuple[_Function, int, bool]] = {
    "int": (_truncate, 1, False),
    "sqrt": (_sqrt, 1, False),
    "abs": (abs, 1, False),
    "atan2": (atan2, 2, False),
    "min": (partial(_extreme, operator.lt), 2, True),
    "max": (partial(_extreme, operator.gt), 2, True),
}
_SUMS: dict[str, _Function] = {"+": operator.add, "-": operator.sub}
_PRODUCTS: dict[str, _Function] = {"*": operator.mul, "/": _divide, "%": _remainder}
_COMPARISONS: dict[str, _Function] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
       |(?P<name>\$?[^\W\d]\w*)
       |(?P<quoted>"[^"]+"|'[^']+')
       |(?P<sign>[<>=!]=|[-+*/%(),<>])
       |(?P<other>\S)""",
    re.VERBOSE,
)


class Expression:
    """Numbers, names, + - * / %, brackets, functions, and comparisons, which give 1 or 0.

    A name with other characters than letters, digits and `_` needs quotes.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: list[str] = []
        self._tokens: list[tuple[str | None, str]] = []  # The kind and text of those still unread.
        for token in _TOKEN.finditer(text):
            if token["other"]:
                self._refuse(f"'{token[0]}' is not allowed")
            if len(self._tokens) == MAX_TOKENS or len(token[0]) > 300:
                self._refuse(f"it is longer than the limit of {MAX_TOKENS} parts")
            self._tokens.append((token.lastgroup, token[0]))
        self.is_name = len(self._tokens) == 1 and self._tokens[0][0] in ("name", "quoted")
        self._term = self._comparison()
        if self._tokens:
            self._refuse(f"'{self._tokens[0][1]}' is out of place")

    def evaluate(self, lookup: Lookup) -> Any:
        """The value, where `lookup` gives each name's: a number or an array."""
        try:
            with np.errstate(all="ignore"):
                return _value(self._term, lookup)
        except ArithmeticError as error:
            raise SpcliError(f"cannot compute '{self.text}': {error}") from None

    def _refuse(self, cause: str) -> NoReturn:
        raise SpcliError(
            f"cannot read the expression '{self.text[:80]}': {cause}",
            "An expression, such as reflectivity/255, has numbers, names, + - * / %, brackets, "
            f"{' '.join(_COMPARISONS)} and the functions {', '.join(_FUNCTIONS)}.",
        )

    def _take(self, *signs: str) -> str | None:
        return self._tokens.pop(0)[1] if self._tokens and self._tokens[0][1] in signs else None

    def _comparison(self) -> _Term:
        sides, signs = [self._sum()], []
        while sign := self._take(*_COMPARISONS):
            signs.append(sign)
            sides.append(self._sum())
        return (partial(_compare, signs), *sides) if signs else sides[0]

    def _sum(self) -> _Term:
        term = self._product()
        while sign := self._take(*_SUMS):
            term = (_SUMS[sign], term, self._product())
        return term

    def _product(self) -> _Term:
        term = self._factor()
        while sign := self._take(*_PRODUCTS):
            term = (_PRODUCTS[sign], term, self._factor())
        return term

    def _factor(self) -> _Term:
        if sign := self._take(*_SUMS):
            return (_SUMS[sign], 0, self._factor())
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
            return int(text) if text.isdigit() else float(text)
        if kind == "name" and self._take("("):
            return self._call(text)
        self.names.append(text[1:-1] if kind == "quoted" else text)
        return self.names[-1]

    def _call(self, name: str) -> _Term:
        if name not in _FUNCTIONS:
            self._refuse(f"there is no function '{name}'")
        function, count, takes_more = _FUNCTIONS[name]
        arguments = [self._comparison()]
        while self._take(","):
            arguments.append(self._comparison())
        self._close_bracket()
        if len(arguments) < count or (len(arguments) > count and not takes_more):
            wanted = "1 argument" if count == 1 else f"{count} arguments"
            more = " or more" if takes_more else ""
            self._refuse(f"{name} takes {wanted}{more}, not {len(arguments)}")
        return (function, *arguments)

    def _close_bracket(self) -> None:
        if not self._take(")"):
            self._refuse("a bracket is not closed")


def _value(term: _Term, lookup: Lookup) -> Any:
    if isinstance(term, tuple):
        function, *arguments = term
        return function(*(_value(argument, lookup) for argument in arguments))
    return lookup(term) if isinstance(term, str) else term
