"""Users' own families of vectors."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayes_hmm as bh
from tests.enumeration import Enumeration

INITIAL, MOVES = np.array([0.5, 0.5]), np.array([[0.9, 0.1], [0.2, 0.8]])
A = np.array([[2.0, 9, 9], [9, 2, 2]])
MU, SCALE = np.array([[0.0, 0], [6, -6]]), np.array([[[1, 0.5], [0.5, 1]], [[2, 0], [0, 0.5]]])
pytestmark = pytest.mark.slow


class Shares(bh.VectorFamily):
    distribution = pm.Dirichlet
    parameters = {"a": bh.domains.Positive(lambda mean, sd: 10 * mean)}


class HeavyTailed(bh.VectorFamily):
    distribution = pm.MvStudentT
    parameters = {
        "nu": bh.domains.Shape(lambda mean, sd: 10),
        "mu": bh.domains.Location(),
        "scale": bh.domains.CovarianceMatrix(),
    }
    per_state = ("nu",)


@pytest.mark.parametrize(
    ("family", "references"),
    [
        (Shares(A), [stats.dirichlet(a) for a in A]),
        (HeavyTailed([4, 9], MU, SCALE), [*map(stats.multivariate_t, MU, SCALE, [4, 9])]),
    ],
    ids=["Dirichlet", "MvStudentT"],
)
def test_density_matches_scipy_with_a_gap(family, references):
    hmm = bh.HMM(INITIAL, MOVES, family)
    y, _ = hmm.sample(6, random_seed=0)
    density = np.array([[x.logpdf(row) for x in references] for row in y])
    y[0], density[0] = np.nan, 0
    assert hmm.log_likelihood(y) == pytest.approx(
        Enumeration(INITIAL, MOVES, density).log_likelihood
    )
    y[3, 1] = np.nan
    with pytest.raises(ValueError, match="step 3 .* partly missing"):
        hmm.log_likelihood(y)


def test_it_is_learned_saved_and_sampled(tmp_path):
    y, _ = bh.HMM(INITIAL, MOVES, Shares(A)).sample(600, random_seed=0)
    fitted = bh.baum_welch(y, Shares(), 2, n_starts=4, random_seed=0).hmm
    np.testing.assert_allclose(fitted.emission.a, A, rtol=0.2)
    assert fitted.forecast(y, 2).mean.sum(1) == pytest.approx(1)
    fitted.save(tmp_path / "model.json")
    assert bh.load(tmp_path / "model.json", Shares).log_likelihood(y) == fitted.log_likelihood(y)
    posterior = bh.fit(y, Shares(), 2, n_starts=4, random_seed=0, progressbar=False)
    np.testing.assert_allclose(posterior.point_estimate().emission.a, fitted.emission.a, rtol=0.03)


def test_matrices_and_single_numbers_are_learned():
    y, states = bh.HMM(INITIAL, MOVES, HeavyTailed(6, MU, SCALE)).sample(600, random_seed=0)
    fitted = bh.supervised(y, states, HeavyTailed(nu=6)).emission
    np.testing.assert_allclose(fitted.mu, MU, atol=0.3)
    np.testing.assert_allclose(fitted.scale, SCALE, atol=0.5)
