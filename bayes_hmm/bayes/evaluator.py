"""Tensors of a hand-written model as a compiled function of one draw."""

from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorVariable

from bayes_hmm import programs
from bayes_hmm.programs import Arrays, Symbols


class Evaluator:
    """Compute `tensors` from values of `variables`, with the model's data as it is now.

    `example` is any draw, which gives the variables' shapes.
    """

    def __init__(self, tensors: Symbols, variables: Symbols, example: Arrays) -> None:
        self.tensors, self.example = tensors, example
        self.shapes: dict[str, tuple[int, ...]] = {}  # To which results are broadcast.
        shared = [
            x
            for x in graph_inputs(tensors.values(), blockers=variables.values())
            if isinstance(x, SharedVariable) and isinstance(x, TensorVariable)
        ]
        # Scalars may be sizes, which must be known while the kernel is generated.
        self._scalars = {x: pt.constant(x.get_value()) for x in shared if not x.ndim}
        data = {f"data:{i}": x for i, x in enumerate(shared) if x.ndim}
        self._inputs = variables | data
        self._data = {name: x.get_value() for name, x in data.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_program"}

    @cached_property
    def _program(self) -> programs.Program:
        return programs.Program(self._build, {**self.example, **self._data}, {})

    def _build(self, s: Symbols) -> list[TensorVariable]:
        replacements = stand_ins(self._inputs, s) | self._scalars
        outputs = graph_replace(list(self.tensors.values()), replacements, strict=False)
        return programs.stabilised([x.copy() for x in outputs])

    def __call__(self, draw: Arrays) -> dict[str, np.ndarray]:
        values = dict(zip(self.tensors, self._program({**draw, **self._data}), strict=True))
        return values | {name: np.broadcast_to(values[name], x) for name, x in self.shapes.items()}


def stand_ins(originals: Symbols, symbols: Symbols) -> dict[TensorVariable, TensorVariable]:
    """Map each original to the symbol of its name, converted to the original's type."""
    return {
        x: x.type.filter_variable(symbols[name].astype(x.dtype)) for name, x in originals.items()
    }
