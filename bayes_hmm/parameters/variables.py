"""Named arrays, with the map from an unconstrained vector to their learned entries.

That vector is standardised and centred on an *anchor*, a current estimate. So optimisers and
samplers see the same problem whatever the data's units.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pymc.distributions.shape_utils import change_dist_size
from pytensor.tensor import TensorVariable

from bayes_hmm.parameters.domains import Axis, Count, Domain, Typical
from bayes_hmm.parameters.specs import shape_of
from bayes_hmm.programs import Key, Symbols, stabilised

_VARYING_TRIALS = ". If it varies by row, use bh.Multinomial on the successes and failures"
FLOOR = 1e-6  # The smallest scale, relative to the data's.


def blanked(values: np.ndarray, silent: np.ndarray | None, ndim: int) -> np.ndarray:
    """NaN for the `silent` states, which lie along the first of the last `ndim` axes."""
    if silent is None:
        return values
    return np.where(silent.reshape(-1, *[1] * (ndim - 1)), np.nan, values)


class Constrained(NamedTuple):
    value: TensorVariable
    log_prior: TensorVariable
    log_jacobian: TensorVariable


class Variable:
    """An array of which some entries are known and the others learned.

    Constants reach the graphs as inputs, named ``"<variable>:<constant>"``, so that new data
    never compiles anything. `pinned` numbers override `known` ones. The `silent` states emit
    nothing, so their entries are placeholders.
    """

    size: int  # The number of free parameters.

    def __init__(
        self,
        name: str,
        axes: tuple[Axis, ...],
        domain: Domain,
        known: np.ndarray | None = None,
        prior: Any = None,
        typical: Typical | None = None,
        *,
        pinned: np.ndarray | None = None,
        silent: np.ndarray | None = None,
    ) -> None:
        self.name, self.axes, self.domain, self.prior = name, axes, domain, prior
        self.shape = tuple(axis.size for axis in axes)
        self.known = np.full(self.shape, np.nan) if known is None else self._fitted_to_shape(known)
        if pinned is not None:
            self.known = np.where(np.isnan(pinned), self.known, pinned)
        self.silent = silent
        if silent is not None:
            # A copy of another state is valid also where parameters constrain each other.
            other = self.known[silent.argmin()]
            self.known[silent] = domain.placeholder(other.shape) if np.isnan(other).any() else other
        self.free = np.isnan(self.known)
        self.penalised = prior is not None  # Whether point estimates heed a prior.
        self.typical = typical or Typical(domain.default_guess(0.0, 1.0), 1.0, 1.0)
        self.check(self.known)
        if prior is not None and not prior.dtype.startswith("float"):
            raise ValueError(f"The prior of {name} is discrete, but {name} is continuous")
        if prior is not None:
            self._check_shape(shape_of(prior), "The prior of ")

    def _check_shape(self, shape: tuple[int, ...], what: str = "") -> None:
        """Leading axes may be left out or be 1, as in broadcasting."""
        tail = self.shape[len(self.shape) - len(shape) :]
        fits = len(shape) <= len(self.shape) and all(
            a == b or (a == 1 and i < len(shape) - self.domain.n_axes)
            for i, (a, b) in enumerate(zip(shape, tail, strict=True))
        )
        # A list of one number is more likely too short than meant for every entry.
        too_short = not what and shape == (1,) and tail != (1,)
        if not fits or too_short:
            dims = ", ".join(axis.name for axis in self.axes)
            hint = _VARYING_TRIALS if isinstance(self.domain, Count) else ""
            raise ValueError(
                f"{what}{self.name} has shape {shape}, but needs {self.shape}: ({dims}){hint}"
            )

    def _fitted_to_shape(self, known: np.ndarray) -> np.ndarray:
        if known.shape == self.shape:
            return known.copy()
        self._check_shape(known.shape)
        return np.array(np.broadcast_to(known, self.shape), order="C")

    def shown(self, values: np.ndarray) -> np.ndarray:
        """The values, or draws of them, with NaN for the placeholders."""
        return blanked(values, self.silent, len(self.shape))

    def entry(self, index: Any) -> str:
        return f"{self.name}[{', '.join(map(str, index))}]" if len(index) else self.name

    def check(self, known: np.ndarray) -> None:
        if not (valid := self.free | self.domain.allows(known)).all():
            index = np.argwhere(~valid)[0]
            value = known[tuple(index)]
            raise ValueError(
                f"{self.entry(index)} is {value}, but must be {self.domain.requirement}"
            )

    @cached_property
    def all_free(self) -> bool:
        return bool(self.free.all())

    @cached_property
    def key(self) -> Key:
        """All that the graphs depend on."""
        kinds = type(self), type(self.domain), self.domain.width
        return (*kinds, self.name, self.shape, self.size, self.penalised, self.prior)

    def own(self, symbols: Symbols) -> Symbols:
        prefix = f"{self.name}:"
        return {k.removeprefix(prefix): x for k, x in symbols.items() if k.startswith(prefix)}

    def constants(self, anchor: np.ndarray) -> dict[str, np.ndarray]:
        """The arrays that the graphs below read."""
        raise NotImplementedError

    def constrain(self, theta: TensorVariable, c: Symbols) -> Constrained:
        raise NotImplementedError

    def unconstrain(self, value: TensorVariable, c: Symbols) -> TensorVariable:
        raise NotImplementedError

    def log_prior(self, value: TensorVariable, c: Symbols) -> TensorVariable:
        raise NotImplementedError

    def penalty(self, value: TensorVariable, c: Symbols) -> TensorVariable:
        """The log prior as point estimation sees it."""
        return self.log_prior(value, c)

    def draw(self, c: Symbols) -> TensorVariable:
        """A draw from the prior."""
        raise NotImplementedError

    def distribution(self, c: Symbols) -> TensorVariable | None:
        """The prior as an ordinary PyMC distribution, where it is one."""
        return None

    @property
    def rules(self) -> np.ndarray:
        """The numbers that `estimate` needs, stacked so that they are one input of a kernel."""
        raise NotImplementedError

    def estimate(self, top: Any, bottom: Any, current: Any, then: Callable, rules: Any) -> Any:
        """The closed-form estimate ``then(top / bottom)``, under this variable's constraints.

        It takes arrays or tensors. On tensors it may give NaN, to ask for the step on arrays.
        """
        raise NotImplementedError

    def start(self, guess: Any) -> np.ndarray:
        """A valid value near a guess, away from the boundaries that EM cannot leave."""
        raise NotImplementedError

    def bounds(self, anchor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Limits on the unconstrained vector for optimisers."""
        return np.full(self.size, -np.inf), np.full(self.size, np.inf)

    def collapsed(self, value: np.ndarray) -> np.ndarray:
        """Which entries sit at the floor that keeps the likelihood finite."""
        return np.zeros(self.shape, bool)

    @property
    def closed_form(self) -> bool:
        return self.prior is None

    def given_log_prior(self, value: TensorVariable) -> TensorVariable:
        """The density of the user's prior. PyMC gives it the prior's size, so that must match."""
        return stabilised(pm.logp(self.resized_prior(self.prior), value), value)

    def resized_prior(self, prior: TensorVariable) -> TensorVariable:
        return change_dist_size(prior, self.shape[: len(self.shape) - prior.owner.op.ndim_supp])
