"""Putting back the random numbers that ``fn`` drew, so that it draws them again if autograd takes over."""

from collections.abc import Iterable

import torch

from lightning_inputgrad._utils import seeding


class Draws:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # No operation shows that NumPy or Python draws, so they are noted at once.
        self._states = [(generator, generator.get_state()) for generator in seeding.OUTSIDE_TORCH]
        self._has_drawn = False

    def note(self, generators: Iterable[torch.Generator]) -> None:
        """Call before an operation draws from the global generators, or from these."""
        noted = [seeding.of_torch("the user's", generator) for generator in generators]
        if not self._has_drawn:
            self._has_drawn = True
            noted += seeding.global_generators(self._device)
        self._states += [(generator, generator.get_state()) for generator in noted]

    def rewind(self) -> None:
        for generator, state in reversed(self._states):
            generator.set_state(state)
