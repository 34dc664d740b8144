"""Draws as an ArviZ DataTree, with the user's labels."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from bayes_hmm.bayes.draws import Draws
from bayes_hmm.data.tables import as_pandas
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.programs import Arrays
from bayes_hmm.structure import Structure

OBSERVED_NAME = "y"
SAMPLE_DIMS = ("chain", "draw")


def storable(labels: Any, *, unique: bool = True) -> pd.Index:
    """Labels that netCDF can hold: numbers, times without a zone, or else text.

    If `unique`, those that print alike, as 1 and "1" do, are told apart.
    """
    is_index = isinstance(labels, pd.Index)
    index = _plain(labels) if is_index else pd.Index(labels, tupleize_cols=False)
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        return index.tz_convert(None)
    if isinstance(index.dtype, np.dtype) and index.dtype.kind in "iufmM":
        return index
    text = pd.Index([str(x) for x in index], dtype=object)
    if unique and not text.is_unique:
        alike = zip(index, text.duplicated(keep=False), strict=True)
        text = pd.Index([repr(x) if twice else str(x) for x, twice in alike], dtype=object)
    return text


def _plain(index: pd.Index) -> pd.Index:
    """In NumPy's types, and not nullable, Arrow's, categorical or Python's."""
    if isinstance(index, pd.MultiIndex) or index.dtype in (np.int64, np.float64):
        return index
    column = as_pandas(index, "The index")
    if column.dtype.kind in "iuf":
        return pd.Index(column.to_numpy(np.float64 if column.hasnans else None))
    if column.dtype == object or column.dtype == "category":
        column = column.astype(object).infer_objects()
    if column.dtype == object and pd.api.types.infer_dtype(column) in ("date", "datetime"):
        column = pd.to_datetime(column, utc=True)
    return pd.Index(column, tupleize_cols=False)


def observed_dims(dataset: Dataset) -> tuple[str, ...]:
    return ("time", "column")[: 1 + dataset.structure.emission.ndim]


def coordinates(dataset: Dataset) -> dict[str, pd.Index]:
    structure, data = dataset.structure, dataset.data
    axes = [axis for v in structure.learned for axis in v.axes]
    labels: dict[str, Any] = {axis.name: axis.labels or range(axis.size) for axis in axes}
    time = data.labels()
    if time is None or not time.is_unique or isinstance(time, pd.MultiIndex):
        time = range(data.n_steps) if data.order is None else data.order
    labels |= {"state": structure.states.listed(), "time": time}
    if structure.emission.ndim:
        labels["column"] = structure.emission.column_names()
    return {name: storable(x).rename(None) for name, x in labels.items()}


def flattened(posterior: xr.Dataset, names: Iterable[str]) -> dict[str, np.ndarray]:
    """The draws of some variables, with the chains laid end to end."""
    found = {}
    for name in names:
        if name not in posterior:
            raise ValueError(f"The posterior has no draws of {name!r}, a variable of the model")
        values = posterior[name].transpose(*SAMPLE_DIMS, ...).to_numpy()
        found[name] = values.reshape(-1, *values.shape[2:])
    return found


def draws_in(group: xr.Dataset, structure: Structure) -> Draws:
    stored = flattened(group, [v.name for v in structure.learned])
    for v in structure.learned:
        if v.silent is not None:  # Their placeholders are shown as NaN.
            stored[v.name] = np.where(v.free, stored[v.name], v.known)
    return Draws(stored, structure.known)


def posterior_group(dataset: Dataset, draws: Arrays, like: xr.Dataset) -> xr.Dataset:
    """Label `flattened` draws, which take their chains and attributes from `like`."""
    shape = [like.sizes[dim] for dim in SAMPLE_DIMS]
    variables = {}
    for v in dataset.structure.learned:
        shown = v.shown(draws[v.name].reshape(*shape, *v.shape))
        variables[v.name] = (*SAMPLE_DIMS, *(x.name for x in v.axes)), shown
    group = xr.Dataset(variables, {dim: like[dim] for dim in SAMPLE_DIMS}, like.attrs)
    return group.assign_coords({k: x for k, x in coordinates(dataset).items() if k in group.dims})


def observed_group(dataset: Dataset) -> xr.Dataset:
    dims, labels = observed_dims(dataset), coordinates(dataset)
    return xr.Dataset(
        {OBSERVED_NAME: (dims, dataset.observations())}, {dim: labels[dim] for dim in dims}
    )


class Deferred(BackendArray):
    """An array that is computed when it is first read, as xarray does for arrays in files."""

    MARK = "computed_on_demand"

    def __init__(
        self, compute: Callable[[], np.ndarray], shape: tuple[int, ...], dtype: Any
    ) -> None:
        self._compute, self.shape, self.dtype = compute, shape, np.dtype(dtype)
        self._values: np.ndarray | None = None

    def __getitem__(self, key: Any) -> np.ndarray:
        if self._values is None:
            self._values = self._compute().reshape(self.shape).astype(self.dtype, copy=False)
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, self._values.__getitem__
        )

    def __deepcopy__(self, memo: Any) -> "Deferred":
        return self


def without_deferred(group: xr.Dataset) -> xr.Dataset:
    return group.drop_vars([name for name, x in group.items() if x.attrs.get(Deferred.MARK)])


def deferred(
    name: str, compute: Callable[[], np.ndarray], like: xr.DataArray, posterior: Any, dtype: Any
) -> xr.Dataset:
    """A value for each draw and observation, which is computed when it is first read."""
    shape = (*(posterior.sizes[dim] for dim in SAMPLE_DIMS), *like.shape)
    values = indexing.MemoryCachedArray(
        indexing.LazilyIndexedArray(Deferred(compute, shape, dtype))
    )
    coords = {dim: posterior[dim].to_numpy() for dim in SAMPLE_DIMS} | dict(like.coords)
    return xr.Dataset(
        {name: xr.Variable((*SAMPLE_DIMS, *like.dims), values, {Deferred.MARK: 1})}, coords
    )
