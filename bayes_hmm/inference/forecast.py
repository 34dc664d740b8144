"""Predict the steps after the end of each sequence."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_hmm.arguments import check_count
from bayes_hmm.data import Raw, Sequences, read
from bayes_hmm.inference import simulation
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.engine import Engine
from bayes_hmm.parameters.domains import Angle
from bayes_hmm.parameters.parameter import Inputs, Parameter
from bayes_hmm.parameters.regression import LAGS, Linear
from bayes_hmm.programs import Arrays
from bayes_hmm.structure import Structure


@dataclass(frozen=True, eq=False)
class Forecast:
    """The predictive distribution of the next steps. Row 0 is one step ahead.

    Attributes
    ----------
    state_probabilities : (steps, K)
    mean : (steps,) or (steps, D)
        The expected observation; for symbols, the probability of each; for angles, the circular
        mean of `draws`.
    draws : (draws, steps) or (draws, steps, D)
        Simulated futures, each a whole path. Angles lie within half a turn of their mean, so that
        intervals make sense.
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
    check_count("steps", steps)
    check_count("draws", draws)
    dataset = engine_for(0).dataset
    data, structure = dataset.data, dataset.structure
    future = _future(dataset, steps, future_covariates, future_times)
    n, each = len(data.starts), math.ceil(draws / n_models)
    coming = np.delete(np.arange(future.n_steps), future.data.starts)
    tiled = np.tile(coming, each)
    paths = _tiled(future, tiled, steps)
    histories = np.tile(_history(dataset), (each, 1)) if structure.lags else None

    laws, means, observations, states = [], [], [], []
    for engine in map(engine_for, range(n_models)):
        chain = simulation.chain_of(future, engine.values)
        law = _state_laws(engine, chain, future.data.starts, steps)
        rows = None if chain.rows is None else chain.rows[tiled]
        onwards = simulation.Chain(np.tile(law[:, 0], (each, 1)), chain.moves, rows)
        path = simulation.draw_states(onwards, paths.data.starts, len(tiled), rng)
        drawn = simulation.draw_observations(paths, engine.values, path, rng, histories)
        laws.append(law)
        means.append(_mean(paths, engine.values, law, drawn, path, histories))
        observations.append(drawn)
        states.append(path)

    kept = np.linspace(0, each * n_models - 1, draws).astype(int)
    drawn = np.asarray(structure.emission.decode(np.concatenate(observations)))
    drawn = drawn.reshape(-1, n, steps, *drawn.shape[1:])[kept]
    labels = structure.states.decode(np.concatenate(states).reshape(-1, n, steps)[kept])
    results = []
    for i, (law, mean) in enumerate(zip(np.mean(laws, 0), np.mean(means, 0), strict=True)):
        for at in structure.emission.angles():
            angles = drawn[:, i][..., *at].astype(np.float64)
            mean[..., *at] = centre = np.angle(np.exp(1j * angles).mean(0))
            drawn[:, i][..., *at] = centre + Angle.wrapped(angles - centre)
        if data.index:
            law, mean = _labelled(structure, law, mean)
        results.append(Forecast(law, mean, drawn[:, i], labels[:, i]))
    if data.names is not None:
        return dict(zip(data.names, results, strict=True))
    return results[0] if data.container == "one" and n == 1 else results


def _history(dataset: Dataset) -> np.ndarray:
    """The lag terms of the step after each sequence's last."""
    ends = dataset.data.ends
    last = dataset.per_step()[ends].reshape(len(ends), -1)
    if np.isnan(last).any():
        raise ValueError("The last observation is missing, but the forecast regresses on it")
    return np.column_stack([last, dataset.inputs.steps[LAGS][ends, : -last.shape[1]]])


def _state_laws(
    engine: Engine, chain: simulation.Chain, starts: np.ndarray, steps: int
) -> np.ndarray:
    """``(sequences, steps, K)``: the filter's last row, moved on a step at a time."""
    laws = [engine.rows("filtered")[1][engine.dataset.data.ends]]
    for step in range(1, steps + 1):
        laws.append((laws[-1][:, None] @ chain.into(starts + step))[:, 0])
    return np.stack(laws[1:], axis=1)


