"""The questions that follow a fit, answered with the parameters' uncertainty."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy.special import logsumexp

from bayes_hmm import renumbering
from bayes_hmm.arguments import check_count, generator
from bayes_hmm.bayes import checks, predictive, relabel, renaming, tables, trace
from bayes_hmm.bayes import draws as over
from bayes_hmm.bayes.draws import Band, Draws
from bayes_hmm.bayes.handwritten import Handwritten
from bayes_hmm.bayes.pymc_model import ObservedRV
from bayes_hmm.data import read
from bayes_hmm.data.keywords import unexpected_keyword
from bayes_hmm.data.reading import KEYWORDS
from bayes_hmm.hmm import HMM
from bayes_hmm.inference import long_run
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.engine import Engine
from bayes_hmm.inference.forecast import forecast
from bayes_hmm.inference.residuals import pseudo_residuals
from bayes_hmm.parameters.chains import Generator, stationary_law
from bayes_hmm.programs import Arrays
from bayes_hmm.training.run import Run

_SOME_DRAWS = 1000  # Enough for results that cost more than a pass over the data.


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
        if not isinstance(model, pm.Model) or not isinstance(idata, xr.DataTree):
            raise TypeError(
                "Posterior takes a PyMC model and then its draws, as pm.sample returns them"
            )
        idata, group = idata.copy(), idata.children["posterior"].to_dataset().copy(deep=True)
        built = [x.owner.op for x in model.observed_RVs if isinstance(x.owner.op, ObservedRV)]
        if built:
            dataset = built[0].dataset
            learned = [v.name for v in dataset.structure.learned]
            if added := sorted(set(map(str, group.data_vars)) - set(learned)):
                raise ValueError(
                    f"{added} were added to a model from bh.build_model, and cannot be relabelled "
                    "with it. Compute them from posterior.idata, or write a model around "
                    "bh.HiddenMarkov"
                )
            values = relabel.relabelled(dataset, trace.draws_in(group, dataset.structure).stored)
            idata["posterior"] = trace.posterior_group(dataset, values, group)
            self._setup(dataset, idata, None)
        else:
            own = Handwritten(model, group, name)
            idata["posterior"] = own.relabelled(group)
            self._setup(own.dataset, idata, None, own.draws(), own.rv.name)
            self._names = list(own.stored)
        self.model = model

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
        group = idata.children["posterior"].to_dataset()
        self._names = [str(name) for name in group.data_vars]
        self._draws = draws or trace.draws_in(group, dataset.structure)
        self.modes: list[tuple[float, HMM]] = []
        self._runs: list[Run] = []  # Of the search that came before sampling.
        self._step_terms = predictive.attach(idata, name, dataset, self._draws)

    def __repr__(self) -> str:
        names = ", ".join(self._names)
        return f"<Posterior: {self.n_states} states, {len(self._draws)} draws of {names}>"

    # PyMC's graphs hold closures, which plain pickle refuses.

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    @cached_property
    def _convergence(self) -> checks.Convergence:
        return checks.convergence(self.idata, self._names)

    @cached_property
    def _rivals(self) -> list[str]:
        return checks.rival_modes(self._dataset, self._runs, self._draws)

    @cached_property
    def model(self) -> pm.Model:
        """The PyMC model."""
        if self._make_model is None:
            raise AttributeError(
                "A posterior that was loaded, renamed or reordered has no PyMC model; "
                "bh.build_model makes one"
            )
        return self._make_model()

    @property
    def n_states(self) -> int:
        return self._structure.k

    @property
    def states(self) -> tuple | None:
        return self._structure.states.names

    @property
    def terminal(self) -> tuple | None:
        return self._structure.terminal_states

    def renamed(self, names: Sequence | dict) -> "Posterior":
        """Return these draws with a list of new names for the states, or a dict from old to new."""
        return self._moved(np.arange(self.n_states), names)

    def reordered(self, order: Sequence) -> "Posterior":
        """Return these draws with the states in `order`. They keep any names."""
        return self._moved(renumbering.order_of(self._structure, order))

    def _moved(self, order: np.ndarray, names: Any = None) -> "Posterior":
        if (
            self._dataset.whole
            or not set(self._draws.stored) <= set(self._structure.variables)
            or self._names != list(self._draws.stored)
        ):
            raise ValueError(
                "The states of a hand-written model take their names from its coords. Change "
                "those, or use point_estimate()"
            )
        mean = self.point_estimate()._moved(order, names)
        dataset, idata, draws = renaming.moved(self._dataset, self.idata, self._draws, mean, order)
        new = self._of(dataset, idata, None, draws, self._name)
        new._rivals, new._log_densities = self._rivals, self._log_densities
        new.modes = [(score, hmm._moved(order, names)) for score, hmm in self.modes]
        return new

    def summary(self, **options: Any) -> pd.DataFrame:
        """Return ArviZ's summary table; `options` go to `arviz.summary`."""
        return tables.summary(self.idata, **options)

    def sensitivity(self, **options: Any) -> pd.DataFrame:
        """Return how far each parameter moves when the prior or the likelihood is power-scaled.

        A ``prior`` above 0.05 means that the prior matters. `options` go to `arviz.psense_summary`.
        """
        _, engine, count, cells = self._engines(None, None)
        likelihoods = {self._name: over.stacked(lambda i: engine(i).log_likelihood(), count, cells)}
        priors: Arrays = self._log_densities
        if not priors and (self._make_model or "model" in vars(self)):
            priors, others = tables.model_densities(self.model, self.idata, self._name)
            likelihoods |= others
        return tables.sensitivity(self.idata, priors, likelihoods, **options)

    @cached_property
    def _log_densities(self) -> dict[str, np.ndarray]:
        """Each variable's log prior at each draw, if the library knows its prior."""
        return tables.log_priors(self._structure.learned, self._draws)

    def diagnose(self) -> list[str]:
        """Return what is wrong with the draws and what to do about it; nothing if all is well."""
        found = checks.problems(self.idata, self._convergence, self._dataset, self._draws)
        return found + self._rivals

    def loo(self, *, by: str = "step", **options: Any) -> Any:
        """Estimate predictive accuracy by leaving data out; `options` go to `arviz.loo`.

        Parameters
        ----------
        by : {"step", "sequence"}
            Predict each observation from all the others, or each sequence from the others.
        """
        import arviz as az

        predictive.check_leaving_out(self._dataset, by, len(self._draws))
        if by == "step":
            group = self._step_terms.load()
        else:
            fitted = self._name, self._dataset, self._draws
            group = predictive.sequence_terms(self.idata["posterior"], *fitted)
        groups = {"posterior": self.idata.posterior.to_dataset(), "log_likelihood": group}
        defaults = {"pointwise": True, "reff": checks.relative_efficiency(self.idata, self._names)}
        return az.loo(xr.DataTree.from_dict(groups), **defaults | options)

    def point_estimate(self) -> HMM:
        """Return the model at the posterior mean."""
        if self._dataset.whole:
            raise ValueError(
                "The parameters vary over the fitted data, so no single HMM describes them"
            )
        stored, values = self._draws.stored, dict(self._draws.known)
        for name, x in stored.items():
            values[name] = np.where(np.ptp(x, axis=0), x.mean(0), x[0])  # Known entries stay exact.
        # A group's effect is a spread times an offset, and it is that product that is averaged.
        for effects in self._structure.group_effects:
            sigma, offset = (v.name for v in effects.variables)
            if sigma in stored and offset in stored:
                values[offset] = (stored[offset] * stored[sigma][:, None]).mean(0) / values[sigma]
        return HMM._of(self._structure, values)

    def _engines(
        self,
        y: Any,
        draws: int | None,
        backend: str | None = None,
        new_groups: bool = False,
        **data: Any,
    ) -> tuple[Dataset, Callable[[int], Engine], int, int]:
        """The data, an engine for each draw, the number of draws and the size of one's work."""
        dataset, models = self._dataset, self._draws.thinned(draws)
        if y is not None:
            if dataset.whole:
                raise ValueError(
                    "This model's parameters vary over the fitted data. For other data, call "
                    "pm.set_data and make a new bh.Posterior(model, idata)"
                )
            sequences = read(y, self._structure.emission.ndim, **data)
            dataset = Dataset(self._structure, sequences, new_groups=new_groups)
        elif (
            given := [name for name, x in data.items() if x is not None]
            + ["new_groups"] * new_groups
        ):
            for name in set(data) - set(KEYWORDS):
                raise unexpected_keyword(name, KEYWORDS)
            raise ValueError(f"{', '.join(given)} describes new data, so pass y too")

        def engine(draw: int) -> Engine:
            rng = np.random.default_rng(draw) if dataset.inputs.new_groups else None
            values = long_run.with_new_groups(models[draw], dataset.inputs, rng)
            return Engine(dataset, values, backend)

        return dataset, engine, len(models), dataset.n_steps * self.n_states

    def _probabilities(
        self, name: str, y: Any, interval: float | None, draws: int | None, data: dict
    ) -> Any:
        dataset, engine, count, cells = self._engines(y, draws, **data)

        def rows(draw: int) -> np.ndarray:
            return engine(draw).rows(name)[1]

        if interval is None:
            return dataset.data.mirror(over.mean(rows, count, cells), self.states)
        band = over.band(rows, count, cells, interval)
        return Band(*(dataset.data.mirror(x, self.states) for x in band))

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
        dataset, engine, count, cells = self._engines(y, draws, **data)
        best = over.mean(lambda draw: engine(draw).rows("smoothed")[1], count, cells).argmax(1)
        return dataset.data.mirror(self._structure.states.decode(best), name="state")

    def viterbi(self, y: Any = None, *, draws: int | None = None, **data: Any) -> tuple[Any, float]:
        """Return the path with the highest posterior mean of ``log P(path, y)``, and that mean."""
        dataset, engine, count, cells = self._engines(y, draws, **data)
        path, log_probability = predictive.best_average_path(engine, count, cells)
        states = self._structure.states.decode(path)
        return dataset.data.mirror(states, name="state"), log_probability

    def log_likelihood(
        self, y: Any = None, *, per_sequence: bool = False, draws: int | None = None, **data: Any
    ) -> Any:
        """Return the log of the posterior mean of ``P(y)``: the score of held-out data."""
        dataset, engine, count, cells = self._engines(y, draws, **data)
        method = Engine.per_sequence if per_sequence else Engine.log_likelihood
        terms = over.stacked(lambda draw: method(engine(draw)), count, cells)
        score = logsumexp(terms, 0) - np.log(count)
        return dataset.data.per_sequence(score) if per_sequence else float(score)

    def sample_paths(
        self, y: Any = None, draws: int = 100, *, random_seed: Any = None, **data: Any
    ) -> Any:
        """Draw paths, each under another draw of the parameters, as (draws, T)."""
        check_count("draws", draws)
        dataset, engine, count, cells = self._engines(y, draws, **data)
        rngs = generator(random_seed).spawn(draws)
        paths = over.stacked(
            lambda draw: engine(draw % count).sample_paths(1, rngs[draw])[0], draws, cells
        )
        return dataset.data.mirror_draws(self._structure.states.decode(paths))

    def pseudo_residuals(
        self, y: Any = None, *, draws: int | None = 200, random_seed: Any = None, **data: Any
    ) -> Any:
        """Return the normal score of each observation given all the others."""
        dataset, engine, count, cells = self._engines(y, draws, **data)
        residuals = pseudo_residuals(
            dataset,
            lambda f: over.mean(lambda draw: f(engine(draw)), count, cells),
            generator(random_seed),
        )
        family = self._structure.emission
        columns = family.column_names() if family.ndim else None
        return dataset.data.mirror(residuals, columns, "residual")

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
        if isinstance(y, int | np.integer):
            raise TypeError(f"The first argument is the data; for {y} steps ahead, pass steps={y}")
        if self._dataset.whole:
            raise ValueError(
                "This model's parameters vary in time, and their future values are not known"
            )
        check_count("draws", draws)
        _, engine, count, _ = self._engines(y, min(draws, _SOME_DRAWS), **data)
        rng = generator(random_seed)
        return forecast(engine, count, steps, draws, rng, future_covariates, future_times)

    def _long_run(
        self, compute: Callable, covariates: Any, interval: float | None, median: bool = False
    ) -> Any:
        """Summarise a function of each draw's transition probabilities or rates."""
        structure, inputs = self._structure, long_run.inputs_at(self._structure, covariates)
        has_rows = structure.transition.varies and not isinstance(structure.transition, Generator)
        return over.summarised(
            lambda values: compute(long_run.moves(structure, values, inputs)),
            self._draws.thinned(_SOME_DRAWS if has_rows else None),
            interval,
            median,
        )

    def transition_probabilities(
        self, *, covariates: Any = None, gap: Any = None, interval: float | None = None
    ) -> Any:
        """Return the mean transition matrix, or a `Band` if `interval` is given."""
        if gap is None and not isinstance(self._structure.transition, Generator):
            return self._long_run(np.asarray, covariates, interval)
        return over.summarised(
            lambda values: long_run.probabilities(self._structure, values, covariates, gap),
            self._draws.thinned(_SOME_DRAWS),
            interval,
        )

    def stationary(self, *, covariates: Any = None, interval: float | None = None) -> Any:
        """Return the mean long-run share of each state, or a `Band` if `interval` is given."""
        return self._long_run(stationary_law, covariates, interval)

    def dwell_times(self, *, covariates: Any = None, interval: float | None = None) -> Any:
        """Return the posterior median of a visit's expected length, whose mean can be infinite."""
        return self._long_run(long_run.dwell_times, covariates, interval, median=True)

    def save(self, path: str | os.PathLike) -> None:
        """Write netCDF, atomically. ArviZ opens it, and `bayes_hmm.load` restores this object."""
        from bayes_hmm.bayes.storage import save_posterior

        save_posterior(self, path)
