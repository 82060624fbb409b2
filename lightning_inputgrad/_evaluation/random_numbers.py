"""Seeds an evaluation and each of its batches, where an option asks for it.

Without ``seed`` this takes no part in a fit, which draws exactly what it draws on stock Lightning.
"""

import hashlib
from typing import Any

from pytorch_lightning import Trainer

from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.seeding import Generator, global_generators, restoring

# By the generator's name.
States = dict[str, Any]


class RandomNumbers(Participant):
    """Gives each batch random numbers that follow from its number, on whichever rank it runs.

    With a ``seed``, the program's generators are set aside from the moment the loaders start until the ``on_*_end``
    hooks. The loaders are still *requested* on the program's generators: a model that calls ``random_split`` in
    ``train_dataloader`` and in ``val_dataloader`` needs both to see the same state.

    Without a ``seed`` it serves ``ordered=True``, where equally seeded ranks would give neighbouring batches the same
    noise. The seeds then follow from the generators' states.
    """

    def __init__(self, trainer: Trainer, seed: int | None, ordered: bool) -> None:
        super().__init__(trainer)
        self.seed = seed
        self._ordered = ordered
        self._is_running = False
        # The states to come back to, while a run or a batch has its own.
        self._outside_run: States = {}
        self._outside_batch: States = {}
        self._seen_by_start_hooks: States = {}
        # Without a `seed`: for each generator, the number from which its seeds follow.
        self._origins: dict[str, int] = {}

    def around_run(self, proceed: Proceed) -> Any:
        # The batch size finder starts runs from inside a hook of a run.
        outer = self._is_running, self._outside_run
        self._is_running = True
        self._outside_run = {}
        try:
            return proceed()
        finally:
            self._end_batch()
            self._set_states(self._outside_run)
            self._is_running, self._outside_run = outer

    def around_reset(self, proceed: Proceed) -> None:
        if self.seed is not None and self._is_running:
            self._outside_run = self._outside_run or self._states()
            self._reseed("run")
        proceed()

    def around_validation_start(self, proceed: Proceed) -> None:
        # Reading NumPy's state takes as long as a small step, so it is read only for a hook of the user's.
        hook = f"on_{lightning_private.hook_prefix(self.stage)}_start"
        if self._outside_run and lightning_private.has_user_hook(self.trainer, hook):
            self._seen_by_start_hooks = self._states()
        proceed()
        if self.seed is None:
            self._origins = {name: _hashed(state) for name, state in self._states().items()}

    def seed_batch(self, loader: int, number: int, purpose: str) -> None:
        """Seed the loading of a batch, or its step."""
        self._set_states(self._outside_batch)
        self._outside_batch = self._outside_batch or self._states()
        self._reseed((purpose, loader, number))

    def around_validation_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        number = index if self._ordered else index * self.trainer.world_size + self.trainer.global_rank
        self.seed_batch(loader, number, "step")
        proceed(batch, index, loader, iterator)
        self._end_batch()  # a stream that every rank reads must go on from the same state

    def around_validation_epoch_end(self, proceed: Proceed) -> Any:
        self._end_batch()
        if self.seed is None:  # otherwise the next evaluation would repeat this one's noise
            self._reseed("after the batches")
        return proceed()

    def around_save_checkpoint(self, proceed: Proceed, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with restoring(self._generators() if self._outside_run else ()):
            self._set_states(self._outside_run)
            return proceed(*args, **kwargs)

    def around_validation_end(self, proceed: Proceed) -> None:
        """These hooks save checkpoints and set seeds, so they get the program's generators."""
        outside = self._outside_run
        self._outside_run = {}
        self._set_states(outside)
        proceed()
        # A hook that puts back the state that it saved at the start would hand our seeded one to training.
        for generator in self._generators() if self._seen_by_start_hooks else ():
            if generator.name in outside and generator.get_state() == self._seen_by_start_hooks.get(generator.name):
                generator.set_state(outside[generator.name])

    def _end_batch(self) -> None:
        self._set_states(self._outside_batch)
        self._outside_batch = {}

    def _reseed(self, label: object) -> None:
        for generator in self._generators():
            # The index of a GPU is left out, because it differs between the ranks.
            kind = generator.name.partition(":")[0]
            origin = self._origins.get(generator.name) if self.seed is None else self.seed
            generator.seed(_hashed(kind, origin, label))

    def _generators(self) -> list[Generator]:
        return global_generators(self.trainer.strategy.root_device)

    def _states(self) -> States:
        return {generator.name: generator.get_state() for generator in self._generators()}

    def _set_states(self, states: States) -> None:
        for generator in self._generators() if states else ():
            if generator.name in states:
                generator.set_state(states[generator.name])


def _hashed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")
