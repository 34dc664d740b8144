"""A sequence of observations as one PyMC variable, with the states summed out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import (
    Distribution,
    SymbolicRandomVariable,
    _support_point,
    support_point,
)
from pymc.distributions.shape_utils import _change_dist_size, change_dist_size, rv_size_is_none
from pymc.logprob.abstract import _logprob
from pymc.util import check_dist_not_registered
from pytensor.graph.basic import Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.utils import normalize_size_param

from bayes_hmm import core
from bayes_hmm.core.ops import Forward
from bayes_hmm.core.symbolic import _prepare, checked_lengths
from bayes_hmm.data import BadValue, read
from bayes_hmm.data.containers import unpack
from bayes_hmm.data.values import Labels
from bayes_hmm.distribution.densities import (
    is_stacked,
    log_emission,
    shape_now,
    stack,
    uncast,
)
from bayes_hmm.emissions.support import REAL
from bayes_hmm.parameters.domains import Axis, Probabilities
from bayes_hmm.parameters.simplex import ROUNDING, Simplex
from bayes_hmm.programs import PYTHON
from bayes_hmm.structure import located

_WHOLE = REAL._replace(discrete=True, description="a whole number")


class HiddenMarkovRV(SymbolicRandomVariable):
    """Its inputs: rng, initial, transition, lengths, known states, missing and the components."""

    _print_name = ("HiddenMarkov", "\\operatorname{HiddenMarkov}")

    @classmethod
    def rv_op(cls, *parameters: Any, size: Any = None, as_float: bool = False) -> TensorVariable:
        initial, transition, lengths, _known, _missing, *components = parameters
        if not rv_size_is_none(size := normalize_size_param(size)) and pt.get_vector_length(size):
            raise NotImplementedError(
                "HiddenMarkov has no batch axes; pass several sequences with lengths="
            )
        n_steps, k = lengths.sum(), transition.shape[-1]
        size = (n_steps, k) if is_stacked(components) else (n_steps,)
        outer = [
            pt.random.shared_rng(seed=None),
            *parameters[:5],
            *(change_dist_size(x, size) for x in components),
        ]
        inner = [x.type() for x in outer]
        rng, initial, transition, lengths, _, _, *drawn = inner
        n_steps, ndim = lengths.sum(), components[0].owner.op.ndim_supp
        no_data = pt.zeros((n_steps, transition.shape[-1]), "float64")
        next_rng, states = core.sample_path(initial, transition, no_data, lengths, rng=rng)
        y = stack(drawn)[pt.arange(n_steps), states]
        op = cls(
            inputs=inner,
            outputs=[next_rng, y.astype("float64") if as_float else y],
            ndim_supp=1 + ndim,
        )
        return op(*outer, return_list=True)[1]

    def update(self, node: Any) -> dict:
        return {node.inputs[0]: node.outputs[0]}


class HiddenMarkov(Distribution):
    """Observations from a hidden Markov model.

    Parameters
    ----------
    name : str
    initial : (K,) or (n_sequences, K) tensor
    transition : (K, K) or (T, K, K) tensor
        Rows sum to 1. Matrix ``t`` leads into step ``t``.
    emission : unnamed distribution, or list of them
        As `pymc.Mixture` takes its components: one ``.dist()`` whose last batch axis is the state,
        or one for each state. A leading axis of length T lets parameters vary in time.
    observed : optional
        One sequence, a list of them, or a tensor such as `pymc.Data`. NaN, None and masked
        entries are marginalised.
    lengths, groups : optional
        Split a concatenation into sequences. Each group's rows must be adjacent.
    known_states : (T,), optional
        The number of the state at each step, or None or NaN where it is not known.
    missing : (T,) boolean tensor, optional
        Steps to marginalise, for `pymc.Data`, which cannot hold NaN.
    steps : int, optional
        T, if none of `observed`, `dims`, `shape` and `lengths` gives it.

    Examples
    --------
    >>> with pm.Model():
    ...     transition = pm.Dirichlet("transition", np.ones((2, 2)))
    ...     mu = pm.Normal("mu", 0, 5, shape=2)
    ...     bh.HiddenMarkov("y", [0.5, 0.5], transition, pm.Normal.dist(mu, 1), observed=y)
    """

    rv_type = HiddenMarkovRV
    rv_op = HiddenMarkovRV.rv_op

    def __new__(
        cls,
        name: str,
        initial: Any,
        transition: Any,
        emission: Any,
        *,
        observed: Any = None,
        groups: Any = None,
        **kwargs: Any,
    ) -> Any:
        if isinstance(observed, Variable) or observed is None:
            if groups is not None:
                raise ValueError("groups= needs observations that are not a tensor; use lengths=")
        else:
            observed, layout = _read(observed, _components(emission)[0], groups, kwargs)
            kwargs |= layout
        if observed is not None:
            # PyMC casts observations to the variable's type, which must not hide NaN.
            kwargs["as_float"] = observed.dtype.startswith("float")
            kwargs.setdefault("steps", observed.shape[0])
        elif (dims := kwargs.get("dims")) is not None:
            time = dims if isinstance(dims, str) else dims[0]
            kwargs.setdefault("steps", pm.modelcontext(None).dim_lengths.get(time))
        return super().__new__(
            cls, name, initial, transition, emission, observed=observed, **kwargs
        )

    @classmethod
    def dist(
        cls,
        initial: Any,
        transition: Any,
        emission: Any,
        *,
        steps: Any = None,
        lengths: Any = None,
        known_states: Any = None,
        missing: Any = None,
        **kwargs: Any,
    ) -> TensorVariable:
        components = _components(emission)
        if steps is None and (shape := kwargs.get("shape")) is not None:
            steps = shape[0] if isinstance(shape, Sequence) or np.ndim(shape) else shape
        if lengths is None and steps is None:
            raise ValueError(
                "HiddenMarkov needs its number of steps: give observed, dims, shape or steps"
            )
        n_steps = None if steps is None else _now(steps).item()
        lengths = pt.stack([steps]) if lengths is None else checked_lengths(lengths, None)
        initial = _probabilities("initial", initial)
        transition = _probabilities("transition", transition)
        sizes = checked_lengths(_now(lengths), n_steps).data
        k = _check_shapes(initial, transition, components, sizes)
        known = _state_codes(known_states, k)
        missing = pt.as_tensor([False] if missing is None else missing).astype("bool")
        check_labels(known, _now(missing), sizes.sum())
        parameters = [
            initial,
            pt.specify_shape(transition, (*[None] * (transition.ndim - 2), k, k)),
            lengths.astype("int64"),
            pt.constant(known),
            missing,
        ]
        return super().dist([*parameters, *components], **kwargs)


def _read(
    observed: Any, component: TensorVariable, groups: Any, given: dict[str, Any]
) -> tuple[TensorVariable, dict[str, Any]]:
    """Check the observations; return them with the `lengths` and `known_states` that fit them."""
    lengths = given.get("lengths")
    symbolic = isinstance(lengths, Variable)
    data = read(
        observed,
        component.owner.op.ndim_supp,
        lengths=lengths.eval(mode=PYTHON) if isinstance(lengths, Variable) else lengths,
        groups=groups,
        known_states=given.get("known_states"),
    )
    if data.order is not None:
        raise ValueError("Each group's rows must be adjacent; sort the data by group, stably")
    support = _WHOLE if component.dtype.startswith("int") else REAL
    values = located(lambda raw: support.check(raw.values)[0], data)
    values = values.astype("float64" if np.isnan(values).any() else component.dtype)
    layout = {"known_states": data.known_states, "lengths": lengths if symbolic else data.lengths}
    return pt.as_tensor(values), layout  # A tensor, because PyMC would impute the NaN in an array.


def _state_codes(known_states: Any, k: int) -> np.ndarray:
    """-1 where the state is not known."""
    if known_states is None:
        return np.full(1, -1)
    try:
        codes = (
            Labels(k, "state")
            .encode(unpack(known_states, 0, "known_states").raw.values)
            .astype(np.int64)
        )
    except BadValue as error:
        raise ValueError(error.at(f"row {error.row}", "The known state")) from None
    return np.where(codes == k, -1, codes)


def _components(emission: Any) -> list[TensorVariable]:
    components = list(emission) if isinstance(emission, list | tuple) else [emission]
    for x in components:
        if not isinstance(x, TensorVariable) or not isinstance(
            getattr(x.owner, "op", None), RandomVariable | SymbolicRandomVariable
        ):
            raise TypeError(
                f"The emission must be made with .dist(), as in pm.Normal.dist(mu, 1), not {x!r}"
            )
        check_dist_not_registered(x)
    if len({(x.owner.op.ndim_supp, x.dtype.startswith("float")) for x in components}) != 1:
        raise ValueError(
            "The states' distributions must have one shape, and be all discrete or all continuous"
        )
    return components


def _probabilities(name: str, given: Any) -> TensorVariable:
    x = pt.as_tensor_variable(given)
    if isinstance(x, Constant) and x.ndim:
        axes = tuple(Axis("state", size) for size in x.data.shape)
        if np.isnan(x.data).any():
            raise ValueError(f"{name} holds NaN")
        return pt.constant(Simplex(name, axes, Probabilities(), x.data.astype(np.float64)).known)
    return x.astype("float64")


def _now(x: Any) -> np.ndarray:
    """The value with today's data."""
    x = uncast(pt.as_tensor(x))
    return x.data if isinstance(x, Constant) else pm.compile([], x, mode=PYTHON)()


