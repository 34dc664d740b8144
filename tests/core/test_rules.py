"""Every lowering rule against PyTensor's own evaluation, and the checks that fence a kernel."""

from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pymc.distributions.dist_math import check_parameters
from pymc.logprob.utils import ParameterValueError
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.gradient import disconnected_grad
from pytensor.graph.traversal import toposort
from pytensor.raise_op import Assert
from pytensor.scalar import UnaryScalarOp, identity
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.shape import Shape_i

from bayes_hmm import core
from bayes_hmm.core.compiler import Kernel, UnsupportedGraph, recur, scalar
from bayes_hmm.core.compiler.graph import lower
from bayes_hmm.core.compiler.linalg import inverse_cholesky, solve
from bayes_hmm.core.ops import Form, Forward

slow = pytest.mark.slow
EDGES = [np.nan, np.inf, -np.inf, 0.0, 1.0, -1.0, 0.5, 1e30, -1e-30]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def random(rng, variable, length):
    shape, dtype = [length if n is None else n for n in variable.type.shape], variable.dtype
    if variable.name == "index":
        return rng.integers(-3 * dtype.startswith("int"), 3, shape).astype(dtype)
    if variable.name == "positive":
        return rng.uniform(0.1, 1, shape)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if dtype.startswith("float"):
        edge = rng.random(shape) < rng.choice([0, 0.1, 0.6])
        return np.where(edge, rng.choice(EDGES, shape), 3 * rng.normal(size=shape)).astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = rng.choice(np.array([low, high, 0, 1, 2], dtype), shape)
    return np.where(rng.random(shape) < 0.4, edges, rng.integers(low, high, shape, dtype))


def tensor(*shape, dtype="float64", name=None):
    return pt.tensor(name, dtype=dtype, shape=shape)


def arithmetic(dtype):
    x, y, z = (tensor(None, dtype=dtype) for _ in range(3))
    outputs = [x + y, x * y, pt.maximum(x, y), pt.minimum(x, y), pt.maximum(x, 1), pt.minimum(1, x)]
    outputs += [x < y, x <= y, x > y, x >= y, pt.eq(x, y), pt.neq(x, y), pt.switch(x, y, z)]
    outputs += [abs(x), pt.clip(x, y, z), pt.second(x, y), Elemwise(identity)(x)]
    if dtype != "bool":
        outputs += [x - y, -x, pt.sign(x), pt.sqr(x), x**2, x**3, pt.floor(x), pt.ceil(x), x / y]
        outputs += [x * y < z, -x > 0, (x + y).astype("float64")]  # These see what was not stored.
    if dtype.startswith("float"):
        outputs += [x**y, x**-2, x**0.5, pt.reciprocal(x), pt.isnan(x), pt.isinf(x)]
        return [x, y, z], [*outputs, pt.maximum(x, np.nan), pt.clip(x, np.nan, 1)]
    return [x, y, z], [*outputs, x & y, x | y, x ^ y, ~x, x ** (y & 7) if dtype != "bool" else x]


def functions():
    x = tensor(None)
    names = ["exp", "log", "log1p", "expm1", "sigmoid", "softplus", "sqrt", "sin", "cos"]
    names += ["gammaln", "erf", "psi", "i0", "tanh"]
    return [x], [*(getattr(pt, name)(x) for name in names), x / np.array([3.0]), 1 / -x]


def casts(dtypes):
    x, whole, flag = tensor(None), tensor(None, dtype="int64"), tensor(None, dtype="bool")
    small = pt.switch(abs(x) < 100, x, 0)  # Beyond an integer's range, NumPy promises nothing.
    outputs = [x.astype("float32"), x.astype("bool"), whole.astype("float32"), small.astype("int8")]
    outputs += [small.astype("int64"), flag.astype("float32"), flag.astype("uint8")]
    outputs += [whole.astype(dtype) for dtype in dtypes]
    return [x, whole, flag], [*outputs, *(y.astype("float64") for y in outputs if y.ndim)]


def reductions(dtype, width):
    x = tensor(None, width, dtype=dtype)
    outputs = [x.sum(0), x.sum(1), x.sum(), x.prod(1), x.all(1), x.any(0), x.max(1), x.min(1)]
    if dtype.startswith("int"):
        outputs += [x.sum(0, dtype=dtype) < 0, CAReduce(pytensor.scalar.xor, axis=1)(x)]
    return [x], outputs


def extremes(dtype):
    x, table, column = tensor(None, 2, dtype=dtype), tensor(5, 3, dtype=dtype), tensor(37, 1)
    outputs = [x.max(0), x.min(0), x.max(), table.max(0), table.min(), column.max()]
    return [x, table, column], [*outputs, table.argmax(0), table.argmax(1), column.argmax(0)]


