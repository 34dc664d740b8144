"""Checks of the plain arguments that users pass."""

from typing import Any

import numpy as np


def check_count(name: str, count: Any, least: int = 1) -> None:
    if not isinstance(count, (int, np.integer)) or count < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {count!r}")
