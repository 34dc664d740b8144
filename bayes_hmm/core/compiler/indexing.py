"""The rules for ops that slice, gather, scatter and join."""

import math
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor import basic, subtensor

from bayes_hmm.core.compiler import checks, scalar
from bayes_hmm.core.compiler import tensor as tensors
from bayes_hmm.core.compiler.graph import Walk, lower
from bayes_hmm.core.compiler.ir import INT, Code, Operand, Size, UnsupportedGraph, Value
from bayes_hmm.core.compiler.lowering import common_shape, listed, spread
from bayes_hmm.core.compiler.tensor import Buffer, Index, Span, Tensor, indices, materialise


def _slicing(x: Tensor, op: Any, positions: tuple[Tensor, ...]) -> tuple[list[Size], Any] | None:
    """The shape of ``x[...]``, and the map from its indices to those of `x`."""
    code = x.code
    given = subtensor.indices_from_subtensor([p[()] for p in positions], op.idx_list)
    size: list[Size] = []
    plan: list[tuple[Size, int]] = []
    for entry, length in zip([*given, *[slice(None)] * len(x.shape)], x.shape, strict=False):
        if not isinstance(entry, slice):
            checks.require_within(_scalar(code, entry), length)
            unsigned = all(p.dtype.startswith("u") or p.constant is not None for p in positions)
            known = unsigned and isinstance(entry, Value)
            plan.append((entry if known else _wrapped(x, entry, length), 0))
        elif any(isinstance(bound, Value) for bound in (entry.start, entry.stop, entry.step)):
            return None
        elif isinstance(length, int):
            chosen = range(length)[entry]
            plan.append((chosen.start, chosen.step))
            size.append(len(chosen))
        elif entry in (slice(None), slice(None, None, -1)):
            plan.append((code.offset(length, -1), -1) if entry.step else (0, 1))
            size.append(length)
        else:
            raise UnsupportedGraph("a slice shortens a long axis")

    def locate(index: Index) -> Index | None:
        remaining = iter(index)
        located: list[Span | Size] = []
        for start, step in plan:
            i = next(remaining) if step else 0
            if isinstance(i, Span) and step != 1:
                return None
            if isinstance(i, Span):
                located.append(Span(code.offset(start, i.start), i.lanes))
            else:
                located.append(code.offset(start, i, step))
        return tuple(located)

    return size, locate


def _scalar(code: Code, position: Size) -> Tensor:
    if isinstance(position, Value):
        return Tensor(code, [], "int64", lambda _: position)
    return tensors.constant(code, np.array(position))


def _wrapped(x: Tensor, position: Any, length: Size) -> Size:
    """Negative positions count from the end."""
    if not isinstance(position, Value):
        return x.code.offset(length, position) if position < 0 else position
    negative = x.code.compare("lt", position, 0)
    return x.code.select(negative, x.code.offset(length, position), position, INT)


@lower.register
def _subtensor(op: subtensor.Subtensor, walk: Walk, node: Apply, x: Tensor, *at: Tensor) -> Any:
    if (found := _slicing(x, op, at)) is None:
        return NotImplemented
    size, locate = found
    # What does not depend on a computed position need not wait for it.
    computed = any(position.constant is None for position in at) and x.size < math.inf
    if x.cost >= (2 if computed else tensors.COSTLY):
        x = materialise(x)

    def element(index: Index) -> Operand:
        located = locate(index)
        return x.by_lane(element, index) if located is None else x[located]

    return Tensor(walk.code, size, x.dtype, element, x.cost)


def _update(op: Any, result: Buffer, index: Index, value: Operand) -> None:
    if not op.set_instead_of_inc:
        value = scalar.add(result.code, result.kind, result.load(index), value)
    result.store(index, value)


@lower.register
def _inc_subtensor(
    op: subtensor.IncSubtensor, walk: Walk, node: Apply, x: Tensor, y: Tensor, *at: Tensor
) -> Any:
    if (found := _slicing(x, op, at)) is None:
        return NotImplemented
    size, locate = found
    result, y = walk.buffer(node.outputs[0], x.shape).assign(x), spread(y, size)
    for index in indices(walk.code, size):
        whole = locate(index) is not None
        for part in [index] if whole else tensors.lanes(walk.code, index):
            _update(op, result, locate(part), y[part])
    return result


