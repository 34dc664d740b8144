"""One rule for each tensor op. An op with no rule, or whose rule declines, runs in Python."""

import math
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarOp, TrueDiv, mul
from pytensor.tensor import basic
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from bayes_hmm.core.compiler import checks, scalar
from bayes_hmm.core.compiler import tensor as tensors
from bayes_hmm.core.compiler.graph import Walk, lower
from bayes_hmm.core.compiler.ir import (
    BOOL,
    FLOAT,
    INT,
    Operand,
    Size,
    UnsupportedGraph,
    Value,
    lanes_of,
)
from bayes_hmm.core.compiler.ops import MAX_WIDTH, KernelOp, Recurrence, SpeculativeRecurrence
from bayes_hmm.core.compiler.tensor import (
    Buffer,
    Index,
    Span,
    Speculated,
    Tensor,
    indices,
    materialise,
)

_RANGES: dict[str, tuple[str, Operand, Operand]] = {
    FLOAT: ("float64", -math.inf, math.inf),
    INT: ("int64", -(2**63), 2**63 - 1),
    BOOL: ("bool", False, True),
}
_REDUCTIONS = ("Add", "Mul", "Maximum", "Minimum", "AND", "OR", "XOR")


def common_shape(inputs: tuple[Tensor, ...]) -> list[Size]:
    return tensors.common_shape([x.shape for x in inputs])


def spread(x: Tensor, to: list[Size]) -> Tensor:
    """Broadcast, first storing what would otherwise be computed again for each repeat."""
    for own, wanted in zip(x.shape, to[len(to) - len(x.shape) :], strict=True):
        if own != 1:
            checks.require_equal(x.code, own, wanted)
    repeated = len(x.shape) < len(to) or any(a == 1 != b for a, b in zip(x.shape, to, strict=True))
    if repeated and x.cost > (0 if x.size < math.inf else 4):
        x = x.code.once((x, "stored"), lambda: materialise(x))
    return x.broadcast(to)


@lower.register(Elemwise)
@lower.register(ScalarOp)
def _elemwise(op: Any, walk: Walk, node: Apply, *inputs: Tensor) -> Any:
    scalar_op, size = getattr(op, "scalar_op", op), common_shape(inputs)
    name, dtype = scalar.name_of(scalar_op), node.outputs[0].type.dtype
    if name == "Second":
        spread(
            Tensor(walk.code, inputs[0].shape, dtype, lambda _: 0), size
        )  # Only its shape counts.
        return spread(inputs[1], size)
    if (found := scalar.rule_for(scalar_op)) is None:
        return NotImplemented
    if name == "Pow" and scalar.kind_for(dtype) != FLOAT:
        exponent = inputs[1].constant  # LLVM's power is of floats, which drop an integer's digits.
        if exponent is None or exponent.size != 1 or not 1 <= exponent.item() <= 4:
            return NotImplemented
    rule, costly = found
    if isinstance(scalar_op, TrueDiv) and inputs[1].size < tensors.count(size) == math.inf:
        # One reciprocal before the loop, in place of a division in every step.
        divisor, one = inputs[1], rule

        def reciprocal(index: Index) -> Operand:
            return one(walk.code, FLOAT, 1.0, divisor[index])

        inputs = (inputs[0], Tensor(walk.code, divisor.shape, "float64", reciprocal, 1))
        scalar_op, rule = mul, scalar.multiply
    operands = [spread(x, size) for x in inputs]

    def element(index: Index) -> Operand:
        values = (x[index] for x in operands)
        return scalar.apply(walk.code, scalar_op, rule, dtype, *values)

    cost = sum(x.cost for x in operands) + (tensors.COSTLY if costly else 1)
    # Small integers are shapes, which must stay visible to the rules that read them.
    is_shape = scalar.kind_for(dtype) != FLOAT and tensors.count(size) <= 8
    is_shape = is_shape and all(x.kind != FLOAT and x.cost == 0 for x in operands)
    return Tensor(walk.code, size, dtype, element, 0 if is_shape else cost)


