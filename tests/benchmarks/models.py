"""Regressions beside statsmodels, the cost of covariates, and the work that follows a fit."""

import warnings
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd

import bayes_hmm as bh
from bayes_hmm.bayes.density import Target
from bayes_hmm.parameters.space import Space
from bayes_hmm.training.baum_welch import training_data
from bayes_hmm.training.starts import Starts
from bayes_hmm.training.steps import Trainer
from tests.benchmarks import cases
from tests.benchmarks.timing import header, installed, row, seconds

DATA = Path(__file__).parents[2] / "examples/data"


def timed(function):
    began = perf_counter()
    return function(), perf_counter() - began


def fedfunds():
    from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

    frame = pd.read_csv(DATA / "fedfunds.csv")
    frame["lag1"] = frame["fedfunds"].shift()
    header(
        "Model", "starts", "ours, s", "log-likelihood", "statsmodels, s", "log-likelihood", "ratio"
    )
    for columns, k in [
        ([], 2),
        (["lag1"], 2),
        (["lag1", "ogap", "inf"], 2),
        (["lag1", "ogap", "inf"], 3),
    ]:
        used = frame.dropna(subset=columns)
        family = bh.Normal(bh.Regression(" + ".join(columns)) if columns else None, bh.Shared())

        def fit(used=used, family=family, k=k):
            options = {"covariates": used, "initial": "stationary", "progressbar": False}
            return bh.baum_welch(used["fedfunds"], family, k, random_seed=1, **options)

        starts = len(fit().restarts)
        ours, own = timed(fit)
        model = MarkovRegression(
            used["fedfunds"].to_numpy(), k, exog=used[columns].to_numpy() if columns else None
        )
        with warnings.catch_warnings(action="ignore"):
            theirs, other = timed(
                lambda model=model, starts=starts: model.fit(
                    search_reps=starts, rng=1, cov_type="none"
                )
            )
        row(
            f"{' + '.join(columns) or 'mean'}, K = {k}",
            starts,
            own,
            f"{ours.log_likelihood:.3f}",
            other,
            f"{theirs.llf:.3f}",
            other / own,
        )


def covariates():
    header("T", "constant A, ns a step", "A from a covariate", "ratio")
    for n_steps in (2000, 50_000):
        y, rng = cases.make("Normal", 3, n_steps).y, np.random.default_rng(0)
        data, times = {"covariates": {"x": rng.normal(size=n_steps)}}, []
        for transition in (None, bh.Regression("x")):
            dataset = training_data(y, bh.Normal(), None, transition, data, n_states=3)
            anchor = Starts(Trainer(dataset), rng).make(0, rng).values
            target = Target(dataset, Space(dataset.structure.learned, anchor))
            target(np.zeros(target.space.size))  # The first call compiles.
            times.append(
                seconds(lambda target=target: target(np.zeros(target.space.size))) / n_steps * 1e9
            )
        row(n_steps, *times, times[1] / times[0])


def after_fitting():
    y = cases.make("Normal", 3, 2000).y
    for _ in range(2):
        posterior = bh.fit(y, bh.Normal(), 3, random_seed=1, progressbar=False)
        smooth = timed(posterior.smooth)[1]
        terms = timed(posterior.idata.log_likelihood["y"].to_numpy)[1]
    header("4,000 draws, T = 2,000, K = 3", "sampling", "smooth()", "leave-one-out terms")
    row("seconds", posterior.idata.posterior.attrs["sampling_time"], smooth, terms)


def run():
    if installed("statsmodels"):
        fedfunds()
    for table in (covariates, after_fitting):
        print()
        table()
