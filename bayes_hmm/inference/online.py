"""Filter observations as they arrive."""

from typing import Any

import numpy as np
import pandas as pd

from bayes_hmm.core.ops import Forward
from bayes_hmm.data import Raw, Sequences, read
from bayes_hmm.inference.dataset import Dataset, Piece
from bayes_hmm.inference.engine import Engine, ImpossibleData, call
from bayes_hmm.programs import Arrays
from bayes_hmm.structure import Structure, located

_WANTED = ("increments", "log_filtered", "last_coarse", "last_fine")


class OnlineFilter:
    """The state of one growing sequence, in constant memory. Made by `HMM.online`.

    Attributes
    ----------
    probabilities : (K,) or None
        ``P(state | observations so far)``.
    log_likelihood : float
    n_steps : int
    """

    def __init__(self, structure: Structure, values: Arrays) -> None:
        self._structure, self._values = structure, values
        self._recent: Sequences | None = None  # What the next step's lags and gap need.
        self._log_filtered: np.ndarray | None = None
        self._parts: list = [None, None]  # The same as a sum, which no outlier can swamp.
        self.log_likelihood, self.n_steps = 0.0, 0

    @property
    def probabilities(self) -> np.ndarray | None:
        return None if self._log_filtered is None else np.exp(self._log_filtered)

    def update(
        self, observation: Any, *, covariates: Any = None, time: Any = None, known_state: Any = None
    ) -> np.ndarray | None:
        """Take one observation and return `probabilities`. A bad one raises and changes nothing.

        Parameters
        ----------
        observation
            None or NaN if it is missing; for a vector, a row, Series or dict.
        covariates : dict or Series, optional
        time : number or timestamp, optional
        known_state : optional

        Returns
        -------
        (K,) array, or None while an autoregression is still collecting its first lags.
        """
        family = self._structure.emission
        y: Any = [observation]
        if isinstance(observation, dict | pd.Series):
            y = pd.DataFrame([dict(observation)])
        elif family.ndim and np.ndim(observation) == 0 and pd.isna(observation):
            y = np.full((1, len(family.column_names())), np.nan)
        elif not family.ndim and np.ndim(observation):
            raise ValueError("update takes one observation; pass several to extend")
        row = None if covariates is None else pd.DataFrame([dict(covariates)])
        times, labels = (None if x is None else [x] for x in (time, known_state))
        self.extend(y, covariates=row, times=times, known_states=labels)
        return self.probabilities

    def extend(
        self, y: Any, *, covariates: Any = None, times: Any = None, known_states: Any = None
    ) -> np.ndarray:
        """Take several observations and return the filtered probabilities after each."""
        structure = self._structure
        data = read(
            y,
            structure.emission.ndim,
            covariates=covariates,
            times=times,
            known_states=known_states,
        )
        if len(data.starts) > 1:
            raise ValueError("An online filter follows one sequence")
        arrived, data.skipped, data.index = data.n_steps, self.n_steps, None
        numbers = np.asarray(located(structure.emission.numbers, data), np.float64)
        data = data.take(slice(None), data.starts)
        data.raw = Raw(numbers)
        if (recent := self._recent) is not None:
            data.raw = Raw(np.concatenate([recent.raw.values, numbers]))
            if data.covariates is not None:
                data.covariates = pd.concat([recent.covariates, data.covariates], ignore_index=True)
            data.times = recent.followed_by(data)
            if data.known_states is not None:
                data.known_states = np.concatenate([[None] * recent.n_steps, data.known_states])
        data.skipped = self.n_steps + arrived - data.n_steps
        rows = np.empty((0, structure.k))
        if data.n_steps > structure.lags:
            rows, gained = self._advance(data)
            self._log_filtered, self.log_likelihood = rows[-1].copy(), self.log_likelihood + gained
        self._recent = data.take(np.arange(data.n_steps)[-structure.lags - 1 :], data.starts)
        self.n_steps += arrived
        return np.exp(rows)

    def _advance(self, data: Sequences) -> tuple[np.ndarray, float]:
        """In logs, since no later step is at hand to show that an underflow was harmless."""
        dataset = Dataset.of_numbers(self._structure, data)
        modelled = dataset.data
        engine, resumed = Engine(dataset, self._values), self._log_filtered is not None
        piece = Piece(0, dataset.n_steps, slice(None), modelled.starts, opens=not resumed)
        arrays = engine.arrays(piece, self._parts[0])
        if resumed:
            arrays[2][0] = self._parts[1]  # The first step was seen last time.
        op = Forward(_WANTED, dataset.form, "log", split=True)
        increments, rows, *parts = call(op, arrays, None)
        for step in np.flatnonzero(np.isneginf(increments))[:1]:
            raise ImpossibleData(f"No state can produce the observation at {modelled.locate(step)}")
        self._parts = parts
        return rows[resumed:], float(increments[resumed:].sum())
