"""CUDA's kernels: the CPU's on the same memory, with CUDA's rules about devices."""

import threading
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch import Tensor

from tests.support.simulated_gpu.counts import count, finish_collectives, host_waits, touched

_CPU = torch.device("cpu")
_DRAWING = threading.RLock()
_ON_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "resize_"}
_WITHOUT_LAUNCH = {"empty", "empty_strided", "_efficientzerotensor", "_local_scalar_dense", "is_set_to"}
# The host needs a value from the device to finish these.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave", "_unique2"}
_WAITING |= {"_unique", "unique_dim", "unique_consecutive"}
_TAKING_CPU_INDICES = {"index", "_index_put_impl_"}
_REFUSING_CPU_SCALARS = {"cat", "stack", "addmm", "gather", "scatter", "index_select"}


def relabel(tensor, device=_CPU):
    return torch.ops.simulated_gpu.relabel.default(tensor, device)


def map_tensors(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def _device_of(name, arguments, written):
    """The one device of a call, by CUDA's rules."""
    found = []
    for key, value in arguments.items():
        map_tensors(lambda tensor, key=key: found.append((key, tensor)), value)
    devices = {tensor.device for _, tensor in found if tensor.is_cuda}
    for key, tensor in found:
        is_scalar = not tensor.ndim and key not in written and name not in _REFUSING_CPU_SCALARS
        if tensor.is_cpu and name in _TAKING_CPU_INDICES and key == "indices":
            host_waits("copy to device")
        elif tensor.is_cpu and not is_scalar and not (name == "cat" and tensor.shape == (0,)):
            devices.add(_CPU)
    if len(devices) > 1:
        names = sorted(map(str, devices))
        raise RuntimeError(f"Expected all tensors to be on the same device, but `{name}` found {names}")
    if arguments.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    return torch.device("cuda", torch.cuda._get_device_index(arguments.get("device") or devices.pop(), optional=True))


class DeviceGenerator(torch.Generator):
    """As on a GPU, seeding or setting it resets cuDNN's dropout, unless that goes through another handle."""

    device, dropout_resets = torch.device("cuda"), 0

    def manual_seed(self, seed):
        self.dropout_resets += 1
        return self.graphsafe_get_state().manual_seed(seed)

    def set_state(self, state):
        self.dropout_resets += 1
        return super().set_state(state)

    def graphsafe_get_state(self):
        stock = super()
        return SimpleNamespace(
            get_state=stock.get_state,
            set_state=stock.set_state,
            initial_seed=stock.initial_seed,
            manual_seed=lambda seed: stock.manual_seed(seed ^ 0x5EED),  # a GPU draws other numbers than the CPU
        )


@contextmanager
def _drawing_on(device):
    gpu, host = torch.cuda.default_generators[device.index].graphsafe_get_state(), torch.default_generator
    with _DRAWING:
        saved = host.get_state()
        host.set_state(gpu.get_state())
        try:
            yield
        finally:
            gpu.set_state(host.get_state())
            host.set_state(saved)


@cache
def _signature(op):
    arguments = op._schema.arguments
    written = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    tensors = {argument.name for argument in arguments if str(argument.type) == "Tensor"}
    return op.overloadpacket.__name__, [argument.name for argument in arguments], written, tensors


def run_kernel(op, *args, **kwargs):
    """Runs the CPU's kernel on the same memory."""
    name, keys, written, tensors = _signature(op)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if name in _ON_METADATA:
            return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        given = dict(zip(keys, args, strict=False)) | kwargs
        if name == "copy_":
            return _copy(*args, **kwargs)
        device = _device_of(name, given, written)
        touched.add(device.index)
        if name not in _WITHOUT_LAUNCH:
            count("launches", name)
            finish_collectives()
        if name in _WAITING:
            host_waits(name.replace("_local_scalar_dense", "item"))
        aliases = {}

        def on_host(tensor):
            if not tensor.is_cuda:
                return tensor
            return aliases.setdefault(id(tensor), (tensor, relabel(tensor)))[1]

        hosted = {key: map_tensors(on_host, value) for key, value in given.items()}
        for key in tensors & hosted.keys() if not torch._C._should_allow_numbers_as_tensors(name) else ():
            if isinstance(number := hosted[key], (int, float, complex)):  # the dispatcher has unwrapped it
                hosted[key] = torch.tensor(number, dtype=torch.float64 if type(number) is float else None, device=_CPU)
        if "device" in keys:
            hosted["device"] = _CPU
        run = partial(torch.ops.aten.zeros.default if name == "_efficientzerotensor" else op)
        run = partial(run, *(hosted.pop(key) for key in keys[: len(args)]), **hosted)
        result = _drawing_on(device)(run)() if torch.Tag.nondeterministic_seeded in op.tags else run()
        for tensor, alias in aliases.values():
            if alias.shape != tensor.shape:  # an `out` argument that the kernel has resized
                relabel(tensor.resize_(alias.shape)).copy_(alias)
        originals = {id(alias): tensor for tensor, alias in aliases.values()}
        return map_tensors(
            lambda tensor: originals[id(tensor)] if id(tensor) in originals else relabel(tensor, device), result
        )


def _copy(target, source, non_blocking=False):
    source = torch.as_tensor(source, device=None if isinstance(source, Tensor) else _CPU)
    if target.numel() and not target.is_meta:
        touched.update(tensor.device.index for tensor in (target, source) if tensor.is_cuda)
        count("launches", "copy_")
        finish_collectives()
        if target.is_cuda != source.is_cuda and not non_blocking:
            host_waits("copy to device" if target.is_cuda else "copy to host")
        relabel(target).copy_(relabel(source) if source.is_cuda else source)
    return target


def lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    gates = inputs + hidden if input_bias is None else inputs + hidden + input_bias + hidden_bias
    admit, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    inputs, hidden = (inputs, hidden) if input_bias is None else (inputs + input_bias, hidden + hidden_bias)
    reset, keep, _ = (inputs + hidden).sigmoid().chunk(3, 1)
    return (inputs.chunk(3, 1)[2] + reset * hidden.chunk(3, 1)[2]).tanh().lerp(state, keep), inputs
