"""Read the hidden Markov model out of a user's own PyMC model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from bayes_hmm.bayes import relabel, trace
from bayes_hmm.bayes.components import aligned_components, component_counts
from bayes_hmm.bayes.draws import Draws
from bayes_hmm.bayes.evaluator import Evaluator, given_observations
from bayes_hmm.bayes.foreign import Foreign, emission_tensors, family_of
from bayes_hmm.bayes.symmetry import Trial, find_symmetry, has_ordering, swapped
from bayes_hmm.core.symbolic import checked_lengths
from bayes_hmm.data import Sequences, read
from bayes_hmm.distribution.hidden_markov import HiddenMarkovRV, check_chain, check_labels
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.scores import log_emissions
from bayes_hmm.parameters.parameter import Parameter
from bayes_hmm.programs import PYTHON, Arrays, Symbols
from bayes_hmm.structure import Structure


class Supplied(Parameter):
    """One value for each step or sequence of the fitted data, which each draw supplies."""

    varies = True

    def __init__(self, name: str) -> None:
        self.name, self.variables, self.key = name, [], ("supplied", name)

    def tensor(self, symbols: Symbols) -> TensorVariable:
        return symbols[self.name]


class Handwritten:
    """A model's `HiddenMarkov` variable as a structure, a data set and a model for each draw."""

    def __init__(self, model: pm.Model, posterior: xr.Dataset, name: str | None) -> None:
        self.model, self.rv = model, _observed_chain(model, name)
        self.stored = trace.flattened(posterior, [x.name for x in model.free_RVs])
        _, initial, transition, *rest = given_observations(model, self.rv.owner.inputs)
        lengths, known, missing, *components = rest
        self._components = components
        data = [model.rvs_to_values[self.rv], lengths, known, missing]
        y, lengths, known, missing = pm.compile([], data, mode=PYTHON)()
        checked_lengths(lengths, len(y))
        check_labels(known, missing, len(y))
        if missing.any():
            y = np.where(missing.reshape(-1, *[1] * (y.ndim - 1)), np.nan, y)

        emission = emission_tensors(components, set(model.free_RVs))
        self.derive = self._evaluator({"initial": initial, "transition": transition} | emission)
        with _fitting(self.rv.name, len(y)):
            values = self.derive(self.derive.example)
        check_chain(values["initial"].shape, values["transition"].shape, lengths)
        k = values["transition"].shape[-1]
        family = family_of(components, emission, values, k, y)
        # Each draw replaces these numbers.
        states = _state_names(model, transition, k)
        structure = Structure(family, np.full(k, 1 / k), np.eye(k), states=states)
        varying = {"initial": initial.ndim > 1, "transition": transition.ndim > 2}
        structure.supply({name: Supplied(name) for name, varies in varying.items() if varies})
        self.derive.shapes = {name: structure.variables[name].shape for name in structure.slots}

        self.dataset = Dataset(structure, self._sequences(structure, y, lengths, known))
        tied = isinstance(family, Foreign) and family.tied_to_data
        self.dataset.whole = tied or any(varying.values())
        with _fitting(self.rv.name, len(y)):
            log_emissions(self.dataset, self.derive(self.derive.example))
            if len(y) > 1 and self.derive.has_single_row:
                model.compile_logp(self.rv, mode=PYTHON)(model.initial_point())

    def _evaluator(self, tensors: Symbols) -> Evaluator:
        variables = {x.name: x for x in self.model.free_RVs}
        tensors = dict(
            zip(tensors, given_observations(self.model, [*tensors.values()]), strict=True)
        )
        return Evaluator(tensors, variables, Draws(self.stored, {})[0])

    def _sequences(
        self, structure: Structure, y: np.ndarray, lengths: np.ndarray, known: np.ndarray
    ) -> Sequences:
        labels = None
        if (known >= 0).any():
            labels = np.array([*structure.states.listed(), None], object)[known]
        data = read(y, y.ndim - 1, lengths=lengths, known_states=labels)
        time, *_ = self.model.named_vars_to_dims.get(self.rv.name, [None])
        index = self.model.coords.get(time)
        if index is not None and len(index) == len(y):
            data.index = [pd.Index(index)]
        return data

    def draws(self) -> Draws:
        draws = Draws(self.stored, {}, self.derive)
        # Tensors with a row for each step are too large to keep for every draw.
        return draws if self.dataset.whole else Draws(draws.arrays(), {})

    def relabelled(self, posterior: xr.Dataset) -> xr.Dataset:
        """Relabel the stored draws; return `posterior` with them and their deterministics."""
        k, counts = self.dataset.structure.k, component_counts(self._components)
        if (k == 1 and not counts) or has_ordering(self.model):
            return posterior
        raw = Draws(self.stored, {})
        trial = Trial(self.model, self.rv, self.dataset, self.derive, raw.thinned(3))
        axes, classes = find_symmetry(trial, k)
        if not axes and not counts:
            return posterior
        if axes:
            orders = relabel.state_orders(
                self.dataset,
                Draws(self.stored, {}, self.derive),
                classes,
                lambda i, order: self.derive(swapped(raw[i], axes, order)),
            )
            self.stored = {
                name: relabel.permuted(x, axes[name], orders) for name, x in self.stored.items()
            }
        for count in counts:
            self.stored = aligned_components(self.stored, k, count, trial)
        moved: Arrays = self.stored
        if derived := {x.name: x for x in self.model.deterministics if x.name in posterior}:
            moved = self.stored | Draws(self.stored, {}, self._evaluator(derived)).arrays()
        old = posterior[list(moved)].transpose(*trace.SAMPLE_DIMS, ...)
        return posterior.assign(
            {name: old[name].copy(data=x.reshape(old[name].shape)) for name, x in moved.items()}
        )


@contextmanager
def _fitting(name: str, n_steps: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, AssertionError) as error:
        raise ValueError(
            f"The parameters of {name!r} cannot be worked out for its {n_steps} steps from the "
            f"model's data and these draws. Did pm.set_data change only some of the data? {error}"
        ) from error


def _observed_chain(model: pm.Model, name: str | None) -> TensorVariable:
    chains = [x for x in model.observed_RVs if isinstance(x.owner.op, HiddenMarkovRV)]
    chosen = [x for x in chains if name in (None, x.name)]
    if len(chosen) != 1:
        choice = f"; choose one with name=, from {[x.name for x in chains]}" if chains else ""
        raise ValueError(f"The model must have one observed bh.HiddenMarkov variable{choice}")
    return chosen[0]


def _state_names(model: pm.Model, transition: TensorVariable, k: int) -> Any:
    """The labels of the dimension "state", or else of one that the transitions are made with."""
    sources = ancestors([transition], blockers=model.free_RVs)
    dims = [dim for x in sources for dim in model.named_vars_to_dims.get(x.name, ())]
    for dim in ["state", *dims]:
        labels = model.coords.get(dim)
        if labels is not None and len(labels) == k:
            return None if list(labels) == list(range(k)) else labels
    return None
