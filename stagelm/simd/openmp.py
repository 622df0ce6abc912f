"""The start of a parallel region, in the OpenMP runtime that PyTorch has loaded."""

import ctypes
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding

_START = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)

# GNU's call, made of Intel's. The team is as large as PyTorch has set it.
_BY_FORK_CALL = """
@source = private constant [23 x i8] c";unknown;unknown;0;0;;\\00"
@place = private global {{i32, i32, i32, i32, ptr}} {{i32 0, i32 2, i32 0, i32 0, ptr @source}}

define private void @on_each_thread(ptr %thread, ptr %bound, ptr %function, ptr %data) {{
  call void %function(ptr %data)
  ret void
}}

define void @start(ptr %function, ptr %data, i32 %team, i32 %flags) {{
  %fork_call = inttoptr i64 {address} to ptr
  call void (ptr, i32, ptr, ...) %fork_call(ptr @place, i32 2, ptr @on_each_thread, ptr %function, ptr %data)
  ret void
}}
"""


@cache
def openmp() -> Any:
    """`GOMP_parallel`, which every runtime has but those for Windows. None if there is no runtime."""
    intels = Path(torch.__file__).with_name("lib") / "libiomp5md.dll"
    runtime = ctypes.CDLL(str(intels) if sys.platform == "win32" and intels.exists() else torch._C.__file__)
    if hasattr(runtime, "GOMP_parallel"):
        return ctypes.cast(runtime.GOMP_parallel, _START)
    return _by_fork_call(runtime["__kmpc_fork_call"]) if hasattr(runtime, "__kmpc_fork_call") else None


def _by_fork_call(fork_call: Any) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    module = binding.parse_assembly(_BY_FORK_CALL.format(address=ctypes.cast(fork_call, ctypes.c_void_p).value))
    engine = binding.create_mcjit_compiler(module, binding.Target.from_default_triple().create_target_machine(jit=True))
    engine.finalize_object()
    start: Any = _START(engine.get_function_address("start"))
    start.engine = engine  # which owns the code
    return start
