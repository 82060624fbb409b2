"""Walks autograd graphs, wraps backward passes, and adds nodes that visit parameters or refuse a derivative."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._upstream.torch_private import BackwardPass
from lightning_inputgrad._utils.patching import SharedSetting

BackwardWrapper = Callable[[Callable[[], Any], BackwardPass], Any]
_backward_wrappers: list[BackwardWrapper] = []
_NO_CHANGE = nullcontext()
_RELATED = "lightning_inputgrad.related_nodes"


def is_recording() -> bool:
    """Whether operations now add to a graph. ``enable_grad`` inside inference mode does not bring that back."""
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def recording_graphs() -> AbstractContextManager:
    """Operations inside the block add to a graph, also in inference mode."""
    if is_recording() and not torch_private.is_in_custom_forward():
        return _NO_CHANGE
    return torch.inference_mode(False)  # which also turns grad mode on


def without_autocast(device: torch.device) -> AbstractContextManager:
    """Autocast is meant for the user's forward pass. In a backward pass it would round what was exact there."""
    is_on = torch_private.is_autocast_on(device)
    return torch.autocast(device.type, enabled=False) if is_on and device.type != "meta" else _NO_CHANGE


def has_saved_tensor_hooks() -> bool:
    """Whether activation checkpointing or its like decides what autograd saves."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def can_correct_by_hooks(input: Tensor) -> bool:
    """Whether a hook on an operation's node could compute its gradients anew, from what that saves of ``input``."""
    is_exact = input.dtype in (torch.float32, torch.float64) and not torch_private.is_autocast_on(input.device)
    is_plain = type(input) in (Tensor, nn.Parameter)
    # Under activation checkpointing, a hook could not read the saved tensors once more.
    return is_exact and is_plain and not torch_private.is_transformed() and not has_saved_tensor_hooks()


class wrapping_backward:
    """Inside the block, each backward pass of each thread goes through ``wrapper(run, backward_pass)``, once."""

    def __init__(self, wrapper: BackwardWrapper) -> None:
        self._wrapper = wrapper

    def __enter__(self) -> None:
        _WRAPPED_BACKWARD.__enter__()
        _backward_wrappers.append(self._wrapper)

    def __exit__(self, *_: object) -> None:
        _backward_wrappers.remove(self._wrapper)
        _WRAPPED_BACKWARD.__exit__()


def _run_wrapped(run: Callable[[], Any], backward_pass: BackwardPass) -> Any:
    for wrapper in dict.fromkeys(_backward_wrappers):
        run = partial(wrapper, run, backward_pass)
    return run()


_WRAPPED_BACKWARD = SharedSetting(partial(torch_private.around_backward, _run_wrapped))


def nodes_behind(*tensors: Tensor) -> Iterator[Any]:
    """Each node that a backward pass from ``tensors`` could reach."""
    return walk_graph([tensor.grad_fn for tensor in tensors])


