"""A posterior's draws and data, for the same model with other names or another order of states."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from bayes_hmm import renumbering
from bayes_hmm.bayes import trace
from bayes_hmm.bayes.draws import Draws
from bayes_hmm.data import Raw
from bayes_hmm.hmm import HMM
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parameters.chains import Stationary
from bayes_hmm.structure import Structure

_STATE_DIMS = ("state", "next_state")


def moved(
    dataset: Dataset, idata: xr.DataTree, draws: Draws, mean: HMM, order: np.ndarray
) -> tuple[Dataset, xr.DataTree, Draws]:
    """`mean` is the point estimate as it is to be, and `order` says where its states were."""
    old, given = dataset.structure, dataset.given
    initial = "stationary" if isinstance(old.initial, Stationary) else mean.initial
    new = Structure(
        mean.emission, initial, mean.transition, states=mean.states, terminal=mean.terminal
    )
    data = replace(given, raw=Raw(dataset.given_numbers()))
    if given.known_states is not None:
        labels = np.array([*new.states.listed(), None], object)
        data.known_states = labels[np.append(order.argsort(), old.k)[old.state_codes(given)]]

    values, stored = renumbering.renumbered(old, draws.stored, order), {}
    group = idata["posterior"].to_dataset()
    dims: dict[Any, Any] = {dim: order for dim in _STATE_DIMS if dim in group.dims}
    group = group.isel(dims).assign_coords(dict.fromkeys(dims, trace.storable(new.states.listed())))
    for name, x in values.items():
        shape = new.variables[name].shape  # That of a shared parameter has gained the states.
        stored[name] = np.broadcast_to(x if x.ndim > len(shape) else x[:, None], (len(x), *shape))
        if name in ("initial_coefficients", "transition_coefficients"):  # The reference may move.
            group[name] = group[name].copy(data=x.reshape(group[name].shape))
    idata = idata.copy()
    idata["posterior"] = group
    return Dataset.of_numbers(new, data), idata, Draws(stored, new.known)
