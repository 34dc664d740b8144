"""Inputs for the core's ops, and checks of their outputs that every backend must pass."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.testing import assert_allclose

from bayes_hmm.core.ops import GRADIENT, Form, Forward
from tests.enumeration import enumerate_sequences, log, path_log_weights

CASES = json.loads((Path(__file__).parents[1] / "data" / "numeric.json").read_text())
# Between them, these have every shape of every parameter.
FORMS = [Form(), Form("nk", "tkk", "tk"), Form("k", "akk", "mk")]
EVERYTHING = (*GRADIENT, "filtered", "smoothed")
VITERBI = ("path", "log_likelihood")


class Model(NamedTuple):
    form: Form
    inputs: dict

    @property
    def k(self):
        return len(self.inputs["before"])

    def arrays(self):
        return [np.asarray(self.inputs[x], dtype) for x, (dtype, _) in self.form.inputs().items()]

    def given(self, **inputs):
        return Model(self.form, self.inputs | inputs)

    def results(self, run, wanted, *options):
        results = run(Forward(wanted, self.form, *options), *self.arrays())
        assert not any(np.isnan(x).any() for x in results)
        return dict(zip(wanted, results, strict=True))

    def rows(self, name):
        return self.inputs.get(f"{name}_rows", slice(None))

    def sequences(self):
        """An enumeration of each sequence, with `before` folded into its initial law."""
        log_emission = self.inputs["log_emission"][self.rows("emission")]
        return enumerate_sequences(
            self.inputs["initial"] * np.exp(self.inputs["before"]),
            self.inputs["transition"][self.rows("transition")],
            log_emission,
            np.diff(self.inputs["starts"], append=len(log_emission)),
        )


def run_kernel(op, *arrays):
    return op.kernel(arrays[0].shape[-1]).call(*arrays)


def one_sequence(initial, transition, log_emission):
    names = ("initial", "transition", "log_emission")
    values = [np.array(x, dtype=float) for x in (initial, transition, log_emission)]
    zeros = np.zeros(len(initial))
    inputs = dict(zip(names, values, strict=True))
    return Model(Form(), inputs | {"starts": [0], "before": zeros, "after": zeros})


def random_model(rng, form, k, lengths, zeros=0.0, gap=1.0, weights=(1.0,)):
    """A share `zeros` of the entries is zero, and the others are scaled by one of `weights`."""
    sizes = {"k": k, "n": len(lengths), "t": sum(lengths), "a": 3, "m": 4}

    def draw(axes):
        shape = [sizes[axis] for axis in axes]
        return (
            rng.uniform(0.1, 1, shape) * rng.choice(weights, shape) * (rng.random(shape) >= zeros)
        )

    shape = [sizes[axis] for axis in form.emission]
    log_emission = rng.normal(size=shape) - gap * rng.integers(0, 4, shape)
    inputs = {
        "initial": draw(form.initial),
        "transition": draw(form.transition),
        "log_emission": np.where(rng.random(shape) < zeros / 3, -np.inf, log_emission),
        "starts": np.cumsum(lengths) - lengths,
        "before": np.zeros(k),
        "after": np.zeros(k),
        "transition_rows": rng.integers(0, sizes["a"], sizes["t"]),
        "emission_rows": rng.integers(0, sizes["m"], sizes["t"]),
    }
    return Model(form, {name: inputs[name] for name in form.inputs()})


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-10, atol=1e-10, equal_nan=False)


def _pooled(per_step, rows, like):
    if isinstance(rows, slice):
        return per_step if per_step.ndim == like.ndim else per_step.sum(0)
    total = np.zeros_like(like)
    np.add.at(total, rows, per_step)
    return total


def check_against_enumeration(run, model, groups):
    """Check the ops that compute each group of names; "path" asks for the max-plus semiring."""
    sequences, inputs = model.sequences(), model.inputs

    def joined(name):
        return np.concatenate([getattr(sequence, name) for sequence in sequences])

    smoothed = joined("smoothed")
    expected = {
        "log_likelihood": lambda: sum(sequence.log_likelihood for sequence in sequences),
        "filtered": lambda: joined("filtered"),
        "smoothed": lambda: smoothed,
        "held_out": lambda: joined("held_out"),
        "grad_emission": lambda: _pooled(smoothed, model.rows("emission"), inputs["log_emission"]),
        "grad_initial": lambda: _pooled(smoothed[inputs["starts"]], slice(None), inputs["initial"]),
        "grad_transition": lambda: _pooled(
            joined("transition_counts"), model.rows("transition"), inputs["transition"]
        ),
    }
    for wanted in groups:
        if wanted == VITERBI:
            path, value = model.results(run, VITERBI, "max").values()
            best = [sequence.viterbi_log_probability for sequence in sequences]
            pieces = zip(sequences, np.split(path, inputs["starts"][1:]), strict=True)
            assert_close([sequence.log_weight(piece) for sequence, piece in pieces], best)
            assert_close(value, sum(best))
            continue
        for name, result in model.results(run, wanted).items():
            # A weight times its gradient is an expected count.
            weight = inputs.get(name.removeprefix("grad_"), 1)
            assert_close(result * weight, expected[name]())


def _runs(pairs):
    return np.repeat([row for _, row in pairs], [count for count, _ in pairs], axis=0)


def case_model(case):
    if "emission" in case:
        table = log(case["emission"]).T
        rows = [np.zeros(table.shape[1]) if y is None else table[y] for y in case["observations"]]
    else:
        rows = case.get("log_emission") or _runs(case["log_emission_runs"])
    return one_sequence(case["initial"], case["transition"], rows)


def check_case(case, results, path, path_log_probability):
    """Compare `EVERYTHING` and the Viterbi results with a case of numeric.json."""
    expected, inputs = case["expected"], case_model(case).inputs
    assert not any(np.isnan(x).any() for x in results.values())
    assert_close(results["log_likelihood"], float(expected["log_likelihood"]))
    assert_close(path_log_probability, float(expected["viterbi_log_prob"]))
    if "first_impossible_step" in expected:
        possible = np.arange(len(path)) < expected["first_impossible_step"]
        assert_close(results["filtered"].sum(1), possible)
        assert not any(results[name].any() for name in ("smoothed", *GRADIENT[1:]))
        return
    parameters = [inputs[name] for name in ("initial", "transition", "log_emission")]
    assert_close(path_log_weights(path, *parameters), expected["viterbi_log_prob"])
    if expected["viterbi_n_optimal"] == 1:
        best = expected.get("viterbi_path") or _runs(expected["viterbi_path_runs"])
        np.testing.assert_array_equal(path, best)
    if "filtered" in expected:
        assert_close(results["filtered"], expected["filtered"])
    smoothed = dict(expected.get("smoothed_at") or enumerate(expected["smoothed"]))
    for name in ("smoothed", "grad_emission"):
        assert_close(results[name][list(smoothed)], list(smoothed.values()))
    assert_close(results["grad_initial"] * inputs["initial"], smoothed[0])
    transition, gradient = inputs["transition"], results["grad_transition"]
    assert np.isfinite(gradient).all()
    assert_close(gradient * transition, expected["transition_counts"])
    allowed = transition > 0
    assert_close(gradient[allowed], np.array(expected["grad_transition"], dtype=float)[allowed])
