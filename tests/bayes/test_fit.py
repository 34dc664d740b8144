"""`fit`: what it samples, its options and its warnings."""

import itertools
import random
import warnings

import arviz as az
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import gammaln, softmax

import bayes_hmm as bh
from bayes_hmm.bayes import nuts
from bayes_hmm.core.compiler import Kernel
from tests.bayes.helpers import STATES, Y, assert_recovered, flat, quick_fit

NAN = np.nan


def problems(*arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        posterior = bh.fit(*arguments, **{"random_seed": 1, "progressbar": False} | options)
    assert all(x.category is bh.FitWarning for x in caught)
    assert [str(x.message) for x in caught] == posterior.diagnose()
    return " ".join(posterior.diagnose()), posterior


def assert_means(posterior, expected):
    """Within four Monte Carlo standard errors."""
    for name, mean in expected.items():
        draws = posterior.idata.posterior[name]
        error = az.mcse(draws).to_numpy()
        assert (abs(draws.mean(("chain", "draw")).to_numpy() - mean) < 4 * error).all(), name


def test_a_tiny_model_has_the_posterior_that_enumeration_gives():
    """Given a path the posterior is Dirichlet, so it is a mixture of those over all paths."""
    y = np.array([0, 0, 2, 1, 2, 2, 0])
    priors = {
        "initial": np.array([1.0, 2]),
        "transition": np.array([[3.0, 1], [2, 2]]),
        "p": np.array([[4.0, 1, 1], [1, 2, 3]]),
    }
    paths = np.array(list(itertools.product(range(2), repeat=len(y))))
    hot = np.eye(2)[paths]
    counts = {
        "initial": hot[:, 0],
        "transition": np.einsum("nti,ntj->nij", hot[:, :-1], hot[:, 1:]),
        "p": np.einsum("nti,tm->nim", hot, np.eye(3)[y]),
    }
    updated = {name: priors[name] + x for name, x in counts.items()}
    log_betas = [gammaln(a).sum(-1) - gammaln(a.sum(-1)) for a in updated.values()]
    weights = softmax(sum(x.reshape(len(paths), -1).sum(1) for x in log_betas))

    initial, transition, p = map(pm.Dirichlet.dist, priors.values())
    posterior = quick_fit(y, bh.Categorical(p), initial=initial, transition=transition, draws=4000)
    for name, a in updated.items():
        total = a.sum(-1, keepdims=True)
        mean = np.tensordot(weights, a / total, 1)
        square = np.tensordot(weights, a * (a + 1) / total / (total + 1), 1)
        assert_means(posterior, {name: mean})
        assert_allclose(flat(posterior)[name].std(0), np.sqrt(square - mean**2), rtol=0.05)
    assert_allclose(posterior.smooth(), np.tensordot(weights, hot, 1), atol=0.015)


def test_one_state_is_the_conjugate_model():
    y = np.random.default_rng(0).poisson(5, 30)
    posterior = quick_fit(y, bh.Poisson(pm.Gamma.dist(2, 0.5)), 1, draws=1000)
    assert list(flat(posterior)) == ["mu"]
    exact = stats.gamma(2 + y.sum(), scale=1 / 30.5)
    assert stats.kstest(flat(posterior)["mu"][::5, 0], exact.cdf).pvalue > 1e-3
    assert_allclose(posterior.smooth(), 1)
    assert posterior.stationary() == 1


@pytest.mark.parametrize(
    ("steps", "tune", "expected"), [(400, None, 200), (100, None, None), (400, 300, 300)]
)
def test_warm_up_is_short_only_on_ample_data(steps, tune, expected, monkeypatch):
    def spy(target, **options):
        seen.append(options["tune"])
        return sample(target, **options)

    sample, seen = nuts.sample, []
    monkeypatch.setattr(nuts, "sample", spy)
    y = np.random.default_rng(0).poisson(np.where(np.arange(steps) % 40 < 20, 2, 9))
    bh.fit(y, bh.Poisson(), 2, tune=tune, random_seed=0, progressbar=False)
    assert seen[0] == expected


def test_known_states_and_sticky_give_the_conjugate_posterior():
    names = np.array(["high", "low"])
    known = names[1 - STATES]
    posterior = quick_fit(Y, bh.Normal(), states=names, known_states=known, sticky=50, draws=1000)
    counts = np.array([[96, 3], [4, 96]]) + 1 + 50 * np.eye(2)
    assert_means(posterior, {"transition": counts / counts.sum(1, keepdims=True)})
    assert_recovered(flat(posterior)["mu"], [4, 0])
    assert_array_equal(posterior.viterbi()[0], known)


def test_known_entries_stay_exactly_as_given():
    y = Y[:50] + np.repeat([4, -4], 25)
    family = bh.Normal([4, NAN], bh.Shared())
    posterior = quick_fit(y, family, initial=[1, 0], transition=[[NAN, NAN], [0, 1]])
    draws, hmm = flat(posterior), posterior.point_estimate()
    assert set(draws) == {"transition", "mu", "sigma"}
    assert (draws["transition"][:, 1] == [0, 1]).all()
    assert (draws["mu"][:, 0] == 4).all()
    assert draws["sigma"].shape == (200,)
    assert_recovered(draws["mu"], [4, 0])
    assert (hmm.initial.tolist(), hmm.transition[1].tolist()) == ([1, 0], [0, 1])
    assert (np.diff(posterior.sample_paths(random_seed=1)) >= 0).all()
    assert np.isfinite(posterior.loo().elpd)


def test_a_stationary_start_follows_each_draws_transitions():
    posterior = quick_fit(Y, bh.Normal(), 2, initial="stationary")
    leaving = flat(posterior)["transition"][:, [1, 0], [0, 1]]
    expected = (leaving / leaving.sum(1, keepdims=True)).mean(0)
    assert_allclose(posterior.filter([NAN])[0], expected)


def test_a_sparse_prior_samples():
    posterior = quick_fit(Y, bh.Normal(), transition=pm.Dirichlet.dist(np.full((2, 2), 0.05)))
    assert_recovered(flat(posterior)["mu"], [0, 4])
    assert np.isfinite(posterior.idata.sample_stats["logp"]).all()


def test_an_unseen_symbol_has_a_finite_score():
    posterior = quick_fit(STATES, bh.Categorical(symbols=3), 2)
    assert np.isfinite(posterior.log_likelihood([0, 2]))


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-4, 0), (1, 1e6)])
def test_any_units_sample_well(scale, shift):
    found, posterior = problems(scale * Y + shift, bh.Normal(), 2)
    assert not found
    draws = flat(posterior)
    means, spreads = zip(*(stats.norm.fit(Y[state == STATES]) for state in range(2)), strict=True)
    assert_allclose((draws["mu"].mean(0) - shift) / scale, means, atol=0.02)
    assert_allclose(draws["sigma"].mean(0) / scale, spreads, rtol=0.03)
    assert posterior.idata.sample_stats["n_steps"].mean() < 10


