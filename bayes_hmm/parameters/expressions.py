"""The arithmetic and the calls inside a formula's terms, worked out in floats."""

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

MAX_COLUMNS = 2000
_MAX_SPLINE_DEGREE = 19  # The most that FITPACK has room for.

ELEMENTWISE = ("log", "log1p", "log10", "log2", "exp", "sqrt", "abs", "sin", "cos", "tanh")
FACTORS = ("C", "T", "S")
LEARNED_FROM_DATA = ("center", "scale", "standardize", "bs", "cr", "cc", "poly")
FUNCTIONS = ("I", *ELEMENTWISE, *FACTORS, *LEARNED_FROM_DATA)
COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ARITHMETIC: dict[str, Callable] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "//": np.floor_divide,
    "%": np.mod,
    "**": np.power,
}


@dataclass(frozen=True)
class Expression:
    """A node of a parsed expression. Nodes that are spelled alike are equal."""

    source: str
    kind: str = field(compare=False)  # column, constant, call, arithmetic or comparison.
    value: Any = field(compare=False)  # The name, the constant, or the operators.
    operands: tuple["Expression", ...] = field(default=(), compare=False)
    keywords: tuple[str, ...] = field(default=(), compare=False)  # Of a call's last operands.

    @property
    def name(self) -> str:
        return self.value if self.kind == "column" else self.source.replace("`", "")

    def nodes(self, kind: str) -> Iterator["Expression"]:
        waiting = [self]
        while waiting:
            node = waiting.pop()
            waiting += node.operands
            if node.kind == kind:
                yield node


class Factor(NamedTuple):
    """Values that are levels, and how they are to be coded."""

    values: pd.Series
    sums_to_zero: bool = False
    left_out: Any = None


class Calculator:
    """Works out expressions. Knots and centres are those of the first data that it sees."""

    def __init__(self) -> None:
        self._transforms: dict[Expression, Callable] = {}

    def __call__(
        self, expressions: list[Expression], columns: Mapping[str, pd.Series]
    ) -> dict[Expression, np.ndarray | Factor]:
        """Each as a factor, or as numbers with the axes (row, column)."""
        sizes: list[float] = []
        found: dict[Expression, np.ndarray | Factor] = {}
        for expression in expressions:
            try:
                with np.errstate(all="ignore"):
                    found[expression] = _as_part(self._value(expression, columns, sizes))
            except (ValueError, TypeError, ArithmeticError, LookupError, RecursionError) as error:
                raise ValueError(f"Cannot work out the term {expression.name!r}: {error}") from None
        return found

    def _value(self, node: Expression, columns: Mapping[str, pd.Series], sizes: list) -> Any:
        if node.kind == "constant":
            return node.value
        if node.kind == "column":
            column = columns.get(node.value)
            if column is None:
                return np.pi
            return column.to_numpy(np.float64) if is_numeric(column) else column
        values = [self._value(x, columns, sizes) for x in node.operands]
        if node.kind == "call":
            return self._called(node, values, columns, sizes)
        if len({x.shape for x in values if isinstance(x, np.ndarray | pd.Series) and x.ndim}) > 1:
            raise ValueError("its parts have different numbers of columns")
        if node.kind == "comparison":
            if any(isinstance(x, Factor) for x in values):
                raise ValueError("compare the column itself, without C(), T() or S()")
            pairs = zip(node.value, values, values[1:], strict=False)
            holds = (np.asarray(COMPARISONS[sign](a, b)) for sign, a, b in pairs)
            return np.logical_and.reduce(np.broadcast_arrays(*holds))
        if node.value == "+" and all(isinstance(x, pd.Series) for x in values):
            return sum(values[1:], values[0])  # Text is joined.
        values = [_floats(x, operand) for x, operand in zip(values, node.operands, strict=True)]
        return _ARITHMETIC[node.value](*[0.0, *values][-2:])  # A sign alone acts on zero.

    def _called(
        self, node: Expression, values: list, columns: Mapping[str, pd.Series], sizes: list
    ) -> Any:
        from formulae.transforms import TRANSFORMS

        name = node.value.removeprefix("np.")
        function = _SIGNATURES.get(name, _SIGNATURES["I"])
        if name in LEARNED_FROM_DATA:
            function = self._transforms.setdefault(node, TRANSFORMS[name]())
        count, pairs = len(values) - len(node.keywords), [*zip(node.operands, values, strict=True)]
        named = dict(zip(node.keywords, pairs[count:], strict=True))
        bound = inspect.signature(function).bind(*pairs[:count], **named).arguments
        operand, x = bound.pop(next(iter(bound)))
        options = {key: _option(key, value) for key, (_, value) in bound.items()}
        if name == "I" or (name == "C" and isinstance(x, Factor)):
            return x
        if name in ELEMENTWISE:
            return getattr(np, name)(_floats(x, operand))
        if name in FACTORS:
            x = columns.get(operand.value, x) if operand.kind == "column" else x
            return function(x if isinstance(x, pd.Series) else _levels(x, operand), **options)
        x = _floats(x, operand)
        if x.ndim != 1 and name not in ("center", "scale", "standardize"):
            raise ValueError(f"{name}() takes one column")
        _check_size(name, options, sizes)
        return function(x, **options)


