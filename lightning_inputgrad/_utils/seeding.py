"""The global random generators of torch, NumPy and Python, behind one interface."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Generator(NamedTuple):
    """Its states are plain values, which compare with ``==`` and pickle."""

    name: str
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


def _as_bytes(state: Tensor) -> bytes:
    return state.numpy().tobytes()


def _as_tensor(state: bytes) -> Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def of_torch(name: str, generator: torch.Generator) -> Generator:
    if generator.device.type == "cuda" and hasattr(generator, "graphsafe_get_state"):
        # A second handle on the same state. Seeding the first would also reset cuDNN's dropout for RNNs.
        generator = generator.graphsafe_get_state()
    return Generator(
        name,
        lambda: _as_bytes(generator.get_state()),
        lambda state: generator.set_state(_as_tensor(state)),
        generator.manual_seed,
    )


def _with_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


OUTSIDE_TORCH = (
    Generator(
        "numpy",
        lambda: _with_lists(np.random.get_state(legacy=False)),
        np.random.set_state,
        lambda seed: np.random.seed(seed % 2**32),
    ),
    Generator("python", random.getstate, random.setstate, random.seed),
)
_ON_CPU = (of_torch("cpu", torch.default_generator), *OUTSIDE_TORCH)


def global_generators(device: torch.device) -> list[Generator]:
    return [*torch_generators(device), *OUTSIDE_TORCH]


def own_generators(device: torch.device) -> list[Generator]:
    """Those of the host and of ``device``. The list has the same form on every rank."""
    own_names = (str(device), device.type)
    return [*_ON_CPU, *(generator for generator in torch_generators(device)[1:] if generator.name in own_names)]


def torch_generators(device: torch.device) -> list[Generator]:
    """Those of the host, of each GPU if CUDA is in use, and of ``device``."""
    generators = [_ON_CPU[0]]
    if torch.cuda.is_initialized():
        generators += [of_torch(f"cuda:{index}", gpu) for index, gpu in enumerate(torch.cuda.default_generators)]
    return generators + _of_other_accelerator(device)


@cache
def _of_other_accelerator(device: torch.device) -> list[Generator]:
    module: Any = getattr(torch, device.type, None)
    if device.type == "cuda" or not hasattr(module, "get_rng_state"):
        return []
    return [
        Generator(
            device.type,
            lambda: _as_bytes(module.get_rng_state()),
            lambda state: module.set_rng_state(_as_tensor(state)),
            module.manual_seed,
        )
    ]


@contextmanager
def restoring(generators: Iterable[Generator]) -> Iterator[None]:
    with ExitStack() as stack:
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global CPU generators inside the block only."""
    with restoring(_ON_CPU):
        for generator in _ON_CPU:
            generator.seed(seed)
        yield


def cpu_states() -> list[Any]:
    return [generator.get_state() for generator in _ON_CPU]


@contextmanager
def drawing_from(states: list[Any]) -> Iterator[None]:
    """Inside the block, draw what a process with these ``cpu_states`` would."""
    with restoring(_ON_CPU):
        for generator, state in zip(_ON_CPU, states, strict=True):
            generator.set_state(state)
        yield
