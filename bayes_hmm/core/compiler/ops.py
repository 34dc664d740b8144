"""Two PyTensor ops: a scan that the generator can read, and a graph that runs as one kernel."""

from collections.abc import Callable, Sequence
from functools import cache
from hashlib import sha256
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor import TensorVariable

from bayes_hmm.core.compiler.kernel import LOCK, Kernel, graphs_in_float64
from bayes_hmm.core.compiler.native import Callback

MAX_WIDTH = 4096

type Layout = dict[str, tuple[str, str]]


class Recurrence(OpFromGraph):
    """A `pytensor.scan` that returns its last carries and one row per step of everything else.

    The inputs are the sequences, the first carries and the constants, in that order.
    """

    @property
    def scan(self) -> Apply:
        return next(node for node in toposort(self.fgraph.outputs) if isinstance(node.op, Scan))


class SpeculativeRecurrence(Recurrence):
    """One whose carries are integers that mostly stay the same from step to step."""


def recur(
    step: Callable[..., tuple[list[TensorVariable], list[TensorVariable]]],
    operands: Sequence[tuple[TensorVariable, int]],
    carries: Sequence[TensorVariable],
    *,
    speculate: bool = False,
) -> tuple[list[TensorVariable], list[TensorVariable]]:
    """Scan ``step(operands, carries) -> (carries, rows)`` and return the same pair.

    Each operand comes with the rank that `step` expects. One with an axis more is read a row at
    a time; the others are the same in every step.
    """
    moving = [i for i, (x, ndim) in enumerate(operands) if x.ndim > ndim]
    still = [i for i in range(len(operands)) if i not in moving]
    outer = [*(operands[i][0] for i in moving), *carries, *(operands[i][0] for i in still)]
    inner = [x.type() for x in outer]
    first, last = len(moving), len(moving) + len(carries)

    def arranged(*values: TensorVariable) -> list[TensorVariable]:
        by_position = dict(zip([*moving, *still], [*values[:first], *values[last:]], strict=True))
        carried, rows = step([by_position[i] for i in range(len(operands))], values[first:last])
        return [*carried, *rows]

    n_rows = len(arranged(*(x[0] for x in inner[:first]), *inner[first:])) - len(carries)
    results = pytensor.scan(
        arranged,
        sequences=inner[:first],
        outputs_info=[*inner[first:last], *[None] * n_rows],
        non_sequences=inner[last:],
        n_steps=inner[0].shape[0],
        strict=True,
        return_updates=False,
        return_list=True,
    )
    outputs = [*(x[-1] for x in results[: len(carries)]), *results[len(carries) :]]
    op = SpeculativeRecurrence if speculate else Recurrence
    results = op(inner, outputs, inline=True)(*outer, return_list=True)
    return results[: len(carries)], results[len(carries) :]


