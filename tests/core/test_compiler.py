"""Generated kernels against the graphs that they come from."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from bayes_hmm.core.compiler import Kernel
from tests.core.models import FORMS, GRADIENT, VITERBI, random_model, run_kernel

EDGES = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 5e-324, 2.0**-1022, np.finfo(float).max]


def run_plain_scan(op, *arrays):
    return pytensor.function([], op(*arrays, return_list=True), mode="FAST_COMPILE")()


@pytest.mark.parametrize(
    ("k", "form"),
    [*((k, FORMS[0]) for k in (1, 2, 3, 5, 9, 33, 70)), (9, FORMS[1]), (33, FORMS[2])],
    ids=lambda x: str(x) if isinstance(x, int) else "-".join(x),
)
@pytest.mark.slow
def test_kernel_equals_the_plain_scan(k, form):
    rng = np.random.default_rng(k)
    # The lengths leave a remainder after the loops over lanes and over blocks of rows.
    model = random_model(rng, form, k, [70, 1, 12], zeros=0.1 if k > 3 else 0)
    for wanted, semiring in [(GRADIENT, "scaled"), (GRADIENT, "log"), (VITERBI, "max")]:
        expected = model.results(run_plain_scan, wanted, semiring)
        assert np.isfinite(expected["log_likelihood"])
        for name, result in model.results(run_kernel, wanted, semiring).items():
            assert_allclose(result, expected[name], rtol=1e-11, err_msg=f"{semiring} {name}")


@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (6, 6), (7, 1), (9, 1), (70, 1), (129, 1)])
def test_argmax_takes_the_first_of_the_greatest(shape):
    x, rng = pt.tensor(shape=shape), np.random.default_rng(0)
    argmax = Kernel([x], [x.argmax(0)]).call
    for spread in (1, 3, 1000):
        for values in rng.integers(spread, size=(30, *shape)) + rng.choice([0, -np.inf], shape):
            assert_allclose(argmax(values)[0], values.argmax(0))
    # The result is used as an index, so even nonsense must leave it in range.
    for values in rng.choice([np.nan, np.inf, -np.inf, 0], (50, *shape)):
        assert set(argmax(values)[0]) <= set(range(shape[0]))


def test_a_kernel_checks_its_inputs_shapes():
    x = pt.tensor(shape=(None, 2))
    for wrong in (np.ones(2), np.ones((2, 3))):
        with pytest.raises(ValueError, match="needs"):
            Kernel([x], [x.sum()]).call(wrong)


def test_a_scan_leaves_the_rounding_mode_as_it_was():
    random_model(np.random.default_rng(0), FORMS[0], 3, [5]).results(run_kernel, GRADIENT)
    assert (np.array([1e-300]) * 1e-20).all()


def whole_range():
    """Floats of every exponent and sign, and dense samples where the functions change form."""
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2**64, 200_000, dtype=np.uint64).view(float)
    near_one = 1 + rng.normal(size=50_000) * 10 ** rng.uniform(-16, 0, 50_000)
    ranges = [rng.uniform(-limit, limit, 100_000) for limit in (2, 750)]
    limits = np.linspace(709.7, 709.9, 1001)
    # The edges come first and last, to go through both the lanes and the scalar remainder.
    return np.concatenate(
        [EDGES, bits[~np.isnan(bits)], near_one, -near_one, *ranges, limits, EDGES]
    )


@pytest.mark.parametrize("name", ["exp", "log", "log1p"])
def test_vectorised_functions_match_numpy(name):
    x, values = pt.vector(), whole_range()
    (result,) = Kernel([x], [getattr(pt, name)(x)]).call(values)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(values)
    flushed = 4.5e-308 if name == "exp" else 0
    assert_allclose(result, expected, rtol=3 * np.finfo(float).eps, atol=flushed)


def test_a_kernel_loads_from_the_disk_cache_in_another_process():
    x = pt.vector()
    Kernel([x], [(2 * x).sum()])
    program = """
import pytensor.tensor as pt
from numba.core.event import install_recorder
from bayes_hmm.core.compiler import Kernel

x = pt.vector()
with install_recorder("numba:compile") as compiles:
    kernel = Kernel([x], [(2 * x).sum()])
assert kernel.call([1, 2]) == [6] and not compiles.buffer
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_op_that_runs_in_python_is_safe_on_threads():
    x = pt.tensor(shape=(20, 3, 3))
    determinants = Kernel([x], [pt.linalg.det(x)]).call
    matrices = np.random.default_rng(0).normal(size=(300, 20, 3, 3))
    with ThreadPoolExecutor(4) as pool:
        found = [result for (result,) in pool.map(determinants, matrices)]
    assert_allclose(found, np.linalg.det(matrices))
