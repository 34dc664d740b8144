"""Terminal states: absorbing, emitting nothing, and always recognised."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.linalg import expm

import bayes_hmm as bh
from tests.bayes.helpers import PYTHON, assert_recovered, flat, quick_fit

nan = np.nan
STATES = ["well", "ill", "dead"]
FIRST = [0.8, 0.2, 0]
MOVES = np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0, 0, 1]])
RATES = np.array([[0, 0.21, 0.04], [0, 0, 0.3], [0, 0, 0]])
MORTAL = bh.HMM(FIRST, MOVES, bh.Normal([0, 3], [1, 2]), STATES, terminal=["dead"])


def enumerated(y, dead, matrices):
    """Every path's probability, with the observations and the labels."""
    found = {}
    for path in itertools.product(range(3), repeat=len(y)):
        if [state == 2 for state in path] == dead:
            p = FIRST[path[0]] * np.prod(
                [A[i, j] for A, i, j in zip(matrices, path, path[1:], strict=False)]
            )
            seen = [(x, state) for x, state in zip(y, path, strict=True) if x == x]
            found[path] = p * np.prod([stats.norm.pdf(x, 3 * z, 1 + z) for x, z in seen])
    return found


@pytest.mark.parametrize("dies", [True, False])
@pytest.mark.parametrize("continuous", [False, True])
def test_against_enumeration(dies, continuous):
    y, times = [0.3, nan, 2.0, 0.1, nan], [0, 1, 1.5, 4, 6]
    labels, matrices = [None] * 4 + ["dead" if dies else None], [MOVES] * 4
    hmm, data = MORTAL, {"known_states": labels} if dies else {}
    if continuous:
        hmm = bh.HMM(FIRST, bh.Rates(RATES), MORTAL.emission, STATES, ["dead"])
        matrices = [expm((RATES - np.diag(RATES.sum(1))) * gap) for gap in np.diff(times)]
        data["times"] = times
    paths = enumerated(y, [x == "dead" for x in labels], matrices)
    total = sum(paths.values())
    assert_allclose(hmm.log_likelihood(y, **data), np.log(total))
    smoothed = sum(p * np.eye(3)[list(path)] for path, p in paths.items()) / total
    assert_allclose(hmm.smooth(y, **data), smoothed, atol=1e-12)
    assert hmm.viterbi(y, **data)[0].tolist() == [STATES[z] for z in max(paths, key=paths.get)]
    tracker = hmm.online()
    for x, time, label in zip(y, times, labels, strict=True):
        tracker.update(x, time=time if continuous else None, known_state=label)
    assert_allclose(tracker.log_likelihood, np.log(total))


@pytest.mark.parametrize("mu", [[0, 3], [0, 3, nan], [0, 3, 999], pd.Series({"ill": 3, "well": 0})])
def test_the_emission_needs_no_numbers_for_them(mu):
    hmm = bh.HMM(FIRST, MOVES, bh.Normal(mu, [1, 2, -1]), STATES, terminal="dead")
    assert_array_equal(hmm.emission.mu, [0, 3, nan])
    assert hmm.terminal == ("dead",)
    assert pickle.loads(pickle.dumps(hmm)).log_likelihood([1, 2]) == MORTAL.log_likelihood([1, 2])


def cohort(hmm, count=150, visits=10, **data):
    """Each patient's rows, up to the one that records a death."""
    table = pd.DataFrame({"id": np.repeat(np.arange(count), visits), **data})
    y, table["truth"] = hmm.sample(len(table), groups=table["id"], random_seed=3, **data)
    table["label"] = table["truth"].where(table["truth"] == "dead")
    kept = (table["label"].notna().groupby(table["id"]).cumsum() <= 1).to_numpy()
    table = table[kept]
    given = {"groups": table["id"], "known_states": table["label"]}
    return y[kept], given | {name: table[name] for name in data}, table["truth"]


def test_simulation_stops():
    y, states = MORTAL.sample(200, random_seed=1)
    assert states[-1] == "dead"
    assert_array_equal(np.isnan(y), states == "dead")
    *alive, (last, state) = MORTAL.stream(random_seed=2)
    assert (state, np.isnan(last)) == ("dead", True)
    assert all(np.isfinite(x) and z != "dead" for x, z in alive)


