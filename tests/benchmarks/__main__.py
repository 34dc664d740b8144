"""Time bayes_hmm beside its peers.

uv run --group benchmark python -m tests.benchmarks [suite ...]
"""

import os
import subprocess
import sys
from importlib import import_module

SUITES = {
    "core": "core:run",
    "long": "calls:long",
    "ragged": "calls:ragged",
    "sparse": "calls:sparse",
    "short": "calls:short",
    "iteration": "calls:iteration",
    "unseen": "calls:unseen",
    "gradient": "bayesian:gradient",
    "sampling": "bayesian:sampling",
    "scripts": "bayesian:scripts",
    "models": "models:run",
    "large": "large:run",
}
EVERY_CORE = {"sampling", "scripts", "large"}


def main(names):
    if unknown := set(names) - set(SUITES):
        sys.exit(f"No suite {unknown}; there are {', '.join(SUITES)}")
    if len(names) != 1:  # A process each, since the cores are chosen before NumPy is imported.
        for name in names or SUITES:
            subprocess.run([sys.executable, "-m", __package__, name], check=True)
        return
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    os.environ["JAX_ENABLE_X64"] = "1"
    if names[0] not in EVERY_CORE:
        os.environ |= {"OPENBLAS_NUM_THREADS": "1", "BAYES_HMM_THREADS": "1"}
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(f"\n## {names[0]}\n", flush=True)
    module, function = SUITES[names[0]].split(":")
    getattr(import_module(f"{__package__}.{module}"), function)()


main(sys.argv[1:])
