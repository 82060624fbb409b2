"""Running ``fn`` on placeholders, in such a way that the run can be dropped and leaves no trace."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import is_
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils import seeding
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._protocol import Unsupported

T = TypeVar("T")
PLAIN_TYPES = (Tensor, nn.Parameter)


class Recording(NamedTuple):
    """A program, and the tensors that its constants stand for in this call."""

    program: Program
    constants: list[Tensor]


class Effects:
    """What a run of ``fn`` has drawn from random generators, and has set on its modules and in torch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states: list[tuple[seeding.Generator, Any]] = []
        self._contents: list[tuple[dict | list, dict | list]] = []
        self._modes: list[tuple[nn.Module, bool]] = []
        self._flags: list[tuple[Tensor, bool]] = []
        self._has_drawn = False
        # A run that fails half way does not reach the line that switches these back.
        self._grad_mode, self._default_dtype = torch.is_grad_enabled(), torch.get_default_dtype()

    def watch_flags(self, modules: list[nn.Module]) -> None:
        """The modes of the modules, and whether their weights train. Quick enough for every call."""
        submodules, parameters = torch_private.contents_of(modules)
        # A frozen TorchScript module has no mode.
        self._modes = [(module, module.training) for module in submodules if hasattr(module, "training")]
        self._flags = [(parameter, parameter.requires_grad) for parameter in parameters]

    def watch_python(self, modules: Iterable[nn.Module]) -> None:
        """No operation shows that NumPy or Python draws, or that an attribute is set. So this comes before the run."""
        self._states += [(generator, generator.get_state()) for generator in seeding.OUTSIDE_TORCH]
        self.watch_attributes({inner for outer in modules for inner in outer.modules()})

    def watch_attributes(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if not isinstance(module, nn.modules.lazy.LazyModuleMixin):  # what it sets cannot be taken back
                holders = (vars(module), *vars(module).values())
                self._contents += [(holder, holder.copy()) for holder in holders if type(holder) in (dict, list)]

    def has_changed_python(self) -> bool:
        if any(generator in seeding.OUTSIDE_TORCH and generator.get_state() != old for generator, old in self._states):
            return True
        return not all(_holds_the_same(holder, old) for holder, old in self._contents)

    def before_drawing(self, generators: Iterable[torch.Generator]) -> None:
        """Call before an operation draws from torch's global generators, or from these."""
        noted = [seeding.of_torch("the user's", generator) for generator in generators]
        if not self._has_drawn:
            self._has_drawn = True
            noted += seeding.torch_generators(self._device)
        self._states += [(generator, generator.get_state()) for generator in noted]

    def undo(self) -> None:
        torch.set_grad_enabled(self._grad_mode)
        torch.set_default_dtype(self._default_dtype)
        for module, training in self._modes:
            if module.training != training:
                module.training = training
        for parameter, requires_grad in self._flags:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
        for generator, state in reversed(self._states):
            generator.set_state(state)
        for holder, old in self._contents:
            if _holds_the_same(holder, old):
                continue
            if isinstance(holder, list):
                holder[:] = old
            else:
                holder.update(old)
                for key in holder.keys() - old:
                    del holder[key]


def _holds_the_same(holder: Any, old: Any) -> bool:
    if len(holder) != len(old):
        return False
    return all(map(is_, holder.values(), old.values()) if isinstance(holder, dict) else map(is_, holder, old))


class Recorder(torch_private.DispatchMode):
    """The guards of one run. What ``fn`` computes without its input is computed for real."""

    def __init__(self, effects: Effects) -> None:
        super().__init__()
        # The tensors that hold no real data.
        self.made: list[weakref.ref[Tensor]] = []
        self._effects = effects
        self._failure: str | None = None
        self._thread = threading.get_ident()
        # The storages of the real tensors that `fn` has made, and those of them that it has not used as constants.
        self._fresh: set[int] = set()
        self._writable: set[int] = set()
        # Each constant as it was used: its storage, its address, and a copy if NumPy could rewrite it unnoticed.
        self._uses: list[tuple[Tensor, Any, int, Tensor | None]] = []

    def fail(self, reason: str) -> NoReturn:
        # Kept, because `fn` may catch the exception and take another route than it would with real data.
        self._failure = self._failure or reason
        raise Unsupported(self._failure) from None

    def guarded(self, run: Callable[[], T]) -> T:
        """Raises ``Unsupported`` unless the recording holds. ``run`` must let go of its placeholders."""
        hook = register_module_buffer_registration_hook(self._refuse_buffer)
        try:
            # Activation checkpointing would run parts of `fn` again later, on placeholders.
            with torch.autograd.graph.disable_saved_tensors_hooks("saved tensors have hooks"), self:
                result = run()
        except Exception as error:
            # If the fault is in `fn` itself, the run on real data raises it again, unchanged.
            self.fail(f"`fn` raised {error!r} on a placeholder")
        finally:
            hook.remove()
        if self._failure:
            self.fail(self._failure)
        for tensor, storage, address, copy in self._uses:
            is_same = storage.resizable() if copy is None else torch.equal(tensor, copy)
            if not is_same or tensor.data_ptr() != address:
                self.fail("`fn` gives a tensor other data, or hands it to NumPy, after using it")
        for made in self.made:
            if made() is not None:
                self.fail("`fn` keeps an intermediate result, or returns one without a derivative")
        return result

    def use(self, tensor: Tensor) -> None:
        """Call when a real tensor meets a placeholder. Its data is read later, and must be the same then."""
        if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested:
            raise Unsupported("it uses a tensor subclass or a sparse tensor")
        storage = tensor.untyped_storage()
        if self._writable:
            self._writable.discard(torch_private.key_of(storage))
        copy = None
        if not storage.resizable():  # torch pins the size of memory that it has ever shared with NumPy
            with torch_private.without_dispatch_modes():
                copy = tensor.detach().clone()
        self._uses.append((tensor, storage, tensor.data_ptr(), copy))

    def check_grad_mode(self) -> None:
        """Call for each operation on a placeholder."""
        if not torch.is_grad_enabled() or torch_private.is_in_custom_forward():
            raise Unsupported("it runs under `no_grad` or in a custom autograd function")

    def run_for_real(self, func: Any, operation: torch_private.Operation, args: tuple, kwargs: dict[str, Any]) -> Any:
        if operation.is_view and operation.name != "lift_fresh":
            return func(*args, **kwargs)
        for position, name in operation.written:
            for target in tensors_among([args[position] if position < len(args) else kwargs.get(name)]):
                if storage_of(target) not in self._writable:
                    self.fail(f"{func}: it changes a tensor that `fn` did not make or has used already")
        if operation.is_random:
            self._effects.before_drawing(arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Generator))
        result = func(*args, **kwargs)
        if "empty" in operation.name and isinstance(result, Tensor):
            result.zero_()  # left-over NaNs would pass for computed ones
        given = set(map(storage_of, tensors_among((*args, *kwargs.values())))) if operation.name != "lift_fresh" else ()
        made = set(map(storage_of, tensors_among([result]))).difference(given)
        self._fresh |= made
        self._writable |= made
        return result

    def _refuse_buffer(self, module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if threading.get_ident() == self._thread:
            self.fail(f"`fn` assigns to the buffer {name!r}")


def tensors_among(args: Sequence[Any]) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif isinstance(arg, (list, tuple)):
            yield from tensors_among(arg)


def storage_of(tensor: Tensor) -> int:
    """The same for all tensors that share memory, for as long as one of them lives."""
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
    return torch_private.key_of(tensor.untyped_storage()) if is_plain else id(tensor)
