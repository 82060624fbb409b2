"""Random numbers for validation in ``fit``."""

import hashlib
from typing import Any

from pytorch_lightning import Trainer
from typing_extensions import override

from lightning_inputgrad._adapters.participant import Participant, Proceed
from lightning_inputgrad._utils.patching import replaced
from lightning_inputgrad._utils.seeding import Generator, global_generators, restoring

# By the generator's name.
States = dict[str, Any]


class RandomNumbers(Participant):
    """Gives each validation a random sequence of its own. Even starting a loader would draw one of training's numbers.

    Each generator is seeded from its origin, which is its state when training starts, and from the step. So ranks and
    fits differ as their generators do, and a resumed run validates as the whole one would.
    """

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._origins: States = {}
        self._before_loading: States = {}
        self._loaded: States = {}
        self._has_trained = False
        # While a validation runs: training's states, its own first ones, and those that its start hooks may save.
        self._set_aside: States = {}
        self._seeded: States = {}
        self._seen_by_hooks: States = {}
        self._used_in_validation: set[str] = set()

    @override
    def around_load_checkpoint(self, proceed: Proceed, *args: Any, **kwargs: Any) -> None:
        self._before_loading = self._states()
        proceed(*args, **kwargs)
        self._loaded = self._states()

    @override
    def around_trainer_call(self, proceed: Proceed) -> Any:
        for generator in self._generators():
            self._take_origin(generator)
        result = proceed()
        for generator in self._generators():
            # If training has not moved it, the next fit would validate with the same numbers.
            if generator.name in self._used_in_validation and generator.get_state() == self._origins[generator.name]:
                generator.seed(self._seed_for(generator, "the next fit"))
        return result

    @override
    def around_training_batch(self, proceed: Proceed, fetcher: Any) -> None:
        if not self._has_trained:
            self._has_trained = True
            for generator in self._generators():
                if generator.initial_seed is None:  # only its state tells that a hook has seeded it since
                    self._take_origin(generator)
        proceed(fetcher)

    @override
    def around_run(self, proceed: Proceed) -> Any:
        trainer = self.trainer
        position = trainer.current_epoch, trainer.fit_loop.total_batch_idx, trainer.sanity_checking
        with replaced(self, "_set_aside", self._states()), replaced(self, "_seen_by_hooks", {}):
            try:
                for generator in self._generators():
                    generator.seed(self._seed_for(generator, position))
                self._seeded = self._states()
                return proceed()
            finally:
                self._set_states(self._set_aside)

    @override
    def around_start_hooks(self, proceed: Proceed) -> None:
        self._seen_by_hooks = self._states()
        proceed()

    @override
    def around_checkpoint(self, proceed: Proceed, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with restoring(self._generators() if self._set_aside else ()):
            self._set_states(self._set_aside)
            return proceed(*args, **kwargs)

    @override
    def around_end_hooks(self, proceed: Proceed) -> None:
        """These hooks save checkpoints and set seeds, so they get training's generators."""
        last, training, self._set_aside = self._states(), self._set_aside, {}
        self._used_in_validation |= {name for name, state in self._seeded.items() if last[name] != state}
        self._set_states(training)
        proceed()
        for name, state in self._states().items():
            # A hook that puts back what it saved at the start means to leave training as it was.
            if name in training and self._seen_by_hooks.get(name) == state:
                self._set_states({name: training[name]})

    def _generators(self) -> list[Generator]:
        return global_generators(self.trainer.strategy.root_device)

    def _states(self) -> States:
        return {generator.name: generator.get_state() for generator in self._generators()}

    def _set_states(self, states: States) -> None:
        for generator in self._generators():
            if generator.name in states:
                generator.set_state(states[generator.name])

    def _take_origin(self, generator: Generator) -> None:
        name, state = generator.name, generator.get_state()
        # A state from a checkpoint is not the one with which its run began.
        self._origins[name] = self._before_loading.get(name, state) if self._loaded.get(name) == state else state

    def _seed_for(self, generator: Generator, position: object) -> int:
        origin = self._origins.setdefault(generator.name, generator.get_state())
        seed = generator.initial_seed and generator.initial_seed()
        digest = hashlib.sha256(repr((generator.name, origin, seed, position)).encode()).digest()
        return int.from_bytes(digest[:7], "little")
