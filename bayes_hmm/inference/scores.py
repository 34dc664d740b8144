"""Scores of single steps and of given paths."""

import numpy as np
import pytensor.tensor as pt

from bayes_hmm import programs
from bayes_hmm.core.semirings import SEMIRINGS
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.engine import Engine
from bayes_hmm.inference.simulation import chain_of
from bayes_hmm.programs import Arrays


def log_emissions(dataset: Dataset, values: Arrays) -> np.ndarray:
    """``(steps, K)``."""
    inputs = dataset.inputs
    table = dataset.structure.log_emission_array(values, inputs.fixed, inputs.long())
    return table if dataset.rows is None else table[dataset.rows]


def path_terms(dataset: Dataset, values: Arrays, path: np.ndarray) -> np.ndarray:
    """Each step's share of ``log P(path)``, or of ``log P(path, y)`` if there are observations."""
    chain, starts = chain_of(dataset, values), dataset.data.starts
    pairs = np.roll(path, 1), path
    chances = chain.moves[pairs if chain.rows is None else (chain.rows, *pairs)]
    first = np.broadcast_to(chain.initial, (len(starts), dataset.structure.k))
    chances[starts] = first[np.arange(len(starts)), path[starts]]
    with np.errstate(divide="ignore"):
        terms = np.log(chances)
    if dataset.has_observations:
        terms += log_emissions(dataset, values)[np.arange(len(path)), path]
    return terms


def leave_one_out(engine: Engine) -> np.ndarray:
    """``log p(y_t | every other y)``, from the messages that leave out step t's emission."""
    arrays = {
        "held_out": engine.rows("held_out")[1],
        "emission": log_emissions(engine.dataset, engine.values),
    }

    def build(s: programs.Symbols) -> list[pt.TensorVariable]:
        return [SEMIRINGS["log"].sum(s["held_out"] + s["emission"], 1)]

    return programs.run("leave_one_out", build, {}, arrays)[0]
