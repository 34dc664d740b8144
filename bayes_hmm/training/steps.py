"""The steps of training: expectation, maximisation, and a quasi-Newton shortcut."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from bayes_hmm import programs
from bayes_hmm.emissions.family import Collector
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.engine import Engine, form_of
from bayes_hmm.parameters.parameter import Plain
from bayes_hmm.parameters.simplex import Simplex
from bayes_hmm.parameters.space import THETA, Space
from bayes_hmm.parameters.variables import Variable
from bayes_hmm.programs import Arrays, Symbols
from bayes_hmm.training.least_squares import LeastSquares

type Values = dict[str, np.ndarray]
type Counts = list[np.ndarray]  # Expected first states, moves and visits.

_COUNTS = ("counts:initial", "counts:transition", "counts:emission")


class Trainer:
    """Improves a model's numbers on one data set."""

    def __init__(
        self,
        dataset: Dataset,
        backend: str | None = None,
        pseudocount: float = 0.0,
        held: Sequence[Variable] = (),
    ) -> None:
        self.held = held  # Variables that keep their starting values.
        self.learned = [v for v in dataset.structure.learned if v not in held]
        self.dataset, self.backend, self.pseudocount = dataset, backend, pseudocount
        self.structure = structure = dataset.structure
        family = structure.emission

        def closed(parameters: Any) -> bool:
            return all(isinstance(x, Plain) and x.variable.closed_form for x in parameters)

        emission = list(structure.parameters.values())
        self._closed_emission = (
            closed(emission) and family.closed_form and family.exact_on(dataset.y)
        )
        self._least_squares = LeastSquares(dataset) if LeastSquares.suits(dataset) else None
        solved = emission if self._closed_emission or self._least_squares else []
        chain = [x for x in (structure.initial, structure.transition) if closed([x])]
        # A stationary law ties the first state to the moves. A quick M-step ignores that.
        self._chain = {True: chain, False: chain if structure.initial.variables else []}
        self.numerical = {
            quick: [v for v in self.learned if not any(v in x.variables for x in [*solved, *own])]
            for quick, own in self._chain.items()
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
        values = dict(values)
        update = _Update(self, values)
        for parameter in self._chain[quick]:
            update(parameter.name, counts[0 if parameter.name == "initial" else 1])
        if self._least_squares:
            self._least_squares.solve(values, counts[2], update)
        elif self._closed_emission:
            self.structure.emission.fit(self.dataset.y, counts[2], update, rough=False)
        if self.numerical[quick]:
            space = Space(self.numerical[quick], values)
            expectation = self._expectation(space, values, counts)
            theta, _ = _ascend(lambda x: expectation(x, counts), space, iterations, 1e-11)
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
        structure, inputs, form = self.structure, self.dataset.inputs, form_of(self.dataset)

        def build(s: Symbols) -> list[TensorVariable]:
            s |= space.symbolic_values(s)
            total = space.penalty(s)
            for name, x in zip(_COUNTS, structure.tensors(s), strict=True):
                if s[THETA] in ancestors([x]):
                    used = s[name] > 0
                    log = x if name == _COUNTS[2] else pt.log(pt.switch(used, x, 1.0))
                    total += (s[name] * pt.switch(used, log, 0.0)).sum()
            return [total, pt.grad(total, s[THETA], disconnected_inputs="ignore")]

        fixed = {**values, **inputs.fixed, **space.constants, THETA: np.zeros(space.size)}
        long = inputs.long()
        for name, x, axes in zip(_COUNTS, counts, form, strict=True):
            (fixed if axes[0] == "k" else long)[name] = x
        program = programs.program(("expectation", structure.key, space.key), build, fixed, long)
        arrays = fixed | long

        def expectation(theta: np.ndarray, counts: Counts) -> tuple[float, np.ndarray]:
            value, gradient = program(
                arrays | dict(zip(_COUNTS, counts, strict=True)) | {THETA: theta}
            )
            return float(value), gradient

        return expectation

    def quasi_newton(
        self, values: Values, counts: Counts, iterations: int, tolerance: float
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

        theta, history = _ascend(objective, space, iterations, tolerance)
        return values | space.values(theta), history


class _Update:
    """Writes a family's closed-form estimates into `values`."""

    def __init__(self, trainer: Trainer, values: Values) -> None:
        self._trainer, self._values = trainer, values
        self.rng: Any = None
        parameters = trainer.structure.parameters
        self.current = {
            name: x.array(values) for name, x in parameters.items() if isinstance(x, Plain)
        }

    def __call__(
        self, name: str, top: Any, bottom: Any = 1.0, then: Callable | None = None
    ) -> np.ndarray:
        variable = self._trainer.structure.variables[name]
        if variable.size:
            extra = (
                {"pseudocount": self._trainer.pseudocount} if isinstance(variable, Simplex) else {}
            )
            estimate = variable.estimate(
                top, bottom, self._values[name], then or np.asarray, **extra
            )
            self._values[name] = np.asarray(estimate)
        return self._values[name]


def _ascend(
    function: Callable, space: Space, iterations: int, tolerance: float
) -> tuple[np.ndarray, list[float]]:
    """Maximise from the anchor until the gains are below `tolerance`."""
    from scipy.optimize import Bounds, minimize

    low, high = space.bounds()
    best = np.clip(space.theta(space.anchor), low, high)
    history: list[float] = []
    first: list[float] = []

    def loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = function(theta)
        if not first:
            first.append(value if np.isfinite(value) else 0.0)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return 1e3 + abs(first[0]), np.zeros_like(theta)  # The line search cannot take inf.
        return first[0] - value, -gradient

    def record(intermediate_result: Any) -> None:
        nonlocal best
        best = intermediate_result.x.copy()
        history.append(first[0] - intermediate_result.fun)
        # One small gain can be a plateau, so wait for three.
        if len(history) > 3 and history[-1] - history[-4] < tolerance:
            raise StopIteration

    bounds = Bounds(low, high) if np.isfinite([low, high]).any() else None
    options = {"maxiter": iterations, "ftol": 0.0, "gtol": 1e-9, "maxcor": 20, "maxls": 15}
    minimize(
        loss, best, jac=True, method="L-BFGS-B", bounds=bounds, callback=record, options=options
    )
    return best, history
