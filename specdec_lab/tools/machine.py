"""A description of this machine, for lesson 00 and the benchmark, and its peak memory use."""

import platform
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from specdec_lab.models import hardware


def describe_machine(device: torch.device) -> dict[str, str]:
    packages = ("specdec-lab", "torch", "transformers", "ipywidgets", "matplotlib")
    processor = f"{_processor_name()} ({torch.backends.cpu.get_cpu_capability()})"
    native = "with" if hardware.has_native_bf16() else "no"
    card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return {
        "Python": f"{platform.python_version()} on {platform.system()}",
        **{package: _version(package) for package in packages},
        "processor": f"{processor}, {native} native bfloat16, {torch.get_num_threads()} threads",
        "memory": _total_memory(),
        "device": f"{device}{card}",
    }


def _total_memory() -> str:
    if not find_spec("psutil"):  # `python course.py gpu` does without it
        return "unknown"
    import psutil

    return f"{psutil.virtual_memory().total / 1e9:.0f} GB"


def _version(package: str) -> str:
    try:
        return version(package)
    except ModuleNotFoundError:
        return "not installed"


def _processor_name() -> str:
    if sys.platform == "darwin":  # where `platform` says only "arm"
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, encoding="utf-8").strip()
    with suppress(OSError, KeyError):
        return _proc_field("/proc/cpuinfo", "model name")
    return platform.processor() or platform.machine()


def _proc_field(path: str, name: str) -> str:
    """The first value of a field, in one of Linux's files of "name: value" lines."""
    for line in Path(path).read_text(encoding="utf-8").splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    raise KeyError(name)


def reset_peak_memory(device: torch.device) -> None:
    """Works under CUDA and on Linux. Elsewhere the peak is always since the process started."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_bytes(b"5")  # 5 resets the peak resident size


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held: on the card under CUDA, else in RAM."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    # On Linux, ru_maxrss is inherited from the parent process and cannot be reset.
    with suppress(OSError, KeyError):
        return 1024 * int(_proc_field("/proc/self/status", "VmHWM").removesuffix("kB"))
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # only macOS counts in bytes
