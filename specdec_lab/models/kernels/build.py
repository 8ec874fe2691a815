"""Compile the C kernels once, and keep the result for later processes.

The compiler is the clang inside Zig, which pip installs as `ziglang` on every system. So a reader
needs none of their own. Where that package is missing, one on the PATH is used.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from specdec_lab.utils.files import digest


class InstructionSet(NamedTuple):
    name: str
    features: frozenset[str]  # as `torch.cpu.get_capabilities` spells them
    gcc_flags: tuple[str, ...]  # clang takes the same
    zig_flags: tuple[str, ...]


def _x86(name: str, *features: str) -> InstructionSet:
    extensions = [feature.replace("_", "") for feature in features]  # avx512_f is -mavx512f
    # Tuned for a Zen, gcc splits the multiply-adds that attention relies on.
    gcc_flags = ("-mavx2", "-mfma", "-mf16c", "-mtune=haswell", *(f"-m{e}" for e in extensions))
    zig_flags = ("-mcpu=" + "+".join(["x86_64_v3", *extensions]),)
    return InstructionSet(name, frozenset({"avx2", *features}), gcc_flags, zig_flags)


def _arm(name: str, *features: str) -> InstructionSet:
    extensions = ["dotprod" if feature == "dot" else feature for feature in features]
    gcc_flags = ("-march=" + "+".join(["armv8.2-a", *extensions]),) if features else ()
    zig_flags = ("-mcpu=" + "+".join(["generic", *extensions]),)
    return InstructionSet(name, frozenset({"neon", *features}), gcc_flags, zig_flags)


INSTRUCTION_SETS = (  # the fastest first
    _x86("avx512-bf16", "avx512_f", "avx512_bw", "avx512_vnni", "avx512_bf16"),
    _x86("avx512-vnni", "avx512_f", "avx512_bw", "avx512_vnni"),
    _x86("avx512", "avx512_f", "avx512_bw"),
    _x86("avx2-vnni", "avx_vnni"),
    _x86("avx2"),
    _arm("neon-bf16", "dot", "bf16"),
    _arm("neon-dot", "dot"),
    _arm("neon"),
)


def supported() -> list[InstructionSet]:
    """Those that this processor runs, the fastest first."""
    features = _features()
    return [each for each in INSTRUCTION_SETS if each.features <= features]


def _features() -> set[str]:
    on_arm = platform.machine().lower() in ("arm64", "aarch64")
    capability = torch.backends.cpu.get_cpu_capability()
    features = {"avx2"} if capability in ("AVX2", "AVX512") else {"neon"} if on_arm else set()
    if hasattr(torch.cpu, "get_capabilities"):
        features |= {name for name, value in torch.cpu.get_capabilities().items() if value is True}
    elif has_native_bf16():  # an older torch tells of no other extension
        features |= INSTRUCTION_SETS[0].features
    if sys.platform == "darwin" and on_arm:
        # All of Apple's chips have the dot product. Their bfloat16 one is slower than float32.
        features = (features | {"dot"}) - {"bf16"}
    return features


def has_native_bf16() -> bool:
    """Does the processor multiply bfloat16 itself, and is oneDNN allowed to use that?"""
    try:
        return (
            torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
    except (AttributeError, RuntimeError):
        return False


def has_matrix_units() -> bool:
    """Does the processor have Intel's AMX?"""
    is_supported = getattr(torch.cpu, "_is_amx_tile_supported", None)
    return bool(is_supported and is_supported())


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
