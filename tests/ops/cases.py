"""Functions from ``(N, 3)`` to ``(N, C)`` that together use every forward rule."""

import torch
import torch.nn.functional as F

from tests.ops.oracle import rows

MATRIX, VECTOR, PER_ROW = rows(3, 4, seed=2), rows(1, 3, seed=3)[0], rows(seed=4)
CONSTANTS = MATRIX, VECTOR, PER_ROW


def positive(h):
    return h.square() + 0.5


def outer(h):
    """``(N, 3, 3)``."""
    return h[:, :, None] * h.cos()[:, None]


def regular(h):
    return 0.3 * outer(h) + 3 * torch.eye(3, dtype=h.dtype)


def image(h):
    """``(N, 3, 3, 3)``, with no two entries alike."""
    return outer(h)[..., None] * (h + 2).sin()[:, None, None]


def pooled(h, line, plane, volume):
    return torch.cat(
        [part.flatten(1) for part in (line(outer(h), 2), plane(image(h), 2), volume(image(h)[:, None], 2))], 1
    )


def edges(h):
    return torch.tensor([-0.3, 0.4], dtype=h.dtype)


def bins(h):
    return (1.49 * h.sin() + 1.5).long()


def multi_head(h):
    tokens, weight = (h[:, :, None] * MATRIX).transpose(0, 1), MATRIX.T @ MATRIX / 8
    layers = torch.cat([weight, weight.flip(0), weight.cos()]), MATRIX.flatten(), None, None, False, 0.0, weight, None
    mixed, shares = F.multi_head_attention_forward(tokens, tokens, tokens, 4, 2, *layers)
    return mixed.sum(0) * shares[:, 0, :1] / 3


def assigned(start):
    def fn(h):
        out = start(h)
        out[:, 0] = h[:, 1] * h[:, 2]
        out[:, 1:] = h[:, :2].sin()
        out[:, 1] *= h[:, 0]
        return out

    return fn


def written_through_a_view(h):
    result = h * 2
    first, second = result[:, :1], result[:, 1:]
    result.add_(VECTOR)
    second[:, 1].mul_(3)
    first.fill_(0.5)
    result[:, 1].zero_()
    return result + first * h + second[:, 1:]


def put(h):
    result = h.clone()
    result[:, [2, 0]] = h[:, :2].square()
    result[result > 0.7] = 0.7
    return result


def lower_triangle(h):
    matrix, (down, across) = h.new_zeros(len(h), 2, 2), torch.tril_indices(2, 2)
    matrix[:, down, across] = h
    return (matrix @ matrix.mT).flatten(1)


def accumulated(h):
    total = torch.zeros(len(h), 3, dtype=h.dtype)
    for k in (1, 2):
        total += (k * h).sin()
    return total.cos()


def attention(h):
    tokens = outer(h)[:, None]
    return F.scaled_dot_product_attention(tokens, tokens.sin(), tokens, is_causal=True).flatten(1)


