"""Machine code is loaded only for the CPU and the types that it was compiled for."""

import os
import subprocess
import sys

import pytest

# Prints a sum for each type that it is given, and then whether Numba had to be imported.
PROGRAM = """
import sys, numpy as np
from lknn.kernels import cache
from lknn.kernels import jit
cache._source_digest = lambda module: "source"

@jit.kernel
def add_up(values, total):
    for value in values:
        total[0] += value

for kind in sys.argv[1:]:
    add_up(np.arange(5, dtype=kind), total := np.zeros(1))
    print(total[0])
print("compiled" if "numba" in sys.modules else "loaded")
"""


@pytest.fixture
def run(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)

    def run(*kinds, **environment):
        own = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")} | environment
        return subprocess.check_output([sys.executable, script, *kinds], env=own, text=True).split()

    return run


def test_each_kind_of_cpu_has_a_folder_of_its_own(run, tmp_path):
    assert run("f4") == ["10.0", "compiled"]
    assert run("f4", NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == ["10.0", "compiled"]
    assert run("f4") == ["10.0", "loaded"]
    assert len({entry.parent for entry in tmp_path.rglob("*.o")}) == 2


def test_an_entry_with_other_code_or_cut_short_is_compiled_again(run, tmp_path):
    run("f4", "f8")
    first, second = tmp_path.rglob("*.o")
    second.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:100])
    assert run("f4") == run("f8") == ["10.0", "compiled"]
    assert run("f4", "f8") == ["10.0", "10.0", "loaded"]


def test_a_cache_that_cannot_be_written_costs_only_time(run, tmp_path):
    (tmp_path / "cache").write_text("A file is in the way.")
    assert run("f4") == ["10.0", "compiled"]
