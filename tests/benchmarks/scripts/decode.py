"""Import a library, build a model and decode: ``decode.py LIBRARY``."""

import sys

import numpy as np

y = np.random.default_rng(0).normal(size=2000)
initial, transition, mu = np.full(3, 1 / 3), 0.1 + 0.7 * np.eye(3), np.arange(3.0)
if sys.argv[1] == "bayes_hmm":
    import bayes_hmm as bh

    path, _ = bh.HMM(initial, transition, bh.Normal(mu, 1)).viterbi(y)
else:
    from hmmlearn.hmm import GaussianHMM

    model = GaussianHMM(3)
    model.startprob_, model.transmat_ = initial, transition
    model.means_, model.covars_ = mu[:, None], np.ones((3, 1))
    _, path = model.decode(y[:, None])
print(path.sum())
