"""Random numbers for an evaluation: apart from training's, different for each batch, and repeatable on request."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pytorch_lightning import Trainer

from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._upstream import lightning_private
from lightning_inputgrad._utils.seeding import Generator, global_generators, restoring

# By the generator's name.
States = dict[str, Any]
_SEEDINGS_ALWAYS_WATCHED = 8


class RandomNumbers(Participant):
    """Sets the program's generators aside while an evaluation draws. Even starting a loader draws a number.

    A validation in ``fit`` is seeded from each generator's origin, which is its state when training starts, and from
    the step. So ranks and fits differ as their generators do, and a resumed run validates as the whole one would. A
    ``seed`` takes the place of both.

    With a ``seed``, or if the ranks deal out the batches of one process, each batch is seeded from its number too.
    """

    def __init__(self, trainer: Trainer, seed: int | None, ordered: bool) -> None:
        super().__init__(trainer)
        self._seed, self._ordered = seed, ordered
        self._sets_aside = seed is not None or trainer.state.fn == "fit"
        self._seeds_batches = seed is not None or (ordered and trainer.world_size > 1)
        self._origins = _Origins()
        # The states to come back to, while a run or a batch has its own.
        self._outside_run: States = {}
        self._outside_batch: States = {}
        self._seen_by_start_hooks: States = {}

    def around_load_checkpoint(self, proceed: Proceed, *args: Any, **kwargs: Any) -> None:
        self._origins.follow(self._generators())
        proceed(*args, **kwargs)
        self._origins.last_seen = self._states()  # a state from a checkpoint is not the one with which its run began

    def around_trainer_call(self, proceed: Proceed) -> Any:
        self._origins.follow(self._generators())
        result = proceed()
        if self._seed is None:
            self._origins.move_on(self._generators())
        return result

    def around_training_batch(self, proceed: Proceed, fetcher: Any) -> None:
        if self._origins.last_seen:
            # Only its state tells that a hook has seeded it since. Torch's has moved with the loader anyway.
            self._origins.follow([generator for generator in self._generators() if generator.initial_seed is None])
            self._origins.last_seen = {}
        proceed(fetcher)

    def around_run(self, proceed: Proceed) -> Any:
        with self._set_aside("run"):
            try:
                return proceed()
            finally:
                self._end_batch()

    def around_setup_data(self, proceed: Proceed) -> None:
        if self._outside_run:
            proceed()
            return
        with self._set_aside("loaders"):  # `fit` without a sanity check requests them before any run
            proceed()
            self._origins.note_draws(self._generators())

    def around_start_hooks(self, proceed: Proceed) -> None:
        # Reading NumPy's state takes as long as a small step.
        hook = f"on_{lightning_private.hook_prefix(self.stage)}_start"
        if self._outside_run and lightning_private.has_user_hook(self.trainer, hook):
            self._seen_by_start_hooks = self._states()
        proceed()
        if self._seeds_batches and not self._sets_aside:
            self._origins.follow(self._generators())

    def seed_batch(self, loader: int, number: int, purpose: str = "loading") -> None:
        """Give the loading of a batch, or its step, the numbers that are its own on whichever rank it runs."""
        if self._seeds_batches:
            self._set_states(self._outside_batch)
            self._outside_batch = self._outside_batch or self._states()
            self._reseed((purpose, loader, number))

    def around_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        if not self._seeds_batches:
            proceed(batch, index, loader, iterator)
            return
        self._origins.note_draws(self._generators() if self._outside_batch else [])
        number = index if self._ordered else index * self.trainer.world_size + self.trainer.global_rank
        self.seed_batch(loader, number, "step")
        proceed(batch, index, loader, iterator)
        self._origins.note_draws(self._generators())
        self._end_batch()  # a stream that every rank reads must go on from the same state

    def around_epoch_end(self, proceed: Proceed) -> Any:
        self._end_batch()
        return proceed()

    def around_checkpoint(self, proceed: Proceed, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with restoring(self._generators() if self._outside_run else ()):
            self._set_states(self._outside_run)
            return proceed(*args, **kwargs)

    def around_end_hooks(self, proceed: Proceed) -> None:
        """These hooks save checkpoints and set seeds, so they get the program's generators."""
        outside, self._outside_run = self._outside_run, {}
        if outside:
            self._origins.note_draws(self._generators())
        self._set_states(outside)
        proceed()
        for generator in self._generators() if self._seen_by_start_hooks else ():
            # A hook that puts back what it saved at the start means to leave the generator as it was.
            seen = self._seen_by_start_hooks.get(generator.name)
            if seen is not None and generator.name in outside and generator.get_state() == seen:
                generator.set_state(outside[generator.name])

    @contextmanager
    def _set_aside(self, purpose: str) -> Iterator[None]:
        if not self._sets_aside:
            yield
            return
        outer, self._outside_run = self._outside_run, self._states()
        try:
            self._reseed(purpose)
            yield
        finally:
            self._set_states(self._outside_run)
            self._outside_run = outer

    def _end_batch(self) -> None:
        if self._outside_batch:
            self._set_states(self._outside_batch)
            self._outside_batch = {}

    def _reseed(self, label: object) -> None:
        trainer = self.trainer
        if self._seed is None:
            position = trainer.current_epoch, trainer.fit_loop.total_batch_idx, trainer.sanity_checking
            self._origins.reseed(self._generators(), (label, position))
        else:
            for generator in self._generators():
                # Without the index of a GPU, which differs between the ranks.
                generator.seed(_hashed(generator.name.partition(":")[0], self._seed, label))

    def _generators(self) -> list[Generator]:
        return global_generators(self.trainer.strategy.root_device)

    def _states(self) -> States:
        return {generator.name: generator.get_state() for generator in self._generators()}

    def _set_states(self, states: States) -> None:
        for generator in self._generators() if states else ():
            if generator.name in states:
                generator.set_state(states[generator.name])


