"""Plots of how well a model fits."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from bayes_hmm.arguments import generator
from bayes_hmm.inference.engine import Engine
from bayes_hmm.inference.residuals import pseudo_residuals
from bayes_hmm.plots.style import GREY, Model, View, axes, colours, legend, state_names
from bayes_hmm.training import FitResult

_POINTS = 2000


def emissions(
    model: Model,
    y: Any = None,
    *,
    column: Any = None,
    bins: int = 30,
    ax: Axes | None = None,
    **data: Any,
) -> Axes:
    """Plot each state's distribution, weighted by its share of the observations, over a histogram.

    With covariates, each state's distribution is averaged over the steps that it holds. The
    parameters are those of `states`.
    """
    view, ax = View(model, y, data, column, most=30), axes(ax)
    observed = view.observed()
    seen = view.y[observed]
    low, high = seen.min(), seen.max()
    discrete = bool((seen == np.round(seen)).all() and view.part.support.discrete)
    if discrete:
        width = int(np.ceil((high - low + 1) / (bins if view.symbols is None else 100)))
        edges = fine = np.arange(low, high + width + 1, width) - 0.5
        at = np.floor(edges)
    else:
        edges = np.histogram_bin_edges(seen, bins)
        at = fine = np.linspace(edges[0], edges[-1], 201)
    ax.hist(seen, edges.tolist(), density=True, color="#dddddd", edgecolor="white", linewidth=0.3)

    weights = view.smoothed()[observed]
    # A few steps stand for all of them when parameters vary; otherwise one does.
    count = min(len(weights), 100) if view.dataset.structure.varies else 1
    steps = np.linspace(0, len(weights), count, endpoint=False).astype(int)
    shares = (weights[steps] + 1e-9) / (weights[steps] + 1e-9).sum(0) * weights.mean(0)
    rows = np.repeat(observed[steps], len(at))

    def masses(engine: Engine) -> np.ndarray:
        p = engine.structure.emission_arrays(engine.values, engine.dataset.inputs)
        p = {name: x if len(x) != len(view.y) else x[rows] for name, x in p.items()}
        grid = np.tile(np.clip(at, low if discrete else None, high), count)
        if view.column is not None:
            typical = np.nan_to_num(np.nanmax(view.dataset.per_step(), axis=0))
            grid = np.where(np.arange(len(typical)) == view.column, grid[:, None], typical)
        below, upto = (view.chosen(x).reshape(count, len(at), -1) for x in view.family.cdf(p, grid))
        upto = np.where((at < low)[:, None] & discrete, below, upto)
        return (np.diff(upto, axis=1) * shares[:, None]).sum(0)

    density, centres = view.mean(masses) / np.diff(fine)[:, None], (fine[1:] + fine[:-1]) / 2
    style: dict[str, Any] = (
        {"marker": "o", "markersize": 3, "linestyle": "none" if view.symbols else "-"}
        if discrete
        else {}
    )
    shown, palette = np.flatnonzero(~view.dataset.structure.terminal), colours(model.n_states)
    lines = [ax.plot(centres, density[:, i], color=palette[i], **style)[0] for i in shown]
    lines += ax.plot(
        centres,
        density.sum(1),
        color="black",
        **{"linewidth": 0.8, "linestyle": "--", **style, "markersize": 2},
    )
    legend(ax, lines, [*(state_names(model)[i] for i in shown), "all"])
    view.name_symbols(ax.xaxis)
    ax.set(xlabel=view.label, ylabel="density")
    return ax


def residuals(
    model: Model,
    y: Any = None,
    *,
    column: Any = None,
    random_seed: Any = None,
    ax: Axes | None = None,
    **data: Any,
) -> Axes:
    """Plot the sorted pseudo-residuals against normal quantiles. A good fit follows the line.

    The parameters are those of `states`, and `random_seed` for discrete observations.
    """
    view, ax = View(model, y, data, column, most=50), axes(ax, (4.5, 4.5))
    values = view.chosen(pseudo_residuals(view.dataset, view.mean, generator(random_seed)))
    order = np.argsort(values)[: len(view.observed())]
    expected = ndtri((np.arange(len(order)) + 0.5) / len(order))
    # Thinned evenly along the axis, which keeps every point of the tails.
    shown = np.unique(expected.searchsorted(np.linspace(expected[0], expected[-1], _POINTS)))
    shown = shown if len(order) > _POINTS else np.arange(len(order))
    palette = np.array(colours(model.n_states))
    ax.axline((0, 0), slope=1, color=GREY, linewidth=1)
    ax.scatter(
        expected[shown],
        values[order[shown]],
        c=palette[view.smoothed().argmax(1)[order[shown]]],
        s=10,
    )
    legend(ax, [ax.scatter([], [], color=colour, s=10) for colour in palette], state_names(model))
    ax.set(xlabel="normal quantile", ylabel="pseudo-residual")
    return ax


def history(result: FitResult, *, ax: Axes | None = None) -> Axes:
    """Plot Baum-Welch's objective at each iteration, and where the other starts stopped."""
    if not isinstance(result, FitResult):
        raise TypeError(f"Expected what bh.baum_welch returns, not {type(result).__name__}")
    ax, others = axes(ax), result.restarts.iloc[1:]
    ax.plot(result.history, color="black", marker=".", label="chosen start")
    if len(others := others[np.isfinite(others["objective"])]):
        ax.scatter(
            others["iterations"],
            others["objective"],
            color=GREY,
            marker="x",
            s=18,
            linewidth=0.8,
            label="end of another start",
        )
    ax.set(
        xlabel="iteration",
        ylabel="log-likelihood" if result.history[-1] == result.log_likelihood else "log posterior",
    )
    ax.legend(frameon=False)
    return ax
