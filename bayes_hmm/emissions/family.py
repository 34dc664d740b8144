"""What an emission family is: a PyMC distribution and the domains of its parameters."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.moments.means import mean as distribution_mean
from pymc.distributions.shape_utils import change_dist_size
from pytensor.tensor import TensorVariable

from bayes_hmm import programs
from bayes_hmm.core.compiler.kernel import graphs_in_float64
from bayes_hmm.data import Raw
from bayes_hmm.data.values import fill_gaps, has_gaps
from bayes_hmm.emissions.sampler import sampler
from bayes_hmm.emissions.sums import moments, spreads
from bayes_hmm.emissions.support import RADIANS, REAL, Support
from bayes_hmm.keys import GraphKey, refuse_outdated
from bayes_hmm.parameters.domains import Domain, Slot, Typical
from bayes_hmm.parameters.specs import frozen
from bayes_hmm.programs import Arrays, Key, Symbols

_KEPT_SAMPLERS = 128
_samplers: dict[Key, Callable] = {}
_traced: dict[tuple, Key] = {}  # Since the last model was made.


class Update(Protocol):
    """Turns weighted sums into a parameter, heeding what is known, shared or uninformed."""

    current: dict[str, Any]
    prepared: tuple[dict[str, Any], dict[str, Any]]  # What `Family.prepare` returned.
    rng: np.random.Generator

    def __call__(self, name: str, top: Any, bottom: Any = 1.0, then: Callable | None = None) -> Any:
        """Set the parameter to ``then(top / bottom)`` and return its new value."""


class Family:
    """The distribution of an observation given its state.

    A subclass sets `distribution` (a PyMC distribution) or overrides `dist`, and lists its
    `parameters` with their domains. It may narrow `support` and add a closed-form `estimate`.

    Each parameter is given by position or by name as numbers (known; NaN is learned), a PyMC
    ``.dist()`` (a prior), `Shared` or `Regression`, or is left out to be learned.

    In the methods below, parameters `p` have the axes ``(step or 1, *states, *own axes)``.
    """

    distribution: ClassVar[Any]
    parameters: Mapping[str, Domain]
    support: Support = REAL
    ndim = 0  # The number of axes of one observation.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = list(self.parameters)
        if len(args) > len(names) or not set(kwargs) <= set(names[len(args) :]):
            raise TypeError(f"{type(self).__name__} takes the parameters {', '.join(names)}")
        given = dict(zip(names, args, strict=False)) | kwargs
        self._specs = {name: frozen(given.get(name), name) for name in names}

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_specs", ()):
            return self._specs[name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_specs", ()):
            raise AttributeError(f"{name} cannot be changed; make a new {type(self).__name__}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        given = {name: x for name, x in self.arguments().items() if x is not None}
        with np.printoptions(precision=4, threshold=50):
            listed = ", ".join(f"{name}={value!r}" for name, value in given.items())
        return f"{type(self).__name__}({listed})"

    def dist(self, **p: TensorVariable) -> TensorVariable:
        """Return the PyMC distribution with these parameters."""
        return self.distribution.dist(**p)

    def estimate(self, y: np.ndarray, weights: np.ndarray, update: Update) -> None:
        """Maximise the weighted log density in closed form. Without this, it is done numerically.

        `y` has no gaps. `weights` is (observations, states), with a third axis in a mixture. Call
        `update` for each parameter.
        """
        raise NotImplementedError

    # Describing the family.

    def options(self) -> dict[str, Any]:
        """The constructor's arguments that are not parameters."""
        return {}

    def arguments(self) -> dict[str, Any]:
        """What the constructor needs to make this family again."""
        return self._specs | self.options()

    def like(self, other: "Family") -> Self:
        """Take the options that were left out, such as the alphabet, from a fitted family."""
        if type(other) is not type(self):
            raise ValueError(
                f"start has {type(other).__name__} emissions, not {type(self).__name__}"
            )
        theirs, arguments = other.options(), self.arguments()
        for name, own in self.options().items():
            if isinstance(own, Family):
                arguments[name] = own.like(theirs[name])
            elif own is None:
                arguments[name] = theirs[name]
        return type(self)(**arguments)

    @property
    def key(self) -> Key:
        """All that the graphs depend on, besides the shapes of the parameters."""
        return self._key_of(type(self)._density_graph)

    def _key_of(self, trace: Callable, *arguments: Any) -> Key:
        """The library's own graphs follow from the class. A user's code may read anything."""
        if _is_own(type(self)):
            return type(self), *arguments
        if (key := _traced.get((trace, id(self), *arguments))) is None:
            key = type(self), GraphKey(partial(trace, self, *arguments))
            _traced[trace, id(self), *arguments] = key  # The key keeps the family alive.
        return key

    def _symbols(self) -> Symbols:
        """Parameters for any number of states."""
        shapes = {name: [axis.size for axis in x.axes] for name, x in self.slots().items()}
        return {name: programs.symbol(name, (1, None, *x)) for name, x in shapes.items()}

    def _density_graph(self) -> TensorVariable:
        p, y = self._symbols(), pt.tensor("y:", shape=(None, 1, *[None] * self.ndim))
        source = next(x for x in type(self).__mro__ if "log_density" in vars(x))
        if not _is_own(source):
            return pytensor.shared(0)  # Nothing is known of it, and this equals no other graph.
        return self.logp(p, y) if "logp" in vars(source) else y  # Else it calls no user's code.

    def _method_graph(self, method: Callable | None = None) -> TensorVariable:
        """The distribution, or its mean or its `pymc.logcdf`."""
        distribution = self.dist(**self._symbols())
        if method is pm.logcdf:
            return method(distribution, pt.matrix("y:"))
        return distribution if method is None else method(distribution)

    @property
    def unmixed(self) -> "Family":
        """The family that says what an observation is: this one, or a mixture's component."""
        return self

    @property
    def closed_form(self) -> bool:
        return type(self).estimate is not Family.estimate

    @property
    def traceable(self) -> bool:
        """Whether `fit` also takes tensors. A subclass may add NumPy, so it is not inherited."""
        return vars(type(self)).get("takes_tensors", False)

    def exact_on(self, y: np.ndarray) -> bool:
        """Whether `estimate` stays exact with the gaps in these observations."""
        return True

    def slots(self) -> dict[str, Slot]:
        return {name: Slot(domain, self._specs[name]) for name, domain in self.parameters.items()}

    def with_specs(self, specs: Mapping[str, Any]) -> Self:
        new = copy.copy(self)
        new._specs = {name: frozen(specs[name], name) for name in self._specs}
        return new

    def own_arrays(self, values: Arrays) -> dict[str, np.ndarray]:
        """Inputs of the distribution that are not among its `slots`."""
        return {}

    def adapted(self, raw: Raw) -> Self:
        """Fix whatever is left to the training data, such as an alphabet."""
        return self

    # Reading observations.

    def numbers(self, raw: Raw) -> np.ndarray:
        """Check the observations and return them as numbers, with NaN in the gaps."""
        return self.support.check(raw.values)[0]

    def encode(self, raw: Raw) -> tuple[np.ndarray, np.ndarray | None]:
        """Return `numbers`, or a table of values that ends in NaN and each step's row in it."""
        if not self.support.discrete or self.ndim:
            return self.numbers(raw), None
        values, high = self.support.check(raw.values)
        count = int(high) + 1 if high <= min(len(values), 2**24) else None
        if count is None:
            return np.append(values, np.nan), np.arange(len(values))
        return table_of(count), fill_gaps(values, count)

    def informs(self, name: str, y: np.ndarray) -> np.ndarray:
        """Which of these `numbers` have a density that depends on a parameter."""
        return ~np.isnan(y).reshape(len(y), -1).all(1)

    def angles(self) -> list[tuple[int, ...]]:
        """Where an observation holds angles: () for the whole of it, or else each column."""
        return [()] if self.unmixed.support is RADIANS else []

    def decode(self, y: np.ndarray) -> Any:
        """Turn draws into what users would pass."""
        return y

    def prepare(self, y: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Further inputs of the density: those of a fixed size, and those with a row for each y."""
        if math.isnan(filler := y.item(0)):
            filler = np.nan_to_num(np.fmax.reduce(y))
        return {"filler": np.array(filler, np.float64)}, {}

    # The distribution.

    def log_density(
        self, p: Symbols, y: TensorVariable, batch: int, extra: Symbols
    ) -> TensorVariable:
        """``(step, *states)``, and zero for a gap. `batch` counts the state axes."""
        y = pt.shape_padright(y, batch)
        missing = pt.isnan(y)
        # A real observation stands in, so that no NaN reaches the gradient.
        y = pt.switch(missing, extra["filler"], y)
        return pt.switch(missing, 0.0, programs.stabilised(self.logp(p, y), y, *p.values()))

    def logp(self, p: Symbols, y: TensorVariable) -> TensorVariable:
        distribution = self.dist(**p)
        if isinstance(distribution.owner.op, SymbolicRandomVariable):
            # These fix their size from their parameters, and PyMC gives the density that size.
            distribution = change_dist_size(distribution, tuple(pt.add(y, *p.values()).shape))
        return pm.logp(distribution, y)

    def _elementwise(self, method: Callable, p: Arrays, y: np.ndarray | None = None) -> np.ndarray:
        """Evaluate ``method(distribution)``, or ``method(distribution, y)``, at every entry."""
        arrays = dict(p) if y is None else {**p, "y:": y}
        shape = np.broadcast_shapes(*(x.shape for x in arrays.values()))
        flat = {
            name: np.broadcast_to(x, shape).astype(np.float64).ravel() for name, x in arrays.items()
        }

        def build(s: Symbols) -> list[TensorVariable]:
            distribution = self.dist(**{name: s[name] for name in p})
            result = method(distribution) if y is None else method(distribution, s["y:"])
            # A constant result must still have an entry for each input.
            return [programs.stabilised(result) + pt.zeros_like(next(iter(s.values())))]

        return programs.run(self._key_of(Family._method_graph, method), build, {}, flat)[0].reshape(
            shape
        )

    def mean(self, p: Arrays) -> np.ndarray:
        """The expected observation, as ``(step or 1, state, *observation axes)``.

        It is NaN where there is none. Raises NotImplementedError if no formula is known.
        """
        return self._elementwise(distribution_mean, p)

    def cdf(self, p: Arrays, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """``P(Y < y)`` and ``P(Y <= y)`` in each state; by coordinate, for a vector."""
        y = np.asarray(y, np.float64)[:, None]
        below = y - 1 if self.support.discrete else np.nextafter(y, -np.inf)
        try:
            low, high = (np.exp(self._elementwise(pm.logcdf, p, x)) for x in (below, y))
        except NotImplementedError as error:
            raise NotImplementedError(
                f"The distribution of {type(self).__name__} has no logcdf. Give it one, or "
                "override the family's cdf method"
            ) from error
        return low, high

    def draw(self, p: Arrays, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One observation for each step, from that step's state."""
        p = {name: in_state(x, states) for name, x in p.items()}
        if (function := _samplers.get(key := self._key_of(Family._method_graph))) is None:
            with graphs_in_float64():
                refuse_outdated(key)
                if len(_samplers) >= _KEPT_SAMPLERS:
                    _samplers.clear()
                inputs = {name: programs.symbol(name, (None,) * x.ndim) for name, x in p.items()}
                function = _samplers[key] = sampler(list(inputs.values()), self.dist(**inputs))
        return function(rng, *p.values())

    def redraw(
        self, p: Arrays, states: np.ndarray, rng: np.random.Generator, y: np.ndarray
    ) -> np.ndarray:
        """Like `draw`, but keeping whatever the density takes as given in `y`, such as a total."""
        return self.draw(p, states, rng)

    # Starting values and default priors.

    def guess(self, y: np.ndarray, weights: np.ndarray, update: Update) -> None:
        """Like `estimate`, but it may be rough."""
        if self.closed_form:
            return self.estimate(y, weights, update)
        total, mean, sd = moments(self.located(y), weights)
        for name, domain in self.parameters.items():
            update(name, total * domain.guess(mean, sd), total)

    def fit(self, y: Any, weights: Any, update: Update, *, rough: bool) -> None:
        """Call `guess` or `estimate` on the observations that are there."""
        if isinstance(y, TensorVariable):  # Its shape is fixed, so a gap gets no weight instead.
            missing = pt.isnan(y).all(1) if self.ndim else pt.isnan(y)
            y = y if self.ndim else pt.switch(missing, 0.0 if self.support.discrete else 1.0, y)
            weights = pt.switch(pt.shape_padright(missing, weights.ndim - 1), 0.0, weights)
            return self.estimate(y.astype("float64"), weights, update)
        if has_gaps(y):
            seen = ~(np.isnan(y) if y.ndim == 1 else np.isnan(y).all(1))
            # A table's only gap is its last row, which a slice drops without a copy.
            kept = slice(-1) if seen[:-1].all() and not seen[-1] else seen
            y, weights = y[kept], weights[kept]
        with np.errstate(divide="ignore", invalid="ignore"):
            method: Callable = self.guess if rough else self.estimate
            if isinstance(method(np.asarray(y, np.float64), weights, update), Mapping):
                raise TypeError(
                    f"{type(self).__name__}.estimate returned its estimates, but must pass each "
                    "to update(name, top, bottom)"
                )

    def located(self, y: np.ndarray) -> np.ndarray:
        """The observations on the scale of the family's location and scale parameters."""
        return y

    def features(self, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Columns in which the states are likely to form clusters."""
        return self.located(y).reshape(len(y), -1)

    def typical(self, y: np.ndarray, counts: np.ndarray) -> dict[str, Typical]:
        """Summarise the pooled data for each parameter."""
        pooled = Collector()
        self.fit(y, counts[:, None], pooled, rough=True)
        sd, grain = spreads(self.located(y), counts)
        found = {}
        for name, slot in self.slots().items():
            value = pooled.current[name][0] if name in pooled.current else np.array(np.nan)
            domain = slot.domain
            with np.errstate(invalid="ignore"):
                # A prior cannot be centred on zero if that is the end of the domain.
                on_edge = (value == 0) & ~domain.allows(np.array(-1.0))
                usable = np.isfinite(value) & domain.allows(value) & ~on_edge
            found[name] = Typical(np.where(usable, value, domain.default_guess(0.0, sd)), sd, grain)
        return found


def _is_own(kind: type) -> bool:
    return kind.__module__.startswith("bayes_hmm.")


def check_family(family: Any, what: str) -> None:
    """Call this for each new model: what a family's code reads may have changed since the last."""
    _traced.clear()
    if not isinstance(family, Family):
        hint = " Call it first." if isinstance(family, type) and issubclass(family, Family) else ""
        raise TypeError(f"{what} must be a family such as bh.Normal(), not {family!r}.{hint}")


class Collector:
    """An `Update` with no constraints."""

    def __init__(self, rng: np.random.Generator | None = None) -> None:
        self.current: dict[str, np.ndarray] = {}
        self.prepared: tuple[dict, dict] = {}, {}
        self.rng = rng or np.random.default_rng(0)

    def __call__(
        self, name: str, top: Any, bottom: Any = 1.0, then: Callable | None = None
    ) -> np.ndarray:
        ratio = top / bottom
        self.current[name] = then(ratio) if then else ratio
        return self.current[name]


def table_of(count: int) -> np.ndarray:
    """The numbers below `count`, and a gap."""
    table = np.arange(count + 1.0)
    table[-1] = np.nan
    return table


def in_state(parameter: np.ndarray, states: np.ndarray) -> np.ndarray:
    if len(parameter) == 1:
        return parameter[0].take(states, 0)
    return parameter[np.arange(len(states)), states]
