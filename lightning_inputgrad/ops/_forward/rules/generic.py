"""Operations that need no code of their own: pointwise ones, whose derivatives autograd supplies, and factories."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward import derivatives, formulas
from lightning_inputgrad.ops._forward.program import Program, Value
from lightning_inputgrad.ops._forward.rules.arithmetic import pointwise
from lightning_inputgrad.ops._forward.rules.operands import plain
from lightning_inputgrad.ops._forward.rules.registry import Rule, register
from lightning_inputgrad.ops._protocol import Unsupported


def apply(
    program: Program, func: Any, rule: Rule, args: list, kwargs: dict, dtype: torch.dtype, follows: bool
) -> Value:
    """``follows`` says whether autograd follows the result. Only one operand may then be a tensor."""
    operands: list[Any] = [arg for arg in args if isinstance(arg, (Value, Tensor))]
    if any(isinstance(arg, Tensor) for arg in kwargs.values()):
        raise Unsupported("it takes a tensor by keyword")
    pattern = tuple(derivatives.TENSOR if isinstance(arg, (Value, Tensor)) else arg for arg in args)
    function = derivatives.Elementwise(func, pattern, tuple(kwargs.items()))
    if not follows:
        _check_dtypes(program, operands)
        return plain(program, function, dtype, *operands)
    if len(operands) > 1:
        raise Unsupported("it has no forward rule")
    if not rule.is_bounded:
        program.has_poles = True
    program.autograd_entries += math.prod(operands[0].shape)
    return pointwise(program, operands[0], derivatives.ByAutograd(function, rule.formula))


def _check_dtypes(program: Program, operands: list[Any]) -> None:
    """Floating-point constants are kept in the dtype of the input, which must be what torch would compute in."""
    has_float = any(isinstance(operand, Value) and operand.dtype == program.dtype for operand in operands)
    for operand in operands:
        if isinstance(operand, Tensor) and operand.is_floating_point() and operand.dtype != program.dtype:
            is_wider = operand.ndim and torch.promote_types(operand.dtype, program.dtype) != program.dtype
            if is_wider or not has_float:
                raise Unsupported("it mixes dtypes")


register(
    {name: Rule(is_pointwise=True, is_bounded=True, formula=formula) for name, formula in formulas.BOUNDED.items()}
)
register({name: Rule(is_pointwise=True, formula=formula) for name, formula in formulas.WITH_POLES.items()})
register(
    dict.fromkeys(
        (
            *("empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like"),
            *("new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"),
        ),
        Rule(is_factory=True),
    )
)
