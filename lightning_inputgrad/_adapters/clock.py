"""A ``val_check_interval`` that is a time."""

from typing import Any

import torch
import torch.distributed as dist
from typing_extensions import override

from lightning_inputgrad._adapters.participant import Participant, Proceed


class CommonClock(Participant):
    """Starts a validation on all ranks when it is due on one. Each would otherwise go by its own clock."""

    @override
    def around_validation_due(self, proceed: Proceed, fetcher: Any) -> bool:
        votes = torch.tensor(int(proceed(fetcher)), device=self.trainer.strategy.root_device)
        dist.all_reduce(votes)
        return bool(votes)
