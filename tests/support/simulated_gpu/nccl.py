"""NCCL on top of gloo. As on a GPU, a call returns at once and holds up the device."""

import queue
import sys
import threading
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support.simulated_gpu.counts import awaited, count, finish_collectives, host_waits, settings
from tests.support.simulated_gpu.kernels import map_tensors, relabel


class _Work(dist.Work):
    """As on NCCL, `wait` makes the device wait and not the host."""

    def __init__(self, future, tensors):
        super().__init__()
        self._future, self._tensors = future, tensors

    def is_completed(self):
        return self._future.done()

    def wait(self, timeout=None):
        awaited.append(self._future)
        return True

    def get_future(self):
        self.wait()
        (future := torch.futures.Future()).set_result(self._tensors)
        return future


class Nccl(dist.ProcessGroup):
    """Refuses CPU tensors, and waits for ever for a peer that is gone. Calls that do not match raise, unlike NCCL's."""

    Options, supports_splitting, _device_types = SimpleNamespace, False, [torch.device("cuda")]

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self._gloo, self._queue = dist.ProcessGroupGloo(store, rank, size, options._timeout), queue.SimpleQueue()
        self._device = self._last = None
        threading.Thread(target=self._serve, name="simulated-nccl", daemon=True).start()

    def _serve(self):
        while True:
            call, run, future = self._queue.get()
            name = torch.tensor(list(call.encode().ljust(128)), dtype=torch.uint8)
            everyones = [torch.empty_like(name) for _ in range(self.size())]
            try:
                self._gloo.allgather([everyones], [name]).wait()
                calls = [bytes(theirs.tolist()).decode().strip() for theirs in everyones]
                if len(set(calls)) == 1:
                    future.set_result(run())
                elif settings.run_ahead_after is None:
                    future.set_exception(AssertionError(f"NCCL would hang or corrupt data: the ranks call {calls}"))
                else:
                    return print(f"NCCL would hang or corrupt data: the ranks call {calls}", file=sys.stderr)
            except Exception as error:
                if "gloo/transport" in str(error):  # a peer is gone
                    return None
                future.set_exception(error)

    def _start(self, name, detail, tensors, run):
        for tensor in tensors:
            if not tensor.is_cuda:
                raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
            if not tensor.is_contiguous() or tensor.dtype == torch.int16:
                raise ValueError("Tensors must be contiguous, and of a dtype that NCCL has")
            self._device = self._device or tensor.device
            if tensor.device != self._device:
                raise ValueError(f"Tensor found on device {tensor.device} but backend constrained to {self._device}")
        count("collectives", name)
        finish_collectives()
        with torch._C.DisableTorchFunction(), torch.inference_mode(False):
            hosted, self._last = map_tensors(relabel, tensors), Future()
        call = f"{name} {detail} of {tensors[0].numel()} {tensors[0].dtype}"
        self._queue.put((call, partial(run, *hosted), self._last))
        return _Work(self._last, tensors)

    def allreduce(self, tensors, opts=None):
        op = dist.ReduceOp.SUM if opts is None else opts.reduceOp.op

        def run(tensor):
            self._gloo.allreduce(tensor, dist.ReduceOp.SUM if op == dist.ReduceOp.AVG else op).wait()
            if op == dist.ReduceOp.AVG:
                tensor.copy_(tensor / self.size())

        return self._start("allreduce", op, tensors, run)

    def broadcast(self, tensors, opts):
        root = opts.rootRank
        return self._start("broadcast", root, tensors, lambda tensor: self._gloo.broadcast(tensor, root).wait())

    def allgather(self, outputs, inputs, opts=None):
        def run(tensor, *parts):
            self._gloo.allgather([list(parts)], [tensor]).wait()

        return self._start("allgather", "", [inputs[0].contiguous(), *outputs[0]], run)

    def all_gather_single(self, output, tensor, opts=None):
        return self.allgather([[part.view_as(tensor) for part in output.view(self.size(), -1)]], [tensor])

    def barrier(self, opts):
        self.allreduce([torch.zeros(1, device=self._device or opts.device)]).wait()
        host_waits("barrier")

    def shutdown(self):
        if self._last is not None:
            self._last.exception()  # destroying the group waits for all that is queued

    def getBackendName(self):
        return "nccl"

    def _get_backend(self, device):
        if device.type != "cuda":
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return self

    def _set_sequence_number_for_group(self):
        pass