class _Origins:
    """The states from which an evaluation's seeds follow, and whether it has made use of them."""

    def __init__(self) -> None:
        # Empty once training has begun, after which the origins stay.
        self.last_seen: States = {}
        self._digests: dict[str, int] = {}
        # The state after the last seeding, of each generator that is not known to be in use.
        self._seeded: States = {}
        self._in_use: set[str] = set()
        self._seedings = 0

    def follow(self, generators: list[Generator]) -> None:
        """Take the state of each generator that has changed since it was last seen."""
        for generator in generators:
            if (state := generator.get_state()) != self.last_seen.get(generator.name):
                self.last_seen[generator.name], self._digests[generator.name] = state, _hashed(state)

    def reseed(self, generators: list[Generator], label: object) -> None:
        # Looking for draws costs two states. A program that draws at all shows that early, so we look ever more seldom.
        self._seedings += 1
        is_watched = self._seedings <= _SEEDINGS_ALWAYS_WATCHED or self._seedings.bit_count() == 1
        self._seeded = {}
        for generator in generators:
            name = generator.name
            if name not in self._digests:  # a GPU that has come into use since
                self._digests[name] = _hashed(generator.get_state())
            last_seed = generator.initial_seed and generator.initial_seed()
            generator.seed(_hashed(name, self._digests[name], last_seed, label))
            if is_watched and name not in self._in_use:
                self._seeded[name] = generator.get_state()

    def note_draws(self, generators: list[Generator]) -> None:
        for generator in generators:
            if generator.name in self._seeded and generator.get_state() != self._seeded.pop(generator.name):
                self._in_use.add(generator.name)

    def move_on(self, generators: list[Generator]) -> None:
        """If nothing else has moved a generator, the next Trainer call would evaluate with the same numbers."""
        for generator in generators:
            if generator.name in self._in_use and _hashed(generator.get_state()) == self._digests[generator.name]:
                generator.seed(_hashed(self._digests[generator.name]))


def _hashed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")
