"""Each method of `Posterior` against a plain loop over one `HMM` for each draw."""

import pickle
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp

import bayes_hmm as bh
from bayes_hmm.bayes import draws as over
from bayes_hmm.bayes import predictive
from tests.bayes.helpers import PYTHON, as_idata, each_draw, quick_fit
from tests.families import Laplace

RNG = np.random.default_rng(0)
Y = 2.5 * np.repeat([0, 1, 0, 1], 8) + RNG.normal(size=32)
GAPPY = np.where(np.isin(np.arange(32), [0, 9, 10]), np.nan, Y)
NEW = np.array([0.2, 1.4, np.nan, 1.1, 3.0, 1.3, -0.4])
X = RNG.normal(size=32)
DRAWS = {
    "initial": RNG.dirichlet([2, 2], (2, 10)),
    "transition": np.stack([RNG.dirichlet(row, (2, 10)) for row in [[9, 2], [3, 9]]], axis=2),
    "mu": RNG.normal([0, 2.5], 0.3, (2, 10, 2)),
    "sigma": RNG.lognormal(0, 0.2, (2, 10, 2)),
}


class Case(NamedTuple):
    posterior: bh.Posterior
    hmms: list[bh.HMM]
    y: np.ndarray
    data: dict
    remake: bool = False  # Whether loading it needs the PyMC model.


def hmms_of(posterior, family):
    return [
        bh.HMM(x["initial"], x["transition"], family(x["mu"], x["sigma"]))
        for x in each_draw(posterior)
    ]


def handwritten(emission, y=GAPPY, lengths=(12, 20)):
    with pm.Model() as model:
        initial = pm.Dirichlet("initial", np.ones(2))
        transition = pm.Dirichlet("transition", np.ones((2, 2)))
        mu, sigma = pm.Normal("mu", shape=2), pm.HalfNormal("sigma", shape=2)
        bh.HiddenMarkov(
            "obs", initial, transition, emission(mu, sigma), observed=y, lengths=lengths
        )
    return bh.Posterior(model, as_idata(model, **DRAWS))


def fitted():
    posterior = quick_fit(GAPPY, bh.Normal(), 2, lengths=[12, 20], draws=10)
    return Case(posterior, hmms_of(posterior, bh.Normal), GAPPY, {"lengths": [12, 20]})


def own():
    posterior = handwritten(pm.Normal.dist)
    return Case(posterior, hmms_of(posterior, bh.Normal), GAPPY, {"lengths": [12, 20]})


def foreign():
    posterior = handwritten(pm.Laplace.dist)
    return Case(posterior, hmms_of(posterior, Laplace), GAPPY, {"lengths": [12, 20]}, True)


def listed():
    posterior = handwritten(lambda mu, sigma: [pm.Normal.dist(mu[i], sigma[i]) for i in range(2)])
    return Case(posterior, hmms_of(posterior, bh.Normal), GAPPY, {"lengths": [12, 20]}, True)


def varying():
    """Both the transitions and the means depend on a covariate."""
    with pm.Model() as model:
        x = pm.Data("x", X)
        initial = pm.Dirichlet("initial", np.ones(2))
        mu, sigma = pm.Normal("mu", [0, 2]), pm.HalfNormal("sigma", shape=2)
        logits = (x[:, None] * sigma - 1)[..., None] * (1 - np.eye(2))
        emission = pm.Normal.dist(mu + 0.3 * x[:, None], sigma)
        transition = pm.math.softmax(logits, axis=-1)
        bh.HiddenMarkov("obs", initial, transition, emission, observed=GAPPY, lengths=[12, 20])
    draws = {name: DRAWS[name] for name in ("initial", "mu", "sigma")}
    posterior = bh.Posterior(model, as_idata(model, **draws))

    def hmm(initial, mu, sigma):
        moves = np.column_stack([[-1, -1], sigma])[:, None] * (1 - np.eye(2))[..., None]
        means = bh.Regression("x", np.column_stack([mu, [0.3, 0.3]]))
        return bh.HMM(initial, bh.Regression("x", moves), bh.Normal(means, sigma))

    hmms = [hmm(**x) for x in each_draw(posterior)]
    return Case(posterior, hmms, GAPPY, {"lengths": [12, 20], "covariates": {"x": X}}, True)


STEADY = [fitted, own, foreign, listed]


@pytest.fixture(scope="module", params=[*STEADY, varying])
def case(request):
    return request.param()


@pytest.fixture(scope="module", params=STEADY)
def steady(request):
    return request.param()