def _labelled(structure: Structure, law: np.ndarray, mean: np.ndarray) -> tuple[Any, Any]:
    index, family = pd.RangeIndex(1, len(law) + 1, name="steps_ahead"), structure.emission
    probabilities = pd.DataFrame(law, index, structure.states.listed())
    if mean.ndim == 1:
        return probabilities, pd.Series(mean, index, name="mean")
    columns = family.column_names() if family.ndim else list(family.symbols)
    return probabilities, pd.DataFrame(mean, index, columns)


def _future(dataset: Dataset, steps: int, covariates: Any, times: Any) -> Dataset:
    """Each sequence's last step, which the next gap is measured from, and the steps to come."""
    data, structure, n = dataset.data, dataset.structure, len(dataset.data.starts)
    per_step = (structure.transition, *structure.parameters.values())
    if covariates is None and any(_changes(x) for x in per_step):
        raise ValueError(
            f"This model needs future_covariates=, with {steps} rows for each sequence"
        )
    if times is None and dataset.transition_rows is not None:
        raise ValueError(f"This model needs future_times=, with {steps} times for each sequence")
    try:
        coming = read([simulation.blank(steps)] * n, 0, covariates=covariates, times=times)
    except ValueError as error:
        raise ValueError(
            f"With steps={steps}, future_covariates and future_times need that many rows for "
            f"each of {n} sequence(s): {error}"
        ) from None
    coming = coming.take(_by_group(data, coming, steps), coming.starts)

    order = np.column_stack([np.arange(n), n + np.arange(n * steps).reshape(n, steps)]).ravel()
    joined = Sequences(
        Raw(simulation.blank(len(order))), (steps + 1) * np.arange(n), names=data.names
    )
    if data.covariates is not None:
        last = data.covariates.iloc[data.ends]
        later = last.iloc[np.arange(n).repeat(steps)] if covariates is None else coming.covariates
        joined.covariates = pd.concat([last, later]).iloc[order].reset_index(drop=True)
    if (both := data.take(data.ends, np.arange(n)).followed_by(coming)) is not None:
        joined.times, joined.zoned = both[order], data.zoned
    future = simulation.unobserved(structure, joined, new_groups=dataset.inputs.allow_new_groups)
    for name, count in future.inputs.new_groups.items():
        if count > dataset.inputs.new_groups.get(name, 0):
            raise ValueError("future_covariates has a group that is neither in the model nor in y")
    return future


def _changes(parameter: Parameter) -> bool:
    """Whether it reads more than which individual a sequence belongs to."""
    if not isinstance(parameter, Linear):
        return False
    return bool(set(parameter.formula.columns) - {x.factor for x in parameter.formula.groups})


def _by_group(data: Sequences, coming: Sequences, steps: int) -> np.ndarray:
    """The coming rows, sequence by sequence. They say whose they are if they have that column."""
    if data.names is None or data.covariates is None or coming.covariates is None:
        return np.arange(coming.n_steps)
    for column in data.covariates.columns.intersection(coming.covariates.columns):
        if data.covariates[column].iloc[data.ends].tolist() == data.names.tolist():
            owners = data.names.get_indexer(coming.covariates[column])
            if (owners < 0).any() or (np.bincount(owners) != steps).any():
                raise ValueError(f"future_covariates must have {steps} rows for each {column!r}")
            return owners.argsort(kind="stable")
    return np.arange(coming.n_steps)


def _tiled(future: Dataset, rows: np.ndarray, steps: int) -> Dataset:
    """The coming steps, once for each simulated path."""
    paths = copy.copy(future)
    paths.data = Sequences(Raw(simulation.blank(len(rows))), np.arange(0, len(rows), steps))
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
    except NotImplementedError:  # PyMC knows no formula for this family.
        return drawn.reshape(-1, n, steps, *drawn.shape[1:]).mean(0)
    expected = np.einsum(
        "tk,tk...->t...", weights, np.broadcast_to(means, (len(weights), *means.shape[1:]))
    )
    return expected.reshape(-1, n, steps, *expected.shape[1:]).mean(0)
