"""Timers and tables."""

from importlib.util import find_spec
from time import perf_counter


def seconds(function, budget=0.1):
    """The best time of a warm call, from at least two unless the first is slow."""
    times = []
    while len(times) < 2 or sum(times) < budget:
        began = perf_counter()
        function()
        times.append(perf_counter() - began)
        if times[-1] > 4 * budget:
            break
    return min(times)


def installed(name):
    if find_spec(name) is None:
        print(f"{name} is not installed: skipped\n")
    return find_spec(name) is not None


def header(*names):
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print(
        "| " + " | ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in cells) + " |",
        flush=True,
    )
