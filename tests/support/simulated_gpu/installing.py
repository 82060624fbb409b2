"""Making torch believe in the devices."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support.simulated_gpu.counts import (
    host_waits,
    settings,
    touched,
)
from tests.support.simulated_gpu.kernels import DeviceGenerator, gru_cell, lstm_cell, run_kernel
from tests.support.simulated_gpu.nccl import Nccl

DEVICES = 4


def obstacle():
    """Why the simulation cannot run here."""
    if not torch.__version__.startswith("2.13.") or torch.backends.cuda.is_built() or sys.platform != "linux":
        return "the simulated GPU needs the CPU build of torch 2.13 on Linux"
    return None if shutil.which("g++") else "the simulated GPU needs g++"


def build():
    """Compiles the C++ part once for each version of it and of torch."""
    source, root = Path(__file__).with_name("device.cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + f"{root}{torch.__version__}".encode()).hexdigest()[:16]
    library = Path(tempfile.gettempdir(), f"simulated_gpu_{digest}.so")
    if not library.exists():
        flags = f"-std=c++20 -shared -fPIC -D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}".split()
        paths = [f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", source, *flags, *paths, "-o", partly := f"{library}.{os.getpid()}"], check=True)
        os.replace(partly, library)
    return library


def _synchronize():
    touched.add(torch.cuda.current_device())
    host_waits("synchronize")


def _storage_on(device, storage):
    return (
        torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).to(device, copy=True).untyped_storage()
    )


@cache
def install():
    torch.ops.load_library(build())
    native, cuda, c10d = torch.ops.simulated_gpu, torch.cuda, dist.distributed_c10d
    kernels, has = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        # A structured kernel first runs torch's own checks, and then comes here in its `out` form.
        is_leaf = (
            name.startswith("aten::") and has(name, "CPU") and not has(name, "CompositeExplicitAutogradNonFunctional")
        )
        if is_leaf or name == "aten::copy_":
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            kernels.impl(op, partial(run_kernel, op), "CUDA")
    lazy_bits = torch.library.Library("simulated_gpu", "IMPL")
    for key in ("Conjugate", "Negative"):
        lazy_bits.impl("relabel", torch.library.fallthrough_kernel, key)
    kernels.impl("is_pinned", lambda *_: True, "CPU")  # DDP's reducer asserts it
    for key in ("CUDA", "AutogradCUDA"):
        kernels.impl("_thnn_fused_lstm_cell", lstm_cell, key)
        kernels.impl("_thnn_fused_gru_cell", gru_cell, key)

    def exchange(index):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return native.exchange_device(index)

    def current():
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return native.current_device()

    properties = SimpleNamespace(name="Simulated", major=8, minor=0, total_memory=2**34, multi_processor_count=108)
    vars(torch._C).update(
        _cuda_init=lambda: None,
        _cuda_emptyCache=lambda: None,
        _cuda_getDeviceCount=lambda: DEVICES,
        _nccl_version=lambda: 2 << 32,
        _nccl_version_suffix=lambda: b"",
        _cuda_getDevice=current,
        _cuda_getCurrentRawStream=lambda index: 0,
        _cuda_setDevice=lambda index: (touched.add(index), exchange(index)),
        _cuda_synchronize=_synchronize,
        _cuda_set_sync_debug_mode=partial(setattr, settings, "sync_debug_mode"),
    )
    vars(cuda).update(
        _cudart=object(),
        _queued_calls=[],  # checks of the driver
        _device_count_nvml=lambda: DEVICES,
        _exchange_device=exchange,
        _maybe_exchange_device=exchange,
        _get_device_properties=lambda index: properties,
        default_generators=tuple(DeviceGenerator() for _ in range(DEVICES)),
        Stream=partial(torch.Stream, "cuda"),
        stream=lambda stream: stream,
        current_stream=torch.accelerator.current_stream,
    )
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    # Only a CUDA build can make a bare storage on a GPU, as unpickling and `deepcopy` do.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda self: _storage_on(self.device, self) if self.is_cuda else clone(self)
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, place: _storage_on(place, storage) if "cuda" in place else None
    )
    c10d.ProcessGroupNCCL, c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = Nccl, True, c10d.default_pg_timeout
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP would time itself with CUDA events
    return kernels, lazy_bits  # the cache keeps them registered
