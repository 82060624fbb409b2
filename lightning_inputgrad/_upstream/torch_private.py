"""Private parts of torch, and of the wrappers that torch and Fabric put around a module."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib.util import find_spec
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch._decomp
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo import eval_frame
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode, has_torch_function
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext
from typing_extensions import Self

# --- Modules ---

COMPILED_CHILD = "_orig_mod"
FABRIC_CHILD = "_forward_module"
FABRIC_BACKWARD_GUARD = "_register_backward_hook"  # from Lightning 2.3 on


def child_slots(module: nn.Module) -> dict[str, Any]:
    """The direct children by name. Writing here avoids Fabric's redirection of ``setattr``."""
    return module._modules if isinstance(module._modules, dict) else {}  # a scripted module has its own kind


def running_statistics(module: nn.Module) -> dict[str, Tensor]:
    """The buffers of batch and instance norm layers, by name."""
    layers = (
        (name, layer) for name, layer in module.named_modules() if isinstance(layer, nn.modules.batchnorm._NormBase)
    )
    return {name: buffer for prefix, layer in layers for name, buffer in layer.named_buffers(prefix)}


def replace_samplers(loader: Any, **samplers: object) -> None:
    """Change the samplers of a copied ``DataLoader``, which forbids assignment and may share its workers."""
    vars(loader).update(samplers, _iterator=None)


# --- Process groups ---

_BROADCAST_BUCKET_BYTES = 250 * 2**20


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def broadcast_coalesced(tensors: list[Tensor], group: Any) -> None:
    """Overwrite ``tensors`` with those of the group's first rank, in one collective for each dtype."""
    dist._broadcast_coalesced(group, tensors, _BROADCAST_BUCKET_BYTES, 0)


def may_wait_for_peers(frame: FrameType, in_training: bool) -> bool:
    """Whether a thread's innermost frame is one from which torch enters a collective."""
    modules = ("torch.distributed", "torch.nn.parallel", *(["torch.autograd"] if in_training else []))
    return frame.f_globals.get("__name__", "").startswith(modules)


# --- Autograd ---

# Class names of nodes. For each batch norm, the name under which it keeps its epsilon.
BATCH_NORM_NODES = {
    "NativeBatchNormBackward0": "eps",
    "CudnnBatchNormBackward0": "epsilon",
    "MiopenBatchNormBackward0": "epsilon",
}
LAYER_NORM_NODE = "NativeLayerNormBackward0"
CPU_ATTENTION_NODE = "ScaledDotProductFlashAttentionForCpuBackward0"
COMPILED_NODE = "CompiledFunctionBackward"


def saved(node: Any, *names: str) -> list[Any]:
    """What an autograd node kept for its backward pass."""
    return [getattr(node, f"_saved_{name}") for name in names]


def pull_back(y: Tensor, x: Tensor, seed: Tensor, create_graph: bool) -> Tensor | None:
    """``torch.autograd.grad`` that keeps the graph and allows an unused ``x``, without its slow argument checks."""
    if has_torch_function((y, x)):
        return torch.autograd.grad(y, x, seed, retain_graph=True, create_graph=create_graph, allow_unused=True)[0]
    return torch.autograd._engine_run_backward((y,), (seed,), True, create_graph, (x,), True, accumulate_grad=False)[0]


def has_compiled_backward() -> bool:
    """Whether ``torch.compile`` has made a backward pass in this process."""
    kinds: list[Any] = BackwardCFunction.__subclasses__()
    return _has_compiled_kind(len(kinds), kinds[-1])


@lru_cache(1)
def _has_compiled_kind(count: int, newest: type) -> bool:
    """There are hundreds of kinds, so they are searched again only when the arguments show a change."""
    return any(kind.__name__ == COMPILED_NODE for kind in BackwardCFunction.__subclasses__())


@contextmanager
def around_compiled_backward(context: Callable[[tuple], Any]) -> Iterator[None]:
    """Enter ``context(outputs)`` for each backward pass with ``create_graph=True`` that may meet compiled code."""
    stock = torch.autograd._engine_run_backward

    @torch.compiler.disable
    def run(outputs: tuple, gradients: tuple, retain_graph: bool, create_graph: bool, *args: Any, **kwargs: Any) -> Any:
        if not create_graph or not has_compiled_backward():
            return stock(outputs, gradients, retain_graph, create_graph, *args, **kwargs)
        with context(outputs):
            return stock(outputs, gradients, retain_graph, create_graph, *args, **kwargs)

    torch.autograd._engine_run_backward = run
    try:
        yield
    finally:
        torch.autograd._engine_run_backward = stock


def recording() -> Any:
    """``torch.inference_mode(False)``, which turns grad mode on too, without its layer of Python."""
    return torch._C._InferenceMode(False)


def is_any_autocast_on() -> bool:
    return torch._C._is_any_autocast_enabled()


def is_in_custom_forward() -> bool:
    """A custom function's ``forward`` may turn grad mode on again, but forward-mode autograd stays off."""
    return not torch._C._is_fwd_grad_enabled()


def is_batched(tensor: Tensor | None) -> bool:
    """Whether it stands for many tensors, as under ``vmap`` or ``is_grads_batched=True``."""
    return tensor is not None and "Batched" in str(torch._C._dispatch_keys(tensor))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_still_to_run(node: Any) -> bool:
    """Whether the backward pass that is running now includes ``node``."""
    return torch._C._will_engine_execute_node(node)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that a view was taken from, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


# --- Modes and subclasses ---


