"""This module finds how many cores and how much memory this process may use.

Dask has the same figures, but a job that runs on local threads does not import it.
"""

import contextlib
import math
import os
import resource
from pathlib import Path

_CONTROL_GROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    """Count the cores that the process may run on, within any quota of its container."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    older = [*_limits("cpu/cpu.cfs_quota_us"), *_limits("cpu/cpu.cfs_period_us")]
    quotas = [_limits(f"{group}/cpu.max") for group in _own_groups()]
    shares = [math.ceil(pair[0] / pair[1]) for pair in (older, *quotas) if len(pair) == 2]
    return min([allowed or 1, *shares])


def memory() -> int:
    """Return the machine's bytes of memory, or less if the process or its container is limited."""
    files = ["memory/memory.limit_in_bytes", "memory/memory.soft_limit_in_bytes"]
    files += [f"{group}/memory.{kind}" for group in _own_groups() for kind in ("max", "high")]
    limits = [limit for file in files for limit in _limits(file)]
    limits += [limit for limit in resource.getrlimit(resource.RLIMIT_RSS)[1:] if limit > 0]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def _own_groups() -> list[Path]:
    """List the process's control group and those above it, whose limits all apply."""
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().strip().rpartition(":/")[2])
        return [own, *own.parents]
    return []


def _limits(file: str) -> list[int]:
    """Read a control group's numbers. It writes `max` or -1 for no limit, which is left out."""
    with contextlib.suppress(OSError):
        return [
            int(word) for word in (_CONTROL_GROUPS / file).read_text().split() if word.isdigit()
        ]
    return []
