"""What this machine does fast."""

import ctypes
import platform

import torch


def has_native_bf16(device_type: str) -> bool:
    """Emulated bf16 is far slower than fp32, so only hardware support counts."""
    if device_type == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    if device_type == "cpu":
        features = torch.cpu.get_capabilities()
        return torch.backends.mkldnn.is_available() and any(
            features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")
        )
    return False


def compute_dtype(device_type: str, weights: torch.dtype) -> torch.dtype:
    """The type in which matmuls run here and now."""
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weights


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's activations back to the kernel, only to fault them in again.

    This changes the whole process, so the command line calls it and the library never does.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(mmap_threshold, 1 << 30)
        libc.mallopt(trim_threshold, (1 << 31) - 1)
