"""Chooses the engine for one call of an operator. All engines give the same answer, up to rounding.

=========  ==========================================================================================================
autograd   Nested ``autograd.grad`` calls. It takes any function.
replay     ``fn`` is recorded, and its derivatives are carried forward through the recording in torch operations.
kernel     The same recording, run by compiled C++ on a CPU. It serves loops, since compiling takes some seconds.
=========  ==========================================================================================================

The last two are the *forward path*. If that raises ``Unsupported`` at any point, the call is left to autograd. The
choice depends on shapes and on counts of calls alone, so that a program repeats bit for bit.
"""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import tensors_in
from lightning_inputgrad._utils.graph import is_recording, recording_graphs, without_autocast
from lightning_inputgrad.ops._arguments import check_flags, check_function
from lightning_inputgrad.ops._costs import Cost, Estimate
from lightning_inputgrad.ops._forward import replay, tape
from lightning_inputgrad.ops._forward.effects import Effects
from lightning_inputgrad.ops._forward.engine import ForwardPass
from lightning_inputgrad.ops._forward.follower import follow
from lightning_inputgrad.ops._forward.kernel import backend
from lightning_inputgrad.ops._forward.kernel.library import load
from lightning_inputgrad.ops._forward.kernel.lowering import lowered
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.recorder import PLAIN_TYPES, Recording
from lightning_inputgrad.ops._history import History, history_of, modules_of
from lightning_inputgrad.ops._points import Points
from lightning_inputgrad.ops._protocol import Engine, Singular, Unsupported
from lightning_inputgrad.ops._reverse.autograd import AsMatrices, ReversePass
from lightning_inputgrad.ops._reverse.safe_kernels import SafeKernels
from lightning_inputgrad.ops._surroundings import MATH_ATTENTION, UNCOMPILED, is_capturing, nesting

_log = logging.getLogger("lightning_inputgrad.ops")
T = TypeVar("T")
Pass = TypeVar("Pass", bound=ReversePass)
Function = Callable[..., Any]
# A function is taken to be in a loop after this many calls. Only then is it worth a wait for the compiler.
CALLS_BEFORE_LOOP = 2
# Points times coefficients. Below this, a single call does not try the tape.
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
        if call.tries_forward(x) and (result := call.forward(fn, x, operator)) is not None:
            return result
        result = call.reverse(ReversePass, points.call, x, operator)
        call.history.outputs = math.prod(points.output_shape)
        return result


