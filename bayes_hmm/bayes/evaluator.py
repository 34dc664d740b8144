"""Tensors of a hand-written model as a compiled function of one draw."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import FunctionGraph, Variable, rewrite_graph
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor import TensorType, TensorVariable
from pytensor.xtensor.type import XTensorType, as_xtensor

from bayes_hmm import programs
from bayes_hmm.programs import Arrays, Symbols


class Evaluator:
    """Compute `tensors` from values of `variables`, with the model's data as it is now.

    `example` is any draw, which gives the variables' shapes.
    """

    def __init__(self, tensors: Symbols, variables: Symbols, example: Arrays) -> None:
        self.tensors = {name: untagged(x) for name, x in tensors.items()}
        self.example = example
        self.shapes: dict[str, tuple[int, ...]] = {}  # To which results are broadcast.
        shared = [
            x
            for x in graph_inputs(tensors.values(), blockers=variables.values())
            if isinstance(x, SharedVariable) and isinstance(x.type, TensorType | XTensorType)
        ]
        # Scalars may be sizes, which must be known while the kernel is generated.
        self._scalars = {
            x: _like(x, pt.constant(x.get_value(), dtype=x.dtype)) for x in shared if not x.ndim
        }
        data = {f"data:{i}": x for i, x in enumerate(shared) if x.ndim}
        self._inputs = variables | data
        self._data = {name: x.get_value() for name, x in data.items()}

    @property
    def has_single_row(self) -> bool:
        """Whether a kernel may broadcast data that PyMC would refuse to."""
        return any(1 in x.shape for x in self._data.values())

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_program"}

    @cached_property
    def _program(self) -> programs.Program:
        return programs.Program(self._build, {**self.example, **self._data}, {})

    def _build(self, s: Symbols) -> list[TensorVariable]:
        replacements = stand_ins(self._inputs, s) | self._scalars
        outputs = graph_replace(list(self.tensors.values()), replacements, strict=False)
        outputs = [x.copy() for x in outputs]
        if any(isinstance(x.type, XTensorType) for x in ancestors(outputs)):
            graph = FunctionGraph(outputs=outputs, copy_inputs=False, copy_orphans=False)
            outputs = rewrite_graph(graph, include=("lower_xtensor",)).outputs
        return programs.stabilised(outputs)

    def __call__(self, draw: Arrays) -> dict[str, np.ndarray]:
        values = dict(zip(self.tensors, self._program({**draw, **self._data}), strict=True))
        return values | {name: np.broadcast_to(values[name], x) for name, x in self.shapes.items()}


def stand_ins(originals: Symbols, symbols: Symbols) -> dict[TensorVariable, TensorVariable]:
    """Map each original to the symbol of its name, converted to the original's type."""
    return {x: _like(x, symbols[name]) for name, x in originals.items()}


def _like(original: Variable, x: TensorVariable) -> Variable:
    x = x.astype(original.dtype)
    if isinstance(original.type, XTensorType):
        x = as_xtensor(x, dims=original.type.dims)
    return original.type.filter_variable(x)


def untagged(x: Variable) -> TensorVariable:
    """A variable of `pymc.dims` as an ordinary tensor."""
    return x.values if isinstance(x.type, XTensorType) else x


def given_observations(model: pm.Model, tensors: Sequence[Variable]) -> list[Variable]:
    """Put the data in place of the observed variables, which would otherwise be drawn."""
    observed = {x: model.rvs_to_values[x] for x in model.observed_RVs}
    used = set(ancestors(tensors, blockers=model.basic_RVs))
    data = {x: _like(x, untagged(value)) for x, value in observed.items() if x in used}
    if not data:
        return list(tensors)
    blanks = {x: x.type() for x in model.free_RVs}  # Or those whose priors read data would change.
    replaced = graph_replace(list(tensors), blanks | data, strict=False)
    return graph_replace(replaced, {blank: x for x, blank in blanks.items()}, strict=False)
