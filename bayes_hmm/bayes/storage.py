"""A posterior as netCDF: ArviZ's groups, and one more that describes the model and its data."""

import os
from typing import Any

import numpy as np
import xarray as xr

from bayes_hmm.bayes.draws import Draws
from bayes_hmm.bayes.foreign import Foreign
from bayes_hmm.bayes.posterior import Posterior
from bayes_hmm.bayes.trace import Deferred
from bayes_hmm.data import Raw, Sequences, read
from bayes_hmm.hmm import HMM
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parameters.chains import Stationary
from bayes_hmm.storage import from_json, replacing, to_json
from bayes_hmm.structure import Structure

GROUP = "bayes_hmm"
_ENGINE = "h5netcdf"


def save_posterior(posterior: Posterior, path: str | os.PathLike) -> None:
    dataset, structure, idata = posterior._dataset, posterior._structure, posterior.idata
    parts: dict[str, Any] = {
        "name": posterior._name,
        "names": posterior._names,
        "rivals": posterior._rivals,
    }
    arrays: dict[str, np.ndarray] = {}
    if not dataset.whole and not isinstance(structure.emission, Foreign):
        hmm, data = posterior.point_estimate(), dataset.given
        used = {
            name
            for x in structure.everything
            if hasattr(x, "formula")
            for name in x.formula.columns
        }
        parts |= {
            "model": _described(
                hmm, "stationary" if isinstance(structure.initial, Stationary) else hmm.initial
            ),
            "modes": [[score, _described(mode, mode.initial)] for score, mode in posterior.modes],
            "container": data.container,
            "index": data.index,
            "sequence_names": data.names,
            "covariates": data.covariates[sorted(used)]
            if used and data.covariates is not None
            else None,
            "known_states": None
            if data.known_states is None
            else structure.states.encode(data.known_states),
        }
        times = data.times
        if times is not None and times.dtype.kind in "mM":
            parts["time_type"], times = times.dtype.name, times.view(np.int64)
        y = dataset.given_numbers()
        given = {
            "y": y,
            "starts": data.starts,
            "order": data.order,
            "times": times if times is None or times.dtype != object else times.astype(float),
        }
        arrays = {f"data_{name}": x for name, x in given.items() if x is not None}
        arrays |= {f"draws_{name}": x for name, x in posterior._draws.stored.items()}
    arrays["json"] = np.frombuffer(to_json(parts).encode(), np.uint8)
    own = xr.Dataset(
        {name: ([f"{name}_{axis}" for axis in range(x.ndim)], x) for name, x in arrays.items()}
    )

    groups = {GROUP: own}
    for name, child in idata.children.items():
        group = child.to_dataset()
        group = group.drop_vars(
            [key for key, x in group.data_vars.items() if x.attrs.get(Deferred.MARK)]
        )
        if group.data_vars:
            groups[name] = group
    with replacing(path) as temporary:
        xr.DataTree.from_dict(groups).to_netcdf(temporary, engine=_ENGINE)


def _described(hmm: Any, initial: Any) -> list:
    return [initial, hmm.transition, hmm.emission, hmm.states]


def load_posterior(path: str | os.PathLike, families: dict[str, type], model: Any) -> Posterior:
    with xr.open_datatree(path, engine=_ENGINE) as opened:
        idata = opened.load()
    arrays = {name: x.to_numpy() for name, x in idata[GROUP].data_vars.items()}
    parts = from_json(arrays["json"].tobytes(), families)
    del idata[GROUP]
    if "model" not in parts:
        if model is None:
            raise ValueError(
                "its hand-written model has no equivalent among the families. Pass model="
            )
        return Posterior(model, idata, name=parts["name"])

    initial, transition, emission, states = parts["model"]
    structure = Structure(emission, initial, transition, states=states)
    times, known = arrays.get("data_times"), parts["known_states"]
    data = Sequences(
        Raw(arrays["data_y"]),
        arrays["data_starts"],
        parts["container"],
        parts["index"],
        arrays.get("data_order"),
        parts["sequence_names"],
        parts["covariates"],
        times.view(np.dtype(parts["time_type"]))
        if times is not None and "time_type" in parts
        else times,
        None
        if known is None
        else np.where(known < structure.k, structure.states.decode(known % structure.k), None),  # type: ignore[arg-type]
    )
    _check(data, structure)
    dataset = Dataset.of_numbers(structure, data)
    stored = {}
    for name, variable in structure.variables.items():
        if (x := arrays.get(f"draws_{name}")) is not None:
            # A shared parameter was drawn once for all states.
            stored[name] = np.broadcast_to(
                x[:, None] if x.ndim == len(variable.shape) else x, (len(x), *variable.shape)
            )
    posterior = Posterior._of(
        dataset, idata, model and (lambda: model), Draws(stored, structure.known), parts["name"]
    )
    posterior._names, posterior._rivals = parts["names"], parts["rivals"]
    posterior.modes = [(score, HMM(*mode)) for score, mode in parts["modes"]]
    return posterior


def _check(data: Sequences, structure: Structure) -> None:
    """Kernels trust their indices, so a damaged file must not reach them."""
    if data.starts[0] != 0 or (data.lengths < 1).any():
        raise ValueError("its sequence starts do not fit its observations")
    for extra in (data.covariates, data.times, data.known_states, data.order):
        if extra is not None and len(extra) != data.n_steps:
            raise ValueError("its observations and their covariates differ in length")
    family, y = structure.emission, data.raw.values
    complete = y[~np.isnan(y).reshape(len(y), -1).any(1)]
    if len(complete) and not np.array_equal(
        family.numbers(read(family.decode(complete), family.ndim).raw), complete
    ):
        raise ValueError("its observations do not fit its model")
