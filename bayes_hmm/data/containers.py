"""Work out which sequences a container holds."""

import reprlib
from collections import deque
from collections.abc import Iterator, Mapping, Set, ValuesView
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pandas.api.typing import DataFrameGroupBy, SeriesGroupBy
from scipy.sparse import issparse

from bayes_hmm.data.sequences import ONE_SEQUENCE, Sequences
from bayes_hmm.data.tables import as_pandas, has_index, row_labels, time_dim
from bayes_hmm.data.values import Raw

_SEVERAL_COLUMNS = (
    ". Select one column, pass a list if they are separate sequences, or use bh.MvNormal or "
    "bh.Independent"
)


def unpack(y: Any, ndim: int, name: str = "y", *, concatenated: bool = False) -> Sequences:
    """Lay one sequence or several end to end. Their observations have `ndim` axes.

    Unlike `read`, this assumes nothing about the order of the rows.
    """
    y, labelled = _opened(y, ndim, name)
    if not _is_several(y, ndim, name, concatenated):
        index = [y.index] if labelled else None
        return Sequences(_one(y, ndim), ONE_SEQUENCE, index=index)
    if concatenated:
        raise ValueError(
            "lengths= and groups= split one concatenation, but y is already several sequences"
        )
    if isinstance(y, np.ndarray) and y.ndim > 1:
        raw = _one(y.reshape(y.shape[0] * y.shape[1], *y.shape[2:]), ndim)
        return Sequences(raw, np.arange(len(y)) * y.shape[1], "stack")
    return _several(list(y), ndim, name)


def _opened(y: Any, ndim: int, name: str) -> tuple[Any, bool]:
    """As text, a list, an array or pandas, and whether the caller labelled its rows."""
    if isinstance(y, str) or (type(y) is np.ndarray and y.dtype.names is None):
        return y, False
    if not isinstance(y, list | pd.Series | pd.DataFrame):
        _check_container(y, ndim, name)
    if isinstance(y, xr.Dataset):
        y = y.reset_coords(drop=True)  # They describe the observations, and are not among them.
    if isinstance(y, xr.DataArray) and y.ndim == ndim + 2 and (ndim or y.shape[1] > 1):
        if time_dim(y) not in (None, y.dims[1]):
            raise ValueError(
                f"{name} has the dimensions {y.dims}, one more than a sequence of this family has. "
                f"If it holds several sequences, transpose it so that {time_dim(y)!r} is second"
            )
        if time_dim(y) is not None or ndim or y.shape[0] <= y.shape[1]:
            return list(y), False
        y = y.to_numpy()
    found = as_pandas(list(y) if isinstance(y, ValuesView | deque) else y, name)
    if isinstance(found, pd.Series | pd.DataFrame):
        return found, has_index(y)
    if isinstance(found, list | tuple):
        if ndim and found and all(_is_named_row(row) for row in found):
            return pd.DataFrame([dict(as_pandas(row, name)) for row in found]), False
        return found, False
    return found if isinstance(found, np.ma.MaskedArray) else np.asarray(found), False


def _check_container(y: Any, ndim: int, name: str) -> None:
    if isinstance(y, SeriesGroupBy | DataFrameGroupBy):
        raise TypeError("Pass the observations themselves, with each row's group as groups=")
    if isinstance(y, Iterator):
        raise TypeError(f"{name} is an iterator, which may be endless; pass a list")
    if isinstance(y, Set):
        raise TypeError(f"{name} is a set, which has no order; pass a list")
    if issparse(y):
        raise TypeError(f"{name} is a sparse matrix; pass {name}.toarray() if its blanks are zeros")
    if isinstance(y, Mapping) and not ndim and not (len(y) == 1 and _is_nested(*y.values())):
        raise ValueError(
            f"{name} is a dict, which is read as a table, but there must be one value per step. "
            f"Select one column, or pass list({name}.values()) if they are separate sequences"
        )
    if not _is_nested(y):
        what = "observations" if name == "y" else "values, one for each step"
        raise ValueError(f"{name} must be a sequence of {what}, not {reprlib.repr(y)}")


def _is_nested(x: Any) -> bool:
    """Whether it holds several values. A set is one label, or else a mistake."""
    if pd.api.types.is_list_like(x, allow_sets=False):
        return True
    return hasattr(x, "collect_schema") or (hasattr(x, "__array__") and np.ndim(x) > 0)


def _is_named_row(row: Any) -> bool:
    labels = row_labels(row)
    return labels is not None and getattr(row, "ndim", 2) == 1 and labels.inferred_type == "string"


def _are_tuples(labels: Any) -> bool:
    """Whether they are labels of which some are tuples: of one length, unlike most sequences."""
    sizes = {len(x) if isinstance(x, tuple) else 0 for x in labels if _is_nested(x)}
    return len(sizes) == 1 and sizes.pop() > 1


def _is_several(y: Any, ndim: int, name: str, concatenated: bool) -> bool:
    if isinstance(y, np.ndarray) and (y.ndim != 1 or y.dtype != object):
        if y.ndim != ndim + 2 or (ndim == 0 and y.shape[1] == 1):
            return False
        if ndim == 0 and (y.shape[0] > y.shape[1] or concatenated):
            raise ValueError(
                f"{name} has shape {y.shape}, but this family takes one value per step. If the "
                f"rows are sequences, pass list({name}); if the columns are, list({name}.T). If "
                "each row is one observation, use bh.MvNormal or bh.Independent"
            )
        return True
    if isinstance(y, str | pd.DataFrame) or (isinstance(y, pd.Series) and y.dtype != object):
        return False
    if not _is_nested(first := next(iter(y), None)):
        return False
    if ndim == 0:
        is_labels = not isinstance(y, list | tuple) and _are_tuples(y)
        return not is_labels and not (concatenated and all(np.shape(row) == (1,) for row in y))
    if isinstance(first, list | tuple):
        return _is_nested(next(iter(first), None))
    return np.ndim(first if type(first) is np.ndarray else as_pandas(first, name)) > 1


