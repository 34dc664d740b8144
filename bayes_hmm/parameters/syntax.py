"""Read a formula's text into terms. Inside a call, operators have Python's precedence."""

import itertools
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

from bayes_hmm.parameters.expressions import (
    COMPARISONS,
    ELEMENTWISE,
    FUNCTIONS,
    MAX_COLUMNS,
    Expression,
)

MAX_LENGTH = 10_000
_MAX_WORK = 250_000  # Parts of terms formed on the way, since subtraction can hide their number.
_NAME = r"[^\W\d][\w.]*"
_TOKEN = re.compile(
    rf"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<name>{_NAME})"
    r"""|(?P<quoted>`[^`]+`)|(?P<text>'[^']*'|"[^"]*")|(?P<sign>\*\*|//|[=!<>]=|\S)"""
)
_WORDS = {"True": True, "False": False, "None": None}
_CLOSING = {"(": ")", "{": "}"}

# How tightly operators bind, between terms and between numbers.
_OF_TERMS = {"|": 1, "+": 2, "-": 2, "*": 3, "/": 3, ":": 4, "**": 5}
_OF_NUMBERS = dict.fromkeys(COMPARISONS, 1) | {"+": 2, "-": 2, "*": 3, "/": 3, "//": 3, "%": 3}
_SIGNED, _POWER, _ATOM = 4, 5, 6


class Term(NamedTuple):
    """The product of its parts, of which the intercept has none; by `group`, if it has one."""

    parts: tuple[Expression, ...] = ()
    group: tuple[Expression, ...] = ()


type Terms = dict[Any, Term]  # Keyed so that the order of a term's parts does not matter.
_NO_INTERCEPT: Terms = {"0": Term()}


def _terms(terms: Iterable[Term]) -> Terms:
    found: Terms = {}
    for term in terms:
        found.setdefault((frozenset(term.parts), frozenset(term.group)), term)
    return found


_INTERCEPT = _terms([Term()])


