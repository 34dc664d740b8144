"""The best known fits of the real cases, which default settings must reach."""

from typing import NamedTuple

import bayes_hmm as bh
from tests.cases import real_case

MARGIN = 0.02


def earthquakes(frame, **model):
    return {"y": frame["count"], "emission": bh.Poisson(), **model}


def lambda_phage(frame):
    return {"y": "".join(frame["base"]), "emission": bh.Categorical(), "n_states": 2}


def elk(frame, **model):
    family = bh.Independent(step=bh.HurdleGamma(), angle=bh.VonMises())
    data = {"y": frame[["step", "angle"]], "covariates": frame, "groups": "id"}
    return {**data, "emission": family, "n_states": 2, **model}


def switching(y, mu, n_states=2, **data):
    family = bh.Normal(mu, bh.Shared())
    return {"y": y, "emission": family, "n_states": n_states, "initial": "stationary", **data}


def fedfunds(frame, formula=None, first=0, n_states=2):
    mu, frame = formula and bh.Regression(formula, lags=1), frame[first:]
    covariates = None if formula in (None, "1") else frame
    return switching(frame["fedfunds"], mu, n_states, covariates=covariates)


def hamilton_gnp(frame):
    return switching(frame["growth"], bh.Regression(lags=4, shared=True))


class Optimum(NamedTuple):
    case: object  # Named after its folder; turns its table into arguments of `baum_welch`.
    log_likelihood: float
    options: dict = {}
    best_known: bool = True  # If not, a fit may do better.

    def fit(self, reference, seed):
        arguments = self.case(real_case(reference, self.case.__name__)[0], **self.options)
        return bh.baum_welch(**arguments, random_seed=seed, progressbar=False)

    def reached_by(self, result):
        gain = result.log_likelihood - self.log_likelihood
        return gain > -MARGIN and (gain < MARGIN or not self.best_known)


PLAIN = {
    "earthquakes-2": Optimum(earthquakes, -341.8787, {"n_states": 2}),
    "earthquakes-3": Optimum(earthquakes, -328.5275, {"n_states": 3}),
    "earthquakes-4": Optimum(earthquakes, -326.6749, {"n_states": 4}, best_known=False),
    "earthquakes-2-stationary": Optimum(
        earthquakes, -342.3183, {"n_states": 2, "initial": "stationary"}
    ),
    "earthquakes-3-stationary": Optimum(
        earthquakes, -329.4603, {"n_states": 3, "initial": "stationary"}
    ),
    "lambda_phage": Optimum(lambda_phage, -66678.0713),
    "elk": Optimum(elk, -1895.6687),
    "fedfunds": Optimum(fedfunds, -508.6359),
}
REGRESSIONS = {
    "elk-water": Optimum(elk, -1887.4456, {"transition": bh.Regression("dist_water")}),
    "fedfunds-lag": Optimum(fedfunds, -264.7107, {"formula": "1"}),
    "fedfunds-taylor-2": Optimum(fedfunds, -229.2561, {"formula": "ogap + inf", "first": 3}),
    "fedfunds-taylor-3": Optimum(
        fedfunds, -189.8949, {"formula": "ogap + inf", "first": 3, "n_states": 3}, best_known=False
    ),
    "hamilton_gnp": Optimum(hamilton_gnp, -180.1844),
}
