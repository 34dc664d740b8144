"""Label switching, on chains that are exact permutations of each other."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import bayes_hmm as bh
from tests.bayes.helpers import as_idata, flat

LEVELS = np.array([0, 5, 20.0])
RNG = np.random.default_rng(0)
PATH = np.tile(np.repeat([0, 1, 0, 2], 10), 2)
Y = LEVELS[PATH] + RNG.normal(size=80)
DRAWS = {
    "initial": RNG.dirichlet([5, 2, 1], 100),
    "transition": np.stack([RNG.dirichlet(row, 100) for row in 2 + np.diag([9, 20, 40])], axis=1),
    "mu": RNG.normal(LEVELS, 0.2, (100, 3)),
    "sigma": RNG.lognormal([-0.2, 0, 0.2], 0.1, (100, 3)),
}


def chains(*orders):
    """`DRAWS` once for each order of the states."""
    moved = {name: np.array([x[:, order] for order in orders]) for name, x in DRAWS.items()}
    rows = DRAWS["transition"]
    return moved | {"transition": np.array([rows[:, order][..., order] for order in orders])}


SWITCHED = chains([2, 0, 1], [0, 1, 2], [1, 0, 2])
ALIGNED = chains(*[[0, 1, 2]] * 3)


def handwritten(*, dims=False, emission=pm.Normal.dist, mu=None, known_states=None):
    coords = {"regime": list("abc"), "to": list("abc")}

    def sized(*names):
        return {"dims": names} if dims else {"shape": (3,) * len(names)}

    with pm.Model(coords=coords) as model:
        initial = pm.Dirichlet("initial", np.ones(3), **sized("regime"))
        transition = pm.Dirichlet("transition", 1 + np.eye(3), **sized("regime", "to"))
        means = pm.Normal("mu", **{"mu": 0, "sigma": 10} | sized("regime") | (mu or {}))
        sigma = pm.HalfNormal("sigma", **sized("regime"))
        emitted = emission(means, sigma)
        bh.HiddenMarkov("y", initial, transition, emitted, observed=Y, known_states=known_states)
    return model


def assert_relabelled(model, given, expected):
    idata = as_idata(model, **given)
    posterior = bh.Posterior(model, idata)
    for name, x in expected.items():
        assert_allclose(posterior.idata.posterior[name], x, rtol=1e-12, atol=1e-12)
        assert (idata.posterior[name] == given[name]).all()
    return posterior


@pytest.mark.parametrize(
    "make",
    [
        lambda: bh.build_model(Y, bh.Normal(), 3, sticky=2),
        handwritten,
        lambda: handwritten(dims=True),
        lambda: handwritten(emission=pm.Logistic.dist),
        lambda: handwritten(emission=lambda m, s: [pm.Normal.dist(m[i], s[i]) for i in range(3)]),
    ],
    ids=["built", "without dims", "with dims", "foreign", "list"],
)
def test_permuted_chains_are_brought_together(make):
    model = make()
    assert az.rhat(as_idata(model, **SWITCHED))["mu"].min() > 1.3
    posterior = assert_relabelled(model, SWITCHED, ALIGNED)
    assert az.rhat(posterior.idata)["mu"].max() < 1.02
    assert (posterior.smooth().argmax(1) == PATH).all()


def test_deterministics_follow_and_other_axes_of_the_same_length_do_not():
    design = RNG.normal(0, 0.01, (80, 3))
    with pm.Model() as model:
        slopes = pm.Normal("slopes", shape=3)
        initial = pm.Dirichlet("initial", np.ones(3))
        transition = pm.Dirichlet("transition", np.ones((3, 3)))
        mu, sigma = pm.Normal("mu", 0, 10, shape=3), pm.HalfNormal("sigma", shape=3)
        pm.Deterministic("dwell", 1 / (1 - pt.diagonal(transition)))
        emission = pm.Normal.dist(mu + (design @ slopes)[:, None], sigma)
        bh.HiddenMarkov("y", initial, transition, emission, observed=Y)
    slopes = RNG.normal(size=(3, 100, 3))

    def completed(draws):
        dwell = 1 / (1 - np.diagonal(draws["transition"], axis1=2, axis2=3))
        return draws | {"slopes": slopes, "dwell": dwell}

    assert_relabelled(model, completed(SWITCHED), completed(ALIGNED))


def test_a_categorical_model_with_as_many_symbols_as_states():
    with pm.Model() as model:
        initial = pm.Dirichlet("initial", np.ones(3))
        transition, p = (pm.Dirichlet(name, np.ones((3, 3))) for name in ("transition", "p"))
        bh.HiddenMarkov("y", initial, transition, pm.Categorical.dist(p), observed=PATH)
    rows = np.stack([RNG.dirichlet(row, 100) for row in 1 + 30 * np.eye(3)], axis=1)

    def with_symbols(draws):
        p = np.array([rows[:, mu[0].argsort().argsort()] for mu in draws["mu"]])
        return {"initial": draws["initial"], "transition": draws["transition"], "p": p}

    assert_relabelled(model, with_symbols(SWITCHED), with_symbols(ALIGNED))


@pytest.mark.parametrize(
    "make",
    [
        lambda: bh.build_model(Y, bh.Normal(pm.Normal.dist(LEVELS, 10))),
        lambda: bh.build_model(Y, bh.Normal(), initial=pm.Dirichlet.dist([1, 2, 3])),
        lambda: bh.build_model(Y, bh.Normal(), 3, known_states=PATH),
        lambda: handwritten(mu={"mu": LEVELS}),
        lambda: handwritten(mu={"transform": pm.distributions.transforms.ordered}),
        lambda: handwritten(known_states=np.where(np.arange(80) % 10, None, PATH)),
    ],
    ids=["prior", "Dirichlet", "labels", "own prior", "own ordering", "own labels"],
)
def test_states_that_the_model_tells_apart_are_left_alone(make):
    assert_relabelled(make(), SWITCHED, SWITCHED)


def test_a_mask_tells_states_apart():
    mask = np.where(np.tri(3, k=-1), 0, np.nan)
    model = bh.build_model(Y, bh.Normal(), transition=mask)
    assert_relabelled(model, SWITCHED, SWITCHED)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bh.build_model(Y, bh.Normal(pm.Normal.dist([0, 0, 20], 10))),
        lambda: handwritten(mu={"mu": [0, 0, 20]}),
    ],
    ids=["built", "own"],
)
def test_only_the_exchangeable_states_move(make):
    given, expected = chains([1, 0, 2], [0, 1, 2], [2, 1, 0]), chains([0, 1, 2], [0, 1, 2])
    draws = flat(assert_relabelled(make(), given, {}))
    assert_allclose(draws["mu"][:200], expected["mu"].reshape(-1, 3))
    assert_allclose(draws["mu"][:, 2], given["mu"][..., 2].ravel())
