"""The columns that a formula's terms make, with factors coded so that none repeats others."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from bayes_hmm.parameters.expressions import MAX_COLUMNS, Calculator, Expression, Factor

INTERCEPT = "Intercept"

type Parts = tuple[Expression, ...]
type Coded = tuple[Expression, bool]  # A part, and whether a factor keeps all its levels.


class Design:
    """Levels, knots and centres are those of the first `columns`."""

    def __init__(self, terms: list[Parts], columns: Mapping[str, pd.Series]) -> None:
        self._parts, self._calculate = list(dict.fromkeys(itertools.chain(*terms))), Calculator()
        values = self._calculate(self._parts, columns)
        factors = {part: x for part, x in values.items() if isinstance(x, Factor)}
        self._widths = {part: x.shape[1] for part, x in values.items() if not isinstance(x, Factor)}
        self.levels = {part: _levels(part.name, x) for part, x in factors.items()}
        self.blocks = self._blocks(terms)
        self.contrasts = {
            (part, whole): _contrast(part.name, factor, self.levels[part], whole)
            for part, factor in factors.items()
            for whole in (False, True)
        }
        self.labels: list[str] = []
        self.sources: list[str] = []  # The term that each column comes from.
        for block in self.blocks:
            labels = [":".join(x) or INTERCEPT for x in itertools.product(*map(self.named, block))]
            self.labels += labels
            self.sources += [":".join(part.name for part, _ in block) or INTERCEPT] * len(labels)
        # The rows at which some level is first seen.
        self.firsts = [np.flatnonzero(~x.values.duplicated()) for x in factors.values()]

    def _width(self, part: Expression, whole: bool) -> int:
        if part in self.levels:
            return len(self.levels[part]) - (not whole)
        return self._widths[part]

    def _blocks(self, terms: list[Parts]) -> list[list[Coded]]:
        """Each term's share of the columns, counted before any is made."""
        from formulae.contrasts import ExpandedTerm

        spanned: dict[frozenset, set] = defaultdict(set)  # For each set of numeric parts.
        blocks: dict[Parts, list[list[Coded]]] = {}
        count = 0
        for term in sorted(terms, key=lambda term: any(part in self.levels for part in term)):
            factors = [part for part in term if part in self.levels]
            numbers = [part for part in term if part not in self.levels]
            cells = math.prod(self._width(part, True) for part in term)
            if max(cells, 2 ** len(factors)) > MAX_COLUMNS:
                _too_wide(f"The term {':'.join(part.name for part in term)!r}")
            seen = spanned[frozenset(numbers)]
            codings = ExpandedTerm("", factors).pick_contrast(seen)
            blocks[term] = []
            for coding in codings:
                margin = [*(part for part in factors if part in coding), *numbers]
                parts = term if coding is codings[-1] else margin
                blocks[term].append([(part, coding.get(part, False)) for part in parts])
                count += math.prod(self._width(*coded) for coded in blocks[term][-1])
            if max(count, len(seen)) > MAX_COLUMNS:
                _too_wide("The formula")
        return [block for term in terms for block in blocks[term]]

    def named(self, coded: Coded) -> list[str]:
        """The labels of one part's columns."""
        name = coded[0].name
        if coded in self.contrasts:
            return [f"{name}[{label}]" for label in self.contrasts[coded].labels]
        width = self._width(*coded)
        return [name] if width == 1 else [f"{name}[{i}]" for i in range(width)]

    def matrix(self, columns: Mapping[str, pd.Series], n_rows: int) -> np.ndarray:
        """A row in which a factor has an unknown level holds NaN."""
        values: dict[Expression, Any] = self._calculate(self._parts, columns)
        codes = {part: x.get_indexer(values[part].values) for part, x in self.levels.items()}
        matrix, start = np.empty((n_rows, len(self.labels))), 0
        for block in self.blocks:
            product = np.ones((n_rows, 1))
            for part, whole in block:
                x = values[part]
                if part in codes:
                    x = self.contrasts[part, whole].matrix[codes[part]]
                    x = np.where(codes[part][:, None] < 0, np.nan, x)
                with np.errstate(all="ignore"):
                    product = (product[:, :, None] * x[:, None]).reshape(n_rows, -1)
            matrix[:, start : start + product.shape[1]] = product
            start += product.shape[1]
        return matrix


def bare(labels: Iterable[str]) -> list[str]:
    """Labels, apart from their spaces and parentheses and the types of their levels."""
    return [re.sub(r"[()\s]|\.0\b", "", label) for label in labels]


def _too_wide(what: str) -> NoReturn:
    raise ValueError(f"{what} has more than {MAX_COLUMNS} columns, the limit")


def _levels(name: str, factor: Factor) -> pd.Index:
    values = factor.values
    categorical = isinstance(values.dtype, pd.CategoricalDtype)
    levels = (values.cat.categories if categorical else values.drop_duplicates()).tolist()
    if len(levels) > 10 and all(isinstance(level, str) for level in levels):
        numbers = pd.to_numeric(pd.Series(levels).str.replace(",", "."), errors="coerce")
        if numbers.notna().mean() > 0.8:
            raise ValueError(
                f"The covariate {name!r} holds numbers as text, such as {levels[0]!r}. Convert it "
                "with pd.to_numeric, or give its levels names if it is a factor"
            )
    if len(levels) > MAX_COLUMNS:
        raise ValueError(
            f"The factor {name!r} has {len(levels)} levels; the limit is {MAX_COLUMNS}"
        )
    try:
        levels = levels if categorical else sorted(x for x in levels if x == x)
    except TypeError:
        raise ValueError(f"The levels of {name!r} are of mixed types, so have no order") from None
    if not levels:
        raise ValueError(f"The factor {name!r} is NaN in every row")
    return pd.Index(levels, tupleize_cols=False)


def _contrast(name: str, factor: Factor, levels: pd.Index, whole: bool) -> Any:
    from formulae.categorical import Sum, Treatment

    listed = levels.tolist()
    if factor.left_out is not None and factor.left_out not in listed:
        raise ValueError(f"{name} names {factor.left_out!r}, but its levels are {listed}")
    coding = (Sum if factor.sums_to_zero else Treatment)(factor.left_out)
    return (coding.code_with_intercept if whole else coding.code_without_intercept)(listed)
