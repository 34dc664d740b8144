"""Turn the core's ops into JAX functions."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array
from pytensor.compile import optdb
from pytensor.compile.mode import JAX
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.jax.dispatch import jax_funcify

from bayes_hmm.core.compiler.kernel import graphs_in_float64
from bayes_hmm.core.jax.schedules import SideBySide, Tree
from bayes_hmm.core.ops import GRADIENT, Forward, UpperBound, WalkBack
from bayes_hmm.core.precision import jax_in_float64

SCHEDULES = ("in_order", "tree", "side_by_side")
# A step of the tree costs K^3 operations. Side by side, it costs a share of a round of kernel
# launches, which is worth about this many.
_LAUNCH_OPERATIONS = 1_000_000
# Up to here the tree is fast enough, and one long sequence among short ones cannot slow it.
_TREE_STATES = 8

type CoreOp = Forward | UpperBound | WalkBack


def run(op: CoreOp, *arrays: Any, schedule: str | None = None) -> list[np.ndarray]:
    """Do what the op's kernel does, on JAX's default device, compiling once for each shape."""
    dtypes = [dtype for dtype, _ in op.layouts()[0].values()]
    inputs = [np.asarray(x, dtype) for x, dtype in zip(arrays, dtypes, strict=True)]
    with jax_in_float64():
        return [np.array(x) for x in jitted(op, schedule)(*inputs)]


@cache
def jitted(op: CoreOp, schedule: str | None = None) -> Callable[..., list[Array]]:
    """Return an op as a function of JAX arrays. The log-likelihood has its analytic gradient.

    `schedule` is one of `SCHEDULES`; by default it is chosen from the device and the shapes.
    """
    if schedule not in (None, *SCHEDULES):
        raise ValueError(f"schedule must be one of {SCHEDULES}, not {schedule!r}")
    function = partial(_trace, op, schedule)
    if not isinstance(op, Forward) or op.wanted != GRADIENT[:1] or op.semiring == "max":
        return jax.jit(function)

    def forward(*inputs: Array) -> tuple[list[Array], list[Array]]:
        value, *gradients = jitted(op.with_gradient(), schedule)(*inputs)
        return [value], gradients

    def backward(gradients: list[Array], cotangents: list[Array]) -> tuple[Array | None, ...]:
        others = [None] * (len(op.form.inputs()) - len(gradients))
        return *(cotangents[0] * gradient for gradient in gradients), *others

    differentiable = jax.custom_vjp(function)
    differentiable.defvjp(forward, backward)
    return jax.jit(differentiable)


def choose_schedule(platform: str, k: int, n_sequences: int) -> str:
    if platform == "cpu":
        return "in_order"
    cheap = k <= _TREE_STATES or k**3 * n_sequences < _LAUNCH_OPERATIONS
    return "tree" if cheap else "side_by_side"


@graphs_in_float64()
def _trace(op: CoreOp, schedule: str | None, *inputs: Array) -> list[Array]:
    op.check_shapes([x.shape for x in inputs])
    sizes = op.sizes([x.shape for x in inputs])
    device = jax.config.jax_default_device or jax.default_backend()
    name = schedule or choose_schedule(getattr(device, "platform", device), sizes["k"], sizes["n"])
    if name == "in_order":
        graph = FunctionGraph(*op.graph(**sizes), clone=True)
        JAX.optimizer.rewrite(graph)
    else:
        if name == "tree" and isinstance(op, Forward) and op.semiring == "scaled":
            op = Forward(op.wanted, op.form, "log")
        variables = op.variables(**sizes)
        order = Tree() if name == "tree" else SideBySide(sizes["n"])
        outputs = op.define(**variables, schedule=order)
        graph = FunctionGraph(list(variables.values()), list(outputs.values()), clone=True)
        # XLA does the rest. Neither may fold arrays as long as the data into the program.
        optdb.query(RewriteDatabaseQuery(include=["lazy_ifelse"])).rewrite(graph)
        inputs = jax.lax.optimization_barrier(inputs)
    return list(jax_funcify(graph, schedule=name)(*inputs))


@jax_funcify.register(Forward)
@jax_funcify.register(UpperBound)
@jax_funcify.register(WalkBack)
def _funcify(op: CoreOp, schedule: str | None = None, **kwargs: Any) -> Callable:
    def function(*inputs: Array) -> Any:
        results = jitted(op, schedule)(*inputs)
        return results if len(results) > 1 else results[0]

    return function
