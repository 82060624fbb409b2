"""Keeps an evaluation off the kernels of torch that have no derivative, or no second one.

Eval mode and frozen weights make torch choose other kernels than in training, so a model that trains could fail here.
Fused attention has no second derivative: https://github.com/pytorch/pytorch/issues/116350.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._upstream.torch_private import BackwardPass
from lightning_inputgrad._utils.graph import no_second_derivative, nodes_behind, refusing_derivative, wrapping_backward
from lightning_inputgrad._utils.patching import switched
from lightning_inputgrad._utils.recurrent import WITHOUT_CUDNN, RnnsWithoutCudnn

_cuda = torch.backends.cuda
_FAST_PATH = torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled
_MATH = _cuda.math_sdp_enabled, _cuda.enable_math_sdp
_FLASH = _cuda.flash_sdp_enabled, _cuda.enable_flash_sdp
_MEMORY_EFFICIENT = _cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp


def enter_differentiable_kernels(stack: ExitStack, modules: Iterable[nn.Module], is_on_cpu: bool) -> None:
    """Keep derivatives that worked in training working in eval mode with frozen weights."""
    # Frozen transformer layers would take a path for inference, which has no backward pass.
    stack.enter_context(switched((_FAST_PATH, False), (_MATH, True)))
    # If only the mask requires grad, the backward pass of this kernel reads a buffer that was never written.
    stack.enter_context(switched((_MEMORY_EFFICIENT, False)))
    if is_on_cpu:  # in training, dropout has kept attention off this kernel
        stack.enter_context(switched((_FLASH, False)))
    rnns = [child for child in modules if isinstance(child, nn.RNNBase) or _is_scripted_rnn(child)]
    if not all(isinstance(rnn, nn.RNNBase) for rnn in rnns):  # a scripted one, whose calls no mode sees
        stack.enter_context(WITHOUT_CUDNN)
    elif rnns and torch.cuda.is_available():
        previous = torch_private.swap_function_mode(RnnsWithoutCudnn, RnnsWithoutCudnn())
        stack.callback(torch_private.swap_function_mode, RnnsWithoutCudnn, previous)
    stack.enter_context(wrapping_backward(_refusing_compiled))


def _is_scripted_rnn(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.jit") and hasattr(module, "weight_ih_l0")


def _refusing_compiled(run: Callable[[], Any], backward_pass: BackwardPass) -> Any:
    """Torch refuses a second derivative through compiled code only if a weight in it requires grad.

    Without that refusal the result is silently wrong: https://github.com/pytorch/pytorch/issues/91469.
    """
    if not backward_pass.create_graph:
        return run()
    tensors = [output for output in backward_pass.outputs if isinstance(output, Tensor)]
    compiled = [node for node in nodes_behind(*tensors) if type(node).__name__ == torch_private.COMPILED_NODE]
    if not compiled:
        return run()

    def refuse(gradients: tuple, _: tuple) -> tuple:
        message = no_second_derivative(torch_private.COMPILED_NODE)
        return tuple(refusing_derivative(message, gradient, *tensors) for gradient in gradients)

    with ExitStack() as hooks:
        for node in compiled:
            hooks.enter_context(node.register_hook(refuse))
        return run()
