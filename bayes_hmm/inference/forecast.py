"""Predict the steps after the end of each sequence."""

import copy
import math
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_hmm.arguments import check_count, check_probability
from bayes_hmm.data import Raw, Sequences
from bayes_hmm.inference import simulation
from bayes_hmm.inference.dataset import Dataset, Piece
from bayes_hmm.inference.engine import Engine
from bayes_hmm.inference.future import future_steps
from bayes_hmm.parameters.domains import Angle
from bayes_hmm.parameters.parameter import Inputs
from bayes_hmm.parameters.regression import LAGS
from bayes_hmm.programs import Arrays
from bayes_hmm.structure import Structure

_BLOCK = 4_000_000  # Simulated numbers that are held at once, unless one sequence has more.
MOST_DRAWN = 1_000_000_000  # For one sequence: 8 GB.


class Forecast:
    """The predictive distribution of the next steps. Row 0 is one step ahead.

    Attributes
    ----------
    state_probabilities : (steps, K)
    mean : (steps,) or (steps, D)
        The expected observation; for symbols, the probability of each; for angles, the circular
        mean of `draws`. Like `interval`, it is given that no terminal state has been reached.
    draws : (draws, steps) or (draws, steps, D)
        Simulated futures, each a whole path. Angles lie within half a turn of their mean, so that
        intervals make sense.
    states : (draws, steps)
        The states behind `draws`.
    """

    def __init__(
        self, state_probabilities: Any, mean: Any, futures: Callable[[], Any] | list[np.ndarray]
    ) -> None:
        self.state_probabilities, self.mean, self._futures = state_probabilities, mean, futures

    def _drawn(self) -> list[np.ndarray]:
        return self._futures() if callable(self._futures) else self._futures

    def __reduce__(self) -> tuple:
        return Forecast, (self.state_probabilities, self.mean, self._drawn())

    def __repr__(self) -> str:
        return f"Forecast(\n{self.state_probabilities=}\n{self.mean=}\n)".replace("self.", "")

    @property
    def draws(self) -> np.ndarray:
        return self._drawn()[0]

    @property
    def states(self) -> np.ndarray:
        return self._drawn()[1]

    def interval(self, probability: float = 0.89) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper ends of the central interval of `draws` at each step."""
        check_probability("probability", probability)
        draws = self.draws
        if draws.dtype == object and draws.ndim == 3:  # Labels among numbers get NaN.
            draws = pd.to_numeric(draws.ravel(), errors="coerce").reshape(draws.shape)
        if draws.dtype.kind not in "biuf":
            raise TypeError("Labels have no intervals; `mean` holds the probability of each")
        tail = (1 - probability) / 2
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # All NaN.
            low, high = np.nanquantile(draws * 1, [tail, 1 - tail], axis=0, method="inverted_cdf")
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
    if (size := steps * draws * dataset.y[0].size) > MOST_DRAWN:
        raise ValueError(
            f"{draws:,} draws of {steps:,} steps are more than {MOST_DRAWN:,} numbers, the limit. "
            "Lower draws= or steps="
        )
    future = future_steps(dataset, steps, future_covariates, future_times)
    models = [
        (x.values, x.rows("filtered")[1][data.ends]) for x in map(engine_for, range(n_models))
    ]
    history = _history(dataset) if structure.lags else None
    n, width = len(data.starts), max(1, _BLOCK // size)

    # The futures of many sequences would not fit in memory, so each is drawn when it is read.
    blocks = [
        _Block(future, slice(first, min(first + width, n)), models, history, draws, seed)
        for first, seed in zip(range(0, n, width), rng.integers(2**63, size=n), strict=False)
    ]
    simulated = lru_cache(maxsize=2)(_Block.simulated)

    def futures(block: _Block, i: int) -> list[np.ndarray]:
        return [x[:, i].copy() for x in simulated(block)[:2]]

    results = []
    for block in blocks:
        laws, means = block.expected()
        means = simulated(block).mean if means is None else means
        for i, (law, mean) in enumerate(zip(laws, means, strict=True)):
            law, mean = _labelled(structure, law, mean) if data.index else (law, mean)
            own = futures(block, i) if len(blocks) == 1 else partial(futures, block, i)
            results.append(Forecast(law, mean, own))
    if data.names is not None:
        return dict(zip(data.names, results, strict=True))
    return results[0] if data.container == "one" and n == 1 else results


class _Simulated(NamedTuple):
    observations: np.ndarray  # (draws, sequences, steps, ...)
    states: np.ndarray
    mean: np.ndarray  # (sequences, steps, ...)


class _Block:
    """The futures of a few sequences. `models` holds each one's numbers and last filtered laws."""

    def __init__(
        self,
        future: Dataset,
        sequences: slice,
        models: list[tuple[Arrays, np.ndarray]],
        history: np.ndarray | None,
        draws: int,
        seed: int,
    ) -> None:
        self.structure, self.draws, self.seed = future.structure, draws, seed
        self.models, self.sequences = models, sequences
        self.history = None if history is None else history[sequences]
        self.n, self.steps = sequences.stop - sequences.start, int(future.data.lengths[0]) - 1
        self.starts = (self.steps + 1) * np.arange(self.n)
        rows = slice(*(x * (self.steps + 1) for x in (sequences.start, sequences.stop)))
        self.future = copy.copy(future)
        self.future.inputs = future.inputs_of(Piece(rows.start, rows.stop, sequences, self.starts))
        if future.transition_rows is not None:
            self.future.transition_rows = future.transition_rows[rows]
        self.coming = np.delete(np.arange(rows.stop - rows.start), self.starts)

    def _paths(self, rows: np.ndarray) -> Dataset:
        """The coming steps, once for each simulated path."""
        paths = copy.copy(self.future)
        paths.data = Sequences(
            Raw(simulation.blank(len(rows))), np.arange(0, len(rows), self.steps)
        )
        paths.inputs = Inputs({name: x[rows] for name, x in self.future.inputs.steps.items()})
        return paths

    def _laws(self, chain: simulation.Chain, last: np.ndarray, steps: int) -> np.ndarray:
        """``(sequences, steps, K)``: the filter's last row, moved on a step at a time."""
        laws = [last[self.sequences]]
        for step in range(1, steps + 1):
            laws.append((laws[-1][:, None] @ chain.into(self.starts + step))[:, 0])
        return np.stack(laws[1:], axis=1)

    def expected(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The laws of the states, and the means unless only simulation gives those."""
        structure, inputs = self.structure, self._paths(self.coming).inputs
        laws, mean = np.zeros(()), _Mean(structure, (self.n, self.steps))
        exact = not structure.lags and not structure.emission.angles()
        for values, last in self.models:
            law = self._laws(simulation.chain_of(self.future, values), last, self.steps)
            laws = laws + law / len(self.models)
            exact = exact and mean.add_states(values, inputs, law)
        return laws, mean.value if exact else None

    def simulated(self) -> _Simulated:
        structure, shape = self.structure, (self.n, self.steps)
        rng, each = np.random.default_rng(self.seed), math.ceil(self.draws / len(self.models))
        tiled, mean = np.tile(self.coming, each), _Mean(structure, shape)
        paths = self._paths(tiled)
        history = None if self.history is None else np.tile(self.history, (each, 1))
        observations, states = [], []
        for values, last in self.models:
            chain = simulation.chain_of(self.future, values)
            law = self._laws(chain, last, self.steps if history is None else 1)
            rows = None if chain.rows is None else chain.rows[tiled]
            onwards = simulation.Chain(np.tile(law[:, 0], (each, 1)), chain.moves, rows)
            path = simulation.draw_states(onwards, paths.data.starts, len(tiled), rng)
            drawn = simulation.draw_observations(paths, values, path, rng, history)
            if history is None:
                inputs = Inputs({x: y[: len(self.coming)] for x, y in paths.inputs.steps.items()})
            else:  # The mean depends on the draws, but is still exact one step ahead.
                inputs = Inputs(
                    paths.inputs.steps | {LAGS: _lagged(history, drawn, structure.lags)}
                )
                first, law = law[:, 0], np.eye(structure.k)[path].reshape(each, *shape, -1)
                law[:, :, 0] = first
            if not mean.add_states(values, inputs, law):
                mean.add(drawn[:, None], ~structure.terminal[path, None])
            observations.append(drawn)
            states.append(path)
        return self._reported(np.concatenate(observations), np.concatenate(states), mean.value)

    def _reported(self, y: np.ndarray, states: np.ndarray, mean: np.ndarray) -> _Simulated:
        structure, shape = self.structure, (-1, self.n, self.steps)
        kept = np.linspace(0, len(y) // len(self.coming) - 1, self.draws).astype(int)
        drawn = np.asarray(simulation.decoded(structure, y, states))
        drawn = drawn.reshape(*shape, *drawn.shape[1:])[kept]
        for column in structure.emission.angles():
            at: Any = (..., *column)
            angles = drawn[at].astype(np.float64)
            mean[at] = centre = np.angle(np.nansum(np.exp(1j * angles), 0))
            drawn[at] = centre + Angle.wrapped(angles - centre)
        return _Simulated(drawn, structure.states.decode(states.reshape(shape)[kept]), mean)


class _Mean:
    """The mean observation at each coming step, over the states that emit."""

    def __init__(self, structure: Structure, shape: tuple[int, int]) -> None:
        self.structure, self.shape = structure, shape
        self.total, self.weight = np.zeros(()), np.zeros(())

    def add(self, values: np.ndarray, weights: np.ndarray) -> None:
        """Weigh `values`, (rows or 1, alternatives, ...). The rows may repeat the steps."""
        values = np.broadcast_to(values, (len(weights), *values.shape[1:]))
        total = np.einsum("tk,tk...->t...", weights * 1.0, values)
        self.total = self.total + total.reshape(-1, *self.shape, *total.shape[1:]).sum(0)
        self.weight = self.weight + weights.sum(1).reshape(-1, *self.shape).sum(0)

    def add_states(self, values: Arrays, inputs: Inputs, laws: np.ndarray) -> bool:
        """Add each state's mean, and say whether PyMC knows a formula for it."""
        structure = self.structure
        try:
            means = structure.emission.mean(structure.emission_arrays(values, inputs))
        except NotImplementedError:
            return False
        emitting = ~structure.terminal
        self.add(means[:, emitting], laws.reshape(-1, structure.k)[:, emitting])
        return True

    @property
    def value(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # Nothing is left to observe.
            return (self.total.T / self.weight.T).T


def _history(dataset: Dataset) -> np.ndarray:
    """The lag terms of the step after each sequence's last."""
    structure, data = dataset.structure, dataset.data
    last = dataset.per_step()[data.ends].reshape(len(data.ends), -1)
    missing = np.isnan(last).any(1)
    if structure.mortal and data.known_states is not None:
        missing &= ~np.append(structure.terminal, False)[structure.state_codes(data)[data.ends]]
    if missing.any():
        raise ValueError(
            f"The last observation is missing at {data.locate(data.ends[missing.argmax()])}, but "
            "the forecast regresses on it"
        )
    earlier = dataset.inputs.steps[LAGS][data.ends, : -last.shape[1]]
    return np.column_stack([np.nan_to_num(last), earlier])


def _lagged(history: np.ndarray, drawn: np.ndarray, lags: int) -> np.ndarray:
    """The lag terms of each step of the simulated paths."""
    n, width = len(history), history.shape[1] // lags
    parts = history.reshape(n, lags, width)[:, ::-1], drawn.reshape(n, -1, width)
    series = np.concatenate(parts, axis=1)
    lagged = [series[:, lags - lag : -lag] for lag in range(1, lags + 1)]
    return np.concatenate(lagged, axis=2).reshape(len(drawn), -1)


def _labelled(structure: Structure, law: np.ndarray, mean: np.ndarray) -> tuple[Any, Any]:
    index, family = pd.RangeIndex(1, len(law) + 1, name="steps_ahead"), structure.emission
    probabilities = pd.DataFrame(law, index, structure.states.listed())
    if mean.ndim == 1:
        return probabilities, pd.Series(mean, index, name="mean")
    columns = family.column_names() if family.ndim else list(family.symbols)
    return probabilities, pd.DataFrame(mean, index, columns)
