"""Convergence checks, in words that say what to do."""

from typing import Any, NamedTuple

import numpy as np

from bayes_hmm.bayes.draws import Draws
from bayes_hmm.inference.dataset import Dataset
from bayes_hmm.inference.engine import Engine
from bayes_hmm.programs import Arrays
from bayes_hmm.training.run import DROPPED, Run

R_HAT, ESS = 1.01, 400
_STUCK = 1.05  # An R-hat that a longer run is unlikely to cure.
# A rival mode is at most this far below the best, and differs on this share of the steps.
_RIVAL_NATS, _RIVAL_SHARE = 5.0, 0.05


class Convergence(NamedTuple):
    """The largest R-hat and the least bulk ESS, each with its variable."""

    r_hat: float
    unmixed: str
    ess: float
    slowest: str

    @property
    def needs_more_draws(self) -> bool:
        """Whether it falls short, but not so far that the chains may be in different modes."""
        return (self.r_hat > R_HAT or self.ess < ESS) and self.r_hat < _STUCK


def convergence(idata: Any, names: list[str]) -> Convergence:
    from arviz_stats.base import array_stats

    r_hats, sizes = [(1.0, "")], [(np.inf, "")]
    for name in names:
        values = _moving(idata, name)
        if values.size and values.shape[1] >= 4:
            sizes.append((np.nanmin(array_stats.ess(values, 0, 1)), name))
            if len(values) > 1:
                r_hats.append((np.nanmax(array_stats.rhat(values, 0, 1)), name))
    return Convergence(*max(r_hats), *min(sizes))


def relative_efficiency(idata: Any, names: list[str]) -> float:
    """Effective draws per draw, as `arviz.loo` would compute it if no entry were constant."""
    from arviz_stats.base import array_stats

    values = np.concatenate([_moving(idata, name) for name in names], axis=2)
    if len(values) == 1 or not values.size:
        return 1.0
    return float(
        array_stats.ess(values[..., :200], 0, 1, method="mean").mean() / values[..., 0].size
    )


def _moving(idata: Any, name: str) -> np.ndarray:
    """``(chain, draw, entry)``, without the known entries."""
    values = idata.posterior[name].transpose("chain", "draw", ...).to_numpy()
    values = values.reshape(*values.shape[:2], -1)
    return values[..., np.ptp(values, axis=(0, 1)) > 0]


def divergences(idata: Any) -> int:
    stats = idata.children.get("sample_stats", ())
    return int(stats["diverging"].sum()) if "diverging" in stats else 0


def problems(idata: Any, mixing: Convergence, dataset: Dataset, draws: Draws) -> list[str]:
    found = []
    r_hat, unmixed, ess, slowest = mixing
    if r_hat > R_HAT:
        advice = "Sample longer, with draws= and tune=."
        if r_hat >= _STUCK:
            advice = "Look at az.plot_trace, then try fewer states or firmer priors."
        found.append(
            f"The chains disagree: R-hat is {r_hat:.3f} for {unmixed}, above {R_HAT}. {advice}"
        )
    if ess < ESS:
        found.append(
            f"The effective sample size (ESS) of {slowest} is only {ess:.0f}, below {ESS}. "
            "Raise draws=."
        )
    if count := divergences(idata):
        found.append(
            f"The sampler had {count} divergences, so the draws may be biased. Raise "
            "target_accept=, give firmer priors or use fewer states."
        )
    return found + _empty_states(dataset, draws)


def _smoothed(dataset: Dataset, values: Arrays) -> np.ndarray:
    return Engine(dataset, values).rows("smoothed")[1]


def _empty_states(dataset: Dataset, draws: Draws) -> list[str]:
    few = draws.thinned(20 if dataset.n_steps < 100_000 else 3)
    seen = dataset.observed_steps()
    visits = np.median([seen @ _smoothed(dataset, values) for values in few], axis=0)
    visits[dataset.structure.terminal] = np.inf
    least = min(5.0, 0.1 * dataset.n_observed / len(visits))
    return [
        f"State {state!r} is nearly empty, with about {count:.1f} observations, so its parameters "
        "mostly follow the prior. Try fewer states; bh.compare can choose."
        for state, count in zip(dataset.structure.states.listed(), visits, strict=True)
        if count < least
    ]


def rival_modes(dataset: Dataset, runs: list[Run], draws: Draws) -> list[str]:
    """Report an optimum that fits about as well as the best, but that no draw comes near."""
    rivals = [
        x
        for x in runs[1:]
        if x.reason != DROPPED and abs(runs[0].objective - x.objective) < _RIVAL_NATS
    ]
    if not rivals:
        return []
    best = _smoothed(dataset, runs[0].values)
    for rival in rivals:
        other = _smoothed(dataset, rival.values)
        if (apart := _distance(best, other)) < _RIVAL_SHARE:
            continue
        sample = (_smoothed(dataset, values) for values in draws.thinned(100))
        if not any(_distance(other, x) < max(_distance(best, x), 0.8 * apart) for x in sample):
            return [
                "There is a rival mode that the chains did not visit. Its log-likelihood is "
                f"{rival.log_likelihood:.2f} against {runs[0].log_likelihood:.2f}, and it assigns "
                f"{apart:.0%} of the steps to other states, so the intervals are too narrow. "
                "Compare it (posterior.modes), then try another number of states, or priors that "
                "choose between them."
            ]
    return []


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    """The share of steps that are assigned differently, whatever the states' order."""
    from scipy.optimize import linear_sum_assignment

    order = linear_sum_assignment(a.T @ b, maximize=True)[1]
    return float(abs(a - b[:, order]).sum() / 2 / len(a))
