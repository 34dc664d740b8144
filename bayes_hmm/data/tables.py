"""Any library's tables and columns, as pandas."""

import reprlib
from collections.abc import Mapping, Sized
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import xarray as xr

_TIME_NAMES = {"time", "t", "timestamp", "date", "year", "years", "yr", "step"}


def as_frame(table: Any, name: str) -> pd.DataFrame:
    """Read a table of named columns.

    Parameters
    ----------
    table
        A pandas, polars or Arrow table or named column, an xarray Dataset or labelled DataArray,
        a structured array, a dict of columns, or a list of dicts with one for each row.
    name : str
        What the caller calls it, for errors.

    Returns
    -------
    DataFrame
        With the table's own index if it has one. It may share memory with `table`.
    """
    frame = as_pandas(table, name)
    if isinstance(frame, pd.Series):
        frame = frame.to_frame()
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(
            f"{name} need column names: pass a DataFrame or a dict of columns, "
            f"not {type(table).__name__}"
        )
    return frame


def as_pandas(x: Any, name: str) -> Any:
    """A table as a DataFrame and a column as a Series. Anything else is returned as it is."""
    x = _converted(x, name)
    if isinstance(x, pd.Series):
        return _plain(x)
    if isinstance(x, pd.DataFrame):
        if not x.columns.is_unique:
            twice = x.columns[x.columns.duplicated()].tolist()[0]
            raise ValueError(f"{name} has more than one column named {twice!r}; rename or drop one")
        for position, dtype in enumerate(x.dtypes.tolist()):
            if dtype == np.object_ or isinstance(dtype, pd.ArrowDtype):
                x = x.copy(deep=False)
                x.isetitem(position, _plain(x.iloc[:, position]))
    return x


def row_labels(x: Any) -> pd.Index | None:
    """The index of a pandas object, or the coordinate along the steps of an xarray one."""
    if isinstance(x, xr.DataArray | xr.Dataset):
        return x.indexes.get(_step_dim(x)) if x.sizes else None
    return x.index if isinstance(x, pd.Series | pd.DataFrame) else None


def has_index(x: Any) -> bool:
    """Whether the rows have labels of their own, and not just those that pandas would add."""
    if isinstance(x, Mapping) and not isinstance(x, xr.Dataset):
        return any(isinstance(column, dict) or has_index(column) for column in x.values())
    return row_labels(x) is not None


def is_timed(index: pd.Index) -> bool:
    """Whether its type or its name says that it holds times."""
    if index.dtype.kind in "mM" or isinstance(index, pd.PeriodIndex | xr.CFTimeIndex):
        return True
    return str(index.name).lower() in _TIME_NAMES or index.inferred_type.startswith("date")


def time_dim(x: xr.DataArray | xr.Dataset) -> Any:
    """The dimension that holds times, or None."""
    timed = (dim for dim in x.sizes if is_timed(x.get_index(dim).to_flat_index().rename(dim)))
    return next(timed, None)


def _step_dim(x: xr.DataArray | xr.Dataset) -> Any:
    """That of time, or else the first that is not labelled with text, as columns are."""
    timed = time_dim(x)
    return min(x.sizes, key=lambda dim: (dim != timed, x.get_index(dim).inferred_type == "string"))


