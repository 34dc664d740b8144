"""Work in pieces, on threads and on other processes gives the answers of one plain pass."""

import pickle
import threading
import time
import tracemalloc
from concurrent.futures import CancelledError, ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_hmm as bh
from bayes_hmm import parallel, programs
from bayes_hmm.inference import engine
from bayes_hmm.training import search
from tests.cases import CAT, GAUSS, NUMERIC, Y3, A, B, P, Y, check_numeric, numeric_model
from tests.families import FAMILIES, with_gaps

RNG = np.random.default_rng(0)
LENGTHS = [1, 2, 57, 3, 4, 33]
COVARIATES = {"covariates": {"x": RNG.normal(size=100)}}
TIMES = {"times": RNG.integers(3, size=100).cumsum()}
ONE_WAY = [[0.95, 0.05], [0, 1]]
MOVES = bh.Regression("x", [[[0, 0], [-2, 1]], [[-1, -1], [0, 0]]])
MODELS = {
    "symbols": (CAT, {}),
    "numbers": (GAUSS, {}),
    "sparse symbols": (bh.HMM([1, 0], ONE_WAY, bh.Categorical(B)), {}),
    "sparse numbers": (bh.HMM([1, 0], ONE_WAY, GAUSS.emission), {}),
    "vectors": (FAMILIES["MvNormal-full"].hmm, {}),
    "known states": (CAT, {"known_states": np.where(RNG.random(100) < 0.2, 1, np.nan)}),
    "covariates": (bh.HMM(bh.Regression("x", [[0, 0], [1, 1]]), MOVES, CAT.emission), COVARIATES),
    "rates": (bh.HMM(P, bh.Rates([[0, 0.3], [0.5, 0]]), GAUSS.emission), TIMES),
}


def cut_into(monkeypatch, steps):
    """Make the engine work on pieces of about this many steps of two states."""
    for name in ("CACHED", "TWO_WAY", "SPARSE"):
        monkeypatch.setattr(engine, name, 2 * steps)
    monkeypatch.setattr(engine, "TABLE_USES", 0)


@pytest.fixture
def _default_threads():
    yield
    bh.set_threads(None)


def every_result(hmm, y, data):
    path, log_probability = hmm.viterbi(y, **data)
    log_likelihood, counts = hmm._engine(y, dict(data)).expected_counts()
    return [
        hmm.log_likelihood(y, **data),
        hmm.log_likelihood(y, per_sequence=True, **data),
        hmm.filter(y, **data),
        hmm.smooth(y, **data),
        hmm.path_log_probability(path, y, **data),
        log_probability,
        hmm.sample_paths(y, 3, random_seed=0, **data),
        hmm.pseudo_residuals(y, random_seed=0, **data),
        log_likelihood,
        *counts,
    ]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("lengths", [[100], LENGTHS])
