"""Private parts of torch, and of the wrappers that torch and Fabric put around a module.

Each is here because a right result needs it and torch has no public form of it, or else it says what it gains.
"""

import gc
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo import eval_frame
from torch._dynamo.utils import orig_code_map
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext
from torch.utils.data import DataLoader
from typing_extensions import Self

# --- Modules ---

# Where `torch.compile` and `fabric.setup` keep the module that they wrap. Neither has a public name.
COMPILED_CHILD = "_orig_mod"
FABRIC_CHILD = "_forward_module"
FABRIC_BACKWARD_GUARD = "_register_backward_hook"  # from Lightning 2.3 on


_FABRIC_WRAPPERS = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")


def is_fabrics_guard(hook: Any) -> bool:
    """Fabric puts this hook on a module's outputs. It changes no gradient, and refuses all but ``fabric.backward``."""
    return getattr(getattr(hook, "func", None), "__module__", None) in _FABRIC_WRAPPERS


class past_fabrics_guard:
    """Inside the block, Fabric takes our ``autograd.grad`` for its own backward pass, and lets it through."""

    def __enter__(self) -> None:
        modules: list[Any] = [sys.modules.get(name) for name in _FABRIC_WRAPPERS]
        self._guarding = [module for module in modules if not getattr(module, "_in_fabric_backward", True)]
        for module in self._guarding:
            module._in_fabric_backward = True

    def __exit__(self, *_: object) -> None:
        for module in self._guarding:
            module._in_fabric_backward = False


# The class through which every scripted or traced module is saved. Torch 2.16 has none.
ScriptModule: Any = getattr(torch._C, "ScriptModule", None)


def child_slots(module: nn.Module) -> dict[str, Any]:
    """The direct children by name. Writing here avoids Fabric's redirection of ``setattr``."""
    return module._modules if isinstance(module._modules, dict) else {}  # a scripted module has its own kind


def contents_of(modules: list[nn.Module]) -> tuple[list[nn.Module], list[Tensor]]:
    """What ``modules()`` and ``parameters()`` give. Those would add a tenth to a small call of an operator."""
    found = list(modules)
    seen = set(map(id, modules))
    parameters: list[Any] = []
    for module in found:  # grows as we go
        parameters += module._parameters.values()
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found, [parameter for parameter in parameters if parameter is not None]


def has_forward_hooks(modules: list[nn.Module]) -> bool:
    """Torch can register hooks, but not list them."""
    return any(module._forward_hooks for module in modules)


def own_parameters(layer: nn.Module) -> Iterable[Tensor]:
    """Those that the layer itself computes with. No hook sees the layers inside a compiled or a scripted one."""
    is_opaque = not isinstance(layer._modules, dict) or COMPILED_CHILD in layer._modules
    if is_opaque or layer._compiled_call_impl is not None:
        return layer.parameters()
    return [parameter for parameter in layer._parameters.values() if parameter is not None]


def backward_hook_tables(modules: list[nn.Module]) -> list[dict]:
    """The mutable tables of these modules, and the global ones, that hold a backward hook."""
    tables = [nn.modules.module._global_backward_hooks, nn.modules.module._global_backward_pre_hooks]
    for module in modules:
        tables += module._backward_hooks, module._backward_pre_hooks
    return [table for table in tables if table]


# Torch warns that a compiled module runs global hooks once more for its wrapper, which is just what ours needs.
_NO_HOOK_WARNING = (
    "ignore",
    re.compile(r"Using `torch.compile\(module\)` when there are global hooks"),
    Warning,
    None,
    0,
)


@contextmanager
def first_forward_hook(hook: Callable[..., Any]) -> Iterator[None]:
    """Run ``hook`` after each module's ``forward``, before all other hooks.

    The public way gives it a new key each time, for which the compiler would compile again, and puts it last.
    """
    hooks: Any = nn.modules.module._global_forward_hooks
    filters: Any = warnings.filters
    try:
        hooks[-1] = hook
        hooks.move_to_end(-1, last=False)
        filters.insert(0, _NO_HOOK_WARNING)  # `filterwarnings` would make each "once" warning show again
        yield
    finally:
        hooks.pop(-1, None)
        with suppress(ValueError):
            filters.remove(_NO_HOOK_WARNING)


def running_statistics(module: nn.Module) -> dict[str, Tensor]:
    """The buffers of batch and instance norm layers, by name."""
    layers = (
        (name, layer) for name, layer in module.named_modules() if isinstance(layer, nn.modules.batchnorm._NormBase)
    )
    return {name: buffer for prefix, layer in layers for name, buffer in layer.named_buffers(prefix)}