def _converted(x: Any, name: str) -> Any:
    if isinstance(x, list | tuple):
        return pd.DataFrame(list(map(_fields, x))) if x and all(map(_is_record, x)) else x
    if isinstance(x, np.ndarray):
        return x if x.dtype.names is None else _from_columns({c: x[c] for c in x.dtype.names}, name)
    if isinstance(x, pd.Series | pd.DataFrame) or pd.api.types.is_scalar(x):
        return x
    if isinstance(x, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(x, copy=False)
    if isinstance(x, xr.DataArray | xr.Dataset):
        return _from_xarray(x, name)
    if isinstance(x, Mapping):
        return pd.DataFrame([dict(x)]) if x and _is_record(x) else _from_columns(x, name)
    found = nw.from_native(x, pass_through=True, allow_series=True)
    if isinstance(found, nw.LazyFrame):
        found = found.collect()
    if isinstance(found, nw.DataFrame):
        return pd.DataFrame(
            {column.name: _from_narwhals(column) for column in found.iter_columns()}
        )
    if isinstance(found, nw.Series):
        return _from_narwhals(found)
    # narwhals leaves out Arrow's arrays and record batches.
    is_arrow = hasattr(x, "__arrow_c_array__") and hasattr(x, "to_pandas")
    return x.to_pandas() if is_arrow else x


def _fields(row: Any) -> dict | None:
    if isinstance(row, tuple) and hasattr(row, "_asdict"):
        return row._asdict()
    return dict(row) if isinstance(row, Mapping) else None


def _is_record(row: Any) -> bool:
    fields = _fields(row)
    return fields is not None and not any(map(pd.api.types.is_list_like, fields.values()))


def _from_columns(columns: Mapping, name: str) -> pd.DataFrame:
    """pandas matches the rows of Series by their labels, and of the rest by position."""
    found = {}
    for key, given in columns.items():
        given = pd.Series(given) if isinstance(given, dict) else given
        column = _converted(given, f"{name}[{key!r}]")
        if isinstance(column, pd.Series):
            column = column if has_index(given) else column.array
        elif hasattr(column, "__array__"):
            column = np.asanyarray(column)
        found[key] = column
    indices = [x.index for x in found.values() if isinstance(x, pd.Series)]
    if len(indices) < len(found) and not all(x.equals(indices[0]) for x in indices):
        raise ValueError(
            f"The Series in {name} have different indexes, so the rows of its other columns "
            "cannot be matched to them"
        )
    try:
        return pd.DataFrame(found)
    except (TypeError, ValueError) as error:
        shapes = reprlib.repr({key: len(x) for key, x in found.items() if isinstance(x, Sized)})
        raise ValueError(
            f"A dict is read as a table, but the values of {name}, of lengths {shapes}, are not "
            f"its columns: {error}. If they are separate sequences, pass list({name}.values())"
        ) from None


def _from_xarray(x: xr.DataArray | xr.Dataset, name: str) -> Any:
    if isinstance(x, xr.DataArray):
        return x.transpose(_step_dim(x), ...).to_pandas() if x.ndim in (1, 2) else x
    if len(x.sizes) != 1:
        raise ValueError(
            f"{name} has the dimensions {list(x.sizes)}, but a table has one. Select from it, or "
            "use to_dataframe() and say which sequence each row is in with groups="
        )
    return x.to_dataframe()


def _from_narwhals(column: nw.Series) -> pd.Series:
    """Through NumPy, since polars' own `to_pandas` needs pyarrow."""
    dtype, name = column.dtype, column.name or None
    if isinstance(dtype, nw.Enum):
        return pd.Series(pd.Categorical(column.to_numpy(), dtype.categories), name=name)
    if isinstance(dtype, nw.Categorical) and column.implementation.is_pyarrow():
        return column.to_native().to_pandas().rename(name)  # `to_numpy` fills in its gaps.
    if dtype in (nw.Int128, nw.UInt128):
        return pd.Series(column.to_list(), name=name, dtype=object)
    if dtype.is_integer() and column.null_count():  # Floats would round long identifiers.
        whole = column.fill_null(0).to_numpy()
        return pd.Series(pd.arrays.IntegerArray(whole, column.is_null().to_numpy()), name=name)
    values = column.to_numpy()
    series = pd.Series(list(values) if values.ndim > 1 else values, name=name, copy=False)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return series.dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    return series.astype("category") if isinstance(dtype, nw.Categorical) else series


def _plain(column: pd.Series) -> pd.Series:
    """Without Arrow's types or Decimals, which NumPy cannot compute with."""
    if isinstance(column.dtype, pd.ArrowDtype):
        arrow = nw.from_native(column.array.__arrow_array__(), series_only=True)
        column = _from_narwhals(arrow).set_axis(column.index).rename(column.name)
    if column.dtype == object and pd.api.types.infer_dtype(column) == "decimal":
        floats = pd.Series(column.to_numpy(na_value=np.nan), column.index, float, column.name)
        if floats.nunique() == column.nunique():  # Or else they are identifiers, and too long.
            return floats
    return column
