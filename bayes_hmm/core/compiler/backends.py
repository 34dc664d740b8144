"""Run a `KernelOp` inside PyTensor's Numba and JAX backends."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from pytensor.compile import optdb
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter

from bayes_hmm.core.compiler.caching import cache_key, cached_source
from bayes_hmm.core.compiler.kernel import call_closure
from bayes_hmm.core.compiler.ops import MAX_WIDTH, KernelOp


def _numba_funcify(op: KernelOp, **kwargs: Any) -> tuple[Callable, str]:
    import numba
    from llvmlite import binding, ir
    from pytensor.link.numba.dispatch.basic import numba_njit

    # The kernel is reached through a symbol, so Numba does not optimise it again in each model.
    binding.add_symbol(op.symbol, op.closures().ctypes.data)

    @numba.extending.intrinsic
    def launch(typing_context: Any, k: Any, arrays: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            table = builder.module.globals.get(op.symbol) or ir.GlobalVariable(
                builder.module, ir.IntType(64), op.symbol
            )
            closure = builder.load(builder.gep(table, [values[0]]))
            return call_closure(context, builder, closure, arrays, values[1])

        return numba.int64(k, arrays), generate

    given, returned = op.layouts()
    sizes = op.sizes(
        [[f"{x}.shape[{i}]" for i in range(len(axes))] for x, (_, axes) in given.items()]
    )
    lines = [f"def {type(op).__name__.lower()}({', '.join(given)}):"]
    for name, (_, axes) in given.items():
        for i, axis in enumerate(axes):
            if sizes[axis] != f"{name}.shape[{i}]":
                message = f"{name}.shape[{i}] must equal {sizes[axis]}"
                lines.append(
                    f"if {name}.shape[{i}] != {sizes[axis]}: raise ValueError({message!r})"
                )
    lines += [f"if {size} == 0: raise ValueError('{size} is 0')" for size in sizes.values()]
    limit = f"{sizes['k']} must be at most {MAX_WIDTH}"
    lines.append(f"if {sizes['k']} > {MAX_WIDTH}: raise ValueError({limit!r})")
    for name, (dtype, axes) in returned.items():
        shape = "".join(f"{sizes[axis]}, " for axis in axes)
        lines.append(f"new_{name} = np.empty(({shape}), np.{dtype})")
    arrays = [f"np.ascontiguousarray({x})" if axes else x for x, (_, axes) in given.items()]
    results = ", ".join(f"new_{name}" for name in returned)
    lines.append(f"arrays = ({', '.join(arrays)}, {results})")
    lines.append(f"if launch({sizes['k']}, arrays): raise RuntimeError('the kernel failed')")
    lines.append(f"keep_alive(arrays)\n    return {results}")
    source = "\n    ".join(lines)

    @numba.extending.intrinsic
    def keep_alive(typing_context: Any, arrays: Any) -> Any:
        return numba.none(arrays), lambda context, *_: context.get_dummy_value()

    environment = {"np": np, "launch": launch, "keep_alive": keep_alive}
    function = cached_source(source, type(op).__name__.lower(), environment, op.symbol)
    return numba_njit(function), cache_key(source, environment, op.symbol)


def _jax_funcify(op: KernelOp, **kwargs: Any) -> Callable:
    from pytensor.compile.mode import JAX
    from pytensor.graph.fg import FunctionGraph
    from pytensor.link.jax.dispatch import jax_funcify

    def run(*inputs: Any) -> Any:
        # Shapes are concrete while JAX traces, which its scan needs.
        graph = FunctionGraph(*op.graph(**op.sizes([np.shape(x) for x in inputs])), clone=True)
        JAX.optimizer.rewrite(graph)
        results = jax_funcify(graph)(*inputs)
        return results if len(results) > 1 else results[0]

    return run


@cache
def register_backend(backend: str) -> None:
    if backend == "numba":
        from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key

        register_funcify_and_cache_key(KernelOp)(_numba_funcify)
    else:
        from pytensor.link.jax.dispatch import jax_funcify

        jax_funcify.register(KernelOp)(_jax_funcify)


def _register_when_used(backend: str) -> None:
    """Importing either backend takes a second, so wait until it compiles one of these ops."""

    @node_rewriter([KernelOp])
    def register(fgraph: Any, node: Any) -> None:
        register_backend(backend)

    optdb.register(f"bayes_hmm_{backend}", dfs_rewriter(register), backend, position=100)


_register_when_used("numba")
_register_when_used("jax")
