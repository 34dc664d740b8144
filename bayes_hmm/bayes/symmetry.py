"""Find by trial which states of a hand-written model are interchangeable."""

import itertools
from collections.abc import Iterator

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Ordered
from pymc.logprob.basic import conditional_logp
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable

from bayes_hmm.bayes.draws import Draws
from bayes_hmm.bayes.evaluator import Evaluator
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.scores import log_emissions
from bayes_hmm.programs import Arrays
from bayes_hmm.training.symmetry import classes_of, reordered

_MOST_GUESSES = 4096
_STATE_AXES = {"rest": [], "initial": [-1], "transition": [-1, -2], "log_emission": [-1]}

type Axes = dict[str, list[int]]  # The axes of each free variable that run over states.


def swapped(draw: Arrays, axes: Axes, order: np.ndarray) -> dict[str, np.ndarray]:
    return {name: reordered(x, axes[name], order) for name, x in draw.items()}


def find_symmetry(
    model: pm.Model, rv: TensorVariable, dataset: Dataset, draws: Draws, derive: Evaluator
) -> tuple[Axes, list[np.ndarray]]:
    """Return the axes that run over states, and the classes of interchangeable states.

    Swapping two states along those axes must swap them in the three tensors of the HMM `rv`, and
    leave the rest of the model's density unchanged. `draws` are of the free variables.
    """
    k = dataset.structure.k
    if k == 1 or _has_ordering(model):
        return {}, classes_of(k, lambda order: False)
    rest = _other_densities(model, rv, draws[0])

    def described(draw: Arrays) -> dict[str, np.ndarray]:
        values = derive(draw)
        return values | rest(draw) | {"log_emission": log_emissions(dataset, values)}

    probes = [(draw, described(draw)) for draw in draws.thinned(3)]

    def holds(axes: Axes, order: np.ndarray) -> bool:
        for draw, before in probes:
            after = described(swapped(draw, axes, order))
            for name, own_axes in _STATE_AXES.items():
                expected = reordered(before[name], own_axes, order)
                if not np.allclose(after[name], expected, rtol=1e-9, atol=1e-12):
                    return False
        return True

    found: Axes = {}

    def unchanged(order: np.ndarray) -> bool:
        """The first swap that holds settles the axes."""
        for axes in [found] if found else _guesses(draws[0], k):
            if holds(axes, order):
                found.update(axes)
                return True
        return False

    classes = classes_of(k, unchanged)
    return found, classes


def _has_ordering(model: pm.Model) -> bool:
    """An ordered transform restricts the posterior without showing in the density."""
    chains = (getattr(x, "transform_list", [x]) for x in model.rvs_to_transforms.values())
    return any(isinstance(transform, Ordered) for chain in chains for transform in chain)


def _other_densities(model: pm.Model, rv: TensorVariable, example: Arrays) -> Evaluator:
    """The sum of the priors, the potentials and the likelihoods other than that of `rv`."""
    values = {x: x.type(name=x.name) for x in model.free_RVs}
    observed = {x: model.rvs_to_values[x] for x in model.observed_RVs if x is not rv}
    terms = list(conditional_logp(values | observed, warn_rvs=False).values())
    if model.potentials:
        terms += graph_replace(model.potentials, values, strict=False)
    total = pt.add(0.0, *(x.sum() for x in terms))
    return Evaluator({"rest": total}, {x.name: x for x in values.values()}, example)


def _guesses(draw: Arrays, k: int) -> Iterator[Axes]:
    """Any axis of length K may run over states; more such axes are tried first."""
    choices = []
    for x in draw.values():
        sized = [axis for axis, size in enumerate(x.shape) if size == k]
        counts = range(len(sized), -1, -1)
        choices.append([list(c) for n in counts for c in itertools.combinations(sized, n)])
    for axes in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
        yield dict(zip(draw, axes, strict=True))
