"""Observations as numbers or as codes of labels, with gaps marked."""

from collections.abc import Callable, Collection, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_hmm.parallel import ordered_map

MAX_SYMBOLS = 1_000_000
_CHUNK = 1 << 20  # Long arrays are checked a part at a time, so that none is copied whole.
_SHORT = 1 << 14  # `argmin` starts five times sooner than a reduction, but it may copy.


class Raw(NamedTuple):
    """Observations as they came: (T,) or (T, D), of any dtype."""

    values: np.ndarray
    columns: tuple | None = None
    categories: tuple | None = None  # For each column, a pandas categorical's, or None.
    partly_named: bool = False  # Whether some sequences were arrays, without `columns`.

    def select(self, positions: Sequence[int], *, scalar: bool) -> "Raw":
        if self.partly_named and list(positions) != list(range(self.values.shape[1])):
            raise ValueError(
                f"y mixes arrays with tables whose columns, {list(self.columns or ())}, are not in "
                "the model's order, so the arrays' order is unclear. Name their columns too"
            )
        return Raw(
            self.values[:, positions[0] if scalar else positions],
            self.columns and tuple(self.columns[i] for i in positions),
            self.categories and tuple(self.categories[i] for i in positions),
        )


class BadValue(ValueError):
    """An observation is not valid; the caller knows which sequence the row belongs to."""

    def __init__(self, row: int, value: Any, problem: str) -> None:
        if isinstance(value, np.generic) and value.dtype.kind not in "mM":
            value = value.item()
        value = value.decode() if isinstance(value, bytes) else value
        self.row, self.value, self.problem = row, value, problem
        super().__init__(self.at(f"row {row}"))

    def __reduce__(self) -> tuple:
        return BadValue, (self.row, self.value, self.problem)

    def at(self, place: str, what: str = "The observation") -> str:
        return f"{what} at {place} is {self.value!r}, {self.problem}"


