"""Values as JSON's types, and back. Anything that JSON has no type for is a dict with a "type"."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields
from datetime import date, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from dateutil import tz

from bayes_hmm import emissions
from bayes_hmm.emissions import Family
from bayes_hmm.parameters.specs import Rates, Regression, Shared

_FAMILIES: dict[str, type] = {
    name: getattr(emissions, name) for name in emissions.__all__ if name != "Family"
}

type Makers = Mapping[str, Callable[[Any], Any]]


def plain(x: Any) -> Any:
    """`x` in JSON's types. What would not come back equal is refused."""
    if isinstance(x, np.generic) and x.dtype.kind not in "mM":
        x = x.item()
    if isinstance(x, float) and not np.isfinite(x):
        return _typed("float", str(x))
    if x is None or isinstance(x, str | int | float):
        return x
    if isinstance(x, list):
        return [plain(item) for item in x]
    if isinstance(x, np.ndarray):
        values = x.tolist()
        finite = x.dtype.kind in "biuf" and np.isfinite(x).all()
        return {"type": "array", "value": values if finite else plain(values)}
    if isinstance(x, tuple):
        return _typed("tuple", list(x))
    if isinstance(x, dict):
        return {"type": "dict", "value": _by_name(x)}
    if isinstance(x, pd.DataFrame):
        columns = [[name, column.tolist(), _levels(column)] for name, column in x.items()]
        return _typed("table", columns) | {"rows": len(x)}
    if isinstance(x, Rates | Regression | Shared):
        given = {field.name: getattr(x, field.name) for field in fields(x)}
        return {"type": type(x).__name__, "value": _by_name(given)}
    if isinstance(x, Family):
        name = type(x).__name__
        kind = "family" if _FAMILIES.get(name) is type(x) else "own family"
        return {"type": kind, "name": name, "value": _by_name(x.arguments())}
    return _plain_index(x) if isinstance(x, pd.Index) else _plain_label(x)


def _typed(kind: str, value: Any) -> dict[str, Any]:
    return {"type": kind, "value": plain(value)}


def _by_name(items: Mapping) -> dict[str, Any]:
    for key in (key for key in items if not isinstance(key, str)):
        raise TypeError(f"Cannot save the key {key!r}, which is not text")
    return {name: plain(item) for name, item in items.items()}


def _levels(column: pd.Series) -> list | None:
    return column.cat.categories.tolist() if column.dtype == "category" else None


def _plain_label(x: Any) -> Any:
    if pd.isna(x) is True:
        return None
    if type(x) is date:
        return _typed("date", x.isoformat())
    if isinstance(x, date | np.datetime64 | timedelta | np.timedelta64):
        return _typed("time", _ticks(pd.Index([x])))
    if isinstance(x, pd.Period):
        return _typed("period", [x.ordinal, x.freqstr])
    if isinstance(x, pd.Interval):
        return _typed("interval", [x.left, x.right, x.closed])
    raise TypeError(f"Cannot save {x!r}: labels must be text, numbers, dates or tuples of those")


def _plain_index(x: pd.Index) -> dict[str, Any]:
    if isinstance(x, pd.RangeIndex):
        return _typed("range", [x.start, x.stop, x.step, x.name])
    if isinstance(x, pd.DatetimeIndex | pd.TimedeltaIndex):
        return _typed("times", [*_ticks(x), x.name, _frequency(x)])
    if isinstance(x, pd.MultiIndex):
        return _typed("levels", [x.get_level_values(level) for level in range(x.nlevels)])
    if isinstance(x, pd.CategoricalIndex):
        return _typed("categories", [x.codes.tolist(), x.categories, x.ordered, x.name])
    if isinstance(x.dtype, pd.ArrowDtype):
        x = x.astype(object)
    # Other types are inferred from the labels.
    dtype = str(x.dtype) if x.dtype == object or x.dtype.kind in "biuf" else None
    return _typed("labels", [x.tolist(), dtype, x.name])


def _ticks(times: Any) -> list:
    """As counts of the unit, since text cannot hold every year or offset."""
    if not isinstance(times, pd.DatetimeIndex | pd.TimedeltaIndex):
        raise TypeError(f"Cannot save {times[0]!r}, a time that pandas cannot hold")
    zone = getattr(times, "tz", None)
    return [times.asi8.tolist(), f"{times.dtype.kind}8[{times.unit}]", zone and _zone_name(zone)]


def _frequency(times: Any) -> str | None:
    with suppress(ValueError):  # Only some frequencies have a name.
        if times.freq and pd.tseries.frequencies.to_offset(times.freqstr) == times.freq:
            return times.freqstr
    return None


def _zone_name(zone: tzinfo) -> list:
    if isinstance(zone, tz.tzlocal):
        return ["local"]
    if (offset := zone.utcoffset(None)) is not None and isinstance(zone, timezone | tz.tzoffset):
        kind = "offset" if isinstance(zone, timezone) else "dateutil offset"
        return [kind, offset.total_seconds(), zone.tzname(None)]
    if offset is not None and not isinstance(zone, ZoneInfo):
        return ["offset", offset.total_seconds(), None]
    found = named_zone(str(zone))
    try:
        time_zone(*found)
    except (ValueError, KeyError):
        raise ValueError(
            f"Cannot save times in the zone {zone!r}, which has no standard name. Convert them, "
            'as in index.tz_convert("UTC")'
        ) from None
    return found


