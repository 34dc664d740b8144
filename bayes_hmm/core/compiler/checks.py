"""The tests that keep a kernel inside its arrays. A failed one raises in the caller."""

import math
from collections.abc import Sequence
from typing import Any

from bayes_hmm.core.compiler.ir import BOOL, INT, Code, Operand, Size, Value
from bayes_hmm.core.compiler.native import Callback
from bayes_hmm.core.compiler.tensor import Tensor, reduce

_UNEQUAL = "Arrays that must have the same length along an axis have lengths {} and {}"
_OUTSIDE = "An index is out of bounds for an axis with size {}"


def require(
    code: Code, condition: Operand, error: type[Exception], message: str, *sizes: Size
) -> None:
    """Raise unless `condition` holds: now, if it is known. `sizes` fill the message's braces."""

    def fail(found: Any) -> None:
        raise error(message.format(*found[: len(sizes)]) if sizes else message)

    def emit() -> None:
        with code.when(code.binary("xor", condition, True, BOOL)):
            code.call(code.imported(Callback(fail)), [code.convert(n, INT) for n in sizes])

    if isinstance(condition, Value):
        code.once((condition, "required"), emit)
    elif not condition:
        fail(sizes)


def require_equal(code: Code, a: Size, b: Size) -> None:
    """The inputs' own lengths are compared before anything is read."""
    if a == b:
        return
    if not isinstance(a, Value) and not isinstance(b, Value):
        require(code, False, ValueError, _UNEQUAL, a, b)
    with code.at_start(all(not isinstance(n, Value) or n in code.arguments for n in (a, b))):
        require(code, code.compare("eq", a, b), ValueError, _UNEQUAL, a, b)


def require_shape(x: Tensor, shape: Sequence[Size]) -> None:
    for own, wanted in zip(x.shape, shape, strict=True):
        require_equal(x.code, own, wanted)


def require_at_least(code: Code, size: Size, least: int, message: str) -> None:
    enough = code.compare("ge", size, least) if isinstance(size, Value) else size >= least
    require(code, enough, ValueError, message)


def require_within(positions: Tensor, length: Size) -> None:
    """Each position must be from ``-length`` to ``length - 1``."""
    code = positions.code
    if code.unchecked:
        return
    if positions.constant is not None and not isinstance(length, Value):
        known = positions.constant.astype("int64")
        inside: Operand = bool(((known >= -length) & (known < length)).all())
    else:

        def both(a: Operand, b: Operand) -> Operand:
            return code.binary("and", a, b, INT)

        def fits(index: tuple) -> Operand:
            at, least = positions[index], code.binary("sub", 0, length, INT)
            return both(code.compare("ge", at, least), code.compare("lt", at, length))

        each = Tensor(code, positions.shape, "int64", fits, positions.cost + 1)
        inside = code.convert(reduce(each, range(len(each.shape)), both, 1, "int64")[()], BOOL)
    require(code, inside, IndexError, _OUTSIDE, length)


def require_same_size(x: Tensor, shape: Sequence[Size]) -> None:
    def total(sizes: Sequence[Size]) -> Size:
        product: Size = math.prod(n for n in sizes if not isinstance(n, Value))
        for size in sizes:
            product = x.code.offset(0, size, product) if isinstance(size, Value) else product
        return product

    require_equal(x.code, total(x.shape), total(shape))
