import re
from pathlib import Path

from lknn import limits
from lknn.config import JOB_OPTIONS
from lknn.options import flag

DOCS = Path(__file__).parents[1] / "docs"


def test_the_python_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL):
        exec(example, {})
    assert min(map(float, capsys.readouterr().out.split())) > 0.9


def test_the_reference_lists_every_option_and_limit():
    reference = (DOCS / "reference.md").read_text()
    options = {flag(name) for kind in JOB_OPTIONS.values() for name in vars(kind())}
    assert {option for option in options if option not in reference} == set()
    counts = [
        getattr(limits, n)
        for n in dir(limits)
        if n.startswith("MAX") and n[4:8] not in ("LINE", "MAGN")
    ]
    assert [count for count in counts if f"{count:,}" not in reference] == []
