"""Where a parameter lives, its link to the real line, and its default prior."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.special import logit

type Guess = Callable[[Any, Any], Any]


class Domain:
    """A real number without units.

    Parameters
    ----------
    guess : callable, optional
        A rough value from the mean and standard deviation of some data. It starts the search
        and centres the default prior.
    """

    width = 2.5  # Of the default prior, in units of `unit`, on the link scale.
    requirement = "a finite number"
    n_axes = 0

    def __init__(self, guess: Guess | None = None) -> None:
        self._guess = guess

    def guess(self, mean: Any, sd: Any) -> Any:
        return self._guess(mean, sd) if self._guess else self.default_guess(mean, sd)

    def default_guess(self, mean: Any, sd: Any) -> Any:
        return 0.0

    def placeholder(self, shape: tuple[int, ...]) -> np.ndarray:
        """Any valid value, for a state that emits nothing."""
        return np.full(shape, self.default_guess(0.0, 1.0))

    def unit(self, sd: Any) -> Any:
        """A typical distance on the link scale."""
        return 1.0

    def allows(self, x: np.ndarray) -> np.ndarray:
        return np.isfinite(x)

    def inside(self, x: np.ndarray) -> np.ndarray:
        """Move estimates on the boundary to where the link is finite."""
        return x

    def link(self, x: Any) -> Any:
        return x

    def inverse(self, z: TensorVariable) -> TensorVariable:
        return z

    def log_slope(self, z: TensorVariable) -> TensorVariable:
        """The log derivative of `inverse`."""
        return pt.zeros_like(z)

    def prior(self, centre: Any, unit: Any) -> TensorVariable:
        return pm.Normal.dist(centre, self.width * unit)


class Real(Domain):
    """Any real number, without units."""


class Location(Domain):
    """A position in the data's units, such as a mean."""

    def default_guess(self, mean: Any, sd: Any) -> Any:
        return mean

    def unit(self, sd: Any) -> Any:
        return sd


class Angle(Domain):
    """A direction in radians."""

    width = 1.5

    @staticmethod
    def wrapped(x: np.ndarray) -> np.ndarray:
        """The same directions, from -pi to pi."""
        return np.where(abs(x) > np.pi, (x + np.pi) % (2 * np.pi) - np.pi, x)

    def prior(self, centre: Any, unit: Any) -> TensorVariable:
        return pm.Uniform.dist(centre - np.pi, centre + np.pi)


class Positive(Domain):
    """A positive number, such as a rate or a shape."""

    width = 1.5
    requirement = "a positive number"

    def default_guess(self, mean: Any, sd: Any) -> Any:
        return 1.0

    def allows(self, x: np.ndarray) -> np.ndarray:
        return np.isfinite(x) & (x > 0)

    def inside(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, 1e-150, 1e150)

    def link(self, x: Any) -> Any:
        return pt.log(x) if isinstance(x, TensorVariable) else np.log(self.inside(x))

    def inverse(self, z: TensorVariable) -> TensorVariable:
        return pt.exp(z)

    def log_slope(self, z: TensorVariable) -> TensorVariable:
        return z

    def prior(self, centre: Any, unit: Any) -> TensorVariable:
        return pm.LogNormal.dist(centre, self.width * unit)


class NonNegative(Positive):
    """A positive number that may also be given as exactly zero."""

    requirement = "zero or a positive number"

    def allows(self, x: np.ndarray) -> np.ndarray:
        return np.isfinite(x) & (x >= 0)


class Intensity(NonNegative):
    """How often something happens. Its `Typical.sd` is a factor on the width of its prior.

    Few events inform a low one, so its prior must be wide enough to reach it.
    """

    def unit(self, sd: Any) -> Any:
        return sd


class Scale(Positive):
    """A spread in the data's units. Estimates are held above a floor, relative to the data."""

    def default_guess(self, mean: Any, sd: Any) -> Any:
        return sd


class Concentration(Positive):
    """A positive number that grows without limit as a state narrows; held below a ceiling."""


class Rate(Positive):
    """One over a time, in the data's units. Estimates are held below a ceiling, relative to it."""


class Shape(Positive):
    """A positive number at whose infinity the family becomes a simpler one.

    Estimates stop at a million, past which densities lose their digits to cancellation.
    """


class Count(Domain):
    """A whole number that must be given, such as a number of trials."""

    requirement = "a whole number, zero or more"

    def allows(self, x: np.ndarray) -> np.ndarray:
        return np.isfinite(x) & (x >= 0) & (x == np.floor(x))


class Probability(Domain):
    """A number from 0 to 1."""

    width = 1.5
    requirement = "between 0 and 1"

    def default_guess(self, mean: Any, sd: Any) -> Any:
        return 0.5

    def allows(self, x: np.ndarray) -> np.ndarray:
        return (x >= 0) & (x <= 1)

    def inside(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, 1e-12, 1 - 1e-12)

    def link(self, x: Any) -> Any:
        return pt.log(x / (1 - x)) if isinstance(x, TensorVariable) else logit(self.inside(x))

    def inverse(self, z: TensorVariable) -> TensorVariable:
        return pt.sigmoid(z)

    def log_slope(self, z: TensorVariable) -> TensorVariable:
        return -pt.softplus(z) - pt.softplus(-z)

    def prior(self, centre: Any, unit: Any) -> TensorVariable:
        return pm.Uniform.dist(0.0, 1.0)


class Probabilities(Probability):
    """Probabilities that sum to 1 along the last axis."""

    n_axes = 1

    def placeholder(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.full(shape, 1 / shape[-1])


class CovarianceMatrix(Domain):
    """A symmetric, positive definite matrix in the last two axes."""

    n_axes = 2

    def placeholder(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.broadcast_to(np.eye(shape[-1]), shape)


class Axis(NamedTuple):
    """A named dimension, as ArviZ shows it."""

    name: str
    size: int
    labels: tuple | None = None


class Typical(NamedTuple):
    """What the pooled data says about a parameter, to which priors and steps are scaled."""

    value: Any  # Its estimate for one state that holds all the data.
    sd: Any  # The data's standard deviation.
    grain: Any  # A spread of the data that outliers do not inflate.


class Slot(NamedTuple):
    """One parameter of a model, before the number of states is known."""

    domain: Domain
    spec: Any
    axes: tuple[Axis, ...] = ()  # After the state axis.
    shared: bool = False  # Whether the family ties it across states, even once it is known.
