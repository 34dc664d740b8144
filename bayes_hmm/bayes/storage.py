"""A posterior as netCDF: ArviZ's groups, and one more that describes the model and its data."""

import os
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_hmm.bayes import netcdf, trace
from bayes_hmm.bayes.draws import Draws
from bayes_hmm.bayes.foreign import Foreign
from bayes_hmm.bayes.posterior import Posterior
from bayes_hmm.data import Raw, Sequences
from bayes_hmm.data.values import as_numbers
from bayes_hmm.emissions import Family, Independent
from bayes_hmm.hmm import HMM
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parameters.chains import Stationary
from bayes_hmm.parameters.regression import Linear
from bayes_hmm.programs import Arrays
from bayes_hmm.storage import from_json, to_json
from bayes_hmm.structure import Structure

GROUP = "bayes_hmm"
_USERS_GROUP = f"{GROUP}/added"  # Where a group of `idata` with the same name is kept.
_ON_DEMAND = ("/log_likelihood", "/posterior_predictive")

type Parts = dict[str, Any]  # What is kept as JSON.


def save_posterior(posterior: Posterior, path: str | os.PathLike) -> None:
    dataset = posterior._dataset
    parts: Parts = {"name": posterior._name}
    arrays: dict[str, np.ndarray] = {}
    if not dataset.whole and not isinstance(dataset.structure.emission, Foreign):
        data_parts, arrays = _described_data(dataset)
        parts |= data_parts | _described_model(posterior)
        arrays |= {f"draws_{name}": x for name, x in posterior._draws.stored.items()}
        arrays |= {f"prior_{name}": x for name, x in posterior._log_densities.items()}
    try:
        text = to_json(parts)
    except (TypeError, ValueError):  # The draws matter more than the type of the rows' labels.
        parts["sequence_names"] = _storable(parts["sequence_names"])
        parts["index"] = parts["index"] and [_storable(x) for x in parts["index"]]
        text = to_json(parts)
    arrays["json"] = np.frombuffer(text.encode(), np.uint8)
    own = {name: ([f"{name}:{axis}" for axis in range(x.ndim)], x) for name, x in arrays.items()}
    netcdf.write(_groups(posterior) | {f"/{GROUP}": xr.Dataset(own)}, path)


def _storable(labels: pd.Index | None) -> pd.Index | None:
    return None if labels is None else trace.storable(labels, unique=False)


def _groups(posterior: Posterior) -> dict[str, xr.Dataset]:
    """All of `idata`, but for what loading computes again."""
    groups = {}
    for node in posterior.idata.subtree:
        group, name = node.to_dataset(inherit=False), posterior._name
        if node.path in _ON_DEMAND and name in group and name not in trace.without_deferred(group):
            group = group.drop_vars(name)
            if not group.data_vars:
                continue
        path = node.path.split("/")
        path[1] = _USERS_GROUP if path[1] == GROUP else path[1]
        groups["/".join(path)] = group
    return groups


def _described_model(posterior: Posterior) -> Parts:
    model = _arguments(posterior.point_estimate())
    if isinstance(posterior._structure.initial, Stationary):
        model[0] = "stationary"
    return {
        "model": model,
        "modes": [[score, _arguments(mode)] for score, mode in posterior.modes],
        "names": posterior._names,
        "drawn": list(posterior._draws.stored),
        "rivals": posterior._rivals,
        "priors": list(posterior._log_densities),
    }


def _arguments(hmm: HMM) -> list:
    return [hmm.initial, hmm.transition, hmm.emission, hmm.states, hmm.terminal]


def _described_data(dataset: Dataset) -> tuple[Parts, dict[str, np.ndarray]]:
    data, structure = dataset.given, dataset.structure
    used = {c for x in structure.everything if isinstance(x, Linear) for c in x.formula.columns}
    parts: Parts = {"container": data.container, "index": data.index, "sequence_names": data.names}
    arrays = {"data_y": dataset.given_numbers(), "data_starts": data.starts}
    if used and data.covariates is not None:
        parts["covariates"] = data.covariates[sorted(used)]
    if data.order is not None:
        arrays["data_order"] = data.order
    if data.known_states is not None:
        arrays["data_known_states"] = structure.states.encode(data.known_states)
    if data.times is not None and data.times.dtype.kind in "mM":
        times = data.times.astype(data.times.dtype.name)  # In this machine's byte order.
        parts["time_type"], arrays["data_times"] = times.dtype.name, times.view(np.int64)
        parts["zoned"] = data.zoned
    elif data.times is not None:
        arrays["data_times"] = as_numbers(data.times)
    return parts, arrays


