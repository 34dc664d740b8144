"""Files keep their meaning, their mode and their labels, and a damaged one is only an error."""

import copy
import json
import random
import re
import stat
import tracemalloc
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from dateutil import tz

import bayes_hmm as bh
from bayes_hmm.storage import from_json, replacing, to_json
from tests.cases import CAT, DATA, GAUSS, A, B, P

pytestmark = pytest.mark.filterwarnings("error")

OLD = json.loads((DATA / "format-1-cases.json").read_text())  # Written by release 0.1.0.
OLD_DATA = {"y": np.array(OLD["y"]), "covariates": pd.DataFrame(OLD["covariates"])}


def loaded(document, folder):
    (folder / "model.json").write_text(json.dumps(document))
    return bh.load(folder / "model.json")


@pytest.mark.parametrize("case", OLD["models"], ids=lambda case: case["formula"])
def test_version_1_formulas_keep_their_numbers(case, tmp_path):
    hmm = loaded(case["file"], tmp_path)
    hmm.save(tmp_path / "again.json")
    again = bh.load(tmp_path / "again.json")
    assert again.emission.mu.terms == hmm.emission.mu.terms
    data = {"y": OLD["y"]} if case["formula"] == "1" else OLD_DATA
    for model in (hmm, again):
        assert model.log_likelihood(**data) == pytest.approx(case["log_likelihood"], rel=1e-12)


def test_a_version_1_formula_is_respelled_only_if_it_now_reads_otherwise(tmp_path):
    models = {case["formula"]: loaded(case["file"], tmp_path).emission.mu for case in OLD["models"]}
    assert models["exp(-x**2)"].formula == "exp((-x) ** 2)"
    assert models["x, w"].formula == "x"
    assert models["bs(x, df=4) + C(h)"].formula == "bs(x, df=4) + C(h)"
    assert models["I((x + w) * h)"].terms == ("Intercept", "I(x + w * h)")


def test_a_version_1_posterior_lines_up_with_its_draws(tmp_path):
    posterior = bh.load(DATA / "format-1-regression.nc")
    posterior.save(tmp_path / "again.nc")
    for found in (posterior, bh.load(tmp_path / "again.nc")):
        assert found.log_likelihood() == pytest.approx(-70.1694464967288, rel=1e-12)
        mu, draws = found.point_estimate().emission.mu, found.idata.posterior["mu_coefficients"]
        assert list(mu.terms) == list(draws["mu_term"].to_numpy())
        np.testing.assert_allclose(mu.coefficients, draws.mean(["chain", "draw"]))


def test_version_1_indexes_in_any_zone():
    found = from_json(json.dumps(OLD["indexes"]), {})
    for name, start, zone in [
        ("dateutil", "2020-03-28", "Europe/Paris"),
        ("named offset", "2020-03-28", "+02:00"),
        ("1500", "1500-03-28", "Europe/Paris"),
        ("naive", "1500-03-28", None),
    ]:
        expected = pd.date_range(start, periods=2, freq="2D", tz=zone)
        assert (found[name] == expected).all()
        assert list(found[name].hour) == [0, 0]


ZONES = [
    None,
    UTC,
    "America/New_York",
    "Etc/GMT+3",
    tz.gettz("Europe/Paris"),
    tz.tzutc(),
    tz.tzlocal(),
    tz.tzoffset("IST", 19800),
    timezone(timedelta(hours=-5), "EST"),
    timezone(timedelta(hours=2), "Mine"),
    timezone(timedelta(minutes=90)),
]
DAYS = pd.date_range("2020-03-28", periods=3)
INDEXES = [
    *(pd.date_range("2020-03-28", periods=3, tz=zone, name="day") for zone in ZONES),
    *(pd.date_range("1500-01-01", periods=3, tz=x, unit="s") for x in (None, "Europe/Paris")),
    pd.DatetimeIndex(np.array(["-0500-01-01", "NaT", "12000-01-01"], "M8[s]")),
    pd.DatetimeIndex(["2020-01-01 00:00:00.000000001"]),
    pd.to_timedelta([-1, 0, 10**15 + 1], "ns"),
    pd.period_range("1500Q1", periods=3, freq="Q"),
    pd.interval_range(DAYS[0], periods=2),
    pd.MultiIndex.from_arrays([["a", "a", "b"], DAYS.tz_localize(ZONES[4])], names=["id", None]),
    pd.MultiIndex.from_arrays([[1, 2]], names=["only"]),
    pd.CategoricalIndex(["b", None, "a"], ["b", "a", "c"], ordered=True, name=("x", 1)),
    pd.Index([2**63 + 1, 0.5, "a", ("b", 1), date(1500, 1, 1)], tupleize_cols=False),
    pd.Index([2**60 + 1, None], "Int64"),
    pd.Index([2**63 + 1], "uint64"),
    pd.Index([np.nan, np.inf]),
    pd.Index(["é", "\n"]),
    pd.RangeIndex(5, 0, -2, name="n"),
]


@pytest.mark.parametrize("index", INDEXES, ids=range(len(INDEXES)))
def test_an_index_loads_equal(index):
    pd.testing.assert_index_equal(from_json(to_json({"x": index}), {})["x"], index, exact=True)