FAMILIES = {
    "symbols": (bh.Categorical([[0.9, 0.1], [0.1, 0.9]], ["a", "b"]), bh.Categorical(), 2),
    "counts": (bh.Poisson([1, 9]), bh.Poisson(), 2),
    "shared": (bh.Normal([0, 5], 1), bh.Normal(sigma=bh.Shared()), 3),
    "vectors": (bh.MvNormal([[0, 0], [5, 5]], np.eye(2)), bh.MvNormal(), 10),
    "columns": (
        bh.Independent(a=bh.Binomial(5, [0.1, 0.8]), b=bh.Normal([0, 4], 1)),
        bh.Independent(a=bh.Binomial(5), b=bh.Normal()),
        6,
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
def test_every_family_is_learned(name):
    known, family, count = FAMILIES[name]
    truth = bh.HMM(FIRST, MOVES, known, STATES, ["dead"])
    y, data, states = cohort(truth)
    result = bh.baum_welch(y, family, states=STATES, terminal=["dead"], random_seed=1, **data)
    assert result.n_parameters == 1 + 4 + count
    assert 0 < result.log_likelihood - truth.log_likelihood(y, **data) < 15
    assert_array_equal(result.hmm.transition[2], [0, 0, 1])
    assert_array_equal(np.asarray(result.hmm.viterbi(y, **data)[0]) == "dead", states == "dead")
    again = bh.baum_welch(y, start=result.hmm, max_iterations=2, **data)
    assert again.hmm.terminal == ("dead",)
    counted = bh.supervised(
        y, states, family, state_names=STATES, terminal=["dead"], groups=data["groups"]
    )
    assert_allclose(counted.transition, MOVES, atol=0.06)


@pytest.mark.slow
def test_rates_are_recovered_and_no_living_visit_is_dead():
    times = np.random.default_rng(0).uniform(0.3, 1.5, (300, 8)).cumsum(1).ravel()
    truth = bh.HMM([1, 0, 0], bh.Rates(RATES), bh.Normal([100, 70], 10), STATES, ["dead"])
    y, data, states = cohort(truth, 300, 8, times=times)
    model = {"states": STATES, "initial": [1, 0, 0], "random_seed": 1}
    model["transition"] = bh.Rates(np.where(RATES > 0, nan, 0))
    with pytest.raises(ValueError, match=r"terminal=\['dead'\]"):
        bh.baum_welch(y, bh.Normal(), **model, **data)
    hmm = bh.baum_welch(y, bh.Normal(), terminal=["dead"], **model, **data).hmm
    assert_allclose(hmm.transition.rates, RATES, atol=0.03)
    assert_array_equal(hmm.viterbi(y, **data)[0] == "dead", states == "dead")


def test_the_posterior():
    y, data, _ = cohort(MORTAL)
    posterior = quick_fit(y, bh.Normal(), states=STATES, terminal=["dead"], **data)
    assert_recovered(flat(posterior)["transition"], MOVES)
    assert_recovered(flat(posterior)["mu"][:, :2], [0, 3])
    assert not [text for text in posterior.diagnose() if "empty" in text]
    assert posterior.point_estimate().terminal == posterior.terminal == ("dead",)
    assert np.nanstd(posterior.pseudo_residuals()) == pytest.approx(1, abs=0.08)
    gone = np.isnan(posterior.idata.posterior_predictive["y"].to_numpy()).reshape(-1, len(y))
    same = np.diff(data["groups"]) == 0
    assert gone.any()
    assert np.isnan(pm.draw(posterior.model["y"], 5, random_seed=1, **PYTHON)).any()
    assert (gone[:, 1:] >= gone[:, :-1])[:, same].all()


def test_a_forecast_is_of_those_still_observed():
    forecast = MORTAL.forecast([0.2, 3.1], 6, random_seed=1)
    laws = [MORTAL.filter([0.2, 3.1])[-1] @ np.linalg.matrix_power(MOVES, n) for n in range(1, 7)]
    assert_allclose(forecast.state_probabilities, laws)
    assert_allclose(forecast.mean, [3 * law[1] / law[:2].sum() for law in laws])
    assert_array_equal(np.isnan(forecast.draws), forecast.states == "dead")
    assert np.isfinite(forecast.interval()).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bh.HMM(FIRST, MOVES, bh.Poisson(1), STATES, ["died"]), "terminal names 'died'"),
        (lambda: bh.HMM(FIRST, MOVES, bh.Poisson(1), STATES, ["ill"]), r"transition\[1, 0\] must"),
        (lambda: bh.HMM(FIRST, bh.Rates(RATES), bh.Poisson(1), None, [1]), r"rates\[1, 2\] must"),
        (lambda: bh.HMM("stationary", MOVES, bh.Poisson(1), None, [2]), "stationary"),
        (lambda: bh.HMM(FIRST, MOVES, bh.Poisson([1, nan, 2]), None, [2]), r"mu\[1\]"),
        (lambda: bh.HMM([1], [[1]], bh.Poisson(1), None, [0]), "Every state"),
        (lambda: MORTAL.smooth([1, 999], known_states=[None, "dead"]), "step 1.*emits nothing"),
        (
            lambda: MORTAL.smooth([1, nan, nan], known_states=[None, "dead", None]),
            "step 2.*follows the terminal state 'dead'",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
