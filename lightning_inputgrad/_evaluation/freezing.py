"""Freezes the parameters, so that an evaluation builds no graph for them and leaves no gradient for training.

Some programs do train during an evaluation. An optimizer that is built or zeroed there *thaws* its parameters until the
step ends. After any other backward pass, a frozen parameter gets a stand-in for its gradient, which raises if it is
read. So no program silently trains on a missing gradient.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import FrameType
from weakref import WeakValueDictionary

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._evaluation import watching
from lightning_inputgrad._evaluation.flag_readings import FlagReadings
from lightning_inputgrad._evaluation.stand_in import MissingGradient
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._upstream.torch_private import BackwardPass
from lightning_inputgrad._utils.graph import nodes_behind

# Writes the flag without being taken for the program's own choice.
_set_flag = Tensor.requires_grad.__set__  # type: ignore[attr-defined]


def parse_patterns(keep_trainable: str | Iterable[str]) -> tuple[str, ...]:
    is_collection = isinstance(keep_trainable, Iterable) and not isinstance(keep_trainable, (str, Tensor))
    patterns = tuple(keep_trainable) if is_collection else (keep_trainable,)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                "Expected `keep_trainable` to hold glob patterns of parameter names, such as ['head.*'], "
                f"but got {type(pattern).__name__}."
            )
    return tuple(map(str, patterns))


def kept_parameters(
    module: nn.Module, patterns: Sequence[str], wrapper: DistributedDataParallel | None
) -> set[nn.Parameter]:
    """The parameters that ``patterns`` name. Raises if they cannot stay trainable."""
    if not patterns:
        return set()
    if wrapper is not None and wrapper.static_graph:
        raise ValueError(
            "`keep_trainable` cannot be combined with `static_graph=True`: DDP would count a backward pass in "
            "evaluation as training, and the ranks' weights would drift apart. Remove one of the two options."
        )
    named = dict(module.named_parameters(remove_duplicate=False))
    # A pattern must keep matching when its submodule is compiled.
    named |= {name.replace(f"{torch_private.COMPILED_CHILD}.", ""): parameter for name, parameter in named.items()}
    kept: set[nn.Parameter] = set()
    for pattern in patterns:
        matches = [parameter for name, parameter in named.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(
                f"The `keep_trainable` pattern {pattern!r} matches no parameter. Patterns match whole names, so "
                f"write 'head.*' for a submodule. The first names are: {list(named)[:20]}."
            )
        kept.update(matches)
    return kept


@dataclass
class Original:
    """How a parameter would be without us."""

    parameter: nn.Parameter
    requires_grad: bool
    grad: Tensor | None

    def has_no_other_grad(self) -> bool:
        """Whether a hook that reads ``.grad`` can only mean training's, because the evaluation has made none."""
        return self.parameter.grad is None and not self.parameter.requires_grad

    def restore(self) -> None:
        parameter = self.parameter
        if not parameter.is_leaf:  # an in-place write has given the frozen parameter a history
            parameter.detach_()
        parameter.requires_grad = self.requires_grad
        if self.grad is None or self.grad.shape != parameter.shape:
            parameter.grad = None
        else:  # a hook may have cast or moved the model
            parameter.grad = self.grad.to(parameter.device, getattr(parameter, "grad_dtype", parameter.dtype))

    @contextmanager
    def with_users_flag(self) -> Iterator[None]:
        actual = self.parameter.requires_grad
        _set_flag(self.parameter, self.requires_grad)
        try:
            yield
        finally:
            _set_flag(self.parameter, actual)


