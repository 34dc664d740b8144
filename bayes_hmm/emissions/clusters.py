"""Rough, randomised clustering, from which searches start."""

import numpy as np


def standardised(points: np.ndarray) -> np.ndarray:
    """Columns with mean 0 and variance 1, and 0 in the gaps."""
    seen = ~np.isnan(points)
    count = np.maximum(seen.sum(0), 1)
    centred = np.where(seen, points - np.nansum(points, 0) / count, 0.0)
    sd = np.sqrt(np.square(centred).sum(0) / count)
    # Rounded, so that a change of units cannot break a tie another way.
    return np.round(centred / np.where(sd > 0, sd, 1.0), 5)


def nearest_centre(
    points: np.ndarray,
    count: int,
    rng: np.random.Generator,
    weights: np.ndarray | None = None,
    rounds: int = 3,
) -> np.ndarray:
    """Label points by k-means, from centres that are drawn far apart (k-means++)."""
    weights = np.ones(len(points)) if weights is None else weights + 1e-12
    distance = np.ones(len(points))
    centres = np.empty((count, points.shape[1]))
    for number in range(count):
        upto = np.cumsum(weights * (distance + 1e-12))
        centres[number] = points[min(upto.searchsorted(rng.random() * upto[-1]), len(points) - 1)]
        gap = np.square(points - centres[number]).sum(1)
        distance = np.minimum(distance, gap) if number else gap
    for remaining in range(rounds, -1, -1):
        labels = (np.square(centres).sum(1) - 2 * points @ centres.T).argmin(1)
        if remaining:
            total = np.bincount(labels, weights, count)[:, None]
            sums = np.column_stack([np.bincount(labels, weights * x, count) for x in points.T])
            centres = np.where(total > 0, sums / np.maximum(total, 1e-300), centres)
    return labels
