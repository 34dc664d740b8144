"""Data and shortcuts that the tests of the Bayesian side share."""

import numpy as np
import xarray as xr

import bayes_hmm as bh
from bayes_hmm.distribution import densities

PYTHON = {"mode": densities.PYTHON}  # PyMC's Numba build of a model takes many seconds.
STATES = np.tile(np.repeat([0, 1], 25), 4)
Y = 4.0 * STATES + np.random.default_rng(0).normal(size=200)


def quick_fit(*arguments, **options):
    defaults = {"draws": 100, "tune": 150, "chains": 2, "n_starts": 4, "random_seed": 1}
    quiet = {"progressbar": False, "compute_convergence_checks": False}
    return bh.fit(*arguments, **defaults | quiet | options)


def flat(posterior):
    """Each variable's draws, with the chains end to end."""
    variables = posterior.idata.posterior.data_vars
    return {name: x.to_numpy().reshape(-1, *x.shape[2:]) for name, x in variables.items()}


def each_draw(posterior):
    draws = flat(posterior)
    return [dict(zip(draws, values, strict=True)) for values in zip(*draws.values(), strict=True)]


def as_idata(model, **draws):
    """Arrays of shape (chain, draw, ...), as a sampler would return them for `model`."""
    variables = {}
    for name, x in draws.items():
        unnamed = [f"{name}_dim_{axis}" for axis in range(x.ndim - 2)]
        variables[name] = (("chain", "draw", *model.named_vars_to_dims.get(name, unnamed)), x)
    group = xr.Dataset(variables)
    coords = {dim: list(model.coords.get(dim) or range(n)) for dim, n in group.sizes.items()}
    return xr.DataTree.from_dict({"posterior": group.assign_coords(coords)})


def assert_recovered(draws, truth):
    """The truth is within four posterior standard deviations; known entries are equal."""
    error = abs(draws.mean(0) - truth)
    assert (error <= 4 * draws.std(0) + 1e-12).all(), (draws.mean(0), draws.std(0), truth)
