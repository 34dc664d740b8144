"""PyTensor's scalar ops as instructions, with an ``exp`` and a ``log`` that fill SIMD lanes."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from bayes_hmm.core.compiler.ir import BOOL, FLOAT, INT, Code, Operand, Value, lanes_of

type Rule = Callable[..., Operand]

# ln 2 in two parts, the first with trailing zeros so that its multiples are exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Adding this leaves a float's nearest integer in its low bits.
_ROUND = 1.5 * 2.0**52
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


def kind_for(dtype: str) -> str:
    """All arithmetic is in 64 bits, whatever the storage."""
    return BOOL if dtype == "bool" else FLOAT if dtype.startswith("float") else INT


def _arithmetic(name: str, for_bool: str) -> Rule:
    def rule(code: Code, kind: str, *operands: Operand) -> Operand:
        operation = {FLOAT: f"f{name} contract nsz", INT: name, BOOL: for_bool}[kind]
        return reduce(lambda a, b: code.binary(operation, a, b, kind), operands)

    return rule


add, subtract, multiply = (_arithmetic(*x) for x in [("add", "or"), ("sub", "xor"), ("mul", "and")])


def _divide(code: Code, kind: str, a: Operand, b: Operand) -> Operand:
    return code.binary("fdiv", a, b, FLOAT)


def _polynomial(code: Code, x: Operand, coefficients: Sequence[Operand]) -> Operand:
    """Estrin's scheme, whose chain of dependent operations is much shorter than Horner's."""
    if len(coefficients) == 1:
        return coefficients[0]
    pairs = zip(coefficients[::2], coefficients[1::2], strict=False)
    halved = [code.intrinsic("fmuladd", high, x, low) for low, high in pairs]
    odd_one = coefficients[len(halved) * 2 :]
    return _polynomial(code, multiply(code, FLOAT, x, x), [*halved, *odd_one])


def _exp(code: Code, kind: str, x: Operand) -> Operand:
    """Within 2 ulp; results below 4e-308, where floats lose digits, are zero."""
    if lanes_of(x) == 1:
        return code.intrinsic("exp", x)
    x = code.select(code.compare("gt", x, 710.0), 710.0, x)
    rounded = code.intrinsic("fmuladd", x, 1 / math.log(2), _ROUND + 1022)
    n = code.binary("fsub", rounded, _ROUND + 1022, FLOAT)
    rest = code.intrinsic("fmuladd", n, -_LN2_LOW, code.intrinsic("fmuladd", n, -_LN2_HIGH, x))
    # Twice the series and half the power, so that the largest powers do not overflow early.
    series = _polynomial(code, rest, [2 / math.factorial(i) for i in range(1, 14)])
    power = code.bitcast(code.binary("shl", code.bitcast(rounded, INT), 52, INT), FLOAT)
    result = multiply(code, FLOAT, code.intrinsic("fmuladd", series, rest, 2.0), power)
    return code.select(code.compare("lt", x, -707.7), 0.0, result)


def _log(code: Code, kind: str, x: Operand) -> Operand:
    if lanes_of(x) == 1:
        return code.intrinsic("log", x)
    subnormal = code.compare("lt", x, 2.0**-1022)
    scaled = code.select(subnormal, multiply(code, FLOAT, x, 2.0**54), x)
    # Split into 2^n m, with m between sqrt(1/2) and sqrt(2).
    bits = code.binary("add", code.bitcast(scaled, INT), (1023 << 52) - _SQRT_HALF_BITS, INT)
    biased = code.binary("or", code.binary("lshr", bits, 52, INT), (1023 + 52) << 52, INT)
    bias = code.select(subnormal, 2.0**52 + 1023 + 54, 2.0**52 + 1023)
    n = code.binary("fsub", code.bitcast(biased, FLOAT), bias, FLOAT)
    fraction = code.binary("and", bits, (1 << 52) - 1, INT)
    m = code.bitcast(code.binary("add", fraction, _SQRT_HALF_BITS, INT), FLOAT)
    s = _divide(code, FLOAT, subtract(code, FLOAT, m, 1.0), add(code, FLOAT, m, 1.0))
    series = _polynomial(code, multiply(code, FLOAT, s, s), [2 / i for i in range(1, 21, 2)])
    result = code.intrinsic("fmuladd", n, math.log(2), multiply(code, FLOAT, s, series))
    result = code.select(code.compare("lt", x, math.inf), result, x)
    edge = code.select(code.compare("eq", x, 0.0), -math.inf, math.nan)
    return code.select(code.compare("gt", x, 0.0), result, edge)


def _log1p(code: Code, kind: str, x: Operand) -> Operand:
    """Correct ``log(1 + x)`` by what rounding the sum lost."""
    total = code.binary("fadd", x, 1.0, FLOAT)
    lost = code.binary("fsub", x, code.binary("fsub", total, 1.0, FLOAT), FLOAT)
    small = code.compare("lt", code.intrinsic("fabs", x), 1.0)
    correction = code.select(small, _divide(code, FLOAT, lost, total), 0.0)
    return add(code, FLOAT, _log(code, FLOAT, total), correction)


def _power(code: Code, kind: str, x: Operand, exponent: Operand) -> Operand:
    if not isinstance(exponent, Value) and exponent in (-3, -2, -1, 1, 2, 3, 4):
        product = multiply(code, kind, *[x] * abs(int(exponent)))
        return product if exponent > 0 else _divide(code, kind, 1.0, product)
    return code.intrinsic("sqrt", x) if exponent == 0.5 else code.intrinsic("pow", x, exponent)


def _extreme(relation: str) -> Rule:
    """The comparison is one SIMD instruction, but keeps a NaN only in its second operand."""

    def rule(code: Code, kind: str, *operands: Operand) -> Operand:
        def pair(a: Operand, b: Operand) -> Operand:
            best = code.select(code.compare(relation, a, b), a, b, kind)
            if kind != FLOAT or code.unchecked or not (isinstance(a, Value) or math.isnan(a)):
                return best
            return code.select(code.compare("ne", a, a), a, best)

        return reduce(pair, sorted(operands, key=lambda x: isinstance(x, Value)))

    return rule


maximum, minimum = _extreme("gt"), _extreme("lt")


def _clip(code: Code, kind: str, x: Operand, low: Operand, high: Operand) -> Operand:
    capped = code.select(code.compare("gt", x, high), high, x, kind)
    return code.select(code.compare("lt", x, low), low, capped, kind)


def _negative(code: Code, kind: str, x: Operand) -> Operand:
    return code.binary("fsub", -0.0, x, FLOAT) if kind == FLOAT else subtract(code, kind, 0, x)


def _absolute(code: Code, kind: str, x: Operand) -> Operand:
    if kind == FLOAT:
        return code.intrinsic("fabs", x)
    return code.select(code.compare("lt", x, 0), _negative(code, kind, x), x, kind)


def _sign(code: Code, kind: str, x: Operand) -> Operand:
    rest = code.select(code.compare("lt", x, 0), -1, x, kind)  # Zero and NaN stay.
    return code.select(code.compare("gt", x, 0), 1, rest, kind)


def _sigmoid(code: Code, kind: str, x: Operand) -> Operand:
    odds = _exp(code, FLOAT, subtract(code, FLOAT, 0.0, x))
    return _divide(code, FLOAT, 1.0, add(code, FLOAT, 1.0, odds))


def _softplus(code: Code, kind: str, x: Operand) -> Operand:
    tail = _exp(code, FLOAT, subtract(code, FLOAT, 0.0, code.intrinsic("fabs", x)))
    return add(code, FLOAT, maximum(code, FLOAT, 0.0, x), _log1p(code, FLOAT, tail))


def _bitwise(name: str) -> Rule:
    return lambda code, kind, *xs: reduce(lambda a, b: code.binary(name, a, b, kind), xs)


def _comparison(relation: str, code: Code, kind: str, a: Operand, b: Operand) -> Operand:
    return code.compare(relation, a, b)


def _intrinsic(name: str, code: Code, kind: str, x: Operand) -> Operand:
    return code.intrinsic(name, x) if kind == FLOAT else x  # An integer is its own floor.


RULES: dict[str, Rule] = {
    "Add": add,
    "Sub": subtract,
    "Mul": multiply,
    "TrueDiv": _divide,
    "Pow": _power,
    "Exp": _exp,
    "Log": _log,
    "Log1p": _log1p,
    "Sigmoid": _sigmoid,
    "Softplus": _softplus,
    "Maximum": maximum,
    "Minimum": minimum,
    "Neg": _negative,
    "Sqr": lambda code, kind, x: multiply(code, kind, x, x),
    "Reciprocal": lambda code, kind, x: _divide(code, kind, 1.0, x),
    "Clip": _clip,
    "Sign": _sign,
    "Switch": lambda code, kind, test, a, b: code.select(test, a, b, kind),
    "Invert": lambda code, kind, x: code.binary("xor", x, -1, kind),
    "IsNan": lambda code, kind, x: code.compare("ne", x, x),
    "IsInf": lambda code, kind, x: code.compare("eq", code.intrinsic("fabs", x), math.inf),
    "Cast": lambda code, kind, x: x,
    "Identity": lambda code, kind, x: x,
    "NEQ": partial(_comparison, "ne"),
    "Abs": _absolute,
    **{name: partial(_comparison, name.lower()) for name in ("EQ", "LT", "LE", "GT", "GE")},
    **{name: _bitwise(name.lower()) for name in ("AND", "OR", "XOR")},
    **{name: partial(_intrinsic, name.lower()) for name in ("Sqrt", "Floor", "Ceil", "Sin", "Cos")},
}
_COSTLY = {"Exp", "Log", "Log1p", "Sigmoid", "Softplus", "Sin", "Cos"}


@cache
def _special_function(name: str, arity: int) -> int | None:
    """Find the address of a SciPy special function on doubles."""
    from numba.extending import get_cython_function_address
    from scipy.special import cython_special

    capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    wanted = f"double ({'double, ' * arity}int __pyx_skip_dispatch)".encode()
    for symbol, capsule in cython_special.__pyx_capi__.items():
        plain = symbol.removeprefix("__pyx_fuse_").lstrip("0123456789_")
        if plain == name and capsule_name(capsule) == wanted:
            return get_cython_function_address(cython_special.__name__, symbol)
    return None


def _call_special(address: int, code: Code, kind: str, *operands: Operand) -> Operand:
    function, lanes = code.imported(address), lanes_of(*operands)
    values = [code.convert(x, FLOAT, lanes) for x in operands]
    results = []
    for lane in range(lanes):
        listed = "".join(f"double {code.shuffle(x, [lane]).text}, " for x in values)
        call = f"call double {function.text}({listed}i32 0) nounwind willreturn memory(none)"
        results.append(code.pure(call, FLOAT))
    return code.pack(results) if lanes > 1 else results[0]


def name_of(scalar_op: Any) -> str | None:
    """The name of one of PyTensor's own scalar ops. A user's may have the same."""
    kind = type(scalar_op)
    return kind.__name__ if kind.__module__.startswith("pytensor.") else None


def rule_for(scalar_op: Any) -> tuple[Rule, bool] | None:
    """Return how to emit a scalar op and whether it is costly, or None if it cannot be."""
    if (name := name_of(scalar_op)) in RULES:
        return RULES[name], name in _COSTLY
    function, arity, _ = getattr(scalar_op, "nfunc_spec", None) or ("", 0, 0)
    if name and (function.startswith("scipy.special.") or function == "expm1"):
        address = _special_function(function.rpartition(".")[2], arity)
        return (partial(_call_special, address), True) if address else None
    return None


def apply(code: Code, scalar_op: Any, rule: Rule, dtype: str, *operands: Operand) -> Operand:
    """Emit one scalar op, or work it out now if its operands are known."""
    if not any(isinstance(x, Value) for x in operands):
        with np.errstate(all="ignore"):
            known = scalar_op.impl(*(np.asarray(x)[()] for x in operands))
            return np.asarray(known).astype(dtype).item()
    result = rule(code, kind_for(dtype), *operands)
    return code.narrow(code.convert(result, kind_for(dtype), lanes_of(result)), dtype)
