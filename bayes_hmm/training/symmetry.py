"""Which states are interchangeable."""

from collections.abc import Callable

import numpy as np

from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parameters.regression import Linear
from bayes_hmm.parameters.simplex import Simplex
from bayes_hmm.parameters.space import Space
from bayes_hmm.programs import Arrays
from bayes_hmm.renumbering import renumbered, reordered, state_axes
from bayes_hmm.structure import ALLOWED, Structure


def against_first_state(structure: Structure) -> str | None:
    """A free regression on the initial law is symmetric, though it is written against state 0."""
    initial = structure.initial
    if (
        isinstance(initial, Linear)
        and initial.spec.coefficients is None
        and initial.allowed.all()
        and len(initial.variables) == 1
        and not initial.spec.shared
    ):
        return initial.coefficients.name
    return None


def classes_of(k: int, unchanged: Callable[[np.ndarray], bool]) -> list[np.ndarray]:
    """Group the states so that swapping any two of a group leaves something `unchanged`."""
    classes: list[list[int]] = []
    for state in range(k):
        for members in classes:
            order = np.arange(k)
            order[[state, members[0]]] = members[0], state
            if unchanged(order):
                members.append(state)
                break
        else:
            classes.append([state])
    return [np.array(members) for members in classes]


def exchangeable(dataset: Dataset, values: Arrays) -> list[np.ndarray]:
    """The classes of states that known entries, priors and labels do not tell apart."""
    structure = dataset.structure
    patterns = [
        (pattern, state_axes(v))
        for v in structure.variables.values()
        if v.name != against_first_state(structure)
        for pattern in (v.known, v.concentration if isinstance(v, Simplex) else v.free)
        if np.ptp(np.nan_to_num(pattern * 1.0, nan=-1e300)) > 0
    ]
    for parameter in structure.everything:
        if isinstance(parameter, Linear):
            patterns.append(
                (parameter.allowed, [0, 1] if parameter is structure.transition else [0])
            )
    if (allowed := dataset.inputs.steps.get(ALLOWED)) is not None:
        labelled = allowed[allowed.sum(1) == 1].any(0) | structure.terminal
        patterns.append((np.where(labelled, np.arange(structure.k), -1), [0]))
    with_priors = [v for v in structure.learned if v.prior is not None]
    space = Space(with_priors, values) if with_priors else None

    def unchanged(order: np.ndarray) -> bool:
        if not all(
            np.array_equal(x, reordered(x, axes, order), equal_nan=True) for x, axes in patterns
        ):
            return False
        if space is None:
            return True
        moved = space.log_penalty(renumbered(structure, values, order))
        return bool(np.isclose(space.log_penalty(values), moved, rtol=1e-11, atol=1e-11))

    return classes_of(structure.k, unchanged)