def replace_samplers(loader: Any, **samplers: object) -> None:
    """Change the samplers of a copied ``DataLoader``, which forbids assignment and may share its workers."""
    vars(loader).update(samplers, _iterator=None)


def restart_held_iterators(loader: DataLoader) -> None:
    """A subclass may start an iterator in its constructor, which reads from the samplers of that time."""
    for name, value in list(vars(loader).items()):
        if name != "_iterator" and isinstance(value, torch.utils.data.dataloader._BaseDataLoaderIter):
            vars(loader)[name] = DataLoader.__iter__(loader)


# For each fused attention kernel, the functions that read and write its flag. The last has no public ones.
FUSED_ATTENTION = [
    (getattr(torch._C, f"_get_{name}_sdp_enabled"), getattr(torch._C, f"_set_sdp_use_{name}"))
    for name in ("flash", "mem_efficient", "cudnn", "overrideable")
    if hasattr(torch._C, f"_set_sdp_use_{name}")
]


# --- Process groups ---


def default_store() -> Any:
    """The store of the default group. A second one would need a port that every rank can reach."""
    return dist.distributed_c10d._get_default_store()


def group_timeout(device: torch.device) -> float:
    """The default group's current timeout in seconds, which a program may change at any time."""
    group: Any = dist.group.WORLD
    kinds = group._device_types
    backend = group._get_backend(device if torch.device(device.type) in kinds else kinds[0])
    # Gloo and NCCL have options. For other backends, torch has given the store the first timeout.
    return getattr(getattr(backend, "options", None), "_timeout", default_store().timeout).total_seconds()


# The methods of a process group that take one tensor from each rank. Each torch has one of the last two.
GATHER_METHODS = ("allgather", "gather", "all_gather_single", "_allgather_base")


# For each gather of objects, the name of the list that it fills.
_OBJECT_LISTS = {"all_gather_object": "object_list", "gather_object": "object_gather_list"}


@contextmanager
def after_object_gathers(rewrite: Callable[[list[Any]], list[Any]]) -> Iterator[None]:
    """Let ``rewrite`` replace the objects that ``all_gather_object`` and ``gather_object`` have received.

    Programs import those two by name, so the patch is on the function with which both unpickle each rank's part.
    """
    c10d: Any = dist.distributed_c10d
    stock = c10d._tensor_to_object

    def unpickle(*args: Any, **kwargs: Any) -> Any:
        received = stock(*args, **kwargs)
        caller = sys._getframe(1)
        if (name := _OBJECT_LISTS.get(caller.f_code.co_name)) is None:
            return received
        variables = caller.f_locals
        last = len(variables["output_tensors"]) - 1
        if variables["i"] < last:
            return received
        *variables[name][:last], received = rewrite([*variables[name][:last], received])
        return received

    c10d._tensor_to_object = unpickle
    try:
        yield
    finally:
        c10d._tensor_to_object = stock


def may_wait_for_peers(thread: int, in_training: bool) -> bool:
    """Whether a thread's innermost frame is one from which torch enters a collective."""
    # Python 3.11 can deadlock if the collector runs inside this call.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        frame = sys._current_frames().get(thread)
    finally:
        if was_collecting:
            gc.enable()
    modules = ("torch.distributed", "torch.nn.parallel", *(["torch.autograd"] if in_training else []))
    return frame is not None and frame.f_globals.get("__name__", "").startswith(modules)


# --- Autograd ---

# The class names of the nodes whose higher derivatives are wrong or missing. `ops/_written_out.py` links to the causes.
# For each batch norm, the name under which it keeps its epsilon.
BATCH_NORM_NODES = {
    "NativeBatchNormBackward0": "eps",
    "CudnnBatchNormBackward0": "epsilon",
    "MiopenBatchNormBackward0": "epsilon",
}
LAYER_NORM_NODE = "NativeLayerNormBackward0"
LAYER_NORM_BACKWARD_NODE = "NativeLayerNormBackwardBackward0"
CPU_ATTENTION_NODE = "ScaledDotProductFlashAttentionForCpuBackward0"
CDIST_NODE = "CdistBackward0"
PDIST_NODE = "PdistBackward0"
LOGADDEXP_NODE = "LogaddexpBackward0"
COMPILED_NODE = "CompiledFunctionBackward"


def saved(node: Any, *names: str) -> list[Any]:
    """What an autograd node kept for its backward pass."""
    return [getattr(node, f"_saved_{name}") for name in names]


