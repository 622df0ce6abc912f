"""Commands that start another platform's Python here, once `make test-systems` has installed it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

_PROGRAMS = Path(__file__).parents[2] / ".venv/programs"

# A Neoverse N1, as in AWS's Graviton 2. PyTorch reads these files, and would crash on those of an x86.
_MIDR = "0x00000000414fd0c1"
_CORE = """processor\t: {}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0c
CPU revision\t: 1

"""


def _installed(platform, program):
    if not ((_PROGRAMS / platform / "installed").exists() and shutil.which(program)):
        pytest.skip(f"{platform} needs {program}, and `make test-systems`")
    return _PROGRAMS / platform


def aarch64(cpu="neoverse-n1"):
    """Returns the command, and the variables that it needs."""
    folder = _installed("aarch64", "qemu-aarch64-static")
    root = folder / "root"  # QEMU looks here first for any absolute path
    shown = {"proc/cpuinfo": "".join(map(_CORE.format, range(os.cpu_count())))}
    shown["sys/devices/system/cpu/cpu0/regs/identification/midr_el1"] = _MIDR
    for name, text in shown.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    if not (root / "lib").exists():
        (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    return ["qemu-aarch64-static", "-L", root, "-cpu", cpu, folder / "bin/python3.11"], {}


def windows():
    """Wine 8 lacks a few calls: some of C's runtime, one that Rust draws random numbers with, and OpenMP's for NUMA."""
    folder = _installed("windows", "wine")
    (exports := folder / "bcryptprimitives.def").write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    subprocess.run(
        ["ld", "-m", "i386pep", "--shared", "-e", "0", "-o", exports.with_suffix(".dll"), exports], check=True
    )
    variables = {"WINEPREFIX": f"{folder}-wine", "WINEPATH": f"Z:{folder}/Library/bin", "WINEDEBUG": "-all"}
    variables["WINEDLLOVERRIDES"] = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;winedbg.exe=d"
    return ["wine", folder / "python.exe"], variables | {"KMP_AFFINITY": "disabled"}
