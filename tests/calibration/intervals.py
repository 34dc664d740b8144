"""How often do the intervals of a default `bh.fit` cover a fixed truth?

    uv run python -m tests.calibration.intervals [case ...]

Simulation-based calibration draws its truths from the prior, so it cannot see a prior that
overrules the data. Here the truths are ones that users meet, and the priors are the defaults. It
fails if the 90% intervals of any quantity of any case cover less than 80%.
"""

import argparse
import logging
import sys
import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pymc as pm
from scipy.optimize import linear_sum_assignment

import bayes_hmm as bh

INTERVAL, LEAST_COVERAGE = 0.9, 0.8
INTERVALS = 100  # For each quantity, at least.


def chain(k, dwell):
    return np.where(np.eye(k), 1 - 1 / dwell, 1 / dwell / (k - 1))


def simulated(hmm, n_steps, rng, least=10, **data):
    """Data in which every state occurs, since no method can find one that does not."""
    while True:
        y, states = hmm.sample(n_steps, random_seed=rng, **data)
        if np.bincount(states, minlength=hmm.n_states).min() >= least:
            return y, states


def dwell_times(moves):
    return 1 / (moves * (1 - np.eye(moves.shape[-1]))).sum(-1)


def spaced(k):
    return bh.Normal(5.0 * np.arange(k), 1)


# A case returns the true states, the arguments of `fit`, and for each quantity its variable, its
# true value, and a function that picks or derives it.


def sticky(rng, k, dwell):
    moves = chain(k, dwell)
    y, states = simulated(bh.HMM(np.full(k, 1 / k), moves, spaced(k)), 1000, rng)
    truth = {
        "dwell time": ("transition", moves, dwell_times),
        "move": ("transition", moves, lambda x: x[..., ~np.eye(k, dtype=bool)]),
        "mean": ("mu", spaced(k).mu, np.asarray),
    }
    return states, {"y": y, "emission": bh.Normal()}, truth


def sticky_rates(rng, k):
    rates, times = chain(k, 75.0) * (1 - np.eye(k)), rng.choice([0.5, 1, 1.5], 1000).cumsum()
    y, states = simulated(
        bh.HMM(np.full(k, 1 / k), bh.Rates(rates), spaced(k)), 1000, rng, times=times
    )
    arguments = {"y": y, "emission": bh.Normal(), "transition": bh.Rates(), "times": times}
    return states, arguments, {"dwell time": ("rates", rates, dwell_times)}


def sticky_regression(rng, k):
    """With a covariate that has no effect."""
    moves, table = chain(k, 75.0), pd.DataFrame({"x": rng.normal(2010, 5, 1000)})
    y, states = simulated(bh.HMM(np.full(k, 1 / k), moves, spaced(k)), 1000, rng)
    truth = np.stack([np.log(moves / moves.diagonal()[:, None]), np.zeros((k, k))], -1)

    def at_the_mean(coefficients):
        odds = np.exp(coefficients @ [1, 2010])
        return dwell_times(odds / odds.sum(-1, keepdims=True))

    arguments = {
        "y": y,
        "emission": bh.Normal(),
        "transition": bh.Regression("x"),
        "covariates": table,
    }
    return states, arguments, {"dwell time": ("transition_coefficients", truth, at_the_mean)}


def rare(rng, known, family, names):
    """The last state holds about 1% of the steps."""
    moves = np.array([[0.95, 0.0475, 0.0025], [0.0475, 0.95, 0.0025], [0.125, 0.125, 0.75]])
    y, states = simulated(bh.HMM([0.5, 0.5, 0], moves, known), 2000, rng)
    truth = {"dwell time": ("transition", moves, lambda x: dwell_times(x)[..., 2])}
    for name in names:
        true = getattr(known, name)
        truth[name] = name, true, partial(np.take, indices=2, axis=-true.ndim)
    return states, {"y": y, "emission": family}, truth


def alphabet(rng, symbols, n_steps, shared, concentration=None):
    """Zipf's law in each state, over the `shared` symbols and a third of the others."""
    p = np.zeros((3, symbols))
    for state, row in enumerate(p):
        own = np.random.default_rng(state).permutation(np.r_[:shared, shared + state : symbols : 3])
        row[own] = 1 / np.arange(1, len(own) + 1)
    p /= p.sum(1, keepdims=True)
    moves = chain(3, 20.0)
    y, states = simulated(bh.HMM(np.full(3, 1 / 3), moves, bh.Categorical(p)), n_steps, rng)
    # No interval can be expected to cover a probability far below one in the state's count.
    common = p * n_steps / 3 >= 3
    truth = {
        "common symbol": ("p", p, lambda x: x[..., common]),
        "all the rare symbols": ("p", p, lambda x: (x * ~common).sum(-1)),
        "dwell time": ("transition", moves, dwell_times),
    }
    prior = concentration and pm.Dirichlet.dist(np.full(symbols, concentration))
    return states, {"y": y, "emission": bh.Categorical(prior, symbols=symbols)}, truth


