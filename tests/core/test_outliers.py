"""Outliers that favour a state which is ruled out, against enumeration in exact fractions."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_hmm as bh
from bayes_hmm.core.ops import GRADIENT, Forward, WalkBack
from bayes_hmm.inference import engine
from tests.core.models import FORMS, VITERBI, assert_close, one_sequence, random_model, run_kernel

slow = pytest.mark.slow
LEFT_TO_RIGHT = [1, 0, 0], [[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]]


def posterior(initial, transition, log_emission):
    """The possible paths, their probabilities and the log-likelihood."""
    n_steps, k = log_emission.shape
    moves, weights = np.broadcast_to(transition, (n_steps, k, k)), {}
    for path in itertools.product(range(k), repeat=n_steps):
        chances = [initial[path[0]], *moves[range(1, n_steps), path[:-1], path[1:]]]
        densities = log_emission[range(n_steps), path]
        if min(chances) > 0 and densities.min() > -np.inf:
            weights[path] = sum(map(Fraction, [*np.log(chances), *densities]))
    top = max(weights.values())
    shares = np.array([math.exp(weight - top) for weight in weights.values()])
    return np.array(list(weights)), shares / shares.sum(), float(top) + math.log(shares.sum())


def laws(initial, transition, log_emission):
    paths, shares, _ = posterior(initial, transition, log_emission)
    return np.tensordot(shares, np.eye(len(initial))[paths], 1)


def check(run, model):
    initial, transition, emission = model.arrays()[:3]
    moves, emission = transition[model.rows("transition")], emission[model.rows("emission")]
    first, steps = np.atleast_2d(initial)[0], np.arange(len(emission))
    paths, shares, log_likelihood = posterior(first, moves, emission)
    found = model.results(run, (*GRADIENT, "filtered", "smoothed", "held_out"))
    assert_close(found["log_likelihood"], log_likelihood)
    assert_close(found["smoothed"], laws(first, moves, emission))
    assert_close((found["grad_initial"] * initial).ravel(), found["smoothed"][0])
    counts = np.zeros((len(steps), model.k, model.k))
    np.add.at(counts, (steps[1:], paths[:, :-1], paths[:, 1:]), shares[:, None])
    if model.form.transition != "tkk":
        found["grad_transition"] = (found["grad_transition"] * transition).reshape(
            -1, *counts.shape[1:]
        )
        assert_close(found["grad_transition"].sum(0), counts.sum(0))
    else:
        assert_close(found["grad_transition"] * transition, counts)
    for t in steps:
        upto = moves if moves.ndim == 2 else moves[: t + 1]
        assert_close(found["filtered"][t], laws(first, upto, emission[: t + 1])[t])
        without = np.where(steps[:, None] == t, 0.0, emission)
        assert_close(np.exp(found["held_out"][t]), laws(first, moves, without)[t])
    assert_array_equal(model.results(run, VITERBI, "max")["path"], paths[shares.argmax()])


def with_outliers(seed, form):
    """States share a few vast log densities, so what is left decides between them."""
    rng = np.random.default_rng(seed)
    while True:
        model = random_model(rng, form, 3, [4], zeros=0.3)
        emission = model.inputs["log_emission"]
        for row in rng.choice(len(emission), 2):
            emission[row] = rng.choice([0, 1, 1, 3], 3) * -(10.0 ** rng.choice([7, 12, 17]))
        if model.sequences()[0].log_likelihood > -np.inf:
            return model


@pytest.mark.parametrize("form", [pytest.param(x, marks=slow) for x in FORMS], ids="-".join)
def test_every_result_is_exact(form):
    for seed in range(40):
        check(run_kernel, with_outliers(seed, form))


@slow
@pytest.mark.parametrize("schedule", ["in_order", "tree"])
def test_every_result_is_exact_in_jax(schedule):
    pytest.importorskip("jax")
    from bayes_hmm.core import jax

    for seed in range(10):
        check(lambda *x: jax.run(*x, schedule=schedule), with_outliers(seed, FORMS[0]))


@pytest.mark.parametrize("outlier", [999999999, -1e100])
def test_a_sentinel_in_a_left_to_right_chain(outlier):
    hmm, y = bh.HMM(*LEFT_TO_RIGHT, bh.Normal([0, 5, 10], [1, 2, 3])), [0, outlier, 5, 10]
    odds = np.array([0, 0.9 / 2, 0.1 / 3 * math.exp(-25 / 18)])
    assert_close(hmm.filter(y)[2], odds / odds.sum())
    assert_array_equal(hmm.viterbi(y)[0], [0, 1, 1, 2])


def two_states_and_a_stranger():
    """The third state suits the outlier but cannot last, so the outlier is as good as a gap."""
    moves = [[0.6, 0.3, 0.1], [0.2, 0.7, 0.1], [0, 0, 1]]
    hmm = bh.HMM([0.5, 0.5, 0], moves, bh.StudentT(1e6, [0, 1, 0], [1, 1, 1e6]))
    y, known = np.random.default_rng(0).normal(size=60), [None] * 59 + [0]
    return (
        hmm,
        np.where(np.arange(60) == 31, 1e20, y),
        np.where(np.arange(60) == 31, np.nan, y),
        known,
    )


@slow
@pytest.mark.parametrize("cells", [None, 24])
def test_an_outlier_whose_state_the_future_rules_out(cells, monkeypatch):
    hmm, y, gap, known = two_states_and_a_stranger()
    smoothed, (path, _) = hmm.smooth(gap, known_states=known), hmm.viterbi(gap, known_states=known)
    for name in ("CACHED", "TWO_WAY", "SPARSE", "TABLE_USES") if cells else ():
        monkeypatch.setattr(engine, name, 0 if name == "TABLE_USES" else cells)
    assert_allclose(hmm.smooth(y, known_states=known), smoothed, atol=1e-12)
    assert_array_equal(hmm.viterbi(y, known_states=known)[0], path)


@slow
def test_paths_are_drawn_among_the_states_that_the_future_leaves():
    emission = np.array([[0, 0, 0], [-1e18, -1e18, 0], [0, 0, 0], [0, -np.inf, -np.inf]])
    moves = np.array([[0.6, 0.3, 0.1], [0.2, 0.7, 0.1], [0, 0, 1]])
    model, rng = one_sequence([0.5, 0.5, 0], moves, emission), np.random.default_rng(0)
    (scores,) = run_kernel(Forward(("scores",), model.form), *model.arrays())
    noisy = [model.given(log_emission=scores + rng.gumbel(size=(4, 3))) for _ in range(4000)]
    paths = [run_kernel(WalkBack(model.form), *x.arrays())[0] for x in noisy]
    assert_allclose(np.eye(3)[paths].mean(0), laws([0.5, 0.5, 0], moves, emission), atol=0.03)


@slow
@pytest.mark.parametrize("k", [2, 9])
def test_viterbi_keeps_a_nan_wherever_it_is(k):
    inputs = [pt.vector(), pt.matrix(), pt.matrix()]
    outputs = list(bh.core.viterbi(*inputs))
    compiled, plain = (pytensor.function(inputs, outputs, mode=x) for x in (None, "FAST_COMPILE"))
    for which, position in itertools.product(range(3), [0, k - 1, -1]):
        arrays = random_model(np.random.default_rng(k), FORMS[0], k, [5]).arrays()[:3]
        arrays[which].flat[position] = np.nan
        path, score = compiled(*arrays)
        assert np.isnan(score)
        assert_array_equal(path, plain(*arrays)[0])


@slow
def test_the_online_filter_keeps_the_states_that_an_outlier_swamped():
    moves = [[0.6, 0.3, 0.1], [0.2, 0.7, 0.1], [0, 0, 1]]
    parts = {"x": bh.Normal(0, [1, 1, 9]), "mark": bh.Bernoulli([0.5, 0.2, 0])}
    hmm = bh.HMM([0.5, 0.5, 0], moves, bh.Independent(**parts))
    y = np.array([[0, 1], [1e9, np.nan], [0, 0], [1, 0], [0, 1]])
    online = hmm.online()
    last = [online.update(row) for row in y][-1]
    assert_close(last, hmm.filter(np.where(y == 1e9, np.nan, y))[-1])
