"""A regression's coefficients, and their default prior."""

import math
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.special import gammaln

from bayes_hmm.parameters import domains
from bayes_hmm.parameters.basis import basis_of
from bayes_hmm.parameters.domains import Axis, Typical
from bayes_hmm.parameters.entries import Entries
from bayes_hmm.parameters.variables import Constrained
from bayes_hmm.programs import Symbols

_NU = 4.0  # Degrees of freedom of the slopes' prior.


class Widths(NamedTuple):
    """Of the default prior, for the predictor's mean and for each direction in which it varies.

    The entries of a row of probabilities are measured from its reference, so they also have the
    reference's own uncertainty in common.
    """

    level: float
    slope: float
    reference_level: float = 0.0
    reference_slope: float = 0.0


class Standard(domains.Location):
    width = 1.0  # The width is already in the unit.


class Coefficients(Entries):
    """Coefficients in the user's units, learned in the coordinates of a `Basis`.

    By default the predictor's mean is Normal. The other coordinates of a row are jointly Student t,
    which holds them in where the data says little and gives way to a strong effect.
    """

    def __init__(
        self,
        name: str,
        axes: tuple[Axis, ...],
        known: np.ndarray,
        prior: Any,
        shared: np.ndarray,
    ) -> None:
        ties = np.arange(known.size).reshape(known.shape)
        super().__init__(
            name, axes, Standard(), known, prior, ties=np.where(shared, ties[:1], ties)
        )
        self.shared = shared
        self._constants: dict[str, np.ndarray] = {}

    def scale_to(
        self, columns: np.ndarray, level: np.ndarray, unit: np.ndarray, widths: Widths
    ) -> None:
        """Fit the coordinates and the prior to a `condensed` design, and to a typical predictor."""
        self.basis = basis = basis_of(columns, self.free, self.shared)
        is_level = np.broadcast_to(basis.is_level, self.shape)
        unit = unit[..., None] * np.where(is_level, widths.level, widths.slope)
        if self.support:  # Bounds hold coefficient by coefficient, so those are the coordinates.
            spread = np.linalg.norm(basis.to_coefficients, axis=-2)
            self.typical = Typical(self._flat(level), self._tied(unit * spread), 1.0)
        else:
            self.typical = Typical(self._coordinates(level), unit, 1.0)
        log_stretch = np.broadcast_to(basis.log_stretch, self.shape).ravel()[self.first].sum()
        self._constants = {
            "to_coordinates": basis.to_coordinates,
            "to_coefficients": basis.to_coefficients,
            "log_stretch": np.array(0.0 if self.support else log_stretch),
        }
        if self.prior is None:
            self._constants |= self._default_constants(is_level, widths, log_stretch)

    def _tied(self, x: np.ndarray) -> np.ndarray:
        """The mean over the entries that are one parameter."""
        slots = self.slots[self.free]
        return (np.bincount(slots, x[self.free]) / np.bincount(slots))[self.slots]

    def _coordinates(self, level: np.ndarray) -> np.ndarray:
        known = np.where(self.free, 0.0, self.known)
        wanted = level[..., None] * self.basis.ones - _times(known, self.basis.offsets)
        return np.where(self.free, self._tied(wanted), known)

    def _flat(self, level: np.ndarray) -> np.ndarray:
        return _times(self._coordinates(level), self.basis.to_coefficients)

    def nearest(self, level: np.ndarray) -> np.ndarray:
        """Valid coefficients whose predictor is nearest to `level` at every step."""
        return self.start(self._flat(level)) if self.size else self.known

    def _default_constants(
        self, is_level: np.ndarray, widths: Widths, log_stretch: float
    ) -> dict[str, np.ndarray]:
        """The parameters in blocks of (row, entry, term), where `size` stands for none."""
        n_terms, n_entries = self.shape[-1], self.shape[-2] if widths.reference_level else 1
        slots = np.where(self.free, self.slots, self.size)
        # What the states share makes one more row.
        own, tied = np.where(self.shared, self.size, slots), np.full_like(slots, self.size)
        tied[0] = np.where(self.shared, slots.min(0), self.size)
        rows = np.concatenate([own, tied]).reshape(-1, n_entries, n_terms)
        levels = np.append(is_level.ravel()[self.first], False)[rows]
        total = log_stretch - np.log(self.typical.sd.ravel()[self.first]).sum()
        constants: dict[str, np.ndarray] = {}
        places, before = np.zeros(self.size + 1, np.uint32), 0
        for kind, wanted, ratio in [
            ("level", levels, widths.reference_level / widths.level),
            ("slope", ~levels, widths.reference_slope / widths.slope),
        ]:
            blocks = np.where(wanted, rows, self.size)
            kept = (blocks < self.size).any((1, 2))
            blocks = blocks[kept] if kept.any() else blocks[:1]
            counts = (blocks < self.size).sum(1)
            places[blocks.ravel()], before = before + np.arange(blocks.size), blocks.size
            total -= 0.5 * np.log1p(ratio**2 * counts).sum()
            constants |= {
                f"{kind}_slots": blocks.astype(np.uint32),
                f"{kind}_ratio": np.array(ratio),
                f"{kind}_pull": ratio**2 / (1 + ratio**2 * counts),
            }
        n_levels, n_slopes = np.count_nonzero(levels), counts.sum(1)
        total -= 0.5 * (n_levels * math.log(2 * np.pi) + n_slopes.sum() * math.log(_NU * np.pi))
        total += (gammaln((_NU + n_slopes) / 2) - gammaln(_NU / 2)).sum()
        powers = (_NU + n_slopes) / 2
        return constants | {"places": places[:-1], "powers": powers, "normaliser": np.array(total)}

    def constants(self, anchor: np.ndarray) -> dict[str, np.ndarray]:
        return super().constants(anchor) | self._constants

    def finish(self, value: TensorVariable, c: Symbols, sign: int = 1) -> TensorVariable:
        if self.support:
            return value
        changed = _times(value, c["to_coefficients" if sign > 0 else "to_coordinates"])
        return pt.switch(c["free"], changed, value)

    def constrain(self, theta: TensorVariable, c: Symbols) -> Constrained:
        found = super().constrain(theta, c)
        return found._replace(log_jacobian=found.log_jacobian - c["log_stretch"])

    def log_prior(self, value: TensorVariable, c: Symbols) -> TensorVariable:
        if self.prior is not None:
            return super().log_prior(value, c)
        z = pt.concatenate([self.unconstrain(value, c), np.zeros(1)])

        def distances(kind: str) -> TensorVariable:
            blocks = z[c[f"{kind}_slots"]]
            return ((blocks**2).sum(1) - c[f"{kind}_pull"] * blocks.sum(1) ** 2).sum(1)

        slopes = c["powers"] * pt.log1p(distances("slope") / _NU)
        return c["normaliser"] - 0.5 * distances("level").sum() - slopes.sum()

    def draw(self, c: Symbols) -> TensorVariable:
        if self.prior is not None:
            return super().draw(c)

        def normal(kind: str) -> TensorVariable:
            rows, entries, terms = c[f"{kind}_slots"].type.shape
            reference = pm.Normal.dist(size=(rows, 1, terms)) * c[f"{kind}_ratio"]
            return pm.Normal.dist(size=(rows, entries, terms)) - reference

        precisions = pm.Gamma.dist(_NU / 2, _NU / 2, size=(c["powers"].type.shape[0], 1, 1))
        z = pt.concatenate([normal("level").ravel(), (normal("slope") / precisions**0.5).ravel()])
        coordinates = c["centre"] + c["unit"] * z[c["places"]][c["slots"]]
        return self.finish(pt.switch(c["free"], coordinates, c["known"]), c)

    def distribution(self, c: Symbols) -> TensorVariable | None:
        return None if self.prior is None else super().distribution(c)


def _times(rows: Any, matrices: Any) -> Any:
    """Each row by its own matrix, or all by one."""
    if matrices.ndim > 2:
        return (rows[..., None] * matrices).sum(-2)
    shape = rows.type.shape if isinstance(rows, TensorVariable) else rows.shape
    return (rows.reshape([math.prod(shape[:-1]), shape[-1]]) @ matrices).reshape(shape)
