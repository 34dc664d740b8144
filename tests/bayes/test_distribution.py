"""`HiddenMarkov` as a PyMC distribution: its density, its draws and its data."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.graph.traversal import ancestors
from scipy import stats

import bayes_hmm as bh
from bayes_hmm.core.ops import Forward
from tests.bayes.helpers import PYTHON
from tests.enumeration import enumerate_sequences

INITIAL, TRANSITION = np.array([0.3, 0.7]), np.array([[0.85, 0.15], [0.25, 0.75]])
X = np.array([0.4, 1.7])  # A parameter for each state.
REALS = np.array([0.3, 2.2, 1.1, 0.1, 1.9])
COUNTS = np.array([0, 2, 1, 0, 2])
VECTORS = np.column_stack([REALS, REALS[::-1]])
TREND = np.linspace(-1, 1, 5)[:, None]
COV = np.array([[1.0, 0.4], [0.4, 2.0]])


def chances(x):
    weights = 1 + x[:, None] * np.arange(3)
    return weights / weights.sum(1, keepdims=True)


def laplace_logp(value, x):
    return -abs(value - x) - np.log(2)


# The observations, the emission given a parameter, and SciPy's (T, K) log densities.
EMISSIONS = {
    "stacked": (REALS, lambda x: pm.Normal.dist(x, 2), lambda y, x: stats.norm(x, 2).logpdf(y)),
    "list": (
        REALS,
        lambda x: [pm.Normal.dist(x[0], 2), pm.Exponential.dist(x[1])],
        lambda y, x: np.hstack([stats.norm(x[0], 2).logpdf(y), stats.expon(0, 1 / x[1]).logpdf(y)]),
    ),
    "Poisson": (COUNTS, pm.Poisson.dist, lambda y, x: stats.poisson(x).logpmf(y)),
    "list of counts": (
        COUNTS,
        lambda x: [pm.Poisson.dist(x[0]), pm.Binomial.dist(3, x[1] / 2)],
        lambda y, x: np.hstack([stats.poisson(x[0]).logpmf(y), stats.binom(3, x[1] / 2).logpmf(y)]),
    ),
    "Categorical": (
        COUNTS,
        lambda x: pm.Categorical.dist(chances(x)),
        lambda y, x: np.log(chances(x).T[y[:, 0]]),
    ),
    "MvNormal": (
        VECTORS,
        lambda x: pm.MvNormal.dist(x[:, None] * [1, -1], COV),
        lambda y, x: np.transpose([stats.multivariate_normal([m, -m], COV).logpdf(y) for m in x]),
    ),
    "list of MvNormal": (
        VECTORS,
        lambda x: [pm.MvNormal.dist(x[i] * [1, -1], COV) for i in range(2)],
        lambda y, x: np.transpose([stats.multivariate_normal([m, -m], COV).logpdf(y) for m in x]),
    ),
    "Multinomial": (
        np.column_stack([COUNTS, 3 - COUNTS, np.ones(5, int)]),
        lambda x: pm.Multinomial.dist(4, chances(x)),
        lambda y, x: np.transpose([stats.multinomial(4, p).logpmf(y) for p in chances(x)]),
    ),
    "StudentT": (
        REALS,
        lambda x: pm.StudentT.dist(nu=3 * x, mu=x, sigma=2),
        lambda y, x: stats.t(3 * x, x, 2).logpdf(y),
    ),
    "Gamma": (REALS, lambda x: pm.Gamma.dist(x, 2), lambda y, x: stats.gamma(x, 0, 0.5).logpdf(y)),
    "Weibull": (
        REALS,
        lambda x: pm.Weibull.dist(x, 2),
        lambda y, x: stats.weibull_min(x, 0, 2).logpdf(y),
    ),
    "Truncated": (
        REALS,
        lambda x: pm.Truncated.dist(pm.Logistic.dist(x, 1), lower=0),
        lambda y, x: stats.logistic(x).logpdf(y) - stats.logistic(x).logsf(0),
    ),
    "TruncatedNormal": (
        REALS,
        lambda x: pm.TruncatedNormal.dist(x, 1, lower=0),
        lambda y, x: stats.truncnorm(-x, np.inf, x).logpdf(y),
    ),
    "Pareto": (  # Its support depends on the state.
        REALS + 0.5,
        lambda x: pm.Pareto.dist(x, [0.5, 1.0]),
        lambda y, x: stats.pareto(x, 0, [0.5, 1.0]).logpdf(y),
    ),
    "Kumaraswamy": (
        REALS / 3,
        lambda x: pm.Kumaraswamy.dist(x, 2),
        lambda y, x: np.log(2 * x * y ** (x - 1) * (1 - y**x)),
    ),
    "Binomial": (  # One state cannot reach a count of two.
        COUNTS,
        lambda x: pm.Binomial.dist([1, 3], x / 2),
        lambda y, x: stats.binom([1, 3], x / 2).logpmf(y),
    ),
    "Mixture": (
        REALS,
        lambda x: pm.Mixture.dist([0.2, 0.8], pm.Normal.dist(x[:, None] * [1, -1], 1)),
        lambda y, x: np.log(0.2 * stats.norm(x).pdf(y) + 0.8 * stats.norm(-x).pdf(y)),
    ),
    "CustomDist from logp": (
        REALS,
        lambda x: pm.CustomDist.dist(x, logp=laplace_logp),
        lambda y, x: stats.laplace(x).logpdf(y),
    ),
    "CustomDist from a graph": (
        REALS,
        lambda x: pm.CustomDist.dist(x, dist=lambda x, size: pm.Normal.dist(x, size=size).exp()),
        lambda y, x: stats.lognorm(1, 0, np.exp(x)).logpdf(y),
    ),
    "varying in time": (
        REALS,
        lambda x: pm.Normal.dist(x * TREND, 2),
        lambda y, x: stats.norm(x * TREND, 2).logpdf(y),
    ),
    "list varying in time": (
        REALS,
        lambda x: [pm.Normal.dist(x[0] * TREND[:, 0], 2), pm.Normal.dist(x[1], 2)],
        lambda y, x: stats.norm(x * np.hstack([TREND, np.ones((5, 1))]), 2).logpdf(y),
    ),
}


def enumerated(log_emission, initial=INITIAL, transition=TRANSITION, lengths=None):
    parts = enumerate_sequences(initial, transition, log_emission, lengths or [len(log_emission)])
    return sum(part.log_likelihood for part in parts)


def differences(function, x, step=1e-6):
    return [(function(x + d) - function(x - d)) / (2 * step) for d in step * np.eye(len(x))]


def value_and_gradient(make, x=X, backend=PYTHON):
    """Of the model that ``make(x)`` fills."""
    with pm.Model() as model:
        make(pm.Flat("x", shape=len(x)))
    return model.compile_fn([model.logp(), model.dlogp()], **backend)({"x": x})


def assert_density(make, exact, x=X, backend=PYTHON):
    value, gradient = value_and_gradient(make, x, backend)
    assert_allclose(value, exact(x), rtol=1e-12)
    assert_allclose(gradient, differences(exact, x), rtol=1e-6, atol=1e-8)


def chain(emission, **options):
    return bh.HiddenMarkov("y", INITIAL, TRANSITION, emission, **options)


@pytest.mark.parametrize(
    ("gaps", "backend"),
    [([], PYTHON), ([0, 3], PYTHON), pytest.param([0, 3], {}, marks=pytest.mark.slow)],
    ids=["complete", "gaps", "Numba"],
)
@pytest.mark.parametrize("name", EMISSIONS)
@pytest.mark.slow
def test_density_and_gradient_match_enumeration(name, gaps, backend):
    y, emission, log_density = EMISSIONS[name]
    observed = y.astype(float)
    observed[gaps] = np.nan

    def exact(x):
        table = log_density(y.reshape(5, -1), x)
        table[gaps] = 0
        return enumerated(table)

    assert_density(lambda x: chain(emission(x), observed=observed), exact, X, backend)


@pytest.mark.parametrize("name", [name for name in EMISSIONS if "logp" not in name])
def test_every_emission_draws_in_the_shape_of_its_observations(name):
    y, emission, _ = EMISSIONS[name]
    dist = bh.HiddenMarkov.dist(INITIAL, TRANSITION, emission(pt.constant(X)), steps=5)
    first, second = pm.draw(dist, 2, random_seed=1, **PYTHON)
    assert (first.shape, first.dtype) == (y.shape, y.dtype)
    assert not np.array_equal(first, second)
    assert np.isfinite(pm.logp(dist, first).eval(**PYTHON))


def test_density_matches_the_known_model_on_a_long_sequence():
    hmm = bh.HMM(INITIAL, TRANSITION, bh.Normal(X, 2))
    y, _ = hmm.sample(300, random_seed=0)
    value, _ = value_and_gradient(lambda x: chain(pm.Normal.dist(x, 2), observed=y))
    assert_allclose(value, hmm.log_likelihood(y), rtol=1e-12)


def test_counts_are_scored_once_for_each_distinct_value():
    with pm.Model() as model:
        chain(pm.Poisson.dist(X), observed=COUNTS)
    nodes = [x.owner for x in ancestors([model.logp()]) if x.owner]
    (forward,) = [node for node in nodes if isinstance(node.op, Forward)]
    assert forward.inputs[2].type.shape == (3, 2)


def test_a_partly_missing_vector_is_scored_on_what_it_has():
    y = VECTORS.copy()
    y[1, 0] = np.nan
    _, emission, log_density = EMISSIONS["MvNormal"]

    def exact(x):
        table = log_density(VECTORS, x)
        table[1] = stats.norm(-x, np.sqrt(COV[1, 1])).logpdf(y[1, 1])
        return enumerated(table)

    assert_density(lambda x: chain(emission(x), observed=y), exact)


def test_transitions_vary_in_time_and_the_initial_law_by_sequence():
    def tensors(x):
        leave = 1 / (1 + np.exp(x * TREND))
        first = np.array([[0.1, 0.9], [0.6, 0.4]])
        return first, leave[..., None] * (1 - 2 * np.eye(2)) + np.eye(2)

    def make(x):
        bh.HiddenMarkov("y", *tensors(x), pm.Normal.dist(X), observed=REALS, lengths=[2, 3])

    table = stats.norm(X).logpdf(REALS[:, None])
    assert_density(make, lambda x: enumerated(table, *tensors(x), lengths=[2, 3]))


@pytest.mark.parametrize(
    "data",
    [
        {"observed": [COUNTS[:2], COUNTS[2:]]},
        {"observed": COUNTS, "lengths": [2, 3]},
        {"observed": COUNTS, "groups": list("aabbb")},
        {"observed": pt.constant(COUNTS), "lengths": pt.constant([2, 3])},
    ],
)
def test_several_sequences(data):
    assert_density(
        lambda x: chain(pm.Poisson.dist(x), **data),
        lambda x: enumerated(stats.poisson(x).logpmf(COUNTS[:, None]), lengths=[2, 3]),
    )


def test_known_states_exclude_the_other_paths():
    def exact(x):
        table = stats.poisson(x).logpmf(COUNTS[:, None])
        table[[1, 4], [1, 0]] = -np.inf
        return enumerated(table)

    known = [None, 0, None, None, 1]
    assert_density(lambda x: chain(pm.Poisson.dist(x), observed=COUNTS, known_states=known), exact)


@pytest.mark.parametrize("name", ["stacked", "Poisson", "Categorical", "MvNormal", "list"])
def test_data_can_be_swapped_for_another_length(name):
    y, emission, log_density = EMISSIONS[name]
    with pm.Model() as model:
        data, missing = pm.Data("data", y), pm.Data("missing", np.zeros(5, bool))
        chain(emission(pm.Flat("x", shape=2)), observed=data, missing=missing)
    evaluate = model.compile_fn([model.logp(), model.dlogp()], **PYTHON)
    assert_allclose(evaluate({"x": X})[0], enumerated(log_density(y.reshape(5, -1), X)))
    pm.set_data({"data": y[:3], "missing": np.array([False, True, False])}, model)
    table = log_density(y[:3].reshape(3, -1), X) * [[1], [0], [1]]
    value, gradient = evaluate({"x": X})
    assert_allclose(value, enumerated(table))
    assert np.isfinite(gradient).all()


def test_draws_follow_the_chain_and_restart_with_each_sequence():
    emission = pm.Normal.dist([0, 100], [1, 2])
    dist = bh.HiddenMarkov.dist(INITIAL, TRANSITION, emission, lengths=np.full(1500, 2))
    y = pm.draw(dist, random_seed=1, **PYTHON).reshape(-1, 2)
    counts = np.bincount((y > 50) @ [2, 1])
    assert stats.chisquare(counts, len(y) * (INITIAL[:, None] * TRANSITION).ravel()).pvalue > 1e-3
    assert stats.kstest(np.where(y > 50, (y - 100) / 2, y).ravel(), "norm").pvalue > 1e-3
    assert_array_equal(y.ravel(), pm.draw(dist, random_seed=1, **PYTHON))


def test_predictive_draws_have_dims_and_follow_new_data():
    with pm.Model(coords={"day": list("abcde"), "state": ["low", "high"]}):
        mu = pm.Normal("mu", [0, 100], 10, dims="state")
        transition = pm.Dirichlet("transition", np.ones((2, 2)))
        data = pm.Data("data", REALS, dims="day")
        bh.HiddenMarkov(
            "y", [0, 1], transition, pm.Normal.dist(mu, 1e-3), observed=data, dims="day"
        )
        prior = pm.sample_prior_predictive(4, random_seed=1, compile_kwargs=PYTHON)
        pm.set_data({"data": np.zeros(3)}, coords={"day": list("xyz")})
        later = pm.sample_posterior_predictive(
            prior.prior, progressbar=False, compile_kwargs=PYTHON
        )
    high = prior.prior["mu"].sel(state="high")
    for y, days in [
        (prior.prior_predictive["y"], "abcde"),
        (later.posterior_predictive["y"], "xyz"),
    ]:
        assert "".join(y["day"].values) == days
        assert_allclose(y.isel(day=0), high, atol=0.01)


def test_an_unobserved_chain_takes_its_length_from_dims_or_shape():
    with pm.Model(coords={"day": range(7)}) as model:
        bh.HiddenMarkov("a", INITIAL, TRANSITION, pm.Normal.dist(X), dims="day")
        bh.HiddenMarkov("b", INITIAL, TRANSITION, pm.Normal.dist(X), shape=4)
    start = model.initial_point()
    assert (start["a"].shape, start["b"].shape) == ((7,), (4,))
    gradient = model.compile_dlogp(**PYTHON)({"a": np.zeros(7), "b": REALS[:4]})
    expected = differences(lambda y: enumerated(stats.norm(X).logpdf(y[:, None])), REALS[:4])
    assert_allclose(gradient[7:], expected, rtol=1e-6)


def test_impossible_data_is_rejected_without_nan():
    def make(x):
        emission = pm.Uniform.dist(x - 0.1, x + 0.1)
        chain(emission, observed=REALS)

    value, gradient = value_and_gradient(make)
    assert value == -np.inf
    assert not np.isnan(gradient).any()


def test_invalid_parameters_are_rejected_without_nan():
    assert value_and_gradient(lambda x: chain(pm.Normal.dist(0, -x), observed=REALS))[0] == -np.inf

    def make(x):
        bh.HiddenMarkov("y", x, TRANSITION, pm.Normal.dist(X), observed=REALS)

    assert value_and_gradient(make)[0] == -np.inf


def test_transitions_that_round_to_zero_keep_a_finite_gradient():
    def make(x):
        rows = pt.special.softmax(x[:, None] * np.eye(2), axis=1)
        bh.HiddenMarkov("y", INITIAL, rows, pm.Normal.dist(X), observed=REALS)

    value, gradient = value_and_gradient(make, np.array([800.0, 800.0]))
    assert_allclose(value, enumerated(stats.norm(X).logpdf(REALS[:, None]), INITIAL, np.eye(2)))
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("name", ["stacked", "Categorical", "list"])
def test_the_value_and_the_gradient_share_one_pass(name):
    y, emission, _ = EMISSIONS[name]
    with pm.Model(coords={"state": [0, 1], "next_state": [0, 1]}) as model:
        transition = pm.Dirichlet("transition", np.ones((2, 2)), dims=("state", "next_state"))
        x = pm.HalfNormal("x", dims="state")
        bh.HiddenMarkov("y", INITIAL, transition, emission(x), observed=y)
    graph = model.compile_fn([model.logp(), model.dlogp()]).f.maker.fgraph
    nodes = {x.owner for x in ancestors(graph.outputs) if x.owner}
    assert sum(isinstance(node.op, Forward) for node in nodes) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"emission": pm.Normal.dist(np.zeros(3))}, "number of states is not consistent"),
        ({"transition": TRANSITION.T}, "transpose"),
        ({"initial": [1.2, -0.2]}, r"initial\[0\] is 1.2"),
        ({"observed": [0, 1.5, 1]}, "step 1.*whole number"),
        ({"lengths": [2, 2]}, "add up to 4"),
        ({"groups": list("ababa")}, "adjacent"),
        ({"known_states": [0, 1, 2, 0, 0]}, "known state"),
        ({"observed": None}, "number of steps"),
        ({"transition": np.tile(TRANSITION, (4, 1, 1))}, "transition has 4 matrices.*5 steps"),
        ({"emission": pm.Poisson.dist(np.ones((4, 2)))}, "emission has 4 rows.*5 steps"),
        ({"initial": np.eye(2)}, "initial has 2 rows.*1 sequence"),
    ],
)
def test_mistakes_are_named(change, message):
    given = {"initial": INITIAL, "transition": TRANSITION, "emission": pm.Poisson.dist(X)}
    with pm.Model(), pytest.raises(ValueError, match=message):
        bh.HiddenMarkov("y", **given | {"observed": COUNTS} | change)


def test_an_emission_must_be_an_unnamed_distribution():
    with pm.Model():
        with pytest.raises(TypeError, match=r"\.dist\(\)"):
            chain(bh.Normal(), observed=REALS)
        with pytest.raises(ValueError, match="already registered"):
            chain(pm.Normal("named", X), observed=REALS)
