"""The stationary law, and transitions in continuous time."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from bayes_hmm.core.compiler.linalg import solve
from bayes_hmm.data import BadValue, Sequences
from bayes_hmm.data.values import as_numbers
from bayes_hmm.parameters.domains import Axis, Intensity, Typical
from bayes_hmm.parameters.entries import Entries
from bayes_hmm.parameters.labelled import in_order
from bayes_hmm.parameters.parameter import Inputs, Parameter, Plain
from bayes_hmm.parameters.specs import Rates, is_prior
from bayes_hmm.parameters.terminal import refuse_exits
from bayes_hmm.programs import Arrays, Symbols

GAPS, TRANSITION_ROWS = "transition:gaps", "transition:rows"
_FASTEST = 256  # Moves per typical gap, beyond which a learned rate cannot be told from infinity.


def stationary_law(moves: np.ndarray) -> np.ndarray:
    """Solve for the law that transition probabilities or rates leave unchanged."""
    possible = (moves > 0).reshape(-1, *moves.shape[-2:])
    if (possible != possible[0]).any():
        return np.array([stationary_law(x) for x in moves])
    return _by_state_reduction(moves, closed_class(possible[0]))


def _by_state_reduction(moves: np.ndarray, closed: np.ndarray) -> np.ndarray:
    """Grassmann, Taksar and Heyman's method never subtracts, so no chain is too sticky for it."""
    everywhere = len(closed) == moves.shape[-1]
    work = np.array(moves if everywhere else moves[..., closed[:, None], closed], np.float64)
    for n in range(len(closed) - 1, 0, -1):
        column, row = work[..., :n, n, None], work[..., n, None, :n]
        column /= row.sum(-1, keepdims=True)
        if n > 1:
            work[..., :n, :n] += column * row
    weights = np.ones(work.shape[:-1])
    for n in range(1, len(closed)):
        weights[..., n] = np.vecdot(weights[..., :n], work[..., :n, n])
        weights[..., : n + 1] /= 1 + weights[..., n, None]
    if everywhere:
        return weights
    law = np.zeros(moves.shape[:-1])
    law[..., closed] = weights
    return law


def closed_class(possible: np.ndarray) -> np.ndarray:
    """The one set of states that the chain ends up in."""
    if (possible | np.eye(len(possible), dtype=bool)).all():
        return np.arange(len(possible))
    from scipy.sparse.csgraph import connected_components

    count, label = connected_components(possible, connection="strong")
    leaks = (possible & (label[:, None] != label)).any(1)
    closed = [np.flatnonzero(label == c) for c in range(count) if not leaks[label == c].any()]
    if len(closed) > 1:
        raise ValueError(
            "The stationary law is not unique: the chain can be trapped in states "
            f"{closed[0].tolist()} or in states {closed[1].tolist()}"
        )
    return closed[0]


