"""Compile a graph once for each kind of model, and run it on named arrays."""

import threading
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph import FunctionGraph, graph_replace, rewrite_graph
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorVariable

from bayes_hmm.core.compiler import Kernel, UnsupportedGraph
from bayes_hmm.core.compiler.kernel import LOCK, graphs_in_float64
from bayes_hmm.keys import refuse_outdated

type Key = object  # Anything hashable that names a graph.
type Arrays = Mapping[str, np.ndarray]
type Symbols = dict[str, TensorVariable]
type Build = Callable[[Symbols], Sequence[TensorVariable]]

# For graphs that run once. FAST_COMPILE would start a C compiler for any inner graph.
PYTHON = Mode(linker="py", optimizer="fast_compile")
_KEPT = 512
_shape_and_dtype = attrgetter("shape", "dtype")
_programs: dict[Key, "Program"] = {}


class Program:
    """A compiled graph, and the names of the arrays that it reads."""

    @graphs_in_float64()
    def __init__(self, build: Build, fixed: Arrays, long: Arrays) -> None:
        symbols = {name: _like(name, x, np.shape(x)) for name, x in fixed.items()}
        symbols |= {name: _like(name, x, (None, *x.shape[1:])) for name, x in long.items()}
        outputs = [pt.as_tensor_variable(x) for x in build(dict(symbols))]
        used = set(graph_inputs(outputs))
        self.names = [name for name, x in symbols.items() if x in used]
        inputs = [symbols[name] for name in self.names]
        self.kernel: Kernel | None
        try:
            self.kernel = Kernel(inputs, outputs)
            self._function: Callable = self.kernel.call
        except UnsupportedGraph:
            self._function, self.kernel = _with_pytensor(inputs, outputs), None

    def __call__(self, arrays: Arrays) -> list[np.ndarray]:
        return self._function(*map(arrays.__getitem__, self.names))


def program(key: Key, build: Build, fixed: Arrays, long: Arrays) -> Program:
    """Return the program for `key`, building it if these shapes or dtypes are new.

    The shapes of `fixed` are compiled in. The first axis of each array in `long` is not.
    """
    full_key = (
        key,
        *fixed,
        *map(_shape_and_dtype, fixed.values()),
        *[(name, x.shape[1:], x.dtype) for name, x in long.items()],
    )
    if (found := _programs.get(full_key)) is None:
        with LOCK:
            refuse_outdated(key)
            found = _programs.get(full_key) or Program(build, fixed, long)
            if len(_programs) >= _KEPT:
                del _programs[next(iter(_programs))]
            _programs[full_key] = found
    return found


def run(key: Key, build: Build, fixed: Arrays, long: Arrays) -> list[np.ndarray]:
    return program(key, build, fixed, long)({**fixed, **long})


def namespace(x: Any) -> Any:
    """NumPy for an array and PyTensor for a tensor, so that one formula serves both."""
    return pt if isinstance(x, TensorVariable) else np


def stabilised(x: Any, *inputs: TensorVariable) -> Any:
    """Apply the rewrites that PyMC's densities rely on to avoid overflow, from `inputs` on.

    `x` is a variable or a list of them. Its graph is not changed.
    """
    stand_ins = {value: value.type() for value in inputs if value.owner is not None}
    outputs = graph_replace(x if isinstance(x, list) else [x], stand_ins, strict=False)
    graph = FunctionGraph(outputs=outputs, copy_inputs=False, copy_orphans=False)
    rewrite_graph(graph, include=("canonicalize", "stabilize"))
    outputs = graph_replace(
        graph.outputs, {new: old for old, new in stand_ins.items()}, strict=False
    )
    return outputs if isinstance(x, list) else outputs[0]


def symbol(name: str, shape: Sequence[int | None], dtype: str = "float64") -> TensorVariable:
    """Unlike `pt.tensor`, this takes any name, also one that NumPy would read as a dtype."""
    return pt.TensorType(dtype, shape)(name)


def _like(name: str, x: np.ndarray, shape: tuple) -> TensorVariable:
    whole = x.dtype.kind in "biu" and x.dtype != np.uint64  # Kernels leave that type to Python.
    return symbol(name, shape, x.dtype.name if whole else "float64")


def _with_pytensor(inputs: list, outputs: list) -> Callable:
    """For the rare user's graph that the loop generator cannot take."""
    import pymc as pm

    function, lock = pm.compile(inputs, outputs, allow_input_downcast=True), threading.Lock()

    def locked(*arrays: Any) -> list[np.ndarray]:
        with lock:
            return function(*arrays)

    return locked