def test_a_seed_fixes_everything_and_global_state_is_untouched():
    def global_state():
        return random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002

    before = global_state()
    first, second = (quick_fit(Y, bh.Normal(), 2, cores=cores) for cores in (1, 2))
    for group in ("posterior", "posterior_predictive"):
        assert first.idata[group].equals(second.idata[group])
    assert global_state() == before
    other = quick_fit(Y, bh.Normal(), 2, random_seed=2)
    assert not np.array_equal(flat(first)["mu"], flat(other)["mu"])
    assert not np.array_equal(*first.idata.posterior["mu"])


@pytest.mark.parametrize(("family", "y"), [(bh.Normal(), Y), (bh.Poisson(), np.rint(Y**2))])
@pytest.mark.filterwarnings("ignore::bayes_hmm.FitWarning")
def test_a_second_fit_compiles_nothing(monkeypatch, family, y):
    quick_fit(y, family, 2, compute_convergence_checks=True).loo()
    for compiler in Kernel, pm.pytensorf.pytensor.compile.maker.FunctionMaker:
        monkeypatch.setattr(compiler, "__init__", lambda *_, **__: pytest.fail("It compiled"))
    posterior = quick_fit([2 * y[:70], y[90:]], family, 2, compute_convergence_checks=True)
    assert posterior.loo().n_data_points == 180


