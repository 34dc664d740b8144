"""Lazy tensors, and the loops that fill and reduce them.

A tensor is a function from an index to an element. Composing such functions fuses ops: nothing
is stored until `materialise` is called. One entry of an index may be a `Span` of neighbours,
and the element is then a SIMD vector.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bayes_hmm.core.compiler import scalar
from bayes_hmm.core.compiler.ir import (
    BOOL,
    INT,
    Code,
    Operand,
    Size,
    UnsupportedGraph,
    Value,
    type_of,
)

_WIDEST = 32  # Eight AVX2 registers: enough independent sums to hide their latency.
_LONG_LANES = 8
_UNROLL_ELEMENTS = 256
_ROWS_IN_CACHE = 64
COSTLY = 16


class Span(NamedTuple):
    """Consecutive positions along one axis, one in each lane."""

    start: Size
    lanes: int


type Index = tuple[Any, ...]  # Of int, Value or Span.
type Combine = Callable[[Operand, Operand], Operand]


class Tensor:
    """An array whose elements are emitted on demand. `cost` estimates the work for one."""

    def __init__(
        self,
        code: Code,
        shape: Sequence[Size],
        dtype: str,
        element: Callable[[Index], Operand],
        cost: float = 0,
    ) -> None:
        self.code, self.shape, self.dtype, self.cost = code, tuple(shape), dtype, cost
        self.kind = scalar.kind_for(dtype)
        self.constant: np.ndarray | None = None
        self._element = element

    def __getitem__(self, index: Index) -> Operand:
        return self.code.once((self, index), lambda: self._element(index))

    @property
    def size(self) -> float:
        return count(self.shape)

    def view(self, shape: Sequence[Size], locate: Callable[[Index], Index]) -> "Tensor":
        return Tensor(self.code, shape, self.dtype, lambda index: self[locate(index)], self.cost)

    def broadcast(self, shape: Sequence[Size]) -> "Tensor":
        def locate(index: Index) -> Index:
            own = index[len(index) - len(self.shape) :]
            return tuple(0 if n == 1 else i for i, n in zip(own, self.shape, strict=True))

        return self.view(shape, locate)

    def items(self) -> list[Any]:
        if self.size == math.inf:
            raise UnsupportedGraph("the entries of a long axis are needed one by one")
        return [self[index] for index in np.ndindex(*self.shape)]  # type: ignore[arg-type]

    def by_lane(self, element: Callable[[Index], Operand], index: Index) -> Operand:
        """Evaluate an element that has no vector form, one lane at a time."""
        singles = list(lanes(self.code, index))
        if len(singles) == 1:
            return element(index)
        return self.code.pack([self.code.convert(element(i), self.kind) for i in singles])


class Buffer(Tensor):
    """A C-ordered array in memory."""

    def __init__(
        self, code: Code, shape: Sequence[Size], dtype: str, pointer: Value | None = None
    ) -> None:
        super().__init__(code, shape, dtype, self.load)
        itemsize = np.dtype(dtype).itemsize
        self.pointer = pointer or code.allocate(shape, itemsize)
        self._stored = {"float64": "double", "float32": "float"}.get(dtype, f"i{8 * itemsize}")

    def _address(self, index: Index) -> tuple[str, int] | None:
        """Return the address and the number of lanes, unless the lanes are not adjacent."""
        offset: Size = 0
        width = 1
        for i, size in zip(index, self.shape, strict=True):
            if width > 1 and size != 1:
                return None
            start, width = i if isinstance(i, Span) else (i, width)
            offset = self.code.offset(start, offset, size)
        position = self.code.convert(offset, INT).text
        text = f"getelementptr inbounds {self._stored}, ptr {self.pointer.text}, i64 {position}"
        return self.code.pure(text, "ptr").text, width

    def load(self, index: Index) -> Operand:
        if self.constant is not None and all(isinstance(i, int) for i in index):
            return self.constant[index].item()
        if (place := self._address(index)) is None:
            return self.by_lane(self.load, index)
        address, width = place
        stored = type_of(self._stored, width)
        x = self.code.emit(f"load {stored}, ptr {address}, align 1", self._stored, width)
        if self._stored == self.kind:
            return x
        cast = {"b": "trunc", "f": "fpext", "i": "sext", "u": "zext"}[self.dtype[0]]
        to = type_of(self.kind, width)
        return self.code.pure(f"{cast} {stored} {x.text} to {to}", self.kind, width)

    def store(self, index: Index, element: Operand) -> None:
        code = self.code
        x = code.convert(element, self.kind, width_of(index))
        if (place := self._address(index)) is None:
            for lane, single in enumerate(lanes(code, index)):
                self.store(single, code.shuffle(x, [lane]))
            return
        if self._stored != self.kind:
            cast = "zext" if self.kind == BOOL else "trunc" if self.kind == INT else "fptrunc"
            to = type_of(self._stored, x.lanes)
            x = code.pure(f"{cast} {x.type} {x.text} to {to}", self._stored, x.lanes)
        code.lines.append(f"store {x.type} {x.text}, ptr {place[0]}, align 1")

    def assign(self, source: Tensor) -> "Buffer":
        # Short rows leave lanes idle, so costly elements are computed for several rows at once.
        across = source.cost >= COSTLY and count(self.shape[1:]) < _LONG_LANES
        # Unrolling what is costly, outside any loop over the steps, only slows the compiler.
        once = source.cost >= COSTLY and self.size < math.inf and self.code.depth == 0
        options = {"widest": _LONG_LANES, "work": _UNROLL_ELEMENTS} if once else {}
        for index in indices(self.code, self.shape, across=across, **options):
            self.store(index, source[index])
        return self

    def arguments(self) -> list[Value]:
        return [self.pointer, *(self.code.convert(size, INT) for size in self.shape)]


class Speculated(Buffer):
    """An integer that is stored only when it changes.

    While it repeats, the processor predicts as much, and starts on whatever reads it next
    without waiting. It is volatile, or LLVM would see that the test makes no difference.
    """

    def __init__(self, code: Code, shape: Sequence[Size], dtype: str) -> None:
        super().__init__(code, shape, "int64")
        super().store((), 0)

    def load(self, index: Index) -> Operand:
        return self.code.emit(f"load volatile i64, ptr {self.pointer.text}", INT)

    def store(self, index: Index, element: Operand) -> None:
        code, value = self.code, self.code.convert(element, INT)
        with code.when(code.compare("ne", value, self.load(()))):
            code.lines.append(f"store volatile i64 {value.text}, ptr {self.pointer.text}")


def count(shape: Sequence[Size]) -> float:
    """The number of elements; infinite if it is not known until the kernel runs."""
    known = [size for size in shape if not isinstance(size, Value)]
    return math.prod(known) if len(known) == len(shape) else math.inf


def common_shape(shapes: Sequence[Sequence[Size]]) -> list[Size]:
    """Broadcast shapes of one rank, preferring sizes that are known now."""

    def rank(size: Size) -> int:
        return 2 if size == 1 else isinstance(size, Value)

    return [min(sizes, key=rank) for sizes in zip(*shapes, strict=True)]


def width_of(index: Index) -> int:
    return max((i.lanes for i in index if isinstance(i, Span)), default=1)


def lanes(code: Code, index: Index) -> Iterator[Index]:
    for lane in range(width_of(index)):
        yield tuple(code.offset(i.start, lane) if isinstance(i, Span) else i for i in index)


def constant(code: Code, array: np.ndarray) -> Tensor:
    array = np.asarray(array)
    if array.size and (array == array.flat[0]).all():
        tensor = Tensor(code, array.shape, array.dtype.name, lambda _: array.flat[0].item())
    else:
        pointer = code.imported(np.ascontiguousarray(array))
        tensor = Buffer(code, array.shape, array.dtype.name, pointer)
    tensor.constant = array
    return tensor


def materialise(tensor: Tensor) -> Buffer:
    if isinstance(tensor, Buffer):
        return tensor
    return Buffer(tensor.code, tensor.shape, tensor.dtype).assign(tensor)


def _positions(code: Code, start: Size, stop: Size, width: int, unroll: bool) -> Iterator[Any]:
    """Visit one axis in spans of `width`, and then whatever is left over."""
    if isinstance(start, int) and isinstance(stop, int):
        whole = stop - (stop - start) % width
        if unroll or whole - start <= width:
            yield from (Span(i, width) if width > 1 else i for i in range(start, whole, width))
        else:
            with code.loop(start, whole, width) as i:
                yield Span(i, width) if width > 1 else i
        while (rest := stop - whole) > 0:
            # LLVM handles wide vectors well only at powers of two.
            lanes = rest if rest <= 4 else 1 << rest.bit_length() - 1
            yield Span(whole, lanes) if lanes > 1 else whole
            whole += lanes
        return
    if width > 1:
        end = code.binary("and", stop, -width, INT)
        with code.loop(start, end, width) as i:
            yield Span(i, width)
        start = end
    with code.loop(start, stop) as i:
        yield i


def indices(
    code: Code,
    shape: Sequence[Size],
    *,
    across: bool = False,
    long_lanes: int = _LONG_LANES,
    widest: int = _WIDEST,
    work: float = 1,
) -> Iterator[Index]:
    """Emit loops over a shape, yielding inside their bodies.

    Lanes run along the last axis, or along the first if it is long and `across` is set. `work`
    is the size of the body, which decides how much is unrolled.
    """
    lane_axis = max((axis for axis, size in enumerate(shape) if size != 1), default=0)
    if across and shape and isinstance(shape[0], Value) and count(shape[1:]) <= _WIDEST:
        lane_axis = 0

    def visit(index: Index) -> Iterator[Index]:
        axis = len(index)
        if axis == len(shape):
            yield index
            return
        size, width = shape[axis], 1
        if axis == lane_axis:
            width = long_lanes if isinstance(size, Value) else widest
        unroll = count(shape[axis:]) * work <= _UNROLL_ELEMENTS and count([size]) <= 16 * width
        for i in _positions(code, 0, size, width, unroll):
            yield from visit((*index, i))

    return visit(())


def _fold_lanes(code: Code, x: Operand, combine: Combine) -> Operand:
    if not isinstance(x, Value) or x.lanes == 1:
        return x
    half = 1 << (x.lanes - 1).bit_length() - 1
    low, high = code.shuffle(x, range(half)), code.shuffle(x, range(half, x.lanes))
    if low.lanes == high.lanes:
        return _fold_lanes(code, combine(low, high), combine)
    return combine(_fold_lanes(code, low, combine), _fold_lanes(code, high, combine))


def _fold_tree(items: list[Operand], combine: Combine) -> Operand:
    if len(items) == 1:
        return items[0]
    half = len(items) // 2
    return combine(_fold_tree(items[:half], combine), _fold_tree(items[half:], combine))


def reduce(
    source: Tensor, axes: Sequence[int], combine: Combine, identity: Operand, dtype: str
) -> Tensor:
    """Reduce over some axes, in the loop order that suits their sizes."""
    code, ndim = source.code, len(source.shape)
    kept = [axis for axis in range(ndim) if axis not in axes]
    shape, folded = [source.shape[a] for a in kept], [source.shape[a] for a in axes]
    order = np.argsort([*kept, *axes])

    def read(outer: Index, inner: Index) -> Value:
        index = tuple((*outer, *inner)[position] for position in order)
        return code.convert(source[index], scalar.kind_for(dtype), width_of(index))

    def fold(outer: Index, inners: Iterator[Index]) -> Operand:
        # A running total in every lane, so that lanes are combined only at the end.
        width = width_of(outer)
        used = 1
        totals = Buffer(code, [max(width, _WIDEST)], dtype)
        totals.store((Span(0, max(width, _WIDEST)),), identity)
        for inner in inners:
            x = read(outer, inner)
            span = (Span(0, x.lanes) if x.lanes > 1 else 0,)
            totals.store(span, combine(x, totals.load(span)))
            used = max(used, x.lanes)
        total = totals.load((Span(0, used) if used > 1 else 0,))
        return total if width > 1 else _fold_lanes(code, total, combine)

    def element(outer: Index) -> Operand:
        width = width_of(outer)
        widest = 1 if width > 1 else _WIDEST if source.cost < COSTLY else _LONG_LANES
        work = width * max(1, source.cost / COSTLY)
        across = width == 1 and source.cost >= COSTLY and count(folded[-1:]) < _LONG_LANES
        long_lanes = _LONG_LANES if width == 1 else 1
        inners = indices(
            code, folded, widest=widest, long_lanes=long_lanes, work=work, across=across
        )
        if 0 < count(folded) <= 16 and count(folded) * work <= _UNROLL_ELEMENTS:
            items = [read(outer, inner) for inner in inners]
            return _fold_tree(
                [_fold_lanes(code, x, combine) if width == 1 else x for x in items], combine
            )
        return fold(outer, inners)

    lazy = Tensor(code, shape, dtype, element, (source.cost + 1) * min(count(folded), 1e6))
    if not shape or count(shape) == 1 or 0 in shape:
        return lazy
    if count(folded) < math.inf:
        if ndim - 1 in axes and count(folded[-1:]) >= _LONG_LANES:
            # Long contiguous rows fill the lanes themselves.
            result = Buffer(code, shape, dtype)
            for index in indices(code, shape, widest=1, long_lanes=1, work=count(folded)):
                result.store(index, lazy[index])
            return result
        return lazy

    # Summing over a long axis: read the source once, or in blocks that stay in the cache.
    result = Buffer(code, shape, dtype).assign(Tensor(code, shape, dtype, lambda _: identity))
    if count(shape) <= 2 * _WIDEST or len(folded) > 1:
        for inner in indices(code, folded, widest=1, long_lanes=1, work=count(shape)):
            for outer in indices(code, shape):
                result.store(outer, combine(read(outer, inner), result.load(outer)))
        return result
    with code.loop(0, folded[0], _ROWS_IN_CACHE) as start:
        stop = scalar.minimum(code, INT, code.offset(start, _ROWS_IN_CACHE), folded[0])
        for last in indices(code, shape[-1:], work=math.inf):
            for rest in indices(code, shape[:-1], widest=1, long_lanes=1, work=math.inf):
                outer = (*rest, *last)
                rows = ((row,) for row in _positions(code, start, stop, 1, False))  # type: ignore[arg-type]
                result.store(outer, combine(fold(outer, rows), result.load(outer)))
    return result
