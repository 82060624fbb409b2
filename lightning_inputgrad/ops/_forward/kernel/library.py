"""Compiles ``tiles.cpp`` for this machine, once for each dtype, and keeps it in the user's cache.

A library is used only if its file is whole, and if it gives torch's results for a few values.
"""

import ctypes
import hashlib
import logging
import math
import os
import platform
import shlex
import shutil
import struct
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward.kernel.operations import Code, Operation, Plan, Term, View, assembled
from lightning_inputgrad.ops._forward.kernel.symbols import Writer

_log = logging.getLogger("lightning_inputgrad.ops")

_SOURCES = [Path(__file__).with_name(name) for name in ("tiles.cpp", "vectors.h")]
# The kernel rounds by adding and subtracting a large number. Fast math, the default of Intel's icpx, would drop both.
_STRICT = ["-fno-fast-math", "-fno-unsafe-math-optimizations", "-fno-math-errno", "-ffp-contract=fast"]
_FLAGS = ["-std=c++17", "-O2", *_STRICT, "-fno-strict-aliasing", "-shared", "-fPIC"]
_REALS = {torch.float32: "float", torch.float64: "double"}
# By the instruction set that torch has found. Every other CPU has vectors of 16 bytes.
_INSTRUCTION_SETS = {
    "AVX2": ["-mavx2", "-mfma", "-DVECTOR_BYTES=32", "-DREGISTERS=16"],
    "AVX512": ["-mavx512f", "-mavx512dq", "-mfma", "-DVECTOR_BYTES=64", "-DREGISTERS=32"],
}
_COMPILE_SECONDS = 120
# The vector operations that repay waking a thread.
_WORK_FOR_A_THREAD = 100_000


class Library:
    """``tile`` is the number of points in a tile."""

    def __init__(self, path: Path) -> None:
        shared = ctypes.CDLL(str(path))
        self.tile: int = shared.tile_size()
        self._run = shared.run
        self._run.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_int64, ctypes.c_int]
        self._run.restype = ctypes.c_bool
        self.has_threads = hasattr(shared, "release_threads")
        if self.has_threads:
            os.register_at_fork(before=shared.release_threads)

    def run(self, plan: Plan, tensors: Sequence[Tensor | None], kept: Sequence[Tensor], like: Tensor) -> bool:
        """``like`` has a row for each point. Returns whether all that the plan checks is in range."""
        points = like.shape[0]
        tiles = math.ceil(points / self.tile)
        parts = max(min(torch.get_num_threads(), tiles, tiles * plan.work // _WORK_FOR_A_THREAD), 1)
        workspaces = like.new_empty(parts * plan.workspace_rows * self.tile)
        addresses = struct.pack(f"{len(tensors)}P", *[0 if tensor is None else tensor.data_ptr() for tensor in tensors])
        kept_address = kept[0].data_ptr() if kept else None
        return self._run(ctypes.addressof(plan), addresses, workspaces.data_ptr(), kept_address, points, parts)

    def agrees_with_torch(self, dtype: torch.dtype) -> bool:
        """Whether its elementary functions are right, and whether it notices a NaN."""
        names = "sin", "cos", "exp", "expm1", "log1p", "tanh", "sigmoid", "atan", "erf", "round"
        writer = Writer()
        loaded = writer.symbol(Code.LOAD, 1, view=View(0, stride=1))
        terms = [Term(1, writer.joined([getattr(loaded, name)() for name in names]).rows())]
        for code in (Code.STORE, Code.CHECK):
            writer.each_tile.append(Operation(code, len(names), None, terms, View(1, stride=len(names))))
        plan = assembled(writer.stages(), ())
        x = torch.linspace(-0.9, 40, 50, dtype=dtype, device="cpu")
        results = x.new_zeros(len(x), len(names))
        expected = torch.stack([getattr(x, name)() for name in names], 1)
        tolerance = 100 * torch.finfo(dtype).eps
        is_right = self.run(plan, [x, results], (), x) and results.allclose(expected, tolerance, tolerance)
        return is_right and not self.run(plan, [x * math.nan, results], (), x)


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
            library = _built([*command, *options])
        except (OSError, subprocess.SubprocessError) as error:
            _log.debug("Building the kernel failed: %s\n%s", error, getattr(error, "stderr", ""))
            continue
        if library.agrees_with_torch(dtype):
            return library
        _say_what_is_lost(f"what {compiler[0]} has built gives wrong results", logging.WARNING)
        return None
    _say_what_is_lost(f"{compiler[0]} failed")
    return None


def _can_release_threads() -> bool:
    """A fork needs that, and the OpenMP that older torch brings is without it."""
    with suppress(OSError):
        return hasattr(ctypes.CDLL("libgomp.so.1"), "omp_pause_resource_all")
    return False


@cache
def _say_what_is_lost(reason: str, level: int = logging.INFO) -> None:
    _log.log(
        level,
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
    name = f"tiles-{_digest(repr(key).encode())}"
    with suppress(OSError, RuntimeError):  # the home may be missing, full or read-only
        cache = _private_cache()
        # Loading a truncated file would crash the process, so each has the digest of its content in its name.
        for path in cache.glob(f"{name}-*.so"):
            with suppress(OSError):
                if path.stem == f"{name}-{_digest(path.read_bytes())}":
                    return Library(path)
                path.unlink()
        # Other ranks may compile at the same time. Each sees a whole file or none.
        with TemporaryDirectory(dir=cache) as folder:
            built = _compile(command, Path(folder, name))
            return Library(built.replace(cache / f"{name}-{_digest(built.read_bytes())}.so"))
    with TemporaryDirectory() as folder:
        return Library(_compile(command, Path(folder, f"{name}.so")))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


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
