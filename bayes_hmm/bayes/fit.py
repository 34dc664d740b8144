"""From data to a checked posterior in one call."""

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
from bayes_hmm.emissions import Family
from bayes_hmm.hmm import HMM
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parallel import threads
from bayes_hmm.parameters.regression import Linear
from bayes_hmm.parameters.space import Space
from bayes_hmm.training.baum_welch import best_runs, training_data
from bayes_hmm.training.result import warn
from bayes_hmm.training.run import DROPPED, Run
from bayes_hmm.training.starts import Starts
from bayes_hmm.training.steps import Trainer, Values

_DATA = ("lengths", "groups", "covariates", "times", "known_states")
_CAREFUL = 0.98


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
    draws: int = 1000,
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
    draws, tune, chains, cores, random_seed, progressbar, compute_convergence_checks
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
    if min(draws, chains) < 1:
        raise ValueError("draws and chains must be at least 1")
    data = {name: options.pop(name) for name in _DATA if name in options}
    dataset = _dataset(
        y, emission, initial, transition, data, n_states=n_states, states=states, sticky=sticky
    )
    structure, rng = dataset.structure, np.random.default_rng(random_seed)
    progressbar = not options.pop("quiet", False) and progressbar
    spreads = [v for x in structure.everything if isinstance(x, Linear) for v in x.variables[1:]]
    runs = best_runs(Trainer(dataset, held=spreads), n_starts, rng, 200, 1e-3, bool(progressbar))

    # Maximum likelihood often lies on a boundary, so find the posterior's own mode from near it.
    anchor = {name: v.start(runs[0].values[name]) for name, v in structure.variables.items()}
    space = Space(structure.learned, anchor)
    target = Target(dataset, space)
    frozen = [v in spreads and v.name.endswith("_sigma") for v in space.variables]
    target.whiten(np.repeat(frozen, [v.size for v in space.variables]))
    model = partial(pymc_model, dataset, space, target.scales)

    settings = options.pop("nuts", {})
    target_accept = settings.get("target_accept", target_accept)
    common = {
        "draws": draws,
        "tune": tune,
        "chains": chains,
        "progressbar": progressbar,
        "cores": cores or min(chains, threads()),
    }
    began = perf_counter()
    for accept in [target_accept] if target_accept else [0.9 if spreads else 0.8, _CAREFUL]:
        run = {
            **common,
            "seed": int(rng.integers(2**31)),
            "settings": settings | {"target_accept": accept},
        }
        if options or target.program.kernel is None:
            idata, values = _with_pymc(model(), target, **run, **options)
        else:
            idata, values = _with_kernel(target, **run)
        if not checks.divergences(idata):
            break
    attrs = idata.posterior.attrs | {"sampling_time": perf_counter() - began}
    idata["posterior"] = trace.posterior_group(dataset, relabel.relabelled(dataset, values), attrs)
    idata["observed_data"] = trace.observed_group(dataset)

    posterior = Posterior._of(dataset, idata, model)
    posterior.modes = _modes(dataset, runs)
    if compute_convergence_checks:
        posterior._rivals = checks.rival_modes(dataset, runs, posterior._draws)
        for problem in posterior.diagnose():
            warn(problem)
    return posterior


def _dataset(*arguments: Any, **options: Any) -> Dataset:
    dataset = training_data(*arguments, **options)
    if not dataset.structure.learned:
        raise ValueError("Every parameter is known, so there is nothing to fit; use bh.HMM")
    return dataset


def _with_kernel(target: Target, settings: dict, **options: Any) -> tuple[xr.DataTree, Values]:
    settings = {"maxdepth" if name == "max_treedepth" else name: x for name, x in settings.items()}
    idata = nuts.sample(target, **options, **settings)
    z = idata.posterior["z"].to_numpy()
    if z.shape[1] < options["draws"] or np.isnan(z).any():
        raise KeyboardInterrupt  # nutpie swallows it, and returns what it has.
    values = target.space.many_values(target.theta(z.reshape(-1, z.shape[2])))
    return idata, {name: x.reshape(*z.shape[:2], *x.shape[1:]) for name, x in values.items()}


def _with_pymc(
    model: pm.Model, target: Target, settings: dict, seed: int, **options: Any
) -> tuple[xr.DataTree, Values]:
    options.setdefault("initvals", target.space.values(target.theta(np.zeros(target.space.size))))
    idata = pm.sample(
        model=model, random_seed=seed, nuts=settings, compute_convergence_checks=False, **options
    )
    return idata, {v.name: idata.posterior[v.name].to_numpy() for v in target.space.variables}


def _modes(dataset: Dataset, runs: list[Run]) -> list[tuple[float, HMM]]:
    structure, modes = dataset.structure, []
    for run in runs:
        if (
            run.reason != DROPPED
            and np.isfinite(run.objective)
            and all(abs(run.log_likelihood - x) > 0.05 for x, _ in modes)
        ):
            modes.append(
                (run.log_likelihood, HMM(*structure.export(run.values), structure.states.names))
            )
    return modes
