"""Machine code is loaded only for the CPU and the types that it was compiled for."""

import os
import subprocess
import sys

import pytest

# Prints a sum for each type that it is given, and then how many came from the cache.
PROGRAM = """
import sys, numpy as np
from lknn.kernels import cache
from lknn.kernels import jit
cache._source_digest = lambda module: "source"

@jit.kernel
def total(values):
    result = 0.0
    for value in values:
        result += value
    return result

print(*(total(np.arange(5, dtype=kind)) for kind in sys.argv[1:]), len(total.stats.cache_hits))
"""


@pytest.fixture
def run(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)

    def run(*kinds, **environment):
        own = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")} | environment
        return subprocess.check_output([sys.executable, script, *kinds], env=own, text=True).split()

    return run


def test_each_kind_of_cpu_has_a_folder_of_its_own(run, tmp_path):
    assert run("f4") == ["10.0", "0"]
    assert run("f4", NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == ["10.0", "0"]
    assert run("f4") == ["10.0", "1"]
    assert len({entry.parent for entry in tmp_path.rglob("*.nbc")}) == 2


def test_an_entry_with_other_code_or_cut_short_is_compiled_again(run, tmp_path):
    run("f4", "f8")
    first, second = tmp_path.rglob("*.nbc")
    second.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:100])
    assert run("f4", "f8") == ["10.0", "10.0", "0"]
    assert run("f4", "f8") == ["10.0", "10.0", "2"]
