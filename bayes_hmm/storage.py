"""Models as versioned JSON. Loading builds only known classes from plain data, and runs no code."""

import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bayes_hmm import format1
from bayes_hmm.encoding import MAKERS, plain, rebuilt
from bayes_hmm.hmm import HMM

FORMAT, VERSION = "bayes_hmm", 2
_MAKERS = {1: format1.MAKERS, 2: MAKERS}
_PARTS = ("states", "initial", "transition", "emission")
_HDF5 = b"\x89HDF"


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
        return HMM(**{name: parts[name] for name in _PARTS}, terminal=parts.get("terminal"))
    except NewerFormat as error:
        raise NewerFormat(f"{os.fspath(path)} {error}") from None
    except Exception as error:  # Whatever a library makes of nonsense.
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"Cannot load {os.fspath(path)}, which is damaged or needs more: {cause}"
        ) from error


def save_hmm(hmm: HMM, path: str | os.PathLike) -> None:
    text = to_json({name: getattr(hmm, name) for name in (*_PARTS, "terminal")})
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def replacing(path: str | os.PathLike) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only when it is complete."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {os.fspath(path)}: its folder does not exist")
    if (existed := target.exists()) and not target.is_file():
        raise OSError(f"Cannot save to {os.fspath(path)}, which is not a file")
    temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
    try:
        # Private until it has the old file's mode.
        temporary.touch(0o600 if existed else 0o666, exist_ok=False)
        yield temporary
        with open(temporary, "r+b") as file:
            os.fsync(file.fileno())
        if existed:
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def to_json(parts: dict[str, Any]) -> str:
    document = {"format": FORMAT, "version": VERSION} | {
        name: plain(x) for name, x in parts.items()
    }
    lines = [
        f"  {json.dumps(name)}: {json.dumps(x, allow_nan=False)}" for name, x in document.items()
    ]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def from_json(text: str | bytes, own_families: dict[str, type]) -> dict[str, Any]:
    document = json.loads(text)
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise ValueError("it is not a bayes_hmm file")
    version = document.pop("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"there is no format version {version!r}")
    if version > VERSION:
        raise NewerFormat(
            f"has the newer format version {version}; this release reads up to {VERSION}. "
            "Upgrade bayes-hmm."
        )
    return {name: rebuilt(x, own_families, _MAKERS[version]) for name, x in document.items()}
