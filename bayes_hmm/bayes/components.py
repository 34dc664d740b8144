"""Undo label switching among the mixture components of a hand-written model."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from pymc.distributions.mixture import MixtureRV
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from bayes_hmm.bayes import relabel
from bayes_hmm.bayes.draws import Draws
from bayes_hmm.bayes.symmetry import Trial
from bayes_hmm.distribution.densities import shape_now
from bayes_hmm.programs import Arrays

_MOST_GUESSES = 512

# For each variable, the axis over components and then any axis over states.
type Places = dict[str, tuple[int, ...]]


def component_counts(emission: Sequence[TensorVariable]) -> set[int]:
    nodes = {x.owner for x in ancestors(emission) if x.owner and isinstance(x.owner.op, MixtureRV)}
    return {shape_now(node.inputs[1])[-1] for node in nodes} - {1}


def aligned_components(stored: Arrays, k: int, count: int, trial: Trial) -> dict[str, np.ndarray]:
    """Match the components across draws, wherever reordering them leaves the model unchanged."""
    result = {name: x.copy() for name, x in stored.items()}
    # A swap and a rotation generate every order.
    generators = [np.r_[1, 0, 2:count], np.roll(np.arange(count), 1)]

    def holds(places: Places, state: int, order: np.ndarray) -> bool:
        draws = {name: x.copy() for name, x in trial.draws.stored.items()}
        for part in _parts(draws, places, state):
            part[...] = part[:, order]
        return trial.holds(Draws(draws, {}), np.arange(k))

    for places in _guesses(stored, k, count):
        by_state = all(len(axes) == 2 for axes in places.values())
        states = [
            s
            for s in range(k if by_state else 1)
            if all(holds(places, s, order) for order in generators)
        ]
        for state in states:
            parts = _parts(result, places, state)
            orders = relabel.component_orders(sorted(parts, key=_is_weights))
            for part in parts:
                part[...] = relabel.permuted(part, [0], orders)
        if states:
            break
    return result


def _is_weights(part: np.ndarray) -> bool:
    return np.allclose(part.sum(1), 1)


def _parts(draws: Arrays, places: Places, state: int) -> list[np.ndarray]:
    """Views of ``(draws, components, ...)``."""
    views = [np.moveaxis(draws[x], axes, (1, 2)[: len(axes)]) for x, axes in places.items()]
    return [
        x[:, :, state] if len(axes) == 2 else x
        for x, axes in zip(views, places.values(), strict=True)
    ]


def _guesses(stored: Arrays, k: int, count: int) -> Iterator[Places]:
    """Each state's own components first, and then components that all states order alike."""
    for sizes in [(count, k), (count,)]:
        choices = []
        for x in stored.values():
            every = itertools.permutations(range(x.ndim - 1, 0, -1), len(sizes))
            choices.append([*(at for at in every if tuple(x.shape[i] for i in at) == sizes), ()])
        for choice in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
            if places := {name: axes for name, axes in zip(stored, choice, strict=True) if axes}:
                yield places
