"""The choice between carrying derivatives forward and nesting autograd. Both give the same answer."""

import logging
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.graph import is_recording, without_autocast
from lightning_inputgrad.ops._checks import check_flags, check_function
from lightning_inputgrad.ops._forward import fusing
from lightning_inputgrad.ops._forward.draws import Draws
from lightning_inputgrad.ops._forward.engine import ForwardPass
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.tape import record
from lightning_inputgrad.ops._forward.values import Singular, Unsupported
from lightning_inputgrad.ops._history import History, Setback, history_of
from lightning_inputgrad.ops._points import Points
from lightning_inputgrad.ops._protocol import Engine
from lightning_inputgrad.ops._reverse.autograd import ReversePass
from lightning_inputgrad.ops._settings import TWICE_DIFFERENTIABLE

_log = logging.getLogger("lightning_inputgrad.ops")
T = TypeVar("T")
Function = Callable[..., Any]

# Points times passes. Below this, recording `fn` costs more than it can save.
LEAST_FORWARD_WORK = 6000
# Each further output costs autograd passes of its own, whose overhead is worth this many points.
_OVERHEAD_POINTS = 200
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


_COUPLED = (
    "The rows of `fn(x)` depend on each other, as after a mean over the batch or a Fourier layer. The operators then "
    "give derivatives of the sum over all rows, and not of each row by its own input. If that is not what you want, "
    "use fixed statistics, or make each group of dependent rows one point with `point_dims`."
)


class Call:
    """One call of an operator. Its methods need ``recording()``."""

    def __init__(self, fn: Function, points: Points, create_graph: bool | None, fused: bool) -> None:
        check_function(fn)
        check_flags(create_graph, fused)
        if fused:
            fusing.check_compiler(points.tensors[0].device)
        self._fn, self._points, self._fused = fn, points, fused
        self._on_matrix = partial(points.call, fn)
        self._allow_graph = is_recording() if create_graph is None else create_graph
        # One point cannot show that it would depend on others.
        self._history: History = history_of(fn, (len(points.leading), points.width, points.count > 1))

    @contextmanager
    def recording(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.enable_grad(), _nesting:
            yield

    def forward(self, x: Tensor, operator: Callable[[ForwardPass], T], cost: Cost) -> T | None:
        """The operator on the forward path, or ``None`` if that cannot follow ``fn`` or would not pay."""
        obstacle = cost.obstacle or self._obstacle(x, cost)
        if obstacle is None:
            kind = cost, self._allow_graph, len(x).bit_length()
            setback = self._history.setbacks.setdefault(kind, Setback())
            obstacle = setback.obstacle()
        if obstacle is None:
            self._draws = Draws(x.device)
            try:
                result = operator(self._forward_pass(x, cost))
            except Unsupported as reason:
                self.rewind_generators()
                obstacle = str(reason)
                if not isinstance(reason, Singular):
                    setback.note(obstacle)
            else:
                setback.clear()
                return result
        _log.debug("Using autograd. %s.", obstacle)
        return None

    def rewind_generators(self) -> None:
        """Put back what the recording drew, before ``fn`` runs again."""
        self._draws.rewind()

    def reverse(self, x: Tensor, operator: Callable[[Engine], T]) -> T:
        if torch_private.is_in_torch_func():
            raise RuntimeError(
                "The operators cannot run inside a `torch.func` transform such as `vmap` or `grad`. They take all "
                "points at once, and their results have an ordinary graph, so call them outside it. Or use "
                "`torch.func.jacfwd` and `torch.func.hessian` inside it."
            )
        history = self._history
        # The checks of an outer call cover the inner ones.
        inspects = history.findings is None and _nesting.depth == 1
        with TWICE_DIFFERENTIABLE, torch_private.past_fabrics_guard():
            engine = ReversePass(self._on_matrix, x, self._allow_graph, inspects)
            history.outputs, engine.hiding = math.prod(self._points.output_shape), history.hiding
            with without_autocast(x.device):
                result = operator(engine)
                if inspects and len(x):
                    # After the operator, because a custom function may allow only one backward pass.
                    findings = [*engine.findings, _COUPLED] if engine.couples_points() else engine.findings
                    history.hiding = engine.hiding = engine.find_stored_slopes()
                    history.findings = findings
                    if engine.hiding:
                        result = operator(engine)
        if history.findings and history.warned_at != len(x):
            history.warned_at = len(x)
            for finding in history.findings:
                warnings.warn(finding, stacklevel=5)
        return result

    def _obstacle(self, x: Tensor, cost: Cost) -> str | None:
        further_outputs = self._history.outputs - 1 if cost.per_output and len(x) else 0
        work = (len(x) + further_outputs * (len(x) + _OVERHEAD_POINTS)) * (1 + cost.directions)
        if work < LEAST_FORWARD_WORK:
            return "There are too few rows to repay recording `fn`"
        if _nesting.depth > 1 or torch_private.is_transformed():
            return "The result is about to be differentiated or transformed"
        if type(x) not in (Tensor, nn.Parameter):
            return "`x` is a tensor subclass"
        if x.dtype not in (torch.float32, torch.float64):
            return "Higher derivatives would leave the range of half precision"
        if isinstance(self._fn, DistributedDataParallel):
            return "Each call of a DDP wrapper is a collective"
        return None

    def _forward_pass(self, x: Tensor, cost: Cost) -> ForwardPass:
        with TWICE_DIFFERENTIABLE:
            program = record(self._on_matrix, x, self._points.rows, self._draws)
        history, trains = self._history, self._allow_graph and program.has_trainable_constants
        history.outputs = program.output.shape[1]
        if not _pays(cost, program, trains):
            raise Unsupported("It is quicker for so few outputs or rows")
        engine = ForwardPass(program, x, trains or (self._allow_graph and x.requires_grad), self._fused)
        if history.couples_within_rows is None and program.points > program.rows:
            history.couples_within_rows = engine.couples_points()
        if history.couples_within_rows:
            raise Unsupported("The points depend on each other")
        return engine


def run(
    fn: Function, points: Points, operator: Callable[[Engine], T], cost: Cost, create_graph: bool | None, fused: bool
) -> T:
    """Call ``operator`` with a ``ForwardPass`` if that can follow ``fn`` and pays, or else with a ``ReversePass``."""
    call = Call(fn, points, create_graph, fused)
    with call.recording():
        x = points.matrix(points.tensors)
        result = call.forward(x, operator, cost)
        return call.reverse(x, operator) if result is None else result


def _pays(cost: Cost, program: Program, trains: bool) -> bool:
    outputs = program.output.shape[1] * (2 if program.output.dtype.is_complex else 1)
    autograd_passes = 1 + cost.backward_passes * (outputs if cost.per_output else 1)
    work = program.points * program.widest_point * autograd_passes
    share = _HIGHER_TRAINING_SHARE if trains and not cost.is_first_order else 1
    if autograd_passes - cost.streams <= 1 and work < share * _LEAST_EVEN_WORK:
        return False
    return cost.streams <= autograd_passes * (1 if trains else _EVALUATION_ALLOWANCE)
