"""Families of vectors."""

import copy
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.moments.means import mean as distribution_mean
from pymc.distributions.shape_utils import change_dist_size
from pytensor.tensor import TensorVariable

from bayes_hmm import programs
from bayes_hmm.data import Raw
from bayes_hmm.data.values import refuse
from bayes_hmm.emissions.family import Collector, Family, Update
from bayes_hmm.emissions.sums import moments, spreads
from bayes_hmm.parameters.domains import Axis, CovarianceMatrix, Slot, Typical
from bayes_hmm.parameters.labelled import Labelled, names_along
from bayes_hmm.parameters.specs import shape_of
from bayes_hmm.programs import Arrays, Symbols

MAX_COLUMNS = 10_000


class RowFamily(Family):
    """A family whose observation is a row. Named columns are matched by name."""

    ndim = 1

    def __init__(self, columns: Any, *args: Any, **specs: Any) -> None:
        super().__init__(*args, **specs)
        tables = [x for x in self._specs.values() if isinstance(x, Labelled) and x.ndim == 2]
        labelled = next(filter(None, (names_along(x, -1) for x in tables)), None)
        self._columns = labelled if columns is None else tuple(columns)
        shapes = [shape_of(x) for x in self._specs.values() if self._has_columns(x)]
        widths = [shape[-1] for shape in shapes if len(shape) > 1]
        self._width = len(self._columns) if self._columns else next(iter(widths), None)

    def _has_columns(self, spec: Any) -> bool:
        return True

    def options(self) -> dict[str, Any]:
        return {"columns": self._columns}

    @property
    def width(self) -> int:
        if self._width is None:
            raise ValueError(f"The parameters of {type(self).__name__} need a row for each state")
        return self._width

    def column_names(self) -> list:
        return list(self._columns or range(self.width))

    def axis(self, name: str) -> Axis:
        return Axis(name, self.width, self._columns)

    def adapted(self, raw: Raw) -> Self:
        new = copy.copy(self)
        new._width = self._width or raw.values.shape[1]
        if new._width > MAX_COLUMNS:
            raise ValueError(
                f"y has {new._width:,} columns, more than the limit of {MAX_COLUMNS:,}"
            )
        if raw.columns and len(set(raw.columns)) == new._width:
            new._columns = self._columns or raw.columns
        return new

    def numbers(self, raw: Raw) -> np.ndarray:
        if raw.columns and self._columns and raw.columns != self._columns:
            for name in set(self._columns) - set(raw.columns):
                raise ValueError(f"y has no column {name!r}; it has {list(raw.columns)}")
            raw = raw.select([raw.columns.index(name) for name in self._columns], scalar=False)
        if raw.values.shape[1] != self.width:
            raise ValueError(
                f"y has shape {raw.values.shape}, but the model has {self.width} columns, "
                f"so a sequence must have shape (steps, {self.width})"
            )
        return super().numbers(raw)

    def decode(self, y: np.ndarray) -> Any:
        return y if self._columns is None else pd.DataFrame(y, columns=list(self._columns))

    # Densities put the columns before the states, so that SIMD lanes run over states or steps.

    @staticmethod
    def across_states(y: TensorVariable, batch: int) -> TensorVariable:
        return pt.shape_padright(y, batch)

    @staticmethod
    def states_last(x: TensorVariable, batch: int) -> TensorVariable:
        return x.transpose(0, *range(batch + 1, x.ndim), *range(1, batch + 1))


class VectorFamily(RowFamily):
    """The base of your own family of vectors, set up as a `Family` is.

    A parameter has an entry for each column, or for each pair if it is a `CovarianceMatrix`,
    unless it is named in `per_state`. A row must be wholly observed or wholly missing.
    """

    per_state: tuple[str, ...] = ()

    def __init__(self, *args: Any, columns: Any = None, **kwargs: Any) -> None:
        super().__init__(columns, *args, **kwargs)

    def _has_columns(self, spec: Any) -> bool:
        return all(spec is not self._specs[name] for name in self.per_state)

    def slots(self) -> dict[str, Slot]:
        both = self.axis("feature"), self.axis("other_feature")
        return {
            name: slot._replace(
                axes=() if name in self.per_state else both[: slot.domain.n_axes or 1]
            )
            for name, slot in super().slots().items()
        }

    def numbers(self, raw: Raw) -> np.ndarray:
        y = super().numbers(raw)
        problem = "in a row that is only partly missing, which this family cannot score"
        refuse(y, lambda x: np.isnan(x) & ~np.isnan(x).all(1, keepdims=True), problem)
        return y

    def prepare(self, y: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        return {"filler": np.nan_to_num(np.array(y[np.isnan(y[:, 0]).argmin()], float))}, {}

    def log_density(
        self, p: Symbols, y: TensorVariable, batch: int, extra: Symbols
    ) -> TensorVariable:
        y = pt.expand_dims(y, tuple(range(1, 1 + batch)))
        missing = pt.isnan(y)
        y = pt.switch(missing, extra["filler"], y)
        density = programs.stabilised(self.logp(p, y), y, *p.values())
        return pt.switch(missing[..., 0], 0.0, density)

    def logp(self, p: Symbols, y: TensorVariable) -> TensorVariable:
        axes = range(1, y.ndim - 1)
        sizes = [[x.type.shape[axis] for x in p.values()] for axis in axes]
        states = [max(x) if all(x) else next(iter(p.values())).shape[1] for x in sizes]
        return pm.logp(change_dist_size(self.dist(**p), (y.shape[0], *states)), y)

    def mean(self, p: Arrays) -> np.ndarray:
        def build(s: Symbols) -> list[TensorVariable]:
            return [programs.stabilised(distribution_mean(self.dist(**s)))]

        return programs.run(self._key_of(Family._method_graph, distribution_mean), build, p, {})[0]

    def cdf(self, p: Arrays, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError(f"{type(self).__name__} needs a cdf method, giving each column's")

    def guess(self, y: np.ndarray, weights: np.ndarray, update: Update) -> None:
        by_column = [moments(np.ascontiguousarray(column), weights)[1:] for column in y.T]
        mean, sd = np.stack(by_column, axis=-1)
        for name, domain in self.parameters.items():
            if isinstance(domain, CovarianceMatrix):
                update(name, sd[..., None] ** 2 * np.eye(self.width))
                continue
            value = np.broadcast_to(domain.guess(mean, sd), mean.shape)
            update(name, value.mean(-1) if name in self.per_state else value)

    def typical(self, y: np.ndarray, counts: np.ndarray) -> dict[str, Typical]:
        pooled = Collector()
        self.fit(y, counts[:, None], pooled, rough=True)
        sd, grain = spreads(y, counts)
        return {
            name: Typical(
                value[0], *((sd.mean(), grain.min()) if name in self.per_state else (sd, grain))
            )
            for name, value in pooled.current.items()
        }
