"""A posterior as netCDF: ArviZ's groups, and one more that describes the model and its data."""

import os
from typing import Any, Final

import numpy as np
import xarray as xr

from bayes_hmm.bayes import trace
from bayes_hmm.bayes.draws import Draws
from bayes_hmm.bayes.foreign import Foreign
from bayes_hmm.bayes.posterior import Posterior
from bayes_hmm.data import Raw, Sequences, read
from bayes_hmm.hmm import HMM
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parameters.chains import Stationary
from bayes_hmm.parameters.regression import Linear
from bayes_hmm.programs import Arrays
from bayes_hmm.storage import from_json, replacing, to_json
from bayes_hmm.structure import Structure

GROUP = "bayes_hmm"
_ENGINE: Final = "h5netcdf"

type Parts = dict[str, Any]  # What is kept as JSON.


def save_posterior(posterior: Posterior, path: str | os.PathLike) -> None:
    dataset, structure = posterior._dataset, posterior._structure
    parts: Parts = {"name": posterior._name}
    arrays: dict[str, np.ndarray] = {}
    if not dataset.whole and not isinstance(structure.emission, Foreign):
        hmm = posterior.point_estimate()
        initial = "stationary" if isinstance(structure.initial, Stationary) else hmm.initial
        data_parts, arrays = _described_data(dataset)
        parts |= data_parts | {
            "model": [initial, hmm.transition, hmm.emission, hmm.states],
            "modes": [
                [x, [m.initial, m.transition, m.emission, m.states]] for x, m in posterior.modes
            ],
            "names": posterior._names,
            "drawn": list(posterior._draws.stored),
            "rivals": posterior._rivals,
        }
        arrays |= {f"draws_{name}": x for name, x in posterior._draws.stored.items()}
    arrays["json"] = np.frombuffer(to_json(parts).encode(), np.uint8)
    own = {name: ([f"{name}_{axis}" for axis in range(x.ndim)], x) for name, x in arrays.items()}

    groups = {GROUP: xr.Dataset(own)}
    for name, child in posterior.idata.children.items():
        if (group := trace.without_deferred(child.to_dataset())).data_vars:
            groups[name] = group.assign_coords(
                {dim: trace.storable(x) for dim, x in group.indexes.items()}
            )
    with replacing(path) as temporary:
        xr.DataTree.from_dict(groups).to_netcdf(temporary, engine=_ENGINE)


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
        parts["time_type"], arrays["data_times"] = data.times.dtype.name, data.times.view(np.int64)
        parts["zoned"] = data.zoned
    elif data.times is not None:
        arrays["data_times"] = np.array(data.times.tolist())
    return parts, arrays


def load_posterior(path: str | os.PathLike, families: dict[str, type], model: Any) -> Posterior:
    with xr.open_datatree(path, engine=_ENGINE) as opened:
        idata = opened.load()
    if GROUP not in idata.children:
        raise ValueError("it was not written by Posterior.save. Try bh.Posterior(model, idata)")
    arrays = {str(name): x.to_numpy() for name, x in idata.children[GROUP].data_vars.items()}
    parts = from_json(arrays["json"].tobytes(), families)
    del idata[GROUP]
    if "model" not in parts:
        if model is None:
            raise ValueError("its hand-written model is not made of families. Pass model=")
        return Posterior(model, idata, name=parts["name"])

    initial, transition, emission, states = parts["model"]
    structure = Structure(emission, initial, transition, states=states)
    dataset = Dataset.of_numbers(structure, _loaded_data(parts, arrays, structure))
    count = idata["posterior"].sizes["chain"] * idata["posterior"].sizes["draw"]
    stored = {x: _loaded_draws(structure, x, arrays[f"draws_{x}"], count) for x in parts["drawn"]}
    posterior = Posterior._of(dataset, idata, None, Draws(stored, structure.known), parts["name"])
    if model is not None:
        posterior.model = model
    posterior._names, posterior._rivals = parts["names"], parts["rivals"]
    posterior.modes = [(score, HMM(*mode)) for score, mode in parts["modes"]]
    return posterior


def _loaded_draws(structure: Structure, name: str, draws: np.ndarray, count: int) -> np.ndarray:
    variable = structure.variables[name]
    if len(draws) != count or not variable.domain.allows(draws).all():
        raise ValueError(f"its draws of {name} are incomplete or out of range")
    if draws.ndim == len(variable.shape):  # A shared parameter was drawn once for all states.
        draws = draws[:, None]
    return np.broadcast_to(draws, (count, *variable.shape))


def _loaded_data(parts: Parts, arrays: Arrays, structure: Structure) -> Sequences:
    data = Sequences(
        Raw(arrays["data_y"]),
        arrays["data_starts"],
        container=parts["container"],
        index=parts["index"],
        order=arrays.get("data_order"),
        names=parts["sequence_names"],
        covariates=parts.get("covariates"),
        times=arrays.get("data_times"),
    )
    if "time_type" in parts:
        data.times = arrays["data_times"].view(np.dtype(parts["time_type"]))
        data.zoned = parts["zoned"]
    if "data_known_states" in arrays:
        labels = np.array([*structure.states.listed(), None], object)
        data.known_states = labels[arrays["data_known_states"]]
    _check(data, structure)
    return data


def _check(data: Sequences, structure: Structure) -> None:
    """Kernels trust their indices, so a damaged file must not reach them."""
    if data.starts.dtype != np.int64 or data.starts[0] != 0 or (data.lengths < 1).any():
        raise ValueError("its sequence starts do not fit its observations")
    for extra in (data.covariates, data.times, data.known_states, data.order, data.labels()):
        if extra is not None and len(extra) != data.n_steps:
            raise ValueError("its observations and their covariates or labels differ in length")
    family, y = structure.emission, data.raw.values
    complete = y[~np.isnan(y).reshape(len(y), -1).any(1)]
    if len(complete):
        reread = family.numbers(read(family.decode(complete), family.ndim).raw)
        if not np.array_equal(reread, complete):
            raise ValueError("its observations do not fit its model")
