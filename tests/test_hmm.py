"""The verbs of a known model."""

import pickle
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayes_hmm as bh
from tests.cases import (
    CAT,
    GAUSS,
    NUMERIC,
    A,
    B,
    P,
    Y,
    check_numeric,
    check_real,
    log_emission,
    numeric_model,
    real_case,
)
from tests.enumeration import Enumeration

pytestmark = pytest.mark.filterwarnings("error")

SHORT = [0, 2, 1, 2]
EXACT = Enumeration(P, A, log_emission(SHORT))
NAMED = bh.HMM(P, A, bh.Categorical(B, symbols=["sun", "fog", "rain"]), states=["dry", "wet"])


def assert_frequencies(paths, probabilities):
    """Rows of two-state paths against the probability of each, in enumeration order."""
    codes = paths @ 2 ** np.arange(paths.shape[1])[::-1]
    counts = np.bincount(codes, minlength=len(probabilities))
    assert stats.chisquare(counts, probabilities * len(paths)).pvalue > 1e-3


@pytest.mark.parametrize("name", NUMERIC)
@pytest.mark.slow
def test_exact_cases(name):
    check_numeric(name)


@pytest.mark.parametrize("name", ["poisson2_free", "poisson3_free", "poisson3_stationary"])
def test_earthquakes_at_the_reference_parameters(reference, name):
    frame, models = real_case(reference, "earthquakes")
    model = models[name]
    initial = "stationary" if "stationary" in name else model["pi"]
    hmm = bh.HMM(initial, model["A"], bh.Poisson(model["rate"]))
    check_real(reference / "earthquakes", model, hmm, frame["count"])


def test_path_probabilities_match_enumeration():
    alone = Enumeration(P, A, np.zeros((4, 2)))
    assert_allclose([CAT.path_log_probability(x) for x in EXACT.paths], alone.log_weights)
    assert_allclose([CAT.path_log_probability(x, SHORT) for x in EXACT.paths], EXACT.log_weights)


def test_path_probability_restarts_with_each_sequence():
    expected = np.log(0.5 * 0.15 * 0.5 * 0.25)
    assert CAT.path_log_probability([[0, 1], [1, 0]]) == pytest.approx(expected)
    assert CAT.path_log_probability([0, 1, 1, 0], lengths=[2, 2]) == pytest.approx(expected)
    assert CAT.path_log_probability([0, 1, 1, 0], groups=list("abab")) == pytest.approx(expected)


def test_bad_paths():
    assert numeric_model("impossible_order")[0].path_log_probability([1, 0]) == -np.inf
    with pytest.raises(ValueError, match="step 1 is missing"):
        CAT.path_log_probability([0, None])
    with pytest.raises(ValueError, match="step 1 is 2"):
        CAT.path_log_probability([0, 2])
    with pytest.raises(ValueError, match="3 values, but y has 4"):
        CAT.path_log_probability([0, 1, 1], SHORT)


def test_most_probable_states_need_not_be_a_possible_path():
    hmm, y = numeric_model("pointwise_map_is_forbidden")
    states = hmm.most_probable_states(y)
    assert_array_equal(states, hmm.smooth(y).argmax(1))
    assert hmm.path_log_probability(states) == -np.inf


def test_ties_go_to_the_lowest_last_state():
    same = bh.Categorical([[0.5, 0.5]] * 2)
    assert_array_equal(bh.HMM(P, [P, P], same).viterbi([0, 1, 0])[0], [0, 0, 0])
    assert_array_equal(bh.HMM(P, [P, P], same).most_probable_states([0, 1, 0]), [0, 0, 0])
    assert_array_equal(bh.HMM(P, [[0, 1], [1, 0]], same).viterbi([0, 1])[0], [1, 0])


def test_known_states_condition_every_verb():
    known, masked = [None, 0, None, None], log_emission(SHORT)
    masked[1, 1] = -np.inf
    exact = Enumeration(P, A, masked)
    assert CAT.log_likelihood(SHORT, known_states=known) == pytest.approx(exact.log_likelihood)
    assert_allclose(CAT.smooth(SHORT, known_states=known), exact.smoothed)
    assert_array_equal(
        CAT.viterbi(SHORT, known_states=known)[0], exact.paths[exact.log_weights.argmax()]
    )
    assert not CAT.sample_paths(SHORT, 20, known_states=known, random_seed=0)[:, 1].any()


def test_filter_never_looks_ahead():
    assert_array_equal(GAUSS.filter(Y[:100]), GAUSS.filter(Y)[:100])
    assert_allclose(CAT.filter(SHORT), EXACT.filtered)


def test_sampled_states_follow_the_chain():
    hmm = bh.HMM([0.2, 0.8], A, bh.Categorical(B))
    _, states = hmm.sample(400_000, lengths=[4] * 100_000, random_seed=0)
    law = Enumeration(hmm.initial, A, np.zeros((4, 2))).path_probabilities
    assert_frequencies(states.reshape(-1, 4), law)


