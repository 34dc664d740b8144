"""The values of ``times=`` in a form that can be subtracted."""

from datetime import date, timedelta

import numpy as np
import pandas as pd

_MONTH = np.timedelta64(2_629_800, "s")  # A twelfth of 365.25 days.


def as_times(values: np.ndarray) -> tuple[np.ndarray, bool]:
    """As NumPy times or numbers, and whether they had a time zone."""
    if values.dtype.kind in "mM" and np.datetime_data(values.dtype)[0] in ("Y", "M"):
        # NumPy will not compare these with days, since their lengths vary.
        is_dates = values.dtype.kind == "M"
        return values.astype("M8[s]") if is_dates else values / np.timedelta64(
            1, "M"
        ) * _MONTH, False
    if values.dtype != object:
        return values, False
    known = values[~pd.isna(values)]
    types = set(map(type, known))
    kinds = {_kind(x) for x in types}
    if len(kinds) > 1 and kinds != {"numbers", "text"}:
        raise ValueError(f"The times are a mixture of {' and '.join(sorted(kinds))}")
    if kinds == {"durations"}:
        return pd.to_timedelta(values).to_numpy(), False
    if kinds != {"timestamps"}:
        return values, False
    zoned = {getattr(x, "tzinfo", None) is not None for x in known}
    if len(zoned) > 1:
        raise ValueError("Some of the times have a time zone and some do not")
    if pd.Period in types:
        values = np.array([x.start_time if isinstance(x, pd.Period) else x for x in values])
    return pd.to_datetime(values, utc=True).tz_localize(None).to_numpy(), True in zoned


def _kind(of: type) -> str:
    if issubclass(of, date | np.datetime64 | pd.Period):
        return "timestamps"
    if issubclass(of, timedelta | np.timedelta64):
        return "durations"
    return "text" if issubclass(of, str) else "numbers"
