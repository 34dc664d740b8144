"""Families made of other families."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from bayes_hmm import programs
from bayes_hmm.core.semirings import possible_or_zero
from bayes_hmm.data import BadValue, Raw
from bayes_hmm.emissions.categorical import Categorical, draw_codes
from bayes_hmm.emissions.clusters import nearest_centre, standardised
from bayes_hmm.emissions.family import Family, Update, totals
from bayes_hmm.parameters.domains import Axis, Probabilities, Slot, Typical
from bayes_hmm.parameters.specs import last_axis
from bayes_hmm.programs import Arrays, Symbols


def _check_family(family: Any, what: str) -> None:
    if not isinstance(family, Family):
        raise TypeError(f"{what} must be a family such as bh.Normal(), not {family!r}")


class Mixture(Family):
    """In each state, a mixture of several members of one family.

    Parameters
    ----------
    component : Family
        Its parameters gain an axis after the state's: ``mu`` of a Normal is (K, C).
    n_components : int, optional
        By default, the number of columns of `weights`.
    weights : (K, C), optional
    """

    parameters = {"weights": Probabilities()}

    def __init__(
        self, component: Family, n_components: int | None = None, weights: Any = None
    ) -> None:
        _check_family(component, "The component")
        if "weights" in component.parameters:
            raise ValueError("A mixture of mixtures is one mixture with more components")
        super().__init__(weights)
        count = last_axis(self.weights) if n_components is None else n_components
        if not isinstance(count, int | np.integer) or not 1 <= count <= 4096:
            raise ValueError(f"n_components must be a whole number from 1 to 4096, not {count!r}")
        self.component, self.n_components, self.ndim = component, int(count), component.ndim

    def __getattr__(self, name: str) -> Any:
        if name == "weights" or name.startswith("_") or "component" not in vars(self):
            return super().__getattr__(name)
        return getattr(self.component, name)

    def _with(self, component: Family) -> Self:
        new = copy.copy(self)
        new.component = component
        return new

    def options(self) -> dict[str, Any]:
        return {"component": self.component, "n_components": self.n_components}

    @property
    def key(self) -> Hashable:
        return type(self), self.component.key

    @property
    def closed_form(self) -> bool:
        return self.component.closed_form

    def exact_on(self, y: np.ndarray) -> bool:
        return self.component.exact_on(y)

    def slots(self) -> dict[str, Slot]:
        axis = Axis("component", self.n_components)
        inner = {
            name: x._replace(axes=(axis, *x.axes)) for name, x in self.component.slots().items()
        }
        return {"weights": Slot(self.parameters["weights"], self.weights, (axis,)), **inner}

    def with_specs(self, specs: Mapping[str, Any]) -> Self:
        return super().with_specs(specs)._with(self.component.with_specs(specs))

    def adapted(self, raw: Raw) -> Self:
        return self._with(self.component.adapted(raw))

    def numbers(self, raw: Raw) -> np.ndarray:
        return self.component.numbers(raw)

    def encode(self, raw: Raw) -> tuple[np.ndarray, np.ndarray | None]:
        return self.component.encode(raw)

    def decode(self, y: np.ndarray) -> Any:
        return self.component.decode(y)

    def prepare(self, y: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        return self.component.prepare(y)

    def features(self, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.component.features(y, rng)

    @staticmethod
    def _inner(p: Mapping[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in p.items() if name != "weights"}

    def _flat(self, p: Arrays) -> dict[str, np.ndarray]:
        """Treat each component of each state as a state."""
        return {name: x.reshape(len(x), -1, *x.shape[3:]) for name, x in self._inner(p).items()}

    def _joint(self, p: Symbols, y: TensorVariable, batch: int, extra: Symbols) -> tuple:
        """Weights times densities, scaled, with the states last so that they fill the lanes."""
        p = {name: pt.moveaxis(x, batch + 1, 1) for name, x in p.items()}
        log_weights = pt.log(pt.maximum(1e-300, p["weights"]))
        log_weights = pt.switch(p["weights"] > 0, log_weights, -np.inf)
        joint = log_weights + self.component.log_density(self._inner(p), y, batch + 1, extra)
        top = disconnected_grad(possible_or_zero(joint.max(1)))
        scaled = pt.exp(joint - top[:, None])
        return scaled, scaled.sum(1), top

    def log_density(
        self, p: Symbols, y: TensorVariable, batch: int, extra: Symbols
    ) -> TensorVariable:
        _, total, top = self._joint(p, y, batch, extra)
        return pt.switch(total > 0, top + pt.log(pt.maximum(1e-300, total)), -np.inf)

    def _average(self, p: Arrays, x: np.ndarray) -> np.ndarray:
        x = x.reshape(len(x), -1, self.n_components, *x.shape[2:])
        return (x * p["weights"].reshape(p["weights"].shape + (1,) * (x.ndim - 3))).sum(2)

    def mean(self, p: Arrays) -> np.ndarray:
        return self._average(p, self.component.mean(self._flat(p)))

    def cdf(self, p: Arrays, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.component.cdf(self._flat(p), y)
        return self._average(p, low), self._average(p, high)

    def draw(self, p: Arrays, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        chosen = states * self.n_components + draw_codes(p["weights"], states, rng)
        return self.component.draw(self._flat(p), chosen, rng)

    def fit(self, y: np.ndarray, weights: np.ndarray, update: Update, *, rough: bool) -> None:
        if rough:
            points = standardised(self.features(y, update.rng))
            flat = weights.reshape(len(y), -1).T
            nearest = [nearest_centre(points, self.n_components, update.rng, w) for w in flat]
            shares = 0.02 + np.eye(self.n_components)[np.column_stack(nearest)]
            shares = weights[..., None] * shares.reshape(*weights.shape, -1) / shares[0, 0].sum()
        else:
            shares = self._shares(update.current, y, weights)
        counts = totals(shares)
        with np.errstate(invalid="ignore"):
            update("weights", counts, counts.sum(-1, keepdims=True))
        self.component.fit(y, shares, update, rough=rough)

    def _shares(self, current: Arrays, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Divide each state's weight among its components."""
        fixed, long = self.prepare(y)

        def build(s: Symbols) -> list[TensorVariable]:
            p = {name: s[name][None] for name in current}
            scaled, total, _ = self._joint(p, s["y:"], weights.ndim - 1, s)
            shares = scaled * (s["weights:"] / pt.maximum(1e-300, total))[:, None]
            return [pt.moveaxis(shares, 1, -1)]

        long = {"y:": y, "weights:": weights, **long}
        return programs.run(("shares", self.key), build, {**current, **fixed}, long)[0]

    def typical(self, y: np.ndarray, counts: np.ndarray) -> dict[str, Typical]:
        even = Typical(np.full(self.n_components, 1 / self.n_components), 1.0, 1.0)
        return {"weights": even, **self.component.typical(y, counts)}


