"""Steering eval mode away from kernels that cannot be differentiated, or not safely with frozen weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._upstream.torch_private import BackwardPass
from lightning_inputgrad._utils.graph import no_second_derivative, nodes_behind, refusing_derivative, wrapping_backward
from lightning_inputgrad._utils.patching import SharedSetting
from lightning_inputgrad._utils.recurrent import WITHOUT_CUDNN, RnnsWithoutCudnn


@contextmanager
def differentiable_kernels(module: nn.Module, parameters: Iterable[Tensor]) -> Iterator[None]:
    """Keep derivatives that worked in training working in eval mode with frozen weights."""
    with ExitStack() as stack:
        # Frozen transformer layers would take an inference-only path.
        _switch(stack, torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, False)
        if all(parameter.is_cpu for parameter in parameters):
            # On a CPU only dropout keeps attention off the fused kernel, which has no second derivative.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        else:
            # If only the mask requires grad, this kernel's backward reads a buffer that its forward did not write.
            cuda = torch.backends.cuda
            _switch(stack, cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp, False)
            _switch(stack, cuda.math_sdp_enabled, cuda.enable_math_sdp, True)
        rnns = [child for child in module.modules() if isinstance(child, nn.RNNBase) or _is_scripted_rnn(child)]
        if not all(isinstance(rnn, nn.RNNBase) for rnn in rnns):  # a scripted one, whose calls no mode sees
            stack.enter_context(WITHOUT_CUDNN)
        elif rnns and torch.cuda.is_available():
            previous = torch_private.swap_function_mode(RnnsWithoutCudnn, RnnsWithoutCudnn())
            stack.callback(torch_private.swap_function_mode, RnnsWithoutCudnn, previous)
        stack.enter_context(_GUARDED_COMPILED_CODE)
        yield


def _is_scripted_rnn(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.jit") and hasattr(module, "weight_ih_l0")


def _switch(stack: ExitStack, read: Callable[[], bool], write: Callable[[bool], object], value: bool) -> None:
    stack.callback(write, read())
    write(value)


def _refusing_compiled(run: Callable[[], Any], backward_pass: BackwardPass) -> Any:
    """Torch refuses a second derivative through compiled code only if a weight in it requires grad."""
    if not backward_pass.create_graph:
        return run()
    tensors = [output for output in backward_pass.outputs if isinstance(output, Tensor)]

    def refuse(gradients: tuple, _: tuple) -> tuple:
        message = no_second_derivative(torch_private.COMPILED_NODE)
        return tuple(refusing_derivative(message, gradient, *tensors) for gradient in gradients)

    with ExitStack() as hooks:
        for node in nodes_behind(*tensors):
            if type(node).__name__ == torch_private.COMPILED_NODE:
                hooks.enter_context(node.register_hook(refuse))
        return run()


_GUARDED_COMPILED_CODE = SharedSetting(partial(wrapping_backward, _refusing_compiled))
