"""From data to a checked posterior in one call."""

import inspect
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import pymc as pm

from bayes_hmm.arguments import check_count, generator
from bayes_hmm.bayes import checks, relabel, trace
from bayes_hmm.bayes.density import Target, sampling_space
from bayes_hmm.bayes.posterior import Posterior
from bayes_hmm.bayes.pymc_model import pymc_model
from bayes_hmm.bayes.sampler import Plan, Sampler, pymc_keywords
from bayes_hmm.data.keywords import unexpected_keyword
from bayes_hmm.data.reading import KEYWORDS
from bayes_hmm.emissions import Family
from bayes_hmm.hmm import HMM
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parallel import serial_blas
from bayes_hmm.training.baum_welch import best_runs, training_data
from bayes_hmm.training.result import warn
from bayes_hmm.training.run import DROPPED, Run
from bayes_hmm.training.starts import Starts
from bayes_hmm.training.steps import Trainer, Values

MOST_STORED = 2_000_000_000  # Numbers in the draws: 16 GB.
_CAREFUL = 0.98
_DRAWS, _MORE_DRAWS = 1000, 3000
_SHORT_TUNE, _AMPLE = 200, 50  # The second is in observations for each parameter.


def build_model(
    y: Any,
    emission: Family,
    n_states: int | None = None,
    *,
    initial: Any = None,
    transition: Any = None,
    states: Sequence | None = None,
    terminal: Sequence | None = None,
    sticky: float = 0.0,
    **data: Any,
) -> pm.Model:
    """Return the PyMC model that `fit` would sample, for prior predictive checks or your own run.

    The parameters are those of `fit`. Pass the model and its draws to `Posterior`.
    """
    for name in data.keys() - KEYWORDS:
        raise unexpected_keyword(name, [*inspect.signature(build_model).parameters, *KEYWORDS])
    chain = {"initial": initial, "transition": transition, "states": states}
    dataset = dataset_for(
        y, emission, n_states, {**data, **chain, "terminal": terminal, "sticky": sticky}
    )
    rng = np.random.default_rng(0)
    anchor = Starts(Trainer(dataset), rng).make(0, rng).values
    return pymc_model(dataset, sampling_space(dataset, anchor))


