"""The order in which interchangeable states are reported."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from bayes_hmm.emissions.sums import totals, weighted_sum
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.engine import Engine
from bayes_hmm.parameters.domains import Angle, Location, Probability
from bayes_hmm.programs import Arrays


def usual_order(
    dataset: Dataset,
    models: Sequence[Arrays],
    classes: Sequence[np.ndarray],
    backend: str | None = None,
) -> np.ndarray:
    """Sort each class of states by mean observation or, if the model ties those, by spread."""
    order = np.arange(dataset.structure.k)
    if len(classes) == len(order):
        return order
    weights = reduce(np.add, (Engine(dataset, x, backend).expected_counts()[1][2] for x in models))
    p = dataset.structure.emission_arrays(models[0], dataset.inputs)
    for members in classes:
        if len(members) > 1:
            level = _level(dataset, p, weights, members)
            order[members] = members[np.argsort(level[members], kind="stable")]
    return order


def _level(dataset: Dataset, p: Arrays, weights: np.ndarray, members: np.ndarray) -> np.ndarray:
    """From the first column in which these states differ."""
    columns = dataset.structure.columns()
    differing = {
        name
        for name, x in p.items()
        if name in dataset.structure.slots and np.ptp(x[:, members], axis=1).any()
    }
    at, family, names = next((x for x in columns if differing & set(x.names.values())), columns[0])
    y = np.asarray(dataset.y if dataset.y.ndim == 1 else dataset.y[:, at], np.float64)
    seen = ~np.isnan(y)
    domains = {name: slot.domain for name, slot in family.slots().items()}
    centres = [x for x in names if x == "mu" or isinstance(domains[x], Location | Angle)]
    # A chance, such as that of a hurdle, moves the mean too.
    chances = {names[x] for x in names if type(domains[x]) is Probability}
    if centres and not chances & differing:
        centre = p[names[centres[0]]][:, members]
        centre = (centre[..., 0] if family.ndim else centre).reshape(len(centre), -1)
        if not np.ptp(centre, axis=1).any():
            error = family.unmixed.located(y) - centre[:, 0]
            y = abs(Angle.wrapped(error) if isinstance(domains[centres[0]], Angle) else error)
    counted = totals(weights) if seen.all() else weighted_sum(seen * 1.0, weights)
    return weighted_sum(np.where(seen, y, 0.0), weights) / np.maximum(counted, 1e-300)