class BackwardPass(NamedTuple):
    """A call of ``backward`` or of ``autograd.grad``. Outputs and inputs are tensors or gradient edges."""

    outputs: tuple
    # Empty if a ``backward`` goes to all leaves.
    inputs: tuple
    create_graph: bool
    fills_grad: bool


@contextmanager
def around_backward(wrapper: Callable[[Callable[[], Any], BackwardPass], Any]) -> Iterator[None]:
    """Call ``wrapper(run, backward_pass)`` in place of each backward pass, in all threads.

    Programs import ``grad`` and ``backward`` by name, so the patch is on the one function that both end in.
    """
    stock = torch.autograd._engine_run_backward
    torch.autograd._engine_run_backward = _wrapped_backward(stock, wrapper)
    try:
        yield
    finally:
        torch.autograd._engine_run_backward = stock


@cache
def _wrapped_backward(stock: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def run(
        outputs: tuple, gradients: tuple, retain: bool, create: bool, inputs: tuple, *args: Any, **kwargs: Any
    ) -> Any:
        backward_pass = BackwardPass(outputs, inputs, create, kwargs.get("accumulate_grad", False))
        return wrapper(partial(stock, outputs, gradients, retain, create, inputs, *args, **kwargs), backward_pass)

    return run


LeafNode = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
# Each thread numbers its nodes in the order in which it records them. The node of a leaf has the highest number.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")


def caller_past_disable() -> FrameType:
    """The frame that has called the function that asks, which ``torch.compiler.disable`` has wrapped."""
    frame = sys._getframe(2)
    return frame.f_back if frame.f_back and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" else frame


def never_compiled_alone(function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler may trace ``function`` as part of its caller, but leaves a call from eager code alone.

    ``torch.compiler.disable`` would break the caller's graph, and add microseconds to each call.
    """
    eval_frame.skip_code(function.__code__)
    return function


def is_compiled(frame: FrameType) -> bool:
    """Whether the frame runs bytecode that the compiler has rewritten."""
    return frame.f_code in orig_code_map


# Where a grad mode that decorates a function is entered.
DECORATOR_MODULE = "torch.utils._contextlib"


def is_in_custom_forward() -> bool:
    """A custom function's ``forward`` may turn grad mode on again, but forward-mode autograd stays off."""
    return not torch._C._is_fwd_grad_enabled()


def is_batched(tensor: Tensor | None) -> bool:
    """Whether it stands for many tensors, as under ``vmap`` or ``is_grads_batched=True``."""
    return tensor is not None and not torch._C._has_storage(tensor)


def is_in_backward() -> bool:
    """Whether a backward pass has called us, as from a hook or to recompute a checkpoint."""
    return torch._C._current_graph_task_id() != -1


def running_node() -> Any:
    """The node whose hook asks."""
    return torch._C._current_autograd_node()


def is_still_to_run(node: Any) -> bool:
    """Whether the backward pass that is running now includes ``node``."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its way of saying that `autograd.grad` asks for this leaf
        return True


def hooks_of(tensor: Tensor) -> dict[int, Any]:
    """The tensor's own, mutable table of what ``register_hook`` was given."""
    return tensor._backward_hooks or {}


def after_backward(callback: Callable[[], None]) -> None:
    """Run ``callback`` when the running backward pass ends. DDP finishes its own work in the same way."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that a view was taken from, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


# --- Modes and subclasses ---


def swap_function_mode(kind: type, mode: TorchFunctionMode | None) -> Any:
    """Put ``mode`` in place of the active one of its ``kind``, and return that one.

    It goes beneath the user's modes, which may be entered in one hook and left in another. Torch's default device
    insists on the very bottom.
    """
    if mode is None and not torch._C._len_torch_function_stack():
        return None
    stack: list[Any] = []
    previous = None
    for _ in range(torch._C._len_torch_function_stack()):
        if isinstance(active := torch._C._pop_torch_function_stack(), kind):
            previous = active
        else:
            stack.insert(0, active)
    if mode is not None:
        has_default_device = bool(stack) and isinstance(stack[0], DeviceContext)
        stack.insert(1 if has_default_device else 0, mode)
    for active in stack:
        torch._C._push_on_torch_function_stack(active)
    return previous


class ThreadState(NamedTuple):
    """What the operators change in torch while they run, and what an interrupt can leave changed."""

    function_modes: int
    dispatch_modes: int
    grad_mode: bool
    allows_saved_tensor_hooks: bool
    stance: Any

    @classmethod
    def now(cls) -> "ThreadState":
        hooks = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
        modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        return cls(*modes, torch.is_grad_enabled(), hooks, getattr(eval_frame, "_stance", None))

    def restore(self) -> None:
        while torch._C._len_torch_function_stack() > self.function_modes:
            torch._C._pop_torch_function_stack()
        while torch._C._len_torch_dispatch_stack() > self.dispatch_modes:
            _python_dispatch._pop_mode()
        torch.set_grad_enabled(self.grad_mode)
        if self.allows_saved_tensor_hooks:
            torch._C._autograd._saved_tensors_hooks_enable()
        if self.stance is not None:
            eval_frame._stance = self.stance


def without_function_modes() -> Any:
    """For our own operations, which the user's modes and subclasses must not see."""
    return torch._C.DisableTorchFunction()


def without_dispatch_modes() -> Any:
    """For our own operations inside a recording, which must not be recorded."""
    return torch._C._DisableTorchDispatch()


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether a subclass decides what each operation does, as a masked tensor does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


_CPU = torch.device("cpu")


def is_autocast_on(device: torch.device = _CPU) -> bool:
    """May say yes because of another device. Torch's quick answer knows only of some, and is public from 2.4 on."""
    return torch._C._is_any_autocast_enabled() or (device is not _CPU and device.type not in ("cpu", "cuda"))


class PlainResultTensor(Tensor):
    """Base for a subclass that does not spread to the results of operations, as ``nn.Parameter`` does not."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class DataLessTensor(PlainResultTensor):
    """Base for a tensor that has a layout but no data."""

    def __new__(cls, shape: Any, strides: Any, offset: int, dtype: torch.dtype, device: torch.device) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)


# Code that reads a tensor's memory past the dispatcher, as DLPack does, would crash on a null pointer (from torch 2.4).
_forbid_data_access = getattr(torch._C, "_set_throw_on_mutable_data_ptr", lambda tensor: None)


def data_less_plain_tensor(
    kind: type[DataLessTensor], shape: Any, strides: Any, offset: int, dtype: Any, device: Any, requires_grad: bool
) -> Tensor:
    """Its ``type`` is ``Tensor``, on which programs branch. It can be used only under a dispatch mode."""
    tensor: Tensor = Tensor._make_wrapper_subclass(
        kind, shape, strides, offset, None, dtype, torch.strided, device, False, requires_grad
    )
    tensor.__class__ = Tensor
    _forbid_data_access(tensor)
    return tensor


def has_no_data(tensor: Tensor) -> bool:
    """Whether it comes from ``data_less_plain_tensor``, which its type does not show."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def has_foreign_function_mode() -> bool:
    """Whether a mode of the user's may change what torch's functions do, and differently in each call."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return any(not type(mode).__module__.startswith(("torch.", "lightning_inputgrad.")) for mode in modes)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Sees each ATen operation of this thread. Torch's entry sets process-wide flags, which threads would mix up."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return not hasattr(torch.compiler, "set_stance")  # with that, the compiler is off already

    def __enter__(self) -> Self:
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _python_dispatch._pop_mode()


class OperationInfo(NamedTuple):
    """What the schema of an ATen operation says about it."""

    name: str
    is_view: bool
    is_pointwise: bool
    is_random: bool
    # The positions and names of the arguments that it writes to.
    written: tuple[tuple[int, str], ...]
    # The operation that returns what this one writes to its first argument.
    functional: Any


@cache
def describe(func: Any) -> OperationInfo:
    name = func.overloadpacket.__name__ if func.namespace == "aten" else str(func)
    arguments = enumerate(func._schema.arguments)
    written = tuple(
        (position, argument.name)
        for position, argument in arguments
        if argument.alias_info and argument.alias_info.is_write
    )
    functional = func
    if name.endswith("_") and not name.endswith("__"):
        name = name[:-1]
        functional = getattr(getattr(torch.ops.aten, name, None), func._overloadname, None)
    is_pointwise = functional is not None and torch.Tag.pointwise in functional.tags
    return OperationInfo(
        name, func.is_view, is_pointwise, torch.Tag.nondeterministic_seeded in func.tags, written, functional
    )


# The identity of a storage. Its address would not do, since that is null for all tensors without data.
key_of: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")


def rounds_products(device: torch.device) -> bool:
    """Whether the user allows matrix products in float32 to round their factors, as to TF32."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    # From torch 2.9 on, the older question raises if the user has made the newer setting.
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    return torch.get_float32_matmul_precision() != "highest" if precision is None else precision in ("tf32", "bf16")


def is_in_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_transformed() -> bool:
    """Whether ``torch.func``, forward-mode autograd or a tracer is at work."""
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return is_dual or is_in_torch_func() or torch._C._get_tracing_state() is not None
