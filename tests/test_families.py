"""The contract that every family keeps."""

import numpy as np
import pytest
from scipy import stats

import bayes_hmm as bh
from tests.enumeration import Enumeration
from tests.families import FAMILIES, INITIAL, OWN_FAMILIES, TRANSITION, with_gaps

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=FAMILIES)
def case(request):
    return FAMILIES[request.param]


def test_density_matches_scipy_with_and_without_gaps(case):
    hmm, rng = case.hmm, np.random.default_rng(0)
    complete = np.array(hmm.sample(80, random_seed=rng)[0], float)
    for y in (complete, with_gaps(complete, rng, 0.4)):
        each = [Enumeration(INITIAL, TRANSITION, x) for x in np.split(case.log_density(y), 10)]
        found = hmm.log_likelihood(y, lengths=[8] * 10, per_sequence=True)
        np.testing.assert_allclose(found, [x.log_likelihood for x in each], rtol=1e-10)


def test_draws_follow_the_law_of_their_state(case):
    y, states = case.hmm.sample(6000, random_seed=1)
    for state, law in enumerate(case.laws):
        own = np.array(y, float)[states == state]
        # Whatever the law, its mid-distribution function averages a half over its own draws.
        scores = law.mid_cdf(own)
        assert (abs(scores.mean(0) - 0.5) < 4 * scores.std(0) / np.sqrt(len(own))).all()
        for column, upto in zip(own.reshape(len(own), -1).T, np.atleast_2d(scores.T), strict=True):
            found = (stats.rankdata(column) - 0.5) / len(column)
            assert abs(found - upto).max() < 2 / np.sqrt(len(own))


def test_forecast_mean_matches_scipy(case):
    y = case.hmm.sample(6, random_seed=2)[0]
    law = Enumeration(INITIAL, TRANSITION, case.log_density(y)).filtered[-1] @ TRANSITION
    forecast = case.hmm.forecast(y, draws=20_000, random_seed=0)
    expected = law @ np.array([x.mean for x in case.laws])
    if case in (FAMILIES["own-Rayleigh"], FAMILIES["own-LogLogistic"]):  # Averaged over draws.
        assert abs(forecast.mean[0] - expected) < 4 * forecast.draws.std() / np.sqrt(20_000)
    else:
        for at in case.hmm.emission.angles():  # Their mean is the circular mean of the draws.
            expected = np.array(expected)
            expected[at] = stats.circmean(forecast.draws[:, 0, *at].astype(float), np.pi, -np.pi)
        np.testing.assert_allclose(np.asarray(forecast.mean)[0], expected, rtol=1e-9)


def test_pseudo_residuals_match_scipy(case):
    rng = np.random.default_rng(3)
    y = with_gaps(case.hmm.sample(8, random_seed=rng)[0], rng, 0.3)
    if case is FAMILIES["own-Rayleigh"]:
        with pytest.raises(NotImplementedError, match="Rayleigh.*logcdf"):
            case.hmm.pseudo_residuals(y)
        return
    weights = np.exp(Enumeration(INITIAL, TRANSITION, case.log_density(y)).held_out)

    def upto(y, share):
        each = np.array([x.mid_cdf(y, share) for x in case.laws])
        return np.einsum("tk,kt...->t...", weights, each)

    chance = upto(y, 0) + np.random.default_rng(4).random(y.shape) * (upto(y, 1) - upto(y, 0))
    for at in case.hmm.emission.angles():  # They count from opposite the mean direction.
        laws = [x.laws[at[0]].law if at else x.law for x in case.laws]
        pulls = [x.expect(lambda angle: np.exp(1j * angle), complex_func=True) for x in laws]
        start = y.copy()
        start[:, *at] = np.angle(-(weights @ pulls))
        chance[:, *at] = (chance - upto(start, 0))[:, *at] % 1
    found = case.hmm.pseudo_residuals(y, random_seed=4)
    np.testing.assert_allclose(found, stats.norm.ppf(chance), atol=1e-7)


def assert_recovered(fitted, case, gain, n_parameters):
    """Twice the gain over the truth is chi-squared at a maximum; a lesser optimum is below 0."""
    assert 0 < 2 * gain < stats.chi2.ppf(0.9999, n_parameters)
    np.testing.assert_allclose(fitted.transition, TRANSITION, atol=0.04)
    fresh = case.hmm.sample(4000, random_seed=5)[0]
    lost = case.hmm.log_likelihood(fresh) - fitted.log_likelihood(fresh)
    assert lost / len(fresh) < 0.02


@pytest.mark.parametrize("gaps", [0, 0.15])
@pytest.mark.slow
def test_baum_welch_recovers_the_model(case, gaps):
    rng = np.random.default_rng(4)
    y = with_gaps(case.hmm.sample(2000, random_seed=rng)[0], rng, gaps)
    result = bh.baum_welch(y, case.blank, 2, n_starts=4, random_seed=0, progressbar=False)
    assert result.converged
    assert result.log_likelihood == pytest.approx(result.hmm.log_likelihood(y), abs=1e-7)
    assert (np.diff(result.history) > -1e-7).all()
    gain = result.log_likelihood - case.hmm.log_likelihood(y)
    assert_recovered(result.hmm, case, gain, result.n_parameters)


@pytest.mark.slow
def test_supervised_recovers_the_model(case):
    y, states = case.hmm.sample(2000, random_seed=6)
    hmm = bh.supervised(y, states, case.blank)
    gain = hmm.path_log_probability(states, y) - case.hmm.path_log_probability(states, y)
    again = bh.baum_welch(y, case.blank, start=hmm, max_iterations=0)
    assert_recovered(bh.HMM(INITIAL, hmm.transition, hmm.emission), case, gain, again.n_parameters)


def test_save_and_load_are_exact(case, tmp_path):
    hmm = case.hmm
    hmm.save(tmp_path / "model.json")
    loaded = bh.load(tmp_path / "model.json", families=OWN_FAMILIES)
    y = hmm.sample(50, random_seed=7)[0]
    assert repr(loaded) == repr(hmm)
    assert loaded.log_likelihood(y) == hmm.log_likelihood(y)
    np.testing.assert_array_equal(loaded.sample(50, random_seed=7)[0], y)


def test_all_missing_has_probability_one(case):
    width = case.laws[0].width
    y = np.full((3, width) if width else 3, np.nan)
    assert case.hmm.log_likelihood(y) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("Poisson", -1, "whole number"),
        ("Poisson", 1.5, "whole number"),
        ("Bernoulli", 2, "0 or 1"),
        ("Binomial", 13, "from 0 to 12"),
        ("Normal", np.inf, "finite"),
        ("Gamma", 0, "HurdleGamma"),
        ("Exponential", -1, "not negative"),
        ("Beta", 1, "between 0 and 1"),
        ("VonMises", 90, "radians"),
        ("Mixture-Gamma", -2, "positive"),
        ("own-Geometric", 0, "one or more"),
    ],
)
def test_observation_outside_the_support_is_named(name, value, message):
    with pytest.raises(ValueError, match=f"step 1 is {value}.*{message}"):
        FAMILIES[name].hmm.log_likelihood(np.array([None, value], object))


def test_zero_rate_and_certain_outcomes_are_exact():
    for family, y in [(bh.Poisson([0, 0]), [0, 0]), (bh.Bernoulli([1, 1]), [1, 1])]:
        hmm = bh.HMM(INITIAL, TRANSITION, family)
        assert hmm.log_likelihood(y) == pytest.approx(0, abs=1e-12)
        assert hmm.log_likelihood([1 - y[0]]) == -np.inf