def check_labels(known: np.ndarray, missing: np.ndarray, n_steps: int) -> None:
    """A single entry that says nothing stands for all the steps."""
    for name, says in [("known_states", known >= 0), ("missing", missing)]:
        if says.shape != (n_steps,) and (says.shape != (1,) or says.any()):
            raise ValueError(
                f"{name} has shape {says.shape}, but needs an entry for each of {n_steps} steps"
            )


def check_chain(first: tuple[int, ...], moves: tuple[int, ...], sizes: np.ndarray) -> None:
    """Compare the shapes of the initial law and the transitions with the sequences' lengths."""
    if len(first) == 2 and first[0] != len(sizes):
        raise ValueError(f"initial has {first[0]} rows, but there are {len(sizes)} sequence(s)")
    if len(moves) == 3 and moves[0] != sizes.sum():
        raise ValueError(
            f"transition has {moves[0]} matrices, but there are {sizes.sum()} steps. Matrix t "
            "leads into step t, so that of a sequence's first step is needed but not used"
        )


def _check_shapes(
    initial: TensorVariable,
    transition: TensorVariable,
    components: list[TensorVariable],
    sizes: np.ndarray,
) -> int:
    """Return the number of states. `sizes` are the lengths of the sequences."""
    if initial.ndim not in (1, 2) or transition.ndim not in (2, 3):
        raise ValueError(
            "initial must be (K,) or (n_sequences, K), and transition (K, K) or (T, K, K)"
        )
    first, moves = shape_now(initial), shape_now(transition)
    batches = [shape_now(x)[: x.ndim - x.owner.op.ndim_supp] for x in components]
    count = len(components)
    if is_stacked(components):
        count, batches = (batches[0] or (1,))[-1], [batches[0][:-1]]
    if len({*moves[-2:], first[-1], count}) > 1:
        raise ValueError(
            f"The number of states is not consistent: initial has shape {first}, transition "
            f"{moves}, and the emission has {count} along its last batch axis"
        )
    check_chain(first, moves, sizes)
    for batch in batches:
        if batch not in [(), (1,), (sizes.sum(),)]:
            rows = " x ".join(map(str, batch))
            raise ValueError(f"The emission has {rows} rows, but there are {sizes.sum()} steps")
    return count


