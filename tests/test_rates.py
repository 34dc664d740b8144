"""Transitions in continuous time."""

import numpy as np
import pandas as pd
import pytensor
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.linalg import expm

import bayes_hmm as bh
from tests.cases import GAUSS, P, Y, real_case
from tests.enumeration import Enumeration

pytestmark = pytest.mark.filterwarnings("error")

Q = np.array([[-0.3, 0.3], [0.5, -0.5]])
HMM = bh.HMM(P, bh.Rates(Q), GAUSS.emission)
TIMES = np.array([0, 0.5, 0.5, 3, 3.5, 40])
SHORT = Y[22:28]
ILLNESS = np.array([[-0.3, 0.25, 0.05], [0, -0.2, 0.2], [0, 0, 0]])


def exponentials(generator, times):
    return expm(generator * np.diff(times, prepend=times[0])[:, None, None])


EXACT = Enumeration(P, exponentials(Q, TIMES), stats.norm.logpdf(SHORT[:, None], [0, 4]))


@pytest.mark.parametrize("gap", [0, 1e-9, 0.3, 7, 900])
@pytest.mark.parametrize("generator", [ILLNESS, [[-40, 40, 0], [1e-3, -2e-3, 1e-3], [1, 0, -1]]])
def test_matrices_match_scipy(generator, gap):
    hmm = bh.HMM([1, 0, 0], bh.Rates(generator), bh.Normal([0, 4, 8], 1))
    expected = expm(np.multiply(generator, gap))
    assert_allclose(hmm.transition_probabilities(gap=gap), expected, rtol=1e-9, atol=1e-25)


def test_irregular_times_match_enumeration():
    assert HMM.log_likelihood(SHORT, times=TIMES) == pytest.approx(EXACT.log_likelihood)
    assert_allclose(HMM.smooth(SHORT, times=TIMES), EXACT.smoothed)
    assert HMM.viterbi(SHORT, times=TIMES)[1] == pytest.approx(EXACT.viterbi_log_probability)
    online = HMM.online()
    rows = [online.update(y, time=time) for y, time in zip(SHORT, TIMES, strict=True)]
    assert_allclose(rows, EXACT.filtered)


def test_each_sequence_has_its_own_clock():
    both = HMM.log_likelihood([SHORT, SHORT], times=[TIMES + 100, TIMES])
    assert both == pytest.approx(2 * EXACT.log_likelihood)


@pytest.mark.slow
def test_equal_gaps_agree_with_the_discrete_model():
    times, discrete = 2 * np.arange(200), bh.HMM(P, expm(2 * Q), GAUSS.emission)
    assert_allclose(HMM.smooth(Y, times=times), discrete.smooth(Y))
    options = {"n_states": 2, "random_seed": 0, "n_starts": 4, "progressbar": False}
    for initial in (None, "stationary"):
        steps = bh.baum_welch(Y, bh.Normal(), initial=initial, **options)
        rates = bh.baum_welch(
            Y, bh.Normal(), initial=initial, transition=bh.Rates(), times=times, **options
        )
        assert rates.log_likelihood == pytest.approx(steps.log_likelihood, abs=1e-5)
        assert_allclose(expm(2 * rates.hmm.transition.generator), steps.hmm.transition, atol=1e-4)
        assert rates.n_parameters == steps.n_parameters


STAMPS = pd.Timestamp("2021-03-27") + pd.to_timedelta(TIMES, "D")


@pytest.mark.parametrize(
    "times",
    [
        STAMPS,
        STAMPS.to_numpy().astype("M8[h]"),
        pd.Series(STAMPS.tz_localize("UTC").tz_convert("Europe/Paris")),
        list(STAMPS.to_pydatetime()),
        STAMPS - STAMPS[0],
        pd.Series(STAMPS.to_period("h")),
    ],
)
def test_timestamps(times):
    hourly = bh.HMM(P, bh.Rates(Q / 24, unit="h"), GAUSS.emission)
    for hmm in (HMM, hourly):
        assert hmm.log_likelihood(SHORT, times=times) == pytest.approx(EXACT.log_likelihood)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (None, "needs times="),
        ([0, 2, 1], "2 is followed by 1 at step 2"),
        (np.array([0, 2, 1], np.uint8), "never go back"),
        ([0, None, 1], "step 1 is missing"),
        (["2020-01-01"] * 3, "pd.to_datetime"),
        ([0, 1], "times has 2 values"),
    ],
)
def test_bad_times(times, message):
    with pytest.raises(ValueError, match=message):
        HMM.log_likelihood(Y[:3], times=times)


