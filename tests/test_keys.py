"""A user's family shares a compiled program only with one that has the same graph."""

import pickle
import sys

import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_hmm as bh

slow = pytest.mark.slow
Y, NU = np.array([0.5, 7.0, -3.0]), 3


class Heavy(bh.Family):
    parameters = {"mu": bh.domains.Location()}
    nu = 3

    def __init__(self, mu=None, read=lambda self: self._nu, nu=3):
        super().__init__(mu)
        self._read, self._nu = read, nu

    def dist(self, mu):
        return pm.StudentT.dist(nu=self._read(self), mu=mu)


def by_attribute(self):
    return self._nu


def one_state(family):
    return bh.HMM([1], [[1]], family)


def set_to(how, nu, monkeypatch):
    if how == "class":
        monkeypatch.setattr(Heavy, "nu", nu)
        return Heavy(1, lambda self: self.nu)
    if how == "global":
        monkeypatch.setattr(sys.modules[__name__], "NU", nu)
        return Heavy(1, lambda self: NU)
    return Heavy(1, nu=nu) if how == "private" else Heavy(1, lambda self: nu)


@pytest.mark.parametrize("how", ["private", "class", "closure", "global"])
def test_whatever_dist_reads_tells_families_apart(how, monkeypatch):
    for nu in (3, 30, 3):
        hmm, exact = one_state(set_to(how, nu, monkeypatch)), stats.t(nu, 1)
        assert_allclose(hmm.log_likelihood(Y), exact.logpdf(Y).sum(), rtol=1e-6)
        assert stats.kstest(hmm.sample(20_000, random_seed=1)[0], exact.cdf).pvalue > 1e-3


@slow
def test_so_it_does_inside_other_families_and_for_residuals():
    for nu in (3, 30):
        mixture = one_state(bh.Mixture(Heavy([[1, 1]], nu=nu), weights=[[0.5, 0.5]]))
        part = one_state(bh.Independent(a=Heavy(1, nu=nu)))
        for hmm, y in [(mixture, Y), (part, Y[:, None])]:
            assert_allclose(hmm.log_likelihood(y), stats.t(nu, 1).logpdf(Y).sum(), rtol=1e-6)
        residuals = one_state(Heavy(1, nu=nu)).pseudo_residuals(Y)
        assert_allclose(residuals, stats.norm.ppf(stats.t(nu, 1).cdf(Y)), rtol=1e-5)


def test_equal_graphs_share_a_key_which_survives_pickling():
    keys = [Heavy(mu, by_attribute, nu).key for mu, nu in [(0, 3), (5, 3), (0, 30)]]
    assert keys[0] == keys[1] == pickle.loads(pickle.dumps(keys[0])) != keys[2]


def test_a_family_that_changes_under_its_model_is_not_stored_under_the_old_key():
    family = Heavy(1, nu=11)
    hmm, family._nu = one_state(family), 12
    with pytest.raises(ValueError, match="changed since this model was made"):
        hmm.log_likelihood(Y)


@slow
def test_a_closure_in_a_custom_distribution():
    class Shifted(Heavy):
        def dist(self, mu):
            return pm.CustomDist.dist(
                mu,
                logp=lambda y, mu: -abs(y - mu - self._nu),
                random=lambda mu, rng, size: mu + self._nu,
            )

    for shift in (3, 30):
        hmm = one_state(Shifted(1, nu=shift))
        assert_allclose(hmm.log_likelihood(Y), -abs(Y - 1 - shift).sum())
        assert_allclose(hmm.sample(2)[0], 1 + shift)


@slow
def test_shared_variables_are_read_anew():
    nu, centre = pytensor.shared(3.0), pytensor.shared(0.0)
    family, prior = Heavy(1, lambda self: nu), pm.Normal.dist(centre, 1)
    for value in (3.0, 30.0):
        nu.set_value(value), centre.set_value(value)
        assert_allclose(one_state(family).log_likelihood(Y), stats.t(value, 1).logpdf(Y).sum())
        fitted = bh.baum_welch(Y, bh.Normal(prior, 1), 1).hmm
        assert_allclose(fitted.emission.mu, (Y.sum() + value) / 4, rtol=1e-5)
