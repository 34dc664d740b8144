"""Pictures of an `HMM` or a `Posterior`. Each takes ``ax=`` and returns the axes it drew on."""

from bayes_hmm.plots.chain import covariate_effect, transitions
from bayes_hmm.plots.fit import emissions, history, residuals
from bayes_hmm.plots.series import forecast, states
from bayes_hmm.plots.style import colours

__all__ = [
    "colours",
    "covariate_effect",
    "emissions",
    "forecast",
    "history",
    "residuals",
    "states",
    "transitions",
]
