"""The log posterior of a structure, as a graph of one unconstrained vector."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from bayes_hmm import programs
from bayes_hmm.core.ops import Form, Forward, whole_sequences
from bayes_hmm.emissions.family import Collector
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.engine import Engine
from bayes_hmm.parameters.chains import TRANSITION_ROWS
from bayes_hmm.parameters.simplex import Simplex
from bayes_hmm.parameters.space import THETA, Space
from bayes_hmm.programs import Arrays, Symbols
from bayes_hmm.structure import Structure

_STARTS, _ROWS = "starts:", "rows:"
_WHITENED = 400  # Beyond this many parameters a dense Hessian costs more than it saves.
_SPREAD_SCALE, _WIDEST = 0.2, 2.0  # Standard deviations, where the curvature says too little.


def data_arrays(dataset: Dataset) -> dict[str, np.ndarray]:
    """Everything that `log_likelihood` reads from the data, besides the fixed inputs."""
    rows = {} if dataset.rows is None else {_ROWS: dataset.rows.astype(np.uint32)}
    arrays = {**dataset.inputs.long(), _STARTS: dataset.data.starts, **rows}
    return {
        name: np.ascontiguousarray(x, np.float64 if name == "y:" else None)
        for name, x in arrays.items()
    }


def log_likelihood(structure: Structure, form: Form, s: Symbols) -> TensorVariable:
    tensors = dict(
        zip(("initial", "transition", "log_emission"), structure.tensors(s), strict=True)
    )
    rows = {"transition_rows": s.get(TRANSITION_ROWS), "emission_rows": s.get(_ROWS)}
    inputs = {**tensors, "starts": s[_STARTS], **whole_sequences(structure.k), **rows}
    return Forward(("log_likelihood",), form).named(**inputs)["log_likelihood"]


def _with_one_pass(
    total: TensorVariable, gradient: TensorVariable, likelihood: TensorVariable
) -> list[TensorVariable]:
    """Take the likelihood from the pass that computes its gradient, which Baum-Welch also runs."""
    op = likelihood.owner.op.with_gradient()
    (both,) = {x.owner for x in ancestors([gradient]) if x.owner and x.owner.op == op}
    return graph_replace([total, gradient], {likelihood: both.outputs[0]})


def sampling_space(dataset: Dataset, anchor: Arrays) -> Space:
    structure = dataset.structure
    first, moves, weights = Engine(dataset, anchor).expected_counts()[1]
    counts = _Counts()
    if any(isinstance(v, Simplex) for x in structure.parameters.values() for v in x.variables):
        structure.emission.fit(dataset.y, weights, counts, rough=True)
    return Space(structure.learned, anchor, counts.tops | {"initial": first, "transition": moves})


class _Counts(Collector):
    """Keeps the sums from which a family estimates its parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.tops: dict[str, np.ndarray] = {}

    def __call__(self, name: str, top: Any, bottom: Any = 1.0, then: Any = None) -> np.ndarray:
        self.tops[name] = top
        return super().__call__(name, top, bottom, then)


class Target:
    """The posterior in coordinates z, where ``theta = centre + basis @ z``.

    After `whiten`, the mode is at 0 and the curvature there is 1, so NUTS takes few steps.
    """

    def __init__(self, dataset: Dataset, space: Space) -> None:
        structure, form = dataset.structure, dataset.form
        self.space, self.dense = space, space.size <= _WHITENED

        def build(s: Symbols) -> list[TensorVariable]:
            z, basis = s[THETA], s["basis:"]
            s[THETA] = s["centre:"] + (z @ basis if basis.ndim == 2 else z * basis)
            parts = space.constrain(s)
            likelihood = log_likelihood(
                structure, form, s | {name: x.value for name, x in parts.items()}
            )
            total = pt.add(likelihood, *(x.log_prior + x.log_jacobian for x in parts.values()))
            return _with_one_pass(total, pt.grad(total, z), likelihood)

        fixed = {
            THETA: np.zeros(space.size),
            "centre:": space.theta(space.anchor),
            "basis:": np.eye(space.size) if self.dense else np.ones(space.size),
            **structure.known,
            **space.constants,
            **dataset.inputs.fixed,
        }
        long = data_arrays(dataset)
        self.program = programs.program(
            ("posterior", structure.key, space.key, form), build, fixed, long
        )
        self.arrays = fixed | long

    def __call__(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.program(self.arrays | {THETA: z})
        return float(value), gradient

    def theta(self, z: np.ndarray) -> np.ndarray:
        basis = self.arrays["basis:"]
        return self.arrays["centre:"] + (z @ basis if self.dense else z * basis)

    @property
    def scales(self) -> np.ndarray:
        """The rough posterior standard deviation of each entry of theta."""
        basis = self.arrays["basis:"]
        return np.sqrt(np.square(basis).sum(0)) if self.dense else basis

    def whiten(self, frozen: np.ndarray) -> None:
        """Move to the mode, except along the `frozen` coordinates, and match its curvature."""
        from scipy.optimize import minimize

        def loss(z: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self(z)
            if np.isfinite(value) and np.isfinite(gradient).all():
                return first - value, -gradient * ~frozen
            return 1e3 + abs(first), 0 * z  # Finite, so that the line search steps back.

        zero = np.zeros(self.space.size)
        first, _ = self(zero)
        if not np.isfinite(first):
            raise ValueError(
                "The posterior density is zero where sampling would start; check the priors"
            )
        limits = {"maxiter": 300, "ftol": 1e-7}
        mode = minimize(loss, zero, jac=True, method="L-BFGS-B", options=limits).x
        self.arrays["centre:"] = self.theta(mode)
        if not self.dense:
            self.arrays["basis:"] = np.full(len(zero), 0.1)
            return
        slope = self(zero)[1]
        hessian = np.array([slope - self(1e-6 * step)[1] for step in np.eye(len(zero))]) / 1e-6
        hessian = np.nan_to_num((hessian + hessian.T) / 2, posinf=0, neginf=0)
        # The spread of group effects and those effects form a funnel, which no rotation suits.
        hessian[frozen], hessian[:, frozen] = 0.0, 0.0
        hessian[frozen, frozen] = (1 / _SPREAD_SCALE) ** 2
        self.arrays["basis:"] = _inverse_root(hessian)


def _inverse_root(hessian: np.ndarray) -> np.ndarray:
    """A basis in which the curvature is 1, except where it is flat or has the wrong sign."""
    scales = np.maximum(hessian.diagonal(), _WIDEST**-2) ** -0.5
    correlation = np.where(np.eye(len(hessian)), 1.0, hessian * np.outer(scales, scales))
    spectrum, vectors = np.linalg.eigh(correlation)
    spectrum = np.where(spectrum > 1e-6, spectrum, 1.0)
    return (vectors * spectrum**-0.5) @ vectors.T * scales
