"""Exact torchmetrics objects for each evaluation."""

from contextlib import closing
from typing import Any

from pytorch_lightning import Trainer
from typing_extensions import override

from lightning_inputgrad._adapters.participant import Participant, Proceed
from lightning_inputgrad._adapters.scope import metrics_of
from lightning_inputgrad._ranks.metric_sync import MetricSync
from lightning_inputgrad._ranks.rendezvous import Rendezvous
from lightning_inputgrad._utils.patching import replaced


class SyncedMetrics(Participant):
    def __init__(self, trainer: Trainer, rendezvous: Rendezvous) -> None:
        super().__init__(trainer)
        self._rendezvous = rendezvous
        self.sync = MetricSync(rendezvous)

    def adopt_new(self) -> None:
        self.sync.adopt(metrics_of(self.trainer))

    @override
    def around_run(self, proceed: Proceed) -> Any:
        with closing(MetricSync(self._rendezvous)) as sync, replaced(self, "sync", sync):
            sync.adopt(metrics_of(self.trainer), new=False)
            result = proceed()
            unfinished = self._rendezvous.gather("the end of the evaluation", sync.unfinished())
        sync.keep_exact(name for names in unfinished for name in names)
        return result

    @override
    def around_epoch_end(self, proceed: Proceed) -> Any:
        self.adopt_new()
        self.sync.forget_results()
        # A collective with a deadline, which finds an unmatched one from a step before Lightning's own hang on it.
        self._rendezvous.gather("the end of the batches", None)
        return proceed()
