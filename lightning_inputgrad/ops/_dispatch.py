"""The choice between nested autograd, a replay in torch operations and the compiled kernel.

All give the same answer up to rounding. The choice depends on shapes and on counts of calls alone, so that a program
repeats bit for bit.
"""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import tensors_in
from lightning_inputgrad._utils.graph import is_recording, recording_graphs, without_autocast
from lightning_inputgrad._utils.patching import SharedSetting, switched
from lightning_inputgrad.ops._arguments import check_flags, check_function
from lightning_inputgrad.ops._costs import Cost, autograd_work, kernel_pays, replay_pays
from lightning_inputgrad.ops._forward import replay, tape
from lightning_inputgrad.ops._forward.engine import ForwardPass
from lightning_inputgrad.ops._forward.kernel import backend, trace
from lightning_inputgrad.ops._forward.kernel.library import load
from lightning_inputgrad.ops._forward.recorder import PLAIN_TYPES, Effects, Recording
from lightning_inputgrad.ops._history import Backoff, history_of, modules_of
from lightning_inputgrad.ops._points import Points
from lightning_inputgrad.ops._protocol import Engine, Singular, Unsupported
from lightning_inputgrad.ops._reverse.autograd import Layout, ReversePass
from lightning_inputgrad.ops._reverse.safe_kernels import SafeKernels

_log = logging.getLogger("lightning_inputgrad.ops")
T = TypeVar("T")
Pass = TypeVar("Pass", bound=ReversePass)
Function = Callable[..., Any]
_AUTOGRAD_IS_QUICKER = "It is quicker for so few outputs or points"
# A function is taken to be in a loop after this many calls. Only then is it worth a wait for the compiler.
CALLS_BEFORE_LOOP = 2
# Points times streams. Below this, a call does not try the tape. A loop tries at a tenth of it, and remembers.
LEAST_TAPE_WORK = 6000
# Each further output costs autograd passes of its own, whose overhead is worth this many points.
_OVERHEAD_POINTS = 200


def run(
    fn: Function, points: Points, operator: Callable[[Engine], T], cost: Cost, create_graph: bool | None, fused: bool
) -> T:
    """Call ``operator`` with a ``ForwardPass`` if that can follow ``fn`` and pays, or else with a ``ReversePass``."""
    call = Call(fn, points, cost, create_graph, fused)
    with recording_graphs():
        x = points.matrix(points.tensors)
        for attempt in call.attempts(x):
            if (result := call.forward(attempt, fn, x, operator)) is not None:
                return result
        result = call.reverse(ReversePass, points.call, x, operator)
        call.history.outputs = math.prod(points.output_shape)
        return result


# Neither compiled code nor fused attention has a second derivative. Torch has stances from 2.6 on.
UNCOMPILED = SharedSetting(partial(getattr(torch.compiler, "set_stance", nullcontext), "force_eager"))
_MATH = torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp
_FUSED_OFF = [(switch, False) for switch in torch_private.FUSED_ATTENTION]
MATH_ATTENTION = SharedSetting(partial(switched, (_MATH, True), *_FUSED_OFF))


