"""Labels, time zones and units that would silently change an answer if they were ignored."""

import pickle

import numpy as np
import pandas as pd
import pytest

import bayes_hmm as bh

A = np.array([[0.9, 0.1], [0.2, 0.8]])
STATES = ["low", "high"]
NORMAL = bh.Normal([0, 4], 1)
HOURS = pd.date_range("2024-03-30", periods=60, freq="h", tz="Europe/Berlin")
Y, _ = bh.HMM([0.5, 0.5], A, NORMAL).sample(60, random_seed=0)


def test_pandas_parameters_are_matched_by_label():
    p = pd.DataFrame({"sun": [0.2, 0.9], "rain": [0.8, 0.1]}, STATES[::-1])
    family = pickle.loads(pickle.dumps(bh.Categorical(p, symbols=["rain", "sun"])))
    moves = pd.DataFrame(A, STATES, STATES).sort_index()
    hmm = bh.HMM(pd.Series({"high": 0.3, "low": 0.7}), moves, family, STATES)
    assert hmm.initial.tolist() == [0.7, 0.3]
    assert hmm.transition.tolist() == A.tolist()
    assert hmm.emission.p.tolist() == [[0.1, 0.9], [0.8, 0.2]]
    rates = bh.HMM([1, 0], bh.Rates(moves), NORMAL, STATES).transition.rates
    assert rates.tolist() == [[0, 0.1], [0.2, 0]]


def test_unnamed_models_take_or_follow_the_labels():
    p = pd.DataFrame({"sun": [0.2, 0.9], "rain": [0.8, 0.1]}, STATES[::-1])
    hmm = bh.HMM([0.5, 0.5], pd.DataFrame(A, STATES, STATES), bh.Categorical(p))
    assert (hmm.states, hmm.emission.symbols) == (("low", "high"), ("sun", "rain"))
    assert hmm.emission.p[0].tolist() == [0.9, 0.1]
    shares = pd.Series([1, 1, 1, 0]).value_counts(normalize=True)
    assert bh.HMM(shares, A, NORMAL).initial.tolist() == [0.25, 0.75]


def test_labels_that_are_not_the_models_are_refused():
    with pytest.raises(ValueError, match=r"initial is labelled \['lo', 'high'\]"):
        bh.HMM(pd.Series({"lo": 0.7, "high": 0.3}), A, NORMAL, STATES)


@pytest.mark.parametrize("later", [pd.to_datetime(["2024-05-01"]), [5], pd.to_timedelta(["400h"])])
def test_later_times_must_be_of_the_same_kind(later):
    hmm = bh.HMM([0.5, 0.5], bh.Rates(A, unit="h"), NORMAL)
    with pytest.raises(ValueError, match="earlier times are timestamps with a time zone"):
        hmm.forecast(Y, times=HOURS, future_times=later)
    tracker = hmm.online()
    tracker.extend(Y, times=HOURS)
    with pytest.raises(ValueError, match="earlier times are timestamps with a time zone"):
        tracker.update(0.0, time=later[0])


def test_units_of_time():
    hourly, yearly = bh.Rates(A, unit="h"), bh.Rates(A * 24 * 365.25, unit="Y")
    scores = [bh.HMM([1, 0], x, NORMAL).log_likelihood(Y, times=HOURS) for x in (hourly, yearly)]
    assert scores[0] == pytest.approx(scores[1])
    start = bh.HMM([1, 0], bh.Rates(A), NORMAL)
    fitted = bh.baum_welch(Y, start=start, times=np.arange(60), max_iterations=0).hmm
    with pytest.raises(ValueError, match="fitted on times that are numbers"):
        fitted.log_likelihood(Y, times=HOURS)


def test_forecasts_of_angles_are_circular():
    family = bh.Independent(size=NORMAL, angle=bh.VonMises([np.pi, np.pi], 50))
    for emission, y in [(family["angle"], [3.1]), (family, [[0.0, 3.1]])]:
        forecast = bh.HMM([0.5, 0.5], A, emission).forecast(y, random_seed=0)
        low, high = (x.flat[-1] for x in forecast.interval(0.9))
        assert abs(forecast.mean.flat[-1]) == pytest.approx(np.pi, abs=0.02)
        assert high - low == pytest.approx(2 * 1.645 / np.sqrt(50), rel=0.05)


def test_a_covariate_in_two_units_is_refused():
    celsius = np.random.default_rng(0).normal(size=60)
    covariates = {"celsius": celsius, "fahrenheit": 1.8 * celsius + 32}
    family = bh.Normal(bh.Regression("celsius + fahrenheit"))
    with pytest.raises(ValueError, match="'fahrenheit' of mu is a combination"):
        bh.baum_welch(Y, family, 2, covariates=covariates)


def test_the_splines_in_the_manual_are_of_full_rank():
    hour = np.arange(60) % 24
    for term in ("bs(hour, df=4)", "cr(hour, df=4)", "cc(hour, period=24, df=4)"):
        model = bh.build_model(Y, bh.Normal(bh.Regression(term)), 1, covariates={"hour": hour})
        assert len(model.coords["mu_term"]) == 5


@pytest.mark.parametrize("call", [bh.baum_welch, bh.fit])
def test_a_mistyped_keyword_is_named(call):
    with pytest.raises(TypeError, match="Unexpected keyword group="):
        call(Y, bh.Normal(), 2, group=np.zeros(60))
