"""`Messages` for data in which an outlier favours, by a vast margin, a state that is ruled out.

The other states' log weights are then so large that nothing added to them would register. So
each is split in two. A max-plus scan adds up the coarse parts, which are multiples of `_GRID`
and so do not round. The usual scan then runs on the fine parts, relative to the coarse ones.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_hmm.core.messages import Messages, finite, pooled
from bayes_hmm.core.scan import Chain
from bayes_hmm.core.semirings import SEMIRINGS, Semiring, possible_or_zero

_GRID = 2.0**12
_MAX = SEMIRINGS["max"]
_LOGS = ("log_emission", "before", "after")


class Parts(NamedTuple):
    """Log weights that are the sum of two tensors."""

    coarse: TensorVariable
    fine: TensorVariable

    def plus(self, other: "Parts") -> "Parts":
        return Parts(self.coarse + other.coarse, self.fine + other.fine)

    def below(self, top: TensorVariable) -> TensorVariable:
        """As one tensor, less a coarse `top` in each step."""
        return _MAX.divide(self.coarse, top[:, None]) + self.fine


class _Pass(NamedTuple):
    predicted: Parts
    filtered: Parts  # Each part is normalised by its own scale.
    scale: Parts


def _split(x: TensorVariable) -> Parts:
    coarse = pt.sign(x) * pt.floor(abs(x) / _GRID) * _GRID
    return Parts(coarse, x - possible_or_zero(coarse))


class SplitMessages:
    """The results of `Messages`, from the same arguments, in a semiring of logs."""

    def __init__(self, semiring: Semiring, wanted: tuple[str, ...], **inputs: Any) -> None:
        parts = {name: _split(inputs[name]) for name in _LOGS}
        coarse = {name: x.coarse for name, x in parts.items()}
        coarse |= {x: (inputs[x] > 0).astype("float64") for x in ("initial", "transition")}
        fine = {name: x.fine for name, x in parts.items()}
        self.semiring = semiring
        self.coarse = Messages(_MAX, (), **inputs | coarse, densities=coarse["log_emission"])
        self.fine = Messages(semiring, (), **inputs | fine)

    def _sweep(self, coarse: Chain, fine: Chain) -> _Pass:
        schedule, ring = self.fine.schedule, self.semiring
        (first,) = schedule.sweep(_MAX, [coarse], ["filtered"], [0.0])
        paths = self.fine.previous(first.rows)[:, :, None] + coarse.transition
        best = paths.max(1)
        # Each move is charged for how far its path lies below the best one into the same state.
        fine = fine._replace(transition=fine.transition + _MAX.divide(paths, best[:, None]))
        (second,) = schedule.sweep(ring, [fine], ["predicted"], [0.0])
        predicted = Parts(pt.switch(coarse.restart[:, None], coarse.initial, best), second.rows)
        filtered = Parts(
            first.rows, ring.divide(second.rows + fine.emission, second.scale[:, None])
        )
        return _Pass(predicted, filtered, Parts(first.scale, second.scale))

    @cached_property
    def _forward(self) -> _Pass:
        return self._sweep(self.coarse.forward_chain, self.fine.forward_chain)

    @cached_property
    def _backward(self) -> Parts:
        coarse, fine = self._sweep(self.coarse.backward_chain, self.fine.backward_chain).predicted
        return Parts(coarse[::-1], fine[::-1])

    def _law(self, weights: Parts) -> TensorVariable:
        logs = weights.below(weights.coarse.max(1))
        return self.semiring.divide(logs, self.semiring.sum(logs, 1)[:, None])

    @cached_property
    def _mass(self) -> TensorVariable:
        """What the two scales leave of each step's total."""
        return self.semiring.sum(pt.add(*self._forward.filtered), 1)

    @cached_property
    def _mass_before(self) -> TensorVariable:
        return pt.switch(self.fine.restart, 0.0, self.fine.previous(self._mass))

    @cached_property
    def increments(self) -> TensorVariable:
        coarse, fine = self._forward.scale
        return coarse + self.semiring.divide(fine + self.fine.shift + self._mass, self._mass_before)

    @property
    def log_likelihood(self) -> TensorVariable:
        return self.increments.sum()

    possibility = log_likelihood

    @property
    def depth(self) -> TensorVariable:
        return pt.constant(np.float64(-np.inf))

    @property
    def log_filtered(self) -> TensorVariable:
        return self._law(self._forward.filtered)

    @property
    def filtered(self) -> TensorVariable:
        return pt.exp(self.log_filtered)

    @property
    def scores(self) -> TensorVariable:
        """Relative to the state that the whole sequence favours, since the walk stays near it."""
        filtered = self._forward.filtered
        total = filtered.coarse + self._backward.coarse
        on_path = total >= total.max(1)[:, None]
        return filtered.below(pt.switch(on_path, filtered.coarse, -np.inf).max(1))

    @property
    def path(self) -> TensorVariable:
        return self.fine.walk_back(self.scores)

    @property
    def forward_message(self) -> TensorVariable:
        return self.semiring.divide(pt.add(*self._forward.predicted)[-1], self._mass_before[-1])

    @property
    def last_coarse(self) -> TensorVariable:
        """With `last_fine`, the last filtered law, up to a constant and with nothing swamped."""
        return self._forward.filtered.coarse[-1]

    @property
    def last_fine(self) -> TensorVariable:
        return self._forward.filtered.fine[-1]

    @property
    def backward_message(self) -> TensorVariable:
        return pt.add(*self._backward)[0]

    @property
    def held_out(self) -> TensorVariable:
        return self._law(self._forward.predicted.plus(self._backward))

    @cached_property
    def _future(self) -> Parts:
        """The likelihood of this step and the later ones."""
        return Parts(self.coarse.emission, self.fine.emission).plus(self._backward)

    @cached_property
    def _total(self) -> Parts:
        """The likelihood of the whole sequence, as each step sees it."""
        weights = self._forward.predicted.plus(self._future)
        top = weights.coarse.max(1)
        return Parts(top, self.semiring.sum(weights.below(top), 1))

    def _share(self, weights: Parts) -> TensorVariable:
        """The posterior probability of states that have these weights before their step."""
        top, rest = self._total
        share = pt.exp(self.semiring.divide(weights.plus(self._future).below(top), rest[:, None]))
        return pt.switch(pt.eq(rest, -np.inf)[:, None], 0.0, share)

    @cached_property
    def smoothed(self) -> TensorVariable:
        return self._share(self._forward.predicted)

    @property
    def grad_emission(self) -> TensorVariable:
        return pooled(self.smoothed, self.fine.emission_rows, self.fine.log_emission)

    @property
    def grad_initial(self) -> TensorVariable:
        initial = self.fine.initial
        first = self._share(Parts(self.coarse.before, self.fine.before))[self.fine.starts]
        return finite(first if initial.ndim == 2 else first.sum(0), initial)

    @property
    def grad_transition(self) -> TensorVariable:
        fine, (top, rest) = self.fine, self._total
        no_move = (fine.restart | pt.eq(rest, -np.inf))[:, None]
        later = pt.switch(no_move, -np.inf, self._future.fine - rest[:, None])
        earlier = [fine.previous(x) for x in self._forward.filtered]
        rows = (*earlier, self._future.coarse, later, possible_or_zero(top)[:, None])

        def outer(coarse: Any, rest: Any, next_coarse: Any, next_rest: Any, top: Any) -> Any:
            level = coarse[..., :, None] + next_coarse[..., None, :] - top[..., None]
            return pt.exp(level + (rest[..., :, None] + next_rest[..., None, :]))

        if fine.transition.ndim == 3:
            total = pooled(outer(*rows), fine.transition_rows, fine.transition)
        else:
            total = fine.schedule.total(outer, *rows)
        return finite(total, fine.transition)
