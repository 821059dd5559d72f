"""The default worker, which is a set of the caller's own threads."""

import threading
import time

import dask.system
import distributed.system
import pytest

from lknn import InputError
from lknn.runtime import machine
from lknn.runtime.local import LocalThreads
from lknn.runtime.workers import Call, Worker


def run(*functions):
    workers = LocalThreads(Worker(threads=2, memory=1 << 30, has_gpu=False))
    return workers.run("query", [Call(function, ()) for function in functions], False, lambda: None)


def test_calls_run_side_by_side_and_their_results_keep_their_order():
    both = threading.Barrier(2, timeout=30)
    assert run(*(lambda n=n: both.wait() * 0 + n for n in range(6))) == list(range(6))


def test_a_failure_starts_no_more_calls_and_the_first_in_order_is_raised():
    second_failed, made = threading.Event(), []

    def first():
        second_failed.wait(30)
        time.sleep(0.05)
        raise InputError("first")

    def second():
        made.append("second")
        second_failed.set()
        raise InputError("second")

    with pytest.raises(InputError, match="first"):
        run(first, second, lambda: made.append("third"))
    assert made == ["second"]


@pytest.mark.parametrize("failures", [2, 3])
def test_an_error_that_may_pass_is_tried_twice_more(failures):
    errors = [OSError("a lost reply")] * failures

    def flaky():
        if errors:
            raise errors.pop()
        return "done"

    if failures == 2:
        assert run(flaky) == ["done"]
    else:
        with pytest.raises(OSError, match="lost reply"):
            run(flaky)


def test_the_machine_is_measured_as_dask_measures_it():
    assert machine.cores() == dask.system.CPU_COUNT
    assert machine.memory() == distributed.system.MEMORY_LIMIT


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": "1000000", "memory.high": "max"},
        {
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000000",
        },
    ],
)
def test_a_containers_limits_are_obeyed(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CONTROL_GROUPS", tmp_path)
    assert (machine.cores(), machine.memory()) == (1, 1_000_000)
