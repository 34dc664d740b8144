"""Saving and loading known models."""

import json
import os
import pickle
import subprocess
import sys
from datetime import date

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

import bayes_hmm as bh
from tests.cases import CAT, DATA, GAUSS, A, B, P, Y, Z
from tests.enumeration import Enumeration
from tests.families import FAMILIES, Laplace

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(1)
FRAME = pd.DataFrame(
    {
        "x": RNG.normal(size=200),
        "kind": RNG.choice(list("abc"), 200),
        "grade": pd.Categorical(RNG.choice(["lo", "hi"], 200), ["lo", "hi"]),
        "flag": RNG.random(200) < 0.5,
    }
)
COVARIATES = {"covariates": FRAME}
DRIVEN = bh.HMM(P, bh.Regression("x", [[[0, 0], [-2, 1]], [[-1, -1], [0, 0]]]), GAUSS.emission)


def fitted(mu):
    return bh.supervised(Y, Z, bh.Normal(mu), **COVARIATES)


def with_group_effects():
    effects = {"kind_sigma": [1.0, 2.0], "kind_offset": [[1, 0], [0, 1], [-1, 2]]}
    mu = bh.Regression("1 + (1 | kind)", [[0], [4]], covariates=FRAME, effects=effects)
    return bh.HMM(P, A, bh.Normal(mu, 1))


MODELS = {
    "stationary": (lambda: bh.HMM("stationary", A, GAUSS.emission, ["é", "b"]), {}),
    "rates": (
        lambda: bh.HMM(P, bh.Rates([[0, 0.1], [0, 0]], unit="h"), GAUSS.emission),
        {"times": pd.date_range("2020-01-01", periods=200, freq="7min")},
    ),
    "transition": (lambda: DRIVEN, COVARIATES),
    "factors": (lambda: fitted(bh.Regression("x + kind + grade + flag")), COVARIATES),
    "spline": (lambda: fitted(bh.Regression("bs(x, df=4)")), COVARIATES),
    "lags": (lambda: fitted(bh.Regression("x", lags=1, shared=["lag1"])), COVARIATES),
    "groups": (with_group_effects, COVARIATES),
}


def round_trip(hmm, folder):
    hmm.save(folder / "model.json")
    return bh.load(folder / "model.json")


def edited(hmm, folder, old, new):
    hmm.save(path := folder / "model.json")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    return path


@pytest.mark.parametrize("name", MODELS)
def test_copies_are_exact(name, tmp_path):
    make, data = MODELS[name]
    hmm = make()
    rebuilt = bh.HMM(hmm.initial, hmm.transition, hmm.emission, hmm.states)
    for copy in (round_trip(hmm, tmp_path), pickle.loads(pickle.dumps(hmm)), rebuilt):
        assert repr(copy) == repr(hmm)
        assert copy.log_likelihood(Y, **data) == hmm.log_likelihood(Y, **data)
        copy.save(tmp_path / "again.json")
        assert (tmp_path / "again.json").read_text() == (tmp_path / "model.json").read_text()


