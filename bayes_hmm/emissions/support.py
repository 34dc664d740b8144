"""The values that a family's observations may take."""

from typing import NamedTuple

import numpy as np

from bayes_hmm.data.values import as_numbers, extent, refuse

_BIG = float(np.finfo(np.float64).max)
_TINY = float(np.finfo(np.float64).smallest_subnormal)


class Support(NamedTuple):
    """The closed range of valid observations.

    Parameters
    ----------
    low, high : float
    description : str
        Completes "The observation is ..., but must be".
    discrete : bool
        Whether only whole numbers are valid.
    """

    low: float = -_BIG
    high: float = _BIG
    description: str = "finite"
    discrete: bool = False

    def check(self, values: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the observations as numbers, and the greatest of them."""
        values = as_numbers(values)
        low, high = extent(values)
        fractional = self.discrete and values.dtype.kind == "f"
        if low < self.low or high > self.high or fractional:
            least, most = np.float64(self.low), np.float64(self.high)
            refuse(
                values,
                lambda x: (x < least) | (x > most) | (fractional & (np.floor(x) < x)),
                f"but must be {self.description}",
            )
        return values, high


REAL = Support()
POSITIVE = Support(_TINY, description="positive and finite (bh.HurdleGamma allows zeros)")
NON_NEGATIVE = Support(0.0, description="finite and not negative")
UNIT_INTERVAL = Support(_TINY, float(np.nextafter(1, 0)), "strictly between 0 and 1")
RADIANS = Support(-2 * np.pi - 1e-3, 2 * np.pi + 1e-3, "an angle in radians (see np.deg2rad)")
COUNTS = Support(0, 2.0**53, "a whole number, zero or more", discrete=True)
BINARY = Support(0, 1, "0 or 1", discrete=True)