def looped(case, method, **options):
    return np.array([getattr(hmm, method)(case.y, **case.data, **options) for hmm in case.hmms])


def assert_band(band, values, centre=np.mean):
    """An 80% band. Each end is a draw, and as many draws lie beyond the one as the other."""
    assert_allclose(band.estimate, centre(values, axis=0))
    assert_allclose(band.lower, np.quantile(values, 0.1, axis=0, method="inverted_cdf"))
    assert_allclose(band.upper, -np.quantile(-values, 0.1, axis=0, method="inverted_cdf"))


@pytest.mark.parametrize("method", ["filter", "smooth"])
def test_state_probabilities(case, method):
    each, method = looped(case, method), getattr(case.posterior, method)
    assert_allclose(method(), each.mean(0))
    assert_allclose(method(draws=2), each[[0, -1]].mean(0))
    assert_band(method(interval=0.8), each)


def test_most_probable_states(case):
    expected = looped(case, "smooth").mean(0).argmax(1)
    assert_array_equal(case.posterior.most_probable_states(), expected)


def test_viterbi_beats_each_draws_own_path_on_average(case):
    def score(path):
        return np.mean([x.path_log_probability(path, case.y, **case.data) for x in case.hmms])

    path, best = case.posterior.viterbi()
    assert_allclose(best, score(path))
    assert all(score(x.viterbi(case.y, **case.data)[0]) <= best + 1e-9 for x in case.hmms)


def test_log_likelihood(case):
    each = looped(case, "log_likelihood", per_sequence=True)
    assert_allclose(case.posterior.log_likelihood(per_sequence=True), logsumexp(each, 0, 1 / 20))
    assert_allclose(case.posterior.log_likelihood(), logsumexp(each.sum(1), b=1 / 20))


def test_sampled_paths_have_the_smoothed_probabilities(case):
    paths = case.posterior.sample_paths(draws=1000, random_seed=1)
    ones = stats.binom(1000, looped(case, "smooth").mean(0)[:, 1])
    assert (ones.ppf(1e-5) <= paths.sum(0)).all()
    assert (paths.sum(0) <= ones.isf(1e-5)).all()


def test_pseudo_residuals(case):
    expected = stats.norm.ppf(stats.norm.cdf(looped(case, "pseudo_residuals")).mean(0))
    assert_allclose(case.posterior.pseudo_residuals(), expected)


def test_leave_one_out_terms_equal_masking_each_step(case):
    seen = np.flatnonzero(~np.isnan(case.y))
    (terms,) = case.posterior.idata.log_likelihood.data_vars.values()
    assert_array_equal(terms[terms.dims[-1]], seen)
    whole = looped(case, "log_likelihood")
    for column, step in enumerate(seen):
        masked = case._replace(y=np.where(np.arange(32) == step, np.nan, case.y))
        expected = whole - looped(masked, "log_likelihood")
        assert_allclose(terms[..., column].to_numpy().ravel(), expected)


def test_replicates_have_the_models_mean(case):
    (replicates,) = case.posterior.idata.posterior_predictive.data_vars.values()
    assert replicates.shape == (2, 10, 32)
    others = np.array(
        [x.sample(32, random_seed=i, **case.data)[0] for i, x in enumerate(case.hmms)]
    )
    assert stats.ttest_rel(replicates.to_numpy().mean(2).ravel(), others.mean(1)).pvalue > 1e-3


def test_new_data(steady):
    posterior, hmms = steady.posterior, steady.hmms
    series = pd.Series(NEW, list("abcdefg"))
    smoothed = posterior.smooth(series)
    assert smoothed.index.equals(series.index)
    assert_allclose(smoothed, np.mean([x.smooth(NEW) for x in hmms], axis=0))
    assert_allclose(posterior.filter([NEW, Y])[1], np.mean([x.filter(Y) for x in hmms], axis=0))
    paths = np.array(list(np.ndindex(*[2] * 5)))
    scores = [np.mean([x.path_log_probability(path, NEW[:5]) for x in hmms]) for path in paths]
    assert_array_equal(posterior.viterbi(NEW[:5])[0], paths[np.argmax(scores)])


def test_forecast(steady):
    each = [x.forecast(NEW, 3, draws=100, random_seed=i) for i, x in enumerate(steady.hmms)]
    forecast = steady.posterior.forecast(NEW, 3, draws=2000, random_seed=100)
    assert_allclose(forecast.mean, np.mean([x.mean for x in each], axis=0))
    assert_allclose(forecast.state_probabilities, np.mean([x.state_probabilities for x in each], 0))
    pooled = np.concatenate([x.draws for x in each])
    assert stats.ks_2samp(forecast.draws, pooled).pvalue.min() > 1e-3
    assert len(steady.posterior.forecast(steps=2, draws=5)) == 2  # One for each sequence.


