"""The choice between carrying derivatives forward and nesting autograd. Both give the same answer."""

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.graph import is_recording
from lightning_inputgrad.ops._checks import check_flags
from lightning_inputgrad.ops._forward import fusing
from lightning_inputgrad.ops._forward.engine import ForwardPass
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.tape import record
from lightning_inputgrad.ops._forward.values import Unsupported
from lightning_inputgrad.ops._protocol import Engine
from lightning_inputgrad.ops._reverse.autograd import ReversePass
from lightning_inputgrad.ops._setbacks import setback_of
from lightning_inputgrad.ops._settings import TWICE_DIFFERENTIABLE

_log = logging.getLogger("lightning_inputgrad.ops")
T = TypeVar("T")
RowFunction = Callable[[Tensor], Tensor]

# Rows times passes. Below this, recording `fn` costs more than it can save.
LEAST_FORWARD_WORK = 6000
# Without a graph to keep, a forward pass is cheaper than one of autograd, and needs far less memory.
_EVALUATION_ALLOWANCE = 1.5
# The work of autograd is the entries of a layer's result, times its passes.
# Where at most one pass is saved, it takes this much of it to repay the recording.
_LEAST_EVEN_WORK = 400_000
# Training on a higher derivative repays it with this share, since autograd's backward pass then costs the most.
_HIGHER_TRAINING_SHARE = 0.6


class Cost(NamedTuple):
    """The work of a call, in passes through ``fn``."""

    directions: int
    streams: int
    # Autograd runs `fn` once, and then this many passes for each output column, or for all if not `per_output`.
    backward_passes: int
    per_output: bool = True
    is_first_order: bool = False
    # Why the forward path is out of the question.
    obstacle: str | None = None


class _Nesting(threading.local):
    """How many calls of an operator this thread is inside."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


_nesting = _Nesting()


def run(
    fn: RowFunction, x: Tensor, operator: Callable[[Engine], T], cost: Cost, create_graph: bool | None, fused: bool
) -> T:
    """Call ``operator`` with a ``ForwardPass`` if that can follow ``fn`` and pays, or else with a ``ReversePass``."""
    check_flags(create_graph, fused)
    if fused:
        fusing.check_compiler(x.device)
    allow_graph = is_recording() if create_graph is None else create_graph
    obstacle = cost.obstacle or _obstacle(fn, x, cost)
    with torch.inference_mode(False), torch.enable_grad(), _nesting:
        if obstacle is None:
            setback = setback_of(fn, (cost, allow_graph))
            if (obstacle := setback.obstacle()) is None:
                try:
                    result = operator(_forward_pass(fn, x, cost, allow_graph, fused))
                except Unsupported as reason:
                    setback.note(obstacle := str(reason))
                else:
                    setback.note(None)
                    return result
        _log.debug("Using autograd. %s.", obstacle)
        with TWICE_DIFFERENTIABLE:
            return operator(ReversePass(fn, x, allow_graph))


def _obstacle(fn: RowFunction, x: Tensor, cost: Cost) -> str | None:
    if x.shape[0] * (1 + cost.directions) < LEAST_FORWARD_WORK:
        return "There are too few rows to repay recording `fn`"
    if _nesting.depth or torch_private.is_transformed():
        return "The result is about to be differentiated or transformed"
    if type(x) not in (Tensor, nn.Parameter):
        return "`x` is a tensor subclass"
    if x.dtype not in (torch.float32, torch.float64):
        return "Higher derivatives would leave the range of half precision"
    if isinstance(fn, DistributedDataParallel):
        return "Each call of a DDP wrapper is a collective"
    return None


def _forward_pass(fn: RowFunction, x: Tensor, cost: Cost, allow_graph: bool, fused: bool) -> ForwardPass:
    with TWICE_DIFFERENTIABLE:
        program = record(fn, x)
    trains = allow_graph and program.has_trainable_constants
    if not _pays(cost, program, trains):
        program.rewind_generator()
        raise Unsupported("It is quicker for so few outputs or rows")
    return ForwardPass(program, x, trains or (allow_graph and x.requires_grad), fused)


def _pays(cost: Cost, program: Program, trains: bool) -> bool:
    autograd_passes = 1 + cost.backward_passes * (program.output.shape[1] if cost.per_output else 1)
    work = program.rows * program.widest_row * autograd_passes
    share = _HIGHER_TRAINING_SHARE if trains and not cost.is_first_order else 1
    if autograd_passes - cost.streams <= 1 and work < share * _LEAST_EVEN_WORK:
        return False
    return cost.streams <= autograd_passes * (1 if trains else _EVALUATION_ALLOWANCE)
