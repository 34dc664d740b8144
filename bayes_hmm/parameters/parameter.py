"""A parameter as the model uses it: a tensor computed from named variables and from data."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pytensor.tensor import TensorVariable

from bayes_hmm.data import Sequences
from bayes_hmm.parameters.covariance import Covariance
from bayes_hmm.parameters.domains import Angle, Axis, Domain, Typical
from bayes_hmm.parameters.entries import Entries
from bayes_hmm.parameters.simplex import Simplex
from bayes_hmm.parameters.specs import Shared, is_prior
from bayes_hmm.parameters.variables import Variable
from bayes_hmm.programs import Arrays, Key, Symbols


@dataclass(slots=True)
class Inputs:
    """The arrays that a model reads from one data set, by what their first axis runs over."""

    steps: dict[str, np.ndarray] = field(default_factory=dict)
    sequences: dict[str, np.ndarray] = field(default_factory=dict)
    tables: dict[str, np.ndarray] = field(default_factory=dict)
    fixed: dict[str, np.ndarray] = field(default_factory=dict)
    new_groups: dict[str, int] = field(default_factory=dict)  # Unseen levels, by variable.
    allow_new_groups: bool = False
    # For each regression, the rows whose covariates are missing but that no likelihood reads.
    filled: dict[str, np.ndarray] = field(default_factory=dict)

    def long(self) -> dict[str, np.ndarray]:
        return {**self.steps, **self.sequences, **self.tables}


class Parameter:
    """The base of the ways in which a parameter can be specified."""

    name: str
    variables: list[Variable]
    key: Key  # All that `tensor` depends on.
    varies = False  # Whether `tensor` has a leading axis, over steps, sequences or gaps.
    lags = 0

    def tensor(self, symbols: Symbols) -> TensorVariable:
        raise NotImplementedError

    def add_inputs(self, inputs: Inputs, data: Sequences, used: np.ndarray | None = None) -> None:
        """Work out the arrays that `tensor` reads from the data, at the `used` steps or at all."""

    def start(self, guess: np.ndarray) -> dict[str, np.ndarray]:
        """Values of the variables that make the parameter about `guess` at every step."""
        raise NotImplementedError

    def export(self, values: Arrays) -> Any:
        """The specification of this parameter with every number known."""
        raise NotImplementedError


class Plain(Parameter):
    """One array, the same at every step."""

    def __init__(
        self,
        name: str,
        axes: tuple[Axis, ...],
        domain: Domain,
        spec: Any,
        typical: Typical | None = None,
        silent: np.ndarray | None = None,
        **options: Any,
    ) -> None:
        self.name, self.shape = name, tuple(axis.size for axis in axes)
        self.shared = isinstance(spec, Shared)
        if self.shared:
            axes, spec, silent = axes[1:], spec.prior, None
        known, prior = (None, spec) if is_prior(spec) else (spec, None)
        kind = (Entries, Simplex, Covariance)[domain.n_axes]
        self.variable = kind(name, axes, domain, known, prior, typical, silent=silent, **options)
        self.variables = [self.variable]
        self.key = (name, self.shared)

    def tensor(self, symbols: Symbols) -> TensorVariable:
        x = symbols[self.name]
        return np.zeros(self.shape) + x if self.shared else x

    def array(self, values: Arrays) -> np.ndarray:
        x = values[self.name]
        return np.broadcast_to(x, self.shape) if self.shared else x

    def start(self, guess: np.ndarray) -> dict[str, np.ndarray]:
        return {self.name: self.variable.start(guess)}

    def export(self, values: Arrays) -> np.ndarray:
        x = self.array(values)
        if isinstance(self.variable.domain, Angle):
            x = np.where(self.variable.free, Angle.wrapped(x), x)
        return x