@serial_blas
def fit(
    y: Any,
    emission: Family,
    n_states: int | None = None,
    *,
    initial: Any = None,
    transition: Any = None,
    states: Sequence | None = None,
    terminal: Sequence | None = None,
    sticky: float = 0.0,
    n_starts: int | None = None,
    draws: int | None = None,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    target_accept: float | None = None,
    random_seed: Any = None,
    progressbar: Any = True,
    compute_convergence_checks: bool = True,
    **options: Any,
) -> Posterior:
    """Sample the posterior with NUTS, starting near the best Baum-Welch fit.

    The draws are relabelled and checked; any problem is raised as a `FitWarning`.

    Parameters
    ----------
    y, emission, n_states, initial, transition, states, terminal, n_starts
        As for `baum_welch`. Parameters without a prior get a weak one, scaled to the data.
    sticky : float
        Add this to the diagonal of the transitions' Dirichlet prior, to favour long visits.
    draws : int, optional
        For each chain. By default 1,000, and 3,000 in a second run if the checks find that R-hat
        or the effective sample size falls a little short.
    tune : int, optional
        By default the sampler's own. It is 200 for a first run with 50 or more observations for
        each parameter, since the chains start at the mode and already know its curvature.
    chains, cores, random_seed, progressbar, compute_convergence_checks
        As for `pymc.sample`.
    target_accept : float, optional
        By default 0.8, and 0.98 in a second run if the first one diverges.
    **options
        ``lengths``, ``groups``, ``covariates``, ``times`` and ``known_states`` describe the data.
        Any other, such as ``nuts_sampler`` or ``backend="jax"``, goes to `pymc.sample`, except
        those that would leave draws out, such as ``var_names``.

    Returns
    -------
    Posterior
    """
    known = [*inspect.signature(fit).parameters, *KEYWORDS, *pymc_keywords()]
    for name in options.keys() - known:
        raise unexpected_keyword(name, known)
    own = {name: x for name, x in options.items() if name not in KEYWORDS}
    sampler = Sampler(own, draws, tune, chains, cores, target_accept, progressbar)
    if n_starts is not None:
        check_count("n_starts", n_starts)
    rng = generator(random_seed)
    chain = {"initial": initial, "transition": transition, "states": states}
    dataset = dataset_for(
        y, emission, n_states, {**options, **chain, "terminal": terminal, "sticky": sticky}
    )
    size = chains * (draws or _DRAWS) * sum(v.free.size for v in dataset.structure.learned)
    if size > MOST_STORED:
        raise ValueError(
            f"The draws would hold {size:,} numbers, more than the limit of {MOST_STORED:,}. "
            "Lower draws= or chains=, or use bh.baum_welch"
        )
    # Group terms have no useful mode, so the search leaves them out.
    grouped = [v for x in dataset.structure.group_effects for v in x.variables]
    trainer = Trainer(dataset, held=grouped)
    runs = best_runs(trainer, n_starts, rng, 200, 1e-3, bool(sampler.progressbar))
    target = _target(dataset, runs[0].values)
    model = partial(pymc_model, dataset, target.space, target.scales)
    began = perf_counter()

    def sample(plan: Plan) -> Posterior:
        idata, values = sampler.run(target, model, plan, int(rng.integers(2**31)))
        sampled = idata.posterior.to_dataset().assign_attrs(sampling_time=perf_counter() - began)
        values = relabel.relabelled(dataset, values)
        idata["posterior"] = trace.posterior_group(dataset, values, sampled)
        return Posterior._of(dataset, idata, model)

    plan = Plan(draws or _DRAWS, tune, sampler.target_accept or (0.9 if grouped else 0.8))
    ample = target.dense and dataset.n_observed >= _AMPLE * target.space.size
    brief = tune is None and ample and not grouped and sampler.is_direct(target)
    posterior = sample(plan._replace(tune=_SHORT_TUNE) if brief else plan)
    if sampler.target_accept is None and (count := checks.divergences(posterior.idata)):
        sampler.say(
            f"The sampler had {count} divergence(s), so it is starting again with smaller steps "
            f"(target_accept={_CAREFUL}). Give target_accept= to keep a first run."
        )
        posterior = sample(plan := plan._replace(target_accept=_CAREFUL))
    if draws is None and compute_convergence_checks and posterior._convergence.needs_more_draws:
        r_hat, _, ess, _ = posterior._convergence
        sampler.say(
            f"The largest R-hat is {r_hat:.3f} and the least effective sample size {ess:.0f}, so "
            f"the sampler is starting again with {_MORE_DRAWS:,} draws. Give draws= to keep a "
            "first run."
        )
        posterior = sample(plan._replace(draws=_MORE_DRAWS))
    posterior.modes, posterior._runs = _modes(dataset, runs), runs
    if compute_convergence_checks:
        for problem in posterior.diagnose():
            warn(problem)
    return posterior


def _target(dataset: Dataset, best: Values) -> Target:
    """Maximum likelihood often lies on a boundary, so find the posterior's mode from near it."""
    structure = dataset.structure
    anchor = {name: v.start(best[name]) for name, v in structure.variables.items()}
    target = Target(dataset, sampling_space(dataset, anchor))
    spreads = [any(v is x.variables[0] for x in structure.group_effects) for v in structure.learned]
    target.whiten(np.repeat(spreads, [v.size for v in structure.learned]))
    return target


def dataset_for(y: Any, emission: Family, n_states: int | None, options: dict) -> Dataset:
    """The model and a private copy of the data, from those of `options` that describe them."""
    data = {name: options[name] for name in KEYWORDS if name in options}
    chain = {name: options[name] for name in ("states", "terminal", "sticky") if name in options}
    initial, transition = options.get("initial"), options.get("transition")
    dataset = training_data(
        y, emission, initial, transition, data, keep=True, n_states=n_states, **chain
    )
    if not dataset.structure.learned:
        raise ValueError("Every parameter is known, so there is nothing to fit; use bh.HMM")
    return dataset


def _modes(dataset: Dataset, runs: list[Run]) -> list[tuple[float, HMM]]:
    structure = dataset.structure
    modes: list[tuple[float, HMM]] = []
    for run in runs:
        finished = run.reason != DROPPED and np.isfinite(run.objective)
        if finished and all(abs(run.log_likelihood - x) > 0.05 for x, _ in modes):
            modes.append((run.log_likelihood, HMM._of(structure, run.values)))
    return modes
