"""Parameters that depend on covariates and on earlier observations."""

from itertools import islice

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import expit, softmax

import bayes_hmm as bh
from tests.cases import GAUSS, A, P, Y, Z, check_real, real_case
from tests.enumeration import Enumeration
from tests.optima import REGRESSIONS

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(1)
FRAME = pd.DataFrame({"x": RNG.normal(size=200), "kind": RNG.choice(list("abc"), 200)})
MOVES = np.array([[[0, 0], [-2, 1.5]], [[-1, -1], [0, 0]]])
DRIVEN = bh.HMM(P, bh.Regression("x", MOVES), GAUSS.emission)
AR = bh.HMM(P, A, bh.Normal(bh.Regression("1", [[1, 0.5, 0.2], [-2, -0.4, 0]], lags=2), [0.5, 1]))
SLOPES = np.array([[[0.5, 0.2], [-0.3, 0.4]], [[-0.4, 0.0], [0.1, 0.7]]])
INTERCEPTS = np.array([[0.0, 1.0], [4.0, -2.0]])
VAR = bh.HMM(
    P, A, bh.MvNormal(bh.Regression("1", np.dstack([INTERCEPTS, SLOPES]), lags=1), np.eye(2) / 4)
)


def fit(y, family=None, n_states=2, **options):
    defaults = {"random_seed": 0, "progressbar": False, "n_starts": 1 if "start" in options else 4}
    return bh.baum_welch(y, family, n_states, **defaults | options)


def moves_at(x):
    return softmax(MOVES[..., 0] + MOVES[..., 1] * np.asarray(x)[:, None, None], -1)


def normal_densities(y, mu=(0, 4), sigma=1):
    return stats.norm.logpdf(np.asarray(y)[:, None], mu, sigma)


@pytest.mark.parametrize("name", REGRESSIONS)
@pytest.mark.slow
def test_real_optima(reference, name):
    result = REGRESSIONS[name].fit(reference, seed=0)
    assert REGRESSIONS[name].reached_by(result)
    assert result.converged


@pytest.mark.parametrize("name", ["states2_water", "states2_no_covariate"])
def test_elk_at_the_reference_parameters(reference, name):
    frame, models = real_case(reference, "elk")
    model = models[name]
    coefficients = np.zeros((2, 2, len(model["beta"])))
    coefficients[[0, 1], [1, 0]] = np.transpose(model["beta"])
    family = bh.Independent(
        step=bh.HurdleGamma(1 - np.array(model["zero_mass"]), model["step_mean"], model["step_sd"]),
        angle=bh.VonMises(model["angle_mean"], model["angle_kappa"]),
    )
    formula = "dist_water_z" if "water" in name else "1"
    hmm = bh.HMM(model["pi"], bh.Regression(formula, coefficients), family)
    check_real(reference / "elk", model, hmm, frame, covariates=frame, groups="id")


@pytest.mark.parametrize("name", ["const", "lag1", "taylor2", "taylor3"])
def test_fedfunds_at_the_reference_parameters(reference, name):
    frame, models = real_case(reference, "fedfunds")
    model, lags = models[name], int(name != "const")
    coefficients = pd.DataFrame(model["coef"], columns=model["regressors"])
    columns = [x for x in ("ogap", "inf") if x in coefficients]
    ordered = coefficients[["const", *columns, *["lag1"] * lags]]
    mu = bh.Regression(" + ".join(["1", *columns]), ordered, lags=lags)
    hmm = bh.HMM("stationary", model["A"], bh.Normal(mu, model["sd"][0]))
    frame = frame[model["first_modelled_row"] - lags :]
    data = {"covariates": frame} if columns else {}
    check_real(reference / "fedfunds", model, hmm, frame["fedfunds"], **data)


def test_hamilton_gnp_at_the_reference_parameters(reference):
    frame, models = real_case(reference, "hamilton_gnp")
    model = models["intercept_switching_ar4"]
    mu = bh.Regression("1", [[x, *model["ar"]] for x in model["intercept"]], lags=4)
    hmm = bh.HMM("stationary", model["A"], bh.Normal(mu, model["sd"]))
    check_real(reference / "hamilton_gnp", model, hmm, frame["growth"])
    assert hmm.smooth(frame["growth"]).index[0] == 4


