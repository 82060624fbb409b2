"""One loss on all ranks, for optimizers that read it.

DDP averages the gradients only. A line search on each rank's own loss would part the weights.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import LBFGS, Optimizer


def may_read_loss(optimizer: Optimizer) -> bool:
    """Of torch's own optimizers only L-BFGS does. Of the others we cannot know."""
    return isinstance(optimizer, LBFGS) or not type(optimizer).__module__.startswith("torch.")


def mean_loss(closure: Callable[[], Any], device: torch.device) -> Tensor | None:
    """Run ``closure``, and return the mean of its loss over the ranks."""
    loss = closure()
    if loss is None:
        return None
    local = loss.detach().clone() if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
    total = local.to(device)
    dist.all_reduce(total)
    return total / dist.get_world_size()
