"""The public calls beside hmmlearn and dynamax. Each cell is the fastest peer's time over ours."""

import warnings
from functools import partial

import numpy as np

from tests.benchmarks import cases, peers
from tests.benchmarks.timing import header, installed, row, seconds

JOBS = ("log_likelihood", "smooth", "viterbi", "Baum-Welch")
STATES = (2, 3, 5, 8, 16, 32, 64, 256)
LETTERS = {"hmmlearn": "h", "hmmlearn_log": "l", "dynamax": "d"}


def agrees(job, answer, expected, case, mask):
    if job == "sample":
        return True
    answer = np.asarray(answer)
    if job == "log_likelihood":
        return np.isclose(answer.sum(), expected, rtol=1e-9, atol=0)
    if mask is not None and job != "smooth":
        return True  # Padding changes the last states and the counts, but not the work.
    answer = answer if mask is None else answer[mask]
    if job == "viterbi":  # Ties may be broken another way.
        mine, theirs = (
            case.hmm.path_log_probability(x, case.y, lengths=case.lengths)
            for x in (expected, answer)
        )
        return np.isclose(mine, theirs, rtol=1e-9, atol=0)
    informed = np.isclose(answer.sum(-1), 1) if job == "Baum-Welch" else slice(None)
    return np.any(informed) and np.allclose(answer[informed], expected[informed], rtol=0, atol=1e-6)


def cost(job, function, case, warm_up=False):
    """Seconds for a call; for Baum-Welch, for each iteration after the first."""
    if job != "Baum-Welch":
        return seconds(function)
    cells = len(case.y) * case.hmm.n_states
    more = 20 if cells < 10**5 else 5 if cells < 10**6 else 2
    if warm_up:  # Later iterations may reach tiny probabilities, and so compile more kernels.
        function(1 + more)
    return (seconds(partial(function, 1 + more)) - seconds(partial(function, 1))) / more


def compare(case, jobs, names):
    """Return each job's ratio, with the letter of the fastest peer that got the same answer."""
    mine, others = peers.ours(case), {name: getattr(peers, name)(case) for name in names}
    for job in jobs:
        once = (1,) if job == "Baum-Welch" else ()
        expected, times = mine[job](*once), {}
        for name, functions in others.items():
            if job not in functions or (name == "hmmlearn_log" and "hmmlearn" in times):
                continue  # Scaling is faster wherever it is right.
            try:
                with warnings.catch_warnings(action="ignore"):
                    if agrees(job, functions[job](*once), expected, case, functions.get("mask")):
                        times[name] = cost(job, functions[job], case)
            except ValueError:  # hmmlearn reports an underflow or a degenerate fit this way.
                continue
        best = min(times, key=times.get, default=None)
        yield (
            (times[best] / cost(job, mine[job], case, warm_up=True), LETTERS[best])
            if best
            else (np.nan, "")
        )


def table(grid, jobs=JOBS):
    names = [name for name in ("hmmlearn", "dynamax") if installed(name)]
    names += ["hmmlearn_log"] * ("hmmlearn" in names)
    header("Family", "K", "T", "A", *jobs)
    ratios = []
    for family, k, n_steps, *options in grid:
        results = list(compare(cases.make(family, k, n_steps, *options), jobs, names))
        ratios.append([ratio for ratio, _ in results])
        row(family, k, n_steps, (*options, "dense")[0], *(f"{x:.1f} {peer}" for x, peer in results))
    row("geometric mean", "", "", "", *map(float, np.exp(np.nanmean(np.log(ratios), 0))))
    row("least", "", "", "", *map(float, np.nanmin(ratios, 0)))


def steps_for(family, k):
    longest = 10**6 if family in ("Categorical 4", "Normal") else 10**5
    return longest if k <= 3 else 10**5 if k <= 8 and family != "Mixture" else 10**4


def long():
    grid = [(family, k, steps_for(family, k)) for family in cases.FAMILIES for k in STATES]
    # At the shortest length, fixed costs count the most.
    grid += [(family, k, 10**4) for family in cases.FAMILIES for k in (2, 8)]
    table([*dict.fromkeys(grid), ("Multinomial", 3, 10**4)])


def ragged():
    table([(family, k, 50_000, "dense", True) for family in cases.FAMILIES for k in (3, 16)])


def sparse():
    shapes = [(k, 10**4, moves) for moves in ("banded", "left-to-right") for k in (5, 16, 64)]
    families = ("Categorical 4", "Normal", "Poisson", "MvNormal")
    table([(family, *shape) for family in families for shape in shapes])


def short():
    table([(family, k, 100) for family in cases.FAMILIES for k in (2, 8, 64)], (*JOBS, "sample"))
    print()
    table([(family, k, 10_000) for family in cases.FAMILIES for k in (2, 256)], ("sample",))


def iteration():
    """A whole call that makes one Baum-Welch iteration, with its set-up, over hmmlearn's."""
    if installed("hmmlearn"):
        sizes = [(2, 10**4), (2, 10**5), (8, 10**4), (8, 10**5)]
        header("Family", *(f"K = {k}, T = {n_steps:,}" for k, n_steps in sizes))
        for family in (*cases.FAMILIES, "Multinomial"):
            pairs = [
                [
                    peer(cases.make(family, *size))["Baum-Welch"]
                    for peer in (peers.hmmlearn, peers.ours)
                ]
                for size in sizes
            ]
            for _, mine in pairs:
                mine(1)
            row(family, *(seconds(partial(a, 1)) / seconds(partial(b, 1)) for a, b in pairs))


def unseen():
    """Sizes that nothing was tuned on."""
    table(
        [
            ("Normal", 6, 300_000),
            ("Poisson", 11, 70_000),
            ("Categorical 20", 23, 40_000),
            ("MvNormal", 7, 25_000),
            ("Mixture", 4, 60_000),
            ("Normal", 100, 12_000),
        ]
    )
