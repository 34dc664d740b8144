"""The PyMC model of a Dirichlet prior whose concentrations are below 1."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_hmm as bh
from bayes_hmm.bayes.density import Target
from bayes_hmm.bayes.pymc_model import pymc_model
from bayes_hmm.parameters.space import Space
from tests.bayes.helpers import PYTHON

A = np.array([0.002, 0.5, 2.0])


def model(name="x"):
    family = bh.Independent(**{name: bh.Categorical(pm.Dirichlet.dist(A)), "z": bh.Normal(0, 1)})
    return bh.build_model(np.array([[1, 0.0], [2, 0.0], [2, 0.0]]), family, 1)


@pytest.mark.slow
def test_the_density_is_that_of_fit_even_where_the_probabilities_underflow():
    dataset = model()["y"].owner.op.dataset
    space = Space(dataset.structure.learned, {"x_p": A[None] / A.sum()}, {"x_p": np.ones((1, 3))})
    built, target = pymc_model(dataset, space), Target(dataset, space)
    (name,) = built.initial_point()
    density = built.compile_fn([built.logp(), built.dlogp()], **PYTHON)
    origin = target.theta(np.zeros(2))
    for theta in np.array([[0.3, -0.2], [-8, 1], [-30, 0.5], [-100, -3]]):
        for found, expected in zip(density({name: theta}), target(theta - origin), strict=True):
            assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.parametrize(
    "mode", [PYTHON, pytest.param({}, marks=pytest.mark.slow)], ids=["Python", "Numba"]
)
def test_prior_draws_follow_the_dirichlet(mode):
    built = model("0")
    draws = pm.sample_prior_predictive(300, model=built, random_seed=1, compile_kwargs=mode)
    p = draws.prior["0_p"].to_numpy().reshape(-1, 3)
    assert_allclose(p.sum(1), 1)
    assert stats.kstest(p[:, 1], stats.beta(A[1], A.sum() - A[1]).cdf).pvalue > 1e-3
    seen = draws.prior_predictive["y"].to_numpy()[0, :, :, 0]
    assert np.corrcoef((seen == 1).mean(1), p[:, 1])[0, 1] > 0.5
