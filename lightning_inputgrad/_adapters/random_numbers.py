"""Random numbers for validation in ``fit``."""

from typing import Any

from typing_extensions import override

from lightning_inputgrad._adapters.participant import Participant, Proceed
from lightning_inputgrad._utils.seeding import side_stream


class RandomNumbers(Participant):
    """Gives each validation a stream of its own. Even starting a loader would draw one of training's numbers."""

    @override
    def around_run(self, proceed: Proceed) -> Any:
        trainer = self.trainer
        position = trainer.current_epoch, trainer.fit_loop.total_batch_idx, trainer.sanity_checking
        with side_stream(position, trainer.strategy.root_device):
            return proceed()
