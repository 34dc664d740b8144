"""What a model is apart from its numbers: its states, its parameters and the graph they form."""

from collections.abc import Callable, Sequence, Sized
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_hmm import programs
from bayes_hmm.arguments import check_amount
from bayes_hmm.core.compiler import MAX_WIDTH
from bayes_hmm.data import BadValue, Sequences
from bayes_hmm.data.values import Labels, chunks
from bayes_hmm.emissions import Family
from bayes_hmm.emissions.family import check_family
from bayes_hmm.emissions.independent import prefix_of
from bayes_hmm.parameters.chains import Generator, Stationary
from bayes_hmm.parameters.domains import Axis, Count, Probabilities, Typical
from bayes_hmm.parameters.groups import GroupEffects, separate_group_axes
from bayes_hmm.parameters.labelled import Labelled, in_order, names_along
from bayes_hmm.parameters.parameter import Inputs, Parameter, Plain
from bayes_hmm.parameters.regression import Linear
from bayes_hmm.parameters.simplex import Simplex
from bayes_hmm.parameters.specs import Rates, Regression, Shared, frozen, shape_of
from bayes_hmm.parameters.terminal import absorbing, for_every_state, never_first, terminal_mask
from bayes_hmm.parameters.variables import blanked
from bayes_hmm.programs import Arrays, Symbols

MAX_STATES = MAX_WIDTH
MAX_ENTRIES = 200_000_000  # Of one parameter.
OBSERVED, ALLOWED = "y:", "allowed:"


class Part(NamedTuple):
    """A family that describes some of the columns of the observations."""

    at: int  # The first of them.
    family: Family
    names: dict[str, str]  # The model's name for each of its parameters.


