"""A formula and the covariates that it reads."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_hmm.data.values import Labels, distinct
from bayes_hmm.parameters.design import Design
from bayes_hmm.parameters.expressions import FACTORS, LEARNED_FROM_DATA, Expression, is_numeric
from bayes_hmm.parameters.syntax import Term, read_terms

_REACH = 20  # In ranges of the rows that are used.

type Locate = Callable[[int], str]


class GroupTerm(NamedTuple):
    """``(1 | factor)``, or ``(slope | factor)``."""

    name: str
    factor: str
    slope: str | None
    levels: Labels
    centred: bool  # Whether it is a slope beside the same group's intercept.


class Rows(NamedTuple):
    """A formula's values at each row. A row that is `filled` holds those of some other."""

    design: np.ndarray
    groups: dict[str, pd.Series]
    slopes: dict[str, np.ndarray]
    filled: np.ndarray


class Formula:
    """A formula whose factor levels and transforms are fixed by the data it is first given."""

    def __init__(
        self, text: str, frame: pd.DataFrame | None, locate: Locate = "row {}".format
    ) -> None:
        self.text, terms = text, read_terms(text)
        common = [term.parts for term in terms if not term.group]
        parts = {part for term in terms for part in (*term.parts, *term.group)}
        calls = {node for part in parts for node in part.nodes("call")}
        named = {node.value for part in parts for node in part.nodes("column")}
        constants = {"np.pi"} if frame is not None and "pi" in frame else {"np.pi", "pi"}
        self.columns = sorted(named - constants)
        if frame is None:
            # Without data to learn from, every column can only be a number.
            learns = any(x.value in (*LEARNED_FROM_DATA, *FACTORS) for x in calls)
            if learns or len(common) < len(terms):
                raise ValueError(f"{text!r} needs covariates= to fix its levels and transforms")
            frame = pd.DataFrame(dict.fromkeys(self.columns, (1.0,)), index=[0])
        frame = self._selected(frame, 1)
        complete = np.flatnonzero(~_gaps(frame, infinite=True))
        if not len(complete):
            _refuse_gaps(frame, np.ones(len(frame), bool), locate)
            raise ValueError(f"The covariates of {text!r} have no row of finite values")
        columns = _plain(frame, complete)
        self.groups = list(_group_terms(terms, frame, columns))
        self.design = Design(common, columns)
        self.terms, self.sources = self.design.labels, self.design.sources

        read = {x.value for term in common for part in term for x in part.nodes("column")}
        factors = {x.operands[0].value for x in calls if _is_factor_of_column(x)}
        self._levels = {
            name: distinct(column.to_numpy())
            for name, column in columns.items()
            if name in read and (name in factors or not is_numeric(column))
        }
        self._slopes = sorted({term.slope for term in self.groups if term.slope})
        self._numeric = sorted({*read & columns.keys() - self._levels.keys(), *self._slopes})

        # The fewest rows from which the same design is rebuilt; it is saved with the model.
        needed = np.full(len(frame), any(x.value in LEARNED_FROM_DATA for x in calls))
        firsts = [np.flatnonzero(~columns[name].duplicated()) for name in self._levels]
        needed[complete[np.concatenate([[0], *firsts, *self.design.firsts])]] = True
        for term in self.groups:
            needed |= ~frame[term.factor].duplicated().to_numpy()
        self.frame = frame[needed].reset_index(drop=True)
        self._filler = _plain(frame, complete[:1])
        self._reach: tuple[np.ndarray, np.ndarray] | None = None

    def set_reach(self, rows: Rows, used: np.ndarray | slice) -> None:
        """From now on, also fill unused rows that lie far outside the `used` ones of these.

        They hold a code such as 9999, whose predictor would overflow and spoil every gradient.
        """
        columns = [x[used] for x in (*rows.design.T, *rows.slopes.values())]
        low, high = np.array([(x.min(), x.max()) for x in columns]).reshape(-1, 2).T
        self._reach = low - _REACH * (high - low), high + _REACH * (high - low)

    def __reduce__(self) -> tuple:
        return Formula, (self.text, self.frame)

    def _selected(self, frame: pd.DataFrame | None, n_rows: int) -> pd.DataFrame:
        if not self.columns:
            return pd.DataFrame(index=range(n_rows))
        if frame is None:
            raise ValueError(f"{self.text!r} needs covariates= with the columns {self.columns}")
        for name in self.columns:
            if name not in frame:
                raise ValueError(
                    f"The covariate {name!r} of {self.text!r} is not among the columns "
                    f"{list(frame)}"
                )
        columns = {name: frame[name].array for name in self.columns}
        for name, column in columns.items():
            if column.dtype.kind in "bO" and pd.api.types.infer_dtype(frame[name]) == "boolean":
                columns[name] = pd.array(column, "boolean").astype("Int64")  # Levels are 0 and 1.
        return pd.DataFrame(columns, copy=False)

    def evaluate(
        self, frame: pd.DataFrame | None, n_rows: int, locate: Locate, used: np.ndarray | None
    ) -> Rows:
        """A row that cannot be worked out is an error if it is `used`, and is otherwise filled."""
        frame = self._selected(frame, n_rows)
        used = np.ones(n_rows, bool) if used is None else used
        filled = _gaps(frame)
        if (filled & used).any():
            _refuse_gaps(frame, used, locate)
        for name, levels in self._levels.items():
            filled |= (unseen := ~frame[name].isin(levels).to_numpy())
            for row in np.flatnonzero(unseen & used)[:1]:
                raise ValueError(
                    f"The covariate {name!r} is {frame[name].tolist()[row]!r} at {locate(row)}, "
                    f"a level that the model has not seen; it knows {list(levels)}"
                )
        kept = np.flatnonzero(~filled)
        matrix = self._matrix(_plain(frame, kept), len(kept))
        if not (sound := np.isfinite(matrix)).all():
            for row, column in np.argwhere(~sound & used[kept, None])[:1]:
                self._refuse_value(column, matrix[row, column], locate(kept[row]))
        if self._reach and len(idle := np.flatnonzero(~used[kept])):
            sound[idle] = (self._reach[0] <= matrix[idle]) & (matrix[idle] <= self._reach[1])
        if not sound.all():
            filled[kept], matrix = ~sound.all(1), matrix[sound.all(1)]
        if filled.any():
            filler = matrix[0] if len(matrix) else self._matrix(self._filler, 1)[0]
            matrix, worked_out = np.tile(np.nan_to_num(filler), (n_rows, 1)), matrix
            matrix[~filled] = worked_out
        design, slopes = np.hsplit(matrix, [len(self.terms)])
        groups = {term.factor: frame[term.factor] for term in self.groups}
        by_name = dict(zip(self._slopes, slopes.T, strict=True))
        return Rows(np.ascontiguousarray(design), groups, by_name, filled)

    def _matrix(self, columns: dict[str, pd.Series], n_rows: int) -> np.ndarray:
        """The design, and after it the slopes of group terms."""
        if not n_rows:
            return np.empty((0, len(self.terms) + len(self._slopes)))
        for name in self._numeric:
            if not is_numeric(columns[name]):
                raise ValueError(
                    f"The covariate {name!r} must hold numbers, not {columns[name].dtype}"
                )
        for name, first in self._filler.items():
            if name in self._levels and isinstance(first.dtype, pd.CategoricalDtype):
                # So that comparisons follow the order of the training data's categories.
                order = self.frame[name].cat.remove_unused_categories().cat.categories
                columns = columns | {name: pd.Series(pd.Categorical(columns[name], order, True))}
        design, slopes = self.design.matrix(columns, n_rows), [columns[x] for x in self._slopes]
        return np.column_stack([design, *slopes]) if slopes else design

    def _refuse_value(self, column: int, value: float, place: str) -> None:
        name = [*self.terms, *self._slopes][column]
        source = [*self.sources, *self._slopes][column]
        computed = [x.name for x in self.design.levels if x.operands and x.name in source]
        message = f"The term {name!r} is {value} at {place}"
        if computed and np.isnan(value):
            message += f", or {computed[0]} has a level there that the model has not seen"
        raise ValueError(message)