def test_row_t_governs_the_move_into_step_t():
    y, frame = Y[23:27], FRAME[:4]
    exact = Enumeration(P, moves_at(frame["x"]), normal_densities(y))
    assert DRIVEN.log_likelihood(y, covariates=frame) == pytest.approx(exact.log_likelihood)
    assert_allclose(DRIVEN.smooth(y, covariates=frame), exact.smoothed)
    assert DRIVEN.viterbi(y, covariates=frame)[1] == pytest.approx(exact.viterbi_log_probability)
    found = [DRIVEN.path_log_probability(path, y, covariates=frame) for path in exact.paths]
    assert_allclose(found, exact.log_weights)


def test_simulated_states_heed_the_covariate_of_their_own_row():
    x = np.random.default_rng(0).choice([-1.0, 1.0], 300_000)
    hmm = bh.HMM(P, bh.Regression("x", [[[0, 0], [0, 50]], [[0, -50], [0, 0]]]), GAUSS.emission)
    _, states = hmm.sample(len(x), covariates={"x": x}, random_seed=0)
    assert_array_equal(states[1:], x[1:] > 0)
    paths = hmm.sample_paths([np.nan] * 50, 5, covariates={"x": x[:50]}, random_seed=0)
    assert (paths[:, 1:] == (x[1:50] > 0)).all()


def test_long_run_behaviour_at_given_covariates():
    grid, matrices = {"x": [-1.0, 2.0]}, moves_at([-1.0, 2.0])
    laws = DRIVEN.stationary(covariates=grid)
    assert_allclose(DRIVEN.transition_probabilities(covariates=grid), matrices)
    assert_allclose(np.einsum("ti,tij->tj", laws, matrices), laws)
    assert_allclose(DRIVEN.dwell_times(covariates=grid), 1 / (1 - matrices.diagonal(0, 1, 2)))
    with pytest.raises(ValueError, match="pass covariates="):
        DRIVEN.stationary()


def test_transition_coefficients_are_recovered_in_any_units():
    x = np.random.default_rng(0).normal(size=4000)
    y, _ = DRIVEN.sample(len(x), covariates={"x": x}, random_seed=0)
    plain, raw = (
        fit(y, bh.Normal(), transition=bh.Regression("x"), covariates={"x": column})
        for column in (x, 1e6 + 1e4 * x)
    )
    assert_allclose(plain.hmm.transition.coefficients, MOVES, atol=0.25)
    assert raw.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-5)
    slopes = [result.hmm.transition.coefficients[..., 1] for result in (plain, raw)]
    assert_allclose(slopes[0], 1e4 * slopes[1], atol=1e-3)
    assert plain.n_parameters == 9


def test_forbidden_moves_stay_forbidden():
    transition = bh.Regression("x", allowed=[[True, True], [False, True]])
    result = fit(Y[:50], bh.Normal(), initial=[1, 0], transition=transition, covariates=FRAME[:50])
    assert not result.hmm.transition_probabilities(covariates=FRAME)[:, 1, 0].any()
    assert result.n_parameters == 6


def test_initial_law_comes_from_each_sequences_first_row():
    hmm = bh.HMM(bh.Regression("x", [[0, 0], [0.5, 2]]), A, GAUSS.emission)
    chances = expit(0.5 + 2 * FRAME["x"][[0, 3]])
    expected = [
        Enumeration([1 - p, p], A, normal_densities(y)).log_likelihood
        for p, y in zip(chances, (Y[:3], Y[3:6]), strict=True)
    ]
    found = hmm.log_likelihood(Y[:6], lengths=[3, 3], covariates=FRAME[:6], per_sequence=True)
    assert_allclose(found, expected)

    data = {"lengths": [3] * 2000, "covariates": {"x": np.random.default_rng(0).normal(size=6000)}}
    y, _ = hmm.sample(6000, random_seed=0, **data)
    fitted = fit(y, bh.Normal(), initial=bh.Regression("x"), **data).hmm
    assert_allclose(fitted.initial.coefficients, hmm.initial.coefficients, atol=0.25)


LINE = np.array([[-0.5, 0.6], [1.5, -0.4]])


