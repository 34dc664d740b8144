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
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.utils import normalize_size_param

from bayes_hmm import core
from bayes_hmm.core.ops import Forward
from bayes_hmm.core.symbolic import _prepare
from bayes_hmm.data import BadValue, read
from bayes_hmm.data.values import Labels
from bayes_hmm.distribution.densities import is_stacked, log_emission, shape_now, stack
from bayes_hmm.emissions.support import REAL
from bayes_hmm.parameters.domains import Axis, Probabilities
from bayes_hmm.parameters.simplex import ROUNDING, Simplex
from bayes_hmm.structure import located


class HiddenMarkovRV(SymbolicRandomVariable):
    """The inputs are rng, initial, transition, lengths, known states, missing and the components."""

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
        first = _components(emission)[0]
        if observed is not None and not isinstance(observed, Variable):
            lengths = kwargs.get("lengths")
            data = read(
                observed,
                first.owner.op.ndim_supp,
                lengths=None if isinstance(lengths, Variable) else lengths,
                groups=groups,
                known_states=kwargs.get("known_states"),
            )
            if data.order is not None:
                raise ValueError(
                    "Each group's rows must be adjacent; sort the data by group, stably"
                )
            support = (
                REAL._replace(discrete=True, description="a whole number")
                if first.dtype.startswith("int")
                else REAL
            )
            values = located(lambda raw: support.check(raw.values)[0], data)
            kwargs["as_float"] = bool(np.isnan(values).any())
            # A tensor, because PyMC would impute the NaN in an array.
            observed = pt.as_tensor(values.astype("float64" if kwargs["as_float"] else first.dtype))
            kwargs["known_states"] = data.known_states
            if not isinstance(lengths, Variable):
                kwargs["lengths"] = data.lengths
        elif groups is not None:
            raise ValueError("groups= needs observations that are not a tensor; use lengths=")
        elif observed is not None:
            kwargs["as_float"] = observed.dtype.startswith("float")  # A cast would hide NaN.
        if observed is not None:
            kwargs.setdefault("steps", observed.shape[0])
        elif (dims := kwargs.get("dims")) is not None:
            kwargs.setdefault(
                "steps",
                pm.modelcontext(None).dim_lengths[dims if isinstance(dims, str) else dims[0]],
            )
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
        lengths = pt.stack([steps]) if lengths is None else pt.as_tensor(lengths)
        initial, transition = (
            _probabilities("initial", initial),
            _probabilities("transition", transition),
        )
        k = _check_states(initial, transition, components)
        transition = pt.specify_shape(transition, (*[None] * (transition.ndim - 2), k, k))
        known = np.full(1, -1)
        if known_states is not None:
            try:
                known = Labels(k, "state").encode(read(known_states, 0).raw.values).astype(np.int64)
            except BadValue as error:
                raise ValueError(error.at(f"row {error.row}", "The known state")) from None
        parameters = [
            initial,
            transition,
            lengths.astype("int64"),
            pt.constant(np.where(known == k, -1, known)),
            pt.as_tensor([False] if missing is None else missing).astype("bool"),
        ]
        return super().dist([*parameters, *components], **kwargs)


def _components(emission: Any) -> list[TensorVariable]:
    components = list(emission) if isinstance(emission, list | tuple) else [emission]
    for x in components:
        if not isinstance(x, TensorVariable) or not isinstance(
            getattr(x.owner, "op", None), RandomVariable | SymbolicRandomVariable
        ):
            raise TypeError(
                f"The emission must be made with .dist(), as in pm.Normal.dist(mu, sigma), not {x!r}"
            )
        check_dist_not_registered(x)
    if len({(x.owner.op.ndim_supp, x.dtype.startswith("float")) for x in components}) != 1:
        raise ValueError(
            "The states' distributions must have the same shape, and be all discrete or all continuous"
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


def _check_states(initial: TensorVariable, transition: TensorVariable, components: list) -> int:
    if initial.ndim not in (1, 2) or transition.ndim not in (2, 3):
        raise ValueError(
            "initial must be (K,) or (n_sequences, K), and transition (K, K) or (T, K, K)"
        )
    *_, rows, k = shape_now(transition)
    count = len(components)
    if is_stacked(components):
        batch = shape_now(components[0])[: components[0].ndim - components[0].owner.op.ndim_supp]
        count = batch[-1] if batch else 1
    if len({rows, k, shape_now(initial)[-1], count}) > 1:
        raise ValueError(
            f"The number of states is not consistent: initial has shape {shape_now(initial)}, "
            f"transition {shape_now(transition)}, and the emission has {count} along its last batch axis"
        )
    return k


@_logprob.register(HiddenMarkovRV)
def _hidden_markov_logp(
    op: Any, values: Any, rng: Any, *parameters: Any, **kwargs: Any
) -> TensorVariable:
    initial, transition, lengths, known, missing, *components = parameters
    (value,) = values
    k = transition.type.shape[-1]
    labelled = not isinstance(known, Constant) or (known.data >= 0).any()
    table, rows = log_emission(components, value, missing, k, tabulate=not labelled)
    if labelled:
        table = pt.switch(
            (known < 0)[:, None] | pt.eq(known[:, None], np.arange(k)), table, -np.inf
        )
    per_step = table if rows is None else table[rows]
    form, inputs = _prepare(
        initial, transition, per_step, None if lengths.type.shape == (1,) else lengths
    )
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
