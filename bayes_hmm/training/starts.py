"""Varied first guesses. Each labels the steps in some way and fits the model to those labels."""

from functools import cached_property

import numpy as np

from bayes_hmm.emissions.clusters import nearest_centre, standardised
from bayes_hmm.structure import ALLOWED
from bayes_hmm.training.run import Run
from bayes_hmm.training.steps import Trainer, Values

KINDS = (
    "quantiles",
    "stretches",
    "clusters",
    "local averages",
    "random stretches",
    "local averages",
    "clusters",
    "random",
)
_MOST_STEPS, _MOST_CELLS, _WINDOWS = 100_000, 4_000_000, 20


class Starts:
    """Makes starting values from the data, or from evenly spread windows of long data."""

    def __init__(self, trainer: Trainer, rng: np.random.Generator) -> None:
        dataset, self.emitting = trainer.dataset, ~trainer.structure.terminal
        self.k = int(self.emitting.sum())  # Labels run over the states that emit.
        most = max(min(_MOST_STEPS, _MOST_CELLS // self.k), 50 * self.k)
        if dataset.n_steps > 2 * most:
            size = most // _WINDOWS
            firsts = np.linspace(0, dataset.n_steps - size, _WINDOWS).astype(np.int64)
            steps = (firsts[:, None] + np.arange(size)).ravel()
            begins = np.isin(steps, dataset.data.starts) | (np.arange(len(steps)) % size == 0)
            dataset = dataset.take(steps, np.flatnonzero(begins))
            trainer = Trainer(dataset, trainer.backend, held=trainer.held)
        self.trainer, self.dataset = trainer, dataset
        y = np.asarray(dataset.per_step(), np.float64)
        self.points = standardised(trainer.structure.emission.features(y, rng))
        # With moves only onwards, each state is one stretch of time, and their order is fixed.
        moves = trainer.structure.transition.variables
        self.one_way = (
            bool(moves) and moves[0].known.ndim == 2 and not np.tril(moves[0].known, -1).any()
        )
        if trainer.structure.varies:
            self._fit_pooled(y, rng)

    def _fit_pooled(self, y: np.ndarray, rng: np.random.Generator) -> None:
        """With a regression, regimes show in the residuals of one fit to all the data."""
        structure, k = self.trainer.structure, len(self.emitting)
        even = np.tile(self.emitting / self.k, (len(y), 1))
        pooled = self.values(even, np.full((k, k), 1 / k), rng)
        try:
            mean = structure.emission.mean(structure.emission_arrays(pooled, self.dataset.inputs))
        except NotImplementedError:
            return
        mean = mean[:, self.emitting.argmax()]
        if mean.shape == y.shape and not np.isnan(mean).all():
            residuals = standardised((y - mean).reshape(len(y), -1))
            self.points = np.column_stack([residuals, self.points])

    @cached_property
    def _position(self) -> np.ndarray:
        """How far each step is through its sequence, from 0 to 1."""
        data = self.dataset.data
        within = np.arange(data.n_steps) - np.repeat(data.starts, data.lengths)
        return within / np.repeat(data.lengths, data.lengths)

    def _columns(self, rng: np.random.Generator, points: np.ndarray | None = None) -> np.ndarray:
        """The features or their sizes, which show changes of spread; sometimes only a few."""
        points = self.points if points is None else points
        if rng.random() < 0.3:
            points = standardised(np.column_stack([points, np.sqrt(abs(points))]))
        if points.shape[1] > 1 and rng.random() < 0.4:
            points = points[:, rng.permutation(points.shape[1])[: max(1, points.shape[1] // 2)]]
        return points

    def _local_averages(self, rng: np.random.Generator) -> np.ndarray:
        from scipy.ndimage import uniform_filter1d

        longest = max(3.0, len(self.points) / (3 * self.k))
        window = round(np.exp(rng.uniform(np.log(2), np.log(longest))))
        return standardised(uniform_filter1d(self._columns(rng), window, axis=0))

    def _labels(self, kind: str, rng: np.random.Generator) -> np.ndarray:
        n, k = len(self.points), self.k
        if kind == "quantiles":
            cuts = np.quantile(
                self.points[:, 0], np.sort(rng.dirichlet(np.full(k, 8.0)).cumsum()[:-1])
            )
            return cuts.searchsorted(self.points[:, 0] + 1e-7 * rng.normal(size=n))
        if kind == "random stretches" and self.one_way:
            return rng.dirichlet(np.full(k, 0.7)).cumsum()[:-1].searchsorted(self._position)
        if kind == "stretches":
            return rng.dirichlet(np.full(k, 8.0)).cumsum()[:-1].searchsorted(self._position)
        if kind == "random stretches":
            count = round(np.exp(rng.uniform(np.log(k + 1), np.log(max(k + 1, n / 4)))))
            owners = rng.permutation(np.arange(count) % k)
            return owners[np.sort(rng.random(count - 1)).searchsorted(np.arange(n) / n)]
        if kind == "random":
            return rng.integers(k, size=n)
        points = self._columns(rng) if kind == "clusters" else self._local_averages(rng)
        labels = nearest_centre(points, k, rng)
        # Constraints may tell the states apart, by time or by value, so try both orders.
        by = (self._position, self.points[:, 0], rng.random(k)[labels])[rng.integers(3)]
        means = np.bincount(labels, by, k) / np.maximum(np.bincount(labels, minlength=k), 1)
        return means.argsort().argsort()[labels]

    def make(self, number: int, rng: np.random.Generator) -> Run:
        kind = KINDS[number % len(KINDS)]
        return Run(self._from_labels(self._labels(kind, rng), rng), kind)

    def rearranged(self, values: Values, rng: np.random.Generator) -> Run:
        """From a good fit, dissolve one state and split another: a move that EM cannot make."""
        smoothed = self.trainer.engine(values).rows("smoothed")[1][:, self.emitting]
        sizes = smoothed.sum(0) + 1
        gone = rng.choice(self.k, p=(1 / sizes) / (1 / sizes).sum() / 2 + 0.5 / self.k)
        labels = smoothed.argmax(1)
        if self.one_way:
            return Run(
                self._from_labels(self._recut(labels, gone, rng), rng, 0.05), "split and merge"
            )
        centres = (smoothed.T @ self.points) / sizes[:, None]
        distance = np.square(centres - centres[gone]).sum(1)
        distance[gone] = np.inf
        labels[labels == gone] = distance.argmin()
        scatter = (
            np.bincount(labels, np.square(self.points - centres[labels]).sum(1), self.k) + 1e-9
        )
        members = np.flatnonzero(labels == rng.choice(self.k, p=scatter / scatter.sum()))
        if len(members) > 1:
            ways = (self._columns, self._local_averages, lambda _: self._position[:, None])
            points = ways[rng.integers(3)](rng)
            labels[members[nearest_centre(points[members], 2, rng) == 0]] = gone
        return Run(self._from_labels(labels, rng, softest=0.05), "split and merge")

    def _recut(self, labels: np.ndarray, gone: int, rng: np.random.Generator) -> np.ndarray:
        """Join a stretch to its neighbour, and cut another in two."""
        labels = labels - (labels >= max(gone, 1))
        split = rng.choice(np.unique(labels))
        cut = rng.choice(self._position[labels == split])
        return labels + ((labels > split) | ((labels == split) & (self._position >= cut)))

    def _from_labels(
        self, labels: np.ndarray, rng: np.random.Generator, softest: float = 0.3
    ) -> Values:
        k, allowed = self.trainer.structure.k, self.dataset.inputs.steps.get(ALLOWED)
        terminal = self.trainer.structure.terminal
        labels = np.flatnonzero(~terminal)[labels]
        if allowed is not None and (given := allowed.sum(1) == 1).any():
            from scipy.optimize import linear_sum_assignment

            agreement = np.eye(k)[labels[given]].T @ allowed[given]
            agreement[terminal[:, None] != terminal] = -np.inf
            labels = linear_sum_assignment(agreement, maximize=True)[1][labels]
            labels[given] = allowed[given].argmax(1)
        softness = np.exp(rng.uniform(np.log(1e-3), np.log(softest)))
        weights = np.full((len(labels), k), softness / k)
        weights[np.arange(len(labels)), labels] += 1 - softness
        weights[:, terminal] = 0.0
        moves = np.bincount(labels[:-1] * k + labels[1:], minlength=k * k).reshape(k, k) + 1 / k
        moves /= moves.sum(1, keepdims=True)
        stay = rng.choice([0.0, 0.0, 0.8])
        return self.values(weights, stay * np.eye(k) + (1 - stay) * moves, rng)

    def values(self, weights: np.ndarray, moves: np.ndarray, rng: np.random.Generator) -> Values:
        dataset, k = self.dataset, len(self.emitting)
        if dataset.rows is not None:
            rows = dataset.rows.astype(np.intp)
            weights = np.column_stack([np.bincount(rows, w, len(dataset.y)) for w in weights.T])
        values = self.trainer.from_weights(np.full(k, 1 / k), moves, weights, rng)
        if not self.trainer.structure.varies:
            return values
        # Slopes have no rough estimate, so fit the emissions to the weights.
        structure = self.trainer.structure
        first = np.zeros((len(dataset.data.starts), k) if structure.initial.varies else k)
        later = np.zeros((dataset.n_matrices, k, k) if structure.transition.varies else (k, k))
        return self.trainer.maximise(values, [first, later, weights], 25, quick=True)
