"""The emission of a hand-written model as a family."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.moments.means import mean as distribution_mean
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Constant
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp

from bayes_hmm import emissions, programs
from bayes_hmm.bayes.evaluator import stand_ins
from bayes_hmm.distribution.densities import (
    general_log_emission,
    is_stacked,
    stack,
    steady_parameters,
)
from bayes_hmm.emissions import Family, support
from bayes_hmm.emissions.sampler import sampler
from bayes_hmm.programs import Arrays, Symbols

# From the parameters of PyMC's random ops, which are not always those of `.dist()`.
_EQUIVALENTS: dict[Any, tuple[type[Family], Callable[..., Symbols]]] = {
    pm.Normal: (emissions.Normal, lambda mu, sigma: {"mu": mu, "sigma": sigma}),
    pm.LogNormal: (emissions.LogNormal, lambda mu, sigma: {"mu": mu, "sigma": sigma}),
    pm.StudentT: (emissions.StudentT, lambda nu, mu, sigma: {"nu": nu, "mu": mu, "sigma": sigma}),
    pm.Exponential: (emissions.Exponential, lambda scale: {"lam": 1 / scale}),
    pm.Gamma: (
        emissions.Gamma,
        lambda shape, scale: {"mu": shape * scale, "sigma": pt.sqrt(shape) * scale},
    ),
    pm.Beta: (emissions.Beta, lambda alpha, beta: {"alpha": alpha, "beta": beta}),
    pm.VonMises: (emissions.VonMises, lambda mu, kappa: {"mu": mu, "kappa": kappa}),
    pm.Poisson: (emissions.Poisson, lambda mu: {"mu": mu}),
    pm.NegativeBinomial: (
        emissions.NegativeBinomial,
        lambda n, p: {"mu": n * (1 - p) / p, "alpha": n},
    ),
    pm.Bernoulli: (emissions.Bernoulli, lambda p: {"p": p}),
    pm.Binomial: (emissions.Binomial, lambda n, p: {"n": n, "p": p}),
    pm.Categorical: (emissions.Categorical, lambda p: {"p": p}),
    pm.MvNormal: (emissions.MvNormal, lambda mu, cov: {"mu": mu, "cov": cov}),
}


def _equivalent(components: Sequence[TensorVariable]) -> tuple[type[Family], Symbols] | None:
    """The library's own family for a distribution that is constant in time, and its parameters."""
    steady = steady_parameters(components)
    for distribution, (family, convert) in _EQUIVALENTS.items():
        if steady is not None and isinstance(components[0].owner.op, distribution):
            return family, convert(*steady)
    return None


def emission_tensors(components: Sequence[TensorVariable], free: set) -> Symbols:
    """The tensors through which the emission depends on the `free` variables and on data."""
    if equivalent := _equivalent(components):
        return {name: x.astype("float64") for name, x in equivalent[1].items()}
    found = dict.fromkeys(leaf for x in components for leaf in _leaves(x, free))
    return {f"emission_{i}": leaf for i, leaf in enumerate(found)}


def family_of(
    components: Sequence[TensorVariable], tensors: Symbols, values: Arrays, k: int, y: np.ndarray
) -> Family:
    """The emission, at these `values` of its `emission_tensors`."""
    own = {name: values[name] for name in tensors}
    if equivalent := _equivalent(components):
        per_state = {name: np.broadcast_to(x, (k, *x.shape[1:])) for name, x in own.items()}
        return equivalent[0](**per_state)
    return Foreign(components, tensors, own, k, y)


def _leaves(x: TensorVariable, free: set) -> list[TensorVariable]:
    """The largest parts of a distribution's graph that hold no distribution themselves."""

    def is_distribution(x: TensorVariable) -> bool:
        return x.owner is not None and isinstance(x.owner.op, RNGConsumerOp) and x not in free

    if not any(map(is_distribution, ancestors([x], blockers=free))):
        is_number = isinstance(x, Constant) and x.data.size == 1
        return [x] if isinstance(x, TensorVariable) and not is_number else []
    op, inputs = x.owner.op, x.owner.inputs
    if is_distribution(x) and (isinstance(op, RandomVariable) or op.extended_signature):
        inputs = op.dist_params(x.owner)  # Not its size, which follows the data.
    return [leaf for parameter in inputs for leaf in _leaves(parameter, free)]


