"""The multivariate normal family."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.special import ndtr

from bayes_hmm.core.compiler.linalg import inverse_cholesky
from bayes_hmm.data.values import has_gaps
from bayes_hmm.emissions.family import Family, Update, in_state
from bayes_hmm.emissions.sums import by_state, summed, totals, weighted_sum
from bayes_hmm.emissions.vectors import RowFamily
from bayes_hmm.parameters.domains import CovarianceMatrix, Location, Scale, Slot, Typical
from bayes_hmm.parameters.specs import Shared, is_prior
from bayes_hmm.programs import Arrays, Key, Symbols, namespace


class MvNormal(RowFamily):
    """Normal vectors. A row with gaps is scored on the columns that it has.

    Parameters
    ----------
    mu : (K, D), optional
    cov : (K, D, D), optional
        For a full covariance. ``cov=bh.Shared()`` learns one matrix for all states.
    covariance : {"full", "diagonal", "spherical", "shared"}, optional
        By default full, unless `sigma` is given.
    sigma : (K, D) or (K,), optional
        The standard deviations of a diagonal or spherical covariance.
    columns : sequence, optional
        The names of the columns. By default, the training data's.
    """

    distribution = pm.MvNormal
    takes_tensors = True

    def __init__(
        self,
        mu: Any = None,
        cov: Any = None,
        *,
        covariance: str | None = None,
        sigma: Any = None,
        columns: Any = None,
    ) -> None:
        if covariance == "shared" and (cov is None or is_prior(cov)):
            cov = Shared(cov)
        elif covariance in (None, "full") and isinstance(cov, Shared):
            covariance = "shared"
        if covariance is None and sigma is None:
            covariance = "full"
        elif covariance is None:
            per_state = isinstance(sigma, list | tuple | np.ndarray) and np.ndim(sigma) == 1
            covariance = "spherical" if per_state else "diagonal"
        if covariance not in ("full", "shared", "diagonal", "spherical"):
            raise ValueError(
                f"covariance is {covariance!r}, but must be 'full', 'diagonal', 'spherical' "
                "or 'shared'"
            )
        self.covariance = covariance
        full = self._full
        if (sigma if full else cov) is not None:
            raise ValueError(
                "Give cov= for a full covariance, and sigma= for a diagonal or spherical one"
            )
        spread = {"cov": CovarianceMatrix()} if full else {"sigma": Scale()}
        self.parameters = {"mu": Location(), **spread}
        super().__init__(columns, mu=mu, **({"cov": cov} if full else {"sigma": sigma}))

    @property
    def _full(self) -> bool:
        return self.covariance in ("full", "shared")

    def _has_columns(self, spec: Any) -> bool:
        return self.covariance != "spherical" or spec is self.mu

    @property
    def cov(self) -> Any:
        """The covariance matrices, whatever their form."""
        if self._full:
            return self._specs["cov"]
        if not isinstance(self.sigma, np.ndarray):
            return None
        return self._sd({"sigma": self.sigma})[..., None] ** 2 * np.eye(self.width)

    def _sd(self, p: Any) -> Any:
        if self._full:
            return np.sqrt(np.diagonal(p["cov"], axis1=-2, axis2=-1))
        return p["sigma"][..., None] if self.covariance == "spherical" else p["sigma"]

    @property
    def key(self) -> Key:
        return super().key, self._full or self.covariance

    def options(self) -> dict[str, Any]:
        return {"covariance": self.covariance, **super().options()}

    def slots(self) -> dict[str, Slot]:
        row, column = self.axis("feature"), self.axis("other_feature")
        axes = {
            "mu": (row,),
            "cov": (row, column),
            "sigma": (row,) * (self.covariance == "diagonal"),
        }
        slots = {name: slot._replace(axes=axes[name]) for name, slot in super().slots().items()}
        if self.covariance == "shared":
            slots["cov"] = slots["cov"]._replace(shared=True)
        return slots

    def prepare(self, y: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        if self.exact_on(y):
            return {}, {}
        patterns, rows = np.unique(~np.isnan(y), axis=0, return_inverse=True)
        # Padded to a power of two, so that new data rarely compiles anything.
        padded = np.resize(patterns, (1 << (len(patterns) - 1).bit_length(), y.shape[1]))
        return {"patterns": padded}, {"pattern": rows.astype(np.uint32)}

    def exact_on(self, y: np.ndarray) -> bool:
        if not self._full or not has_gaps(y):
            return True
        missing = np.isnan(y)
        return bool((missing == missing[:, :1]).all())

    def log_density(
        self, p: Symbols, y: TensorVariable, batch: int, extra: Symbols
    ) -> TensorVariable:
        y, mu = self.across_states(y, batch), self.states_last(p["mu"], batch)
        seen = ~pt.isnan(y)
        if not self._full:
            density = pm.logp(
                pm.Normal.dist(mu, self.states_last(self._sd(p), batch)), pt.switch(seen, y, 0.0)
            )
            return pt.switch(seen, density, 0.0).sum(1)
        # PyMC's density solves a system at every step; here each matrix is inverted once.
        cov, eye = p["cov"], np.eye(self.width)
        if "patterns" in extra:  # A missing column becomes independent, with no error.
            both = extra["patterns"][:, :, None] & extra["patterns"][:, None, :]
            cov = pt.switch(pt.expand_dims(both, tuple(range(1, batch + 1))), cov, eye)
        whitener = inverse_cholesky(cov)
        log_scale = pt.log((whitener * eye).sum(-1)).sum(-1)
        whitener = self.states_last(whitener, batch)
        if "patterns" in extra:
            whitener, log_scale = whitener[extra["pattern"]], log_scale[extra["pattern"]]
        z = (whitener * pt.switch(seen, y - mu, 0.0)[:, None]).sum(2)
        density = (
            log_scale
            - 0.5 * (z**2).sum(1)
            - 0.5 * np.log(2 * np.pi) * seen.astype("float64").sum(1)
        )
        return pt.switch(seen.any(1), density, 0.0)

    def mean(self, p: Arrays) -> np.ndarray:
        return p["mu"]

    def cdf(self, p: Arrays, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (ndtr((y[:, None] - p["mu"]) / self._sd(p)),) * 2

    def draw(self, p: Arrays, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((len(states), self.width))
        if not self._full:
            return in_state(p["mu"], states) + in_state(self._sd(p), states) * noise
        roots = np.linalg.cholesky(p["cov"][0])
        columns = [np.einsum("ij,ij->i", roots[:, d][states], noise) for d in range(self.width)]
        return in_state(p["mu"], states) + np.column_stack(columns)

    def estimate(self, y: np.ndarray, weights: np.ndarray, update: Update) -> None:
        xp, full, batch = namespace(y), self._full, weights.ndim - 1
        gaps = xp.isnan(y) if xp is pt or has_gaps(y) else None
        # A full covariance is only traced if its rows are whole, or else have no weight.
        if gaps is None or (full and xp is pt):
            total = totals(weights)[..., None]
        else:
            total = weighted_sum(xp.where(gaps, 0.0, np.float64(1)), weights)
        mu = update(
            "mu", weighted_sum(y if gaps is None else xp.where(gaps, 0.0, y), weights), total
        )

        def build(s: Symbols) -> list[TensorVariable]:
            rows = self.across_states(s["y"], batch)
            error = pt.switch(pt.isnan(rows), 0.0, rows - self.states_last(s["mu"][None], batch))
            products = error[:, :, None] * error[:, None] if full else error**2
            return [(products * pt.expand_dims(s["weights"], (1, 2)[: 1 + full])).sum(0)]

        mu = by_state(mu, weights, self.width)
        scatter = summed(("scatter", full), build, {"mu": mu}, y, weights)
        scatter = xp.moveaxis(scatter, (0, 1)[: 1 + full], (-2, -1)[1 - full :])
        if full:
            update("cov", scatter, totals(weights)[..., None, None])
        elif self.covariance == "diagonal":
            update("sigma", scatter, total, xp.sqrt)
        else:
            update("sigma", scatter.sum(-1), by_state(total, weights, self.width).sum(-1), xp.sqrt)

    @property
    def closed_form(self) -> bool:
        """A mean that is shared or partly known is coupled to the covariance."""
        if isinstance(self.mu, np.ndarray):
            gaps = np.isnan(np.atleast_1d(self.mu))
            return not self._full or bool((gaps == gaps[..., :1]).all())
        return self.mu is None

    def guess(self, y: np.ndarray, weights: np.ndarray, update: Update) -> None:
        self.estimate(y, weights, update)

    def typical(self, y: np.ndarray, counts: np.ndarray) -> dict[str, Typical]:
        diagonal = MvNormal(covariance="diagonal", columns=range(self.width))
        found = Family.typical(diagonal, y, counts)
        _, sd, grain = found.pop("sigma")
        if self.covariance == "spherical":
            sd, grain = np.sqrt(np.mean(sd**2)), grain.min()
        full = self._full
        return found | {
            "cov" if full else "sigma": Typical(np.diag(sd**2) if full else sd, sd, grain)
        }