@pytest.mark.parametrize(
    ("method", "centre"),
    [("stationary", np.mean), ("transition_probabilities", np.mean), ("dwell_times", np.median)],
)
def test_long_run(steady, method, centre):
    each = np.array([getattr(x, method)() for x in steady.hmms])
    assert_allclose(getattr(steady.posterior, method)(), centre(each, axis=0))
    assert_band(getattr(steady.posterior, method)(interval=0.8), each, centre)


def test_point_estimate(steady):
    means = steady.posterior.idata.posterior.to_dataset().mean(("chain", "draw"))
    family = type(steady.hmms[0].emission)(means["mu"].values, means["sigma"].values)
    expected = bh.HMM(means["initial"].values, means["transition"].values, family)
    assert_allclose(steady.posterior.point_estimate().smooth(NEW), expected.smooth(NEW))


def test_diagnose_reports_too_few_draws(case):
    assert any("effective sample size" in problem for problem in case.posterior.diagnose())


def test_pickling(case):
    copy = pickle.loads(pickle.dumps(case.posterior))
    assert_array_equal(copy.smooth(), case.posterior.smooth())
    assert copy.idata.log_likelihood.equals(case.posterior.idata.log_likelihood)
    assert copy.model.named_vars.keys() == case.posterior.model.named_vars.keys()


def test_saving(case, tmp_path):
    case.posterior.save(path := tmp_path / "posterior.nc")
    if case.remake:
        with pytest.raises(ValueError, match="Pass model="):
            bh.load(path)
    loaded = bh.load(path, model=case.posterior.model if case.remake else None)
    assert_allclose(loaded.smooth(), case.posterior.smooth(), rtol=1e-12)
    (ours,), (theirs,) = (x.idata.log_likelihood.values() for x in (loaded, case.posterior))
    assert_allclose(ours, theirs)


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: x.smooth(NEW),
        lambda x: x.forecast(),
        lambda x: x.point_estimate(),
    ],
)
def test_parameters_that_vary_in_time_are_tied_to_their_data(ask):
    with pytest.raises(ValueError, match="var(y|ies)"):
        ask(varying().posterior)


def test_transitions_that_vary_in_time_are_summarised_at_each_step():
    posterior, hmms, *_ = varying()
    each = np.array([x.stationary(covariates={"x": X}) for x in hmms])
    assert_band(posterior.stationary(interval=0.8), each)


def test_a_new_posterior_follows_swapped_observations():
    before = handwritten(pm.Normal.dist, Y)
    for y in Y[::-1], Y[:20]:
        after = bh.Posterior(handwritten(pm.Normal.dist, y, [len(y)]).model, before.idata)
        assert_array_equal(after.idata.observed_data["obs"], y)
        assert after.idata.posterior_predictive["obs"].shape == (2, 10, len(y))
        assert after.idata.log_likelihood["obs"].shape == (2, 10, len(y))


def test_a_posterior_keeps_the_data_that_its_model_had():
    posterior = varying().posterior
    before = posterior.smooth()
    pm.set_data({"x": -X}, posterior.model)
    assert_array_equal(posterior.smooth(), before)
    assert not np.allclose(bh.Posterior(posterior.model, posterior.idata).smooth(), before)