def _several(parts: list, ndim: int, name: str) -> Sequences:
    index = None
    plain = all(type(x) is np.ndarray and x.ndim == ndim + 1 for x in parts)
    if plain and parts[0].dtype.names is None:
        arrays, raw = parts, Raw(parts[0])
    else:
        raws, index = _each(parts, ndim, name)
        arrays, raw = [x.values for x in raws], next((x for x in raws if x.columns), raws[0])
        if any(x.categories != raw.categories for x in raws):
            raw = raw._replace(categories=None)
        if ndim and raw.columns:
            raw = raw._replace(partly_named=not all(x.columns for x in raws))
    lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
    if not lengths.all():
        what = "observations" if name == "y" else name
        raise ValueError(f"Sequence {lengths.argmin()} has no {what}")
    if ndim and len({x.shape[1] for x in arrays}) > 1:
        number = next(i for i, x in enumerate(arrays) if x.shape[1] != arrays[0].shape[1])
        raise ValueError(
            f"Sequence {number} has {arrays[number].shape[1]} columns, "
            f"but sequence 0 has {arrays[0].shape[1]}"
        )
    dtypes = {x.dtype for x in arrays}
    kinds = {x.kind for x in dtypes}
    if len(dtypes) > 1 and not (kinds <= set("biuf") or kinds == {"U"}):
        # NumPy would turn numbers into text or times, and let dates overflow a finer unit.
        arrays = [_as_objects(x) for x in arrays]
    values = np.concatenate(arrays)
    return Sequences(raw._replace(values=values), lengths.cumsum() - lengths, "list", index)


def _as_objects(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind in "mM":  # `astype` would turn nanoseconds into integers.
        return np.fromiter(x.flat, object, x.size).reshape(x.shape)
    return (x.astype(str) if x.dtype.kind == "S" else x).astype(object)


def _each(parts: list, ndim: int, name: str) -> tuple[list[Raw], list[pd.Index | None] | None]:
    """The sequences, with their columns in one order, and their indexes if any has one."""
    raws, indices, columns = [], [], None
    for number, given in enumerate(parts):
        if pd.api.types.is_scalar(given) and not isinstance(given, str):
            raise ValueError(
                f"{name} mixes sequences with single values: item {number} is {given!r}"
            )
        if isinstance(given, tuple) and any(map(has_index, given)):
            raise ValueError(f"{name} holds a groupby's pairs of key and rows; pass only the rows")
        part, labelled = _opened(given, ndim, f"{name}[{number}]")
        if isinstance(part, pd.DataFrame):
            columns = part.columns if columns is None else columns
            if set(part.columns) != set(columns):
                raise ValueError(
                    f"The sequences have different columns: {list(columns)} and "
                    f"{list(part.columns)}"
                )
            part = part if part.columns.equals(columns) else part.reindex(columns=columns)
        raws.append(_one(part, ndim))
        indices.append(part.index if labelled else None)
    return raws, indices if any(labels is not None for labels in indices) else None


def _one(y: Any, ndim: int) -> Raw:
    columns = categories = None
    if type(y) is np.ndarray:
        values = y
    elif isinstance(y, pd.Series | pd.DataFrame):
        if isinstance(y, pd.DataFrame):
            columns, dtypes = tuple(y.columns.tolist()), y.dtypes.tolist()
        else:
            dtypes = [y.dtype]
        categories = tuple(
            tuple(dtype.categories) if isinstance(dtype, pd.CategoricalDtype) else None
            for dtype in dtypes
        )
        values = _from_pandas(y, dtypes)
    elif isinstance(y, str):
        encoding, dtype = ("ascii", "S1") if y.isascii() else ("utf-32-le", "<U1")
        values = np.frombuffer(y.encode(encoding), dtype)
    else:
        values = _as_array(y, ndim)
    if values.ndim == 0:
        raise ValueError(f"Expected a sequence of observations, not {reprlib.repr(y)}")
    if (
        ndim == 1
        and values.ndim == 1
        and values.dtype == object
        and any(map(_is_nested, values[:1]))
    ):
        values, categories = _as_array(values.tolist(), ndim), None  # A column of vectors.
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
    return Raw(values, columns, categories)


def _as_array(y: Any, ndim: int) -> np.ndarray:
    if isinstance(y, np.ma.MaskedArray):
        if y.dtype.kind in "mM":
            return y.filled(y.dtype.type("NaT"))
        numeric = y.dtype.kind in "biuf"
        return np.where(np.ma.getmaskarray(y), np.array(np.nan if numeric else None), y.data)
    types = set(map(type, y))
    if ndim == 0 and tuple in types and _are_tuples(y):
        return np.fromiter(y, object, len(y))
    if np.datetime64 in types and len({getattr(x, "dtype", None) for x in y}) > 1:
        return np.fromiter(y, object, len(y))  # NumPy would let dates overflow a finer unit.
    if any(issubclass(kind, np.ma.MaskedArray) for kind in types):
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
    if table.ndim == 1 and dtypes[0].kind in "iu" and not table.hasnans:
        return table.to_numpy()  # Floats would round long identifiers.
    return table.to_numpy(np.float64, na_value=np.nan)
