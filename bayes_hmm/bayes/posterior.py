"""The questions that follow a fit, answered with the parameters' uncertainty."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy.special import logsumexp

from bayes_hmm.bayes import checks, predictive, relabel, trace
from bayes_hmm.bayes import draws as over
from bayes_hmm.bayes.draws import Band, Draws
from bayes_hmm.bayes.handwritten import Handwritten
from bayes_hmm.bayes.pymc_model import ObservedRV
from bayes_hmm.data import read
from bayes_hmm.hmm import HMM
from bayes_hmm.inference import long_run, scores
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.engine import Engine
from bayes_hmm.inference.forecast import forecast


class Posterior:
    """Posterior draws of a hidden Markov model. `fit` returns one.

    Parameters
    ----------
    model : pymc.Model
        With an observed `HiddenMarkov`, or from `build_model`.
    idata : xarray.DataTree
        Its draws. They are copied and relabelled, among the states that the model cannot tell
        apart.
    name : str, optional
        Which `HiddenMarkov`, if there are several.

    Attributes
    ----------
    idata : xarray.DataTree
        For ArviZ. Its ``log_likelihood`` holds exact leave-one-out terms. That group and
        ``posterior_predictive`` are computed when they are first read.
    modes : list of (log-likelihood, HMM)
        The distinct optima that `fit` found before sampling, the best first.

    Notes
    -----
    The methods mirror those of `HMM` and take the same keywords. Without `y` they use the fitted
    data. New data does not update the parameters. ``draws=`` uses fewer, evenly spread draws.
    With ``new_groups=True``, an unseen group's effects are drawn from the population.
    """

    def __init__(self, model: pm.Model, idata: xr.DataTree, *, name: str | None = None) -> None:
        idata, group = idata.copy(), idata["posterior"].to_dataset()
        built = [
            rv.owner.op.dataset for rv in model.observed_RVs if isinstance(rv.owner.op, ObservedRV)
        ]
        if built:
            by_chain = {v.name: group[v.name].to_numpy() for v in built[0].structure.learned}
            idata["posterior"] = trace.posterior_group(
                built[0], relabel.relabelled(built[0], by_chain), group.attrs
            )
            self._setup(built[0], idata, lambda: model)
            return
        own = Handwritten(model, group, name)
        idata["posterior"] = own.relabelled(group)
        self._setup(own.dataset, idata, lambda: model, own.draws(), own.rv.name)
        self._names = list(own.stored)

    @classmethod
    def _of(cls, *arguments: Any) -> "Posterior":
        posterior = cls.__new__(cls)
        posterior._setup(*arguments)
        return posterior

    def _setup(
        self,
        dataset: Dataset,
        idata: xr.DataTree,
        make_model: Callable[[], pm.Model] | None,
        draws: Draws | None = None,
        name: str = trace.OBSERVED_NAME,
    ) -> None:
        self.idata, self._dataset, self._structure = idata, dataset, dataset.structure
        self._make_model, self._name = make_model, name
        self._names = list(idata.posterior.data_vars)
        self.modes: list[tuple[float, HMM]] = []
        self._rivals: list[str] = []
        if draws is None:
            flat = {
                k: x.to_numpy().reshape(-1, *x.shape[2:])
                for k, x in idata.posterior.data_vars.items()
            }
            draws = Draws(flat, dataset.structure.known)
        self._draws = draws
        predictive.attach(idata, name, dataset, draws)

    def __repr__(self) -> str:
        return f"<Posterior: {self.n_states} states, {len(self._draws)} draws of {', '.join(self._names)}>"

    @cached_property
    def model(self) -> pm.Model:
        """The PyMC model."""
        if self._make_model is None:
            raise AttributeError("A loaded posterior has no PyMC model; bh.build_model makes one")
        return self._make_model()

    @property
    def n_states(self) -> int:
        return self._structure.k

    @property
    def states(self) -> tuple | None:
        return self._structure.states.names

    def summary(self, **options: Any) -> pd.DataFrame:
        """Return ArviZ's summary table; `options` go to `arviz.summary`."""
        import arviz as az

        with np.errstate(invalid="ignore", divide="ignore"):  # Known entries have no variance.
            return az.summary(self.idata, **options)

    def diagnose(self) -> list[str]:
        """Return what is wrong with the draws and what to do about it; nothing if all is well."""
        return checks.problems(self.idata, self._names, self._dataset, self._draws) + self._rivals

    def loo(self, *, by: str = "step", **options: Any) -> Any:
        """Estimate predictive accuracy by leaving data out; `options` go to `arviz.loo`.

        Parameters
        ----------
        by : {"step", "sequence"}
            Predict each observation from all the others, or each sequence from the others.
        """
        import arviz as az

        group = predictive.pointwise(self.idata, self._name, self._dataset, self._draws, by)
        tree = xr.DataTree.from_dict(
            {"posterior": self.idata.posterior.to_dataset(), "log_likelihood": group}
        )
        return az.loo(
            tree,
            **{"pointwise": True, "reff": checks.relative_efficiency(self.idata, self._names)}
            | options,
        )

    def point_estimate(self) -> HMM:
        """Return the model at the posterior mean."""
        if self._dataset.whole:
            raise ValueError(
                "The parameters vary over the fitted data, so no single HMM describes them"
            )
        stored = self._draws.stored
        values = {
            **self._draws.known,
            **{name: np.where(np.ptp(x, axis=0), x.mean(0), x[0]) for name, x in stored.items()},
        }
        for name in stored:
            if (
                name.endswith("_offset")
                and (sigma := name.removesuffix("offset") + "sigma") in stored
            ):
                values[name] = (stored[name] * stored[sigma][:, None]).mean(0) / values[sigma]
        return HMM(*self._structure.export(values), self.states)

    def _engines(
        self,
        y: Any,
        draws: int | None,
        backend: str | None = None,
        new_groups: bool = False,
        **data: Any,
    ) -> tuple[Dataset, Callable[[int], Engine], int, int]:
        """The data, an engine for each draw, the number of draws and the size of each one's work."""
        dataset, models = self._dataset, self._draws.thinned(draws)
        if y is not None:
            if dataset.whole:
                raise ValueError(
                    "This model's parameters vary over the fitted data. For other data, call "
                    "pm.set_data and make a new bh.Posterior(model, idata)"
                )
            dataset = Dataset(
                self._structure,
                read(y, self._structure.emission.ndim, **data),
                new_groups=new_groups,
            )
        elif data:
            raise ValueError(f"{', '.join(data)} describes new data, so pass y too")

        def engine(draw: int) -> Engine:
            rng = np.random.default_rng(draw) if dataset.inputs.new_groups else None
            return Engine(
                dataset, long_run.with_new_groups(models[draw], dataset.inputs, rng), backend
            )

        return dataset, engine, len(models), dataset.n_steps * self.n_states

    def _probabilities(
        self, name: str, y: Any, interval: float | None, draws: int | None, data: dict
    ) -> Any:
        dataset, engine, *size = self._engines(y, draws, **data)

        def rows(draw: int) -> np.ndarray:
            return engine(draw).rows(name)[1]

        if interval is None:
            return dataset.data.mirror(over.mean(rows, *size), self.states)
        return Band(
            *(dataset.data.mirror(x, self.states) for x in over.band(rows, *size, interval))
        )

    def filter(
        self, y: Any = None, *, interval: float | None = None, draws: int | None = None, **data: Any
    ) -> Any:
        """Return the mean of ``P(state_t | y up to t)``, or a `Band` if `interval` is given."""
        return self._probabilities("filtered", y, interval, draws, data)

    def smooth(
        self, y: Any = None, *, interval: float | None = None, draws: int | None = None, **data: Any
    ) -> Any:
        """Return the mean of ``P(state_t | all y)``, or a `Band` if `interval` is given."""
        return self._probabilities("smoothed", y, interval, draws, data)

    def most_probable_states(self, y: Any = None, *, draws: int | None = None, **data: Any) -> Any:
        """Return the most probable state at each step."""
        dataset, engine, *size = self._engines(y, draws, **data)
        best = over.mean(lambda draw: engine(draw).rows("smoothed")[1], *size).argmax(1)
        return dataset.data.mirror(self._structure.states.decode(best), name="state")

    def viterbi(self, y: Any = None, *, draws: int | None = None, **data: Any) -> tuple[Any, float]:
        """Return the path with the highest posterior mean of ``log P(path, y)``, and that mean."""
        dataset, engine, *size = self._engines(y, draws, **data)
        path, log_probability = predictive.best_average_path(engine, *size)
        return dataset.data.mirror(
            self._structure.states.decode(path), name="state"
        ), log_probability

    def log_likelihood(
        self, y: Any = None, *, per_sequence: bool = False, draws: int | None = None, **data: Any
    ) -> Any:
        """Return the log of the posterior mean of ``P(y)``: the score of held-out data."""
        dataset, engine, count, cells = self._engines(y, draws, **data)
        terms = over.stacked(
            lambda draw: (
                engine(draw).per_sequence() if per_sequence else engine(draw).log_likelihood()
            ),
            count,
            cells,
        )
        score = logsumexp(terms, 0) - np.log(count)
        return dataset.data.per_sequence(score) if per_sequence else float(score)

    def sample_paths(
        self, y: Any = None, draws: int = 100, *, random_seed: Any = None, **data: Any
    ) -> Any:
        """Draw paths, each under another draw of the parameters, as (draws, T)."""
        dataset, engine, count, cells = self._engines(y, draws, **data)
        rngs = np.random.default_rng(random_seed).spawn(draws)
        paths = over.stacked(
            lambda draw: engine(draw % count).sample_paths(1, rngs[draw])[0], draws, cells
        )
        return dataset.data.mirror_draws(self._structure.states.decode(paths))

    def pseudo_residuals(self, y: Any = None, *, draws: int | None = 200, **data: Any) -> Any:
        """Return the normal score of each observation given all the others."""
        dataset, engine, *size = self._engines(y, draws, **data)
        family, cdf = (
            self._structure.emission,
            over.mean(lambda draw: scores.predictive_cdf(engine(draw)), *size),
        )
        return dataset.data.mirror(
            scores.normal_scores(cdf), family.column_names() if family.ndim else None, "residual"
        )

    def forecast(
        self,
        y: Any = None,
        steps: int = 1,
        *,
        draws: int = 4000,
        random_seed: Any = None,
        future_covariates: Any = None,
        future_times: Any = None,
        **data: Any,
    ) -> Any:
        """Predict the steps that follow `y`, as `HMM.forecast` does, over up to 1,000 draws."""
        if self._dataset.whole:
            raise ValueError(
                "This model's parameters vary in time, and their future values are not known"
            )
        _, engine, count, _ = self._engines(y, min(draws, 1000), **data)
        rng = np.random.default_rng(random_seed)
        return forecast(engine, count, steps, draws, rng, future_covariates, future_times)

    def _long_run(
        self, compute: Callable, covariates: Any, interval: float | None, centre: Callable = np.mean
    ) -> Any:
        inputs = long_run.inputs_at(self._structure, covariates)
        models = self._draws.thinned(1000 if inputs.steps else None)
        return self._summarised(
            [compute(long_run.moves(self._structure, x, inputs)) for x in models], interval, centre
        )

    @staticmethod
    def _summarised(values: list, interval: float | None, centre: Callable = np.mean) -> Any:
        if interval is None:
            return centre(values, axis=0)
        tail = over.tail_of(interval)
        return Band(
            centre(values, axis=0),
            *np.quantile(values, [tail, 1 - tail], axis=0, method="inverted_cdf"),
        )

    def transition_probabilities(
        self, *, covariates: Any = None, gap: float | None = None, interval: float | None = None
    ) -> Any:
        """Return the mean transition matrix, or a `Band` if `interval` is given."""
        if gap is None and "rates" not in self._structure.variables:
            return self._long_run(np.asarray, covariates, interval)
        models = self._draws.thinned(1000)
        return self._summarised(
            [long_run.probabilities(self._structure, x, covariates, gap) for x in models], interval
        )

    def stationary(self, *, covariates: Any = None, interval: float | None = None) -> Any:
        """Return the mean long-run share of each state, or a `Band` if `interval` is given."""
        return self._long_run(long_run.stationary, covariates, interval)

    def dwell_times(self, *, covariates: Any = None, interval: float | None = None) -> Any:
        """Return the expected length of a visit: its posterior median, as the mean can be infinite."""
        return self._long_run(long_run.dwell_times, covariates, interval, np.median)

    def save(self, path: str | os.PathLike) -> None:
        """Write netCDF, atomically. ArviZ opens it, and `bayes_hmm.load` restores this object."""
        from bayes_hmm.bayes.storage import save_posterior

        save_posterior(self, path)
