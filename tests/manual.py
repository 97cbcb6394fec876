"""Runs the manual's Python blocks. `python -m manual` renews what the tutorials show."""

import contextlib
import io
import re
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
TUTORIALS = sorted((DOCS / "tutorials").glob("*.md"))

# A block of code, then any output and any picture that the page shows for it.
BLOCK = re.compile(
    r"^ *```py\w*\n(?P<code>.*?)^ *```\n"
    r"(?P<shown>\n```text\n(?P<output>.*?)^```\n|)"
    r"(?:\n!\[[^\]]*\]\((?P<picture>[^)]*)\))?",
    flags=re.M | re.S,
)


class Outcome(NamedTuple):
    block: re.Match
    printed: str
    figure: plt.Figure | None


def run(page, names):
    """Run each block in turn, so that a traceback gives its line in the page."""
    text, outcomes = page.read_text(encoding="utf-8"), []
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start("code"))
        code = compile(lines_before + textwrap.dedent(block["code"]), str(page), "exec")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, names)
        figure = plt.gcf() if plt.get_fignums() else None
        outcomes.append(Outcome(block, printed.getvalue(), figure))
        plt.close("all")
    return outcomes


def renew(page):
    text = page.read_text(encoding="utf-8")
    # From the end, so that the places of earlier blocks hold.
    for block, printed, figure in reversed(run(page, {})):
        start, end = block.span("shown")
        shown = f"\n```text\n{printed}```\n" if printed else ""
        text = text[:start] + shown + text[end:]
        if figure:
            figure.savefig(page.parent / block["picture"], dpi=90)
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    plt.switch_backend("Agg")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for page in TUTORIALS:
            if page.stem in sys.argv[1:] or not sys.argv[1:]:
                renew(page)
