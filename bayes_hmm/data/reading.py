"""Line up everything that is known about each step with the observations."""

import reprlib
import unicodedata
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_hmm.data.containers import unpack
from bayes_hmm.data.keywords import unexpected_keyword
from bayes_hmm.data.order import check_among, check_same_order, check_time_order
from bayes_hmm.data.sequences import ONE_SEQUENCE, Sequences
from bayes_hmm.data.tables import as_frame, as_pandas, has_index
from bayes_hmm.data.times import as_times
from bayes_hmm.data.values import Raw

KEYWORDS = ("lengths", "groups", "covariates", "times", "known_states")
MAX_STEPS = 2**31 - 1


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
        raise unexpected_keyword(name, KEYWORDS)
    if lengths is not None and groups is not None:
        raise ValueError("Give lengths= or groups=, not both")
    if type(y) is np.ndarray and y.ndim == ndim + 1 and y.dtype.kind not in "OV":
        data = Sequences(Raw(y), ONE_SEQUENCE)
    else:
        data = unpack(y, ndim, concatenated=lengths is not None or groups is not None)
    if not (n_steps := len(data.raw.values)):
        raise ValueError("There are no observations")
    if n_steps > MAX_STEPS:
        raise ValueError(f"There are {n_steps:,} steps, more than the limit of {MAX_STEPS:,}")
    if covariates is not None:
        data.covariates = _covariates(covariates, y, data)
    if times is not None:
        data.times, data.zoned = as_times(aligned(_named(times, "times", data), "times", data))
    if known_states is not None:
        labels = known_states
        if not _is_letters(labels, data):
            labels = _named(labels, "known_states", data)
        data.known_states = aligned(labels, "known_states", data)
    if lengths is not None:
        data.starts = _starts(lengths, n_steps)
    if groups is not None:
        data = _grouped(data, groups)
    if covariates is not None or times is not None or known_states is not None:
        check_among(y, covariates=covariates, groups=groups, times=times, known_states=known_states)
    if data.index and times is None:
        check_time_order(data)
    return data


def aligned(x: Any, name: str, data: Sequences) -> np.ndarray:
    """One value for each row of the observations, in the order in which they were given."""
    if data.container != "one" and isinstance(x, list | tuple) and len(x) == len(data.starts):
        x = [[None] * n if part is None else part for part, n in zip(x, data.lengths, strict=True)]
        x = [list(part) if isinstance(part, str) and len(part) > 1 else part for part in x]
    elif isinstance(x, list | tuple) and len(x) == data.n_steps and _has_tuples(x):
        return np.fromiter(x, object, len(x))
    if data.container != "one" and isinstance(x, np.ndarray) and x.shape[:-1] == data.starts.shape:
        x = list(x)
    other = unpack(x, 0, name)
    if other.container != "one" and len(other.starts) == len(data.starts) > 1:
        for number in np.flatnonzero(other.lengths != data.lengths)[:1]:
            raise ValueError(
                f"Sequence {number} has {data.lengths[number]} observations, "
                f"but {other.lengths[number]} {name}"
            )
    if other.n_steps != data.n_steps:
        raise ValueError(f"{name} has {other.n_steps} values, but y has {data.n_steps} steps")
    check_same_order(name, other.index, data.index)
    return other.raw.values


def _has_tuples(labels: Any) -> bool:
    """Whether some are tuples of several parts, unlike the rows of a one-column query."""
    return tuple in set(map(type, labels)) and any(type(x) is tuple and x[1:] for x in labels)


def _covariates(covariates: Any, y: Any, data: Sequences) -> pd.DataFrame:
    is_list = isinstance(covariates, list | tuple)
    table = as_pandas(covariates, "covariates") if is_list else covariates  # It may be records.
    if isinstance(table, list | tuple) and table:
        given, parts = table, [as_frame(part, "covariates") for part in table]
        if data.container != "one" and [len(part) for part in parts] != data.lengths.tolist():
            raise ValueError("covariates must hold one table per sequence, with a row per step")
        frame = pd.concat(parts)
    else:
        frame = as_frame(table, "covariates")
        given, parts = [covariates], [frame]
    if _names_columns(y, frame):
        raise ValueError(
            f"y must be the observations, not the name of a column. Pass covariates[{y!r}]"
        )
    if len(frame) != data.n_steps:
        letters = f": the letters of {reprlib.repr(y)}" if isinstance(y, str) else ""
        raise ValueError(
            f"covariates has {len(frame)} rows, but y has {data.n_steps} steps{letters}"
        )
    indices = [part.index if has_index(x) else None for x, part in zip(given, parts, strict=True)]
    check_same_order("covariates", indices, data.index)
    return frame.reset_index(drop=True)


def _names_columns(x: Any, table: pd.DataFrame | None) -> bool:
    """Whether it is the name of a column, or a list of names and not of one label for each row."""
    if table is None:
        return False
    if isinstance(x, list) and 0 < len(x) != len(table):
        return all(isinstance(name, str) and name in table for name in x)
    return isinstance(x, str) and x in table