def test_a_new_process_gets_the_same_scores(tmp_path):
    models = [MODELS[name][0]() for name in ("transition", "factors", "spline")]
    for number, hmm in enumerate(models):
        hmm.save(tmp_path / f"{number}.json")
    FRAME.assign(y=Y).to_csv(tmp_path / "data.csv")
    script = """
import bayes_hmm as bh, pandas as pd
frame = pd.read_csv("data.csv", float_precision="round_trip")
print([bh.load(f"{i}.json").log_likelihood(frame["y"], covariates=frame) for i in range(3)])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert json.loads(printed) == [hmm.log_likelihood(Y, **COVARIATES) for hmm in models]


@pytest.mark.parametrize(
    "labels",
    [
        (10, 5, -1),
        (1, "1", 2.5),
        (("a", 1), ("a", 2), ("b", 1)),
        (True, False, "maybe"),
        tuple(date(2020, 1, day) for day in (1, 2, 3)),
        tuple(pd.interval_range(0, 3)),
    ],
)
def test_labels_keep_their_types(labels, tmp_path):
    hmm = round_trip(bh.HMM(P, A, bh.Categorical(B, labels), labels[:2]), tmp_path)
    assert (hmm.emission.symbols, hmm.states) == (labels, labels[:2])
    assert list(map(type, hmm.emission.symbols)) == list(map(type, labels))
    drawn = [labels[code] for code in CAT.sample(9, random_seed=0)[0]]
    assert list(hmm.sample(9, random_seed=0)[0]) == drawn


def test_format_1_still_loads():
    hmm = bh.load(DATA / "format-1.json")
    assert hmm.states == ("calm", "busy")
    assert_array_equal(hmm.transition.coefficients, DRIVEN.transition.coefficients)
    y = pd.DataFrame({"size": [0.5], "kind": ["c"]})
    exact = Enumeration(P, A, [stats.norm.logpdf(0.5, [0, 4]) + np.log(B)[:, 2]])
    assert hmm.log_likelihood(y, covariates={"x": [0.0]}) == pytest.approx(exact.log_likelihood)


def test_format_2_still_loads():
    hmm = bh.load(DATA / "format-2.json")
    assert (hmm.states, hmm.terminal) == (("well", "dead"), ("dead",))
    found = hmm.log_likelihood([0.5, None], covariates={"x": [1, 1]}, known_states=[None, "dead"])
    assert found == pytest.approx(stats.norm.logpdf(0.5, 2 * np.exp(-1)) + np.log(0.1))
    posterior = bh.load(DATA / "format-2.nc")
    assert posterior.terminal == ("dead",)
    assert posterior.viterbi()[0].tolist() == ["well"] * 5 + ["dead"]
    y, draws = [0.1, -0.3, 0.8, 0.2, -1.0], posterior.idata.posterior
    stay, mu = (x.to_numpy().ravel() for x in (draws["transition"][..., 0, 0], draws["mu"][..., 0]))
    each = stats.norm.pdf(y, mu[:, None]).prod(1) * stay**4 * (1 - stay)
    assert posterior.log_likelihood() == pytest.approx(np.log(each.mean()))


def test_own_family_must_be_passed(tmp_path):
    FAMILIES["own-Laplace"].hmm.save(path := tmp_path / "model.json")
    with pytest.raises(ValueError, match="'Laplace'.*families="):
        bh.load(path)
    assert type(bh.load(path, Laplace).emission) is Laplace


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "newer format version 3.*Upgrade"),
        ('"version": 2', '"version": "one"', "damaged"),
        ('"bayes_hmm"', '"other"', "not a bayes_hmm file"),
        ('"initial"', '"other"', "it has no 'initial'"),
        ("0.85", "0.95", "sums to 1.1"),
        ("0.85", "null", "damaged"),
        ('"Categorical"', '"os.system"', "uses the family 'os.system'"),
        ('"array"', '"pickle"', "damaged"),
        ("\n}\n", "", "damaged"),
    ],
)
def test_damaged_and_newer_files(old, new, message, tmp_path):
    with pytest.raises(ValueError, match=f"model.json.*{message}"):
        bh.load(edited(CAT, tmp_path, old, new))


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\x00", pickle.dumps(CAT), b"\x89HDF..."])
def test_other_files(content, tmp_path):
    (tmp_path / "other").write_bytes(content)
    with pytest.raises(ValueError, match="Cannot load .*other"):
        bh.load(tmp_path / "other")


@pytest.mark.parametrize(
    "formula",
    [
        "open('made', 'w')",
        "np.save('made', x)",
        "I(open('made', 'w'))",
        "{open('made', 'w')}",
        "bs(x, df=open('made', 'w'))",
        "log(x)('made')",
        "(open('made', 'w') | x)",
    ],
)
def test_formulas_in_a_file_run_no_code(formula, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="only these are allowed"):
        bh.load(edited(DRIVEN, tmp_path, '"formula": "x"', f'"formula": "{formula}"'))
    assert os.listdir() == ["model.json"]


def test_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left")

    CAT.save(path := tmp_path / "model.json")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        GAUSS.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert repr(bh.load(path)) == repr(CAT)


def test_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        CAT.save(tmp_path / "absent" / "model.json")
