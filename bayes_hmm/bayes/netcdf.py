"""Any DataTree as netCDF, including the names, values and attributes that netCDF cannot hold."""

import json
import os
import re
from collections.abc import Hashable, Mapping
from typing import Any, Final
from urllib.parse import unquote

import numpy as np
import pandas as pd
import xarray as xr

from bayes_hmm.bayes.trace import storable
from bayes_hmm.storage import from_json, replacing, to_json

_ENGINE: Final = "h5netcdf"
_PACKED, _ESCAPED = "bayes_hmm_attributes", "bayes_hmm_escaped_"
# Attributes that tell HDF5 or xarray how to read an array.
_RESERVED = re.compile(
    r"_.*|[A-Z_]+|add_offset|bounds|calendar|coordinates|dtype|missing_value|scale_factor|units"
)


def write(groups: Mapping[str, xr.Dataset], path: str | os.PathLike) -> None:
    """Build the file in memory first, since HDF5 crashes the process when a write fails."""
    tree = xr.DataTree.from_dict({name: _writable(group) for name, group in groups.items()})
    content = tree.to_netcdf(engine=_ENGINE)
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def read(path: str | os.PathLike) -> xr.DataTree:
    times = xr.coders.CFDatetimeCoder(time_unit="s")  # Finer if need be. Nanoseconds end at 1677.
    with xr.open_datatree(path, engine=_ENGINE, decode_times=times) as opened:
        groups = opened.load().to_dict()
    return xr.DataTree.from_dict({name: _restored(group) for name, group in groups.items()})


def _writable(group: xr.Dataset) -> xr.Dataset:
    stacked = [dim for dim in group.dims if isinstance(group.indexes.get(dim), pd.MultiIndex)]
    group = group.reset_index(stacked)
    variables = {
        _escaped(name): xr.Variable(
            [_escaped(dim) for dim in x.dims], _values(x), _packed(x.attrs), _checked(x)
        )
        for name, x in group.variables.items()
    }
    coords = {_escaped(name): variables.pop(_escaped(name)) for name in group.coords}
    return xr.Dataset(variables, coords, _packed(group.attrs))


def _restored(group: xr.Dataset) -> xr.Dataset:
    names = [x for x in {*group.variables, *group.dims} if str(x).startswith(_ESCAPED)]
    group = group.rename({x: unquote(str(x).removeprefix(_ESCAPED)) for x in names})
    for attrs in (group.attrs, *[x.attrs for x in group.variables.values()]):
        if _PACKED in attrs:
            for name, text in json.loads(attrs.pop(_PACKED)).items():
                attrs[name] = from_json(text, {})["value"]
    return group


def _escaped(name: Hashable) -> str:
    text = str(name)
    if re.fullmatch(r"[^/\s.][^/]*", text) and text.isprintable():
        return text
    return _ESCAPED + "".join(f"%{byte:02X}" for byte in text.encode(errors="backslashreplace"))


def _checked(x: xr.Variable) -> dict[str, Any]:
    """A checksum, so that a flipped bit is an error and not another number."""
    return {"fletcher32": True} if x.dtype.kind in "iuf" and x.ndim and x.size else {}


def _values(x: xr.Variable) -> np.ndarray:
    """Numbers, times or else text."""
    values = x.to_numpy()
    if values.dtype.kind == "f":
        return values if values.itemsize in (4, 8) else values.astype(np.float64)
    if values.dtype.kind in "biumM":
        return values
    flat = storable(pd.Index(values.ravel().tolist(), tupleize_cols=False), unique=False).to_numpy()
    if flat.dtype == object:
        flat = np.array([_encodable(text) for text in flat], object if flat.size else str)
    return flat.reshape(values.shape)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")


def _packed(attrs: Mapping) -> dict[str, Any]:
    """Those that netCDF holds as they are, and one more with the rest as JSON."""
    plain = {name: x for name, x in attrs.items() if _is_plain(name, x)}
    rest = {str(name): _as_json(x) for name, x in attrs.items() if name not in plain}
    return plain | {_PACKED: json.dumps(rest)} if rest else plain


def _is_plain(name: Any, value: Any) -> bool:
    if not isinstance(name, str) or not name.isidentifier() or _RESERVED.fullmatch(name):
        return False
    if isinstance(value, str):
        return type(value) is str and value == _encodable(value)
    if isinstance(value, list):  # As ArviZ's `sample_dims` is.
        return 1 < len(value) < 100 and all(type(x) is str and _is_plain(name, x) for x in value)
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and 1 < value.size < 1000 and value.dtype in (np.int64, np.float64)
    return isinstance(value, float | np.integer) or (type(value) is int and abs(value) < 2**63)


def _as_json(value: Any) -> str:
    """As text, if nothing better would load again."""
    try:
        text = to_json({"value": value})
        from_json(text, {})
    except Exception:
        return to_json({"value": str(value)})
    return text