def indexing():
    x, table, none = tensor(None, 3), tensor(3, 4), tensor(0, 4)
    at, rows = tensor(dtype="int8", name="index"), tensor(None, dtype="int64", name="index")
    unsigned = tensor(None, dtype="uint32", name="index")
    outputs = [x[::-1], x[:, at], x[:, ::-2], x[:, 5:], table[at, 1:], table[-1], table[:, [0, 2]]]
    outputs += [table[rows], table[unsigned], table[rows, 1:3], table.T[:3][rows].inc(x)]
    outputs += [x[:, at].set(1.0), x[:, ::2].inc(x[:, :1]), table[[2, 0]].set(table[:2])]
    outputs += [pt.join(1, x, x[:, :1]), pt.join(0, table, none), none.sum(0), none.T @ none]
    outputs += [pt.join(0, at[None], [300]), pt.join(0, at[None], table[0]), pt.stack([at, at])]
    return [x, table, none, at, rows, unsigned], [*outputs, *pt.split(x, [1, 0, 2], axis=1)]


def shapes():
    x, table, number = tensor(None, 4), tensor(4, 6), tensor()
    outputs = [x.T, x[:, None] + table.T, x.shape, Shape_i(0)(x)]
    outputs += [pt.alloc(table[0], x.shape[0], 6), pt.arange(x.shape[0]), table.reshape([-1, 3])]
    outputs += [
        x.reshape([x.shape[0], 2, 2]),
        pt.specify_shape(x, (x.shape[0], 4)),
        disconnected_grad(x),
    ]
    outputs += [pt.tensor_from_scalar(-pt.scalar_from_tensor(number)), Assert()(x, x.shape[0] >= 0)]
    inner = table.type()
    return [x, table, number], [*outputs, OpFromGraph([inner], [inner + 1], inline=True)(table)]


def algebra():
    x, table, stack = tensor(None, 3), tensor(3, 5), tensor(None, 2, 3)
    roots, b = tensor(2, 4, 4, name="positive"), tensor(4, name="positive")
    outputs = [x @ table, pt.dot(x.T, x), stack @ table, x @ table[:, 0], solve(roots[0], b)]
    definite = roots @ roots.mT + np.eye(4)
    outputs += [inverse_cholesky(definite), pt.linalg.cholesky(definite), pt.cumsum(x, 0)]
    return [x, table, stack, roots, b], outputs


def scans():
    x, moves = tensor(None, 2), tensor(2, 2, name="positive")
    last, rows = recur(lambda now, sums: ([sums[0] + now[0]], sums), [(x, 1)], [moves[0]])
    return [x, moves], [*last, *rows, *core.viterbi(moves[0], moves, x)]


CASES = {
    **{dtype: (arithmetic, dtype) for dtype in ["float64", "float32", "bool", *INTEGERS]},
    "functions": (functions,),
    "casts": (casts, INTEGERS),
    **{
        f"reductions {dtype} {width}": (reductions, dtype, width)
        for dtype, width in [("float64", 3), ("float64", 41), ("int8", 19), ("bool", 2)]
    },
    **{f"extremes {dtype}": (extremes, dtype) for dtype in ["float64", "int8", "uint16", "bool"]},
    "indexing": (indexing,),
    "shapes": (shapes,),
    "algebra": (algebra,),
    "scans": (scans,),
}
QUICK = ["float64", "int8", "casts", "extremes float64", "indexing"]


@cache
def graph(name):
    make, *arguments = CASES[name]
    return make(*arguments)


def plain(inputs, outputs):
    with pytensor.config.change_flags(cxx=""):
        mode = Mode("py", "minimum_compile")
        return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in QUICK else slow) for x in CASES])
def test_kernel_equals_pytensor(name):
    inputs, outputs = graph(name)
    kernel, reference = Kernel(inputs, outputs).call, plain(inputs, outputs)
    rng, needs_rows = np.random.default_rng(0), name.startswith(("extremes", "scans"))
    # These lengths go through the lanes, their remainder and the blocks of rows.
    for length in [0, 1, 2, 3, 8, 21, 21, 21, 150, 150][needs_rows:]:
        arrays = [random(rng, x, length) for x in inputs]
        with np.errstate(all="ignore"):
            expected = reference(*arrays)
        for number, (found, wanted) in enumerate(zip(kernel(*arrays), expected, strict=True)):
            where = f"output {number}, {outputs[number]}, at length {length}"
            assert (found.shape, found.dtype) == (wanted.shape, outputs[number].dtype), where
            if found.dtype.kind != "f":
                assert_array_equal(found, wanted, where)
                continue
            tolerance = 1e-12 if found.dtype == "float64" else 1e-6
            assert_allclose(found, wanted, rtol=tolerance, atol=1e-300, err_msg=where)


