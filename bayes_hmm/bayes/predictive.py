"""Quantities with a value for each draw and observation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from bayes_hmm.bayes import trace
from bayes_hmm.bayes.draws import Draws, mean, stacked
from bayes_hmm.core.ops import Forward
from bayes_hmm.inference import scores, simulation
from bayes_hmm.inference.dataset import Dataset, Piece
from bayes_hmm.inference.engine import Engine, call

DEFERRED = ("log_likelihood", "posterior_predictive")
MOST_TERMS = 250_000_000  # Draws times observations: 2 GB.


def _cells(dataset: Dataset) -> int:
    return dataset.n_steps * dataset.structure.k


def _step_terms(dataset: Dataset, draws: Draws) -> np.ndarray:
    seen = dataset.observed_steps()
    return stacked(
        lambda i: scores.leave_one_out(Engine(dataset, draws[i]))[seen], len(draws), _cells(dataset)
    )


def _replicates(dataset: Dataset, draws: Draws) -> np.ndarray:
    # Seeded by the draws themselves, so that a seeded fit is reproducible throughout.
    seed = np.frombuffer(
        np.float64(sum(x.sum() for x in draws.stored.values())).tobytes(), np.uint32
    )

    def replicate(draw: int) -> np.ndarray:
        return simulation.simulate(dataset, draws[draw], np.random.default_rng([*seed, draw]))[0]

    return stacked(replicate, len(draws), _cells(dataset))


def _observed(idata: xr.DataTree, name: str, dataset: Dataset) -> xr.DataArray:
    given = idata.children.get("observed_data", {})
    if name in given and given[name].shape[:1] == (dataset.n_steps,):
        return given[name]
    return trace.observed_group(dataset)[trace.OBSERVED_NAME]


def _steps(observed: xr.DataArray, dataset: Dataset) -> xr.DataArray:
    """One entry for each step that is not missing, since ArviZ cannot leave out nothing."""
    first = observed.isel(dict.fromkeys(observed.dims[1:], 0), drop=True)
    return first[dataset.observed_steps()]


def attach(idata: xr.DataTree, name: str, dataset: Dataset, draws: Draws) -> None:
    """Add the deferred groups, unless reading them by accident would take gigabytes."""
    observed, posterior = _observed(idata, name, dataset), idata["posterior"]
    groups = {
        group: idata[group].to_dataset() if group in idata.children else xr.Dataset()
        for group in DEFERRED
    }
    # PyMC's own term for a whole sequence is not a leave-one-out term.
    groups["log_likelihood"] = groups["log_likelihood"].drop_vars(name, errors="ignore")
    if len(draws) * observed.size <= MOST_TERMS:
        terms = trace.deferred(
            name, partial(_step_terms, dataset, draws), _steps(observed, dataset), posterior, float
        )
        groups["log_likelihood"] = groups["log_likelihood"].assign(terms)
        if name not in groups["posterior_predictive"]:
            replicates = trace.deferred(
                name, partial(_replicates, dataset, draws), observed, posterior, observed.dtype
            )
            groups["posterior_predictive"] = groups["posterior_predictive"].assign(replicates)
    for group, content in groups.items():
        if content.data_vars:
            idata[group] = content
        elif group in idata.children:
            del idata[group]


def pointwise(idata: xr.DataTree, name: str, dataset: Dataset, draws: Draws, by: str) -> xr.Dataset:
    """The log-likelihood group for leaving out a step or a sequence."""
    data, posterior = dataset.data, idata["posterior"]
    if by == "step":
        if name not in idata.children.get("log_likelihood", ()):
            raise ValueError(
                f"{len(draws):,} draws of {data.n_steps:,} steps are more than {MOST_TERMS:,} terms, the limit. "
                'Use by="sequence", fewer draws, or log_likelihood on held-out data'
            )
        return idata["log_likelihood"].to_dataset()[[name]].load()
    if by != "sequence":
        raise ValueError(f"by is {by!r}, but must be 'step' or 'sequence'")
    kept = np.logical_or.reduceat(dataset.observed_steps(), data.starts)
    if kept.sum() < 2:
        raise ValueError("Leaving out a sequence needs at least two of them")
    labels = np.flatnonzero(kept) if data.names is None else data.names.to_flat_index()[kept]
    terms = stacked(
        lambda i: Engine(dataset, draws[i]).per_sequence()[kept], len(draws), _cells(dataset)
    )
    return trace.deferred(
        name, lambda: terms, xr.DataArray(terms[0], {"sequence": labels}), posterior, float
    ).load()


def best_average_path(
    engine: Callable[[int], Engine], count: int, cells: int
) -> tuple[np.ndarray, float]:
    """``log P(path, y)`` is linear in the logs of the three tensors, so average those and decode once."""
    first = engine(0)
    whole = Piece(0, first.dataset.n_steps, slice(None), first.dataset.data.starts)
    arrays = first.arrays(whole)

    def logs(draw: int) -> Any:
        initial, moves, emission = engine(draw).arrays(whole)[:3]
        with np.errstate(divide="ignore"):
            return np.concatenate(
                [np.log(initial).ravel(), np.log(moves).ravel(), emission.ravel()]
            )

    parts = np.split(mean(logs, count, cells), np.cumsum([x.size for x in arrays[:2]]))
    for number, part in enumerate(parts):
        arrays[number] = (part if number == 2 else np.exp(part)).reshape(arrays[number].shape)
    total, path = call(
        Forward(("log_likelihood", "path"), first.form, "max"), arrays, first.backend
    )
    if total == -np.inf:
        first.rows("path")  # Raises, naming the step, if the data is impossible in itself.
        raise ValueError("No one path is possible under every draw; use most_probable_states")
    return path, float(total)
