"""Emission families. `family.Family` says what one is."""

from bayes_hmm.emissions.categorical import Categorical, Multinomial
from bayes_hmm.emissions.continuous import (
    Beta,
    Exponential,
    Gamma,
    HurdleGamma,
    LogNormal,
    Normal,
    StudentT,
    VonMises,
    Weibull,
)
from bayes_hmm.emissions.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from bayes_hmm.emissions.family import Family
from bayes_hmm.emissions.independent import Independent
from bayes_hmm.emissions.mixture import Mixture
from bayes_hmm.emissions.multivariate import MvNormal

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Exponential",
    "Family",
    "Gamma",
    "HurdleGamma",
    "Independent",
    "LogNormal",
    "Mixture",
    "Multinomial",
    "MvNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "StudentT",
    "VonMises",
    "Weibull",
]
