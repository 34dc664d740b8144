"""The same model, with its states in another order or under other names."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bayes_hmm.parameters.regression import Linear
from bayes_hmm.parameters.variables import Variable
from bayes_hmm.programs import Arrays
from bayes_hmm.structure import Structure


def state_axes(variable: Variable) -> list[int]:
    return [i for i, axis in enumerate(variable.axes) if axis.name in ("state", "next_state")]


def reordered(x: np.ndarray, axes: Sequence[int], order: np.ndarray) -> np.ndarray:
    for axis in axes:
        x = x.take(order, axis)
    return x


def renumbered(structure: Structure, values: Arrays, order: np.ndarray) -> dict[str, np.ndarray]:
    """New state i is old state ``order[i]``. The values may have a leading axis of draws."""
    moved = {}
    for name, x in values.items():
        variable = structure.variables[name]
        moved[name] = reordered(x, [i - len(variable.shape) for i in state_axes(variable)], order)
    for parameter, allowed in _regressed_laws(structure, order):
        # Their coefficients are relative to a reference, which the order of the states picks.
        reference = allowed & ~parameter.masks(allowed)[1]
        before = reordered(parameter.allowed & ~parameter.moving, range(allowed.ndim), order)
        if np.array_equal(reference, before):
            continue
        if parameter.groups:
            raise ValueError(
                f"The group effects of {parameter.name} are relative to a state that this order "
                "would move. Rename the states instead"
            )
        if (name := parameter.coefficients.name) in moved:
            shift = (moved[name] * reference[..., None]).sum(-2, keepdims=True)
            moved[name] = (moved[name] - shift) * allowed[..., None]
    return moved


def _regressed_laws(structure: Structure, order: np.ndarray) -> list[tuple[Linear, np.ndarray]]:
    """Each with the entries that it allows, in the new order."""
    laws = [x for x in (structure.initial, structure.transition) if isinstance(x, Linear)]
    return [(x, reordered(x.allowed, range(x.allowed.ndim), order)) for x in laws]


def order_of(structure: Structure, states: Any) -> np.ndarray:
    """The numbers of these states, which must be all of them."""
    names = structure.states.listed()
    listed = list(states) if np.iterable(states) else []
    if len(listed) != len(names) or set(listed) != set(names):
        raise ValueError(f"order must list each of the states {names[:20]} once, not {states!r}")
    return np.array([names.index(name) for name in listed])


def arguments(structure: Structure, values: Arrays, order: np.ndarray, names: Any = None) -> tuple:
    """Those of the `HMM` with its states in `order`, and under new `names` if any are given."""
    moved = copy.copy(structure)
    moved.terminal = structure.terminal[order]
    *chain, emission = moved.export(renumbered(structure, values, order))
    for parameter, allowed in _regressed_laws(structure, order):
        if (spec := chain[at := parameter is structure.transition]).allowed is not None:
            chain[at] = replace(spec, allowed=allowed)
    specs = {name: slot.spec for name, slot in emission.slots().items()}
    for name, own in structure.parameters.items():
        if isinstance(own, Linear) and own.spec.allowed is not None:
            specs[name] = replace(specs[name], allowed=own.allowed[order])
            emission = emission.with_specs(specs)
    old = structure.states.names
    if isinstance(names, dict):
        for name in names.keys() - structure.states.listed():
            raise ValueError(f"There is no state {name!r}; there are {structure.states.listed()}")
        names = [names.get(name, name) for name in structure.states.listed()]
    elif names is None and old:
        names = [old[i] for i in order]
    terminal = [
        x
        for x, ends in zip(
            range(structure.k) if names is None else names, moved.terminal, strict=False
        )
        if ends
    ]
    return *chain, emission, names, terminal or None