def uncentred(rng, formula, columns, slopes):
    """The years are 2000 to 2020, and the states differ by 8 in 2010."""
    table = pd.DataFrame(
        {"year": rng.integers(2000, 2021, 1000), "treated": rng.integers(2, size=1000)}
    )
    _, states = simulated(bh.HMM([0.5, 0.5], chain(2, 20.0), spaced(2)), 1000, rng)
    coefficients = np.array([[0.0, *slopes], [8.0, *slopes]])
    design = np.column_stack([np.ones(1000), *columns(table["year"], table["treated"])])
    coefficients[:, 0] -= (design @ coefficients[0]).mean()
    y = (design * coefficients[states]).sum(1) + rng.normal(size=1000)
    arguments = {"y": y, "emission": bh.Normal(bh.Regression(formula)), "covariates": table}
    return states, arguments, {"coefficient": ("mu_coefficients", coefficients, np.asarray)}


CASES = {
    **{
        f"sticky-{k}-{dwell}": partial(sticky, k=k, dwell=dwell)
        for k, dwell in product([2, 3, 5, 8], [50.0, 100.0])
    },
    "sticky-rates-5": partial(sticky_rates, k=5),
    "sticky-regression-5": partial(sticky_regression, k=5),
    "rare-far": partial(
        rare, known=bh.Normal([0, 5, 500], [1, 1, 60]), family=bh.Normal(), names=["mu", "sigma"]
    ),
    "rare-quiet": partial(
        rare, known=bh.Poisson([300, 600, 0.3]), family=bh.Poisson(), names=["mu"]
    ),
    "rare-volatile": partial(
        rare,
        known=bh.MvNormal(
            [[0, 0], [5, 5], [0, 0]], np.multiply.outer([1, 1, 900], [[1, 0.5], [0.5, 1]])
        ),
        family=bh.MvNormal(),
        names=["cov"],
    ),
    "alphabet-600": partial(alphabet, symbols=600, n_steps=1500, shared=0),
    "interaction": partial(
        uncentred,
        formula="year * treated",
        columns=lambda x, d: [x, d, x * d],
        slopes=[0.05, -200, 0.1],
    ),
    "square": partial(
        uncentred, formula="year + I(year**2)", columns=lambda x, d: [x, x**2], slopes=[-80.4, 0.02]
    ),
}
CASES = {name.removesuffix(".0"): case for name, case in CASES.items()}
# Run only by name: the default prior is known to make its visits too short. docs/calibration.md
# says why, and the second shows the prior that suits such data.
SHARED = partial(alphabet, symbols=100, n_steps=2000, shared=100)
OTHERS = {"alphabet-shared": SHARED, "alphabet-shared-0.5": partial(SHARED, concentration=0.5)}


def replicate(case, rng):
    """Whether each interval of each quantity covers the truth, and whether the fit diverged."""
    states, arguments, truth = case(rng)
    k = states.max() + 1
    posterior = bh.fit(**arguments, n_states=k, random_seed=rng, progressbar=False)
    agreement = np.eye(k)[states].T @ np.asarray(posterior.smooth(draws=20))
    order = linear_sum_assignment(agreement, maximize=True)[1]
    group = posterior.idata.posterior.to_dataset()
    group = group.isel(state=order, next_state=order, missing_dims="ignore")
    covered = {}
    for quantity, (name, true, derive) in truth.items():
        ends = np.quantile(
            derive(group[name].to_numpy()), [0.5 - INTERVAL / 2, 0.5 + INTERVAL / 2], (0, 1)
        )
        covered[quantity] = np.ravel((ends[0] <= derive(true)) & (derive(true) <= ends[1]))
    return covered, bool(posterior.idata.sample_stats["diverging"].any())


def measure(name, intervals, most_fits):
    results, diverged = [], 0
    while len(results) < most_fits and (
        not results or len(results) * min(map(len, results[0].values())) < intervals
    ):
        covered, divergent = replicate((CASES | OTHERS)[name], np.random.default_rng(len(results)))
        results.append(covered)
        diverged += divergent
    for quantity in results[0]:
        hits = np.concatenate([x[quantity] for x in results])
        yield name, quantity, len(results), diverged, len(hits), hits.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES | OTHERS)}")
    parser.add_argument("--intervals", type=int, default=INTERVALS, help="for each quantity")
    parser.add_argument("--fits", type=int, default=20, help="the most for one case")
    options = parser.parse_args()
    warnings.simplefilter("ignore", bh.FitWarning)
    logging.getLogger("bayes_hmm").setLevel(logging.ERROR)
    print(f"{'case':22}{'quantity':22}{'fits':>5}{'diverged':>9}{'intervals':>10}{'coverage':>9}")
    least = 1.0
    for name in options.cases or CASES:
        for row in measure(name, options.intervals, options.fits):
            print("{:22}{:22}{:5}{:9}{:10}{:9.2f}".format(*row), flush=True)
            least = min(least, row[-1])
    sys.exit(bool(least < LEAST_COVERAGE))


if __name__ == "__main__":
    main()
