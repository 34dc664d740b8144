"""Estimates from sequences whose states are all known."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayes_hmm.arguments import check_amount, generator
from bayes_hmm.data import read
from bayes_hmm.data.reading import aligned
from bayes_hmm.data.tables import as_pandas
from bayes_hmm.data.values import count_from_zero, distinct
from bayes_hmm.emissions import Family
from bayes_hmm.emissions.family import check_family
from bayes_hmm.hmm import HMM
from bayes_hmm.parameters.simplex import Simplex
from bayes_hmm.structure import ALLOWED
from bayes_hmm.training.baum_welch import refuse_group_terms, training_data
from bayes_hmm.training.result import warn, warn_about
from bayes_hmm.training.run import Run, visits
from bayes_hmm.training.steps import Counts, Trainer


def supervised(
    y: Any,
    states: Any,
    emission: Family,
    *,
    pseudocount: float = 0.0,
    state_names: Sequence | None = None,
    n_states: int | None = None,
    terminal: Sequence | None = None,
    initial: Any = None,
    transition: Any = None,
    random_seed: Any = 0,
    **data: Any,
) -> HMM:
    """Estimate a model from observations and the states behind them.

    Parameters
    ----------
    y
        One sequence or several.
    states
        The state at each step, shaped like `y`.
    emission : Family
    pseudocount : float
        Added to every count of first states, moves and symbols.
    state_names : sequence, optional
        The states, in order. By default the categories of a pandas categorical, or the sorted
        labels that occur.
    n_states : int, optional
        For states numbered from 0, where the highest may not occur.
    terminal, initial, transition : optional
        As for `baum_welch`.
    random_seed : int, optional
        Only a `Mixture` needs one, to start its components.
    **data
        ``lengths``, ``groups``, ``covariates`` and ``times``, as for `HMM`.
    """
    check_amount("pseudocount", pseudocount)
    if "known_states" in data:
        raise TypeError("supervised takes the known states as its second argument, not again")
    if state_names is None and n_states is None:
        found = _labels(y, states, emission, data)
        state_names, n_states = (None, len(found)) if count_from_zero(found) else (found, None)
    data = {**data, "known_states": states}
    chain: dict = {"n_states": n_states, "states": state_names, "terminal": terminal}
    dataset = training_data(y, emission, initial, transition, data, **chain)
    structure = dataset.structure
    trainer = Trainer(dataset, pseudocount=pseudocount, compiled=False)
    refuse_group_terms(structure)
    if pseudocount and not any(isinstance(v, Simplex) and v.closed_form for v in structure.learned):
        raise ValueError("pseudocount= is for plain rows of probabilities, and none is learned")
    allowed = dataset.inputs.steps.pop(ALLOWED)
    for step in np.flatnonzero(allowed.sum(1) > 1)[:1]:
        raise ValueError(
            f"The state at {dataset.data.locate(step)} is missing. For partly labelled sequences, "
            "use bh.baum_welch(..., known_states=...)"
        )
    counts = _counts(trainer, allowed)
    k = structure.k
    values = trainer.from_weights(
        np.full(k, 1 / k), np.full((k, k), 1 / k), counts[2], generator(random_seed)
    )
    # One M-step is the answer, unless a mixture's components are still hidden.
    for _ in range(1000 if structure.mixed else 1):
        before, values = values, trainer.maximise(values, counts, 1000)
        if all(np.allclose(x, before[name], rtol=1e-7, atol=0) for name, x in values.items()):
            break
    dataset.inputs.steps[ALLOWED] = allowed
    if (engine := trainer.engine(values)).log_likelihood() == -np.inf:
        raise engine.impossible()
    warn_about(trainer, Run(values, visits=visits(dataset, counts[2])))
    if counts[1].ndim == 2 and not pseudocount and dataset.n_steps > len(dataset.data.starts):
        learned = structure.transition.variables[0].free.any(-1)
        for state in np.flatnonzero((counts[1].sum(1) == 0) & counts[2].any(0) & learned)[:1]:
            name = structure.states.listed()[state]
            warn(f"State {name!r} is never followed by another step, so its moves are uniform.")
    return HMM._of(structure, values)


def _labels(y: Any, states: Any, emission: Family, data: dict[str, Any]) -> tuple:
    """The categories of a categorical or enum, or else the labels that occur."""
    if isinstance(column := as_pandas(states, "states"), pd.Series) and column.dtype == "category":
        return tuple(column.dtype.categories)
    check_family(emission, "The emission")
    return distinct(aligned(states, "states", read(y, emission.ndim, **data)))


def _counts(trainer: Trainer, allowed: np.ndarray) -> Counts:
    """What the E-step would return for this one path."""
    dataset, structure, k = trainer.dataset, trainer.structure, trainer.structure.k
    path, starts, weights = allowed.argmax(1), dataset.data.starts, allowed * 1.0
    later = np.delete(np.arange(len(path)), starts)
    cells, shape = path[later - 1] * k + path[later], [k, k]
    if structure.transition.varies:
        matrix = later if dataset.transition_rows is None else dataset.transition_rows[later]
        cells, shape = cells + matrix.astype(np.int64) * k * k, [dataset.n_matrices, k, k]
    moves = np.bincount(cells, minlength=math.prod(shape)).reshape(shape) * 1.0
    return [weights[starts] if structure.initial.varies else weights[starts].sum(0), moves, weights]
