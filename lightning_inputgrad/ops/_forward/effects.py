"""Takes back what a run of ``fn`` has changed, so that it can run again as if for the first time.

A recording may fail half way, and ``fn`` then runs once more on real data. Both runs must draw the same random numbers
and find the model in the same state.
"""

from collections.abc import Iterable
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils import seeding


class Effects:
    """What a run of ``fn`` has drawn from random generators, and has set on its modules and in torch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states: list[tuple[seeding.Generator, Any]] = []
        self._contents: list[tuple[dict | list, dict | list]] = []
        self._modes: list[tuple[nn.Module, bool]] = []
        self._flags: list[tuple[Tensor, bool]] = []
        self._has_drawn = False
        self.has_forward_hooks = False
        # A run that fails half way does not reach the line that switches these back.
        self._grad_mode = torch.is_grad_enabled()
        self._default_dtype = torch.get_default_dtype()

    def watch_flags(self, modules: list[nn.Module]) -> None:
        """The modes of the modules, and whether their weights train. Quick enough for every call."""
        submodules, parameters = torch_private.contents_of(modules)
        self.has_forward_hooks = torch_private.has_forward_hooks(submodules)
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
