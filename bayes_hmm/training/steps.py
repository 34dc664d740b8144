"""The steps of training: expectation, maximisation, and a quasi-Newton shortcut."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from bayes_hmm import programs
from bayes_hmm.emissions.family import Collector
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.engine import Engine
from bayes_hmm.parameters.parameter import Plain
from bayes_hmm.parameters.space import THETA, Space
from bayes_hmm.parameters.variables import Variable
from bayes_hmm.programs import Arrays, Symbols
from bayes_hmm.training.ascent import ascend
from bayes_hmm.training.closed_form import COUNTS, ClosedForm
from bayes_hmm.training.least_squares import LeastSquares

type Values = dict[str, np.ndarray]
type Counts = list[np.ndarray]  # Expected first states, moves and visits.


class Trainer:
    """Improves a model's numbers on one data set."""

    def __init__(
        self,
        dataset: Dataset,
        backend: str | None = None,
        pseudocount: float = 0.0,
        held: Sequence[Variable] = (),
        *,
        compiled: bool = True,  # Whether there will be enough M-steps to repay a kernel.
    ) -> None:
        self.held = held  # Variables that keep their starting values.
        self.learned = [v for v in dataset.structure.learned if v not in held]
        self.dataset, self.backend = dataset, backend
        self.structure = dataset.structure
        regression = LeastSquares(dataset) if LeastSquares.suits(dataset) else None
        closed_form = partial(ClosedForm, dataset, regression, pseudocount, compiled=compiled)
        self._closed = dict.fromkeys((True, False), closed_form(chain=True))
        # A stationary law ties the first state to the moves. A quick M-step ignores that.
        if not self.structure.initial.variables:
            self._closed[False] = closed_form(chain=False)
        self.numerical = {
            quick: [v for v in self.learned if v not in closed.variables]
            for quick, closed in self._closed.items()
        }
        self._penalised = [v for v in self.learned if v.penalised]

    def penalty(self, values: Arrays) -> float:
        return Space(self._penalised, values).log_penalty(values) if self._penalised else 0.0

    def engine(self, values: Arrays) -> Engine:
        return Engine(self.dataset, values, self.backend)

    def maximise(
        self, values: Values, counts: Counts, iterations: int = 100, *, quick: bool = False
    ) -> Values:
        """The M-step: in closed form where there is one, and numerically for the rest."""
        values = self._closed[quick](values, counts)
        if self.numerical[quick]:
            space = Space(self.numerical[quick], values)
            expectation = self._expectation(space, values, counts)
            theta, _ = ascend(partial(expectation, counts=counts), space, iterations, 1e-11)
            values |= space.values(theta)
        return values

    def from_weights(self, first: Any, moves: Any, weights: np.ndarray, rng: Any) -> Values:
        """Rough values, given a weight for each state at each row of the observations."""
        structure, guesses = self.structure, Collector(rng)
        guesses.current |= {
            name: x.variable.known
            for name, x in structure.parameters.items()
            if isinstance(x, Plain) and not x.variable.size
        }
        structure.emission.fit(self.dataset.y, weights, guesses, rough=True)
        values = structure.initial.start(first) | structure.transition.start(moves)
        for name, parameter in structure.parameters.items():
            values |= parameter.start(guesses.current.get(name, np.array(np.nan)))
        return values

    def _expectation(self, space: Space, values: Values, counts: Counts) -> Callable:
        """The expected complete log-likelihood and its gradient, as a function of theta.

        Where `counts` belong to theta itself, this gradient is the log-likelihood's own.
        """
        structure, inputs, form = self.structure, self.dataset.inputs, self.dataset.form

        def build(s: Symbols) -> list[TensorVariable]:
            s |= space.symbolic_values(s)
            total = space.penalty(s)
            for name, x in zip(COUNTS, structure.tensors(s), strict=True):
                if s[THETA] in ancestors([x]):
                    used = s[name] > 0
                    log = x if name == COUNTS[2] else pt.log(pt.switch(used, x, 1.0))
                    total += (s[name] * pt.switch(used, log, 0.0)).sum()
            return [total, pt.grad(total, s[THETA], disconnected_inputs="ignore")]

        fixed = {**values, **inputs.fixed, **space.constants, THETA: np.zeros(space.size)}
        long = inputs.long()
        for name, x, axes in zip(COUNTS, counts, form, strict=True):
            (fixed if axes[0] == "k" else long)[name] = x
        program = programs.program(("expectation", structure.key, space.key), build, fixed, long)
        arrays = fixed | long

        def expectation(theta: np.ndarray, counts: Counts) -> tuple[float, np.ndarray]:
            value, gradient = program(
                arrays | dict(zip(COUNTS, counts, strict=True)) | {THETA: theta}
            )
            return float(value), gradient

        return expectation

    def quasi_newton(
        self, values: Values, counts: Counts, iterations: int, tolerance: float, patience: int
    ) -> tuple[Values, list[float]]:
        """Climb the objective itself with L-BFGS; return the values and the objective's history."""
        space = Space(self.learned, values)
        expectation = self._expectation(space, values, counts)
        penalised = Space(self._penalised, values) if self._penalised else None

        def objective(theta: np.ndarray) -> tuple[float, np.ndarray]:
            trial = values | space.values(theta)
            try:
                total, counts = self.engine(trial).expected_counts()
            except FloatingPointError:
                return -np.inf, theta
            if penalised is not None:
                total += penalised.log_penalty(trial)
            return total, expectation(theta, counts)[1]

        guide = partial(expectation, counts=counts)
        theta, history = ascend(objective, space, iterations, tolerance, patience, guide)
        return values | space.values(theta), history
