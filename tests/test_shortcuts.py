"""Each quick route gives the answers of the general one."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayes_hmm as bh
from bayes_hmm.emissions import sums
from bayes_hmm.training.baum_welch import training_data
from bayes_hmm.training.starts import Starts
from bayes_hmm.training.steps import Trainer
from tests.cases import CAT, A, P, Y
from tests.families import FAMILIES, with_gaps

nan = np.nan
X = {"covariates": {"x": np.sin(np.arange(len(Y)))}}
CONSTRAINED = {
    "shared": (bh.Normal(bh.Shared()), {"sticky": 3}, {}),
    "partly known": (bh.Normal([1, nan]), {"transition": [[nan, nan], [0, 1]]}, {}),
    "regression": (bh.Normal(bh.Regression("x")), {}, X),
    "shared slope": (bh.Normal(bh.Regression("x", shared=True), bh.Shared()), {}, X),
}


def assert_both_m_steps_agree(y, family, options=(), data=(), weights=lambda x: x):
    options = {"initial": None, "transition": None, **dict(options)}
    dataset = training_data(y, family, data=dict(data), n_states=2, **options)
    compiled, plain, rng = (
        Trainer(dataset),
        Trainer(dataset, compiled=False),
        np.random.default_rng(0),
    )
    values = Starts(plain, rng).make(0, rng).values
    first, moves, visits = plain.engine(values).expected_counts()[1]
    counts = [first, moves, weights(visits)]
    expected, found = (x.maximise(values, counts) for x in (plain, compiled))
    for name, x in expected.items():
        assert_allclose(found[name], x, rtol=1e-9, atol=1e-12, equal_nan=False)


@pytest.mark.parametrize("name", [name for name, x in FAMILIES.items() if x.blank.traceable])
@pytest.mark.parametrize("weights", [[1, 1], [1, 0]], ids=["informed", "one state empty"])
def test_compiled_m_step_of_each_family(name, weights):
    rng, case = np.random.default_rng(4), FAMILIES[name]
    y = np.array(case.hmm.sample(200, random_seed=rng)[0], float)
    y[rng.random(200) < 0.1] = nan
    assert_both_m_steps_agree(y, case.blank, weights=lambda x: x * weights)


@pytest.mark.parametrize("name", CONSTRAINED)
@pytest.mark.parametrize("weights", [[1, 1], [1, 0]], ids=["informed", "one state empty"])
def test_compiled_m_step_under_constraints(name, weights):
    y = with_gaps(Y, np.random.default_rng(0))
    assert_both_m_steps_agree(y, *CONSTRAINED[name], weights=lambda x: x * weights)


def test_compiled_m_step_hands_a_singular_covariance_back():
    assert_both_m_steps_agree(np.column_stack([Y, 2 * Y]), bh.MvNormal())


def test_a_subclass_is_given_arrays():
    class Watched(bh.Normal):
        def estimate(self, y, weights, update):
            given.add(type(y))
            super().estimate(y, weights, update)

    given = set()
    result = bh.baum_welch(Y, Watched(), 2, n_starts=1, random_seed=0)
    assert given == {np.ndarray}
    assert result.converged


@pytest.mark.parametrize("name", ["Normal", "MvNormal-full", "Multinomial"])
def test_sums_in_parts(name, monkeypatch):
    hmm = FAMILIES[name].hmm
    y = hmm.sample(300, random_seed=0)[0]
    whole = bh.baum_welch(y, start=hmm, max_iterations=3, tolerance=0).history
    monkeypatch.setattr(sums, "PART", 70)
    assert_allclose(bh.baum_welch(y, start=hmm, max_iterations=3, tolerance=0).history, whole)


@pytest.mark.parametrize("name", FAMILIES)
def test_short_calls_equal_the_engine(name):
    """One model meets other dtypes, gaps and tables in turn, so nothing stale may be kept."""
    hmm, rng = FAMILIES[name].hmm, np.random.default_rng(0)
    y, states = hmm.sample(30, random_seed=1)
    for found, expected in zip(
        (y, states), hmm.sample(30, random_seed=1, lengths=[30]), strict=True
    ):
        assert_array_equal(found, expected)
    for data in (y, with_gaps(y, rng, 0.4), y[:7], with_gaps(y, rng, 0.1), y):
        assert hmm.log_likelihood(data) == hmm.log_likelihood(data, backend="numba")


def test_results_are_the_callers_own():
    y = pd.Series([0, 1, 2, 1])
    first = CAT.smooth(y.to_numpy())
    expected = first.copy()
    first[:] = nan
    assert_array_equal(CAT.smooth(y), expected)


@pytest.mark.parametrize("trials", [3, 10**7], ids=["from a table", "computed"])
def test_multinomial_coefficients(trials):
    p = [0.2, 0.3, 0.5]
    y = np.random.default_rng(0).multinomial(trials, p, 20)
    found = bh.HMM(P, A, bh.Multinomial(p=[p, p])).log_likelihood(y)
    assert found == pytest.approx(stats.multinomial(trials, p).logpmf(y).sum(), abs=1e-5)
