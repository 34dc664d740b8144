"""The public functions: their graphs, gradients, draws and errors."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import verify_grad
from scipy.stats import chisquare

from bayes_hmm import core
from bayes_hmm.core.ops import GRADIENT, Forward
from tests.core.models import FORMS, assert_close, random_model
from tests.enumeration import Enumeration

INITIAL, TRANSITION = np.full(3, 1 / 3), np.full((3, 3), 1 / 3)


def value_and_gradient(n_steps, lengths):
    inputs = [pt.tensor(shape=shape) for shape in [(3,), (3, 3), (n_steps, 3)]]
    value = core.log_likelihood(*inputs, lengths)
    return pytensor.function(inputs, [value, *pt.grad(value, inputs)], mode="NUMBA")


@pytest.mark.parametrize("form", FORMS[:2], ids="-".join)
def test_gradient_matches_finite_differences(form):
    rng, lengths = np.random.default_rng(1), [3, 1, 4]
    point = random_model(rng, form, 3, lengths).arrays()[:3]
    verify_grad(lambda *x: core.log_likelihood(*x, lengths), point, rng=rng, mode="NUMBA")


def test_gradient_through_structural_zeros_is_finite():
    """The gradient at the forbidden move overflows, since the data favours it by 2,000 nats."""
    logits = pt.matrix(shape=(3, 3))
    transition = pt.exp(logits) * np.triu(np.ones((3, 3)))
    value = core.log_likelihood([0.0, 1, 0], transition, [[0.0, 0, 0], [0, -2000, -2000]])
    gradient = pt.grad(value, logits).eval({logits: np.zeros((3, 3))})
    assert_close(gradient, [[0, 0, 0], [0, 0.5, 0.5], [0, 0, 0]])


def test_only_the_log_likelihood_has_a_gradient():
    log_emission = pt.matrix()
    with pytest.raises(NotImplementedError, match="only the log-likelihood"):
        pt.grad(core.smooth(INITIAL, TRANSITION, log_emission).sum(), log_emission)


def test_one_pass_gives_value_and_gradient_whatever_the_size_of_the_data():
    sizes = [(10, [4, 6]), (100_000, [100] * 1000)]
    small, large = (value_and_gradient(*size).maker.fgraph.apply_nodes for size in sizes)
    assert len(small) == len(large)
    assert [node.op.wanted for node in large if isinstance(node.op, Forward)] == [GRADIENT]


def test_sampled_paths_follow_the_posterior():
    initial, transition = [0.6, 0.4, 0], np.array([[0.5, 0.3, 0.2], [0, 0.6, 0.4], [0.3, 0, 0.7]])
    log_emission, draws = np.random.default_rng(2).normal(size=(4, 3)) / 2, 20_000
    repeated, rng = pt.matrix(), pt.random.shared_rng(seed=3)
    _, path = core.sample_path(initial, transition, repeated, pt.full(draws, 4), rng=rng)
    paths = path.eval({repeated: np.tile(log_emission, (draws, 1))}).reshape(-1, 4)
    counts = np.bincount(np.ravel_multi_index(paths.T, [3] * 4), minlength=81)
    expected = draws * Enumeration(initial, transition, log_emission).path_probabilities
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_viterbi_ties_go_to_the_lowest_states():
    path, _ = core.viterbi(INITIAL, TRANSITION, np.zeros((4, 3)))
    assert path.eval().tolist() == [0] * 4


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(), (3, 3), (5, 3)], r"initial must have shape \(K\) or \(N, K\)"),
        ([(3,), (3,), (5, 3)], r"transition must have shape \(K, K\) or \(T, K, K\)"),
        ([(3,), (3, 3), (5,)], r"log_emission must have shape \(T, K\)"),
        ([(2,), (3, 3), (5, 3)], "disagree on the number of states"),
        ([(3,), (2, 3), (5, 3)], "disagree on the number of states"),
        ([(3,), (3, 3), (3, 5)], "disagree on the number of states"),
        ([(5000,), (None, None), (5, None)], "more than the limit"),
    ],
)
def test_bad_static_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        core.log_likelihood(*(pt.tensor(shape=shape) for shape in shapes))


@pytest.mark.parametrize("lengths", [[2, 2], [5, 0], [6, -1], [2.5, 2.5], 5, [[5]]], ids=str)
def test_bad_constant_lengths(lengths):
    with pytest.raises(ValueError, match="lengths must be positive integers"):
        core.log_likelihood(INITIAL, TRANSITION, np.zeros((5, 3)), lengths)


@pytest.mark.parametrize("mode", ["NUMBA", "FAST_COMPILE"])
def test_bad_shapes_and_lengths_when_run(mode):
    inputs = [pt.matrix(), pt.tensor3(), pt.matrix(), pt.lvector()]
    function = pytensor.function(inputs, core.log_likelihood(*inputs), mode=mode)
    good = [np.ones((2, 3)), np.ones((5, 3, 3)), np.zeros((5, 3)), [2, 3]]
    assert_close(function(*good), 5 * np.log(3))
    for position, bad, message in [
        (0, np.ones((3, 3)), "starts.shape.* must equal"),
        (1, np.ones((4, 3, 3)), "log_emission.shape.* must equal"),
        (1, np.ones((5, 2, 3)), "transition.shape.* must equal"),
        (2, np.zeros((5, 4)), "log_emission.shape.* must equal"),
        (3, [2, 2], "lengths must be positive integers"),
        (3, [5, 0], "lengths must be positive integers"),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*good[:position], bad, *good[position + 1 :])


@pytest.mark.parametrize("mode", ["NUMBA", "FAST_COMPILE"])
def test_no_steps(mode):
    log_emission = pt.matrix()
    value = core.log_likelihood(INITIAL, TRANSITION, log_emission)
    with pytest.raises(ValueError, match=r"log_emission.shape\[0\] is 0"):
        pytensor.function([log_emission], value, mode=mode)(np.zeros((0, 3)))
