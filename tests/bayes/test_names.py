"""Any name of a state, symbol, column or part lasts from fitting to loading."""

import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_hmm as bh
from bayes_hmm.bayes.trace import storable
from tests.bayes.helpers import STATES, Y, quick_fit

W = np.random.default_rng(1).normal(size=200)
DAYS = pd.date_range("2020-01-01", periods=3)
PAIRS = [(1, "1")] + [
    pytest.param(*pair, marks=pytest.mark.slow)
    for pair in [
        (("a", 1), "b\0"),
        ("m/s", "0"),
        ("time", "state"),
        ("chain", "draw"),
        ("y", ""),
        ("速度", "a:b"),
        (3, 1),
        (True, False),
        (("a", 1), ("b", 2)),
    ]
]
pytestmark = pytest.mark.slow


def through_every_step(path, y, family, **options):
    """Return the loaded posterior, after checking it against the one that was saved."""
    posterior = quick_fit(y, family, 2, draws=30, tune=30, n_starts=1, **options)
    summary = posterior.summary()
    assert summary.index.is_unique
    posterior.save(path / "posterior.nc")
    loaded = bh.load(path / "posterior.nc")
    assert_array_equal(loaded.summary(), summary)
    assert_allclose(loaded.idata.log_likelihood["y"], posterior.idata.log_likelihood["y"])
    assert loaded.log_likelihood(y) == posterior.log_likelihood(y)
    return loaded


@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_states_symbols_and_columns(a, b, tmp_path):
    names = np.fromiter([a, b], object)
    known = list(np.where(np.arange(200) % 50 == 0, names[STATES], None))
    loaded = through_every_step(tmp_path, Y, bh.Normal(), states=[a, b], known_states=known)
    assert loaded.states == (a, b)
    assert loaded.viterbi()[0][[10, 40]].tolist() == [a, b]

    loaded = through_every_step(tmp_path, pd.Series(names[STATES]), bh.Categorical())
    assert set(loaded.point_estimate().emission.symbols) == {a, b}

    table = pd.DataFrame(np.column_stack([Y, W]), columns=pd.Index(names, tupleize_cols=False))
    loaded = through_every_step(tmp_path, table, bh.MvNormal(covariance="diagonal"))
    assert loaded.log_likelihood(table.iloc[:, ::-1]) == pytest.approx(loaded.log_likelihood())


@pytest.mark.parametrize(
    ("a", "b"),
    [("m/s", "0")]
    + [
        pytest.param(*pair, marks=pytest.mark.slow)
        for pair in [
            ("time", "state"),
            ("chain", "draw"),
            ("y", ""),
            (".\0", "速度"),
            ("a, (b", "a, (b:c"),
        ]
    ],
)
def test_parts(a, b, tmp_path):
    family = bh.Independent(**{a: bh.Normal(), b: bh.Normal()})
    loaded = through_every_step(tmp_path, pd.DataFrame({b: W, a: Y}), family)
    assert_allclose(loaded.point_estimate().emission[a].mu, [0, 4], atol=0.3)
    assert loaded.pseudo_residuals(draws=2).columns.tolist() == [a, b]
    assert loaded.forecast(draws=2).mean.columns.tolist() == [a, b]


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame])
def test_vector_parts_without_names(container, tmp_path):
    parts = {name: bh.MvNormal(np.full((2, 2), np.nan), covariance="diagonal") for name in "ab"}
    y = container(np.column_stack([Y, W, W[::-1], Y[::-1]]))
    hmm = through_every_step(tmp_path, y, bh.Independent(**parts)).point_estimate()
    drawn, _ = hmm.sample(5, random_seed=0)
    assert hmm.log_likelihood(drawn.iloc[:, ::-1]) == hmm.log_likelihood(drawn.to_numpy())


def test_a_part_takes_the_column_that_prints_as_its_name():
    parts = {"True": bh.Normal([0, 4], 1), "False": bh.Normal([1, 2], 3)}
    hmm = bh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], bh.Independent(**parts))
    expected = hmm.log_likelihood(np.column_stack([Y, W]))
    assert hmm.log_likelihood(pd.DataFrame({False: W, True: Y})) == expected


def test_parts_whose_parameters_would_share_a_name_are_refused():
    family = bh.Independent(a=bh.MvNormal(columns=["u"]), a_other=bh.MvNormal(columns=["v"]))
    with pytest.raises(ValueError, match="a_other_feature, in the parts 'a' and 'a_other'"):
        bh.fit(pd.DataFrame({"u": Y, "v": W}), family, 2)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.Index([5, 6, 9], "Int64"), np.array([5, 6, 9])),
        (pd.Index([5, None, 9], "Int64"), np.array([5, np.nan, 9])),
        (pd.Index([5, 6, 9], "int64[pyarrow]"), np.array([5, 6, 9])),
        (pd.Index([0.5, 1.5], "Float64"), np.array([0.5, 1.5])),
        (pd.Index([5, 6, 9], object), np.array([5, 6, 9])),
        (pd.CategoricalIndex([5, 6, 9]), np.array([5, 6, 9])),
        (pd.Index([Decimal("0.5"), Decimal(2)]), np.array([0.5, 2])),
        (DAYS.astype("timestamp[us][pyarrow]"), DAYS.to_numpy()),
        (DAYS.tz_localize("UTC").astype("timestamp[us, Asia/Tokyo][pyarrow]"), DAYS.to_numpy()),
        (pd.Index(DAYS.date, "date32[pyarrow]"), DAYS.to_numpy()),
        (pd.Index(DAYS.date), DAYS.to_numpy()),
        ((DAYS - DAYS[0]).astype("duration[us][pyarrow]"), (DAYS - DAYS[0]).to_numpy()),
    ],
)
def test_an_index_of_numbers_or_times_stays_one(index, expected):
    found = storable(index).to_numpy()
    assert found.dtype.kind == expected.dtype.kind
    assert_array_equal(found, expected)


def test_dates_before_nanoseconds_begin(tmp_path):
    index = pd.date_range("1500-01-01", periods=200, unit="s")
    loaded = through_every_step(tmp_path, pd.Series(Y, index), bh.Normal())
    assert_array_equal(loaded.idata.observed_data["time"], index)


def test_row_labels_of_any_type_are_saved_at_least_as_text(tmp_path):
    y = pd.Series(Y, [dt.time(*divmod(minute, 60)) for minute in range(200)])
    groups = [uuid.UUID(int=row // 100) for row in range(200)]
    posterior = quick_fit(y, bh.Normal(), 2, groups=groups, draws=10, n_starts=1)
    posterior.save(tmp_path / "posterior.nc")
    each = bh.load(tmp_path / "posterior.nc").log_likelihood(per_sequence=True)
    assert_allclose(each, posterior.log_likelihood(per_sequence=True))
    assert [str(x) for x in each.index] == [str(groups[0]), str(groups[-1])]
