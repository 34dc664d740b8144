import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from scipy import stats

import bayes_hmm as bh

mpl.use("Agg")
NAMES = ["_low", r"$\high{$"]
A = [[0.9, 0.1], [0.2, 0.8]]
HMM = bh.HMM([0.5, 0.5], A, bh.Normal([0, 4], 1), NAMES)
Y, _ = HMM.sample(200, random_seed=0)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def posterior():
    return bh.fit(Y, bh.Normal(), states=NAMES, random_seed=0, progressbar=False)


@pytest.fixture(params=["hmm", "posterior"])
def model(request):
    return HMM if request.param == "hmm" else request.getfixturevalue("posterior")


@pytest.mark.parametrize("name", ["states", "emissions", "residuals", "forecast", "transitions"])
def test_each_plot_draws_on_the_given_axes_with_names_kept_as_text(model, name):
    figure, ax = plt.subplots()
    result = getattr(bh.plots, name)(model, *([] if name == "transitions" else [Y]), ax=ax)
    figure.canvas.draw()  # Raises if a name is parsed as mathematics.
    assert (result[0] if name == "states" else result) is ax
    texts = ax.get_xticklabels() if name == "transitions" else ax.get_legend().get_texts()
    if name != "forecast":
        assert [x.get_text().replace(r"\$", "$") for x in texts][:2] == NAMES


def test_points_take_the_colour_of_their_state():
    years = pd.Series(Y, pd.RangeIndex(1800, 2000, name="year"))
    top, bottom = bh.plots.states(HMM, years)
    points = top.collections[0]
    expected = np.array(bh.plots.colours(2))[HMM.smooth(Y).argmax(1)]
    assert [to_hex(x).upper() for x in points.get_facecolors()] == expected.tolist()
    np.testing.assert_array_equal(points.get_offsets(), np.column_stack([years.index, Y]))
    assert bottom.get_xlabel() == "year"


def test_emission_curves_are_weighted_densities():
    x, height = bh.plots.emissions(HMM, Y).lines[1].get_data()
    share = HMM.smooth(Y)[:, 1].mean()
    np.testing.assert_allclose(height, share * stats.norm.pdf(x, 4), atol=1e-4)


def test_symbol_masses_are_weighted_probabilities():
    p = np.array([[0.6, 0.3, 0.1], [0.15, 0.25, 0.6]])
    hmm = bh.HMM([0.5, 0.5], A, bh.Categorical(p, symbols="abc"))
    y, _ = hmm.sample(100, random_seed=0)
    ax = bh.plots.emissions(hmm, y)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), hmm.smooth(y)[:, 0].mean() * p[0])
    assert [x.get_text() for x in ax.get_xticklabels()] == ["a", "b", "c"]
    first = bh.plots.forecast(hmm, y, 3).lines[0].get_ydata()
    np.testing.assert_allclose(first, hmm.forecast(y, 3).mean[:, 0])


def test_a_long_series_is_binned_without_losing_its_extremes():
    y, _ = HMM.sample(200_000, random_seed=1)
    top, _ = bh.plots.states(HMM, y)
    segments = np.concatenate(
        [x for lines in top.collections for x in lines.get_segments() if len(x)]
    )
    assert len(segments) < 10_000
    assert (segments[:, 1].min(), segments[:, 1].max()) == (y.min(), y.max())
    assert len(bh.plots.residuals(HMM, y).collections[0].get_offsets()) <= 2000


def test_a_column_is_chosen_by_name():
    family = bh.Independent(size=bh.Normal([0, 4], 1), count=bh.Poisson([1, 6]))
    hmm = bh.HMM([0.5, 0.5], A, family)
    y, _ = hmm.sample(100, random_seed=0)
    for plot in (bh.plots.emissions, bh.plots.forecast, bh.plots.residuals):
        assert plot(hmm, y, column="count").has_data()
    top, _ = bh.plots.states(hmm, y, column="count")
    np.testing.assert_array_equal(top.collections[0].get_offsets()[:, 1], y["count"])
    with pytest.raises(ValueError, match="no column 'weight'"):
        bh.plots.states(hmm, y, column="weight")


def test_history_ends_at_the_fit():
    result = bh.baum_welch(Y, bh.Normal(), 2, random_seed=0)
    assert bh.plots.history(result).lines[0].get_ydata()[-1] == result.log_likelihood


def test_covariate_curves_follow_the_logit():
    coefficients = np.zeros((2, 2, 2))
    coefficients[0, 1], coefficients[1, 0] = [-1, 2], [-2, 0]
    hmm = bh.HMM([0.5, 0.5], bh.Regression("x", coefficients), bh.Normal([0, 4], 1))
    frame = pd.DataFrame({"x": np.linspace(-2, 2, 50)})
    x, leave = bh.plots.covariate_effect(hmm, "x", frame).lines[0].get_data()
    np.testing.assert_allclose(leave, stats.logistic.cdf(-1 + 2 * x))
    back = stats.logistic.cdf(-2)
    share = bh.plots.covariate_effect(hmm, "x", frame, kind="stationary").lines[0].get_ydata()
    np.testing.assert_allclose(share, back / (back + leave))
