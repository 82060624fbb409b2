"""Rules that are written in other torch operations, which the tape then records in their place.

This is the easiest kind of rule to add. It needs no derivative of its own, and it reaches the kernel if its parts do.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad.ops import _written_out
from lightning_inputgrad.ops._forward import formulas
from lightning_inputgrad.ops._forward.rules.registry import composite, register
from lightning_inputgrad.ops._protocol import Unsupported
from lightning_inputgrad.ops._written_out import affine, affine_by_channel, standardized

Dims = list[int] | None


def _count(x: Tensor, dims: Dims) -> int:
    return math.prod(x.shape[dim] for dim in dims or range(x.ndim))


def _mean(x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return x.sum(dims, keepdim, dtype=dtype) / _count(x, dims)


def _var(x: Tensor, dims: Dims = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    squares = (x - x.mean(dims, keepdim=True)).square().sum(dims, keepdim)
    return squares / (_count(x, dims) - (1 if correction is None else correction))


def _norm(x: Tensor, order: float = 2, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if not 1 <= order < math.inf:
        raise Unsupported("its order is not a finite number from 1 on")
    return (x.square() if order == 2 else x.abs() ** order).sum(dims, keepdim) ** (1 / order)


def _prod(x: Tensor, dim: int = 0, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return reduce(torch.mul, x.split(1, dim) if keepdim else x.unbind(dim))


def _largest(x: Tensor, dims: int | list[int]) -> Tensor:
    """With its derivatives. Were it a constant, those of a saturated softmax would be huge terms that must cancel."""
    for dim in [dims] if isinstance(dims, int) else dims:
        x = x.gather(dim, x.detach().argmax(dim, keepdim=True))
    return x


def _softmax(x: Tensor, dim: int, _: Any = None) -> Tensor:
    weights = (x - _largest(x, dim)).exp()
    return weights / weights.sum(dim, keepdim=True)


def _safe_softmax(x: Tensor, dim: int, _: Any = None) -> Tensor:
    """Zero where all entries are masked."""
    is_masked = x.detach().amax(dim, keepdim=True) == -math.inf
    return _softmax(torch.where(is_masked, 0, x), dim) * ~is_masked


def _log_softmax(x: Tensor, dim: int, _: Any = None) -> Tensor:
    shifted = x - _largest(x, dim)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _logsumexp(x: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
    largest = _largest(x, dims)
    result = (x - largest).exp().sum(dims, keepdim=True).log() + largest
    return result if keepdim else result.squeeze(dims)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    result, *statistics = standardized(x, range(-len(shape), 0), eps)
    return affine(result, weight, bias), *statistics


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any, eps: float | None) -> tuple[Tensor, Tensor]:
    scale = _written_out.inverse_rms(x, shape, eps)
    return affine(x * scale, weight, None), scale


def _group_norm(x: Tensor, weight: Any, bias: Any, rows: int, _: int, __: int, groups: int, eps: float) -> tuple:
    result, mean, scale = standardized(x.reshape(rows, groups, -1), [2], eps)
    return affine_by_channel(result.view(x.shape), weight, bias), mean[..., 0], scale[..., 0]


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, _: float, eps: float) -> tuple:
    if training:  # instance norm comes here too, with the rows among its channels
        if mean is not None:
            raise Unsupported("it updates running statistics")
        result, *statistics = standardized(x, [0, *range(2, x.ndim)], eps)
        return affine_by_channel(result, weight, bias), *(statistic.flatten() for statistic in statistics)
    centred = affine_by_channel(x, None, -mean)
    scale = (var + eps).rsqrt()
    return affine_by_channel(centred, scale if weight is None else scale * weight, bias), mean[:0], var[:0]


def _cudnn_batch_norm(*args: Any) -> tuple:
    result, *statistics = _batch_norm(*args)
    return result, *statistics, statistics[0].to(torch.uint8)


def _maximum(a: Tensor, b: Tensor, prefers: Callable = torch.gt, share: float = 0.5) -> Tensor:
    """At a tie, ``a`` has that ``share`` of the derivative."""
    return torch.where(a == b, a * share + b * (1 - share), torch.where(prefers(a, b) | (a != a), a, b))


@cache
def _share_at_a_bound() -> float:
    """Versions of torch differ in this."""
    x = torch.zeros(1, device="cpu", requires_grad=True)
    return torch.autograd.grad(x.clamp(x.detach(), None), x)[0].item()


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Any:
    if not isinstance(low, Tensor) and not isinstance(high, Tensor):
        return NotImplemented
    x = x if low is None else _maximum(x, low, torch.gt, _share_at_a_bound())
    return x if high is None else _maximum(x, high, torch.lt, _share_at_a_bound())


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    # In a frame that is turned by the angle itself, the quotient is never singular but at the origin.
    angle = torch.atan2(y.detach(), x.detach())
    cos = angle.cos()
    sin = angle.sin()
    turn = ((cos * y - sin * x) / (cos * x + sin * y)).atan()
    return turn - turn.detach() + angle


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """``x[mask] = number``, and ``x[:, columns] = values`` with the same indices in every row."""
    (dim, index), *others = ((dim, index) for dim, index in enumerate(indices) if index is not None)
    if index.dtype == torch.bool and not (values.ndim or others or accumulate):
        return torch.where(index[(..., *[None] * (x.ndim - dim - index.ndim))], values, x)
    if accumulate or dim == 0:
        raise Unsupported("it accumulates or picks rows")
    order = torch.arange(math.prod(x.shape[1:]), device=x.device)
    (targets,) = torch.ops.aten.index(order.view(1, *x.shape[1:]), indices)
    order = order.scatter(0, targets.flatten(), torch.arange(targets.numel(), device=x.device) + len(order))
    new = values.expand(len(x), *targets.shape).reshape(len(x), -1)
    return torch.cat([x.reshape(len(x), -1), new], 1).index_select(1, order).view(x.shape)


def _extreme(choose: Callable, x: Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if dim is None:
        raise Unsupported("it works across rows")
    index = choose(x.detach(), dim, keepdim=True)
    positions = torch.arange(x.shape[dim], dtype=x.dtype, device=x.device).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    return torch.where(index.to(x.dtype) == positions, x, 0).sum(dim, keepdim), index if keepdim else index.squeeze(dim)


def _cross(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    a, b = torch.broadcast_tensors(a, b)
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


def _rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any
) -> Tensor:
    if training:
        raise Unsupported("it draws a slope for each entry")
    return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)


_bounds = partial(composite, is_pointwise=True, is_bounded=True)
register(
    {
        "_prelu_kernel": composite(lambda x, weight: torch.where(x > 0, x, weight * x)),
        "mv": composite(lambda matrix, vector: (matrix * vector).sum(1), takes_complex=True),
        "_cdist_forward": composite(lambda x1, x2, p, _: _written_out.cdist(x1, x2, p, "donot_use_mm_for_euclid_dist")),
        "_euclidean_dist": composite(lambda x1, x2: _written_out.cdist(x1, x2, 2, "use_mm_for_euclid_dist")),
        "_fused_rms_norm": composite(_rms_norm, is_bounded=True),
        "_log_softmax": composite(_log_softmax, is_bounded=True),
        "_native_batch_norm_legit_no_training": composite(
            lambda x, w, b, mean, var, _, eps: _batch_norm(x, w, b, mean, var, False, 0, eps)
        ),
        "_safe_softmax": composite(_safe_softmax, is_bounded=True),
        "_softmax": composite(_softmax, is_bounded=True),
        "addcdiv": composite(lambda x, a, b, value=1: x + value * a / b),
        "addcmul": composite(lambda x, a, b, value=1: x + value * a * b),
        "atan2": composite(_atan2),
        "clamp": _bounds(_clamp, formula=formulas.clamp),
        "clamp_max": _bounds(lambda x, high: _clamp(x, None, high), formula=lambda high: formulas.clamp(None, high)),
        "clamp_min": _bounds(_clamp, formula=formulas.clamp),
        "cudnn_batch_norm": composite(_cudnn_batch_norm),
        "glu": composite(lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid()),
        "hypot": composite(lambda a, b: (a * a + b * b).sqrt()),
        "index_put": composite(_index_put),
        "lerp": composite(lambda a, b, weight: a + weight * (b - a)),
        "linalg_cross": composite(_cross),
        "linalg_vector_norm": composite(_norm),
        "log10": composite(lambda x: x.log() / math.log(10)),
        "log2": composite(lambda x: x.log() / math.log(2)),
        "log_sigmoid_forward": composite(lambda x: (-torch.nn.functional.softplus(-x, threshold=40), x)),
        "logaddexp": composite(_written_out.finite_logaddexp),
        "logsumexp": composite(_logsumexp),
        "masked_fill": composite(lambda x, mask, value: torch.where(mask, value, x)),
        "max": composite(partial(_extreme, torch.argmax)),
        "maximum": composite(_maximum),
        "min": composite(partial(_extreme, torch.argmin)),
        "mean": composite(_mean, takes_complex=True),
        "minimum": composite(lambda a, b: _maximum(a, b, torch.lt)),
        "native_batch_norm": composite(_batch_norm),
        "native_group_norm": composite(_group_norm, is_bounded=True),
        "native_layer_norm": composite(_layer_norm, is_bounded=True),
        "norm": composite(_norm),
        "prod": composite(_prod),
        "rrelu_with_noise": composite(_rrelu, writes_scratch=True),
        "stack": composite(
            lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim), takes_complex=True
        ),
        "std": composite(lambda *args, **kwargs: _var(*args, **kwargs).sqrt()),
        "var": composite(_var),
        "var_mean": composite(
            lambda x, dims=None, correction=None, keepdim=False: (
                _var(x, dims, correction, keepdim),
                _mean(x, dims, keepdim),
            )
        ),
    }
)
