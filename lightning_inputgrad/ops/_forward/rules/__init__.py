"""Forward rules for arithmetic, matrix products and reductions, and the table of all rules by ATen name.

A rule takes the operation's arguments, with a ``Jet`` for each tensor that depends on the input.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward.jets import Constant, Jet, Slopes, Unsupported, add, chain, multiply
from lightning_inputgrad.ops._forward.rules.elementwise import ELEMENTWISE, power
from lightning_inputgrad.ops._forward.rules.rearranging import COPYING, VIEWING

Operand = Jet | Constant


def _elementwise(function: Callable[..., Slopes], jet: Jet, *args: Any, **kwargs: Any) -> Jet:
    stack = jet.writable()
    slopes = function(stack[0], *args, **kwargs)
    chain(stack, jet.chunk, slopes)
    return jet.like(stack)


def _add(left: Operand, right: Any, alpha: float = 1) -> Jet:
    if isinstance(left, Jet):
        return add(left, right, alpha)
    return add(right if alpha == 1 else multiply(right, alpha), left)


def _mul(left: Operand, right: Any) -> Jet:
    return multiply(left, right) if isinstance(left, Jet) else multiply(right, left)


def _div(left: Operand, right: Operand, rounding_mode: str | None = None) -> Jet:
    if rounding_mode is not None:
        raise Unsupported("it rounds")
    if isinstance(right, Jet):
        return _mul(left, _elementwise(power, right, -1))
    assert isinstance(left, Jet)
    return left.like(left.stack / left.align(right))


def _pow(base: Operand, exponent: Operand) -> Jet:
    if isinstance(base, Jet) and isinstance(exponent, (int, float)):
        return _elementwise(power, base, exponent)
    if isinstance(exponent, Jet) and isinstance(base, (int, float)) and base > 0:
        return _elementwise(ELEMENTWISE["exp"], multiply(exponent, math.log(base)))
    raise Unsupported("neither base nor exponent is a plain number")


def _matmul(left: Operand, right: Operand) -> Jet:
    if not isinstance(left, Jet) or not isinstance(right, Tensor):
        raise Unsupported("its right factor depends on the input")
    return left.like(left.stack @ right)


def _addmm(bias: Operand, left: Operand, right: Operand, beta: float = 1, alpha: float = 1) -> Jet:
    product = _matmul(left, right)
    if isinstance(bias, Tensor) and bias.ndim == 1 and alpha == beta == 1:  # `nn.Linear`, the hot path
        product.stack[0].add_(bias)
        return product
    return add(multiply(product, alpha), bias, beta)


def _reduce(reduction: Any, jet: Jet, dims: Sequence[int] | None = None, keepdim: bool = False, **options: Any) -> Jet:
    return jet.like(reduction(jet.stack, [jet.axis(dim) for dim in dims or [0]], keepdim, **options))


_sum, _mean = partial(_reduce, torch.sum), partial(_reduce, torch.mean)


def _prod(jet: Jet, dim: int = 0, keepdim: bool = False) -> Jet:
    product, *factors = map(jet.copy_of, jet.stack.split(1, jet.axis(dim)))
    for factor in factors:
        product = multiply(product, factor)
    return product if keepdim else jet.like(product.stack.squeeze(jet.axis(dim)))


def _square(jet: Jet) -> Jet:
    return _elementwise(power, jet, 2)


def _norm(jet: Jet, order: float = 2, dims: Sequence[int] | None = None, keepdim: bool = False) -> Jet:
    if order != 2:
        raise Unsupported("its order is not 2")
    return _elementwise(power, _sum(_square(jet), dims, keepdim), 0.5)


def _var(jet: Jet, dims: Sequence[int] | None = None, correction: float | None = None, keepdim: bool = False) -> Jet:
    centred = add(jet.kept(), _mean(jet, dims, True), -1)
    count = math.prod(jet.stack.shape[jet.axis(dim)] for dim in dims or [0])
    return multiply(_sum(_square(centred), dims, keepdim), 1 / (count - (1 if correction is None else correction)))


def _layer_norm(jet: Jet, shape: Sequence[int], weight: Operand | None, bias: Operand | None, eps: float) -> list[Jet]:
    dims = range(-len(shape), 0)
    mean = _mean(jet, dims, True)
    centred = add(jet, mean, -1)
    scale = _elementwise(power, add(_mean(_square(centred.kept()), dims, True), eps), -0.5)
    result = multiply(centred, scale)
    result = result if weight is None else multiply(result, weight)
    return [result if bias is None else add(result, bias), mean, scale]


RULES: dict[str, Callable[..., Jet | list[Jet]]] = {
    **{name: partial(_elementwise, function) for name, function in ELEMENTWISE.items()},
    **VIEWING,
    **COPYING,
    "add": _add,
    "addmm": _addmm,
    "div": _div,
    "linalg_vector_norm": _norm,
    "mean": _mean,
    "mm": _matmul,
    "mul": _mul,
    "mv": _matmul,
    "native_layer_norm": _layer_norm,
    "neg": lambda jet: multiply(jet, -1),
    "pow": _pow,
    "prod": _prod,
    "rsub": lambda left, right, alpha=1: _add(right, left, -alpha),
    "std": lambda *args, **kwargs: _elementwise(power, _var(*args, **kwargs), 0.5),
    "sub": lambda left, right, alpha=1: _add(left, right, -alpha),
    "sum": _sum,
    "var": _var,
}