def test_sampled_paths_follow_the_posterior():
    assert_frequencies(CAT.sample_paths(SHORT, 8000, random_seed=0), EXACT.path_probabilities)


def test_long_samples_and_streams_are_one_unbroken_chain():
    cycle = bh.HMM([0, 1, 0], np.roll(np.eye(3), 1, axis=1), bh.Categorical(np.eye(3)))
    expected = (1 + np.arange(200_000)) % 3
    assert_array_equal(cycle.sample(len(expected), random_seed=0), [expected, expected])
    assert list(islice(cycle.stream(random_seed=0), 3000)) == [(x, x) for x in expected[:3000]]


def test_stream_frequencies():
    y, states = np.array(list(islice(CAT.stream(random_seed=0), 40_000))).T
    assert_allclose(pd.crosstab(states[:-1], states[1:], normalize="index"), A, atol=0.015)
    assert_allclose(pd.crosstab(states, y, normalize="index"), B, atol=0.015)


@pytest.mark.parametrize(
    "draw",
    [
        lambda seed: GAUSS.sample(50, random_seed=seed),
        lambda seed: list(islice(GAUSS.stream(random_seed=seed), 50)),
        lambda seed: GAUSS.sample_paths(np.full(50, 2.0), 3, random_seed=seed),
        lambda seed: GAUSS.forecast(Y, 2, draws=9, random_seed=seed).draws,
    ],
)
def test_seeds_decide_draws_and_leave_global_state_alone(draw):
    generator = np.random.get_bit_generator()
    before = pickle.dumps(generator.state)
    assert_array_equal(draw(1), draw(1))
    assert not np.array_equal(draw(1), draw(2))
    assert pickle.dumps(generator.state) == before


def test_names_are_used_throughout():
    y = pd.Series(["sun", "rain", "fog", "rain"], list("abcd"))
    path, _ = NAMED.viterbi(y)
    assert path.to_dict() == dict.fromkeys("abcd", "wet")
    assert NAMED.path_log_probability(path, y) == pytest.approx(EXACT.viterbi_log_probability)
    assert_allclose(NAMED.smooth(y)["wet"], EXACT.smoothed[:, 1])
    assert set(NAMED.sample_paths(y, 30, random_seed=0)["b"]) == {"dry", "wet"}
    observations, states = NAMED.sample(100, random_seed=0)
    assert (set(observations), set(states)) == (set(y), {"dry", "wet"})
    forecast = NAMED.forecast(y, random_seed=0)
    assert list(forecast.mean) == ["sun", "fog", "rain"]
    assert list(forecast.state_probabilities) == ["dry", "wet"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transition": [[1.2, -0.2], A[1]]}, r"transition\[0, 0\] is 1.2"),
        ({"transition": np.transpose(A)}, "transpose"),
        ({"transition": [[0.333, 0.666], A[1]]}, "Row 0 of transition sums to 0.999"),
        ({"transition": [[np.nan, 0.5], A[1]]}, r"transition\[0, 0\] is NaN"),
        ({"transition": [[0.5, 0.5], [1.0]]}, "rectangular"),
        ({"transition": [0.5, 0.5]}, r"transition has shape \(2,\)"),
        ({"transition": [[0.5, 0.5]]}, r"transition has shape \(1, 2\)"),
        ({"transition": None}, "not given"),
        ({"initial": [0.2, 0.3, 0.5]}, r"initial has shape \(3,\)"),
        ({"initial": "uniform"}, "stationary"),
        ({"emission": bh.Normal([0, 1], [1, 0])}, r"sigma\[1\] is 0"),
        ({"emission": bh.Normal([0, 1, 2], 1)}, r"mu has shape \(3,\)"),
        ({"emission": bh.Normal([0, 1])}, r"sigma\[0\] is not given"),
        ({"emission": bh.Normal([0, np.inf], 1)}, r"mu\[1\] is inf"),
        ({"emission": bh.MvNormal(np.eye(2), [[1, 2], [2, 1]])}, "positive definite"),
        ({"emission": bh.MvNormal(np.eye(2), [[1, 0.5], [0, 1]])}, "symmetric"),
        ({"states": ["a", "a"]}, "'a' is named twice"),
        ({"states": ["a", "b", "c"]}, "3 names"),
    ],
)
def test_bad_parameters_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        bh.HMM(**{"initial": P, "transition": A, "emission": CAT.emission} | change)


def test_rounded_rows_are_renormalised():
    hmm = bh.HMM(P, [[0.333333, 0.666666], A[1]], CAT.emission)
    assert_allclose(hmm.transition[0], [1 / 3, 2 / 3], rtol=1e-15)


def test_bad_calls():
    with pytest.raises(TypeError, match="Call it first"):
        bh.HMM(P, A, bh.Normal)
    with pytest.raises(TypeError, match="length"):
        CAT.smooth(SHORT, length=[4])
    with pytest.raises(ValueError, match="n_steps"):
        CAT.sample(0)
    with pytest.raises(ValueError, match="known_states"):
        CAT.sample(2, known_states=[1, 1])
    with pytest.raises(ValueError, match="draws must be"):
        CAT.sample_paths(SHORT, -1)
    with pytest.raises(ValueError, match="steps must be"):
        CAT.forecast(SHORT, 1.5)


