"""Plots of the transitions."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_hmm.bayes import Posterior
from bayes_hmm.data.tables import as_frame
from bayes_hmm.plots.style import Model, axes, check_model, colours, legend, literal, state_names

_MOST_LABELLED = 8


def _with_interval(model: Model, method: str, interval: float, **options: Any) -> list[np.ndarray]:
    """The estimate, followed for a posterior by the ends of its interval."""
    if isinstance(model, Posterior):
        return list(getattr(model, method)(interval=interval, **options))
    return [getattr(model, method)(**options)]


def _short(p: Any) -> str:
    """Two digits, counted from whichever end of the scale is nearer."""
    distance = min(p, 1 - p)
    return (
        f"{p:.2g}"
        if p < 0.5 or distance < 1e-6
        else f"{p:.{1 - int(np.floor(np.log10(distance)))}f}"
    )


def transitions(
    model: Model,
    *,
    interval: float = 0.89,
    covariates: Any = None,
    gap: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the transition matrix, with each entry's posterior interval.

    Parameters
    ----------
    model : HMM or Posterior
    interval : float
    covariates : DataFrame, optional
        For a regression: the matrix is averaged over those of these rows that are complete.
    gap : float, optional
        In continuous time: the length of time that the matrix spans.
    """
    check_model(model)
    if np.iterable(gap):
        raise ValueError("gap must be one length of time, since one matrix is plotted")
    formula = getattr(model._structure.transition, "formula", None)
    if formula is not None and covariates is not None:
        covariates = as_frame(covariates, "covariates")
        covariates = covariates.dropna(subset=covariates.columns.intersection(formula.columns))
    found = _with_interval(
        model, "transition_probabilities", interval, covariates=covariates, gap=gap
    )
    estimate, *ends = (x.mean(0) if x.ndim == 3 else x for x in found)
    ax, k = axes(ax, (5.2, 4.5)), model.n_states
    image = ax.imshow(estimate, cmap="Greys", vmin=0, vmax=1)
    ax.set(xlabel="to", ylabel="from")
    if k > _MOST_LABELLED:
        ax.figure.colorbar(image, ax=ax, label="probability")
    else:
        for (i, j), value in np.ndenumerate(estimate):
            text = _short(value) + (
                f"\n[{_short(ends[0][i, j])},\n{_short(ends[1][i, j])}]" if ends else ""
            )
            ax.text(
                j,
                i,
                text,
                ha="center",
                va="center",
                color="white" if value > 0.55 else "black",
                fontsize=min(10, 28 / k + 1),
            )
    if k <= 4 * _MOST_LABELLED:
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_ticks(range(k), state_names(model))
            axis.set_tick_params(length=6, width=8)
            for tick, colour in zip(axis.get_major_ticks(), colours(k), strict=True):
                tick.tick1line.set_markeredgecolor(colour)
        ax.tick_params("x", labelrotation=90 if k > 5 else 0)
    return ax


def covariate_effect(
    model: Model,
    covariate: str,
    covariates: Any,
    *,
    kind: str = "transition",
    interval: float = 0.89,
    ax: Axes | None = None,
) -> Axes:
    """Plot transition or stationary probabilities against one covariate, with intervals.

    Parameters
    ----------
    model : HMM or Posterior
    covariate : str
    covariates : DataFrame
        The covariate runs over its range here. Other numbers are held at their median, factors
        at their commonest level, and group effects at zero.
    kind : {"transition", "stationary"}
        For transitions, each move has the colour of its origin and the dash of its destination.
    interval : float
    """
    check_model(model)
    if kind not in ("transition", "stationary"):
        raise ValueError(f"kind is {kind!r}, but must be 'transition' or 'stationary'")
    formula = getattr(model._structure.transition, "formula", None)
    if formula is None or covariate not in formula.columns:
        raise ValueError(f"The transitions do not depend on {covariate!r}")
    groups = {term.factor for term in formula.groups} - {covariate}
    frame = as_frame(covariates, "covariates")[
        [name for name in formula.columns if name not in groups]
    ]
    continuous = {name for name, x in frame.items() if x.dtype.kind in "iuf" and x.nunique() > 10}
    column = frame[covariate].dropna()
    grid = (
        np.linspace(column.min(), column.max(), 60)
        if covariate in continuous
        else np.sort(column.unique())
    )
    held = {name: x.median() if name in continuous else x.mode()[0] for name, x in frame.items()}
    method = "transition_probabilities" if kind == "transition" else "stationary"
    estimate, *ends = _with_interval(
        model, method, interval, covariates=pd.DataFrame(held | {covariate: grid})
    )

    ax, names, palette = axes(ax), state_names(model), colours(model.n_states)
    x = grid if covariate in continuous else [literal(level) for level in grid]
    curves = [index for index in np.ndindex(estimate.shape[1:]) if len(set(index)) == len(index)]
    lines = []
    for index in curves:
        at, dash = (
            (slice(None), *index),
            ["-", "--", ":", "-."][index[-1] % 4 if len(names) > 2 and kind == "transition" else 0],
        )
        lines += ax.plot(
            x,
            estimate[at],
            dash,
            color=palette[index[0]],
            marker=None if covariate in continuous else "o",
        )
        if ends:
            ax.fill_between(
                x, ends[0][at], ends[1][at], color=palette[index[0]], alpha=0.2, linewidth=0
            )
    legend(ax, lines, [" → ".join(names[state] for state in index) for index in curves])
    ax.set(xlabel=literal(covariate), ylabel=f"{kind} probability", ylim=(0, 1))
    return ax
