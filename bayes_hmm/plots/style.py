"""What the plots share: colours, labels and one view of both kinds of model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from bayes_hmm.bayes import Posterior
from bayes_hmm.hmm import HMM
from bayes_hmm.inference.engine import Engine

type Model = HMM | Posterior

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
_PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
_CELLS = 20_000_000  # Draws times steps times states that a plot may take.
_MOST_LEGEND_ENTRIES = 12
GREY = "#8c8c8c"


def colours(n_states: int) -> list[str]:
    """Return the colour of each state, the same in every plot."""
    if n_states <= len(_PALETTE):
        return list(_PALETTE[:n_states])
    return [to_hex(x) for x in mpl.colormaps["viridis"](np.linspace(0, 1, n_states))]


def axes(ax: Axes | None, size: tuple[float, float] = (6, 4)) -> Axes:
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def literal(label: Any) -> str:
    """Keep matplotlib from reading a user's dollar signs as mathematics."""
    return str(label).replace("$", r"\$")


def state_names(model: Model) -> list[str]:
    return [literal(x) for x in model.states or [f"state {i}" for i in range(model.n_states)]]


def legend(ax: Axes, handles: Sequence[Any], labels: Iterable[str], **options: Any) -> None:
    if len(handles) <= _MOST_LEGEND_ENTRIES:
        # A leading underscore would hide the entry, so the texts are set afterwards.
        drawn = ax.legend(handles, ["state"] * len(handles), frameon=False, **options)
        for text, label in zip(drawn.get_texts(), labels, strict=True):
            text.set_text(label)


def check_model(model: Any) -> None:
    if not isinstance(model, HMM | Posterior):
        raise TypeError(
            f"Expected an HMM or a Posterior, not {type(model).__name__}; a FitResult has .hmm"
        )


class View:
    """A model on some data: one engine for an `HMM`, and one for each of a few posterior draws."""

    def __init__(
        self, model: Model, y: Any, data: dict[str, Any], column: Any = None, most: int = 200
    ) -> None:
        check_model(model)
        if isinstance(model, Posterior):
            *_, cells = model._engines(y, 1, **data)
            draws = int(np.clip(_CELLS // cells, 10, most))
            _, self.engine, self.count, _ = model._engines(y, draws, **data)
        elif y is None:
            raise TypeError("An HMM holds no data, so pass y")
        else:
            only = model._engine(y, dict(data))
            self.engine, self.count = lambda _: only, 1
        self.dataset = self.engine(0).dataset
        self.family = self.dataset.structure.emission
        self.y = np.asarray(self.dataset.per_step(), np.float64)
        self.column, self.label, self.part = None, "observation", self.family
        index = self.dataset.given.raw.columns
        if self.family.ndim:
            names = self.family.column_names()
            if column is not None and column not in names:
                raise ValueError(f"There is no column {column!r}; there are {names}")
            self.column = 0 if column is None else names.index(column)
            self.y, self.label = self.y[:, self.column], literal(names[self.column])
            self.part = getattr(self.family, "parts", {}).get(names[self.column], self.family)
        elif column is not None and column not in (index or ()):
            raise ValueError(f"column={column!r} is for observations with several columns")
        elif index:
            self.label = literal(index[0])
        self.symbols = getattr(self.part, "symbols", None)

    def observed(self) -> np.ndarray:
        """The steps at which the plotted column is not missing."""
        if np.isnan(self.y).all():
            raise ValueError("Every observation is missing, so there is nothing to plot")
        return np.flatnonzero(~np.isnan(self.y))

    def mean(self, compute: Callable[[Engine], np.ndarray]) -> Any:
        return sum(compute(self.engine(i)) for i in range(self.count)) / self.count

    def smoothed(self) -> np.ndarray:
        return self.mean(lambda engine: engine.rows("smoothed")[1])

    def chosen(self, x: np.ndarray) -> np.ndarray:
        """The plotted column of an array whose last axis is the family's columns."""
        return x if self.column is None else x[..., self.column]

    def name_symbols(self, axis: Any) -> None:
        if self.symbols is not None and len(self.symbols) <= 30:
            axis.set_ticks(range(len(self.symbols)), [literal(x) for x in self.symbols])
