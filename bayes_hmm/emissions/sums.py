"""Weighted sums over the steps, from which families estimate their parameters."""

import math
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_hmm import programs
from bayes_hmm.programs import Symbols


def weighted_sum(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """``(*states, *x's other axes)``. A matrix product is the fastest way to sum columns."""
    columns = weights.reshape(len(x), math.prod(weights.shape[1:]))
    return (columns.T @ x).reshape(weights.shape[1:] + x.shape[1:])


def totals(weights: np.ndarray) -> np.ndarray:
    return weighted_sum(np.ones(len(weights)), weights)


def squared_errors(y: np.ndarray, centre: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Summed about each state's own centre, so that a large offset costs no precision."""

    def build(s: Symbols) -> list[TensorVariable]:
        error = pt.shape_padright(s["y"], centre.ndim) - s["centre"]
        return [(s["weights"] * error**2).sum(0)]

    centre = np.full(weights.shape[1:], centre)
    long = {"y": y, "weights": weights}
    return programs.run("squared_errors", build, {"centre": centre}, long)[0]


def moments(y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each state's total weight, mean and standard deviation."""
    total = totals(weights)
    mean = weighted_sum(y, weights) / total
    return total, mean, np.sqrt(squared_errors(y, mean, weights) / total)


def spreads(y: np.ndarray, counts: np.ndarray) -> tuple[Any, Any]:
    """The standard deviation of each column, and a spread that outliers do not inflate."""
    if y.ndim > 1:
        sd, grain = zip(*(spreads(column, counts) for column in y.T), strict=True)
        return np.array(sd), np.array(grain)
    if not (seen := ~np.isnan(y) & (counts > 0)).all():
        y, counts = y[seen], counts[seen]
    y = np.ascontiguousarray(y, np.float64)
    if not len(y) or y.min() == y.max():
        size = np.float64(abs(y).max(initial=0.0) or 1.0)
        return size, size
    sd = np.sqrt(np.square(y - y @ counts / counts.sum()) @ counts / counts.sum())
    gaps = np.diff(np.sort(y[:: 1 + len(y) // 2000]))
    gaps = np.sort(gaps[gaps > 0])
    return sd, min(sd, gaps[len(gaps) // 2] * (len(gaps) + 1)) if len(gaps) else sd
