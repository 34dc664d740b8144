"""One climb from one start."""

from dataclasses import dataclass, field

import numpy as np

from bayes_hmm.emissions.sums import totals, weighted_sum
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.training.steps import Trainer, Values

CONVERGED, LIMIT, FELL, DROPPED = "converged", "iteration limit", "objective fell", "dropped early"
# EM gains fast at first and then crawls. A numerical M-step costs as much as several
# quasi-Newton iterations, so those models switch sooner.
_EM_ITERATIONS = {"closed": 30, "numerical": 2}
# An EM step cannot lose, so a loss below this for each step, or relative to the objective, is
# rounding. Densities at very large counts or near a singular covariance have that much.
_ROUNDING, _RELATIVE_ROUNDING = 1e-5, 1e-9
_MOST_PATIENCE = 24


@dataclass
class Run:
    """The values reached so far, and the objective at the start and after each iteration."""

    values: Values
    kind: str = "given"
    history: list[float] = field(default_factory=list)
    log_likelihood: float = -np.inf
    # The expected number of observations in each state.
    visits: np.ndarray = field(default_factory=lambda: np.empty(0))
    reason: str | None = None  # Why it stopped for good.
    em_iterations: int = 0
    patience: int = 3  # Small gains in a row that end the next quasi-Newton search.

    @property
    def objective(self) -> float:
        return self.history[-1]

    @property
    def iterations(self) -> int:
        return len(self.history) - 1


def advance(
    trainer: Trainer, run: Run, until: int, tolerance: float, *, quick: bool = False
) -> Run:
    """Iterate until `until` iterations are done in all, or the run stops.

    It has converged when a quasi-Newton search and the EM step after it together gain less than
    `tolerance`: a small EM step alone may only be a slow one.
    """
    if run.reason or (run.history and run.iterations >= until):
        return run
    run.log_likelihood, counts = trainer.engine(run.values).expected_counts()
    run.history = run.history or [run.log_likelihood + trainer.penalty(run.values)]
    if not np.isfinite(run.objective):
        run.reason = FELL
        return run
    budget = _EM_ITERATIONS["numerical" if trainer.numerical[quick] else "closed"]
    # A heat only ranks the runs, so where EM is cheap it ends as soon as EM slows down.
    rough = quick and not trainer.numerical[quick]
    slow, history, rounding = False, run.history, _ROUNDING * trainer.dataset.n_steps
    while len(history) <= until and not run.reason and not (rough and slow):
        before = history[-1]
        least = max(tolerance, 1e-14 * abs(before))  # Anything less is rounding.
        crawling = slow or run.em_iterations >= budget
        polish = crawling and not rough and tolerance > 0 and len(history) < until
        if polish and trainer.learned:
            left = until - len(history)
            values, path = trainer.quasi_newton(run.values, counts, left, least, run.patience)
            # If it must run again, it took a plateau for the top.
            run.patience = min(2 * run.patience, _MOST_PATIENCE)
            if path and path[-1] > before:
                run.values = values
                history += [x for x in path if x > before]
                run.log_likelihood, counts = trainer.engine(values).expected_counts()
        values = trainer.maximise(run.values, counts, 10 if quick else 200, quick=rough)
        run.em_iterations += 1
        engine, used = trainer.engine(values), counts
        if len(history) == until:
            log_likelihood = engine.log_likelihood()
        else:
            log_likelihood, counts = engine.expected_counts()
        objective = log_likelihood + trainer.penalty(values)
        fall = history[-1] - objective
        if fall > rounding and fall > _RELATIVE_ROUNDING * abs(history[-1]):
            run.reason, counts = None if rough else FELL, used
            break
        if fall > 0 and tolerance > 0:
            objective, counts = history[-1], used
        else:
            run.values, run.log_likelihood = values, log_likelihood
        history.append(objective)
        slow = objective - before < max(least, 1e-4)
        if polish and objective - before < least:
            run.reason = CONVERGED
    run.visits = visits(trainer.dataset, counts[2])
    return run


def visits(dataset: Dataset, weights: np.ndarray) -> np.ndarray:
    """How many observations each state holds, given its weight at each row of ``dataset.y``."""
    seen = dataset.observed
    return totals(weights) if seen.all() else weighted_sum(seen * 1.0, weights)
