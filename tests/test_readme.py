"""Every Python block of the README and the manual runs."""

import re
import textwrap
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pandas as pd
import pytest
from jax.experimental.compilation_cache import compilation_cache

pytestmark = pytest.mark.usefixtures("x32")

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
# The pages that must run with nothing given.
STANDALONE = ("quickstart.md", "index.md")


def blocks(page):
    """Each block, compiled so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    for found in re.finditer(r"^ *```py\w*\n(.*?)^ *```", text, flags=re.M | re.S):
        lines_before = "\n" * text.count("\n", 0, found.start(1))
        yield compile(lines_before + textwrap.dedent(found[1]), str(page), "exec")


def run(page, names):
    for block in blocks(page):
        exec(block, names)
    plt.close("all")
    return names


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """A block may write files, and turn on the persistent cache."""
    monkeypatch.chdir(tmp_path)
    settings = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = {name: getattr(jax.config, name) for name in settings}
    yield
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.mark.quick
def test_readme_runs():
    names = run(ROOT / "README.md", {})
    assert names["models"].ok.all()
    assert names["boot"].samples.shape == (2000, 5)
    assert names["slope"] > 0


@pytest.mark.parametrize(
    "page",
    [page for page in sorted(DOCS.rglob("*.md")) if any(blocks(page))],
    ids=lambda page: page.stem,
)
def test_page_runs(page):
    names = {} if page.name in STANDALONE else run(DOCS / "index.md", {})
    if page.name == "inference.md":
        columns = ["age", "lcp", *"abcdefgh"]
        names["X"] = pd.DataFrame(names["X"], columns=columns)
    run(page, names)
