"""Inference on PyTensor variables."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorLike, TensorVariable

from bayes_hmm.core.compiler import MAX_WIDTH
from bayes_hmm.core.ops import Form, Forward, WalkBack, whole_sequences

_BAD_LENGTHS = "lengths must be positive integers that add up to the number of steps"


def log_likelihood(
    initial: TensorLike,
    transition: TensorLike,
    log_emission: TensorLike,
    lengths: TensorLike | None = None,
) -> TensorVariable:
    """Return the log-likelihood with the states summed out, which has an analytic gradient.

    Parameters
    ----------
    initial : (K,) or (n_sequences, K)
        The law of the first state of each sequence.
    transition : (K, K) or (T, K, K)
        Weights of the moves from row to column; matrix ``t`` leads into step ``t``. They must
        not be negative, but need not sum to 1.
    log_emission : (T, K)
        The log density of each observation in each state. A row of zeros is a missing step.
    lengths : (n_sequences,), optional
        The lengths of the sequences, if several are concatenated.

    Returns
    -------
    TensorVariable
        A scalar; ``-inf`` if the data is impossible.
    """
    form, inputs = _prepare(initial, transition, log_emission, lengths)
    return Forward(("log_likelihood",), form).named(**inputs)["log_likelihood"]


def filter(
    initial: TensorLike,
    transition: TensorLike,
    log_emission: TensorLike,
    lengths: TensorLike | None = None,
) -> TensorVariable:
    """Return ``P(state_t | y up to t)`` as (T, K); zeros from an impossible step on.

    The parameters are those of `log_likelihood`.
    """
    form, inputs = _prepare(initial, transition, log_emission, lengths)
    return Forward(("filtered",), form).named(**inputs)["filtered"]


def smooth(
    initial: TensorLike,
    transition: TensorLike,
    log_emission: TensorLike,
    lengths: TensorLike | None = None,
) -> TensorVariable:
    """Return ``P(state_t | all y)`` as (T, K); zeros for an impossible sequence.

    The parameters are those of `log_likelihood`.
    """
    form, inputs = _prepare(initial, transition, log_emission, lengths)
    return Forward(("smoothed",), form).named(**inputs)["smoothed"]


def viterbi(
    initial: TensorLike,
    transition: TensorLike,
    log_emission: TensorLike,
    lengths: TensorLike | None = None,
) -> tuple[TensorVariable, TensorVariable]:
    """Return the most probable path and ``log P(path, y)``.

    Among equally probable paths, the lowest last state wins, then the lowest state before it,
    and so on. The parameters are those of `log_likelihood`.
    """
    form, inputs = _prepare(initial, transition, log_emission, lengths)
    results = Forward(("path", "log_likelihood"), form, "max").named(**inputs)
    return results["path"], results["log_likelihood"]


def sample_path(
    initial: TensorLike,
    transition: TensorLike,
    log_emission: TensorLike,
    lengths: TensorLike | None = None,
    *,
    rng: Any,
) -> tuple[Any, TensorVariable]:
    """Draw a path from ``P(path | y)``; return the next random generator and the path.

    `rng` is a symbolic generator, such as ``pt.random.shared_rng(seed=1)``. The other parameters
    are those of `log_likelihood`.
    """
    form, inputs = _prepare(initial, transition, log_emission, lengths)
    scores = Forward(("scores",), form).named(**inputs)["scores"]
    size = inputs["log_emission"].shape
    next_rng, noise = pt.random.gumbel(0.0, 1.0, size=size, rng=rng, return_next_rng=True)
    return next_rng, WalkBack(form).named(**inputs | {"log_emission": scores + noise})["path"]


def _prepare(initial: Any, transition: Any, log_emission: Any, lengths: Any) -> tuple[Form, dict]:
    inputs = {"initial": initial, "transition": transition, "log_emission": log_emission}
    inputs = {name: pt.as_tensor_variable(x) for name, x in inputs.items()}
    shapes = {"initial": ("k", "nk"), "transition": ("kk", "tkk"), "log_emission": ("tk",)}
    axes = []
    for name, x in inputs.items():
        allowed = {len(letters): letters for letters in shapes[name]}
        if x.ndim not in allowed:
            expected = " or ".join(f"({', '.join(letters.upper())})" for letters in shapes[name])
            raise ValueError(f"{name} must have shape {expected}, but has {x.ndim} dimensions")
        axes.append(allowed[x.ndim])
    known = {x.type.shape[-1] for x in inputs.values()} | {inputs["transition"].type.shape[-2]}
    if len(known := known - {None}) > 1:
        found = ", ".join(f"{name} {x.type.shape}" for name, x in inputs.items())
        raise ValueError(f"The shapes disagree on the number of states: {found}")
    if max(known, default=1) > MAX_WIDTH:
        raise ValueError(f"{max(known)} states are more than the limit of {MAX_WIDTH}")
    k = known.pop() if known else inputs["transition"].shape[-1]
    inputs |= {"starts": _starts(lengths, inputs["log_emission"]), **whole_sequences(k)}
    return Form(*axes), inputs


def _starts(lengths: Any, log_emission: TensorVariable) -> TensorVariable:
    if lengths is None:
        return pt.constant(np.zeros(1, dtype=np.int64))
    n_steps = log_emission.type.shape[0]
    lengths = checked_lengths(lengths, n_steps)
    if isinstance(lengths, Constant) and n_steps is not None:
        return pt.constant(lengths.data.cumsum() - lengths.data)
    total = lengths.astype("float64").sum()  # Unlike integers, floats do not wrap around.
    valid = pt.eq(total, log_emission.shape[0]) & (lengths > 0).all()
    return CheckAndRaise(ValueError, _BAD_LENGTHS)(lengths.cumsum() - lengths, valid)


def checked_lengths(lengths: Any, n_steps: int | None) -> TensorVariable:
    """Check the values of constant lengths, and the type of any others."""
    given = lengths.data if isinstance(lengths, Constant) else lengths
    if any(
        isinstance(x, Variable) for x in (given if isinstance(given, list | tuple) else [given])
    ):
        lengths = pt.as_tensor_variable(lengths)
        if lengths.ndim != 1 or not lengths.dtype.startswith(("int", "uint")):
            raise ValueError(f"{_BAD_LENGTHS}, but have the type {lengths.type}")
        return lengths.astype("int64")
    values = np.asarray(given)
    if values.ndim != 1 or not len(values) or values.dtype.kind not in "iu" or values.min() < 1:
        raise ValueError(f"{_BAD_LENGTHS}, but are {np.array2string(values, threshold=10)}")
    total = sum(values.tolist())  # Python's integers do not wrap around.
    if total >= 2**63 or n_steps not in (None, total):
        steps = "" if n_steps is None else f" ({n_steps})"
        raise ValueError(f"{_BAD_LENGTHS}{steps}, but add up to {total}")
    return pt.constant(values.astype(np.int64))
