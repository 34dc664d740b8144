"""The log density of every observation in every state, from PyMC distributions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pymc.pytensorf import constant_fold
from pytensor.compile import SharedVariable
from pytensor.gradient import DisconnectedType
from pytensor.graph import rewrite_graph
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.graph.traversal import graph_inputs
from pytensor.scalar import Cast
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable

from bayes_hmm.core.compiler import KernelOp
from bayes_hmm.core.compiler.ops import Layout
from bayes_hmm.emissions import MvNormal
from bayes_hmm.programs import PYTHON, stabilised


def is_stacked(components: Sequence[TensorVariable]) -> bool:
    """Whether one distribution holds all the states along its last batch axis."""
    return len(components) == 1


def stack(per_state: Sequence[TensorVariable]) -> TensorVariable:
    return per_state[0] if is_stacked(per_state) else pt.stack(per_state, axis=1)


def shape_now(x: TensorVariable) -> tuple[int, ...]:
    """The shape with today's data and coordinates, which is often not static."""
    if None not in x.type.shape:
        return x.type.shape
    sizes = [pt.as_tensor(size) for size in constant_fold(list(x.shape), raise_not_constant=False)]
    return tuple(int(size) for size in pm.compile([], sizes, mode=PYTHON)())


def uncast(value: TensorVariable) -> TensorVariable:
    """The constant behind observed integers, which PyMC wraps in casts; else `value` itself."""
    x = value
    while x.owner is not None and isinstance(getattr(x.owner.op, "scalar_op", None), Cast):
        (x,) = x.owner.inputs
    return x if isinstance(x, Constant) and x.dtype == value.dtype else value


def is_plain(op: Any) -> bool:
    """Whether this is one of PyMC's own distributions that is a single random op."""
    own = (
        type(op).__module__.startswith(("pymc.", "pytensor."))
        and "CustomDist" not in type(op).__name__
    )
    return isinstance(op, RandomVariable) and own


def steady_parameters(components: Sequence[TensorVariable]) -> list[TensorVariable] | None:
    """The parameters of a plain, stacked distribution, if none varies in time."""
    op = components[0].owner.op
    if not (is_stacked(components) and is_plain(op)):
        return None
    parameters = []
    for x, core in zip(op.dist_params(components[0].owner), op.ndims_params, strict=True):
        leading = tuple(range(x.ndim - core - 1))
        if not all(x.type.broadcastable[axis] for axis in leading):
            return None
        parameters.append(pt.atleast_Nd(x.squeeze(leading), n=core + 1))
    return parameters


def log_emission(
    components: Sequence[TensorVariable],
    value: TensorVariable,
    missing: TensorVariable,
    k: int,
    *,
    tabulate: bool,
) -> tuple[TensorVariable, TensorVariable | None]:
    """Return (T, K), or a table and each step's row in it. Gaps are rows of zeros."""
    if not isinstance(missing, Constant) or missing.data.any():
        value = pt.switch(pt.shape_padright(missing, value.ndim - 1), np.float64(np.nan), value)
    op, steady, rows = components[0].owner.op, steady_parameters(components), None
    if steady is None or _has_open_bound(steady):
        return general_log_emission(components, value), None
    steady = [
        pt.broadcast_to(x, (k, *tuple(x.shape)[1:])) if x.type.shape[0] != k else x for x in steady
    ]
    if isinstance(op, pm.MvNormal) and isinstance(value, Constant):
        return _normal_vectors(steady, value.data), None
    if tabulate and isinstance(value, Constant) and not op.ndim_supp and op.dtype.startswith("int"):
        distinct, positions = np.unique(value.data, return_inverse=True)
        value, rows = pt.constant(distinct), pt.constant(positions.astype(np.uint32))
    if _is_data(value) and not op.ndim_supp and not any(op.ndims_params):
        return StateDensity(op, len(steady))(value, *steady), rows
    return general_log_emission([_distribution(op, steady)], value), rows


def _distribution(op: RandomVariable, parameters: Sequence[TensorVariable]) -> TensorVariable:
    return op(*parameters, rng=pt.random.shared_rng(seed=None), return_next_rng=True)[1]


def _has_open_bound(parameters: Sequence[TensorVariable]) -> bool:
    """PyMC's densities avoid a NaN gradient only if they can see that a bound is infinite."""
    return any(
        isinstance(x, TensorVariable) and isinstance(x, Constant) and np.isinf(x.data).any()
        for x in graph_inputs(parameters)
    )


