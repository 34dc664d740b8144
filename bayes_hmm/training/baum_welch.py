"""Maximum likelihood, or the posterior mode, by Baum-Welch."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from bayes_hmm.arguments import check_amount, check_count, generator
from bayes_hmm.data import read
from bayes_hmm.emissions import Family
from bayes_hmm.emissions.family import check_family
from bayes_hmm.hmm import HMM
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parallel import serial_blas
from bayes_hmm.parameters import domains
from bayes_hmm.parameters.parameter import Plain
from bayes_hmm.parameters.specs import Rates, Regression, Shared
from bayes_hmm.renumbering import renumbered
from bayes_hmm.structure import Structure
from bayes_hmm.training.order import usual_order
from bayes_hmm.training.result import FitResult, warn_about, warn_if_identical
from bayes_hmm.training.run import LIMIT, Run, advance
from bayes_hmm.training.search import default_starts, degenerate, progress, search
from bayes_hmm.training.steps import Trainer, Values
from bayes_hmm.training.symmetry import exchangeable

_CELLS_PER_TICK = 10_000_000


@serial_blas
def baum_welch(
    y: Any,
    emission: Family | None = None,
    n_states: int | None = None,
    *,
    initial: Any = None,
    transition: Any = None,
    states: Sequence | None = None,
    terminal: Sequence | None = None,
    sticky: float = 0.0,
    start: HMM | None = None,
    n_starts: int | None = None,
    max_iterations: int = 2000,
    tolerance: float = 1e-6,
    random_seed: Any = None,
    progressbar: bool = True,
    backend: str | None = None,
    **data: Any,
) -> FitResult:
    """Find the parameters that make the observations most likely.

    Parameters
    ----------
    y
        One sequence or several.
    emission : Family
        Such as ``bh.Poisson()``. Parameters that it gives as numbers stay fixed.
    n_states : int
        Needed unless the other arguments imply it.
    initial, transition : optional
        Numbers (NaN is learned), a prior, a `Regression`, ``"stationary"`` or `Rates`.
        With a prior on anything, the result is the posterior mode.
    states : sequence, optional
        Names for the states.
    terminal : list of states, optional
        Those that are never left, emit nothing, and occur only where `known_states` says so.
    sticky : float
        A prior: this many extra self-transitions for each state.
    start : HMM, optional
        Climb from this model alone. Its zero probabilities stay zero and its states keep their
        order. Otherwise states come out in order of their mean observation, or else their spread.
    n_starts : int, optional
        By default 8 to 32, more for small data.
    max_iterations : int
    tolerance : float
        Stop when a quasi-Newton search and an EM step together gain less log-likelihood than
        this. With 0, run exactly `max_iterations` plain EM iterations.
    random_seed : int or numpy.random.Generator, optional
    progressbar : bool
        Show a bar once the work has taken two seconds.
    backend : {"numba", "jax"}, optional
    **data
        ``lengths``, ``groups``, ``covariates``, ``times`` and ``known_states``, as for `HMM`.

    Returns
    -------
    FitResult
    """
    if start is not None:
        if n_starts not in (None, 1):
            raise ValueError("Give start= or n_starts=, not both")
        emission, initial, transition = _like(start, emission, initial, transition)
        n_states, states = n_states or start.n_states, start.states if states is None else states
        if terminal is None and start.terminal:
            names = range(start.n_states) if states is None else states
            terminal = list(compress(names, start._structure.terminal))
    check_count("max_iterations", max_iterations, 0)
    if n_starts is not None:
        check_count("n_starts", n_starts)
    check_amount("tolerance", tolerance)
    rng = generator(random_seed)
    chain: dict = {"n_states": n_states, "states": states, "terminal": terminal, "sticky": sticky}
    dataset = training_data(y, emission, initial, transition, data, **chain)
    structure, trainer = dataset.structure, Trainer(dataset, backend)
    refuse_group_terms(structure)

    if start is None:
        runs = best_runs(trainer, n_starts, rng, max_iterations, tolerance, progressbar)
    else:
        runs = [_climb_from(trainer, start, max_iterations, tolerance, progressbar)]
    best = runs[0]
    warn_about(trainer, best)
    warn_if_identical(structure, best.values)
    rows = [_described(trainer, run) for run in runs]
    return FitResult(
        HMM._of(structure, best.values),
        best.log_likelihood,
        np.array(best.history),
        best.reason or LIMIT,
        sum(v.size for v in structure.learned),
        dataset.n_observed,
        rows,
    )


def _described(trainer: Trainer, run: Run) -> tuple:
    """A row of `FitResult.restarts`."""
    reason, collapsed = run.reason or LIMIT, degenerate(trainer, run).any()
    return run.kind, run.objective, run.log_likelihood, run.iterations, reason, collapsed


def refuse_group_terms(structure: Structure) -> None:
    if any(v.size for x in structure.group_effects for v in x.variables):
        raise ValueError("Group terms such as (1 | id) must be averaged over, so use bh.fit")


def training_data(
    y: Any,
    emission: Any,
    initial: Any,
    transition: Any,
    data: dict,
    *,
    keep: bool = False,
    **options: Any,
) -> Dataset:
    """With `keep`, the result outlives the call, so it shares no memory with the caller."""
    if emission is None:
        raise TypeError("Give an emission family, such as bh.Normal()")
    check_family(emission, "The emission")
    sequences = read(y, emission.ndim, **data)
    sequences = sequences.copy() if keep else sequences
    structure = Structure(emission, initial, transition, data=sequences, **options)
    dataset = Dataset(structure, structure.modelled, encoded=structure.encoded)
    structure.forget_data()
    dataset.given = sequences
    if not dataset.n_observed:
        raise ValueError("Every observation is missing, so there is nothing to learn from")
    _check_terminal(dataset)
    return dataset


def _check_terminal(dataset: Dataset) -> None:
    """An undeclared one would learn its emission from other steps, and so claim them."""
    structure = dataset.structure
    if dataset.data.known_states is None:
        if structure.mortal:
            raise ValueError(
                "terminal= needs known_states=, since a step is in a terminal state only if it is "
                "labelled with it"
            )
        return
    codes, states = structure.state_codes(dataset.data), np.arange(structure.k)
    never_left = ~(structure.possible_moves & (states != states[:, None])).any(1)
    never_seen = np.isin(states, codes) & ~np.isin(states, codes[dataset.observed_steps()])
    if (suspect := never_left & never_seen & ~structure.terminal).any():
        names = list(compress(structure.states.listed(), suspect))
        terminal = [*(structure.terminal_states or ()), *names]
        raise ValueError(
            f"State {names[0]!r} is never left, and known_states gives it only where nothing is "
            "observed, so measured steps would be put in it too. If it emits nothing and is "
            f"always recognised, as death is, pass terminal={terminal}. "
            "Otherwise label a step at which it is observed"
        )


def best_runs(
    trainer: Trainer,
    n_starts: int | None,
    rng: np.random.Generator,
    max_iterations: int,
    tolerance: float,
    progressbar: bool,
) -> list[Run]:
    """Search, and put the best run's states in order."""
    with progress(progressbar, "Baum-Welch") as tick:
        runs = search(
            trainer, n_starts or default_starts(trainer), rng, max_iterations, tolerance, tick
        )
    best = _checked(trainer, runs[0])
    classes = exchangeable(trainer.dataset, best.values)
    order = usual_order(trainer.dataset, [best.values], classes, trainer.backend)
    best.values, best.visits = renumbered(trainer.structure, best.values, order), best.visits[order]
    return runs


