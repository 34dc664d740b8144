"""Concatenated sequences, and how to hand results back in the form that they came in."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_hmm.data.values import Raw

ONE_SEQUENCE = np.zeros(1, np.int64)  # Its `starts`.


@dataclass(slots=True)
class Sequences:
    """Observations laid end to end, with whatever else is known about each step."""

    raw: Raw
    starts: np.ndarray
    container: str = "one"  # Or "list" or "stack".
    index: list[pd.Index | None] | None = None  # One for each element of the container.
    order: np.ndarray | None = None  # The caller's row at each step, where they differ.
    names: pd.Index | None = None  # Of the sequences, from `groups`; named as its columns.
    covariates: pd.DataFrame | None = None
    times: np.ndarray | None = None
    known_states: np.ndarray | None = None
    zoned: bool = False  # Whether `times` had a time zone, and so are now in UTC.
    skipped: int = 0  # Steps dropped from the start of each sequence.
    covariates_named: bool = False  # Whether groups, times or known states are among `covariates`.

    def copy(self) -> "Sequences":
        """A copy that later edits to the caller's arrays and tables cannot reach."""
        new = copy.copy(self)
        new.raw = self.raw._replace(values=self.raw.values.copy())
        for name in ("starts", "order", "times", "known_states"):
            if (array := getattr(self, name)) is not None:
                setattr(new, name, array.copy())
        new.index, new.names = copy.deepcopy((self.index, self.names))
        if self.covariates is not None:
            new.covariates = self.covariates.copy()
        return new

    @property
    def n_steps(self) -> int:
        return len(self.raw.values)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=self.n_steps)

    @property
    def ends(self) -> np.ndarray:
        """The last step of each sequence."""
        return self.starts + self.lengths - 1

    def locate(self, step: int) -> str:
        """Say where a step is, in the caller's terms."""
        number = int(np.searchsorted(self.starts, step, side="right")) - 1
        within = int(step - self.starts[number]) + self.skipped
        place = f"step {within}"
        if len(self.starts) > 1:
            name = number if self.names is None else repr(self.names.tolist()[number])
            place = f"sequence {name}, {place}"
        labels = self.labels()
        if labels is not None and labels[step] != within:
            place += f" (index {labels[step]})"
        return place

    def labels(self) -> pd.Index | None:
        """The pandas index, in the order of the steps."""
        labels = joined(self.index)
        return labels if labels is None or self.order is None else labels[self.order]

    def take(self, steps: Any, starts: np.ndarray) -> "Sequences":
        """Some of the steps, as plain concatenated sequences."""
        return Sequences(
            self.raw._replace(values=self.raw.values[steps]),
            starts,
            covariates=None if self.covariates is None else self.covariates.iloc[steps],
            times=None if self.times is None else self.times[steps],
            known_states=None if self.known_states is None else self.known_states[steps],
            zoned=self.zoned,
            covariates_named=self.covariates_named,
        )

    def without_first(self, count: int) -> tuple["Sequences", np.ndarray]:
        """Drop the first steps of each sequence; also return the positions of those kept."""
        if (short := np.flatnonzero(self.lengths <= count)).size:
            raise ValueError(
                f"Sequence {short[0]} has {self.lengths[short[0]]} steps, but the model "
                f"conditions on the first {count}, so it needs at least {count + 1}"
            )
        kept = np.delete(np.arange(self.n_steps), self.starts[:, None] + np.arange(count))
        rest = self.take(kept, self.starts - count * np.arange(len(self.starts)))
        index, order = self.index, None if self.order is None else self.order[kept]
        if index and self.container != "one":
            index = [None if labels is None else labels[count:] for labels in index]
        elif index and index[0] is not None:
            index = [index[0][kept if order is None else np.sort(order)]]
        rest.order = None if order is None else np.argsort(np.argsort(order))
        rest.index, rest.container, rest.names = index, self.container, self.names
        rest.skipped = self.skipped + count
        return rest, kept

    def followed_by(self, later: "Sequences") -> np.ndarray | None:
        """These times and then the later ones, which must be of the same kind."""
        if self.times is None or later.times is None:
            return later.times
        kinds = [
            {
                "M": f"timestamps {'with' if x.zoned else 'without'} a time zone",
                "m": "durations",
            }.get(times.dtype.kind, "numbers")
            for x, times in [(self, self.times), (later, later.times)]
        ]
        if kinds[0] != kinds[1]:
            raise ValueError(f"The earlier times are {kinds[0]}, but the later ones are {kinds[1]}")
        return np.concatenate([self.times, later.times])

    def in_given_order(self, result: np.ndarray) -> np.ndarray:
        if self.order is None:
            return result
        restored = np.empty_like(result)
        restored[self.order] = result
        return restored

    def mirror(self, result: np.ndarray, columns: Sequence | None = None, name: str = "") -> Any:
        """Shape one row per step like the input: a list for a list, an index for pandas."""
        result = self.in_given_order(result)
        if self.container == "one" and not self.index:
            return result
        if self.container == "stack":
            return result.reshape(len(self.starts), -1, *result.shape[1:])
        parts = [result]
        if self.container == "list":
            bounds = [*self.starts.tolist(), len(result)]
            parts = [result[a:b] for a, b in itertools.pairwise(bounds)]
        if self.index:
            pairs = zip(parts, self.index, strict=True)
            parts = [_labelled(part, index, columns, name) for part, index in pairs]
        return parts if self.container == "list" else parts[0]

    def per_sequence(self, result: np.ndarray) -> Any:
        return result if self.names is None else pd.Series(result, self.names)

    def mirror_draws(self, paths: np.ndarray) -> Any:
        """Like `mirror`, for (draws, steps): the steps are the last axis, or the columns."""
        shaped = self.mirror(paths.T)
        if isinstance(shaped, list):
            return [part.T for part in shaped]
        return shaped.T if shaped.ndim == 2 else shaped.swapaxes(1, 2)


def joined(indices: list[pd.Index | None] | None) -> pd.Index | None:
    """The indexes end to end, if none is missing."""
    known = [index for index in indices or () if index is not None]
    return known[0].append(known[1:]) if indices and len(known) == len(indices) else None


def _labelled(rows: np.ndarray, index: pd.Index | None, columns: Sequence | None, name: str) -> Any:
    if index is None:
        return rows
    if rows.ndim == 1:
        return pd.Series(rows, index, name=name)
    return pd.DataFrame(rows, index, None if columns is None else list(columns))
