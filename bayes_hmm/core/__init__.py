"""The forward algorithm on PyTensor variables. It sees only weights and log emissions."""

from bayes_hmm.core.symbolic import filter, log_likelihood, sample_path, smooth, viterbi

__all__ = ["filter", "log_likelihood", "sample_path", "smooth", "viterbi"]
