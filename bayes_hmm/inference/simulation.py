"""Draw states and observations, from the start of a sequence or onwards from a known law."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import xlogy

from bayes_hmm.core.ops import Form, WalkBack
from bayes_hmm.data import Sequences, read
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.engine import CACHED, gumbel
from bayes_hmm.parameters.parameter import Inputs
from bayes_hmm.parameters.regression import LAGS
from bayes_hmm.programs import Arrays
from bayes_hmm.structure import Structure, located


class Chain(NamedTuple):
    """The law of the states over some steps."""

    initial: np.ndarray  # (K,) or (sequences, K)
    moves: np.ndarray  # (K, K), or a table of them
    rows: np.ndarray | None  # The table's row that leads into each step.

    def into(self, step: int | np.ndarray) -> np.ndarray:
        return self.moves if self.rows is None else self.moves[self.rows[step]]


def unobserved(structure: Structure, data: Sequences, *, new_groups: bool = False) -> Dataset:
    """Steps with covariates and times, but no observations."""
    return Dataset(structure, data, new_groups=new_groups, encoded=(np.empty(0), None, None))


def blank(n_steps: int) -> np.ndarray:
    """Gaps that take no memory."""
    return np.ndarray((n_steps,), np.float64, np.array(np.nan), strides=(0,))


def chain_of(dataset: Dataset, values: Arrays) -> Chain:
    structure = dataset.structure
    initial, moves = (
        structure.array(x, values, dataset.inputs)
        for x in (structure.initial, structure.transition)
    )
    rows = dataset.transition_rows
    return Chain(
        initial, moves, np.arange(len(moves)) if rows is None and moves.ndim == 3 else rows
    )


def draw_states(
    chain: Chain, starts: np.ndarray, n_steps: int, rng: np.random.Generator
) -> np.ndarray:
    """The walk back, run over reversed time and with no data, is a draw from the chain."""
    k = chain.moves.shape[-1]
    if n_steps <= (part := CACHED // k):
        return _draw_block(chain, starts, n_steps, rng)
    states = np.empty(n_steps, np.int64)
    for start in range(0, n_steps, part):
        stop = min(start + part, n_steps)
        chosen = slice(*starts.searchsorted([start, stop]))
        firsts = starts[chosen] - start
        laws = np.broadcast_to(chain.initial, (len(starts), k))[chosen]
        if not len(firsts) or firsts[0]:  # The block begins inside a sequence.
            firsts = np.append(0, firsts)
            laws = np.vstack([chain.into(start)[states[start - 1]], laws])
        block = Chain(laws, chain.moves, None if chain.rows is None else chain.rows[start:stop])
        states[start:stop] = _draw_block(block, firsts, stop - start, rng)
    return states


def _draw_block(
    chain: Chain, starts: np.ndarray, n_steps: int, rng: np.random.Generator
) -> np.ndarray:
    k = chain.moves.shape[-1]
    scores, zeros = gumbel(rng, (n_steps, k)), np.zeros(k)
    first = xlogy(1.0, chain.initial)  # A log that takes zero quietly.
    if first.ndim == 2:
        scores[::-1][starts] += first
        first = zeros
    # Only the ends of the reversed sequences matter to the walk, and they are these starts.
    arrays = [zeros, chain.moves.mT, scores, n_steps - starts, zeros, first]
    if chain.rows is not None:
        arrays.append(np.roll(chain.rows[::-1], 1))
    return _walk(k, chain.rows is not None)(*arrays)[0][::-1].copy()


@cache
def _walk(k: int, varies: bool) -> Callable[..., list[np.ndarray]]:
    return WalkBack(Form("k", "akk" if varies else "kk")).kernel(k).call


def draw_observations(
    dataset: Dataset,
    values: Arrays,
    states: np.ndarray,
    rng: np.random.Generator,
    history: np.ndarray | None = None,
) -> np.ndarray:
    """Draw given `states`, feeding back any lags from `history`, (sequences, lag terms), on."""
    structure, inputs = dataset.structure, dataset.inputs
    family, given = structure.emission, dataset.per_step() if dataset.has_observations else None

    def draw(inputs: Inputs, rows: Any) -> np.ndarray:
        arguments = structure.emission_arrays(values, inputs), states[rows], rng
        return family.draw(*arguments) if given is None else family.redraw(*arguments, given[rows])

    if not structure.lags:
        return draw(inputs, slice(None))
    starts, lengths = dataset.data.starts, dataset.data.lengths
    lagged = np.array(history, np.float64)
    width, visited, draws = lagged.shape[1] // structure.lags, [], []
    for step in range(lengths.max()):
        alive = np.flatnonzero(lengths > step)
        rows = starts[alive] + step
        now = Inputs({name: x[rows] for name, x in inputs.steps.items()} | {LAGS: lagged[alive]})
        drawn = draw(now, rows)
        visited.append(rows)
        draws.append(drawn)
        lagged[alive] = np.column_stack([drawn, lagged[alive, :-width]])
    return np.concatenate(draws)[np.concatenate(visited).argsort()]


def simulate(
    dataset: Dataset, values: Arrays, rng: np.random.Generator, history: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """New observations and states for the steps of a data set."""
    starts = dataset.data.starts
    if history is None and LAGS in dataset.inputs.steps:
        history = dataset.inputs.steps[LAGS][starts]
    states = draw_states(chain_of(dataset, values), starts, dataset.n_steps, rng)
    return draw_observations(dataset, values, states, rng, history), states


def with_gaps(y: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    return np.where(gaps.reshape(-1, *[1] * (y.ndim - 1)), np.nan, y)


def decoded(structure: Structure, y: np.ndarray, states: np.ndarray) -> Any:
    """Draws as users would pass them, and missing in a terminal state."""
    observations = structure.emission.decode(y)
    if not structure.mortal:
        return observations
    ended = structure.terminal[states]
    if isinstance(observations, pd.DataFrame):
        return observations.mask(np.broadcast_to(ended[:, None], observations.shape))
    if observations.dtype.kind in "biuf":
        return with_gaps(observations, ended)
    return np.where(ended, np.array(None), observations)


def replicate(dataset: Dataset, values: Arrays, rng: np.random.Generator) -> np.ndarray:
    """New observations, as numbers. None is drawn in a terminal state or without covariates."""
    y, states = simulate(dataset, values, rng)
    return (
        with_gaps(y, dataset.structure.terminal[states] | _undefined(dataset))
        if has_holes(dataset)
        else y
    )


def has_holes(dataset: Dataset) -> bool:
    """Whether replicates may have gaps."""
    return dataset.structure.mortal or bool(np.any(_undefined(dataset)))


def _undefined(dataset: Dataset) -> np.ndarray:
    filled = dataset.inputs.filled
    return np.logical_or.reduce([filled[x] for x in dataset.structure.slots if x in filled])


def as_history(structure: Structure, history: Any, n_sequences: int = 1) -> np.ndarray | None:
    """The lag terms that follow these observations, for each sequence; zeros if there are none."""
    family, lags = structure.emission, structure.lags
    if history is None:
        width = len(family.column_names()) if lags and family.ndim else 1
        return np.zeros((n_sequences, lags * width)) if lags else None
    if not lags:
        raise ValueError("history= is for an autoregression, but this model has no lags")
    data = read(history, family.ndim)
    if len(data.starts) not in (1, n_sequences):
        raise ValueError(f"history has {len(data.starts)} sequences, but {n_sequences} are sampled")
    numbers = np.asarray(located(family.numbers, data), np.float64)
    recent = numbers[(data.ends[:, None] - np.arange(lags)).clip(0)].reshape(len(data.starts), -1)
    if data.lengths.min() < lags or np.isnan(recent).any():
        raise ValueError(f"The last {lags} observations are needed in history, with none missing")
    return np.broadcast_to(recent, (n_sequences, recent.shape[1]))