class Freeze:
    """Freezes all parameters but those in ``patterns``, inside its ``with`` block.

    ``originals`` holds each flag and pending gradient as it would be without us, and the exit puts those back.
    ``watching.py`` calls the ``note_*`` methods when the program reads or sets a flag, or copies a parameter.
    """

    def __init__(self, module: nn.Module, patterns: Sequence[str], wrapper: DistributedDataParallel | None) -> None:
        self._module = module
        self._patterns = patterns
        self._wrapper = wrapper
        self._undo = ExitStack()
        self._is_detaching_numpy = False
        self.readings = FlagReadings(has_chosen=bool(patterns))
        # All of these go by the id of a parameter.
        self.originals: dict[int, Original] = {}
        self._copies: WeakValueDictionary[int, nn.Parameter] = WeakValueDictionary()
        self._frozen_by_program: set[int] = set()
        self._hidden_from_ddp: set[int] = set()
        # Each with the number of the first autograd node that was recorded after its thaw.
        self._thawed: dict[int, tuple[nn.Parameter, int]] = {}

    def __enter__(self) -> "Freeze":
        kept = kept_parameters(self._module, self._patterns, self._wrapper)
        self.originals = {
            id(parameter): Original(parameter, parameter.requires_grad, parameter.grad)
            for parameter in self._module.parameters()
        }
        with ExitStack() as undo:
            watching.active.freezes.append(self)
            undo.callback(watching.active.freezes.remove, self)
            undo.callback(self._restore)
            for original in self.originals.values():
                # Frozen parameters give up their gradient too: attack and saliency code calls `zero_grad()`.
                original.parameter.grad = None
                if not kept or original.parameter not in kept:
                    _set_flag(original.parameter, False)
            undo.enter_context(watching.WATCHING)
            self._undo = undo.pop_all()
        for parameter in kept:
            self._keep_from_ddp(parameter)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _restore(self) -> None:
        self._wrapper = None
        for copy in list(self._copies.values()) if self._copies else ():
            if self.is_users_trainable(copy) and copy.is_leaf:
                _set_flag(copy, True)
            if isinstance(copy.grad, MissingGradient):
                copy.grad = None
        originals = self.originals
        self.originals = {}
        self._thawed = {}
        failures = []
        for original in originals.values():
            try:
                original.restore()
            except Exception as error:  # which must not leave the others frozen
                failures.append(error)
        if failures:
            raise failures[0]

    def refreeze(self) -> None:
        """End the thaw that an optimizer has caused."""
        if self._thawed:
            with torch_private.without_function_modes():
                while self._thawed:
                    _set_flag(self._thawed.popitem()[1][0], False)

    def is_thawed(self, parameter: Tensor) -> bool:
        return id(parameter) in self._thawed

    def would_train(self, parameter: Tensor) -> bool:
        """Whether the parameter, or the one that it is a copy of, was trainable before we froze it."""
        original = self.originals.get(id(parameter))
        return id(parameter) in self._copies if original is None else original.requires_grad

    def is_users_trainable(self, parameter: Tensor) -> bool:
        """Whether it would be trainable now without us. Writing back a ``False`` that came from us is no choice."""
        is_frozen_by_choice = (
            id(parameter) in self._frozen_by_program and id(parameter) not in self.readings.ever_misread
        )
        return self.would_train(parameter) and not is_frozen_by_choice

    def detach_for_numpy(self) -> None:
        """From now on, results may have a graph that they would not have on stock Lightning."""
        if not self._is_detaching_numpy:
            self._is_detaching_numpy = True
            self._undo.enter_context(watching.DETACHING_NUMPY)

    # --- What the program does to the parameters ---

    def note_flag(self, parameter: nn.Parameter, requires_grad: bool) -> None:
        self.readings.note_decision(parameter)
        if requires_grad:
            self._frozen_by_program.discard(id(parameter))
            self._keep_from_ddp(parameter)
        else:
            self._frozen_by_program.add(id(parameter))

    def note_copy(self, parameter: nn.Parameter, copy: nn.Parameter) -> None:
        # The copy takes over what we know of the parameter. Its id may have been that of an earlier copy.
        for ids in (self._frozen_by_program, self.readings.ever_misread):
            ids.discard(id(copy))
            if id(parameter) in ids:
                ids.add(id(copy))
        if self.would_train(parameter):
            self._copies[id(copy)] = copy

    def note_reading(self, parameter: nn.Parameter, flag: bool, frame: FrameType) -> bool:
        """The program has read ``flag`` in ``frame``. Returns what it is to be told."""
        if not self.would_train(parameter):
            if flag:
                self.readings.note_trainable(parameter)
            return flag
        if id(parameter) in self._frozen_by_program or parameter.requires_grad:
            return flag
        # Programs choose what to train by the flag. In these two cases we know that, and let them have it.
        if id(parameter) in self._copies or watching.is_building_optimizer(frame):
            self.thaw([parameter])
        if flag or parameter.requires_grad:
            return True
        self.readings.note_frozen(parameter, frame)
        return False

    def thaw(self, parameters: Iterable[nn.Parameter]) -> None:
        has_static_graph = self._wrapper is not None and self._wrapper.static_graph
        for parameter in parameters:
            self.readings.note_decision(parameter)
            if not self.would_train(parameter) or id(parameter) in self._frozen_by_program:
                continue
            if not parameter.requires_grad and not (has_static_graph and id(parameter) in self.originals):
                self.detach_for_numpy()
                _set_flag(parameter, True)
                self._keep_from_ddp(parameter)
                self._thawed[id(parameter)] = parameter, torch_private.next_node_number()

    def mark_missing_gradients(self, backward_pass: BackwardPass) -> None:
        """Give a stand-in to each parameter whose gradient this backward pass may have lacked because of us."""
        trainable = [original.parameter for original in self.originals.values() if original.requires_grad]
        trainable += self._copies.values()
        # A program that has frozen some and trains others has made its choice.
        has_chosen = bool(self._frozen_by_program) and any(parameter.requires_grad for parameter in trainable)
        outputs = [output for output in backward_pass.outputs if isinstance(output, Tensor)]
        oldest = min(map(torch_private.node_number, nodes_behind(*outputs)), default=None) if self._thawed else None
        for parameter in trainable:
            if parameter.requires_grad:
                # It was still frozen when part of the graph was recorded.
                is_missing = oldest is not None and oldest < self._thawed.get(id(parameter), (None, 0))[1]
            else:
                is_missing = not (has_chosen and id(parameter) in self._frozen_by_program)
            if is_missing and not nn.parameter.is_lazy(parameter):
                MissingGradient.attach_to(parameter)

    def _keep_from_ddp(self, parameter: nn.Parameter) -> None:
        """See to it that DDP does not take a backward pass into an unfrozen parameter for training."""
        is_new = id(parameter) in self.originals and id(parameter) not in self._hidden_from_ddp
        if self._wrapper is not None and is_new and parameter.requires_grad:
            self._hidden_from_ddp.add(id(parameter))
            self._undo.enter_context(_hidden_from_reducer(parameter, self._wrapper))


@contextmanager
def _hidden_from_reducer(parameter: nn.Parameter, wrapper: DistributedDataParallel) -> Iterator[None]:
    """Take ``.grad`` away for the moment in which DDP's hook looks at it.

    Otherwise DDP notes the parameter as used, and fails in the next training step that leaves it without a gradient.
    """
    held: list[Tensor | None] = []

    def hide(_: Tensor) -> None:
        if wrapper.static_graph:
            raise RuntimeError(
                "A hook has unfrozen a parameter, and `backward()` has reached it in evaluation. With "
                "`static_graph=True` the ranks' weights would drift apart. Use `torch.autograd.grad`, or remove "
                "that option."
            )
        held.append(parameter.grad)
        parameter.grad = None

    def show(*_: object) -> None:
        if held:
            parameter.grad = held.pop()

    accumulator = get_gradient_edge(parameter).node
    with parameter.register_post_accumulate_grad_hook(hide), accumulator.register_hook(show):
        yield
