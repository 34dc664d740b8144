"""Every quantity that can be read off the forward scan and its mirror image."""

from functools import cached_property, reduce

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_hmm.core.scan import IN_ORDER, Chain, Schedule, Sweep
from bayes_hmm.core.semirings import Log, Semiring, possible_or_zero

# While scales stay above SAFE and weights below HEAVIEST, what underflow loses in one step
# (1e-307 * K * HEAVIEST**2 / SAFE) is below FLOOR. docs/algorithms.md has the argument.
SAFE, HEAVIEST, FLOOR = 1e-80, 1e10, 1e-200
_LARGEST = 1e300
# Beside a log weight of this size, others lose 1e-11.
DEEPEST = -1e5
_NEED_FILTERED = {"filtered", "log_filtered", "scores"}
_NEED_POSTERIOR = {"smoothed", "grad_initial", "grad_transition", "grad_emission"}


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
    densities
        The property of that name, if another pass has already worked it out.
    schedule
        The order in which the steps are taken.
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
        densities: TensorVariable | None = None,
        schedule: Schedule = IN_ORDER,
    ) -> None:
        self.semiring, self.wanted, self.starts = semiring, set(wanted), starts
        self.initial, self.transition, self.log_emission = initial, transition, log_emission
        self.transition_rows, self.emission_rows = transition_rows, emission_rows
        self.before, self.after, self.schedule = before, after, schedule
        self.k = log_emission.type.shape[-1]
        steps = log_emission if emission_rows is None else emission_rows
        self.n_steps = steps.type.shape[0] or steps.shape[0]
        shift = possible_or_zero(log_emission.max(1))
        self.shift = _rows(shift, emission_rows)
        if densities is None:
            densities = semiring.from_log(log_emission - shift[:, None])
        self.densities, self.emission = densities, _rows(densities, emission_rows)
        self.restart = self._flags(starts)

    def _flags(self, steps: TensorVariable) -> TensorVariable:
        return pt.alloc(np.False_, self.n_steps)[steps].set(np.True_)

    def previous(self, rows: TensorVariable) -> TensorVariable:
        """The row before each. The first step, which is a restart, has its own."""
        return rows[pt.maximum(pt.arange(self.n_steps) - 1, 0)]

    @cached_property
    def _moves(self) -> TensorVariable:
        return self.semiring.from_probability(self.transition)

    @cached_property
    def _first(self) -> TensorVariable:
        ring = self.semiring
        return ring.times(ring.from_probability(self.initial), ring.from_log(self.before))

    @cached_property
    def _last(self) -> TensorVariable:
        return self.semiring.from_log(self.after)

    @cached_property
    def forward_chain(self) -> Chain:
        initial = self._first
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
        return Chain(self._last, moves, self.emission[::-1], self._flags(self.starts - 1)[::-1])

    @cached_property
    def _sweeps(self) -> list[Sweep]:
        """Forwards, backwards if anything needs that, and then any upper bound."""
        chains = [self.forward_chain]
        keep: list[str | None] = [None]
        if self.wanted & (_NEED_FILTERED | _NEED_POSTERIOR):
            keep = ["filtered"]
        if "path" in self.wanted:
            keep = ["joint"]
        if "held_out" in self.wanted:
            keep = ["predicted"]
        if self.wanted & {*_NEED_POSTERIOR, "held_out", "backward_message"}:
            chains, keep = [*chains, self.backward_chain], [*keep, "predicted"]
        floors = [0.0] * len(chains)
        if "bounded" in self.wanted:
            chains, keep, floors = [*chains, self.forward_chain], [*keep, None], [*floors, FLOOR]
        return self.schedule.sweep(self.semiring, chains, keep, floors)

    @property
    def scale(self) -> TensorVariable:
        return self._sweeps[0].scale

    @cached_property
    def _forward(self) -> TensorVariable:
        """The filtered laws, which are not stored when the predicted or joint ones are."""
        ring, rows = self.semiring, self._sweeps[0].rows
        if "held_out" in self.wanted:
            return ring.divide(ring.times(rows, self.emission), self.scale[:, None])
        return ring.divide(rows, self.scale[:, None]) if "path" in self.wanted else rows

    @cached_property
    def _backward(self) -> TensorVariable:
        rows: TensorVariable = self._sweeps[1].rows
        return rows[::-1]

    @cached_property
    def increments(self) -> TensorVariable:
        """``log p(y_t | earlier y)``."""
        return self.semiring.to_log(self.scale) + self.shift

    @property
    def log_likelihood(self) -> TensorVariable:
        return self.increments.sum()

    @property
    def possibility(self) -> TensorVariable:
        """Finite where `log_likelihood` is, at less cost: a pass that is `in_range` is finite."""
        return self.log_likelihood if isinstance(self.semiring, Log) else pt.constant(np.float64(0))

    @property
    def filtered(self) -> TensorVariable:
        return self.semiring.to_probability(self._forward)

    @property
    def log_filtered(self) -> TensorVariable:
        return self.semiring.to_log(self._forward)

    @property
    def scores(self) -> TensorVariable:
        """`log_filtered` up to a constant in each step, for the walk back."""
        return self.log_filtered

    @property
    def path(self) -> TensorVariable:
        return self.walk_back(self._sweeps[0].rows)

    def walk_back(self, scores: TensorVariable) -> TensorVariable:
        """Pick the best state at each step, from the last to the first, in a semiring of logs.

        With forward scores from the max-plus semiring this gives the Viterbi path; with log
        filtered probabilities plus Gumbel noise, a draw from the posterior.
        """
        return self.schedule.walk(self.backward_chain._replace(emission=scores[::-1]))[::-1]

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
    def _held_out_overlap(self) -> TensorVariable:
        return self.semiring.sum(self.semiring.times(self._sweeps[0].rows, self._backward), 1)

    def _posterior(self, forward: TensorVariable, overlap: TensorVariable) -> TensorVariable:
        return self.semiring.divide(self.semiring.times(forward, self._backward), overlap[:, None])

    @cached_property
    def smoothed(self) -> TensorVariable:
        return self.semiring.to_probability(self._posterior(self._forward, self._overlap))

    @property
    def held_out(self) -> TensorVariable:
        """``log P(state_t | every y but y_t)``."""
        return self.semiring.to_log(self._posterior(self._sweeps[0].rows, self._held_out_overlap))

    @property
    def grad_emission(self) -> TensorVariable:
        return pooled(self.smoothed, self.emission_rows, self.log_emission)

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
        return finite(first if self.initial.ndim == 2 else first.sum(0), self.initial)

    @property
    def grad_transition(self) -> TensorVariable:
        ring = self.semiring
        earlier = self.previous(self._forward)
        later = pt.switch(self.restart[:, None], ring.zero, self._grad_predicted)

        def outer(a: TensorVariable, b: TensorVariable) -> TensorVariable:
            return ring.to_probability(ring.times(a[..., :, None], b[..., None, :]))

        if self.transition.ndim == 3:
            total = pooled(outer(earlier, later), self.transition_rows, self.transition)
        elif isinstance(ring, Log):
            total = self.schedule.total(outer, earlier, later)
        else:
            total = earlier.T @ later
        return finite(total, self.transition) if isinstance(ring, Log) else total

    @cached_property
    def in_range(self) -> TensorVariable:
        """Whether no scaled quantity came near the ends of the floating-point range."""
        sizes = [result.scale for result in self._sweeps]
        sizes += [self._overlap] if self.wanted & _NEED_POSTERIOR else []
        sizes += [self._held_out_overlap] if "held_out" in self.wanted else []
        checks = [(x > SAFE) & (x < 1 / SAFE) for x in sizes]
        weights = [self.transition, self.initial, self._first, pt.exp(self.before), self._last]
        light = [x.max() < HEAVIEST for x in weights]
        return reduce(pt.and_, light, reduce(pt.and_, checks).all())

    @property
    def depth(self) -> TensorVariable:
        """The least log scale of a possible step: how far down the scan has had to reach."""
        if not isinstance(self.semiring, Log):
            return pt.constant(np.log(SAFE))
        return possible_or_zero(self.scale).min()

    @property
    def precise(self) -> TensorVariable:
        """Whether a pass in logs added no weight to one that swamps it, and met no NaN."""
        weights = [((x >= 0) & (x < np.inf)).all() for x in (self.initial, self.transition)]
        logs = [(x < np.inf).all() for x in (self.log_emission, self.before, self.after)]
        return reduce(pt.and_, [*weights, *logs], self.depth > DEEPEST)

    @property
    def dense(self) -> TensorVariable:
        """Whether every state was always reachable with far more mass than underflow can lose."""
        sweeps = self._sweeps[: 2 if self.wanted & {"held_out", "backward_message"} else 1]
        checks = [result.last.least.min() > SAFE for result in sweeps]
        if self.wanted & {"held_out", "forward_message", "backward_message"}:
            # These can be the weights at a sequence's ends themselves, which no move precedes.
            ruled_out = pt.eq(self.initial, 0) | pt.eq(self.before, -np.inf)
            checks.append((ruled_out | (self._first > SAFE)).all())
            checks.append((pt.eq(self.after, -np.inf) | (self._last > SAFE)).all())
        return reduce(pt.and_, checks)

    @property
    def bounded(self) -> TensorVariable:
        """Whether adding more than underflow can lose, at every step, changes nothing."""
        return _agree(self.scale, self._sweeps[-1].scale)

    def bounds(self, scale: TensorVariable) -> TensorVariable:
        """`bounded`, for the scales of a pass that has already been made."""
        (bound,) = self.schedule.sweep(self.semiring, [self.forward_chain], [None], [FLOOR])
        return _agree(scale, bound.scale)


def _agree(scale: TensorVariable, bound: TensorVariable) -> TensorVariable:
    excess = (bound - scale) / scale
    return (abs(excess) < 1e-13).all() & (excess.sum() < 1e-11)


def _rows(table: TensorVariable, rows: TensorVariable | None) -> TensorVariable:
    return table if rows is None else table[rows]


def pooled(x: TensorVariable, rows: TensorVariable | None, table: TensorVariable) -> TensorVariable:
    return x if rows is None else pt.zeros_like(table)[rows].inc(x)


def finite(gradient: TensorVariable, weights: TensorVariable) -> TensorVariable:
    """At a zero weight the gradient can overflow, and the chain rule would turn that into NaN."""
    return pt.minimum(gradient, pt.switch(weights > 0, np.finfo(float).max, _LARGEST))
