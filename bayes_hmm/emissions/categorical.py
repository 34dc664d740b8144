"""Families over an alphabet."""

import copy
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.special import bdtr, gammaln

from bayes_hmm import programs
from bayes_hmm.data import BadValue, Raw
from bayes_hmm.data.values import (
    SEVERAL_STRINGS,
    Labels,
    count_from_zero,
    distinct,
    extent,
    has_gaps,
    refuse,
)
from bayes_hmm.emissions import support
from bayes_hmm.emissions.family import Family, Update, in_state, table_of
from bayes_hmm.emissions.sums import totals_by_code, weighted_sum
from bayes_hmm.emissions.vectors import RowFamily
from bayes_hmm.parameters.domains import Axis, Probabilities, Slot
from bayes_hmm.parameters.labelled import names_along
from bayes_hmm.parameters.specs import last_axis
from bayes_hmm.programs import Arrays, Symbols, namespace


def _log(p: TensorVariable) -> TensorVariable:
    """``log p`` with a gradient of 0, not NaN, where p is 0."""
    return pt.switch(p > 0, pt.log(pt.switch(p > 0, p, 1.0)), -np.inf)


class Categorical(Family):
    """Symbols from an alphabet.

    Parameters
    ----------
    p : (K, M), optional
        The probability of each symbol in each state.
    symbols : sequence or int, optional
        The alphabet, or its size if the symbols are 0, 1, 2 and so on. By default it comes from
        `p`, from a pandas categorical, or from the distinct values in the training data.
    """

    distribution = pm.Categorical
    support = support.COUNTS
    parameters = {"p": Probabilities()}
    takes_tensors = True

    def __init__(self, p: Any = None, symbols: Any = None) -> None:
        super().__init__(p)
        count = last_axis(self.p)
        alphabet = (names_along(self.p, -1) or count) if symbols is None else symbols
        self._labels = None if alphabet is None else Labels(alphabet, "symbol")
        if count and self._labels and count != self._labels.count:
            raise ValueError(f"p has {count} columns, but there are {self._labels.count} symbols")

    @property
    def symbols(self) -> tuple | None:
        """The alphabet, in the order of the columns of `p`."""
        return None if self._labels is None else tuple(self._labels.listed())

    @property
    def labels(self) -> Labels:
        if self._labels is None:
            raise ValueError("Categorical needs p, or symbols=, to know its alphabet")
        return self._labels

    def options(self) -> dict[str, Any]:
        return {"symbols": self._labels and (self._labels.names or self._labels.count)}

    def slots(self) -> dict[str, Slot]:
        axis = Axis("symbol", self.labels.count, self.labels.names)
        return {"p": Slot(self.parameters["p"], self.p, (axis,))}

    def adapted(self, raw: Raw) -> Self:
        # A bare count leaves the data to name the columns, if it holds labels and `p` allows it.
        unnamed = self._labels is not None and not self._labels.names
        to_name = unnamed and raw.values.dtype.kind not in "biuf" and _is_open(self.p)
        if self._labels is not None and not to_name:
            return self
        symbols = (raw.categories and raw.categories[0]) or distinct(raw.values)
        if self._labels is not None and all(isinstance(x, int) for x in symbols):
            return self
        _check_alphabet(symbols, raw.values)
        new = copy.copy(self)
        new._labels = Labels(len(symbols) if count_from_zero(symbols) else symbols, "symbol")
        return new

    def numbers(self, raw: Raw) -> np.ndarray:
        return table_of(self.labels.count)[self.labels.encode(raw.values)]

    def encode(self, raw: Raw) -> tuple[np.ndarray, np.ndarray | None]:
        labels = self.labels
        codes = labels.encode(raw.values)
        if labels.count > len(codes):  # Most of a full table would go unused.
            y = np.append(np.where(codes < labels.count, codes, np.nan), np.nan)
            return y, np.arange(len(codes))
        return table_of(labels.count), codes

    def decode(self, y: np.ndarray) -> np.ndarray:
        return self.labels.decode(y.astype(np.int64, copy=False))

    def prepare(self, y: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        return {}, {}

    def log_density(
        self, p: Symbols, y: TensorVariable, batch: int, extra: Symbols
    ) -> TensorVariable:
        missing = pt.isnan(y)
        codes = pt.switch(missing, 0, y).astype("uint32")
        if p["p"].type.shape[0] == 1:
            chosen = pt.moveaxis(p["p"][0], -1, 0)[codes]
        else:
            hit = pt.eq(pt.shape_padright(codes, batch + 1), np.arange(self.labels.count))
            chosen = pt.switch(hit, p["p"], 0.0).sum(-1)
        return pt.switch(pt.shape_padright(missing, batch), 0.0, _log(chosen))

    def mean(self, p: Arrays) -> np.ndarray:
        """The probability of each symbol."""
        return p["p"]

    def cdf(self, p: Arrays, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        codes, by_symbol = np.nan_to_num(y).astype(np.int64), np.moveaxis(p["p"], -1, 1)
        upto = in_state(by_symbol.cumsum(1), codes)
        return upto - in_state(by_symbol, codes), upto

    def draw(self, p: Arrays, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return draw_codes(p["p"], states, rng)

    def estimate(self, y: np.ndarray, weights: np.ndarray, update: Update) -> None:
        counts = namespace(y).moveaxis(totals_by_code(y, weights, self.labels.count), 0, -1)
        update("p", counts, counts.sum(-1, keepdims=True))

    def features(self, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        count = self.labels.count
        points = np.eye(count) if count <= 16 else rng.normal(size=(count, 16))
        return np.where(np.isnan(y)[:, None], np.nan, points[np.nan_to_num(y).astype(np.int64)])


def _is_open(spec: Any) -> bool:
    """Whether no number is tied to a column, so that the data may name the columns."""
    return not isinstance(spec, np.ndarray) or bool(np.isnan(spec).all())


def _check_alphabet(symbols: tuple, values: np.ndarray) -> None:
    if not symbols:
        raise ValueError("Every observation is missing, so declare the alphabet with symbols=")
    for symbol in symbols:
        if isinstance(symbol, float):
            problem = (
                "but symbols must be whole numbers or labels. Declare any others with symbols="
            )
            raise BadValue(int(np.argmax(values == symbol)), symbol, problem)
    if all(isinstance(symbol, str) for symbol in symbols) and 2 * len(symbols) > len(values):
        text = "".join(symbols)
        length = len(text) / len(symbols)
        if (
            length > 30
            or (length >= 4 and set(text.upper()) <= set("ACGTUN-"))
            or (length >= 8 and len(set(text)) <= 6)
        ):
            raise ValueError(
                f"Observations such as {symbols[0][:40]!r} look like whole sequences. "
                f"{SEVERAL_STRINGS}; if they are words, declare them with symbols="
            )


def draw_codes(p: np.ndarray, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Invert each state's distribution function, with no array of size steps x symbols."""
    upto = p.cumsum(-1)
    upto = upto / upto[..., -1:]
    chance = rng.random(len(states))
    if len(p) > 1 or len(states) * p.shape[-1] < 10_000:
        return (in_state(upto, states) > chance[:, None]).argmax(1)
    codes = np.empty(len(states), np.int64)
    order = np.argsort(states.astype(np.min_scalar_type(p.shape[1])), kind="stable")
    for state, steps in enumerate(np.split(order, np.bincount(states).cumsum()[:-1])):
        codes[steps] = upto[0, state].searchsorted(chance[steps], "right")
    return codes


class Multinomial(RowFamily):
    """Rows of counts over several categories.

    Parameters
    ----------
    n : int, optional
        The number of trials in a row, for simulation and for rows with gaps. A complete row is
        scored on its own total, so totals may vary. By default, the usual one in training.
    p : (K, M), optional
        The probability of each category in each state.
    columns : sequence, optional
        The names of the categories. By default, the training data's columns.
    """

    distribution = pm.Multinomial
    parameters = {"p": Probabilities()}
    support = support.COUNTS
    takes_tensors = True

    def __init__(self, n: int | None = None, p: Any = None, *, columns: Any = None) -> None:
        if n is not None and (np.ndim(n) or not np.isreal(n) or not 0 <= n < np.inf or n != int(n)):
            raise ValueError("n must be one whole number; give the probabilities as p=")
        super().__init__(columns, p=p)
        self.n = None if n is None else int(n)

    def options(self) -> dict[str, Any]:
        return {"n": self.n, **super().options()}

    def slots(self) -> dict[str, Slot]:
        return {"p": Slot(self.parameters["p"], self.p, (self.axis("symbol"),))}

    def adapted(self, raw: Raw) -> Self:
        new = super().adapted(raw)
        y = RowFamily.numbers(new, raw)
        sums, counts = np.unique(y[~np.isnan(y).any(1)].sum(1), return_counts=True)
        # A row with gaps can only be completed if every total is the same.
        if self.n is None and (len(sums) == 1 or (len(sums) and not _partly_missing(y).any())):
            new.n = int(sums[(counts * (sums > 0)).argmax()])
        return new

    def numbers(self, raw: Raw) -> np.ndarray:
        y = super().numbers(raw)
        if not self.exact_on(y):
            seen = np.where(_partly_missing(y), np.nansum(y, 1), -1)
            problem = "in all, with some counts missing; that needs n=, the row's full total"
            refuse(seen, lambda x: x > (-1 if self.n is None else self.n), problem)
        return y

    def prepare(self, y: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The trials that fell in missing categories, and the multinomial coefficient."""
        long = {}
        if not self.exact_on(y):
            rest = np.where(_partly_missing(y), (self.n or 0) - np.nansum(y, 1), 0.0)
            long = {"rest": rest} if rest.any() else {}
        return {}, {"ways": _log_ways(y, long), **long}

    def exact_on(self, y: np.ndarray) -> bool:
        return not has_gaps(y) or not _partly_missing(y).any()

    def log_density(
        self, p: Symbols, y: TensorVariable, batch: int, extra: Symbols
    ) -> TensorVariable:
        y, chances = self.across_states(y, batch), self.states_last(p["p"], batch)
        density = pt.switch(y > 0, pt.switch(y > 0, y, 0.0) * _log(chances), 0.0).sum(1)
        if "rest" in extra:
            rest = pt.shape_padright(extra["rest"], batch)
            unseen = pt.switch(pt.isnan(y), chances, 0.0).sum(1)
            density += pt.switch(rest > 0, rest * _log(unseen), 0.0)
        return density + pt.shape_padright(extra["ways"], batch)

    def _trials(self) -> int:
        if self.n is None:
            raise ValueError("Multinomial needs n=, the number of trials, to simulate or forecast")
        return self.n

    def _totals(self, y: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(y).any(1), self.n or 0, np.nansum(y, 1)).astype(np.int64)

    def mean(self, p: Arrays) -> np.ndarray:
        return self._trials() * p["p"]

    def cdf(self, p: Arrays, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y, trials = np.nan_to_num(y)[:, None], self._totals(y)[:, None, None]
        return np.where(y > 0, bdtr(y - 1.0, trials, p["p"]), 0.0), bdtr(y * 1.0, trials, p["p"])

    def draw(self, p: Arrays, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.multinomial(self._trials(), in_state(p["p"], states))

    def redraw(
        self, p: Arrays, states: np.ndarray, rng: np.random.Generator, y: np.ndarray
    ) -> np.ndarray:
        return rng.multinomial(self._totals(y), in_state(p["p"], states))

    def estimate(self, y: np.ndarray, weights: np.ndarray, update: Update) -> None:
        xp = namespace(y)
        counts = weighted_sum(xp.where(xp.isnan(y), 0.0, y), weights)
        update("p", counts, counts.sum(-1, keepdims=True))

    def features(self, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return y / np.maximum(y.sum(1, keepdims=True), 1)


def _log_ways(y: np.ndarray, rest: dict[str, np.ndarray]) -> np.ndarray:
    """The log multinomial coefficient of each row. Small factorials come from a table."""
    most = float(extent(y)[1]) * y.shape[1] + sum(float(x.max()) for x in rest.values())
    table = {"table": gammaln(np.arange(1, most + 2))} if most < y.size else {}

    def build(s: Symbols) -> list[TensorVariable]:
        def log_factorial(x: Any) -> TensorVariable:
            return s["table"][x.astype("uint32")] if table else pt.gammaln(x + 1)

        counts = pt.switch(pt.isnan(s["y"]), 0.0, s["y"].astype("float64"))
        ways = log_factorial(counts.sum(1) + s.get("rest", 0)) - log_factorial(counts).sum(1)
        return [ways - log_factorial(s["rest"]) if rest else ways]

    return programs.run("multinomial coefficients", build, {}, {"y": y, **rest, **table})[0]


def _partly_missing(y: np.ndarray) -> np.ndarray:
    missing = np.isnan(y)
    return missing.any(1) & ~missing.all(1)
