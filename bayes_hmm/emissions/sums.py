"""Weighted sums over the steps, from which families estimate their parameters.

They take arrays, and share long ones among threads. They also take tensors, so that a whole
M-step can be compiled.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_hmm import programs
from bayes_hmm.data.values import extent, has_gaps
from bayes_hmm.parallel import ordered_map
from bayes_hmm.programs import Build, Key, Symbols, namespace

PART = 1 << 20  # Steps times states, for one thread at a time.


def _in_parts(function: Callable[[slice], np.ndarray], weights: np.ndarray) -> np.ndarray:
    if weights.size <= PART:
        return function(slice(None))
    size = PART * len(weights) // weights.size + 1
    parts = [slice(start, start + size) for start in range(0, len(weights), size)]
    return np.sum(list(ordered_map(function, parts)), axis=0)


def summed(key: Key, build: Build, fixed: dict[str, Any], y: Any, weights: Any) -> Any:
    """The sum over the steps that `build` makes of ``"y"``, ``"weights"`` and `fixed`."""
    if namespace(weights) is pt:
        return build({**fixed, "y": y, "weights": weights})[0]
    return _in_parts(
        lambda part: programs.run(key, build, fixed, {"y": y[part], "weights": weights[part]})[0],
        weights,
    )


def weighted_sum(x: Any, weights: Any) -> Any:
    """``(*states, *x's other axes)``, for x with one or two axes."""
    if namespace(weights) is pt:  # The states go last, to fill the lanes.
        products = pt.shape_padright(x, weights.ndim - 1) * pt.expand_dims(
            weights, (1,)[: x.ndim - 1]
        )
        return products.sum(0) if x.ndim == 1 else pt.moveaxis(products.sum(0), 0, -1)
    columns = weights.reshape(len(x), math.prod(weights.shape[1:]))
    # Unlike `@`, `dot` lets other threads run even when its result is small.
    total = _in_parts(lambda part: np.dot(columns[part].T, x[part]), weights)
    return total.reshape(weights.shape[1:] + x.shape[1:])


def totals(weights: Any) -> Any:
    if namespace(weights) is pt:
        return weights.sum(0)
    # A matrix product is NumPy's fastest way to sum columns.
    columns = weights.reshape(len(weights), math.prod(weights.shape[1:]))
    ones = np.ones(min(len(weights), PART + 1))
    total = _in_parts(lambda part: np.dot(ones[: len(columns[part])], columns[part]), weights)
    return total.reshape(weights.shape[1:])


def totals_by_code(codes: Any, weights: Any, count: int) -> Any:
    """``(count, *states)``."""
    if namespace(weights) is pt:
        return pt.zeros((count, *weights.type.shape[1:]))[codes.astype("uint32")].inc(weights)
    codes = codes.astype(np.int64)
    if len(codes) == count and (codes == np.arange(count)).all():
        return weights
    flat = weights.reshape(len(codes), math.prod(weights.shape[1:]))
    pooled = np.column_stack([np.bincount(codes, w, count) for w in flat.T])
    return pooled.reshape(count, *weights.shape[1:])


def squared_errors(y: Any, centre: Any, weights: Any) -> Any:
    """Summed about each state's own centre, so that a large offset costs no precision."""

    def build(s: Symbols) -> list[TensorVariable]:
        error = pt.shape_padright(s["y"], weights.ndim - 1) - s["centre"]
        return [(s["weights"] * error**2).sum(0)]

    return summed("squared_errors", build, {"centre": by_state(centre, weights)}, y, weights)


def by_state(x: Any, weights: Any, *own: int) -> Any:
    """Repeat a parameter that the states share."""
    states = weights.type.shape[1:] if namespace(weights) is pt else weights.shape[1:]
    return x + np.zeros((*states, *own))


def moments(y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each state's total weight, mean and standard deviation."""
    total = totals(weights)
    mean = weighted_sum(y, weights) / total
    return total, mean, np.sqrt(squared_errors(y, mean, weights) / total)


def spreads(y: np.ndarray, counts: np.ndarray) -> tuple[Any, Any]:
    """Two spreads of each column: one to which priors are scaled, and one that ignores outliers.

    The first is the standard deviation, or more if some value is over five of those from the
    mean. A rare state that lies so far out would otherwise be overruled by the prior.
    """
    if y.ndim > 1:
        sd, grain = zip(*(spreads(column, counts) for column in y.T), strict=True)
        return np.array(sd), np.array(grain)
    if has_gaps(y) or not counts.all():
        seen = ~np.isnan(y) & (counts > 0)
        y, counts = y[seen], counts[seen]
    y = np.ascontiguousarray(y, np.float64)
    low, high = extent(y) if len(y) else (0.0, 0.0)
    if low == high:
        size = np.float64(abs(low) or 1.0)
        return size, size
    if not 1e-140 < high - low < 1e140:  # Their squares would leave the range of floats.
        raise ValueError(f"The observations run from {low:g} to {high:g}; change their units")
    _, (mean,), (sd,) = moments(y, counts[:, None])
    wide = max(sd, (high - mean) / 5, (mean - low) / 5)
    gaps = np.diff(np.sort(y[:: 1 + len(y) // 2000]))
    gaps = np.sort(gaps[gaps > 0])
    return wide, min(sd, gaps[len(gaps) // 2] * (len(gaps) + 1)) if len(gaps) else sd
