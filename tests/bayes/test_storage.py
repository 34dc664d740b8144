"""Saving a posterior, and reading it with ArviZ or in another process."""

import pickle
import subprocess
import sys
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import bayes_hmm as bh
from tests.bayes.helpers import STATES, Y, each_draw, quick_fit
from tests.families import Laplace

FIRST_FORMAT = Path(__file__).parents[1] / "data" / "format-1.nc"
SERIES = pd.Series(Y, pd.date_range("2020-01-01", periods=200, tz="Europe/Oslo"))
ELSEWHERE = """
import pickle, sys
import bayes_hmm as bh
posterior = bh.load(sys.argv[1])
results = posterior.viterbi([0.0, 4.0])[0], posterior.forecast(steps=3, random_seed=1).draws
sys.stdout.buffer.write(pickle.dumps(results))
"""


@pytest.fixture(scope="module")
def posterior():
    return quick_fit(SERIES, bh.Normal(), states=["calm", "storm"], draws=50)


@pytest.fixture
def saved(posterior, tmp_path):
    posterior.save(tmp_path / "posterior.nc")
    return tmp_path / "posterior.nc"


def test_arviz_opens_the_file(posterior, saved):
    with az.from_netcdf(saved) as opened:
        pd.testing.assert_frame_equal(az.summary(opened), posterior.summary())


def test_a_new_process_decodes_and_forecasts(posterior, saved):
    run = subprocess.run([sys.executable, "-c", ELSEWHERE, saved], capture_output=True, check=True)
    path, draws = pickle.loads(run.stdout)
    assert list(path) == ["calm", "storm"]
    assert_array_equal(draws, posterior.forecast(steps=3, random_seed=1).draws)


def test_a_loaded_posterior_saves_again(posterior, saved):
    bh.load(saved).save(saved)
    loaded = bh.load(saved)
    pd.testing.assert_frame_equal(loaded.smooth(), posterior.smooth(), check_freq=False)
    assert loaded.diagnose() == posterior.diagnose()
    assert repr(loaded.modes) == repr(posterior.modes)
    assert loaded.idata.posterior_predictive.equals(posterior.idata.posterior_predictive)
    with pytest.raises(AttributeError, match="bh.build_model"):
        loaded.model  # noqa: B018


@pytest.mark.parametrize(
    ("y", "family", "options"),
    [
        ("".join(np.where(Y > 2, "G", "A")), bh.Categorical(), {}),
        ([Y[:50], Y[50:]], bh.Normal(sigma=bh.Shared()), {"initial": "stationary"}),
        (Y, bh.Normal(), {"groups": np.arange(200) % 2, "known_states": np.where(Y > 4, 0, None)}),
        (pd.DataFrame({"u": Y, "v": Y[::-1] ** 2}), bh.MvNormal(covariance="shared"), {}),
        (Y, Laplace(), {"transition": [[0.9, 0.1], [np.nan, np.nan]]}),
    ],
    ids=["symbols", "shared", "interleaved", "vectors", "own family"],
)
@pytest.mark.slow
def test_round_trip(y, family, options, tmp_path):
    posterior = quick_fit(y, family, 2, draws=10, **options)
    posterior.save(tmp_path / "posterior.nc")
    loaded = bh.load(tmp_path / "posterior.nc", [Laplace])
    assert type(loaded.smooth()) is type(posterior.smooth())
    assert_allclose(np.vstack([loaded.smooth()][0]), np.vstack([posterior.smooth()][0]))
    assert_allclose(loaded.log_likelihood(y), posterior.log_likelihood(y), rtol=1e-12)
    assert_allclose(loaded.idata.log_likelihood["y"], posterior.idata.log_likelihood["y"])
    assert loaded.idata.posterior.equals(posterior.idata.posterior)
    assert repr(loaded.point_estimate()) == repr(posterior.point_estimate())


def test_the_first_format_still_loads():
    """It holds ten draws for the first 50 of `Y`, with the states calm and storm."""
    loaded = bh.load(FIRST_FORMAT)
    hmms = [
        bh.HMM(x["initial"], x["transition"], bh.Normal(x["mu"], x["sigma"]))
        for x in each_draw(loaded)
    ]
    assert_allclose(loaded.smooth(), np.mean([x.smooth(Y[:50]) for x in hmms], axis=0))
    assert_array_equal(loaded.viterbi()[0], np.array(["calm", "storm"])[STATES[:50]])


def test_a_truncated_file_is_refused(saved):
    saved.write_bytes(saved.read_bytes()[:5000])
    with pytest.raises(ValueError, match="Cannot load .*posterior.nc"):
        bh.load(saved)


def test_a_plain_arviz_file_is_refused(posterior, tmp_path):
    posterior.idata.to_netcdf(tmp_path / "plain.nc")
    with pytest.raises(ValueError, match="not written by Posterior.save"):
        bh.load(tmp_path / "plain.nc")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("data_starts", lambda x: x + 500),
        ("data_starts", lambda x: x + 0.0),
        ("data_y", lambda x: x[:100]),
        ("data_y", lambda x: x[:, None]),
        ("data_y", lambda x: x + np.inf),
        ("draws_mu", lambda x: x[:7]),
        ("draws_mu", lambda x: np.tile(x, 2)),
        ("draws_mu", lambda x: x * np.nan),
        ("draws_mu", None),
        ("draws_transition", lambda x: -x),
        ("json", lambda x: x[:-9]),
    ],
)
@pytest.mark.slow
def test_damaged_contents_are_refused(saved, name, damage):
    with xr.open_datatree(saved) as opened:
        tree = opened.load()
    group = tree["bayes_hmm"].to_dataset()
    original, group = group[name].to_numpy(), group.drop_vars(name)
    if damage:
        changed = damage(original)
        group[name] = [f"axis{axis}" for axis in range(changed.ndim)], changed
    tree["bayes_hmm"] = group
    tree.to_netcdf(saved)
    with pytest.raises(ValueError, match="damaged"):
        bh.load(saved)
