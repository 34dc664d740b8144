"""Answers mean what their names say, and arguments are used or refused."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.linalg import expm

import bayes_hmm as bh
from tests.cases import GAUSS, Y3, A, P, Y

nan, R = np.nan, bh.Regression
TABLE = pd.DataFrame({"x": np.linspace(-1, 1, len(Y)), "id": np.repeat([7, 3], 100)})
SLOPES = bh.HMM(P, A, bh.Normal(R("x", [[0, 1], [0, 1]]), 1))
LAGGED = bh.HMM(P, A, bh.Normal(R("1", [[0, 1], [0, 1]], lags=1), 1e-9))
RATES = bh.HMM(P, bh.Rates([[0, 0.3], [0.1, 0]]), GAUSS.emission)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("covariates=", lambda: GAUSS.smooth(Y, covariates=TABLE)),
        ("covariates=", lambda: GAUSS.sample(200, covariates=TABLE)),
        ("covariates=", lambda: GAUSS.stationary(covariates=TABLE)),
        ("covariates=", lambda: SLOPES.dwell_times(covariates=TABLE)),
        ("covariates=", lambda: RATES.transition_probabilities(gap=1, covariates=TABLE)),
        ("covariates=", lambda: GAUSS.online().update(1.0, covariates={"x": 1})),
        ("covariates=", lambda: bh.baum_welch(Y, bh.Normal(), 2, covariates=TABLE)),
        ("covariates=", lambda: bh.fit(Y, bh.Normal(R(lags=1)), 2, covariates=TABLE)),
        ("future_covariates=", lambda: GAUSS.forecast(Y, 2, future_covariates=TABLE[:2])),
        ("future_times=", lambda: GAUSS.forecast(Y, 2, future_times=[1, 2])),
        ("history=", lambda: GAUSS.sample(5, history=[1.0])),
        ("new_groups=", lambda: GAUSS.sample(5, new_groups=True)),
        ("new_groups=", lambda: GAUSS.filter(Y, new_groups=True)),
        ("known_states=", lambda: GAUSS.path_log_probability([0, 1], known_states=[1, 1])),
        ("sticky=", lambda: bh.baum_welch(Y, bh.Normal(), transition=A, sticky=5)),
        ("column=", lambda: bh.plots.states(GAUSS, Y, column="speed")),
        (
            "pseudocount=",
            lambda: bh.supervised(
                [1, 2], [0, 1], bh.Poisson(), initial=P, transition=A, pseudocount=1
            ),
        ),
        ("known_states=", lambda: bh.baum_welch(Y, bh.Normal(), 3, terminal=[2])),
        ("future_times has 3", lambda: RATES.forecast([1.0], times=[0], future_times=[1, 2, 3])),
        ("same time", lambda: RATES.smooth([0.0, 4.0], times=[1, 1], known_states=[0, 1])),
        ("bh.Regression", lambda: bh.Poisson("year * treated")),
        ("discrete", lambda: bh.baum_welch(Y, bh.Normal(pm.Poisson.dist(3)), 2)),
        ("change their units", lambda: bh.baum_welch(Y * 1e200, bh.Normal(), 2)),
        ("initial cannot", lambda: bh.baum_welch(Y, bh.Normal(), 2, initial=bh.Shared())),
        ("nuts_sampler", lambda: bh.fit(Y, bh.Normal(), 2, nuts_sampler="stan")),
        ("nothing to plot", lambda: bh.plots.emissions(GAUSS, [nan, nan])),
        ("random_seed", lambda: GAUSS.sample(5, random_seed=-1)),
        ("gap must", lambda: RATES.transition_probabilities(gap=-1)),
        ("tolerance", lambda: bh.baum_welch(Y, bh.Normal(), 2, tolerance=None)),
    ],
)
def test_an_argument_that_is_unused_or_wrong_is_named(name, call):
    with pytest.raises(ValueError, match=name):
        call()


def test_covariates_may_only_hold_the_groups():
    expected = GAUSS.log_likelihood(Y, lengths=[100, 100])
    assert GAUSS.log_likelihood(Y, covariates=TABLE, groups="id") == expected


def test_each_sequence_may_have_its_own_history():
    y, _ = LAGGED.sample(4, lengths=[2, 2], history=[[0.0, 5.0], [9.0]])
    assert_allclose(y, [5, 5, 9, 9], atol=1e-6)


def test_transition_probabilities_over_several_gaps():
    expected = [expm(RATES.transition.generator * gap) for gap in (10, 0, 1.5)]
    assert_allclose(RATES.transition_probabilities(gap=[10, 0, 1.5]), expected, atol=1e-14)
    days = pd.to_timedelta([240, 0, 36], unit="h")
    assert_allclose(RATES.transition_probabilities(gap=days), expected, atol=1e-14)


@pytest.mark.parametrize("keys", [["id", "day"], ["day", "id"]])
def test_future_rows_are_matched_by_key(keys):
    table = pd.DataFrame({"id": list("aabbab"), "day": [1, 2, 1, 1, 2, 1], "x": 0.0})
    future = pd.DataFrame({"id": list("baabaa"), "day": [1, 2, 1] * 2, "x": [1.0, 2, 3, 4, 5, 6]})
    data = {"groups": table[keys], "covariates": table}
    found = SLOPES.forecast(np.zeros(6), 2, future_covariates=future, **data)
    assert len(found) == 3
    for key, rows in future.groupby(keys):
        assert_allclose(found[key].mean, rows["x"])
    with pytest.raises(ValueError, match="only .'id'. of the keys"):
        SLOPES.forecast(np.zeros(6), 2, future_covariates=future[["id", "x"]], **data)


@pytest.mark.parametrize("form", ["index", "unnamed index", "dict"])
def test_future_rows_are_matched_by_their_labels(form):
    table, x = pd.DataFrame({"site": list("baba"), "x": 0.0}), pd.Series({"a": 10.0, "b": 20.0})
    x = x.rename_axis("site" if form == "index" else None)
    future = {"a": {"x": [10]}, "b": {"x": [20]}} if form == "dict" else x.to_frame("x")
    found = SLOPES.forecast(np.zeros(4), groups="site", covariates=table, future_covariates=future)
    assert_allclose([found[site].mean[0] for site in "ab"], [10, 20])
    later = x.to_dict() if form == "dict" else x
    found = RATES.forecast([nan] * 4, groups=table["site"], times=[0] * 4, future_times=later)
    for site, gap in x.items():
        assert_allclose(
            found[site].state_probabilities[0], P @ expm(RATES.transition.generator * gap)
        )


def test_a_forecast_needs_no_covariate_where_nothing_was_observed():
    found = SLOPES.forecast([1.0, nan], covariates={"x": [0, nan]}, future_covariates={"x": [2.0]})
    assert_allclose(found.mean, [2])


def test_many_forecasts_take_little_memory():
    y = np.random.default_rng(0).normal(2, 2, 10_000)
    GAUSS.forecast(y[:10], 2)
    tracemalloc.start()
    found = GAUSS.forecast(y, 12, groups=np.arange(10_000) // 10, random_seed=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # The draws alone would take 384 MB.
    last, alone = found[999], GAUSS.forecast(y[-10:], 12)
    assert_allclose(last.mean, alone.mean)
    assert_allclose(last.draws.mean(0), alone.mean, atol=0.15)
    draws = last.draws
    assert not np.array_equal(found[0].draws, found[500].draws)
    assert_array_equal(pickle.loads(pickle.dumps(last)).draws, draws)


@pytest.mark.parametrize("family", [bh.Poisson([0.3, 2]), bh.VonMises([np.pi, 0], [1, 2])])
def test_residuals_are_standard_normal_under_the_true_model(family):
    hmm = bh.HMM(P, A, family)
    y, states = hmm.sample(4000, random_seed=1)
    for labels in (None, states):
        residuals = hmm.pseudo_residuals(y, known_states=labels, random_seed=2)
        assert stats.kstest(residuals, "norm").pvalue > 0.01
    assert_array_equal(residuals, hmm.pseudo_residuals(y, known_states=states, random_seed=2))


def test_residuals_of_angles_count_from_the_far_side():
    hmm = bh.HMM([1], [[1]], bh.VonMises([np.pi], 2))
    found = hmm.pseudo_residuals([np.pi, -np.pi, np.pi - 0.5, 0.5 - np.pi])
    aside = stats.norm.ppf(stats.vonmises.cdf(0.5, 2))
    assert_allclose(found, [0, 0, -aside, aside], atol=1e-9)


@pytest.mark.parametrize("mu", [0, bh.Shared()], ids=["known", "shared"])
@pytest.mark.parametrize("sign", [1, -1])
def test_states_of_one_mean_go_by_spread(mu, sign):
    y, _ = bh.HMM(P, [[0.97, 0.03], [0.05, 0.95]], bh.Normal(0, [1, 4])).sample(600, random_seed=1)
    hmm = bh.baum_welch(sign * y, bh.Normal(mu), states=["calm", "crisis"], random_seed=0).hmm
    assert_allclose(hmm.emission.sigma, [1, 4], rtol=0.2)


def test_angles_of_one_mean_go_by_spread():
    y, _ = bh.HMM(P, A, bh.VonMises(np.pi, [0.5, 30])).sample(600, random_seed=1)
    kappa = bh.baum_welch(y, bh.VonMises(np.pi), 2, n_starts=2, random_seed=0).hmm.emission.kappa
    assert kappa[0] > 10 * kappa[1]


def test_states_can_be_reordered_and_renamed():
    rng, allowed = np.random.default_rng(0), np.array([[0, 1, 1], [1, 1, 1], [0, 0, 1]], bool)
    moves = rng.normal(size=(3, 3, 2)) * np.array([[0, 0, 1], [1, 0, 1], [0, 0, 0]])[..., None]
    first = R("x", rng.normal(size=(3, 2)) * [[0], [1], [1]])
    hmm = bh.HMM(first, R("x", moves, allowed=allowed), bh.Normal([0, 4], 1), list("abc"), ["c"])
    moved = hmm.reordered(["c", "b", "a"]).renamed({"c": "dead"})
    assert (moved.states, moved.terminal) == (("dead", "b", "a"), ("dead",))
    assert_array_equal(moved.emission.mu, [nan, 4, 0])
    assert_allclose(moved.smooth(Y, covariates=TABLE)[:, ::-1], hmm.smooth(Y, covariates=TABLE))
    assert_allclose(*(x.log_likelihood(Y, covariates=TABLE) for x in (hmm, moved)))
    with pytest.raises(ValueError, match="each of the states"):
        hmm.reordered(["a", "a", "b"])


@pytest.mark.parametrize("limit", [9, 10, 11, 29, 30, 31])
def test_the_iteration_limit_is_only_reported_when_it_is_reached(limit):
    result = bh.baum_welch(Y3, bh.Normal(), 3, max_iterations=limit, random_seed=0)
    assert result.converged or result.n_iterations == limit


def test_a_mixture_among_columns_gets_several_starts():
    family = bh.Independent(x=bh.Mixture(bh.Normal(), 3))
    assert len(bh.baum_welch({"x": Y3}, family, 1, random_seed=0).restarts) > 1


@pytest.mark.filterwarnings("error")
def test_states_may_share_a_known_emission():
    moves = [[nan, nan, 0], [0, nan, nan], [nan, 0, nan]]
    bh.baum_welch(Y, bh.Normal([0, 0, nan], 1), transition=moves, random_seed=0)


def test_a_warning_points_at_the_caller():
    with pytest.warns(bh.FitWarning) as caught:
        bh.baum_welch([[1.0], [2.0], [5.0]], bh.Poisson(), 2, random_seed=0)
    assert {warning.filename for warning in caught} == {__file__}


def test_the_emission_plot_weighs_observed_steps():
    hmm = bh.HMM(P, [[0.99, 0.01], [0.5, 0.5]], bh.Normal([0, 20], 1))
    y = np.r_[np.linspace(-4, 4, 50), np.linspace(16, 24, 50), np.full(900, nan)]
    for line in bh.plots.emissions(hmm, y).lines[:2]:
        assert np.trapezoid(line.get_ydata(), line.get_xdata()) == pytest.approx(0.5, abs=0.01)
