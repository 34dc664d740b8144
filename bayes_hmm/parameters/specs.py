"""What users write, beside numbers and PyMC distributions, to say how a parameter is treated."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RNGConsumerOp

from bayes_hmm.data.tables import as_frame
from bayes_hmm.parameters.labelled import Labelled, as_table, with_labels


@dataclass(frozen=True)
class Shared:
    """Learn one value for all states.

    Parameters
    ----------
    prior : PyMC ``.dist()``, optional
        The prior of that value.
    """

    prior: Any = None

    def __post_init__(self) -> None:
        hint = ". It ties all the states; for a known value, give the number without Shared"
        _check_prior(self.prior, "Shared", hint)


@dataclass(frozen=True, eq=False)
class Regression:
    """A linear predictor for each state, on the parameter's link scale.

    Parameters
    ----------
    formula : str
        The right-hand side of a formula over the columns of ``covariates=``, such as
        ``"x + C(season) + bs(age, df=4) + (1 | id)"``.
    coefficients : array or PyMC ``.dist()``, optional
        The parameter's shape with one more axis, for the terms. Numbers are known, NaN is
        learned, and a distribution is the prior. They are in the covariates' own units.
    lags : int
        Also regress on this many earlier observations, as the terms ``lag1``, ``lag2`` and so on.
        The first `lags` steps of each sequence are conditioned on.
    shared : bool or list of str
        The terms whose coefficients are the same in every state; True for all but the intercept.
    allowed : array of bool, optional
        For probabilities, which of them may be above zero.
    covariates : table, optional
        For a known model, the data that fixes the levels of factors and the knots of splines.
    effects : dict, optional
        For a known model, the fitted group terms. `Posterior.point_estimate` fills it in.
    terms : tuple of str, optional
        The names along the last axis of `coefficients`. A model fills it in, or checks it.
    """

    formula: str = "1"
    coefficients: Any = None
    _: KW_ONLY
    lags: int = 0
    shared: bool | Sequence[str] = False
    allowed: Any = None
    covariates: Any = field(default=None, repr=False)
    effects: dict[str, Any] | None = field(default=None, repr=False)
    terms: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.formula, str):
            raise TypeError(f'formula must be text, such as "x + w", not {self.formula!r}')
        lags, shared = self.lags, self.shared
        if (
            isinstance(lags, bool)
            or not isinstance(lags, int | np.integer)
            or not 0 <= lags <= 1000
        ):
            raise ValueError(f"lags must be a whole number from 0 to 1000, not {lags!r}")
        own = {
            "coefficients": _numbers_or_prior(self.coefficients, "coefficients"),
            "shared": bool(shared)
            if isinstance(shared, bool | np.bool_)
            else _names(shared, "shared"),
        }
        if self.allowed is not None:
            own["allowed"] = _mask(self.allowed)
        if self.covariates is not None:
            own["covariates"] = as_frame(self.covariates, "covariates").copy()
        if self.effects is not None:
            own["effects"] = _effects(self.effects)
        if self.terms is not None:
            own["terms"] = _names(self.terms, "terms")
        for name, value in own.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True, eq=False)
class Rates:
    """Transitions in continuous time, between the moments given by ``times=``.

    Parameters
    ----------
    rates : (K, K) array or PyMC ``.dist()``, optional
        The rate of each move. NaN is learned, 0 is forbidden, and a row of zeros is an absorbing
        state. The diagonal is ignored. A distribution is the prior of the rates.
    unit : str or None
        The unit of time of the rates when the times are timestamps, such as ``"D"``, ``"h"``
        or ``"Y"`` (365.25 days). It is None in a model that was fitted on plain numbers.
    prior : PyMC ``.dist()``, optional
        The prior of the learned rates, when `rates` is an array.
    """

    rates: Any = None
    unit: str | None = "D"
    prior: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "rates", rates := _numbers_or_prior(self.rates, "rates"))
        _check_prior(self.prior, "Rates")
        if self.prior is not None and is_prior(rates):
            raise ValueError("Rates has a distribution as rates, and also prior=; give only one")
        given = self.prior is not None and isinstance(rates, np.ndarray) and rates.ndim == 2
        if given and not np.isnan(np.triu(rates, 1) + np.tril(rates, -1)).any():
            raise ValueError("Rates has prior=, but no rate to learn; mark unknown ones with NaN")
        if self.unit is not None:
            self.duration  # noqa: B018  (it raises for an unknown unit)

    @property
    def duration(self) -> pd.Timedelta:
        """The length of `unit`."""
        if self.unit is None:
            raise ValueError(
                "This model was fitted on times that are numbers, so pass numbers in the same unit"
            )
        try:
            return pd.Timedelta(days=365.25) if self.unit == "Y" else pd.Timedelta(1, self.unit)
        except (TypeError, ValueError):
            raise ValueError(
                f'unit is {self.unit!r}, but must be a fixed length of time, such as "s", "min", '
                '"h", "D", "W" or "Y"'
            ) from None

    @property
    def generator(self) -> np.ndarray:
        """The rates, with a diagonal that makes each row sum to zero."""
        moves = np.where(np.eye(len(self.rates)), 0.0, self.rates)
        return moves - np.diag(moves.sum(1))


def is_prior(spec: Any) -> bool:
    return isinstance(spec, Variable)


def frozen(spec: Any, name: str) -> Any:
    """Check a parameter's specification, and make numbers into a private, read-only array."""
    if spec is None or isinstance(spec, Shared | Regression | Rates):
        return spec
    if is_prior(spec):
        random = [x for x in ancestors([spec]) if x.owner and isinstance(x.owner.op, RNGConsumerOp)]
        if spec not in random or any(x.name for x in random):
            raise TypeError(
                f"The prior of {name} must be made with .dist(), as in pm.Normal.dist(0, 1). To "
                "use the variables of your own PyMC model, put bh.HiddenMarkov in that model"
            )
        return spec
    spec = as_table(spec, name)
    try:
        array = np.array(spec, dtype=np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        hint = f". For a formula, pass bh.Regression({spec!r})" if isinstance(spec, str) else ""
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}{hint}") from None
    array.flags.writeable = False
    return with_labels(array, spec)