class Call:
    """One call of an operator. Its methods need grad mode on.

    Attributes:
        engine: The one that has given the result, or will.
        reason: Why no quicker one has.
    """

    def __init__(
        self,
        fn: Function,
        points: Points,
        cost: Cost,
        create_graph: bool | None,
        fused: bool,
        history: History | None = None,
    ) -> None:
        check_function(fn)
        check_flags(create_graph, fused)
        self._fn = fn
        self._points = points
        self._cost = cost
        self._fused = fused
        self._allow_graph = is_recording() if create_graph is None else create_graph
        self._effects: Effects | None = None
        # One point cannot show that it would depend on others.
        self.history = history or history_of(fn, (len(points.leading), points.width, points.count > 1))
        self._kind = cost, self._allow_graph, points.count.bit_length()
        self.engine: Literal["kernel", "replay", "autograd"] = "autograd"
        self.reason = ""

    def tries_forward(self, x: Tensor) -> bool:
        """Whether the forward path is possible, and worth a try."""
        self.reason = self._obstacle(x)
        if not self.reason:
            self.history.calls += 1
            self._backoff = self.history.backoff(("forward", self._kind))
            if not self._is_worth_recording():
                self.reason = "There are too few points to repay recording `fn`"
            elif not self._backoff.is_due():
                self.reason = self._backoff.reason
        if self.reason:
            _log.debug("Using autograd. %s.", self.reason)
        return not self.reason

    def forward(self, fn: Function, x: Tensor, operator: Callable[[ForwardPass], T]) -> T | None:
        """The operator on the forward path, or ``None`` if that cannot follow ``fn`` or would not pay."""
        try:
            result = self._on_quickest_backend(self._record(fn, x), x, operator)
        except Unsupported as error:
            self.engine = "autograd"
            self.reason = str(error)
            if not isinstance(error, Singular):  # which says nothing about the next call
                self._backoff.note_failure(self.reason)
        else:
            self._backoff.note_success()
            return result
        _log.debug("Using autograd. %s.", self.reason)
        self.undo_recording()
        return None

    def undo_recording(self) -> None:
        """Call before ``fn`` runs again."""
        if self._effects is not None:
            self._effects.undo()
        self.history.is_pure = False

    def reverse(self, kind: type[Pass], layout: AsMatrices, x: Tensor, operator: Callable[[Pass], T]) -> T:
        if torch_private.is_in_torch_func():
            raise RuntimeError(
                "The operators cannot run inside a `torch.func` transform such as `vmap` or `grad`. They take all "
                "points at once, and their results have an ordinary graph, so call them outside it. Or use "
                "`torch.func.jacfwd` and `torch.func.hessian` inside it."
            )
        history = self.history
        # The probes of an outer call cover the inner ones.
        can_probe = not nesting.depth and self._points.count > 0 and not is_capturing(x.device)
        is_probed = can_probe and history.is_probe_due()
        with nesting, UNCOMPILED, MATH_ATTENTION, torch_private.past_fabrics_guard():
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

    @property
    def device(self) -> torch.device:
        return self._points.tensors[0].device

    @property
    def _is_loop(self) -> bool:
        # `fused` says that the user will wait for a compiler.
        return self.history.calls > CALLS_BEFORE_LOOP or self._fused

    def _is_worth_recording(self) -> bool:
        count = self._points.count
        further_outputs = self.history.outputs - 1 if self._cost.per_output else 0
        work = (count + further_outputs * (count + _OVERHEAD_POINTS)) * self._cost.coeffs
        return self._is_loop or work >= LEAST_TAPE_WORK

    def _obstacle(self, x: Tensor) -> str:
        if self._cost.obstacle:
            return self._cost.obstacle
        if not self._points.count:
            return "There are no points"
        if nesting.depth or torch_private.is_transformed():
            return "The result is about to be differentiated or transformed"
        if type(x) not in PLAIN_TYPES:
            return "`x` is a tensor subclass"
        if x.dtype not in (torch.float32, torch.float64):
            return "Higher derivatives would leave the range of half precision"
        if DistributedDataParallel in type(self._fn).__mro__:
            return "Each call of a DDP wrapper is a collective"
        if is_capturing(x.device):
            return "A CUDA graph is being captured, and would outlive the constants of a recording"
        return ""

    def _on_quickest_backend(self, recording: Recording, x: Tensor, operator: Callable[[ForwardPass], T]) -> T:
        program = recording.program
        count = self._points.count
        trains = self._allow_graph and program.trains
        with_graph = trains or (self._allow_graph and x.requires_grad)
        is_followed = self._is_loop and self.history.scripts.are_followed()
        estimate = Estimate(program, self._cost, count, trains, is_followed, self._fused)
        backoff = self.history.backoff(("kernel", self._kind))
        singularity = None
        try:
            kernel = self._kernel(program, estimate)
            if not backoff.is_due():
                raise Unsupported(backoff.reason)
            self.engine = "kernel"
            result = operator(ForwardPass(recording, x, with_graph, kernel, backend.MOST_DIRECTIONS))
        except Singular as error:  # the replay takes an infinite mask, and the kernel does not
            backoff.note_failure(str(error))
            singularity = error
            self.reason = str(error)
        except Unsupported as error:
            if self.engine == "kernel":
                raise
            self.reason = str(error)
        else:
            backoff.note_success()
            return result
        _log.debug("Not using the kernel. %s.", self.reason)
        if not estimate.replay_pays():
            raise singularity or Unsupported(f"{self.reason}, and a replay would be no quicker than autograd")
        if program.may_couple_points():
            self.history.may_couple = True
            raise Unsupported("The points may depend on each other")
        self.engine = "replay"
        replayed = partial(replay.Replay, program, points=count, fused=self._fused)
        return operator(ForwardPass(recording, x, with_graph, replayed, replay.most_directions(program, count)))

    def _kernel(self, program: Program, estimate: Estimate) -> Callable[..., backend.Kernel]:
        """Raises ``Unsupported`` with the reason why the kernel is not to run."""
        if self.device.type != "cpu":
            raise Unsupported("The kernel runs only on a CPU")
        if not self._is_loop:
            raise Unsupported("The kernel serves only loops")
        if not estimate.kernel_pays():
            if estimate._replace(is_followed=True).kernel_pays():
                raise Unsupported(f"`fn` must be recorded anew in each call, because {self.history.scripts.obstacle}")
            raise Unsupported("The kernel would be no quicker for so few outputs or points")
        if isinstance(flat := lowered(program), str):
            raise Unsupported(flat)
        if not (flat.plans or self.history.may_plan()):
            raise Unsupported("`fn` does something else in each call, and planning the kernel would not pay")
        if (library := load(program.dtype)) is None:
            raise Unsupported("The kernel could not be built with g++ or clang++")
        # A kernel without threads competes with all of torch's, of which about half pay off.
        if not library.has_threads and not estimate.kernel_pays(handicap=torch.get_num_threads() // 2 or 1):
            raise Unsupported("This compiler's kernel has one thread, and torch has many")
        return partial(backend.Kernel, library, program, flat)

    def _record(self, fn: Function, x: Tensor) -> Recording:
        history = self.history
        members = partial(self._points.members, fn)
        joins = self._cost.joins_members
        uses_scripts = self._is_loop and not torch_private.has_foreign_function_mode()
        if uses_scripts and (scripts := history.scripts.candidates(self._points, joins)):
            try:
                recording = self._watched(partial(follow, scripts, members, self._points))
            except Unsupported:
                self.undo_recording()
            else:
                history.scripts.misses = 0
                return recording
        with MATH_ATTENTION:
            recording, script = self._watched(partial(tape.record, members, self._points, x, joins))
        if self._is_loop:
            history.scripts.add(self._points, joins, script if uses_scripts else "it runs under a torch function mode")
        history.outputs = recording.program.size.outputs
        return recording

    def _watched(self, record: Callable[[Effects], T]) -> T:
        """Run ``fn`` on placeholders, and note what would have to be undone."""
        modules = modules_of(self._fn)
        self._effects = effects = Effects(self.device)
        effects.watch_flags(modules)
        if effects.has_forward_hooks:
            raise Unsupported("A module has a forward hook, which must see real tensors")
        if not self.history.is_pure:
            effects.watch_python(modules)
        with nesting, UNCOMPILED:
            result = record(effects)
        self.history.is_pure = not effects.has_changed_python()
        return result
