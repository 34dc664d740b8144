"""A whole fitting script for one library: ``fit.py LIBRARY DATA.npy K REPEATS``.

Each fits the same Normal model with the same priors, 2 chains of 1,000 draws. The peers are
started at the true means, which spares them the search that `bh.fit` makes. The last line of
output lists the seconds of each fit; the last draws are saved beside the data.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from time import perf_counter

import numpy as np

library, path, k, repeats = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
y, start = np.load(path), 2.0 * np.arange(k)
moves = 0.8 * np.eye(k) + 0.2 / k
NAMES = ("transition", "mu", "sigma")


def bayes_hmm():
    import bayes_hmm as bh

    def fit(seed):
        idata = bh.fit(y, bh.Normal(), k, chains=2, random_seed=seed, progressbar=False).idata
        return {name: idata.posterior[name].to_numpy() for name in NAMES}

    return fit


def stan():
    from cmdstanpy import CmdStanModel

    source = path.with_name("normal.stan")
    if not source.exists():
        shutil.copy(Path(__file__).with_name(source.name), source)
    model = CmdStanModel(stan_file=source, stanc_options={"O1": True})

    def fit(seed):
        options = {
            "chains": 2,
            "parallel_chains": 2,
            "iter_warmup": 400,
            # These take less than half the gradients of the default adaptation.
            "metric": "dense_e",
            "adapt_init_phase": 10,
            "adapt_metric_window": 15,
            "seed": seed,
            "show_progress": False,
        }
        run = model.sample(
            {"T": len(y), "K": k, "y": y},
            inits={"mu": start, "sigma": np.ones(k), "rows": moves},
            **options,
        )
        draws = {name: run.stan_variable(name.replace("transition", "rows")) for name in NAMES}
        return {name: x.reshape(2, -1, *x.shape[1:]) for name, x in draws.items()}

    return fit


def numpyro_kernel(devices):
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import NUTS, init_to_value

    numpyro.set_host_device_count(devices)
    numpyro.enable_x64()
    from dynamax.hidden_markov_model import hmm_filter

    def model():
        initial = numpyro.sample("initial", dist.Dirichlet(np.ones(k)))
        transition = numpyro.sample("transition", dist.Dirichlet(np.ones((k, k))))
        mu = numpyro.sample("mu", dist.Normal(y.mean(), 2.5 * y.std()).expand([k]))
        sigma = numpyro.sample("sigma", dist.LogNormal(np.log(y.std()), 1.5).expand([k]))
        density = dist.Normal(mu, sigma).log_prob(y[:, None])
        numpyro.factor("y", hmm_filter(initial, transition, density).marginal_loglik)

    values = {"mu": start, "sigma": np.ones(k), "transition": moves}
    return NUTS(model, init_strategy=init_to_value(values=values))


def numpyro():
    """As a script would call it. It compiles the sampler again for each fit."""
    kernel = numpyro_kernel(devices=2)
    import jax
    from numpyro.infer import MCMC

    mcmc = MCMC(kernel, num_warmup=400, num_samples=1000, num_chains=2, progress_bar=False)

    def fit(seed):
        mcmc.run(jax.random.key(seed))
        return {name: np.asarray(mcmc.get_samples(group_by_chain=True)[name]) for name in NAMES}

    return fit


def numpyro_by_chain():
    """Its best: a whole chain, compiled once. The chains take turns, and half the time counts."""
    os.environ["PJRT_NPROC"] = "1"  # XLA's threads slow a scan of 5,000 steps tenfold.
    kernel = numpyro_kernel(devices=1)
    import jax

    first = kernel.init(jax.random.key(0), 400, None, (), {})

    def step(state, _):
        state = kernel.sample(state, (), {})
        return state, kernel.postprocess_fn((), {})(state.z)

    chain = jax.jit(lambda key: jax.lax.scan(step, first._replace(rng_key=key), length=1400)[1])

    def fit(seed):
        both = [chain(key) for key in jax.random.split(jax.random.key(seed))]
        return {name: np.array([x[name][400:] for x in both]) for name in NAMES}

    return fit


def pymc_extras():
    import nutpie
    import pymc as pm
    from pymc_extras import marginalize
    from pymc_extras.distributions import DiscreteMarkovChain

    with pm.Model() as model:
        initial = pm.Categorical.dist(pm.Dirichlet("initial", np.ones(k)))
        transition = pm.Dirichlet("transition", np.ones((k, k)))
        mu = pm.Normal("mu", y.mean(), 2.5 * y.std(), shape=k)
        sigma = pm.LogNormal("sigma", np.log(y.std()), 1.5, shape=k)
        states = DiscreteMarkovChain("states", P=transition, init_dist=initial, shape=len(y))
        pm.Normal("y", mu[states], sigma[states], observed=y)
    points = {"mu": start, "sigma": np.ones(k), "transition": moves}
    compiled = nutpie.compile_pymc_model(
        marginalize(model, ["states"]), initial_points=points, jitter_rvs=set()
    )

    def fit(seed):
        posterior = nutpie.sample(compiled, chains=2, seed=seed, progress_bar=False).posterior
        return {name: posterior[name].to_numpy() for name in NAMES}

    return fit


fit, times = globals()[library](), []
for seed in range(repeats):
    began = perf_counter()
    draws = fit(seed + 1)
    times.append((perf_counter() - began) / (2 if library == "numpyro_by_chain" else 1))
np.savez(path.with_name("draws.npz"), **draws)
print(json.dumps(times))
