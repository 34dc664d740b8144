"""Every quantity that can be read off the forward scan and its mirror image."""

from functools import cached_property, reduce

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_hmm.core.compiler import recur
from bayes_hmm.core.scan import Chain, Sweep, sweep, walk_back
from bayes_hmm.core.semirings import Log, Semiring, possible_or_zero

# While scales stay above SAFE and weights below HEAVIEST, what underflow loses in one step
# (1e-308 * HEAVIEST / SAFE) is below FLOOR. docs/algorithms.md has the argument.
SAFE, HEAVIEST, FLOOR = 1e-80, 1e20, 1e-200
_LARGEST = 1e300
# Up to here two scans in one loop hide each other's latency; beyond, they compete for the cache.
_SIDE_BY_SIDE_STATES = 8


class Messages:
    """Graphs for the results of one model on concatenated sequences.

    Parameters
    ----------
    wanted
        The names of the properties that will be read, so that nothing else is stored.
    initial
        (K,), or one row per sequence.
    transition, log_emission
        One entry per step, or a table that `transition_rows` or `emission_rows` indexes.
        `transition` may also be a single (K, K).
    starts
        The first step of each sequence.
    before, after
        Log weights on the first and last states of each sequence. They carry messages between
        the pieces of a long sequence, and are zero otherwise.
    """

    def __init__(
        self,
        semiring: Semiring,
        wanted: tuple[str, ...],
        *,
        initial: TensorVariable,
        transition: TensorVariable,
        log_emission: TensorVariable,
        starts: TensorVariable,
        before: TensorVariable,
        after: TensorVariable,
        transition_rows: TensorVariable | None = None,
        emission_rows: TensorVariable | None = None,
    ) -> None:
        self.semiring, self.wanted, self.starts = semiring, set(wanted), starts
        self.initial, self.transition, self.log_emission = initial, transition, log_emission
        self.transition_rows, self.emission_rows = transition_rows, emission_rows
        self.before, self.after = before, after
        self.k = log_emission.type.shape[-1]
        self.n_steps = (log_emission if emission_rows is None else emission_rows).shape[0]
        shift = possible_or_zero(log_emission.max(1))
        self.shift = _rows(shift, emission_rows)
        self.emission = _rows(semiring.from_log(log_emission - shift[:, None]), emission_rows)
        self.restart = self._flags(starts)

    def _flags(self, steps: TensorVariable) -> TensorVariable:
        return pt.alloc(np.False_, self.n_steps)[steps].set(np.True_)

    @cached_property
    def _moves(self) -> TensorVariable:
        return self.semiring.from_probability(self.transition)

    @cached_property
    def forward_chain(self) -> Chain:
        ring = self.semiring
        initial = ring.times(ring.from_probability(self.initial), ring.from_log(self.before))
        if initial.ndim == 2:
            initial = pt.alloc(np.float64(0), self.n_steps, self.k)[self.starts].set(initial)
        return Chain(initial, _rows(self._moves, self.transition_rows), self.emission, self.restart)

    @cached_property
    def backward_chain(self) -> Chain:
        """The same chain in reversed time, with its matrices transposed."""
        moves = self._moves.mT
        if moves.ndim == 3:
            following = pt.minimum(pt.arange(self.n_steps) + 1, self.n_steps - 1)[::-1]
            rows = self.transition_rows
            moves = moves[following if rows is None else rows[following]]
        last = self.semiring.from_log(self.after)
        return Chain(last, moves, self.emission[::-1], self._flags(self.starts - 1)[::-1])

    @cached_property
    def _sweeps(self) -> list[Sweep]:
        chains = [self.forward_chain]
        keep: list[str | None] = [None]
        if self.wanted & {"smoothed", "grad_emission", "filtered", "log_filtered", "path"}:
            keep = ["filtered"]
        if "held_out" in self.wanted:
            keep = ["predicted"]
        if self.wanted & {"smoothed", "grad_emission", "held_out", "backward_message"}:
            chains, keep = [*chains, self.backward_chain], [*keep, "predicted"]
        if self.k <= _SIDE_BY_SIDE_STATES:
            return sweep(self.semiring, chains, keep)
        return [sweep(self.semiring, [c], [kept])[0] for c, kept in zip(chains, keep, strict=True)]

    @property
    def scale(self) -> TensorVariable:
        return self._sweeps[0].scale

    @property
    def _forward(self) -> TensorVariable:
        return self._sweeps[0].rows

    @cached_property
    def _backward(self) -> TensorVariable:
        return self._sweeps[1].rows[::-1]

    @cached_property
    def increments(self) -> TensorVariable:
        """``log p(y_t | earlier y)``."""
        return self.semiring.to_log(self.scale) + self.shift

    @property
    def log_likelihood(self) -> TensorVariable:
        return self.increments.sum()

    @property
    def filtered(self) -> TensorVariable:
        return self.semiring.to_probability(self._forward)

    @property
    def log_filtered(self) -> TensorVariable:
        return self.semiring.to_log(self._forward)

    @property
    def path(self) -> TensorVariable:
        return walk_back(self._forward, self.backward_chain)

    @property
    def forward_message(self) -> TensorVariable:
        """The log law of the last state, before its observation."""
        return self.semiring.to_log(self._sweeps[0].last.predicted)

    @property
    def backward_message(self) -> TensorVariable:
        """The log likelihood of the later observations given the first state, up to a constant."""
        return self.semiring.to_log(self._sweeps[1].last.predicted)

    @cached_property
    def _overlap(self) -> TensorVariable:
        return self.semiring.sum(self.semiring.times(self._forward, self._backward), 1)

    @cached_property
    def _posterior(self) -> TensorVariable:
        ring = self.semiring
        return ring.divide(ring.times(self._forward, self._backward), self._overlap[:, None])

    @cached_property
    def smoothed(self) -> TensorVariable:
        return self.semiring.to_probability(self._posterior)

    @property
    def held_out(self) -> TensorVariable:
        """``log P(state_t | every y but y_t)``."""
        return self.semiring.to_log(self._posterior)

    @property
    def grad_emission(self) -> TensorVariable:
        return _pooled(self.smoothed, self.emission_rows, self.log_emission)

    @cached_property
    def _grad_predicted(self) -> TensorVariable:
        """The gradient with respect to each step's predicted law, in the semiring's terms."""
        ring = self.semiring
        total = ring.times(self.scale, self._overlap)[:, None]
        # An impossible sequence has no gradient.
        future = ring.divide(ring.times(self.emission, self._backward), total)
        return pt.switch(total > ring.zero, future, ring.zero) if isinstance(ring, Log) else future

    @property
    def grad_initial(self) -> TensorVariable:
        ring = self.semiring
        first = ring.times(self._grad_predicted[self.starts], ring.from_log(self.before))
        first = ring.to_probability(first)
        return _finite(first if self.initial.ndim == 2 else first.sum(0))

    @property
    def grad_transition(self) -> TensorVariable:
        ring = self.semiring
        earlier = self._forward[pt.maximum(pt.arange(self.n_steps) - 1, 0)]
        later = pt.switch(self.restart[:, None], ring.zero, self._grad_predicted)

        def outer(a: TensorVariable, b: TensorVariable) -> TensorVariable:
            return ring.to_probability(ring.times(a[..., :, None], b[..., None, :]))

        if self.transition.ndim == 3:
            return _finite(_pooled(outer(earlier, later), self.transition_rows, self.transition))
        if not isinstance(ring, Log):
            return earlier.T @ later
        # A running sum, because backends that do not fuse would store T x K x K terms.
        (total,), _ = recur(
            lambda rows, carries: ([carries[0] + outer(*rows)], []),
            [(earlier, 1), (later, 1)],
            [pt.constant(np.zeros((self.k, self.k)))],
        )
        return _finite(total)

    @cached_property
    def in_range(self) -> TensorVariable:
        """Whether no scaled quantity came near the ends of the floating-point range."""
        sizes = [self._overlap] if len(self._sweeps) == 2 else []
        sizes += [result.scale for result in self._sweeps]
        checks = [(x > SAFE) & (x < 1 / SAFE) for x in sizes]
        light = (self.transition.max() < HEAVIEST) & (self.initial.max() < HEAVIEST)
        return reduce(pt.and_, checks).all() & light

    @property
    def dense(self) -> TensorVariable:
        """Whether every state was always reachable with far more mass than underflow can lose."""
        sweeps = (
            self._sweeps if self.wanted & {"held_out", "backward_message"} else self._sweeps[:1]
        )
        return pt.stack([result.last.least.min() for result in sweeps]).min() > SAFE

    def agrees_with_upper_bound(self, scale: TensorVariable) -> TensorVariable:
        """Whether adding more than underflow can lose, at every step, changes nothing."""
        (bound,) = sweep(self.semiring, [self.forward_chain], [None], FLOOR)
        excess = (bound.scale - scale) / scale
        return (abs(excess) < 1e-13).all() & (excess.sum() < 1e-11)


def _rows(table: TensorVariable, rows: TensorVariable | None) -> TensorVariable:
    return table if rows is None else table[rows]


def _pooled(
    x: TensorVariable, rows: TensorVariable | None, table: TensorVariable
) -> TensorVariable:
    return x if rows is None else pt.zeros_like(table)[rows].inc(x)


def _finite(gradient: TensorVariable) -> TensorVariable:
    """At a zero weight the gradient can overflow, and the chain rule would turn that into NaN."""
    return pt.minimum(gradient, _LARGEST)