_ANYWHERE = "tanh sin cos sinh cosh exp erf erfc sigmoid neg atan asinh expm1 exp2"
_POSITIVE = "log log1p log2 log10 sqrt rsqrt reciprocal lgamma"
# These are smooth and keep the shape (N, 3), so that they can be chained.
SAME_SHAPE = {
    **{name: getattr(torch, name) for name in _ANYWHERE.split()},
    **{name: getattr(F, name) for name in ("silu", "gelu", "softplus", "mish", "logsigmoid", "tanhshrink")},
    **{name: lambda h, name=name: getattr(torch, name)(positive(h)) for name in _POSITIVE.split()},
    "tan": lambda h: h.tanh().tan(),
    "gelu tanh": lambda h: F.gelu(h, approximate="tanh"),
    "softplus beta": lambda h: F.softplus(h, beta=3),
    "add": lambda h: torch.add(h, h.sin(), alpha=2) + 1 + torch.add(VECTOR, h, alpha=3),
    "sub": lambda h: (1 - h) - h.cos() - VECTOR + (PER_ROW - h),
    "mul": lambda h: 2 * h * h.sin() * VECTOR * PER_ROW,
    "same operand twice": lambda h: h * h + (h + h),
    "broadcast": lambda h: h[:, :1] * h + h[:, 1:2] + (h[:, 2:] + VECTOR) + h[:, :1] * PER_ROW,
    "div": lambda h: h / 3 + h / positive(h) + VECTOR / positive(h) + h / positive(PER_ROW),
    "pow": lambda h: h**0 + h**1 + h**3 + positive(h) ** -1.5 + 2**h,
    "pow of tensors": lambda h: positive(h) ** h.sin() + positive(VECTOR) ** h + (-positive(h)) ** torch.arange(3),
    "addcmul": lambda h: torch.addcmul(h, h, VECTOR, value=2) + torch.addcdiv(h, h, positive(h), value=3),
    "lerp": lambda h: torch.lerp(h, h.sin(), VECTOR) + torch.lerp(h, PER_ROW, 0.3),
    "atan2": lambda h: torch.atan2(positive(h), h) + torch.atan2(h, positive(PER_ROW)),
    "hypot": lambda h: torch.hypot(h, positive(h)),
    "logaddexp": lambda h: torch.logaddexp(h, h.sin()),
    "softmax": lambda h: h.softmax(1) + h.log_softmax(-1) + h.logsumexp(1, keepdim=True),
    "in place": lambda h: h.clone().mul_(2).add_(h).div_(3).tanh_(),
    "layer norm": lambda h: F.layer_norm(h, [3], VECTOR, VECTOR.flip(0), eps=0.1),
    "group norm": lambda h: F.group_norm(outer(h), 3, VECTOR, VECTOR, eps=0.1).sum(2),
    "batch norm": lambda h: F.batch_norm(h, torch.ones(3).double(), torch.arange(1.0, 4).double(), VECTOR, VECTOR),
    "index": lambda h: h[:, [2, 0, 0]] + h.index_select(1, torch.tensor([1, 1, 2])),
    "index on two axes": lambda h: outer(h)[:, [0, 1, 2], [2, 2, 0]],
    "flip and roll": lambda h: h.flip(1) * h.roll(1, 1),
    "cross": lambda h: torch.linalg.cross(h, h.sin()),
    "cat": lambda h: torch.cat([h[:, 1:], PER_ROW[:, :1]], 1),
    "stack": lambda h: torch.stack([h[:, 0] * h[:, 1], h[..., -1], torch.ones_like(h[:, 0])], -1),
    "expand": lambda h: h[:, :1].expand(-1, 3) * h,
    "permute": lambda h: outer(h).permute(2, 0, 1).sin().sum(0),
    "rows last": lambda h: (MATRIX[:, :3] @ h.T + VECTOR[:, None]).tanh().t() * PER_ROW,
    "rows in the middle": lambda h: torch.stack([h, h.sin()]).exp().mean(0),
    "bmm": lambda h: torch.bmm(outer(h), outer(h.sin())).sum(1) + (outer(PER_ROW) @ h[..., None])[..., 0],
    "baddbmm": lambda h: torch.baddbmm(VECTOR, outer(h), outer(h), beta=2).sum(2),
    "einsum": lambda h: torch.einsum("ni,nij,j->nj", h, outer(h), VECTOR),
    "diagonal": lambda h: outer(h).diagonal(dim1=1, dim2=2) + torch.diag_embed(h).sum(1),
    "triu": lambda h: (outer(h).triu(1) + outer(h).tril(-1).sin()).sum(1),
    "assign into zeros": assigned(torch.zeros_like),
    "assign into empty": assigned(lambda h: torch.empty(len(h), 3, dtype=h.dtype)),
    "assign into a copy": assigned(torch.clone),
    "write through a view": written_through_a_view,
    "accumulate": accumulated,
    "alias": lambda h: h[...] * 2,
}
_KINKED = "relu relu6 elu selu celu hardtanh hardswish softsign softshrink hardshrink rrelu"
OTHERS = {
    **{name: getattr(F, name) for name in _KINKED.split()},
    "leaky relu": lambda h: F.leaky_relu(h, 0.2),
    "prelu": lambda h: F.prelu(h, VECTOR),
    "threshold": lambda h: F.threshold(h, 0.1, 2),
    "glu": lambda h: F.glu(h @ MATRIX),
    "abs": torch.abs,
    "softplus threshold": lambda h: F.softplus(h, threshold=0.5),
    "where": lambda h: torch.where((h > 0) & (PER_ROW < 1), h**3, VECTOR) + torch.where(h < VECTOR, 0.5, h),
    "mask": lambda h: (h > 0) * h + (h < 0.2).double() * VECTOR * h + h.masked_fill(h > 0.5, 2),
    "steps": lambda h: h.sign() * h + h.floor() * h + h % 0.7,
    "clamp": lambda h: h.clamp(-0.5, 0.5) + h.clamp(min=VECTOR) + h.clamp_max(0.1) + h.clamp_min(h.cos()),
    "maximum": lambda h: torch.maximum(h, h.cos()) + torch.minimum(h, VECTOR),
    "amax": lambda h: h.amax(1, keepdim=True) * h.amin(1)[:, None],
    "put": put,
    "max": lambda h: h.max(1, keepdim=True).values * outer(h).min(-2).values,
    "mask in float32": lambda h: (h > 0).float() * h,
    "cdist": lambda h: torch.cdist(h, 3 + MATRIX.T),
    "var_mean": lambda h: torch.stack(torch.var_mean(h, 1), 1),
    "instance norm": lambda h: F.instance_norm(outer(h), None, None, VECTOR, VECTOR, eps=0.1).flatten(1),
    "recurrent cell": lambda h: torch.gru_cell(h, h.sin(), *[MATRIX[:, :3].repeat(3, 1)] * 2),
    "put on two axes": lower_triangle,
    "mm": lambda h: h @ MATRIX,
    "mv": lambda h: (h @ VECTOR)[:, None],
    "linear": lambda h: F.linear(h, MATRIX.T, MATRIX[0]),
    "addmm": lambda h: torch.addmm(h, h, MATRIX[:, :3], beta=2, alpha=3),
    "linear on tokens": lambda h: F.linear(h[:, :, None] * VECTOR, MATRIX.T, MATRIX[0]).tanh().flatten(1),
    "matmul on tokens": lambda h: ((h[:, :, None] * VECTOR) @ MATRIX).sum(1),
    "operator network": lambda h: (
        torch.einsum("bi,ni->bn", MATRIX.T, h).add_(VECTOR[0]).T + torch.einsum("ni,ni->n", PER_ROW, h)[:, None]
    ),
    "attention": attention,
    "sum": lambda h: h.sum(1, keepdim=True),
    "mean": lambda h: (h[:, None] * h[:, :, None]).mean((1, 2)).unsqueeze(1),
    "prod": lambda h: h.prod(1, keepdim=True) + h.prod(-1)[:, None],
    "norm": lambda h: torch.linalg.vector_norm(h, dim=1, keepdim=True) + h.norm(3, 1, True) + F.normalize(h),
    "var": lambda h: h.var(1, keepdim=True) + h.std(1, correction=0)[:, None],
    "slice": lambda h: h[:, ::2][:][...],
    "split": lambda h: h.split(2, 1)[0] * h.split([2, 1], 1)[1],
    "unbind": lambda h: torch.stack(h.unbind(1)[::-1], 1),
    "squeeze": lambda h: h[:, None, :, None].squeeze(1).squeeze(),
    "transpose": lambda h: (h[:, :, None] * MATRIX).transpose(1, 2).reshape(len(h), -1),
    "repeat": lambda h: h.repeat(1, 2) * h.repeat_interleave(2, 1),
    "pad": lambda h: sum(F.pad(h, (1, 2), mode) for mode in ("reflect", "replicate")) + F.pad(h, (3, 0), value=2),
    "pad in a circle": lambda h: F.pad(h[:, None], (1, 1), "circular")[:, 0],
    "pad images": lambda h: sum(F.pad(outer(h), (1, 0, 0, 1), mode) for mode in ("reflect", "replicate")).flatten(1),
    "inverse": lambda h: torch.linalg.inv(regular(h)).flatten(1),
    "determinant": lambda h: torch.stack([torch.det(regular(h)), *torch.slogdet(-regular(h))], 1) / 30,
    "determinant of weights": lambda h: h * torch.slogdet(regular(h.detach() * 0 + VECTOR))[1][:, None],
    "solve": lambda h: (
        torch.linalg.solve(regular(h), h)
        + torch.linalg.solve(regular(h), MATRIX).sum(2)
        + torch.linalg.solve(regular(h), outer(h), left=False).sum(2)
        + torch.linalg.solve(MATRIX[:, :3], h[..., None])[..., 0] / 10
    ),
    "cumsum": lambda h: h.cumsum(1) * outer(h).cumsum(1).cumsum(-1).mean(1),
    "convolution": lambda h: F.conv1d(outer(h), MATRIX.view(2, 3, 2), VECTOR[:2], padding=1, stride=2).flatten(1),
    "grouped convolution": lambda h: F.conv2d(image(h), MATRIX.view(3, 1, 2, 2), groups=3, dilation=2).flatten(1),
    "transposed convolution": lambda h: F.conv_transpose1d(outer(h), MATRIX.view(3, 2, 2), stride=2).flatten(1) / 3,
    "average pooling": lambda h: pooled(h, F.avg_pool1d, F.avg_pool2d, F.avg_pool3d),
    "adaptive average pooling": lambda h: pooled(
        h, F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d
    ),
    "max pooling": lambda h: pooled(h, F.max_pool1d, F.max_pool2d, F.max_pool3d),
    "adaptive max pooling": lambda h: pooled(h, F.adaptive_max_pool1d, F.adaptive_max_pool2d, F.adaptive_max_pool3d),
    "gather": lambda h: h.gather(1, bins(h)) * PER_ROW.gather(1, bins(h)) + h.gather(1, bins(PER_ROW.detach())),
    "table": lambda h: h * MATRIX[bins(h), 2 - bins(h)] + (h[:, :1] * MATRIX[:, bins(h)[:, 0]].T),
    "embedding": lambda h: h[:, :1] * (F.embedding(bins(h), MATRIX).sum(1) + MATRIX.index_select(0, bins(h)[:, 0])),
    "hashed table": lambda h: h * VECTOR[(bins(h) * torch.tensor([1, 2654435761, 7]) ^ 5) % 3],
    "buckets": lambda h: h * VECTOR[torch.bucketize(h, edges(h))] + torch.searchsorted(edges(h), h, right=True) * h,
    "phase": lambda h: torch.view_as_real(torch.exp(1j * h) * h.flip(1) / (3 + torch.polar(h.sigmoid(), h))).flatten(1),
    "complex layer": lambda h: (
        ((torch.complex(h, h.cos()) @ (MATRIX * (0.2 + 0.1j)) + 1j * MATRIX[0]).tanh().conj() * (1 + 2j)).imag
    ),
    "complex magnitude": lambda h: (z := torch.view_as_complex(torch.stack([h + 3, h * h], -1))).abs() * (z**2).angle(),
    "distances": lambda h: sum(torch.cdist(outer(h), MATRIX.T, p) for p in (2, 3)).flatten(1) / 3,
    "multi-head attention": multi_head,
    "row count": lambda h: h / len(h) + torch.arange(len(h))[:, None] * h,
}
CASES = SAME_SHAPE | OTHERS


def between_curves(rule):
    """The rule must handle incoming higher derivatives, and pass on right lower ones."""
    return lambda x: rule((x @ MATRIX[:, :3]).sin() + 0.1 * x).sin()
