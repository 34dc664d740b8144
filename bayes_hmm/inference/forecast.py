"""Predict the steps after the end of each sequence."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_hmm.data import Sequences, read
from bayes_hmm.inference import simulation
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.engine import Engine
from bayes_hmm.parameters.parameter import Inputs
from bayes_hmm.parameters.regression import LAGS
from bayes_hmm.programs import Arrays


@dataclass(frozen=True, eq=False)
class Forecast:
    """The predictive distribution of the next steps. Row 0 is one step ahead.

    Attributes
    ----------
    state_probabilities : (steps, K)
    mean : (steps,) or (steps, D)
        The expected observation; for symbols, the probability of each. NaN for angles.
    draws : (draws, steps) or (draws, steps, D)
        Simulated futures, each a whole path.
    states : (draws, steps)
        The states behind `draws`.
    """

    state_probabilities: Any
    mean: Any
    draws: np.ndarray
    states: np.ndarray

    def interval(self, probability: float = 0.89) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper ends of the central interval of `draws` at each step."""
        if not 0 < probability < 1:
            raise ValueError(f"probability must be between 0 and 1, not {probability}")
        draws = self.draws
        if draws.dtype == object and draws.ndim == 3:  # Labels among numbers get NaN.
            draws = pd.to_numeric(draws.ravel(), errors="coerce").reshape(draws.shape)
        if draws.dtype.kind not in "biuf":
            raise TypeError("Labels have no intervals; `mean` holds the probability of each")
        tail = (1 - probability) / 2
        low, high = np.quantile(draws * 1, [tail, 1 - tail], axis=0, method="inverted_cdf")
        return low, high


