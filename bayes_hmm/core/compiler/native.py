"""How kernels call each other and Python.

Every callee is a *closure*: a table of 64-bit addresses whose first entry is a function
``i64 (closure, arguments)``. The arguments are each array's address followed by its shape.
Nothing in a kernel's code is then particular to a process, so it can be cached on disk.
"""

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64))
_failed = threading.local()  # Holds the error of this thread's last callback.


class Closure:
    """A function's address, and the addresses and arrays that it needs."""

    def __init__(self, function: int, imports: Sequence[Any] = ()) -> None:
        self._imports = imports  # Keeps them alive.
        self._table = np.array([function, *map(_address_of, imports)], dtype=np.int64)
        self.address: int = self._table.ctypes.data

    def invoke(self, arguments: Any) -> None:
        if FUNCTION(int(self._table[0]))(self.address, arguments):
            raise last_error()


class Callback(Closure):
    """A closure that runs a Python function."""

    def __init__(self, function: Callable[[Any], None]) -> None:
        def guarded(closure: int, arguments: Any) -> int:
            try:
                function(arguments)
            except BaseException as error:  # It cannot cross native code, so hand it over.
                _failed.error = error
                return 1
            return 0

        self._function = FUNCTION(guarded)
        super().__init__(ctypes.cast(self._function, ctypes.c_void_p).value or 0)


def last_error() -> BaseException:
    """Why a kernel returned a failure."""
    return vars(_failed).pop("error", MemoryError("not enough memory for the working arrays"))


def _address_of(item: Any) -> int:
    if isinstance(item, np.ndarray):
        return item.ctypes.data
    return item.address if isinstance(item, Closure) else item


def as_arrays(arguments: Any, layout: Sequence[tuple[str, int]]) -> list[np.ndarray]:
    """View a table of arguments as arrays of the given dtypes and ranks."""
    arrays, position = [], 0
    for dtype, ndim in layout:
        address, *shape = arguments[position : position + ndim + 1]
        memory = ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize)
        arrays.append(np.ndarray(shape, dtype, memory.from_address(address)))
        position += ndim + 1
    return arrays
