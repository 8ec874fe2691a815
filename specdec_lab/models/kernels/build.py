"""Compile the C kernels once, and keep the result for later processes.

The compiler is the clang inside Zig, which pip installs as `ziglang` on every system. So a reader
needs none of their own. Where that package is missing, one on the PATH is used.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

from specdec_lab.models.kernels.instruction_sets import InstructionSet
from specdec_lab.utils.files import digest

SOURCES = Path(__file__).with_name("c")
FLAGS = ["-O3", "-g0", "-shared", "-fPIC", "-fvisibility=hidden"]
FLAGS += ["-ffp-contract=fast", "-fno-math-errno", "-fwrapv"]
if sys.platform == "win32":  # `c/windows.c` says why
    FLAGS += [
        "-nostdlib",
        "-rtlib=compiler-rt",
        "-ffreestanding",
        "-fbuiltin",
        "-fno-stack-protector",
    ]
SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
ZIG = [sys.executable, "-m", "ziglang", "cc"]


def compilers() -> list[list[str]]:
    """The commands that can compile C here, the preferred first."""
    from_pip = [ZIG] if find_spec("ziglang") else []
    return from_pip + [[name] for name in ("clang", "gcc") if shutil.which(name)]


def cached_path(instruction_set: InstructionSet) -> Path:
    """The name changes with the source and the flags, so a stale build is never loaded."""
    flags = [FLAGS, instruction_set.gcc_flags, instruction_set.zig_flags]
    name = f"{instruction_set.name}-{digest(flags, *sorted(SOURCES.glob('*.[ch]')))}{SUFFIX}"
    return Path(torch.hub.get_dir(), "specdec_lab", name)


def compile_kernels(compiler: list[str], instruction_set: InstructionSet, path: Path) -> None:
    """Write the library atomically. Raises CalledProcessError if the compiler fails."""
    is_zig = "ziglang" in compiler
    flags = instruction_set.zig_flags if is_zig else instruction_set.gcc_flags
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        sources = [str(source) for source in sorted(SOURCES.glob("*.c"))]
        command = [*compiler, *FLAGS, *flags, *sources, "-o", str(partial)]
        # Zig has a cache of its own, which nothing would use again.
        environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder}
        subprocess.run(command, check=True, capture_output=True, env=environment)
        try:
            partial.replace(path)
        except PermissionError:  # on Windows, another process has just built it and loaded it
            if not path.exists():
                raise
