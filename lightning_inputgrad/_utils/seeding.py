"""Streams of random numbers that leave the global generators as they were."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


def _set_torch_state(state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _numpy_state() -> tuple:
    kind, keys, *rest = np.random.get_state()
    return kind, tuple(keys.tolist()), *rest  # type: ignore[attr-defined]


# Their states are plain values, which compare with `==` and pickle.
_ON_CPU = (
    _Generator(lambda: bytes(torch.get_rng_state().tolist()), _set_torch_state, torch.default_generator.manual_seed),
    _Generator(_numpy_state, np.random.set_state, lambda seed: np.random.seed(seed % 2**32)),
    _Generator(random.getstate, random.setstate, random.seed),
)


def _on_accelerators(device: torch.device) -> Iterator[_Generator]:
    for kind in {device.type, "cuda" if torch.cuda.is_initialized() else "cpu"}:
        module = getattr(torch, kind, None)
        if hasattr(module, "get_rng_state"):
            names = "get_rng_state", "set_rng_state", "manual_seed"
            yield _Generator(*(getattr(module, f"{name}_all", getattr(module, name)) for name in names))


@contextmanager
def _reseeded(generators: tuple[_Generator, ...], seed_for: Callable[[_Generator], int]) -> Iterator[None]:
    with ExitStack() as stack:
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.seed(seed_for(generator))
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global CPU generators of torch, NumPy and Python inside the block only."""
    with _reseeded(_ON_CPU, lambda _: seed):
        yield


@contextmanager
def side_stream(position: tuple, device: torch.device) -> Iterator[None]:
    """Draw numbers that depend only on the user's seed and on ``position``, on every device."""
    # Unlike the state, the seed is the same after resuming.
    seed, generators = torch.initial_seed(), (*_ON_CPU, *_on_accelerators(device))
    # Only torch remembers its seed. One this large is torch's own pick, and the user may have seeded the others.
    is_chosen = seed < 2**32

    def seed_for(generator: _Generator) -> int:
        origin = seed if is_chosen or generator not in _ON_CPU[1:] else generator.get_state()
        # Equal seeds would give torch and NumPy the same bits.
        digest = hashlib.sha256(repr((origin, position, generator is _ON_CPU[1])).encode()).digest()
        return int.from_bytes(digest[:7], "little")

    with _reseeded(generators, seed_for):
        yield


def cpu_states() -> list[Any]:
    return [generator.get_state() for generator in _ON_CPU]


@contextmanager
def drawing_from(states: list[Any], advance: bool) -> Iterator[None]:
    """Draw what a process with these ``cpu_states`` would. With ``advance``, generators that were there move on."""
    with ExitStack() as stack:
        for generator, state in zip(_ON_CPU, states, strict=True):
            if (current := generator.get_state()) != state or not advance:
                stack.callback(generator.set_state, current)
                generator.set_state(state)
        yield
