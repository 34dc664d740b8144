"""Formulas are read whole, with Python's precedence, in floats, and within limits."""

import random
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from formulae import design_matrices
from numpy.testing import assert_allclose

from bayes_hmm.parameters.formulas import Formula

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "x": RNG.uniform(0.5, 2, 60),
        "w": RNG.uniform(0.5, 2, 60),
        "n": RNG.integers(1, 4, 60),
        "a": RNG.choice(list("pqr"), 60),
        "b": RNG.choice(list("uv"), 60),
        "c": RNG.choice(list("st"), 60),
    }
)


def design(text, frame=FRAME):
    formula = Formula(text, frame)
    matrix = formula.evaluate(frame, len(frame), "row {}".format, None).design
    return pd.DataFrame(matrix, columns=formula.terms)


@pytest.mark.parametrize(
    "text",
    [
        "x * a",
        "0 + a + x:b",
        "a:b",
        "0 + a:b:c",
        "a * b * c - a:b:c",
        "(x + w + a) ** 2",
        "x:a + x",
        "x / w - 1",
        "I(x ** 2) + {x * w} + np.log(x) + np.sin(2 * 3.14 * x / 24) + I(x ** -1)",
        "C(n) + T(a, 'q') + S(b) + C(x > 1)",
        "bs(x, df=4) + cr(w, df=3) + cc(n, period=4, df=2)",
        "poly(x, 2):b + center(w) + scale(n)",
    ],
)
def test_columns_and_names_are_those_of_formulae(text):
    expected, found = design_matrices(text, FRAME).common.as_dataframe(), design(text)
    assert list(found) == list(expected)
    assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("text", "rank"), [("a / x", 6), ("0 + (a + b) ** 2", 6), ("bs(x, df=4) * b", 10)]
)
def test_factors_are_coded_term_by_term(text, rank):
    assert np.linalg.matrix_rank(found := design(text)) == found.shape[1] == rank


def test_precedence_and_parentheses():
    one = pd.DataFrame({"x": [1], "w": [2], "h": [3]})
    assert design("0 + exp(-x**2)", one).iloc[0, 0] == pytest.approx(0.36787944)
    found = design("0 + I((x+w)*h) + I(x+w*h) + I(w**h**w) + I(x < h < w) + I(1e-3*x)", one)
    assert found.iloc[0].tolist() == [9, 7, 512, 0, 0.001]
    assert list(found)[:2] == ["I((x + w) * h)", "I(x + w * h)"]


def test_integers_do_not_overflow():
    large = pd.DataFrame({"n": [5_000_000], "pop": [10**10], "gdp": np.uint64([2**63])})
    assert_allclose(design("0 + I(n**3) + pop:gdp", large), [[1.25e20, 1e10 * 2.0**63]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x, w", "unexpected ',' at character 2"),
        ("x w", "unexpected 'w' at character 3"),
        ("x % 2 + w", "unexpected '%' at character 3.*inside I"),
        ("x) + w", "unexpected '\\)'"),
        ("x[a]", "unexpected '\\['"),
        ("2 * x", "unexpected '2'.*inside I"),
        ("x + 1 | a", "own parentheses"),
        ("~ x", "without the ~, as in 'x'"),
        ("I(x^2)", "Write a power with \\*\\*"),
        ("x^2", "Write a power with \\*\\*"),
        ("x + x**2", "I\\(x \\*\\* 2\\)"),
        ("x * x", "I\\(x \\*\\* 2\\)"),
        ("x - w", "takes away w.*I\\(a - b\\)"),
        ("log(x, w)", "'log\\(x, w\\)': too many"),
        ("log(a)", "a must hold numbers"),
        ("bs(x, df=w)", "df must be one value"),
        ("T(a, 'z')", "names 'z', but its levels are"),
        ("I(a * 10**9)", "a must hold numbers"),
        ("", "ends too soon"),
    ],
)
def test_what_cannot_be_read_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        design(text)


@pytest.mark.parametrize(
    "text",
    [
        "a * b",
        "0 + a:poly(x, 1000)",
        "bs(x, df=10**8)",
        "cr(x, df=2001)",
        "poly(x, 10**8)",
        f"({' + '.join(f'I(x + {n})' for n in range(60))}) ** 30",
        ":".join(f"C(x > {n})" for n in range(40)),
    ],
    ids=range(7),
)
def test_too_many_columns_are_refused_before_they_are_made(text):
    names = [f"level {n}" for n in range(300)]
    frame = pd.DataFrame({"a": names, "b": names, "x": np.arange(300.0)})
    tracemalloc.start()
    with pytest.raises(ValueError, match="limit"):
        Formula(text, frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def arithmetic(rng, depth):
    if not depth or (kind := rng.random()) < 0.15:
        return rng.choice(["x", "w", "n", "2.0", "0.5", "3."])
    if kind < 0.55:
        return rng.choice(["-{}", "+{}", "({})", "({})", "abs({})", "tanh({})"]).format(
            arithmetic(rng, depth - 1)
        )
    sign = rng.choice(["+", "-", "*", "/", "**", "**", "//", "%", "<", ">="])
    return f"{arithmetic(rng, depth - 1)} {sign} {arithmetic(rng, depth - 1)}"


def test_arithmetic_agrees_with_python_and_so_does_its_name():
    rng, row, compared = random.Random(0), {"x": 1.3, "w": 0.7, "n": 3}, 0
    frame = pd.DataFrame([row])
    for _ in range(400):
        text = f"x * 0 + ({arithmetic(rng, 4)})"
        try:
            expected = float(eval(text, {"tanh": lambda x: float(np.tanh(x * 1.0)), **row}))
        except (ArithmeticError, TypeError, np.exceptions.ComplexWarning):
            continue
        if "abs" in text and "**" in text:  # Python might take the modulus of a complex power.
            continue
        found = design(f"0 + I({text})", frame)
        assert found.iloc[0, 0] == pytest.approx(expected), text
        assert design(f"0 + {found.columns[0]}", frame).equals(found)
        compared += 1
    assert compared > 250


PIECES = [
    *"xwnab01+-*/:|(){},=<~^%`'.[_ ",
    *["**", "==", "9**9", "None", "True", "'p'", "df=", "degree=", "center=", "knots=", "pi"],
    *(f"{name}(" for name in ("I", "C", "T", "S", "bs", "cr", "cc", "poly", "scale", "log")),
]
SEEDS = ["x * a", "bs(x, df=4) + (w | a)", "T(a, 'p'):log(x)", "cc(x, 2, 3)", "C(n > 1) / poly(w)"]


def test_junk_gives_only_value_errors():
    rng, read = random.Random(0), 0
    for _ in range(3000):
        text = rng.choice(SEEDS)
        for _ in range(rng.randint(1, 2)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(PIECES) + text[at + rng.randint(0, 2) :]
        try:
            found = design(text)
        except ValueError:
            continue
        assert np.isfinite(found).all(axis=None), text
        read += 1
    assert read > 50
