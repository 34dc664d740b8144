"""ArviZ on `Posterior.idata`, and choosing the number of states."""

import arviz as az
import joblib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import bayes_hmm as bh
from tests.bayes.helpers import Y, each_draw, quick_fit

DAYS = pd.date_range("2020-01-01", periods=200)
SERIES = pd.Series(Y, DAYS).mask(DAYS.day == 7)
QUICK = {"draws": 300, "chains": 2, "n_starts": 4, "random_seed": 1}


@pytest.fixture(scope="module")
def posterior():
    return quick_fit(SERIES, bh.Normal(), states=["calm", "storm"], groups=DAYS.month, draws=500)


@pytest.mark.slow
def test_labels(posterior):
    idata = posterior.idata
    assert {"transition[calm, storm]", "mu[storm]", "initial[calm]"} < set(az.summary(idata).index)
    assert idata.observed_data["y"].to_series().equals(SERIES)
    assert idata.posterior_predictive["y"].indexes["time"].equals(DAYS)
    assert idata.log_likelihood["y"].indexes["time"].equals(SERIES.dropna().index)
    assert list(posterior.smooth().columns) == ["calm", "storm"]
    assert not any("time" in x.dims for x in idata.posterior.values())


def test_symbol_labels():
    text = "".join(np.where(Y > 2, "G", np.where(Y > 0, "C", "A")))
    posterior = quick_fit(text, bh.Categorical(), states=["one", "two"])
    assert "p[two, G]" in az.summary(posterior.idata).index
    assert az.loo(posterior.idata).n_data_points == 200


@pytest.mark.parametrize("plot", [az.plot_trace, az.plot_rank, az.plot_forest, az.plot_ppc_dist])
def test_plots(posterior, plot):
    plt.switch_backend("agg")
    figure = plot(posterior.idata, backend="matplotlib").viz["figure"].item()
    texts = " ".join(x.get_text() for x in figure.findobj(plt.Text))
    plt.close(figure)
    assert any(ax.lines or ax.collections for ax in figure.axes)
    assert ("y" if plot is az.plot_ppc_dist else "storm") in texts


def test_loo_and_compare(posterior):
    loo = az.loo(posterior.idata, pointwise=True)
    assert_allclose(loo.elpd_i, posterior.loo().elpd_i)
    # With this many steps, plain importance sampling is close to the smoothed kind.
    plain = -logsumexp(-posterior.idata.log_likelihood["y"].to_numpy(), (0, 1), 1 / 1000)
    assert_allclose(loo.elpd, plain.sum(), atol=0.2)
    single = quick_fit(SERIES, bh.Normal(), 1, draws=500)
    assert list(az.compare({"one": single.idata, "two": posterior.idata}).index) == ["two", "one"]


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_leaving_out_sequences(posterior):
    hmms = [
        bh.HMM(x["initial"], x["transition"], bh.Normal(x["mu"], x["sigma"]))
        for x in each_draw(posterior)
    ]
    terms = [x.log_likelihood(SERIES, groups=DAYS.month, per_sequence=True) for x in hmms]
    idata = posterior.idata.copy()
    by_sequence = {"log_likelihood": {"y": np.reshape(terms, (2, 500, 7))}}
    idata["log_likelihood"] = az.from_dict(by_sequence)["log_likelihood"]
    loo = posterior.loo(by="sequence")
    assert_allclose(loo.elpd_i, az.loo(idata, pointwise=True).elpd_i)
    assert list(loo.elpd_i["sequence"]) == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.filterwarnings("ignore::bayes_hmm.FitWarning")
@pytest.mark.parametrize("k", [1, 2, 3])
@pytest.mark.slow
def test_compare_picks_the_true_number_of_states(k):
    transition = 0.85 * np.eye(k) + 0.15 / k
    hmm = bh.HMM("stationary", transition, bh.Normal(3 * np.arange(k), 1))
    table = bh.compare(hmm.sample(300, random_seed=k)[0], bh.Normal(), range(1, 5), **QUICK)
    assert list(table.index[table["chosen"]]) == [k]
    assert sorted(table.index) == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore::bayes_hmm.FitWarning")
@pytest.mark.slow
def test_compare_gives_the_same_table_on_a_dask_cluster():
    from dask.distributed import Client

    expected = bh.compare(Y, bh.Normal(), [1, 2], **QUICK)
    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with Client(n_workers=1, threads_per_worker=2, **local), joblib.parallel_config("dask"):
        pd.testing.assert_frame_equal(bh.compare(Y, bh.Normal(), [1, 2], **QUICK), expected)


def test_compare_needs_a_range():
    with pytest.raises(ValueError, match="at least two"):
        bh.compare(Y, bh.Normal(), 3)