@pytest.mark.parametrize(
    ("family", "name", "log_density"),
    [
        (bh.Poisson, "mu", lambda y, z: stats.poisson.logpmf(y, np.exp(z))),
        (bh.Bernoulli, "p", lambda y, z: stats.bernoulli.logpmf(y, expit(z))),
        (
            lambda x: bh.Normal([0, 4], x),
            "sigma",
            lambda y, z: stats.norm.logpdf(y, [0, 4], np.exp(z)),
        ),
        (lambda x: bh.VonMises(x, 5), "mu", lambda y, z: stats.vonmises.logpdf(y, 5, z)),
        (
            lambda x: bh.Weibull(2, x),
            "beta",
            lambda y, z: stats.weibull_min.logpdf(y, 2, 0, np.exp(z)),
        ),
    ],
)
@pytest.mark.slow
def test_any_parameter_through_its_link(family, name, log_density):
    hmm = bh.HMM(P, A, family(bh.Regression("x", LINE)))
    x = np.random.default_rng(0).normal(size=4000)
    y, states = hmm.sample(len(x), covariates={"x": x}, random_seed=0)
    exact = Enumeration(P, A, log_density(y[:6, None], LINE[:, 0] + LINE[:, 1] * x[:6, None]))
    assert hmm.log_likelihood(y[:6], covariates={"x": x[:6]}) == pytest.approx(exact.log_likelihood)
    fitted = bh.supervised(y, states, family(bh.Regression("x")), covariates={"x": x})
    assert_allclose(getattr(fitted.emission, name).coefficients, LINE, atol=0.15)


def test_symbol_probabilities_by_regression():
    coefficients = np.array([[[0, 0], [1, 1], [-1, 0.5]], [[0, 0], [-1, 0], [1, -1]]])
    hmm = bh.HMM(P, A, bh.Categorical(bh.Regression("x", coefficients)))
    x = np.random.default_rng(0).normal(size=6000)
    y, states = hmm.sample(len(x), covariates={"x": x}, random_seed=0)
    p = softmax(coefficients[..., 0] + coefficients[..., 1] * x[:6, None, None], -1)
    exact = Enumeration(P, A, np.log(p[np.arange(6), :, y[:6]]))
    assert_allclose(hmm.smooth(y[:6], covariates={"x": x[:6]}), exact.smoothed)
    fitted = bh.supervised(y, states, bh.Categorical(bh.Regression("x")), covariates={"x": x})
    assert_allclose(fitted.emission.p.coefficients, coefficients, atol=0.25)


def test_regression_inside_a_mixture_and_an_independent_part():
    lines = np.array([[[-6, 1], [0, -1]], [[6, 0.5], [12, 0]]])
    family = bh.Mixture(bh.Normal(bh.Regression("x", lines), 0.5), weights=[0.3, 0.7])
    hmm = bh.HMM(P, A, bh.Independent(u=family, n=bh.Poisson(bh.Regression("x", LINE))))
    data = {"covariates": {"x": np.random.default_rng(0).normal(size=1500)}}
    y, states = hmm.sample(1500, random_seed=0, **data)
    slope = bh.Regression("x")
    blank = bh.Independent(u=bh.Mixture(bh.Normal(slope), 2), n=bh.Poisson(slope))
    fitted = bh.supervised(y, states, blank, **data).emission
    assert_allclose(fitted.n.mu.coefficients, LINE, atol=0.15)
    assert_allclose(np.sort(fitted.u.mu.coefficients[..., 0]), lines[..., 0], atol=0.15)


def test_factors_and_interactions_match_least_squares():
    mu = bh.supervised(Y, Z, bh.Normal(bh.Regression("x * kind")), covariates=FRAME).emission.mu
    levels, x = pd.get_dummies(FRAME["kind"]).to_numpy()[:, 1:], FRAME[["x"]].to_numpy()
    design = np.column_stack([np.ones(200), x, levels, x * levels])
    assert mu.terms == ("Intercept", "x", "kind[b]", "kind[c]", "x:kind[b]", "x:kind[c]")
    expected = [np.linalg.lstsq(design[state == Z], Y[state == Z])[0] for state in range(2)]
    assert_allclose(mu.coefficients, expected, atol=1e-5)


def test_shared_and_fixed_coefficients():
    y, x = Y + 2 * FRAME["x"], FRAME["x"]
    family = bh.Normal(bh.Regression("x", shared=["x"]), bh.Shared())
    low, high, slope = np.linalg.lstsq(np.column_stack([Z == 0, Z == 1, x]), y)[0]
    found = bh.supervised(y, Z, family, covariates=FRAME).emission.mu.coefficients
    assert_allclose(found, [[low, slope], [high, slope]], atol=1e-5)
    family = bh.Normal(bh.Regression("x", [[np.nan, 2], [np.nan, 2]]))
    found = bh.supervised(y, Z, family, covariates=FRAME).emission.mu.coefficients
    assert_allclose(found, [[Y[Z == 0].mean(), 2], [Y[Z == 1].mean(), 2]], atol=1e-5)