def named_zone(text: str) -> list:
    """From how a zone prints, which for dateutil's is the path of its file."""
    file = re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)", text)
    return ["dateutil", file[1]] if file else ["named", text]


def time_zone(kind: str, key: Any = None, name: str | None = None) -> tzinfo | None:
    if kind == "local":
        return tz.tzlocal()
    if kind == "dateutil offset":
        return tz.tzoffset(name, key)
    if kind == "offset":
        unnamed = timezone(timedelta(seconds=key))
        return unnamed if name in (None, str(unnamed)) else timezone(timedelta(seconds=key), name)
    zone = ZoneInfo(key)  # It refuses paths, which dateutil would open.
    return tz.gettz(key) if kind == "dateutil" else zone


def _times(
    ticks: list, dtype: str, zone: list | None, name: Any = None, frequency: str | None = None
) -> Any:
    if not re.fullmatch(r"[mM]8\[[mun]?s\]", dtype):
        raise ValueError(f"{dtype!r} is no type of time")
    times: Any = pd.Index(np.array(ticks, np.int64).view(dtype), name=name, tupleize_cols=False)
    times = times.tz_localize("UTC").tz_convert(time_zone(*zone)) if zone else times
    return type(times)(times, freq=frequency)


def _array(values: Any) -> np.ndarray:
    """Text stays as objects, or else one long word would widen every entry."""
    objects = np.array(values, object)
    kind = pd.api.types.infer_dtype(objects.ravel(), skipna=False)
    return objects if kind in ("string", "mixed", "mixed-integer") else np.array(values)


def _table(columns: list, rows: int) -> pd.DataFrame:
    found: dict[str, Any] = {}
    for name, values, levels in columns:
        if not isinstance(values, list) or len(values) != rows:
            raise ValueError(f"its column {name!r} does not have {rows} rows")
        found[name] = pd.Series(values, dtype=object)
        if levels is not None:
            found[name] = pd.Categorical(found[name], levels, ordered=True)
        elif len(set(map(type, values))) == 1:  # Or else long integers would become floats.
            found[name] = found[name].infer_objects()
    return pd.DataFrame(found)


MAKERS: Makers = {
    "float": float,
    "array": _array,
    "tuple": tuple,
    "dict": dict,
    "date": lambda text: date.fromisoformat(text[:10]),
    "time": lambda parts: _times(*parts)[0],
    "period": lambda parts: pd.Period(ordinal=parts[0], freq=parts[1]),
    "interval": lambda parts: pd.Interval(*parts),
    "range": lambda parts: pd.RangeIndex(*parts[:3], name=parts[3]),
    "times": lambda parts: _times(*parts),
    "levels": pd.MultiIndex.from_arrays,
    "categories": lambda x: pd.CategoricalIndex(pd.Categorical.from_codes(*x[:3]), name=x[3]),
    "labels": lambda parts: _labels(*parts),
    "Rates": lambda given: Rates(**given),
    "Regression": lambda given: Regression(**given),
    "Shared": lambda given: Shared(**given),
}


def _labels(labels: list, dtype: str | None, name: Any) -> pd.Index:
    if dtype and not re.fullmatch(r"object|bool(ean)?|(u?int|float)\d\d?", dtype.lower()):
        raise ValueError(f"{dtype!r} is no type of label")
    return pd.Index(labels, dtype, name=name, tupleize_cols=False)


def _complete(family: Family) -> Family:
    """A count of symbols costs a file nothing, so it must not size an array that the file lacks."""
    for name, slot in family.slots().items():
        needed = math.prod(axis.size for axis in slot.axes)
        if not isinstance(slot.spec, Regression) and np.size(slot.spec) < needed:
            raise ValueError(f"its {name} is incomplete")
    return family


def rebuilt(x: Any, own_families: Mapping[str, type], makers: Makers = MAKERS) -> Any:
    """The inverse of `plain`. It builds only the classes that it is given or knows."""
    if isinstance(x, list):
        flat = not any(isinstance(item, list | dict) for item in x)
        return x if flat else [rebuilt(item, own_families, makers) for item in x]
    if not isinstance(x, dict):
        return x
    kind, value = x["type"], x["value"]
    if isinstance(value, dict):
        value = {name: rebuilt(item, own_families, makers) for name, item in value.items()}
    else:
        value = rebuilt(value, own_families, makers)
    if kind in ("family", "own family"):
        known = _FAMILIES if kind == "family" else own_families
        if x["name"] not in known:
            raise ValueError(
                f"it uses the family {x['name']!r}. Pass that class: bh.load(path, families=[...])"
            )
        return _complete(known[x["name"]](**value))
    if kind == "table":
        return _table(value, x["rows"])
    if kind not in makers:
        raise ValueError(f"it holds the unknown type {kind!r}")
    return makers[kind](value)
