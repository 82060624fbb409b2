"""``input_grad_mode``: evaluation with input derivatives in plain PyTorch and Fabric."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._evaluation.freezing import Freeze, parse_patterns
from lightning_inputgrad._evaluation.graph_tracker import GraphTracker
from lightning_inputgrad._evaluation.hook_view import exporting_with_users_flags, using_view
from lightning_inputgrad._evaluation.kernels import enter_differentiable_kernels
from lightning_inputgrad._evaluation.notes import explain
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import map_tensors
from lightning_inputgrad._utils.patching import patched
from lightning_inputgrad._utils.signals import close_whole, uninterrupted

# By name, because these classes belong to optional packages or to some versions only.
_SHARDED = {
    "DeepSpeedEngine",
    "DeepSpeedStrategy",
    "FSDPModule",
    "FSDPStrategy",
    "FullyShardedDataParallel",
    "ModelParallelStrategy",
    "XLAFSDPStrategy",
}


@contextmanager
def input_grad_mode(model: nn.Module, keep_trainable: str | Iterable[str] = ()) -> Iterator[nn.Module]:
    """Put a model in eval mode with frozen parameters and grad mode on, and undo all of it afterwards.

    No collective runs, so one rank can evaluate alone. An optimizer that is built or zeroed inside the block thaws its
    parameters.

    Args:
        model: A module, a ``DistributedDataParallel`` wrapper, or the result of ``fabric.setup``.
        keep_trainable: Glob patterns of parameter names to leave unfrozen.

    Yields:
        The module to call. It bypasses DDP and keeps Fabric's precision.

    Examples:
        >>> net, x = torch.nn.Linear(2, 1), torch.ones(1, 2, requires_grad=True)
        >>> with torch.no_grad(), input_grad_mode(net) as model:
        ...     model(x).sum().backward()
        >>> torch.equal(x.grad, net.weight), net.weight.grad
        (True, None)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a `torch.nn.Module`, but got {type(model).__name__}. Pass the model itself.")
    for kind in {type(child) for child in model.modules()}:
        refuse_sharded(kind)
    stack = ExitStack()
    try:
        with uninterrupted():
            module = _enter_mode(stack, model, parse_patterns(keep_trainable))
        yield module
    except (RuntimeError, ValueError) as error:
        explain(error, enable_grad=True, has_block=False, has_read_flag=False)
        raise
    finally:
        close_whole(stack)


def _enter_mode(stack: ExitStack, model: nn.Module, patterns: tuple[str, ...]) -> nn.Module:
    # These two come first, so that they are not taken for blocks of the program.
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    stack.enter_context(using_view(None))
    stack.callback(remember_modes(model.modules()))
    slots = torch_private.child_slots(model)
    module, wrapper = _without_ddp(slots.get(torch_private.FABRIC_CHILD, model))
    enter_input_gradients(stack, module, list(module.modules()), patterns, wrapper)
    model.eval()
    if wrapper is not None and wrapper.device_ids:
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        stack.enter_context(patched(module, "forward", partial(_on_device, device)))
    if torch_private.FABRIC_CHILD in slots:
        stack.callback(slots.update, dict(slots))
        slots[torch_private.FABRIC_CHILD] = module
        module = model
    if hasattr(type(model), torch_private.FABRIC_BACKWARD_GUARD):
        # Under mixed precision it refuses every backward pass but `fabric.backward`, and so `autograd.grad`.
        stack.enter_context(patched(model, torch_private.FABRIC_BACKWARD_GUARD, lambda _, output: output))
    return module


def enter_input_gradients(
    stack: ExitStack,
    module: nn.Module,
    submodules: list[nn.Module],
    patterns: tuple[str, ...],
    wrapper: DistributedDataParallel | None,
    checks_ambiguity: bool = False,
) -> GraphTracker:
    """Freeze ``module`` and make it differentiable until ``stack`` is closed. The callback does the same."""
    freeze = stack.enter_context(Freeze(module, patterns, wrapper))
    is_on_cpu = all(original.parameter.is_cpu for original in freeze.originals.values())
    enter_differentiable_kernels(stack, submodules, is_on_cpu)
    stack.enter_context(exporting_with_users_flags(freeze))
    return stack.enter_context(GraphTracker(freeze, submodules, checks_ambiguity))


def remember_modes(modules: Iterable[nn.Module]) -> Callable[[], None]:
    """Return a function that puts each module back in the train or eval mode that it has now."""
    modes = [(child, child.training) for child in modules]

    def restore() -> None:
        # Through `train`, in which some modules do work, such as unmerging adapters. Parents come first.
        for child, training in modes:
            if child.training != training:
                child.train(training)

    return restore


def is_sharded(kind: type) -> bool:
    return any(base.__name__ in _SHARDED for base in kind.__mro__)


def refuse_sharded(kind: type) -> None:
    if names := [base.__name__ for base in kind.__mro__ if base.__name__ in _SHARDED]:
        raise ValueError(
            f"lightning_inputgrad does not support {names[0]}: sharded parameters need every rank in each forward "
            "pass and cannot be frozen one by one. Use `strategy='ddp'` or one device."
        )


def _without_ddp(model: nn.Module) -> tuple[nn.Module, DistributedDataParallel | None]:
    uncompiled = torch_private.child_slots(model).get(torch_private.COMPILED_CHILD, model)
    if isinstance(uncompiled, DistributedDataParallel):
        return uncompiled.module, uncompiled
    return model, None


def _on_device(device: torch.device, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # The DDP wrapper that we bypass would have moved them.
    args, kwargs = map_tensors((args, kwargs), lambda tensor: tensor.to(device))
    return forward(*args, **kwargs)
