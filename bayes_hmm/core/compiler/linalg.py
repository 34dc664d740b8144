"""Two small eliminations that run inside a kernel, where a call to LAPACK would cost more."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import SymbolicOp
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorVariable

from bayes_hmm.core.compiler import checks
from bayes_hmm.core.compiler.graph import Walk, lower
from bayes_hmm.core.compiler.ir import FLOAT, Code, Operand, Value
from bayes_hmm.core.compiler.tensor import Buffer, Tensor, indices


class InverseCholesky(SymbolicOp):
    """The lower triangular W for which ``W X W'`` is the identity."""

    inline = True

    def build_inner_graph(self, x: TensorVariable) -> list[TensorVariable]:
        root = pt.linalg.solve_triangular(
            pt.linalg.cholesky(x), pt.eye(x.type.shape[-1]), lower=True, b_ndim=2
        )
        return [pt.specify_shape(root, x.type.shape)]

    def pullback(self, inputs: Any, outputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        (w,), size = outputs, outputs[0].type.shape[-1]
        halved = (cotangents[0] @ w.mT) * (np.tri(size) - 0.5 * np.eye(size))
        return [-0.5 * w.mT @ (halved + halved.mT) @ w]


inverse_cholesky = InverseCholesky()


def eigenvalue_bounds(x: TensorVariable, whitener: TensorVariable) -> list[TensorVariable]:
    """Limits below and above the eigenvalues, from the traces of a matrix and its inverse."""
    least = 1 / (whitener**2).sum((-2, -1), keepdims=True)
    return [least, (x * np.eye(x.type.shape[-1])).sum((-2, -1), keepdims=True)]


@lower.register
def _eliminate(op: InverseCholesky, walk: Walk, node: Apply, x: Tensor) -> Tensor:
    """Row operations that turn X into a triangle turn the identity into W."""
    code, size = walk.code, x.shape[-1]
    checks.require_equal(code, x.shape[-2], size)

    def diagonal(index: tuple) -> Operand:
        return identity.by_lane(lambda i: code.compare("eq", *i[-2:]), index)

    identity = Tensor(code, x.shape, "bool", diagonal)
    work = Buffer(code, x.shape, x.dtype).assign(x)
    result = walk.buffer(node.outputs[0], x.shape).assign(identity)
    for batch in indices(code, x.shape[:-2], widest=1, long_lanes=1, work=1e9):
        with code.loop(0, size) as pivot:
            root = code.intrinsic("sqrt", work.load((*batch, pivot, pivot)))
            for matrix in (work, result):
                for column in indices(code, [size], work=1e9):
                    at = (*batch, pivot, *column)
                    matrix.store(at, code.binary("fdiv", matrix.load(at), root, FLOAT))
            with code.loop(code.offset(pivot, 1), size) as row:
                factor = work.load((*batch, pivot, row))
                for matrix in (work, result):
                    _subtract_row(matrix, (*batch, row), (*batch, pivot), factor)
    return result


def _subtract_row(matrix: Buffer, row: tuple, other: tuple, factor: Operand) -> None:
    code = matrix.code
    negated = code.binary("fsub", 0.0, factor, FLOAT)
    for column in indices(code, matrix.shape[-1:], work=1e9):
        at = (*row, *column)
        matrix.store(
            at, code.intrinsic("fmuladd", negated, matrix.load((*other, *column)), matrix.load(at))
        )


class Solve(SymbolicOp):
    """The vector x for which ``A x = b``."""

    inline = True

    def build_inner_graph(self, a: TensorVariable, b: TensorVariable) -> list[TensorVariable]:
        return [pt.linalg.solve(a, b, b_ndim=1)]

    def pullback(self, inputs: Any, outputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        adjoint = solve(inputs[0].T, cotangents[0])
        return [-adjoint[:, None] * outputs[0], adjoint]


solve = Solve()


@lower.register
def _gauss_jordan(op: Solve, walk: Walk, node: Apply, a: Tensor, b: Tensor) -> Tensor:
    code, size = walk.code, b.shape[0]
    checks.require_shape(a, [size, size])
    work = Buffer(code, a.shape, a.dtype).assign(a)
    right = Buffer(code, [size, 1], b.dtype).assign(b.view([size, 1], lambda index: index[:1]))
    with code.loop(0, size) as pivot:
        _bring_up_largest(code, work, right, pivot)
        with code.loop(0, size) as row, code.when(code.compare("ne", row, pivot)):
            factor = code.binary("fdiv", work.load((row, pivot)), work.load((pivot, pivot)), FLOAT)
            for matrix in (work, right):
                _subtract_row(matrix, (row,), (pivot,), factor)
    result = walk.buffer(node.outputs[0], [size])
    with code.loop(0, size) as row:
        result.store(
            (row,), code.binary("fdiv", right.load((row, 0)), work.load((row, row)), FLOAT)
        )
    return result


def _bring_up_largest(code: Code, work: Buffer, right: Buffer, pivot: Value) -> None:
    with code.loop(code.offset(pivot, 1), work.shape[0]) as row:
        sizes = (code.intrinsic("fabs", work.load((i, pivot))) for i in (row, pivot))
        with code.when(code.compare("gt", *sizes)):
            for matrix in (work, right):
                for column in indices(code, matrix.shape[-1:], work=1e9):
                    upper, lower_row = matrix.load((pivot, *column)), matrix.load((row, *column))
                    matrix.store((pivot, *column), lower_row)
                    matrix.store((row, *column), upper)