class _Nesting(threading.local):
    """How many functions of operators this thread is inside."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


_nesting = _Nesting()


class Attempt(NamedTuple):
    record: Callable[..., Recording]
    backoff: Backoff


class Call:
    """One call of an operator. Its methods need grad mode on."""

    def __init__(self, fn: Function, points: Points, cost: Cost, create_graph: bool | None, fused: bool) -> None:
        check_function(fn)
        check_flags(create_graph, fused)
        self._fn, self._points, self._cost, self._fused = fn, points, cost, fused
        self._allow_graph = is_recording() if create_graph is None else create_graph
        # One point cannot show that it would depend on others.
        self.history = history_of(fn, (len(points.leading), points.width, points.count > 1))
        self._effects: Effects | None = None
        self._singularity = ""

    def attempts(self, x: Tensor) -> Iterator[Attempt]:
        """Those at the forward path that are due, each after the one before it has failed."""
        reason, is_logged = self._obstacle(x), _log.isEnabledFor(logging.DEBUG)
        kind = self._cost, self._allow_graph, self._points.count.bit_length()
        for record in self._recorders(x) if reason is None else ():
            backoff = self.history.backoffs[record, kind]
            if backoff.is_due():
                yield Attempt(record, backoff)
            reason = self._singularity or backoff.reason
            if self._singularity or reason == _AUTOGRAD_IS_QUICKER:
                break
            if is_logged and record is trace.trace:
                _log.debug("Not using the kernel. %s.", reason)
        if is_logged:
            _log.debug("Using autograd. %s.", reason or "There are too few points to repay recording `fn`")

    def forward(self, attempt: Attempt, fn: Function, x: Tensor, operator: Callable[[ForwardPass], T]) -> T | None:
        """The operator on the forward path, or ``None`` if that cannot follow ``fn`` or would not pay."""
        try:
            result = operator(self._forward_pass(self._record(attempt.record, fn, x), x))
        except Singular as error:  # which says nothing about the next call
            self._singularity = str(error)
        except Unsupported as error:
            attempt.backoff.note_failure(str(error))
        else:
            attempt.backoff.note_success()
            return result
        self.undo_recording()
        return None

    def undo_recording(self) -> None:
        """Call before ``fn`` runs again."""
        if self._effects is not None:
            self._effects.undo()
        self.history.pure_with.clear()

    def reverse(self, kind: type[Pass], layout: Layout, x: Tensor, operator: Callable[[Pass], T]) -> T:
        if torch_private.is_in_torch_func():
            raise RuntimeError(
                "The operators cannot run inside a `torch.func` transform such as `vmap` or `grad`. They take all "
                "points at once, and their results have an ordinary graph, so call them outside it. Or use "
                "`torch.func.jacfwd` and `torch.func.hessian` inside it."
            )
        history = self.history
        # The probes of an outer call cover the inner ones.
        is_probed = not _nesting.depth and self._points.count > 0 and history.is_probe_due()
        with _nesting, UNCOMPILED, MATH_ATTENTION, torch_private.past_fabrics_guard():
            engine = kind(self._fn, layout, x, self._allow_graph, self._cost.order, history.stored_slopes)
            with without_autocast(x.device):
                result = operator(engine)
                if is_probed:  # after the operator, because a custom function may allow only one backward pass
                    try:
                        engine.check_independence()
                    except ValueError:
                        history.may_couple = True
                        raise
                    if found := engine.find_stored_slopes() - history.stored_slopes:
                        history.stored_slopes |= found
                        result = operator(engine)
        return result

    def plain(self, arguments: Sequence[Tensor]) -> Any:
        """``fn`` itself, for autograd to differentiate later."""
        with UNCOMPILED, MATH_ATTENTION, SafeKernels(self._cost.order):
            result = self._fn(*arguments)
        entries = sum([tensor.numel() for tensor in tensors_in(result) if tensor.requires_grad])
        self.history.outputs = max(entries // max(self._points.count, 1), 1)
        return result

    def _recorders(self, x: Tensor) -> list[Callable[..., Recording]]:
        """Those that are worth a try, the quickest first."""
        history, cost, count = self.history, self._cost, self._points.count
        history.calls += 1
        is_loop = history.calls > CALLS_BEFORE_LOOP
        # `fused` says that the user will wait for a compiler.
        recorders: list[Callable[..., Recording]] = [trace.trace] if x.is_cpu and (is_loop or self._fused) else []
        further_outputs = history.outputs - 1 if cost.per_output else 0
        work = (count + further_outputs * (count + _OVERHEAD_POINTS)) * cost.streams
        if work * (10 if is_loop else 1) >= LEAST_TAPE_WORK:
            recorders.append(tape.record)
        return recorders

    def _obstacle(self, x: Tensor) -> str | None:
        if self._cost.obstacle:
            return self._cost.obstacle
        if not self._points.count:
            return "There are no points"
        if _nesting.depth or torch_private.is_transformed():
            return "The result is about to be differentiated or transformed"
        if type(x) not in PLAIN_TYPES:
            return "`x` is a tensor subclass"
        if x.dtype not in (torch.float32, torch.float64):
            return "Higher derivatives would leave the range of half precision"
        if DistributedDataParallel in type(self._fn).__mro__:
            return "Each call of a DDP wrapper is a collective"
        return None

    def _forward_pass(self, recording: Recording, x: Tensor) -> ForwardPass:
        program, count = recording.program, self._points.count
        trains = self._allow_graph and program.trains
        with_graph = trains or (self._allow_graph and x.requires_grad)
        autograd = autograd_work(program, self._cost, count, trains)
        if kernel_pays(program, self._cost, count, autograd) and (library := load(x.dtype)):
            # A kernel without threads competes with all of torch's, of which about half pay off.
            handicap = 1 if library.has_threads else torch.get_num_threads() // 2
            if handicap <= 1 or kernel_pays(program, self._cost, count * handicap, autograd):
                kernel = partial(backend.Kernel, library, cast(trace.TracedProgram, program))
                return ForwardPass(recording, x, with_graph, kernel, backend.MOST_DIRECTIONS)
        if not replay_pays(program, self._cost, count, autograd):
            raise Unsupported(_AUTOGRAD_IS_QUICKER)
        if program.may_couple_points():
            self.history.may_couple = True
            raise Unsupported("The points may depend on each other")
        replayed = partial(replay.Replay, program, points=count, fused=self._fused)
        return ForwardPass(recording, x, with_graph, replayed, replay.most_directions(program, count))

    def _record(self, record: Callable[..., Recording], fn: Function, x: Tensor) -> Recording:
        history, modules = self.history, modules_of(self._fn)
        is_pure, self._effects = record in history.pure_with, Effects(x.device)
        self._effects.watch_flags(modules)
        if not is_pure:
            self._effects.watch_python(modules)
        with _nesting, UNCOMPILED, nullcontext() if record is trace.trace else MATH_ATTENTION:
            recording = record(
                partial(self._points.members, fn), self._points, x, self._cost.joins_members, self._effects
            )
        if not is_pure and not self._effects.has_changed_python():
            history.pure_with.add(record)
        history.outputs = recording.program.size.outputs
        return recording