def test_prior_on_coefficients_is_ridge_regression():
    family = bh.Normal(bh.Regression("x", pm.Normal.dist(0, 0.2)), 1)
    found = bh.supervised(Y, Z, family, covariates=FRAME).emission.mu.coefficients
    design = np.column_stack([np.ones(100), FRAME["x"][Z == 1]])
    expected = np.linalg.solve(design.T @ design + 25 * np.eye(2), design.T @ Y[Z == 1])
    assert_allclose(found[1], expected, atol=1e-5)


@pytest.mark.parametrize(
    "formula",
    [
        "bs(x, df=4)",
        "scale(x) + kind",
        "poly(x, 2)",
        "0 + kind",
        "C(month)",
        "sin(2 * pi * x)",
        "flag",
    ],
)
def test_new_data_goes_through_the_training_transforms(formula):
    frame = FRAME.assign(month=np.arange(200) % 3, flag=FRAME["x"] > 0)
    hmm = bh.supervised(Y, Z, bh.Normal(bh.Regression(formula)), covariates=frame)
    each = hmm.log_likelihood(Y, covariates=frame, lengths=[1] * 200, per_sequence=True)
    for row in (4, 8):
        assert hmm.log_likelihood(Y[[row]], covariates=frame.loc[[row]]) == pytest.approx(each[row])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: None, "needs covariates="),
        (lambda f: f.drop(columns="x"), "'x'.*not among the columns"),
        (lambda f: f.assign(x=f["x"].where(f.index != 7)), "'x' is missing at step 7"),
        (lambda f: f.assign(x=f["x"].where(f.index != 7, np.inf)), "'x' is inf at step 7"),
        (lambda f: f.assign(x=f["x"].astype(str)), "'x' must hold numbers"),
        (lambda f: f.assign(kind=f["kind"].where(f.index != 9, "z")), "'kind' is 'z' at step 9"),
        (lambda f: f.assign(month=np.arange(200)), "'month' is 3 at step 3"),
    ],
)
def test_bad_covariates_are_named(change, message):
    frame = FRAME.assign(month=np.arange(200) % 3)
    hmm = bh.supervised(Y, Z, bh.Normal(bh.Regression("x + kind + C(month)")), covariates=frame)
    with pytest.raises(ValueError, match=message):
        hmm.log_likelihood(Y, covariates=change(frame))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x", "right-hand side"),
        ("x +", "Cannot read"),
        ("open(x)", "calls open"),
        ("one", "never varies"),
        ("text", "numbers as text"),
        ("x + (1 | kind)", "use bh.fit"),
    ],
)
def test_bad_formulas(formula, message):
    frame, family = (
        FRAME.assign(one=1, text=FRAME["x"].astype(str)),
        bh.Normal(bh.Regression(formula)),
    )
    with pytest.raises(ValueError, match=message):
        fit(Y, family, covariates=frame)
    with pytest.raises(ValueError, match=message):
        bh.supervised(Y, Z, family, covariates=frame)


def test_start_may_lack_the_regression():
    plain = fit(Y, bh.Normal())
    options = {"start": plain.hmm, "transition": bh.Regression("x"), "covariates": FRAME}
    result = fit(Y, bh.Normal(bh.Regression("x")), **options)
    assert result.history[0] == pytest.approx(plain.log_likelihood, abs=1e-6)
    again = fit(Y, start=result.hmm, covariates=FRAME)
    assert again.log_likelihood == pytest.approx(result.log_likelihood, abs=1e-4)


def autoregression(y):
    means = np.column_stack([np.ones(len(y) - 2), y[1:-1], y[:-2]]) @ AR.emission.mu.coefficients.T
    return Enumeration(P, A, normal_densities(y[2:], means, [0.5, 1]))


def test_lags_never_cross_sequences():
    y, groups = pd.Series(Y[:12], range(100, 112)), np.tile(["a", "b"], 6)
    each = [autoregression(Y[first:12:2]) for first in range(2)]
    assert AR.log_likelihood(y, groups=groups) == pytest.approx(sum(x.log_likelihood for x in each))
    smoothed = AR.smooth(y, groups=groups)
    assert list(smoothed.index) == list(range(104, 112))
    assert_allclose(smoothed[1::2], each[1].smoothed)
    path, log_probability = AR.viterbi(Y[:6])
    assert AR.path_log_probability(path, Y[:6]) == pytest.approx(log_probability)
    with pytest.raises(ValueError, match="Sequence 1 has 2 steps"):
        AR.log_likelihood([Y[:5], Y[:2]])
    with pytest.raises(ValueError, match="step 1 is missing, but later steps regress"):
        AR.log_likelihood([1, None, 2, 3])


