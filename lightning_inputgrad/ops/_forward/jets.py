"""Taylor-mode arithmetic: Leibniz's product rule and Faa di Bruno's chain rule on jets, and their adjoints.

The chain rule also takes a list with one tensor for each coefficient, which is the form that compiles well.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward.coefficients import Coefficients, Monomial, symmetric

Jet = Tensor | list[Tensor]
# A factor and a tensor. Keeping them apart saves a pass over memory.
Scaled = tuple[float, Tensor]
Bilinear = Callable[[Tensor, Tensor], Tensor]


def product(coeffs: Coefficients, multiply: Bilinear, a: Tensor, b: Tensor) -> Tensor:
    """A factor with only one coefficient is constant in the input."""
    if len(a) == 1 or len(b) == 1:
        return multiply(a, b)
    result = multiply(a, b[:1])
    _accumulate(result[1:], multiply, a[:1], b[1:], 1)
    for coeff, terms in enumerate(coeffs.leibniz):
        for weight, left, right in terms[1:-1]:
            _accumulate(result[coeff], multiply, a[left], b[right], weight)
    return result


def product_adjoint(coeffs: Coefficients, multiply: Bilinear, gradient: Tensor, other: Tensor) -> Tensor:
    """The gradient of a jet that was multiplied by ``other``. ``multiply`` gives that of one coefficient."""
    result = multiply(gradient, other[:1])
    if len(other) > 1:
        for coeff, terms in enumerate(coeffs.leibniz):
            for weight, left, right in terms[:-1]:
                _accumulate(result[left], multiply, gradient[coeff], other[right], weight)
    return result


def _accumulate(total: Tensor, multiply: Bilinear, a: Tensor, b: Tensor, weight: int) -> None:
    if multiply is torch.mul:
        total.addcmul_(a, b, value=weight)
    else:
        total.add_(multiply(a, b), alpha=weight)


def chain(coeffs: Coefficients, derivatives: Sequence[Tensor], x: Jet, out: Jet) -> None:
    """Write the derivatives of ``f(x)`` to ``out``, which may be ``x``.

    ``derivatives[k]`` is the k-th derivative of ``f`` at the value of ``x``. Those past the end are zero.
    """
    bells = bell_values(coeffs, x, len(derivatives) - 1)
    if isinstance(out, list):
        for target, source in zip(out[1:], x[1:], strict=True):
            target.copy_(source * derivatives[1])
    elif out is x:
        out[1:].mul_(derivatives[1])
    else:
        torch.mul(x[1:], derivatives[1], out=out[1:])  # type: ignore[arg-type]
    targets = unstacked(out)
    for (k, coeff), (factor, bell) in bells.items():
        targets[coeff].addcmul_(derivatives[k], bell, value=factor)


def slope_jet(coeffs: Coefficients, derivatives: Sequence[Tensor], x: Jet) -> list[Scaled]:
    """The jet of ``f'(x)``, which is all that the adjoint of ``chain`` needs. Coefficients past the end are zero."""
    if len(derivatives) == 2:
        return [(1, derivatives[1])]
    parts = [derivatives[1], *(source * derivatives[2] for source in unstacked(x)[1:])]
    for (k, coeff), (factor, bell) in bell_values(coeffs, x, len(derivatives) - 2).items():
        parts[coeff].addcmul_(derivatives[k + 1], bell, value=factor)
    return [(1, part) for part in parts]


def quadratic_jet(coeffs: Coefficients, first: Tensor, linear: float, square: float, y: Jet) -> list[Scaled]:
    """``slope_jet`` from the result ``y``, for a function with ``f' = a + linear * f + square * f**2``."""
    parts = unstacked(y)
    if not square:
        return [(1, first), *((linear, part) for part in parts[1:])]
    jet = [(1.0, first)]
    for part, terms in zip(parts[1:], _square_terms(coeffs), strict=True):
        factor, total = sum_of_products((square * weight, parts[left], parts[right]) for weight, left, right in terms)
        jet.append((factor, total.add_(part, alpha=linear / factor) if linear else total))
    return jet


def chain_adjoint(coeffs: Coefficients, slope: Sequence[Scaled], gradient: Jet) -> None:
    """Turn the gradient of ``f(x)`` into that of ``x``, in place."""
    parts = unstacked(gradient)
    # Each coefficient takes from those after it only, which are still unchanged.
    for part, terms in zip(parts, _transposed_terms(coeffs), strict=True):
        part.mul_(slope[0][1])
        for weight, later, coeff in terms if len(slope) > 1 else ():
            part.addcmul_(parts[later], slope[coeff][1], value=weight * slope[coeff][0])


def sum_of_products(terms: Iterable[tuple[float, Tensor, Tensor]]) -> Scaled:
    # One at a time: a product of whole stacks would be written out and read again.
    (factor, a, b), *rest = terms
    total = a * b
    for weight, a, b in rest:
        total.addcmul_(a, b, value=weight / factor)
    return factor, total


def unstacked(jet: Jet | Sequence[Tensor]) -> Sequence[Tensor]:
    return jet.unbind() if isinstance(jet, Tensor) else jet


def bell_values(coeffs: Coefficients, x: Jet | Sequence[Tensor], highest: int) -> dict[tuple[int, int], Scaled]:
    """What multiplies the derivatives of ``f`` from the second to the ``highest``. See ``Coefficients.bell``."""
    if min(highest, coeffs.order) < 2:
        return {}
    parts = unstacked(x)
    values: dict[tuple[int, int], Scaled] = {}
    for (k, coeff), terms in coeffs.bell.items():
        if k <= highest:
            lefts = [(1, parts[term.left]) if k == 2 else values[k - 1, term.left] for term in terms]
            values[k, coeff] = sum_of_products(
                (term.weight * factor, left, parts[term.right])
                for term, (factor, left) in zip(terms, lefts, strict=True)
            )
    return values


@lru_cache(64)
def _square_terms(coeffs: Coefficients) -> list[tuple[Monomial, ...]]:
    return list(map(symmetric, coeffs.leibniz[1:]))


@lru_cache(64)
def _transposed_terms(coeffs: Coefficients) -> list[list[Monomial]]:
    """For each coefficient of a factor, the later ones of the product that it enters, and its partner in each."""
    transposed: list[list[Monomial]] = [[] for _ in range(len(coeffs))]
    for coeff, terms in enumerate(coeffs.leibniz):
        for weight, left, right in terms[:-1]:
            transposed[left].append(Monomial(weight, coeff, right))
    return transposed
