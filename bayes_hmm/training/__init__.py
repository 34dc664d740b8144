"""Point estimates: Baum-Welch from many starts, and counting from labelled sequences."""

from bayes_hmm.training.baum_welch import baum_welch
from bayes_hmm.training.result import FitResult, FitWarning
from bayes_hmm.training.supervised import supervised

__all__ = ["FitResult", "FitWarning", "baum_welch", "supervised"]
