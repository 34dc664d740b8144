"""Work out which sequences the caller means."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy, SeriesGroupBy

from bayes_hmm.data.sequences import ONE_SEQUENCE, Sequences
from bayes_hmm.data.tables import as_frame, as_pandas, has_index
from bayes_hmm.data.values import Raw

KEYWORDS = ("lengths", "groups", "covariates", "times", "known_states")
MAX_STEPS = 2**31 - 1
_SEVERAL_COLUMNS = (
    ". Select one column, pass a list if they are separate sequences, or use bh.MvNormal or "
    "bh.Independent"
)
_NESTED = (
    list,
    tuple,
    np.ndarray,
    pd.Series,
    pd.DataFrame,
    pd.Index,
    range,
    pd.api.extensions.ExtensionArray,
)


def read(
    y: Any,
    ndim: int,
    *,
    lengths: Any = None,
    groups: Any = None,
    covariates: Any = None,
    times: Any = None,
    known_states: Any = None,
    **unknown: Any,
) -> Sequences:
    """Concatenate `y`, whose observations have `ndim` axes, and line the rest up with it."""
    for name in unknown:
        raise TypeError(
            f"Unexpected keyword {name}=. Those that describe the data are {', '.join(KEYWORDS)}"
        )
    if lengths is not None and groups is not None:
        raise ValueError("Give lengths= or groups=, not both")
    if type(y) is np.ndarray and y.ndim == ndim + 1 and y.dtype.kind != "O":
        data = Sequences(Raw(y), ONE_SEQUENCE)
    else:
        data = _sequences(y, ndim, lengths is not None or groups is not None)
    if not (n_steps := len(data.raw.values)):
        raise ValueError("There are no observations")
    if n_steps > MAX_STEPS:
        raise ValueError(f"There are {n_steps:,} steps, more than the limit of {MAX_STEPS:,}")
    if covariates is not None:
        data.covariates = _frame(covariates, data)
    if times is not None:
        data.times, data.zoned = _times(aligned(_named(times, "times", data), "times", data))
    if known_states is not None:
        if not _is_letters(known_states, data):
            known_states = _named(known_states, "known_states", data)
        data.known_states = aligned(known_states, "known_states", data)
    if lengths is not None:
        data.starts = _starts(lengths, n_steps)
    return data if groups is None else _grouped(data, groups)


def _sequences(y: Any, ndim: int, concatenated: bool) -> Sequences:
    if isinstance(y, SeriesGroupBy | DataFrameGroupBy):
        raise TypeError("Pass the observations themselves, with each row's group as groups=")
    if isinstance(y, Iterator):
        raise TypeError("The observations are an iterator, which may be endless; pass a list")
    if not _is_several(y, ndim, concatenated):
        raw, index = _one(y, ndim)
        return Sequences(raw, ONE_SEQUENCE, index=None if index is None else [index])
    if concatenated:
        raise ValueError(
            "lengths= and groups= split one concatenation, but y is already several sequences"
        )
    return _several(y, ndim)


def _is_several(y: Any, ndim: int, concatenated: bool) -> bool:
    if isinstance(y, np.ndarray) and y.dtype != object:
        if y.ndim != ndim + 2 or (ndim == 0 and y.shape[1] == 1):
            return False
        if ndim == 0 and (y.shape[0] > y.shape[1] or concatenated):
            raise ValueError(
                f"y has shape {y.shape}, but this family takes one value per step. If the rows "
                "are sequences, pass list(y); if the columns are, list(y.T). If each row is one "
                "observation, use bh.MvNormal or bh.Independent"
            )
        return True
    if not isinstance(y, list | tuple | np.ndarray | pd.Series):
        return False
    if isinstance(y, np.ndarray) and y.ndim != 1:
        return False
    first = next(iter(y), None)
    if not isinstance(first, _NESTED) or (isinstance(first, np.ndarray) and first.ndim == 0):
        return False
    if ndim == 0:
        return not (concatenated and all(len(row) == 1 for row in y))
    if isinstance(first, list | tuple):
        return isinstance(next(iter(first), None), _NESTED)
    return np.ndim(first) > 1


def _several(y: Any, ndim: int) -> Sequences:
    if isinstance(y, np.ndarray) and y.dtype != object:
        raw, _ = _one(y.reshape(-1, *y.shape[2:]), ndim)
        return Sequences(raw, np.arange(len(y)) * y.shape[1], "stack")
    y = list(y)
    index = None
    if all(type(part) is np.ndarray and part.ndim == ndim + 1 for part in y):
        arrays, raw = y, Raw(y[0])
    else:
        for number, part in enumerate(y):
            if not isinstance(part, (*_NESTED, str)):
                raise ValueError(f"y mixes sequences with single values: item {number} is {part!r}")
        raws, indices = zip(*(_one(_same_columns(part, y[0]), ndim) for part in y), strict=True)
        arrays, raw = [part.values for part in raws], raws[0]
        index = list(indices) if any(labels is not None for labels in indices) else None
        if any(part.categories != raw.categories for part in raws):
            raw = raw._replace(categories=None)
    lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
    if not lengths.all():
        raise ValueError(f"Sequence {lengths.argmin()} has no observations")
    if ndim and len({x.shape[1] for x in arrays}) > 1:
        number = next(i for i, x in enumerate(arrays) if x.shape[1] != arrays[0].shape[1])
        raise ValueError(
            f"Sequence {number} has {arrays[number].shape[1]} columns, "
            f"but sequence 0 has {arrays[0].shape[1]}"
        )
    if len({x.dtype.kind in "SU" for x in arrays}) > 1:  # NumPy would turn numbers into text.
        arrays = [
            x.astype(str).astype(object) if x.dtype.kind == "S" else x.astype(object)
            for x in arrays
        ]
    values = np.concatenate(arrays)
    return Sequences(raw._replace(values=values), lengths.cumsum() - lengths, "list", index)


def _same_columns(part: Any, first: Any) -> Any:
    if not (isinstance(part, pd.DataFrame) and isinstance(first, pd.DataFrame)):
        return part
    if set(part.columns) != set(first.columns):
        raise ValueError(
            f"The sequences have different columns: {list(first.columns)} and {list(part.columns)}"
        )
    return part[first.columns]


def _one(y: Any, ndim: int) -> tuple[Raw, pd.Index | None]:
    columns = categories = index = None
    if type(y) is np.ndarray:
        values = y
    elif isinstance(y, pd.Series | pd.DataFrame | pd.Index | pd.api.extensions.ExtensionArray):
        index = y.index if isinstance(y, pd.Series | pd.DataFrame) else None
        if isinstance(y, pd.DataFrame):
            columns, dtypes = tuple(y.columns.tolist()), y.dtypes.tolist()
        else:
            y, dtypes = y if isinstance(y, pd.Series) else pd.Series(y), [y.dtype]
        categories = tuple(
            tuple(dtype.categories) if isinstance(dtype, pd.CategoricalDtype) else None
            for dtype in dtypes
        )
        values = _from_pandas(y, dtypes)
    elif isinstance(y, str):
        encoding, dtype = ("ascii", "S1") if y.isascii() else ("utf-32-le", "<U1")
        values = np.frombuffer(y.encode(encoding), dtype)
    elif isinstance(y, Mapping):
        return _one(pd.DataFrame(y), ndim)[0], None
    else:
        values = _as_array(y)
    if values.ndim == 0:
        raise ValueError(f"Expected a sequence of observations, not {y!r}")
    if ndim == 0 and values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif ndim == 1 and values.ndim == 1:
        values = values[:, None]
    if values.ndim != ndim + 1:
        expected = "one value" if ndim == 0 else "one row"
        raise ValueError(
            f"A sequence has shape {values.shape}, but this family takes {expected} per step"
            + (_SEVERAL_COLUMNS if ndim == 0 else "")
        )
    return Raw(values, columns, categories), index


def _as_array(y: Any) -> np.ndarray:
    if isinstance(y, np.ma.MaskedArray):
        numeric = y.dtype.kind in "biuf"
        return np.where(np.ma.getmaskarray(y), np.array(np.nan if numeric else None), y.data)
    if not isinstance(y, list | tuple):
        return np.asarray(y)
    if any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, y))):
        y = [x.tolist() if isinstance(x, np.ma.MaskedArray) else x for x in y]  # Masked is None.
    try:
        values = np.asarray(y)
    except ValueError:
        raise ValueError("The rows of a sequence have different lengths") from None
    # NumPy would turn the NaN or the number in a list of words into a word.
    return np.array(y, dtype=object) if values.dtype.kind in "SU" else values


def _from_pandas(table: pd.Series | pd.DataFrame, dtypes: list) -> np.ndarray:
    if not all(dtype.kind in "biuf" for dtype in dtypes):
        return table.astype(object).to_numpy()
    if len(set(dtypes)) == 1 and isinstance(dtypes[0], np.dtype):
        return table.to_numpy()
    return table.to_numpy(np.float64, na_value=np.nan)


def aligned(x: Any, name: str, data: Sequences) -> np.ndarray:
    """One value for each row of the observations, in the order in which they were given."""
    if data.container != "one" and isinstance(x, list | tuple) and len(x) == len(data.starts):
        x = [[None] * n if part is None else part for part, n in zip(x, data.lengths, strict=True)]
        x = [list(part) if isinstance(part, str) and len(part) > 1 else part for part in x]
    if data.container == "stack" and np.ndim(x) == 2:
        x = list(x)
    _check_index(x, name, data)
    other = read(x, 0)
    if other.container != "one" and other.n_steps == data.n_steps and data.container == "one":
        return other.raw.values
    if other.container != "one" and len(other.starts) == len(data.starts):
        for number in np.flatnonzero(other.lengths != data.lengths)[:1]:
            raise ValueError(
                f"Sequence {number} has {data.lengths[number]} observations, "
                f"but {other.lengths[number]} {name}"
            )
    if other.n_steps != data.n_steps:
        raise ValueError(f"{name} has {other.n_steps} values, but y has {data.n_steps} steps")
    return other.raw.values


def _check_index(x: Any, name: str, data: Sequences) -> None:
    """Rows are matched by position, which is a mistake if the labels are in another order."""
    if isinstance(x, pd.Series | pd.DataFrame) and data.container == "one" and data.index:
        index = data.index[0]
        if index is None or len(x) != len(index) or x.index.equals(index):
            return
        if x.index.isin(index).all():
            raise ValueError(
                f"{name} has the index of y in another order. Rows are matched by position, "
                f"so pass {name}.loc[y.index]"
            )


def _frame(covariates: Any, data: Sequences) -> pd.DataFrame:
    table = as_pandas(covariates, "covariates")
    if isinstance(table, list | tuple):
        parts = [as_frame(part, "covariates") for part in covariates]
        if data.container != "one" and [len(part) for part in parts] != data.lengths.tolist():
            raise ValueError("covariates must hold one table per sequence, with a row per step")
        table = covariates = pd.concat(parts)
    frame = as_frame(table, "covariates")
    if has_index(covariates):
        _check_index(frame, "covariates", data)
    if len(frame) != data.n_steps:
        raise ValueError(f"covariates has {len(frame)} rows, but y has {data.n_steps} steps")
    return frame.reset_index(drop=True)


def _is_letters(x: Any, data: Sequences) -> bool:
    is_column = isinstance(x, str) and data.covariates is not None and x in data.covariates
    return isinstance(x, str) and len(x) == data.n_steps and not is_column


def _named(x: Any, name: str, data: Sequences) -> Any:
    """The column of covariates that a string names."""
    if not isinstance(x, str):
        return x
    if data.covariates is None or x not in data.covariates:
        raise ValueError(f"{name}={x!r} is not a column of covariates; pass the labels")
    data.covariates_named = True
    return data.covariates[x].array


def _times(values: np.ndarray) -> tuple[np.ndarray, bool]:
    """As NumPy times or numbers, and whether they had a time zone."""
    kind = pd.api.types.infer_dtype(values) if values.dtype == object else ""
    if kind == "period":
        return pd.PeriodIndex(values).to_timestamp().to_numpy(), False
    if kind.startswith("date"):
        zoned = {getattr(x, "tzinfo", None) is not None for x in values[~pd.isna(values)]}
        if len(zoned) > 1:
            raise ValueError("Some of the times have a time zone and some do not")
        return pd.to_datetime(values, utc=True).tz_localize(None).to_numpy(), True in zoned
    return pd.to_timedelta(values).to_numpy() if kind.startswith("timedelta") else values, False


def _starts(lengths: Any, n_steps: int) -> np.ndarray:
    given = np.asarray(lengths)
    if given.ndim != 1 or given.dtype.kind not in "iuf" or not given.size:
        raise ValueError(f"lengths must be a list of whole numbers, not {lengths!r}")
    if given.dtype.kind == "f" or given.min() < 1:
        for number in np.flatnonzero(~(given >= 1) | (given != np.floor(given)))[:1]:
            raise ValueError(f"lengths[{number}] is {given[number]}, not a positive whole number")
    counts = np.asarray(given, np.int64)
    ends = counts.cumsum()
    if ends[-1] != n_steps:
        raise ValueError(f"lengths add up to {ends[-1]}, but y has {n_steps} steps")
    return np.subtract(ends, counts, out=ends)


def _grouped(data: Sequences, groups: Any) -> Sequences:
    """Gather each group's rows, keeping their order. Groups come in order of first appearance."""
    labels = as_pandas(_named(groups, "groups", data), "groups")
    if has_index(groups):
        _check_index(labels, "groups", data)
    if isinstance(labels, pd.DataFrame):
        codes, names = pd.MultiIndex.from_frame(labels).factorize()
        codes[labels.isna().any(axis=1).to_numpy()] = -1
        aligned(codes, "groups", data)
        names = names.set_names(list(labels.columns))
    else:
        name = groups if isinstance(groups, str) else getattr(labels, "name", None)
        labels = labels.array if isinstance(labels, pd.Series) else labels
        codes, names = pd.factorize(aligned(labels, "groups", data))
        names = pd.Index(names, name=name, tupleize_cols=False)
    if (codes < 0).any():
        raise ValueError(f"The group of row {codes.argmin()} is missing")
    counts = np.bincount(codes)
    starts = counts.cumsum() - counts
    if (np.diff(codes) < 0).any():
        order = np.argsort(codes, kind="stable")
        index, data = data.index, data.take(order, starts)
        data.index, data.order = index, order
    data.starts, data.names = starts, names
    return data
