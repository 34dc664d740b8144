"""Parameters that depend on covariates, on earlier observations and on individuals."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from bayes_hmm.data import Sequences
from bayes_hmm.parameters import domains
from bayes_hmm.parameters.domains import Axis, Domain, Typical
from bayes_hmm.parameters.entries import Entries
from bayes_hmm.parameters.formulas import Formula, GroupTerm
from bayes_hmm.parameters.parameter import Inputs, Parameter
from bayes_hmm.parameters.specs import Regression, is_prior
from bayes_hmm.programs import Arrays, Symbols

LAGS = "lags"  # The input that holds earlier observations, nearest first.


class Coefficients(Entries):
    """Coefficients in the user's units, learned as if the columns were standardised."""

    def __init__(self, *args: Any, means: np.ndarray, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.means = np.where(self.free[..., :1] & (self.support is None), means, 0.0)

    def constants(self, anchor: np.ndarray) -> dict[str, np.ndarray]:
        return super().constants(anchor) | {"means": self.means}

    def finish(self, value: TensorVariable, c: Symbols, sign: int = 1) -> TensorVariable:
        shift = (value * c["means"]).sum(-1, keepdims=True)
        return value - sign * shift * (np.arange(self.shape[-1]) == 0)

    def distribution(self, c: Symbols) -> TensorVariable | None:
        return None if self.prior is None else super().distribution(c)


class _Coefficient(domains.Location):
    width = 1.0  # The width is already in the unit.


class _Spread(domains.Positive):
    def prior(self, centre: Any, unit: Any) -> TensorVariable:
        return pm.HalfNormal.dist(pt.exp(centre))


class Linear(Parameter):
    """``inverse link(design @ coefficients + group effects)``; a softmax for probabilities."""

    varies = True

    def __init__(
        self,
        name: str,
        axes: tuple[Axis, ...],
        domain: Domain,
        spec: Regression,
        typical: Typical | None,
        data: Sequences | None,
        lagged: np.ndarray | None,
        lag_names: list[str],
        used: np.ndarray | None = None,
        silent: np.ndarray | None = None,
    ) -> None:
        if isinstance(domain, domains.CovarianceMatrix | domains.Count):
            raise ValueError(f"{name} cannot be a regression")
        if spec.lags and name in ("initial", "transition"):
            raise ValueError(f"{name} cannot have lags; pass earlier observations as covariates")
        self.name, self.domain, self.spec, self.lags = name, domain, spec, spec.lags
        self.shape = tuple(axis.size for axis in axes)
        self.per_sequence = name == "initial"
        self.n_lag_terms = len(lag_names)
        data = None if data is None else self._rows(data)
        if spec.covariates is not None:
            self.formula = Formula(spec.formula, pd.DataFrame(spec.covariates))
        elif data is not None:
            self.formula = Formula(spec.formula, data.covariates, data.locate)
        else:
            self.formula = Formula(spec.formula, None)
        self.terms = (*self.formula.terms, *lag_names)
        if not self.terms:
            raise ValueError(f"The formula {spec.formula!r} of {name} has no terms")
        self.allowed, self.moving = self._masks(spec.allowed)

        design = np.ones((1, len(self.terms)))
        if data is not None:
            design, frame = self.formula.evaluate(data.covariates, data.n_steps, data.locate)
            if self.lags and lagged is not None:
                design = np.column_stack([design, lagged[:, : self.n_lag_terms]])
        typical = typical or Typical(domain.default_guess(0.0, 1.0), 1.0, 1.0)
        unit = np.broadcast_to(domain.unit(typical.sd), self.shape)
        self.coefficients = self._coefficients(axes, design, typical, unit)
        self.variables = [self.coefficients]
        for term in self.formula.groups:
            spread = 1.0
            if term.slope and data is not None:
                spread = float(np.sqrt(np.mean(np.square(frame[term.slope])))) or 1.0
            self.variables += self._group_variables(term, axes, unit / spread)
        groups = tuple((term.name, term.slope) for term in self.formula.groups)
        self.key = (name, type(domain), self.n_lag_terms, groups, self.allowed.tobytes())

    def _rows(self, data: Sequences) -> Sequences:
        if not self.per_sequence:
            return data
        return replace(data.take(data.starts, np.arange(len(data.starts))), names=data.names)

    def _masks(self, allowed: Any) -> tuple[np.ndarray, np.ndarray]:
        """Which entries may be above zero, and which of those are not a row's reference."""
        everywhere = np.ones(self.shape, bool)
        if not self.domain.n_axes:
            if allowed is not None:
                raise ValueError(f"allowed= is for rows of probabilities, which {self.name} is not")
            return everywhere, everywhere
        allowed = everywhere if allowed is None else np.asarray(allowed, bool)
        if allowed.shape != self.shape or not allowed.any(-1).all():
            raise ValueError(f"allowed must have shape {self.shape}, with a True in every row")
        preferred = np.eye(self.shape[-1]) if self.name == "transition" else 0
        reference = (allowed * (1 + preferred)).argmax(-1)[..., None]
        return allowed, allowed & (np.arange(self.shape[-1]) != reference)

    def _link(self, value: Any) -> np.ndarray:
        value = np.broadcast_to(value, self.shape)
        if not self.domain.n_axes:
            return self.domain.link(value)
        logs = np.log(np.maximum(value, 1e-4))
        return logs - (logs * (self.allowed & ~self.moving)).sum(-1, keepdims=True)

    def _coefficients(
        self, axes: tuple[Axis, ...], design: np.ndarray, typical: Typical, unit: np.ndarray
    ) -> Coefficients:
        axes = (*axes, Axis(f"{self.name}_term", len(self.terms), self.terms))
        name, shape = f"{self.name}_coefficients", (*self.shape, len(self.terms))
        given, prior = self.spec.coefficients, None
        if is_prior(given):
            given, prior = None, given
        if given is not None and given.shape != shape:
            raise ValueError(
                f"{name} has shape {given.shape}, but needs {shape}, with the terms "
                f"{list(self.terms)} along the last axis"
            )
        known = np.full(shape, np.nan) if given is None else given
        for index in np.argwhere(~self.moving[..., None] & (np.nan_to_num(known) != 0))[:1]:
            raise ValueError(
                f"{name}{index.tolist()} belongs to a reference or forbidden entry, so must be 0"
            )
        shared = self._shared_terms()
        ties = np.arange(known.size).reshape(shape)
        ties = np.where(shared, ties[:1], ties)

        intercept = self.terms[0] == "Intercept"
        centred = intercept & (np.arange(len(self.terms)) > 0) & (shared | ~shared[0])
        means = np.where(centred, design.mean(0), 0.0)
        spread = np.sqrt(np.mean(np.square(design - means), axis=0))
        if len(design) > 1 and np.isnan(known).any():
            for column in np.flatnonzero(spread <= 1e-12 * abs(means))[:1]:
                raise ValueError(f"The term {self.terms[column]!r} of {self.name} never varies")
        if len(design) > len(self.terms) and np.isnan(known).all() and prior is None:
            standardised = design - intercept * (np.arange(len(means)) > 0) * design.mean(0)
            self._refuse_collinear(standardised / np.linalg.norm(standardised, axis=0).clip(1e-300))
        spread = np.where(spread > 0, spread, 1.0)
        # The coefficients that give a predictor of 1 at every step, as nearly as any do.
        self._ones = (
            np.eye(len(self.terms))[0]
            if intercept
            else np.linalg.lstsq(design, np.ones(len(design)))[0]
        )
        level = 0.0 if self.name in ("initial", "transition") else self._link(typical.value)
        centre = np.broadcast_to(level, self.shape)[..., None] * self._ones
        width = 2.5 if self.name == "transition" else self.domain.width
        widths = np.where(self._ones != 0, width, min(width, 1.5))
        scales = Typical(centre, unit[..., None] * widths / spread, 1.0)
        known = np.where(self.moving[..., None], known, 0.0)
        return Coefficients(
            name, axes, _Coefficient(), known, prior, scales, ties=ties, means=means
        )

    def _refuse_collinear(self, columns: np.ndarray) -> None:
        """Such coefficients are not identified, and would be counted in AIC and BIC."""
        for column in np.flatnonzero(abs(np.linalg.qr(columns, "r").diagonal()) < 1e-9)[:1]:
            raise ValueError(
                f"The term {self.terms[column]!r} of {self.name} is a combination of the terms "
                "before it; leave it out"
            )

    def _shared_terms(self) -> np.ndarray:
        shared = self.spec.shared
        sources = [
            *self.formula.sources,
            *(x.partition("[")[0] for x in self.terms[len(self.formula.terms) :]),
        ]
        if isinstance(shared, bool):
            return np.array([shared and term != "Intercept" for term in self.terms])
        shared = [shared] if isinstance(shared, str) else list(shared)
        for term in set(shared) - {*self.terms, *sources}:
            raise ValueError(f"shared names {term!r}, but the terms are {list(self.terms)}")
        return np.array(
            [a in shared or b in shared for a, b in zip(self.terms, sources, strict=True)]
        )

    def _group_variables(
        self, term: GroupTerm, axes: tuple[Axis, ...], unit: np.ndarray
    ) -> list[Entries]:
        """Non-centred: an effect is a spread times a standard normal offset."""
        stem, effects = f"{self.name}_{term.name}", self.spec.effects or {}
        levels = Axis(term.factor, term.levels.count, term.levels.names)
        unknown = np.where(self.moving, np.nan, 0.0)
        sigma, offset = (
            np.asarray(effects.get(f"{term.name}_{x}", unknown), float) for x in ("sigma", "offset")
        )
        sigma = np.where(self.moving, sigma, 1.0)
        return [
            Entries(f"{stem}_sigma", axes, _Spread(), sigma, typical=Typical(unit, 1.0, 1.0)),
            Entries(f"{stem}_offset", (levels, *axes), _Coefficient(), offset),
        ]

    def add_inputs(self, inputs: Inputs, data: Sequences, used: np.ndarray | None = None) -> None:
        data = self._rows(data)
        arrays = inputs.sequences if self.per_sequence else inputs.steps
        design, frame = self.formula.evaluate(data.covariates, data.n_steps, data.locate)
        if design.shape[1]:
            arrays[f"{self.name}:design"] = design
        for term in self.formula.groups:
            stem, column = f"{self.name}_{term.name}", frame[term.factor].astype(object)
            codes = pd.Index(term.levels.listed(), dtype=object).get_indexer(column)
            if (unseen := codes < 0).any():
                row = int(unseen.argmax())
                if not inputs.allow_new_groups:
                    raise ValueError(
                        f"The covariate {term.factor!r} is {column[row]!r} at {data.locate(row)}, "
                        "a level that the model has not seen. Pass new_groups=True to predict "
                        "for a new one"
                    )
                new, levels = pd.factorize(column[unseen])
                codes[unseen] = term.levels.count + new
                inputs.new_groups[f"{stem}_offset"] = len(levels)
            arrays[f"{stem}:level"] = codes.astype(np.uint32)
            if term.slope:
                arrays[f"{stem}:slope"] = frame[term.slope].to_numpy(np.float64)

    def tensor(self, symbols: Symbols) -> TensorVariable:
        coefficients = symbols[self.coefficients.name]
        flat = coefficients.reshape([int(np.prod(self.shape)), len(self.terms)]).T
        split, parts = len(self.formula.terms), []
        if split:
            parts.append(symbols[f"{self.name}:design"] @ flat[:split])
        if self.lags:
            parts.append(symbols[LAGS][:, : self.n_lag_terms] @ flat[split:])
        for term in self.formula.groups:
            stem = f"{self.name}_{term.name}"
            effects = symbols[f"{stem}_sigma"] * symbols[f"{stem}_offset"]
            table = effects.reshape([effects.type.shape[0], flat.type.shape[1]])
            rows = table[symbols[f"{stem}:level"]]
            parts.append(rows * symbols[f"{stem}:slope"][:, None] if term.slope else rows)
        total = pt.add(*parts) if len(parts) > 1 else parts[0]
        predictor = total if len(self.shape) == 1 else total.reshape([total.shape[0], *self.shape])
        if not self.domain.n_axes:
            return self.domain.inverse(predictor)
        if not self.allowed.all():
            predictor = pt.switch(self.allowed, predictor, -np.inf)
        weights = pt.exp(predictor - disconnected_grad(predictor.max(-1, keepdims=True)))
        return weights * (1 / weights.sum(-1, keepdims=True))

    def start(self, guess: np.ndarray) -> dict[str, np.ndarray]:
        guess = np.where(np.isfinite(guess), guess, self.domain.default_guess(0.0, 1.0))
        if isinstance(self.domain, domains.Probability):
            guess = np.clip(guess, 1e-3, 1 - 1e-3)
        flat = self._link(guess)[..., None] * self._ones
        variable = self.coefficients
        if variable.size:  # Shared coefficients all take the first state's value.
            flat = flat.ravel()[variable.first][variable.slots]
        values = {variable.name: variable.start(flat)}
        for other in self.variables[1:]:
            values[other.name] = other.start(0.3 * np.asarray(other.typical.value))
        return values

    def export(self, values: Arrays) -> Regression:
        effects = {v.name.removeprefix(f"{self.name}_"): values[v.name] for v in self.variables[1:]}
        return replace(
            self.spec,
            coefficients=values[self.coefficients.name],
            covariates=self.formula.frame,
            effects=effects or None,
            terms=self.terms,
        )