def _gaps(frame: pd.DataFrame, infinite: bool = False) -> np.ndarray:
    gaps = np.zeros(len(frame), bool)
    for _, column in frame.items():
        gaps |= pd.isna(column.array)
        if infinite and column.dtype.kind == "f":
            gaps |= np.isinf(column.to_numpy(np.float64))
    return gaps


def _refuse_gaps(frame: pd.DataFrame, used: np.ndarray, locate: Locate) -> None:
    for name, column in frame.items():
        for row in np.flatnonzero(pd.isna(column.array) & used)[:1]:
            raise ValueError(f"The covariate {name!r} is missing at {locate(row)}")


def _is_factor_of_column(call: Expression) -> bool:
    return call.value in FACTORS and call.operands[0].kind == "column"


def _plain(frame: pd.DataFrame, rows: np.ndarray) -> dict[str, pd.Series]:
    """Some rows without gaps, in NumPy's types wherever they are numbers."""
    if len(rows) < len(frame):
        frame = frame.iloc[rows].reset_index(drop=True)
    columns = {}
    for name, column in frame.items():
        column = column.infer_objects() if column.dtype == object else column
        if isinstance(column.dtype, pd.CategoricalDtype):
            column = column.cat.remove_unused_categories().cat.as_ordered()
        elif column.dtype.kind in "mM" and len(rows):
            raise ValueError(f"The covariate {name!r} holds times; convert them to numbers")
        elif is_numeric(column):
            dtype = {"f": np.float64, "u": np.uint64}.get(column.dtype.kind, np.int64)
            column = column if column.dtype == dtype else column.astype(dtype)
        columns[str(name)] = column
    return columns


def _group_terms(
    terms: list[Term], frame: pd.DataFrame, columns: dict[str, pd.Series]
) -> Iterator[GroupTerm]:
    names: set[str] = set()
    for term in (term for term in terms if term.group):
        slope, factor = (":".join(part.name for part in parts) for parts in term)
        plain = all(len(parts) < 2 for parts in term) and all(
            part.kind == "column" and part.value in columns for part in (*term.parts, *term.group)
        )
        if not plain or (slope and not is_numeric(columns[slope])):
            raise ValueError(
                "A group term must be (1 | column) or (numeric column | column), not "
                f"({slope or 1} | {factor})"
            )
        name = f"{factor}_{slope}" if slope else factor
        while name in names:
            name += "_"
        names.add(name)
        levels = Labels(distinct(frame[factor].dropna().to_numpy()), "level")
        centred = bool(slope) and Term((), term.group) in terms
        yield GroupTerm(name, factor, slope or None, levels, centred)