class Independent(Family):
    """Several columns that are independent given the state, each with its own family.

    Name each part after its column, as in ``Independent(step=Gamma(), angle=VonMises())``.
    Arrays are matched by position. A part that is a vector takes its own `columns`, or else the
    columns that no other part names. Its parameters are named like ``step_mu``.
    """

    parameters = {}
    ndim = 1

    def __init__(self, /, **parts: Family) -> None:
        if not parts:
            raise ValueError("Independent needs a family for each column, as in a=bh.Normal()")
        for name, part in parts.items():
            _check_family(part, name)
            if isinstance(part, Independent):
                raise ValueError(f"List the parts of {name} directly, in one Independent")
        super().__init__()
        self.parts = parts

    def __getattr__(self, name: str) -> Any:
        for label, part in vars(self).get("parts", {}).items():
            if name == label:
                return part
            if name.startswith(f"{label}_") and name in self.slots():
                return self.slots()[name].spec
        return super().__getattr__(name)

    def __getitem__(self, name: str) -> Family:
        return self.parts[name]

    def _with(self, parts: dict[str, Family]) -> Self:
        new = copy.copy(self)
        new.parts = parts
        return new

    def options(self) -> dict[str, Any]:
        return dict(self.parts)

    @property
    def key(self) -> Hashable:
        return type(self), *[(name, part.key, str(at)) for name, part, at in self._layout()]

    @property
    def closed_form(self) -> bool:
        return all(part.closed_form for part in self.parts.values())

    def exact_on(self, y: np.ndarray) -> bool:
        return all(part.exact_on(y[:, at]) for _, part, at in self._layout())

    def _layout(self) -> Iterator[tuple[str, Family, int | slice]]:
        """Each part, and its columns among the encoded observations."""
        start = 0
        for name, part in self.parts.items():
            width = part.width if part.ndim else 1
            yield name, part, slice(start, start + width) if part.ndim else start
            start += width

    def column_names(self) -> list:
        return [
            x
            for name, part in self.parts.items()
            for x in (
                [f"{name}_{c}" if isinstance(c, int) else c for c in part.column_names()]
                if part.ndim
                else [name]
            )
        ]

    def _own(self, name: str, named: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: named[f"{name}_{key}"]
            for key in self.parts[name].slots()
            if f"{name}_{key}" in named
        }

    def slots(self) -> dict[str, Slot]:
        slots = {}
        for name, part in self.parts.items():
            for key, slot in part.slots().items():
                if f"{name}_{key}" in slots:
                    raise ValueError(f"Two parameters would both be named {name}_{key}")
                axes = tuple(axis._replace(name=f"{name}_{axis.name}") for axis in slot.axes)
                slots[f"{name}_{key}"] = slot._replace(axes=axes)
        return slots

    def with_specs(self, specs: Mapping[str, Any]) -> Self:
        return self._with(
            {name: x.with_specs(self._own(name, specs)) for name, x in self.parts.items()}
        )

    def _split(self, raw: Raw) -> dict[str, Raw]:
        vectors = {name: part for name, part in self.parts.items() if part.ndim}
        n_columns = raw.values.shape[1]
        if raw.columns and any(isinstance(column, str) for column in raw.columns):
            wanted = {
                name: x._columns if x.ndim else [name]
                for name, x in ((k, getattr(v, "component", v)) for k, v in self.parts.items())
            }
            named = [column for columns in wanted.values() for column in columns or ()]
            for column in set(named) - set(raw.columns):
                raise ValueError(f"y has no column {column!r}; it has {list(raw.columns)}")
            if sum(columns is None for columns in wanted.values()) > 1:
                raise ValueError(f"Give {' and '.join(vectors)} their columns=, to tell them apart")
            rest = [column for column in raw.columns if column not in named]
            positions = {
                name: [raw.columns.index(x) for x in columns or rest]
                for name, columns in wanted.items()
            }
        else:
            widths = {
                name: getattr(x, "component", x)._width if x.ndim else 1
                for name, x in self.parts.items()
            }
            rest_width = n_columns - sum(width or 0 for width in widths.values())
            counts = [width or rest_width for width in widths.values()]
            if sum(counts) != n_columns or min(counts) < 1:
                raise ValueError(
                    f"y has {n_columns} columns, which do not match the parts {list(self.parts)}"
                )
            positions = dict(
                zip(self.parts, np.split(np.arange(n_columns), np.cumsum(counts)[:-1]), strict=True)
            )  # type: ignore[arg-type]
        return {name: raw.select(at, scalar=name not in vectors) for name, at in positions.items()}

    def _each(self, raw: Raw, method: str) -> dict[str, Any]:
        results = {}
        for name, own in self._split(raw).items():
            try:
                results[name] = getattr(self.parts[name], method)(own)
            except BadValue as error:
                raise BadValue(error.row, error.value, f"in {name!r}, {error.problem}") from None
        return results

    def adapted(self, raw: Raw) -> Self:
        return self._with(self._each(raw, "adapted"))

    def numbers(self, raw: Raw) -> np.ndarray:
        return np.column_stack(
            [np.asarray(x, np.float64) for x in self._each(raw, "numbers").values()]
        )

    def decode(self, y: np.ndarray) -> pd.DataFrame:
        columns = []
        for _, part, at in self._layout():
            values = part.decode(
                y[:, at].astype(np.int64)
                if getattr(part, "component", part).support.discrete
                else y[:, at]
            )
            columns.append(pd.DataFrame(values))
        return pd.concat(columns, axis=1).set_axis(self.column_names(), axis=1)

    def prepare(self, y: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        prepared = {name: part.prepare(y[:, at]) for name, part, at in self._layout()}
        fixed, long = (
            {f"{name}:{key}": x for name, both in prepared.items() for key, x in both[i].items()}
            for i in range(2)
        )
        return fixed, long

    def log_density(
        self, p: Symbols, y: TensorVariable, batch: int, extra: Symbols
    ) -> TensorVariable:
        total = 0.0
        for name, part, at in self._layout():
            own = {
                k.removeprefix(f"{name}:"): x for k, x in extra.items() if k.startswith(f"{name}:")
            }
            total += part.log_density(self._own(name, p), y[:, at], batch, own)
        return total

    @staticmethod
    def _side_by_side(parts: list[np.ndarray]) -> np.ndarray:
        parts = [np.atleast_3d(x) for x in parts]
        n = max(len(x) for x in parts)
        return np.concatenate([np.broadcast_to(x, (n, *x.shape[1:])) for x in parts], axis=2)

    def mean(self, p: Arrays) -> np.ndarray:
        """NaN for the columns, such as symbols and angles, that have no mean."""
        means = []
        for name, part in self.parts.items():
            own = self._own(name, p)
            undefined = np.full(next(iter(own.values())).shape[:2], np.nan)
            try:
                symbols = isinstance(getattr(part, "component", part), Categorical)
                means.append(undefined if symbols else part.mean(own))
            except NotImplementedError:
                means.append(undefined)
        return self._side_by_side(means)

    def cdf(self, p: Arrays, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high = zip(
            *(x.cdf(self._own(name, p), y[:, at]) for name, x, at in self._layout()), strict=True
        )
        return self._side_by_side(list(low)), self._side_by_side(list(high))

    def draw(self, p: Arrays, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack(
            [x.draw(self._own(name, p), states, rng) for name, x in self.parts.items()]
        )

    def fit(self, y: np.ndarray, weights: np.ndarray, update: Update, *, rough: bool) -> None:
        for name, part, at in self._layout():
            renamed = _Renamed(update, name, self._own(name, update.current))
            part.fit(np.ascontiguousarray(y[:, at]), weights, renamed, rough=rough)

    def features(self, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([part.features(y[:, at], rng) for _, part, at in self._layout()])

    def typical(self, y: np.ndarray, counts: np.ndarray) -> dict[str, Typical]:
        return {
            f"{name}_{key}": found
            for name, part, at in self._layout()
            for key, found in part.typical(y[:, at], counts).items()
        }


class _Renamed:
    """An `Update` as one part of an `Independent` sees it."""

    def __init__(self, update: Update, part: str, current: Arrays) -> None:
        self._update, self._part, self.current, self.rng = update, part, current, update.rng

    def __call__(
        self, name: str, top: Any, bottom: Any = 1.0, then: Callable | None = None
    ) -> np.ndarray:
        return self._update(f"{self._part}_{name}", top, bottom, then)
