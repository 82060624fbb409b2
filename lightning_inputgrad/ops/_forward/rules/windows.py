"""Rules for convolution, pooling and running sums."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward import steps
from lightning_inputgrad.ops._forward.program import Program, Value
from lightning_inputgrad.ops._forward.rules.lookups import take
from lightning_inputgrad.ops._forward.rules.operands import (
    inner_axis,
    reshaped,
)
from lightning_inputgrad.ops._forward.rules.registry import primitive, register
from lightning_inputgrad.ops._forward.steps import Flags, Gradients, Saved, Setting
from lightning_inputgrad.ops._protocol import Unsupported

_ATEN = torch.ops.aten


@dataclass
class Convolution(steps.Product):
    """With a constant kernel, and a constant bias if there is a third operand."""

    # From `stride` to `groups`, as ATen takes them.
    options: tuple

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        signal, kernel, *bias = operands
        result = _ATEN.convolution(signal.flatten(0, 1), kernel[0], None, *self.options).unflatten(0, signal.shape[:2])
        if bias:
            result[0].add_(bias[0].view(-1, *[1] * (result.ndim - 3)))
        return result

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        # A factor that was not kept is needed for its shape only.
        signal, kernel = (saved.kept[at] if at in saved.kept else gradient.new_zeros(saved.shapes[at]) for at in (0, 1))
        found = _ATEN.convolution_backward(
            gradient.flatten(0, 1), signal.flatten(0, 1), kernel[0], None, *self.options, [*wanted[:2], False]
        )
        of_factors = [found[at].reshape(saved.shapes[at]) if wanted[at] else None for at in (0, 1)]
        of_bias = [gradient[0].transpose(0, 1).flatten(1).sum(1)[None] if flag else None for flag in wanted[2:]]
        return *of_factors, *of_bias


def _shape_after(function: Callable[[Tensor], Tensor], value: Value) -> tuple[int, ...]:
    """For a function that leaves the first axis alone."""
    if value.axis != 0:
        raise Unsupported("its rows are not on the first axis")
    return (value.shape[0], *function(torch.empty(1, *value.shape[1:], dtype=value.dtype, device="meta")).shape[1:])


def _convolution(program: Program, signal: Any, kernel: Any, bias: Any, *options: Any) -> Value:
    if not isinstance(signal, Value) or isinstance(kernel, Value) or isinstance(bias, Value):
        raise Unsupported("its kernel depends on the input")
    shape = _shape_after(lambda like: _ATEN.convolution(like, like.new_empty(kernel.shape), None, *options), signal)
    weights = [program.constant(weight, weight.ndim, None) for weight in (kernel, bias) if weight is not None]
    return program.add(Convolution(options), [signal, *weights], shape, 0)


def _cumsum(program: Program, value: Value, dim: int, dtype: Any = None) -> Value:
    back = inner_axis(value, dim) - len(value.shape)
    if back == -len(value.shape):
        raise Unsupported("it runs along the first axis")
    step = steps.LinearMap(
        lambda jet: jet.cumsum(back), lambda gradient, _: gradient.flip(back).cumsum(back).flip(back)
    )
    return program.add(step, [value], value.shape, value.axis)


def _averaging(name: str, is_adaptive: bool = False) -> Callable[..., Value]:
    pool = getattr(_ATEN, name)
    adjoint = getattr(_ATEN, f"{name}_backward")

    def rule(program: Program, value: Value, *options: Any) -> Value:
        # ATen's adjoint has no defaults: stride, padding, ceil_mode, count_include_pad and divisor_override.
        all_options = () if is_adaptive else (*options, *([], [0], False, True, None)[len(options) - 1 :])

        # The coefficients join the first axis, whose entries a pool treats alike.
        def function(jet: Tensor) -> Tensor:
            return pool(jet.flatten(0, 1), *options).unflatten(0, jet.shape[:2])

        def transposed(gradient: Tensor, shape: torch.Size) -> Tensor:
            like = gradient.new_empty(shape).flatten(0, 1)
            return adjoint(gradient.flatten(0, 1).contiguous(), like, *all_options).reshape(shape)

        shape = _shape_after(lambda like: pool(like, *options), value)
        return program.add(steps.LinearMap(function, transposed), [value], shape, 0)

    return rule


def _maximizing(pool: Callable[..., tuple[Tensor, Tensor]], axes: int) -> Callable[..., Any]:
    def rule(program: Program, value: Value, *options: Any) -> list[Value]:
        def positions_of(jet: Tensor) -> Tensor:
            return pool(jet[0], *options)[1][None]

        shape = _shape_after(lambda like: pool(like, *options)[0], value)
        positions = program.add(steps.Plain(positions_of, torch.int64), [value], shape, 0)
        flat, picked = (
            reshaped(program, whole, (*whole.shape[:-axes], math.prod(whole.shape[-axes:])), 0)
            for whole in (value, positions)
        )
        return [reshaped(program, take(program, flat, -1, picked), shape, 0), positions]

    return rule


register(
    {
        "_adaptive_avg_pool2d": primitive(_averaging("_adaptive_avg_pool2d", is_adaptive=True)),
        "_adaptive_avg_pool3d": primitive(_averaging("_adaptive_avg_pool3d", is_adaptive=True)),
        "adaptive_max_pool2d": primitive(_maximizing(_ATEN.adaptive_max_pool2d, 2)),
        "adaptive_max_pool3d": primitive(_maximizing(_ATEN.adaptive_max_pool3d, 3)),
        "avg_pool2d": primitive(_averaging("avg_pool2d")),
        "avg_pool3d": primitive(_averaging("avg_pool3d")),
        "convolution": primitive(_convolution),
        "cumsum": primitive(_cumsum),
        "max_pool2d_with_indices": primitive(_maximizing(_ATEN.max_pool2d_with_indices, 2)),
        "max_pool3d_with_indices": primitive(_maximizing(_ATEN.max_pool3d_with_indices, 3)),
    }
)
