"""Covariates, lags, continuous time and individuals through `fit`."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import bayes_hmm as bh
from tests.bayes.helpers import assert_recovered, each_draw, flat, quick_fit

RNG = np.random.default_rng(0)
N = 400
STICKY = np.array([[0.9, 0.1], [0.15, 0.85]])
HALF = np.array([0.5, 0.5])
pytestmark = pytest.mark.slow


class Model(NamedTuple):
    make: object  # From the parameters, by name, to the arguments of an HMM.
    truth: dict
    data: dict
    future: dict


def covariates(initial=None, transition_coefficients=None, mu_coefficients=None, sigma=None):
    family = bh.Normal(bh.Regression("x", mu_coefficients), sigma)
    return initial, bh.Regression("x", transition_coefficients), family


def lags(initial=None, transition=None, mu_coefficients=None, sigma=None):
    return initial, transition, bh.Normal(bh.Regression("1", mu_coefficients, lags=1), sigma)


def rates(initial=None, rates=None, mu=None):
    return initial, bh.Rates(rates), bh.Poisson(mu)


MODELS = {
    "covariates": Model(
        covariates,
        {
            "transition_coefficients": np.array([[[0, 0], [-7, 0.005]], [[2, -0.004], [0, 0]]]),
            "mu_coefficients": np.array([[-2, 0.002], [8, -0.003]]),
            "sigma": np.array([1, 0.7]),
        },
        {"covariates": pd.DataFrame({"x": RNG.normal(1000, 200, N)})},
        {"future_covariates": {"x": [700.0, 1400.0] * 2}},
    ),
    "lags": Model(
        lags,
        {
            "transition": STICKY,
            "mu_coefficients": np.array([[0, 0.6], [6, -0.2]]),
            "sigma": np.array([0.5, 1]),
        },
        {},
        {},
    ),
    "rates": Model(
        rates,
        {"rates": np.array([[0, 0.1], [0.2, 0]]), "mu": np.array([2.0, 12.0])},
        {"times": pd.Timestamp("2020") + pd.to_timedelta(RNG.integers(1, 48, N).cumsum(), "h")},
        {"future_times": pd.to_datetime(["2022-01-01", "2022-01-02"] * 2)},
    ),
}


class Fitted(NamedTuple):
    model: Model
    y: np.ndarray
    data: dict
    posterior: bh.Posterior
    hmms: list


@pytest.fixture(scope="module", params=MODELS)
def fitted(request):
    model = MODELS[request.param]
    data = model.data | {"lengths": [150, 250]}
    y, _ = bh.HMM(*model.make(HALF, **model.truth)).sample(N, random_seed=1, **data)
    initial, transition, family = model.make()
    posterior = quick_fit(y, family, 2, initial=initial, transition=transition, draws=30, **data)
    hmms = [bh.HMM(*model.make(**x)) for x in each_draw(posterior)]
    return Fitted(model, y * 1.0, data, posterior, hmms)


def test_coefficients_are_recovered_in_the_users_units(fitted):
    for name, truth in fitted.model.truth.items():
        assert_recovered(flat(fitted.posterior)[name], truth)


def test_decoding(fitted):
    _, y, data, posterior, hmms = fitted
    expected = np.mean([x.smooth(y, **data) for x in hmms], axis=0)
    assert_allclose(posterior.smooth(), expected)
    assert_allclose(posterior.smooth(y, **data), expected)
    path, score = posterior.viterbi()
    assert (path == expected.argmax(1)).mean() > 0.97
    if len(path) == N:
        assert_allclose(score, np.mean([x.path_log_probability(path, y, **data) for x in hmms]))


def test_forecasts(fitted):
    model, y, data, posterior, hmms = fitted
    each = [x.forecast(y, 2, draws=1, **model.future, **data)[1] for x in hmms]
    forecast = posterior.forecast(steps=2, draws=60, **model.future)[1]
    assert_allclose(forecast.state_probabilities, np.mean([x.state_probabilities for x in each], 0))
    assert_allclose(forecast.mean[0], np.mean([x.mean[0] for x in each]))


def test_leaving_out_the_last_step(fitted):
    _, y, data, posterior, hmms = fitted
    masked = np.append(y[:-1], np.nan)
    expected = [x.log_likelihood(y, **data) - x.log_likelihood(masked, **data) for x in hmms]
    assert_allclose(posterior.idata.log_likelihood["y"][..., -1].to_numpy().ravel(), expected)
    assert np.isfinite(posterior.idata.posterior_predictive["y"][0, 0]).all()


def test_transition_probabilities(fitted):
    given = {"covariates": {"covariates": {"x": [800, 1200]}}, "times": {"gap": 2.0}}
    at = next((given[name] for name in fitted.model.data), {})
    expected = np.mean([x.transition_probabilities(**at) for x in fitted.hmms], axis=0)
    assert_allclose(fitted.posterior.transition_probabilities(**at), expected)


def test_saving(fitted, tmp_path):
    model, y, data, posterior, _ = fitted
    posterior.save(tmp_path / "posterior.nc")
    loaded = bh.load(tmp_path / "posterior.nc")
    assert_allclose(loaded.smooth(), posterior.smooth())
    assert_allclose(loaded.smooth(y, **data), posterior.smooth())
    options = {"steps": 2, "draws": 20, "random_seed": 1, **model.future}
    assert_allclose(loaded.forecast(**options)[0].draws, posterior.forecast(**options)[0].draws)


NAMES = np.array(list("abcdefgh"))
SHIFTS = RNG.normal(0, 0.7, (8, 2))
WHO = np.tile(np.repeat(np.arange(8), 40), 2)  # Two sequences for each individual.
PATH = np.tile(np.repeat([0, 1], 10), 32)
LEVELS = 6.0 * PATH + SHIFTS[WHO, PATH] + RNG.normal(0, 0.5, 640)


@pytest.fixture(scope="module")
def individuals():
    varied = bh.Regression("1 + (1 | id)")
    data = {"covariates": {"id": NAMES[WHO]}, "lengths": [40] * 16}
    return quick_fit(LEVELS, bh.Normal(varied), 2, transition=varied, **data)


def own_hmm(draw, individual):
    def predictor(name):
        effect = draw[f"{name}_id_sigma"] * draw[f"{name}_id_offset"][individual]
        return draw[f"{name}_coefficients"][..., 0] + effect

    odds = np.exp(predictor("transition"))
    family = bh.Normal(predictor("mu"), draw["sigma"])
    return bh.HMM(draw["initial"], odds / odds.sum(1, keepdims=True), family)


def test_each_individuals_means_are_recovered(individuals):
    draws = flat(individuals)
    effects = draws["mu_id_sigma"][:, None] * draws["mu_id_offset"]
    assert_recovered(draws["mu_coefficients"][:, None, :, 0] + effects, SHIFTS + np.array([0, 6]))
    assert list(individuals.idata.posterior["id"]) == list(NAMES)
    assert_array_equal(individuals.viterbi()[0], PATH)


def test_an_individuals_sequences_share_its_effects(individuals):
    sequences = LEVELS.reshape(16, 40)[[2, 10]]
    each = [
        own_hmm(x, 2).log_likelihood(sequences, per_sequence=True) for x in each_draw(individuals)
    ]
    found = individuals.log_likelihood(per_sequence=True)[[2, 10]]
    assert_allclose(found, logsumexp(each, 0, 1 / 200))


def test_a_new_individual_is_drawn_from_the_population(individuals, tmp_path):
    def spread(posterior, name, **options):
        who = {"id": [name]}
        known = {"known_states": [0], "covariates": who, "future_covariates": who, "random_seed": 1}
        forecast = posterior.forecast([np.nan], draws=2000, **known, **options)
        return forecast.draws[forecast.states == 0].var()

    with pytest.raises(ValueError, match="'z'.*new_groups=True"):
        spread(individuals, "z")
    draws = flat(individuals)
    within = np.mean(draws["sigma"][:, 0] ** 2)
    between = np.mean(draws["mu_id_sigma"][:, 0] ** 2) + draws["mu_coefficients"][:, 0].var()
    assert_allclose(spread(individuals, "a"), within, rtol=0.2)
    assert_allclose(spread(individuals, "z", new_groups=True), within + between, rtol=0.3)
    individuals.save(tmp_path / "posterior.nc")
    loaded = bh.load(tmp_path / "posterior.nc")
    assert spread(loaded, "z", new_groups=True) == spread(individuals, "z", new_groups=True)
    assert_allclose(loaded.smooth(), individuals.smooth())
