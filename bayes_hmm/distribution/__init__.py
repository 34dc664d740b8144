"""`HiddenMarkov`, for hand-written PyMC models."""

from bayes_hmm.distribution.hidden_markov import HiddenMarkov

__all__ = ["HiddenMarkov"]
