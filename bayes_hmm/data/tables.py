"""Any library's tables and columns, as pandas."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import xarray as xr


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
    for position, dtype in enumerate(frame.dtypes):
        if dtype == np.object_ or isinstance(dtype, pd.ArrowDtype):
            frame = frame.copy(deep=False)
            frame.isetitem(position, _plain(frame.iloc[:, position]))
    return frame


def as_pandas(x: Any, name: str) -> Any:
    """A table as a DataFrame and a column as a Series. Anything else is returned as it is."""
    x = _converted(x, name)
    if isinstance(x, pd.DataFrame) and not x.columns.is_unique:
        twice = x.columns[x.columns.duplicated()].tolist()[0]
        raise ValueError(f"{name} has more than one column named {twice!r}; rename or drop one")
    return x


def has_index(x: Any) -> bool:
    """Whether the rows have labels of their own, and not just those that pandas would add."""
    if isinstance(x, xr.DataArray | xr.Dataset):
        return bool(x.sizes) and step_dim(x) in x.indexes
    if isinstance(x, Mapping):
        return any(map(has_index, x.values()))
    return isinstance(x, pd.Series | pd.DataFrame)


def step_dim(x: xr.DataArray | xr.Dataset) -> Any:
    """The dimension that is dated or called time, or else the first that text does not label."""

    def rank(dim: Any) -> int:
        kind = x.indexes[dim].inferred_type if dim in x.indexes else ""
        timed = kind.startswith(("date", "period", "timedelta")) or str(dim).lower() == "time"
        return 0 if timed else 2 if kind == "string" else 1

    return min(x.sizes, key=rank)


def _converted(x: Any, name: str) -> Any:
    if isinstance(x, pd.Series | pd.DataFrame):
        return x
    if isinstance(x, np.ndarray):
        return x if x.dtype.names is None else _from_columns({c: x[c] for c in x.dtype.names}, name)
    if isinstance(x, list | tuple):
        is_records = len(x) and all(isinstance(row, Mapping) and _is_record(row) for row in x)
        return pd.DataFrame([dict(row) for row in x]) if is_records else x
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


def _is_record(row: Mapping) -> bool:
    return not any(map(pd.api.types.is_list_like, row.values()))


def _from_columns(columns: Mapping, name: str) -> pd.DataFrame:
    """pandas matches the rows of Series by their labels, and of the rest by position."""
    found = {}
    for key, given in columns.items():
        column = _converted(given, f"{name}[{key!r}]")
        found[key] = (
            column.array if isinstance(column, pd.Series) and not has_index(given) else column
        )
    indices = [x.index for x in found.values() if isinstance(x, pd.Series)]
    if len(indices) < len(found) and not all(x.equals(indices[0]) for x in indices):
        raise ValueError(
            f"The Series in {name} have different indexes, so the rows of its other columns "
            "cannot be matched to them"
        )
    try:
        return pd.DataFrame(found)
    except (TypeError, ValueError) as error:
        shapes = {key: len(x) for key, x in found.items() if hasattr(x, "__len__")}
        raise ValueError(
            f"A dict is read as a table, but the values of {name}, of lengths {shapes}, are not "
            f"its columns: {error}. If they are separate sequences, pass list({name}.values())"
        ) from None


def _from_xarray(x: xr.DataArray | xr.Dataset, name: str) -> Any:
    if isinstance(x, xr.DataArray):
        return x.transpose(step_dim(x), ...).to_pandas() if x.ndim in (1, 2) else x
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
        column = _from_narwhals(
            nw.from_native(column.array.__arrow_array__(), series_only=True)
        ).set_axis(column.index)
    if pd.api.types.infer_dtype(column) == "decimal":
        floats = pd.Series(column.to_numpy(na_value=np.nan), column.index, np.float64)
        if floats.nunique() == column.nunique():  # Or else they are identifiers, and too long.
            return floats
    return column
