"""The forward algorithm, written once, and the walk back along its output."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_hmm.core.compiler import recur
from bayes_hmm.core.semirings import Semiring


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
    rows: TensorVariable | None  # (T, K), predicted or filtered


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


def sweep(
    semiring: Semiring, chains: Sequence[Chain], keep: Sequence[str | None], floor: float = 0.0
) -> list[Sweep]:
    """Scan `step` over chains of one length, side by side.

    `keep` names the rows to store for each chain: ``"predicted"``, ``"filtered"`` or None.
    """
    k = chains[0].emission.type.shape[-1]
    one = pt.constant(np.full(k, semiring.one))
    start = Carry(one, one, pt.constant(np.float64(semiring.one)), pt.constant(np.full(k, np.inf)))

    def steps(operands: list, carries: list) -> tuple[list, list]:
        carried, rows = [], []
        for i, kept in enumerate(keep):
            part = slice(4 * i, 4 * i + 4)
            new = step(semiring, Chain(*operands[part]), Carry(*carries[part]), floor)
            stored = {"predicted": new.predicted, "filtered": semiring.divide(new.joint, new.scale)}
            carried += new
            rows += [new.scale, stored[kept]] if kept else [new.scale]
        return carried, rows

    operands = [pair for chain in chains for pair in zip(chain, (1, 2, 1, 0), strict=True)]
    carries, rows = recur(steps, operands, [*start] * len(chains))
    remaining = iter(rows)
    return [
        Sweep(
            Carry(*carries[4 * i : 4 * i + 4]), next(remaining), next(remaining) if kept else None
        )
        for i, kept in enumerate(keep)
    ]


def walk_back(scores: TensorVariable, backward: Chain) -> TensorVariable:
    """Pick the best state at each step, given the one picked after it. Ties go to the lowest.

    `backward` is the chain in reversed time, in logs. With forward scores from the max-plus
    semiring this gives the Viterbi path; with log filtered probabilities plus Gumbel noise, a
    draw from the posterior.
    """
    k = scores.type.shape[-1]

    def pick(operands: list, carries: list) -> tuple[list, list]:
        chain, (later,) = Chain(*operands), carries
        total = chain.emission + pt.switch(chain.restart, chain.initial, chain.transition[later])
        state = pt.switch(total < total.max(), float(k), np.arange(k, dtype=float)).min()
        return [state.astype("int64")], [state.astype("int64")]

    chain = backward._replace(emission=scores[::-1])
    first = pt.constant(np.int64(0))
    _, (path,) = recur(pick, list(zip(chain, (1, 2, 1, 0), strict=True)), [first])
    return path[::-1]
