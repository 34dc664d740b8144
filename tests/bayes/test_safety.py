"""A posterior stays right whatever is done around it, and no run of the sampler is wasted."""

import sys

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import bayes_hmm as bh
from bayes_hmm.bayes import checks, nuts
from tests.bayes.helpers import STATES, Y, each_draw, flat, quick_fit


@pytest.fixture(scope="module")
def posterior():
    return quick_fit(1000 + 100 * Y, bh.Normal(sigma=bh.Shared()), 2, draws=300)


def test_editing_the_data_afterwards_changes_nothing(tmp_path):
    y, labels = Y.copy(), np.where(np.arange(200) % 20, np.nan, STATES)
    posterior = quick_fit(y, bh.Normal(), 2, known_states=labels)
    before = posterior.log_likelihood()
    y[:], labels[:] = 100, 0
    posterior.save(tmp_path / "kept.nc")
    assert posterior.log_likelihood() == before
    assert bh.load(tmp_path / "kept.nc").log_likelihood() == pytest.approx(before)


@pytest.mark.filterwarnings("ignore:Estimated shape")
def test_loo_outlives_an_overwritten_group():
    expected, posterior = (quick_fit(Y, bh.Normal(), 2) for _ in range(2))
    whole = xr.DataArray(np.zeros((2, 100)), dims=["chain", "draw"])
    posterior.idata["log_likelihood"] = xr.Dataset({"y": whole})
    assert posterior.loo().elpd == expected.loo().elpd


def test_the_summary_shows_enough_digits(posterior):
    table = posterior.summary(var_names="mu")
    for name, row in table.iterrows():
        line = next(x for x in str(table).splitlines() if x.startswith(name))
        shown = np.array(line.split()[1:5], float)
        assert_allclose(shown, row.iloc[:4], atol=0.05 * row["sd"])


def test_sensitivity_scales_the_joint_likelihood(posterior):
    joint = [
        bh.HMM(x["initial"], x["transition"], bh.Normal(x["mu"], x["sigma"])).log_likelihood(
            1000 + 100 * Y
        )
        for x in each_draw(posterior)
    ]
    group = posterior.idata.posterior.to_dataset()
    terms = xr.Dataset({"y": (("chain", "draw"), np.reshape(joint, (2, -1)))})
    tree = xr.DataTree.from_dict({"posterior": group, "log_likelihood": terms})
    expected = az.psense(tree, var_names="mu", group="likelihood")["mu"]
    found = posterior.sensitivity(var_names="mu", round_to=9)
    assert_allclose(found["likelihood"], expected, atol=1e-8)
    assert (found["prior"] < 0.05).all()
    firm = quick_fit(Y, bh.Normal(pm.Normal.dist(2, 0.2)), 2, draws=300)
    assert (firm.sensitivity(var_names="mu")["prior"] > 0.05).all()


def test_arviz_cannot_take_the_steps_for_independent(posterior):
    for call in (lambda x: az.psense(x, group="likelihood"), az.loo_pit, az.loo_metrics):
        with pytest.raises(ValueError, match="sensitivity.*pseudo_residuals"):
            call(posterior.idata)
    assert np.isfinite(az.loo(posterior.idata).elpd)


def test_states_can_be_reordered_and_renamed(posterior, tmp_path):
    moved = posterior.renamed(["low", "high"]).reordered(["high", "low"])
    assert moved.idata.posterior["state"].to_numpy().tolist() == ["high", "low"]
    assert_array_equal(flat(moved)["transition"], flat(posterior)["transition"][:, ::-1, ::-1])
    moved.save(tmp_path / "moved.nc")
    for other in (moved, bh.load(tmp_path / "moved.nc").reordered(["high", "low"])):
        assert_allclose(other.smooth()[:, ::-1], posterior.smooth())
        assert other.modes[0][1].states == ("high", "low")


def test_states_of_one_mean_go_by_spread():
    y = np.random.default_rng(0).normal(size=200) * (1 + 4 * STATES)
    for sign in (1, -1):
        assert_allclose(
            flat(quick_fit(sign * y, bh.Normal(0), 2))["sigma"].mean(0), [1, 5], rtol=0.2
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"var_names": ["mu"]}, "var_names="),
        ({"return_inferencedata": False}, "return_inferencedata"),
        ({"tune": -1}, "tune"),
        ({"draws": 10.5}, "draws"),
        ({"draws": 10**9}, "limit"),
        ({"chains": "4"}, "chains"),
        ({"nuts": {"target_accept": 2}}, "target_accept"),
        ({"n_components": 2}, "n_states="),
    ],
)
def test_settings_are_refused_before_any_work(options, message, monkeypatch):
    monkeypatch.delattr("bayes_hmm.training.steps.Engine")
    with pytest.raises((TypeError, ValueError), match=message):
        bh.fit(Y, bh.Normal(), 2, **options)


@pytest.mark.parametrize(
    "options", [{"by": "row"}, {"by": "sequence"}, {"n_states": [2, 5000]}, {"draws": 10**6}]
)
def test_compare_refuses_before_its_first_fit(options, monkeypatch):
    monkeypatch.delattr(nuts, "sample")
    with pytest.raises(ValueError, match="by is|at least two|4,096|limit"):
        bh.compare(Y, bh.Normal(), **options)


@pytest.mark.parametrize("options", [{"tune": 0}, {"nuts_sampler_kwargs": {"max_treedepth": 2}}])
def test_pymcs_other_spellings_work(options):
    stats = quick_fit(Y, bh.Normal(), 2, target_accept=0.8, **options).idata.sample_stats
    assert stats.sizes["draw"] == 100
    assert "tune" in options or stats["depth"].max() <= 2


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"nuts_sampler": "nutpie"}, marks=pytest.mark.slow)]
)
def test_ctrl_c_is_an_interrupt(options, monkeypatch):
    def interrupted(self, **_):
        raise KeyboardInterrupt

    background = sys.modules[nutpie.sample.__module__]._BackgroundSampler
    monkeypatch.setattr(background, "wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quick_fit(Y, bh.Normal(), 2, draws=20_000, **options)


def test_a_second_run_says_why(monkeypatch, caplog):
    monkeypatch.setattr(checks, "divergences", lambda idata: 1)
    quick_fit(Y, bh.Normal(), 2)
    assert "1 divergence(s), so it is starting again" in caplog.text


@pytest.mark.parametrize("inside", ["alone", "Mixture", "Independent"])
def test_replicates_keep_each_rows_total(inside):
    totals = np.tile([0, 0, 4, 9, 12], 8)
    y, family = np.random.default_rng(0).multinomial(totals, [0.2, 0.3, 0.5]), bh.Multinomial()
    family = {"Mixture": bh.Mixture(family, 2), "Independent": bh.Independent(a=family)}.get(
        inside, family
    )
    posterior = quick_fit(y, family, 1, draws=10, tune=20, target_accept=0.8)
    assert (posterior.idata.posterior_predictive["y"].sum("column") == totals).all()
    assert posterior.forecast().mean.sum() > 3
