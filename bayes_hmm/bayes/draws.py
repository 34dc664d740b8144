"""Posterior draws as a sequence of models, and statistics over them in bounded memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bayes_hmm.arguments import check_count, check_probability
from bayes_hmm.parallel import ordered_map
from bayes_hmm.programs import Arrays

_THREADED_CELLS = 10_000  # Below this, Python's share of the work makes threads slower.
_BATCH_CELLS = 2_000_000
_TAIL_CELLS = 50_000_000
_MOST_CELLS = 10_000_000  # Of results that are kept for every draw.


class Band(NamedTuple):
    """A posterior estimate and the ends of a central interval around it."""

    estimate: Any
    lower: Any
    upper: Any


class Draws(Sequence):
    """The numbers of one model for each draw. `derive` maps stored values to those numbers."""

    def __init__(
        self, stored: Arrays, known: Arrays, derive: Callable[[Arrays], Arrays] | None = None
    ) -> None:
        self.stored, self.known, self.derive = stored, known, derive

    def __len__(self) -> int:
        return len(next(iter(self.stored.values())))

    def __getitem__(self, draw: Any) -> Any:
        values = {name: x[draw, ...] for name, x in self.stored.items()}
        return {**self.known, **values} if self.derive is None else self.derive(values)

    def arrays(self) -> dict[str, np.ndarray]:
        """Each of the models' numbers, with the draws along a first axis."""
        every = list(self)
        return {name: np.array([values[name] for values in every]) for name in every[0]}

    def thinned(self, count: int | None) -> "Draws":
        """At most `count` draws, evenly spread over the chains."""
        if count is not None:
            check_count("draws", count)
        if count is None or count >= len(self):
            return self
        kept = np.linspace(0, len(self) - 1, count).round().astype(int)
        return Draws({name: x[kept] for name, x in self.stored.items()}, self.known, self.derive)


def batches[T](function: Callable[[range], T], count: int, cells: int) -> Iterator[T]:
    """Apply `function` to ranges of draws. `cells` is the size of one draw's work."""
    size = max(1, min(100, _BATCH_CELLS // cells))
    ranges = [range(start, min(start + size, count)) for start in range(0, count, size)]
    return ordered_map(function, ranges) if cells >= _THREADED_CELLS else map(function, ranges)


def stacked(function: Callable[[int], Any], count: int, cells: int) -> np.ndarray:
    result, start = np.empty(0), 0
    for part in batches(lambda draws: np.array([function(i) for i in draws]), count, cells):
        if start == 0:
            result = np.empty((count, *part.shape[1:]), part.dtype)
        result[start : start + len(part)] = part
        start += len(part)
    return result


def mean(function: Callable[[int], Any], count: int, cells: int) -> Any:
    def total(draws: range) -> Any:
        result = np.array(function(draws[0]), np.float64)
        for draw in draws[1:]:
            result += function(draw)
        return result

    return sum(batches(total, count, cells)) / count


def band(function: Callable[[int], np.ndarray], count: int, cells: int, probability: float) -> Band:
    """The mean and the interval. Only the tails are kept, of fewer draws if they are too large."""
    check_probability("interval", probability)
    tail = (1 - probability) / 2
    stride = max(1, min(count // 100, math.ceil(4 * tail * count * cells / _TAIL_CELLS)))
    # Rounded first, so that a hair above a whole number of draws does not count as one more.
    kept = max(1, math.ceil(round(tail * len(range(0, count, stride)), 6)))

    def work(draws: range) -> tuple[np.ndarray, np.ndarray]:
        values = np.array([function(i) for i in draws])
        return values.sum(0), values.reshape(len(draws), -1)[-draws[0] % stride :: stride].T

    total = np.zeros(())
    pool: list[np.ndarray] = []
    for subtotal, values in batches(work, count, cells):
        total = total + subtotal
        pool.append(values)
        if sum(part.shape[1] for part in pool) >= 4 * kept:
            pool = [_tails(pool, kept)]
    ends = _tails(pool, kept).reshape(*total.shape, -1)
    return Band(total / count, ends[..., kept - 1].copy(), ends[..., -kept].copy())


def _tails(parts: list[np.ndarray], kept: int) -> np.ndarray:
    """The `kept` least and greatest of each row, in order."""
    values = np.ascontiguousarray(np.concatenate(parts, axis=1))
    values.sort()
    if values.shape[1] <= 2 * kept:
        return values
    return np.concatenate([values[:, :kept], values[:, -kept:]], axis=1)


def summarised(
    compute: Callable, models: Draws, interval: float | None, median: bool = False
) -> Any:
    """The mean or median of a function of the models, in a `Band` if `interval` is given."""
    cells = compute(models[0]).size
    models = models.thinned(max(100, _MOST_CELLS // cells))
    values = stacked(lambda draw: compute(models[draw]), len(models), cells)
    estimate = np.median(values, axis=0) if median else values.mean(0)
    if interval is None:
        return estimate
    return band(values.__getitem__, len(values), cells, interval)._replace(estimate=estimate)
