"""The steps that follow each sequence, with the covariates and times that were given for them."""

import re
from typing import Any

import numpy as np
import pandas as pd

from bayes_hmm.data import Raw, Sequences, read
from bayes_hmm.inference import simulation
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parameters.regression import Linear
from bayes_hmm.structure import Structure


def future_steps(dataset: Dataset, steps: int, covariates: Any, times: Any) -> Dataset:
    """Each sequence's last step, which the next gap is measured from, and the steps to come."""
    data, structure, n = dataset.data, dataset.structure, len(dataset.data.starts)
    changing, individuals = _columns(structure)
    if covariates is None and changing:
        raise ValueError(
            f"This model needs future_covariates=, with {steps} rows for each sequence"
        )
    if times is None and dataset.transition_rows is not None:
        raise ValueError(f"This model needs future_times=, with {steps} times for each sequence")
    if times is not None and dataset.transition_rows is None:
        raise ValueError("future_times= is only for transition=bh.Rates(...), which this is not")
    unused = "future_covariates= was given, but no later step of this model uses any"
    if covariates is not None and not (changing or individuals or times is not None):
        raise ValueError(unused)
    keys = _keys(data, individuals)
    covariates, times = (_listed(x, data.names) for x in (covariates, times))
    try:
        coming = read([simulation.blank(steps)] * n, 0, covariates=covariates, times=times)
    except ValueError as error:
        cause = re.sub(r"\b(covariates|times)\b", r"future_\1", str(error))
        raise ValueError(
            f"With steps={steps}, each of {n} sequence(s) needs that many future rows: "
            + cause.replace("y has", "the forecast has")
        ) from None
    rows = _by_sequence(keys, _owners(keys, covariates, coming.covariates), steps, "covariates")
    moments = _by_sequence(keys, _owners(keys, times, None), steps, "times")
    used = changing or individuals or coming.covariates_named or rows is not None
    if covariates is not None and not used:
        raise ValueError(unused)
    # Where only one of the two says whose its rows are, the other is in the same order.
    if coming.covariates is not None and (at := moments if rows is None else rows) is not None:
        coming.covariates = coming.covariates.iloc[at]
    if coming.times is not None and (at := rows if moments is None else moments) is not None:
        coming.times = coming.times[at]

    order = np.column_stack([np.arange(n), n + np.arange(n * steps).reshape(n, steps)]).ravel()
    joined = Sequences(
        Raw(simulation.blank(len(order))), (steps + 1) * np.arange(n), names=data.names
    )
    if structure.reads_covariates:
        joined.covariates = _covariates(structure, data, coming, steps)
    if (both := data.take(data.ends, np.arange(n)).followed_by(coming)) is not None:
        joined.times, joined.zoned = both[order], data.zoned
    try:
        future = simulation.unobserved(
            structure, joined, new_groups=dataset.inputs.allow_new_groups
        )
    except ValueError as error:
        raise ValueError(f"In future_covariates or future_times: {error}") from None
    for name, count in future.inputs.new_groups.items():
        if count > dataset.inputs.new_groups.get(name, 0):
            raise ValueError("future_covariates has a group that is neither in the model nor in y")
    return future


def _columns(structure: Structure) -> tuple[set, set]:
    """Those that later steps read: the ones that change, and the ones that name individuals."""
    formulas = [x.formula for x in structure.everything[1:] if isinstance(x, Linear)]
    individuals = {term.factor for x in formulas for term in x.groups}
    changing = {c for x in formulas for c in {*x.columns} - {term.factor for term in x.groups}}
    return changing, individuals - changing


def _covariates(structure: Structure, data: Sequences, coming: Sequences, steps: int) -> Any:
    """The last step is only moved on from, so it takes the next one's row, which has no gaps."""
    assert data.covariates is not None
    n, given = len(data.starts), coming.covariates
    sequence = np.arange(n).repeat(steps + 1)
    rows = sequence * steps + np.tile([0, *range(steps)], n)
    table = pd.DataFrame(index=range(len(rows))) if given is None else given.iloc[rows]
    table = table.reset_index(drop=True)
    changing, individuals = _columns(structure)
    for name in individuals - set(table):  # A sequence stays with the same individual.
        table[name] = (
            data.covariates[name].groupby(np.arange(n).repeat(data.lengths)).last().array[sequence]
        )
    if isinstance(structure.initial, Linear):
        for name in set(structure.initial.formula.columns) - changing - individuals:
            table[name] = data.covariates[name].array[data.starts[sequence]]
    return table


def _keys(data: Sequences, individuals: set) -> pd.DataFrame:
    """A row for each sequence, with the columns that tell the sequences apart."""
    last = pd.DataFrame() if data.covariates is None else data.covariates.iloc[data.ends]
    if data.names is None:
        return last[[x for x in last if x in individuals and last[x].is_unique and len(last) > 1]]
    keys: dict = {}
    for level in map(data.names.get_level_values, range(data.names.nlevels)):
        alike = (x for x in last if last[x].tolist() == level.tolist())
        keys[next(alike, f"group {len(keys)}") if level.name is None else level.name] = level.array
    return pd.DataFrame(keys)


def _listed(given: Any, names: pd.Index | None) -> Any:
    """A dict with an entry for each group, as a list in the order of the sequences."""
    if isinstance(given, dict) and names is not None and given.keys() == set(names):
        return [
            np.atleast_1d(x) if np.ndim(x) == 0 and not isinstance(x, dict) else x
            for x in map(given.__getitem__, names)
        ]
    return given


def _owners(keys: pd.DataFrame, given: Any, table: pd.DataFrame | None) -> pd.DataFrame:
    """The keys that the coming rows hold, in their columns or else in their index."""
    found = {}
    if isinstance(given, pd.Series | pd.DataFrame):
        for level in map(given.index.get_level_values, range(given.index.nlevels)):
            for name, own in keys.items():
                # Whole numbers without a name may be mere row numbers.
                alike = level.dtype.kind not in "iu" and set(level) == set(own)
                if level.name == name or alike:
                    found[name] = level.array
    found |= {name: table[name].array for name in keys if table is not None and name in table}
    return pd.DataFrame(found)


def _by_sequence(
    keys: pd.DataFrame, given: pd.DataFrame, steps: int, what: str
) -> np.ndarray | None:
    """The coming rows, sequence by sequence, if they say whose they are."""
    if not (names := list(given)):
        return None
    known, theirs = (pd.MultiIndex.from_frame(x[names].astype(object)) for x in (keys, given))
    if theirs.equals(known.repeat(steps)):
        return np.arange(len(theirs))
    if not known.is_unique:
        raise ValueError(
            f"future_{what} has only {names} of the keys {list(keys)}, and its rows are not in "
            "the order of the sequences. Add the other keys"
        )
    owners = known.get_indexer(theirs)
    if (owners < 0).any() or (np.bincount(owners) != steps).any():
        listed = ", ".join(map(repr, names))
        raise ValueError(f"future_{what} must have {steps} rows for each {listed}")
    return owners.argsort(kind="stable")
