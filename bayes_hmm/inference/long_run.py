"""What the chain does if its transitions never change."""

from typing import Any

import numpy as np
import pandas as pd

from bayes_hmm.data import read
from bayes_hmm.data.tables import as_frame
from bayes_hmm.inference.simulation import blank
from bayes_hmm.parameters.chains import TRANSITION_ROWS, Generator
from bayes_hmm.parameters.parameter import Inputs
from bayes_hmm.parameters.regression import Linear
from bayes_hmm.programs import Arrays
from bayes_hmm.structure import Structure


def inputs_at(structure: Structure, covariates: Any) -> Inputs:
    """The transitions' inputs at each row of `covariates`; a typical group if none is named."""
    inputs, transition = Inputs(allow_new_groups=True), structure.transition
    if covariates is not None and not isinstance(transition, Linear):
        raise ValueError("covariates= was given, but the transitions do not depend on any")
    if isinstance(transition, Linear):
        if covariates is None:
            raise ValueError("The transitions depend on covariates, so pass covariates=")
        frame = as_frame(covariates, "covariates")
        for term in transition.formula.groups:
            if term.factor not in frame:
                frame = frame.assign(**{term.factor: object()})
        transition.add_inputs(inputs, read(blank(len(frame)), 0, covariates=frame))
    return inputs


def moves(structure: Structure, values: Arrays, inputs: Inputs) -> np.ndarray:
    """Transition probabilities, or rates in continuous time."""
    if isinstance(structure.transition, Generator):
        return values["rates"]
    return structure.array(structure.transition, with_new_groups(values, inputs), inputs)


def dwell_times(moves: np.ndarray) -> np.ndarray:
    """In steps or in units of time. Summing the exits avoids the rounding in ``1 - stay``."""
    with np.errstate(divide="ignore"):
        return 1 / (moves * (1 - np.eye(moves.shape[-1]))).sum(-1)


def with_new_groups(
    values: Arrays, inputs: Inputs, rng: np.random.Generator | None = None
) -> Arrays:
    """Add effects for unseen groups: drawn from the population, or zero without `rng`."""
    if not inputs.new_groups:
        return values
    extended = dict(values)
    for name, count in inputs.new_groups.items():
        shape = (count, *values[name].shape[1:])
        new = np.zeros(shape) if rng is None else rng.normal(size=shape) * values[name].any(0)
        extended[name] = np.concatenate([values[name], new])
    return extended


def probabilities(structure: Structure, values: Arrays, covariates: Any, gap: Any) -> np.ndarray:
    inputs = inputs_at(structure, covariates)
    if not isinstance(structure.transition, Generator):
        if gap is not None:
            raise ValueError("gap= is for transitions in continuous time")
        return moves(structure, values, inputs)
    if gap is None:
        raise ValueError("The transitions are in continuous time, so pass gap=, a length of time")
    gaps = pd.Index(gap if np.ndim(gap) else [gap])
    if gaps.dtype.kind not in "iufm" or gaps.empty or not (gaps >= 0 * gaps).all():
        raise ValueError(f"gap must be a length of time, zero or more, or a list of them: {gap!r}")
    times = np.column_stack([0 * gaps, gaps]).ravel()
    steps = read(blank(len(times)), 0, times=times, lengths=[2] * len(gaps))
    structure.transition.add_inputs(inputs, steps)
    rows = inputs.steps[TRANSITION_ROWS][1::2]
    return structure.array(structure.transition, values, inputs)[rows if np.ndim(gap) else rows[0]]
