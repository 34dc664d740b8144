"""Models and data that several test files share."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_hmm as bh
from tests.enumeration import log

DATA = Path(__file__).parent / "data"
NUMERIC = {case["name"]: case for case in json.loads((DATA / "numeric.json").read_text())}

P, A, B = [0.5, 0.5], [[0.85, 0.15], [0.25, 0.75]], [[0.6, 0.3, 0.1], [0.15, 0.25, 0.6]]
CAT = bh.HMM(P, A, bh.Categorical(B))
GAUSS = bh.HMM(P, A, bh.Normal([0, 4], 1))
Z = np.tile(np.repeat([0, 1], 25), 4)
Y = 4.0 * Z + np.random.default_rng(0).normal(size=200)
Z3 = np.tile(np.repeat([0, 1, 0, 2], 25), 3)
Y3 = np.array([0, 3, 20.0])[Z3] + np.random.default_rng(0).normal(size=300)


def log_emission(y, p=B):
    return log(p).T[np.asarray(y)]


class LogDensities(bh.Family):
    """Each observation is a row of its own log densities, so any core case becomes an HMM."""

    parameters = {}
    ndim = 1

    def numbers(self, raw):
        return raw.values

    def prepare(self, y):
        return {}, {}

    def log_density(self, p, y, batch, extra):
        return y


def expanded(runs):
    return np.concatenate([np.repeat([value], count, axis=0) for count, value in runs])


def numeric_model(name):
    """The HMM of one case of numeric.json, and its observations."""
    case = NUMERIC[name]
    if "emission" in case:
        family, y = bh.Categorical(case["emission"]), case["observations"]
    else:
        rows = case.get("log_emission") or expanded(case["log_emission_runs"])
        family, y = LogDensities(), np.array(rows, float)
    return bh.HMM(case["initial"], case["transition"], family), y


def check_numeric(name):
    (hmm, y), expected = numeric_model(name), NUMERIC[name]["expected"]
    assert_allclose(hmm.log_likelihood(y), float(expected["log_likelihood"]), 1e-11, 1e-12)
    if "first_impossible_step" in expected:
        for verb in (hmm.filter, hmm.smooth, hmm.viterbi, hmm.sample_paths):
            with pytest.raises(
                bh.ImpossibleData, match=f"step {expected['first_impossible_step']}"
            ):
                verb(y)
        return
    for key, verb in [("filtered", hmm.filter), ("smoothed", hmm.smooth)]:
        if key in expected:
            assert_allclose(verb(y), expected[key], atol=1e-9)
    if "smoothed_at" in expected:
        steps, rows = zip(*expected["smoothed_at"], strict=True)
        assert_allclose(hmm.smooth(y)[list(steps)], rows, atol=1e-9)
    path, log_probability = hmm.viterbi(y)
    assert_allclose(log_probability, expected["viterbi_log_prob"], 1e-11, 1e-12)
    assert_allclose(hmm.path_log_probability(path, y), log_probability, 1e-11, 1e-12)
    if expected["viterbi_n_optimal"] == 1:
        best = expected.get("viterbi_path") or expanded(expected["viterbi_path_runs"])
        assert_array_equal(path, best)


def real_case(reference, name, **options):
    """The data of a reference case, and its expected models."""
    models = json.loads((reference / name / "expected.json").read_text())["models"]
    return pd.read_csv(reference / name / "data.csv", **options), models


def check_real(folder, expected, hmm, y, **data):
    """Compare with a reference model's log-likelihood and its file of decoded states."""
    states = pd.read_csv(folder / expected["states_file"])
    assert hmm.log_likelihood(y, **data) == pytest.approx(expected["loglik_numpy"], abs=1e-5)
    assert_array_equal(hmm.viterbi(y, **data)[0], states["viterbi"])
    assert_allclose(hmm.smooth(y, **data), states.filter(like="smoothed"), atol=1e-6)
    assert_allclose(hmm.filter(y, **data), states.filter(like="filtered"), atol=1e-6)