class Structure:
    """A model's states and parameters. With `data`, the learned ones are scaled to it."""

    def __init__(
        self,
        emission: Family,
        initial: Any = None,
        transition: Any = None,
        *,
        n_states: int | None = None,
        states: Sequence | None = None,
        terminal: Any = None,
        sticky: float = 0.0,
        data: Sequences | None = None,
    ) -> None:
        check_family(emission, "The emission")
        if isinstance(initial, str) and initial != "stationary":
            raise ValueError(f"initial is {initial!r}, but the only word it takes is 'stationary'")
        if isinstance(initial, Shared):
            raise ValueError("initial cannot be Shared. For equal chances, give them as numbers")
        initial = initial if isinstance(initial, str) else frozen(initial, "initial")
        transition = frozen(transition, "transition")
        self.emission = emission if data is None else located(emission.adapted, data)
        self.slots = self.emission.slots()
        if states is None:
            states = _names_in(initial, transition, self.slots)
        self.states = _states(n_states, states, initial, transition, self.slots)
        self.k = self.states.count
        self.terminal = terminal_mask(terminal, self.states)
        self.mortal = bool(self.terminal.any())
        state = Axis("state", self.k, self.states.names)
        for name, slot in self.slots.items():
            if name in ("initial", "transition", "rates", "y"):
                raise ValueError(f"A family's parameter cannot be named {name!r}")
            if self.k * np.prod([axis.size for axis in slot.axes], dtype=float) > MAX_ENTRIES:
                raise ValueError(f"{name} would have more than {MAX_ENTRIES:,} entries, the limit")
        specs = [slot.spec for slot in self.slots.values()]
        self.lags = max((spec.lags for spec in specs if isinstance(spec, Regression)), default=0)

        typical: dict[str, Typical] = {}
        lagged = None
        if data is not None:
            data, y, rows, lagged = self.encode(data)
            self.modelled, self.encoded = data, (y, rows, lagged)
            typical = self.emission.typical(
                y, np.ones(len(y)) if rows is None else count_rows(rows, len(y))
            )

        def make(
            name: str, axes: tuple[Axis, ...], domain: Any, spec: Any, **options: Any
        ) -> Parameter:
            silent = self.terminal if self.mortal and name in self.slots else None
            if isinstance(spec, Rates) and name == "transition":
                return Generator(axes, spec, data, self.terminal)
            if isinstance(spec, Rates):
                raise ValueError(f"bh.Rates is for transition=, not {name}")
            if isinstance(spec, Regression):
                lags = self._lag_names(spec.lags)
                used = None if data is None else self.used(name, data, y, rows)
                return Linear(
                    name, axes, domain, spec, typical.get(name), data, lagged, lags, used, silent
                )
            return Plain(
                name, axes, domain, in_order(spec, axes, name), typical.get(name), silent, **options
            )

        moves = (state, state._replace(name="next_state"))
        if isinstance(transition, np.ndarray) and transition.shape not in [(), (self.k, self.k)]:
            raise ValueError(
                f"transition has shape {transition.shape}, but needs {(self.k, self.k)}"
            )
        check_amount("sticky", sticky)
        stays = absent = None
        emitted = {name: slot.spec for name, slot in self.slots.items()}
        if self.mortal:
            if isinstance(initial, str):
                raise ValueError('initial cannot be "stationary": every chain ends up terminal')
            transition, stays = absorbing(transition, self.terminal, moves)
            if data is not None:
                unused = self.terminal & ~self._labelled_first(data)
                initial, absent = never_first(in_order(initial, (state,), "initial"), unused)
            emitted = {
                name: for_every_state(x, self.terminal, state, name)
                for name, x in self.slots.items()
            }
        self.transition = make(
            "transition",
            moves,
            Probabilities(),
            transition,
            moves=True,
            sticky=sticky,
            pinned=stays,
        )
        matrix = self.transition.variables[0]
        if sticky and not (isinstance(matrix, Simplex) and matrix.heeds_sticky):
            raise ValueError(
                "sticky= needs a transition matrix whose diagonal is learned, under the default "
                "prior or a Dirichlet; not a Regression or Rates"
            )
        if isinstance(initial, str):
            self.initial: Parameter = Stationary(self.transition)
        else:
            self.initial = make("initial", (state,), Probabilities(), initial, pinned=absent)
        self.parameters = {
            name: make(name, (state, *x.axes), x.domain, emitted[name])
            for name, x in self.slots.items()
        }
        self.everything = everything = [self.initial, self.transition, *self.parameters.values()]
        self.variables = {v.name: v for parameter in everything for v in parameter.variables}
        separate_group_axes(self.variables.values())
        self.learned = [v for v in self.variables.values() if v.size]
        self.varies = any(parameter.varies for parameter in self.parameters.values())
        self.key = (self.emission.key, *[parameter.key for parameter in everything])

    def _labelled_first(self, data: Sequences) -> np.ndarray:
        """Which states some sequence is known to start in."""
        codes = [] if data.known_states is None else self.state_codes(data)[data.starts]
        return np.isin(np.arange(self.k), codes)

    def state_codes(
        self, data: Sequences, labels: np.ndarray | None = None, what: str = "The known state"
    ) -> np.ndarray:
        """The number of the known state at each step, or of other `labels`; K for a gap."""
        try:
            return self.states.encode(data.known_states if labels is None else labels)  # type: ignore[arg-type]
        except BadValue as error:
            raise ValueError(error.at(data.locate(error.row), what)) from None

    @property
    def terminal_states(self) -> tuple | None:
        names = self.states.listed()
        return tuple(names[i] for i in np.flatnonzero(self.terminal)) or None

    def supply(self, chain: dict[str, Parameter]) -> None:
        """Replace the initial law or the transitions with those of a hand-written model."""
        self.initial = chain.get("initial", self.initial)
        self.transition = chain.get("transition", self.transition)
        self.everything[:2] = self.initial, self.transition

    def forget_data(self) -> None:
        """Let go of the training data, which was kept so that it is encoded only once."""
        del self.modelled, self.encoded

    @cached_property
    def known(self) -> dict[str, np.ndarray]:
        return {name: v.known for name, v in self.variables.items() if not v.size}

    @cached_property
    def sparse(self) -> bool:
        """Whether some moves are ruled out, so that states are likely to underflow."""
        return isinstance(self.transition, Plain) and not self.transition.variable.known.all()

    @property
    def possible_moves(self) -> np.ndarray:
        moves = self.transition
        return moves.allowed if isinstance(moves, Linear) else moves.variables[0].known != 0

    def columns(self) -> list[Part]:
        """The parts of an `Independent`, or else the one family."""
        parts, at = [], 0
        for label, family in getattr(self.emission, "parts", {None: self.emission}).items():
            prefix = "" if label is None else prefix_of(label)
            parts.append(Part(at, family, {name: prefix + name for name in family.slots()}))
            at += len(family.column_names()) if family.ndim and label is not None else 1
        return parts

    @property
    def mixed(self) -> bool:
        """Whether the components of a mixture are hidden too."""
        return any(part.family.unmixed is not part.family for part in self.columns())

    @property
    def group_effects(self) -> list[GroupEffects]:
        return [own for x in self.everything if isinstance(x, Linear) for own in x.groups]

    @cached_property
    def reads_covariates(self) -> bool:
        return any(isinstance(x, Linear) and x.formula.columns for x in self.everything)

    def _lag_names(self, lags: int) -> list[str]:
        if not lags or not self.emission.ndim:
            return [f"lag{lag + 1}" for lag in range(lags)]
        columns = self.emission.column_names()
        return [f"lag{lag + 1}[{column}]" for lag in range(lags) for column in columns]

    def encode(
        self, data: Sequences
    ) -> tuple[Sequences, np.ndarray, np.ndarray | None, np.ndarray | None]:
        """The modelled steps, their observations (with rows, if a table) and their lags."""
        if not self.lags:
            return data, *located(self.emission.encode, data), None
        y = np.asarray(located(self.emission.numbers, data), np.float64)
        data, y, lagged = self.with_lags(data, y)
        return data, y, None, lagged

    def used(
        self, name: str, data: Sequences, y: np.ndarray, rows: np.ndarray | None
    ) -> np.ndarray | None:
        """The steps at which a parameter matters, or None if it does wherever it is read."""
        if name == "transition":
            moved_into = np.ones(data.n_steps, bool)
            moved_into[data.starts] = False
            return moved_into
        if name == "initial" or not len(y):
            return None
        seen = self.emission.informs(name, y)
        return seen if rows is None else seen[rows]

    def with_lags(
        self, data: Sequences, y: np.ndarray
    ) -> tuple[Sequences, np.ndarray, np.ndarray | None]:
        if not self.lags:
            return data, y, None
        modelled, kept = data.without_first(self.lags)
        lagged = np.column_stack([y[kept - lag] for lag in range(1, self.lags + 1)])
        for row, column in np.argwhere(np.isnan(lagged))[:1]:
            step = kept[row] - 1 - column // (lagged.shape[1] // self.lags)
            raise ValueError(
                f"The observation at {data.locate(step)} is missing, but later steps regress on "
                "it. Split the sequence there, with lengths= or groups="
            )
        return modelled, y[kept], lagged

    # Graphs.

    def emission_tensors(self, s: Symbols) -> Symbols:
        return {
            name: x.tensor(s) if x.varies else x.tensor(s)[None]
            for name, x in self.parameters.items()
        }

    def log_emission(self, s: Symbols) -> TensorVariable:
        density = self.emission.log_density(self.emission_tensors(s), s[OBSERVED], 1, s)
        return pt.switch(s[ALLOWED], density, -np.inf) if ALLOWED in s else density

    def tensors(self, s: Symbols) -> list[TensorVariable]:
        """What the forward algorithm takes."""
        return [self.initial.tensor(s), self.transition.tensor(s), self.log_emission(s)]

    # The same on arrays.

    def array(self, parameter: Parameter, values: Arrays, inputs: Inputs) -> np.ndarray:
        if isinstance(parameter, (Plain, Stationary)):
            return parameter.array(values)
        fixed = {**values, **inputs.fixed}
        return programs.run(parameter.key, lambda s: [parameter.tensor(s)], fixed, inputs.long())[0]

    def emission_arrays(self, values: Arrays, inputs: Inputs) -> dict[str, np.ndarray]:
        arrays = {name: self.array(x, values, inputs) for name, x in self.parameters.items()}
        arrays = {
            name: x if self.parameters[name].varies else x[None] for name, x in arrays.items()
        }
        return arrays | self.emission.own_arrays(values)

    def _densities(self, s: Symbols) -> list[TensorVariable]:
        return [self.log_emission(s)]

    def log_emission_program(self, values: Arrays, fixed: Arrays, long: Arrays) -> programs.Program:
        return programs.program(self.key, self._densities, self._read(values, fixed), long)

    def log_emission_array(self, values: Arrays, fixed: Arrays, long: Arrays) -> np.ndarray:
        return programs.run(self.key, self._densities, self._read(values, fixed), long)[0]

    @staticmethod
    def _read(values: Arrays, fixed: Arrays) -> Arrays:
        """What the densities may read. Each array adds to the time to find their program."""
        arrays = {**fixed, **values}
        arrays.pop("initial", None)
        arrays.pop("transition", None)
        return arrays

    def export(self, values: Arrays) -> tuple[Any, Any, Family]:
        """The initial law, transitions and emission with these numbers."""
        specs = {name: parameter.export(values) for name, parameter in self.parameters.items()}
        for name, x in specs.items():
            # A family refuses NaN for a number of trials.
            if (
                self.mortal
                and isinstance(x, np.ndarray)
                and not isinstance(self.slots[name].domain, Count)
            ):
                specs[name] = blanked(x, self.terminal, x.ndim)
        return (
            self.initial.export(values),
            self.transition.export(values),
            self.emission.with_specs(specs | self.emission.own_arrays(values)),
        )


