"""The reference for the tests: every path of a small model, weighed one by one."""

from functools import cached_property
from itertools import product

import numpy as np
from scipy.special import logsumexp


def log(p):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(p, dtype=float))


def normalised(log_weights):
    """Log probabilities along the last axis; all ``-inf`` where every weight is."""
    top = log_weights.max(-1, keepdims=True)
    shifted = log_weights - np.where(top > -np.inf, top, 0)
    return shifted - np.where(top > -np.inf, logsumexp(shifted, -1, keepdims=True), 0)


def path_log_weights(paths, initial, transition, log_emission):
    """``log P(path, y)`` of one sequence, for paths along the last axis."""
    paths, (n_steps, k) = np.asarray(paths), np.shape(log_emission)
    steps = np.arange(n_steps)
    moves = np.broadcast_to(log(transition), (n_steps, k, k))
    return (
        log(initial)[paths[..., 0]]
        + moves[steps[1:], paths[..., :-1], paths[..., 1:]].sum(-1)
        + np.asarray(log_emission)[steps, paths].sum(-1)
    )


class Enumeration:
    """Exact answers for one sequence. `transition` is (K, K), or (T, K, K) leading into step t."""

    def __init__(self, initial, transition, log_emission):
        self.initial = np.asarray(initial, dtype=float)
        self.log_emission = np.asarray(log_emission, dtype=float)
        self.n_steps, self.k = self.log_emission.shape
        self.transition = np.broadcast_to(transition, (self.n_steps, self.k, self.k))
        self.paths = np.array(list(product(range(self.k), repeat=self.n_steps)))
        self.log_weights = self.log_weight(self.paths)

    def log_weight(self, path):
        return path_log_weights(path, self.initial, self.transition, self.log_emission)

    @property
    def log_likelihood(self):
        return logsumexp(self.log_weights)

    @property
    def viterbi_log_probability(self):
        return self.log_weights.max()

    @property
    def path_probabilities(self):
        """The posterior probability of each row of `paths`."""
        return np.exp(normalised(self.log_weights))

    @cached_property
    def log_smoothed(self):
        on_path = self.paths.T[:, None, :] == np.arange(self.k)[:, None]
        return normalised(logsumexp(np.where(on_path, self.log_weights, -np.inf), -1))

    @property
    def smoothed(self):
        return np.exp(self.log_smoothed)

    @property
    def filtered(self):
        cuts = [(self.transition[:t], self.log_emission[:t]) for t in range(1, self.n_steps + 1)]
        return np.array([Enumeration(self.initial, *cut).smoothed[-1] for cut in cuts])

    @property
    def held_out(self):
        """``log P(state_t | every y but y_t)``, by masking each step in turn."""
        rows = []
        for t in range(self.n_steps):
            masked = self.log_emission.copy()
            masked[t] = 0
            rows.append(Enumeration(self.initial, self.transition, masked).log_smoothed[t])
        return np.array(rows)

    @property
    def transition_counts(self):
        """The posterior law of the move into each step, (T, K, K); zeros at the first."""
        counts = np.zeros((self.n_steps, self.k, self.k))
        for t in range(1, self.n_steps):
            np.add.at(counts[t], (self.paths[:, t - 1], self.paths[:, t]), self.path_probabilities)
        return counts


def enumerate_sequences(initial, transition, log_emission, lengths):
    """One `Enumeration` for each of several concatenated sequences."""
    n_steps, k = np.shape(log_emission)
    cuts = np.cumsum(lengths)[:-1]
    pieces = zip(
        np.broadcast_to(initial, (len(lengths), k)),
        np.split(np.broadcast_to(transition, (n_steps, k, k)), cuts),
        np.split(np.asarray(log_emission), cuts),
        strict=True,
    )
    return [Enumeration(*piece) for piece in pieces]
