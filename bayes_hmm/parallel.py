"""Spread work over threads. Results keep their order, so they never depend on the count."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ContextDecorator
from functools import cache, cached_property, partial
from typing import Any

from threadpoolctl import ThreadpoolController

from bayes_hmm.arguments import check_count


class _State(threading.local):
    busy = False  # Whether this thread is doing a share of work that is already spread.
    abandoned: threading.Event | None = None  # Set once nobody waits for that work.


_state = _State()
_threads: int | None = None


def set_threads(count: int | None) -> None:
    """Set how many threads share sequences, restarts and posterior draws.

    Parameters
    ----------
    count : int or None
        None restores the default: ``BAYES_HMM_THREADS`` if it is set, or else every core.
    """
    global _threads
    if count is not None:
        check_count("The number of threads", count)
    _threads = count


def threads() -> int:
    """How many threads to use here: one, inside work that is already spread."""
    if _state.busy:
        return 1
    if _threads:
        return _threads
    text = os.environ.get("BAYES_HMM_THREADS", "").strip() or "0"
    if text == "0":
        return _cores()
    check_count("BAYES_HMM_THREADS", int(text) if text.isdecimal() else text)
    return int(text)


def stop_if_abandoned() -> None:
    """Ctrl-C reaches only the main thread, so the others call this between pieces of work."""
    if _state.abandoned and _state.abandoned.is_set():
        raise CancelledError


@cache
def _cores() -> int:
    from joblib import cpu_count  # It heeds a container's quota.

    return cpu_count()


class _SerialBlas(ContextDecorator):
    """Keep BLAS to one thread while any fit runs.

    Its matrices here are small, so more threads only spin on the cores that restarts and chains
    need, and they would make the rounding depend on their number.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @cached_property
    def _libraries(self) -> Any:
        import scipy.linalg  # noqa: F401  (SciPy loads a BLAS of its own)

        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = self._libraries.limit(limits=1)
            self._users += 1

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


serial_blas = _SerialBlas()


def _alone[T](function: Callable[[Any], T], item: Any) -> T:
    before, _state.busy = _state.busy, True
    try:
        return function(item)
    finally:
        _state.busy = before


def ordered_map[T](
    function: Callable[[Any], T], items: Sequence[Any], ahead: int = 3
) -> Iterator[T]:
    """Map on threads. To bound memory, each may be only `ahead` tasks beyond the oldest."""
    count = min(threads(), len(items)) if len(items) > 1 else 1
    if count == 1:
        yield from map(function, items)
        return
    # The caller is one of the threads: if it only waited, waking it would stall the others.
    abandoned = threading.Event()
    pool = ThreadPoolExecutor(
        count - 1, initializer=partial(setattr, _state, "abandoned", abandoned)
    )
    pending: deque[list] = deque()
    try:
        for item in items:
            pending.append([pool.submit(_alone, function, item), item])
            if len(pending) > ahead * count:
                yield _oldest(function, pending)
        while pending:
            yield _oldest(function, pending)
    finally:
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _oldest[T](function: Callable[[Any], T], pending: deque[list]) -> T:
    """Until the oldest task is done, take over those that no thread has begun."""
    for task in pending:
        if pending[0][0].done():
            break
        if task[0].cancel():
            task[0] = Future()
            try:
                task[0].set_result(_alone(function, task[1]))
            except Exception as error:  # Raised in its turn, as it would be on one thread.
                task[0].set_exception(error)
    return pending.popleft()[0].result()


def jobs[T](function: Callable[[Any], T], items: Sequence[Any], *, threaded: bool) -> Iterable[T]:
    """Map on the joblib backend that the user has chosen, such as Dask, or else on threads."""
    from joblib import Parallel, delayed
    from joblib.parallel import BACKENDS, DEFAULT_BACKEND, get_active_backend

    backend, n_jobs = get_active_backend()
    chosen = n_jobs not in (None, 1) or not isinstance(backend, BACKENDS[DEFAULT_BACKEND])
    if len(items) > 1 and chosen and not _state.busy:
        calls = (delayed(partial(_alone, function))(item) for item in items)
        return Parallel(return_as="generator" if backend.supports_return_generator else "list")(
            calls
        )
    return ordered_map(function, items, ahead=len(items)) if threaded else map(function, items)
