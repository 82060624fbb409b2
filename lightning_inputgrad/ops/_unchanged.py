"""Lets ``check`` and ``explain`` run ``fn`` many times, and leave the model and the generators as they were."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from lightning_inputgrad._utils import seeding
from lightning_inputgrad.ops._forward.effects import Effects
from lightning_inputgrad.ops._history import modules_of


class Unchanged(TorchFunctionMode):
    """Puts back the state of each module and each generator that ``fn`` uses inside the block.

    ``dtypes`` are those of all results so far. Under autocast they are coarser than those of the input and the output.
    """

    def __init__(self, fn: Any, device: torch.device) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        self._fn = fn
        self._device = device
        self._stack = ExitStack()
        self._generators: set[torch.Generator] = set()

    def __enter__(self) -> "Unchanged":
        self._stack.enter_context(seeding.restoring(seeding.global_generators(self._device)))
        self._stack.enter_context(self.restoring_modules(with_parameters=True))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._stack.close()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if (generator := (kwargs or {}).get("generator")) is not None and generator not in self._generators:
            self._generators.add(generator)
            self._stack.enter_context(seeding.restoring([seeding.of_torch("the user's", generator)]))
        result = func(*args, **kwargs or {})
        if type(result) is Tensor and result.requires_grad:
            self.dtypes.add(result.dtype)
        return result

    @contextmanager
    def restoring_modules(self, with_parameters: bool = False) -> Iterator[None]:
        """Also for use around each call, so that running statistics and counters do not make two calls differ."""
        effects = Effects(self._device)
        seen: set[nn.Module] = set()
        # Each tensor, an alias of the memory that it had, and a copy of that.
        saved: list[tuple[Tensor, Tensor, Tensor]] = []

        def watch(outer: nn.Module, _: Any = None) -> None:
            modules = set() if outer in seen else set(outer.modules()) - seen
            seen.update(modules)
            effects.watch_attributes(modules)
            for module in modules:
                for tensor in (*module.buffers(False), *(module.parameters(False) if with_parameters else ())):
                    if not (nn.parameter.is_lazy(tensor) or tensor.is_inference()):
                        saved.append((tensor, tensor.data, tensor.data.clone()))

        for module in modules_of(self._fn):
            watch(module)
        with register_module_forward_pre_hook(watch):
            try:
                yield
            finally:
                effects.undo()
                for tensor, data, old in saved:  # past the version counter, which a pending backward pass would check
                    tensor.data = data.copy_(old)
