"""What Baum-Welch returns, and what it warns of."""

import contextlib
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd

from bayes_hmm.hmm import HMM
from bayes_hmm.parameters.covariance import Covariance
from bayes_hmm.renumbering import state_axes
from bayes_hmm.structure import Structure
from bayes_hmm.training.run import Run
from bayes_hmm.training.search import degenerate
from bayes_hmm.training.steps import Trainer, Values

# The fits are wrapped by a context manager. A prefix must be shorter than the file's name.
_INNER = f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__.removesuffix("py")


class FitWarning(UserWarning):
    """A fit has finished, but something about it needs the user's attention."""


@dataclass(frozen=True, eq=False)
class FitResult:
    """A point estimate and how it was reached.

    Attributes
    ----------
    hmm : HMM
    log_likelihood : float
        Of `hmm` on the training data.
    history : array
        The objective (the log-likelihood, plus the log of any prior given) at the start and
        after each iteration. The last value belongs to `hmm`.
    reason : str
        Why it stopped: "converged", "iteration limit" or "objective fell".
    n_parameters : int
        The number that were free to vary.
    n_observations : int
        The number of modelled steps that are not missing.
    """

    hmm: HMM
    log_likelihood: float
    history: np.ndarray = field(repr=False)
    reason: str
    n_parameters: int
    n_observations: int
    _runs: list[tuple] = field(repr=False)

    def __getattr__(self, name: str) -> NoReturn:
        hint = f"; its model does, as .hmm.{name}" if name[0] != "_" and hasattr(HMM, name) else ""
        raise AttributeError(f"A FitResult has no {name!r}{hint}")

    @property
    def converged(self) -> bool:
        return self.reason == "converged"

    @property
    def n_iterations(self) -> int:
        return len(self.history) - 1

    @property
    def aic(self) -> float:
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return float(self.n_parameters * np.log(self.n_observations) - 2 * self.log_likelihood)

    @property
    def restarts(self) -> pd.DataFrame:
        """One row for each start, the chosen one first."""
        columns = ["start", "objective", "log_likelihood", "iterations", "reason", "collapsed"]
        return pd.DataFrame(self._runs, columns=columns)


def warn(message: str) -> None:
    """Point at the caller's line, not the package's."""
    warnings.warn(message, FitWarning, skip_file_prefixes=_INNER)


def warn_about(trainer: Trainer, run: Run) -> None:
    """Report what the data leaves uninformed or degenerate."""
    structure, data = trainer.structure, trainer.dataset.data
    if (empty := (run.visits < 1e-3) & ~structure.terminal).any():
        warn(
            f"No observation belongs to {_listed(structure, empty)}, so the data does not inform "
            "its parameters. Try fewer states."
        )
    if (spiked := degenerate(trainer, run)).any():
        covariances = [v for v in structure.learned if isinstance(v, Covariance)]
        if any(v.collapsed(run.values[v.name]).any() for v in covariances):
            warn(
                f"The covariance of {_listed(structure, spiked)} is not of full rank, so it was "
                "regularised. Drop columns that are constant or collinear, or use fewer states."
            )
        else:
            warn(
                f"The spread of {_listed(structure, spiked)} has collapsed onto repeated or "
                "isolated values, and is held above a floor. Check for a stuck sensor or a "
                "missing-value code."
            )
    if data.n_steps == len(data.starts) and any(v.size for v in structure.transition.variables):
        warn("Every sequence has one step, so the transition matrix is not informed by the data.")


def warn_if_identical(structure: Structure, values: Values) -> None:
    """Of states that learned the same emission. Known ones may be equal on purpose."""
    own = [v for x in structure.parameters.values() for v in x.variables if state_axes(v) == [0]]
    if not any(v.size for v in own):
        return
    rows = np.column_stack([values[v.name].reshape(structure.k, -1) for v in own])
    learned = np.column_stack([v.free.reshape(structure.k, -1) for v in own]).any(1)
    order = np.lexsort(rows.T[:64])  # Equal rows become neighbours.
    order = order[learned[order]]
    same = np.isclose(rows[order[1:]], rows[order[:-1]], rtol=1e-12, atol=0).all(1)
    for i in np.flatnonzero(same)[:1]:
        pair = np.isin(np.arange(structure.k), order[i : i + 2])
        warn(
            f"The emissions of {_listed(structure, pair)} are identical, which EM cannot undo. "
            "Try fewer states or, if you gave start=, start them apart."
        )


def _listed(structure: Structure, which: np.ndarray) -> str:
    names = [repr(structure.states.listed()[i]) for i in np.flatnonzero(which)]
    return f"{'states' if len(names) > 1 else 'state'} {', '.join(names)}"
