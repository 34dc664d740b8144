"""Default priors do not overrule the data."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_hmm as bh
from tests.bayes.helpers import PYTHON, assert_recovered, flat, quick_fit


@pytest.mark.slow
def test_moves_have_the_exact_posterior_of_one_stay_and_under_one_exit():
    states = np.repeat([0, 1, 2, 3, 4, 0, 2], 50)
    known = bh.Normal(np.arange(5.0), 1)
    posterior = quick_fit(states * 1.0, known, known_states=states, draws=1000, sticky=3)
    counts = np.zeros((5, 5))
    np.add.at(counts, (states[:-1], states[1:]), 1)
    a, draws = counts + np.where(np.eye(5), 1 + 3, 0.65 / 4), flat(posterior)["transition"]
    uniform = stats.beta.cdf(draws, a, a.sum(1, keepdims=True) - a)
    assert_allclose(uniform.mean(0), 0.5, atol=0.04)
    assert_allclose((uniform < 0.1).mean(0), 0.1, atol=0.04)


def test_a_large_alphabet_weighs_four_observations():
    y = np.repeat([3, 7, 11], [60, 30, 10])
    p = flat(quick_fit(y, bh.Categorical(symbols=500), 1, draws=400))["p"][:, 0]
    assert_allclose(p[:, [3, 7, 11]].mean(0), np.array([60, 30, 10]) / 104, atol=0.01)
    assert (p > 0).all()


def test_the_mode_under_sticky_adds_stays_and_nothing_else():
    states = np.repeat([0, 1, 2, 0, 2], 10)
    known = bh.Normal(np.arange(3.0), 1)
    hmm = bh.baum_welch(states * 1.0, known, known_states=states, sticky=5, random_seed=0).hmm
    assert_allclose(hmm.transition[0], np.array([18 + 5, 1, 1]) / 25, atol=1e-6)


RARE = np.r_[np.zeros(1000, int), np.ones(12, int), np.zeros(1000, int)]


@pytest.mark.parametrize("family", ["Normal", "Poisson", "MvNormal"])
@pytest.mark.slow
def test_a_rare_state_far_from_the_rest_is_believed(family):
    rng = np.random.default_rng(0)
    y, name, truth = {
        "Normal": (rng.normal(500 * RARE, 1 + 99 * RARE), "mu", 500),
        "Poisson": (rng.poisson(np.where(RARE, 0.1, 5000)), "mu", 0.1),
        "MvNormal": (
            rng.normal(size=(len(RARE), 2)) * (1 + 99 * RARE[:, None]),
            "cov",
            1e4 * np.eye(2),
        ),
    }[family]
    draws = flat(quick_fit(y, getattr(bh, family)(), 2, known_states=RARE, draws=300))[name][:, 1]
    low, high = np.quantile(draws, [0.025, 0.975], axis=0)
    assert ((low < truth) & (truth < high)).all()
    assert_recovered(draws, truth)


@pytest.mark.slow
def test_covariances_are_drawn_from_the_prior_that_is_sampled():
    """Its log scales are normal, and its correlations uniform."""
    y = np.random.default_rng(0).normal(size=(50, 2)) * [1, 100]
    data = {"transition": np.eye(2), "initial": [1, 0]}  # The second state holds no data.
    sampled = flat(quick_fit(y, bh.MvNormal(), draws=1000, **data))["cov"][:, 1]
    model = bh.build_model(y, bh.MvNormal(), **data)
    drawn = pm.draw(model["cov"], 2000, random_seed=0, **PYTHON)[:, 1]
    for cov in (sampled, drawn):
        sd = np.sqrt(cov[:, [0, 1], [0, 1]])
        assert_allclose(np.log(sd).mean(0), np.log(y.std(0)), atol=0.2)
        assert_allclose(np.log(sd).std(0), 1.5, atol=0.15)
        assert_allclose(
            np.quantile(cov[:, 0, 1] / sd.prod(1), [0.1, 0.5, 0.9]), [-0.8, 0, 0.8], atol=0.1
        )
