"""Compiling with LLVM, through a cache on disk."""

import ctypes
import functools
import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from dqn_core.capture.native.builder import Unsupported
from dqn_core.capture.native.linking import ENTRY
from dqn_core.capture.recording import say_once
from dqn_core.errors import StorageError
from dqn_core.runs.files import cache_folder, write_atomic

_LEVELS = {"AVX2": "x86-64-v3", "AVX512": "x86-64-v4"}
_DIGEST_BYTES = 32


def processor() -> str | None:
    """The level of x86-64 that code is compiled for. None on a processor that has no native kernels."""
    return _LEVELS.get(torch.backends.cpu.get_cpu_capability())


def has_wide_vectors() -> bool:
    return processor() == _LEVELS["AVX512"]


def may_execute() -> bool:
    """Whether the system lets this process make memory executable. SELinux, systemd and `PR_SET_MDWE` can forbid it."""
    import llvmlite.binding as llvm  # only now, since it takes tens of megabytes

    try:
        llvm.check_jit_execution()
    except OSError:
        say_once("This system forbids executable memory, so torch's kernels take the place of the native ones.")
        return False
    return True


@functools.lru_cache(64)
def compiled(source: str) -> Callable[[Any], int]:
    """Compile LLVM's text, or load it from the cache, as a function that releases the GIL while it runs."""
    import llvmlite.binding as llvm

    if not may_execute():  # LLVM would go on without a word, and the first call would crash
        raise Unsupported("this system")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(cpu=processor(), opt=2, jit=True)
    key = hashlib.sha256(f"{llvm.llvm_version_info} {machine.triple} {processor()}\n{source}".encode()).hexdigest()
    stored = b""
    with suppress(OSError, RuntimeError):  # the second, for a user without a home
        stored = (cache_folder() / "kernels" / key).read_bytes()
    code = stored[_DIGEST_BYTES:]
    if _digest(key, code) != stored[:_DIGEST_BYTES]:
        say_once("Compiling native kernels. It takes a few seconds, and later runs reuse them.")
        module = llvm.parse_assembly(source, llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        code = machine.emit_object(module)
        with suppress(StorageError, RuntimeError):  # it is compiled again next time
            write_atomic(cache_folder() / "kernels" / key, _digest(key, code) + code, durable=False)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    function = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(engine.get_function_address(ENTRY))
    vars(function)["engine"] = engine  # it owns the code
    return function


def _digest(key: str, code: bytes) -> bytes:
    """The checksum of a cached file. It covers the key, so code that was compiled from another source never passes."""
    return hashlib.sha256(key.encode() + code).digest()
