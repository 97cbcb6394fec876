import re
from pathlib import Path

import pytest


@pytest.mark.usefixtures("x32")
def test_example_runs():
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", readme, flags=re.DOTALL)
    names = {}
    exec(code, names)
    assert names["models"].ok.all()
    assert names["boot"].samples.shape == (2000, 5)
    assert names["slope"] > 0
