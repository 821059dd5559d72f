"""Choose the BLAS kernel that the peers run on. Import this before NumPy.

FAISS's wheel bundles an old OpenBLAS, which takes a newer CPU for a very old one and then runs at
a quarter of its speed. So each kernel is tried in a process of its own, where one that the CPU
lacks can crash, and the quickest that gives right answers is used.
"""

import os
import subprocess
import sys

_KERNELS = ("", "SkylakeX", "Haswell")  # the first is OpenBLAS's own choice
_TRIAL = """
import time, faiss, numpy as np, threadpoolctl
rows = np.random.default_rng(0).standard_normal((20_000, 256), np.float32)
seconds = []
for _ in range(3):
    started = time.perf_counter()
    found = faiss.knn(rows[:1000], rows, 1)[1]
    seconds.append(time.perf_counter() - started)
assert (found.ravel() == np.arange(1000)).all()
libraries = threadpoolctl.threadpool_info()
(own,) = (i for i in libraries if "faiss" in i["filepath"] and i["user_api"] == "blas")
print(min(seconds), own["architecture"])
"""


def use_quickest_kernel() -> str:
    """Set the environment for this process and its children, and return the kernel's name."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    results = []
    for kernel in _KERNELS:
        forced = {"OPENBLAS_CORETYPE": kernel} if kernel else {}
        environment = os.environ | forced | {"OMP_NUM_THREADS": "1"}
        run = subprocess.run([sys.executable, "-c", _TRIAL], env=environment, capture_output=True)
        if run.returncode == 0:
            seconds, name = run.stdout.decode().split()
            results.append((float(seconds), name, forced))
    if not results:
        return "its own choice"
    _, name, forced = min(results, key=lambda result: result[0])
    os.environ.update(forced)
    return name
