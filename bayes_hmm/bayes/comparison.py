"""Choose the number of states."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bayes_hmm.arguments import check_count, generator
from bayes_hmm.bayes.fit import dataset_for, fit
from bayes_hmm.bayes.predictive import check_leaving_out
from bayes_hmm.emissions import Family
from bayes_hmm.parallel import jobs
from bayes_hmm.training.result import warn

_NEGLIGIBLE = 4.0  # Below this, a difference in elpd and its standard error mean little.


def compare(
    y: Any,
    emission: Family,
    n_states: Iterable[int] = range(1, 5),
    *,
    by: str = "step",
    random_seed: Any = None,
    **options: Any,
) -> pd.DataFrame:
    """Fit each number of states, and rank them by leave-one-out predictive accuracy.

    Parameters
    ----------
    y, emission, random_seed, **options
        As for `fit`.
    n_states : iterable of int
    by : {"step", "sequence"}
        What to leave out.

    Returns
    -------
    pandas.DataFrame
        `arviz.compare`'s table, indexed by the number of states, with two more columns.
        ``chosen`` marks the fewest states that predict about as well as the best (within 4, or
        within two standard errors): spare states cost little accuracy, so the top rank alone
        tends to have too many. ``problems`` holds each fit's `Posterior.diagnose`.
    """
    import arviz as az

    listed = list(n_states) if isinstance(n_states, Iterable) else []
    for count in listed:
        check_count("Each of n_states", count)
    counts = sorted(set(map(int, listed)))
    if len(counts) < 2:
        raise ValueError("n_states must list at least two numbers of states, such as range(1, 5)")
    for count in counts:  # So that no fit is lost to a later one's error.
        dataset = dataset_for(y, emission, count, options)
        check_leaving_out(dataset, by, options.get("chains", 4) * (options.get("draws") or 1000))
    seeds = generator(random_seed).integers(2**31, size=len(counts))
    options = {"progressbar": False, **options, "compute_convergence_checks": False}
    # Each fit's chains already use the cores, so this is spread only by a backend such as Dask.
    score, work = partial(_score, y, emission, by, options), list(zip(counts, seeds, strict=True))
    loos, problems = zip(*jobs(score, work, threaded=False), strict=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Estimated shape parameter")  # The table flags it.
        table = az.compare(dict(zip(map(str, counts), loos, strict=True)), round_to="none")
    table.index = table.index.astype(int).rename("n_states")
    close = table["elpd_diff"].abs() <= np.maximum(_NEGLIGIBLE, 2 * table["dse"])
    chosen = table.index[close].min()
    table["chosen"] = table.index == chosen
    table["problems"] = pd.Series([" ".join(found) for found in problems], counts)
    if found := table.loc[chosen, "problems"]:
        warn(f"With {chosen} states: {found}")
    return table


def _score(
    y: Any, emission: Family, by: str, options: dict[str, Any], job: tuple[int, int]
) -> tuple[Any, list[str]]:
    posterior = fit(y, emission, job[0], random_seed=job[1], **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Estimated shape parameter")
        loo = posterior.loo(by=by)
    loo.log_weights = None  # Draws times steps, and not needed to compare.
    return loo, posterior.diagnose()
