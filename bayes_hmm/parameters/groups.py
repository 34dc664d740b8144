"""Effects that vary between the levels of a column, such as individuals."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_hmm.parameters import domains
from bayes_hmm.parameters.coefficients import Standard
from bayes_hmm.parameters.domains import Axis, Typical
from bayes_hmm.parameters.entries import Entries
from bayes_hmm.parameters.formulas import GroupTerm, Locate, Rows
from bayes_hmm.parameters.labelled import in_order
from bayes_hmm.parameters.parameter import Inputs
from bayes_hmm.parameters.variables import Variable
from bayes_hmm.programs import Arrays, Symbols

# What a posterior or ArviZ calls its other dimensions, and the observations.
_RESERVED = {"chain", "draw", "sample", "summary", "time", "column", "y", "state", "next_state"}


class _Levels(Axis):
    """An axis that is named after the user's column."""


class _Spread(domains.Positive):
    def prior(self, centre: Any, unit: Any) -> TensorVariable:
        return pm.HalfStudentT.dist(nu=4, sigma=pt.exp(centre))


class GroupEffects:
    """Non-centred: an effect is a spread times a standard normal offset.

    Beside a group's own intercept, its slope is measured from the covariate's mean, so that where
    the covariate has its zero does not matter.
    """

    def __init__(
        self,
        parameter: str,
        term: GroupTerm,
        axes: tuple[Axis, ...],
        given: Arrays,
        unit: np.ndarray,
        slopes: np.ndarray | None,
        moving: np.ndarray,
        silent: np.ndarray,
    ) -> None:
        self.term, self.stem = term, f"{parameter}_{_storable(term.name)}"
        levels = _Levels(_storable(term.factor), term.levels.count, term.levels.names)
        self.centre = self._given(given, "centre", ())
        sigma = self._given(given, "sigma", axes)
        offset = self._given(given, "offset", (levels, *axes))
        if np.isinf(self.centre):
            raise ValueError(f"effects['{term.name}_centre'] must be a finite number")
        if np.isnan(self.centre):
            learned = term.centred and np.isnan(offset).any()
            self.centre = np.array(slopes.mean() if learned and slopes is not None else 0.0)
        if slopes is not None:
            unit = unit / (np.sqrt(np.mean(np.square(slopes - self.centre))) or 1.0)
        sigma = np.where(moving & ~silent, sigma, 1.0)
        offset = np.where(silent | (~moving & np.isnan(offset)), 0.0, offset)
        self.variables = [
            Entries(f"{self.stem}_sigma", axes, _Spread(), sigma, typical=Typical(unit, 1.0, 1.0)),
            Entries(f"{self.stem}_offset", (levels, *axes), Standard(), offset),
        ]

    def _given(self, given: Arrays, kind: str, axes: tuple[Axis, ...]) -> np.ndarray:
        key, shape = f"{self.term.name}_{kind}", tuple(axis.size for axis in axes)
        value = in_order(given.get(key, np.array(np.nan)), axes, f"effects[{key!r}]")
        try:
            return np.broadcast_to(value, shape)
        except ValueError:
            raise ValueError(
                f"effects[{key!r}] has shape {value.shape}, but needs {shape}"
            ) from None

    def arrays(
        self, rows: Rows, used: np.ndarray | None, inputs: Inputs, locate: Locate
    ) -> dict[str, np.ndarray]:
        """Each row's level and slope. Rows whose level has to be made up are marked as filled."""
        term, column = self.term, rows.groups[self.term.factor].astype(object)
        codes = pd.Index(term.levels.listed(), dtype=object).get_indexer(column)
        if (unseen := codes < 0).any():
            if inputs.allow_new_groups and (new := unseen & column.notna().to_numpy()).any():
                numbers, levels = pd.factorize(column[new])
                codes[new] = term.levels.count + numbers
                inputs.new_groups[f"{self.stem}_offset"] = len(levels)
            unseen = codes < 0
            for row in np.flatnonzero(unseen if used is None else unseen & used)[:1]:
                raise ValueError(
                    f"The covariate {term.factor!r} is {column[row]!r} at {locate(row)}, a level "
                    "that the model has not seen. Pass new_groups=True to predict for a new one"
                )
            codes[unseen], rows.filled[unseen] = 0, True
        arrays = {f"{self.stem}:level": codes.astype(np.uint32)}
        if term.slope:
            arrays[f"{self.stem}:slope"] = rows.slopes[term.slope] - self.centre
        return arrays

    def tensor(self, symbols: Symbols) -> TensorVariable:
        """As (step, entry of the parameter)."""
        sigma, offset = self.variables
        effects = symbols[sigma.name] * symbols[offset.name]
        table = effects.reshape([effects.type.shape[0], sigma.free.size])
        rows = table[symbols[f"{self.stem}:level"]]
        return rows * symbols[f"{self.stem}:slope"][:, None] if self.term.slope else rows

    def export(self, values: Arrays) -> dict[str, np.ndarray]:
        found = [*(values[v.name] for v in self.variables), self.centre]
        return dict(zip(effect_keys(self.term), found, strict=False))


def effect_keys(term: GroupTerm) -> list[str]:
    """Its keys in `Regression.effects`."""
    return [f"{term.name}_{x}" for x in ("sigma", "offset", "centre")[: 2 + term.centred]]


def _storable(name: str) -> str:
    """netCDF reads a slash as a path."""
    return name.replace("/", "_per_")


def separate_group_axes(variables: Iterable[Variable]) -> None:
    """Add "_level" to the name of a group's axis wherever that name means something else."""
    variables = list(variables)
    others = {x.name for v in variables for x in v.axes if not isinstance(x, _Levels)}
    taken = _RESERVED | others | {v.name for v in variables}
    named: dict[str, Axis] = {}
    for variable in variables:
        if variable.axes and isinstance(axis := variable.axes[0], _Levels):
            while axis.name in taken or named.setdefault(axis.name, axis) != axis:
                axis = axis._replace(name=f"{axis.name}_level")
            variable.axes = (axis, *variable.axes[1:])
