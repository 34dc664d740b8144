"""Maximise a smooth function over a `Space` with L-BFGS."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayes_hmm.parameters.space import Space

type Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]  # Its value and gradient.

_PROBES, _NUDGE = 4, 1e-5
_FLATTEST = 0.1  # No unit is longer than about 3, however little the data says.


def ascend(
    function: Objective,
    space: Space,
    iterations: int,
    tolerance: float,
    patience: int = 3,
    guide: Objective | None = None,
) -> tuple[np.ndarray, list[float]]:
    """Climb from the anchor until `patience` iterations together gain less than `tolerance`.

    Steps are scaled to the curvature of `function`, or of a cheaper `guide` of much the same shape.
    """
    from scipy.optimize import Bounds, minimize

    low, high = space.bounds()
    best = start = np.clip(space.theta(space.anchor), low, high)
    unit = _units(guide or function, start)
    history: list[float] = []
    first: list[float] = []

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = function(start + unit * x)
        if not first:
            first.append(value if np.isfinite(value) else 0.0)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return 1e3 + abs(first[0]), np.zeros_like(x)  # The line search cannot take inf.
        return first[0] - value, -unit * gradient

    def record(intermediate_result: Any) -> None:
        nonlocal best
        best = start + unit * intermediate_result.x
        history.append(first[0] - intermediate_result.fun)
        if len(history) > patience and history[-1] - history[-1 - patience] < tolerance:
            raise StopIteration

    bounded = np.isfinite([low, high]).any()
    minimize(
        loss,
        np.zeros(space.size),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds((low - start) / unit, (high - start) / unit) if bounded else None,
        callback=record,
        options={"maxiter": iterations, "ftol": 0.0, "gtol": 1e-9, "maxcor": 20, "maxls": 15},
    )
    return best, history


def _units(function: Objective, theta: np.ndarray) -> np.ndarray:
    """Distances over which `function` bends by about 1, from how its gradient takes nudges."""
    nudges = np.random.default_rng(0).choice([-_NUDGE, _NUDGE], (_PROBES, len(theta)))
    gradients = np.array([function(x)[1] for x in (theta, *(theta + nudges))])
    with np.errstate(invalid="ignore", over="ignore"):
        curvature = np.sqrt(np.mean(np.square(gradients[1:] - gradients[0]), 0)) / _NUDGE
    return np.where(np.isfinite(curvature), np.maximum(curvature, _FLATTEST), 1.0) ** -0.5