def _is_data(value: TensorVariable) -> bool:
    """Whether no gradient is needed with respect to it."""
    return all(isinstance(x, Constant | SharedVariable) for x in graph_inputs([value]))


def general_log_emission(
    components: Sequence[TensorVariable], value: TensorVariable
) -> TensorVariable:
    """(T, K) from PyMC's own graph of each density."""
    ndim = value.ndim - 1
    gaps = pt.isnan(value)
    if isinstance(value, Constant) and ndim:
        flat = np.isnan(value.data).reshape(len(value.data), -1)
        for step in np.flatnonzero(flat.any(1) & ~flat.all(1))[:1]:
            raise ValueError(
                f"Row {step} is partly missing, which needs a pm.MvNormal that is constant in time"
            )
    missing = gaps.any(tuple(range(1, value.ndim))) if ndim else gaps
    if value.dtype.startswith("float"):
        # A real observation stands in, so that no NaN reaches the gradient.
        filler = value[pt.argmin(missing)]
        value = pt.switch(
            pt.shape_padright(missing, ndim), pt.switch(pt.isnan(filler), 0, filler), value
        )
    value = value.astype(components[0].dtype)
    densities = [
        pm.logp(x, value[:, None] if is_stacked(components) else value, warn_rvs=False)
        for x in components
    ]
    return pt.switch(missing[:, None], 0.0, stack(densities))


def _normal_vectors(parameters: Sequence[TensorVariable], y: np.ndarray) -> TensorVariable:
    """The family's own density, which can score part of a row."""
    mu, cov = parameters
    k, width = mu.type.shape[0], y.shape[1]
    family = MvNormal(columns=range(width))
    fixed, long = family.prepare(y)
    p = {
        "mu": pt.specify_shape(mu, (k, width))[None],
        "cov": pt.specify_shape(cov, (k, width, width))[None],
    }
    return family.log_density(
        p, pt.constant(y), 1, {name: pt.constant(x) for name, x in (fixed | long).items()}
    )


class StateDensity(KernelOp):
    """A scalar distribution's log density at each step and state, or its gradient, as one loop."""

    __props__ = ("distribution", "n_parameters", "gradient")

    def __init__(
        self, distribution: RandomVariable, n_parameters: int, gradient: bool = False
    ) -> None:
        self.distribution, self.n_parameters, self.gradient = distribution, n_parameters, gradient

    @property
    def _names(self) -> list[str]:
        return [f"parameter{i}" for i in range(self.n_parameters)]

    def layouts(self) -> tuple[Layout, Layout]:
        parameters: Layout = dict.fromkeys(self._names, ("float64", "k"))
        given, density = {"y": ("float64", "t"), **parameters}, {"density": ("float64", "tk")}
        return (given | density, parameters) if self.gradient else (given, density)

    def define(self, **inputs: TensorVariable) -> dict[str, TensorVariable]:
        parameters = [inputs[name] for name in self._names]
        y, distribution = inputs["y"][:, None], _distribution(self.distribution, parameters)
        missing = pt.isnan(y)
        # A real observation stands in, so that no NaN reaches the gradient.
        filler = pt.switch(missing, -np.inf, y).max()
        y = pt.switch(missing, pt.switch(pt.isinf(filler), 1.0, filler), y)
        density = pt.switch(missing, 0.0, stabilised(pm.logp(distribution, y)))
        reject_invalid = dfs_rewriter(local_check_parameter_to_ninf_switch)
        density = rewrite_graph(density, include=(), custom_rewrite=reject_invalid)
        if not self.gradient:
            return {"density": density}
        weights = inputs["density"]
        gradients = pt.grad(
            None,
            parameters,
            known_grads={density: weights},
            disconnected_inputs="ignore",
            null_gradients="return",
        )
        results = {}
        for name, gradient in zip(self._names, gradients, strict=True):
            if not isinstance(gradient, TensorVariable):  # A count, such as a number of trials.
                gradient = pt.zeros_like(inputs[name])
            # A parameter on its boundary, such as a rate of zero, gives 0 * inf.
            results[name] = pt.switch(pt.isnan(gradient), 0.0, gradient)
        return results

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[position > 0] * len(node.outputs) for position in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Any], outputs: Any, cotangents: Sequence[Any]) -> list[Any]:
        if self.gradient:
            raise NotImplementedError("HiddenMarkov has no second derivative")
        gradient = StateDensity(self.distribution, self.n_parameters, gradient=True)
        return [DisconnectedType()(), *gradient(*inputs, cotangents[0], return_list=True)]
