"""The three arithmetics in which the forward algorithm runs."""

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

_LOWEST = np.finfo(np.float64).min


class Scaled:
    """Probabilities, renormalised at each step. Fast, but a state can underflow."""

    zero, one = 0.0, 1.0

    def times(self, a: TensorVariable, b: TensorVariable) -> TensorVariable:
        return a * b

    def divide(self, a: TensorVariable, b: TensorVariable) -> TensorVariable:
        return a * (1.0 / b)

    def sum(self, x: TensorVariable, axis: int) -> TensorVariable:
        return x.sum(axis)

    def from_probability(self, p: TensorVariable) -> TensorVariable:
        return p

    def to_probability(self, x: TensorVariable) -> TensorVariable:
        return x

    def from_log(self, log_p: TensorVariable) -> TensorVariable:
        return pt.exp(log_p)

    def to_log(self, x: TensorVariable) -> TensorVariable:
        return pt.log(x)


class Log(Scaled):
    """Log probabilities. Exact, at the cost of an ``exp`` for every pair of states."""

    zero, one = -np.inf, 0.0

    def times(self, a: TensorVariable, b: TensorVariable) -> TensorVariable:
        return a + b

    def divide(self, a: TensorVariable, b: TensorVariable) -> TensorVariable:
        return a - pt.maximum(_LOWEST, b)  # Finite, so that 0 / 0 is 0 and not NaN.

    def sum(self, x: TensorVariable, axis: int) -> TensorVariable:
        top = possible_or_zero(x.max(axis))
        return top + pt.log(pt.exp(x - pt.expand_dims(top, axis)).sum(axis))

    def from_probability(self, p: TensorVariable) -> TensorVariable:
        return pt.log(p)

    def to_probability(self, x: TensorVariable) -> TensorVariable:
        return pt.exp(x)

    def from_log(self, log_p: TensorVariable) -> TensorVariable:
        return log_p

    def to_log(self, x: TensorVariable) -> TensorVariable:
        return x


class MaxPlus(Log):
    """The log probability of the best path, in place of the sum over paths."""

    def sum(self, x: TensorVariable, axis: int) -> TensorVariable:
        return x.max(axis)


type Semiring = Scaled
SEMIRINGS: dict[str, Semiring] = {"scaled": Scaled(), "log": Log(), "max": MaxPlus()}


def possible_or_zero(log_p: TensorVariable) -> TensorVariable:
    """Replace ``-inf`` with 0, so that subtracting it never gives NaN."""
    return pt.switch(log_p > -np.inf, log_p, 0.0)
