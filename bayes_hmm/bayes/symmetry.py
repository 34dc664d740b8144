"""Find by trial which states of a hand-written model are interchangeable."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Ordered
from pymc.logprob.basic import conditional_logp
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable

from bayes_hmm.bayes.draws import Draws
from bayes_hmm.bayes.evaluator import Evaluator, given_observations, untagged
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.scores import log_emissions
from bayes_hmm.programs import Arrays
from bayes_hmm.renumbering import reordered
from bayes_hmm.training.symmetry import classes_of

_MOST_GUESSES = 4096
_STATE_AXES = {"rest": [], "initial": [-1], "transition": [-1, -2], "log_emission": [-1]}

type Axes = dict[str, list[int]]  # The axes of each free variable that run over states.


def swapped(draw: Arrays, axes: Axes, order: np.ndarray) -> dict[str, np.ndarray]:
    return {name: reordered(x, axes[name], order) for name, x in draw.items()}


class Trial:
    """Tests whether a change to a few draws of the free variables only reorders the states.

    It must reorder them in the three tensors of the HMM `rv`, and leave the rest of the model's
    density unchanged.
    """

    def __init__(
        self, model: pm.Model, rv: TensorVariable, dataset: Dataset, derive: Evaluator, draws: Draws
    ) -> None:
        self._rest = _other_densities(model, rv, draws[0])
        self._dataset, self._derive, self.draws = dataset, derive, draws
        self._before = [self._described(draw) for draw in draws]

    def _described(self, draw: Arrays) -> dict[str, np.ndarray]:
        values = self._derive(draw)
        return values | self._rest(draw) | {"log_emission": log_emissions(self._dataset, values)}

    def holds(self, changed: Iterable[Arrays], order: np.ndarray) -> bool:
        for draw, before in zip(changed, self._before, strict=True):
            after = self._described(draw)
            for name, own_axes in _STATE_AXES.items():
                expected = reordered(before[name], own_axes, order)
                if not np.allclose(after[name], expected, rtol=1e-9, atol=1e-12):
                    return False
        return True


def find_symmetry(trial: Trial, k: int) -> tuple[Axes, list[np.ndarray]]:
    """Return the axes that run over states, and the classes of interchangeable states."""
    found: Axes = {}

    def unchanged(order: np.ndarray) -> bool:
        """The first swap that holds settles the axes."""
        for axes in [found] if found else _guesses(trial.draws[0], k):
            if trial.holds((swapped(draw, axes, order) for draw in trial.draws), order):
                found.update(axes)
                return True
        return False

    classes = classes_of(k, unchanged)
    return found, classes


def has_ordering(model: pm.Model) -> bool:
    """An ordered transform restricts the posterior without showing in the density."""
    chains = (getattr(x, "transform_list", [x]) for x in model.rvs_to_transforms.values())
    return any(isinstance(transform, Ordered) for chain in chains for transform in chain)


def _other_densities(model: pm.Model, rv: TensorVariable, example: Arrays) -> Evaluator:
    """The sum of the priors, the potentials and the likelihoods other than that of `rv`."""
    values = {x: x.type(name=x.name) for x in model.free_RVs}
    observed = {x: model.rvs_to_values[x] for x in model.observed_RVs}
    # The chain's own density is left out, but its observations may be read by the others.
    densities = conditional_logp(values | observed, warn_rvs=False)
    terms = [x for value, x in densities.items() if value is not observed[rv]]
    if model.potentials:
        terms += graph_replace(given_observations(model, model.potentials), values, strict=False)
    total = pt.add(0.0, *(untagged(x).sum() for x in terms))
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
