"""Finding out whether points depend on each other: move half of them, and see whether the others notice."""

import torch
from torch import Tensor


def halves(x: Tensor) -> list[Tensor]:
    """``(N, 1)`` masks: the first half, and one that follows the golden ratio, so that it splits any regular group."""
    positions = torch.arange(len(x), device=x.device)[:, None]
    return [positions < len(x) // 2, positions * 40503 % 65536 < 32768]


def uneven_weights(matrix: Tensor) -> Tensor:
    """One for each column. Equal ones would cancel in a softmax or a difference."""
    return torch.arange(2, 2 + matrix.shape[1], dtype=matrix.dtype, device=matrix.device).sqrt()


def has_entries(tensor: Tensor) -> bool:
    """Independent points give exact zeros, or NaN where a zero meets an infinity."""
    return not tensor.is_meta and bool((tensor.abs() > 0).any())
