"""Input is read as it was meant, or refused with the cause."""

import collections
import datetime as dt
import pickle
import subprocess
import sys
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.linalg import expm

import bayes_hmm as bh
from bayes_hmm.data import BadValue, read
from bayes_hmm.data.keywords import unexpected_keyword
from tests.cases import GAUSS, A, B, P, Y
from tests.enumeration import Enumeration
from tests.families import COVS, MEANS
from tests.test_tables import TABLES

pytestmark = pytest.mark.filterwarnings("error")

VECTORS = bh.HMM(P, A, bh.MvNormal(MEANS, COVS, columns=["u", "v"]))
U, V = [0.5, -1.0, 2.0], [1.0, 4.0, -2.0]
DAYS = pd.date_range("2020-01-01", periods=6)
SIX = Y[:6].astype(np.float32).astype(float)  # As JAX holds them.
SHUFFLE = [0, 1, 4, 3, 2, 5]
RATES = np.array([[-0.01, 0.01], [0.02, -0.02]])
COLUMNS = {
    "polars": pl.Series,
    "arrow": pa.array,
    "chunked": lambda x: pa.chunked_array([pa.array(x)[:1], pa.array(x)[1:]]),
    "arrow_backed": lambda x: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(x))),
    "xarray": lambda x: xr.DataArray(np.array(x, object)),
    "deque": collections.deque,
}


def exact(y):
    densities = np.nan_to_num(stats.norm.logpdf(np.array(y, float)[:, None], [0, 4]))
    return Enumeration(P, A, densities).log_likelihood


def exact_rows():
    rows = np.column_stack([U, V])
    densities = [stats.multivariate_normal.logpdf(rows, *x) for x in zip(MEANS, COVS, strict=True)]
    return Enumeration(P, A, np.transpose(densities)).log_likelihood


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_columns_are_matched_by_name(make):
    swapped = make({"v": V, "u": U})
    assert VECTORS.log_likelihood(swapped) == pytest.approx(exact_rows())
    several = [swapped, make({"u": U, "v": V})]
    assert VECTORS.log_likelihood(several) == pytest.approx(2 * exact_rows())


def test_arrays_beside_tables_need_one_order_of_columns():
    rows, table = np.column_stack([U, V]), pd.DataFrame({"u": U, "v": V})
    assert VECTORS.log_likelihood([rows, table]) == pytest.approx(2 * exact_rows())
    parts = bh.HMM(P, A, bh.Independent(u=GAUSS.emission, v=bh.Normal([1, 2], 3)))
    assert parts.log_likelihood([table, rows]) == pytest.approx(2 * parts.log_likelihood(rows))
    for hmm in (VECTORS, parts):
        with pytest.raises(ValueError, match="mixes arrays with tables"):
            hmm.log_likelihood([rows, table[["v", "u"]]])


def test_rows_with_names_are_matched_by_them():
    table = pd.DataFrame({"v": V, "u": U}, DAYS[:3])
    for y in (
        [row for _, row in table.iterrows()],
        list(table.itertuples(index=False)),
        table.to_dict(),
        {"v": table["v"][::-1], "u": table["u"]},
        table.to_xarray().assign_coords(site=("index", list("abc"))),
        xr.DataArray(table).T,
        list(xr.DataArray(table)),
        pl.Series(np.column_stack([U, V])),
    ):
        assert VECTORS.log_likelihood(y) == pytest.approx(exact_rows())


@pytest.mark.parametrize("make", COLUMNS.values(), ids=COLUMNS)
def test_any_column_serves_anywhere(make):
    y = [0.1, None, 4.2, 3.0]
    assert GAUSS.log_likelihood(make(y)) == pytest.approx(exact(y))
    assert GAUSS.log_likelihood([make(y), make(y[2:])]) == pytest.approx(exact(y) + exact(y[2:]))
    days = [dt.date(2020, 1, day) for day in (1, 2, 3, 4)]
    data = read(
        y, 0, groups=make(list("baba")), times=make(days), known_states=make(["x", None, "y", "x"])
    )
    assert data.names.tolist() == ["b", "a"]
    assert_array_equal(data.times, np.array(days, "M8[D]")[[0, 2, 1, 3]])
    assert pd.Series(data.known_states).fillna("gap").tolist() == ["x", "y", "gap", "x"]


def test_enums_and_dictionaries_declare_the_alphabet():
    y = pl.Series(["lo", "hi", None, "hi"], dtype=pl.Enum(["lo", "mid", "hi"]))
    for given in (y, y.to_arrow(), y.to_pandas(use_pyarrow_extension_array=True)):
        family = bh.supervised(given, [0, 0, 1, 1], bh.Categorical()).emission
        assert family.symbols == ("lo", "mid", "hi")
        assert_allclose(family.p, [[0.5, 0, 0.5], [0, 0, 1]])


