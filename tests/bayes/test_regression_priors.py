"""Default priors of regressions leave the answer to the data, whatever the covariates' units."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

import bayes_hmm as bh
from bayes_hmm.parameters.space import Space
from bayes_hmm.programs import PYTHON
from bayes_hmm.training.baum_welch import training_data
from tests.bayes.helpers import flat, quick_fit

R = bh.Regression
RNG = np.random.default_rng(0)
N = 400
STATES = np.arange(N) // 50 % 2
RAW = pd.DataFrame(
    {
        "year": RNG.integers(2000, 2021, N),
        "treated": RNG.integers(0, 2, N),
        "kind": RNG.choice(list("abc"), N),
    }
)
CENTRED = RAW.assign(year=(RAW["year"] - 2010) / 10, treated=3 - 2 * RAW["treated"])
CENTRED["kind"] = pd.Categorical(RAW["kind"], list("cab"))
Y = 12 * STATES + RNG.normal(size=N)
NAN = np.nan


def parameter(name, spec, frame, y=Y, k=2):
    family = bh.Normal(spec if name == "mu" else None)
    transition = spec if name == "transition" else None
    dataset = training_data(y, family, None, transition, {"covariates": frame}, n_states=k)
    linear = dataset.structure.parameters.get(name, dataset.structure.transition)
    inputs = dataset.inputs.steps
    return linear.coefficients, np.column_stack(
        [inputs[x] for x in (f"{name}:design", "lags") if x in inputs]
    )


def constants(variable):
    found = variable.own(Space([variable], {variable.name: variable.known}).constants)
    return {
        name: pt.as_tensor(x.astype(int) if x.dtype == "uint32" else x) for name, x in found.items()
    }


def log_prior(variable, values):
    value = pt.tensor(shape=variable.shape)
    function = pm.compile([value], variable.log_prior(value, constants(variable)), mode=PYTHON)
    return np.array([function(x) for x in values])


@pytest.mark.parametrize(
    ("name", "spec", "other"),
    [
        ("mu", R("year * treated"), None),
        ("mu", R("year + I(year**2) + I(year**3)"), None),
        ("mu", R("year + I(year**2) + I(year**3)"), R("poly(year, 3)")),
        ("mu", R("bs(year, df=4) + treated"), None),
        ("mu", R("kind * year", shared=True), None),
        ("mu", R("year * treated", shared=["year:treated"], lags=1), None),
        ("mu", R("0 + kind + year"), R("year + kind")),
        ("mu", R("year + I(year**2)", [[NAN, NAN, 0], [NAN, NAN, NAN]]), None),
        ("transition", R("year * kind"), None),
        ("transition", R("0 + kind + year"), R("year + kind")),
        ("transition", R("year + I(year**2)", shared=True), None),
    ],
)
def test_the_prior_of_the_predictor_depends_only_on_the_span(name, spec, other):
    raw, design = parameter(name, spec, RAW)
    centred, centred_design = parameter(name, other or spec, CENTRED)
    noise = np.random.default_rng(0).normal(size=(5, centred.size))[:, centred.slots]
    values = np.where(centred.free, noise, centred.known)
    # The same predictors in the raw columns. In two steps, because these are ill-conditioned.
    sizes, change = abs(design).max(0), 0.0
    for _ in range(2):
        left = centred_design - design @ (change + np.zeros([design.shape[1]] * 2))
        change = change + np.linalg.lstsq(design / sizes, left, rcond=1e-15)[0] / sizes[:, None]
    found, expected = log_prior(raw, values @ change.T), log_prior(centred, values)
    assert_allclose(found - found[0], expected - expected[0], atol=1e-4)


def test_the_prior_is_the_documented_density_and_is_what_is_drawn():
    x = RAW["year"].to_numpy()[1:]
    variable, _ = parameter("transition", R("year"), RAW, k=3)
    values = pm.draw(variable.draw(constants(variable)), 2000, random_seed=0, mode=PYTHON)
    moves = values[:, ~np.eye(3, dtype=bool)].reshape(-1, 3, 2, 2)
    means, slopes = moves[..., 0] + moves[..., 1] * x.mean(), moves[..., 1] * x.std()
    level = stats.multivariate_normal([-2 - np.log(2)] * 2, 2**2 * np.eye(2) + 2.5**2)
    slope = stats.multivariate_t([0, 0], 0.7**2 * np.eye(2) + 1.25**2, df=4)
    expected = (level.logpdf(means[:5]) + slope.logpdf(slopes[:5])).sum(1) + 6 * np.log(x.std())
    assert_allclose(log_prior(variable, values[:5]), expected)
    for law, drawn in [(level, means), (slope, slopes)]:
        assert stats.ks_2samp(law.logpdf(drawn).ravel(), law.logpdf(law.rvs(6000, 1))).pvalue > 0.01


def test_no_symbol_is_special_for_being_the_reference():
    y, logits = RNG.integers(0, 5, N), RNG.normal(size=(3, 2, 5, 2))
    found = []
    for order in ([0, 1, 2, 3, 4], [3, 1, 4, 0, 2]):
        family = bh.Categorical(R("year"), symbols=order)
        dataset = training_data(y, family, None, None, {"covariates": CENTRED}, n_states=2)
        values = logits[:, :, order] - logits[:, :, order[:1]]
        found.append(log_prior(dataset.structure.parameters["p"].coefficients, values))
    assert_allclose(*found)


def test_group_slopes_do_not_depend_on_the_zero():
    inputs = []
    for frame in (RAW, RAW.assign(year=RAW["year"] - 2010)):
        family = bh.Normal(R("year + (1 | kind) + (year | kind)"))
        dataset = training_data(Y, family, None, None, {"covariates": frame}, n_states=2)
        inputs.append(dataset.inputs.steps["mu_kind_year:slope"])
    assert_allclose(inputs, [RAW["year"] - RAW["year"].mean()] * 2, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["year * treated", "year + I(year**2) + I(year**3)"])
def test_uncentred_years_give_the_least_squares_posterior(formula):
    t, treated = RAW["year"] - 2010, RAW["treated"]
    last = [treated, t * treated] if "treated" in formula else [t**2, t**3]
    design = np.column_stack([t**0, t, *last])
    y = Y + design[:, -1] * (0.1 if "treated" in formula else 0.002)
    posterior = quick_fit(y, bh.Normal(R(formula), 1), 2, covariates=RAW, draws=500)
    draws = flat(posterior)["mu_coefficients"][..., -1]
    for state in range(2):
        rows = design[state == STATES]
        error = np.linalg.inv(rows.T @ rows)[-1, -1] ** 0.5
        estimate = np.linalg.lstsq(rows, y[state == STATES])[0][-1]
        assert abs(draws[:, state].mean() - estimate) < 0.2 * error
        assert draws[:, state].std() == pytest.approx(error, rel=0.15)
    assert posterior.idata.sample_stats["n_steps"].mean() < 10


def covered(draws, truth):
    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    return np.ravel((low < truth) & (truth < high))


def fitted_moves(coefficients, seed):
    k, x = len(coefficients), {"x": np.random.default_rng(seed).normal(size=1000)}
    family = bh.Normal(5.0 * np.arange(k), 1)
    truth = bh.HMM(np.ones(k) / k, R("x", coefficients), family)
    y, _ = truth.sample(1000, covariates=x, random_seed=seed)
    options = {"chains": 1, "draws": 300, "target_accept": 0.8, "transition": R("x")}
    return flat(quick_fit(y, family, k, covariates=x, **options))["transition_coefficients"]


@pytest.mark.slow
@pytest.mark.parametrize(("k", "runs"), [(2, 20), (5, 8)])
def test_intervals_cover_the_dwell_times_of_sticky_chains(k, runs):
    dwell, hits = np.linspace(50, 100, k), []
    coefficients = np.zeros((k, k, 2))
    coefficients[..., 0] = -np.log((dwell[:, None] - 1) * (k - 1)) * (1 - np.eye(k))
    for seed in range(runs):
        stays = softmax(fitted_moves(coefficients, seed)[..., 0], -1).diagonal(0, 1, 2)
        hits += [*covered(stays, 1 - 1 / dwell)]
    assert np.mean(hits) >= 0.8


@pytest.mark.slow
def test_intervals_cover_strong_effects():
    coefficients = np.array([[[0, 0], [-5, 5]], [[-3, -6], [0, 0]]])
    moves = [0, 1], [1, 0]
    hits = [
        covered(fitted_moves(coefficients, seed)[:, *moves], coefficients[moves])
        for seed in range(15)
    ]
    assert np.mean(hits) >= 0.8


@pytest.mark.parametrize("name", ["state", "time", "chain", "draw", "y", "mu_term", "sample"])
def test_a_group_does_not_take_the_name_of_another_axis(name):
    family = bh.Normal(R(f"1 + (1 | {name})"))
    dataset = training_data(Y, family, None, None, {"covariates": {name: RAW["kind"]}}, n_states=2)
    axes = dataset.structure.variables[f"mu_{name}_offset"].axes
    assert [axis.name for axis in axes] == [f"{name}_level", "state"]


@pytest.mark.parametrize(("name", "family"), [("mu", bh.Poisson()), ("symbol", bh.Categorical())])
def test_a_group_does_not_take_a_name_from_another_parameter(name, family):
    moves, data = R(f"1 + (1 | {name})"), {"covariates": {name: RAW["kind"]}}
    model = bh.build_model(STATES, family, 2, transition=moves, **data)
    assert model.coords[f"{name}_level"] == ("a", "b", "c")


@pytest.mark.slow
def test_any_column_name_goes_through_fit_summary_and_files(tmp_path):
    frame = pd.DataFrame({name: RNG.integers(0, 3, N) for name in ["state", "m/s", "a: b"]})
    family = bh.Normal(R("`m/s` + (1 | state) + (`m/s` | `a: b`)"), 1)
    posterior = quick_fit(Y, family, 2, covariates=frame, draws=10, tune=20, chains=2)
    assert posterior.idata.posterior["mu_state_offset"].dims[2:] == ("state_level", "state")
    posterior.save(tmp_path / "posterior.nc")
    loaded = bh.load(tmp_path / "posterior.nc")
    assert loaded.summary().equals(posterior.summary())
    assert loaded.log_likelihood(Y, covariates=frame) == pytest.approx(posterior.log_likelihood())