def read_terms(text: str) -> list[Term]:
    """The terms of a formula, in order. Nothing is evaluated."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"The formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}")
    try:
        return _Reader(text).whole()
    except RecursionError:
        raise ValueError(f"Cannot read the formula {text!r}: it is nested too deeply") from None


def spelled(column: str) -> str:
    """A column's name as a formula must write it."""
    return column if re.fullmatch(_NAME, column) and column not in _WORDS else f"`{column}`"


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.tokens, self.at, self.work = text, list(_TOKEN.finditer(text)), 0, 0

    def whole(self) -> list[Term]:
        if any(token[0] == "~" for token in self.tokens):
            side = self.text.rpartition("~")[2].strip()
            self._fail(f"write only the right-hand side, without the ~, as in {side!r}")
        terms = self._term_chain(_OF_TERMS["+"], first=True)
        if self._next():
            self._stray()
        return [term for key, term in terms.items() if key not in _NO_INTERCEPT]

    def _next(self, ahead: int = 0) -> str:
        return self.tokens[self.at + ahead][0] if self.at + ahead < len(self.tokens) else ""

    def _take(self, *signs: str) -> str:
        sign = self._next() if self._next() in signs else ""
        self.at += bool(sign)
        return sign

    def _close(self, opening: str) -> None:
        if not self._take(_CLOSING[opening]):
            self._stray()

    def _fail(self, cause: str) -> NoReturn:
        raise ValueError(f"Cannot read the formula {self.text!r}: {cause}")

    def _stray(self) -> NoReturn:
        if not (token := self._next()):
            self._fail("it ends too soon")
        hint = ""
        if token == "^":
            hint = ". Write a power with **, as in I(x ** 2)"
        elif token == "|":
            hint = ". A group term has its own parentheses, as in x + (1 | id)"
        elif token in _OF_NUMBERS.keys() - _OF_TERMS.keys() or token[0].isdigit():
            hint = ". Arithmetic goes inside I(), as in I(2 * x)"
        elif token == "," or token[0].isalpha():
            hint = ". Join terms with +, and put `backticks` around a name that has spaces"
        self._fail(f"unexpected {token!r} at character {self.tokens[self.at].start() + 1}{hint}")

    # Terms.

    def _term_chain(self, floor: int, first: bool = False) -> Terms:
        """Operators that bind at least as tightly as `floor`. The `first` has an intercept."""
        left = _INTERCEPT if first else self._term()
        while first or _OF_TERMS.get(self._next(), 0) >= floor:
            sign, first = "+" if first else self._take(*_OF_TERMS), False
            if sign == "**":
                left = self._power(left)
            else:
                left = self._combined(sign, left, self._term_chain(_OF_TERMS[sign] + 1))
            self._afford(len(left), 0)
        return left

    def _term(self) -> Terms:
        if self._take("+"):
            return self._term()
        if self._next() == "-" and self._next(1) in ("0", "1"):
            self.at += 1
            return _NO_INTERCEPT if self._take("0", "1") == "1" else _INTERCEPT
        if self._take("("):
            terms = self._term_chain(1)
            self._close("(")
            return terms
        part = self._atom()
        if part.kind != "constant":
            return _terms([Term((part,))])
        if part.value not in (0, 1):
            self.at -= 1
            self._stray()
        return _INTERCEPT if part.value else _NO_INTERCEPT

    def _combined(self, sign: str, left: Terms, right: Terms) -> Terms:
        if sign == "+":
            cancelled = _INTERCEPT if "0" in right else {}
            kept = {key: x for key, x in left.items() if key not in cancelled}
            return kept | {key: x for key, x in right.items() if key not in kept}
        if sign == "-":
            for key in right.keys() - left.keys() - _INTERCEPT.keys():
                name = ":".join(part.name for part in right[key].parts) or "0"
                self._fail(
                    f"it takes away {name}, which is not among the terms before it. A difference "
                    "goes inside I(), as in I(a - b)"
                )
            dropped = _NO_INTERCEPT if _INTERCEPT.keys() & right.keys() else {}
            return {key: x for key, x in left.items() if key not in right} | dropped
        if sign == "|":
            return self._grouped(left, right)
        firsts, seconds = self._parts(left, sign), self._parts(right, sign)
        if len(left) == 1 and left == right:
            self._fail(f"a term with {sign} itself is that term. A square is written I(x ** 2)")
        if sign == "/":
            firsts = [tuple(itertools.chain(*firsts))]
        self._afford(len(firsts) * len(seconds), max(map(len, firsts)) + max(map(len, seconds)))
        products = [_product(pair) for pair in itertools.product(firsts, seconds)]
        margins = {"*": [*left.values(), *right.values()], "/": [*left.values()], ":": []}
        return _terms([*margins[sign], *products])

    def _grouped(self, left: Terms, right: Terms) -> Terms:
        groups = self._parts(right, "|")
        if not left.keys() & {*_INTERCEPT, "0"}:
            left = _INTERCEPT | left
        effects = [term for key, term in left.items() if key != "0"]
        if not effects or any(term.group for term in effects):
            self._fail("a group term must be (1 | column) or (numeric column | column)")
        self._afford(len(effects) * len(groups), 2)
        return _terms(Term(term.parts, group) for term in effects for group in groups)

    def _power(self, terms: Terms) -> Terms:
        """All the interactions of up to so many of the terms."""
        factors = self._parts(terms, "**")
        if len(factors) == 1:
            self._fail("a power goes inside I(), as in I(x ** 2)")
        if not re.fullmatch("[1-9][0-9]{0,8}", self._next()):
            self._fail("the power of a sum of terms must be a whole number, as in (a + b + c) ** 2")
        orders = range(1, min(int(self._take(self._next())), len(factors)) + 1)
        for total in itertools.accumulate(math.comb(len(factors), n) for n in orders):
            self._afford(total, max(map(len, factors)))
        return _terms(_product(x) for n in orders for x in itertools.combinations(factors, n))

    def _parts(self, terms: Terms, sign: str) -> list[tuple[Expression, ...]]:
        if not terms or any(term.group or not term.parts for term in terms.values()):
            self._fail(f"{sign} takes covariates, not 0, 1 or a group term")
        return [term.parts for term in terms.values()]

    def _afford(self, count: int, parts: int) -> None:
        self.work += count * parts
        if count > MAX_COLUMNS or self.work > _MAX_WORK:
            self._fail(f"it has too many terms; the limit is {MAX_COLUMNS} columns")

    # Numbers. Each comes with how tightly it binds, which says where its name needs parentheses.

    def _number_chain(self, floor: int = 1) -> tuple[Expression, int]:
        left = self._signed()
        while (rank := _OF_NUMBERS.get(self._next(), 0)) >= floor:
            signs, operands = [self._take(*_OF_NUMBERS)], [left, self._number_chain(rank + 1)]
            while signs[0] in COMPARISONS and (sign := self._take(*COMPARISONS)):
                signs.append(sign)
                operands.append(self._number_chain(rank + 1))
            left = _operation(signs, operands, rank + (signs[0] in COMPARISONS), rank + 1), rank
        return left

    def _signed(self) -> tuple[Expression, int]:
        if sign := self._take("+", "-"):
            operand = self._signed()
            source = sign + _bracketed(operand, _SIGNED)
            return Expression(source, "arithmetic", sign, operand[:1]), _SIGNED
        if self._take("("):
            base = self._number_chain()
            self._close("(")
        else:
            base = self._atom(), _ATOM
        if not self._take("**"):
            return base
        return _operation(["**"], [base, self._signed()], _ATOM, _SIGNED), _POWER

    def _atom(self) -> Expression:
        if self._take("{"):
            return self._call("I", "{")
        token = self._next()
        kind = self.tokens[self.at].lastgroup if token else "sign"
        if kind == "sign":
            self._stray()
        self.at += 1
        if kind == "number":
            source = (token.lstrip("0") or "0") if token.isdigit() else repr(float(token))
            return Expression(source, "constant", float(token))
        if kind == "text" or token in _WORDS:
            return Expression(token, "constant", _WORDS.get(token, token[1:-1]))
        if self._take("("):
            return self._call(token, "(")
        return Expression(spelled(token.strip("`")), "column", token.strip("`"))

    def _call(self, name: str, opening: str) -> Expression:
        if name not in (*FUNCTIONS, *(f"np.{x}" for x in ELEMENTWISE)):
            self._refuse_call(name)
        operands: list[Expression] = []
        keywords: list[str] = []
        sources = []
        while not operands or self._take(","):
            keyword = self._next() if self._next(1) == "=" else ""
            if keyword in keywords or (keywords and not keyword):
                self._stray()
            if keyword:
                keywords.append(keyword)
                self.at += 2
            operands.append(self._number_chain()[0])
            sources.append(f"{keyword}={operands[-1].source}" if keyword else operands[-1].source)
        self._close(opening)
        if self._next() == "(":
            self._refuse_call("an expression")
        source = f"{name}({', '.join(sources)})"
        return Expression(source, "call", name, tuple(operands), tuple(keywords))

    def _refuse_call(self, name: str) -> NoReturn:
        raise ValueError(
            f"The formula {self.text!r} calls {name}, but only these are allowed: "
            f"{', '.join(sorted(FUNCTIONS))}. Compute anything else as a column of the covariates"
        )


def _product(factors: Iterable[tuple[Expression, ...]]) -> Term:
    return Term(tuple(dict.fromkeys(itertools.chain(*factors))))


def _bracketed(operand: tuple[Expression, int], least: int) -> str:
    return operand[0].source if operand[1] >= least else f"({operand[0].source})"


def _operation(signs: list[str], operands: list, first: int, later: int) -> Expression:
    """`first` and `later` say how tightly the operands must bind to go without parentheses."""
    source = _bracketed(operands[0], first)
    for sign, operand in zip(signs, operands[1:], strict=True):
        source += f" {sign} {_bracketed(operand, later)}"
    kind, value = ("comparison", signs) if signs[0] in COMPARISONS else ("arithmetic", signs[0])
    return Expression(source, kind, value, tuple(x for x, _ in operands))
