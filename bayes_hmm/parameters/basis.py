"""Coordinates for a regression's coefficients that depend only on what its columns span.

A coordinate is the root mean square of the predictor along one of some orthogonal directions. So
moving a covariate's zero, changing its units or recoding a factor at most rotates them.
"""

from typing import NamedTuple

import numpy as np

_BLOCK = 1 << 14  # Rows at a time, so that long data is not copied whole.
_WORST = 2e12  # The condition number beyond which a column is rounding error of the others.


class Basis(NamedTuple):
    """Arrays over the terms, after the parameter's own axes wherever they differ along those."""

    to_coordinates: np.ndarray  # A matrix that multiplies the coefficients from the right.
    to_coefficients: np.ndarray  # Its inverse. Known coefficients are their own coordinates.
    ones: np.ndarray  # The coordinates of a predictor that is 1, or as near as any is.
    offsets: np.ndarray  # A matrix: what known coefficients add along shared directions.
    is_level: np.ndarray  # Whether a coordinate is the predictor's mean.
    log_stretch: np.ndarray  # Each coordinate's share of the log determinant.


def condensed(design: np.ndarray) -> np.ndarray:
    """A square matrix with the mean products of the design's columns, and last of a constant."""
    triangle = np.zeros([design.shape[1] + 1] * 2)
    for start in range(0, len(design), _BLOCK):
        block = np.pad(design[start : start + _BLOCK], [(0, 0), (0, 1)], constant_values=1.0)
        triangle = np.linalg.qr(np.concatenate([block, triangle]), "r")
    return triangle / np.sqrt(len(design))


def independent(columns: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Those of the columns in `order` that are no combination of the ones before them."""
    sizes = abs(columns).max(0)
    order = order[sizes[order] > 0]
    while len(order):
        triangle = np.linalg.qr(columns[:, order] / sizes[order], "r")
        triangle[np.diag_indices_from(triangle)] += 1e-30
        inverse = np.linalg.inv(triangle)
        if (sound := (abs(inverse) < _WORST).all(0)).all():
            break
        order = np.delete(order, sound.argmin())
    return order


def repeated(
    columns: np.ndarray, free: np.ndarray, shared: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Which `free` coefficients, as (row, term), add nothing to those before them in `order`."""
    found = np.zeros_like(free)
    everywhere = free[free.any(1)].all(0) & ~shared
    for mask, rows in _alike(free & ~shared):
        mask[independent(columns, order[mask[order]])] = False
        found[rows] = mask
    for _, terms in _alike(free.T & shared[:, None]):
        own_first = np.concatenate([order[everywhere[order]], order[terms[order]]])
        terms[independent(columns, own_first)] = False
        found[:, terms] = free[:, terms]
    return found


def basis_of(columns: np.ndarray, free: np.ndarray, shared: np.ndarray) -> Basis:
    """`columns` are `condensed`, `free` has the coefficients' shape, and `shared` marks terms."""
    flat = free.reshape(-1, len(shared))
    everywhere = independent(columns, np.flatnonzero(flat[flat.any(1)].all(0) & ~shared))
    tied = [np.flatnonzero(terms) for _, terms in _alike(flat.T & shared[:, None])]
    patterns = _alike(flat)
    bases = [
        _row_basis(columns, mask, mask & ~shared, [x for x in tied if mask[x[0]]], everywhere)
        for mask, _ in patterns
    ]
    if len(bases) == 1:
        return bases[0]
    which = sum(number * rows for number, (_, rows) in enumerate(patterns))
    which = np.reshape(which, free.shape[:-1])
    return Basis(*(np.array(x)[which] for x in zip(*bases, strict=True)))


def _alike(masks: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each distinct row that has a True, and where it occurs."""
    distinct, which = np.unique(masks, axis=0, return_inverse=True)
    return [(mask, which == number) for number, mask in enumerate(distinct) if mask.any()]


def _row_basis(
    columns: np.ndarray,
    free: np.ndarray,
    own: np.ndarray,
    tied: list[np.ndarray],
    everywhere: np.ndarray,
) -> Basis:
    """A row's own directions take in all of its predictor; shared ones, what those leave out."""
    size, design, constant = len(free), columns[:, :-1], columns[:, -1]
    # A column that others repeat keeps a coordinate to itself, in units of its spread.
    spread = np.linalg.norm(design - np.outer(constant, constant @ design), axis=0)
    spread = np.where(free & (spread > 1e-12 * abs(constant @ design)), spread, 1.0)
    forward, backward, log_stretch = np.diag(spread), np.diag(1 / spread), np.log(spread)
    ones, offsets, is_level = np.zeros(size), np.zeros((size, size)), np.zeros(size, bool)
    for terms, before in [*((x, everywhere) for x in tied), (np.flatnonzero(own), everywhere[:0])]:
        terms = independent(columns, np.concatenate([before, terms]))[len(before) :]
        if not len(terms):
            continue
        directions, inverse, log_stretch[terms] = _directions(columns, before, terms)
        ones[terms], loadings = constant @ directions, design.T @ directions
        is_level[terms[0]] = ones[terms[0]] > 1 - 1e-9
        backward[np.ix_(terms, terms)] = inverse
        if own[terms[0]]:
            forward[:, terms], others = loadings, np.setdiff1d(np.arange(size), terms)
            taken_in = backward[np.ix_(others, others)] @ loadings[others]
            backward[np.ix_(others, terms)] = -taken_in @ inverse
        else:
            forward[np.ix_(terms, terms)] = loadings[terms]
            offsets[:, terms] = loadings * ~free[:, None]
    return Basis(forward, backward, ones, offsets, is_level, log_stretch)


def _directions(
    columns: np.ndarray, before: np.ndarray, terms: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Orthonormal directions that `terms` add to `before`, with a constant first if they hold one.

    Also the coefficients of each direction, as rows, and the logs of the columns' new lengths.
    """
    q, r = np.linalg.qr(columns[:, np.concatenate([before, terms])])
    q, r = q[:, len(before) :], r[len(before) :, len(before) :]
    turn = np.diag(np.sign(r.diagonal()))
    if np.linalg.norm(ones := columns[:, -1] @ q @ turn) > 1 - 1e-9:
        constant_first, sign = np.linalg.qr(ones[:, None], "complete")
        constant_first[:, 0] *= np.sign(sign[0, 0])
        turn = turn @ constant_first
    return q @ turn, np.linalg.solve(r, turn).T, np.log(abs(r.diagonal()))