def forecast(
    engine_for: Callable[[int], Engine],
    n_models: int,
    steps: int,
    draws: int,
    rng: np.random.Generator,
    future_covariates: Any,
    future_times: Any,
) -> Any:
    """Average over several models, sharing the draws among them."""
    for name, count in [("steps", steps), ("draws", draws)]:
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"{name} must be a whole number, at least 1, not {count!r}")
    dataset = engine_for(0).dataset
    data, structure = dataset.data, dataset.structure
    future = _future(dataset, steps, future_covariates, future_times)
    n, k, ends = len(data.starts), structure.k, data.starts + data.lengths - 1
    history = None
    if structure.lags:
        last = dataset.per_step()[ends].reshape(n, -1)
        history = np.column_stack([last, dataset.inputs.steps[LAGS][ends, : -last.shape[1]]])
        if np.isnan(history).any():
            raise ValueError("The last observation is missing, but the forecast regresses on it")

    each = -(-draws // n_models)
    ahead = np.arange(future.n_steps) % (steps + 1) > 0
    tiled = np.tile(np.flatnonzero(ahead), each)
    paths = _tiled(future, tiled, steps)
    histories = None if history is None else np.tile(history, (each, 1))
    laws, means, observations, states = 0.0, 0.0, [], []
    for engine in map(engine_for, range(n_models)):
        values = engine.values
        chain = simulation.chain_of(future, values)
        law = engine.rows("filtered")[1][ends]
        by_step = np.empty((n, steps, k))
        for step in range(steps):
            rows = future.data.starts + step + 1
            by_step[:, step] = law = (law[:, None] @ chain.into(rows))[:, 0]
        rows = None if chain.rows is None else chain.rows[tiled]
        onwards = simulation.Chain(np.tile(by_step[:, 0], (each, 1)), chain.moves, rows)
        states.append(simulation.draw_states(onwards, paths.data.starts, len(tiled), rng))
        observations.append(simulation.draw_observations(paths, values, states[-1], rng, histories))
        laws = laws + by_step / n_models
        means = (
            means
            + _mean(paths, values, by_step, observations[-1], states[-1], histories) / n_models
        )

    kept = np.linspace(0, each * n_models - 1, draws).astype(int)
    drawn = np.concatenate(observations)
    if np.isnan(means).all() and not hasattr(structure.emission, "kappa") and drawn.ndim == 1:
        means = drawn.reshape(-1, n, steps).mean(0)  # PyMC knows no formula for this family.
    drawn = np.asarray(structure.emission.decode(drawn))
    drawn = drawn.reshape(-1, n, steps, *drawn.shape[1:])[kept]
    labels = structure.states.decode(np.concatenate(states).reshape(-1, n, steps)[kept])
    results = []
    for i in range(n):
        law, mean = laws[i], means[i]  # type: ignore[index]
        if data.index:
            index = pd.RangeIndex(1, steps + 1, name="steps_ahead")
            law = pd.DataFrame(law, index, structure.states.listed())
            if mean.ndim == 1:
                mean = pd.Series(mean, index, name="mean")
            else:
                family = structure.emission
                mean = pd.DataFrame(
                    mean, index, family.column_names() if family.ndim else family.symbols
                )
        results.append(Forecast(law, mean, drawn[:, i], labels[:, i]))
    if data.names is not None:
        return dict(zip(data.names, results, strict=True))
    return results[0] if data.container == "one" and n == 1 else results


def _future(dataset: Dataset, steps: int, covariates: Any, times: Any) -> Dataset:
    """Each sequence's last step, which the next gap is measured from, and the steps to come."""
    data, structure = dataset.data, dataset.structure
    n, ends = len(data.starts), data.starts + data.lengths - 1
    shape = (
        [simulation.blank(steps)] * n
        if isinstance(covariates, list) or (n > 1 and isinstance(times, list) and np.ndim(times[0]))
        else simulation.blank(n * steps)
    )
    needs = [
        x.formula.columns
        for x in (structure.transition, *structure.parameters.values())
        if hasattr(x, "formula")
    ]
    if covariates is None and any(needs):
        raise ValueError(
            f"This model needs future_covariates=, with {steps} rows for each sequence"
        )
    if times is None and dataset.transition_rows is not None:
        raise ValueError(f"This model needs future_times=, with {steps} times for each sequence")
    coming = read(shape, 0, covariates=covariates, times=times)
    order = np.insert(n + np.arange(n * steps).reshape(n, steps), 0, np.arange(n), axis=1).ravel()
    joined = Sequences(
        coming.raw._replace(values=simulation.blank(len(order))),
        (steps + 1) * np.arange(n),
        names=data.names,
    )
    if data.covariates is not None:
        last = data.covariates.iloc[ends]
        later = (
            last.iloc[np.repeat(np.arange(n), steps)] if covariates is None else coming.covariates
        )
        joined.covariates = pd.concat([last, later]).iloc[order].reset_index(drop=True)
    if data.times is not None and coming.times is not None:
        joined.times = np.concatenate([data.times[ends], coming.times])[order]
    future = simulation.unobserved(structure, joined, new_groups=dataset.inputs.allow_new_groups)
    if future.inputs.new_groups.keys() - dataset.inputs.new_groups.keys() or any(
        n > dataset.inputs.new_groups[name] for name, n in future.inputs.new_groups.items()
    ):
        raise ValueError("future_covariates has a group that is neither in the model nor in y")
    return future


def _tiled(future: Dataset, rows: np.ndarray, steps: int) -> Dataset:
    """The coming steps, once for each simulated path."""
    paths = copy.copy(future)
    paths.data = Sequences(
        future.data.raw._replace(values=simulation.blank(len(rows))), np.arange(0, len(rows), steps)
    )
    paths.inputs = Inputs({name: x[rows] for name, x in future.inputs.steps.items()})
    return paths


def _mean(
    paths: Dataset,
    values: Arrays,
    laws: np.ndarray,
    drawn: np.ndarray,
    states: np.ndarray,
    history: np.ndarray | None,
) -> np.ndarray:
    """Weight each state's mean by its probability: exact, unless the mean depends on draws."""
    structure, (n, steps, k) = paths.structure, laws.shape
    weights = laws.reshape(n * steps, k)
    inputs = Inputs({name: x[: n * steps] for name, x in paths.inputs.steps.items()})
    if history is not None:
        width = history.shape[1] // structure.lags
        series = np.concatenate(
            [
                history.reshape(len(history), -1, width)[:, ::-1],
                drawn.reshape(len(history), steps, width),
            ],
            axis=1,
        )
        lagged = [series[:, structure.lags - lag : -lag] for lag in range(1, structure.lags + 1)]
        inputs = Inputs(
            paths.inputs.steps | {LAGS: np.concatenate(lagged, axis=2).reshape(len(states), -1)}
        )
        weights = np.eye(k)[states].reshape(-1, n, steps, k)
        weights[:, :, 0] = laws[:, 0]
        weights = weights.reshape(-1, k)
    try:
        means = structure.emission.mean(structure.emission_arrays(values, inputs))
    except NotImplementedError:
        return np.full((n, steps, *drawn.shape[1:]), np.nan)
    expected = np.einsum(
        "tk,tk...->t...", weights, np.broadcast_to(means, (len(weights), *means.shape[1:]))
    )
    return expected.reshape(-1, n, steps, *expected.shape[1:]).mean(0)
