"""From data to a checked posterior in one call."""

import inspect
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from bayes_hmm.bayes import checks, nuts, relabel, trace
from bayes_hmm.bayes.density import Target
from bayes_hmm.bayes.posterior import Posterior
from bayes_hmm.bayes.pymc_model import pymc_model
from bayes_hmm.data.reading import KEYWORDS
from bayes_hmm.emissions import Family
from bayes_hmm.hmm import HMM
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parallel import serial_blas, threads
from bayes_hmm.parameters.regression import Linear
from bayes_hmm.parameters.space import Space
from bayes_hmm.parameters.variables import Variable
from bayes_hmm.training.baum_welch import best_runs, training_data
from bayes_hmm.training.result import warn
from bayes_hmm.training.run import DROPPED, Run
from bayes_hmm.training.starts import Starts
from bayes_hmm.training.steps import Trainer, Values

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
    sticky: float = 0.0,
    **data: Any,
) -> pm.Model:
    """Return the PyMC model that `fit` would sample, for prior predictive checks or your own run.

    The parameters are those of `fit`. Pass the model and its draws to `Posterior`.
    """
    dataset = _dataset(
        y, emission, initial, transition, data, n_states=n_states, states=states, sticky=sticky
    )
    rng = np.random.default_rng(0)
    anchor = Starts(Trainer(dataset), rng).make(0, rng).values
    return pymc_model(dataset, Space(dataset.structure.learned, anchor))


@serial_blas
def fit(
    y: Any,
    emission: Family,
    n_states: int | None = None,
    *,
    initial: Any = None,
    transition: Any = None,
    states: Sequence | None = None,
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
    y, emission, n_states, initial, transition, states, n_starts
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
        Any other, such as ``nuts_sampler`` or ``backend="jax"``, goes to `pymc.sample`.

    Returns
    -------
    Posterior
    """
    settings = options.pop("nuts", {})
    target_accept = settings.get("target_accept", target_accept)
    if any(count is not None and count < 1 for count in (draws, chains, cores, n_starts)):
        raise ValueError("draws, chains, cores and n_starts must be at least 1")
    if target_accept is not None and not 0 < target_accept < 1:
        raise ValueError(f"target_accept must be between 0 and 1, not {target_accept!r}")
    data = {name: options.pop(name) for name in KEYWORDS if name in options}
    for name in options.keys() - inspect.signature(pm.sample).parameters.keys():
        raise TypeError(f"Unexpected keyword {name}=, which neither bh.fit nor pm.sample takes")
    dataset = _dataset(
        y, emission, initial, transition, data, n_states=n_states, states=states, sticky=sticky
    )
    rng = np.random.default_rng(random_seed)
    progressbar = not options.pop("quiet", False) and progressbar
    # Group terms have no useful mode, so the search leaves them out.
    grouped = [
        v for x in dataset.structure.everything if isinstance(x, Linear) for v in x.variables[1:]
    ]
    runs = best_runs(Trainer(dataset, held=grouped), n_starts, rng, 200, 1e-3, bool(progressbar))
    target = _target(dataset, runs[0].values, grouped)
    model = partial(pymc_model, dataset, target.space, target.scales)

    through_pymc = bool(options) or target.program.kernel is None
    options |= {"draws": draws or _DRAWS, "tune": tune, "chains": chains}
    options |= {"progressbar": progressbar, "cores": cores or min(chains, threads())}
    settings = settings | {"target_accept": target_accept or (0.9 if grouped else 0.8)}
    began = perf_counter()

    def sample() -> Posterior:
        seed = int(rng.integers(2**31))
        if through_pymc:
            idata, values = _with_pymc(model(), target, settings, seed, options)
        else:
            idata, values = _with_kernel(target, settings, seed, options)
        sampled = idata.posterior.to_dataset().assign_attrs(sampling_time=perf_counter() - began)
        values = relabel.relabelled(dataset, values)
        idata["posterior"] = trace.posterior_group(dataset, values, sampled)
        return Posterior._of(dataset, idata, model)

    ample = target.dense and dataset.n_observed >= _AMPLE * target.space.size
    if tune is None and ample and not (grouped or through_pymc):
        options["tune"] = _SHORT_TUNE
    posterior = sample()
    options["tune"] = tune
    if target_accept is None and checks.divergences(posterior.idata):
        settings["target_accept"] = _CAREFUL
        posterior = sample()
    if draws is None and compute_convergence_checks and posterior._convergence.needs_more_draws:
        options["draws"] = _MORE_DRAWS
        posterior = sample()
    posterior.modes, posterior._runs = _modes(dataset, runs), runs
    if compute_convergence_checks:
        for problem in posterior.diagnose():
            warn(problem)
    return posterior


def _target(dataset: Dataset, best: Values, grouped: list[Variable]) -> Target:
    """Maximum likelihood often lies on a boundary, so find the posterior's mode from near it."""
    structure = dataset.structure
    anchor = {name: v.start(best[name]) for name, v in structure.variables.items()}
    target = Target(dataset, Space(structure.learned, anchor))
    spreads = [v in grouped and v.name.endswith("_sigma") for v in structure.learned]
    target.whiten(np.repeat(spreads, [v.size for v in structure.learned]))
    return target


def _dataset(*arguments: Any, **options: Any) -> Dataset:
    dataset = training_data(*arguments, **options)
    if not dataset.structure.learned:
        raise ValueError("Every parameter is known, so there is nothing to fit; use bh.HMM")
    return dataset


def _with_kernel(
    target: Target, settings: dict, seed: int, options: dict
) -> tuple[xr.DataTree, Values]:
    settings = {"maxdepth" if name == "max_treedepth" else name: x for name, x in settings.items()}
    idata = nuts.sample(target, seed=seed, **options, **settings)
    z = idata.posterior["z"].to_numpy()
    if z.shape[1] < options["draws"] or np.isnan(z).any():
        raise KeyboardInterrupt  # nutpie swallows it, and returns what it has.
    return idata, target.space.many_values(target.theta(z.reshape(-1, z.shape[2])))


def _with_pymc(
    model: pm.Model, target: Target, settings: dict, seed: int, options: dict
) -> tuple[xr.DataTree, Values]:
    mode = target.space.values(target.theta(np.zeros(target.space.size)))
    options = {"initvals": mode, "compute_convergence_checks": False} | options
    idata = pm.sample(model=model, random_seed=seed, nuts=settings, **options)
    return idata, trace.flattened(idata.posterior.to_dataset(), mode)


def _modes(dataset: Dataset, runs: list[Run]) -> list[tuple[float, HMM]]:
    structure = dataset.structure
    modes: list[tuple[float, HMM]] = []
    for run in runs:
        finished = run.reason != DROPPED and np.isfinite(run.objective)
        if finished and all(abs(run.log_likelihood - x) > 0.05 for x, _ in modes):
            hmm = HMM(*structure.export(run.values), structure.states.names)
            modes.append((run.log_likelihood, hmm))
    return modes
