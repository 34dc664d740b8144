"""Tables of a posterior's parameters."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from bayes_hmm.bayes import trace
from bayes_hmm.bayes.draws import Draws
from bayes_hmm.parameters.space import Space
from bayes_hmm.parameters.variables import Variable
from bayes_hmm.programs import Arrays


def summary(idata: xr.DataTree, **options: Any) -> pd.DataFrame:
    """ArviZ's table, with each estimate and its interval shown to two digits of its spread."""
    import arviz as az

    with np.errstate(invalid="ignore", divide="ignore"):  # Known entries have no variance.
        table = az.summary(idata, **options)
    # ArviZ shows two digits of the value itself, which makes 1051 to 1143 read "1100 1100".
    texts = getattr(table, "_fmt_map", None)
    if texts and (spread := table.columns.intersection(["sd", "mad"])).size:
        for name in table.filter(regex="^(mean|median)$|_[lu]b$"):
            pairs = zip(table[name], table[spread[0]], strict=True)
            texts[name] = dict(zip(table.index, (_text(*pair) for pair in pairs), strict=True))
    return table


def _text(value: float, spread: float) -> str:
    if not (value and spread > 1e-15 * abs(value) and math.isfinite(value + spread)):
        return f"{value:g}"
    size = math.floor(math.log10(abs(value)))
    digits = max(size - math.floor(math.log10(spread)) + 2, 2)
    return f"{value:#.{max(digits, size + 1 if size < 9 else 0)}g}".removesuffix(".")


def log_priors(variables: Sequence[Variable], draws: Draws) -> dict[str, np.ndarray]:
    if not variables:
        return {}
    return {
        v.name: x
        for v, x in zip(variables, Space(variables, draws[0]).log_priors(draws).T, strict=True)
    }


def model_densities(model: pm.Model, idata: xr.DataTree, name: str) -> tuple[Arrays, Arrays]:
    """A hand-written model's log priors, and its log-likelihoods other than that of `name`."""
    options = {"model": model, "extend_inferencedata": False, "progressbar": False}
    others = [x.name for x in model.observed_RVs if x.name != name]
    priors = pm.stats.compute_log_prior(idata, **options)
    terms: Any = pm.compute_log_likelihood(idata, var_names=others, **options) if others else {}
    return trace.flattened(priors, priors), trace.flattened(terms, others)


def sensitivity(
    idata: xr.DataTree, priors: Arrays, likelihoods: Arrays, **options: Any
) -> pd.DataFrame:
    """Power-scale the joint densities, which hold one row for each draw."""
    import arviz as az

    if not priors:
        raise ValueError(
            "This posterior was saved without its priors. Load it with model=, which "
            "bh.build_model makes"
        )
    posterior = idata["posterior"].to_dataset()
    shape = [posterior.sizes[dim] for dim in trace.SAMPLE_DIMS]
    groups = {"posterior": posterior}
    for group, terms in {"log_prior": priors, "log_likelihood": likelihoods}.items():
        totals = {
            name: (trace.SAMPLE_DIMS, x.reshape(*shape, -1).sum(2)) for name, x in terms.items()
        }
        groups[group] = xr.Dataset(totals, {dim: posterior[dim] for dim in trace.SAMPLE_DIMS})
    with np.errstate(invalid="ignore", divide="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "DataTree.ds is deprecated")  # ArviZ's own use of it.
        return az.psense_summary(xr.DataTree.from_dict(groups), **options)