def _checked(trainer: Trainer, run: Run) -> Run:
    if run.log_likelihood == -np.inf:
        raise trainer.engine(run.values).impossible()
    if not np.isfinite(run.objective):
        raise ValueError("The starting values have no density under the priors that were given")
    return run


def _climb_from(
    trainer: Trainer, start: HMM, max_iterations: int, tolerance: float, progressbar: bool
) -> Run:
    run = Run(_values_of(start, trainer.structure))
    stride = max(50, _CELLS_PER_TICK // (trainer.dataset.n_steps * trainer.structure.k))
    with progress(progressbar, "Baum-Welch") as tick:
        for until in [*range(stride, max_iterations, stride), max_iterations]:
            tick(0, 1)
            run = advance(trainer, run, until, tolerance)
            tick(1, 0)
    return _checked(trainer, run)


def _like(start: HMM, emission: Any, initial: Any, transition: Any) -> tuple[Family, Any, Any]:
    """Learn everything in `start` that the caller has not specified, except its zeros."""
    if not isinstance(start, HMM):
        raise TypeError(f"start must be a bh.HMM, not {start!r}")

    def opened(value: Any, domain: domains.Domain) -> Any:
        if isinstance(value, Regression):
            return replace(value, coefficients=None)
        if isinstance(value, Rates):
            return replace(value, rates=np.where(value.rates == 0, 0.0, np.nan))
        if isinstance(domain, domains.Probabilities):
            return np.where(value == 0, 0.0, np.nan)
        return value if isinstance(domain, domains.Count) else np.full(value.shape, np.nan)

    if emission is None:
        slots = start.emission.slots()
        emission = start.emission.with_specs(
            {name: Shared() if x.shared else opened(x.spec, x.domain) for name, x in slots.items()}
        )
    elif isinstance(emission, Family):
        emission = emission.like(start.emission)
    rows = domains.Probabilities()
    return (
        emission,
        opened(start.initial, rows) if initial is None else initial,
        opened(start.transition, rows) if transition is None else transition,
    )


def _values_of(start: HMM, structure: Structure) -> Values:
    values: Values = {}
    for parameter in structure.everything:
        if not isinstance(parameter, Plain) and parameter.variables:
            constant = start._values.get(parameter.name)
            if constant is not None:  # A plain array starts a regression, or rates.
                values |= parameter.start(constant)
                continue
        for variable in parameter.variables:
            given = start._values.get(variable.name)
            if given is not None and isinstance(parameter, Plain) and parameter.shared:
                given = given.mean(0)
            if given is None or given.shape != variable.shape:
                raise ValueError(f"start needs {variable.name}, with shape {variable.shape}")
            agrees = np.array_equal(given[~variable.free], variable.known[~variable.free])
            values[variable.name] = np.asarray(given) if agrees else variable.start(given)
    return values