def _is_letters(x: Any, data: Sequences) -> bool:
    return isinstance(x, str) and len(x) == data.n_steps and not _names_columns(x, data.covariates)


def _named(x: Any, name: str, data: Sequences) -> Any:
    """The columns of covariates that `x` names, or else `x`."""
    if data.covariates is not None and _names_columns(x, data.covariates):
        data.covariates_named = True
        columns = data.covariates[x]
        return columns.array if isinstance(x, str) else columns
    if isinstance(x, str):
        raise ValueError(f"{name}={reprlib.repr(x)} is not a column of covariates; pass its values")
    return x


def _starts(lengths: Any, n_steps: int) -> np.ndarray:
    given = np.asarray(lengths)
    if given.dtype == object and pd.api.types.infer_dtype(given.ravel(), skipna=False) == "integer":
        given = given.clip(-1, MAX_STEPS + 1).astype(np.int64)
    if given.ndim != 1 or given.dtype.kind not in "iuf" or not given.size:
        raise ValueError(f"lengths must be a list of whole numbers, not {reprlib.repr(lengths)}")
    if given.dtype.kind == "f" or given.item(given.argmin()) < 1:
        for number in np.flatnonzero(~(given >= 1) | (given != np.floor(given)))[:1]:
            raise ValueError(f"lengths[{number}] is {given[number]}, not a positive whole number")
    if given.item(longest := given.argmax()) > n_steps:  # Their sum could overflow.
        raise ValueError(
            f"lengths add up to more than the {n_steps} steps of y: lengths[{longest}] alone does"
        )
    counts = np.asarray(given, np.int64)
    ends = counts.cumsum()
    if ends[-1] != n_steps:
        raise ValueError(f"lengths add up to {ends[-1]}, but y has {n_steps} steps")
    return np.subtract(ends, counts, out=ends)


def _grouped(data: Sequences, groups: Any) -> Sequences:
    """Gather each group's rows, keeping their order. Groups come in order of first appearance."""
    codes, names = _group_codes(data, groups)
    if (codes < 0).any():
        raise ValueError(f"The group of row {codes.argmin()} is missing")
    for level in getattr(names, "levels", [names]):
        _check_spelling(level)
    counts = np.bincount(codes)
    starts = counts.cumsum() - counts
    if (np.diff(codes) < 0).any():
        order = np.argsort(codes, kind="stable")
        index, data = data.index, data.take(order, starts)
        data.index, data.order = index, order
    data.starts, data.names = starts, names
    return data


def _check_spelling(names: pd.Index) -> None:
    """A stray space, or an accent encoded another way, would split a sequence unseen."""
    seen: dict[str, str] = {}
    for name in names.tolist() if names.dtype.kind == "O" else ():
        if isinstance(name, str):
            first = seen.setdefault(unicodedata.normalize("NFC", name).strip(), name)
            if first != name:
                raise ValueError(
                    f"The groups {first!a} and {name!a} look the same. If they are, clean the "
                    'labels with .str.strip().str.normalize("NFC"); if not, rename one'
                )


def _group_codes(data: Sequences, groups: Any) -> tuple[np.ndarray, pd.Index]:
    """Each row's group, or -1 if that is missing, and the names of the groups."""
    if _is_list_of_keys(groups, data.n_steps):
        names = [getattr(x, "name", None) for x in groups]
        codes, keys = _group_codes(data, dict(enumerate(groups)))
        return codes, keys.set_names(names)
    labels = _named(groups, "groups", data)
    if isinstance(labels, xr.Dataset):
        labels = labels.reset_coords(drop=True)
    labels = labels.to_frame() if isinstance(labels, pd.MultiIndex) else as_pandas(labels, "groups")
    if has_index(groups):
        check_same_order("groups", [labels.index], data.index)
    if isinstance(labels, pd.DataFrame):
        codes, keys = pd.MultiIndex.from_frame(labels).factorize()
        codes[labels.isna().any(axis=1).to_numpy()] = -1
        named = groups.names if isinstance(groups, pd.MultiIndex) else list(labels.columns)
        return aligned(codes, "groups", data), keys.set_names(named)
    name = groups if isinstance(groups, str) else getattr(labels, "name", None)
    values = aligned(labels.array if isinstance(labels, pd.Series) else labels, "groups", data)
    try:
        codes, found = pd.factorize(values)
    except TypeError as error:
        raise TypeError(f"groups must hold one label for each row: {error}") from None
    return codes, pd.Index(found, name=name, tupleize_cols=False)


def _is_list_of_keys(groups: Any, n_steps: int) -> bool:
    """Several whole columns, as pandas' groupby takes them."""
    is_several = isinstance(groups, list) and len(groups) > 1
    return is_several and all(getattr(x, "shape", None) == (n_steps,) for x in groups)
