"""Undo label switching, by matching what each state emits and how long it lasts across draws."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import softmax

from bayes_hmm.bayes.draws import Draws
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.parameters.domains import Angle, Axis
from bayes_hmm.parameters.parameter import Plain
from bayes_hmm.parameters.simplex import Simplex
from bayes_hmm.programs import Arrays
from bayes_hmm.renumbering import renumbered, state_axes
from bayes_hmm.structure import ALLOWED, OBSERVED, Structure
from bayes_hmm.training.order import usual_order
from bayes_hmm.training.symmetry import against_first_state, exchangeable

_PROBES = 48
_STAY_WEIGHT = 0.3  # Stickiness decides only between states that emit alike.


def _probes(dataset: Dataset) -> np.ndarray:
    """Rows of ``dataset.y`` at evenly spaced quantiles of the observations."""
    assert dataset.y is not None
    seen = np.flatnonzero(dataset.observed_steps())
    seen = seen[:: 1 + len(seen) // 100_000]
    if not len(seen):
        return np.zeros(1, int)
    rows = seen if dataset.rows is None else dataset.rows[seen]
    first_column = dataset.y.reshape(len(dataset.y), -1)[rows, 0]
    rows = rows[np.argsort(first_column, kind="stable")]
    return rows[np.linspace(0, len(rows) - 1, _PROBES).astype(int)]


def fingerprints(dataset: Dataset, models: Sequence[Arrays]) -> np.ndarray:
    """``(draws, K, features)``: each state's share of some observations, and its stickiness."""
    structure, inputs = dataset.structure, dataset.inputs
    by_row = inputs.steps if dataset.rows is None else inputs.tables
    long = {name: x for name, x in by_row.items() if name != ALLOWED}
    kept = _probes(dataset)
    if not dataset.whole:  # Otherwise the parameters have a row for every step.
        long = {name: x[kept] for name, x in long.items() if len(x) == len(long[OBSERVED])}
        kept = np.arange(len(kept))
    models = list(models)
    evaluate = structure.log_emission_program(models[0], inputs.fixed, long)
    arrays = {**inputs.fixed, **long}
    density = np.array([evaluate({**arrays, **values})[0][kept] for values in models])
    shares = softmax(np.maximum(density, -1e300), axis=2)
    features = np.sqrt(shares / len(kept)).swapaxes(1, 2)
    if isinstance(structure.transition, Plain):
        stay = np.array([structure.transition.array(values).diagonal() for values in models])
        features = np.concatenate([features, _STAY_WEIGHT * stay[..., None]], axis=2)
    return features


def alignment(features: np.ndarray, classes: Sequence[np.ndarray]) -> np.ndarray:
    """For each draw, the order of its states that best matches the other draws."""
    from scipy.optimize import linear_sum_assignment

    n, k, _ = features.shape
    orders = np.tile(np.arange(k), (n, 1))
    for members in (members for members in classes if len(members) > 1):
        own, order = features[:, members], np.tile(np.arange(len(members)), (n, 1))
        # Start from a draw whose states are as distinct as is usual.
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
    typical = [renumber(draw, orders[draw]) for draw in central]
    return orders[:, usual_order(dataset, typical, classes)]


def _component_variables(structure: Structure, axis: Axis) -> list[str]:
    """The learned variables of a mixture; none, if anything tells its components apart."""
    names = []
    for name, parameter in structure.parameters.items():
        if axis not in structure.slots[name].axes:
            continue
        if not isinstance(parameter, Plain) or parameter.shared:
            return []
        variable = parameter.variable
        patterns = [np.nan_to_num(variable.known, nan=-1e300)]
        if isinstance(variable, Simplex):
            patterns.append(variable.concentration)
        if variable.prior is not None or any(np.ptp(x, axis=1).any() for x in patterns):
            return []
        if variable.size:
            names.append(name)
    return sorted(names, key=lambda name: name.endswith("weights"))


def component_orders(parts: list[np.ndarray]) -> np.ndarray:
    """Match ``(draws, components, ...)`` across draws, and sort by the first part's first entry."""
    features = np.concatenate([x.reshape(*x.shape[:2], -1) for x in parts], axis=2)
    features = (features - features.mean((0, 1))) / (features.std((0, 1)) + 1e-300)
    everyone = [np.arange(features.shape[1])]
    orders = alignment(features, everyone)
    # Again, in units of the spread that is left within components.
    spread = permuted(features, [0], orders).std(0).mean(0) + 1e-9
    orders = alignment(features / spread, everyone)
    return orders[:, permuted(features[..., 0], [0], orders).mean(0).argsort()]


def _align_components(structure: Structure, draws: dict[str, np.ndarray]) -> None:
    """A mixture's components switch labels too, within each state."""
    axes = {x for slot in structure.slots.values() for x in slot.axes[:1]}
    for axis in axes:
        names = _component_variables(structure, axis) if axis.name.endswith("component") else []
        for state in range(structure.k if names else 0):
            orders = component_orders([draws[name][:, state] for name in names])
            for name in names:
                draws[name][:, state] = permuted(draws[name][:, state], [0], orders)


def _unwrapped(angles: np.ndarray) -> np.ndarray:
    """Within half a turn of the circular mean, so that summaries make sense."""
    centre = np.angle(np.exp(1j * angles).mean(0))
    return centre + Angle.wrapped(angles - centre)


def relabelled(dataset: Dataset, stored: Arrays) -> dict[str, np.ndarray]:
    """Relabel the draws of a structure's own variables, which have the axes (draw, ...)."""
    structure, flat = dataset.structure, {name: x.copy() for name, x in stored.items()}
    draws = Draws(stored, structure.known)
    classes = exchangeable(dataset, draws[0])
    if len(classes) < structure.k:
        orders = state_orders(
            dataset, draws, classes, lambda i, order: renumbered(structure, draws[i], order)
        )
        for name, x in flat.items():
            x = permuted(x, state_axes(structure.variables[name]), orders)
            flat[name] = x - x[:, :1] if name == against_first_state(structure) else x
    _align_components(structure, flat)
    for name, x in flat.items():
        variable = structure.variables[name]
        if isinstance(variable.domain, Angle) and variable.prior is None:
            flat[name] = np.where(variable.free, _unwrapped(x), x)
    return flat
