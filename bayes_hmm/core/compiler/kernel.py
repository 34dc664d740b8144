"""Compile a graph with Numba, and call it on NumPy arrays."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from hashlib import sha256
from typing import Any

import numpy as np
from pytensor import config
from pytensor.compile import SharedVariable
from pytensor.graph import FunctionGraph, Variable
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.graph.traversal import graph_inputs

from bayes_hmm.core.compiler.caching import cached_source, seal
from bayes_hmm.core.compiler.graph import Walk, check_types
from bayes_hmm.core.compiler.ir import INT, Code, Size, UnsupportedGraph, Value
from bayes_hmm.core.compiler.native import Closure, last_error
from bayes_hmm.core.compiler.tensor import Buffer

_NAME = "KERNEL"
LOCK = threading.RLock()

# Once glibc has freed one block of this size, it keeps smaller ones for reuse instead of handing
# them back to the system, where faulting them in again costs more than the arithmetic.
np.empty(31 << 20, np.uint8)


@contextmanager
def graphs_in_float64() -> Iterator[None]:
    """For building graphs: under ``floatX=float32``, Python's floats would be rounded."""
    with LOCK, config.change_flags(floatX="float64"):
        yield


class Kernel:
    """A graph as one native function, which holds no state and releases the GIL.

    Axes that are static in the inputs' types are compiled in; the others may change from call
    to call. `call` takes the inputs as arrays, and returns a list of the outputs. Lengths that
    disagree and indices out of range raise, as they do in PyTensor.

    `unchecked` is for an inner loop whose indices were checked at the boundary, and which finds
    NaN by its own means: a maximum, a minimum or an argmax may then pass over one.
    """

    def __init__(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], *, unchecked: bool = False
    ) -> None:
        if any(isinstance(x, SharedVariable) for x in graph_inputs(outputs, blockers=inputs)):
            raise UnsupportedGraph("a shared variable may change between calls")
        check_types([*inputs, *outputs])
        graph = FunctionGraph(inputs, outputs, copy_inputs=False, copy_orphans=False)
        MergeOptimizer().rewrite(graph)
        code, outputs = Code(unchecked), graph.outputs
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
            run, address = _compile(code.text(_NAME), layout)
        self.dtypes = [x.type.dtype for x in inputs]
        self.closure = Closure(address, code.imports[1:])
        shapes = [[origins.get(size, size) for size in result.shape] for result in results]
        self.call = _caller(run, self.closure, inputs, outputs, shapes)


def _caller(
    run: Callable,
    closure: Closure,
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    shapes: list[list],
) -> Callable[..., list[np.ndarray]]:
    """Write out the function that checks the inputs, makes room for the outputs and calls `run`.

    On a short sequence, loops over the arrays would take longer than the kernel. A size in
    `shapes` is a number, or else an input's number and axis.
    """
    names: dict[str, Any] = {"asarray": np.asarray, "empty": np.empty, "run": run}
    names |= {"closure": closure, "last_error": last_error, "wrong_shape": _wrong_shape}
    names |= {f"{x.type.dtype}_": np.dtype(x.type.dtype) for x in (*inputs, *outputs)}
    given, made = [f"a{i}" for i in range(len(inputs))], [f"r{i}" for i in range(len(outputs))]
    lines = [f"def call({', '.join(given)}):"]
    for name, x in zip(given, inputs, strict=True):
        tests = [
            f"{name}.shape[{axis}] != {n}" for axis, n in enumerate(x.type.shape) if n is not None
        ]
        wrong = " or ".join([f"{name}.ndim != {x.type.ndim}", *tests])
        lines.append(f"{name} = asarray({name}, {x.type.dtype}_, 'C')")
        lines.append(f"if {wrong}: raise wrong_shape({name}, {x.type.shape})")
    for name, x, shape in zip(made, outputs, shapes, strict=True):
        sizes = "".join(f"a{n[0]}.shape[{n[1]}], " if type(n) is tuple else f"{n}, " for n in shape)
        lines.append(f"{name} = empty(({sizes}), {x.type.dtype}_)")
    lines += [
        f"if run(closure.address, {', '.join(given + made)}): raise last_error()",
        f"return [{', '.join(made)}]",
    ]
    exec("\n    ".join(lines), names)
    return names["call"]


def _wrong_shape(array: np.ndarray, shape: tuple) -> ValueError:
    return ValueError(f"an input has shape {array.shape}, but needs {shape}")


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
    function = cached_source(source, "kernel", {"launch": launch}, name)
    dispatcher = numba.njit(
        numba.int64(numba.int64, *arrays),
        nogil=True,
        cache=config.numba__cache,
        no_cfunc_wrapper=True,
        _nrt=False,  # The caller keeps the arrays alive, so Numba need not count references.
    )(function)
    if dispatcher.stats.cache_misses:
        seal(function)
    (compiled,) = dispatcher.overloads.values()
    # The entry point skips Numba's check of the types, which `Kernel.call` has made.
    return compiled.entry_point, compiled.library.get_pointer_to_function(name)
