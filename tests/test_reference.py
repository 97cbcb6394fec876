"""The API reference lists exactly the public names, and the manual lists every page."""

import inspect
import pkgutil
import re
import sys
from pathlib import Path

import pytest

import esljax as esl

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
MODULES = {"extend", "families", "plot", "sklearn"}
DOCUMENTED = [
    name
    for page in (ROOT / "docs/reference").glob("*.md")
    for name in re.findall(r"^::: (\S+)", page.read_text(encoding="utf-8"), flags=re.M)
]


@pytest.mark.parametrize(
    "module", ["esljax", *(f"esljax.{name}" for name in sorted(MODULES))]
)
def test_public_names_are_those_of_the_reference(module):
    members = vars(pkgutil.resolve_name(module))
    public = {name for name in members if not name.startswith("_")} - MODULES
    places = (name.rpartition(".") for name in DOCUMENTED)
    assert public == {name for parent, _, name in places if parent == module}
    assert set(members.get("__all__", public)) == public


def test_only_these_modules_are_public():
    found = pkgutil.walk_packages(esl.__path__, "esljax.")
    public = {module.name for module in found if "._" not in module.name}
    assert public == {f"esljax.{name}" for name in MODULES}


def test_everything_in_the_reference_exists_and_has_a_docstring():
    assert [n for n in DOCUMENTED if not inspect.getdoc(pkgutil.resolve_name(n))] == []


def test_every_page_is_in_the_navigation():
    listed = re.findall(r"\S+\.md", (ROOT / "mkdocs.yml").read_text(encoding="utf-8"))
    pages = (ROOT / "docs").rglob("*.md")
    assert set(listed) == {page.relative_to(ROOT / "docs").as_posix() for page in pages}


@pytest.mark.parametrize(
    ("extra", "needed", "package"),
    [("plot", "matplotlib", "matplotlib"), ("sklearn", "sklearn", "scikit-learn")],
)
def test_a_missing_extra_says_what_to_install(monkeypatch, extra, needed, package):
    getattr(esl, extra)
    monkeypatch.delattr(esl, extra)
    for name in list(sys.modules):
        if name.startswith(f"esljax.{extra}"):
            monkeypatch.delitem(sys.modules, name)
        elif name.partition(".")[0] == needed:
            monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {package}"):
        getattr(esl, extra)
