"""Saving loses no work, and a damaged file is refused by name."""

import copy
import datetime as dt
import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import bayes_hmm as bh
from bayes_hmm.bayes import netcdf
from tests.bayes.helpers import Y, quick_fit

DATA = Path(__file__).parents[1] / "data"
# It has every kind of array: codes, gaps, an order of rows, known states, times and covariates.
PANEL = DATA / "format-1-panel.nc"
WITH_A_FULL_DISK = """
import os, resource, sys
import bayes_hmm as bh
posterior = bh.load(sys.argv[1])
soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
for limit in (0, 1000, 20_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
    try:
        posterior.save(sys.argv[1])
    except OSError as error:
        print(os.strerror(error.errno))
resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
posterior.save(sys.argv[2])
"""


@pytest.fixture
def posterior():
    return bh.load(DATA / "format-1.nc")


def reloaded(posterior, folder):
    posterior.save(folder / "again.nc")
    return bh.load(folder / "again.nc")


@pytest.mark.skipif(sys.platform == "win32", reason="There is no limit on file size to set")
def test_a_failed_write_leaves_everything_whole(posterior, tmp_path):
    old, new = tmp_path / "old.nc", tmp_path / "new.nc"
    old.write_bytes(before := (DATA / "format-1.nc").read_bytes())
    command = [sys.executable, "-c", WITH_A_FULL_DISK, old, new]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert run.stdout.splitlines() == ["File too large"] * 3
    assert old.read_bytes() == before
    assert set(tmp_path.iterdir()) == {old, new}
    assert_array_equal(bh.load(new).smooth(), posterior.smooth())


def test_attributes_of_any_type_are_kept(posterior, tmp_path):
    kept = {
        "none": None,
        "flag": True,
        "settings": {"a": [1, "b"], "c": (2.5, None)},
        "when": dt.date(2020, 1, 2),
        "huge": 2**80,
        "text": "a\0b" + "long" * 50_000,
        "empty": [],
        "a/b": 1,
        "": 2,
        "NAME": "reserved by HDF5",
        "_FillValue": "reserved by netCDF",
        "scale_factor": 2.0,
        "units": "days since birth",
        "coordinates": 3,
    }
    odd = {"path": Path("a"), "function": len, 7: 1 + 2j}
    idata = posterior.idata
    draws = idata.posterior["mu"].to_numpy().copy()
    for x in (idata, idata.posterior, idata.posterior["mu"], idata.posterior["draw"]):
        x.attrs.update(kept | odd)
    idata = reloaded(posterior, tmp_path).idata
    expected = kept | {str(name): str(x) for name, x in odd.items()}
    for x in (idata, idata.posterior, idata.posterior["mu"], idata.posterior["draw"]):
        assert {name: x.attrs[name] for name in expected} == expected
    assert_array_equal(idata.posterior["mu"], draws)


def test_added_groups_and_variables_are_kept(posterior, tmp_path):
    idata, days = posterior.idata, pd.date_range("2020-01-01", periods=2, tz="Asia/Tokyo")
    total = idata.log_likelihood["y"].sum("time", keep_attrs=True)
    idata["derived/nested"] = xr.Dataset({"y": total})
    idata["bayes_hmm"] = xr.Dataset({"mine": 1.5})
    idata["notes"] = xr.Dataset(attrs={"by": "me"})
    idata["stacked"] = idata.posterior.to_dataset()[["mu"]].stack(sample=("chain", "draw"))
    odd = {
        "mixed": np.array([1, "a"], object),
        "gaps": np.array([1.5, None], object),
        "half": np.array([1.5, 2], np.float16),
        "complex": np.array([1j, 2]),
        "flags": np.array([True, False]),
        "kind": pd.Categorical(["a", "b"]),
        "nullable": pd.array([1, None]),
        "zoned": days,
        ".": [1, 2],
        3: [3, 4],
    }
    idata["odd"] = xr.Dataset({name: ("a/b", x) for name, x in odd.items()})
    loaded = reloaded(posterior, tmp_path).idata
    assert_allclose(loaded["derived/nested/y"], total)
    assert (loaded["bayes_hmm/mine"].item(), loaded["notes"].attrs) == (1.5, {"by": "me"})
    assert_array_equal(loaded["stacked/mu"], idata["stacked/mu"])
    assert_array_equal(loaded["stacked/draw"], idata["stacked/draw"])
    found = loaded["odd"].to_dataset()
    assert dict(found.sizes) == {"a/b": 2}
    expected = [["1", "a"], [1.5, np.nan], [1.5, 2], ["1j", "(2+0j)"], [True, False], ["a", "b"]]
    expected += [[1, np.nan], days.tz_convert(None), [1, 2], [3, 4]]
    for name, values in zip(odd, expected, strict=True):
        assert_array_equal(found[str(name)], values)


