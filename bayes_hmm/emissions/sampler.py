"""Draw from a PyMC distribution with a NumPy generator."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
from pymc.pytensorf import find_rng_nodes
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable

from bayes_hmm import programs


def sampler(inputs: list[TensorVariable], drawn: TensorVariable) -> Callable:
    """Return ``draw(rng, *inputs)``. NumPy draws whole arrays, so Numba would gain nothing."""
    op = drawn.owner.op
    if isinstance(op, RandomVariable) and [*op.dist_params(drawn.owner)] == inputs:
        return lambda rng, *arrays: np.asarray(op.rng_fn(rng, *arrays, None), drawn.dtype)
    function = pm.compile(inputs, drawn, mode=programs.PYTHON, on_unused_input="ignore")
    generators, lock = find_rng_nodes([drawn]), threading.Lock()

    def draw(rng: np.random.Generator, *arrays: Any) -> np.ndarray:
        with lock:
            for generator in generators:
                generator.set_value(np.random.default_rng(rng.integers(2**63)), borrow=True)
            return function(*arrays)

    return draw