def test_a_model_cannot_be_changed():
    given = np.array(A)
    hmm = bh.HMM(P, given, bh.Normal([0, 4], 1))
    given[0] = 0.5
    assert_array_equal(hmm.transition, A)
    for array in (hmm.initial, hmm.transition, hmm.emission.mu):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    for owner, name in [(hmm, "initial"), (hmm.emission, "mu")]:
        with pytest.raises(AttributeError, match="cannot be changed"):
            setattr(owner, name, P)


def test_earthquake_forecast(reference):
    frame, models = real_case(reference, "earthquakes")
    model = models["poisson3_stationary"]
    expected, hmm = (
        model["forecast_numpy"],
        bh.HMM(model["pi"], model["A"], bh.Poisson(model["rate"])),
    )
    forecast = hmm.forecast(frame["count"], 30, draws=20_000, random_seed=0)
    ahead = expected["horizon"]
    assert_allclose(forecast.state_probabilities.loc[ahead], expected["state_probs"], atol=1e-8)
    assert_allclose(forecast.mean.loc[ahead], expected["mean"], atol=1e-7)
    upto = stats.poisson.cdf(np.arange(80)[:, None], model["rate"]) @ expected["state_probs"][-1]
    ends = [end[-1] for end in forecast.interval(0.8)]
    assert_allclose(ends, upto.searchsorted([0.1, 0.9]), atol=1)


def test_forecast_draws_are_whole_paths():
    forecast = CAT.forecast(SHORT, 3, draws=20_000, random_seed=0)
    law = Enumeration(EXACT.filtered[-1] @ A, A, np.zeros((3, 2))).path_probabilities
    assert_frequencies(forecast.states, law)


def test_each_sequence_gets_its_own_forecast():
    alone = [GAUSS.forecast(part, 2).mean for part in (Y[:30], Y[30:60])]
    listed = GAUSS.forecast([Y[:30], Y[30:60]], 2)
    grouped = GAUSS.forecast(Y[:60], 2, groups=np.repeat(["b", "a"], 30))
    assert_allclose([x.mean for x in listed], alone)
    assert_allclose([grouped["b"].mean, grouped["a"].mean], alone)


@pytest.mark.parametrize("name", ["missing_middle", "underflowed_state_revives_short"])
def test_online_filter_matches_the_whole_pass(name):
    hmm, y = numeric_model(name)
    online = hmm.online()
    assert_allclose([online.update(x) for x in y], hmm.filter(y), atol=1e-12)
    assert online.log_likelihood == pytest.approx(hmm.log_likelihood(y))


def test_online_filter_takes_blocks_in_constant_memory():
    online, sizes = GAUSS.online(), set()
    for block in np.split(Y, [7, 100]):
        last = online.extend(block)
        sizes.add(len(pickle.dumps(online._recent)))
    assert_allclose(last, GAUSS.filter(Y)[100:])
    assert (online.n_steps, len(sizes)) == (200, 1)


def test_online_filter_survives_a_bad_observation():
    hmm, _ = numeric_model("impossible_order")
    online = hmm.online()
    online.extend([0, 1])
    with pytest.raises(bh.ImpossibleData, match="step 2"):
        online.update(0)
    with pytest.raises(ValueError, match="step 2 is 7"):
        online.update(7)
    assert_array_equal(online.update(1), [0, 1])
    assert online.log_likelihood == pytest.approx(hmm.log_likelihood([0, 1, 1]))


@pytest.mark.parametrize(
    ("transition", "law", "dwell"),
    [
        (A, [0.625, 0.375], [1 / 0.15, 4]),
        ([[0, 1], [1, 0]], [0.5, 0.5], [1, 1]),
        ([[0.9, 0.1], [0, 1]], [0, 1], [10, np.inf]),
        ([[1, 1e-30], [3e-30, 1]], [0.75, 0.25], [1e30, 1e30 / 3]),
    ],
)
def test_stationary_law_and_dwell_times(transition, law, dwell):
    hmm = bh.HMM("stationary", transition, CAT.emission)
    assert_allclose([hmm.stationary(), hmm.initial], [law, law])
    assert_allclose(hmm.dwell_times(), dwell)


def test_stationary_law_must_be_unique():
    with pytest.raises(ValueError, match="not unique"):
        bh.HMM(P, np.eye(2), CAT.emission).stationary()


def test_pseudo_residuals_are_standard_normal_under_the_model():
    y, _ = GAUSS.sample(3000, random_seed=0)
    assert stats.kstest(GAUSS.pseudo_residuals(y), "norm").pvalue > 0.01
    assert stats.kstest(GAUSS.pseudo_residuals(1.3 * y), "norm").pvalue < 1e-6
