"""Read the hidden Markov model out of a user's own PyMC model."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.transforms import Ordered
from pymc.logprob.basic import conditional_logp
from pytensor.compile import SharedVariable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor import TensorVariable

from bayes_hmm import programs
from bayes_hmm.bayes import relabel
from bayes_hmm.bayes.draws import Draws
from bayes_hmm.bayes.foreign import family_of
from bayes_hmm.data import read
from bayes_hmm.distribution.hidden_markov import HiddenMarkovRV
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.scores import log_emissions
from bayes_hmm.parameters.parameter import Parameter
from bayes_hmm.programs import Arrays, Symbols
from bayes_hmm.structure import Structure
from bayes_hmm.training.symmetry import classes_of, reordered

_MOST_GUESSES = 4096


class Supplied(Parameter):
    """One value for each step or sequence of the fitted data, which each draw supplies."""

    varies = True

    def __init__(self, name: str) -> None:
        self.name, self.variables, self.key = name, [], ("supplied", name)

    def tensor(self, symbols: Symbols) -> TensorVariable:
        return symbols[self.name]

    def export(self, values: Arrays) -> Any:
        raise ValueError(f"{self.name} varies over the fitted data, so no single HMM describes it")


class Handwritten:
    """A model's `HiddenMarkov` variable as a structure, a data set and a model for each draw."""

    def __init__(self, model: pm.Model, posterior: xr.Dataset, name: str | None) -> None:
        found = [
            x
            for x in model.observed_RVs
            if isinstance(x.owner.op, HiddenMarkovRV) and name in (None, x.name)
        ]
        if len(found) != 1:
            choice = f"; choose one with name=, from {[x.name for x in found]}" if found else ""
            raise ValueError(f"The model must have one observed bh.HiddenMarkov variable{choice}")
        self.model, (self.rv,) = model, found
        for rv in model.free_RVs:
            if rv.name not in posterior:
                raise ValueError(
                    f"The posterior has no draws of {rv.name!r}, a variable of the model"
                )
        self.stored = {rv.name: _flat(posterior[rv.name]) for rv in model.free_RVs}
        first = {name: x[0, ...] for name, x in self.stored.items()}
        _, initial, transition, lengths, known, missing, *components = self.rv.owner.inputs
        observed = model.rvs_to_values[self.rv]
        y, lengths, known, missing = pm.compile(
            [], [observed, lengths, known, missing], mode="FAST_COMPILE"
        )()
        if missing.any():
            y = np.where(missing.reshape(-1, *[1] * (y.ndim - 1)), np.nan, y)

        chain = {"initial": initial, "transition": transition}
        tensors, make_family = family_of(components, set(model.free_RVs))
        self.derive = self.evaluator(chain | tensors)
        values = self.derive(first)
        k = values["transition"].shape[-1]
        family = make_family({name: values[name] for name in tensors}, k, y)
        dims = [dim for names in model.named_vars_to_dims.values() for dim in names if dim]
        sized = [
            dim for dim in dims if model.coords.get(dim) is not None and len(model.coords[dim]) == k
        ]
        own = [
            x
            for x in ancestors([transition], blockers=model.free_RVs)
            if x.name in model.named_vars_to_dims
        ]
        leading = [dim for x in own for dim in model.named_vars_to_dims[x.name] if dim in sized]
        labels = (
            model.coords[("state" if "state" in sized else leading[0])]
            if "state" in sized or leading
            else None
        )
        states = None if labels is None or list(labels) == list(range(k)) else labels
        structure = Structure(family, np.full(k, 1 / k), np.eye(k), states=states)
        structure.supply(
            {
                name: Supplied(name)
                for name, x in chain.items()
                if x.ndim > 1 + (name == "transition")
            }
        )

        index = model.coords.get(model.named_vars_to_dims.get(self.rv.name, [None])[0])
        labelled = (
            np.where(known < 0, None, structure.states.decode(np.maximum(known, 0)))
            if (known >= 0).any()
            else None
        )
        data = read(y, y.ndim - 1, lengths=lengths, known_states=labelled)
        if index is not None and len(index) == len(y):
            data.index = [pd.Index(index)]
        self.dataset = Dataset(structure, data)
        self.dataset.whole = (
            structure.initial.varies
            or structure.transition.varies
            or getattr(family, "tied_to_data", False)
        )
        shapes = {name: v.shape for name, v in structure.variables.items() if name in tensors}
        raw = self.derive
        self.derive = lambda draw: {
            name: np.broadcast_to(x, shapes[name]) if name in shapes else x
            for name, x in raw(draw).items()
        }

    def evaluator(
        self, tensors: Symbols, inputs: dict[str, TensorVariable] | None = None
    ) -> Callable[[Arrays], dict]:
        """Compile functions of the free variables, with the model's data as it is now."""
        inputs = inputs or {rv.name: rv for rv in self.model.free_RVs}
        outputs = [pt.as_tensor_variable(x) for x in tensors.values()]
        shared = [
            x
            for x in graph_inputs(outputs, blockers=inputs.values())
            if isinstance(x, SharedVariable) and isinstance(x, TensorVariable)
        ]
        # Scalars may be sizes, which must be known while the kernel is generated.
        sizes = {x: pt.constant(x.get_value()) for x in shared if not x.ndim}
        data = {f"data:{i}": x for i, x in enumerate(shared) if x.ndim}
        arrays = {name: x.get_value() for name, x in data.items()}

        def build(s: Symbols) -> list[TensorVariable]:
            replacements = {
                x: x.type.filter_variable(s[name].astype(x.dtype))
                for name, x in (inputs | data).items()
            }
            return programs.stabilised(
                [x.copy() for x in graph_replace(outputs, replacements | sizes, strict=False)]
            )

        program = programs.Program(
            build, {name: x[0, ...] for name, x in self.stored.items()} | arrays, {}
        )
        return lambda draw: dict(zip(tensors, program({**draw, **arrays}), strict=True))

    def draws(self) -> Draws:
        draws = Draws(self.stored, {}, self.derive)
        if self.dataset.whole:  # Too large to keep for every draw.
            return draws
        every = list(draws)
        return Draws({name: np.array([values[name] for values in every]) for name in every[0]}, {})

    def relabelled(self, posterior: xr.Dataset) -> xr.Dataset:
        axes, classes = self._symmetry()
        if len(classes) == self.dataset.structure.k:
            return posterior
        raw = Draws(self.stored, {})
        orders = relabel.state_orders(
            self.dataset,
            Draws(self.stored, {}, self.derive),
            classes,
            lambda i, order: self.derive(_moved(raw[i], axes, order)),
        )
        self.stored = {
            name: relabel.permuted(x, axes[name], orders) for name, x in self.stored.items()
        }
        moved = dict(self.stored)
        if derived := {x.name: x for x in self.model.deterministics if x.name in posterior}:
            every = [*map(self.evaluator(derived), Draws(self.stored, {}))]
            moved |= {name: np.array([values[name] for values in every]) for name in derived}
        ordered = {name: posterior[name].transpose("chain", "draw", ...) for name in moved}
        return posterior.assign(
            {name: x.copy(data=moved[name].reshape(x.shape)) for name, x in ordered.items()}
        )

    def _symmetry(self) -> tuple[dict[str, list[int]], list[np.ndarray]]:
        """Find the axes that run over states, and the states that the model does not tell apart.

        A swap counts if it swaps the HMM's tensors and leaves the model's density unchanged.
        """
        model, k = self.model, self.dataset.structure.k
        transforms = [
            t for x in model.rvs_to_transforms.values() for t in getattr(x, "transform_list", [x])
        ]
        if k == 1 or any(isinstance(t, Ordered) for t in transforms):
            return {}, list(np.arange(k)[:, None])
        values = {rv: rv.type(name=rv.name) for rv in model.free_RVs}
        others = [rv for rv in model.observed_RVs if rv is not self.rv]
        terms = [
            *conditional_logp(
                values | {rv: model.rvs_to_values[rv] for rv in others}, warn_rvs=False
            ).values()
        ]
        terms += graph_replace(model.potentials, values, strict=False) if model.potentials else []
        density = self.evaluator(
            {"logp": pt.add(0.0, *(x.sum() for x in terms))}, {x.name: x for x in values.values()}
        )

        def described(draw: Arrays) -> list[np.ndarray]:
            numbers = self.derive(draw)
            return [
                density(draw)["logp"],
                numbers["initial"],
                numbers["transition"],
                log_emissions(self.dataset, numbers),
            ]

        probes = [(draw, described(draw)) for draw in Draws(self.stored, {}).thinned(3)]
        found: list[dict[str, list[int]]] = []

        def holds(axes: dict[str, list[int]], order: np.ndarray) -> bool:
            return all(
                np.allclose(after, reordered(before, swapped, order), rtol=1e-9, atol=1e-12)
                for draw, befores in probes
                for before, after, swapped in zip(
                    befores,
                    described(_moved(draw, axes, order)),
                    [[], [-1], [-1, -2], [-1]],
                    strict=True,
                )
            )

        def unchanged(order: np.ndarray) -> bool:
            axes = next((x for x in found or self._guesses(k) if holds(x, order)), None)
            found[:] = found if axes is None else [axes]
            return axes is not None

        classes = classes_of(k, unchanged)
        return (found[0] if found else {}), classes

    def _guesses(self, k: int) -> Iterator[dict[str, list[int]]]:
        """Any axis of length K may run over states; more such axes are tried first."""
        choices = []
        for x in self.stored.values():
            sized = [axis for axis, size in enumerate(x.shape[1:]) if size == k]
            choices.append(
                [
                    list(c)
                    for n in range(len(sized), -1, -1)
                    for c in itertools.combinations(sized, n)
                ]
            )
        for axes in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
            yield dict(zip(self.stored, axes, strict=True))


def _flat(draws: xr.DataArray) -> np.ndarray:
    values = draws.transpose("chain", "draw", ...).to_numpy()
    return values.reshape(-1, *values.shape[2:])


def _moved(draw: Arrays, axes: dict[str, list[int]], order: np.ndarray) -> dict[str, np.ndarray]:
    return {name: reordered(x, axes[name], order) for name, x in draw.items()}
