"""Plots against time."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from bayes_hmm.arguments import check_count
from bayes_hmm.inference.forecast import Forecast
from bayes_hmm.plots.style import (
    GREY,
    Model,
    View,
    axes,
    check_model,
    colours,
    legend,
    literal,
    state_names,
)

_COLUMNS = 1500  # More steps than this cannot be told apart on a page, so they are binned.


def _time(view: View) -> tuple[np.ndarray, str]:
    """The user's times or index if they run forwards, or else the step."""
    data = view.dataset.data
    index = data.labels() if data.times is None else pd.Index(data.times)
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if index is None or index.dtype.kind not in "iufM" or not index.is_monotonic_increasing:
        return np.arange(data.n_steps) + data.skipped, "step"
    name = index.name or ("step" if isinstance(index, pd.RangeIndex) else "time")
    return (index.tz_localize(None) if index.dtype.kind == "M" else index).to_numpy(), literal(name)


def _below(top: Axes) -> Axes:
    """Give the lower part of some axes to new ones."""
    if (cell := top.get_subplotspec()) is None:
        return top.inset_axes((0, -0.45, 1, 0.4), sharex=top)
    grid = cell.subgridspec(2, 1, height_ratios=[5, 2], hspace=0.05)
    top.set_subplotspec(grid[0])
    return top.figure.add_subplot(grid[1], sharex=top)


def states(
    model: Model, y: Any = None, *, column: Any = None, ax: Any = None, **data: Any
) -> tuple[Axes, Axes]:
    """Plot the data, coloured by its most probable state, over the states' probabilities.

    Parameters
    ----------
    model : HMM or Posterior
    y, **data
        As for `HMM.smooth`. A posterior uses its fitted data by default.
    column : optional
        Which column of vector observations to show; the first by default.
    ax : Axes or pair of Axes, optional
        One is split in two.
    """
    view = View(model, y, data, column)
    if np.ndim(ax):
        top, bottom = ax
    else:
        top = axes(ax, (9, 4.5))
        bottom = _below(top)
        top.tick_params(labelbottom=False)
    probabilities, (time, time_label) = view.smoothed(), _time(view)
    best, palette, n = probabilities.argmax(1), colours(model.n_states), len(time)
    if n <= _COLUMNS:
        top.plot(time, view.y, color=GREY, linewidth=0.5, zorder=1)
        top.scatter(time, view.y, c=np.array(palette)[best], s=16 if n < 300 else 5, zorder=2)
        for start in view.dataset.data.starts[1:50]:
            top.axvline(time[start], color="black", linewidth=0.5, linestyle=":")
        if (names := view.dataset.data.names) is not None and len(names) <= 10:
            for name, start in zip(names, view.dataset.data.starts, strict=True):
                top.text(
                    time[start],
                    0.98,
                    f" {literal(name)}",
                    va="top",
                    fontsize=8,
                    transform=top.get_xaxis_transform(),
                )
    else:
        edges = np.linspace(0, n, _COLUMNS, endpoint=False).astype(int)
        probabilities = np.add.reduceat(probabilities, edges) / np.diff(edges, append=n)[:, None]
        time = time[edges]
        _binned(top, view, time, edges, best, palette)
    if n <= _COLUMNS or view.symbols is None:
        view.name_symbols(top.yaxis)
        top.set_ylabel(view.label)
    bands = bottom.stackplot(time, probabilities.T, colors=palette, step="mid", linewidth=0)
    bottom.set(xlabel=time_label, ylabel="P(state)", ylim=(0, 1))
    if time.dtype.kind == "M":
        bottom.xaxis.set_major_formatter(ConciseDateFormatter(bottom.xaxis.get_major_locator()))
    bottom.margins(x=0.01)
    top.margins(x=0.01)
    legend(top, bands, state_names(model), ncols=6, loc="lower left", bbox_to_anchor=(0, 1))
    return top, bottom