def _for_each_step(name: str, x: TensorVariable, n_steps: Any) -> TensorVariable:
    if x.type.shape[0] == n_steps:
        return x
    check = CheckAndRaise(ValueError, f"{name} must have an entry for each step")
    return check(x, pt.eq(x.shape[0], n_steps))


@_logprob.register(HiddenMarkovRV)
def _hidden_markov_logp(
    op: Any, values: Any, rng: Any, *parameters: Any, **kwargs: Any
) -> TensorVariable:
    initial, transition, lengths, known, missing, *components = parameters
    value = uncast(values[0])
    k = transition.type.shape[-1]
    labelled = not isinstance(known, Constant) or (known.data >= 0).any()
    n_steps = value.type.shape[0] or value.shape[0]
    known = _for_each_step("known_states", known, n_steps) if labelled else known
    if not isinstance(missing := uncast(missing), Constant) or missing.data.any():
        missing = _for_each_step("missing", missing, n_steps)
    table, rows = log_emission(components, value, missing, k, tabulate=not labelled)
    if labelled:
        table = pt.switch(
            (known < 0)[:, None] | pt.eq(known[:, None], np.arange(k)), table, -np.inf
        )
    per_step = table if rows is None else table[rows]
    form, inputs = _prepare(initial, transition, per_step, lengths)
    if rows is not None:
        form, inputs = (
            form._replace(emission="mk"),
            inputs | {"log_emission": table, "emission_rows": rows},
        )
    logp = Forward(("log_likelihood",), form).named(**inputs)["log_likelihood"]
    valid = [(x >= 0).all() & (abs(x.sum(-1) - 1) < ROUNDING).all() for x in (initial, transition)]
    return check_parameters(
        logp, *valid, msg="initial and the rows of transition are probabilities that sum to 1"
    )


@_support_point.register(HiddenMarkovRV)
def _hidden_markov_support_point(op: Any, rv: Any, rng: Any, *parameters: Any) -> TensorVariable:
    return stack([support_point(x) for x in parameters[5:]])[:, 0].astype(rv.dtype)


@_change_dist_size.register(HiddenMarkovRV)
def _resize(op: Any, dist: Any, new_size: Any, expand: bool = False) -> TensorVariable:
    return op.rv_op(*dist.owner.inputs[1:], size=new_size, as_float=dist.dtype == "float64")
