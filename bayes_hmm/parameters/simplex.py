"""Rows of probabilities."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable
from scipy.special import gammaln

from bayes_hmm.parameters.variables import Constrained, Variable
from bayes_hmm.programs import Symbols, namespace

ROUNDING = 1e-4  # Rows that sum to within this of 1 are renormalised.
_SPARSEST = 1e-10  # Below concentration 1 the density has no mode; it is capped here.
_LEAST = 1e-290  # A learned probability never rounds to zero, which would rule data out.
_PRIOR_WEIGHT = 4.0  # The most observations that a row's default prior is worth.
# Of several ways out of a state, together. Where each state is left only once or twice, more
# makes visits too short, and less rules out the moves that were not seen.
_EXIT_WEIGHT = 0.65


class Simplex(Variable):
    """Probabilities that sum to 1 along the last axis, under a Dirichlet prior by default.

    The learned entries of a row share what the known ones leave. They are unconstrained as log
    ratios to the largest, which makes them nearly independent in the posterior.

    The default prior of `moves` weighs one stay and at most one exit, and that of other rows four
    observations at most. Point estimates heed only a prior that was given, and `sticky`.
    """

    def __init__(self, *args: Any, moves: bool = False, sticky: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.concentration, given = np.ones(self.shape), self.prior is not None
        self.penalised |= sticky > 0
        if self.prior is not None and isinstance(self.prior.owner.op, pm.Dirichlet):
            (a,) = self.prior.owner.op.dist_params(self.prior.owner)
            self.concentration, self.prior = self.concentration * a.eval(mode="FAST_COMPILE"), None
            if not (self.concentration >= 0).all() or not self.concentration.any(-1).all():
                raise ValueError(
                    f"The Dirichlet prior of {self.name} needs positive concentrations"
                )
            self.known[self.concentration == 0] = 0.0
        elif self.prior is not None and self.prior.owner.op.ndim_supp != 1:
            raise ValueError(f"The prior of {self.name} must be over whole rows, as a Dirichlet is")
        elif self.prior is not None and not self.all_free:
            raise ValueError(f"With terminal states, the prior of {self.name} must be a Dirichlet")
        self._settle_known_entries()
        stay = np.eye(self.shape[-1], dtype=bool) if moves and len(self.shape) == 2 else False
        self.imagined = self.concentration - 1 + sticky * stay  # The counts that a mode adds.
        if not given:
            self.concentration = self._default_concentration(stay)
        self.concentration = self.concentration + sticky * stay
        self.size = int(self.free.sum() - self.free.any(-1).sum())

    def _default_concentration(self, stay: Any) -> np.ndarray:
        others = np.maximum((self.free & ~np.array(stay)).sum(-1, keepdims=True), 1)
        exits = np.where(others > 1, _EXIT_WEIGHT, 1.0)
        weight = np.where((self.free & stay).any(-1, keepdims=True), exits, _PRIOR_WEIGHT)
        return np.where(stay, 1.0, np.minimum(weight / others, 1.0)) * np.ones(self.shape)

    @property
    def heeds_sticky(self) -> bool:
        return self.prior is None and self.free.ndim == 2 and bool(self.free.diagonal().any())

    def _settle_known_entries(self) -> None:
        self.free = free = np.isnan(self.known)
        self._left = np.ones((*self.shape[:-1], 1))
        if (free.all() and self.shape[-1] > 1) or abs(self.known.sum(-1) - 1).max() <= 1e-12:
            return  # Nothing is known, or everything is and it adds up.
        total = np.nansum(self.known, -1)
        for index in np.argwhere((total > 1 + ROUNDING) | (~free.any(-1) & (total < 1 - ROUNDING))):
            place = f"Row {', '.join(map(str, index))} of {self.name}" if len(index) else self.name
            message = f"{place} sums to {total[tuple(index)]:.6g}, but must sum to 1"
            if self.known.ndim == 2 and np.allclose(self.known.sum(0), 1, atol=ROUNDING):
                message += (
                    f". Its columns do: rows are the current state, so transpose it ({self.name}.T)"
                )
            raise ValueError(message)
        left = np.maximum(1 - total, 0.0)[..., None]
        # A row with one free entry, or with nothing left to share, is known after all.
        settled = free & ((free.sum(-1, keepdims=True) == 1) | (left < 1e-12))
        self.known = np.where(settled, np.where(left < 1e-12, 0.0, left), self.known)
        self.free = free & ~settled
        total = np.nansum(self.known, -1, keepdims=True)
        # Rows that are right to rounding are left alone, so that saving and loading is exact.
        off = ~self.free.any(-1, keepdims=True) & (abs(total - 1) > 1e-12)
        self.known = self.known / np.where(off, total, 1.0)
        self._left = np.where(self.free.any(-1, keepdims=True), left, 1.0)

    def constants(self, anchor: np.ndarray) -> dict[str, np.ndarray]:
        reference = np.where(self.free, anchor, -1.0).argmax(-1)[..., None]
        moving = self.free & (np.arange(self.shape[-1]) != reference)
        slots = np.full(self.shape, self.size, np.uint32)
        slots[moving] = np.arange(self.size)
        return {
            "known": np.where(self.free, 0.0, self.known),
            "free": self.free,
            "left": self._left,
            "slots": slots,
            "moving": np.flatnonzero(moving).astype(np.uint32),
            "reference": np.arange(self.shape[-1]) == reference,
            "concentration": np.where(self.free, self.concentration, 1.0),
            "normaliser": _normaliser(self.concentration, self.free),
        } | (self._for_the_mode if self.penalised else {})

    @cached_property
    def _for_the_mode(self) -> dict[str, np.ndarray]:
        imagined = np.where(self.free, self.imagined, 0.0)
        return {"imagined": imagined, "mode normaliser": _normaliser(imagined + 1, self.free)}

    def knee(self, anchor: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The log ratio below which each sparse entry expects less than one count."""
        total = counts.sum(0) if counts.ndim > len(self.shape) else counts
        largest = (anchor * self.free).max(-1, keepdims=True) * total.sum(-1, keepdims=True)
        knee = np.where(self.concentration < 1, -np.log1p(largest), -1e100)
        return knee.ravel()[self.constants(anchor)["moving"]]

    def constrain(self, theta: TensorVariable, c: Symbols) -> Constrained:
        stretch = 0.0
        if "knee" in c:
            # An entry with no counts has a tail as long as 1 / concentration, and then a cliff.
            # No step size suits both, but the cube root of an exponential is nearly normal.
            below = pt.maximum(c["knee"] - theta, 0.0)
            theta, stretch = theta - below**3 / 3, pt.log1p(below**2).sum()
        logits = pt.concatenate([theta, np.zeros(1)])[c["slots"]]
        logits = pt.switch(c["free"] | c["reference"], logits, -np.inf)
        logits = logits - disconnected_grad(logits.max(-1, keepdims=True))
        weights = pt.exp(logits)
        total = weights.sum(-1, keepdims=True)
        log_share = pt.switch(c["free"], logits - pt.log(total), 0.0)
        value = pt.switch(c["free"], pt.maximum(_LEAST, weights * (c["left"] / total)), c["known"])
        log_prior = (
            self._dirichlet(log_share, c) if self.prior is None else self.log_prior(value, c)
        )
        return Constrained(value, log_prior, log_share.sum() + stretch)

    def _dirichlet(self, log_share: TensorVariable, c: Symbols) -> TensorVariable:
        """In logs throughout: PyMC's density needs the shares, which can round to zero."""
        return ((c["concentration"] - 1) * log_share).sum() + c["normaliser"]

    def unconstrain(self, value: TensorVariable, c: Symbols) -> TensorVariable:
        reference = (value * c["reference"]).sum(-1, keepdims=True)
        least = _LEAST if "knee" in c else 1e-13
        theta = pt.log(pt.maximum(value / reference, least)).reshape([self.free.size])[c["moving"]]
        if "knee" not in c:
            return theta
        depth = 1.5 * pt.maximum(c["knee"] - theta, 0.0)
        root = (depth + pt.sqrt(depth**2 + 1)) ** (1 / 3)  # Cardano's formula.
        return theta + (root - 1 / root) ** 3 / 3

    def log_prior(self, value: TensorVariable, c: Symbols) -> TensorVariable:
        if self.prior is not None:
            return self.given_log_prior(value).sum()
        share = pt.switch(c["free"], value / c["left"], 1.0)
        return self._dirichlet(pt.log(pt.maximum(share, 1e-300)), c)

    def penalty(self, value: TensorVariable, c: Symbols) -> TensorVariable:
        """The density whose mode `estimate` finds."""
        c = c | {"concentration": c["imagined"] + 1, "normaliser": c["mode normaliser"]}
        return self.log_prior(pt.switch(c["imagined"] < 0, pt.maximum(value, _SPARSEST), value), c)

    def draw(self, c: Symbols) -> TensorVariable:
        weights = pt.maximum(pm.Gamma.dist(c["concentration"], 1.0), _LEAST)
        weights = pt.switch(c["free"], weights, 0.0)
        total = pt.maximum(weights.sum(-1, keepdims=True), _LEAST)
        return pt.switch(c["free"], c["left"] * weights / total, c["known"])

    def distribution(self, c: Symbols) -> TensorVariable | None:
        if self.prior is not None:
            return self.resized_prior(self.prior)
        return pm.Dirichlet.dist(c["concentration"]) if self.free.all() else None

    @cached_property
    def rules(self) -> np.ndarray:
        if self.all_free and not self.penalised:
            return np.empty(0)
        return np.stack([self.imagined, self.free * self._left])

    def estimate(
        self,
        top: Any,
        bottom: Any,
        current: Any,
        then: Callable,
        rules: Any,
        pseudocount: float = 0.0,
    ) -> Any:
        xp = namespace(top)
        counts = top.sum(0) if top.ndim > len(self.shape) else top
        counts = counts + pseudocount if pseudocount else counts
        counts = xp.maximum(0.0, counts + rules[0]) if self.penalised else counts
        counts = counts if self.all_free else counts * (rules[1] > 0)
        total = counts.sum(-1, keepdims=True)
        shares, informed = counts / xp.maximum(1e-300, total), total > 1e-300
        if self.all_free:
            return xp.where(informed, shares, current)
        return xp.where(informed & (rules[1] > 0), shares * rules[1], current)

    def start(self, guess: Any) -> np.ndarray:
        guess = np.nan_to_num(np.asarray(guess, np.float64))
        guess = guess.mean(0) if guess.ndim > len(self.shape) else guess
        weights = (guess + 1e-3 / self.shape[-1]) * self.free
        total = np.maximum(weights.sum(-1, keepdims=True), 1e-300)
        return np.where(self.free, self._left * weights / total, self.known)


def _normaliser(concentration: np.ndarray, free: np.ndarray) -> np.ndarray:
    totals = (concentration * free).sum(-1)[free.any(-1)]
    return np.array(gammaln(totals).sum() - gammaln(concentration[free]).sum())
