"""`bh.core.log_likelihood` with its full gradient, compiled by PyTensor with K not static."""

import numpy as np
import pytensor
import pytensor.tensor as pt

import bayes_hmm as bh
from tests.benchmarks.timing import header, installed, row, seconds

N_STEPS = 20_000


def in_logs(initial, transition, log_emission):
    def step(emitted, predicted, log_transition):
        joint = predicted + emitted
        return pt.logsumexp(joint[:, None] + log_transition, axis=0)

    predicted = pytensor.scan(
        step, [log_emission], [pt.log(initial)], [pt.log(transition)], return_updates=False
    )
    return pt.logsumexp(predicted[-2] + log_emission[-1])


def compiled(log_likelihood):
    inputs = [pt.vector(), pt.matrix(), pt.matrix()]
    value = log_likelihood(*inputs)
    return pytensor.function(inputs, [value, *pt.grad(value, inputs)])


def bare_hmmlearn(initial, transition, log_emission):
    from hmmlearn import _hmmc

    emission = np.exp(log_emission)
    value, forward, scaling = _hmmc.forward_scaling(initial, transition, emission)
    backward = _hmmc.backward_scaling(initial, transition, emission, scaling)
    return (
        value,
        None,
        _hmmc.compute_scaling_xi_sum(forward, transition, backward, emission) / transition,
    )


def run():
    rng, ours = np.random.default_rng(0), compiled(bh.core.log_likelihood)
    others = {"log-space scan": compiled(in_logs)}
    others |= {"hmmlearn's C++": bare_hmmlearn} if installed("hmmlearn") else {}
    header("K", "ns a step", *others)
    for k in (2, 3, 4, 8, 12, 16):
        arrays = (
            rng.dirichlet(np.ones(k)),
            rng.dirichlet(np.ones(k), k),
            rng.normal(size=(N_STEPS, k)),
        )
        for other in others.values():
            np.testing.assert_allclose(other(*arrays)[2], ours(*arrays)[2], rtol=1e-6)
        own, *times = (
            seconds(lambda f=f, arrays=arrays: f(*arrays)) for f in (ours, *others.values())
        )
        row(k, own / N_STEPS * 1e9, *(x / own for x in times))
