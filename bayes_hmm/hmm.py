"""A hidden Markov model whose numbers are all known."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayes_hmm import renumbering
from bayes_hmm.arguments import check_count, generator
from bayes_hmm.data import Sequences, read
from bayes_hmm.data.containers import unpack
from bayes_hmm.data.reading import MAX_STEPS, aligned
from bayes_hmm.emissions import Family
from bayes_hmm.inference import long_run, scores, simulation
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.direct import Direct
from bayes_hmm.inference.engine import Engine
from bayes_hmm.inference.forecast import forecast
from bayes_hmm.inference.online import OnlineFilter
from bayes_hmm.inference.residuals import pseudo_residuals
from bayes_hmm.parameters.chains import stationary_law
from bayes_hmm.parameters.specs import frozen
from bayes_hmm.programs import Arrays
from bayes_hmm.structure import Structure

_STREAM_BLOCK = 1024


class HMM:
    """A hidden Markov model with known parameters. It is immutable and safe to share.

    Parameters
    ----------
    initial : (K,) array, "stationary" or Regression
        The law of the first state.
    transition : (K, K) array, Rates or Regression
        ``transition[i, j]`` is the probability of moving from state i to state j.
    emission : Family
        With numbers for every parameter, such as ``bh.Normal(mu=[0, 4], sigma=1)``.
    states : sequence, optional
        Names for the states, which results then use.
    terminal : list of states, optional
        States, such as death, that are never left, emit nothing and are always recognised: a step
        is in one only if `known_states` says so. The emission needs no numbers for them.

    Notes
    -----
    Every method that takes observations `y` also takes these keywords:

    lengths, groups
        Split one concatenation into sequences, by their lengths or by a label for each row.
    covariates, times
        One row for each step, for a `Regression` or `Rates`.
    known_states
        The state at each step, or None or NaN where it is not known.
    new_groups : bool
        Give groups that were not in the training data an effect of zero.
    backend : {"numba", "jax"}
    """

    __slots__ = ("_direct", "_structure", "_values", "emission", "initial", "transition")
    initial: Any
    transition: Any
    emission: Family
    _direct: Direct | None
    _structure: Structure
    _values: Arrays

    def __init__(
        self,
        initial: Any,
        transition: Any,
        emission: Family,
        states: Sequence | None = None,
        terminal: Sequence | None = None,
    ) -> None:
        structure = Structure(emission, initial, transition, states=states, terminal=terminal)
        _check_complete(structure, initial, transition)
        initial, transition, emission = structure.export(structure.known)
        for array in (initial, transition, *structure.known.values()):
            if isinstance(array, np.ndarray):
                array.flags.writeable = False
        varies = any(parameter.varies for parameter in structure.everything)
        direct = None if varies or structure.mortal else Direct(structure, structure.known)
        attributes = {"initial": initial, "transition": transition, "emission": emission}
        attributes |= {"_structure": structure, "_values": structure.known, "_direct": direct}
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("An HMM cannot be changed; make a new one")

    def __reduce__(self) -> tuple:
        return HMM, (self.initial, self.transition, self.emission, self.states, self.terminal)

    @classmethod
    def _of(cls, structure: Structure, values: Arrays) -> "HMM":
        return cls(*structure.export(values), structure.states.names, structure.terminal_states)

    def __repr__(self) -> str:
        lines = []
        with np.printoptions(precision=4, threshold=100, suppress=True):
            for name in ("initial", "transition", "emission", "states", "terminal"):
                if (value := getattr(self, name)) is not None:
                    label = f"    {name}="
                    lines.append(label + repr(value).replace("\n", "\n" + " " * len(label)) + ",")
        return "\n".join(["HMM(", *lines, ")"])

    @property
    def n_states(self) -> int:
        return self._structure.k

    @property
    def states(self) -> tuple | None:
        """The names of the states, if they have any."""
        return self._structure.states.names

    @property
    def terminal(self) -> tuple | None:
        """The terminal states, if there are any."""
        return self._structure.terminal_states

    def renamed(self, names: Sequence | dict) -> "HMM":
        """Return this model with a list of new names for its states, or a dict from old to new."""
        return self._moved(np.arange(self.n_states), names)

    def reordered(self, order: Sequence) -> "HMM":
        """Return this model with its states in `order`. They keep any names."""
        return self._moved(renumbering.order_of(self._structure, order))

    def _moved(self, order: np.ndarray, names: Any = None) -> "HMM":
        return HMM(*renumbering.arguments(self._structure, self._values, order, names))

    def _engine(self, y: Any, data: dict[str, Any]) -> Engine:
        structure = self._structure
        backend, new_groups = data.pop("backend", None), data.pop("new_groups", False)
        steps = y if isinstance(y, Sequences) else read(y, structure.emission.ndim, **data)
        dataset = Dataset(structure, steps, new_groups=new_groups)
        return Engine(dataset, long_run.with_new_groups(self._values, dataset.inputs), backend)

    def _results(self, name: str, y: Any, data: dict[str, Any]) -> tuple[Sequences, Any]:
        """The steps that are modelled, and what `Engine.rows` or the log-likelihood gives."""
        if self._direct and (not data or data.keys() <= {"lengths", "groups"}):
            y = read(y, self.emission.ndim, **data)
            if found := self._direct.results(y, name):
                return y, found
        engine = self._engine(y, data)
        if name == "log_likelihood":
            return engine.dataset.data, [engine.log_likelihood()]
        return engine.dataset.data, engine.rows(name)

    def _probabilities(self, name: str, y: Any, data: dict[str, Any]) -> Any:
        steps, (_, rows) = self._results(name, y, data)
        return steps.mirror(rows, self._structure.states.names)

    def log_likelihood(self, y: Any, *, per_sequence: bool = False, **data: Any) -> Any:
        """Return ``log P(y)``, which is ``-inf`` for impossible observations.

        Parameters
        ----------
        y
            One sequence or several.
        per_sequence : bool
            Return one value for each sequence instead of their sum.
        """
        if not per_sequence:
            return float(self._results("log_likelihood", y, data)[1][0])
        engine = self._engine(y, data)
        return engine.dataset.data.per_sequence(engine.per_sequence())

    def filter(self, y: Any, **data: Any) -> Any:
        """Return ``P(state_t | y up to t)`` as (T, K). It never looks ahead."""
        return self._probabilities("filtered", y, data)

    def smooth(self, y: Any, **data: Any) -> Any:
        """Return ``P(state_t | all y)`` as (T, K)."""
        return self._probabilities("smoothed", y, data)

    def most_probable_states(self, y: Any, **data: Any) -> Any:
        """Return the most probable state at each step, the lowest among ties.

        This gets the most steps right on average, but need not be a possible path.
        """
        steps, (_, smoothed) = self._results("smoothed", y, data)
        return steps.mirror(self._structure.states.decode(smoothed.argmax(1)), name="state")

    def viterbi(self, y: Any, **data: Any) -> tuple[Any, float]:
        """Return the most probable path and ``log P(path, y)``, summed over sequences.

        Among equally probable paths, the lowest-numbered last state wins, then the lowest state
        before it, and so on.
        """
        steps, (log_probability, path) = self._results("path", y, data)
        states = self._structure.states.decode(path)
        return steps.mirror(states, name="state"), float(log_probability)

    def path_log_probability(self, path: Any, y: Any = None, **data: Any) -> float:
        """Return ``log P(path)``, or ``log P(path, y)`` if `y` is given.

        With lags, `path` may leave out the steps that are conditioned on, as `viterbi` does.
        """
        structure, new_groups = self._structure, data.pop("new_groups", False)
        if y is None:
            if data.get("known_states") is not None:
                raise ValueError("known_states= describes observations, so pass y too")
            steps = read(path, 0, **data)
            dataset = simulation.unobserved(structure, steps, new_groups=new_groups)
            labels: Any = steps.raw.values
        else:
            steps = read(y, structure.emission.ndim, **data)
            dataset = Dataset(structure, steps, new_groups=new_groups)
            labels = _modelled_states(path, dataset)
        codes = structure.state_codes(dataset.data, labels, "The state")
        for step in np.flatnonzero(codes == structure.k)[:1]:
            raise ValueError(f"The state at {dataset.data.locate(step)} is missing")
        values = long_run.with_new_groups(self._values, dataset.inputs)
        return float(scores.path_terms(dataset, values, codes).sum())

    def sample_paths(
        self, y: Any, draws: int = 100, *, random_seed: Any = None, **data: Any
    ) -> Any:
        """Draw paths from ``P(path | y)``, as (draws, T)."""
        engine = self._engine(y, data)
        paths = engine.sample_paths(draws, generator(random_seed))
        return engine.dataset.data.mirror_draws(self._structure.states.decode(paths))

    def pseudo_residuals(self, y: Any, *, random_seed: Any = None, **data: Any) -> Any:
        """Return the normal score of each observation given all the others.

        They are standard normal if the model is right. Discrete observations get a random point
        of their range, vectors one residual for each column, and gaps NaN. Angles are counted
        from opposite their predicted direction.
        """
        engine, family = self._engine(y, data), self.emission
        residuals = pseudo_residuals(engine.dataset, lambda f: f(engine), generator(random_seed))
        return engine.dataset.data.mirror(
            residuals, family.column_names() if family.ndim else None, "residual"
        )

    def forecast(
        self,
        y: Any,
        steps: int = 1,
        *,
        draws: int = 4000,
        random_seed: Any = None,
        future_covariates: Any = None,
        future_times: Any = None,
        **data: Any,
    ) -> Any:
        """Predict the steps that follow `y`.

        Parameters
        ----------
        steps : int
        draws : int
            The number of simulated futures, from which intervals are taken.
        future_covariates, future_times : optional
            `steps` rows for each sequence, if the model needs them. They are matched to `groups` by
            its columns, by their index, or as a dict; otherwise they come sequence by sequence.

        Returns
        -------
        Forecast
            A list of them for several sequences, or a dict for `groups`.
        """
        engine, rng = self._engine(y, data), generator(random_seed)
        return forecast(lambda _: engine, 1, steps, draws, rng, future_covariates, future_times)

    def online(self) -> OnlineFilter:
        """Return a filter that takes observations as they come, in constant memory."""
        return OnlineFilter(self._structure, self._values)

    def sample(
        self,
        n_steps: int,
        *,
        random_seed: Any = None,
        history: Any = None,
        new_groups: bool = False,
        **data: Any,
    ) -> tuple[Any, Any]:
        """Simulate observations and the states behind them.

        Parameters
        ----------
        n_steps : int
            In all; `lengths` or `groups` split them into sequences.
        random_seed : int or numpy.random.Generator, optional
        history : optional
            For an autoregression, the observations before the first, for all sequences or as a
            list for each; zeros by default.

        Returns
        -------
        observations, states
            From a terminal state on, the observations are missing.
        """
        check_count("n_steps", n_steps)
        if data.get("known_states") is not None:
            raise ValueError("sample cannot heed known_states=; use sample_paths, with y missing")
        structure, rng = self._structure, generator(random_seed)
        if self._direct and not (data or new_groups) and history is None and n_steps <= MAX_STEPS:
            y, states = self._direct.sample(n_steps, rng)
        else:
            steps = read(simulation.blank(n_steps), 0, **data)
            dataset = simulation.unobserved(structure, steps, new_groups=new_groups)
            lags = simulation.as_history(structure, history, len(steps.starts))
            values = long_run.with_new_groups(self._values, dataset.inputs)
            y, states = map(steps.in_given_order, simulation.simulate(dataset, values, rng, lags))
        return simulation.decoded(structure, y, states), structure.states.decode(states)

    def stream(self, *, random_seed: Any = None) -> Iterator[tuple[Any, Any]]:
        """Return an iterator of ``(observation, state)``, which only a terminal state ends."""
        structure, rng = self._structure, generator(random_seed)
        dataset = simulation.unobserved(structure, read(simulation.blank(_STREAM_BLOCK), 0))

        def pairs() -> Iterator[tuple[Any, Any]]:
            chain = simulation.chain_of(dataset, self._values)
            lags = simulation.as_history(structure, None)
            while True:
                states = simulation.draw_states(chain, dataset.data.starts, _STREAM_BLOCK, rng)
                y = simulation.draw_observations(dataset, self._values, states, rng, lags)
                chain = chain._replace(initial=chain.into(0)[states[-1]])
                lags = None if lags is None else y[::-1][: structure.lags].reshape(1, -1)
                rows = _one_by_one(simulation.decoded(structure, y, states))
                labels, ends = structure.states.decode(states), structure.terminal[states]
                for row, label, end in zip(rows, labels.tolist(), ends.tolist(), strict=True):
                    yield row, label
                    if end:
                        return

        return pairs()

    def transition_probabilities(self, *, covariates: Any = None, gap: Any = None) -> np.ndarray:
        """Return the transition matrix at each row of `covariates`, or over each `gap` of time."""
        return long_run.probabilities(self._structure, self._values, covariates, gap)

    def _moves(self, covariates: Any) -> np.ndarray:
        return long_run.moves(
            self._structure, self._values, long_run.inputs_at(self._structure, covariates)
        )

    def stationary(self, *, covariates: Any = None) -> np.ndarray:
        """Return the long-run share of each state; a row for each row of `covariates`."""
        return stationary_law(self._moves(covariates))

    def dwell_times(self, *, covariates: Any = None) -> np.ndarray:
        """Return the expected length of a visit to each state, in steps or units of time."""
        return long_run.dwell_times(self._moves(covariates))

    def save(self, path: str | os.PathLike) -> None:
        """Write the model as JSON, atomically. `bayes_hmm.load` reads it back exactly."""
        from bayes_hmm.storage import save_hmm

        save_hmm(self, path)


def _check_complete(structure: Structure, initial: Any, transition: Any) -> None:
    specs = {name: slot.spec for name, slot in structure.slots.items()}
    for name, spec in ({"initial": initial, "transition": transition} | specs).items():
        # A row with one NaN is not learned but implied, which would hide a mistake here.
        if not isinstance(spec, str) and isinstance(spec := frozen(spec, name), np.ndarray):
            gaps = np.isnan(np.asarray(spec))
            if structure.mortal and name in specs and gaps.ndim and len(gaps) == structure.k:
                gaps[gaps.reshape(len(gaps), -1).all(1)] = False  # Those are checked below.
            for index in np.argwhere(gaps)[:1]:
                raise ValueError(
                    f"{name}{index.tolist() or ''} is NaN, but an HMM needs numbers everywhere"
                )
    for variable in structure.learned:
        raise ValueError(
            f"{variable.entry(np.argwhere(variable.free)[0])} is not given, but an HMM needs "
            "numbers everywhere. To learn it, use bh.baum_welch or bh.fit"
        )


def _modelled_states(path: Any, dataset: Dataset) -> np.ndarray:
    """A state for each modelled step, from a path over those steps or over all that were given."""
    lags = dataset.structure.lags
    whole = lags > 0 and unpack(path, 0, "path").n_steps == dataset.given.n_steps
    data = dataset.given if whole else dataset.data
    labels = aligned(path, "path", data)
    labels = labels if data.order is None else labels[data.order]
    return labels[data.without_first(lags)[1]] if whole else labels


def _one_by_one(observations: Any) -> Iterable:
    if isinstance(observations, pd.DataFrame):
        return observations.to_dict("records")
    return observations.tolist() if observations.ndim == 1 else observations
