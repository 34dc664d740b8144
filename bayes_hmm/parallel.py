"""Spread work over threads. Results keep their order, so they never depend on the count."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any


class _State(threading.local):
    busy = False  # Whether this thread is doing a share of work that is already spread.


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
    if count is not None and count < 1:
        raise ValueError(f"The number of threads must be at least 1, not {count}")
    _threads = count


def threads() -> int:
    """How many threads to use here: one, inside work that is already spread."""
    if _state.busy:
        return 1
    from joblib import cpu_count

    return _threads or int(os.environ.get("BAYES_HMM_THREADS", 0)) or cpu_count()


def _alone[T](function: Callable[[Any], T], item: Any) -> T:
    before, _state.busy = _state.busy, True
    try:
        return function(item)
    finally:
        _state.busy = before


def ordered_map[T](function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """Map on threads, holding few results at a time, so that memory is bounded and Ctrl-C works."""
    count = min(threads(), len(items)) if len(items) > 1 else 1
    if count == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(count)
    pending: deque[Future[T]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_alone, function, item))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def jobs[T](function: Callable[[Any], T], items: Sequence[Any], *, threaded: bool) -> Iterable[T]:
    """Map through joblib, so that a backend such as Dask can take over from the threads."""
    from joblib import Parallel, delayed
    from joblib.parallel import BACKENDS, DEFAULT_BACKEND, get_active_backend

    backend, n_jobs = get_active_backend()
    chosen = n_jobs not in (None, 1) or not isinstance(backend, BACKENDS[DEFAULT_BACKEND])
    if len(items) == 1 or _state.busy or not (chosen or threaded):
        return map(function, items)
    options = {} if chosen else {"n_jobs": threads(), "prefer": "threads"}
    calls = (delayed(partial(_alone, function))(item) for item in items)
    return Parallel(return_as="generator", **options)(calls)