class Generator(Parameter):
    """Rates of moving, exponentiated once for each distinct gap between observations."""

    name, varies = "transition", True

    def __init__(
        self, axes: tuple[Axis, ...], spec: Rates, data: Sequences | None, terminal: np.ndarray
    ) -> None:
        spec = replace(spec, rates=in_order(spec.rates, axes, "rates"))
        if data is not None and data.times is not None and data.times.dtype.kind not in "mM":
            spec = replace(spec, unit=None)
        self.spec, self.k = spec, axes[0].size
        given, prior = (None, spec.rates) if is_prior(spec.rates) else (spec.rates, spec.prior)
        if given is not None and given.shape != (self.k, self.k):
            raise ValueError(f"rates has shape {given.shape}, but needs {(self.k, self.k)}")
        known = np.where(np.eye(self.k), 0.0, np.nan if given is None else given)
        refuse_exits(known, terminal, axes[0], "rates")
        known[terminal] = 0.0
        gaps = np.ones(1) if data is None else self.gaps(data)
        self.gap = float(gaps[gaps > 0].mean()) if (gaps > 0).any() else 1.0
        # Lower and wider for more ways out, so that together they weigh about one exit.
        exits = np.maximum(np.isnan(known).sum(1, keepdims=True), 1)
        typical = Typical(0.1 / self.gap / exits**2, np.sqrt(3 + exits) / Intensity.width, 1.0)
        self.variable = Entries("rates", axes, Intensity(), known, prior, typical)
        self.variables = [self.variable]
        self.key = ("rates",)

    def gaps(self, data: Sequences) -> np.ndarray:
        """The time since the previous step; zero at the start of a sequence."""
        if data.times is None:
            raise ValueError("transition=bh.Rates(...) needs times=, the time of each observation")
        for row in np.flatnonzero(pd.isna(data.times))[:1]:
            raise ValueError(f"The time at {data.locate(row)} is missing")
        if data.times.dtype.kind in "mM":
            unit = self.spec.duration.to_timedelta64()
            gaps = np.diff(data.times, prepend=data.times[:1]) / unit
        else:
            try:
                times = as_numbers(data.times)
            except BadValue as error:
                hint = " or pd.to_datetime" if isinstance(error.value, str) else ""
                raise ValueError(error.at(data.locate(error.row), "The time") + hint) from None
            times = times.astype(np.float64 if times.dtype.kind == "f" else np.int64)
            gaps = np.diff(times, prepend=times[:1]).astype(np.float64)
        gaps[data.starts] = 0.0
        for row in np.flatnonzero(~((gaps >= 0) & (gaps < np.inf)))[:1]:
            raise ValueError(
                f"Times must be finite and never go back, but {data.times[row - 1]} is followed "
                f"by {data.times[row]}{' (UTC)' * data.zoned} at {data.locate(row)}"
            )
        return gaps

    def add_inputs(self, inputs: Inputs, data: Sequences, used: np.ndarray | None = None) -> None:
        gaps, rows = np.unique(self.gaps(data), return_inverse=True)
        inputs.tables[GAPS], inputs.steps[TRANSITION_ROWS] = gaps, rows.astype(np.uint32)
        fastest = np.nan_to_num(self.variable.known, nan=_FASTEST / self.gap).sum(1).max()
        # This many squarings are compiled in: a multiple of 8, so that it rarely changes.
        squarings = 8 * math.ceil(math.log2(max(fastest * gaps[-1], 2**16)) / 8)
        inputs.fixed["transition:squarings"] = np.arange(squarings, dtype=np.float64)

    def tensor(self, symbols: Symbols) -> TensorVariable:
        """Uniformise, then square: no term is negative, so zeros and tiny entries are exact."""
        rates, gaps, eye = symbols["rates"], symbols[GAPS], np.eye(self.k)
        levels = symbols["transition:squarings"]
        leaving = rates.sum(1)
        clock = disconnected_grad(pt.maximum(leaving.max(), 1e-300))
        jump = (rates + eye * (clock - leaving)) / clock
        squarings = pt.maximum(pt.ceil(pt.log(clock * gaps) / math.log(2)), 0.0)
        events = clock * gaps * pt.exp(-math.log(2) * squarings)  # At most 1.

        orders = np.arange(self.k + 16)
        powers = pt.stack([eye, jump])
        while (count := powers.type.shape[0]) < len(orders):
            powers = pt.concatenate([powers, powers @ (powers[count - 1] @ jump)])
        log_factorials = np.array([math.lgamma(n + 1) for n in orders])
        log_events = pt.log(pt.maximum(events, 1e-300))[:, None]
        poisson = pt.exp(orders * log_events - events[:, None] - log_factorials)
        poisson = pt.switch((gaps > 0)[:, None], poisson, orders == 0)
        flat = poisson @ powers[: len(orders)].reshape([len(orders), self.k**2])
        matrices = flat.reshape([flat.shape[0], self.k, self.k])
        for level in range(levels.type.shape[0]):
            matrices = pt.switch((squarings > level)[:, None, None], matrices @ matrices, matrices)
        # Squaring doubles the rounding error of each row's sum.
        matrices = matrices / matrices.sum(-1, keepdims=True)
        return pt.switch((squarings > levels.type.shape[0])[:, None, None], 0.0, matrices)

    def start(self, guess: np.ndarray) -> dict[str, np.ndarray]:
        return {"rates": self.variable.start(np.maximum(guess, 1e-3) / self.gap)}

    def export(self, values: Arrays) -> Rates:
        return replace(self.spec, rates=values["rates"], prior=None)


class Stationary(Parameter):
    """The initial law that the transitions leave unchanged."""

    name = "initial"

    def __init__(self, transition: Parameter) -> None:
        if not isinstance(transition, Plain | Generator):
            raise ValueError(
                'initial="stationary" needs transitions that do not depend on covariates'
            )
        self.transition, self.variables, self.key = transition, [], ("stationary", transition.key)
        variable = transition.variables[0]
        self.k = variable.shape[-1]
        self._closed = closed_class(np.broadcast_to(variable.known != 0, (self.k, self.k)))
        self._off_diagonal = 1 - np.eye(self.k)

    def _moves(self, values: Any) -> Any:
        return values[self.transition.variables[0].name] * self._off_diagonal

    def array(self, values: Arrays) -> np.ndarray:
        # An estimate may reach zero where the structure allows a move.
        least = 1e-150 * self.transition.variables[0].free
        return _by_state_reduction(np.maximum(self._moves(values), least), self._closed)

    def tensor(self, symbols: Symbols) -> TensorVariable:
        moves = self._moves(symbols)
        moves = moves / disconnected_grad(pt.maximum(moves.max(), 1e-300))
        generator = moves - np.eye(self.k) * moves.sum(1)
        return pt.maximum(solve((1 - generator).T, pt.constant(np.ones(self.k))), 0.0)

    def start(self, guess: np.ndarray) -> dict[str, np.ndarray]:
        return {}

    def export(self, values: Arrays) -> np.ndarray:
        return self.array(values)
