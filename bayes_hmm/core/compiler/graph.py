"""Walk a PyTensor graph, deciding which tensors are fused and which are kept in memory."""

import math
import threading
from collections import Counter
from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarType
from pytensor.tensor.basic import Alloc, as_tensor_variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.type import DenseTensorType
from pytensor.tensor.type_other import NoneTypeT

from bayes_hmm.core.compiler import tensor as tensors
from bayes_hmm.core.compiler.ir import Code, Size, UnsupportedGraph, Value
from bayes_hmm.core.compiler.native import Callback, as_arrays
from bayes_hmm.core.compiler.tensor import Buffer, Tensor, materialise

_FOLDED_ELEMENTS = 4096
_PERFORMING = threading.RLock()  # Some ops, such as Blockwise, keep their results on the node.
# Folding these would compile another function, build a large array or raise.
_NEVER_FOLDED = (OpFromGraph, Alloc, CheckAndRaise, IfElse, Blockwise)


class Walk:
    """The tensors of one graph, emitted in order."""

    def __init__(self, code: Code, known: dict[Variable, Tensor]) -> None:
        self.code, self.known = code, dict(known)
        self.places: dict[Variable, Any] = {}
        self._sizing = False

    def buffer(self, variable: Variable, shape: Sequence[Size]) -> Buffer:
        """Memory for a variable: the caller's own, if it is an output."""
        return Buffer(self.code, shape, variable.type.dtype, self.places.get(variable))

    def __getitem__(self, variable: Variable) -> Any:
        if isinstance(variable.type, NoneTypeT):
            return None
        if variable not in self.known and isinstance(variable, Constant):
            self.known[variable] = tensors.constant(self.code, variable.data)
        if variable not in self.known:
            raise UnsupportedGraph(f"{variable} is not computed from the inputs")
        return self.known[variable]

    def run(self, outputs: Sequence[Variable]) -> list[Tensor]:
        nodes = list(toposort(outputs, blockers=list(self.known)))
        for node in nodes:
            self._admit(node)
        # The second branch of an `ifelse` is emitted by its rule, under the condition.
        deferred = {node.inputs[-1].owner for node in nodes if isinstance(node.op, IfElse)}
        readers = Counter(outputs)
        for node in nodes:
            # Narrow rows are computed while a scan waits, so are not stored for a rare branch.
            readers.update(x for x in set(_read_by(node)) if node not in deferred or not _narrow(x))
        for node in nodes:
            if node in deferred:
                continue
            inputs = [self[x] for x in node.inputs if x.owner not in deferred]
            for variable, result in zip(node.outputs, self._emit(node, inputs), strict=True):
                recomputed = readers[variable] > 1 and result.cost > 0
                costly = result.cost >= tensors.COSTLY or result.size < np.inf
                if (recomputed and costly) or (variable in self.places and result.cost > 0):
                    result = self.buffer(variable, result.shape).assign(result)
                self.known[variable] = result
        return [self[variable] for variable in outputs]

    def _admit(self, node: Apply) -> None:
        op = getattr(node.op, "core_op", node.op)
        branches = isinstance(op, IfElse) and not self.code.unchecked
        if branches or (isinstance(op, HasInnerGraph) and not isinstance(op, OpFromGraph)):
            raise UnsupportedGraph(f"{op} decides what runs")
        check_types([x for x in (*node.inputs, *node.outputs) if not isinstance(x.type, NoneTypeT)])

    def _emit(self, node: Apply, inputs: list[Any]) -> list[Tensor]:
        known = [x.constant for x in inputs if x is not None]
        small = all(x is not None and x.size <= _FOLDED_ELEMENTS for x in known)
        if small and not isinstance(node.op, _NEVER_FOLDED):
            values = _perform(node, [None if x is None else x.constant for x in inputs])
            return [tensors.constant(self.code, value) for value in values]
        # Registers are signed, so they misread the upper half of the largest unsigned type.
        unsigned = any(x.dtype == "uint64" for x in inputs if x is not None)
        results = NotImplemented if unsigned else lower(node.op, self, node, *inputs)
        if results is NotImplemented:
            return self._call_python(node, inputs)
        return results if isinstance(results, list) else [results]

    def _call_python(self, node: Apply, inputs: list[Any]) -> list[Tensor]:
        """Run an op that has no rule, such as a matrix factorisation, through its ``perform``."""
        if any(x is None for x in inputs):
            raise UnsupportedGraph(f"{node.op} has an input that is not a tensor")
        if isinstance(node.op, Blockwise) and any(x.size == np.inf for x in inputs):
            raise UnsupportedGraph(f"{node.op} would loop over a long axis in Python")
        shapes = self._output_shapes(node, inputs)
        results = [self.buffer(*pair) for pair in zip(node.outputs, shapes, strict=True)]
        buffers = [*map(materialise, inputs), *results]
        layout = [(x.dtype, len(x.shape)) for x in buffers]

        def perform(arguments: Any) -> None:
            arrays = as_arrays(arguments, layout)
            given, made = arrays[: len(inputs)], arrays[len(inputs) :]
            try:
                values = _perform(node, given)
            except ValueError as error:
                singular = isinstance(error, np.linalg.LinAlgError)
                invalid = singular or not all(np.isfinite(x).all() for x in given)
                if not invalid or any(x.dtype.kind != "f" for x in made):
                    raise
                values = [np.full(x.shape, np.nan) for x in made]  # A sampler rejects the point.
            for array, value in zip(made, values, strict=True):
                if array.shape != value.shape:
                    raise ValueError(f"{node.op} gave shape {value.shape}, not {array.shape}")
                array[...] = value

        self.call(self.code.imported(Callback(perform)), buffers)
        return list(results)

    def _output_shapes(self, node: Apply, inputs: list[Tensor]) -> list[list[Size]]:
        """From the outputs' types, from broadcasting the inputs, or from the op's `infer_shape`."""
        n_batch = node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else 0
        n_batch = len(inputs[0].shape) if isinstance(node.op, Elemwise) else n_batch
        batch = tensors.common_shape([x.shape[:n_batch] for x in inputs])
        shapes = [[*batch, *x.type.shape[n_batch:]] for x in node.outputs]
        if not any(None in shape for shape in shapes):
            return shapes
        if self._sizing:
            raise UnsupportedGraph(f"a shape depends on {node.op}")
        try:
            inferred = node.op.infer_shape(
                node, [tuple(as_tensor_variable(x).shape) for x in node.inputs]
            )
        except (AttributeError, NotImplementedError) as error:
            raise UnsupportedGraph(f"the shape of {node.op} is not known") from error
        walk = Walk(self.code, dict(zip(node.inputs, inputs, strict=True)))
        walk._sizing = True
        return [
            [
                walk.run([as_tensor_variable(symbolic)])[0].items()[0] if size is None else size
                for size, symbolic in zip(shape, own, strict=True)
            ]
            for shape, own in zip(shapes, inferred, strict=True)
        ]

    def call(self, closure: Value, buffers: Sequence[Buffer]) -> None:
        self.code.call(closure, [value for x in buffers for value in x.arguments()])


@singledispatch
def lower(op: Any, walk: Walk, node: Apply, *inputs: Tensor) -> Any:
    """Return the tensors that an op computes; `lowering` registers the rules."""
    return NotImplemented


def check_types(variables: Sequence[Variable]) -> None:
    for x in variables:
        dense = isinstance(x.type, DenseTensorType | ScalarType)
        if not dense or x.type.dtype.startswith(("float16", "complex")):
            raise UnsupportedGraph(f"{x} has the type {x.type}")


def _narrow(variable: Variable) -> bool:
    return math.prod(n or 1 for n in variable.type.shape) <= 8


def _read_by(node: Apply) -> list[Variable]:
    """The inputs whose elements a node reads, as opposed to their shapes."""
    if isinstance(node.op, Shape | Shape_i):
        return []
    if isinstance(node.op, Elemwise) and type(node.op.scalar_op).__name__ == "Second":
        return node.inputs[1:]
    return node.inputs


def _perform(node: Apply, values: list[Any]) -> list[np.ndarray]:
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    with _PERFORMING, np.errstate(all="ignore"):
        node.op.perform(node, values, storage)
    return [
        np.asarray(cell[0], v.type.dtype) for v, cell in zip(node.outputs, storage, strict=True)
    ]
