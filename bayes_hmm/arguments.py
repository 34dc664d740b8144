"""Checks of the plain arguments that users pass."""

from numbers import Real
from typing import Any

import numpy as np


def check_count(name: str, count: Any, least: int = 1) -> None:
    if not isinstance(count, (int, np.integer)) or count < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {count!r}")


def check_amount(name: str, amount: Any) -> None:
    if not isinstance(amount, Real) or not 0 <= float(amount) < np.inf:
        raise ValueError(f"{name} must be zero or positive, not {amount!r}")


def check_probability(name: str, probability: Any) -> None:
    if not isinstance(probability, Real) or not 0 < float(probability) < 1:
        raise ValueError(f"{name} must be a probability between 0 and 1, not {probability!r}")


def generator(random_seed: Any) -> np.random.Generator:
    """A generator that can spawn others, which one made from a `RandomState` cannot."""
    if isinstance(random_seed, np.random.RandomState):
        random_seed = random_seed.randint(2**31, size=4)
    try:
        return np.random.default_rng(random_seed)
    except (TypeError, ValueError):
        raise ValueError(
            "random_seed must be a whole number, zero or more, or a numpy.random.Generator, "
            f"not {random_seed!r}"
        ) from None
