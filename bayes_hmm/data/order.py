"""Rows are taken in the order given, so refuse labels which show that order to be a mistake."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_hmm.data.sequences import ONE_SEQUENCE, Sequences, joined
from bayes_hmm.data.tables import has_index, is_timed, row_labels

type Indices = list[pd.Index | None] | None  # One for each part of a container.

_FIRST_YEAR, _LAST_YEAR = 1600, 2100
_NOT_YEARS = ". If these are row numbers and not years, use reset_index(drop=True)"
_ISO_DATE = re.compile(r"\d{4}-\d\d")


def check_same_order(name: str, given: Indices, wanted: Indices, other: str = "y") -> None:
    """Refuse rows that have the labels of `other`'s rows, but in another order."""
    if not given or not wanted:
        return
    pairs = list(zip(given, wanted, strict=True)) if len(given) == len(wanted) else []
    if pairs and all(a is None or b is None or _is_same(a, b) for a, b in pairs):
        return
    if len(pairs) != 1:
        pairs.append((joined(given), joined(wanted)))
    if any(a is not None and b is not None and _is_reordered(a, b) for a, b in pairs):
        raise ValueError(
            f"{name} has the index of {other} in another order. Rows are matched by position, "
            f"so put them in the same order, as {name}.loc[{other}.index] does"
        )


def _is_same(a: pd.Index, b: pd.Index) -> bool:
    return a.dtype == b.dtype and a.equals(b)


def _is_reordered(a: pd.Index, b: pd.Index) -> bool:
    if len(a) != len(b) or a.nlevels != b.nlevels or _is_same(a, b):
        return False
    if a.nlevels > 1 and set(a.names) == set(b.names) and len(set(a.names)) == a.nlevels:
        a = a.reorder_levels(b.names)
    if a.dtype != b.dtype:
        a, b = _in_utc(a), _in_utc(b)
    in_b, in_a = a.isin(b), b.isin(a)
    if a.dtype.kind in "iu" and not (in_b.all() and in_a.all()):
        return False  # Row numbers that only overlap are those of different tables.
    return bool(a[in_b].tolist() != b[in_a].tolist() and in_b.sum() == in_a.sum())


def _in_utc(index: pd.Index) -> pd.Index:
    """Dates of any type as timestamps; anything else as it is."""
    is_dates = pd.api.types.infer_dtype(index).startswith("date")
    return pd.to_datetime(index, utc=True) if is_dates else index


def check_among(y: Any, **others: Any) -> None:
    """What `y`'s index cannot check: the order of its sequences, or of rows where it has none."""
    if isinstance(y, xr.DataArray) and y.ndim > 1:
        for name, x in others.items():
            if isinstance(x, xr.DataArray) and y.dims[0] in x.indexes:
                check_same_order(name, [x.indexes[y.dims[0]]], [y.indexes.get(y.dims[0])])
    if has_index(y):
        return
    indices = {}
    for name, given in others.items():
        if given is None or type(given) is np.ndarray:
            continue
        columns = given.items() if isinstance(given, Mapping) else [(None, given)]
        for key, x in columns:
            index = row_labels(x)
            if index is not None and not _is_same(index, pd.RangeIndex(len(index))):  # The default.
                indices[name if key is None else f"{name}[{key!r}]"] = index
    first = next(iter(indices), "")
    for name, index in indices.items():
        check_same_order(name, [index], [indices[first]], first)


def check_time_order(data: Sequences) -> None:
    """Refuse an index that goes back in time within a sequence."""
    indices = [x for x in data.index or () if x is not None]
    if all(x.nlevels == 1 and x.is_monotonic_increasing for x in indices):
        return
    years = all(map(_could_be_years, indices))
    if data.container == "one":
        parts = [(0, data.labels(), data.starts)]
    else:
        parts = [(a, x, ONE_SEQUENCE) for a, x in zip(data.starts, data.index or (), strict=True)]
    for first, index, starts in parts:
        if index is not None and (step := _first_step_back(index, starts, years)) is not None:
            hint = _NOT_YEARS if years and not is_timed(index) else ""
            raise ValueError(
                f"The index goes back in time at {data.locate(first + step)}, after "
                f"{index[step - 1]}. Sort the rows, oldest first, for example with sort_index(). "
                f"If a new sequence begins there, say so with groups= or lengths={hint}"
            )


def _could_be_years(index: pd.Index) -> bool:
    """The old row numbers of a sorted table may run in any order, but reach down towards 0."""
    if index.dtype.kind not in "iuf" or not index.notna().any():
        return False
    return bool(index.min() >= _FIRST_YEAR and index.max() <= _LAST_YEAR)


def _first_step_back(index: pd.Index, starts: np.ndarray, years: bool) -> int | None:
    levels = [index] if years else map(_as_times, map(index.get_level_values, range(index.nlevels)))
    if not (clocks := [x for x in levels if x is not None]):
        return None
    steps = np.flatnonzero(np.logical_and.reduce([x.notna() for x in clocks]))
    tied = np.diff(starts.searchsorted(steps, "right")) == 0
    back = np.zeros_like(tied)
    for clock in clocks:  # A later level, such as the time of day, only breaks ties.
        known = clock[steps]
        back |= tied & np.asarray(known[1:] < known[:-1], bool)
        tied &= np.asarray(known[1:] == known[:-1], bool)
    return int(steps[1 + back.argmax()]) if back.any() else None


def _as_times(level: pd.Index) -> pd.Index | None:
    """Labels that compare as the times that they stand for, if they do stand for times."""
    if isinstance(level, pd.CategoricalIndex):
        level = pd.Index(np.asarray(level), name=level.name, tupleize_cols=False)
    if isinstance(level, pd.IntervalIndex):
        level = level.left.rename(level.name)
    if level.inferred_type == "string":
        if not _ISO_DATE.match(str(level[0])):
            return None
        return pd.to_datetime(level, format="ISO8601", errors="coerce", utc=True)
    if level.dtype == object:
        level = _in_utc(level)
    comparable = level.dtype != object or isinstance(level, xr.CFTimeIndex)
    return level if comparable and is_timed(level) else None
