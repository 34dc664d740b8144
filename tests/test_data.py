"""Data as users hold it."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayes_hmm as bh
from tests.cases import CAT, GAUSS, A, B, P, Y, Z, log_emission
from tests.enumeration import Enumeration
from tests.families import COVS, MEANS

pytestmark = pytest.mark.filterwarnings("error")

LETTERS = bh.HMM(P, A, bh.Categorical(B, symbols="abc"))
VECTORS = bh.HMM(P, A, bh.MvNormal(MEANS, COVS, columns=["u", "v"]))
ROWS = np.random.default_rng(0).normal(size=(6, 2))


@pytest.mark.parametrize(
    "y",
    [
        [0, 2, 1],
        (0.0, 2.0, 1.0),
        np.array([0, 2, 1], np.uint8),
        np.array([0, 2, 1], np.float16),
        np.array([0, 2, 1], ">i4"),
        np.array([0, 2, 1], object),
        np.array([[0], [2], [1]]),
        np.array([1, 9, 2, 9, 0])[::-2],
        pd.Series([0, 2, 1], dtype="Int64"),
        pd.Series([0, 2, 1], dtype="category"),
        pd.Index([0, 2, 1]),
        pd.array([0, 2, 1]),
        pd.DataFrame({"y": [0, 2, 1]}),
    ],
)
def test_every_container_of_symbols(y):
    assert CAT.log_likelihood(y) == pytest.approx(-3.731617345292655, abs=1e-14)


@pytest.mark.parametrize(
    "y",
    [
        "acb",
        ["a", "c", "b"],
        np.array(["a", "c", "b"]),
        np.array(["a", "c", "b"], "S1"),
        np.array(["a", "c", "b"], "S4"),
        np.array(["a", "c", "b"], np.dtypes.StringDType()),
        pd.Series(["a", "c", "b"], dtype="string"),
        pd.Categorical(["a", "c", "b"], ["c", "b", "a"]),
    ],
)
def test_every_container_of_labels(y):
    assert LETTERS.log_likelihood(y) == pytest.approx(-3.731617345292655, abs=1e-14)
    assert sorted(bh.supervised(y, [0, 1, 0], bh.Categorical()).emission.symbols) == list("abc")


@pytest.mark.parametrize(
    ("hmm", "y"),
    [
        (CAT, [0, np.nan, 1]),
        (CAT, [0, None, 1]),
        (CAT, [0, pd.NA, 1]),
        (CAT, [0, np.ma.masked, 1]),
        (CAT, np.ma.array([0, 99, 1], mask=[0, 1, 0])),
        (CAT, pd.Series([0, None, 1], dtype="Int8")),
        (CAT, pd.Series([0, None, 1], dtype="Float32")),
        (CAT, pd.Series([False, None, True], dtype="boolean")),
        (CAT, pd.Categorical([0, None, 1])),
        (LETTERS, ["a", np.nan, "b"]),
        (LETTERS, np.ma.array(["a", "?", "b"], mask=[0, 1, 0])),
        (LETTERS, pd.Series(["a", None, "b"], dtype="string")),
        (LETTERS, pd.Series(["a", None, "b"], dtype="category")),
    ],
)
def test_gaps_are_marginalised(hmm, y):
    expected = np.log(sum(np.exp(CAT.log_likelihood([0, x, 1])) for x in range(3)))
    assert hmm.log_likelihood(y) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, ">f8", np.longdouble])
def test_everything_is_computed_in_float64(dtype):
    hmm = bh.HMM(np.array([1, 0]), np.array([[0.75, 0.25], [0.5, 0.5]], np.float32), GAUSS.emission)
    y = Y[20:28].astype(dtype)
    exact = Enumeration([1, 0], hmm.transition, stats.norm.logpdf(y.astype(float)[:, None], [0, 4]))
    assert hmm.log_likelihood(y) == pytest.approx(exact.log_likelihood, rel=1e-13)


def test_paths_can_hold_state_299():
    hmm = bh.HMM(np.full(300, 1 / 300), np.full((300, 300), 1 / 300), bh.Categorical(np.eye(300)))
    assert_array_equal(hmm.viterbi([299, 0, 256])[0], [299, 0, 256])
    assert_array_equal(hmm.viterbi(np.array([255, 0], np.uint8))[0], [255, 0])


@pytest.mark.parametrize("bad", [-1, 3, 1.5, np.inf])
def test_bad_symbol_gets_its_position_and_the_range(bad):
    with pytest.raises(ValueError, match=f"step 1 is {bad}.*from 0 to 2"):
        CAT.log_likelihood([0, bad, 1])


def test_errors_locate_the_step_in_the_callers_terms():
    with pytest.raises(ValueError, match="sequence 1, step 2 is 5"):
        CAT.smooth([[0, 1], [0, 1, 5]])
    with pytest.raises(ValueError, match=r"sequence 'b', step 1 \(index 13\) is 5"):
        CAT.smooth(pd.Series([0, 1, 0, 5], [10, 11, 12, 13]), groups=list("abab"))
    with pytest.raises(ValueError, match="step 1 is 'x', which is not one of the symbols 'a'"):
        LETTERS.smooth("axb")


@pytest.mark.parametrize(
    "y",
    [[[0, 0, 0], [2, 2, 2]], np.array([[0, 0, 0], [2, 2, 2]]), (np.zeros(3), pd.Series([2] * 3))],
)
def test_batch_as_rows(y):
    assert CAT.log_likelihood(y) == pytest.approx(-5.0755356386527755, abs=1e-14)
    assert np.shape(CAT.smooth(y)) == (2, 3, 2)


@pytest.mark.parametrize("lengths", [[50, 150], [1, 2, 500]])
def test_ragged_sequences_equal_separate_calls(lengths):
    y = np.resize(Y, sum(lengths))
    parts = np.split(y, np.cumsum(lengths)[:-1])
    alone = [GAUSS.log_likelihood(part) for part in parts]
    assert_allclose(GAUSS.log_likelihood(parts, per_sequence=True), alone)
    assert GAUSS.log_likelihood(y, lengths=lengths) == pytest.approx(sum(alone))
    for part, path, rows in zip(parts, GAUSS.viterbi(parts)[0], GAUSS.smooth(parts), strict=True):
        assert_array_equal(path, GAUSS.viterbi(part)[0])
        assert_allclose(rows, GAUSS.smooth(part))


def test_interleaved_groups_come_back_in_the_callers_order():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": Y, "id": rng.choice(list("cab"), 200)}, rng.permutation(200))
    frame["known"] = np.where(rng.random(200) < 0.1, Z, np.nan)
    data = {"groups": frame["id"], "known_states": frame["known"]}
    smoothed, paths = GAUSS.smooth(frame["y"], **data), GAUSS.viterbi(frame["y"], **data)[0]
    each = GAUSS.log_likelihood(frame["y"], per_sequence=True, **data)
    assert smoothed.index.equals(frame.index)
    for name, part in frame.groupby("id"):
        own = {"y": part["y"], "known_states": part["known"]}
        assert_allclose(smoothed.loc[part.index], GAUSS.smooth(**own))
        assert_array_equal(paths[part.index], GAUSS.viterbi(**own)[0])
        assert each[name] == pytest.approx(GAUSS.log_likelihood(**own))


def test_groups_from_several_columns():
    keys = pd.DataFrame({"site": list("aabb") * 2, "year": [1, 2] * 4})
    each = GAUSS.log_likelihood(Y[:8], groups=keys, per_sequence=True)
    assert each["b", 1] == pytest.approx(GAUSS.log_likelihood(Y[[2, 6]]))


def test_results_mirror_pandas_input():
    days = pd.date_range("2020-01-01", periods=200)
    parts = [pd.Series(Y, days)[:50], Y[50:]]
    first, second = GAUSS.filter(parts)
    assert first.index.equals(days[:50])
    assert isinstance(second, np.ndarray)
    assert [x.shape for x in GAUSS.sample_paths(parts, 3)] == [(3, 50), (3, 150)]
    assert GAUSS.pseudo_residuals(parts[0]).index.equals(days[:50])


@pytest.mark.parametrize(
    ("y", "data", "message"),
    [
        (Y[:6], {"lengths": [2, 2]}, "add up to 4, but y has 6"),
        (Y[:6], {"lengths": [6, 0]}, r"lengths\[1\] is 0"),
        (Y[:6], {"lengths": [2.5, 3.5]}, r"lengths\[0\] is 2.5"),
        (Y[:6], {"lengths": 6}, "list of whole numbers"),
        (Y[:2], {"lengths": [2], "groups": [0, 0]}, "not both"),
        (Y[:3], {"groups": [0, None, 1]}, "row 1 is missing"),
        (Y[:3], {"groups": [0, 1]}, "groups has 2 values"),
        (Y[:3], {"groups": "id"}, "not a column"),
        (Y[:3], {"covariates": {"x": [1, 2]}}, "2 rows"),
        ([Y[:2], Y[:3]], {"known_states": [[0, 0, 0], [0, 0]]}, "Sequence 0 has 2 observations"),
        ([Y[:2], Y[:2]], {"lengths": [2, 2]}, "already several"),
        (pd.Series(Y[:2]), {"groups": pd.Series(["a", "b"], [1, 0])}, "another order"),
        ([], {}, "no observations"),
        (pd.Series([], dtype=float), {}, "no observations"),
        ([Y, []], {}, "Sequence 1 has no observations"),
        (3.0, {}, "sequence of observations"),
        (None, {}, "sequence of observations"),
        ([Y, 3.0], {}, "mixes sequences"),
        (ROWS, {}, r"shape \(6, 2\).*list\(y\)"),
        (pd.DataFrame(ROWS), {}, "Select one column"),
        (["1.5", "2"], {}, "step 0 is '1.5', which is text.*pd.to_numeric"),
        (pd.Series([1.5, "n/a"]), {}, "step 1 is 'n/a', which is text"),
        ([1 + 2j], {}, "not a real number"),
        (pd.Series(pd.to_datetime(["2020-01-01"])), {}, "not a real number"),
        (np.array(["2020-01-01"], "M8[ns]"), {}, "not a real number"),
    ],
)
def test_unusable_input_gets_its_cause(y, data, message):
    with pytest.raises(ValueError, match=message):
        GAUSS.log_likelihood(y, **data)


def test_iterators_and_symbols_as_text_are_refused():
    with pytest.raises(TypeError, match="iterator"):
        GAUSS.log_likelihood(iter(Y))
    with pytest.raises(ValueError, match="numbers that are text"):
        CAT.log_likelihood(["0", "1"])


def test_table_read_by_pandas():
    table = pd.read_csv(io.StringIO("v,note,u\n1.0,x,0.5\n,y,4\n-2,z,\n"))
    expected = VECTORS.log_likelihood([[0.5, 1], [4, None], [None, -2]])
    assert VECTORS.log_likelihood(table) == expected
    assert VECTORS.log_likelihood(table.convert_dtypes()) == expected
    with pytest.raises(ValueError, match="no column 'u'"):
        VECTORS.log_likelihood(table[["v", "note"]])


def test_partly_missing_vector_is_scored_on_the_rest():
    expected = np.log(stats.norm.pdf(0.3, [1, -2], np.sqrt([1.5, 0.5])) @ P)
    masked = np.ma.array([[7, 0.3]], mask=[[1, 0]])
    for y in ([[np.nan, 0.3]], [[pd.NA, 0.3]], masked, list(masked)):
        assert VECTORS.log_likelihood(y) == pytest.approx(expected)


def test_sequences_of_vectors():
    expected = VECTORS.log_likelihood(ROWS, lengths=[3, 3])
    stack, frames = ROWS.reshape(2, 3, 2), pd.DataFrame(ROWS, columns=["u", "v"])
    for y in (stack, list(stack), stack.tolist(), [frames[:3], frames[3:][["v", "u"]]]):
        assert VECTORS.log_likelihood(y) == expected
    with pytest.raises(ValueError, match=r"shape \(2, 6\).*2 columns"):
        VECTORS.log_likelihood(ROWS.T)


def test_independent_columns_are_matched_by_name():
    hmm = bh.HMM(P, A, bh.Independent(size=GAUSS.emission, kind=LETTERS.emission))
    table = pd.DataFrame({"kind": ["a", None, "c"], "id": 7, "size": [0.1, 3.0, np.nan]})
    densities = [np.log([0.6, 0.15]), [0, 0], np.log([0.1, 0.6])]
    densities += np.nan_to_num(stats.norm.logpdf(table[["size"]], [0, 4]))
    for y in (table, table.to_dict("list"), [[0.1, "a"], [3.0, None], [None, "c"]]):
        assert hmm.log_likelihood(y) == pytest.approx(Enumeration(P, A, densities).log_likelihood)
    with pytest.raises(ValueError, match="step 0 is 'z', in 'kind'"):
        hmm.log_likelihood(table.assign(kind="z"))


def test_unseen_symbol():
    y, states = [0, 1, 0, 1], [0, 0, 1, 1]
    assert bh.supervised(y, states, bh.Categorical(symbols=3)).log_likelihood([0, 2]) == -np.inf
    smoothed = bh.supervised(y, states, bh.Categorical(symbols=3), pseudocount=1)
    assert_allclose(smoothed.emission.p, [[0.4, 0.4, 0.2]] * 2)
    with pytest.raises(ValueError, match="step 1 is 2"):
        bh.supervised(y, states, bh.Categorical()).log_likelihood([0, 2])


def test_categorical_declares_the_alphabet_and_its_order():
    y = pd.Series(pd.Categorical(["lo", "hi", "hi", "hi"], ["lo", "mid", "hi"]))
    family = bh.supervised(y, [0, 0, 1, 1], bh.Categorical()).emission
    assert family.symbols == ("lo", "mid", "hi")
    assert_allclose(family.p, [[0.5, 0, 0.5], [0, 0, 1]])


def test_alphabet_larger_than_the_data():
    p = np.random.default_rng(0).dirichlet(np.ones(50), 2)
    exact = Enumeration(P, A, log_emission([49, 0, 7], p))
    assert_allclose(bh.HMM(P, A, bh.Categorical(p)).smooth([49, 0, 7]), exact.smoothed)


def test_list_of_strings_is_one_sequence_of_words():
    words = ["the", "cat", "the", "dog"]
    assert bh.supervised(words, "DDNN", bh.Categorical()).emission.symbols == ("cat", "dog", "the")
    with pytest.raises(ValueError, match=r"list\(text\) for text"):
        LETTERS.log_likelihood(["abca", "cab"])
    with pytest.raises(ValueError, match=r"whole sequences.*list\(text\) for text"):
        bh.baum_welch(["ACGTTGCA", "GGCATT", "TTACG"], bh.Categorical(), 2)


def test_limits_are_refused_before_allocating():
    with pytest.raises(ValueError, match="number of states is 1,000,000"):
        bh.baum_welch(Y, bh.Normal(), 10**6)
    with pytest.raises(ValueError, match="1 to 1,000,000 symbols"):
        bh.Categorical(symbols=10**12)
    with pytest.raises(ValueError, match="p would have more than"):
        bh.baum_welch([0, 1], bh.Categorical(symbols=10**6), 1000)
    with pytest.raises(ValueError, match="steps, more than the limit"):
        GAUSS.log_likelihood(np.broadcast_to(0.0, 2**40))


def test_huge_counts_and_codes_allocate_nothing_of_their_size():
    hmm = bh.HMM(P, A, bh.Poisson([1e9, 1e9]))
    assert hmm.log_likelihood([10**9]) == pytest.approx(stats.poisson.logpmf(10**9, 1e9), abs=1e-5)
    codes = [7, 10**12, 7, 7]
    assert bh.supervised(codes, [0, 0, 1, 1], bh.Categorical()).emission.symbols == (7, 10**12)


def test_integer_data_does_not_decide_how_later_floats_are_read():
    class Fresh(bh.Normal):  # A family of its own, so that integers are the first thing it meets.
        pass

    hmm = bh.HMM([1.0], [[1.0]], Fresh([0.0], [1.0]))
    for y in (np.array([1, 2]), np.array([1.5, 2.5]), np.array([1.5, np.nan], np.float32)):
        expected = np.nansum(-0.5 * np.square(y, dtype=float) - 0.5 * np.log(2 * np.pi))
        assert hmm.log_likelihood(y) == pytest.approx(expected)