class Foreign(Family):
    """Any PyMC distributions. Their inputs are opaque arrays, which each draw may replace."""

    parameters = {}

    def __init__(
        self,
        components: Sequence[TensorVariable],
        leaves: Symbols,
        values: Arrays,
        k: int,
        y: np.ndarray,
    ) -> None:
        super().__init__()
        self._components, self._leaves, self._values, self._k = components, leaves, values, k
        self.ndim, self.width = y.ndim - 1, y.shape[-1]
        self.support = support.REAL._replace(
            discrete=components[0].dtype.startswith("int"),
            description="finite, and whole if discrete",
        )
        stacked = is_stacked(components)
        # An input with a row for each step; if T equals K, only one with an axis to spare.
        self.tied_to_data = any(
            x.shape[:1] == y.shape[:1] and (len(y) != k or x.ndim > stacked)
            for x in values.values()
        )
        self._sampler: Callable | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sampler": None}

    def __repr__(self) -> str:
        return f"<PyMC emission {self._components[0].owner.op}>"

    def arguments(self) -> dict[str, Any]:
        raise TypeError(
            "This emission is a PyMC graph, which cannot be saved. Save the posterior, and load "
            "it with model="
        )

    @property
    def key(self) -> Hashable:
        return tuple(self._components)

    def column_names(self) -> list:
        return list(range(self.width))

    def own_arrays(self, values: Arrays) -> dict[str, np.ndarray]:
        return {name: values.get(name, x) for name, x in self._values.items()}

    def with_specs(self, specs: Any) -> Any:
        new = super().with_specs(specs)
        new._values = self.own_arrays(specs)
        return new

    def encode(self, raw: Any) -> tuple[np.ndarray, None]:
        return self.numbers(raw), None

    def prepare(self, y: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        return dict(self._values), {}

    def _rebuilt(self, s: Symbols, n_steps: Any = 1) -> list[TensorVariable]:
        size = (n_steps, self._k) if is_stacked(self._components) else (n_steps,)
        components = graph_replace(self._components, stand_ins(self._leaves, s), strict=False)
        return [change_dist_size(x, size) for x in components]

    def log_density(
        self, p: Symbols, y: TensorVariable, batch: int, extra: Symbols
    ) -> TensorVariable:
        return programs.stabilised(general_log_emission(self._rebuilt(extra, y.shape[0]), y))

    def mean(self, p: Arrays) -> np.ndarray:
        def build(s: Symbols) -> list[TensorVariable]:
            return [programs.stabilised(stack([distribution_mean(x) for x in self._rebuilt(s)]))]

        return programs.run(("mean", self.key), build, p, {})[0]

    def cdf(self, p: Arrays, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def build(s: Symbols) -> list[TensorVariable]:
            at = s["y:"][:, None] if is_stacked(self._components) else s["y:"]
            terms = [pm.logcdf(x, at, warn_rvs=False) for x in self._rebuilt(s, at.shape[0])]
            return [pt.exp(programs.stabilised(stack(terms)))]

        low, high = (
            programs.run(("cdf", self.key), build, p, {"y:": x})[0]
            for x in (y - self.support.discrete, y)
        )
        return low, high

    def draw(self, p: Arrays, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self._sampler is None:
            inputs = {name: pt.tensor(dtype=x.dtype.name, shape=x.shape) for name, x in p.items()}
            n_steps = pt.lscalar()
            self._sampler = sampler(
                [*inputs.values(), n_steps], stack(self._rebuilt(inputs, n_steps))
            )
        return self._sampler(rng, *p.values(), len(states))[np.arange(len(states)), states]
