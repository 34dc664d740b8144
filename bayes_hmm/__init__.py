"""Fast, exact hidden Markov models on PyMC."""

from importlib import import_module
from importlib.metadata import version
from types import ModuleType

from bayes_hmm import core
from bayes_hmm.bayes import Posterior, build_model, compare, fit
from bayes_hmm.bayes.draws import Band
from bayes_hmm.distribution import HiddenMarkov
from bayes_hmm.emissions import (
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Exponential,
    Family,
    Gamma,
    HurdleGamma,
    Independent,
    LogNormal,
    Mixture,
    Multinomial,
    MvNormal,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
    VonMises,
    Weibull,
    support,
)
from bayes_hmm.emissions.vectors import VectorFamily
from bayes_hmm.hmm import HMM
from bayes_hmm.inference.engine import ImpossibleData
from bayes_hmm.inference.forecast import Forecast
from bayes_hmm.inference.online import OnlineFilter
from bayes_hmm.parallel import set_threads
from bayes_hmm.parameters import domains
from bayes_hmm.parameters.specs import Rates, Regression, Shared
from bayes_hmm.storage import load
from bayes_hmm.training import FitResult, FitWarning, baum_welch, supervised

__version__ = version("bayes-hmm")
__all__ = [
    "HMM",
    "Band",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Exponential",
    "Family",
    "FitResult",
    "FitWarning",
    "Forecast",
    "Gamma",
    "HiddenMarkov",
    "HurdleGamma",
    "ImpossibleData",
    "Independent",
    "LogNormal",
    "Mixture",
    "Multinomial",
    "MvNormal",
    "NegativeBinomial",
    "Normal",
    "OnlineFilter",
    "Poisson",
    "Posterior",
    "Rates",
    "Regression",
    "Shared",
    "StudentT",
    "VectorFamily",
    "VonMises",
    "Weibull",
    "baum_welch",
    "build_model",
    "compare",
    "core",
    "domains",
    "fit",
    "load",
    "set_threads",
    "supervised",
    "support",
]


def __getattr__(name: str) -> ModuleType:
    if name == "plots":  # Imported on first use, as matplotlib takes half a second.
        return import_module("bayes_hmm.plots")
    raise AttributeError(f"module 'bayes_hmm' has no attribute {name!r}")
