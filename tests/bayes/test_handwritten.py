"""`Posterior` on users' own graphs: whatever they hold, and whatever `pm.set_data` does to them."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import bayes_hmm as bh
from tests.bayes.helpers import PYTHON, as_idata

slow = pytest.mark.slow
INITIAL, MOVES = np.array([0.5, 0.5]), np.array([[0.9, 0.1], [0.1, 0.9]])
RNG = np.random.default_rng(0)
Y, X = RNG.normal(2, 2, 20), RNG.normal(size=20)
MU = np.array([0.0, 4.0]) + 0.1 * RNG.normal(size=(2, 3, 2))


def expected(sigma=1.0, y=Y):
    models = [bh.HMM(INITIAL, MOVES, bh.Normal(mu, sigma)) for mu in MU.reshape(-1, 2)]
    return np.mean([hmm.smooth(y) for hmm in models], 0)


def switched(draws):
    """The second chain has its states the other way round."""
    return np.stack([draws[0], draws[1, :, ::-1]])


def with_data(**options):
    with pm.Model() as model:
        data = {"x": X, "z": X, "w": X, "group": np.arange(20) % 3, "missing": np.zeros(20, bool)}
        x, z, w, group, missing = (pm.Data(name, value) for name, value in data.items())
        mu = pm.Normal("mu", shape=2) + (x + z + pt.arange(3.0)[group])[:, None]
        moves = pt.special.softmax(w[:, None, None] * np.eye(2), axis=-1)
        y = pm.Data("data", Y)
        bh.HiddenMarkov(
            "y", INITIAL, moves, pm.Normal.dist(mu), observed=y, missing=missing, **options
        )
    return model, data


@pytest.mark.parametrize(
    ("stale", "message"),
    [
        ("x z group", "pm.set_data"),
        pytest.param("z", "pm.set_data", marks=slow),
        pytest.param("w", "transition has 20 matrices", marks=slow),
        ("missing", r"missing has shape \(20,\)"),
    ],
)
@pytest.mark.parametrize("length", [10, pytest.param(40, marks=slow)])
def test_data_that_set_data_left_behind_is_refused(stale, message, length):
    model, data = with_data()
    new = {name: np.resize(x, length) for name, x in data.items() if name not in stale.split()}
    pm.set_data(new | {"data": np.resize(Y, length)}, model)
    with pytest.raises(ValueError, match=message):
        bh.Posterior(model, as_idata(model, mu=MU))


def test_data_with_one_row_is_not_broadcast():
    model, _ = with_data()
    pm.set_data({"x": X[:1]}, model)
    with pytest.raises(ValueError, match="pm.set_data"):
        bh.Posterior(model, as_idata(model, mu=MU))


@pytest.mark.parametrize("index", [3, pytest.param(-(10**9), marks=slow)])
def test_an_index_past_its_array_is_refused(index):
    model, _ = with_data()
    pm.set_data({"group": np.full(20, index)}, model)
    with pytest.raises(ValueError, match="out of bounds"):
        bh.Posterior(model, as_idata(model, mu=MU))


WRAPPING = [2**63 - 1, 2**63 - 1, 22]


@pytest.mark.parametrize(
    "options",
    [
        {"lengths": [10]},
        {"lengths": [10.5, 9.5]},
        {"lengths": [10.5, 10.5]},
        {"lengths": [25, -5]},
        {"lengths": WRAPPING},
        {"lengths": pt.constant(WRAPPING)},
        {"lengths": pytensor.shared(np.array(WRAPPING))},
        {"known_states": [0]},
        {"known_states": [0, None, 1]},
        {"missing": [True]},
        {"missing": np.zeros(19, bool)},
    ],
    ids=str,
)
def test_what_describes_the_steps_must_fit_them(options):
    with pm.Model(), pytest.raises(ValueError, match=next(iter(options))):
        bh.HiddenMarkov(
            "y", INITIAL, MOVES, pm.Normal.dist([0, 4]), observed=pm.Data("data", Y), **options
        )


@pytest.mark.parametrize("mode", [PYTHON, pytest.param({}, marks=slow)], ids=["Python", "Numba"])
@pytest.mark.parametrize(
    "options",
    [{"lengths": [20]}, {"known_states": [0] * 20}, {"missing": Y > 3}],
    ids=lambda x: next(iter(x)),
)
def test_it_must_still_fit_after_set_data(options, mode):
    with pm.Model() as model:
        emission = pm.Normal.dist(pm.Normal("mu", shape=2))
        bh.HiddenMarkov("y", INITIAL, MOVES, emission, observed=pm.Data("data", Y), **options)
        pm.set_data({"data": Y[:10]})
    with pytest.raises(ValueError, match=next(iter(options))):
        bh.Posterior(model, as_idata(model, mu=MU))
    with pytest.raises((ValueError, AssertionError)):
        model.compile_logp(**mode)({"mu": MU[0, 0]})


@pytest.mark.parametrize("symbolic", [False, True])
def test_lengths_cannot_wrap_around_in_the_core(symbolic):
    lengths = pytensor.shared(np.array(WRAPPING)) if symbolic else WRAPPING
    with pytest.raises(ValueError, match="add up"):
        bh.core.log_likelihood(INITIAL, MOVES, np.zeros((20, 2)), lengths).eval(**PYTHON)


@slow
def test_a_model_with_named_dimensions():
    import pymc.dims as pmd

    with pm.Model(coords={"state": ["low", "high"]}) as model:
        mu = pmd.Normal("mu", 0, pmd.Data("width", np.full(2, 5.0), dims="state"), dims="state")
        sigma = pmd.HalfNormal("sigma") * pmd.Data("unit", 2.0)
        pmd.Deterministic("twice", 2 * mu)
        pmd.Potential("penalty", -(mu**2))
        bh.HiddenMarkov("y", INITIAL, MOVES, pm.Normal.dist(mu.values, sigma.values), observed=Y)
    idata = as_idata(model, mu=switched(MU), sigma=np.ones((2, 3)), twice=2 * switched(MU))
    posterior = bh.Posterior(model, idata)
    assert_allclose(posterior.idata.posterior["twice"], 2 * MU)
    assert_allclose(posterior.smooth(), expected(2.0))


@slow
def test_a_model_with_a_condition():
    with pm.Model() as model:
        mu, spread = pm.Normal("mu", shape=2), pm.HalfNormal("spread")
        sigma = pytensor.ifelse(spread > 1, spread, np.float64(1))
        bh.HiddenMarkov("y", INITIAL, MOVES, pm.Normal.dist(mu, sigma), observed=Y)
    for spread, sigma in [(0.5, 1.0), (3.0, 3.0)]:
        idata = as_idata(model, mu=MU, spread=np.full((2, 3), spread))
        assert_allclose(bh.Posterior(model, idata).smooth(), expected(sigma))


@slow
def test_other_observed_variables_are_read_and_not_drawn():
    with pm.Model() as model:
        mu, x = pm.Normal("mu", shape=2), pm.Normal("x", observed=X)
        y = bh.HiddenMarkov("y", INITIAL, MOVES, pm.Normal.dist(mu + x[:, None]), observed=Y)
        pm.Deterministic("error", y[0] - mu)
        pm.Potential("penalty", -((x.sum() + mu) ** 2))
        pm.Normal("echo", y + mu.sum(), observed=X)
    posterior = bh.Posterior(model, as_idata(model, mu=switched(MU), error=Y[0] - switched(MU)))
    assert_allclose(posterior.idata.posterior["error"], Y[0] - MU)
    assert_allclose(posterior.smooth(), expected(y=Y - X))


@slow
def test_mixture_components_are_relabelled_within_each_state():
    mu = np.array([[-6.0, 0.0], [5.0, 10.0]]) + 0.01 * RNG.normal(size=(2, 3, 2, 2))
    weights = np.broadcast_to([[0.3, 0.7], [0.6, 0.4]], mu.shape)
    with pm.Model() as model:
        shares, means = pm.Dirichlet("weights", np.ones((2, 2))), pm.Normal("mu", shape=(2, 2))
        emission = pm.Mixture.dist(shares, pm.Normal.dist(means))
        bh.HiddenMarkov("y", INITIAL, MOVES, emission, observed=Y)
    draws = {"mu": mu.copy(), "weights": weights.copy()}
    for x in draws.values():
        x[1, :, 0] = x[1, :, 0, ::-1]
    posterior = bh.Posterior(model, as_idata(model, **{k: switched(x) for k, x in draws.items()}))
    assert_allclose(posterior.idata.posterior["mu"], mu)
    truth = bh.HMM(INITIAL, MOVES, bh.Mixture(bh.Normal(mu.mean((0, 1)), 1), weights=weights[0, 0]))
    assert_allclose(posterior.point_estimate().log_likelihood(Y), truth.log_likelihood(Y))
