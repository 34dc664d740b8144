"""The part of the M-step that has a closed form, on arrays or as one kernel."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_hmm import programs
from bayes_hmm.emissions import sums
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parameters.parameter import Parameter, Plain
from bayes_hmm.parameters.simplex import Simplex
from bayes_hmm.programs import Symbols, namespace
from bayes_hmm.structure import OBSERVED, Structure
from bayes_hmm.training.least_squares import LeastSquares

COUNTS = ("counts:initial", "counts:transition", "counts:emission")


class ClosedForm:
    """Estimates `variables` from expected counts; without `chain`, only those of the emission."""

    def __init__(
        self,
        dataset: Dataset,
        regression: LeastSquares | None,
        pseudocount: float,
        *,
        chain: bool,
        compiled: bool,
    ) -> None:
        self.dataset, self.pseudocount = dataset, pseudocount
        self.structure = structure = dataset.structure
        family, emission = structure.emission, list(structure.parameters.values())
        self._chain = [x for x in (structure.initial, structure.transition) if chain and _closed(x)]
        self._family = all(map(_closed, emission)) and family.closed_form
        self._family = self._family and family.exact_on(dataset.y)
        self._regression = regression
        solved = self._chain + (emission if self._family or self._regression else [])
        self.variables = [v for x in solved for v in x.variables if v.size]
        self._names = [v.name for v in self.variables]
        # Long data is better shared among threads, which the sums on arrays do.
        short = len(dataset.y) * structure.k <= sums.PART
        traceable = regression.traceable if regression else family.traceable or not self._family
        self._worth_compiling = compiled and short and traceable
        self._program: programs.Program | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_program": None}

    @cached_property
    def _inputs(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        inputs, regression = self.dataset.inputs, self._regression
        fixed = inputs.fixed | {f"{v.name}:rules": v.rules for v in self.variables}
        if regression is None:
            return fixed, inputs.long()
        return fixed | regression.fixed, inputs.long() | regression.long

    def __call__(self, values: dict, counts: list) -> dict[str, np.ndarray]:
        if not self.variables:
            return dict(values)
        fixed, long = self._inputs
        arrays = {**values, **fixed, **long}
        arrays[COUNTS[0]], arrays[COUNTS[1]], arrays[COUNTS[2]] = counts
        if self._worth_compiling:
            failed, *found = (self._program or self._compile(arrays))(arrays)
            if not failed:
                return values | dict(zip(self._names, found, strict=True))
        self._solve(arrays, (fixed, long))
        return values | {name: np.asarray(arrays[name], order="C") for name in self._names}

    def _solve(self, named: dict[str, Any], prepared: tuple[dict, dict]) -> None:
        """Replace the variables among `named`, which are all arrays or all tensors."""
        update = _Update(self.structure, named, prepared, self.pseudocount)
        for parameter in self._chain:
            update(parameter.name, named[f"counts:{parameter.name}"])
        if self._regression:
            self._regression.solve(named, named[COUNTS[2]], update)
        elif self._family:
            self.structure.emission.fit(named[OBSERVED], named[COUNTS[2]], update, rough=False)

    def _compile(self, arrays: dict[str, np.ndarray]) -> programs.Program:
        def build(s: Symbols) -> list[TensorVariable]:
            self._solve(s, (s, {}))
            found = [
                pt.specify_shape(pt.broadcast_to(s[v.name], v.shape), v.shape)
                for v in self.variables
            ]
            return [pt.isnan(pt.add(0.0, *(x.sum() for x in found))), *found]

        by_row = [x for x, axes in zip(COUNTS, self.dataset.form, strict=True) if axes[0] != "k"]
        long = {name: arrays[name] for name in [*self._inputs[1], *by_row]}
        fixed = {name: x for name, x in arrays.items() if name not in long}
        key = "closed form", self.structure.key, self.pseudocount, *(v.key for v in self.variables)
        self._program = programs.program(key, build, fixed, long)
        return self._program


def _closed(parameter: Parameter) -> bool:
    return isinstance(parameter, Plain) and parameter.variable.closed_form


class _Update:
    """Writes a family's closed-form estimates into `named`."""

    def __init__(
        self, structure: Structure, named: dict, prepared: tuple[dict, dict], pseudocount: float
    ) -> None:
        self._variables, self._named, self._pseudocount = structure.variables, named, pseudocount
        self.prepared = prepared
        self.rng: Any = None
        traced = namespace(named[OBSERVED]) is pt
        self.current = {
            name: x.tensor(named) if traced else x.array(named)
            for name, x in structure.parameters.items()
            if isinstance(x, Plain)
        }

    def __call__(self, name: str, top: Any, bottom: Any = 1.0, then: Callable | None = None) -> Any:
        variable, named = self._variables[name], self._named
        if variable.size:
            extra = {"pseudocount": self._pseudocount} if isinstance(variable, Simplex) else {}
            named[name] = variable.estimate(
                top, bottom, named[name], then or (lambda x: x), named[f"{name}:rules"], **extra
            )
        return named[name]
