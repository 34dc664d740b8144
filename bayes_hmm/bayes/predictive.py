"""Quantities with a value for each draw and observation."""

import sys
import zlib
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
    seed = zlib.crc32(next(iter(draws.stored.values())).tobytes())

    def replicate(draw: int) -> np.ndarray:
        return simulation.replicate(dataset, draws[draw], np.random.default_rng([seed, draw]))

    return stacked(replicate, len(draws), _cells(dataset))


def _group(idata: xr.DataTree, name: str) -> xr.Dataset:
    found = idata.children.get(name)
    return xr.Dataset() if found is None else found.to_dataset()


def _with_observations(group: xr.Dataset, name: str, dataset: Dataset) -> xr.Dataset:
    """Put in the data as it is now, which may have been swapped since sampling."""
    observed = trace.observed_group(dataset)[trace.OBSERVED_NAME]
    if name not in group:
        return group.assign({name: observed})
    if group[name].shape == observed.shape:
        return group.assign({name: group[name].copy(data=observed.to_numpy())})
    return group.drop_dims(group[name].dims).assign({name: observed})


def _steps(observed: xr.DataArray, dataset: Dataset) -> xr.DataArray:
    """One entry for each step that is not missing, since ArviZ cannot leave out nothing."""
    first = observed.isel(dict.fromkeys(observed.dims[1:], 0), drop=True)
    return first[dataset.observed_steps()]


class LeaveOneOut(xr.DataTree):
    """The group ``log_likelihood``, which refuses what ArviZ would get wrong with it."""

    @property  # type: ignore[misc]
    def ds(self) -> Any:
        # ArviZ reads `ds` only where it takes the terms for those of independent observations.
        if sys._getframe(1).f_globals.get("__name__") == "arviz_stats.utils":
            raise ValueError(
                "This ArviZ function takes the observations to be independent, which those of a "
                "hidden Markov model are not. Use posterior.sensitivity() in place of psense, and "
                "posterior.pseudo_residuals() in place of loo_pit and loo_metrics"
            )
        return self.dataset


def attach(idata: xr.DataTree, name: str, dataset: Dataset, draws: Draws) -> xr.Dataset:
    """Add the observations and the deferred groups, unless those could take gigabytes.

    Return the leave-one-out terms, since other code may overwrite their group.
    """
    observations = _with_observations(_group(idata, "observed_data"), name, dataset)
    observed, posterior = observations[name], idata["posterior"]
    # PyMC's own term for a whole sequence is not a leave-one-out term.
    terms = _without(_group(idata, "log_likelihood"), name)
    replicates = _group(idata, "posterior_predictive")
    if name not in trace.without_deferred(replicates):
        replicates = _without(replicates, name)
    own = xr.Dataset()
    if len(draws) * dataset.n_steps <= MOST_TERMS:
        compute, steps = partial(_step_terms, dataset, draws), _steps(observed, dataset)
        own = trace.deferred(name, compute, steps, posterior, float)
        terms = terms.merge(own, join="outer")
    if len(draws) * observed.size <= MOST_TERMS and name not in replicates:
        compute = partial(_replicates, dataset, draws)
        dtype = float if simulation.has_holes(dataset) else observed.dtype
        drawn = trace.deferred(name, compute, observed, posterior, dtype)
        replicates = replicates.merge(drawn, join="outer")
    groups = {
        "observed_data": observations,
        "log_likelihood": terms,
        "posterior_predictive": replicates,
    }
    for group, content in groups.items():
        if content.data_vars:
            idata[group] = (LeaveOneOut if content is terms else xr.DataTree)(content)
        elif group in idata.children:
            del idata[group]
    return own


def _without(group: xr.Dataset, name: str) -> xr.Dataset:
    """Drop a variable, and the coordinates that only it uses."""
    return group[[other for other in group.data_vars if other != name]]


def check_leaving_out(dataset: Dataset, by: str, n_draws: int) -> None:
    if by not in ("step", "sequence"):
        raise ValueError(f"by is {by!r}, but must be 'step' or 'sequence'")
    if by == "step" and n_draws * dataset.n_steps > MOST_TERMS:
        raise ValueError(
            f"{n_draws:,} draws of {dataset.n_steps:,} steps are more than {MOST_TERMS:,} terms, "
            'the limit. Use by="sequence", fewer draws, or log_likelihood on new data'
        )
    if by == "sequence" and _observed_sequences(dataset).sum() < 2:
        raise ValueError("Leaving out a sequence needs at least two of them")


def _observed_sequences(dataset: Dataset) -> np.ndarray:
    return np.logical_or.reduceat(dataset.informative_steps(), dataset.data.starts)


def sequence_terms(posterior: Any, name: str, dataset: Dataset, draws: Draws) -> xr.Dataset:
    """The log-likelihood group for leaving out a sequence."""
    data, kept = dataset.data, _observed_sequences(dataset)
    labels = np.flatnonzero(kept) if data.names is None else data.names.to_flat_index()[kept]
    terms = stacked(
        lambda i: Engine(dataset, draws[i]).per_sequence()[kept], len(draws), _cells(dataset)
    )
    coords = {dim: posterior[dim].to_numpy() for dim in trace.SAMPLE_DIMS} | {"sequence": labels}
    shape = [len(x) for x in coords.values()]
    return xr.Dataset({name: (list(coords), terms.reshape(shape))}, coords)


def best_average_path(
    engine: Callable[[int], Engine], count: int, cells: int
) -> tuple[np.ndarray, float]:
    """``log P(path, y)`` is linear in the logs of the three tensors, so decode their means."""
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
        Forward(("log_likelihood", "path"), first.dataset.form, "max"), arrays, first.backend
    )
    if total == -np.inf:
        first.rows("path")  # Raises, naming the step, if the data is impossible in itself.
        raise ValueError("No one path is possible under every draw; use most_probable_states")
    return path, float(total)
