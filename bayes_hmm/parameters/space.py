"""Several variables' learned entries as one unconstrained vector."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_hmm import programs
from bayes_hmm.parameters.simplex import Simplex
from bayes_hmm.parameters.variables import Constrained, Variable
from bayes_hmm.programs import Arrays, Symbols

THETA = "theta:"


class Space:
    """The coordinates in which optimisers and samplers move, centred on `anchor`.

    A sampler also needs the expected `counts` behind rows of probabilities.
    """

    def __init__(
        self, variables: Sequence[Variable], anchor: Arrays, counts: Arrays | None = None
    ) -> None:
        self.variables, self.anchor = variables, anchor
        self.key = tuple(v.key for v in variables)
        self.size = sum(v.size for v in variables)
        self.constants = {
            f"{v.name}:{name}": x
            for v in variables
            for name, x in v.constants(anchor[v.name]).items()
        }
        for v in variables:
            if (
                counts
                and v.name in counts
                and isinstance(v, Simplex)
                and (v.concentration[v.free] < 1).any()
            ):
                self.constants[f"{v.name}:knee"] = v.knee(anchor[v.name], counts[v.name])

    def __getstate__(self) -> dict:
        """A compiled program holds addresses, which mean nothing in another process."""
        return {name: x for name, x in vars(self).items() if not isinstance(x, programs.Program)}

    def constrain(self, s: Symbols) -> dict[str, Constrained]:
        stops = np.cumsum([v.size for v in self.variables]).tolist()
        return {
            v.name: v.constrain(s[THETA][stop - v.size : stop], v.own(s))
            for v, stop in zip(self.variables, stops, strict=True)
        }

    def symbolic_values(self, s: Symbols) -> Symbols:
        return {name: part.value for name, part in self.constrain(s).items()}

    def penalty(self, s: Symbols) -> TensorVariable:
        """The log density of the priors that the user gave."""
        terms = [v.penalty(s[v.name], v.own(s)) for v in self.variables if v.penalised]
        return pt.add(np.float64(0), *terms)

    @cached_property
    def _constraining(self) -> programs.Program:
        def build(s: Symbols) -> list[TensorVariable]:
            return list(self.symbolic_values(s).values())

        return programs.program(
            ("constrain", self.key), build, {THETA: np.zeros(self.size), **self.constants}, {}
        )

    def values(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        found = self._constraining({THETA: theta, **self.constants})
        return {v.name: x for v, x in zip(self.variables, found, strict=True)}

    def many_values(self, thetas: np.ndarray) -> dict[str, np.ndarray]:
        arrays, every = dict(self.constants), []
        for theta in thetas:
            arrays[THETA] = theta
            every.append(self._constraining(arrays))
        by_variable = zip(self.variables, zip(*every, strict=True), strict=True)
        return {v.name: np.array(x) for v, x in by_variable}

    def theta(self, values: Arrays) -> np.ndarray:
        def build(s: Symbols) -> list[TensorVariable]:
            return [v.unconstrain(s[v.name], v.own(s)) for v in self.variables]

        arrays = {v.name: values[v.name] for v in self.variables} | self.constants
        return np.concatenate(programs.run(("unconstrain", self.key), build, arrays, {}))

    def log_penalty(self, values: Arrays) -> float:
        arrays = {v.name: values[v.name] for v in self.variables} | self.constants
        return float(
            programs.run(("penalty", self.key), lambda s: [self.penalty(s)], arrays, {})[0]
        )

    def log_priors(self, draws: Iterable[Arrays]) -> np.ndarray:
        """``(draws, variables)``."""

        def build(s: Symbols) -> list[TensorVariable]:
            return [v.log_prior(s[v.name], v.own(s)) for v in self.variables]

        arrays = {v.name: self.anchor[v.name] for v in self.variables} | self.constants
        program = programs.program(("priors", self.key), build, arrays, {})
        return np.array([program({**arrays, **values}) for values in draws])

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = zip(*(v.bounds(self.anchor[v.name]) for v in self.variables), strict=True)
        return np.concatenate(low), np.concatenate(high)
