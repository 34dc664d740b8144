"""Hand-written models under each sampler, against posteriors that Stan computed."""

import json
import subprocess
import sys

import arviz as az
import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.distributions.transforms import Ordered

import bayes_hmm as bh

STICKY = np.array([[4.0, 2.0], [2.0, 4.0]])
pytestmark = pytest.mark.slow


def ordered(name, means, *, positive):
    return pm.Normal(name, means, 1, default_transform=Ordered(positive=positive))


def hmm_example(data):
    mu = ordered("mu", [3, 10], positive=True)
    transition = pm.Dirichlet("A", np.ones((2, 2)))
    bh.HiddenMarkov("y", [0.5, 0.5], transition, pm.Normal.dist(mu, 1), observed=data["y"])
    return {"mu": [3.0, 10.0]}


def bball_drive_event_0(data):
    rates = pt.stack([ordered(name, [0, 3], positive=True) for name in ("phi", "lambda")], axis=1)
    pair = pm.CustomDist.dist(
        rates,
        logp=lambda value, rates: pm.logp(pm.Exponential.dist(rates), value).sum(-1),
        signature="(d)->(d)",
    )
    bh.HiddenMarkov("y", [0.5, 0.5], pm.Dirichlet("A", STICKY), pair, observed=data)
    return {"phi": [2.0, 6.0], "lambda": [0.03, 0.08]}


def bball_drive_event_1(data):
    means = pt.stack([ordered(name, [0, 3], positive=False) for name in ("phi", "lambda")], axis=1)
    pair = pm.MvNormal.dist(means, 0.1**2 * np.eye(2))
    bh.HiddenMarkov("y", [0.5, 0.5], pm.Dirichlet("A", STICKY), pair, observed=data)
    return {"phi": [-2.0, -1.0], "lambda": [2.5, 3.5]}


def test_a_compiled_density_stays_native_in_a_new_process():
    """Numba warns if it has to call an op through Python."""
    emission = pm.Normal.dist(mu := pt.vector(shape=(2,)))
    chain = bh.HiddenMarkov.dist([0.5, 0.5], STICKY / 6, emission, steps=3)
    function = pm.compile([mu], pm.logp(chain, np.arange(3.0)))
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)([0.0, 2.0]))"
    command = [sys.executable, "-W", "error:Numba will use object mode", "-c", script]
    run = subprocess.run(
        command, input=cloudpickle.dumps(function), capture_output=True, check=True
    )
    assert float(run.stdout) == pytest.approx(function([0.0, 2.0]))


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (hmm_example, {"nuts_sampler": "nutpie"}),
        (hmm_example, {"nuts_sampler": "pymc", "cores": 2, "mp_ctx": "spawn"}),
        (hmm_example, {"nuts_sampler": "numpyro"}),
        (bball_drive_event_0, {"nuts_sampler": "nutpie"}),
        (bball_drive_event_1, {"nuts_sampler": "nutpie"}),
    ],
    ids=["nutpie", "pymc in processes", "numpyro", "bball_drive_event_0", "bball_drive_event_1"],
)
def test_reference_posterior(reference, case, options):
    folder = reference / case.__name__
    with pm.Model():
        start = case(pd.read_csv(folder / "data.csv"))
        idata = pm.sample(
            1000,
            tune=500,
            chains=2,
            initvals={name: np.array(x) for name, x in start.items()},
            random_seed=1,
            quiet=True,
            compute_convergence_checks=False,
            **options,
        )
    found = az.summary(idata, round_to="none").rename(lambda name: name.replace(" ", ""))
    expected = pd.DataFrame(json.loads((folder / "expected.json").read_text())["posterior"]).T
    found = found.loc[expected.index]
    assert found["ess_bulk"].min() > 400
    error = np.hypot(found["mcse_mean"], expected["mcse_mean"])
    assert (abs(found["mean"] - expected["mean"]) < 4 * error).all()
    # The reference has 10,000 draws, so its own error is at most half of ours.
    assert (abs(found["sd"] - expected["sd"]) < 4 * np.hypot(1, 0.5) * found["mcse_sd"]).all()