class KernelOp(Op):
    """A graph that Numba runs as one kernel and other backends run as it stands.

    Subclasses name their inputs and outputs, each with a dtype and one letter per axis. A kernel
    is generated for each length of the axis ``k`` when it is first met, so that the length need
    not be known when the graph is built.
    """

    unchecked = False  # As for `Kernel`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A function sent to another process is linked without the rewrite that registers this."""
        from bayes_hmm.core.compiler.backends import register_backend

        self.__dict__.update(state)
        register_backend("numba")

    def layouts(self) -> tuple[Layout, Layout]:
        raise NotImplementedError

    def define(self, **inputs: TensorVariable) -> dict[str, TensorVariable]:
        """Build the outputs from the inputs; ``k`` is static."""
        raise NotImplementedError

    def make_node(self, *inputs: Any) -> Apply:
        given, returned = self.layouts()
        variables = []
        sizes: dict[str, int] = {}
        for x, (name, (dtype, axes)) in zip(inputs, given.items(), strict=True):
            x = pt.as_tensor_variable(x).astype(dtype)
            if x.ndim != len(axes):
                raise ValueError(f"{name} must have {len(axes)} dimensions, not {x.ndim}")
            sizes |= {axis: n for axis, n in zip(axes, x.type.shape, strict=True) if n is not None}
            variables.append(x)
        outputs = [
            pt.tensor(dtype=dtype, shape=[sizes.get(axis) for axis in axes])
            for dtype, axes in returned.values()
        ]
        return Apply(self, variables, outputs)

    def named(self, **inputs: Any) -> dict[str, TensorVariable]:
        given, returned = self.layouts()
        outputs = self(*(inputs[name] for name in given), return_list=True)
        return dict(zip(returned, outputs, strict=True))

    def sizes(self, shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
        """The length of each axis, from the first input that has it."""
        pairs = zip(self.layouts()[0].values(), shapes, strict=True)
        found = [pair for (_, axes), shape in pairs for pair in zip(axes, shape, strict=True)]
        return dict(reversed(found))

    def check_shapes(self, shapes: Sequence[Sequence[int]]) -> None:
        sizes = self.sizes(shapes)
        for (name, (_, axes)), shape in zip(self.layouts()[0].items(), shapes, strict=True):
            if tuple(shape) != (expected := tuple(sizes[axis] for axis in axes)):
                raise ValueError(f"{name}.shape must equal {expected}, but is {tuple(shape)}")
            if 0 in shape:
                raise ValueError(f"{name}.shape[{shape.index(0)}] is 0")

    def infer_shape(self, node: Apply, shapes: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        sizes = self.sizes(shapes)
        return [tuple(sizes[axis] for axis in axes) for _, axes in self.layouts()[1].values()]

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False

    def variables(self, **sizes: int) -> dict[str, TensorVariable]:
        """New inputs, in which the given axes are static."""
        return {
            name: pt.tensor(name, dtype=dtype, shape=[sizes.get(axis) for axis in axes])
            for name, (dtype, axes) in self.layouts()[0].items()
        }

    @graphs_in_float64()
    def graph(self, **sizes: int) -> tuple[list[TensorVariable], list[TensorVariable]]:
        inputs = self.variables(**sizes)
        outputs = self.define(**inputs)
        return list(inputs.values()), [
            outputs[name].astype(dtype) for name, (dtype, _) in self.layouts()[1].items()
        ]

    def perform(self, node: Apply, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        self.check_shapes([x.shape for x in inputs])
        with LOCK, np.errstate(all="ignore"):
            results = _plain(self, self.sizes([x.shape for x in inputs])["k"])(*inputs)
        for cell, result in zip(storage, results, strict=True):
            cell[0] = result

    def kernel(self, k: int) -> Kernel:
        return _kernel(self, k)

    def closures(self) -> np.ndarray:
        """A closure for each ``k``. Each starts as a stub that generates the real one."""
        with LOCK:
            return _closures(self)[0]

    @property
    def symbol(self) -> str:
        return f"bayes_hmm_{sha256(repr(_described(self)).encode()).hexdigest()[:32]}"


def _described(x: Any) -> Any:
    """Ops of different classes can print alike."""
    return (type(x), *map(_described, x._props())) if isinstance(x, Op) else x


@cache
def _plain(op: KernelOp, k: int) -> Callable:
    # Even under FAST_COMPILE, a scan would run the C compiler on each op inside it.
    with pytensor.config.change_flags(cxx=""):
        return pytensor.function(*op.graph(k=k), mode="FAST_COMPILE", on_unused_input="ignore")


_kernels: dict[tuple[KernelOp, int], Kernel] = {}


def _kernel(op: KernelOp, k: int) -> Kernel:
    if (kernel := _kernels.get((op, k))) is None:
        with LOCK:
            kernel = _kernels.get((op, k)) or Kernel(*op.graph(k=k), unchecked=op.unchecked)
            _kernels[op, k] = kernel
            op.closures()[k] = kernel.closure.address
    return kernel


@cache
def _closures(op: KernelOp) -> tuple[np.ndarray, Callback]:
    words = "".join(f"*{axes}" for _, axes in op.layouts()[0].values())
    stub = Callback(lambda args: op.kernel(args[words.index("k")]).closure.invoke(args))
    return np.full(MAX_WIDTH + 1, stub.address, dtype=np.int64), stub