@pytest.mark.slow
def test_pieces_equal_one_pass(name, lengths, monkeypatch):
    hmm, data = MODELS[name]
    data = {**data, "lengths": lengths}
    y, _ = hmm.sample(100, random_seed=0, **data | {"known_states": None})
    y = with_gaps(y, np.random.default_rng(0))
    whole = every_result(hmm, y, data)
    for steps in (1, 7, 40):
        cut_into(monkeypatch, steps)
        assert sum(map(len, hmm._engine(y, dict(data))._runs(two_way=True))) > 1
        for found, expected in zip(every_result(hmm, y, data), whole, strict=True):
            assert_allclose(found, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", [name for name in NUMERIC if len(NUMERIC[name]["initial"]) < 4])
@pytest.mark.slow
def test_exact_cases_in_pieces(name, monkeypatch):
    (hmm, y), expected = numeric_model(name), NUMERIC[name]["expected"]
    cut_into(monkeypatch, len(y) // 30)
    check_numeric(name)
    if "transition_counts" in expected:
        moves = hmm._engine(y, {}).expected_counts()[1][1]
        assert_allclose(moves, expected["transition_counts"], rtol=1e-9, atol=1e-9)


@pytest.mark.usefixtures("_default_threads")
def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    cut_into(monkeypatch, 60)
    monkeypatch.setattr(search, "_THREADED_CELLS", 0)
    data, found = {"lengths": [20] * 10}, []
    for count in (1, 3):
        bh.set_threads(count)
        fit = bh.baum_welch(Y, bh.Normal(), 2, n_starts=4, random_seed=0, **data)
        found.append([fit.history, *every_result(GAUSS, Y, data)])
    for one, several in zip(*found, strict=True):
        assert_array_equal(one, several)


@pytest.mark.usefixtures("_default_threads")
def test_threads_keep_the_order_of_results_and_of_errors():
    def work(i):
        time.sleep(0.002 * (i % 3))
        if i > 20:
            raise ValueError(i)
        return i, parallel.threads()

    bh.set_threads(3)
    results = parallel.ordered_map(work, range(30))
    assert [next(results) for _ in range(21)] == [(i, 1) for i in range(21)]
    with pytest.raises(ValueError, match="21"):
        next(results)


@pytest.mark.usefixtures("_default_threads")
def test_an_interrupt_stops_the_other_threads():
    def work(_):
        if threading.current_thread() is caller:
            begun.wait()
            raise KeyboardInterrupt
        begun.set()
        try:
            for _ in range(100_000):
                GAUSS.log_likelihood(Y, per_sequence=True)
        except CancelledError:
            stopped.set()

    caller, begun, stopped = threading.current_thread(), threading.Event(), threading.Event()
    bh.set_threads(2)
    with pytest.raises(KeyboardInterrupt):
        list(parallel.ordered_map(work, range(4)))
    assert stopped.wait(60)


@pytest.mark.parametrize("count", [1.5, "two", -1])
def test_a_bad_number_of_threads_is_named(count, monkeypatch):
    with pytest.raises(ValueError, match="threads must be a whole number"):
        bh.set_threads(count)
    monkeypatch.setenv("BAYES_HMM_THREADS", str(count))
    with pytest.raises(ValueError, match="BAYES_HMM_THREADS must be a whole number"):
        parallel.threads()


def test_concurrent_calls_on_one_model():
    def work(seed):
        y, _ = GAUSS.sample(2000 + seed, random_seed=seed)
        return np.concatenate([y, GAUSS.smooth(y)[:, 0], GAUSS.viterbi(y)[0]])

    with ThreadPoolExecutor(4) as pool:
        for seed, found in enumerate(pool.map(work, range(24))):
            assert_array_equal(found, work(seed))


@pytest.mark.parametrize("name", FAMILIES)
def test_models_survive_pickling(name):
    hmm = FAMILIES[name].hmm
    y, _ = hmm.sample(20, random_seed=0)
    assert pickle.loads(pickle.dumps(hmm)).log_likelihood(y) == hmm.log_likelihood(y)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_mapped_input_is_not_copied(tmp_path, monkeypatch):
    cut_into(monkeypatch, 20_000)
    np.save(tmp_path / "y.npy", np.resize(np.array([0, 0, 1, 2, 2], np.int32), 8_000_000))
    y = np.load(tmp_path / "y.npy", mmap_mode="r")

    def work(y):
        CAT.log_likelihood(y)
        bh.baum_welch(y, start=CAT, max_iterations=1, progressbar=False)

    work(y[:100_000])  # Compiling is not what is measured.
    assert peak_bytes(lambda: work(y)) < y.nbytes / 2


def test_new_data_and_new_numbers_compile_nothing():
    def work(seed, lengths):
        hmm = bh.HMM(P, A, bh.Normal([seed, 5], 1))
        y, _ = hmm.sample(sum(lengths), lengths=lengths, random_seed=seed)
        every_result(hmm, y, {"lengths": lengths})
        bh.baum_welch(y, bh.Normal(), 2, n_starts=2, random_seed=seed, lengths=lengths)
        return set(programs._programs), engine.forward.cache_info().misses

    assert work(0, [50, 60]) == work(1, range(1, 60))


@pytest.mark.slow
def test_restarts_on_a_dask_cluster():
    distributed = pytest.importorskip("distributed")
    options = {"n_states": 3, "n_starts": 4, "random_seed": 0, "progressbar": False}
    family = bh.Normal(sigma=bh.Shared())
    here = bh.baum_welch(Y3, family, **options)
    with (
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster),
        distributed.get_task_stream() as stream,
        joblib.parallel_config(backend="dask"),
    ):
        there = bh.baum_welch(Y3, family, **options)
    assert stream.data
    assert_array_equal(there.history, here.history)