def test_bad_rates():
    with pytest.raises(ValueError, match=r"rates\[0, 1\] is -0.3"):
        bh.HMM(P, bh.Rates(-Q), GAUSS.emission)
    with pytest.raises(ValueError, match="bh.Rates"):
        GAUSS.log_likelihood(SHORT, times=TIMES)


def test_long_run_behaviour():
    assert_allclose(HMM.stationary(), [0.625, 0.375])
    assert_allclose(HMM.dwell_times(), [1 / 0.3, 2])
    assert_allclose(HMM.transition_probabilities(gap=pd.Timedelta("36h")), expm(1.5 * Q))


def test_forecast_measures_gaps_from_the_last_observation():
    expected = [EXACT.filtered[-1] @ expm(gap * Q) for gap in (1, 4)]
    forecast = HMM.forecast(SHORT, 2, times=TIMES, future_times=[41, 44])
    assert_allclose(forecast.state_probabilities, expected)
    later = STAMPS[-1] + pd.to_timedelta([1, 4], "D")
    both = HMM.forecast([SHORT] * 2, 2, times=[STAMPS] * 2, future_times=[later] * 2)
    assert_allclose(both[1].state_probabilities, expected)


@pytest.mark.parametrize("unit", [1, 1e6])
@pytest.mark.slow
def test_absorbing_model_is_recovered_in_any_unit_of_time(unit):
    truth = bh.HMM([1, 0, 0], bh.Rates(ILLNESS / unit), bh.Normal([8, 4, 0], 1))
    times = unit * np.random.default_rng(0).exponential(size=(400, 10)).round(1).cumsum(1).ravel()
    data = {"times": times, "lengths": [10] * 400}
    y, states = truth.sample(4000, random_seed=0, **data)
    assert (np.diff(states.reshape(400, 10)) >= 0).all()
    rates = bh.Rates(np.where(ILLNESS > 0, np.nan, 0))
    model = {"initial": [1, 0, 0], "transition": rates, **data}
    result = bh.baum_welch(y, bh.Normal(), n_starts=4, random_seed=0, progressbar=False, **model)
    assert result.n_parameters == 9
    for hmm in (result.hmm, bh.supervised(y, states, bh.Normal(), **model)):
        assert_allclose(hmm.transition.generator * unit, ILLNESS, atol=0.04)
        assert not np.tril(hmm.transition.rates).any()


def test_fev_with_exact_death_times(reference):
    frame, models = real_case(reference, "fev")
    model = models["illness_death"]
    generator, dead = np.array(model["Q"]), frame["dead"].to_numpy() == 1
    hmm = bh.HMM(model["pi"], bh.Rates(generator), bh.Normal([0, 4, 8], 1))
    patients = frame.groupby("patient", sort=False)
    gaps, rows = np.unique(patients["days"].diff().fillna(0), return_inverse=True)
    moves = np.array([hmm.transition_probabilities(gap=gap) for gap in gaps])[rows]
    # Alive until the moment of death, and then a jump: a density, so these rows do not sum to 1.
    moves[dead] = moves[dead] @ (generator * [0, 0, 1])
    means = np.add.outer(model["acute_effect"] * frame["acute"].to_numpy(), model["mean"])
    densities = np.full((len(frame), 3), -np.inf)
    densities[~dead, :2] = stats.norm.logpdf(frame[["fev"]], means, model["sd"])[~dead]
    densities[dead, 2] = 0
    tensors = hmm.initial, moves, densities, patients.size().to_numpy()
    outputs = [bh.core.log_likelihood(*tensors), bh.core.viterbi(*tensors)[0]]
    log_likelihood, path = pytensor.function([], outputs)()
    assert log_likelihood == pytest.approx(model["loglik"], abs=1e-4)
    assert_array_equal(path, pd.read_csv(reference / "fev" / model["states_file"])["viterbi"])