@pytest.mark.parametrize(
    "labels",
    [
        (datetime(1500, 1, 1), datetime(2020, 1, 1, 0, 0, 0, 1)),
        tuple(pd.date_range("1500", periods=2, tz="Europe/Paris", unit="s")),
        tuple(DAYS[:2].tz_localize(ZONES[4])),
        (date(1, 1, 1), date(9999, 12, 31)),
        (timedelta(days=-1, microseconds=1), pd.Timedelta(1)),
    ],
)
def test_labels_load_equal(labels, tmp_path):
    bh.HMM(P, A, GAUSS.emission, labels).save(tmp_path / "model.json")
    assert bh.load(tmp_path / "model.json").states == labels


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    own_zone = copy.copy(tz.gettz("Europe/Paris"))
    own_zone._filename = "/home/me/my zone"
    with pytest.raises(ValueError, match="zone.*tz_convert"):
        to_json({"x": DAYS.tz_localize(own_zone)})
    with pytest.raises(TypeError, match="Cannot save frozenset"):
        bh.HMM(P, A, GAUSS.emission, [frozenset("a"), 1]).save(tmp_path / "model.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_saving_over_a_file_keeps_its_mode(mode, tmp_path):
    CAT.save(path := tmp_path / ("long" * 62 + ".json"))
    path.chmod(mode)
    (link := tmp_path / "link").symlink_to(path)
    with replacing(link) as temporary:
        assert stat.S_IMODE(temporary.stat().st_mode) == 0o600
    GAUSS.save(link)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert repr(bh.load(path)) == repr(GAUSS)


def test_an_interrupted_save_leaves_only_the_old_file(tmp_path):
    def interrupted():
        with replacing(path) as temporary:
            temporary.write_text("half")
            raise KeyboardInterrupt

    CAT.save(path := tmp_path / "model.json")
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    with pytest.raises(OSError, match="not a file"):
        CAT.save(tmp_path)
    assert list(tmp_path.iterdir()) == [path]
    assert repr(bh.load(path)) == repr(CAT)


def with_formula(formula, version):
    document = copy.deepcopy(OLD["models"][0]["file"]) | {"version": version}
    document["emission"]["value"]["mu"]["value"] |= {"formula": formula, "terms": None}
    return document


MANY = "+".join(f"I(x+{n})" for n in range(40))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "formula",
    [
        "I(9**(9**9))",
        "bs(x, df=9**9)",
        "poly(x, 10**9)",
        "bs(x, df=1000, degree=999)",
        f"({MANY})**20",
        f"({MANY})*({MANY})*({MANY})*({MANY})",
    ],
    ids=range(6),
)
def test_a_formula_in_a_file_cannot_explode(formula, version, tmp_path):
    with pytest.raises(ValueError, match="model.json.*(limit|no covariate)"):
        loaded(with_formula(formula, version), tmp_path)


def test_a_count_in_a_file_does_not_size_an_array(tmp_path):
    emission = {"type": "family", "name": "Categorical", "value": {"symbols": 10**6}}
    with pytest.raises(ValueError, match="model.json.*p is incomplete"):
        loaded(OLD["models"][0]["file"] | {"emission": emission}, tmp_path)


ROUNDS = 200
JUNK = [None, True, -1, 0, 3, 10**6, 10**12, 10**400, 0.5, 1e308, "", "x", [], [[]], [1], {}]


def mutated(document, rng):
    """With one of its values deleted, repeated, or replaced by junk or by another."""
    document, places = copy.deepcopy(document), []

    def visit(node):
        for key in range(len(node)) if isinstance(node, list) else node:
            places.append((node, key))
            if isinstance(node[key], list | dict):
                visit(node[key])

    visit(document)
    (node, key), (other, other_key), action = *rng.sample(places, 2), rng.random()
    if action < 0.2:
        del node[key]
    elif action < 0.3 and isinstance(node, list):
        node.append(node[key])
    else:
        node[key] = copy.deepcopy(other[other_key] if action < 0.5 else rng.choice(JUNK))
    return document


def test_a_mutated_file_loads_or_is_named(tmp_path):
    mixture = bh.Mixture(bh.Normal([[0, 1], [2, 3]], 1), weights=[0.5, 0.5])
    vectors = bh.MvNormal([[0, 1], [2, 3]], np.eye(2))
    documents = [case["file"] for case in OLD["models"][-4:]]
    for hmm in [
        bh.HMM(P, A, bh.Independent(u=mixture, s=bh.Categorical(B)), list(DAYS[:2])),
        bh.HMM(P, bh.Rates([[0, 1], [2, 0]]), vectors),
        loaded(documents[-1], tmp_path),
    ]:
        hmm.save(tmp_path / "model.json")
        documents.append(json.loads((tmp_path / "model.json").read_text()))
    rng, errors, models = random.Random(0), [], []
    tracemalloc.start()
    for _ in range(ROUNDS):
        try:
            models.append(loaded(mutated(rng.choice(documents), rng), tmp_path))
        except ValueError as error:
            errors.append(str(error))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    assert len(errors) > ROUNDS / 2
    assert all(re.search(r"model\.json", x) for x in errors)
    for hmm in models:  # Kernels read these by the shapes that the structure gives them.
        for name, variable in hmm._structure.variables.items():
            assert hmm._values[name].shape == variable.shape
            assert np.isfinite(hmm._values[name]).all()
