"""What the interpreter cannot show: that the kernels compile for real cards, and to what."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("capability", "shared_bytes", "cases"),
    [
        pytest.param(
            90,
            227 << 10,
            ["float32:128:euclidean", "float32:64:euclidean", "uint8:141:cosine"],
            id="Hopper",
        ),
        pytest.param(86, 99 << 10, ["float64:128:euclidean"], id="Ampere"),
    ],
)
def test_the_kernels_compile_and_fit(capability, shared_bytes, cases, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compiling", str(capability), str(shared_bytes), *cases],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
    )
    assert done.returncode == 0, done.stderr
    launches = [json.loads(line) for line in done.stdout.splitlines()]
    assert len({launch["kernel"] for launch in launches}) == 3
    for launch in launches:
        assert launch["shared"] <= shared_bytes
        instructions = [name.split(".") for name in launch["instructions"]]
        if launch["kernel"] == "bound_distances":
            assert any(name[0] in ("mma", "wgmma") and "f16" in name for name in instructions)
        if launch["kernel"] == "true_distances":
            # Anything fused or approximate would differ from the CPU in the last bit.
            rounding = ("add", "sub", "mul", "div", "sqrt", "fma", "mad", "rcp", "rsqrt")
            doubles = [name for name in instructions if name[-1] == "f64" and name[0] in rounding]
            assert doubles
            assert all(name[0] in rounding[:5] and name[1] == "rn" for name in doubles)