def _binned(
    ax: Axes, view: View, time: np.ndarray, edges: np.ndarray, best: np.ndarray, palette: list[str]
) -> None:
    """The range of each state's values in each bin; for a few symbols, their local shares."""
    if view.symbols is not None and len(view.symbols) <= 8:
        coarse = edges[::15]
        sizes = np.diff(coarse, append=len(best))
        lower = np.zeros(len(coarse))
        for code, symbol in enumerate(view.symbols):
            upper = lower + np.add.reduceat(view.y == code, coarse, dtype=float) / sizes
            ax.plot(time[::15], upper, color="black", linewidth=0.8)
            ax.annotate(
                literal(symbol),
                (1.01, (lower + upper)[-5:].mean() / 2),
                xycoords=ax.get_yaxis_transform(),
                va="center",
            )
            lower = upper
        for state, colour in enumerate(palette):
            ax.fill_between(
                time,
                0,
                1,
                where=best[edges] == state,
                color=colour,
                alpha=0.25,
                linewidth=0,
                transform=ax.get_xaxis_transform(),
            )
        ax.set(ylabel="share of each symbol", ylim=(0, 1))
        return
    for state in np.flatnonzero(np.bincount(best)).tolist():
        own = np.where(best == state, view.y, np.nan)
        low, high = np.fmin.reduceat(own, edges), np.fmax.reduceat(own, edges)
        ax.vlines(time, low, high, color=palette[state], linewidth=0.8, capstyle="projecting")


def forecast(
    model: Model,
    y: Any = None,
    steps: int = 10,
    *,
    column: Any = None,
    history: int = 100,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Plot the end of the last sequence and a fan of its 50%, 80% and 95% forecast intervals.

    For symbols, it plots the probability of each. `options` go to the model's ``forecast``.
    """
    check_model(model)
    check_count("history", history)
    result = model.forecast(y, steps, **options)
    if not isinstance(result, Forecast):
        result = [*(result.values() if isinstance(result, dict) else result)][-1]
    own = ("draws", "random_seed", "future_covariates", "future_times")
    view = View(model, y, {name: x for name, x in options.items() if name not in own}, column)
    ax, ahead = axes(ax, (8, 3.5)), np.arange(1, steps + 1)
    ax.set_xlabel("steps ahead")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    given = "".join(f", if not {literal(name)}" for name in model.terminal or ())
    if view.symbols is not None:
        shares = np.asarray(result.mean).T
        if view.column is not None:  # Among other columns, only the draws tell.
            shares = np.array([(view.chosen(result.draws) == x).mean(0) for x in view.symbols])
        likeliest = np.sort(shares.sum(1).argsort()[-8:])
        markers = "os^vD<>p"
        lines = [
            ax.plot(
                ahead, shares[code], marker=marker, color="black", linewidth=0.8, fillstyle="none"
            )[0]
            for code, marker in zip(likeliest, markers, strict=False)
        ]
        legend(ax, lines, [literal(view.symbols[code]) for code in likeliest])
        ax.set(ylabel="probability" + given, ylim=(0, None))
        return ax
    past = view.y[view.dataset.data.starts[-1] :][-history:]
    ax.plot(np.arange(1 - len(past), 1), past, color="black", linewidth=1, label="observed")
    for probability, shade in [(0.95, "#e0e0e0"), (0.8, "#c2c2c2"), (0.5, "#9e9e9e")]:
        low, high = (np.asarray(view.chosen(x), float) for x in result.interval(probability))
        ax.fill_between(
            [0, *ahead],
            [past[-1], *low],
            [past[-1], *high],
            color=shade,
            linewidth=0,
            label=f"{probability:.0%}",
        )
    ax.plot(ahead, view.chosen(np.asarray(result.mean)), "--", color="black", label="mean")
    ax.set_ylabel(view.label + given)
    ax.legend(
        frameon=False,
        ncols=5,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        handlelength=1,
        columnspacing=0.8,
    )
    return ax
