"""The JAX backend, with each schedule forced on whatever device there is."""

import subprocess
import sys
from functools import partial
from itertools import product

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from bayes_hmm import core
from bayes_hmm.core.ops import GRADIENT, Form, Forward, WalkBack
from tests.core.models import (
    CASES,
    EVERYTHING,
    FORMS,
    VITERBI,
    assert_close,
    case_model,
    check_case,
    one_sequence,
    random_model,
    run_kernel,
)

jax = pytest.importorskip("jax")

from bayes_hmm.core.jax import SCHEDULES, dispatch, run  # noqa: E402

each_schedule = pytest.mark.parametrize("schedule", SCHEDULES)
pytestmark = pytest.mark.slow


def padded(case, k=4, n_steps=100_001):
    """Give every case one shape, so that JAX compiles once: add dead states and a sequence."""
    initial, transition, log_emission = case_model(case).arrays()[:3]
    length, dead = len(log_emission), (0, k - len(initial))
    model = one_sequence(np.ones(k), np.ones((k, k)), np.zeros((n_steps, k)))
    model.inputs["log_emission"][:length] = np.pad(
        log_emission, [(0, 0), dead], constant_values=-np.inf
    )
    return model._replace(form=Form("nk", "akk", "tk")).given(
        initial=[np.pad(initial, dead), np.ones(k)],
        transition=[np.pad(transition, dead), np.ones((k, k))],
        transition_rows=np.arange(n_steps) >= length,
        starts=[0, length],
    )


@each_schedule
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(schedule, case):
    model, forced = padded(case), partial(run, schedule=schedule)
    steps, states = slice(model.inputs["starts"][1]), slice(len(case["initial"]))
    results = model.results(forced, ("increments", *EVERYTHING[1:]))
    own = {
        "log_likelihood": results.pop("increments")[steps].sum(),
        "grad_initial": results.pop("grad_initial")[0, states],
        "grad_transition": results.pop("grad_transition")[0, states, states],
    }
    own |= {name: x[steps, states] for name, x in results.items()}
    path, increments = model.results(forced, ("path", "increments"), "max").values()
    check_case(case, own, path[steps], increments[steps].sum())


@pytest.mark.parametrize(
    ("schedule", "form"),
    [("in_order", FORMS[2]), *product(["tree", "side_by_side"], FORMS[1:])],
    ids=lambda x: x if isinstance(x, str) else "-".join(x),
)
def test_equals_the_kernel(schedule, form):
    """From a model that stays scaled to ones that need the upper bound, and logs."""
    rng, forced = np.random.default_rng(0), partial(run, schedule=schedule)
    wanted = ("held_out", "forward_message", "backward_message") if form == FORMS[1] else GRADIENT
    for zeros, gap in [(0, 1), *[(0.15, 1), (0.15, 300), (0.4, 30)] * 3]:
        model = random_model(rng, form, 3, [1, 150, 63, 64, 2], zeros, gap)
        expected = model.results(run_kernel, wanted)
        for name, result in model.results(forced, wanted).items():
            weight = model.inputs.get(name.removeprefix("grad_"), 1)
            assert_close(result * weight, expected[name] * weight)
        op, arrays = WalkBack(form), model.arrays()
        if form.emission == "tk":
            np.testing.assert_array_equal(forced(op, *arrays), run_kernel(op, *arrays))


def test_many_states():
    model = random_model(np.random.default_rng(0), Form(), 33, [70, 5], zeros=0.1)
    expected = model.results(run_kernel, GRADIENT)
    (value,) = run(Forward(GRADIENT[:1], Form()), *model.arrays(), schedule="tree")
    assert_close(value, expected["log_likelihood"])


@pytest.mark.parametrize("schedule", ["in_order", "tree"])
def test_jax_differentiates_a_pytensor_graph(schedule, monkeypatch):
    """Differentiating through the steps would give NaN here, where states are unreachable."""
    monkeypatch.setattr(dispatch, "choose_schedule", lambda *_: schedule)
    dispatch.jitted.cache_clear()
    inputs = [pt.vector(), pt.matrix(), pt.matrix()]
    compiled = pytensor.function(inputs, 2 * core.log_likelihood(*inputs), mode="JAX")
    model = one_sequence([1, 0, 0], np.triu(np.ones((3, 3))), [[0, 0, 0], [0, -900, -np.inf]] * 2)
    expected, point = model.results(run_kernel, GRADIENT), model.arrays()[:3]
    value = compiled(*point)
    gradients = jax.grad(lambda *x: compiled.vm.jit_fn(*x)[0], argnums=(0, 1, 2))(*point)
    dispatch.jitted.cache_clear()
    for result, name in zip([value, *gradients], GRADIENT, strict=True):
        assert_close(result, 2 * expected[name])


def test_public_functions_in_jax_mode():
    model = random_model(np.random.default_rng(0), Form(), 3, [4, 2])
    inputs = [pt.vector(), pt.matrix(), pt.matrix()]
    value = core.log_likelihood(*inputs, [4, 2])
    outputs = [value, *pt.grad(value, inputs), *core.viterbi(*inputs, [4, 2])]
    with pytest.warns(UserWarning, match="Skipping .*lengths must be"):
        results = pytensor.function(inputs, outputs, mode="JAX")(*model.arrays()[:3])
    expected = [model.results(run_kernel, GRADIENT), model.results(run_kernel, VITERBI, "max")]
    for result, other in zip(results, [x for y in expected for x in y.values()], strict=True):
        assert_close(result, other)


def test_numpyro_samples_a_model_with_structural_zeros():
    """With the states observed, the posterior of staying is Beta(1 + 9, 1 + 1)."""
    pm = pytest.importorskip("pymc")
    pytest.importorskip("numpyro")
    log_emission = np.repeat([[0, -np.inf], [-np.inf, 0]], [10, 3], axis=0)
    with pm.Model():
        stay = pm.Uniform("stay")
        transition = pt.stacklists([[stay, 1 - stay], [0.0, 1.0]])
        pm.Potential("y", core.log_likelihood([1.0, 0.0], transition, log_emission))
        idata = pm.sample(nuts_sampler="numpyro", chains=1, random_seed=1, progressbar=False)
    assert float(idata.posterior["stay"].mean()) == pytest.approx(10 / 12, abs=0.02)


@pytest.mark.parametrize(
    ("platform", "k", "n_sequences", "schedule"),
    [
        ("cpu", 4, 1, "in_order"),
        ("gpu", 4, 1, "tree"),
        ("gpu", 4, 100_000, "tree"),
        ("gpu", 32, 1, "tree"),
        ("gpu", 32, 2048, "side_by_side"),
    ],
)
def test_choice_of_schedule(platform, k, n_sequences, schedule):
    assert dispatch.choose_schedule(platform, k, n_sequences) == schedule


def test_errors():
    op, model = Forward(GRADIENT, Form()), one_sequence([1, 0], np.eye(2), np.zeros((4, 3)))
    with pytest.raises(ValueError, match=r"log_emission.shape must equal \(4, 2\)"):
        run(op, *model.arrays())
    with pytest.raises(ValueError, match="schedule must be one of"):
        run(op, *model.arrays(), schedule="fastest")


def test_jax_is_imported_only_when_it_is_used():
    program = """
import sys
import pytensor.tensor as pt
import bayes_hmm.core

x = pt.matrix()
value = bayes_hmm.core.log_likelihood([1.0], [[1.0]], x)
assert "jax" not in sys.modules
assert value.eval({x: [[-1.0], [-2.0]]}, mode="JAX") == -3
assert "bayes_hmm.core.jax" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
