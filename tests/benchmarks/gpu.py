"""Time the log-likelihood and its gradient in JAX against dynamax, in float64.

    python tests/benchmarks/gpu.py            # needs a GPU build of JAX
    python tests/benchmarks/gpu.py --small    # checks the script itself, on any device

The data is on the device before the clock starts, and compiling is not timed.
"""

import argparse
import time
from functools import partial
from importlib.metadata import version

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.hidden_markov_model import inference, parallel_inference

from bayes_hmm.core.jax import jitted
from bayes_hmm.core.ops import Form, Forward

# States, sequences, steps in each.
ROWS = [(4, 1, 2**23), (4, 8192, 1024), (32, 2048, 1024)]
SMALL_ROWS = [(4, 1, 256), (4, 8, 32), (32, 4, 16)]
# A sequential filter costs the same at every step and would take minutes on the longest row.
SEQUENTIAL_STEPS = 2**14


def ours(n_sequences, initial, transition, log_emission):
    starts = jnp.arange(n_sequences) * (len(log_emission) // n_sequences)
    zeros = jnp.zeros(len(initial))
    function = jitted(Forward(("log_likelihood",), Form()))
    return function(initial, transition, log_emission, starts, zeros, zeros)[0]


def dynamax(module, n_sequences, initial, transition, log_emission):
    def one(sequence):
        return module.hmm_filter(initial, transition, sequence).marginal_loglik

    if n_sequences == 1:
        return one(log_emission)
    return jax.vmap(one)(log_emission.reshape(n_sequences, -1, len(initial))).sum()


def with_gradient(function, **options):
    return jax.jit(jax.value_and_grad(function, argnums=(0, 1, 2)), compiler_options=options)


def nanoseconds_per_step(function, inputs):
    times = []
    for _ in range(8):
        start = time.perf_counter()
        jax.block_until_ready(function(*inputs))
        times.append(time.perf_counter() - start)
    return np.median(times[1:]) / len(inputs[2]) * 1e9


def compare(k, n_sequences, length):
    rng = np.random.default_rng(1)
    laws = rng.dirichlet(np.ones(k), size=k + 1)
    log_emission = -0.5 * rng.normal(size=(n_sequences * length, k)) ** 2
    inputs = jax.device_put([laws[0], laws[1:], log_emission])
    function = with_gradient(partial(ours, n_sequences))
    start = time.perf_counter()
    jax.block_until_ready(function(*inputs))
    first_call = time.perf_counter() - start
    own = nanoseconds_per_step(function, inputs)
    print(f"K = {k}, {n_sequences:,} x {length:,} steps")
    print(f"  bayes_hmm           {own:10.2f} ns/step  (first call {first_call:.1f} s)")
    for name, module in [("sequential", inference), ("parallel", parallel_inference)]:
        cut = module is inference and length > SEQUENTIAL_STEPS
        given = [*inputs[:2], inputs[2][:SEQUENTIAL_STEPS]] if cut else inputs
        # With Triton's matrix products, XLA aborts while compiling the parallel filter.
        options = {"xla_gpu_enable_triton_gemm": False} if module is parallel_inference else {}
        rival = with_gradient(partial(dynamax, module, n_sequences), **options)
        try:
            theirs = jax.block_until_ready(rival(*given))
        except jax.errors.JaxRuntimeError as error:
            print(f"  dynamax {name:11} failed: {str(error).splitlines()[0][:100]}")
            continue
        for a, b in zip(jax.tree.leaves(function(*given)), jax.tree.leaves(theirs), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9, equal_nan=False)
        other = nanoseconds_per_step(rival, given)
        note = f", on the first {SEQUENTIAL_STEPS:,} steps" if cut else ""
        print(f"  dynamax {name:11} {other:10.2f} ns/step  ({other / own:.1f}x{note})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    rows = SMALL_ROWS if parser.parse_args().small else ROWS
    jax.config.update("jax_enable_x64", True)
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "pytensor", "dynamax"))
    print(f"{jax.devices()[0].device_kind}; {versions}")
    for row in rows:
        compare(*row)


if __name__ == "__main__":
    main()
