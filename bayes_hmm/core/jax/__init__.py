"""The core's ops in JAX, with schedules that suit a GPU. Importing this imports JAX.

``schedules``  `scan.step` as a tree over time, and over sequences side by side
``dispatch``   the choice of a schedule, the analytic gradient, and PyTensor's JAX backend
"""

from bayes_hmm.core.jax.dispatch import SCHEDULES, jitted, run

__all__ = ["SCHEDULES", "jitted", "run"]
