"""This module describes the CPU that kernels are compiled for, and loads their machine code."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

ENTRY = "lknn_kernel"  # the symbol by which every kernel's machine code is entered
# Numba's settings are obeyed, since they are how a user asks for code that suits an older CPU.
CPU_NAME: str = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
CPU_FEATURES: str = os.environ.get(
    "NUMBA_CPU_FEATURES", "" if CPU_NAME == "generic" else llvm.get_host_cpu_features().flatten()
)

_loaded: list[Any] = []  # Machine code is freed with its engine, so the engines are kept.
_lock = threading.Lock()


def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    # Code that is loaded at run time must be relocated as Numba's own is.
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(CPU_NAME, CPU_FEATURES, 3, relocation, jit=True)


def load(machine_code: bytes) -> Callable[[bytes], int]:
    """Make an object file callable with a table of arguments. A call releases Python's lock."""
    with _lock:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        engine.finalize_object()
        _loaded.append(engine)
        return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(engine.get_function_address(ENTRY))