def chunks(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each part and where it starts, in this machine's byte order, which pandas needs."""
    dtype = values.dtype if values.dtype.isnative else values.dtype.newbyteorder()
    for start in range(0, len(values), _CHUNK):
        yield start, values[start : start + _CHUNK].astype(dtype, copy=False)


def refuse(values: np.ndarray, is_bad: Callable[[np.ndarray], np.ndarray], problem: str) -> None:
    for start, part in chunks(values):
        if (bad := is_bad(part)).any():
            position = np.unravel_index(bad.argmax(), bad.shape)
            raise BadValue(start + int(position[0]), part[position], problem)


def extent(values: np.ndarray) -> tuple[float, float]:
    """The least and greatest values, ignoring gaps; NaN if there are only gaps."""
    if values.size <= _SHORT:
        low = values.item(values.argmin())
        if low == low:
            return low, values.item(values.argmax())
    ends = np.array(_by_chunk(lambda x: [f.reduce(x, None) for f in (np.fmin, np.fmax)], values))
    return np.fmin.reduce(ends[:, 0]).item(), np.fmax.reduce(ends[:, 1]).item()


def has_gaps(numbers: np.ndarray) -> bool:
    return numbers.dtype.kind == "f" and any(_by_chunk(lambda x: np.isnan(x).any(), numbers))


def _by_chunk[T](function: Callable[[np.ndarray], T], values: np.ndarray) -> list[T]:
    if len(values) <= _CHUNK:
        return [function(values)]
    return list(ordered_map(function, [part for _, part in chunks(values)]))


def as_numbers(values: np.ndarray) -> np.ndarray:
    """Return a numeric array, with NaN for gaps. One that is already numeric is not copied."""
    if values.dtype.kind in "fiu":
        return values
    if values.dtype.kind == "b":
        return values.view(np.uint8)
    missing = pd.isna(values) if values.dtype.kind == "O" else np.zeros(values.shape, bool)
    if pd.api.types.infer_dtype(values[~missing]) not in _NUMERIC:
        for position in zip(*np.nonzero(~missing), strict=True):
            value = values[position]
            if isinstance(value, str | bytes):
                raise _text_error(values, missing, position)
            if not isinstance(value, Real | Decimal | np.bool_) or isinstance(
                value, np.timedelta64
            ):
                raise BadValue(int(position[0]), value, "which is not a real number")
    return np.where(missing, np.nan, values).astype(np.float64)


def _text_error(values: np.ndarray, missing: np.ndarray, first: tuple) -> BadValue:
    """One cell that is no number turns a whole column into text, so point at that one."""
    numbers = pd.to_numeric(values.ravel().astype(object), errors="coerce")
    unreadable = np.argwhere(pd.isna(numbers).reshape(values.shape) & ~missing)
    position = next((tuple(x) for x in unreadable if isinstance(values[*x], str)), first)
    problem = "which is text, not a number. Convert it first, for example with pd.to_numeric"
    return BadValue(int(position[0]), values[position], problem)


_NUMERIC = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


def _plain(labels: np.ndarray) -> list:
    """Python objects, with text for bytes."""
    return [x.decode() if isinstance(x, bytes) else x for x in labels.tolist()]


def _hashed[T](function: Callable[[np.ndarray], T], labels: np.ndarray, start: int) -> T:
    try:
        return function(labels)
    except TypeError:
        for row, label in enumerate(labels, start):
            if not pd.api.types.is_hashable(label):
                raise BadValue(row, label, "which is not a single label") from None
        raise


def count_from_zero(labels: tuple) -> bool:
    return all(type(x) is int for x in labels) and labels == tuple(range(len(labels)))


def distinct(values: np.ndarray) -> tuple:
    """The labels that occur, sorted if they can be."""
    found: set = set()
    for start, part in chunks(values):
        labels = np.unique(part) if part.dtype.kind in "SU" else _hashed(pd.unique, part, start)
        found.update(_plain(labels[~pd.isna(labels)]))
        if len(found) > MAX_SYMBOLS:
            raise ValueError(f"There are more than {MAX_SYMBOLS:,} different labels, the limit")
    plain = [x.item() if isinstance(x, np.generic) else x for x in found]
    plain = [int(x) if isinstance(x, float) and x.is_integer() else x for x in plain]
    try:
        return tuple(sorted(plain))
    except TypeError:
        return tuple(sorted(plain, key=repr))


class Labels:
    """Names of states or symbols, or just a count of them when they are numbered from 0."""

    def __init__(self, names: Any, what: str) -> None:
        self.what = what
        self.names: tuple | None = None
        if isinstance(names, set | frozenset):
            raise TypeError(f"The {what}s must be in a definite order, so not a set")
        plain = isinstance(names, Collection) and all(
            map(pd.api.types.is_hashable, islice(names, 1000))
        )
        if not (plain or isinstance(names, int | np.integer)):
            raise TypeError(f"The {what}s must be a list of text, numbers or tuples, not {names!r}")
        self.count = int(names) if isinstance(names, int | np.integer) else len(names)
        if not 0 < self.count <= MAX_SYMBOLS:
            raise ValueError(f"There must be 1 to {MAX_SYMBOLS:,} {what}s, not {self.count:,}")
        if isinstance(names, int | np.integer):
            return
        self.names = tuple(x.item() if isinstance(x, np.generic) else x for x in names)
        self._codes = {name: code for code, name in enumerate(self.names)}
        if len(self._codes) < self.count:
            twice = next(x for code, x in enumerate(self.names) if self._codes[x] != code)
            raise ValueError(f"The {what} {twice!r} is named twice")
        if any(pd.isna(name) is True for name in self.names):
            raise ValueError(f"A {what} cannot be named None or NaN, which mark missing values")
        index = pd.Index(self.names, tupleize_cols=False)
        same_type = len({type(name) for name in self.names}) == 1
        self._array = index.to_numpy(None if same_type else object)
        if same_type and isinstance(self.names[0], str):
            self._array = np.array(self.names, dtype=object if self.count > 256 else str)

    def listed(self) -> list:
        return list(range(self.count) if self.names is None else self.names)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return codes if self.names is None else self._array[codes]

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Return each value's position among the labels, and `count` for a gap."""
        if self.names is None:
            return self._numbered(values)
        codes = np.empty(len(values), np.min_scalar_type(self.count))
        for start, part in chunks(values):
            letters = part.dtype in (np.dtype("S1"), np.dtype("U1"))
            keys = part.view(f"u{part.itemsize}") if letters else part
            positions, found = _hashed(pd.factorize, keys, start)
            labels = [chr(x) if x else "" for x in found] if letters else _plain(found)
            table = np.array([*(self._codes.get(x, -1) for x in labels), self.count])
            if (table < 0).any():
                row = int((table[positions] < 0).argmax())
                raise BadValue(start + row, part[row], self._unknown(labels[positions[row]]))
            codes[start : start + len(part)] = table[positions]
        return codes

    def _unknown(self, value: Any) -> str:
        shown = ", ".join(map(repr, self.listed()[:10])) + (", ..." if self.count > 10 else "")
        problem = f"which is not one of the {self.what}s {shown}"
        if isinstance(value, str) and value and all(letter in self._codes for letter in value):
            problem += f". {SEVERAL_STRINGS}"
        return problem

    def _numbered(self, values: np.ndarray) -> np.ndarray:
        try:
            values = as_numbers(values)
        except BadValue as error:
            problem = f"but the {self.what}s are the numbers 0 to {self.count - 1}"
            hint = f". Name them with {self.what}s=, or convert numbers that are text"
            raise BadValue(error.row, error.value, problem + hint) from None
        low, high = extent(values)
        if low < 0 or high >= self.count or values.dtype.kind == "f":
            refuse(
                values,
                lambda x: (x < 0) | (x >= self.count) | (np.floor(x) < x),
                f"but a {self.what} must be a whole number from 0 to {self.count - 1}, "
                f"unless they are named with {self.what}s=",
            )
        return fill_gaps(values, self.count)


def fill_gaps(whole_numbers: np.ndarray, code: int) -> np.ndarray:
    """Return integers, with `code` in the gaps."""
    if whole_numbers.dtype.kind != "f":
        return whole_numbers
    codes = np.empty(len(whole_numbers), np.min_scalar_type(code))
    for start, part in chunks(whole_numbers):
        codes[start : start + len(part)] = np.fmin(part, np.float64(code))
    return codes


SEVERAL_STRINGS = (
    "A list of strings is read as one sequence of words. To pass several sequences of letters, "
    "use [list(text) for text in texts]"
)
