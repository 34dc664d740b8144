"""How NUTS is run: on the generated kernel, or through `pymc.sample`."""

import inspect
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr

from bayes_hmm.arguments import check_count, check_probability
from bayes_hmm.bayes import nuts, trace
from bayes_hmm.bayes.density import Target
from bayes_hmm.core.precision import sampling_in_float64
from bayes_hmm.parallel import threads
from bayes_hmm.programs import Arrays

_log = logging.getLogger("bayes_hmm")
_REFUSED = {
    "var_names": "relabelling and decoding need every variable. Pass it to posterior.summary",
    "model": "it makes its own. Sample yours with pm.sample, then call bh.Posterior(model, idata)",
    "step": "it makes its own model. Use bh.build_model, pm.sample and bh.Posterior",
    "trace": "it keeps the draws in posterior.idata. Write them with posterior.save",
}
_CHOICES = {
    "nuts_sampler": ("nutpie", "pymc", "numpyro", "blackjax"),
    "backend": ("numba", "jax", "c"),
}


def pymc_keywords() -> list[str]:
    return ["nuts", *inspect.signature(pm.sample).parameters.keys() - {"kwargs"}]


class Plan(NamedTuple):
    """What may differ between one run of the chains and the next."""

    draws: int
    tune: int | None
    target_accept: float


class Sampler:
    """The user's settings, checked before any work is done. `options` are `pymc.sample`'s."""

    def __init__(
        self,
        options: dict[str, Any],
        draws: int | None,
        tune: int | None,
        chains: int,
        cores: int | None,
        target_accept: float | None,
        progressbar: Any,
    ) -> None:
        self.options = options = {name: x for name, x in options.items() if x is not None}
        for name in options.keys() & _REFUSED:
            raise TypeError(f"bh.fit cannot take {name}=: {_REFUSED[name]}")
        for name in ("return_inferencedata", "discard_tuned_samples"):
            if not options.pop(name, True):
                raise TypeError(
                    f"bh.fit cannot take {name}=False: it returns relabelled draws only"
                )
        if options.get("idata_kwargs", {}).get("log_likelihood"):
            raise TypeError("Leave log_likelihood out of idata_kwargs: posterior.idata has it")
        for name, count in {"draws": draws, "cores": cores}.items():
            check_count(name, 1 if count is None else count)
        check_count("chains", chains)
        check_count("tune", 0 if tune is None else tune, 0)
        for name, choices in _CHOICES.items():
            if options.get(name, choices[0]) not in choices:
                raise ValueError(f"{name} is {options[name]!r}, but must be one of {choices}")
        for name in ("nuts", "nuts_sampler_kwargs"):
            if not isinstance(options.get(name, {}), dict):
                raise TypeError(f"{name} must be a dict of the sampler's settings")
        self.settings = {**options.pop("nuts_sampler_kwargs", {}), **options.pop("nuts", {})}
        self.target_accept = self.settings.pop("target_accept", target_accept)
        if target_accept not in (None, self.target_accept):
            raise ValueError("target_accept is given twice, with different values")
        if self.target_accept is not None:
            check_probability("target_accept", self.target_accept)
        self.quiet = options.pop("quiet", False)
        self.progressbar = not self.quiet and progressbar
        self.chains, self.cores = chains, cores or min(chains, threads())

    def say(self, message: str) -> None:
        """Not as a warning, since nothing is wrong with the result."""
        _log.log(logging.INFO if self.quiet else logging.WARNING, message)

    def is_direct(self, target: Target) -> bool:
        return not self.options and target.program.kernel is not None

    def run(
        self, target: Target, model: Callable[[], pm.Model], plan: Plan, seed: int
    ) -> tuple[xr.DataTree, Arrays]:
        """The sampler's own output, and the draws of each variable."""
        settings: dict[str, Any] = self.settings | {"target_accept": plan.target_accept}
        options: dict[str, Any] = {"draws": plan.draws, "tune": plan.tune, "chains": self.chains}
        options |= {"cores": self.cores, "progressbar": self.progressbar}
        if self.is_direct(target):
            idata = self._whole(nuts.sample(target, seed=seed, **options, **settings), plan)
            z = idata.posterior["z"].to_numpy()
            return idata, target.space.many_values(target.theta(z.reshape(-1, z.shape[2])))
        mode = target.space.values(target.theta(np.zeros(target.space.size)))
        options |= {"initvals": mode, "compute_convergence_checks": False, "quiet": self.quiet}
        options |= self.options
        with sampling_in_float64(**options):
            idata = pm.sample(model=model(), random_seed=seed, nuts=settings, **options)
        return idata, trace.flattened(self._whole(idata, plan).posterior.to_dataset(), mode)

    def _whole(self, idata: xr.DataTree, plan: Plan) -> xr.DataTree:
        """The samplers swallow Ctrl-C, and return what they have."""
        draws = idata.children.get("posterior", xr.Dataset())
        sizes = tuple(draws.sizes.get(dim) for dim in trace.SAMPLE_DIMS)
        if sizes != (self.chains, plan.draws) or any(
            x.isnull().any() for x in draws.data_vars.values()
        ):
            raise KeyboardInterrupt
        return idata
