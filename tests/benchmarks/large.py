"""Memory, scaling, threads and interruption. Each memory figure is a whole process of its own."""

import os
import resource
import signal
import subprocess
import sys
import threading
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

import bayes_hmm as bh
from tests.benchmarks import cases
from tests.benchmarks.timing import header, row, seconds

ONCE = {"max_iterations": 1, "tolerance": 0, "progressbar": False}
JOBS = {
    "log_likelihood": lambda hmm, y, **data: hmm.log_likelihood(y, **data),
    "Baum-Welch": lambda hmm, y, **data: bh.baum_welch(y, start=hmm, **ONCE, **data),
    "viterbi": lambda hmm, y, **data: hmm.viterbi(y, **data),
}


def measure(job, path, n_steps):
    hmm, y = cases.make("Categorical 4", 8, 10).hmm, np.load(path, mmap_mode="r")[: int(n_steps)]
    JOBS[job](hmm, y[:2_000_000])
    began = perf_counter()
    JOBS[job](hmm, y)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (
        30 if sys.platform == "darwin" else 20
    )
    row(job, f"{len(y):,}", (perf_counter() - began) / len(y) * 1e9, peak)


def memory():
    header("One memory-mapped sequence, K = 8", "steps", "ns a step", "peak GiB")
    with TemporaryDirectory() as folder:
        np.save(
            path := Path(folder, "y.npy"),
            np.random.default_rng(0).integers(4, size=10**8, dtype=np.uint8),
        )
        for job in JOBS:
            for n_steps in (10**6, 10**7, 10**8):
                subprocess.run(
                    [sys.executable, "-m", __name__, job, path, str(n_steps)], check=True
                )


def sequences():
    header("Sequences of 20 steps, K = 8", *(f"{job}, ns a step" for job in JOBS))
    hmm = cases.make("Categorical 4", 8, 10).hmm
    for count in (10**4, 10**5, 10**6):
        y, lengths = (
            np.random.default_rng(0).integers(4, size=20 * count, dtype=np.uint8),
            np.full(count, 20),
        )
        row(
            f"{count:,}",
            *(
                seconds(partial(job, hmm, y, lengths=lengths), 1) / len(y) * 1e9
                for job in JOBS.values()
            ),
        )


def threads():
    many, one = cases.make("Normal", 8, 4 * 10**6, ragged=True), cases.make("Normal", 4, 100_000)
    posterior = bh.fit(one.y[:20_000], bh.Normal(), 4, draws=250, random_seed=1, progressbar=False)
    work = {
        f"{name}, 160,000 sequences": partial(job, many.hmm, many.y, lengths=many.lengths)
        for name, job in JOBS.items()
    }
    symbols = cases.make("Categorical 4", 8, 4 * 10**6, ragged=True)
    work["Baum-Welch on symbols, 160,000 sequences"] = partial(
        JOBS["Baum-Welch"], symbols.hmm, symbols.y, lengths=symbols.lengths
    )
    work["restarts, T = 100,000"] = partial(
        bh.baum_welch, one.y, bh.Normal(), 4, random_seed=1, progressbar=False
    )
    work["smooth over 1,000 draws, T = 20,000"] = posterior.smooth
    header("Work", "one thread, s", "two, s", "ratio")
    for name, function in work.items():
        function()
        times = {1: np.inf, 2: np.inf}
        for count in (1, 2) * 3:  # In turns, since the machine's speed drifts.
            bh.set_threads(count)
            times[count] = min(times[count], seconds(function, 0.8))
        row(name, *times.values(), times[1] / times[2])
    bh.set_threads(None)


def interruption():
    hmm, y = (
        cases.make("Categorical 4", 8, 10).hmm,
        np.random.default_rng(0).integers(4, size=10**8, dtype=np.uint8),
    )
    threading.Timer(3, os.kill, (os.getpid(), signal.SIGINT)).start()
    began = perf_counter()
    try:
        bh.baum_welch(y, start=hmm, lengths=[len(y) // 2] * 2, progressbar=False)
    except KeyboardInterrupt:
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            if thread.name.startswith("ThreadPoolExecutor"):
                thread.join()
        took = perf_counter() - began - 3
        print(f"Ctrl-C stopped every thread of Baum-Welch on 10^8 steps after {took:.2f} s.")


def run():
    warnings.simplefilter("ignore", bh.FitWarning)
    for table in (memory, sequences, threads, interruption):
        table()
        print()


if __name__ == "__main__":
    measure(*sys.argv[1:])
