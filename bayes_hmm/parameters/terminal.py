"""Terminal states, such as death: absorbing, emitting nothing, and always recognised."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from bayes_hmm.data.values import Labels
from bayes_hmm.parameters.domains import Axis, Slot
from bayes_hmm.parameters.labelled import in_order
from bayes_hmm.parameters.specs import Regression, Shared


def terminal_mask(terminal: Any, states: Labels) -> np.ndarray:
    """Which states are among `terminal`, a list of their names or numbers."""
    names, mask = states.listed(), np.zeros(states.count, bool)
    if terminal is None:
        return mask
    several = isinstance(terminal, Iterable) and not isinstance(terminal, str)
    for name in terminal if several else [terminal]:
        if isinstance(name, bool | np.bool_) != isinstance(names[0], bool) or name not in names:
            raise ValueError(f"terminal names {name!r}, but the states are {names[:20]}")
        mask[names.index(name)] = True
    if mask.all():
        raise ValueError("Every state is terminal, so nothing can be observed")
    return mask


def absorbing(spec: Any, terminal: np.ndarray, axes: tuple[Axis, ...]) -> tuple[Any, Any]:
    """The transitions, and the entries that are pinned so that no move leaves these states."""
    stay = np.eye(len(terminal))
    if isinstance(spec, Shared):
        raise ValueError("transition cannot be Shared, since a terminal state is never left")
    if isinstance(spec, Regression):
        allowed = (
            np.ones_like(stay)
            if spec.allowed is None
            else np.asarray(in_order(spec.allowed, axes, "allowed"))
        )
        if allowed.shape == stay.shape:
            spec = replace(spec, allowed=np.where(terminal[:, None], stay, allowed) > 0)
    elif isinstance(spec, np.ndarray):
        refuse_exits(in_order(spec, axes, "transition"), terminal, axes[0], "transition")
    return spec, np.where(terminal[:, None], stay, np.nan)


def refuse_exits(moves: np.ndarray, terminal: np.ndarray, state: Axis, name: str) -> None:
    exits = terminal[:, None] & ~np.eye(len(terminal), dtype=bool) & (np.nan_to_num(moves) != 0)
    if exits.any():
        row, column = np.argwhere(exits)[0].tolist()
        label = state.labels[row] if state.labels else row
        raise ValueError(f"State {label!r} is terminal, so {name}[{row}, {column}] must be 0")


def never_first(spec: Any, unused: np.ndarray) -> tuple[Any, Any]:
    """The initial law, and its pins, if what is learned of the `unused` states is to be zero."""
    if isinstance(spec, Regression) and spec.allowed is None and spec.coefficients is None:
        spec = replace(spec, allowed=~unused)
    elif isinstance(spec, np.ndarray) and spec.shape == unused.shape:
        unused = unused & np.isnan(spec)
    return spec, np.where(unused, 0.0, np.nan)


def for_every_state(slot: Slot, terminal: np.ndarray, state: Axis, name: str) -> Any:
    """An emission's numbers, with NaN for the terminal states if they were left out."""
    spec, emitting = slot.spec, np.flatnonzero(~terminal)
    by_state = isinstance(spec, np.ndarray) and spec.ndim > len(slot.axes)
    if not by_state or len(spec) != len(emitting):
        return spec
    labels = state.labels and tuple(state.labels[i] for i in emitting)
    spec = in_order(spec, (Axis(state.name, len(emitting), labels), *slot.axes), name)
    padded = np.full((len(terminal), *spec.shape[1:]), np.nan)
    padded[emitting] = spec
    return padded
