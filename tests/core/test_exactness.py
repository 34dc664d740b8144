"""The kernels against path enumeration, where scaled probabilities are most likely to fail."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_hmm.core.ops import GRADIENT, Forward
from tests.core.models import (
    EVERYTHING,
    FORMS,
    VITERBI,
    assert_close,
    check_against_enumeration,
    one_sequence,
    random_model,
    run_kernel,
)
from tests.enumeration import normalised

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
# The gaps straddle the logs of the thresholds in `messages`, and of the smallest float.
GAPS = [1, 60, 90, 180, 235, 355, 710, 5000]
WEIGHTS = [(1,), (1, 50), (1, 1e9), (1, 1e-40, 1e-79), (1, 1e-150, 1e-305), (1e-70, 1e19, 1e100)]


def models(form, k, lengths=None):
    return st.builds(
        random_model,
        st.integers(0, 2**32).map(np.random.default_rng),
        st.just(form),
        st.just(k),
        st.lists(st.integers(1, 5), min_size=1, max_size=3) if lengths is None else lengths,
        zeros=st.sampled_from([0, 0.2, 0.5]),
        gap=st.sampled_from(GAPS),
        weights=st.sampled_from(WEIGHTS),
    )


@pytest.mark.parametrize("form", FORMS, ids="-".join)
@quick
@given(data=st.data())
def test_against_enumeration(form, data):
    groups = [GRADIENT[:1], ("filtered",), GRADIENT, ("held_out",), VITERBI]
    check_against_enumeration(run_kernel, data.draw(models(form, 3)), groups)


@quick
@given(model=models(FORMS[0], 3))
def test_upper_bound_beside_the_first_pass(model):
    def run(op, *arrays):
        return run_kernel(Forward(op.wanted, op.form, sparse=True), *arrays)

    check_against_enumeration(run, model, [GRADIENT[:1], GRADIENT])


@pytest.mark.parametrize("wanted", [("grad_transition",), ("held_out", *EVERYTHING)], ids="-".join)
@quick
@given(model=models(FORMS[0], 2))
def test_any_outputs_can_be_wanted_together(wanted, model):
    check_against_enumeration(run_kernel, model, [wanted])


@quick
@given(model=models(FORMS[0], 3, st.lists(st.integers(20, 400), min_size=1, max_size=2)))
def test_long_sequences_agree_with_the_pass_in_logs(model):
    model = model.given(log_emission=model.inputs["log_emission"].clip(-1e4) / 50)
    for wanted in [GRADIENT, ("filtered",)]:
        exact = model.results(run_kernel, wanted, "log")
        for name, result in model.results(run_kernel, wanted).items():
            weight = model.inputs.get(name.removeprefix("grad_"), 1)
            assert_close(result * weight, exact[name] * weight)


@quick
@given(
    model=models(FORMS[0], 3, st.just([5])),
    cuts=st.sampled_from([(1, 2), (1, 4), (2, 3), (3, 4), (1, 3)]),
)
def test_messages_join_the_pieces_of_a_sequence(model, cuts):
    """The pieces overlap by one step, at which the messages are handed over."""
    (whole,) = model.sequences()
    if whole.log_likelihood == -np.inf:
        return
    first, last = cuts
    log_emission, wanted = model.inputs["log_emission"], ("forward_message", "backward_message")

    def piece(start, stop, **inputs):
        return model.given(log_emission=log_emission[start:stop], **inputs)

    def messages(part):
        return part.results(run_kernel, wanted, "scaled", True).values()

    before, _ = messages(piece(0, first + 1))
    _, after = messages(piece(last, None))
    middle = piece(first, last + 1, initial=np.ones(3), before=before, after=after)
    results = middle.results(run_kernel, ("smoothed",), "scaled", True)
    assert_close(results["smoothed"], whole.smoothed[first : last + 1])
    # A piece of one step hands on what it was given.
    single = piece(0, 1, initial=np.ones(3), before=before, after=after)
    for message, weights in zip(messages(single), [before, after], strict=True):
        assert_close(normalised(message), normalised(weights))


def test_heavy_weights_revive_a_state_that_underflowed():
    """State 1 is lost at the second step, and its path ends with 4e-6 of the mass."""
    transition = [[1, 1e19, 0, 0], [0, 0, 1e19, 0], [0, 0, 1, 0], [0, 0, 0, 0]]
    log_emission = np.full((6, 4), -np.inf)
    log_emission[:2, :2] = [[0, -np.inf], [-181, -709]]
    log_emission[1, 3] = 0
    log_emission[2:, [0, 2]] = [-107, 0]
    model = one_sequence([1, 0, 0, 0], transition, log_emission)
    check_against_enumeration(run_kernel, model, [GRADIENT[:1]])


def test_a_forced_move_with_the_smallest_weight_is_counted():
    model = one_sequence([1, 0], [[1, 1e-305], [0, 1]], [[0, 0], [-np.inf, 0]])
    check_against_enumeration(run_kernel, model, [GRADIENT])


def test_held_out_keeps_a_state_that_is_very_unlikely_at_the_start():
    model = one_sequence([1, 1e-300], [[0.5, 0.5], [1e-70, 1e-70]], np.zeros((2, 2)))
    check_against_enumeration(run_kernel, model, [("held_out",)])


def test_nan_in_the_input_is_not_hidden():
    model = one_sequence([0.5, 0.5], np.full((2, 2), 0.5), [[0, 0], [np.nan, 0], [0, 0]])
    assert np.isnan(run_kernel(Forward(GRADIENT[:1], model.form), *model.arrays()))
