"""Parameters that depend on covariates, on earlier observations and on individuals."""

import math
from collections import Counter
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from bayes_hmm.data import Sequences
from bayes_hmm.parameters import domains
from bayes_hmm.parameters.basis import condensed, repeated
from bayes_hmm.parameters.coefficients import Coefficients, Widths
from bayes_hmm.parameters.design import INTERCEPT, bare
from bayes_hmm.parameters.domains import Axis, Domain, Typical
from bayes_hmm.parameters.formulas import Formula
from bayes_hmm.parameters.groups import GroupEffects, effect_keys
from bayes_hmm.parameters.labelled import Labelled, in_order
from bayes_hmm.parameters.parameter import Inputs, Parameter
from bayes_hmm.parameters.specs import Regression, is_prior
from bayes_hmm.programs import Arrays, Symbols

LAGS = "lags"  # The input that holds earlier observations, nearest first.
_LEAVING = -2.0  # The typical log odds of leaving a state, whatever the number of ways out.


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
        if spec.covariates is not None or data is None:
            self.formula = Formula(spec.formula, spec.covariates)
        else:
            self.formula = Formula(spec.formula, data.covariates, data.locate)
        self.sources = [*self.formula.sources, *(x.partition("[")[0] for x in lag_names)]
        self.terms = self._named_terms(lag_names)
        self._refuse_unused()
        if data is None:
            self._require_numbers()
        else:
            for term in (x for x, count in Counter(self.terms).items() if count > 1):
                raise ValueError(f"Two terms of {name} are named {term!r}; rename the column")
        quiet = np.zeros(self.shape[0], bool) if silent is None else silent
        self.allowed, self.moving = self.masks(in_order(spec.allowed, axes, "allowed"))
        known, shared = self._known(axes, quiet), self._shared_terms(lag_names)
        prior = spec.coefficients if is_prior(spec.coefficients) else None

        columns, slopes = None, {}
        if data is not None:
            rows = self.formula.evaluate(data.covariates, data.n_steps, data.locate, used)
            design = rows.design
            if self.lags and lagged is not None:
                design = np.column_stack([design, lagged[:, : self.n_lag_terms]])
            read = slice(None) if used is None or not used.any() else used
            self.formula.set_reach(rows, read)
            columns, slopes = condensed(design[read]), {k: x[read] for k, x in rows.slopes.items()}
            if prior is None and np.count_nonzero(~rows.filled) > len(self.terms):
                known[self._unidentified(columns, design, rows.filled, known, shared)] = 0.0

        typical = typical or Typical(domain.default_guess(0.0, 1.0), 1.0, 1.0)
        unit = np.broadcast_to(domain.unit(typical.sd), self.shape)
        term_axis = Axis(f"{name}_term", len(self.terms), self.terms)
        self.coefficients = Coefficients(
            f"{name}_coefficients", (*axes, term_axis), known, prior, shared
        )
        if self.coefficients.size and columns is not None:
            self.coefficients.scale_to(columns, self._level(typical), unit, self._widths())
        effects, quiet = spec.effects or {}, quiet.reshape(-1, *[1] * (len(axes) - 1))
        self.groups = [
            GroupEffects(
                name, x, axes, effects, unit, slopes.get(x.slope or ""), self.moving, quiet
            )
            for x in self.formula.groups
        ]
        self.variables = [self.coefficients, *(v for x in self.groups for v in x.variables)]
        groups = tuple((x.stem, x.term.slope) for x in self.groups)
        widths = len(self.formula.terms), self.n_lag_terms
        self.key = (name, type(domain), widths, groups, self.allowed.tobytes())

    def _rows(self, data: Sequences) -> Sequences:
        if not self.per_sequence:
            return data
        return replace(data.take(data.starts, np.arange(len(data.starts))), names=data.names)

    def masks(self, allowed: Any) -> tuple[np.ndarray, np.ndarray]:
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
        logs = np.log(np.maximum(value, min(1e-4, 0.01 / self.shape[-1])))
        return logs - (logs * (self.allowed & ~self.moving)).sum(-1, keepdims=True)

    def _named_terms(self, lag_names: list[str]) -> tuple[str, ...]:
        terms, given = (*self.formula.terms, *lag_names), self.spec.terms
        if not terms:
            raise ValueError(f"The formula {self.spec.formula!r} of {self.name} has no terms")
        if given is not None and bare(given) != bare(terms):
            raise ValueError(
                f"terms= is {list(given)}, but the formula of {self.name} gives {list(terms)}"
            )
        return given or terms

    def _refuse_unused(self) -> None:
        spec, where = self.spec, f"the formula {self.spec.formula!r} of {self.name}"
        if spec.covariates is not None and not self.formula.columns:
            raise ValueError(f"Regression(covariates=) is not used, since {where} names no column")
        keys = [key for term in self.formula.groups for key in effect_keys(term)]
        for key in sorted((spec.effects or {}).keys() - keys):
            cause = f"has the effects {keys}" if keys else "has no group term such as (1 | id)"
            raise ValueError(f"effects= has the key {key!r}, but {where} {cause}")

    def _require_numbers(self) -> None:
        """Without data nothing is learned, and that is said before arrays are made for it."""
        needed = {f"{self.name}_coefficients": self.spec.coefficients}
        for key in (key for term in self.formula.groups for key in effect_keys(term)[:2]):
            needed[f"effects[{key!r}] of {self.name}"] = (self.spec.effects or {}).get(key)
        for name in (name for name, x in needed.items() if not isinstance(x, np.ndarray)):
            raise ValueError(
                f"{name} is not given, but an HMM needs numbers everywhere. To learn it, use "
                "bh.baum_welch or bh.fit"
            )

    def _known(self, axes: tuple[Axis, ...], quiet: np.ndarray) -> np.ndarray:
        """The coefficients, with NaN for those to learn."""
        name, shape = f"{self.name}_coefficients", (*self.shape, len(self.terms))
        given = self.spec.coefficients
        if given is None or is_prior(given):
            given = np.full(shape, np.nan)
        state, listed = axes[0], np.ones(len(quiet), bool)
        if given.shape[:1] == (np.count_nonzero(~quiet),):  # Silent states may be left out.
            listed, labels = ~quiet, state.labels and tuple(compress(state.labels, ~quiet))
            state = Axis(state.name, len(given), labels)
        if given.shape != (state.size, *shape[1:]):
            raise ValueError(
                f"{name} has shape {given.shape}, but needs {shape}, with the terms "
                f"{list(self.terms)} along the last axis"
            )
        if isinstance(given, Labelled):  # Columns that are not named after terms go by position.
            named = bool(given.labels) and set(given.labels[-1] or ()) == set(self.terms)
            last = Axis("term", shape[-1], self.terms if named else None)
            given = in_order(given, (state, *axes[1:], last), "coefficients")
        known = np.zeros(shape)
        known[~quiet] = given[~quiet[listed]]
        for index in np.argwhere(~self.moving[..., None] & (np.nan_to_num(known) != 0))[:1]:
            raise ValueError(
                f"{name}{index.tolist()} belongs to a reference or forbidden entry, so must be 0"
            )
        return np.where(self.moving[..., None], known, 0.0)

    def _shared_terms(self, lag_names: list[str]) -> np.ndarray:
        shared = self.spec.shared
        if shared is True and self.terms == (INTERCEPT,):
            raise ValueError(
                f"shared=True leaves out the intercept, the only term of {self.name}. To share "
                f"that, write shared=[{INTERCEPT!r}]"
            )
        if isinstance(shared, bool):
            return np.array([shared and term != INTERCEPT for term in self.terms])
        spellings = zip(self.terms, [*self.formula.terms, *lag_names], self.sources, strict=True)
        names = [{x.replace(" ", "") for x in each} for each in spellings]
        found = np.zeros(len(names), bool)
        for term in shared:
            if not any(named := [term.replace(" ", "") in each for each in names]):
                raise ValueError(f"shared names {term!r}, but the terms are {list(self.terms)}")
            found |= named
        return found

    def _unidentified(
        self,
        columns: np.ndarray,
        design: np.ndarray,
        filled: np.ndarray,
        known: np.ndarray,
        shared: np.ndarray,
    ) -> np.ndarray:
        """The coefficients that only unused rows tell from the others. AIC must not count them."""
        free, terms = np.isnan(known).reshape(-1, len(shared)), np.arange(len(shared))
        # A factor's first level that is used takes the place of a reference that is not.
        last_first = np.lexsort([-terms, np.array([self.sources.index(x) for x in self.sources])])
        found = repeated(columns, free, shared, last_first)
        if found.any():
            design = design[~filled]
            for term in terms[repeated(condensed(design), free, shared, terms).any(0)][:1]:
                where = f"The term {self.terms[term]!r} of {self.name}"
                if np.ptp(design[:, term]) <= 1e-12 * abs(design[0, term]):
                    raise ValueError(f"{where} never varies")
                hint = ", or write powers with poly()" * ("**" in self.terms[term])
                raise ValueError(f"{where} is a combination of the other terms; leave it out{hint}")
        return found.reshape(known.shape)

    def _level(self, typical: Typical) -> np.ndarray:
        """Where the default prior centres the predictor."""
        if self.name == "transition":
            ways_out = np.maximum(self.moving.sum(1, keepdims=True), 1)
            stays = self.allowed.diagonal()[:, None]
            return np.broadcast_to(stays * (_LEAVING - np.log(ways_out)), self.shape)
        return np.zeros(self.shape) if self.name == "initial" else self._link(typical.value)

    def _widths(self) -> Widths:
        if self.name == "transition":
            return Widths(2.0, 0.7, 2.5, 1.25)
        if self.domain.n_axes:
            # The more entries a row has, the wider this must be for a few to take most of it.
            level = max(2.0, 1.8 * math.sqrt(math.log(self.shape[-1])))
            return Widths(level, 1.0, level, 1.0)
        return Widths(
            2.5 if isinstance(self.domain, domains.Probability) else self.domain.width, 1.5
        )

    def add_inputs(self, inputs: Inputs, data: Sequences, used: np.ndarray | None = None) -> None:
        data = self._rows(data)
        arrays = inputs.sequences if self.per_sequence else inputs.steps
        rows = self.formula.evaluate(data.covariates, data.n_steps, data.locate, used)
        if rows.design.shape[1]:
            arrays[f"{self.name}:design"] = rows.design
        for effects in self.groups:
            arrays |= effects.arrays(rows, used, inputs, data.locate)
        if rows.filled.any():
            inputs.filled[self.name] = rows.filled

    def tensor(self, symbols: Symbols) -> TensorVariable:
        coefficients = symbols[self.coefficients.name]
        flat = coefficients.reshape([int(np.prod(self.shape)), len(self.terms)]).T
        split, parts = len(self.formula.terms), []
        if split:
            parts.append(symbols[f"{self.name}:design"] @ flat[:split])
        if self.lags:
            parts.append(symbols[LAGS][:, : self.n_lag_terms] @ flat[split:])
        parts += [effects.tensor(symbols) for effects in self.groups]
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
        values = {self.coefficients.name: self.coefficients.nearest(self._link(guess))}
        for other in self.variables[1:]:
            values[other.name] = other.start(0.3 * np.asarray(other.typical.value))
        return values

    def export(self, values: Arrays) -> Regression:
        effects = {key: x for group in self.groups for key, x in group.export(values).items()}
        return replace(
            self.spec,
            coefficients=values[self.coefficients.name],
            allowed=None if self.spec.allowed is None else self.allowed,
            covariates=self.formula.frame if self.formula.columns else None,
            effects=effects or None,
            terms=self.terms,
        )
