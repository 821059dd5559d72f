import re
import runpy
from pathlib import Path

from lknn import limits

DOCS = Path(__file__).parents[1] / "docs"


def test_the_python_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pages = (DOCS / "python.md").read_text() + (DOCS / "estimators.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", pages, re.DOTALL):
        exec(example, {})
    assert min(map(float, capsys.readouterr().out.split())) > 0.9


def test_the_reference_lists_every_option_and_limit():
    reference = (DOCS / "reference.md").read_text()
    assert reference == runpy.run_path(DOCS / "options.py")["updated"](), "Run `make docs`."
    counts = [
        getattr(limits, n)
        for n in dir(limits)
        if n.startswith("MAX") and n[4:8] not in ("LINE", "MAGN", "WEIG")
    ]
    assert [count for count in counts if f"{count:,}" not in reference] == []
