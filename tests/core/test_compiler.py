"""Generated kernels against the graphs that they come from."""

import subprocess
import sys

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
def test_kernel_equals_the_plain_scan(k, form):
    rng = np.random.default_rng(k)
    # The lengths leave a remainder after the loops over lanes and over blocks of rows.
    model = random_model(rng, form, k, [70, 1, 12], zeros=0.1 if k > 3 else 0)
    for wanted, semiring in [(GRADIENT, "scaled"), (GRADIENT, "log"), (VITERBI, "max")]:
        expected = model.results(run_plain_scan, wanted, semiring)
        assert np.isfinite(expected["log_likelihood"])
        for name, result in model.results(run_kernel, wanted, semiring).items():
            assert_allclose(result, expected[name], rtol=1e-11, err_msg=f"{semiring} {name}")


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
    (result,) = Kernel([x], [getattr(pt, name)(x)])(values)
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
assert kernel([1, 2]) == [6] and not compiles.buffer
"""
    subprocess.run([sys.executable, "-c", program], check=True)