@pytest.mark.parametrize("sampler", ["pymc", "numpyro"])
@pytest.mark.slow
def test_other_keywords_go_to_pymc(sampler):
    options = {"nuts_sampler": sampler, "cores": 1, "chains": 1, "target_accept": 0.9}
    posterior = quick_fit(Y, bh.Normal(sigma=bh.Shared()), 2, draws=300, tune=300, **options)
    assert posterior.idata.posterior.attrs["inference_library"] == sampler
    assert_allclose(flat(posterior)["mu"].mean(0), [0.007, 4.013], atol=0.03)
    assert_array_equal(posterior.viterbi()[0], STATES)


def test_sampler_settings_are_heeded():
    posterior = quick_fit(Y, bh.Normal(), 2, draws=7, chains=3, nuts={"max_treedepth": 1})
    assert posterior.idata.posterior["mu"].shape == (3, 7, 2)
    assert posterior.idata.sample_stats["depth"].max() == 1


def test_a_short_run_is_reported():
    found, _ = problems(Y, bh.Normal(), 2, draws=10)
    assert "R-hat" in found
    assert "effective sample size" in found


def test_a_run_that_falls_a_little_short_is_repeated_with_more_draws():
    found, posterior = problems(Y, bh.Normal(), 2, chains=1, nuts={"max_treedepth": 1})
    assert posterior.idata.posterior.sizes["draw"] == 3000
    assert not found


def test_divergences_are_reported():
    found, posterior = problems(Y, bh.Normal(), 2, draws=50, target_accept=0.01)
    assert f"{int(posterior.idata.sample_stats['diverging'].sum())} divergences" in found


def test_a_nearly_empty_state_is_named():
    family = bh.Normal(pm.Normal.dist([0, 4, 50], 1))
    found, _ = problems(Y, family, states=["low", "high", "spare"], draws=200)
    assert "State 'spare' is nearly empty" in found
    assert found.count("nearly empty") == 1


def test_a_rival_mode_is_reported():
    """Two states for three evenly spaced levels: the middle one can join either side."""
    noise = np.random.default_rng(0).normal(size=100)
    y = np.concatenate([noise - 10, noise, -noise, 10.05 - noise])
    found, posterior = problems(y, bh.Normal(sigma=bh.Shared()), 2)
    assert "rival mode" in found
    (best, one), (rival, other) = posterior.modes[:2]
    assert_allclose([best, rival], [one.log_likelihood(y), other.log_likelihood(y)])
    found = [np.sort(x.emission.mu) for x in (one, other)]
    assert_allclose(found, [[-10 / 3, 10], [-10, 10 / 3]], atol=0.3)


def test_impossible_data_is_located():
    family = bh.Categorical([[NAN, NAN, 0], [0, 0, 1]])
    with pytest.raises(bh.ImpossibleData, match="sequence 1, step 2"):
        quick_fit([[0, 1], [0, 2, 1]], family, transition=[[NAN, NAN], [0, 1]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 0}, "at least 1"),
        ({"n_starts": -1}, "at least 1"),
        ({"target_accept": 1.5}, "between 0 and 1"),
        ({"initial": [1, 0], "transition": np.eye(2), "emission": bh.Normal([0, 4], 1)}, "nothing"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        quick_fit(Y, **{"emission": bh.Normal(), "n_states": 2} | options)
