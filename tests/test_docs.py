"""Run the code in the README, the docs and the examples."""

import re
import runpy
from pathlib import Path

import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest

mpl.use("Agg")
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture(autouse=True)
def _like_the_checkout(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda x: x.name)
@pytest.mark.slow
def test_page_runs_and_prints_what_it_says(page, capsys):
    """A comment that starts with ``# ->`` gives text that the block prints."""
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), namespace)
        printed = capsys.readouterr().out
        for promised in re.findall(r"# -> (.*)", block):
            assert promised in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+\.\w+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("boxes_and_balls", ["= 0.130218", "box 3, box 3, box 3, with probability 0.0147"]),
        ("earthquakes", ["mu[active]", "1900-1904  quiet", "1981-2006  quiet", "earthquakes.png"]),
        ("hamilton_gnp", ["log-likelihood -181.2634", "recession 1974Q1-1975Q1"]),
        ("lambda_phage", ["p[1, G]", "-22499 ", "57% GC"]),
        ("tagging", ["watches/VERB", "walks/NOUN", "robot/NOUN", "Filled in: DET NOUN VERB"]),
    ],
)
@pytest.mark.slow
def test_example(name, expected, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert [text for text in expected if text not in printed] == []
