"""The user's settings and cache neither change the results nor are changed."""

import os
import subprocess
import sys

import joblib
import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose

import bayes_hmm as bh
from bayes_hmm import programs
from bayes_hmm.core.compiler import caching
from bayes_hmm.emissions import family as families
from tests.bayes.helpers import PYTHON, Y

pytestmark = pytest.mark.slow
CHAIN = [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]]
MODEL = f"import bayes_hmm as bh\nhmm = bh.HMM(*{CHAIN}, bh.Normal([0.1, 4.1], 1.1))\n"


def run(program, **environment):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_damaged_cache_files_are_compiled_again(tmp_path):
    program = f"""
import pathlib, pytensor.tensor as pt
from bayes_hmm.core.compiler import Kernel, kernel

def flipped(data):
    at = data.index(b"ELF") + 100 if b"ELF" in data else len(data) // 2
    return data[:at] + bytes(500) + data[at + 500 :]

x = pt.vector()
Kernel([x], [x.sum()])
for pattern in ("*.nbi", "*.nbc", "*.nb*"):
    for damage in (lambda data: data[:-30], lambda data: b"", flipped):
        paths = list(pathlib.Path({str(tmp_path)!r}).rglob(pattern))
        assert paths
        for path in paths:
            path.write_bytes(damage(path.read_bytes()))
        kernel._compile.cache_clear()
        assert Kernel([x], [x.sum()]).call([1, 2]) == [3]
"""
    run(program, PYTENSOR_FLAGS=f"base_compiledir={tmp_path}")


@pytest.mark.parametrize("module", ["core.compiler.kernel", "core.compiler.native", "bayes.nuts"])
def test_the_cache_key_covers_the_calling_glue(module, monkeypatch):
    def intrinsic():
        pass

    intrinsic.__module__ = "bayes_hmm.bayes.nuts"
    before = caching.cache_key("", {"invoke": intrinsic}, "")
    digest = caching._module_digest
    monkeypatch.setattr(caching, "_module_digest", lambda x: digest(x) + "!" * x.endswith(module))
    assert caching.cache_key("", {"invoke": intrinsic}, "") != before


def test_numba_without_its_compiler_is_refused_in_words():
    with pytest.raises(AssertionError, match="RuntimeError.*NUMBA_DISABLE_JIT"):
        run(MODEL + "hmm.log_likelihood([1.0])", NUMBA_DISABLE_JIT="1")


def test_jax_is_left_as_it_was():
    pytest.importorskip("jax")
    program = """
import os, jax, numpy as np, pytensor, pytensor.tensor as pt
y, flags = np.linspace(0, 4, 9), os.environ.get("XLA_FLAGS")
assert abs(hmm.log_likelihood(y, backend="jax") - hmm.log_likelihood(y)) < 1e-12
assert jax.numpy.ones(1).dtype == "float32" and os.environ.get("XLA_FLAGS") == flags
x = pt.vector()  # The user's own functions still get what PyTensor would have set up.
assert pytensor.function([x], x + 1e-12, mode="JAX")(y)[1] == y[1] + 1e-12
"""
    run(MODEL + program)


@pytest.mark.slow
def test_sampling_in_jax_leaves_it_as_it_was():
    pytest.importorskip("jax")
    program = """
import os
os.environ.pop("XLA_FLAGS", None)  # An earlier test's NumPyro may have left PyMC's own.
import jax, pymc as pm
from bayes_hmm.core.precision import sampling_in_float64

model, flags = bh.build_model([0.1, 4.2, 3.9, 0.3], bh.Normal(), 2), os.environ.get("XLA_FLAGS")
with sampling_in_float64(backend="jax"):
    idata = pm.sample(5, tune=5, chains=1, model=model, backend="jax", progressbar=False)
mu = idata.posterior["mu"]
assert (mu != mu.astype("float32")).all() and jax.numpy.ones(1).dtype == "float32"
assert os.environ.get("XLA_FLAGS") == flags and len(jax.devices("cpu")) == 1
"""
    run(MODEL + program)


@pytest.mark.filterwarnings("ignore::bayes_hmm.FitWarning", "ignore:This process")
@pytest.mark.slow
def test_the_multiprocessing_backend():
    options = {"n_starts": 2, "random_seed": 1}
    alone = bh.baum_welch(Y, bh.Normal(), 2, **options)
    with joblib.parallel_config(backend="multiprocessing", n_jobs=2):
        assert bh.baum_welch(Y, bh.Normal(), 2, **options).log_likelihood == alone.log_likelihood
        table = bh.compare(Y, bh.Normal(), [1, 2], draws=100, tune=100, chains=1, **options)
    assert str(table.index[0]) == "2"


@pytest.mark.parametrize(
    "family",
    [
        bh.Normal([0.1, 4.1], 1.1),
        bh.StudentT(4.1, [0.1, 4.1], 1.1),
        bh.Gamma([1.1, 4.1], 1.1),
        bh.HurdleGamma(0.7, [1.1, 4.1], 1.1),
        bh.Weibull([1.1, 4.1], 1.1),
        bh.VonMises([0.1, 2.1], 1.1),
        bh.NegativeBinomial([1.1, 4.1], 1.1),
    ],
    ids=lambda x: type(x).__name__,
)
def test_float32_moves_nothing(family, monkeypatch):
    results = []
    for dtype in ("float32", "float64"):
        monkeypatch.setattr(programs, "_programs", {})
        monkeypatch.setattr(families, "_samplers", {})
        with pytensor.config.change_flags(floatX=dtype):
            hmm = bh.HMM(*CHAIN, family)
            y, _ = hmm.sample(20, random_seed=1)
            results.append([*y, hmm.log_likelihood(y)])
    assert results[0] == results[1]


def test_float32_leaves_the_pymc_model_whole():
    found = []
    for dtype in ("float32", "float64"):
        with pytensor.config.change_flags(floatX=dtype, mode=PYTHON["mode"]):
            model = bh.build_model(abs(Y[40:60]), bh.Gamma(), 2)
            found.append(model.point_logps(round_vals=12))
            assert np.isfinite(pm.draw(model["y"], random_seed=1)).all()
    assert_allclose(found[0]["y"], found[1]["y"], rtol=1e-12)
