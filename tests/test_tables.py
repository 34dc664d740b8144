"""Every library's tables give what pandas gives."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

from bayes_hmm.data import read
from bayes_hmm.data.tables import as_frame

COLUMNS = {"b": [1.5, 2.5, 0.5], "a": [3.0, 1.0, 2.0]}
TABLES = {
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "arrow": pa.table,
    "batch": pa.record_batch,
    "arrow_backed": lambda x: pa.table(x).to_pandas(types_mapper=pd.ArrowDtype),
    "dataset": lambda x: xr.Dataset({k: ("t", v) for k, v in x.items()}),
    "array": lambda x: xr.DataArray(list(x.values()), {"c": list(x)}, ("c", "t")),
    "structured": lambda x: pd.DataFrame(x).to_records(index=False),
    "dict": dict,
    "series": lambda x: {k: pd.Series(v) for k, v in x.items()},
    "polars_series": lambda x: {k: pl.Series(v) for k, v in x.items()},
    "records": lambda x: pd.DataFrame(x).to_dict("records"),
}


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_any_table_is_read_by_name(make):
    assert as_frame(make(COLUMNS), "table").to_dict("list") == COLUMNS
    assert read(np.zeros(3), 0, covariates=make(COLUMNS)).covariates.to_dict("list") == COLUMNS


@pytest.mark.parametrize(
    "convert",
    [lambda x: x, pl.DataFrame.to_arrow, lambda x: x.to_pandas(use_pyarrow_extension_array=True)],
)
def test_columns_keep_their_meaning(convert):
    table = pl.DataFrame(
        {
            "level": pl.Series(["low", None, "high"], dtype=pl.Enum(["low", "high"])),
            "id": [2**60, None, 2**60 + 1],
            "price": [Decimal("1.5"), None, Decimal("2.25")],
            "at": pl.Series([0, 3600_000, None]).cast(pl.Datetime("ms", "Asia/Tokyo")),
        }
    )
    frame = as_frame(convert(table), "table")
    assert frame["level"].cat.categories.tolist() == ["low", "high"]
    assert frame["level"].cat.codes.tolist() == [0, -1, 1]
    assert frame["id"].tolist() == [2**60, pd.NA, 2**60 + 1]
    np.testing.assert_array_equal(frame["price"].to_numpy(), [1.5, np.nan, 2.25], strict=True)
    assert frame["at"].dt.hour.tolist()[:2] == [9, 10]


def test_group_names_say_which_columns_they_came_from():
    table = pd.DataFrame({"id": ["b", "a", "b"], "day": [1, 1, 1]})
    y = np.zeros(3)
    assert read(y, 0, groups="id", covariates=table).names.names == ["id"]
    assert read(y, 0, groups=table["id"]).names.names == ["id"]
    assert read(y, 0, groups=pl.from_pandas(table)["id"]).names.names == ["id"]
    assert read(y, 0, groups=table["id"].astype(pd.ArrowDtype(pa.string()))).names.names == ["id"]
    assert read(y, 0, groups=["b", "a", "b"]).names.names == [None]
    names = read(y, 0, groups=pl.from_pandas(table)).names
    assert (names.names, names.tolist()) == (["id", "day"], [("b", 1), ("a", 1)])


def test_groups_times_and_known_states_may_name_a_column():
    table = pd.DataFrame({"id": ["b", "a", "b"], "t": [1, 5, 2], "abc": ["x", None, "y"]})
    y = np.zeros(3)
    assert not read(y, 0, covariates=table, groups=table["id"]).covariates_named
    for named in ({"groups": "id"}, {"times": "t"}, {"known_states": "abc"}):
        assert read(y, 0, covariates=table, **named).covariates_named
    data = read(y, 0, covariates=table, groups="id", times="t", known_states="abc")
    assert (data.times.tolist(), data.known_states[:2].tolist()) == ([1, 2, 5], ["x", "y"])
    assert read(y, 0, known_states="xyx").known_states.tolist() == [b"x", b"y", b"x"]
    with pytest.raises(ValueError, match="times='when' is not a column"):
        read(y, 0, covariates=table, times="when")


def test_a_copy_does_not_follow_the_callers_edits():
    y, x, times, known, labels = (np.arange(3.0) for _ in range(5))
    series = pd.Series(y, pd.Index(labels, copy=False), copy=False)
    table = pd.DataFrame({"x": x}, copy=False)
    data = read(series, 0, covariates=table, times=times, known_states=known).copy()
    for array in (y, x, times, known, labels):
        array += 10
    for kept in (
        data.raw.values,
        data.covariates["x"],
        data.times,
        data.known_states,
        data.labels(),
    ):
        assert kept.tolist() == [0, 1, 2]
