"""Short calls on a known model, in which Python would take longer than the kernels."""

from functools import cached_property

import numpy as np

from bayes_hmm.core.ops import Form
from bayes_hmm.data import Raw, Sequences
from bayes_hmm.data.sequences import ONE_SEQUENCE
from bayes_hmm.emissions import Categorical
from bayes_hmm.emissions.family import table_of
from bayes_hmm.inference import engine
from bayes_hmm.inference.simulation import Chain, draw_states
from bayes_hmm.parameters.parameter import Inputs
from bayes_hmm.programs import Arrays, Program
from bayes_hmm.structure import OBSERVED, Structure, located

_FORMS = Form(), Form(emission="mk")


class Direct:
    """Runs an `Engine`'s kernels with less bookkeeping, for a model in which nothing varies.

    Its numbers never change, so whatever does not depend on the observations is kept.
    """

    def __init__(self, structure: Structure, values: Arrays) -> None:
        self.structure, self.values = structure, values
        self._zeros = np.zeros(structure.k)
        self._programs: dict[tuple, Program] = {}

    @cached_property
    def _chain(self) -> Chain:
        parameters = self.structure.initial, self.structure.transition
        initial, moves = (self.structure.array(x, self.values, Inputs()) for x in parameters)
        return Chain(initial, moves, None)

    @cached_property
    def _emission(self) -> Arrays:
        return self.structure.emission_arrays(self.values, Inputs())

    def _densities(self, y: np.ndarray) -> np.ndarray:
        fixed, long = self.structure.emission.prepare(y)
        long = {OBSERVED: y, **long}
        key = y.dtype, *long, *[x.shape for x in fixed.values()], *fixed
        if (program := self._programs.get(key)) is None:
            program = self.structure.log_emission_program(self.values, fixed, long)
            self._programs[key] = program
        return program({**self.values, **fixed, **long})[0]

    @cached_property
    def _by_symbol(self) -> np.ndarray:
        return self._densities(table_of(self.structure.emission.labels.count))

    def _read(self, raw: Raw) -> tuple[np.ndarray, np.ndarray | None]:
        """Log densities for each step, or a table of them and each step's row in it."""
        family = self.structure.emission
        if type(family) is not Categorical:
            y, rows = family.encode(raw)
            return self._densities(y), rows
        table, codes = self._by_symbol, family.labels.encode(raw.values)
        return (table, codes) if len(table) < len(codes) else (table.take(codes, 0), None)

    def results(self, data: Sequences, name: str) -> list[np.ndarray] | None:
        """The results that `engine.PASSES` lists, or None to leave the work to an `Engine`."""
        structure, (initial, moves, _), zeros = self.structure, self._chain, self._zeros
        if len(data.raw.values) * structure.k > engine.CACHED:
            return None
        densities, rows = located(self._read, data)
        wanted, semiring = engine.PASSES[name]
        form, tail = (_FORMS[0], ()) if rows is None else (_FORMS[1], (rows,))
        run = engine.forward(structure.k, None, wanted, form, semiring, False, structure.sparse)
        results = run(initial, moves, densities, data.starts, zeros, zeros, *tail)
        return results if -np.inf < results[0].item() < np.inf else None

    def sample(self, n_steps: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        states = draw_states(self._chain, ONE_SEQUENCE, n_steps, rng)
        return self.structure.emission.draw(self._emission, states, rng), states
