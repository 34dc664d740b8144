"""Parameters given as tables are matched by their labels, not by position."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_hmm.data.tables import as_pandas, has_index
from bayes_hmm.data.values import count_from_zero
from bayes_hmm.parameters.domains import Axis


class Labelled(np.ndarray):
    """Numbers that remember the labels of each axis, until the model's own order is known."""

    labels: tuple[tuple | None, ...] = ()

    def __reduce__(self) -> tuple:
        return _labelled, (np.asarray(self), self.labels)


def _labelled(array: np.ndarray, labels: tuple) -> Labelled:
    result = array.view(Labelled)
    result.labels = labels
    return result


def with_labels(array: np.ndarray, given: Any) -> np.ndarray:
    """`array` holds the numbers in `given`. Attach the labels that they had there, if any."""
    if isinstance(given, Labelled):
        return _labelled(array, given.labels)
    if isinstance(given, xr.DataArray):
        given = given.transpose("state", ..., missing_dims="ignore")
        axes = [given.indexes.get(dim, pd.RangeIndex(size)) for dim, size in given.sizes.items()]
    elif isinstance(given := as_table(given, "A parameter"), pd.Series | pd.DataFrame):
        axes = given.axes
    else:
        return array
    numbers = np.array(given, np.float64, order="C")
    numbers.flags.writeable = False
    return _labelled(numbers, tuple(map(_own_labels, axes)))


def as_table(given: Any, name: str) -> Any:
    """A table of numbers as pandas. One that has no index may name its rows in its first column."""
    if isinstance(given, xr.DataArray):
        return given
    if isinstance(given, dict) and not any(map(pd.api.types.is_list_like, given.values())):
        return pd.Series(given)
    if isinstance(given, list | tuple) and given and all(isinstance(x, pd.Series) for x in given):
        return pd.DataFrame(list(given)).reset_index(drop=True)
    table = as_pandas(given, name)
    if isinstance(table, pd.DataFrame) and table.shape[1] > 1 and not has_index(given):
        first = table.iloc[:, 0]
        if pd.api.types.infer_dtype(first) in ("string", "categorical"):
            return table.set_index(first.name)
    return table


def _own_labels(axis: pd.Index) -> tuple | None:
    """None for those that pandas and polars make up."""
    if isinstance(axis, pd.RangeIndex) and axis.name is None and count_from_zero(tuple(axis)):
        return None
    labels = tuple(axis.tolist())
    return None if labels == tuple(f"column_{i}" for i in range(len(axis))) else labels


def names_along(spec: Any, axis: int) -> tuple | None:
    """The labels of an axis, if they are text and so can only be names."""
    labels = spec.labels[axis] if isinstance(spec, Labelled) and spec.labels else None
    return labels if labels and all(isinstance(label, str) for label in labels) else None


def in_order(spec: Any, axes: Sequence[Axis], name: str) -> Any:
    """Put labelled numbers in the order of the parameter's axes, of which they may be the last."""
    if not isinstance(spec, Labelled):
        return spec
    array = np.asarray(spec)
    for position, (labels, axis) in enumerate(zip(spec.labels[::-1], axes[::-1], strict=False), 1):
        wanted = axis.labels or tuple(range(axis.size))
        if labels and not axis.labels and set(labels) == set(spec.labels[0] or ()) != set(wanted):
            wanted = spec.labels[0] or ()  # The columns of a square table follow its rows.
        if labels is not None and set(labels) == set(wanted) and len(labels) == len(wanted):
            places = {label: place for place, label in enumerate(labels)}
            array = array.take([places[label] for label in wanted], -position)
        elif labels is not None and axis.labels and not count_from_zero(labels):
            raise ValueError(
                f"{name} is labelled {list(labels)}, but the model's {axis.name} labels are "
                f"{list(wanted)}. To match by position, pass {name}.to_numpy()"
            )
    return array
