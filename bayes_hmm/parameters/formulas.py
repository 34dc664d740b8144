"""Design matrices from formulas, which may call only a fixed list of functions."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_hmm.data.values import Labels, distinct

_ELEMENTWISE = {
    name: getattr(np, name)
    for name in ("log", "log1p", "log10", "log2", "exp", "sqrt", "abs", "sin", "cos", "tanh")
}
_FACTORS = {"C", "T", "S"}
_STATELESS = {"I", *_FACTORS, *_ELEMENTWISE, *(f"np.{name}" for name in _ELEMENTWISE)}
_LEARNED_FROM_DATA = {"center", "scale", "standardize", "bs", "cr", "cc", "poly"}
_MAX_COLUMNS = 2000

type Locate = Callable[[int], str]


class GroupTerm(NamedTuple):
    """``(1 | factor)``, or ``(slope | factor)``."""

    factor: str
    slope: str | None
    levels: Labels

    @property
    def name(self) -> str:
        return self.factor if self.slope is None else f"{self.factor}_{self.slope}"


class Formula:
    """A formula whose factor levels and transforms are fixed by the data it is first given."""

    def __init__(
        self, text: str, frame: pd.DataFrame | None, locate: Locate = "row {}".format
    ) -> None:
        from formulae import model_description

        self.text = text
        calls = _checked_calls(text)
        description = model_description(text)
        if description.response is not None:
            raise ValueError(f"Write only the right-hand side of the formula, not {text!r}")
        constants = {"np.pi"} if frame is not None and "pi" in frame else {"np.pi", "pi"}
        self.columns = sorted(set(description.var_names) - constants - {""})
        if frame is None:
            # Without data to learn from, every column can only be a number.
            if calls & (_LEARNED_FROM_DATA | _FACTORS) or description.group_terms:
                raise ValueError(f"{text!r} needs covariates= to fix its levels and transforms")
            frame = pd.DataFrame(dict.fromkeys(self.columns, (1.0,)), index=[0])
        frame = self._checked(frame, locate)
        self.groups = [_group_term(term, frame) for term in description.group_terms]
        description.group_terms = []
        used = [name for name in self.columns if name in description.var_names]
        self._levels = {
            name: distinct(frame[name].to_numpy())
            for name in used
            if not _is_numeric(frame[name]) or name in _named_as_factors(text)
        }
        for name, levels in self._levels.items():
            _check_factor(name, levels)
        self._numeric = [name for name in used if name not in self._levels]
        self._numeric += [term.slope for term in self.groups if term.slope]

        # The fewest rows from which the same design is rebuilt; it is saved with the model.
        if not calls & _LEARNED_FROM_DATA:
            factors = self.columns if calls & _FACTORS else list(self._levels)
            needed = np.arange(len(frame)) == 0
            for name in {*factors, *(term.factor for term in self.groups)}:
                needed |= ~frame[name].duplicated().to_numpy()
            frame = frame[needed]
        self.frame = frame.reset_index(drop=True)

        self._common = _design(description, self.frame) if description.common_terms else None
        self.terms: list[str] = []
        self.sources: list[str] = []  # The formula's term that each column comes from.
        if self._common is not None:
            for name, term in self._common.terms.items():
                self.terms += term.labels
                self.sources += [name] * len(term.labels)
        if len(self.terms) > _MAX_COLUMNS:
            raise ValueError(f"{text!r} has {len(self.terms)} columns; the limit is {_MAX_COLUMNS}")

    def __reduce__(self) -> tuple:
        return Formula, (self.text, self.frame)

    def _checked(self, frame: pd.DataFrame | None, locate: Locate) -> pd.DataFrame:
        if frame is None:
            raise ValueError(f"{self.text!r} needs covariates= with the columns {self.columns}")
        columns = {}
        for name in self.columns:
            if name not in frame:
                raise ValueError(
                    f"The covariate {name!r} of {self.text!r} is not among the columns "
                    f"{list(frame)}"
                )
            column = frame[name]
            for row in np.flatnonzero(column.isna())[:1]:
                raise ValueError(f"The covariate {name!r} is missing at {locate(row)}")
            if isinstance(column.dtype, pd.CategoricalDtype):
                used = column.cat.remove_unused_categories()
                column = used.cat.as_ordered()  # So that the first category is the reference.
            elif column.dtype.kind in "mM":
                raise ValueError(f"The covariate {name!r} holds times; convert them to numbers")
            else:
                column = column.infer_objects()
                if _is_numeric(column):
                    column = column.astype(np.int64 if column.dtype.kind in "biu" else np.float64)
            columns[name] = column
        return pd.DataFrame(columns, index=frame.index).reset_index(drop=True)

    def evaluate(
        self, frame: pd.DataFrame | None, n_rows: int, locate: Locate
    ) -> tuple[np.ndarray, pd.DataFrame]:
        """Return the design matrix and the columns that it was made from."""
        frame = self._checked(frame if self.columns else pd.DataFrame(index=range(n_rows)), locate)
        for name, levels in self._levels.items():
            for row in np.flatnonzero(~frame[name].isin(levels))[:1]:
                raise ValueError(
                    f"The covariate {name!r} is {frame[name].tolist()[row]!r} at {locate(row)}, "
                    f"a level that the model has not seen; it knows {list(levels)}"
                )
        for name in self._numeric:
            if not _is_numeric(frame[name]):
                raise ValueError(
                    f"The covariate {name!r} must hold numbers, not {frame[name].dtype}"
                )
        if self._common is None:
            return np.empty((n_rows, 0)), frame
        with np.errstate(all="ignore"):
            matrix = np.asarray(self._common.evaluate_new_data(frame).design_matrix, np.float64)
        for row, column in np.argwhere(~np.isfinite(matrix))[:1]:
            raise ValueError(
                f"The term {self.terms[column]!r} is {matrix[row, column]} at {locate(row)}"
            )
        return matrix, frame


def _design(description: Any, frame: pd.DataFrame) -> Any:
    from formulae.environment import Environment
    from formulae.matrices import DesignMatrices

    namespace = {**_ELEMENTWISE, "np": np, "pi": np.pi, "np.pi": np.pi}
    try:
        with np.errstate(all="ignore"):
            return DesignMatrices(description, frame, Environment([namespace])).common
    except TypeError as error:
        terms = ", ".join(term.name for term in description.common_terms)
        raise ValueError(
            f"A call among the terms {terms} has the wrong arguments: {error}"
        ) from None


def _named_as_factors(text: str) -> list[str]:
    """The columns that appear as ``C(column)``, whose numbers are therefore levels."""
    return re.findall(r"\b[CTS]\(\s*([\w.]+)\s*[,)]", text)


def _is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "biuf"


def _check_factor(name: str, levels: tuple) -> None:
    if len(levels) > 10 and all(isinstance(level, str) for level in levels):
        numbers = pd.to_numeric(pd.Series(levels).str.replace(",", "."), errors="coerce")
        if numbers.notna().mean() > 0.8:
            raise ValueError(
                f"The covariate {name!r} holds numbers as text, such as {levels[0]!r}. Convert it "
                "with pd.to_numeric, or give its levels names if it is a factor"
            )
    if len(levels) > _MAX_COLUMNS:
        raise ValueError(
            f"The factor {name!r} has {len(levels)} levels; the limit is {_MAX_COLUMNS}"
        )


def _group_term(term: Any, frame: pd.DataFrame) -> GroupTerm:
    factor, slope = term.factor.name, None if term.expr.name == "Intercept" else term.expr.name
    if factor not in frame or (slope and not (slope in frame and _is_numeric(frame[slope]))):
        raise ValueError(
            f"A group term must be (1 | column) or (numeric column | column), not ({term.name})"
        )
    return GroupTerm(factor, slope, Labels(distinct(frame[factor].to_numpy()), "level"))


def _checked_calls(text: str) -> set[str]:
    """Refuse any call that is not listed, before anything is evaluated."""
    from formulae import expr
    from formulae.parser import Parser
    from formulae.scanner import Scanner

    def nodes(node: Any) -> Iterator[Any]:
        yield node
        children = vars(node).values() if type(node).__module__ == expr.__name__ else ()
        for child in node if isinstance(node, list) else children:
            yield from nodes(child)

    if not isinstance(text, str) or len(text) > 10_000:
        raise ValueError("A formula must be a string of at most 10,000 characters")
    try:
        tree = list(nodes(Parser(Scanner(text).scan()).parse()))
    except Exception as error:
        raise ValueError(f"Cannot read the formula {text!r}: {error}") from None
    callees = [node.callee for node in tree if isinstance(node, expr.Call)]
    calls = {x.name.lexeme if isinstance(x, expr.Variable) else "an expression" for x in callees}
    for name in calls - _STATELESS - _LEARNED_FROM_DATA:
        listed = ", ".join(sorted({*_ELEMENTWISE, *_LEARNED_FROM_DATA, *_FACTORS, "I"}))
        raise ValueError(
            f"The formula {text!r} calls {name}, but only these are allowed: {listed}. "
            "Compute anything else as a column of the covariates"
        )
    return calls
