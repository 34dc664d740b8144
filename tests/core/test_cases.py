"""The reference cases, through the public functions, with K unknown when the graph is built."""

import pytensor
import pytensor.tensor as pt
import pytest

from bayes_hmm import core
from tests.core.models import CASES, EVERYTHING, case_model, check_case


@pytest.fixture(scope="module")
def compiled():
    inputs = [pt.vector(), pt.matrix(), pt.matrix()]
    value = core.log_likelihood(*inputs)
    outputs = [value, *pt.grad(value, inputs), core.filter(*inputs), core.smooth(*inputs)]
    return pytensor.function(inputs, [*outputs, *core.viterbi(*inputs)], mode="NUMBA")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(compiled, case):
    *results, path, log_probability = compiled(*case_model(case).arrays()[:3])
    check_case(case, dict(zip(EVERYTHING, results, strict=True)), path, log_probability)