def _row(x: Tensor, rows: Tensor, index: Index) -> Index:
    position = rows[index[: len(rows.shape)]]
    if not rows.dtype.startswith("u"):
        position = _wrapped(x, position, x.shape[0])
    return (position, *index[len(rows.shape) :])


def _takes_rows(op: Any, at: tuple[Tensor, ...]) -> bool:
    return op.idx_list[0] == 0 and len(at) == 1 and at[0].kind == INT


@lower.register
def _take(op: subtensor.AdvancedSubtensor, walk: Walk, node: Apply, x: Tensor, *at: Tensor) -> Any:
    if not _takes_rows(op, at):
        return NotImplemented
    rows, table = at[0], materialise(x) if x.cost > 0 else x
    checks.require_within(rows, x.shape[0])

    def element(index: Index) -> Operand:
        if tensors.width_of(index[: len(rows.shape)]) > 1:
            return table.by_lane(element, index)
        return table[_row(table, rows, index)]

    return Tensor(walk.code, [*rows.shape, *x.shape[1:]], x.dtype, element)


@lower.register
def _scatter(
    op: subtensor.AdvancedIncSubtensor, walk: Walk, node: Apply, x: Tensor, y: Tensor, *at: Tensor
) -> Any:
    if not _takes_rows(op, at) or op.ignore_duplicates:
        return NotImplemented
    rows, result = at[0], walk.buffer(node.outputs[0], x.shape).assign(x)
    checks.require_within(rows, x.shape[0])
    y = spread(y, [*rows.shape, *x.shape[1:]])
    for outer in indices(walk.code, rows.shape, widest=1, long_lanes=1, work=16):
        for inner in indices(walk.code, x.shape[1:]):
            _update(op, result, _row(x, rows, (*outer, *inner)), y[(*outer, *inner)])
    return result


def _shifted(x: Tensor, index: Index, axis: int, by: int) -> Index:
    i = index[axis]
    moved = (
        Span(x.code.offset(i.start, by), i.lanes) if isinstance(i, Span) else x.code.offset(i, by)
    )
    return (*index[:axis], moved, *index[axis + 1 :])


@lower.register
def _join(op: basic.Join, walk: Walk, node: Apply, *parts: Tensor) -> Any:
    lengths: list[Any] = [part.shape[op.axis] for part in parts]
    if tensors.count(lengths) == math.inf:
        raise UnsupportedGraph("a join lengthens a long axis")
    if all(x.kind == INT for x in parts) and len(parts[0].shape) == 1 and sum(lengths) <= 8:
        return listed(walk, [x for part in parts for x in part.items()], node.outputs[0].type.dtype)
    size = common_shape(parts)
    for part, length in zip(parts, lengths, strict=True):
        checks.require_shape(part, [*size[: op.axis], length, *size[op.axis + 1 :]])
    size[op.axis] = sum(lengths)
    result = walk.buffer(node.outputs[0], size)
    for number, part in enumerate(parts):
        for index in indices(walk.code, part.shape):
            result.store(_shifted(part, index, op.axis, sum(lengths[:number])), part[index])
    return result


@lower.register
def _split(op: basic.Split, walk: Walk, node: Apply, x: Tensor, sizes: Tensor) -> Any:
    lengths = sizes.items()
    if tensors.count(lengths) == math.inf:
        raise UnsupportedGraph("a split shortens a long axis")
    checks.require_at_least(walk.code, min(lengths), 0, "The size of a part is negative")
    checks.require_equal(walk.code, x.shape[op.axis], sum(lengths))

    def part(start: int, length: int) -> Tensor:
        size = [*x.shape[: op.axis], length, *x.shape[op.axis + 1 :]]
        return x.view(size, lambda index: _shifted(x, index, op.axis, start))

    return [part(sum(lengths[:number]), length) for number, length in enumerate(lengths)]
