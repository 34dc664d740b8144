"""The forward algorithm, written once, and the walk back along its output."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_hmm.core.compiler import recur
from bayes_hmm.core.semirings import Semiring

# Up to here two scans in one loop hide each other's latency; beyond, they compete for the cache.
ONE_LOOP_STATES = 8
_PICK_AHEAD_STATES = 6
RANKS = (1, 2, 1, 0)  # Of a chain's fields within one step.


class Chain(NamedTuple):
    """What the scan reads, in a semiring's terms. Anything may have a leading time axis."""

    initial: TensorVariable  # (K,)
    transition: TensorVariable  # (K, K), leading into the step
    emission: TensorVariable  # (K,)
    restart: TensorVariable  # (), whether the step begins a sequence


class Carry(NamedTuple):
    """What one step hands to the next."""

    predicted: TensorVariable  # The law of the state given earlier steps.
    joint: TensorVariable  # That law times the emission.
    scale: TensorVariable  # The sum of the joint: the likelihood of this step.
    least: TensorVariable  # The smallest that each state's prediction has been after a move.


class Sweep(NamedTuple):
    last: Carry
    scale: TensorVariable  # (T,)
    rows: TensorVariable | None  # (T, K), predicted, joint or filtered


def step(semiring: Semiring, chain: Chain, previous: Carry, floor: float = 0.0) -> Carry:
    """Advance the forward algorithm by one observation."""
    moved = semiring.sum(semiring.times(previous.joint[:, None], chain.transition), 0)
    # Normalising after the move, not before, lets the processor do both at once.
    moved = semiring.divide(moved, previous.scale)
    predicted = pt.switch(chain.restart, chain.initial, moved)
    predicted = predicted + floor if floor else predicted
    joint = semiring.times(predicted, chain.emission)
    least = pt.minimum(previous.least, pt.switch(chain.restart, np.inf, moved))
    return Carry(predicted, joint, semiring.sum(joint, 0), least)


def stored(semiring: Semiring, carry: Carry, keep: str | None) -> list[TensorVariable]:
    """What a sweep stores of one step: its scale, and the row that `keep` names."""
    rows = carry._asdict() | {"filtered": semiring.divide(carry.joint, carry.scale)}
    return [carry.scale, rows[keep]] if keep else [carry.scale]


def first_carry(semiring: Semiring, k: int) -> list[np.ndarray]:
    """A `Carry` to begin with. The first step restarts, so only `least` matters."""
    one = np.full(k, semiring.one)
    return [one, one, np.array(semiring.one), np.full(k, np.inf)]


def pick(chain: Chain, later: TensorVariable) -> TensorVariable:
    """The best state at a step, given the one picked after it. Ties go to the lowest."""
    k = chain.emission.type.shape[-1]
    # With few states, picking for every possible successor need not wait for the actual one.
    ahead = k <= _PICK_AHEAD_STATES
    moves = chain.transition.T if ahead else chain.transition[later][:, None]
    total = chain.emission[:, None] + pt.switch(chain.restart, chain.initial[:, None], moves)
    return total.argmax(0).astype("uint32")[later if ahead else 0]


class Schedule:
    """The order in which the steps are taken: one after another, unless a subclass knows better."""

    def sweep(
        self,
        semiring: Semiring,
        chains: Sequence[Chain],
        keep: Sequence[str | None],
        floors: Sequence[float],
    ) -> list[Sweep]:
        """Scan `step` over chains of one length.

        `keep` names the rows to store for each chain: a field of `Carry`, "filtered" or None.
        `floors` says what `step` adds to each chain's predictions.
        """
        k = chains[0].emission.type.shape[-1]
        if k > ONE_LOOP_STATES and len(chains) > 1:
            each = zip(chains, keep, floors, strict=True)
            return [self.sweep(semiring, [x], [kept], [floor])[0] for x, kept, floor in each]

        def steps(operands: list, carries: list) -> tuple[list, list]:
            carried: list[TensorVariable] = []
            rows = []
            for i, kept in enumerate(keep):
                part = slice(4 * i, 4 * i + 4)
                new = step(semiring, Chain(*operands[part]), Carry(*carries[part]), floors[i])
                carried += new
                rows += stored(semiring, new, kept)
            return carried, rows

        operands = [pair for chain in chains for pair in zip(chain, RANKS, strict=True)]
        start = [pt.constant(x, dtype="float64") for x in first_carry(semiring, k)]
        carries, rows = recur(steps, operands, start * len(chains))
        rest = iter(rows)
        return [
            Sweep(Carry(*carries[4 * i : 4 * i + 4]), next(rest), next(rest) if kept else None)
            for i, kept in enumerate(keep)
        ]

    def walk(self, chain: Chain) -> TensorVariable:
        """Scan `pick` over a chain."""

        def picks(operands: list, carries: list) -> tuple[list, list]:
            state = pick(Chain(*operands), *carries)
            return [state], [state]

        # Where each pick must wait for the last, guess that the state has stayed the same.
        waits = chain.emission.type.shape[-1] > _PICK_AHEAD_STATES
        operands = list(zip(chain, RANKS, strict=True))
        _, (path,) = recur(picks, operands, [pt.constant(np.uint32(0))], speculate=waits)
        return path.astype("int64")

    def total(self, term: Callable[..., TensorVariable], *rows: TensorVariable) -> TensorVariable:
        """Sum the (K, K) matrices ``term(a[t], b[t], ...)``, without storing all T of them."""
        zeros = pt.constant(np.zeros(rows[0].type.shape[-1:] * 2))
        (total,), _ = recur(
            lambda row, carries: ([carries[0] + term(*row)], []), [(x, 1) for x in rows], [zeros]
        )
        return total


IN_ORDER = Schedule()
