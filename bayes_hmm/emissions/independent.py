"""Columns that each have their own family."""

import copy
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from pytensor.tensor import TensorVariable

from bayes_hmm.data import BadValue, Raw
from bayes_hmm.emissions.categorical import Categorical
from bayes_hmm.emissions.family import Family, Update, check_family
from bayes_hmm.parameters.domains import Slot, Typical
from bayes_hmm.programs import Arrays, Key, Symbols


class Independent(Family):
    """Several columns that are independent given the state, each with its own family.

    Name each part after its column, as in ``Independent(step=Gamma(), angle=VonMises())``.
    Arrays are matched by position. A part that is a vector takes its own `columns`, or else the
    columns that no other part names. Its parameters are named like ``step_mu``, with
    ``_per_`` for any slash, which PyMC and ArviZ refuse in a name.
    """

    parameters = {}
    ndim = 1
    takes_tensors = True

    def __init__(self, /, **parts: Family) -> None:
        if not parts:
            raise ValueError("Independent needs a family for each column, as in a=bh.Normal()")
        for name, part in parts.items():
            check_family(part, name)
            if isinstance(part.unmixed, Independent):
                raise ValueError(f"List the parts of {name} directly, in one Independent")
        super().__init__()
        self.parts = parts

    def __getattr__(self, name: str) -> Any:
        for label, part in vars(self).get("parts", {}).items():
            if name == label:
                return part
            if name.startswith(prefix_of(label)) and name in self.slots():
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
    def key(self) -> Key:
        return type(self), *[(name, part.key, str(at)) for name, part, at in self._layout()]

    @property
    def closed_form(self) -> bool:
        return all(part.closed_form for part in self.parts.values())

    @property
    def traceable(self) -> bool:
        return super().traceable and all(part.traceable for part in self.parts.values())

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
        names: list = []
        for name, part in self.parts.items():
            names += _columns_of(name, part) or _numbered(name, part.width)
        return names

    def _own(self, name: str, named: Mapping[str, Any]) -> dict[str, Any]:
        prefix = prefix_of(name)
        return {
            key: named[prefix + key] for key in self.parts[name].slots() if prefix + key in named
        }

    def slots(self) -> dict[str, Slot]:
        slots = {}
        owners: dict[str, str] = {}
        for name, part in self.parts.items():
            prefix = prefix_of(name)
            for key, slot in part.slots().items():
                axes = tuple(axis._replace(name=prefix + axis.name) for axis in slot.axes)
                slots[prefix + key] = slot._replace(axes=axes)
                for own in (prefix + key, *[axis.name for axis in axes]):
                    if (other := owners.setdefault(own, name)) != name:
                        raise ValueError(
                            f"Two parameters would both be named {own}, in the parts {other!r} "
                            f"and {name!r}. Rename one of those"
                        )
        return slots

    def with_specs(self, specs: Mapping[str, Any]) -> Self:
        return self._with(
            {name: x.with_specs(self._own(name, specs)) for name, x in self.parts.items()}
        )

    def _split(self, raw: Raw) -> dict[str, Raw]:
        positions = self._positions_by_name(raw.columns) if raw.columns else None
        positions = positions or self._positions_in_order(raw.values.shape[1])
        if raw.partly_named:  # Selecting them all checks that none moves.
            raw = raw.select([at for own in positions.values() for at in own], scalar=False)
        return {
            name: raw.select(positions[name], scalar=not part.ndim)
            for name, part in self.parts.items()
        }

    def _positions_by_name(self, columns: tuple) -> dict[str, list[int]] | None:
        """None if the columns are not text and do not match, as when pandas numbered them."""
        # A keyword is text, so a part "0" also takes a column 0.
        places: dict[Any, int] = {str(x): at for at, x in enumerate(columns)}
        places |= {x: at for at, x in enumerate(columns)}
        wanted = {name: _columns_of(name, part) for name, part in self.parts.items()}
        for name in [name for name, own in wanted.items() if own is None]:
            numbered = _numbered(name, self.parts[name].unmixed._width)
            if numbered and all(x in places for x in numbered):
                wanted[name] = numbered
        named = [column for own in wanted.values() for column in own or ()]
        unnamed = [name for name, own in wanted.items() if own is None]
        absent = [column for column in named if column not in places]
        if (absent or len(unnamed) > 1) and not any(isinstance(x, str) for x in columns):
            return None
        if absent:
            raise ValueError(f"y has no column {absent[0]!r}; it has {list(columns)}")
        if len(unnamed) > 1:
            raise ValueError(f"Give {' and '.join(unnamed)} their columns=, to tell them apart")
        rest = sorted(set(range(len(columns))) - {places[x] for x in named})
        if unnamed and not rest:
            raise ValueError(f"y has no columns left for {unnamed[0]}; it has {list(columns)}")
        return {name: [places[x] for x in own] if own else rest for name, own in wanted.items()}

    def _positions_in_order(self, n_columns: int) -> dict[str, list[int]]:
        known = [part.unmixed._width if part.ndim else 1 for part in self.parts.values()]
        rest = n_columns - sum(width or 0 for width in known)
        widths = [width or rest for width in known]
        if sum(widths) != n_columns or min(widths) < 1:
            raise ValueError(
                f"y has {n_columns} columns, which do not match the parts {list(self.parts)}"
            )
        bounds = pairwise(accumulate(widths, initial=0))
        return {name: list(range(*own)) for name, own in zip(self.parts, bounds, strict=True)}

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

    def informs(self, name: str, y: np.ndarray) -> np.ndarray:
        for label, part, at in self._layout():
            for own in self._own(label, {name: None}):
                return part.informs(own, y[:, at])
        return super().informs(name, y)

    def angles(self) -> list[tuple[int, ...]]:
        return [(at,) for _, part, at in self._layout() if isinstance(at, int) and part.angles()]

    def decode(self, y: np.ndarray) -> pd.DataFrame:
        columns = []
        for _, part, at in self._layout():
            own = y[:, at].astype(np.int64) if part.support.discrete else y[:, at]
            columns.append(pd.DataFrame(part.decode(own)))
        return pd.concat(columns, axis=1).set_axis(self.column_names(), axis=1)

    def prepare(self, y: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        fixed: dict[str, np.ndarray] = {}
        long: dict[str, np.ndarray] = {}
        for name, part, at in self._layout():
            own_fixed, own_long = part.prepare(y[:, at])
            fixed |= {_mark(name) + key: x for key, x in own_fixed.items()}
            long |= {_mark(name) + key: x for key, x in own_long.items()}
        return fixed, long

    def log_density(
        self, p: Symbols, y: TensorVariable, batch: int, extra: Symbols
    ) -> TensorVariable:
        total = 0.0
        for name, part, at in self._layout():
            total += part.log_density(self._own(name, p), y[:, at], batch, _under(name, extra))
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
            if isinstance(part.unmixed, Categorical):
                means.append(np.full(own["p"].shape[:2], np.nan))
            else:
                means.append(part.mean(own))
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

    def redraw(
        self, p: Arrays, states: np.ndarray, rng: np.random.Generator, y: np.ndarray
    ) -> np.ndarray:
        return np.column_stack(
            [x.redraw(self._own(name, p), states, rng, y[:, at]) for name, x, at in self._layout()]
        )

    def fit(self, y: np.ndarray, weights: np.ndarray, update: Update, *, rough: bool) -> None:
        for name, part, at in self._layout():
            renamed = _Renamed(update, name, self._own(name, update.current))
            part.fit(y[:, at].copy(), weights, renamed, rough=rough)

    def features(self, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([part.features(y[:, at], rng) for _, part, at in self._layout()])

    def typical(self, y: np.ndarray, counts: np.ndarray) -> dict[str, Typical]:
        return {
            prefix_of(name) + key: found
            for name, part, at in self._layout()
            for key, found in part.typical(y[:, at], counts).items()
        }


def prefix_of(part: str) -> str:
    """What the names of a part's parameters start with."""
    return part.replace("/", "_per_") + "_"


def _columns_of(name: str, part: Family) -> list | None:
    if not part.ndim:
        return [name]
    return None if part.unmixed._columns is None else list(part.unmixed._columns)


def _numbered(name: str, width: int | None) -> list[str]:
    """Names for the columns of a vector that has none."""
    return [f"{name}_{x}" for x in range(width or 0)]


def _mark(part: str) -> str:
    """Quoted, so that no part's mark starts with another's."""
    return f"part {part!r}:"


def _under(part: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs that one part prepared, under its own names for them."""
    mark = _mark(part)
    return {k.removeprefix(mark): x for k, x in inputs.items() if k.startswith(mark)}


class _Renamed:
    """An `Update` as one part of an `Independent` sees it."""

    def __init__(self, update: Update, part: str, current: dict[str, np.ndarray]) -> None:
        self._update, self._part, self.current, self.rng = update, part, current, update.rng
        self.prepared = _under(part, update.prepared[0]), _under(part, update.prepared[1])

    def __call__(
        self, name: str, top: Any, bottom: Any = 1.0, then: Callable | None = None
    ) -> np.ndarray:
        return self._update(prefix_of(self._part) + name, top, bottom, then)
