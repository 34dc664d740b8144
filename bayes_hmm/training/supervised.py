"""Estimates from sequences whose states are all known."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayes_hmm.data import read
from bayes_hmm.data.values import distinct
from bayes_hmm.emissions import Family
from bayes_hmm.hmm import HMM
from bayes_hmm.inference.engine import form_of
from bayes_hmm.structure import ALLOWED
from bayes_hmm.training.baum_welch import training_data
from bayes_hmm.training.result import warn, warn_about
from bayes_hmm.training.run import Run
from bayes_hmm.training.steps import Counts, Trainer


def supervised(
    y: Any,
    states: Any,
    emission: Family,
    *,
    pseudocount: float = 0.0,
    state_names: Sequence | None = None,
    n_states: int | None = None,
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
    initial, transition : optional
        As for `baum_welch`.
    random_seed : int, optional
        Only a `Mixture` needs one, to start its components.
    **data
        ``lengths``, ``groups``, ``covariates`` and ``times``, as for `HMM`.
    """
    if not 0 <= pseudocount < np.inf:
        raise ValueError(f"pseudocount must be zero or positive, not {pseudocount}")
    if state_names is None and n_states is None:
        raw = read(y, getattr(emission, "ndim", 0), known_states=states).known_states
        declared = getattr(getattr(states, "dtype", None), "categories", None)
        found = distinct(raw) if declared is None else tuple(declared)  # type: ignore[arg-type]
        numbered = all(type(x) is int for x in found) and found == tuple(range(len(found)))
        state_names, n_states = (None, len(found)) if numbered else (found, None)
    data = {**data, "known_states": states}
    dataset = training_data(
        y, emission, initial, transition, data, n_states=n_states, states=state_names
    )
    structure, trainer = dataset.structure, Trainer(dataset, pseudocount=pseudocount)
    allowed = dataset.inputs.steps.pop(ALLOWED)
    for step in np.flatnonzero(allowed.sum(1) > 1)[:1]:
        raise ValueError(
            f"The state at {dataset.data.locate(step)} is missing. For partly labelled sequences, "
            "use bh.baum_welch(..., known_states=...)"
        )
    counts = _counts(trainer, allowed)
    k = structure.k
    values = trainer.from_weights(
        np.full(k, 1 / k), np.full((k, k), 1 / k), counts[2], np.random.default_rng(random_seed)
    )
    # One M-step is the answer, unless a mixture's components are still hidden.
    for _ in range(1000):
        before, values = values, trainer.maximise(values, counts, 1000)
        if not any("weights" in name for name in values) or all(
            np.allclose(x, before[name], rtol=1e-7, atol=0) for name, x in values.items()
        ):
            break
    dataset.inputs.steps[ALLOWED] = allowed
    if (engine := trainer.engine(values)).log_likelihood() == -np.inf:
        raise engine.impossible()
    warn_about(trainer, Run(values, visits=counts[2].sum(0)))
    if counts[1].ndim == 2 and not pseudocount and dataset.n_steps > len(dataset.data.starts):
        for state in np.flatnonzero((counts[1].sum(1) == 0) & counts[2].any(0))[:1]:
            warn(
                f"State {structure.states.listed()[state]!r} is never followed by another step, so its transitions are uniform."
            )
    return HMM(*structure.export(values), structure.states.names)


def _counts(trainer: Trainer, allowed: np.ndarray) -> Counts:
    dataset, form, k = trainer.dataset, form_of(trainer.dataset), trainer.structure.k
    path, starts, weights = allowed.argmax(1), dataset.data.starts, allowed * 1.0
    later = np.delete(np.arange(len(path)), starts)
    rows = {"kk": 0 * later, "tkk": later}.get(form.transition)
    rows = dataset.transition_rows[later].astype(np.int64) if rows is None else rows  # type: ignore[index]
    n_rows = {"kk": 1, "tkk": len(path)}.get(form.transition) or len(
        dataset.inputs.tables["transition:gaps"]
    )
    moves = (
        np.bincount((rows * k + path[later - 1]) * k + path[later], minlength=n_rows * k * k) * 1.0
    )
    first = weights[starts]
    return [
        first.sum(0) if form.initial == "k" else first,
        moves.reshape((k, k) if form.transition == "kk" else (-1, k, k)),
        weights,
    ]
