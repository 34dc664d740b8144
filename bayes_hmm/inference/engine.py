"""Run the compiled scan over a data set, in pieces that bound its memory, on several threads."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from bayes_hmm.arguments import check_count
from bayes_hmm.core.compiler import KernelOp
from bayes_hmm.core.messages import DEEPEST
from bayes_hmm.core.ops import GRADIENT, Form, Forward, WalkBack
from bayes_hmm.core.precision import jax_in_float64
from bayes_hmm.core.scan import ONE_LOOP_STATES
from bayes_hmm.inference.dataset import Dataset, Piece
from bayes_hmm.parallel import ordered_map, stop_if_abandoned
from bayes_hmm.parameters.parameter import Inputs
from bayes_hmm.programs import Arrays

# Sizes of pieces, in steps times states.
CACHED = 1 << 18  # Working arrays stay in the processor's cache.
TWO_WAY = 1 << 23  # Beyond this, saving memory is worth a second forward pass.
SPARSE = 1 << 25  # Cutting a chain with zeros costs a pass in logs, so is put off longer.
TABLE_USES = 8  # Each piece reworks the lookup tables, so it is this many times their size.
_VALUE = GRADIENT[:1]
# For each result: what to compute, led by a number that is -inf for impossible data, and how.
PASSES = {
    "log_likelihood": (_VALUE, "scaled"),
    "path": (("log_likelihood", "path"), "max"),
    **{
        name: (("possibility", name), "scaled")
        for name in ("filtered", "log_filtered", "scores", "smoothed", "held_out", "increments")
    },
}
BACKENDS = (None, "numba", "jax")

type Results = dict[str, np.ndarray]


class ImpossibleData(ValueError):
    """No path of states could have produced the observations."""


class _TooDeep(Exception):
    """An outlier has swamped the messages between the pieces of a sequence."""


def runner(op: KernelOp, k: int, backend: str | None) -> Callable[..., list[np.ndarray]]:
    if backend == "jax":
        with jax_in_float64():
            from bayes_hmm.core import jax

        return partial(jax.run, op)
    return op.kernel(k).call


def call(op: KernelOp, arrays: list, backend: str | None) -> list[np.ndarray]:
    return runner(op, arrays[1].shape[-1], backend)(*arrays)


@cache
def forward(
    k: int, backend: str | None, wanted: tuple, form: Form, semiring: str, cut: bool, sparse: bool
) -> Callable[..., list[np.ndarray]]:
    shares_a_loop = backend != "jax" and k <= ONE_LOOP_STATES
    return runner(Forward(wanted, form, semiring, cut, sparse and shares_a_loop), k, backend)


@cache
def _zeros(k: int) -> np.ndarray:
    return np.zeros(k)


class Engine:
    """One model's numbers on one data set."""

    def __init__(self, dataset: Dataset, values: Arrays, backend: str | None = None) -> None:
        if backend not in BACKENDS:
            raise ValueError(f"backend is {backend!r}, but must be 'numba' or 'jax'")
        self.dataset, self.values, self.backend = dataset, values, backend
        self.structure = structure = dataset.structure
        inputs, moves_by_step = dataset.inputs, dataset.form.transition == "tkk"
        self._width = structure.k**2 if moves_by_step else structure.k  # Of one step.
        self._fits_one_piece = dataset.n_steps * self._width <= CACHED
        # What does not vary with the piece is computed once.
        self._initial = structure.array(structure.initial, values, inputs)
        self._moves = self._table = None
        if not moves_by_step:
            self._moves = structure.array(structure.transition, values, inputs)
        if dataset.rows is not None:
            self._table = structure.log_emission_array(values, inputs.fixed, inputs.tables)

    def _matrices(self, inputs: Inputs) -> np.ndarray:
        if self._moves is not None:
            return self._moves
        return self.structure.array(self.structure.transition, self.values, inputs)

    def _kernel(self, wanted: tuple[str, ...], semiring: str, cut: bool) -> Callable:
        stop_if_abandoned()  # Every pass comes through here.
        structure, form = self.structure, self.dataset.form
        return forward(structure.k, self.backend, wanted, form, semiring, cut, structure.sparse)

    def _whole(self, wanted: tuple[str, ...], semiring: str = "scaled") -> list[np.ndarray]:
        """One pass over all the steps: the usual case, in which Python's share must stay small."""
        dataset = self.dataset
        rows = [x for x in (dataset.transition_rows, dataset.rows) if x is not None]
        zeros, run = _zeros(self.structure.k), self._kernel(wanted, semiring, False)
        moves, emission = self._matrices(dataset.inputs), self._densities(dataset.inputs)
        return run(self._initial, moves, emission, dataset.data.starts, zeros, zeros, *rows)

    def _densities(self, inputs: Inputs) -> np.ndarray:
        if self._table is not None:
            return self._table
        return self.structure.log_emission_array(self.values, inputs.fixed, inputs.long())

    def arrays(self, piece: Piece, before: Any = None, after: Any = None) -> list:
        """The inputs of the core's ops for one piece."""
        dataset, k = self.dataset, self.structure.k
        inputs = dataset.inputs_of(piece)
        steps = slice(piece.start, piece.stop + (not piece.closes))
        initial = self._initial if self._initial.ndim == 1 else self._initial[piece.sequences]
        rows = [x[steps] for x in (dataset.transition_rows, dataset.rows) if x is not None]
        emission = self._densities(inputs)
        if not piece.closes and self._table is None:
            emission[-1] = 0.0
        elif not piece.closes:
            rows[-1] = rows[-1].astype(np.uint32)
            rows[-1][-1] = len(emission) - 1  # The table's row for a gap.
        return [
            initial if piece.opens else np.ones_like(initial),
            self._matrices(inputs),
            emission,
            piece.starts,
            _zeros(k) if before is None else before,
            _zeros(k) if after is None else after,
            *rows,
        ]

    def _runs(self, two_way: bool) -> list[list[Piece]]:
        width = self._width
        tables = sum(x.size for x in (self._moves, self._table) if x is not None)
        batch = max(TWO_WAY if self.backend == "jax" else CACHED, TABLE_USES * tables) // width + 1
        if self.dataset.n_steps <= batch:
            return self.dataset.runs(batch, batch, batch)
        if self._moves is not None and self._moves.ndim == 2 and self._moves.min() < 1e-60:
            return self.dataset.runs(batch, SPARSE // width, batch)
        return self.dataset.runs(batch, max(batch, two_way * TWO_WAY // width), batch)

    def _pass(self, wanted: tuple[str, ...], semiring: str, arrays: list, cut: bool) -> Results:
        return dict(zip(wanted, self._kernel(wanted, semiring, cut)(*arrays), strict=True))

    def _forwards(
        self, run: list[Piece], wanted: tuple[str, ...], semiring: str, *, delicate: bool = True
    ) -> Iterator[tuple]:
        """Yield each piece, the message that leads into it and its results.

        A log-likelihood is not `delicate`: it is as large as any weight that could swamp another.
        """
        before, cut = None, len(run) > 1
        for piece in run:
            names = (*wanted, "forward_message", "depth") if cut else wanted
            results = self._pass(names, semiring, self.arrays(piece, before), cut)
            if cut and delicate and results["depth"] <= DEEPEST:
                raise _TooDeep
            yield piece, before, results
            if cut:
                before = results["forward_message"]
                if semiring == "max" and before.max() > -np.inf:
                    before = before - before.max()  # The shared step has already counted this.

    def _backwards(
        self, run: list[Piece], wanted: tuple[str, ...], semiring: str
    ) -> Iterator[tuple]:
        """Save a checkpoint for each piece, then redo the pieces from the last to the first."""
        if len(run) == 1:
            yield from self._forwards(run, wanted, semiring)
            return
        checkpoints = [
            (piece, before) for piece, before, _ in self._forwards(run, _VALUE, semiring)
        ]
        after = None
        for piece, before in reversed(checkpoints):
            arrays = self.arrays(piece, before, after)
            if semiring == "max":
                results = self._pass(wanted, semiring, arrays, True)
                after = np.where(np.arange(self.structure.k) == results["path"][0], 0.0, -np.inf)
            else:
                results = self._pass((*wanted, "backward_message"), semiring, arrays, True)
                emission, rows = arrays[2], arrays[-1]
                after = (
                    results["backward_message"] + emission[0 if self._table is None else rows[0]]
                )
                after -= after.max() if after.max() > -np.inf else 0.0
            yield piece, before, results

    def _visit(
        self,
        wanted: tuple[str, ...],
        take: Callable[[Piece, Results], Any],
        semiring: str = "scaled",
    ) -> tuple[float, list]:
        """Hand each piece's results to `take`; return the sums of the first and of the replies."""
        two_way = bool({"smoothed", "held_out", "grad_emission", "path"}.intersection(wanted))
        forwards = partial(self._forwards, delicate=wanted != _VALUE)
        walk: Callable = self._backwards if two_way else forwards

        def sums_over(run: list[Piece]) -> list:
            total: list = []
            for piece, _, results in walk(run, wanted, semiring):
                total = _added(total, [results[wanted[0]], *(take(piece, results) or ())])
            return total

        def work(run: list[Piece]) -> list:
            # Not recursive: a closure that holds itself would keep the results until a collection.
            try:
                return sums_over(run)
            except _TooDeep:
                return sums_over([run[0]._replace(stop=run[-1].stop, closes=True)])

        total: list = []
        for sums in ordered_map(work, self._runs(two_way)):
            total = _added(total, sums)
        return _checked(total[0]), total[1:]

    def log_likelihood(self) -> float:
        if self._fits_one_piece:
            return _checked(self._whole(_VALUE)[0])
        return self._visit(_VALUE, lambda piece, results: None)[0]

    def rows(self, name: str, *, possible: bool = True) -> tuple[float, np.ndarray]:
        """A result with a row for each step, after the log probability if it is the path."""
        wanted, semiring = PASSES[name]
        if self._fits_one_piece:
            value, found = self._whole(wanted, semiring)
            total = _checked(value)
        else:
            found = self._empty_rows(name)

            def take(piece: Piece, results: Results) -> None:
                nonlocal found
                if piece.stop - piece.start == len(found):
                    found = results[name]
                else:
                    found[piece.start : piece.stop] = results[name][: piece.stop - piece.start]

            total, _ = self._visit(wanted, take, semiring)
        if possible and total == -np.inf:
            raise self.impossible()
        return total, found

    def _empty_rows(self, name: str) -> np.ndarray:
        n_steps, k = self.dataset.n_steps, self.structure.k
        if name == "path":  # A very long path is kept in the fewest bytes.
            return np.empty(n_steps, np.min_scalar_type(-k) if n_steps > SPARSE else np.int64)
        return np.empty(n_steps if name == "increments" else (n_steps, k))

    def per_sequence(self) -> np.ndarray:
        return np.add.reduceat(self.rows("increments", possible=False)[1], self.dataset.data.starts)

    def impossible(self) -> ImpossibleData:
        step = int(np.isneginf(self.rows("increments", possible=False)[1]).argmax())
        labelled = "" if self.dataset.data.known_states is None else " and known states"
        times, at_once = self.dataset.data.times, ""
        if (
            times is not None
            and step not in self.dataset.data.starts
            and times[step] == times[step - 1]
        ):
            at_once = ". It has the same time as the step before, so the state cannot have changed"
        return ImpossibleData(
            f"The observations{labelled} are impossible under this model: no state can "
            f"produce {self.dataset.data.locate(step)} after the steps before it{at_once}"
        )

    def expected_counts(self) -> tuple[float, list[np.ndarray]]:
        """The E-step: the gradient with respect to the logs of the three tensors."""
        if self._fits_one_piece:
            value, first, moves, emission = self._whole(GRADIENT)
            total = _checked(value)
        else:
            total, (first, moves, emission) = self._gradient_in_pieces()
        if self._table is not None:
            emission[-1] = 0.0  # Gaps, and the steps that pieces share, inform no emission.
        return total, [first * self._initial, moves * self._matrices(self.dataset.inputs), emission]

    def _gradient_in_pieces(self) -> tuple[float, list[np.ndarray]]:
        dataset, k, form = self.dataset, self.structure.k, self.dataset.form
        # Counts with a row for each sequence or step are put in place; the others are summed.
        shapes: dict[str, tuple] = {}
        if form.initial == "nk":
            shapes["grad_initial"] = self._initial.shape
        if form.transition == "tkk":
            shapes["grad_transition"] = (dataset.n_steps, k, k)
        if form.emission == "tk":
            shapes["grad_emission"] = (dataset.n_steps, k)
        placed = {name: np.zeros(shape) for name, shape in shapes.items()}

        def take(piece: Piece, results: Results) -> list:
            if not piece.opens:
                results["grad_initial"] = np.zeros_like(results["grad_initial"])
            length = piece.stop - piece.start
            for name in shapes:
                counts = results[name]
                if length == dataset.n_steps:
                    placed[name] = counts
                elif name == "grad_initial":
                    placed[name][piece.sequences] += counts
                elif name == "grad_transition":  # Includes the move into the next piece.
                    placed[name][piece.start : piece.start + len(counts)] += counts
                else:
                    placed[name][piece.start : piece.stop] = counts[:length]
            return [0.0 if name in shapes else results[name] for name in GRADIENT[1:]]

        total, sums = self._visit(GRADIENT, take)
        return total, [placed.get(name, x) for name, x in zip(GRADIENT[1:], sums, strict=True)]

    def sample_paths(self, draws: int, rng: np.random.Generator) -> np.ndarray:
        """``(draws, steps)``, by walking back along the filter with Gumbel noise."""
        check_count("draws", draws)
        scores, starts = self.rows("scores")[1], self.dataset.data.starts
        moves, zeros = self._matrices(self.dataset.inputs), _zeros(self.structure.k)
        rows = [] if self.dataset.transition_rows is None else [self.dataset.transition_rows]
        op = WalkBack(Form("k", self.dataset.form.transition))
        paths = np.empty((draws, len(scores)), np.int64)
        for path in paths:
            arrays = [zeros, moves, scores + gumbel(rng, scores.shape), starts, zeros, zeros, *rows]
            path[:] = call(op, arrays, self.backend)[0]
        return paths


def gumbel(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Several times faster than ``rng.gumbel``, which takes two scalar logs."""
    noise = rng.standard_exponential(shape)
    np.maximum(noise, 1e-300, out=noise)
    return np.negative(np.log(noise, out=noise), out=noise)


def _checked(log_likelihood: np.ndarray) -> float:
    if not (value := float(log_likelihood)) < np.inf:  # NaN or inf.
        raise FloatingPointError("The density is not finite for these parameters and observations")
    return value


def _added(total: list, more: list) -> list:
    return [a + b for a, b in zip(total, more, strict=True)] if total else more