def swap_function_mode(kind: type, mode: TorchFunctionMode | None) -> Any:
    """Put ``mode`` in place of the active one of its ``kind``, and return that one.

    It goes beneath the user's modes, which may be entered in one hook and left in another. Torch's default device
    insists on the very bottom.
    """
    stack: list[Any] = []
    previous = None
    for _ in range(torch._C._len_torch_function_stack()):
        if isinstance(active := torch._C._pop_torch_function_stack(), kind):
            previous = active
        else:
            stack.insert(0, active)
    if mode is not None:
        stack.insert(bool(stack) and isinstance(stack[0], DeviceContext), mode)
    for active in stack:
        torch._C._push_on_torch_function_stack(active)
    return previous


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


class DispatchOnlyTensor(Tensor):
    """Base for a tensor that has a layout but no data."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Any, strides: Any, offset: int, dtype: torch.dtype, device: torch.device) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)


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


class Operation(NamedTuple):
    name: str
    is_view: bool
    is_pointwise: bool
    is_random: bool
    # The positions and names of the arguments that it writes to.
    written: tuple[tuple[int, str], ...]
    # The operation that returns what this one writes to its first argument.
    functional: Any


@cache
def describe(func: Any) -> Operation:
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
    return Operation(
        name, func.is_view, is_pointwise, torch.Tag.nondeterministic_seeded in func.tags, written, functional
    )


def storage_key(tensor: Tensor) -> int:
    """The same for all tensors that share memory, for as long as one of them lives."""
    return tensor.untyped_storage()._cdata


def decompositions(*names: str) -> dict[str, Callable[..., Any]]:
    return {name: torch._decomp.decomposition_table[getattr(torch.ops.aten, name).default] for name in names}


def is_transformed() -> bool:
    """Whether ``torch.func``, forward-mode autograd or a tracer is at work."""
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return is_dual or torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state() is not None


# Each of torch's attention kernels: how to read its switch, how to set it, and whether it has a second derivative.
_ATTENTION_SWITCHES = [
    (getattr(torch._C, f"_get_{name}_sdp_enabled"), getattr(torch._C, f"_set_sdp_use_{name}"), name == "math")
    for name in ("cudnn", "flash", "math", "mem_efficient", "overrideable")
    if hasattr(torch._C, f"_set_sdp_use_{name}")
]
# Torch can suspend its compiler from 2.6 on.
_EAGER = eval_frame.DynamoStance("force_eager") if hasattr(torch.compiler, "set_stance") else None


class TwiceDifferentiableCode:
    """``set_stance("force_eager")`` and ``sdpa_kernel(MATH)``, which would add a tenth to a call on few rows."""

    def __enter__(self) -> None:
        self.changed = [(write, wanted) for read, write, wanted in _ATTENTION_SWITCHES if read() != wanted]
        for write, wanted in self.changed:
            write(wanted)
        self.stance, eval_frame._stance = getattr(eval_frame, "_stance", None), _EAGER  # type: ignore[assignment]

    def __exit__(self, *_: object) -> None:
        eval_frame._stance = self.stance  # type: ignore[assignment]
        for write, wanted in self.changed:
            write(not wanted)


# --- The compiler ---


@cache
def missing_compiler(device: torch.device) -> str | None:
    if device.type != "cpu":
        return None if device.type == "mps" or find_spec("triton") else "Triton"
    from torch._inductor import config

    names = [name for name in ([config.cpp.cxx] if isinstance(config.cpp.cxx, str) else config.cpp.cxx) if name]
    return None if any(map(shutil.which, names)) else f"C++ compiler (tried {', '.join(names)}; CXX names another)"


def compile_for_any_length(
    function: Callable, count: int, dtype: torch.dtype, device: torch.device
) -> Callable[[list[Any]], object]:
    """Compile a function of ``count`` vectors of one length, which may write to them.

    The result takes a list of that length and the vectors, and checks nothing. It is Inductor's own: the layers that
    ``torch.compile`` puts around it would take longer than a kernel does on a small chunk.
    """
    from torch._inductor import compile_fx, config, decomposition, virtualized
    from torch.fx.experimental.proxy_tensor import make_fx

    options: dict[str, Any] = {"cpp.dynamic_threads": True, "size_asserts": False}
    # Inlining shared terms takes exponential time. As buffers, they are fused back into one loop.
    options |= {"realize_opcount_threshold": 5, "max_fusion_size": 4096, "cpp.max_horizontal_fusion_size": 4096}
    # Multiply-adds, which are quicker and round less.
    options["cpp.enable_floating_point_contract_flag"] = "fast"
    with torch.inference_mode(False), torch.no_grad(), config.patch(options):
        # Long enough for the compiler to plan for threads, and like no constant in the function.
        examples = [torch.empty(100_003, dtype=dtype, device=device) for _ in range(count)]
        traced = make_fx(function, tracing_mode="symbolic")(*examples)
        vectors = [node.meta["val"] for node in traced.graph.nodes if node.op == "placeholder"]
        mode, inputs = vectors[0].fake_mode, [vectors[0].shape[0], *vectors]
        functional = torch.func.functionalize(lambda length, *vectors: traced(*vectors))
        with torch._guards.tracing(torch._guards.TracingContext(mode)), virtualized.V.set_fake_mode(mode):
            with mode:
                graph = make_fx(functional, decomposition.select_decomp_table())(*inputs)
            compiled: Any = compile_fx.compile_fx_inner(graph, inputs, is_inference=True)
    return lambda arguments: compiled.current_callable(arguments)
