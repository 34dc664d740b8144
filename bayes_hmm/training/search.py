"""Climb from many starts, dropping the poor ones early."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic

import numpy as np

from bayes_hmm.parallel import jobs
from bayes_hmm.parameters import domains
from bayes_hmm.training.run import DROPPED, Run, advance
from bayes_hmm.training.starts import Starts
from bayes_hmm.training.steps import Trainer

_HEATS = (10, 30)  # Iterations after which the weaker runs are dropped.
_FINALISTS = 4
_FEW = 5  # Observations, on which a narrow state is a spike.
_THREADED_CELLS = 20_000  # Below this, Python's share of an iteration makes threads slower.
_QUIET_SECONDS = 2.0

type Tick = Callable[[int, int], None]


def default_starts(trainer: Trainer) -> int:
    """More where they are cheap: small data also has more local optima."""
    k = trainer.structure.k
    if k == 1 and not trainer.structure.mixed:
        return 1
    cost = trainer.dataset.n_steps * k * max(1, k / 16)
    if cost < 3e3:
        return 32
    return 16 if cost < 1e6 else 8


def search(
    trainer: Trainer,
    n_starts: int,
    rng: np.random.Generator,
    max_iterations: int,
    tolerance: float,
    tick: Tick,
) -> list[Run]:
    """Return every run, the best first."""
    starts = Starts(trainer, rng)
    threaded = trainer.dataset.n_steps * trainer.structure.k >= _THREADED_CELLS

    def advanced(runs: list, until: int, quick: bool) -> list[Run]:
        # A quick round that used every iteration would leave none in which to converge.
        quick = quick and until < max_iterations
        climb = partial(_climb, trainer, min(until, max_iterations), tolerance, quick)
        done = []
        tick(0, len(runs))
        for run in jobs(climb, runs, threaded=threaded):
            done.append(run)
            tick(1, 0)
        return ranked(trainer, done)

    def race(entrants: list, finalists: int) -> list[Run]:
        runs = advanced(entrants, _HEATS[0], True)
        dropped: list[Run] = []
        for until, kept, quick in [
            (_HEATS[1], max(finalists, len(runs) // 2), True),
            (max_iterations, finalists, False),
        ]:
            runs, rest = _distinct(runs, kept)
            runs, dropped = advanced(runs, until, quick), rest + dropped
        for run in dropped:
            run.reason = run.reason or DROPPED
        return ranked(trainer, runs + dropped)

    runs = race(
        [partial(starts.make, i, own) for i, own in enumerate(rng.spawn(n_starts))], _FINALISTS
    )
    k = starts.k
    # Splitting and merging helps as long as it finds something, and more with more states.
    worth_rearranging = n_starts > 1 and k > 1 and max_iterations > _HEATS[1]
    for _ in range(k if worth_rearranging else 0):
        best = runs[0]
        if not np.isfinite(best.objective):
            break
        moves = [
            partial(starts.rearranged, best.values, own)
            for own in rng.spawn(min(n_starts, max(n_starts // 2, k)))
        ]
        runs = ranked(trainer, runs + race(moves, _FINALISTS // 2))
        if runs[0].objective < best.objective + 0.01:
            break
    if runs[0].reason == DROPPED:
        runs[0].reason = None
        runs[0] = advance(trainer, runs[0], max_iterations, tolerance)
    return runs


def _climb(
    trainer: Trainer, until: int, tolerance: float, quick: bool, run: Run | Callable[[], Run]
) -> Run:
    run = run if isinstance(run, Run) else run()
    return advance(trainer, run, until, tolerance, quick=quick)


def _distinct(runs: list[Run], count: int) -> tuple[list[Run], list[Run]]:
    """Keep the best runs, passing over any that has reached the same place as a better one."""
    kept: list[Run] = []
    rest: list[Run] = []
    for run in runs:
        same = any(abs(run.objective - other.objective) < 1e-3 for other in kept)
        (rest if same or len(kept) == count else kept).append(run)
    return kept, rest


def ranked(trainer: Trainer, runs: list[Run]) -> list[Run]:
    def rank(run: Run) -> tuple:
        return not np.isfinite(run.objective), int(degenerate(trainer, run).sum()), -run.objective

    return sorted(runs, key=rank)


def degenerate(trainer: Trainer, run: Run) -> np.ndarray:
    """Which states owe their likelihood to a spike on repeated values, or on a point or two."""
    structure = trainer.structure
    found = np.zeros(structure.k, bool)
    for variable in trainer.learned:
        value = run.values[variable.name]
        spiked = variable.collapsed(value)
        by_state = variable.axes and variable.axes[0].name == "state"
        if by_state and isinstance(variable.domain, domains.Scale) and len(run.visits):
            visits = run.visits.reshape(-1, *[1] * (value.ndim - 1))
            if visits.min() < _FEW:
                narrow = value < 0.02 * np.median(value, 0)
                spiked = spiked | (variable.free & (visits < _FEW) & narrow)
        found |= spiked.reshape(structure.k, -1).any(1) if by_state else spiked.any()
    return found


@contextmanager
def progress(show: bool, description: str) -> Iterator[Tick]:
    """Yield ``tick(done, added)``. The bar appears only once the work has proved long."""
    began, bar, counts = monotonic(), None, [0, 0]

    def tick(done: int, added: int) -> None:
        nonlocal bar
        counts[:] = counts[0] + done, counts[1] + added
        if show and bar is None and monotonic() - began > _QUIET_SECONDS:
            from rich.console import Console
            from rich.progress import Progress

            bar = Progress(console=Console(stderr=True), transient=True)
            bar.add_task(description)
            bar.start()
        if bar is not None:
            bar.update(bar.task_ids[0], completed=counts[0], total=counts[1])

    try:
        yield tick
    finally:
        if bar is not None:
            bar.stop()