@pytest.mark.parametrize(
    ("emission", "y"),
    [
        (lambda mu, s: pm.Gamma.dist(mu=mu**2 + 1, sigma=s), abs(Y)),
        (lambda mu, s: pm.Exponential.dist(s), abs(Y)),
        (lambda mu, s: pm.StudentT.dist(4, mu=mu, sigma=s), Y),
        (lambda mu, s: pm.LogNormal.dist(mu, s[0]), abs(Y)),
        (lambda mu, s: pm.Beta.dist(s, mu**2 + 1), stats.norm.cdf(Y - 1)),
        (lambda mu, s: pm.VonMises.dist(mu / 2, s), Y / 2),
        (lambda mu, s: pm.NegativeBinomial.dist(mu=mu**2 + 1, alpha=s), np.rint(Y**2)),
        (lambda mu, s: pm.Binomial.dist(30, pm.math.sigmoid(mu - 3)), np.rint(Y**2)),
        (lambda mu, s: pm.Bernoulli.dist(logit_p=mu), 1 * (Y > 1)),
        (lambda mu, s: pm.MvNormal.dist(mu[:, None] * [1, 1], np.eye(2)), np.column_stack([Y, X])),
        (lambda mu, s: pm.ZeroInflatedPoisson.dist(0.8, mu**2 + 1), np.rint(Y**2)),
        (lambda mu, s: pm.Truncated.dist(pm.Logistic.dist(mu, s), lower=0), abs(Y)),
        (lambda mu, s: pm.NormalMixture.dist([0.3, 0.7], mu[:, None] + [0, 1], sigma=1), Y),
        (lambda mu, s: pm.CustomDist.dist(mu, logp=lambda y, mu: -abs(y - mu) - np.log(2)), Y),
        (
            lambda mu, s: pm.Dirichlet.dist(s[:, None] + [0, 1] * mu[:, None] ** 2),
            stats.norm.cdf(np.column_stack([Y - 1, 1 - Y])),
        ),
    ],
    ids=[
        "Gamma",
        "Exponential",
        "StudentT",
        "LogNormal",
        "Beta",
        "VonMises",
        "NegativeBinomial",
        "Binomial",
        "Bernoulli",
        "MvNormal",
        "ZeroInflatedPoisson",
        "Truncated",
        "NormalMixture",
        "CustomDist",
        "Dirichlet",
    ],
)
@pytest.mark.slow
def test_an_emission_is_read_with_the_density_that_pymc_gives_it(emission, y):
    posterior = handwritten(emission, y)
    first = each_draw(posterior)[0]
    dist = emission(*(pm.math.constant(first[name]) for name in ("mu", "sigma")))
    dist = bh.HiddenMarkov.dist(first["initial"], first["transition"], dist, lengths=[12, 20])
    assert_allclose(posterior.log_likelihood(draws=1), pm.logp(dist, y).eval(**PYTHON))


@pytest.mark.parametrize(("count", "probability"), [(1, 0.5), (7, 0.9), (1000, 0.8), (1234, 0.95)])
def test_a_band_keeps_only_the_tails_and_is_exact(count, probability):
    values = np.random.default_rng(0).normal(size=(count, 3, 2))
    band = over.band(values.__getitem__, count, 6, probability)
    tail = round((1 - probability) / 2, 9)
    assert_allclose(band.estimate, values.mean(0))
    assert_array_equal(band.lower, np.quantile(values, tail, axis=0, method="inverted_cdf"))
    assert_array_equal(band.upper, -np.quantile(-values, tail, axis=0, method="inverted_cdf"))


def test_a_band_thins_when_the_tails_are_too_large(monkeypatch):
    monkeypatch.setattr(over, "_TAIL_CELLS", 800)
    values = np.random.default_rng(0).normal(size=(1000, 6))
    band = over.band(values.__getitem__, 1000, 6, 0.8)
    assert_allclose(band.estimate, values.mean(0))
    assert_array_equal(band.lower, np.quantile(values[::3], 0.1, axis=0, method="inverted_cdf"))


def test_nothing_with_a_value_for_each_draw_and_step_is_computed_unasked(monkeypatch, tmp_path):
    for name in "_step_terms", "_replicates":
        monkeypatch.setattr(predictive, name, lambda *_: pytest.fail("It was computed"))
    posterior = fitted().posterior
    posterior.summary()
    posterior.save(tmp_path / "posterior.nc")
    assert bh.load(tmp_path / "posterior.nc").idata.log_likelihood["y"].shape == (2, 10, 29)


def test_too_many_terms_are_not_stored(monkeypatch):
    monkeypatch.setattr(predictive, "MOST_TERMS", 100)
    posterior = fitted().posterior
    assert set(posterior.idata.children) == {"posterior", "sample_stats", "observed_data"}
    with pytest.raises(ValueError, match='by="sequence"'):
        posterior.loo()


def test_mistakes_are_named():
    posterior = own().posterior
    for ask, message in [
        (lambda: posterior.smooth(interval=89), "between 0 and 1"),
        (lambda: posterior.smooth(draws=0), "at least 1"),
        (lambda: posterior.smooth(lengths=[32]), "pass y too"),
        (lambda: posterior.loo(by="row"), "'step' or 'sequence'"),
        (lambda: bh.Posterior(pm.Model(), posterior.idata), "one observed bh.HiddenMarkov"),
        (lambda: bh.Posterior(posterior.model, as_idata(pm.Model(), mu=DRAWS["mu"])), "no draws"),
    ]:
        with pytest.raises(ValueError, match=message):
            ask()