def test_online_filter_with_lags_and_with_covariates():
    online = AR.online()
    rows = [online.update(x) for x in Y[:8]]
    assert rows[:2] == [None, None]
    assert_allclose(rows[2:], autoregression(Y[:8]).filtered)
    online = DRIVEN.online()
    rows = [online.update(Y[t], covariates=FRAME.loc[t]) for t in range(5)]
    assert_allclose(rows, DRIVEN.filter(Y[:5], covariates=FRAME[:5]))


def test_simulation_feeds_back_its_draws():
    exact = bh.HMM(P, A, bh.Normal(AR.emission.mu, 1e-9))
    coefficients = AR.emission.mu.coefficients
    drawn, states = exact.sample(30, history=[7.0, 3.0], random_seed=0)
    streamed = np.array(list(islice(exact.stream(random_seed=0), 1100))).T
    for y, path in [([7, 3, *drawn], states), ([0, 0, *streamed[0]], streamed[1].astype(int))]:
        design = np.column_stack([np.ones(len(path)), y[1:-1], y[:-2]])
        assert_allclose(y[2:], (design * coefficients[path]).sum(1), atol=1e-7)


def test_forecast_feeds_back_its_draws():
    y, coefficients = Y[20:28], AR.emission.mu.coefficients
    futures = Enumeration(autoregression(y).filtered[-1] @ A, A, np.zeros((3, 2)))
    means = np.tile(y[-2:], (8, 1))
    for states in futures.paths.T:
        design = np.column_stack([np.ones(8), means[:, -1], means[:, -2]])
        means = np.column_stack([means, (design * coefficients[states]).sum(1)])
    expected = futures.path_probabilities @ means[:, 2:]
    forecast = AR.forecast(y, 3, draws=100_000, random_seed=0)
    assert forecast.mean[0] == pytest.approx(expected[0])
    assert_allclose([forecast.mean, forecast.draws.mean(0)], [expected] * 2, atol=0.04)


def test_forecast_with_future_covariates():
    future = {"x": [2.0, -1.0]}
    first, second = moves_at(future["x"])
    law = DRIVEN.filter(Y, covariates=FRAME)[-1] @ first
    forecast = DRIVEN.forecast(Y, 2, covariates=FRAME, future_covariates=future, random_seed=0)
    assert_allclose(forecast.state_probabilities, [law, law @ second])
    assert_allclose(forecast.states.mean(0), forecast.state_probabilities[:, 1], atol=0.03)
    with pytest.raises(ValueError, match="future_covariates="):
        DRIVEN.forecast(Y, 2, covariates=FRAME)
    with pytest.raises(ValueError, match="future_covariates.*2 rows.*3"):
        DRIVEN.forecast(Y, 3, covariates=FRAME, future_covariates=future)


def test_future_rows_are_matched_to_their_groups():
    hmm = bh.HMM(P, A, bh.Normal(bh.Regression("x", [[0, 1], [0, 1]]), 1))
    past = pd.DataFrame({"id": ["b", "a"] * 2, "x": 0.0})
    future = pd.DataFrame({"id": ["a", "b"] * 2, "x": [1.0, 10.0, 2.0, 20.0]})
    found = hmm.forecast(Y[:4], 2, covariates=past, groups="id", future_covariates=future)
    assert_allclose([found["a"].mean, found["b"].mean], [[1, 2], [10, 20]])


def test_vector_autoregression():
    y, _ = VAR.sample(3000, random_seed=0)
    means = INTERCEPTS + np.einsum("kij,tj->tki", SLOPES, y[:6])
    exact = Enumeration(P, A, stats.norm.logpdf(y[1:7, None], means, 0.5).sum(-1))
    assert VAR.log_likelihood(y[:7]) == pytest.approx(exact.log_likelihood)
    expected = exact.filtered[-1] @ A @ (INTERCEPTS + SLOPES @ y[6])
    assert_allclose(VAR.forecast(y[:7], 2).mean[0], expected)
    family = fit(y, bh.MvNormal(bh.Regression(lags=1))).hmm.emission
    assert_allclose(family.mu.coefficients, VAR.emission.mu.coefficients, atol=0.1)
    assert_allclose(family.cov, VAR.emission.cov, atol=0.04)
