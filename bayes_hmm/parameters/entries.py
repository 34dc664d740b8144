"""Arrays of numbers that are constrained one by one."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import IntervalTransform
from pytensor.tensor import TensorVariable

from bayes_hmm.parameters import domains
from bayes_hmm.parameters.domains import Domain
from bayes_hmm.parameters.variables import FLOOR, Constrained, Variable
from bayes_hmm.programs import Symbols, namespace, stabilised


class Entries(Variable):
    """Numbers that are constrained one by one. Entries with the same `tie` are equal."""

    def __init__(self, *args: Any, ties: np.ndarray | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.first = np.flatnonzero(self.free).astype(np.uint32)  # Of each free parameter.
        slots = np.arange(len(self.first))
        if ties is not None:
            _, first, slots = np.unique(ties[self.free], return_index=True, return_inverse=True)
            self.first = self.first[first]
        self.size = len(self.first)
        self.slots = np.zeros(self.shape, np.uint32)  # The free parameter behind each entry.
        self.slots[self.free] = slots
        if self.size and isinstance(self.domain, domains.Count):
            raise ValueError(f"{self.name} cannot be learned, so it must be given as a number")
        if self.prior is not None and self.prior.owner.op.ndim_supp and self.size < self.free.size:
            raise ValueError(f"A joint prior needs every entry of {self.name} to be learned")

    def _spread(self, x: Any) -> np.ndarray:
        return np.full(self.shape, x, np.float64)

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The range of estimates that keeps the likelihood bounded and accurate."""
        low, high = -np.inf, np.inf
        if isinstance(self.domain, domains.Scale):
            low = FLOOR * self.typical.grain
        elif isinstance(self.domain, domains.Concentration):
            high = FLOOR**-2
        elif isinstance(self.domain, domains.Rate):
            high = FLOOR**-2 * self.typical.value
        elif isinstance(self.domain, domains.Shape):
            high = 1e6
        return self._spread(low), self._spread(high)

    @cached_property
    def support(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The bounds of a prior that is narrower than the domain."""
        if self.prior is None:
            return None
        low, high = map(self._spread, _range_of(self.prior))
        least = 0.0 if isinstance(self.domain, domains.Positive | domains.Probability) else -np.inf
        most = 1.0 if isinstance(self.domain, domains.Probability) else np.inf
        if (low <= least).all() and (high >= most).all():
            return None
        return np.maximum(low, least), np.minimum(high, most)

    def constants(self, anchor: np.ndarray) -> dict[str, np.ndarray]:
        counted = np.zeros(self.shape, bool)
        counted.flat[self.first] = True
        angle = isinstance(self.domain, domains.Angle)
        constants = {
            "known": np.where(self.free, 0.0, self.known),
            "free": self.free,
            "counted": counted,
            "slots": self.slots,
            "first": self.first,
            "centre": self._spread(anchor if angle else self.domain.link(self.typical.value)),
            "unit": self._spread(self.domain.unit(self.typical.sd)),
        }
        if angle or self.support:
            # A full turn is cut open opposite the anchor, where the density is least.
            constants["low"], constants["high"] = self.support or (anchor - np.pi, anchor + np.pi)
        return {name: np.asarray(x) for name, x in constants.items()}

    def _link(self, c: Symbols) -> tuple[Domain, Any, Any, Any, Any]:
        """``value = shift + scale * domain.inverse(centre + unit * theta)``."""
        if "low" not in c:
            return self.domain, 0.0, 1.0, c["centre"], c["unit"]
        low, high = (np.isfinite(x).all() for x in self.support or (0.0, 0.0))
        if low and high:
            return domains.Probability(), c["low"], c["high"] - c["low"], 0.0, 1.0
        if low:
            return domains.Positive(), c["low"], c["unit"], 0.0, 1.0
        return domains.Positive(), c["high"], -c["unit"], 0.0, 1.0

    def constrain(self, theta: TensorVariable, c: Symbols) -> Constrained:
        domain, shift, scale, centre, unit = self._link(c)
        z = centre + unit * theta[c["slots"]]
        value = self.finish(pt.switch(c["free"], shift + scale * domain.inverse(z), c["known"]), c)
        slope = domain.log_slope(z) + pt.log(abs(pt.as_tensor(scale) * unit))
        return Constrained(
            value, self.log_prior(value, c), pt.switch(c["counted"], slope, 0.0).sum()
        )

    def finish(self, value: TensorVariable, c: Symbols, sign: int = 1) -> TensorVariable:
        """A last change of coordinates that keeps volumes; `sign` -1 undoes it."""
        return value

    def unconstrain(self, value: TensorVariable, c: Symbols) -> TensorVariable:
        domain, shift, scale, centre, unit = self._link(c)
        inner = (self.finish(value, c, -1) - shift) / scale
        if isinstance(domain, domains.Probability):
            inner = pt.clip(inner, 1e-12, 1 - 1e-12)
        elif isinstance(domain, domains.Positive):
            inner = pt.maximum(inner, 1e-13 * pt.exp(centre))
        return ((domain.link(inner) - centre) / unit).reshape([self.free.size])[c["first"]]

    def default_prior(self, c: Symbols) -> TensorVariable:
        return self.domain.prior(c["centre"], c["unit"])

    def log_prior(self, value: TensorVariable, c: Symbols) -> TensorVariable:
        if self.prior is None:
            value = self.finish(value, c, -1)
            density = stabilised(pm.logp(self.default_prior(c), value), value)
        else:
            density = self.given_log_prior(value)
            if self.prior.owner.op.ndim_supp:
                return density.sum()
        return pt.switch(c["counted"], density, 0.0).sum()

    def draw(self, c: Symbols) -> TensorVariable:
        drawn = self.resized_prior(self.default_prior(c) if self.prior is None else self.prior)
        value = pt.switch(c["free"], drawn.ravel()[c["first"]][c["slots"]], c["known"])
        return self.finish(value, c) if self.prior is None else value

    def distribution(self, c: Symbols) -> TensorVariable | None:
        if self.size < self.free.size:
            return None
        return self.resized_prior(self.default_prior(c) if self.prior is None else self.prior)

    @cached_property
    def rules(self) -> np.ndarray:
        return np.where(self.free, self.limits, self.known)

    def estimate(self, top: Any, bottom: Any, current: Any, then: Callable, rules: Any) -> Any:
        xp = namespace(top)
        if np.ndim(top) > len(self.shape):  # One value for all states.
            top, bottom = xp.sum(top, 0), (bottom + xp.zeros_like(top)).sum(0)
        value = xp.minimum(rules[1], xp.maximum(rules[0], then(top / xp.maximum(1e-300, bottom))))
        return xp.where(bottom > 1e-300, value, current)

    def start(self, guess: Any) -> np.ndarray:
        guess = np.asarray(guess, np.float64)
        guess = guess.mean(0) if guess.ndim > len(self.shape) else guess
        guess = np.where(np.isfinite(guess), guess, self.typical.value)
        if isinstance(self.domain, domains.Probability):
            guess = np.clip(guess, 1e-3, 1 - 1e-3)
        elif isinstance(self.domain, domains.Positive):
            guess = np.maximum(guess, 1e-4 * np.asarray(self.typical.value))
        if self.support:
            low, high = self.support
            margin = 0.01 * np.minimum(high - low, abs(guess) + self.typical.sd)
            guess = np.clip(guess, low + margin, high - margin)
        return np.where(self.free, np.clip(self.domain.inside(guess), *self.limits), self.known)

    def bounds(self, anchor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.support or not isinstance(self.domain, domains.Positive):
            return super().bounds(anchor)
        centre = self.domain.link(self.typical.value)
        # Without a ceiling, a search could run off to where a density is all rounding error.
        least, most = self.limits
        most = np.where(most < np.inf, most, np.maximum(anchor, 1e9 * self.typical.value))
        low, high = ((self.domain.link(x) - centre).ravel()[self.first] for x in (least, most))
        return np.maximum(low, -60.0), high

    def collapsed(self, value: np.ndarray) -> np.ndarray:
        low, high = self.limits
        if isinstance(self.domain, domains.Concentration | domains.Rate):
            return self.free & (value >= high / 2)
        return self.free & (value <= 2 * low)


def _range_of(prior: TensorVariable) -> tuple[Any, Any]:
    """The ends of a distribution's support, read from the transform that PyMC would sample on."""
    transform = _default_transform(prior.owner.op, prior)
    if isinstance(transform, IntervalTransform):
        low, high = transform.args_fn(*prior.owner.inputs)
        return (
            -np.inf if low is None else pt.as_tensor(low).eval(mode="FAST_COMPILE"),
            np.inf if high is None else pt.as_tensor(high).eval(mode="FAST_COMPILE"),
        )
    ranges = {"log": (0.0, np.inf), "logodds": (0.0, 1.0)}
    return ranges.get(transform and transform.name, (-np.inf, np.inf))
