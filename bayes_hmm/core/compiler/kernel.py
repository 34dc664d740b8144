"""Compile a graph with Numba, cache it on disk, and call it on NumPy arrays."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from hashlib import sha256
from operator import attrgetter
from typing import Any

import numpy as np
from pytensor import config
from pytensor.graph import FunctionGraph, Variable
from pytensor.graph.rewriting.basic import MergeOptimizer

from bayes_hmm.core.compiler.graph import Walk
from bayes_hmm.core.compiler.ir import INT, Code, Size, UnsupportedGraph, Value
from bayes_hmm.core.compiler.native import Closure, last_error
from bayes_hmm.core.compiler.tensor import Buffer

_NAME = "KERNEL"
_SHAPES_KEPT = 1024
_shape = attrgetter("shape")
LOCK = threading.RLock()

# Once glibc has freed one block of this size, it keeps smaller ones for reuse instead of handing
# them back to the system, where faulting them in again costs more than the arithmetic.
np.empty(31 << 20, np.uint8)


class Kernel:
    """A graph as one native function, which holds no state and releases the GIL.

    Axes that are static in the inputs' types are compiled in; the others may change from call
    to call. The caller makes sure that those agree with each other and that indices are in range.
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        graph = FunctionGraph(inputs, outputs, copy_inputs=False, copy_orphans=False)
        MergeOptimizer().rewrite(graph)
        code, outputs = Code(), graph.outputs
        known, position = {}, 0
        origins: dict[Size, tuple[int, int]] = {}
        for number, variable in enumerate(inputs):
            shape: list[Size] = []
            for axis, static in enumerate(variable.type.shape):
                if static is None:
                    static = code.slot("%args", position + 1 + axis, INT, early=True)
                    code.arguments.add(static)
                    origins[static] = number, axis
                shape.append(static)
            pointer = code.slot("%args", position, "ptr", early=True)
            known[variable] = Buffer(code, shape, variable.type.dtype, pointer)
            position += 1 + len(shape)
        pointers = []
        for variable in outputs:
            pointers.append(code.slot("%args", position, "ptr", early=True))
            position += 1 + variable.type.ndim

        with LOCK:
            sys.setrecursionlimit(max(sys.getrecursionlimit(), 10_000))  # Fused ops nest calls.
            walk = Walk(code, dict(known))
            walk.places = dict(zip(outputs, pointers, strict=True))
            results = walk.run(outputs)
            for variable, pointer, result in zip(outputs, pointers, results, strict=True):
                if any(isinstance(size, Value) and size not in origins for size in result.shape):
                    raise UnsupportedGraph("an output's shape is not one of the inputs' shapes")
                if not (isinstance(result, Buffer) and result.pointer == pointer):
                    Buffer(code, result.shape, variable.type.dtype, pointer).assign(result)
            layout = tuple((x.type.dtype, x.type.ndim) for x in (*inputs, *outputs))
            self._run, address = _compile(code.text(_NAME), layout)
        self.closure = Closure(address, code.imports[1:])
        self._dtypes = [np.dtype(x.type.dtype) for x in inputs]
        self._orders: list[Any] = ["C"] * len(inputs)
        self._result_dtypes = [np.dtype(x.type.dtype) for x in outputs]
        # Remembered, because on a short sequence the checks would take longer than the kernel.
        self._result_shapes = lru_cache(_SHAPES_KEPT)(
            partial(
                _result_shapes,
                [x.type.shape for x in inputs],
                [[origins.get(size, size) for size in result.shape] for result in results],
            )
        )

    def coerced(self, values: Sequence[Any]) -> tuple[list[np.ndarray], list[tuple[int, ...]]]:
        """The inputs as the code assumes them to be, and the shapes of the results."""
        arrays: list[np.ndarray] = [*map(np.asarray, values, self._dtypes, self._orders)]
        return arrays, self._result_shapes(*map(_shape, arrays))

    def __call__(self, *values: Any) -> list[np.ndarray]:
        arrays, shapes = self.coerced(values)
        results: list[np.ndarray] = [*map(np.empty, shapes, self._result_dtypes)]
        if self._run(self.closure.address, *arrays, *results):
            raise last_error()
        return results


def _result_shapes(expected: list[tuple], results: list[list], *given: tuple) -> list[tuple]:
    """Check the inputs' shapes. A result's size is a number, or an input's number and axis."""
    for shape, static in zip(given, expected, strict=True):
        if len(shape) != len(static) or any(
            b not in (a, None) for a, b in zip(shape, static, strict=True)
        ):
            raise ValueError(f"an input has shape {shape}, but needs {static}")
    return [tuple(given[n[0]][n[1]] if type(n) is tuple else n for n in x) for x in results]


def call_closure(context: Any, builder: Any, closure: Any, types: Any, arrays: Any) -> Any:
    """Emit, inside a Numba function, a call to a closure with a tuple of arrays."""
    from llvmlite import ir
    from numba.core import cgutils

    word = ir.IntType(64)
    words = []
    for array_type, value in zip(types, cgutils.unpack_tuple(builder, arrays), strict=True):
        array = context.make_array(array_type)(context, builder, value)
        words += [builder.ptrtoint(array.data, word), *cgutils.unpack_tuple(builder, array.shape)]
    table = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words))
    closure = builder.inttoptr(closure, word.as_pointer())
    signature = ir.FunctionType(word, [word.as_pointer()] * 2)
    function = builder.inttoptr(builder.load(closure), signature.as_pointer())
    return builder.call(function, [closure, builder.bitcast(table, word.as_pointer())])


def cached_source(source: str, name: str, environment: dict[str, Any], key: str) -> Callable:
    """Define a function that Numba can cache in PyTensor's compile directory."""
    from pytensor.link.numba.cache import compile_numba_function_src

    # Numba imports the function's module when it loads it from the cache.
    environment = {"__name__": __name__, **environment}
    digest = sha256(f"{__name__}{source}{key}".encode()).hexdigest()
    return compile_numba_function_src(source, name, environment, cache_key=digest)


@cache
def _compile(text: str, layout: tuple[tuple[str, int], ...]) -> tuple[Callable, int]:
    """Return a Python entry point and the native address. The code is its own cache key."""
    import numba
    from llvmlite import binding

    name = f"bayes_hmm_{sha256(f'{text}{layout}'.encode()).hexdigest()[:32]}"

    @numba.extending.intrinsic
    def launch(typing_context: Any, closure: Any, arrays: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            module = binding.parse_assembly(text.replace(f"@{_NAME}(", f"@{name}("))
            module.triple = builder.module.triple
            context.active_code_library.add_llvm_module(module)
            return call_closure(context, builder, values[0], arrays, values[1])

        return numba.int64(closure, arrays), generate

    listed = "".join(f"a{i}, " for i in range(len(layout)))
    source = f"def kernel(closure, {listed}): return launch(closure, ({listed}))"
    arrays = [
        numba.types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C", readonly=True)
        for dtype, ndim in layout
    ]
    function = cached_source(source, "kernel", {"launch": launch}, f"{name} uncounted")
    dispatcher = numba.njit(
        numba.int64(numba.int64, *arrays),
        nogil=True,
        cache=config.numba__cache,
        no_cfunc_wrapper=True,
        _nrt=False,  # The caller keeps the arrays alive, so Numba need not count references.
    )(function)
    (compiled,) = dispatcher.overloads.values()
    # The entry point skips Numba's check of the types, which `Kernel.coerced` has made.
    return compiled.entry_point, compiled.library.get_pointer_to_function(name)
