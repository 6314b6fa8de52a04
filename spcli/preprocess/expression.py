"""Arithmetic on named values, such as `reflectivity / 255`. It is parsed, never run as code."""

import operator
import re
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from spcli.errors import SpcliError

MAX_TOKENS = 200

_TOKEN = re.compile(
    r"""\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
            |(?P<name>\$?[^\W\d]\w*)
            |(?P<quoted>"[^"]+"|'[^']+')
            |(?P<sign>[-+*/%()]))""",
    re.VERBOSE,
)
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_OPERATORS["%"] = operator.mod

Lookup = Callable[[str], Any]
_Term = Callable[[Lookup], Any]


class Expression:
    """Numbers, names, + - * / %, brackets and int(). Other characters in a name need quotes."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: list[str] = []
        self._tokens = self._split(text.rstrip())
        self.is_name = len(self._tokens) == 1 and self._tokens[0][0] in ("name", "quoted")
        self._term = self._sum()
        if self._tokens:
            self._refuse(f"'{self._tokens[0][1]}' is out of place")

    def evaluate(self, lookup: Lookup) -> Any:
        try:
            with np.errstate(all="ignore"):
                return self._term(lookup)
        except (ZeroDivisionError, OverflowError) as error:
            raise SpcliError(f"cannot compute '{self.text}': {error}") from None

    def _refuse(self, cause: str) -> NoReturn:
        raise SpcliError(
            f"cannot read the expression '{self.text[:80]}': {cause}",
            "An expression has numbers, names, + - * / % and brackets, such as reflectivity/255.",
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

    def _take(self, signs: str) -> str | None:
        if self._tokens and self._tokens[0][0] == "sign" and self._tokens[0][1] in signs:
            return self._tokens.pop(0)[1]
        return None

    def _sum(self) -> _Term:
        term = self._product()
        while sign := self._take("+-"):
            term = _combine(sign, term, self._product())
        return term

    def _product(self) -> _Term:
        term = self._factor()
        while sign := self._take("*/%"):
            term = _combine(sign, term, self._factor())
        return term

    def _bracket(self) -> _Term:
        term = self._sum()
        if not self._take(")"):
            self._refuse("a bracket is not closed")
        return term

    def _factor(self) -> _Term:
        if sign := self._take("+-"):
            return _combine(sign, lambda _: 0, self._factor())
        if self._take("("):
            return self._bracket()
        if not self._tokens:
            self._refuse("it ends too early")
        kind, text = self._tokens.pop(0)
        if kind == "sign":
            self._refuse(f"'{text}' is out of place")
        if kind == "number":
            number = int(text) if text.isdigit() else float(text)
            return lambda _: number
        if text == "int" and self._take("("):
            inner = self._bracket()
            return lambda lookup: _truncate(inner(lookup))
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


def _truncate(value: Any) -> Any:
    return np.trunc(value) if np.ndim(value) or value != value else int(value)
