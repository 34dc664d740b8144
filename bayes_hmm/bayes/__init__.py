"""The posterior: building the model, sampling it, relabelling, checking and using the draws."""

from bayes_hmm.bayes.comparison import compare
from bayes_hmm.bayes.fit import build_model, fit
from bayes_hmm.bayes.posterior import Posterior

__all__ = ["Posterior", "build_model", "compare", "fit"]