def located[T](method: Callable[[Any], T], data: Sequences) -> T:
    """Call a family's method on the observations, saying where any bad one is."""
    try:
        return method(data.raw)
    except BadValue as error:
        raise ValueError(error.at(data.locate(error.row))) from None


def count_rows(rows: np.ndarray, count: int) -> np.ndarray:
    """In parts, because `bincount` copies its input into 64 bits."""
    total = np.zeros(count)
    for _, part in chunks(rows):
        total += np.bincount(part.astype(np.intp), minlength=count)
    return total


def _names_in(initial: Any, transition: Any, slots: dict) -> tuple | None:
    """The names of the states, if a parameter came with them as its pandas index."""
    moves = transition.rates if isinstance(transition, Rates) else transition
    labelled = [x for x in slots.values() if isinstance(x.spec, Labelled)]
    by_state = [x.spec for x in labelled if x.spec.ndim > len(x.axes)]
    return next(filter(None, (names_along(x, 0) for x in (moves, initial, *by_state))), None)


def _states(n_states: Any, states: Any, initial: Any, transition: Any, slots: dict) -> Labels:
    if n_states is not None and (
        not isinstance(n_states, int | np.integer) or isinstance(n_states, bool)
    ):
        raise TypeError(f"n_states must be a whole number, not {n_states!r}")
    implied = [*shape_of(transition)[-1:], *shape_of(initial)[-1:]]
    implied += [shape_of(x.spec)[0] for x in slots.values() if len(shape_of(x.spec)) > len(x.axes)]
    if states is not None and not isinstance(states, Sized):
        raise TypeError(f"states must be a list of names, not {states!r}; a count is n_states=")
    if n_states is not None:
        count = n_states
    elif states is not None:
        count = len(states)
    elif implied:
        count = implied[0]
    else:
        raise ValueError("Give n_states=, the number of hidden states")
    if not 1 <= count <= MAX_STATES:
        raise ValueError(f"The number of states is {count:,}, but must be from 1 to {MAX_STATES:,}")
    if states is not None and len(states) != count:
        raise ValueError(f"There are {len(states)} names in states, but n_states is {count}")
    if n_states is None and states is not None and implied and implied[0] != count:
        raise ValueError(
            f"There are {count} names in states, but the parameters have {implied[0]} states"
        )
    return Labels(count if states is None else states, "state")
