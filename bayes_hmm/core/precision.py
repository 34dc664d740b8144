"""Work in 64 bits, whatever PyTensor and JAX are set to, and leave their settings as they were."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pytensor import config
from pytensor.compile import optdb
from pytensor.graph.rewriting.basic import graph_rewriter

from bayes_hmm.core.compiler.kernel import LOCK

_DISPATCH = "pytensor.link.jax.dispatch"  # Importing it sets JAX's precision for the process.


class _State(threading.local):
    inside = False


_state = _State()
_undone = threading.Event()  # Set while that import's effect is undone.


@contextmanager
def jax_in_float64() -> Iterator[None]:
    """For JAX in this thread."""
    import jax

    if _DISPATCH not in sys.modules:
        with LOCK:
            before = jax.config.read("jax_enable_x64")
            __import__(_DISPATCH)
            jax.config.update("jax_enable_x64", before)
            _undone.set()
    outer, _state.inside = _state.inside, True
    try:
        with jax.enable_x64(True):
            yield
    finally:
        _state.inside = outer


@contextmanager
def sampling_in_float64(backend: Any = None, nuts_sampler: Any = None, **_: Any) -> Iterator[None]:
    """For `pymc.sample` with these options, whose chains run on threads of their own."""
    own_devices = nuts_sampler in ("numpyro", "blackjax")
    if not own_devices and str(backend).lower() != "jax":
        with config.change_flags(floatX="float64"):
            yield
        return
    import jax

    if not own_devices:
        jax.devices()  # Once they exist, PyMC cannot split the processor into a hundred.
    before, flags = jax.config.read("jax_enable_x64"), os.environ.get("XLA_FLAGS")
    with config.change_flags(floatX="float64"), jax_in_float64():
        undone = _undone.is_set()
        jax.config.update("jax_enable_x64", True)
        try:
            yield
        finally:
            jax.config.update("jax_enable_x64", before)
            if undone:  # A chain's thread may have cleared it.
                _undone.set()
            os.environ.pop("XLA_FLAGS", None)
            os.environ.update({} if flags is None else {"XLA_FLAGS": flags})


@graph_rewriter
def _redo_import(fgraph: Any) -> None:
    """The user's own PyTensor functions must get the precision that they would have had."""
    if _undone.is_set() and not _state.inside:
        _undone.clear()
        sys.modules["jax"].config.update("jax_enable_x64", config.floatX == "float64")


optdb.register("bayes_hmm_jax_precision", _redo_import, "jax", position=100)
