"""Numba's cache on disk, keyed by all that shapes a function and safe from damaged files."""

import inspect
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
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
    vet_files(function)
    return function


def vet_files(function: Callable) -> None:
    """Delete a function's cache files if they are damaged, so that it is compiled again."""
    from numba.core.caching import CompileResultCacheImpl
    from pytensor import config

    if not config.numba__cache:
        return
    files = CompileResultCacheImpl(function)
    stem = Path(files.locator.get_cache_path(), files.filename_base)
    paths = [Path(f"{stem}.nbi")]
    while (data := Path(f"{stem}.{len(paths)}.nbc")).exists():
        paths.append(data)
    for path in paths:
        with suppress(OSError):  # There is no such file, or the folder is not ours to change.
            _vet(path, Path(f"{path}.sha256"))


def _vet(path: Path, checksum: Path) -> None:
    """Damaged machine code can still unpickle, so a file gets a checksum when it is first seen."""
    data = path.read_bytes()
    digest = sha256(data).digest()
    if not checksum.exists() and _unpickles(path):
        checksum.write_bytes(digest)
    elif not checksum.exists() or checksum.read_bytes() != digest:
        checksum.unlink(missing_ok=True)
        path.unlink()


def _unpickles(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            for _ in range(2 if path.suffix == ".nbi" else 1):  # An index follows a version.
                pickle.load(file)
    except Exception:  # Arbitrary bytes can raise anything.
        return False
    return True