def walk_graph(roots: Iterable[Any], stops_at: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Each node at or behind ``roots``, once. The walk yields a node at which it ``stops_at``, but not its children."""
    found = [node for node in dict.fromkeys(roots) if node is not None]
    seen = {None, *found}
    for node in found:  # grows as we go
        yield node
        if stops_at is not None and stops_at(node):
            continue
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                found.append(child)


def nodes_leading_to(inputs: Iterable[Tensor], nodes: Iterable[Any]) -> set[Any]:
    """Those of a graph's ``nodes`` that a derivative by ``inputs`` runs."""
    parents = defaultdict(list)
    for node in nodes:
        for child, _ in node.next_functions:
            parents[child].append(node)
    found = set()
    pending = [get_gradient_edge(input).node for input in inputs]
    while pending:
        new = parents.pop(pending.pop(), [])
        found.update(new)
        pending += new
    return found


def leaves_behind(*tensors: Tensor) -> Iterator[Tensor]:
    """Each tensor whose ``.grad`` a backward pass from ``tensors`` could fill."""
    yield from (tensor for tensor in tensors if tensor.is_leaf and tensor.requires_grad)
    yield from (node.variable for node in nodes_behind(*tensors) if type(node) is torch_private.LeafNode)


def spare_hooks_behind(nodes: Iterable[Any]) -> None:
    """Keep ``None`` from the hooks of the leaves at or behind ``nodes``, for the backward pass that is running now.

    Our nodes visit parameters that get no gradient, for DDP's sake. Without us their hooks would not run at all.
    """
    for node in walk_graph(nodes):
        hooks = torch_private.hooks_of(node.variable) if type(node) is torch_private.LeafNode else {}
        for key, hook in list(hooks.items()):
            if not isinstance(hook, _SkippingNone):
                hooks[key] = _SkippingNone(hook)
                torch_private.after_backward(partial(_restore_hook, hooks, key, hook))


class _SkippingNone(NamedTuple):
    hook: Callable[[Tensor], Any]

    def __call__(self, gradient: Tensor | None) -> Any:
        return None if gradient is None else self.hook(gradient)


def _restore_hook(hooks: dict, key: int, hook: Callable) -> None:
    if key in hooks:  # it may have removed itself
        hooks[key] = hook


class _AttachParameters(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return _copies(tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        leaves = ctx.next_functions[len(gradients) :]
        spare_hooks_behind(node for node, _ in leaves)
        return None, *gradients, *[None] * len(leaves)


def _copies(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple([tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors])


def attach_unused_parameters(
    derivatives: Sequence[Tensor], leaves: Iterable[Tensor], related: Sequence[Any] = ()
) -> tuple[Tensor, ...]:
    """Copies of the ``derivatives`` that are linked to the ``leaves`` of a value, but send them no gradient.

    DDP then hears from the parameters that only the value uses, such as the last bias. The nodes in between are left
    out, since a visit would free them. ``related`` keeps them for ``is_related``.
    """
    has_ranks = dist.is_available() and dist.is_initialized()
    if has_ranks or not all(derivative.requires_grad for derivative in derivatives):
        results = _AttachParameters.apply(len(derivatives), *derivatives, *leaves)
    else:
        results = _copies(derivatives)
    for result in results:
        if result.grad_fn is not None:
            _metadata(result.grad_fn)[_RELATED] = related
    return results


def is_related(node: Any, nodes: Iterable[Any]) -> bool:
    """Whether ``node`` is among ``nodes``, or lay behind a value whose derivative one of them has attached."""
    return any(other is node or is_related(node, _metadata(other).get(_RELATED, ())) for other in nodes)


def _metadata(node: Any) -> dict:
    # In older torch, a custom function's context does not keep its node alive, and `metadata` raises once that is gone.
    return vars(node) if isinstance(node, BackwardCFunction) else node.metadata


def visit(*leaves: Tensor) -> None:
    """Run a backward pass that reaches ``leaves`` with no gradient, so that DDP hears from them."""
    start = torch.zeros((), device=leaves[0].device)
    with torch.enable_grad():
        _Visit.apply(start, *leaves).backward(start)


class _Visit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: Tensor, *leaves: Tensor) -> Tensor:
        return start.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        spare_hooks_behind([ctx])
        return (None,) * len(ctx.needs_input_grad)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        ctx.refusal = message
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> NoReturn:
        raise RuntimeError(ctx.refusal)


def refusing_derivative(message: str, gradient: Tensor | None, *sources: Tensor | None) -> Tensor | None:
    """Make a derivative of ``gradient`` with respect to ``sources`` raise, if the backward pass is being recorded.

    Torch's ``once_differentiable`` has no link to the sources, so ``autograd.grad`` prunes it and raises nothing.
    """
    if gradient is None or not torch.is_grad_enabled():
        return gradient
    # An earlier refusal knows the cause better.
    message = getattr(gradient.grad_fn, "refusal", message)
    return _Refusal.apply(message, gradient, *sources)


def no_second_derivative(node_name: str) -> str:
    return (
        f"There is no second derivative through {node_name}, which records no graph. Run that part without "
        "`torch.compile`, or write its backward in torch operations and without `once_differentiable`."
    )
