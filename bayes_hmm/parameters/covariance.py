"""Covariance matrices."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_hmm.core.compiler.linalg import eigenvalue_bounds, inverse_cholesky
from bayes_hmm.parameters.domains import Scale
from bayes_hmm.parameters.variables import Constrained, Variable
from bayes_hmm.programs import Symbols, namespace

# The least variance in any direction, relative to the data's. It is above a single scale's
# floor, because a Cholesky factor loses as many digits as the matrix has condition.
_LEAST_VARIANCE, _WORST_CONDITION = 1e-8, 1e13


class Covariance(Variable):
    """Matrices, each wholly known or wholly learned.

    By default the standard deviations have the prior of any scale, and the correlations are
    uniform. A Wishart's thin tail would overrule a rare state with a wide spread.

    Each is ``A B (A B)'``, where A is the anchor's Cholesky factor and B is lower triangular.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.d = self.shape[-1]
        self.size = int((self.free & np.tri(self.d, dtype=bool)).sum())

    def check(self, known: np.ndarray) -> None:
        super().check(known)
        for index in np.ndindex(self.shape[:-2]):
            matrix = known[index]
            if self.free[index].all():
                continue
            if self.free[index].any():
                raise ValueError(f"{self.entry(index)} must be wholly known or wholly learned")
            with np.errstate(all="ignore"):
                sd = np.sqrt(matrix.diagonal())
                unit_free = matrix / np.outer(sd, sd)
            if not np.isfinite(unit_free).all() or (matrix.diagonal() <= 0).any():
                raise ValueError(f"{self.entry(index)} must have a positive diagonal")
            if not np.allclose(unit_free, unit_free.T, rtol=0, atol=1e-6):
                raise ValueError(f"{self.entry(index)} is not symmetric")
            if np.linalg.eigvalsh(unit_free)[0] <= 1e-15:
                raise ValueError(f"{self.entry(index)} is not positive definite")

    def constants(self, anchor: np.ndarray) -> dict[str, np.ndarray]:
        lower = self.free & np.tri(self.d, dtype=bool)
        slots = np.full(self.shape, self.size, np.uint32)
        slots[lower] = np.arange(self.size)
        factor = np.linalg.cholesky(anchor)
        return {
            "slots": slots,
            "lower": np.flatnonzero(lower).astype(np.uint32),
            "factor": factor,
            "whitener": np.linalg.inv(factor),
            "log_sd": np.broadcast_to(np.log(self.typical.sd), self.d).copy(),
            "free": self.free,
            "known": np.where(self.free, 0.0, self.known),
        }

    def constrain(self, theta: TensorVariable, c: Symbols) -> Constrained:
        entries = pt.concatenate([theta, np.zeros(1)])[c["slots"]]
        root = c["factor"] @ pt.switch(np.eye(self.d, dtype=bool), pt.exp(entries), entries)
        value = pt.switch(c["free"], root @ root.mT, c["known"])
        log_jacobian = (entries * np.diag(np.arange(self.d + 1.0, 1, -1))).sum()
        return Constrained(value, self.log_prior(value, c), log_jacobian)

    def unconstrain(self, value: TensorVariable, c: Symbols) -> TensorVariable:
        root = pt.linalg.cholesky(c["whitener"] @ value @ c["whitener"].mT)
        entries = pt.switch(np.eye(self.d, dtype=bool), pt.log(abs(root)), root)
        return entries.reshape([self.free.size])[c["lower"]]

    def log_prior(self, value: TensorVariable, c: Symbols) -> TensorVariable:
        if self.prior is not None:
            return self.given_log_prior(value).sum()
        distance = pt.log((value * np.eye(self.d)).sum(-1)) / 2 - c["log_sd"]
        # The second term is the Jacobian from the matrix to its log scales and correlations.
        return (-0.5 * (distance / Scale.width) ** 2 - (self.d + 1) * distance).sum()

    def draw(self, c: Symbols) -> TensorVariable:
        if self.prior is not None:
            return pt.switch(c["free"], self.resized_prior(self.prior), c["known"])
        # Directions in one dimension more than the matrix has give uniform correlations.
        rows = pm.Normal.dist(shape=(*self.shape[:-1], self.d + 1))
        sd = pm.LogNormal.dist(c["log_sd"], Scale.width, shape=self.shape[:-1])
        rows = rows * (sd / pt.sqrt((rows**2).sum(-1)))[..., None]
        return pt.switch(c["free"], rows @ rows.mT, c["known"])

    def distribution(self, c: Symbols) -> TensorVariable | None:
        return self.resized_prior(self.prior) if self.prior is not None and self.all_free else None

    @cached_property
    def units(self) -> np.ndarray:
        """Those in which the floor is measured."""
        grain = np.broadcast_to(self.typical.grain, self.d)
        return np.outer(grain, grain)

    @cached_property
    def rules(self) -> np.ndarray:
        return np.stack(np.broadcast_arrays(self.units, self.free))

    @staticmethod
    def _floor(spectrum: np.ndarray) -> np.ndarray:
        return np.maximum(_LEAST_VARIANCE, spectrum[..., -1:] / _WORST_CONDITION)

    def _regularised(self, value: np.ndarray) -> np.ndarray:
        """The most likely matrix above the floor. The floor is fixed, so EM still never falls."""
        spectrum, vectors = np.linalg.eigh(value / self.units)
        lift = np.maximum(self._floor(spectrum) - spectrum, 0.0)
        lifted = value + self.units * ((vectors * lift[..., None, :]) @ vectors.mT)
        return (lifted + lifted.mT) / 2

    def estimate(self, top: Any, bottom: Any, current: Any, then: Callable, rules: Any) -> Any:
        xp = namespace(top)
        if top.ndim > len(self.shape):
            top, bottom = top.sum(0), bottom.sum(0)
        value = top / xp.maximum(1e-300, bottom)
        value = self._regularised(value) if xp is np else self._unless_near_floor(value, rules[0])
        return xp.where((bottom > 1e-300) & (rules[1] > 0), value, current)

    def _unless_near_floor(self, value: TensorVariable, units: TensorVariable) -> TensorVariable:
        """A kernel cannot find eigenvalues, but can bound them."""
        value = (value + value.mT) / 2
        least, most = eigenvalue_bounds(value / units, inverse_cholesky(value / units))
        clear = (least > _LEAST_VARIANCE) & (least > most / _WORST_CONDITION)
        return pt.switch(clear, value, np.nan)

    def start(self, guess: Any) -> np.ndarray:
        guess = np.where(np.isfinite(guess), guess, self.typical.value)
        guess = guess.mean(0) if guess.ndim > len(self.shape) else guess
        guess = np.broadcast_to(guess, self.shape)
        return np.where(self.free, self._regularised(guess), self.known)

    def bounds(self, anchor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # A matrix at the floor stays put; the others move a bounded way from each anchor.
        reach = np.where(self.collapsed(anchor), 0.0, 3.0)[self.free & np.tri(self.d, dtype=bool)]
        return -reach, reach

    def collapsed(self, value: np.ndarray) -> np.ndarray:
        spectrum = np.linalg.eigvalsh(value / self.units)
        return self.free & (spectrum[..., :1] <= 4 * self._floor(spectrum))[..., None]
