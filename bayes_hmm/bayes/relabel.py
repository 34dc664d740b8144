"""Undo label switching, by matching what each state emits and how long it lasts across draws."""

from collections.abc import Callable, Sequence

import numpy as np

from bayes_hmm.bayes.draws import Draws
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.engine import Engine
from bayes_hmm.parameters.domains import Angle
from bayes_hmm.parameters.parameter import Plain
from bayes_hmm.programs import Arrays
from bayes_hmm.structure import ALLOWED, OBSERVED
from bayes_hmm.training.run import occupancy
from bayes_hmm.training.symmetry import (
    against_first_state,
    exchangeable,
    renumbered,
    sorted_within,
    state_axes,
)

_PROBES = 48


def fingerprints(dataset: Dataset, models: Sequence[Arrays]) -> np.ndarray:
    """``(draws, K, features)``: each state's share of some observations, and its stickiness."""
    structure, inputs = dataset.structure, dataset.inputs
    long = {
        k: x
        for k, x in (inputs.tables if dataset.rows is not None else inputs.steps).items()
        if k != ALLOWED
    }
    y = long[OBSERVED].reshape(len(long[OBSERVED]), -1)
    seen = (
        np.flatnonzero(dataset.observed)
        if dataset.rows is None
        else dataset.rows[dataset.observed[dataset.rows]]
    )
    seen = seen[:: 1 + len(seen) // 100_000]
    seen = seen[np.argsort(y[seen, 0], kind="stable")]
    probes = (
        seen[np.linspace(0, len(seen) - 1, _PROBES).astype(int)] if len(seen) else np.zeros(1, int)
    )
    kept = probes
    if not dataset.whole:
        long, kept = {name: x[probes] for name, x in long.items() if len(x) == len(y)}, slice(None)
    evaluate = structure.log_emission_program(models[0], inputs.fixed, long)
    arrays = {**inputs.fixed, **long}
    density = np.array([evaluate({**arrays, **values})[0][kept] for values in models])
    shares = np.exp(
        np.maximum(density, -1e300) - np.maximum(density, -1e300).max(-1, keepdims=True)
    )
    features = np.sqrt(shares / shares.sum(-1, keepdims=True) / len(probes)).swapaxes(1, 2)
    if not structure.transition.varies:
        stay = np.array([structure.transition.array(values).diagonal() for values in models])
        features = np.concatenate([features, 0.3 * stay[..., None]], axis=2)
    return features


def alignment(features: np.ndarray, classes: Sequence[np.ndarray]) -> np.ndarray:
    """For each draw, the order of its states that best matches the other draws."""
    from scipy.optimize import linear_sum_assignment

    n, k, _ = features.shape
    orders = np.tile(np.arange(k), (n, 1))
    for members in (members for members in classes if len(members) > 1):
        own, order = features[:, members], np.tile(np.arange(len(members)), (n, 1))
        pivot = own[np.square(own - own.mean(1, keepdims=True)).sum((1, 2)).argsort()[n // 2]]
        for _ in range(20):
            # Distances, less a term that is the same for every matching.
            cost = np.square(own).sum(2)[:, None] - 2 * pivot @ own.swapaxes(1, 2)
            previous, order = order, cost.argmin(2)
            for draw in np.flatnonzero((np.sort(order) != np.arange(len(members))).any(1)):
                order[draw] = linear_sum_assignment(cost[draw])[1]
            before, pivot = pivot, np.take_along_axis(own, order[..., None], 1).mean(0)
            if np.array_equal(order, previous) and np.array_equal(pivot, before):
                break
        orders[:, members] = members[order]
    return orders


def permuted(draws: np.ndarray, axes: Sequence[int], orders: np.ndarray) -> np.ndarray:
    """Reorder some axes of each draw. `axes` do not count the leading axis of draws."""
    for axis in axes:
        shape = [len(orders), *(-1 if i == axis else 1 for i in range(draws.ndim - 1))]
        draws = np.take_along_axis(draws, orders.reshape(shape), axis + 1)
    return draws


def state_orders(
    dataset: Dataset,
    models: Sequence[Arrays],
    classes: Sequence[np.ndarray],
    renumber: Callable[[int, np.ndarray], Arrays],
) -> np.ndarray:
    """Match the draws to each other, then put the states in order of their mean observation."""
    features = fingerprints(dataset, models)
    orders = alignment(features, classes)
    aligned = permuted(features, [0], orders)
    central = np.square(aligned - aligned.mean(0)).sum((1, 2)).argsort()[:5]
    level = 0.0
    for draw in central:
        counts = Engine(dataset, renumber(draw, orders[draw])).expected_counts()[1]
        level = level + occupancy(dataset, counts)[1]
    return orders[:, sorted_within(classes, level)]


def align_components(dataset: Dataset, draws: dict[str, np.ndarray]) -> None:
    """A mixture's components switch labels too, within each state."""
    structure = dataset.structure
    axes = {
        v.axes[1]
        for v in structure.learned
        if len(v.axes) > 1 and v.axes[1].name.endswith("component")
    }
    for axis in axes:
        owners = [
            x for name, x in structure.parameters.items() if axis in structure.slots[name].axes
        ]
        if not all(
            isinstance(x, Plain) and not x.shared and x.variable.prior is None for x in owners
        ):
            continue
        variables = [x.variable for x in owners]
        patterns = [
            np.nan_to_num(getattr(v, "concentration", 0) + v.known, nan=-1e300) for v in variables
        ]
        patterns += [v.concentration for v in variables if hasattr(v, "concentration")]
        if any(np.ptp(pattern, axis=1).any() for pattern in patterns):
            continue
        names = [v.name for v in variables if v.size]
        for state in range(structure.k):
            parts = [
                draws[name][:, state].reshape(len(draws[name]), axis.size, -1)
                for name in names[::-1]
            ]
            features = np.concatenate(parts, axis=2)
            features = (features - features.mean((0, 1))) / (features.std((0, 1)) + 1e-300)
            orders = alignment(features, [np.arange(axis.size)])
            # Again, in units of the spread that is left within components.
            spread = permuted(features, [0], orders).std(0).mean(0) + 1e-9
            orders = alignment(features / spread, [np.arange(axis.size)])
            first = next((name for name in names if not name.endswith("weights")), names[0])
            level = (
                permuted(draws[first][:, state], [0], orders)
                .reshape(len(orders), axis.size, -1)[..., 0]
                .mean(0)
            )
            for name in names:
                draws[name][:, state] = permuted(
                    draws[name][:, state], [0], orders[:, level.argsort()]
                )


def relabelled(dataset: Dataset, by_chain: Arrays) -> dict[str, np.ndarray]:
    """Relabel the draws of a structure's own variables, which have the axes (chain, draw, ...)."""
    structure, shape = dataset.structure, next(iter(by_chain.values())).shape[:2]
    flat = {name: np.array(x).reshape(-1, *x.shape[2:]) for name, x in by_chain.items()}
    draws = Draws(flat, structure.known)
    classes = exchangeable(dataset, draws[0])
    if len(classes) < structure.k:
        orders = state_orders(
            dataset, draws, classes, lambda i, order: renumbered(structure, draws[i], order)
        )
        for name, x in flat.items():
            flat[name] = x = permuted(x, state_axes(structure.variables[name]), orders)
            if name == against_first_state(structure):
                flat[name] = x - x[:, :1]
    align_components(dataset, flat)
    for name, x in flat.items():
        if (
            isinstance(structure.variables[name].domain, Angle)
            and structure.variables[name].prior is None
        ):
            # Within half a turn of the circular mean, so that summaries make sense.
            centre = np.angle(np.exp(1j * x).mean(0))
            flat[name] = np.where(
                structure.variables[name].free,
                centre + (x - centre + np.pi) % (2 * np.pi) - np.pi,
                x,
            )
    return {name: x.reshape(*shape, *x.shape[1:]) for name, x in flat.items()}
