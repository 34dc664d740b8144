"""Hand a compiled posterior to nutpie.

`pymc.sample` would rewrite and compile the model's graph again, which takes far longer than
sampling most HMMs. Here nutpie calls the generated kernel directly.
"""

from functools import cache
from typing import Any

import numpy as np
from pytensor import config

from bayes_hmm.bayes.density import Target
from bayes_hmm.core.compiler.kernel import cached_source
from bayes_hmm.parameters.space import THETA

# The user data is [closure, count, *arguments], in the layout of `core.compiler.native`. The
# first argument is the position, and the last three are the value, the gradient and its length.
# A positive status rejects the point; a negative one would make nutpie panic.
_LOG_DENSITY = """
def log_density(size, position, gradient, value, data):
    arguments = numba.carray(data, 2 + data[1])[2:].copy()
    slopes = numba.carray(gradient, size)
    arguments[0] = numba.carray(position, size).ctypes.data
    arguments[-3] = numba.carray(value, 1).ctypes.data
    arguments[-2] = slopes.ctypes.data
    if invoke(data[0], arguments):
        return 3
    total = value[0]
    for slope in slopes:
        total += 0.0 * slope
    return 0 if abs(total) < np.inf else 3
"""
_EXPAND = """
def expand(size, expanded, position, result, data):
    for i in range(size):
        result[i] = position[i]
    return 0
"""


@cache
def _entry_points() -> tuple[Any, Any]:
    """The two C functions that nutpie calls. They serve every model."""
    import numba
    from llvmlite import ir

    @numba.extending.intrinsic
    def invoke(typing_context: Any, closure: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            word = ir.IntType(64)
            table = builder.inttoptr(values[0], word.as_pointer())
            kind = ir.FunctionType(word, [word.as_pointer()] * 2).as_pointer()
            words = context.make_array(arguments)(context, builder, values[1]).data
            return builder.call(builder.inttoptr(builder.load(table), kind), [table, words])

        return numba.int64(closure, arguments), generate

    size, floats, words = (
        numba.int64,
        numba.types.CPointer(numba.float64),
        numba.types.CPointer(numba.int64),
    )
    environment = {"numba": numba, "np": np, "invoke": invoke}
    log_density, expand = (
        numba.cfunc(signature, cache=config.numba__cache)(
            cached_source(source, name, environment, "nutpie")
        )
        for source, name, signature in [
            (_LOG_DENSITY, "log_density", size(size, floats, floats, floats, words)),
            (_EXPAND, "expand", size(size, size, floats, floats, words)),
        ]
    )
    return log_density, expand


def sample(target: Target, *, progressbar: Any, draws: int, chains: int, **options: Any) -> Any:
    """Return nutpie's DataTree, whose one variable is the position ``z``."""
    import nutpie
    from nutpie.compile_pymc import CompiledPyMCModel
    from pymc.progress_bar import NutpieProgressBarManager

    size, program = target.space.size, target.program
    assert program.kernel is not None
    assert program.names[0] == THETA
    pairs = zip(program.names, program.kernel.dtypes, strict=True)
    arrays = [np.asarray(target.arrays[name], dtype, "C") for name, dtype in pairs]
    words = [word for x in arrays for word in (x.ctypes.data, *x.shape)] + [0, 0, size]

    def start(seed: int) -> np.ndarray:
        """Somewhat wider than the posterior, so that R-hat has something to detect."""
        return np.random.default_rng(seed).uniform(-2, 2, size)

    log_density, expand = _entry_points()
    model = CompiledPyMCModel(
        dims={},
        compiled_logp_func=log_density,
        compiled_expand_func=expand,
        initial_point_func=start,
        shared_data={"arrays": arrays},
        shared_var_keys={},
        user_data=np.array([program.kernel.closure.address, len(words), *words], np.int64),
        n_expanded=size,
        shape_info=(["z"], [slice(0, size)], [(size,)]),
        logp_func=None,
        expand_func=None,
        _n_dim=size,
        _shapes={"z": (size,)},
        _coords={},
    )
    options |= {"draws": draws, "chains": chains, "save_warmup": False, "progress_bar": False}
    if "max_treedepth" in options:  # PyMC's name for it.
        options["maxdepth"] = options.pop("max_treedepth")
    if options["tune"] == 0:  # nutpie cannot do without a step of warm-up; PyMC gives it one too.
        options["tune"] = 1
    if not progressbar:
        return nutpie.sample(model, **options)
    with NutpieProgressBarManager(chains=chains, draws=draws, progressbar=progressbar) as bars:
        return nutpie.sample(model, progress_callback=bars.update, **options)
