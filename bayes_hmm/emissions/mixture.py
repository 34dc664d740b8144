"""Mixtures within each state."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from bayes_hmm import programs
from bayes_hmm.core.semirings import possible_or_zero
from bayes_hmm.data import Raw
from bayes_hmm.emissions.categorical import draw_codes
from bayes_hmm.emissions.clusters import nearest_centre, standardised
from bayes_hmm.emissions.family import Family, Update, check_family
from bayes_hmm.emissions.sums import totals
from bayes_hmm.parameters.domains import Axis, Probabilities, Slot, Typical
from bayes_hmm.parameters.specs import last_axis
from bayes_hmm.programs import Arrays, Key, Symbols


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
    takes_tensors = True

    def __init__(
        self, component: Family, n_components: int | None = None, weights: Any = None
    ) -> None:
        check_family(component, "The component")
        if "weights" in component.parameters:
            raise ValueError("A mixture of mixtures is one mixture with more components")
        super().__init__(weights)
        count = last_axis(self.weights) if n_components is None else n_components
        if not isinstance(count, int | np.integer) or not 1 <= count <= 4096:
            raise ValueError(f"n_components must be a whole number from 1 to 4096, not {count!r}")
        self.component, self.n_components = component, int(count)
        self.ndim, self.support = component.ndim, component.support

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
    def key(self) -> Key:
        return type(self), self.component.key

    @property
    def unmixed(self) -> Family:
        return self.component

    @property
    def closed_form(self) -> bool:
        return self.component.closed_form

    @property
    def traceable(self) -> bool:
        return super().traceable and self.component.traceable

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

    def informs(self, name: str, y: np.ndarray) -> np.ndarray:
        return self.component.informs(name, y)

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
        return self.component.draw(self._flat(p), self._chosen(p, states, rng), rng)

    def redraw(
        self, p: Arrays, states: np.ndarray, rng: np.random.Generator, y: np.ndarray
    ) -> np.ndarray:
        return self.component.redraw(self._flat(p), self._chosen(p, states, rng), rng, y)

    def _chosen(self, p: Arrays, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return states * self.n_components + draw_codes(p["weights"], states, rng)

    def fit(self, y: np.ndarray, weights: np.ndarray, update: Update, *, rough: bool) -> None:
        if rough:
            points = standardised(self.features(y, update.rng))
            flat = weights.reshape(len(y), -1).T
            nearest = [nearest_centre(points, self.n_components, update.rng, w) for w in flat]
            shares = 0.02 + np.eye(self.n_components)[np.column_stack(nearest)]
            shares = weights[..., None] * shares.reshape(*weights.shape, -1) / shares[0, 0].sum()
        else:
            shares = self._shares(update, y, weights)
        counts = totals(shares)
        with np.errstate(invalid="ignore"):
            update("weights", counts, counts.sum(-1, keepdims=True))
        self.component.fit(y, shares, update, rough=rough)

    def _shares(self, update: Update, y: Any, weights: Any) -> Any:
        """Divide each state's weight among its components."""
        current, (fixed, long) = update.current, update.prepared

        def build(s: Symbols) -> list[TensorVariable]:
            p = {name: s[name][None] for name in current}
            scaled, total, _ = self._joint(p, s["y:"], weights.ndim - 1, s)
            shares = scaled * (s["weights:"] / pt.maximum(1e-300, total))[:, None]
            return [pt.moveaxis(shares, 1, -1)]

        fixed, long = {**current, **fixed}, {**long, "y:": y, "weights:": weights}
        if isinstance(y, TensorVariable):
            return build(fixed | long)[0]
        return programs.run(("shares", self.key), build, fixed, long)[0]

    def typical(self, y: np.ndarray, counts: np.ndarray) -> dict[str, Typical]:
        even = Typical(np.full(self.n_components, 1 / self.n_components), 1.0, 1.0)
        return {"weights": even, **self.component.typical(y, counts)}