@lower.register
def _dimshuffle(op: DimShuffle, walk: Walk, node: Apply, x: Tensor) -> Tensor:
    order = list(op.new_order)
    if len(order) > len(x.shape) and x.size < math.inf and x.cost > 0:
        x = materialise(x)  # New axes are there to be broadcast.
    size = [1 if axis == "x" else x.shape[axis] for axis in order]
    source = [order.index(axis) if axis in order else None for axis in range(len(x.shape))]
    view = x.view(size, lambda index: tuple(0 if i is None else index[i] for i in source))
    wide = [axis for axis in order if axis != "x" and x.shape[axis] != 1]
    # A transposed read is slower, so a small tensor is laid out afresh before it is broadcast.
    view.cost += x.size < math.inf and wide != sorted(wide)
    return view


def _reduce(x: Tensor, axes: Any, name: str, dtype: str) -> Tensor:
    code, kind = x.code, scalar.kind_for(dtype)
    wide, least, most = _RANGES[kind]
    identity = {"Mul": 1, "AND": -1, "Minimum": most, "Maximum": least}
    rule = scalar.RULES[name]

    def combine(a: Operand, b: Operand) -> Operand:
        return rule(code, kind, a, b)

    total = tensors.reduce(x, sorted(axes), combine, identity.get(name, 0), wide)
    if dtype == wide:
        return total

    def narrowed(index: Index) -> Operand:
        return code.narrow(code.convert(total[index], kind, lanes_of(total[index])), dtype)

    return Tensor(code, total.shape, dtype, narrowed, total.cost + 1)


@lower.register
def _careduce(op: CAReduce, walk: Walk, node: Apply, x: Tensor) -> Any:
    name, dtype = scalar.name_of(op.scalar_op), node.outputs[0].type.dtype
    if name not in _REDUCTIONS or (x.kind == FLOAT and scalar.kind_for(dtype) == INT):
        return NotImplemented
    axes = range(len(x.shape)) if op.axis is None else op.axis
    if name in ("Maximum", "Minimum"):
        for axis in axes:
            checks.require_at_least(
                walk.code, x.shape[axis], 1, f"An empty axis has no {name.lower()}"
            )
    return _reduce(x, axes, name, dtype)


@lower.register
def _argmax(op: Argmax, walk: Walk, node: Apply, x: Tensor) -> Any:
    """Down the columns of a small matrix. The first NaN wins, or the first of the greatest."""
    if op.axis != (0,) or len(x.shape) != 2 or not 0 < x.size < math.inf or x.kind != FLOAT:
        return NotImplemented
    code, rows = walk.code, int(tensors.count(x.shape[:1]))

    def tournament(index: Index, first: int = 0, stop: int = rows) -> tuple[Operand, Operand]:
        if stop - first == 1:
            return x[(first, *index)], first
        middle = (first + stop) // 2
        (a, i), (b, j) = tournament(index, first, middle), tournament(index, middle, stop)
        later = code.compare("gt", b, a)
        if not code.unchecked:
            first_nan = code.binary("and", code.compare("ne", b, b), code.compare("eq", a, a), BOOL)
            later = code.binary("or", later, first_nan, BOOL)
        return code.select(later, b, a), code.select(later, j, i, INT)

    if x.shape[1] != 1 or rows == 1 or not code.unchecked:
        return Tensor(code, x.shape[1:], "int64", lambda index: tournament(index)[1], rows)
    # One column lies along the lanes, so its comparisons with the greatest make a mask of bits.
    column = materialise(x.view([rows], lambda index: (*index, 0)))
    top, found = _reduce(column, [0], "Maximum", x.dtype)[()], Buffer(code, [], "int64")
    found.store((), rows)
    for index in indices(code, [rows]):
        start = index[0].start if isinstance(index[0], Span) else index[0]
        best = code.binary("xor", code.compare("lt", column[index], top), True, BOOL)
        position = code.offset(start, code.first_lane(best, otherwise=rows))
        found.store((), scalar.minimum(code, INT, position, found.load(())))
    return found.view([1], lambda _: ())


