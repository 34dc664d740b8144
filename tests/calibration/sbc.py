"""Simulation-based calibration of `bh.fit` (Talts et al., 2018).

    uv run tests/calibration/sbc.py [model ...]

Parameters are drawn from the priors with NumPy, data from them, and the posterior from the data.
If it is right, the rank of each true quantity among the draws is uniform. The priors treat the
states alike, so the quantities are ones that do not depend on the states' labels.
"""

import argparse
import sys

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import bayes_hmm as bh

N_STEPS, DRAWS, KEPT, BINS = 25, 500, 99, 10
LEVEL = 0.01  # For the whole table, shared among its rows.
STICKY = np.array([[4.0, 2.0], [2.0, 4.0]])


class Categorical:
    family = bh.Categorical(pm.Dirichlet.dist(np.ones(3)), symbols=3)
    key = "p"

    def prior(self, rng):
        return {"p": rng.dirichlet(np.ones(3), 2)}

    def observe(self, rng, states, p):
        return np.array([rng.choice(3, p=p[state]) for state in states])

    def density(self, y, p):
        return p[..., y]


class Normal:
    family = bh.Normal(pm.Normal.dist(0, 3), pm.LogNormal.dist(0, 0.3))
    key = "mu"

    def prior(self, rng):
        return {"mu": rng.normal(0, 3, 2), "sigma": rng.lognormal(0, 0.3, 2)}

    def observe(self, rng, states, mu, sigma):
        return rng.normal(mu[states], sigma[states])

    def density(self, y, mu, sigma):
        return stats.norm.pdf(y, mu, sigma)


class Poisson:
    family = bh.Poisson(pm.Gamma.dist(2, 0.25))
    key = "mu"

    def prior(self, rng):
        return {"mu": rng.gamma(2, 4, 2)}

    def observe(self, rng, states, mu):
        return rng.poisson(mu[states])

    def density(self, y, mu):
        return stats.poisson.pmf(y, mu)


MODELS = {type(model).__name__: model for model in (Categorical(), Normal(), Poisson())}


def quantities(model, y, initial, transition, **emission):
    """For a batch of parameters. "Low" is the state whose key parameter is lower in that draw."""
    rows = np.arange(len(initial))
    firsts = {name: x.reshape(len(x), 2, -1)[..., 0] for name, x in emission.items()}
    low = firsts[model.key].argmin(1)
    found = {"initial, low": initial[rows, low]}
    for label, state in [("low", low), ("high", 1 - low)]:
        found[f"stay, {label}"] = transition[rows, state, state]
        found |= {f"{name}, {label}": x[rows, state] for name, x in firsts.items()}
    # The likelihood ties the parameters to the data, so it catches a fit that ignores the data.
    weights = initial * model.density(y[0], **emission)
    for value in y[1:]:
        weights = np.einsum("ni,nij->nj", weights, transition) * model.density(value, **emission)
    return found | {"likelihood": weights.sum(1)}


def replicate(model, rng):
    """The rank of each true quantity, and whether the fit had divergences."""
    initial, emission = rng.dirichlet(np.ones(2)), model.prior(rng)
    transition = np.array([rng.dirichlet(row) for row in STICKY])
    states = [rng.choice(2, p=initial)]
    while len(states) < N_STEPS:
        states.append(rng.choice(2, p=transition[states[-1]]))
    y = model.observe(rng, states, **emission)
    idata = bh.fit(
        y,
        model.family,
        transition=pm.Dirichlet.dist(STICKY),
        draws=DRAWS,
        chains=2,
        n_starts=4,
        random_seed=rng,
        progressbar=False,
        compute_convergence_checks=False,
    ).idata
    kept = np.linspace(0, 2 * DRAWS - 1, KEPT).astype(int)
    truth = {"initial": initial, "transition": transition, **emission}
    together = {
        name: np.concatenate([[x], idata.posterior[name].to_numpy().reshape(-1, *x.shape)[kept]])
        for name, x in truth.items()
    }
    ranks = {name: (x[1:] < x[0]).sum() for name, x in quantities(model, y, **together).items()}
    return ranks, bool(idata.sample_stats["diverging"].any())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = []
    for name in options.models or MODELS:
        rngs = np.random.default_rng([options.seed, list(MODELS).index(name)]).spawn(
            options.replicates
        )
        ranks, diverged = zip(*(replicate(MODELS[name], rng) for rng in rngs), strict=True)
        print(f"{name}: {sum(diverged)} of {len(rngs)} fits had divergences", flush=True)
        for quantity, rank in pd.DataFrame(ranks).items():
            counts = np.bincount(rank * BINS // (KEPT + 1), minlength=BINS)
            inside = rank.between(5, KEPT - 5).mean()
            rows.append((name, quantity, stats.chisquare(counts).pvalue, inside, counts.tolist()))
    table = pd.DataFrame(rows, columns=["model", "quantity", "p", "90% coverage", "rank counts"])
    print(table.round(3).to_string(index=False))
    least, threshold = table["p"].min(), LEVEL / len(table)
    print(f"The least p of a chi-squared test is {least:.4f}; below {threshold:.4f} would fail")
    sys.exit(bool(least < threshold))


if __name__ == "__main__":
    main()
