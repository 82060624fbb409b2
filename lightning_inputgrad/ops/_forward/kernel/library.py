"""Compiling ``tiles.cpp`` for this machine, once for each dtype, and keeping it in the user's cache."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

_log = logging.getLogger("lightning_inputgrad.ops")

_SOURCES = [Path(__file__).with_name(name) for name in ("tiles.cpp", "vectors.h")]
_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fno-strict-aliasing", "-shared", "-fPIC"]
_REALS = {torch.float32: "float", torch.float64: "double"}
# By the instruction set that torch has found. Every other CPU has vectors of 16 bytes.
_INSTRUCTION_SETS = {
    "AVX2": ["-mavx2", "-mfma", "-DVECTOR_BYTES=32", "-DREGISTERS=16"],
    "AVX512": ["-mavx512f", "-mavx512dq", "-mfma", "-DVECTOR_BYTES=64", "-DREGISTERS=32"],
}
_COMPILE_SECONDS = 120


class Library:
    """``tile`` is the number of points in a tile."""

    def __init__(self, path: Path) -> None:
        shared = ctypes.CDLL(str(path))
        self.tile: int = shared.tile_size()
        self.run = shared.run
        self.run.argtypes, self.run.restype = [*[ctypes.c_void_p] * 4, ctypes.c_int64, ctypes.c_int], ctypes.c_bool
        self.has_threads = hasattr(shared, "release_threads")
        if self.has_threads:
            os.register_at_fork(before=shared.release_threads)


@cache
def load(dtype: torch.dtype) -> Library | None:
    """``None`` if it cannot be built here."""
    compiler = shlex.split(os.environ.get("CXX", "")) or [next(filter(shutil.which, ("g++", "clang++")), "c++")]
    if sys.platform == "win32" or not (path := shutil.which(compiler[0])):
        _say_what_is_lost("none was found")
        return None
    command = [path, *compiler[1:], *_FLAGS, *_instruction_set(), f"-DREAL={_REALS[dtype]}"]
    # With GCC on Linux the kernel shares torch's OpenMP threads. Any other OpenMP would clash with torch's.
    shares_threads = sys.platform == "linux" and "clang" not in Path(path).resolve().name and _can_release_threads()
    for options in (["-fopenmp"], []) if shares_threads else ([],):
        try:
            return _built([*command, *options])
        except (OSError, subprocess.SubprocessError) as error:
            _log.debug("Building the kernel failed: %s\n%s", error, getattr(error, "stderr", ""))
    _say_what_is_lost(f"{compiler[0]} failed")
    return None


def _can_release_threads() -> bool:
    """A fork needs that, and the OpenMP that older torch brings is without it."""
    with suppress(OSError):
        return hasattr(ctypes.CDLL("libgomp.so.1"), "omp_pause_resource_all")
    return False


@cache
def _say_what_is_lost(reason: str) -> None:
    _log.info(
        "With g++ or clang++ on Linux or macOS, the operators would be two to four times as fast on this network, but "
        "%s. CXX names another compiler. The results are the same.",
        reason,
    )


def _instruction_set() -> list[str]:
    registers = 32 if platform.machine() in ("arm64", "aarch64") else 16
    default = ["-DVECTOR_BYTES=16", f"-DREGISTERS={registers}"]
    return _INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), default)


def _built(command: list[str]) -> Library:
    compiler = os.stat(command[0])
    key = command, compiler.st_size, compiler.st_mtime, platform.platform(), [path.read_bytes() for path in _SOURCES]
    name = f"tiles-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.so"
    with suppress(OSError, RuntimeError):  # the home may be missing, full or read-only
        cached = _private_cache() / name
        with suppress(OSError):
            return Library(cached)
        # Other ranks may compile at the same time. Each sees a whole file or none.
        with TemporaryDirectory(dir=cached.parent) as folder:
            _compile(command, Path(folder, name)).replace(cached)
        return Library(cached)
    with TemporaryDirectory() as folder:
        return Library(_compile(command, Path(folder, name)))


def _private_cache() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lightning_inputgrad").absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"Another user could put code into {folder}.")
    return folder


def _compile(command: list[str], target: Path) -> Path:
    arguments = [*command, str(_SOURCES[0]), "-o", str(target)]
    subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_COMPILE_SECONDS)
    return target
