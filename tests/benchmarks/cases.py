"""Models and simulated data for the grid."""

from typing import NamedTuple

import numpy as np

import bayes_hmm as bh

FAMILIES = ("Categorical 4", "Categorical 5000", "Normal", "Poisson", "MvNormal", "Mixture")
COLUMNS = COMPONENTS = 3


class Case(NamedTuple):
    family: str
    hmm: bh.HMM
    y: np.ndarray
    lengths: np.ndarray | None


def emission(family, k, rng):
    name, _, size = family.partition(" ")
    centres = 2.0 * np.arange(k)
    if name == "Categorical":
        return bh.Categorical(rng.dirichlet(np.ones(int(size)), k))
    if name == "Multinomial":
        return bh.Multinomial(10, rng.dirichlet(np.ones(5), k))
    if name == "Normal":
        return bh.Normal(centres, rng.uniform(0.8, 1.2, k))
    if name == "Poisson":
        return bh.Poisson(2 + centres)
    if name == "MvNormal":
        roots = np.eye(COLUMNS) + 0.2 * rng.normal(size=(k, COLUMNS, COLUMNS))
        return bh.MvNormal(rng.normal(0, 2, (k, COLUMNS)), roots @ roots.mT)
    shape = (k, COMPONENTS)
    parts = bh.Normal(centres[:, None] + rng.normal(size=shape), rng.uniform(0.8, 1.2, shape))
    return bh.Mixture(parts, weights=rng.dirichlet(np.full(COMPONENTS, 5), k))


def make(family, k, n_steps, moves="dense", ragged=False, seed=0):
    rng = np.random.default_rng(seed)
    initial, offset = np.full(k, 1 / k), np.subtract.outer(np.arange(k), np.arange(k))
    transition = 0.2 * rng.dirichlet(np.ones(k), k) + 0.8 * np.eye(k)
    if moves == "banded":
        transition = rng.uniform(0.05, 0.15, (k, k)) * (abs(offset) <= 1) + np.eye(k)
    elif moves == "left-to-right":
        initial, transition = np.eye(k)[0], np.eye(k) + (offset == -1) * 2 * k / n_steps
    hmm = bh.HMM(initial, transition / transition.sum(1, keepdims=True), emission(family, k, rng))
    lengths = rng.integers(5, 46, n_steps // 25) if ragged else None
    y, _ = hmm.sample(int(lengths.sum()) if ragged else n_steps, lengths=lengths, random_seed=rng)
    return Case(family, hmm, y, lengths)
