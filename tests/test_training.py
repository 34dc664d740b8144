"""Baum-Welch and supervised estimates."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import bayes_hmm as bh
from bayes_hmm.training import search
from tests.cases import CAT, GAUSS, Y3, A, B, P, Y, Z, log_emission, real_case
from tests.enumeration import Enumeration
from tests.optima import PLAIN

pytestmark = pytest.mark.filterwarnings("error")

nan = np.nan
SYMBOLS = CAT.sample(300, random_seed=0)[0]


def fit(y, family=None, n_states=None, **options):
    return bh.baum_welch(y, family, n_states, **{"random_seed": 0, "progressbar": False} | options)


def uniform_start(family, k=3):
    return bh.HMM(np.full(k, 1 / k), np.full((k, k), 1 / k), family)


def assert_maximum(objective, at):
    """A search without gradients, on an objective that the test wrote, finds nothing better."""
    found = optimize.minimize(lambda x: -objective(x), at, method="Nelder-Mead")
    assert -found.fun - objective(np.array(at)) < 1e-5


def rows(stay):
    return [[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.slow
def test_real_optima(reference, name):
    result = PLAIN[name].fit(reference, seed=0)
    assert PLAIN[name].reached_by(result)
    assert result.converged


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("earthquakes", "poisson2_free"),
        ("earthquakes", "poisson3_free"),
        ("lambda_phage", "categorical2"),
    ],
)
def test_one_step_matches_the_reference(reference, case, name):
    frame, models = real_case(reference, case)
    start, after = (models[name]["one_em_step"][key] for key in ("start", "after"))
    family = bh.Poisson(start["rate"]) if "rate" in start else bh.Categorical(start["B"], "ACGT")
    result = fit(frame.iloc[:, -1], start=bh.HMM(start["pi"], start["A"], family), max_iterations=1)
    hmm = result.hmm
    assert_allclose(result.history, [start["loglik"], after["loglik"]], atol=1e-6)
    assert_allclose(hmm.initial, after["pi"], atol=1e-8)
    assert_allclose(hmm.transition, after["A"], atol=1e-8)
    found, key = (hmm.emission.mu, "rate") if "rate" in start else (hmm.emission.p, "B")
    assert_allclose(found, after[key], atol=1e-7)


def test_one_step_on_ragged_sequences_matches_enumeration():
    parts = [[0], [2, 1], [0, 0, 2, 2, 1]]
    each = [Enumeration(P, A, log_emission(part)) for part in parts]
    moves = sum(x.transition_counts.sum(0) for x in each)
    emitted = sum(x.smoothed.T @ np.eye(3)[y] for x, y in zip(each, parts, strict=True))
    hmm = fit(parts, start=CAT, max_iterations=1).hmm
    assert_allclose(hmm.initial, np.mean([x.smoothed[0] for x in each], 0))
    assert_allclose(hmm.transition, moves / moves.sum(1, keepdims=True))
    assert_allclose(hmm.emission.p, emitted / emitted.sum(1, keepdims=True))


def test_empty_state_keeps_its_parameters():
    with pytest.warns(bh.FitWarning, match="No observation belongs to state 2"):
        hmm = fit(Y, start=uniform_start(bh.Normal([0, 4, 1000], 1))).hmm
    assert_allclose(hmm.emission.mu, [0, 4, 1000], atol=0.05)
    assert hmm.emission.sigma[2] == pytest.approx(1)
    assert_allclose(hmm.transition[2], 1 / 3)


def test_state_seen_only_at_the_last_step():
    y, start = [0, 1, 0, 1, 2], bh.HMM([1, 0], A, bh.Categorical([[0.5, 0.5, 0], [0, 0, 1]]))
    result = fit(y, start=start)
    assert_allclose(result.hmm.transition, [[0.75, 0.25], A[1]])
    assert result.hmm.log_likelihood(y) == pytest.approx(result.log_likelihood)


def test_sequences_of_one_step_leave_the_transitions():
    with pytest.warns(bh.FitWarning, match="transition matrix is not informed"):
        hmm = fit([0, 2, 1, 0, 2, 2], start=CAT, lengths=[1] * 6).hmm
    assert_allclose(hmm.transition, A)
    assert_allclose(hmm.initial @ hmm.emission.p, [2 / 6, 1 / 6, 3 / 6])


@pytest.mark.parametrize("scale", [1, 1e-6])
def test_stuck_sensor_is_held_at_a_floor(scale):
    y = np.where((np.arange(200) >= 60) & (np.arange(200) < 90), 10, Y) * scale
    with pytest.warns(bh.FitWarning, match="spread of state 2 has collapsed"):
        result = fit(y, start=uniform_start(bh.Normal(np.array([0, 4, 10]) * scale, scale)))
    assert np.isfinite(result.log_likelihood)
    assert 1e-7 < result.hmm.emission.sigma[2] / scale < 1e-4


def test_a_spike_on_repeated_values_is_not_the_best_fit():
    assert fit(np.round(Y), bh.Normal(), 3).hmm.emission.sigma.min() > 0.1


@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 0), (1, 0), (1e4, 0), (1, 1e9)])
def test_units_and_offset_do_not_matter(scale, offset):
    y = Y * scale + offset
    result = fit(y, bh.Normal(), 2)
    assert_allclose((result.hmm.emission.mu - offset) / scale, [0.007, 4.013], atol=1e-3)
    assert result.log_likelihood + 200 * np.log(scale) == pytest.approx(-305.42, abs=0.01)
    assert_array_equal(result.hmm.viterbi(y)[0], Z)
    assert result.converged


@pytest.mark.parametrize("family", [bh.StudentT(), bh.Gamma(), bh.Weibull(), bh.Exponential()])
def test_units_do_not_matter_without_a_closed_form(family):
    y = np.exp(Y / 2)
    found = [
        fit(y * x, family, 2, n_starts=2).log_likelihood + 200 * np.log(x) for x in (1e-9, 1e9)
    ]
    assert found[0] == pytest.approx(found[1], abs=1e-3)


@pytest.mark.parametrize("limit", [bh.Normal(), bh.Poisson()])
def test_a_shape_that_runs_off_gives_the_limiting_family(limit):
    y = np.random.default_rng(0).integers(4, size=200) + 10 * Z  # Lighter tails than either.
    family = bh.StudentT() if isinstance(limit, bh.Normal) else bh.NegativeBinomial()
    found = fit(y + 5, family, 2, n_starts=4).log_likelihood
    assert found == pytest.approx(fit(y + 5, limit, 2, n_starts=4).log_likelihood, abs=0.01)


def test_collinear_columns_are_regularised():
    with pytest.warns(bh.FitWarning, match="not of full rank"):
        result = fit(np.column_stack([Y, 2 * Y]), bh.MvNormal(), 2)
    assert_allclose(result.hmm.emission.mu, [[0, 0], [4, 8]], atol=0.1)
    assert result.converged


@pytest.mark.parametrize("family", [bh.Normal(), bh.Poisson(), bh.Gamma(), bh.Categorical()])
@pytest.mark.parametrize("y", [[3], [3] * 20, [1, 2]])
@pytest.mark.slow
def test_next_to_no_data_still_gives_a_model(family, y):
    with warnings.catch_warnings(action="ignore", category=bh.FitWarning):
        result = fit(y, family, 2, n_starts=8)
    assert result.hmm.log_likelihood(y) == pytest.approx(result.log_likelihood, abs=1e-2)


@pytest.mark.parametrize("priors", [False, True])
@pytest.mark.parametrize("tolerance", [0, 1e-6])
def test_objective_never_falls_and_ends_at_the_result(priors, tolerance):
    parts, start = np.split(Y3, [1, 100]), uniform_start(bh.Normal([1, 2, 9], 3))
    family = bh.Normal(pm.Normal.dist(5, 2)) if priors else bh.Normal()
    transition = pm.Dirichlet.dist(np.full(3, 2.0)) if priors else None
    options = {"transition": transition, "tolerance": tolerance, "max_iterations": 200}
    result = fit(parts, family, start=start, **options)
    hmm = result.hmm
    assert (np.diff(result.history) > -1e-9 * abs(result.history[1:])).all()
    log_prior = stats.norm.logpdf(hmm.emission.mu, 5, 2).sum()
    log_prior += np.log(120 * hmm.transition.prod(1)).sum() if priors else 0
    assert result.history[-1] == pytest.approx(hmm.log_likelihood(parts) + priors * log_prior)
    assert (result.n_iterations == 200, result.converged) == (not tolerance, bool(tolerance))


def test_a_fall_is_not_convergence():
    class Misled(bh.Normal):
        def estimate(self, y, weights, update):
            update("mu", update.current.get("mu", np.zeros(weights.shape[1])) + 1)

    result = fit(Y, start=bh.HMM(P, A, Misled([1, 5], 1)), initial=P, transition=A)
    assert (result.converged, result.reason) == (False, "objective fell")
    assert result.log_likelihood == pytest.approx(result.hmm.log_likelihood(Y))


@pytest.mark.parametrize(
    ("y", "family"),
    [
        (np.column_stack([Y, Y[::-1], Y + Y[::-1]]), bh.MvNormal()),
        (Y + 1e9, bh.Normal(bh.Regression(lags=2))),
        (np.round(1e8 + 1e4 * Y), bh.Poisson()),
    ],
    ids=["collinear", "offset", "large counts"],
)
def test_rounding_is_not_a_fall(y, family):
    for seed in range(3):
        with warnings.catch_warnings(action="ignore", category=bh.FitWarning):
            result = fit(y, family, 2, random_seed=seed)
        assert result.converged
        assert result.log_likelihood == pytest.approx(result.hmm.log_likelihood(y))


def test_an_estimate_that_is_returned_is_refused():
    class Returning(bh.Normal):
        def estimate(self, y, weights, update):
            return {"mu": y @ weights / weights.sum(0)}

    with pytest.raises(TypeError, match="must pass each to update"):
        fit(Y, Returning(), 2)


def test_start_keeps_a_shared_covariance(tmp_path):
    y = np.column_stack([Y, Y[::-1]])
    first = fit(y, bh.MvNormal(covariance="shared"), 2)
    first.hmm.save(tmp_path / "model.json")
    again = fit(y, start=bh.load(tmp_path / "model.json"))
    assert again.n_parameters == first.n_parameters
    assert again.log_likelihood == pytest.approx(first.log_likelihood)
    assert fit(y, bh.MvNormal(), start=first.hmm).n_parameters == first.n_parameters + 3


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_rate_that_collapses_onto_zeros_is_reported(unit):
    y = np.where(Z, abs(Y), 0) * unit
    with pytest.warns(bh.FitWarning, match="state 0 has collapsed"):
        fit(y, start=bh.HMM(P, A, bh.Exponential([10 / unit, 0.2 / unit])))


def test_big_endian_symbols():
    swapped = (SYMBOLS + 5).astype(">i4")
    result = fit(swapped, bh.Categorical(), 2)
    assert result.hmm.log_likelihood(swapped) == result.hmm.log_likelihood(SYMBOLS + 5)


def test_iteration_cap():
    result = fit(Y, bh.Normal(), 2, max_iterations=1)
    assert (result.converged, result.reason, result.n_iterations) == (False, "iteration limit", 1)


def test_every_seed_escapes_local_optima():
    results = [fit(Y3, bh.Normal(), 3, random_seed=seed) for seed in range(20)]
    assert_allclose([x.log_likelihood for x in results], -478.9, atol=0.05)
    assert all((np.diff(x.hmm.emission.mu) > 0).all() for x in results)
    restarts = results[0].restarts
    assert restarts["log_likelihood"][0] == results[0].log_likelihood
    assert restarts["log_likelihood"].round(2).nunique() > 1


def test_the_seed_decides_the_fit():
    first, second = (fit(Y3, bh.Normal(), 3, random_seed=5) for _ in range(2))
    assert_array_equal(first.history, second.history)
    assert first.restarts.equals(second.restarts)


def test_symmetric_start_is_reported():
    start = uniform_start(bh.Categorical(np.full((2, 3), 1 / 3)), 2)
    with pytest.warns(bh.FitWarning, match="states 0, 1 are identical"):
        fit(([0] * 20 + [2] * 20 + [1]) * 3, start=start)


def test_left_to_right_structure_is_kept_and_counted():
    y = np.concatenate([SYMBOLS[:60] // 2 + 1, SYMBOLS[60:]])
    result = fit(y, bh.Categorical(), initial=[1, 0], transition=[[nan, nan], [0, 1]])
    assert_array_equal([result.hmm.initial, result.hmm.transition[1]], [[1, 0], [0, 1]])
    assert result.n_parameters == 5
    assert result.aic == pytest.approx(10 - 2 * result.log_likelihood)
    assert result.bic == pytest.approx(5 * np.log(300) - 2 * result.log_likelihood)


def test_left_to_right_with_very_uneven_stretches():
    path = np.repeat([0, 1, 2], [12, 15, 600])
    y = np.array([0, 4, 0.5])[path] + np.random.default_rng(0).normal(size=len(path))
    chain = {"initial": [1, 0, 0], "transition": [[nan, nan, 0], [0, nan, nan], [0, 0, 1]]}
    best = fit(y, start=bh.supervised(y, path, bh.Normal(), **chain)).log_likelihood
    for seed in range(3):
        assert fit(y, bh.Normal(), random_seed=seed, **chain).log_likelihood > best - 1e-3


@pytest.mark.parametrize(
    ("family", "options", "count"),
    [
        (bh.Normal(), {}, 7),
        (bh.Normal(sigma=bh.Shared()), {"initial": "stationary"}, 5),
        (bh.Normal([0, nan], 1), {"transition": [[0.9, nan], [nan, nan]]}, 3),
        (bh.Normal([0, 4], 1), {"initial": P, "transition": A}, 0),
        (bh.Mixture(bh.Normal(), 2), {}, 13),
    ],
)
def test_only_free_parameters_and_observed_steps_are_counted(family, options, count):
    result = fit([*Y, nan], family, 2, n_starts=1, **options)
    assert (result.n_parameters, result.n_observations) == (count, 200)


def test_one_fixed_entry_in_a_row():
    hmm = fit(SYMBOLS, bh.Categorical([[0.6, nan, nan], B[1]]), initial=P, transition=A).hmm
    assert (hmm.emission.p[0, 0], *hmm.emission.p[1]) == (0.6, *B[1])

    def objective(x):
        family = bh.Categorical([[0.6, x[0], 0.4 - x[0]], B[1]])
        return bh.HMM(P, A, family).log_likelihood(SYMBOLS)

    assert_maximum(objective, hmm.emission.p[0, 1:2])


def test_known_values_decide_the_order_of_states():
    assert_allclose(fit(Y, bh.Normal([4, nan])).hmm.emission.mu, [4, 0], atol=0.05)
    prior = pm.Normal.dist([4, 0], 0.5)
    assert_allclose(fit(Y, bh.Normal(prior)).hmm.emission.mu, [4, 0], atol=0.05)


def test_shared_mean_and_shared_spread():
    def objective(mu, sigma):
        return bh.HMM(P, A, bh.Normal(mu, sigma)).log_likelihood(y)

    y = Y
    found = fit(y, bh.Normal(sigma=bh.Shared()), initial=P, transition=A).hmm.emission
    assert found.sigma[0] == found.sigma[1]
    assert_maximum(lambda x: objective(x[:2], x[2]), [*found.mu, found.sigma[0]])
    y = 1 + (Y - 4 * Z) * (1 + 4 * Z)
    found = fit(y, bh.Normal(bh.Shared()), initial=P, transition=A).hmm.emission
    assert found.mu[0] == found.mu[1]
    assert_maximum(lambda x: objective(x[0], x[1:]), [found.mu[0], *found.sigma])


def test_regimes_that_differ_only_in_spread():
    y = (Y - 4 * Z) * (1 + 4 * Z)
    found = [fit(y, bh.Normal(0), 2, random_seed=seed).hmm.emission.sigma for seed in range(4)]
    assert_allclose(found, [found[0]] * 4, rtol=1e-4)
    assert_allclose(np.sort(found[0]), [1, 5], rtol=0.15)


@pytest.mark.parametrize(
    ("name", "prior", "law"),
    [
        ("mu", pm.Normal.dist(1, 0.3), stats.norm(1, 0.3)),
        ("mu", pm.Uniform.dist(0.5, 3.5), stats.uniform(0.5, 3)),
        ("mu", pm.HalfNormal.dist(2), stats.halfnorm(0, 2)),
        ("mu", pm.TruncatedNormal.dist(0, 2, upper=3), stats.truncnorm(-np.inf, 1.5, 0, 2)),
        ("mu", pm.Truncated.dist(pm.Laplace.dist(0, 1), 1, 3), stats.truncexpon(2, 1)),
        ("sigma", pm.Gamma.dist(50, 25), stats.gamma(50, scale=1 / 25)),
        ("sigma", pm.Weibull.dist(9, 2), stats.weibull_min(9, scale=2)),
        ("sigma", pm.Uniform.dist(1.5, 3), stats.uniform(1.5, 1.5)),
        ("sigma", pm.Pareto.dist(2, 1.2), stats.pareto(2, scale=1.2)),
    ],
)
def test_a_prior_gives_the_posterior_mode(name, prior, law):
    def family(x):
        return bh.Normal(**{"mu": [0, 4], "sigma": 1, name: x})

    def objective(x):
        if not np.isfinite(log_prior := law.logpdf(x).sum()):
            return -1e9
        return bh.HMM(P, A, family(x)).log_likelihood(Y) + log_prior

    result = fit(Y, family(prior), initial=P, transition=A, n_starts=2)
    found = getattr(result.hmm.emission, name)
    assert result.history[-1] == pytest.approx(objective(found))
    assert_maximum(objective, found)


def test_stationary_start_is_part_of_the_objective():
    hmm = fit(Y[20:60], GAUSS.emission, initial="stationary").hmm
    assert_allclose(hmm.initial @ hmm.transition, hmm.initial)
    assert_maximum(
        lambda x: bh.HMM("stationary", rows(x.clip(0.01, 1)), hmm.emission).log_likelihood(
            Y[20:60]
        ),
        hmm.transition.diagonal(),
    )


def test_sticky_adds_self_transitions():
    counts = pd.crosstab(Z[:-1], Z[1:]).to_numpy() + 30 * np.eye(2)
    hmm = fit(Y, bh.Normal(), 2, sticky=30, known_states=Z).hmm
    assert_allclose(hmm.transition, counts / counts.sum(1, keepdims=True), atol=1e-7)


def test_sparse_prior_gives_valid_rows():
    result = fit(Y3, bh.Normal(), transition=pm.Dirichlet.dist(np.full(3, 0.05)))
    assert result.hmm.transition.min() == 0
    assert np.isfinite(result.history).all()
    assert result.converged


def test_a_few_labels_name_the_states():
    known = np.full(200, None)
    known[[3, 30]] = "quiet", "loud"
    hmm = fit(Y, bh.Normal(), states=["loud", "quiet"], known_states=known).hmm
    assert_allclose(hmm.emission.mu, [4, 0], atol=0.05)


def test_start_keeps_its_order_names_and_zeros():
    start = bh.HMM([0, 1], [[1, 0], [0.5, 0.5]], bh.Normal([3, 1], 2), states=["high", "low"])
    hmm = fit(Y[:50], start=start).hmm
    assert (hmm.states, hmm.transition[0, 1]) == (start.states, 0)
    assert_allclose(hmm.emission.mu, [Y[25:50].mean(), Y[:25].mean()], atol=0.01)
    assert_array_equal(fit(Y[:50], bh.Normal(sigma=2), start=start).hmm.emission.sigma, 2)


def test_impossible_start_names_the_step():
    start = bh.HMM(P, A, bh.Categorical([[0.5, 0.5, 0], [0.2, 0.8, 0]]))
    with pytest.raises(bh.ImpossibleData, match="sequence 1, step 1"):
        fit([[0, 1], [1, 2]], start=start)
    with pytest.raises(bh.ImpossibleData, match="known states.*step 1"):
        fit(Y[:2], bh.Normal(), transition=np.eye(2), known_states=[0, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_states": None}, "Give n_states"),
        ({"n_states": 0}, "number of states is 0"),
        ({"y": [nan, nan]}, "Every observation is missing"),
        ({"n_starts": 0}, "n_starts"),
        ({"max_iterations": 1e3}, "max_iterations"),
        ({"sticky": -1}, "sticky"),
        ({"start": GAUSS, "n_starts": 3}, "not both"),
        ({"start": CAT}, "start has Categorical"),
        ({"transition": [[0.7, 0.7], [nan, nan]]}, "Row 0 of transition sums to 1.4"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        bh.baum_welch(**{"y": Y, "emission": bh.Normal(), "n_states": 2} | options)


@pytest.mark.parametrize("shown", [True, False])
def test_progress_bar_can_be_switched_off(shown, monkeypatch, capsys):
    monkeypatch.setattr(search, "_QUIET_SECONDS", -1)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    fit(Y, bh.Normal(), 2, progressbar=shown)
    assert ("Baum-Welch" in capsys.readouterr().err) == shown


def test_supervised_counts():
    hmm = bh.supervised([Y[:100], Y[100:]], [Z[:100], Z[100:]], bh.Normal(), pseudocount=1)
    assert_allclose(hmm.initial, [3 / 4, 1 / 4])
    assert_allclose(hmm.transition, [[97 / 102, 5 / 102], [3 / 100, 97 / 100]])
    assert_allclose(hmm.emission.mu, [Y[Z == 0].mean(), Y[Z == 1].mean()])
    assert_allclose(hmm.emission.sigma, [Y[Z == 0].std(), Y[Z == 1].std()])


def test_supervised_numerical_step_matches_scipy():
    y = np.exp(Y / 2)
    family = bh.supervised(y, Z, bh.Weibull()).emission
    expected = [stats.weibull_min.fit(y[state == Z], floc=0)[::2] for state in range(2)]
    assert_allclose(np.column_stack([family.alpha, family.beta]), expected, rtol=1e-4)


def test_supervised_needs_every_label():
    with pytest.raises(ValueError, match="step 1 is missing.*known_states"):
        bh.supervised(Y[:3], [0, None, 1], bh.Normal())


def test_pos_tagging(reference):
    frame, models = real_case(reference, "pos_tagging", keep_default_na=False)
    model = models["supervised"]
    train, test = (frame[frame["split"] == split] for split in ("train", "test"))
    family = bh.Categorical(symbols=model["n_symbols"])
    hmm = bh.supervised(
        train["symbol"], train["tag"], family, pseudocount=0.1, groups=train["sentence"]
    )
    assert list(hmm.states) == model["tags"]
    found = hmm.log_likelihood(test["symbol"], groups=test["sentence"])
    assert found == pytest.approx(model["test_loglik"], abs=1e-6)
    tags, _ = hmm.viterbi(test["symbol"], groups=test["sentence"])
    assert (tags == test["tag"]).sum() == model["test_viterbi_correct"]
