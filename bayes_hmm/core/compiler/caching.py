"""Numba's cache on disk, keyed by all that shapes a function and safe from damaged files."""

import inspect
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from itertools import count, takewhile
from pathlib import Path
from typing import Any

# Kernels call each other, and are called, as these modules say.
_GLUE = ("bayes_hmm.core.compiler.kernel", "bayes_hmm.core.compiler.native")


@cache
def _module_digest(name: str) -> str:
    return sha256(inspect.getsource(sys.modules[name]).encode()).hexdigest()


def cache_key(source: str, environment: dict[str, Any], key: str) -> str:
    """Numba adds its version and the processor, but cannot see what an intrinsic emits."""
    emitters = {x.__module__ for x in environment.values() if callable(x)}
    glue = [_module_digest(name) for name in sorted({*_GLUE, *emitters})]
    return sha256(f"{__name__}{source}{key}{glue}".encode()).hexdigest()


def cached_source(source: str, name: str, environment: dict[str, Any], key: str) -> Callable:
    """Define a function that Numba can cache in PyTensor's compile directory."""
    import numba
    from pytensor.link.numba.cache import compile_numba_function_src

    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "bayes_hmm generates machine code with Numba, which NUMBA_DISABLE_JIT turns off. "
            "Unset that environment variable"
        )
    digest = cache_key(source, environment, key)
    # Numba imports the function's module when it loads it from the cache.
    environment = {"__name__": __name__, **environment}
    function = compile_numba_function_src(source, name, environment, cache_key=digest)
    _vet(function)
    return function


def _files(function: Callable) -> dict[Path, Path]:
    """A function's index and data files, each with the place of its checksum."""
    from numba.core.caching import CompileResultCacheImpl
    from pytensor import config

    if not config.numba__cache:
        return {}
    names = CompileResultCacheImpl(function)
    stem = Path(names.locator.get_cache_path(), names.filename_base)
    data = takewhile(Path.exists, (Path(f"{stem}.{number}.nbc") for number in count(1)))
    return {x: Path(f"{x}.sha256") for x in (Path(f"{stem}.nbi"), *data) if x.exists()}


def seal(function: Callable) -> None:
    """Record the checksums of a function's files, since damaged machine code can still unpickle."""
    with suppress(OSError):  # Another process is at work, or the folder is not ours to change.
        for path, checksum in _files(function).items():
            checksum.write_bytes(_digest(path))


def _vet(function: Callable) -> None:
    """Delete a function's files if any is damaged, so that it is compiled again."""
    files = _files(function)
    with suppress(OSError):
        unsealed = [path for path, checksum in files.items() if not checksum.exists()]
        sealed = (_digest(x) == files[x].read_bytes() for x in files if x not in unsealed)
        if not all(sealed) or not all(map(_unpickles, unsealed)):
            for path in (*files, *files.values()):
                path.unlink(missing_ok=True)
        elif unsealed:
            seal(function)


def _digest(path: Path) -> bytes:
    return sha256(path.read_bytes()).digest()


def _unpickles(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            for _ in range(2 if path.suffix == ".nbi" else 1):  # An index follows a version.
                pickle.load(file)
    except Exception:  # Arbitrary bytes can raise anything.
        return False
    return True