_SIGNATURES: dict[str, Any] = {
    "I": lambda x: x,
    "C": lambda data: Factor(data),
    "T": lambda data, ref=None: Factor(data, False, ref),
    "S": lambda data, omit=None: Factor(data, True, omit),
}


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "biuf"


def _floats(x: Any, node: Expression) -> np.ndarray:
    if x is None or isinstance(x, pd.Series | Factor | str):
        raise ValueError(f"{node.name} must hold numbers")
    return np.asarray(x, np.float64)


def _levels(x: Any, node: Expression) -> pd.Series:
    """Computed values as a factor's levels, which are named 2 and not 2.0."""
    if not isinstance(x, np.ndarray) or x.ndim != 1:
        raise ValueError(f"{node.name} is not one column")
    whole = x.dtype.kind == "f" and ((x % 1 == 0) & (abs(x) < 2**53)).all()
    return pd.Series(x.astype(np.int64) if whole else x)


def _option(key: str, x: Any) -> Any:
    if isinstance(x, Factor) or np.ndim(x):
        raise ValueError(f"{key} must be one value, not a column")
    x = x.item() if isinstance(x, np.generic | np.ndarray) else x
    return int(x) if isinstance(x, float) and x.is_integer() and abs(x) < 2**53 else x


def _check_size(name: str, options: dict[str, Any], sizes: list) -> None:
    """`sizes` gathers the numbers of columns that the formula has asked for so far."""
    for key in options.keys() & {"df", "degree"}:
        most = _MAX_SPLINE_DEGREE if (name, key) == ("bs", "degree") else MAX_COLUMNS
        least = 0 if name == "bs" else 1
        if not isinstance(options[key], int) or not least <= options[key] <= most:
            raise ValueError(
                f"{key} is {options[key]!r}, but must be a whole number from {least} to the "
                f"limit of {most}"
            )
    sizes.append(options.get("df", options.get("degree", 0)))
    if sum(sizes) > MAX_COLUMNS:
        raise ValueError(f"the formula has more than {MAX_COLUMNS} columns, the limit")


def _as_part(x: Any) -> np.ndarray | Factor:
    if isinstance(x, Factor):
        return x
    if isinstance(x, pd.Series):
        kind = pd.api.types.infer_dtype(x)
        if kind not in ("string", "categorical"):
            raise ValueError(
                f"it holds {kind} values. Convert them to numbers, or put it in C() for a factor"
            )
        return Factor(x)
    if not np.ndim(x):
        raise ValueError("it names no covariate")
    return np.asarray(x, np.float64).reshape(len(x), -1)
