"""The density that `fit` samples, against the PyMC model that it hands back."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_hmm as bh
from bayes_hmm.bayes.density import Target
from bayes_hmm.bayes.pymc_model import pymc_model
from bayes_hmm.parameters.space import Space
from bayes_hmm.training.baum_welch import training_data
from bayes_hmm.training.starts import Starts
from bayes_hmm.training.steps import Trainer
from tests.bayes.helpers import PYTHON, Y

NAN = np.nan
RNG = np.random.default_rng(0)
SHORT = Y[15:35]
COVARIATES = pd.DataFrame({"x": RNG.normal(50, 10, 20), "id": np.repeat(list("abcd"), 5)})
TABLE = pd.DataFrame(
    {
        "u": SHORT,
        "v": RNG.normal(size=20),
        "angle": RNG.vonmises(3, 2, 20),
        "hit": RNG.integers(2, size=20),
    }
)

# Between them, these hold every kind of variable.
MODELS = {
    "defaults": {
        "y": TABLE,
        "emission": bh.Independent(place=bh.MvNormal(), angle=bh.VonMises(), hit=bh.Bernoulli()),
        "sticky": 3.0,
    },
    "known entries": {
        "y": SHORT,
        "emission": bh.Normal([NAN, 4, NAN], bh.Shared()),
        "initial": "stationary",
        "transition": [[NAN, NAN, 0], [0.1, NAN, NAN], [NAN, NAN, NAN]],
        "n_states": 3,
    },
    "priors": {
        "y": SHORT,
        "emission": bh.StudentT(
            pm.Uniform.dist(2, 30),
            pm.TruncatedNormal.dist([0, 4], 2, upper=6),
            pm.HalfNormal.dist(),
        ),
        "initial": pm.Dirichlet.dist([0.5, 3]),
        "transition": bh.Rates(pm.Exponential.dist(2)),
        "times": RNG.exponential(size=20).cumsum(),
    },
    "regressions": {
        "y": SHORT,
        "emission": bh.Normal(
            bh.Regression("x + (1 | id)", shared=["x"]),
            bh.Regression("1", pm.Normal.dist(0, 0.5)),
        ),
        "initial": bh.Regression("x"),
        "transition": bh.Regression("x + (1 | id)"),
        "covariates": COVARIATES,
        "groups": "id",
    },
}


def parts(y, emission, initial=None, transition=None, n_states=2, sticky=0.0, **data):
    dataset = training_data(
        y, emission, initial, transition, data, n_states=n_states, sticky=sticky
    )
    rng = np.random.default_rng(0)
    space = Space(dataset.structure.learned, Starts(Trainer(dataset), rng).make(0, rng).values)
    return dataset, space


def jacobian(function, x, step=1e-5):
    return np.array([function(x + d) - function(x - d) for d in step * np.eye(len(x))]) / (2 * step)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_the_sampled_density_is_the_models(name):
    dataset, space = parts(**MODELS[name])
    target, model = Target(dataset, space), pymc_model(dataset, space)
    outputs = [model.logp(), model.logp(jacobian=False), model.dlogp()]
    evaluate = model.compile_fn(outputs, **PYTHON)
    stops = np.cumsum([v.size for v in space.variables])[:-1]

    def entries(z):
        return np.concatenate([x.ravel() for x in space.values(target.theta(z)).values()])

    offsets = []
    for z in np.random.default_rng(1).normal(0, 0.3, (4, space.size)):
        point = zip(model.value_vars, np.split(target.theta(z), stops), strict=True)
        transformed, plain, slope = evaluate({x.name: part for x, part in point})
        # The learned entries fill a flat subspace, whose volume element needs no formula of ours.
        log_volume = np.log(np.linalg.svd(jacobian(entries, z), compute_uv=False)).sum()
        value, gradient = target(z)
        offsets.append([value - transformed, value - plain - log_volume])
        assert_allclose(gradient, slope, rtol=1e-8, atol=1e-8)
    assert_allclose(np.ptp(offsets, axis=0), 0, atol=1e-6)
    assert_allclose(gradient, jacobian(lambda z: target(z)[0], z), rtol=1e-5, atol=1e-5)


def test_the_default_model_is_the_documented_one():
    model = bh.build_model(Y, bh.Normal(), 2, sticky=3)
    values = {
        "initial": [0.2, 0.8],
        "transition": [[0.9, 0.1], [0.3, 0.7]],
        "mu": [0.5, 3.0],
        "sigma": [1.5, 0.7],
    }
    expected = {
        "initial": 0.0,
        "transition": stats.beta(4, 1).logpdf([0.9, 0.7]).sum(),
        "mu": stats.norm(Y.mean(), 2.5 * Y.std()).logpdf(values["mu"]).sum(),
        "sigma": stats.lognorm(1.5, scale=Y.std()).logpdf(values["sigma"]).sum(),
    }
    for name, x in values.items():
        found = pm.logp(model[name], np.array(x)).sum().eval(**PYTHON)
        assert_allclose(found, expected[name], atol=1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_prior_draws_respect_what_is_known(name):
    dataset, space = parts(**MODELS[name])
    model = pymc_model(dataset, space)
    idata = pm.sample_prior_predictive(3, model=model, random_seed=1, compile_kwargs=PYTHON)
    for variable in space.variables:
        draws = idata.prior[variable.name].to_numpy()[0]
        assert (draws == variable.known)[:, ~variable.free].all()
        assert np.ptp(draws, axis=0)[variable.free].all()
    assert idata.prior_predictive["y"].shape == (1, 3, *np.shape(MODELS[name]["y"]))


@pytest.mark.slow
def test_a_sparse_prior_has_a_finite_density_where_transitions_round_to_zero():
    sparse = pm.Dirichlet.dist(np.full((2, 2), 0.05))
    dataset, space = parts(SHORT, bh.Normal(), transition=sparse)
    target, z = Target(dataset, space), np.zeros(space.size)
    z[1:3] = -900
    assert (space.values(target.theta(z))["transition"] < 1e-280).sum() == 2
    model = pymc_model(dataset, space)
    point = model.initial_point() | {"transition_standardised__": target.theta(z)[1:3]}
    for value, gradient in (
        target(z),
        model.compile_fn([model.logp(), model.dlogp()], **PYTHON)(point),
    ):
        assert np.isfinite(value)
        assert np.isfinite(gradient).all()


@pytest.mark.slow
def test_a_two_state_model_compiles_quietly(capfd, caplog):
    y = np.repeat([0.0, 4.0, 0.0], 10) + np.sin(np.arange(30))
    for data in (y, -y):  # Which entry of a row is the reference depends on the data.
        model = bh.build_model(data, bh.Normal(), 2)
        assert np.isfinite(model.compile_logp()(model.initial_point()))
    assert not capfd.readouterr().err + caplog.text
