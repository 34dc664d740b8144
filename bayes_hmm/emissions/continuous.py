"""Families of real observations. Their parameters are those of PyMC's distributions."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_hmm.data import Raw
from bayes_hmm.emissions import support
from bayes_hmm.emissions.family import Family, Update
from bayes_hmm.emissions.sums import moments, squared_errors, totals, weighted_sum
from bayes_hmm.parameters.domains import (
    Angle,
    Concentration,
    Location,
    Positive,
    Probability,
    Rate,
    Scale,
    Shape,
)
from bayes_hmm.programs import Arrays, Symbols, namespace


class Normal(Family):
    """Normal observations with mean `mu` and standard deviation `sigma`."""

    distribution = pm.Normal
    parameters = {"mu": Location(), "sigma": Scale()}
    takes_tensors = True

    def estimate(self, y: np.ndarray, weights: np.ndarray, update: Update) -> None:
        xp, y, total = namespace(y), self.located(y), totals(weights)
        # A mean that states share is pooled by their precisions.
        sigma = update.current.get("sigma", 1.0)
        precision = (xp.min(sigma) / sigma) ** 2
        mu = update("mu", precision * weighted_sum(y, weights), precision * total)
        update("sigma", squared_errors(y, mu, weights), total, xp.sqrt)


class LogNormal(Normal):
    """Positive observations whose logs have mean `mu` and standard deviation `sigma`."""

    distribution = pm.LogNormal
    support = support.POSITIVE
    takes_tensors = True

    def located(self, y: np.ndarray) -> np.ndarray:
        return namespace(y).log(y)


class StudentT(Family):
    """Heavy-tailed observations with `nu` degrees of freedom, location `mu` and scale `sigma`."""

    distribution = pm.StudentT
    parameters = {"nu": Shape(lambda mean, sd: 10.0), "mu": Location(), "sigma": Scale()}


class _Skewed(Family):
    support = support.POSITIVE

    def features(self, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (y ** (1 / 3))[:, None]


class Exponential(_Skewed):
    """Waiting times with rate `lam`."""

    distribution = pm.Exponential
    parameters = {"lam": Rate()}
    support = support.NON_NEGATIVE
    takes_tensors = True

    def estimate(self, y: np.ndarray, weights: np.ndarray, update: Update) -> None:
        update("lam", weighted_sum(y, weights), totals(weights), namespace(y).reciprocal)


class Gamma(_Skewed):
    """Positive observations with mean `mu` and standard deviation `sigma`."""

    distribution = pm.Gamma
    parameters = {"mu": Positive(lambda mean, sd: mean), "sigma": Scale()}


class HurdleGamma(_Skewed):
    """A Gamma with mean `mu` and standard deviation `sigma` with probability `psi`, or else 0."""

    distribution = pm.HurdleGamma
    parameters = {"psi": Probability(), **Gamma.parameters}
    support = support.NON_NEGATIVE

    def logp(self, p: Symbols, y: TensorVariable) -> TensorVariable:
        # PyMC's version takes anything below 1e-8 for zero, which would depend on the units.
        zero, psi = pt.eq(y, 0), p["psi"]
        gamma = pm.Gamma.dist(mu=p["mu"], sigma=p["sigma"])
        positive = pm.logp(gamma, pt.switch(zero, p["mu"], y))
        return pt.log(pt.switch(zero, 1 - psi, psi)) + pt.switch(zero, 0.0, positive)

    def mean(self, p: Arrays) -> np.ndarray:
        return p["psi"] * p["mu"]

    def guess(self, y: np.ndarray, weights: np.ndarray, update: Update) -> None:
        total, mean, sd = moments(y[y > 0], weights[y > 0])
        update("psi", total, totals(weights))
        update("mu", total * mean, total)
        update("sigma", total * sd, total)


class Weibull(_Skewed):
    """Positive observations with shape `alpha` and scale `beta`."""

    distribution = pm.Weibull
    parameters = {
        "alpha": Concentration(lambda mean, sd: np.minimum(mean / sd, 50.0) ** 1.086),
        "beta": Positive(lambda mean, sd: mean),
    }


def _beta_size(mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    return mean * (1 - mean) / sd**2 - 1


class Beta(Family):
    """Proportions with shapes `alpha` and `beta`."""

    distribution = pm.Beta
    parameters = {
        "alpha": Concentration(lambda mean, sd: mean * _beta_size(mean, sd)),
        "beta": Concentration(lambda mean, sd: (1 - mean) * _beta_size(mean, sd)),
    }
    support = support.UNIT_INTERVAL


class VonMises(Family):
    """Angles in radians, with mean direction `mu` and concentration `kappa`."""

    distribution = pm.VonMises
    parameters = {"mu": Angle(), "kappa": Concentration()}
    support = support.RADIANS

    def numbers(self, raw: Raw) -> np.ndarray:
        y = np.asarray(super().numbers(raw), np.float64)
        return Angle.wrapped(y)

    def mean(self, p: Arrays) -> np.ndarray:
        """Angles have no ordinary mean."""
        return np.full(np.broadcast_shapes(p["mu"].shape, p["kappa"].shape), np.nan)

    def cdf(self, p: Arrays, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from scipy.stats import vonmises  # PyMC has no distribution function for it.

        upto = [vonmises.cdf(x, p["kappa"], p["mu"]) for x in (-np.pi, y[:, None])]
        return (upto[1] - upto[0],) * 2

    def features(self, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([np.cos(y), np.sin(y)])

    def guess(self, y: np.ndarray, weights: np.ndarray, update: Update) -> None:
        total, resultant = totals(weights), weighted_sum(np.exp(1j * y), weights)
        length = np.clip(abs(resultant) / total, 0.1, 1 - 1e-9)
        update("mu", total * np.angle(resultant), total)
        update("kappa", total * length * (2 - length**2) / (1 - length**2), total)
