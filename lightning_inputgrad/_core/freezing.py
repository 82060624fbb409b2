"""Freezing parameters so that nothing done in evaluation reaches training."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._upstream import torch_private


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
class Thawed:
    """How a parameter would be without us."""

    parameter: nn.Parameter
    requires_grad: bool
    grad: Tensor | None

    def pending_grad(self) -> Tensor | None:
        """The gradient that was set aside, after whatever cast or move the parameter has had since."""
        if self.grad is None or self.grad.shape != self.parameter.shape:
            return None
        return self.grad.to(self.parameter.device, getattr(self.parameter, "grad_dtype", self.parameter.dtype))


class Freeze:
    """Freezes all parameters but those in ``patterns``, and puts every flag and pending gradient back afterwards."""

    def __init__(self, module: nn.Module, patterns: Sequence[str], wrapper: DistributedDataParallel | None) -> None:
        self._module, self._patterns, self._wrapper = module, patterns, wrapper
        self._hooks = ExitStack()
        self._hidden: set[int] = set()
        self.thawed: dict[int, Thawed] = {}

    def __enter__(self) -> "Freeze":
        kept = kept_parameters(self._module, self._patterns, self._wrapper)
        self.thawed = {
            id(parameter): Thawed(parameter, parameter.requires_grad, parameter.grad)
            for parameter in self._module.parameters()
        }
        with ExitStack() as undo:
            undo.push(self)
            for thawed in self.thawed.values():
                # Frozen parameters give up their gradient too: attack and saliency code calls `zero_grad()`.
                thawed.parameter.grad = None
                if thawed.parameter not in kept:
                    thawed.parameter.requires_grad = False  # lazy parameters refuse the method `requires_grad_`
                self.keep_from_ddp(thawed.parameter)
            undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()
        for thawed in self.thawed.values():
            if not thawed.parameter.is_leaf:  # an in-place write has given the frozen parameter a history
                thawed.parameter.detach_()
            thawed.parameter.requires_grad = thawed.requires_grad
            thawed.parameter.grad = thawed.pending_grad()
        self.thawed = {}

    def keep_from_ddp(self, parameter: nn.Parameter) -> None:
        """See to it that DDP does not take a backward pass into an unfrozen parameter for training."""
        if self._wrapper is not None and parameter.requires_grad and id(parameter) not in self._hidden:
            self._hidden.add(id(parameter))
            self._hooks.enter_context(_hidden_from_reducer(parameter, self._wrapper))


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
