"""Rules for the inverse and the determinant of a matrix at each point, and for what follows from them."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad.ops._forward import jets, steps
from lightning_inputgrad.ops._forward.coefficients import VALUE_ONLY, Coefficients
from lightning_inputgrad.ops._forward.program import Program, Value
from lightning_inputgrad.ops._forward.rules.operands import inner_axis
from lightning_inputgrad.ops._forward.rules.registry import composite, primitive, register
from lightning_inputgrad.ops._forward.steps import RESULT, Flags, Gradients, Saved, Setting


def _product(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b`` in full precision. Torch's own solvers never round to TF32, whatever the user has allowed."""
    if a.dtype == torch.float32 and torch_private.rounds_products(a.device):
        return (a.double() @ b.double()).float()
    return a @ b


def _inverse(coeffs: Coefficients, a: Tensor, highest: int) -> Tensor:
    """The jet of ``B = inv(A)`` up to that order. Each derivative of ``A B = I`` gives the next one of ``B``."""
    first = torch.linalg.inv_ex(a[0])[0]
    slopes = coeffs.orders.count(1) if highest else 0
    parts = [first, *-_product(_product(first, a[1 : 1 + slopes]), first)]
    for terms, order in zip(coeffs.leibniz[len(parts) :], coeffs.orders[len(parts) :], strict=True):
        if order <= highest:
            products = [weight * _product(a[left], parts[right]) for weight, left, right in terms if left]
            parts.append(-_product(first, reduce(torch.add, products)))
    return torch.stack(parts)


def _coeffs_of(setting: Setting, jet: Tensor) -> Coefficients:
    return setting.coeffs if len(jet) > 1 else VALUE_ONLY


class Inverse(steps.Nonlinear):
    def keeps(self, wanted: Flags) -> Sequence[int]:
        return [RESULT]

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        coeffs = _coeffs_of(setting, operands[0])
        return _inverse(coeffs, operands[0], coeffs.order)

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        # dB = -B dA B, as a product of jets.
        for multiply in (lambda part, b: _product(b.mT, part), lambda part, b: _product(part, b.mT)):
            gradient = jets.product_adjoint(setting.coeffs, multiply, gradient, saved.kept[RESULT])
        return [gradient.neg_()]

    def spread(self, operands: list[Tensor]) -> Tensor:
        return operands[0].sum((-2, -1), keepdim=True).expand_as(operands[0])


class LogDeterminant(steps.Nonlinear):
    """Of the absolute value. Jacobi's formula gives its change as ``trace(inv(A) dA)``."""

    def keeps(self, wanted: Flags) -> Sequence[int]:
        return [0]

    def forward(self, setting: Setting, operands: list[Tensor]) -> Tensor:
        (a,) = operands
        coeffs = _coeffs_of(setting, a)
        transposed = _inverse(coeffs, a, max(coeffs.order - 1, 0)).mT
        # Multiplying each coefficient by its order obeys the product rule, so it can stand for the `d` of the formula.
        products = transposed[0] * a[1:]
        for coeff, terms in enumerate(coeffs.leibniz):
            for weight, left, right in terms[1:-1]:
                share = coeffs.orders[right] / coeffs.orders[coeff]
                products[coeff - 1].addcmul_(transposed[left], a[right], value=weight * share)
        return torch.cat([torch.linalg.slogdet(a[:1])[1], products.sum((-2, -1))])

    def backward(self, setting: Setting, gradient: Tensor, saved: Saved, wanted: Flags) -> Gradients:
        coeffs = _coeffs_of(setting, gradient)
        transposed = _inverse(coeffs, saved.kept[0], coeffs.order).mT
        return [jets.product_adjoint(coeffs, torch.mul, gradient[..., None, None], transposed)]

    def spread(self, operands: list[Tensor]) -> Tensor:
        return operands[0].sum((-2, -1))


def _check_matrices(program: Program, matrices: Value) -> None:
    inner_axis(matrices, -1)
    inner_axis(matrices, -2)
    program.has_poles = True


def _unused(like: Any, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Stands for the factors that torch returns for its own backward pass, or for its error code.

    A singular matrix gives infinities here, so autograd takes over, and raises if torch would.
    """
    return torch.zeros(shape, dtype=dtype, device=like.device)


def _factors(like: Any, shape: Sequence[int]) -> list[Tensor]:
    return [_unused(like, shape, like.dtype), _unused(like, shape[:-1], torch.int32)]


def _inv(program: Program, a: Value, check_errors: bool = False) -> list[Any]:
    _check_matrices(program, a)
    return [program.add(Inverse(), [a], a.shape, a.axis), _unused(program, a.shape[:-2], torch.int32)]


def _slogdet(program: Program, a: Value) -> list[Any]:
    _check_matrices(program, a)
    sign = steps.Plain(lambda matrices: torch.linalg.slogdet(matrices)[0], a.dtype)
    results = [program.add(step, [a], a.shape[:-2], a.axis) for step in (sign, LogDeterminant())]
    return [*results, *_factors(program, a.shape)]


def _det(a: Tensor) -> tuple[Tensor, ...]:
    sign, logarithm = torch.linalg.slogdet(a)
    return sign * logarithm.exp(), *_factors(a, a.shape)


def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    inverse = torch.linalg.inv_ex(a)[0]
    if b.ndim == 1 or b.shape == a.shape[:-1]:  # torch's rule for telling vectors from matrices
        result = (inverse * b.unsqueeze(-2)).sum(-1)
    else:
        first, second = (inverse, b) if left else (b, inverse)
        if torch_private.rounds_products(a.device):
            result = (first.unsqueeze(-1) * second.unsqueeze(-3)).sum(-2)
        else:
            result = first @ second
    return result, *_factors(a, a.shape), _unused(a, a.shape[:-2], torch.int32)


register(
    {
        "_linalg_det": composite(_det),
        "_linalg_slogdet": primitive(_slogdet),
        "_linalg_solve_ex": composite(_solve),
        "linalg_inv_ex": primitive(_inv),
    }
)
