"""Sequences as one model reads them, and the pieces in which they are worked through."""

import itertools
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_hmm.core.ops import Form
from bayes_hmm.data import Sequences
from bayes_hmm.data.sequences import ONE_SEQUENCE
from bayes_hmm.data.values import chunks, has_gaps
from bayes_hmm.parameters.chains import GAPS, TRANSITION_ROWS
from bayes_hmm.parameters.parameter import Inputs
from bayes_hmm.parameters.regression import LAGS
from bayes_hmm.structure import ALLOWED, OBSERVED, Structure


class Piece(NamedTuple):
    """Whole sequences, or a part of one."""

    start: int
    stop: int
    sequences: slice
    starts: np.ndarray  # Relative to `start`.
    opens: bool = True  # Whether it begins a sequence.
    closes: bool = True  # If not, it also covers the next piece's first step, unobserved.


class Dataset:
    """The arrays that `structure` reads from `data`."""

    def __init__(
        self,
        structure: Structure,
        data: Sequences,
        *,
        new_groups: bool = False,
        encoded: tuple[np.ndarray, np.ndarray | None, np.ndarray | None] | None = None,
    ) -> None:
        _refuse_unused(structure, data, new_groups)
        self.given = data  # Before any steps are set aside as lags.
        self._numbers: np.ndarray | None = None
        self.whole = False  # Whether the parameters are tied to these very steps.
        if encoded is None:
            data, y, rows, lagged = structure.encode(data)
        else:
            y, rows, lagged = encoded
        self.structure, self.data, self.n_steps = structure, data, len(data.raw.values)
        self.inputs = inputs = Inputs(allow_new_groups=new_groups)
        restricted = data.known_states is not None or (structure.mortal and len(y) > 0)
        if rows is not None and (structure.varies or restricted):
            y, rows = y[rows], None
        self.y, self.rows = y, rows
        self.has_observations = len(y) > 0  # Steps to be simulated have none.
        if self.has_observations:
            inputs.fixed, per_row = structure.emission.prepare(y)
            (inputs.steps if rows is None else inputs.tables).update({OBSERVED: y, **per_row})
        if lagged is not None:
            inputs.steps[LAGS] = lagged
        if restricted:
            inputs.steps[ALLOWED] = self._allowed_states()
        for parameter in structure.everything:
            if parameter.varies:
                parameter.add_inputs(inputs, data, structure.used(parameter.name, data, y, rows))
        self.transition_rows = inputs.steps.get(TRANSITION_ROWS)
        if data.times is not None and self.transition_rows is None:
            raise ValueError(
                "times= is only for transition=bh.Rates(...); this model takes one move per row"
            )
        self.form = _form(
            structure.initial.varies,
            structure.transition.varies,
            self.transition_rows is not None,
            rows is not None,
        )

    @classmethod
    def of_numbers(cls, structure: Structure, data: Sequences) -> "Dataset":
        """From observations that the family has already turned into numbers."""
        modelled, y, lagged = structure.with_lags(data, data.raw.values)
        dataset = cls(structure, modelled, encoded=(y, None, lagged))
        dataset.given, dataset._numbers = data, data.raw.values
        return dataset

    def given_numbers(self) -> np.ndarray:
        """The inverse of `of_numbers`."""
        if self._numbers is not None:
            return np.asarray(self._numbers, np.float64)
        return np.asarray(self.structure.emission.numbers(self.given.raw), np.float64)

    def observations(self) -> np.ndarray:
        """One for each step, as integers where they are discrete and complete."""
        y = np.array(self.per_step(), np.float64)
        discrete = self.structure.emission.support.discrete
        return y.astype(np.int64) if discrete and not np.isnan(y).any() else y

    def observed_steps(self) -> np.ndarray:
        return self.observed if self.rows is None else self.observed[self.rows]

    def informative_steps(self) -> np.ndarray:
        """Those with an observation or a known state."""
        labels, seen = self.data.known_states, self.observed_steps()
        return seen if labels is None else seen | ~pd.isna(labels)

    def _allowed_states(self) -> np.ndarray:
        """``(steps, K)``. A terminal state is allowed only where it is the known state."""
        structure, data = self.structure, self.data
        if data.known_states is None:
            return np.tile(~structure.terminal, (self.n_steps, 1))
        codes = structure.state_codes(data)[:, None]
        labelled = codes == np.arange(structure.k)
        if structure.mortal and self.has_observations:
            ended = labelled[:, structure.terminal].any(1)
            if (clash := ended & self.observed).any():
                step = int(clash.argmax())
                raise ValueError(
                    f"There is an observation at {data.locate(step)}, but its known state, "
                    f"{structure.states.listed()[codes[step, 0]]!r}, is terminal and emits "
                    "nothing. Make that observation missing"
                )
            revived = np.roll(ended, 1) & (codes != np.roll(codes, 1))[:, 0]
            revived[data.starts] = False
            if revived.any():
                step = int(revived.argmax())
                raise ValueError(
                    f"The row at {data.locate(step)} follows the terminal state "
                    f"{structure.states.listed()[codes[step - 1, 0]]!r}, which is never left. "
                    "Drop the row, or give it that known state too"
                )
        return labelled | ((codes == structure.k) & ~structure.terminal)

    @cached_property
    def observed(self) -> np.ndarray:
        """For each row of `y`, whether anything in it was observed."""
        missing = np.isnan(self.y)
        if missing.ndim > 1:
            missing = missing.all(1) if missing.any() else missing[:, 0]
        return ~missing

    @cached_property
    def n_observed(self) -> int:
        if self.rows is None:
            return int(np.count_nonzero(self.observed)) if has_gaps(self.y) else len(self.y)
        return sum(int(np.count_nonzero(self.observed[part])) for _, part in chunks(self.rows))

    @property
    def n_matrices(self) -> int:
        """How many transition matrices there are, if they vary: one for each step or each gap."""
        return self.n_steps if self.transition_rows is None else len(self.inputs.tables[GAPS])

    def per_step(self) -> np.ndarray:
        """The observations as numbers, one for each step."""
        return self.y if self.rows is None else self.y[self.rows]

    def take(self, steps: np.ndarray, starts: np.ndarray) -> "Dataset":
        y, rows, lagged = self.y, self.rows, self.inputs.steps.get(LAGS)
        y, rows = (y[steps], None) if rows is None else (y, rows[steps])
        encoded = y, rows, None if lagged is None else lagged[steps]
        return Dataset(self.structure, self.data.take(steps, starts), encoded=encoded)

    def inputs_of(self, piece: Piece) -> Inputs:
        stop, inputs = piece.stop + (not piece.closes), self.inputs
        if piece.start == 0 and stop == self.n_steps:
            return inputs
        steps = {name: x[piece.start : stop] for name, x in inputs.steps.items()}
        sequences = {name: x[piece.sequences] for name, x in inputs.sequences.items()}
        return Inputs(steps, sequences, inputs.tables, inputs.fixed)

    def runs(self, batch: int, longest: int, part: int) -> list[list[Piece]]:
        """Divide the steps into runs that are independent of each other.

        Short sequences are gathered into pieces of about `batch` steps. One of more than
        `longest` steps becomes a run of pieces of `part` steps.
        """
        starts, n_steps = self.data.starts, self.n_steps
        if n_steps <= batch or self.whole:
            return [[Piece(0, n_steps, slice(None), starts)]]
        bounds = np.append(starts, n_steps)
        runs, first = [], 0
        while first < len(starts):
            start = int(starts[first])
            last = max(first + 1, int(bounds.searchsorted(start + batch, "right")) - 1)
            stop, sequences = int(bounds[last]), slice(first, last)
            if last > first + 1 or stop - start <= longest:
                runs.append([Piece(start, stop, sequences, starts[sequences] - start)])
            else:
                cuts = [*range(start, stop, part), stop]
                pairs = itertools.pairwise(cuts)
                runs.append(
                    [Piece(a, b, sequences, ONE_SEQUENCE, a == start, b == stop) for a, b in pairs]
                )
            first = last
        return runs


def _refuse_unused(structure: Structure, data: Sequences, new_groups: bool) -> None:
    if data.covariates is not None and not (data.covariates_named or structure.reads_covariates):
        raise ValueError(
            "covariates= was given, but nothing in the model uses them. Name their columns in a "
            'formula, as in transition=bh.Regression("x"), or leave covariates= out'
        )
    if new_groups and not structure.group_effects:
        raise ValueError("new_groups= is for a model with a group term, such as (1 | id)")


@cache
def _form(first_varies: bool, moves_vary: bool, moves_table: bool, emission_table: bool) -> Form:
    moves = "akk" if moves_table else "tkk" if moves_vary else "kk"
    return Form("nk" if first_varies else "k", moves, "mk" if emission_table else "tk")