def test_thinned_draws_in_idata_still_load(posterior, tmp_path):
    posterior.idata["posterior"] = posterior.idata.posterior.to_dataset().isel(draw=slice(2))
    loaded = reloaded(posterior, tmp_path)
    assert loaded.idata.posterior.sizes["draw"] == 2
    assert_array_equal(loaded.smooth(), posterior.smooth())


def test_a_flipped_bit_in_the_draws_is_noticed(posterior, tmp_path):
    posterior.save(path := tmp_path / "flipped.nc")
    content = bytearray(path.read_bytes())
    content[content.rindex(posterior._draws.stored["mu"].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="flipped.nc"):
        bh.load(path)


@pytest.mark.slow
def test_a_panel_saved_by_the_first_release_keeps_its_numbers(tmp_path):
    posterior = bh.load(PANEL)
    assert posterior.log_likelihood() == pytest.approx(-45.989554115581385, rel=1e-12)
    assert reloaded(posterior, tmp_path).smooth().equals(posterior.smooth())


def test_data_that_would_now_be_refused_still_loads(posterior, tmp_path):
    posterior._dataset.given.index = [pd.date_range("2020-01-01", periods=50)[::-1]]
    assert reloaded(posterior, tmp_path).smooth().equals(posterior.smooth())


def test_terminal_states_are_saved(tmp_path):
    y, last = Y.copy(), np.arange(200) % 50 == 49
    y[last] = np.nan
    data = {"lengths": [50] * 4, "known_states": np.where(last, "dead", None)}
    states = ["low", "high", "dead"]
    posterior = quick_fit(y, bh.Normal(), states=states, terminal=["dead"], draws=10, **data)
    loaded = reloaded(posterior, tmp_path)
    assert loaded.terminal == loaded.modes[0][1].terminal == ("dead",)
    assert_allclose(loaded.smooth()[:, 2], last, atol=1e-12)
    assert_allclose(loaded.log_likelihood(y, **data), posterior.log_likelihood(), rtol=1e-12)
    for x in (posterior, loaded):
        assert x.idata.posterior["mu"].isnull().mean(("chain", "draw")).values.tolist() == [0, 0, 1]


def test_priors_are_saved_for_sensitivity(posterior, tmp_path):
    fitted = quick_fit(Y, bh.Normal(), 2)
    pd.testing.assert_frame_equal(reloaded(fitted, tmp_path).sensitivity(), fitted.sensitivity())
    with pytest.raises(ValueError, match="saved without its priors"):
        reloaded(posterior, tmp_path).sensitivity()


@functools.cache
def panel(group):
    return netcdf.read(PANEL)[group].to_dataset()


def with_array(folder, name, array):
    """The panel's file, with another array of that name or with none."""
    own = panel("bayes_hmm").drop_vars(name)
    if array is not None:
        own[name] = [f"axis{axis}" for axis in range(array.ndim)], array
    groups = {"posterior": panel("posterior")[["initial"]], "bayes_hmm": own}
    xr.DataTree.from_dict(groups).to_netcdf(folder / "damaged.nc")
    return folder / "damaged.nc"


def loads_or_is_refused(path):
    try:
        posterior = bh.load(path)
    except ValueError as error:
        assert path.name in str(error)  # noqa: PT017
        return False
    data = posterior._dataset.data
    assert (data.lengths > 0).all()
    assert np.isin(np.nan_to_num(data.raw.values[:, 0]), [0, 1]).all()
    for name, x in posterior._draws[0].items():
        assert x.shape == posterior._structure.variables[name].shape
    assert sorted(data.in_given_order(np.arange(data.n_steps))) == list(range(data.n_steps))
    return True


def with_entry(x, at, value):
    x = x.astype(np.float64 if x.dtype.kind == "f" or isinstance(value, float) else np.int64)
    x.flat[at % x.size] = value
    return x


RESHAPES = st.sampled_from(
    [
        lambda x: None,
        lambda x: x[:0],
        lambda x: x[1:],
        lambda x: x[::-1],
        lambda x: x[None],
        lambda x: x[..., None],
        lambda x: x[..., :1],
        lambda x: x.T,
        lambda x: x.ravel(),
        lambda x: np.array(x.flat[0]),
        lambda x: np.concatenate([x, x], axis=-1),
        lambda x: x.astype(str),
        lambda x: x.astype(np.float32),
        lambda x: x > 0,
    ]
)
NUMBERS = st.sampled_from([-1, 0, 2, 3, 40, 2**31, 2**63 - 1, -(2**63), 0.5, 1e300, np.inf, np.nan])
EDITS = st.builds(lambda at, value: lambda x: with_entry(x, at, value), st.integers(0, 99), NUMBERS)
JSON_VALUES = st.one_of(
    st.sampled_from(
        [None, True, -1, 0, 1, 10**30, 0.5, "", "x", "O", "list", "stack", [], [[]], {}]
    ),
    st.just({"type": "range", "value": [0, 10**18, 1, None]}),
    st.just({"type": "array", "value": [[1.0]]}),
)


def fuzzed(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@fuzzed(20)
@given(data=st.data())
def test_any_damaged_array_loads_or_is_refused(tmp_path_factory, data):
    name = data.draw(st.sampled_from(sorted(panel("bayes_hmm").data_vars)))
    damaged = data.draw(RESHAPES | EDITS)(panel("bayes_hmm")[name].to_numpy())
    loads_or_is_refused(with_array(tmp_path_factory.getbasetemp(), name, damaged))


@fuzzed(20)
@given(data=st.data())
def test_any_damaged_json_loads_or_is_refused(tmp_path_factory, data):
    node = document = json.loads(panel("bayes_hmm")["json"].to_numpy().tobytes())
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        deeper = isinstance(node[key], list | dict) and node[key] and data.draw(st.integers(0, 4))
        if not deeper:
            break
        node = node[key]
    if data.draw(st.integers(0, 4)):
        node[key] = copy.deepcopy(data.draw(JSON_VALUES))
    else:
        del node[key]
    text = np.frombuffer(json.dumps(document).encode(), np.uint8)
    loads_or_is_refused(with_array(tmp_path_factory.getbasetemp(), "json", text))


def test_codes_and_orders_out_of_range_are_refused(tmp_path):
    own = panel("bayes_hmm")
    assert loads_or_is_refused(with_array(tmp_path, "json", own["json"].to_numpy()))
    assert np.isnan(own["data_y"][0, 1])  # So the first code lies in a row with a gap.
    for name in ("data_y", "data_order", "data_known_states"):
        for value in (-1, 10**9):
            damaged = with_entry(own[name].to_numpy(), 0, value)
            assert not loads_or_is_refused(with_array(tmp_path, name, damaged))


@fuzzed(20)
@given(share=st.floats(0, 1, exclude_max=True))
def test_any_truncated_file_is_refused(tmp_path_factory, share):
    content, path = (DATA / "format-1.nc").read_bytes(), tmp_path_factory.mktemp("cut") / "cut.nc"
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match="cut.nc"):
        bh.load(path)
