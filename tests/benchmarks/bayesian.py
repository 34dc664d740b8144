"""Bayesian fitting beside Stan, NumPyro with dynamax, and pymc-extras.

Stan needs CMDSTAN to be set. pymc-extras pins an older PyMC, so PYMC_EXTRAS_PYTHON names the
interpreter of an environment that has it and nutpie.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pymc as pm
from arviz_stats.base import array_stats

import bayes_hmm as bh
from bayes_hmm.bayes.density import Target
from bayes_hmm.parameters.space import Space
from bayes_hmm.training.baum_welch import training_data
from tests.benchmarks import cases
from tests.benchmarks.timing import header, installed, row, seconds

SCRIPTS = Path(__file__).with_name("scripts")


def interpreters():
    found = {"bayes_hmm": sys.executable}
    if installed("dynamax") and installed("numpyro"):
        found["numpyro"] = sys.executable
    if installed("cmdstanpy") and os.environ.get("CMDSTAN"):
        found["stan"] = sys.executable
    if python := os.environ.get("PYMC_EXTRAS_PYTHON"):
        found["pymc_extras"] = python
    for name in {"stan", "pymc_extras"} - set(found):
        print(f"{name} is not set up: skipped\n")
    return found


def script(python, *arguments, cache=None):
    """Return the wall time and the last line of output."""
    flags = {} if cache is None else {"PYTENSOR_FLAGS": f"base_compiledir={cache}"}
    began = perf_counter()
    done = subprocess.run(
        [python, *map(str, arguments)], env=os.environ | flags, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return perf_counter() - began, done.stdout.splitlines()[-1]


def saved(folder, k, n_steps):
    np.save(path := Path(folder, "y.npy"), cases.make("Normal", k, n_steps).y)
    return path


def sampling():
    """Least bulk ESS per second of the second fit in a process, when everything is compiled."""
    libraries = interpreters()
    header("K", "T", "Library", "seconds", "least ESS", "ESS/s", "ours over theirs")
    with TemporaryDirectory() as folder:
        for k, n_steps in [(3, 2000), (2, 5000), (5, 2000), (4, 10_000)]:
            path, rates, means = saved(folder, k, n_steps), {}, {}
            for name, python in libraries.items():
                if name in ("stan", "pymc_extras") and k != 3:
                    continue  # They take long, and are far behind NumPyro.
                repeats = 2 if name in ("bayes_hmm", "numpyro") else 1  # The others compile first.
                way = name.replace("numpyro", "numpyro_by_chain")
                took = json.loads(script(python, SCRIPTS / "fit.py", way, path, k, repeats)[1])[-1]
                draws = np.load(path.with_name("draws.npz"))
                ess = min(array_stats.ess(x, 0, 1).min() for x in draws.values())
                rates[name], means[name] = ess / took, draws["mu"].mean((0, 1))
                error = abs(np.sort(means[name]) - means["bayes_hmm"]) / draws["mu"].std((0, 1))
                assert error.max() < 0.3, f"{name} found another posterior"
                row(
                    k,
                    n_steps,
                    name,
                    took,
                    round(ess),
                    round(rates[name]),
                    rates["bayes_hmm"] / rates[name],
                )


def scripts():
    """Whole scripts, T = 2,000 and K = 3: first with nothing compiled, then with a warm cache."""
    libraries = interpreters()
    header("Script", "empty cache, s", "warm cache, s")
    with TemporaryDirectory() as folder:
        path = saved(folder, 3, 2000)
        for name, python in libraries.items():
            run = [python, SCRIPTS / "fit.py", name, path, 3, 1]
            cold, *warm = (
                script(*run, cache=f"{folder}/{name}")[0]
                for _ in range(3 if name == "bayes_hmm" else 2)
            )
            row(f"fit, {name}", cold, min(warm))
        answers = set()
        for name in ["bayes_hmm", *["hmmlearn"] * installed("hmmlearn")]:
            runs = [
                script(sys.executable, SCRIPTS / "decode.py", name, cache=f"{folder}/decode")
                for _ in range(4)
            ]
            answers |= {answer for _, answer in runs}
            row(f"decode, {name}", runs[0][0], min(took for took, _ in runs[1:]))
        assert len(answers) == 1


def hand_written(y, k):
    """Compiled by PyTensor, with the number of states given only by `dims`."""
    with pm.Model(coords={"state": range(k), "next_state": range(k)}) as model:
        initial = pm.Dirichlet("initial", np.ones(k), dims="state")
        transition = pm.Dirichlet("transition", np.ones(k), dims=("state", "next_state"))
        mu = pm.Normal("mu", 2.0 * np.arange(k), 5, dims="state")
        sigma = pm.LogNormal("sigma", 0, 1.5, dims="state")
        bh.HiddenMarkov("y", initial, transition, pm.Normal.dist(mu, sigma), observed=y)
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    point = np.concatenate([x.ravel() for x in model.initial_point().values()])
    function(point)  # The first call compiles.
    return lambda: function(point)


def stan_gradient(model, case):
    """Seconds per leapfrog step, as Stan itself reports the time of a short run."""
    hmm = case.hmm
    start = {
        "initial": hmm.initial,
        "rows": hmm.transition,
        "mu": hmm.emission.mu,
        "sigma": hmm.emission.sigma,
    }
    data = {"T": len(case.y), "K": hmm.n_states, "y": case.y}
    options = {
        "iter_warmup": 0,
        "iter_sampling": 60,
        "adapt_engaged": False,
        "step_size": 1e-4,
        "max_treedepth": 5,
    }
    run = model.sample(data, chains=1, inits=start, show_progress=False, seed=1, **options)
    report = Path(run.csv_files[0]).read_text()
    took = float(re.search(r"([\d.]+) seconds \(Sampling\)", report)[1])
    return took / (run.method_variables()["n_leapfrog__"] + 1).sum()


def gradient():
    """A model's log density and gradient, T = 2,000."""
    with TemporaryDirectory() as folder:
        stan = None
        if "stan" in interpreters():
            from cmdstanpy import CmdStanModel, disable_logging

            disable_logging()
            stan = CmdStanModel(
                stan_file=shutil.copy(SCRIPTS / "normal.stan", folder), stanc_options={"O1": True}
            )
        header("K", "Stan, µs", "bh.fit, µs", "ratio", "HiddenMarkov, µs", "ratio")
        for k in (2, 3, 5, 8, 16):
            case = cases.make("Normal", k, 2000)
            dataset = training_data(case.y, bh.Normal(), None, None, {}, n_states=k)
            target = Target(dataset, Space(dataset.structure.learned, case.hmm._values))
            target(zero := np.zeros(target.space.size))
            theirs = stan_gradient(stan, case) if stan else np.nan
            own, written = (
                seconds(lambda target=target, zero=zero: target(zero)),
                seconds(hand_written(case.y, k)),
            )
            row(k, f"{theirs * 1e6:.0f}", own * 1e6, theirs / own, written * 1e6, theirs / written)
