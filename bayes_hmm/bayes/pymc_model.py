"""A structure and its data as an ordinary `pymc.Model`, with the density that `fit` samples."""

import warnings
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import _support_point
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Constant
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable

from bayes_hmm.bayes.density import data_arrays, log_likelihood
from bayes_hmm.bayes.trace import OBSERVED_NAME, coordinates, observed_dims
from bayes_hmm.core.compiler.kernel import graphs_in_float64
from bayes_hmm.distribution.densities import uncast
from bayes_hmm.inference import simulation
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parameters.simplex import Simplex
from bayes_hmm.parameters.space import Space
from bayes_hmm.parameters.variables import Variable
from bayes_hmm.programs import Symbols


class Standardised(Transform):
    """A variable's own map to the real line, stretched so that samplers jitter it sensibly."""

    name = "standardised"

    def __init__(self, variable: Variable, constants: Symbols, scales: np.ndarray) -> None:
        self.variable, self.constants, self.scales = variable, constants, scales

    @graphs_in_float64()
    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        return self.variable.unconstrain(value, self.constants) / self.scales

    @graphs_in_float64()
    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        return self.variable.constrain(value * self.scales, self.constants).value

    @graphs_in_float64()
    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        part = self.variable.constrain(value * self.scales, self.constants)
        if not _is_sparse(self.variable):
            return part.log_jacobian
        # PyMC scores the probabilities, which underflow in the prior's long tail. Add what it lost.
        lost = part.log_prior - self.variable.log_prior(part.value, self.constants)
        return part.log_jacobian + lost


class ObservedRV(RandomVariable):
    """The observations given every learned variable. Draws come from the library's simulator."""

    name = "hidden_markov"
    _print_name = ("HiddenMarkov", "\\operatorname{HiddenMarkov}")
    dataset: Dataset
    y: np.ndarray

    @classmethod
    def on(cls, dataset: Dataset) -> "ObservedRV":
        """A subclass holds the data, because PyTensor copies random ops by their class."""
        y, learned = dataset.observations(), dataset.structure.learned
        y = y.astype(np.float64) if simulation.has_holes(dataset) else y
        axes = [",".join(f"a{i}_{j}" for j in range(len(v.shape))) for i, v in enumerate(learned)]
        signature = f"({'),('.join(axes)})->({'t,d' if y.ndim > 1 else 't'})"
        kind = type(cls.__name__, (cls,), {"dataset": dataset, "y": y, "signature": signature})
        # The simulator is compiled already, so nothing is lost by calling it from Python.
        warnings.filterwarnings("ignore", f"Numba will use object mode to run {cls.name}_rv")
        return kind(dtype=y.dtype.name)

    def _supp_shape_from_params(
        self, dist_params: Any, param_shapes: Any = None
    ) -> tuple[int, ...]:
        return self.y.shape

    def values(self, learned: Any) -> dict[str, Any]:
        structure = self.dataset.structure
        return structure.known | {
            v.name: x for v, x in zip(structure.learned, learned, strict=True)
        }

    def rng_fn(self, rng: np.random.Generator, *arguments: Any) -> np.ndarray:
        return simulation.replicate(self.dataset, self.values(arguments[:-1]), rng)


@_logprob.register(ObservedRV)
@graphs_in_float64()
def _observed_logp(
    op: ObservedRV, values: Any, rng: Any, size: Any, *learned: Any, **kwargs: Any
) -> TensorVariable:
    value = uncast(values[0])
    if not isinstance(value, Constant) or not np.array_equal(value.data, op.y, equal_nan=True):
        raise NotImplementedError(
            "This model is tied to its data; use bh.HiddenMarkov to swap data in a model"
        )
    dataset = op.dataset
    arrays = op.values(learned) | dataset.inputs.fixed | data_arrays(dataset)
    return log_likelihood(dataset.structure, dataset.form, _tensors(arrays))


def _tensors(arrays: dict[str, Any]) -> Symbols:
    """With signed indices: PyTensor's rewrites misread unsigned constants that count down."""
    return {
        name: pt.as_tensor_variable(x.astype("int64") if x.dtype == "uint32" else x)
        for name, x in arrays.items()
    }


@_support_point.register(ObservedRV)
def _observed_support_point(op: ObservedRV, rv: Any, *inputs: Any) -> TensorVariable:
    return pt.as_tensor(np.nan_to_num(op.y))


@graphs_in_float64()
def pymc_model(dataset: Dataset, space: Space, scales: np.ndarray | None = None) -> pm.Model:
    constants = _tensors(space.constants)
    stops = np.cumsum([v.size for v in space.variables])[:-1]
    parts = np.split(np.ones(space.size) if scales is None else scales, stops)
    with pm.Model(coords=coordinates(dataset)) as model:
        learned = [
            _register(model, v, v.own(constants), space.anchor[v.name], own_scales)
            for v, own_scales in zip(space.variables, parts, strict=True)
        ]
        op = ObservedRV.on(dataset)
        _, rv = op(*learned, rng=pt.random.shared_rng(seed=None), return_next_rng=True)
        dims = observed_dims(dataset)
        model.register_rv(rv, OBSERVED_NAME, observed=pt.constant(op.y), dims=dims)
    return model


def _is_sparse(variable: Variable) -> bool:
    """Whether its draws can round to zero, where PyMC's Dirichlet has no density."""
    if not isinstance(variable, Simplex) or variable.prior is not None:
        return False
    return bool((variable.concentration < 1).any())


def _register(
    model: pm.Model, variable: Variable, c: Symbols, anchor: np.ndarray, scales: np.ndarray
) -> TensorVariable:
    prior = variable.distribution(c)
    if prior is None or _is_sparse(variable):  # Known or tied entries make it no standard one.
        prior = pm.CustomDist.dist(
            dist=lambda size: pt.specify_shape(variable.draw(c), variable.shape),
            logp=lambda value: variable.log_prior(value, c),
            support_point=lambda rv, *_: pt.constant(anchor),
            signature=f"->({','.join(f'a{i}' for i in range(len(variable.shape)))})",
            class_name=f"Prior_{variable.name}",
        )
    dims = tuple(axis.name for axis in variable.axes)
    rv = model.register_rv(
        prior, variable.name, dims=dims, default_transform=Standardised(variable, c, scales)
    )
    return pt.specify_shape(rv, variable.shape)
