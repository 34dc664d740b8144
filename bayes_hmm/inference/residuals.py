"""Pseudo-residuals: the normal score of each observation given all the others."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import i0e, i1e, ndtri

from bayes_hmm.emissions import VonMises
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.engine import Engine
from bayes_hmm.programs import Arrays
from bayes_hmm.structure import ALLOWED, Part

type Average = Callable[[Callable[[Engine], np.ndarray]], np.ndarray]  # Over some models.


def pseudo_residuals(dataset: Dataset, average: Average, rng: np.random.Generator) -> np.ndarray:
    """Standard normal under the true model, since ties are broken at random. NaN for a gap."""
    y = np.asarray(dataset.per_step(), np.float64)
    low, high = average(partial(_cdf, y=y))
    chance = (low + rng.random(y.shape) * (high - low)).reshape(len(y), -1)
    for part in dataset.structure.columns():
        if isinstance(part.family.unmixed, VonMises):
            # A circle has no least value, so count from opposite the predicted direction.
            east, north = average(partial(_direction, part))
            start = y.copy()
            start.reshape(len(y), -1)[:, part.at] = np.arctan2(-north, -east)
            before = average(partial(_cdf, y=start))[0].reshape(len(y), -1)
            chance[:, part.at] = (chance[:, part.at] - before[:, part.at]) % 1
    return np.where(np.isnan(y), np.nan, ndtri(chance.reshape(y.shape).clip(1e-16, 1 - 1e-16)))


def _given_the_rest(engine: Engine) -> tuple[np.ndarray, Arrays]:
    """The law of each step's state, given its label and the other steps; and the parameters."""
    inputs, held_out = engine.dataset.inputs, engine.rows("held_out")[1]
    if ALLOWED in inputs.steps:
        held_out = np.where(inputs.steps[ALLOWED], held_out, -np.inf)
    weights = np.exp(held_out - held_out.max(1, keepdims=True))
    p = engine.structure.emission_arrays(engine.values, inputs)
    return weights / weights.sum(1, keepdims=True), p


def _cdf(engine: Engine, y: np.ndarray) -> np.ndarray:
    """``P(Y < y)`` and ``P(Y <= y)``."""
    weights, p = _given_the_rest(engine)
    ends = engine.structure.emission.cdf(p, y)
    return np.array([np.einsum("tk,tk...->t...", weights, x) for x in ends])


def _direction(part: Part, engine: Engine) -> np.ndarray:
    """The expected cosine and sine."""
    weights, p = _given_the_rest(engine)
    own = {name: p[full] for name, full in part.names.items()}
    pull = own.get("weights", 1.0) * i1e(own["kappa"]) / i0e(own["kappa"]) * np.exp(1j * own["mu"])
    total = (weights * pull.reshape(*pull.shape[:2], -1).sum(2)).sum(1)
    return np.array([total.real, total.imag])