def test_every_rule_has_a_case():
    nodes = [node for name in CASES for node in toposort(graph(name)[1])]
    nodes += toposort(Forward(("path",), Form(), "max").graph(k=2)[1])  # That of `viterbi`.
    ops = [node.op for node in nodes]
    untested = [x for x in lower.registry if not any(isinstance(op, x) for op in ops)]
    assert not untested
    assert set(scalar.RULES) <= {scalar.name_of(getattr(op, "scalar_op", op)) for op in ops}


x, y, three, table = tensor(None), tensor(None), tensor(3), tensor(None, 3)
at, rows = tensor(dtype="int64"), tensor(None, dtype="int64")
GOOD = {x: np.ones(4), y: np.ones(4), three: np.ones(3), table: np.ones((4, 3)), at: 1, rows: [0]}
LONGER = [{y: np.ones(n)} for n in (0, 1, 3, 400)]
OUTSIDE = [3, -4, 2**40, -(2**63)]
FAULTS = {
    "broadcast": (x + y, LONGER),
    "static length": (y + np.ones(4), LONGER),
    "second": (pt.second(x, y), LONGER),
    "alloc": (pt.alloc(y, x.shape[0]), LONGER),
    "dot": (y @ table, LONGER),
    "join": (pt.join(1, table, y[:, None]), LONGER),
    "stated shape": (pt.specify_shape(y, 4), LONGER),
    "reshape": (y.reshape([2, 2]), LONGER),
    "split": (pt.split(y, [1, 3])[1], LONGER),
    "update": (table[:, 0].inc(y), LONGER),
    "scatter rows": (three[rows].inc(y[:, None].sum(1) + rows), [{rows: [0]}]),
    "constant position": (y[3], LONGER[:3]),
    "position": (three[at], [{at: n} for n in OUTSIDE]),
    "set position": (three[at].set(0.0), [{at: n} for n in OUTSIDE]),
    "gather": (three[rows], [{rows: [0] * 11 + [n]} for n in OUTSIDE]),
    "scatter": (three[rows].inc(1.0), [{rows: [n] + [0] * 11} for n in OUTSIDE]),
    "gather at floats": (three[x.astype("int64")], [{x: np.full(9, n)} for n in (np.nan, 1e30)]),
    "no maximum": (y.max(), LONGER[:1]),
    "assertion": (Assert()(rows, at > 0), [{at: 0}]),
    "Python's own op": (table[:, rows], [{rows: [3]}]),
    "lengths": (core.smooth(three, np.eye(3), table, 4 + rows), [{rows: [1]}, {rows: [0, -4]}]),
    "matrices": (core.smooth(three, y[:, None, None] * np.eye(3), table), LONGER),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("broadcast", "gather") else slow) for x in FAULTS]
)
def test_a_kernel_raises_where_pytensor_does(name):
    output, changes = FAULTS[name]
    kernel = Kernel(list(GOOD), [output]).call
    good = GOOD | ({rows: [0, 1, 2, 1]} if name == "scatter rows" else {})
    assert_allclose(kernel(*good.values())[0], plain(list(GOOD), output)(*good.values()))
    for change in changes:
        with pytest.raises((ValueError, IndexError, AssertionError)):
            kernel(*(GOOD | change).values())


def test_invalid_parameters_give_minus_infinity():
    checked = check_parameters(x, x.sum() > 0)
    assert_array_equal(Kernel([x], [checked]).call([-1.0, 0.0])[0], [-np.inf, -np.inf])
    with pytest.raises(ParameterValueError):
        Kernel([rows], [check_parameters(rows, rows.sum() > 0)]).call([0])


def test_a_users_scalar_op_is_not_taken_for_its_namesake():
    class Exp(UnaryScalarOp):
        resolve_dtypes = pytensor.scalar.exp.resolve_dtypes

        def impl(self, x):
            return 2 * x

    with pytensor.config.change_flags(cxx=""):
        assert Kernel([x], [Elemwise(Exp())(x)]).call([3.0])[0] == [6]


@pytest.mark.parametrize(
    "output",
    [
        pytensor.ifelse(at > 0, x.sum(), np.float64(1)),
        pytensor.scan(lambda a: a + 1, x, return_updates=False),
        x.astype("float16"),
        abs(x * 1j),
        x * pytensor.shared(2.0),
        pt.zeros(at),
    ],
    ids=str,
)
def test_other_graphs_are_left_to_pytensor(output):
    with pytest.raises(UnsupportedGraph):
        Kernel([x, at], [output])
