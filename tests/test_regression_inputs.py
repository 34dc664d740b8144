"""Covariates that nothing reads, states that emit nothing, and the arguments of specifications."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_hmm as bh
from bayes_hmm.data import read
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parameters.domains import Axis, Location
from bayes_hmm.parameters.regression import Linear
from tests.cases import GAUSS, A, P, Y, Z

pytestmark = pytest.mark.filterwarnings("error")

R = bh.Regression
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": RNG.uniform(1, 2, 200), "kind": RNG.choice(list("abc"), 200)})
EFFECTS = {"kind_sigma": [1.0, 2.0], "kind_offset": [[1.0, 0], [0, 1], [-1, 2]]}
FIRSTS = np.arange(200) % 50 == 0
GAPPY = np.where(FIRSTS, np.nan, Y)


def with_mean(mu):
    return bh.HMM(P, A, bh.Normal(mu, 1))


def with_fillers(**fillers):
    return FRAME.assign(**{k: FRAME[k].astype(object).mask(FIRSTS, x) for k, x in fillers.items()})


@pytest.mark.parametrize(
    "fillers",
    [{"x": np.nan}, {"x": None}, {"x": 0.0}, {"x": np.inf}, {"kind": None}, {"kind": "z"}],
)
def test_covariates_that_nothing_reads_may_be_anything(fillers):
    moves = RNG.normal(size=(2, 2, 4)) * (1 - np.eye(2))[..., None]
    driven = bh.HMM(P, R("log(x) + kind", moves, covariates=FRAME), GAUSS.emission)
    grouped = with_mean(R("log(x) + (1 | kind)", np.eye(2), covariates=FRAME, effects=EFFECTS))
    frame = with_fillers(**fillers)
    for hmm, y, name, data in [
        (driven, Y, "transition", {"lengths": [50] * 4}),
        (grouped, GAPPY, "mu", {}),
    ]:
        expected = hmm.smooth(y, covariates=FRAME, **data)
        assert_allclose(hmm.smooth(y, covariates=frame, **data), expected)
        filled = Dataset(hmm._structure, read(y, 0, covariates=frame, **data)).inputs.filled
        assert_array_equal(filled[name], FIRSTS)
        with pytest.raises(ValueError, match="at step (0|50)"):
            hmm.log_likelihood(Y, covariates=frame)


def test_a_fit_leaves_out_the_rows_that_nothing_reads(tmp_path):
    frame = FRAME.assign(x=FRAME["x"].mask(FIRSTS), flag=(FRAME["x"] > 1.5).astype(object))
    frame.loc[FIRSTS, "flag"] = None
    hmm = bh.supervised(GAPPY, Z, bh.Normal(R("scale(x) + flag")), covariates=frame)
    x = FRAME["x"][~FIRSTS].to_numpy()
    design, z = np.column_stack([x**0, (x - x.mean()) / x.std(), x > 1.5]), Z[~FIRSTS]
    expected = [np.linalg.lstsq(design[z == k], Y[~FIRSTS][z == k])[0] for k in range(2)]
    assert_allclose(hmm.emission.mu.coefficients, expected, atol=1e-8)
    hmm.save(tmp_path / "model.json")
    found = bh.load(tmp_path / "model.json").log_likelihood(GAPPY, covariates=frame)
    assert found == hmm.log_likelihood(GAPPY, covariates=frame)


@pytest.mark.parametrize("filler", [np.nan, 0, 9999, -1e300])
def test_a_code_for_missing_does_not_spoil_the_fit(filler):
    counts = np.random.default_rng(0).poisson(np.exp(2 * Z + FRAME["x"]))
    family, frame = bh.Poisson(R("x")), FRAME.assign(x=FRAME["x"].mask(FIRSTS, filler))
    found = bh.supervised(np.where(FIRSTS, np.nan, counts), Z, family, covariates=frame)
    expected = bh.supervised(counts[~FIRSTS], Z[~FIRSTS], family, covariates=FRAME[~FIRSTS])
    assert_allclose(found.emission.mu.coefficients, expected.emission.mu.coefficients, atol=1e-5)


@pytest.mark.parametrize("first", [0, 9])
def test_a_level_that_only_first_rows_have_is_not_counted(first):
    states = np.random.default_rng(1).integers(0, 2, 200)
    time = np.tile([first, 1, 2, 3], 50)
    data = {"lengths": [4] * 50, "covariates": {"time": time}, "transition": R("C(time)")}
    result = bh.baum_welch(
        50.0 * states, bh.Normal([0, 50], 1), 2, n_starts=1, progressbar=False, **data
    )
    assert result.n_parameters == 1 + 2 * 3
    found = result.hmm.transition_probabilities(covariates={"time": [1, 2, 3]})
    paths = states.reshape(50, 4)
    shares = [[paths[paths[:, t] == k, t + 1].mean() for k in range(2)] for t in range(3)]
    assert_allclose(found[..., 1], shares, atol=1e-3)


def test_silent_states_have_no_coefficients():
    def linear(spec):
        axes, data = (Axis("state", 3),), read(Y, 0, covariates=FRAME)
        return Linear("mu", axes, Location(), spec, None, data, None, [], None, np.arange(3) == 0)

    found = linear(R("x + (1 | kind)", [[7, np.nan], [np.nan] * 2, [np.nan] * 2], shared=True))
    assert [v.size for v in found.variables] == [3, 2, 6]
    start = found.start(np.array([1.0, 2.0, 3.0]))
    assert_allclose(start["mu_coefficients"], [[0, 0], [2, 0], [3, 0]], atol=1e-12)
    assert not found.variables[2].known[:, 0].any()


def test_a_regression_with_a_terminal_state_is_fitted_and_saved(tmp_path):
    states = np.where(np.arange(200) % 50 == 49, 0, Z + 1)
    y, frame = np.where(states, Y, np.nan), FRAME.assign(x=FRAME["x"].where(states > 0))
    data = {"covariates": frame, "lengths": [50] * 4}
    family = bh.Normal(R("x", shared=True), bh.Shared())
    hmm = bh.supervised(y, states, family, terminal=[0], **data)
    design = np.column_stack([states == 1, states == 2, frame["x"]])[states > 0]
    low, high, slope = np.linalg.lstsq(design, y[states > 0])[0]
    assert_allclose(hmm.emission.mu.coefficients, [[0, 0], [low, slope], [high, slope]])
    hmm.save(tmp_path / "model.json")
    short = bh.Normal(R("x", hmm.emission.mu.coefficients[1:]), hmm.emission.sigma)
    data["known_states"] = np.where(states, np.nan, 0)
    for copy in (
        bh.load(tmp_path / "model.json"),
        bh.HMM(hmm.initial, hmm.transition, short, None, [0]),
    ):
        assert copy.terminal == (0,)
        assert copy.log_likelihood(y, **data) == hmm.log_likelihood(y, **data)


def test_partly_known_coefficients_match_least_squares():
    x, y = FRAME["x"].to_numpy() + 2000, Y + FRAME["x"].to_numpy()
    given = [[np.nan, np.nan, 0.5], [np.nan] * 3]
    family = bh.Normal(R("x + I(x**2)", given, shared=["x"]), 1)
    found = bh.supervised(y, Z, family, covariates={"x": x}).emission.mu.coefficients
    design = np.column_stack([Z == 0, Z == 1, x - 2001, (Z == 1) * (x**2 - 2001**2)])
    target = y - (Z == 0) * 0.5 * x**2
    expected = design @ np.linalg.lstsq(design, target)[0] + (y - target)
    assert_allclose((found[Z] * x[:, None] ** np.arange(3)).sum(1), expected, atol=1e-4)
    assert (found[0, 2], found[0, 1]) == (0.5, found[1, 1])


@pytest.mark.parametrize(
    "formula", ["year + I(year**2) + I((year - 2010)**2)", "x + I(0.1 * x + 1e6)", "kind + C(kind)"]
)
def test_repeated_terms_are_refused(formula):
    frame = FRAME.assign(year=2000 + np.arange(200) % 21)
    with pytest.raises(ValueError, match="combination of the other terms"):
        bh.supervised(Y, Z, bh.Normal(R(formula)), covariates=frame)


NORMAL, LINE = pm.Normal.dist(0, 1), [[0, 1], [4, 1]]


def grouped(effects):
    return with_mean(R("1 + (1 | kind)", [[0], [4]], covariates=FRAME, effects=effects))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_mean(R("x", LINE, effects=EFFECTS)), "effects=.*no group term"),
        (lambda: grouped(EFFECTS | {"id_sigma": 1}), "effects= has the key 'id_sigma'"),
        (lambda: grouped(EFFECTS | {"kind_sigma": [1, 2, 3]}), "'kind_sigma'.*shape \\(3,\\)"),
        (lambda: grouped({"kind_sigma": 1}), "'kind_offset'.* is not given"),
        (lambda: grouped([1, 2]), "effects must be a dict"),
        (lambda: with_mean(R("x", LINE, terms=("x", "Intercept"))), "terms= is"),
        (lambda: with_mean(R("1", [[0], [4]], covariates=FRAME)), "covariates=.*not used"),
        (lambda: with_mean(R("1", [[0], [4]], shared=True)), "shared=True"),
        (lambda: with_mean(R("x", LINE, shared=["w"])), "shared names 'w'"),
        (lambda: R("x", shared=1), "shared must list terms"),
        (lambda: R("x", lags=True), "lags must be"),
        (lambda: R("x", allowed=A), "allowed must hold only True and False"),
        (lambda: R("x", bh.Shared()), "coefficients must be numbers"),
        (lambda: R("x", covariates=np.ones(3)), "covariates need column names"),
        (lambda: R(["x", "w"]), "formula must be text"),
        (lambda: bh.Shared([0, 0, 1]), "prior of Shared must be a PyMC .dist"),
        (lambda: bh.Shared(3), "prior of Shared must be a PyMC .dist"),
        (lambda: bh.Rates(NORMAL, prior=NORMAL), "also prior="),
        (lambda: bh.Rates([[np.nan, 1], [1, 0]], prior=NORMAL), "prior=, but no rate to learn"),
        (lambda: bh.Rates(prior=0.1), "prior of Rates"),
        (lambda: bh.Rates(R("x")), "rates must be numbers"),
        (lambda: bh.Rates(unit="M"), "unit is 'M'"),
    ],
)
def test_unused_and_wrong_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_specification_keeps_its_own_copies():
    x, allowed, shared = FRAME["x"].to_numpy().copy(), np.ones((2, 2), bool), ["center(x)"]
    effects = {name: np.array(value) for name, value in EFFECTS.items()}
    table = pd.DataFrame({"x": x, "kind": FRAME["kind"]}, copy=False)
    mu = R("center(x) + (1 | kind)", LINE, shared=shared, covariates=table, effects=effects)
    moves = R("1", [[[0], [-2]], [[-1], [0]]], allowed=allowed)
    before = bh.HMM(P, moves, bh.Normal(mu, 1))
    expected = before.log_likelihood(Y, covariates=FRAME)
    x += 1
    allowed[0, 1], shared[0], effects["kind_offset"][:] = False, "w", 0
    for hmm in (before, bh.HMM(P, moves, bh.Normal(mu, 1))):
        assert hmm.log_likelihood(Y, covariates=FRAME) == expected


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: pl.DataFrame(frame.to_dict("list")),
        lambda frame: pa.table(
            {"kind": pa.array(frame["kind"]).dictionary_encode(), "x": frame["x"]}
        ),
        lambda frame: frame.assign(x=frame["x"].map(Decimal)),
        lambda frame: frame.convert_dtypes(),
    ],
)
def test_any_table_fixes_levels_and_centres(convert):
    frame, coefficients = FRAME.sort_values("kind"), np.arange(8).reshape(2, 4) / 4
    found, expected = (
        with_mean(R("center(x) + kind", coefficients, covariates=x)).log_likelihood(Y, covariates=x)
        for x in (convert(frame), frame.reset_index(drop=True))
    )
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [bool, "boolean", object, float])
def test_booleans_are_the_levels_0_and_1(dtype):
    flags = pd.DataFrame({"flag": Z})
    effects = {"flag_sigma": 1, "flag_offset": [[0, 1], [2, 3]]}
    hmm = with_mean(R("C(flag) + (1 | flag)", LINE, covariates=flags, effects=effects))
    found = hmm.log_likelihood(Y, covariates=(flags > 0).astype(dtype))
    assert found == hmm.log_likelihood(Y, covariates=flags)


def test_coefficients_in_a_table_are_matched_to_their_terms():
    table = pd.DataFrame({"x": [1.0, 1.0], "Intercept": [0.0, 4.0]})
    assert_array_equal(with_mean(R("x", table)).emission.mu.coefficients, LINE)


def test_periods_are_levels_or_are_refused(tmp_path):
    quarters = pd.period_range("2020Q1", periods=4, freq="Q")
    data = {"covariates": {"quarter": quarters[np.arange(200) % 4]}}
    with pytest.raises(ValueError, match="'quarter': it holds period values.*C\\(\\)"):
        bh.supervised(Y, Z, bh.Normal(R("quarter")), **data)
    bh.supervised(Y, Z, bh.Normal(R("0 + C(quarter)")), **data).save(tmp_path / "model.json")
    hmm = bh.load(tmp_path / "model.json")
    means = pd.Series(Y).groupby([Z, np.arange(200) % 4]).mean().unstack()
    assert_allclose(hmm.emission.mu.coefficients, means)
    assert np.isfinite(hmm.log_likelihood(Y, **data))
