"""The M-step of a switching regression with normal errors, in closed form."""

import numpy as np

from bayes_hmm.emissions import LogNormal, Normal
from bayes_hmm.emissions.family import Update
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parameters.parameter import Plain
from bayes_hmm.parameters.regression import LAGS, Linear


class LeastSquares:
    """Weighted least squares for the coefficients of `mu`, and then `sigma` from the residuals."""

    @staticmethod
    def suits(dataset: Dataset) -> bool:
        structure = dataset.structure
        if type(structure.emission) not in (Normal, LogNormal):
            return False
        mu, sigma = structure.parameters["mu"], structure.parameters["sigma"]
        free = isinstance(mu, Linear) and len(mu.variables) == 1 and mu.coefficients.all_free
        plain = all(v.closed_form for v in (*mu.variables, *sigma.variables))
        return free and plain and isinstance(sigma, Plain)

    def __init__(self, dataset: Dataset) -> None:
        mu, steps = dataset.structure.parameters["mu"], dataset.inputs.steps
        assert isinstance(mu, Linear)
        columns = [steps["mu:design"]] if mu.formula.terms else []
        columns += [steps[LAGS][:, : mu.n_lag_terms]] if mu.lags else []
        self.variable, self.seen = mu.coefficients, np.flatnonzero(dataset.observed)
        self.design = np.column_stack(columns)[self.seen]
        self.y = dataset.structure.emission.located(np.asarray(dataset.y, float)[self.seen])
        # Solved on standardised columns, so that large offsets cost no precision.
        self.means = self.variable.means[0]
        self.scales = np.linalg.norm(self.design - self.means, axis=0).clip(1e-300)
        self.standardised = (self.design - self.means) / self.scales

    def solve(self, values: dict[str, np.ndarray], weights: np.ndarray, update: Update) -> None:
        variable, z, weights = self.variable, self.standardised, weights[self.seen]
        residuals = self.y[:, None] - self.design @ values[variable.name].T
        precision = (update.current["sigma"].min() / update.current["sigma"]) ** 2
        # Shared coefficients have one slot, in which all the states' equations add up.
        gram, right = np.zeros((variable.size, variable.size)), np.zeros(variable.size)
        for slots, w, r in zip(variable.slots, (weights * precision).T, residuals.T, strict=True):
            weighted = z.T * w
            gram[slots[:, None], slots] += weighted @ z
            right[slots] += weighted @ r
        # Solving for the change leaves alone whatever the data does not inform.
        change = np.linalg.lstsq(gram, right, rcond=1e-13)[0][variable.slots] / self.scales
        change[:, 0] -= change @ self.means
        values[variable.name] = values[variable.name] + change
        residuals = self.y[:, None] - self.design @ values[variable.name].T
        update(
            "sigma",
            np.einsum("tk,tk,tk->k", weights, residuals, residuals),
            weights.sum(0),
            np.sqrt,
        )