@pytest.mark.slow
def test_polars_does_not_need_pyarrow():
    code = """
import sys
sys.modules["pyarrow"] = None
import polars as pl
from bayes_hmm.data import read
table = pl.DataFrame({"y": [1.0, None], "id": pl.Series(["b", "a"], dtype=pl.Categorical)})
print(read(table["y"], 0, covariates=table, groups="id").names.tolist())
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert run.stdout == "['b', 'a']\n"


@pytest.mark.parametrize("make", [jnp.array, xr.DataArray, pl.Series, pa.array, np.ma.array])
def test_a_list_of_any_arrays_is_several_sequences(make):
    for cut in (2, 3):
        found = GAUSS.log_likelihood([make(SIX[:cut]), make(SIX[cut:])], per_sequence=True)
        assert_allclose(found, [exact(SIX[:cut]), exact(SIX[cut:])])


@pytest.mark.parametrize(
    "make",
    [
        jnp.array,
        lambda x: x.astype(object),
        lambda x: xr.DataArray(x, dims=("id", "time")),
        lambda x: dict(zip("ab", x, strict=True)).values(),
        lambda x: pl.Series(x.tolist()),
    ],
)
def test_the_rows_of_any_matrix_are_sequences(make):
    found = GAUSS.log_likelihood(make(SIX.reshape(2, 3)), per_sequence=True)
    assert_allclose(found, [exact(SIX[:3]), exact(SIX[3:])])


def _dated(order=slice(None)):
    return pd.Series(SIX, DAYS).iloc[order]


def _panel(ids):
    return xr.DataArray(np.zeros((2, 3)), {"id": ids}, ("id", "time"))


@pytest.mark.parametrize(
    ("y", "data"),
    [
        (_dated(), {"covariates": {"x": _dated(SHUFFLE)}}),
        (_dated(), {"covariates": _dated(SHUFFLE).rename("x").to_xarray().to_dataset()}),
        (_dated(), {"covariates": _dated(SHUFFLE).shift(1, freq="D").to_frame("x")}),
        (_dated(), {"groups": _dated().set_axis(DAYS.date).iloc[SHUFFLE]}),
        (_dated(), {"groups": _dated(SHUFFLE).tz_localize("UTC")}),
        (_dated().to_xarray(), {"known_states": _dated(SHUFFLE)}),
        (_dated(), {"times": _dated(SHUFFLE).to_xarray()}),
        (_dated(), {"groups": {"id": _dated(SHUFFLE)}}),
        ({"y": _dated()}, {"groups": _dated(SHUFFLE).to_xarray()}),
        ([_dated(), _dated()], {"known_states": [None, _dated(SHUFFLE)]}),
        ([SIX, _dated()], {"covariates": [{"x": SIX}, {"x": _dated(SHUFFLE)}]}),
        ([_dated([0, 1, 2]), _dated([3, 4, 5])], {"times": [_dated([3, 4, 5]), _dated([0, 1, 2])]}),
        ([_dated([0, 2, 4]), _dated([1, 3, 5])], {"covariates": _dated().to_frame("x")}),
        (_dated(), {"known_states": [_dated([3, 4, 5]), _dated([0, 1, 2])]}),
        (SIX, {"covariates": {"x": _dated(), "w": _dated(SHUFFLE)}}),
        (SIX, {"covariates": _dated().to_frame("x"), "groups": _dated(SHUFFLE)}),
        (_panel(["a", "b"]), {"known_states": _panel(["b", "a"])}),
    ],
)
def test_labelled_rows_in_another_order_are_refused(y, data):
    with pytest.raises(ValueError, match="in another order"):
        read(y, 0, **data)


def test_rows_without_shared_labels_are_matched_by_position():
    table = pd.DataFrame({"x": SIX})
    for y, covariates in [
        (pd.Series(SIX, SHUFFLE), pl.from_pandas(table)),
        (pd.Series(SIX, SHUFFLE), {"x": pl.Series(SIX)}),
        (pd.Series(SIX), [table[:2], table[2:].reset_index(drop=True)]),
        (pd.Series(SIX, [9, 1, 0, 7, 8, 3]), table),
        (_dated(), table.set_index(DAYS.shift(-1))),  # Yesterday's.
    ]:
        assert_array_equal(read(y, 0, covariates=covariates).covariates["x"], SIX)


@pytest.mark.parametrize("order", [slice(None, None, -1), SHUFFLE], ids=["backwards", "shuffled"])
@pytest.mark.parametrize(
    "index",
    [
        DAYS,
        DAYS.tz_localize("Asia/Tokyo"),
        DAYS.to_period(),
        DAYS - DAYS[0],
        pd.Index(DAYS.date),
        DAYS.strftime("%Y-%m-%d"),
        DAYS.astype("timestamp[s][pyarrow]"),
        pd.Index(DAYS.date, "date32[pyarrow]"),
        pd.CategoricalIndex(DAYS),
        pd.MultiIndex.from_product([["a"], DAYS]),
        pd.MultiIndex.from_product([DAYS[:2], pd.to_timedelta([1, 2, 3], "h")]),
        pd.MultiIndex.from_product([[7, 8], [1, 2, 3]], names=["year", "quarter"]),
        pd.RangeIndex(1900, 1906),
        pd.Index(np.arange(6) / 2, name="time"),
        pd.Index([1, 2, 3, 4, 5, 6], "Int64", name="Year"),
    ],
)
def test_an_index_that_goes_back_in_time_is_refused(index, order):
    y = pd.Series(SIX, index)
    assert GAUSS.log_likelihood(y) == pytest.approx(exact(SIX))
    for given in (
        y.iloc[order],
        [SIX, y.iloc[order]],
        y.iloc[order].to_frame(),
        {"y": y.iloc[order]},
    ):
        with pytest.raises(ValueError, match="goes back in time.*Sort"):
            GAUSS.log_likelihood(given)


def test_time_order_is_judged_within_each_sequence():
    y = pd.Series(SIX, DAYS[[3, 4, 5, 0, 1, 2]])
    expected = pytest.approx(exact(SIX[:3]) + exact(SIX[3:]))
    assert GAUSS.log_likelihood(y, lengths=[3, 3]) == expected
    assert GAUSS.log_likelihood(y, groups=list("aaabbb")) == expected
    assert GAUSS.log_likelihood([y[:3], y[3:]]) == expected
    with pytest.raises(ValueError, match=r"at sequence 'a', step 2 \(index 2020-01-02"):
        GAUSS.log_likelihood(y, groups=list("ababab"))
    with pytest.raises(ValueError, match="goes back in time at step 3"):
        GAUSS.log_likelihood(y.to_xarray())
    with pytest.raises(ValueError, match="goes back in time at step 2"):
        GAUSS.log_likelihood(pd.Series(SIX[:3], [DAYS[1], pd.NaT, DAYS[0]]))


def test_an_index_that_says_nothing_about_time_may_run_any_way():
    for index in (range(5, -1, -1), SHUFFLE, list("fedcba"), DAYS[[0, 0, 1, 1, 2, 2]]):
        assert GAUSS.log_likelihood(pd.Series(SIX, index)) == pytest.approx(exact(SIX))
    table = pd.Series(np.zeros(3000))[::-1]
    assert len(read([table[:1000], table[1000:1100], table[1100:]], 0).starts) == 3
    assert_array_equal(read(_dated(SHUFFLE), 0, times=range(6)).raw.values, SIX[SHUFFLE])


MONTHS = np.array(["2020-01", "2020-02", "2020-03", "2021-03"], "M8[M]")


@pytest.mark.parametrize(
    ("times", "gaps"),
    [
        (MONTHS, [31, 29, 365]),
        (list(MONTHS), [31, 29, 365]),
        (pd.PeriodIndex(MONTHS, freq="M"), [31, 29, 365]),
        (pl.Series(MONTHS.astype("M8[D]")), [31, 29, 365]),
        (pa.array(MONTHS.astype("M8[D]")), [31, 29, 365]),
        (pl.Series(MONTHS.astype("M8[ms]")).dt.replace_time_zone("Asia/Tokyo"), [31, 29, 365]),
        (np.array(["1500", "1501", "1502", "1505"], "M8[Y]"), [365, 365, 1096]),
        (np.array([0, 1, 2, 6], "m8[Y]"), [365.25, 365.25, 1461]),
        ([MONTHS[:2], MONTHS[2:].astype("M8[ns]")], [31, 29, 365]),
        ([MONTHS[:2].astype("M8[ns]"), pd.Series(MONTHS[2:].astype("M8[s]"))], [31, 29, 365]),
        (
            [MONTHS[0], dt.date(2020, 2, 1), dt.datetime(2020, 3, 1), pd.Period("2021-03")],
            [31, 29, 365],
        ),
        ([Decimal(x) for x in ("0", "0.5", "2", "9")], [0.5, 1.5, 7]),
    ],
)
def test_times_of_any_type_and_resolution(times, gaps):
    hmm = bh.HMM(P, bh.Rates(RATES), GAUSS.emission)
    densities = stats.norm.pdf(SIX[:4, None], [0, 4])
    message = P * densities[0]
    for gap, density in zip(gaps, densities[1:], strict=True):
        message = message @ expm(RATES * gap) * density
    assert hmm.log_likelihood(SIX[:4], times=times) == pytest.approx(np.log(message.sum()))


@pytest.mark.parametrize(
    "lengths",
    [
        [2**63 - 1, 2**63 - 1, 52],
        np.array([2**64 - 1, 51], np.uint64),
        [2**62] * 4 + [50],
        [2**64, 50],
        [10**400, 50],
        [1e300, 50.0],
        [np.inf, 50],
    ],
)
def test_huge_lengths_do_not_wrap_around(lengths):
    with pytest.raises(ValueError, match="lengths add up to more than the 50 steps"):
        GAUSS.log_likelihood(Y[:50], lengths=lengths)


EIGHT = pd.DataFrame({"activity": Y[:8], "x": 1.0})


@pytest.mark.parametrize(
    ("y", "data", "message"),
    [
        ("activity", {"covariates": EIGHT}, r"Pass covariates\['activity'\]"),
        (["activity"], {"covariates": EIGHT}, r"Pass covariates\[\['activity'\]\]"),
        ("activty", {"covariates": EIGHT}, "the letters of 'activty'"),
        ({0.5, 1.5}, {}, "y is a set"),
        ([SIX, {0.5, 1.5}], {}, r"y\[1\] is a set"),
        (SIX[:2], {"groups": {"a", "b"}}, "groups is a set"),
        ({"ann": SIX, "bo": SIX}, {}, r"list\(y.values\(\)\)"),
        ({"ann": SIX, "bo": SIX[:2]}, {}, r"list\(y.values\(\)\)"),
        (sparse.csr_array(np.eye(3)), {}, r"y.toarray\(\)"),
        (xr.DataArray(np.zeros((3, 4)), dims=("time", "id")), {}, "so that 'time' is second"),
        (SIX, {"covariates": _panel([1, 2]).to_dataset(name="x")}, "has the dimensions"),
        (Y[:8], {"covariates": EIGHT[["x", "x"]]}, "more than one column named 'x'"),
        (SIX, {"covariates": np.ones((6, 2))}, "need column names"),
        (SIX, {"covariates": []}, "need column names"),
        (SIX, {"covariates": {"x": SIX, "w": SIX[:2]}}, "'x': 6"),
        (SIX[:2], {"times": [1, DAYS[0]]}, "mixture of numbers and timestamps"),
        (pd.Series(["0.1", None, "(2.5)"]), {}, r"step 2 is '\(2.5\)', which is text"),
        (SIX[:2], {"groups": ["ann", "ann "]}, "'ann' and 'ann ' look the same"),
        (SIX[:2], {"groups": {"id": ["\xe9", "e\u0301"], "day": 1}}, "look the same"),
        (SIX[:2], {"times": [np.datetime64("1500"), np.datetime64(1, "ns")]}, "1500"),
        (SIX[:2], {"groups": [{1}, {2}]}, "one label for each row"),
        (list(EIGHT.groupby("x")), {}, "pass only the rows"),
        (SIX[:2], {"times": []}, "times has 0 values"),
        (SIX[:2], {"known_states": [{0, 1}, 0]}, "step 0 is {0, 1}"),
    ],
)
def test_unusable_input_gets_its_cause(y, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GAUSS.log_likelihood(y, **data)


def test_vectors_with_one_name_twice_or_keyed_by_sequence_are_refused():
    table = pd.DataFrame({"u": U, "v": V})
    with pytest.raises(ValueError, match="more than one column named 'u'"):
        VECTORS.log_likelihood(table[["u", "v", "u"]])
    with pytest.raises(ValueError, match=r"list\(y.values\(\)\)"):
        VECTORS.log_likelihood({"ann": table, "bo": table})


def test_groups_may_be_tuples_a_multiindex_or_several_names():
    table = pd.DataFrame({"id": list("abab"), "day": [1, 1, 1, 2]})
    keys = pd.MultiIndex.from_frame(table)
    for groups in (keys.tolist(), keys, ["id", "day"], [table["id"], table["day"]]):
        data = read(SIX[:4], 0, groups=groups, covariates=table)
        assert data.names.tolist() == [("a", 1), ("b", 1), ("b", 2)]
        assert data.order.tolist() == [0, 2, 1, 3]
    long = pd.Series([2**60, 2**60 + 1], dtype="Int64")
    assert read(SIX[:2], 0, groups=long).names.tolist() == long.tolist()


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("n_iter", "max_iterations"),
        ("max_iteration", "max_iterations"),
        ("tol", "tolerance"),
        ("random_state", "random_seed"),
        ("seed", "random_seed"),
        ("n_components", "n_states"),
        ("length", "lengths"),
        ("group", "groups"),
        ("covariats", "covariates"),
        ("X", "covariates"),
    ],
)
def test_a_wrong_keyword_gets_the_right_spelling(wrong, right):
    with pytest.raises(TypeError, match=f"keyword {wrong}=. Did you mean {right}="):
        bh.baum_welch(Y, bh.Normal(), 2, **{wrong: 1})


def test_a_keyword_like_no_other_gets_the_list():
    assert "chains=?" in str(unexpected_keyword("chain", ["chains"]))
    assert "lengths, groups" in str(unexpected_keyword("colour", ["lengths", "groups"]))
    assert "Did you mean" not in str(unexpected_keyword("random_seed", ["lengths"]))


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(BadValue(3, np.float64(1.5), "which is odd")))
    assert (str(error), error.row) == ("The observation at row 3 is 1.5, which is odd", 3)


def test_labelled_parameters_from_any_library():
    table = pd.DataFrame(B, ["x", "y"], list("abc"))
    backwards = table.iloc[::-1, ::-1]
    for p in (
        xr.DataArray(backwards),
        xr.DataArray(backwards, dims=("state", "symbol")).T,
        pl.from_pandas(table[list("cab")]),
        pa.table(table[list("cab")].to_dict("list")),
        [table.loc["x"], table.loc["y"][::-1]],
        pl.DataFrame(np.array(B)),
    ):
        hmm = bh.HMM(P, A, bh.Categorical(p, symbols="abc"), states=["x", "y"])
        assert_allclose(hmm.emission.p, B)


def test_parameters_labelled_with_numbers():
    moves = pd.DataFrame(A, [1, 2], [1, 2])
    assert_allclose(bh.HMM(P, moves[[2, 1]], GAUSS.emission).transition, A)
    counts = pd.crosstab([0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 0, 1], normalize="index")
    hmm = bh.HMM(P, counts, GAUSS.emission, states=[1, 0])
    assert_allclose(hmm.transition, [[0.5, 0.5], [0.25, 0.75]])


def test_parameters_as_dicts_or_with_their_rows_named_in_a_column():
    moves = pl.DataFrame({"from": ["y", "x"], "x": [0.2, 0.9], "y": [0.8, 0.1]})
    hmm = bh.HMM({"y": 0.3, "x": 0.7}, moves, GAUSS.emission, states=["x", "y"])
    assert_allclose(hmm.initial, [0.7, 0.3])
    assert_allclose(hmm.transition, [[0.9, 0.1], [0.2, 0.8]])


def test_every_verb_takes_a_panel_whose_dates_start_again():
    index, groups = DAYS[[0, 1, 2, 0, 1, 2]], list("aaabbb")
    y, path = pd.Series(SIX, index), pd.Series([0, 0, 1, 1, 1, 0], index)
    hmm = bh.supervised(y, path, bh.Normal(), groups=groups)
    assert_allclose(hmm.transition, [[0.5, 0.5], [0.5, 0.5]])
    lagged = bh.HMM(P, A, bh.Normal(bh.Regression("1", [[0, 0.5], [4, 0.5]], lags=1), 1))
    found = lagged.path_log_probability(path, y, groups=groups)
    assert found == lagged.path_log_probability(path.to_numpy(), SIX, groups=groups)
    with pm.Model():
        emission, lengths = pm.Normal.dist([0, 4], 1), pm.Data("lengths", [3, 3])
        rv = bh.HiddenMarkov("y", P, A, emission, lengths=lengths, observed=y)
    found = pm.logp(rv, SIX).eval(mode="FAST_COMPILE")
    assert found == pytest.approx(exact(SIX[:3]) + exact(SIX[3:]))


def test_an_enum_of_states_declares_their_order():
    states = pl.Series(["lo", "lo", "hi", "hi", "lo", "hi"], dtype=pl.Enum(["lo", "hi"]))
    assert bh.supervised(SIX, states, bh.Normal()).states == ("lo", "hi")


def test_an_online_filter_matches_a_row_by_name():
    tracker = VECTORS.online()
    tracker.update(xr.DataArray([V[0], U[0]], {"column": ["v", "u"]}))
    tracker.update(pl.DataFrame({"v": V[1], "u": U[1]}))
    tracker.update((U[2], V[2]))
    assert tracker.log_likelihood == pytest.approx(exact_rows())
