"""Families of counts."""

from typing import Any

import numpy as np
import pymc as pm
from pytensor.tensor import TensorVariable

from bayes_hmm.data.values import extent
from bayes_hmm.emissions import support
from bayes_hmm.emissions.family import Family, Update
from bayes_hmm.emissions.sums import totals, weighted_sum
from bayes_hmm.parameters.domains import Count, Intensity, Positive, Probability, Shape, Typical
from bayes_hmm.programs import namespace


class _Counts(Family):
    support = support.COUNTS

    def typical(self, y: np.ndarray, counts: np.ndarray) -> dict[str, Typical]:
        """Widen the prior of the mean until it reaches the least and greatest counts."""
        found = super().typical(y, counts)
        ends = np.maximum(extent(y[counts > 0]), min(0.1, found["mu"].value))
        reach = np.nan_to_num(abs(np.log(ends / found["mu"].value)).max())
        return found | {"mu": found["mu"]._replace(sd=max(1.0, reach / (2.5 * Intensity.width)))}


class _PositiveIntensity(Intensity):
    requirement, allows = Positive.requirement, Positive.allows


class Poisson(_Counts):
    """Counts with mean `mu`."""

    distribution = pm.Poisson
    parameters = {"mu": Intensity()}
    takes_tensors = True

    def estimate(self, y: np.ndarray, weights: np.ndarray, update: Update) -> None:
        update("mu", weighted_sum(y, weights), totals(weights))


class NegativeBinomial(_Counts):
    """Counts with mean `mu` and variance ``mu + mu**2 / alpha``."""

    distribution = pm.NegativeBinomial
    parameters = {
        "mu": _PositiveIntensity(lambda mean, sd: mean),
        "alpha": Shape(lambda mean, sd: mean**2 / np.maximum(sd**2 - mean, 0.05 * mean**2)),
    }

    def typical(self, y: np.ndarray, counts: np.ndarray) -> dict[str, Typical]:
        """Pooling the states adds dispersion, and the data says little against too much of it."""
        found = super().typical(y, counts)
        return found | {"alpha": found["alpha"]._replace(value=np.maximum(found["alpha"].value, 5))}


class Bernoulli(Family):
    """Zeros and ones, or booleans, with probability `p` of a one."""

    distribution = pm.Bernoulli
    parameters = {"p": Probability()}
    support = support.BINARY
    takes_tensors = True

    def estimate(self, y: np.ndarray, weights: np.ndarray, update: Update) -> None:
        update("p", weighted_sum(y, weights), totals(weights), _at_most_one)


class Binomial(Family):
    """Successes in `n` trials, which must be given, each with probability `p`."""

    parameters = {"n": Count(), "p": Probability()}
    takes_tensors = True

    def __init__(self, n: Any, p: Any = None) -> None:
        super().__init__(n, p)
        if not isinstance(self.n, np.ndarray) or np.isnan(self.n).any():
            raise ValueError("n cannot be learned, so it must be given as a number")
        most = self.n.max()
        self.support = support.Support(0, most, f"a whole number from 0 to {most:.0f}", True)

    def dist(self, **p: TensorVariable) -> TensorVariable:
        return pm.Binomial.dist(n=p["n"].astype("int64"), p=p["p"])

    def estimate(self, y: np.ndarray, weights: np.ndarray, update: Update) -> None:
        trials = update.current.get("n", self.n.max()) * totals(weights)
        update("p", weighted_sum(y, weights), trials, _at_most_one)


def _at_most_one(p: np.ndarray) -> np.ndarray:
    return namespace(p).minimum(p, 1.0)  # The two sums round differently.