@lower.register(Dot)
@lower.register(Blockwise)
def _matmul(op: Any, walk: Walk, node: Apply, *inputs: Tensor) -> Any:
    if not isinstance(getattr(op, "core_op", op), Dot):
        return NotImplemented
    a, b = inputs
    checks.require_equal(walk.code, a.shape[-1], b.shape[-2])
    a = a.view([*a.shape, 1], lambda index: index[:-1])
    b = b.view([*b.shape[:-2], 1, *b.shape[-2:]], lambda index: (*index[:-3], *index[-2:]))
    size, dtype = common_shape((a, b)), node.outputs[0].type.dtype
    a, b = spread(a, size), spread(b, size)

    def element(index: Index) -> Operand:
        return scalar.multiply(walk.code, scalar.kind_for(dtype), a[index], b[index])

    product = Tensor(walk.code, size, dtype, element, a.cost + b.cost + 1)
    return _reduce(product, [len(size) - 2], "Add", dtype)


@lower.register(basic.ScalarFromTensor)
@lower.register(basic.TensorFromScalar)
@lower.register(TypeCastingOp)
def _same(op: Any, walk: Walk, node: Apply, x: Tensor) -> Tensor:
    return x


@lower.register
def _specify_shape(op: SpecifyShape, walk: Walk, node: Apply, x: Tensor, *sizes: Any) -> Tensor:
    stated = [own if n is None else n[()] for own, n in zip(x.shape, sizes, strict=True)]
    checks.require_shape(x, stated)
    # From here on PyTensor broadcasts an axis that is stated to be 1.
    shape = [1 if n == 1 else own for own, n in zip(x.shape, stated, strict=True)]
    return x if tuple(shape) == x.shape else x.view(shape, lambda index: index)


@lower.register
def _check(op: CheckAndRaise, walk: Walk, node: Apply, x: Tensor, *conditions: Tensor) -> Tensor:
    """As in PyMC's compiled functions, invalid parameters have a log density of ``-inf``."""
    code = walk.code
    valid = scalar.multiply(code, BOOL, *(test[()] for test in conditions))
    if x.kind != FLOAT or op.exc_type.__name__ != "ParameterValueError":
        checks.require(code, code.convert(valid, BOOL), op.exc_type, op.msg)
        return x
    return Tensor(code, x.shape, x.dtype, lambda i: code.select(valid, x[i], -math.inf), x.cost + 1)


def listed(walk: Walk, items: list[Any], dtype: str) -> Tensor:
    if not any(isinstance(item, Value) for item in items):
        return tensors.constant(walk.code, np.array(items, dtype))
    stored = Buffer(walk.code, [len(items)], dtype)
    for position, item in enumerate(items):
        stored.store((position,), item)
    return Tensor(
        walk.code, [len(items)], dtype, lambda i: items[i[0]] if type(i[0]) is int else stored[i]
    )


@lower.register
def _shape(op: Shape, walk: Walk, node: Apply, x: Tensor) -> Tensor:
    return listed(walk, list(x.shape), "int64")


@lower.register
def _shape_i(op: Shape_i, walk: Walk, node: Apply, x: Tensor) -> Tensor:
    return Tensor(walk.code, [], "int64", lambda _: x.shape[op.i])


@lower.register
def _make_vector(op: basic.MakeVector, walk: Walk, node: Apply, *items: Tensor) -> Tensor:
    return listed(walk, [item[()] for item in items], op.dtype)


@lower.register
def _alloc(op: basic.Alloc, walk: Walk, node: Apply, x: Tensor, *size: Tensor) -> Tensor:
    shape = [length.items()[0] for length in size]
    for length in shape:
        if length not in walk.code.arguments:
            checks.require_at_least(walk.code, length, 0, "A shape is negative")
    return spread(x, shape)


@lower.register
def _arange(op: basic.ARange, walk: Walk, node: Apply, *bounds: Tensor) -> Any:
    start, stop, step = (bound.items()[0] for bound in bounds)
    is_length = stop in walk.code.arguments or (type(stop) is int and stop >= 0)
    if (start, step) != (0, 1) or not is_length or op.dtype != "int64":
        return NotImplemented
    result = Tensor(walk.code, [stop], op.dtype, lambda i: result.by_lane(lambda j: j[0], i))
    return result


@lower.register
def _reshape(op: Reshape, walk: Walk, node: Apply, x: Tensor, size: Tensor) -> Tensor:
    sizes = size.items()
    if sizes.count(-1) == 1 and x.size < math.inf and -math.inf < tensors.count(sizes) < 0:
        sizes[sizes.index(-1)] = int(x.size) // -math.prod(sizes)
    if not all(n in walk.code.arguments if isinstance(n, Value) else n >= 0 for n in sizes):
        raise UnsupportedGraph("a reshape works out the length of a long axis")
    checks.require_same_size(x, sizes)
    return Buffer(walk.code, sizes, x.dtype, materialise(x).pointer)


