"""What this machine does fast."""

import ctypes
import logging
import mmap
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from stagelm.errors import StagelmError, printable

log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of mallopt


def fast_paths_are_on() -> bool:
    """The one switch for all that stands in for code of Transformers or PEFT: kernels, prefix trees and caches."""
    value = os.environ.get("STAGELM_FAST_PATHS") or "1"
    if value not in ("0", "1"):
        raise StagelmError(f"STAGELM_FAST_PATHS is {printable(value, 20)}; it can be 0 or 1.")
    return value == "1"


def usual_device() -> str:
    """CUDA, if this PyTorch has code for the card. Apple's GPU is taken only when it is asked for."""
    if not torch.cuda.is_available():
        return "cpu"
    built_for = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", name))]
    major, minor = torch.cuda.get_device_capability(0)
    if 10 * major + minor < min(built_for, default=0):
        _say_that_the_card_is_too_old()
        return "cpu"
    return "cuda"


@cache
def _say_that_the_card_is_too_old() -> None:
    log.warning(
        f"PyTorch {torch.__version__} has no code for the {torch.cuda.get_device_name(0)}, so the CPU is used. "
        "Its build for CUDA 12.6 takes older cards"
    )


def is_gpu(device: torch.device) -> bool:
    """Whether it queues its work, and plans or compiles a kernel anew for each shape."""
    return device.type == "cuda"


@contextmanager
def attention_for_any_shape(device: torch.device) -> Iterator[None]:
    """On an H100 or later SDPA may pick cuDNN's kernel, which plans anew for each length."""
    if not (is_gpu(device) and torch.backends.cuda.cudnn_sdp_enabled()):
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def placed(values: Any, device: torch.device) -> torch.Tensor:
    """A tensor, an array or a list on the device, without waiting for a GPU to finish its earlier work.

    Only CUDA copies from pinned memory. On MPS, a copy that is not waited for may read memory that has been freed.
    """
    tensor = torch.as_tensor(values)
    if tensor.is_cpu and is_gpu(device):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def has_native_bf16(device_type: str) -> bool:
    """Emulated bf16 is far slower than fp32, so only hardware support counts."""
    if device_type == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    if device_type == "cpu":
        features, is_limited = torch.cpu.get_capabilities(), torch.backends.cpu.get_cpu_capability() == "AVX2"
        has_it = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        return has_it and torch.backends.mkldnn.is_available() and not is_limited  # as ATEN_CPU_CAPABILITY can
    return False


def compute_dtype(device_type: str, weights: torch.dtype) -> torch.dtype:
    """The type in which matmuls run here and now."""
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weights


def peak_bytes(device: torch.device) -> int:
    """The most memory that this process has held there."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_bytes(device: torch.device) -> int:
    """How much more this process could take, within its container's limit and its own."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = [psutil.virtual_memory().available, *_room_under_limits()]
    for limit in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        text = limit.read_text().strip() if limit.exists() else ""
        if text.isdigit():
            free.append(int(text) - psutil.Process().memory_info().rss)
    return min(free)


def _room_under_limits() -> Iterator[int]:
    """For each limit on its address space that the process has. Only Linux and FreeBSD enforce them."""
    process = psutil.Process()
    for kind, used in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")) if hasattr(process, "rlimit") else ():
        most = process.rlimit(getattr(psutil, kind))[0]
        if most != psutil.RLIM_INFINITY:
            yield most - getattr(process.memory_info(), used)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL("libc.so.6") if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's activations back to the kernel, only to fault them in again.

    Huge pages save up to another tenth of a large step. Both change the whole process, so the command line calls this
    and the library never does.
    """
    if libc := _glibc():
        if not libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30):
            libc.mallopt(_M_MMAP_THRESHOLD, 1 << 25)  # the most that glibc took up to 2.34
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        if _address_space_is_free():
            _ask_for_huge_pages(libc)


def return_freed_memory() -> None:
    """The opposite, for FSDP: on the heap, each block that it gathers leaves a gap that the next one does not fit."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 24)
        libc.malloc_trim(0)


def _address_space_is_free() -> bool:
    """Whether pages that are reserved but never touched count against no limit."""
    policy, strict = Path("/proc/sys/vm/overcommit_memory"), "2"
    return not list(_room_under_limits()) and policy.exists() and policy.read_text().strip() != strict


def _ask_for_huge_pages(libc: ctypes.CDLL) -> None:
    """Grow the heap ahead of need, and mark it. A refusal does no harm."""
    libc.malloc.restype = ctypes.c_void_p
    size, memory = 1 << 29, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    blocks = [libc.malloc(size) for _ in range(min(memory // 4 // size, 32))]
    for block in filter(None, blocks):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


def release_pages(weight: torch.Tensor) -> None:
    """Stop counting a weight that is mapped from its file as in use. If it is read again, it comes from there."""
    if weight.is_cpu and not weight.untyped_storage().resizable() and platform.system() == "Linux":
        page_out, start = 21, weight.data_ptr() - weight.data_ptr() % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(weight.nbytes), page_out)
