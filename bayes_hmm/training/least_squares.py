"""The M-step of a switching regression with normal errors, in closed form."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_hmm.core.compiler.linalg import eigenvalue_bounds, inverse_cholesky
from bayes_hmm.emissions import LogNormal, Normal
from bayes_hmm.emissions.family import Update
from bayes_hmm.emissions.sums import totals, weighted_sum
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parameters.parameter import Plain
from bayes_hmm.parameters.regression import LAGS, Linear
from bayes_hmm.programs import namespace

_RANK = 1e-13  # Directions weaker than this, relative to the strongest, are not informed.
_TRACED_COEFFICIENTS = 32  # With more, BLAS is faster than a kernel.


class LeastSquares:
    """Weighted least squares for the coefficients of `mu`, and then `sigma` from the residuals."""

    @staticmethod
    def suits(dataset: Dataset) -> bool:
        structure = dataset.structure
        if type(structure.emission) not in (Normal, LogNormal):
            return False
        mu, sigma = structure.parameters["mu"], structure.parameters["sigma"]
        if not isinstance(mu, Linear) or mu.groups or not isinstance(sigma, Plain):
            return False
        plain = all(v.closed_form for v in (*mu.variables, *sigma.variables))
        # The states that learn any coefficient must all learn the same ones.
        return plain and mu.coefficients.size > 0 and mu.coefficients.basis.ones.ndim == 1

    def __init__(self, dataset: Dataset) -> None:
        mu, steps = dataset.structure.parameters["mu"], dataset.inputs.steps
        assert isinstance(mu, Linear)
        columns = [steps["mu:design"]] if mu.formula.terms else []
        columns += [steps[LAGS][:, : mu.n_lag_terms]] if mu.lags else []
        self.variable = variable = mu.coefficients
        design, seen = np.column_stack(columns), dataset.observed
        y = dataset.structure.emission.located(np.asarray(dataset.y, float))
        # Solved on orthogonal columns, so that large offsets cost no precision.
        to_units = variable.basis.to_coefficients * variable.free.any(0)[:, None]
        self.long = {
            "fit:y": np.where(seen, y, 0.0),
            "fit:seen": seen,
            "fit:design": design,
            "fit:standardised": design @ to_units.T,
        }
        # Shared coefficients have one slot, in which all the states' equations add up.
        slots = (variable.slots[..., None] == np.arange(variable.size)) & variable.free[..., None]
        self.fixed = {"fit:slots": 1.0 * slots, "fit:to units": to_units}
        self.traceable = variable.slots.size <= _TRACED_COEFFICIENTS

    def solve(self, named: dict[str, Any], weights: Any, update: Update) -> None:
        """Replace the coefficients among `named`, which are all arrays or all tensors."""
        xp, name, sigma = namespace(weights), self.variable.name, update.current["sigma"]
        y, design, z = named["fit:y"][:, None], named["fit:design"], named["fit:standardised"]
        weights, slots = weights * named["fit:seen"][:, None], named["fit:slots"]
        precise, residuals = weights * (sigma.min() / sigma) ** 2, y - design @ named[name].T
        gram: Any = 0.0
        for state in range(self.variable.shape[0]):
            gram += slots[state].T @ ((z * precise[:, state, None]).T @ z) @ slots[state]
        right = (slots * weighted_sum(z, precise * residuals)[..., None]).sum((0, 1))
        # Solving for the change leaves alone whatever the data does not inform.
        change = np.linalg.lstsq(gram, right, rcond=_RANK)[0] if xp is np else _solved(gram, right)
        named[name] = named[name] + (slots * change).sum(-1) @ named["fit:to units"]
        residuals = y - design @ named[name].T
        update("sigma", totals(weights * residuals**2), totals(weights), xp.sqrt)


def _solved(gram: TensorVariable, right: TensorVariable) -> TensorVariable:
    """NaN unless the rank is clearly full, which asks for the step on arrays."""
    whitener = inverse_cholesky(gram)
    least, most = eigenvalue_bounds(gram, whitener)
    solution = (whitener * (whitener * right).sum(1, keepdims=True)).sum(0)
    return pt.switch(least[0] > _RANK * most[0], solution, np.nan)