def load_posterior(path: str | os.PathLike, families: dict[str, type], model: Any) -> Posterior:
    idata = netcdf.read(path)
    if GROUP not in idata.children:
        raise ValueError("it was not written by Posterior.save. Try bh.Posterior(model, idata)")
    own = idata.children[GROUP]
    arrays = {str(name): x.to_numpy() for name, x in own.data_vars.items()}
    parts = from_json(arrays["json"].tobytes(), families)
    del idata[GROUP]
    for added in own.children.values():
        idata[GROUP] = added.copy(inherit=False)
    if "model" not in parts:
        if model is None:
            raise ValueError("its hand-written model is not made of families. Pass model=")
        return Posterior(model, idata, name=parts["name"])

    initial, transition, emission, states = parts["model"][:4]
    terminal = parts["model"][4] if parts["model"][4:] else None  # Version 1 has no such entry.
    structure = Structure(emission, initial, transition, states=states, terminal=terminal)
    _require(not structure.learned, "its model lacks numbers")
    dataset = Dataset.of_numbers(structure, _loaded_data(parts, arrays, structure))
    stored = {x: _loaded_draws(structure, x, arrays[f"draws_{x}"]) for x in parts["drawn"]}
    priors = {name: arrays[f"prior_{name}"] for name in parts.get("priors", ())}
    counts = {x.shape[:1] for x in stored.values()} | {x.shape for x in priors.values()}
    _require(stored and len(counts) == 1, "its draws are incomplete")
    posterior = Posterior._of(dataset, idata, None, Draws(stored, structure.known), parts["name"])
    if model is not None:
        posterior.model = model
    posterior._names, posterior._rivals = list(parts["names"]), list(parts["rivals"])
    posterior._log_densities = priors
    posterior.modes = [(score, HMM(*mode)) for score, mode in parts["modes"]]
    return posterior


def _require(holds: Any, problem: str) -> None:
    """Kernels trust their shapes and indices, so a damaged file must not reach them."""
    if not holds:
        raise ValueError(problem)


def _loaded_draws(structure: Structure, name: str, draws: np.ndarray) -> np.ndarray:
    variable, problem = structure.variables[name], f"its draws of {name} are malformed"
    _require(draws.dtype.kind in "iuf" and draws.ndim and len(draws), problem)
    _require(variable.domain.allows(draws).all(), f"its draws of {name} are out of range")
    if draws.ndim == len(variable.shape):  # A shared parameter was drawn once for all states.
        draws = draws[:, None]
    _require(draws.ndim == 1 + len(variable.shape), problem)
    return np.broadcast_to(draws, (len(draws), *variable.shape))


def _loaded_data(parts: Parts, arrays: Arrays, structure: Structure) -> Sequences:
    """Not through `read`, which may refuse data that an earlier release took."""
    data = Sequences(
        Raw(arrays["data_y"]),
        arrays["data_starts"],
        container=parts["container"],
        index=parts["index"],
        order=arrays.get("data_order"),
        names=parts["sequence_names"],
        covariates=parts.get("covariates"),
        times=arrays.get("data_times"),
        known_states=arrays.get("data_known_states"),
    )
    _check_observations(data.raw.values, structure.emission)
    _check_layout(data)
    if "time_type" in parts:
        times, dtype = arrays["data_times"], np.dtype(parts["time_type"])
        _require(times.dtype == np.int64 and dtype.kind in "mM", "its times are malformed")
        data.times, data.zoned = times.view(dtype), parts["zoned"] is True
    if (codes := data.known_states) is not None:
        labels = np.fromiter([*structure.states.listed(), None], object)
        _require(codes.dtype.kind in "iu" and codes.min() >= 0, "its known states are malformed")
        data.known_states = labels[codes]
    return data


def _check_layout(data: Sequences) -> None:
    starts, n_steps = data.starts, data.n_steps
    _require(
        starts.dtype == np.int64 and starts.ndim == 1 and starts.size and starts[0] == 0,
        "its sequence starts are malformed",
    )
    _require(
        (starts[1:] > starts[:-1]).all() and starts[-1] < n_steps,
        "its sequence starts do not fit its observations",
    )
    mismatch = "its observations and their covariates or labels do not fit each other"
    for column in (data.times, data.known_states, data.order):
        _require(column is None or column.shape == (n_steps,), mismatch)
    if (order := data.order) is not None:
        _require(order.dtype.kind == "i" and (np.sort(order) == np.arange(n_steps)).all(), mismatch)
    _require(str(data.container) in ("one", "list", "stack"), mismatch)
    _require(data.container != "stack" or not np.ptp(data.lengths), mismatch)
    sizes = [n_steps] if data.container == "one" else data.lengths
    _require(data.index is None or len(data.index) == len(sizes), mismatch)
    labelled = [(data.covariates, pd.DataFrame, n_steps), (data.names, pd.Index, len(starts))]
    labelled += [(x, pd.Index, size) for x, size in zip(data.index or (), sizes, strict=False)]
    for x, kind, size in labelled:
        _require(x is None or (isinstance(x, kind) and len(x) == size), mismatch)


def _check_observations(y: np.ndarray, family: Family) -> None:
    """Each must be a number that the family itself could have made."""
    problem = "its observations do not fit its model"
    width = (len(family.column_names()),) if family.ndim else ()
    _require(y.dtype == np.float64 and y.ndim and len(y) and y.shape[1:] == width, problem)
    if isinstance(family, Independent):
        for _, part, at in family._layout():
            _check_observations(y[:, at], part)
        return
    gaps = np.isnan(y).reshape(len(y), -1).any(1)
    if family.ndim and gaps.any():
        family.numbers(Raw(y[gaps]))
    if not gaps.all():
        with np.errstate(invalid="ignore"):
            decoded = np.asarray(family.decode(y[~gaps]))
        _require(np.array_equal(family.numbers(Raw(decoded)), y[~gaps]), problem)
