"""Every Python block of the README and the manual runs, and tutorials show what they give."""

import re
from decimal import Decimal

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache
from manual import BLOCK, DOCS, ROOT, TUTORIALS, run

pytestmark = pytest.mark.usefixtures("x32")

PAGES = sorted(DOCS.glob("*.md"))
# The pages that must run with nothing given.
STANDALONE = ("quickstart.md", "index.md")
NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")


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
    run(ROOT / "README.md", names := {})
    assert names["model"].ok
    assert names["slopes"].shape == (1000,)
    assert jax.numpy.isfinite(names["slopes"]).all()


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))],
    ids=lambda page: page.stem,
)
def test_page_runs(page):
    names = {}
    if page.name not in STANDALONE:
        run(DOCS / "index.md", names)
    run(page, names)


def as_shown(number):
    """Counts are exact. Processors round float32 differently, so other last digits may vary."""
    if number.lstrip("-").isdigit() and len(number) < 4:
        return int(number)
    if "e-" in number:  # A tiny p-value is accurate in its logarithm.
        return pytest.approx(float(number), rel=0.05, abs=0)
    last_digit = 10.0 ** Decimal(number).as_tuple().exponent
    return pytest.approx(float(number), rel=1e-3, abs=1.5 * last_digit)


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_a_tutorial_shows_what_its_code_gives(page):
    for block, printed, figure in run(page, {}):
        shown = block["output"] or ""
        assert NUMBER.sub("0", printed).split() == NUMBER.sub("0", shown).split()
        expected = [as_shown(number) for number in NUMBER.findall(shown)]
        assert [float(number) for number in NUMBER.findall(printed)] == expected
        assert bool(figure) == bool(block["picture"])
        assert not figure or (page.parent / block["picture"]).exists()


@pytest.mark.quick
def test_every_page_links_to_the_one_on_jax():
    pages = set(DOCS.rglob("*.md")) - {DOCS / "jax.md"}
    assert [
        p.name for p in pages if "jax.md" not in p.read_text(encoding="utf-8")
    ] == []