def _numbers_or_prior(spec: Any, name: str) -> Any:
    if isinstance(spec, Shared | Regression | Rates):
        raise TypeError(f"{name} must be numbers or a PyMC .dist(), not {type(spec).__name__}")
    return frozen(spec, name)


def _check_prior(prior: Any, owner: str, hint: str = "") -> None:
    if prior is not None and not is_prior(prior):
        raise TypeError(
            f"The prior of {owner} must be a PyMC .dist(), such as pm.Gamma.dist(2, 1), not "
            f"{prior!r}{hint}"
        )
    frozen(prior, owner)


def _names(given: Any, name: str) -> tuple[str, ...]:
    names = tuple(given) if pd.api.types.is_list_like(given) else (given,)
    if not all(isinstance(x, str) for x in names):
        raise TypeError(f"{name} must list terms by their names, not {given!r}")
    return tuple(map(str, names))


def _mask(allowed: Any) -> np.ndarray:
    numbers = _numbers_or_prior(allowed, "allowed")
    if is_prior(numbers) or not np.isin(numbers, (0, 1)).all():
        raise ValueError("allowed must hold only True and False")
    if isinstance(numbers, Labelled):
        return numbers
    mask = numbers.astype(bool)
    mask.flags.writeable = False
    return mask


def _effects(effects: Any) -> dict[str, np.ndarray]:
    if not isinstance(effects, Mapping) or not all(isinstance(key, str) for key in effects):
        raise TypeError("effects must be a dict with keys such as 'id_sigma' and 'id_offset'")
    own = {key: frozen(x, f"effects[{key!r}]") for key, x in effects.items()}
    for key in (key for key, x in own.items() if not isinstance(x, np.ndarray)):
        raise TypeError(f"effects[{key!r}] must be numbers")
    return own


def shape_of(spec: Any) -> tuple[int, ...]:
    """The shape that a specification implies for its parameter, as far as it says."""
    if isinstance(spec, Regression):
        if spec.allowed is not None:
            return np.shape(spec.allowed)
        return shape_of(spec.coefficients)[:-1]
    if isinstance(spec, Rates):
        return shape_of(spec.rates)
    if isinstance(spec, Shared):
        return shape_of(spec.prior)
    if is_prior(spec):
        return tuple(spec.shape.eval(mode="FAST_COMPILE").tolist())
    return spec.shape if isinstance(spec, np.ndarray) else ()


def last_axis(spec: Any) -> int | None:
    shape = shape_of(spec)
    return shape[-1] if shape else None
