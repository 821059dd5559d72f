"""This module keeps kernels' machine code between runs, in a folder that machines may share."""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sys
import uuid
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core.codegen import get_host_cpu_features
from numba.core.serialize import dumps

CPU_FEATURES: str = (
    get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
)
_PACKAGE = Path(__file__).parent.parent


def enable_caching(compiled: Any) -> None:
    """Have a Numba function save and load its machine code, if the cache can be written."""
    configured = numba.config.CACHE_DIR
    root = configured or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folders = _target(), _source_digest(compiled.py_func.__module__)
    numba.config.CACHE_DIR = os.path.join(root, "lknn", *folders)
    try:
        compiled.enable_caching()
    except RuntimeError:
        return  # nowhere is writable, so each process compiles for itself
    finally:
        numba.config.CACHE_DIR = configured
    cache = compiled._cache
    cache._cache_file = _Entries(Path(cache.cache_path), compiled.py_func.__name__, folders)


class _Entries:
    """This store keeps a kernel's code in one file for each Numba key (signature and CPU).

    Numba's own store numbers its files and lists them in an index that it does not lock. Two
    processes that compile at once can take the same number, and then run each other's code.
    """

    def __init__(self, folder: Path, name: str, context: tuple[str, ...]) -> None:
        self._folder, self._name, self._context = folder, name, context

    def load(self, key: Any) -> Any:
        # An entry that is missing or cut short is compiled again.
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            saved_key, code = pickle.loads(self._path(key).read_bytes())
            return code if saved_key == key else None
        return None

    def save(self, key: Any, code: Any) -> None:
        draft = self._folder / f"{uuid.uuid4().hex}.draft"
        try:
            draft.write_bytes(dumps((key, code)))
            draft.replace(self._path(key))
        except OSError:  # a full disk costs later runs their compiling time, and no more
            draft.unlink(missing_ok=True)

    def _path(self, key: Any) -> Path:
        return self._folder / f"{self._name}-{_digest(repr((self._context, key)))}.nbc"


@functools.cache
def _target() -> str:
    """Name the CPU and the compilers, on which machine code depends as well as on its source."""
    cpu = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    tools = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
    return f"{cpu}-{_digest(repr((CPU_FEATURES, tools)))}"


@functools.cache
def _source_digest(module: str) -> str:
    """Hash a module's source and that of the kernel modules it imports, which it may inline."""
    source = _PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py").read_text("utf-8")
    imported = re.findall(r"^from (lknn\.kernels\.\w+) import", source, re.MULTILINE)
    return _digest("".join([source, *map(_source_digest, imported)]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
