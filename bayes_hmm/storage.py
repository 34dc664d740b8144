"""Models as versioned JSON. Loading builds only known classes from plain data, and runs no code."""

import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_hmm import emissions
from bayes_hmm.emissions import Family
from bayes_hmm.hmm import HMM
from bayes_hmm.parameters.specs import Rates, Regression, Shared

FORMAT, VERSION = "bayes_hmm", 1
_HDF5 = b"\x89HDF"
_SPECS: dict[str, type] = {kind.__name__: kind for kind in (Rates, Regression, Shared)}
_FAMILIES: dict[str, type] = {
    name: getattr(emissions, name) for name in emissions.__all__ if name != "Family"
}


class NewerFormat(ValueError):
    """The file was written by a later release."""


def load(
    path: str | os.PathLike, families: Iterable[type] | type = (), *, model: Any = None
) -> Any:
    """Read a file written by `HMM.save` or `Posterior.save`.

    Parameters
    ----------
    path : path
    families : class or list of classes, optional
        Your own `Family` subclasses, if the model uses any.
    model : pymc.Model, optional
        For the posterior of a hand-written model that has no equivalent among the families.

    Returns
    -------
    HMM or Posterior
    """
    own = {kind.__name__: kind for kind in ([families] if isinstance(families, type) else families)}
    with open(path, "rb") as file:
        is_posterior = file.read(len(_HDF5)) == _HDF5
    try:
        if is_posterior:
            from bayes_hmm.bayes.storage import load_posterior

            return load_posterior(path, own, model)
        parts = from_json(Path(path).read_bytes(), own)
        return HMM(parts["initial"], parts["transition"], parts["emission"], parts["states"])
    except NewerFormat as error:
        raise NewerFormat(f"{os.fspath(path)} {error}") from None
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        IndexError,
        OSError,
        RecursionError,
    ) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"Cannot load {os.fspath(path)}, which is damaged or needs more: {cause}"
        ) from error