@lower.register
def _inline(op: OpFromGraph, walk: Walk, node: Apply, *inputs: Tensor) -> list[Tensor]:
    stored = [materialise(x) if x.cost >= tensors.COSTLY else x for x in inputs]
    return Walk(walk.code, dict(zip(op.fgraph.inputs, stored, strict=True))).run(op.fgraph.outputs)


@lower.register
def _recurrence(op: Recurrence, walk: Walk, node: Apply, *inputs: Tensor) -> list[Tensor]:
    """Emit the scan's own inner graph as the body of one loop, which allocates nothing."""
    code, scan = walk.code, op.scan.op
    first, last = scan.info.n_seqs, scan.info.n_seqs + scan.info.n_sit_sot
    cell = Speculated if isinstance(op, SpeculativeRecurrence) else Buffer
    carries = [cell(code, x.shape, x.dtype).assign(x) for x in inputs[first:last]]
    given = dict(zip(op.fgraph.inputs, inputs, strict=True))
    outer = Walk(code, given).run(scan.outer_non_seqs(op.scan.inputs))
    # A private copy can be held in registers, since no store in the loop can touch it.
    constants = [Buffer(code, x.shape, x.dtype).assign(x) for x in outer]
    steps = inputs[0].shape[0]
    for sequence in inputs[:first]:
        checks.require_equal(code, sequence.shape[0], steps)
    rows = [
        walk.buffer(variable, [steps, *inner.type.shape])
        for variable, inner in zip(
            node.outputs[len(carries) :], scan.inner_outputs[len(carries) :], strict=True
        )
    ]
    with code.flushing(), code.loop(0, steps) as t:
        current = [x.view(x.shape[1:], lambda index: (t, *index)) for x in inputs[:first]]
        carried = [x.view(x.shape, lambda index: index) for x in carries]
        known = dict(zip(scan.inner_inputs, [*current, *carried, *constants], strict=True))
        results = Walk(code, known).run(scan.inner_outputs)
        for buffer, result in zip(rows, results[len(carries) :], strict=True):
            for index in indices(code, result.shape):
                buffer.store((t, *index), result[index])
        updated = [materialise(result) for result in results[: len(carries)]]
        for carry, result in zip(carries, updated, strict=True):
            carry.assign(result)
    return [*carries, *rows]


def _call(op: KernelOp, walk: Walk, inputs: list[Tensor], results: list[Buffer]) -> None:
    sizes = op.sizes([x.shape for x in inputs])
    if isinstance(k := sizes["k"], Value) or k > MAX_WIDTH:
        raise UnsupportedGraph(f"no kernel has the width {k}")
    for x, (name, (_, axes)) in zip(inputs, op.layouts()[0].items(), strict=True):
        checks.require_shape(x, [sizes[axis] for axis in axes])
        for length in () if walk.code.unchecked else x.shape:
            checks.require_at_least(walk.code, length, 1, f"{name} is empty")
    closure = walk.code.slot(walk.code.imported(op.closures()).text, k, "ptr")
    walk.call(closure, [*map(materialise, inputs), *results])


@lower.register
def _kernel_op(op: KernelOp, walk: Walk, node: Apply, *inputs: Tensor) -> list[Buffer]:
    shapes = op.infer_shape(node, [x.shape for x in inputs])
    results = [walk.buffer(*pair) for pair in zip(node.outputs, shapes, strict=True)]
    _call(op, walk, list(inputs), results)
    return results


@lower.register
def _ifelse(op: IfElse, walk: Walk, node: Apply, condition: Tensor, *first: Tensor) -> Any:
    """Keep the first results, or else overwrite them with those of a `KernelOp`."""
    other = node.inputs[-1].owner
    if other is None or not isinstance(other.op, KernelOp):
        raise UnsupportedGraph("the second branch of an ifelse is not a kernel")
    results = [walk.buffer(x, y.shape).assign(y) for x, y in zip(node.outputs, first, strict=True)]
    with walk.code.when(walk.code.compare("eq", condition[()], 0)):
        _call(other.op, walk, [walk[x] for x in other.inputs], results)
    return results
