"""Write LLVM instructions as text, with explicit SIMD lanes."""

import platform
import struct
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

FLOAT, INT, BOOL = "double", "i64", "i1"
_STACK_BYTES = 2048
_HUGE_PAGE_BYTES = 1 << 22
_MADV_HUGEPAGE = 14
_FLUSH_TO_ZERO = 1 << 15


class UnsupportedGraph(NotImplementedError):
    """The generator cannot take this graph, so PyTensor's own backend must."""


class Value(NamedTuple):
    """A register, holding one number or one in each lane."""

    text: str
    kind: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_of(self.kind, self.lanes)


type Operand = Value | float | int | bool
type Size = Value | int


def type_of(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def kind_of(x: Operand) -> str:
    if isinstance(x, Value):
        return x.kind
    return BOOL if isinstance(x, bool) else INT if isinstance(x, int) else FLOAT


def lanes_of(*operands: Operand) -> int:
    return max(x.lanes if isinstance(x, Value) else 1 for x in operands)


class Code:
    """The body of one function ``i64 (ptr %imports, ptr %args)``, which returns 0 on success.

    `unchecked` is that of `Kernel`.
    """

    def __init__(self, unchecked: bool = False) -> None:
        self.unchecked = unchecked
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.imports: list[Any] = [None]  # Entry 0 becomes the function's own address.
        self.arguments: set[Value] = set()
        self._scopes: list[dict[Hashable, Any]] = [{}]
        self._start: tuple[list[str], list[dict[Hashable, Any]]] = [], [{}]
        self._count = 0
        self._heap = "0"

    @property
    def depth(self) -> int:
        """How many loops and conditions enclose the next instruction."""
        return len(self._scopes) - 1

    def name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Reuse what this block, or one around it, has already computed."""
        for scope in reversed(self._scopes):
            if key in scope:
                return scope[key]
        self._scopes[-1][key] = result = make()
        return result

    def emit(self, instruction: str, kind: str, lanes: int = 1, *, early: bool = False) -> Value:
        register = f"%{self.name()}"
        (self.prologue if early else self.lines).append(f"{register} = {instruction}")
        return Value(register, kind, lanes)

    def pure(self, instruction: str, kind: str, lanes: int = 1) -> Value:
        return self.once(instruction, lambda: self.emit(instruction, kind, lanes))

    def convert(self, x: Operand, kind: str, lanes: int = 1) -> Value:
        """Cast to `kind` and repeat over `lanes`."""
        if not isinstance(x, Value):
            text = f"0x{struct.pack('>d', x).hex()}" if kind == FLOAT else str(int(x))
            text = str(bool(x)).lower() if kind == BOOL else text
            return Value(text if lanes == 1 else f"splat ({kind} {text})", kind, lanes)
        if x.kind != kind and kind == BOOL:
            x = self.compare("ne", x, 0)
        elif x.kind != kind:
            cast = {FLOAT: "fptosi", INT: "sitofp", BOOL: "zext" if kind == INT else "uitofp"}
            to = type_of(kind, x.lanes)
            x, given = self.pure(f"{cast[x.kind]} {x.type} {x.text} to {to}", kind, x.lanes), x
            if given.kind == FLOAT:  # LLVM leaves the others undefined, which no test could catch.
                fits = self.compare("lt", self.intrinsic("fabs", given), 2.0**63)
                x = self.select(fits, x, -(2**63), INT)
        return x if x.lanes == lanes else self.shuffle(self.pack([x], lanes), [0] * lanes)

    def narrow(self, x: Value, dtype: str) -> Value:
        """Round or wrap as storing in `dtype` would."""
        bits = 8 * np.dtype(dtype).itemsize
        if bits == 64 or x.kind == BOOL:
            return x
        kind = "float" if x.kind == FLOAT else f"i{bits}"
        down = "fptrunc" if x.kind == FLOAT else "trunc"
        up = {"f": "fpext", "i": "sext", "u": "zext"}[dtype[0]]
        short = self.pure(f"{down} {x.type} {x.text} to {type_of(kind, x.lanes)}", kind, x.lanes)
        return self.pure(f"{up} {short.type} {short.text} to {x.type}", x.kind, x.lanes)

    def binary(self, operation: str, a: Operand, b: Operand, kind: str) -> Value:
        lanes = lanes_of(a, b)
        a, b = self.convert(a, kind, lanes), self.convert(b, kind, lanes)
        return self.pure(f"{operation} {a.type} {a.text}, {b.text}", kind, lanes)

    def compare(self, relation: str, a: Operand, b: Operand) -> Value:
        if FLOAT in (kind_of(a), kind_of(b)):
            test, kind = f"fcmp {'u' if relation == 'ne' else 'o'}{relation}", FLOAT
        else:
            test, kind = f"icmp {'' if relation in ('eq', 'ne') else 's'}{relation}", INT
        return self.binary(test, a, b, kind)._replace(kind=BOOL)

    def select(self, condition: Operand, a: Operand, b: Operand, kind: str = FLOAT) -> Value:
        lanes = lanes_of(condition, a, b)
        a, b = self.convert(a, kind, lanes), self.convert(b, kind, lanes)
        test = self.convert(condition, BOOL, lanes_of(condition))
        arms = f"{a.type} {a.text}, {a.type} {b.text}"
        return self.pure(f"select {test.type} {test.text}, {arms}", kind, lanes)

    def bitcast(self, x: Value, kind: str) -> Value:
        return self.pure(f"bitcast {x.type} {x.text} to {type_of(kind, x.lanes)}", kind, x.lanes)

    def offset(self, base: Size, index: Size, stride: Size = 1) -> Size:
        """Compute ``base + index * stride``, now if possible."""
        if isinstance(index, int) and isinstance(stride, int):
            term: Size = index * stride
        elif 0 in (index, stride):
            term = 0
        else:
            term = index if stride == 1 else self.binary("mul nsw", index, stride, INT)
        if isinstance(base, int) and isinstance(term, int):
            return base + term
        return term if base == 0 else base if term == 0 else self.binary("add nsw", base, term, INT)

    def pack(self, items: Sequence[Value], lanes: int | None = None) -> Value:
        kind = items[0].kind
        vector = Value("poison", kind, lanes or len(items))
        for lane, item in enumerate(items):
            text = f"insertelement {vector.type} {vector.text}, {kind} {item.text}, i32 {lane}"
            vector = self.pure(text, kind, vector.lanes)
        return vector

    def shuffle(self, x: Value, lanes: Sequence[int]) -> Value:
        if x.lanes == 1:
            return x
        if len(lanes) == 1:
            return self.pure(f"extractelement {x.type} {x.text}, i32 {lanes[0]}", x.kind)
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        text = f"shufflevector {x.type} {x.text}, {x.type} poison, {mask}"
        return self.pure(text, x.kind, len(lanes))

    def first_lane(self, mask: Value, otherwise: int) -> Value:
        """The number of the first lane that is true."""
        bits = self.pure(f"bitcast {mask.type} {mask.text} to i{mask.lanes}", f"i{mask.lanes}")
        bits = self.pure(f"zext {bits.type} {bits.text} to i64", INT)
        self.declarations["declare i64 @llvm.cttz.i64(i64, i1)"] = None
        lane = self.pure(f"call i64 @llvm.cttz.i64(i64 {bits.text}, i1 false)", INT)
        return self.select(self.compare("eq", bits, 0), otherwise, lane, INT)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """Call one of LLVM's floating-point functions."""
        lanes = lanes_of(*operands)
        values = [self.convert(x, FLOAT, lanes) for x in operands]
        function = f"{values[0].type} @llvm.{name}.{f'v{lanes}' if lanes > 1 else ''}f64"
        self.declarations[f"declare {function}({', '.join(x.type for x in values)})"] = None
        listed = ", ".join(f"{x.type} {x.text}" for x in values)
        return self.pure(f"call {function}({listed})", FLOAT, lanes)

    def slot(self, table: str, position: int, kind: str, *, early: bool = False) -> Value:
        """Read one 64-bit entry of a table."""
        address = self.emit(f"getelementptr i64, ptr {table}, i64 {position}", "ptr", early=early)
        return self.emit(f"load {kind}, ptr {address.text}", kind, early=early)

    def imported(self, item: Any) -> Value:
        """Load an address that is only known in the running process."""
        self.imports.append(item)
        return self.slot("%imports", len(self.imports) - 1, "ptr", early=True)

    def call(self, closure: Value, arguments: Sequence[Value]) -> None:
        """Call another function of this kind, given its table of imports."""
        table = self.emit(f"alloca i64, i64 {len(arguments)}", "ptr", early=True)
        for position, argument in enumerate(arguments):
            address = self.emit(f"getelementptr i64, ptr {table.text}, i64 {position}", "ptr")
            self.lines.append(f"store {argument.kind} {argument.text}, ptr {address.text}")
        function = self.slot(closure.text, 0, "ptr")
        status = self.emit(f"call i64 {function.text}(ptr {closure.text}, ptr {table.text})", INT)
        failed, after = self.compare("ne", status, 0), self.name()
        self.lines += [f"br i1 {failed.text}, label %fail, label %{after}", f"{after}:"]

    def allocate(self, shape: Sequence[Size], itemsize: int) -> Value:
        """Reserve memory for the whole call: on the stack, or in one block from ``malloc``."""
        count = itemsize
        for size in shape:
            count *= size if isinstance(size, int) else 1
        dynamic = [size for size in shape if isinstance(size, Value)]
        if not dynamic and count <= _STACK_BYTES:
            return self.emit(f"alloca [{count} x i8], align 32", "ptr", early=True)
        if not self.arguments.issuperset(dynamic):
            raise UnsupportedGraph("a shape is not one of the inputs' shapes")
        start, total = self._heap, str(count)
        steps = [f"mul i64 {{}}, {size.text}" for size in dynamic]
        # An odd number of cache lines apart, so that arrays walked together do not alias.
        for step in [*steps, "add i64 {}, 383", "and i64 {}, -64", f"add i64 {{}}, {start}"]:
            total = self.emit(step.format(total), INT, early=True).text
        self._heap = total
        return self.emit(f"getelementptr i8, ptr %heap, i64 {start}", "ptr")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self.name(), self.name()
        self.lines += [f"br i1 {condition.text}, label %{body}, label %{after}", f"{body}:"]
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.lines += [f"br label %{after}", f"{after}:"]

    @contextmanager
    def at_start(self, wanted: bool) -> Iterator[None]:
        """If `wanted`, emit ahead of everything but the arguments."""
        here = self.lines, self._scopes
        self.lines, self._scopes = self._start if wanted else here
        yield
        self.lines, self._scopes = here

    @contextmanager
    def flushing(self) -> Iterator[None]:
        """Round results below 2e-308 to zero. x86 can take a hundred times longer over them."""
        if platform.machine().lower() not in ("x86_64", "amd64"):
            yield
            return
        for name in ("stmxcsr", "ldmxcsr"):
            self.declarations[f"declare void @llvm.x86.sse.{name}(ptr)"] = None
        saved, changed = (self.emit("alloca i32", "ptr", early=True).text for _ in range(2))
        self.lines.append(f"call void @llvm.x86.sse.stmxcsr(ptr {saved})")
        mode = self.emit(f"load i32, ptr {saved}", "i32")
        mode = self.emit(f"or i32 {mode.text}, {_FLUSH_TO_ZERO}", "i32")
        self.lines.append(f"store i32 {mode.text}, ptr {changed}")
        self.lines.append(f"call void @llvm.x86.sse.ldmxcsr(ptr {changed})")
        yield
        self.lines.append(f"call void @llvm.x86.sse.ldmxcsr(ptr {saved})")

    @contextmanager
    def loop(self, start: Size, stop: Size, step: int = 1) -> Iterator[Value]:
        counter = self.emit("alloca i64", "ptr", early=True).text
        head = self.name()
        first = self.convert(start, INT).text
        self.lines += [f"store i64 {first}, ptr {counter}", f"br label %{head}", f"{head}:"]
        index = self.emit(f"load i64, ptr {counter}", INT)
        with self.when(self.compare("lt", index, stop)):
            yield index
            following = self.binary("add nsw", index, step, INT)
            self.lines.append(f"store i64 {following.text}, ptr {counter}")
        # Loops are already shaped for SIMD; LLVM's own attempts only slow the compile.
        node = f"!{self.name()[1:]}"
        self.declarations[f'{node} = distinct !{{{node}, !{{!"llvm.loop.disable_nonforced"}}}}'] = (
            None
        )
        self.lines[-2] = f"br label %{head}, !llvm.loop {node}"

    def text(self, name: str) -> str:
        """Return the finished module."""
        heap = [
            f"%bytes = add i64 {self._heap}, 4096",
            "%block = call ptr @malloc(i64 %bytes)",
            "%padded = getelementptr i8, ptr %block, i64 4095",
            "%heap = call ptr @llvm.ptrmask.p0.i64(ptr %padded, i64 -4096)",
            "%empty = icmp eq ptr %block, null",
            "br i1 %empty, label %fail, label %allocated",
            "allocated:",
        ]
        if sys.platform == "linux" and self._heap != "0":
            # As NumPy does: faulting in small pages would cost more than the arithmetic.
            heap += [
                f"%large = icmp sgt i64 %bytes, {_HUGE_PAGE_BYTES}",
                "br i1 %large, label %advise, label %start",
                "advise:",
                f"call i32 @madvise(ptr %heap, i64 {self._heap}, i32 {_MADV_HUGEPAGE})",
                "br label %start",
                "start:",
            ]
        return "\n".join(
            [
                "declare ptr @malloc(i64)",
                "declare void @free(ptr)",
                "declare i32 @madvise(ptr, i64, i32)",
                "declare ptr @llvm.ptrmask.p0.i64(ptr, i64)",
                *self.declarations,
                f"define i64 @{name}(ptr %imports, ptr %args) noinline {{",
                *self.prologue,
                *heap,
                *self._start[0],
                *self.lines,
                "call void @free(ptr %block)\nret i64 0",
                "fail:\ncall void @free(ptr %block)\nret i64 1\n}",
            ]
        )