def save_hmm(hmm: HMM, path: str | os.PathLike) -> None:
    text = to_json(
        {name: getattr(hmm, name) for name in ("states", "initial", "transition", "emission")}
    )
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def replacing(path: str | os.PathLike) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only when it is complete."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {os.fspath(path)}: its folder does not exist")
    temporary = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        yield temporary
        with open(temporary, "r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def to_json(parts: dict[str, Any]) -> str:
    document = {"format": FORMAT, "version": VERSION} | {
        name: _plain(x) for name, x in parts.items()
    }
    lines = [
        f"  {json.dumps(name)}: {json.dumps(x, allow_nan=False)}" for name, x in document.items()
    ]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def from_json(text: str | bytes, own_families: dict[str, type]) -> dict[str, Any]:
    document = json.loads(text)
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise ValueError("it is not a bayes_hmm file")
    if (version := document.pop("version")) > VERSION:
        raise NewerFormat(
            f"has the newer format version {version}; this release reads up to {VERSION}. "
            "Upgrade bayes-hmm."
        )
    if version != VERSION:
        raise ValueError(f"there is no format version {version}")
    return {name: _rebuilt(x, own_families) for name, x in document.items()}


def _plain(x: Any) -> Any:
    """Anything that JSON has no type for is a dict with a "type"."""
    if isinstance(x, np.generic) and x.dtype.kind not in "mM":
        x = x.item()
    if isinstance(x, float) and not np.isfinite(x):
        return {"type": "float", "value": str(x)}
    if x is None or isinstance(x, str | int | float):
        return x
    if isinstance(x, np.ndarray):
        values = x.tolist()
        return {
            "type": "array",
            "value": values if x.dtype.kind in "biuf" and np.isfinite(x).all() else _plain(values),
        }
    if isinstance(x, list):
        return [_plain(item) for item in x]
    if isinstance(x, tuple):
        return {"type": "tuple", "value": _plain(list(x))}
    if isinstance(x, dict):
        return {"type": "dict", "value": {name: _plain(item) for name, item in x.items()}}
    if isinstance(x, date | np.datetime64) and x is not pd.NaT:
        kind = "date" if type(x) is date else "timestamp"
        return {"type": kind, "value": pd.Timestamp(x).isoformat()}
    if isinstance(x, pd.RangeIndex):
        return {"type": "range", "value": _plain([x.start, x.stop, x.step, x.name])}
    if isinstance(x, pd.Index):
        zone = x.tz if isinstance(x, pd.DatetimeIndex) else None
        return {"type": "index", "value": _plain([x.tolist(), list(x.names), zone and str(zone)])}
    if isinstance(x, pd.Period):
        return {"type": "period", "value": [x.ordinal, x.freqstr]}
    if isinstance(x, pd.Timedelta):
        return {"type": "duration", "value": x.isoformat()}
    if x is pd.NaT or x is pd.NA:
        return None
    if isinstance(x, pd.Interval):
        return {"type": "interval", "value": _plain([x.left, x.right, x.closed])}
    if isinstance(x, pd.DataFrame):
        columns = [[name, column.tolist(), _levels(column)] for name, column in x.items()]
        return {"type": "table", "rows": len(x), "value": _plain(columns)}
    if isinstance(x, Rates | Regression | Shared):
        given = {field.name: getattr(x, field.name) for field in fields(x)}
        return {"type": type(x).__name__, "value": _plain(given)["value"]}
    if isinstance(x, Family):
        name, own = type(x).__name__, _FAMILIES.get(type(x).__name__) is not type(x)
        return {
            "type": "own family" if own else "family",
            "name": name,
            "value": _plain(x.arguments())["value"],
        }
    raise TypeError(f"Cannot save {x!r}: labels must be text, numbers, dates or tuples of those")


def _levels(column: pd.Series) -> list | None:
    return column.cat.categories.tolist() if column.dtype == "category" else None


def _rebuilt(x: Any, own_families: dict[str, type]) -> Any:
    if isinstance(x, list):
        flat = not any(isinstance(item, list | dict) for item in x)
        return x if flat else [_rebuilt(item, own_families) for item in x]
    if not isinstance(x, dict):
        return x
    kind, value = x["type"], x["value"]
    if isinstance(value, dict):
        value = {name: _rebuilt(item, own_families) for name, item in value.items()}
    else:
        value = _rebuilt(value, own_families)
    if kind in ("family", "own family"):
        known = _FAMILIES if kind == "family" else own_families
        if x["name"] not in known:
            raise ValueError(
                f"it uses the family {x['name']!r}. Pass that class: bh.load(path, families=[...])"
            )
        return known[x["name"]](**value)
    if kind == "table":
        columns = {
            name: values if levels is None else pd.Categorical(values, levels, ordered=True)
            for name, values, levels in value
        }
        return pd.DataFrame(columns, index=range(x["rows"]))
    if kind in _SPECS:
        return _SPECS[kind](**value)
    makers: dict[str, Any] = {
        "float": float,
        "array": np.array,
        "tuple": tuple,
        "dict": dict,
        "timestamp": pd.Timestamp,
        "date": lambda text: pd.Timestamp(text).date(),
        "range": lambda parts: pd.RangeIndex(*parts[:3], name=parts[3]),
        "index": lambda parts: _index(*parts),
        "period": lambda parts: pd.Period(ordinal=parts[0], freq=parts[1]),
        "duration": pd.Timedelta,
        "interval": lambda parts: pd.Interval(*parts),
    }
    return makers[kind](value)


def _index(labels: list, names: list, zone: str | None) -> pd.Index:
    index = (
        pd.to_datetime(labels, utc=True).tz_convert(zone)
        if zone
        else pd.Index(labels, tupleize_cols=len(names) > 1)
    )
    return index.set_names(names)
