"""Check default fits: convergence on real data, and recovery of simulated individuals.

    BAYES_HMM_REFERENCE_DATA=<folder> uv run tests/calibration/posteriors.py [case ...]

It prints a table, and fails if any target is missed.
"""

import argparse
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import bayes_hmm as bh

R_HAT, ESS, INTERVAL = 1.01, 400, 0.9
LEAST_COVERAGE = 0.8  # Of 90% intervals. An individual's effects are not independent trials.


def table(case):
    return pd.read_csv(Path(os.environ["BAYES_HMM_REFERENCE_DATA"], case, "data.csv"))


def earthquakes(seed):
    return {"y": table("earthquakes")["count"], "emission": bh.Poisson(), "n_states": 3}, {}


def lambda_phage(seed):
    return {"y": table("lambda_phage")["base"], "emission": bh.Categorical(), "n_states": 2}, {}


def fedfunds(seed):
    family = bh.Normal(sigma=bh.Shared())
    return {"y": table("fedfunds")["fedfunds"], "emission": family, "n_states": 2}, {}


def fedfunds_lag(seed):
    family = bh.Normal(bh.Regression(lags=1), bh.Shared())
    return {"y": table("fedfunds")["fedfunds"], "emission": family, "n_states": 2}, {}


def elk(seed):
    data = table("elk")
    family = bh.Independent(step=bh.HurdleGamma(), angle=bh.VonMises())
    y = data[["step", "angle"]]
    return {"y": y, "emission": family, "n_states": 2, "groups": data["id"]}, {}


def individuals(seed, count=50, n_steps=100):
    """Each has its own chance of leaving each state, and its own mean in each."""
    rng = np.random.default_rng(seed)
    truth = {
        "transition_coefficients": np.array([[0, -2.0], [-1.5, 0]])[..., None],
        "transition_id_sigma": np.array([[1, 0.6], [0.6, 1]]),
        "mu_coefficients": np.array([[0.0], [4.0]]),
        "mu_id_sigma": np.array([0.5, 0.5]),
        "sigma": np.array([1.0, 1.0]),
        "transition_id_effect": 0.6 * rng.normal(size=(count, 2, 2)) * (1 - np.eye(2)),
        "mu_id_effect": 0.5 * rng.normal(size=(count, 2)),
    }
    logits = truth["transition_coefficients"][..., 0] + truth["transition_id_effect"]
    leave = expit(logits[:, [0, 1], [1, 0]])
    means = truth["mu_coefficients"][:, 0] + truth["mu_id_effect"]
    everyone, state, y = np.arange(count), rng.integers(2, size=count), []
    for _ in range(n_steps):
        y.append(rng.normal(means[everyone, state]))
        state = np.where(rng.random(count) < leave[everyone, state], 1 - state, state)
    arguments = {
        "y": np.transpose(y).ravel(),
        "emission": bh.Normal(bh.Regression("1 + (1 | id)")),
        "n_states": 2,
        "transition": bh.Regression("1 + (1 | id)"),
        "covariates": {"id": np.repeat(everyone, n_steps)},
        "groups": "id",
    }
    return arguments, truth


CASES = {
    case.__name__: case
    for case in (earthquakes, lambda_phage, fedfunds, fedfunds_lag, elk, individuals)
}


def recovery(group, truth):
    """How many standard deviations the population's parameters are off, and effects' coverage."""
    errors, covered = [], []
    for name, true in truth.items():
        stem = name.removesuffix("_effect")
        draws = group[name] if stem == name else group[f"{stem}_offset"] * group[f"{stem}_sigma"]
        draws = draws.to_numpy().reshape(-1, true.size)
        learned = np.ptp(draws, axis=0) > 0
        draws, true = draws[:, learned], true.ravel()[learned]
        if stem == name:
            errors += list(abs(draws.mean(0) - true) / draws.std(0))
        else:
            low, high = np.quantile(draws, [(1 - INTERVAL) / 2, (1 + INTERVAL) / 2], axis=0)
            covered += list((low <= true) & (true <= high))
    return {"worst_error_sd": max(errors), "coverage": np.mean(covered)}


def measure(case, seed):
    arguments, truth = CASES[case](seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        posterior = bh.fit(**arguments, random_seed=seed, progressbar=False)
    for warning in caught:
        print(f"{case}, seed {seed}: {warning.message}", file=sys.stderr)
    summary = posterior.summary(round_to="none")
    summary = summary[summary["sd"] > 1e-12 * summary["mean"].abs()]
    row = {
        "case": case,
        "seed": seed,
        "r_hat": summary["r_hat"].max(),
        "ess_bulk": int(summary["ess_bulk"].min()),
        "divergences": int(posterior.idata.sample_stats["diverging"].sum()),
        "warnings": len(caught),
    }
    met = row["r_hat"] <= R_HAT and row["ess_bulk"] >= ESS and not (row["divergences"] or caught)
    if truth:
        row |= recovery(posterior.idata.posterior, truth)
        met = met and row["worst_error_sd"] < 4 and row["coverage"] >= LEAST_COVERAGE
    return row | {"met": met}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    cases = options.cases or CASES
    results = pd.DataFrame([measure(case, seed) for case in cases for seed in range(options.seeds)])
    print(results.round(4).to_string(index=False, na_rep=""))
    sys.exit(not results["met"].all())


if __name__ == "__main__":
    main()
