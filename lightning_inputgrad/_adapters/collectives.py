"""The strategy's collectives, which ask the coordinator first."""

from typing import Any, cast

import torch.distributed as dist
from pytorch_lightning.strategies import Strategy
from torch import Tensor

from lightning_inputgrad._adapters.coordinator import Coordinator


class CoordinatedCollectives:
    """The part of the strategy mixin that keeps a rank out of a collective that the others will not join."""

    _coordinator: Coordinator | None = None

    @property
    def _stock(self) -> Strategy:
        """The strategy that follows the mixin, of either Lightning package."""
        return cast("Strategy", super())

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._admit("barrier"):
            self._stock.barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self._coordinator is not None and self._coordinator.is_asked_for_log_dir():
            return self._coordinator.log_dir(obj)
        return self._stock.broadcast(obj, src) if self._admit("broadcast") else obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._admit("reduce_boolean_decision"):
            return self._stock.reduce_boolean_decision(decision, all)
        return decision

    def reduce(self, tensor: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._admit_tensor("reduce", tensor, group)
        return self._stock.reduce(tensor, group, *args, **kwargs)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        self._admit_tensor("all_gather", tensor, group)
        return self._stock.all_gather(tensor, group, sync_grads)

    def _admit(self, kind: str) -> bool:
        return self._coordinator is None or self._coordinator.admit(kind)

    def _admit_tensor(self, kind: str, tensor: Any, group: Any) -> None:
        coordinator = self._coordinator
        if coordinator is None or not isinstance(tensor, Tensor):
            return
        if dist.get_world_size(group) == coordinator.rendezvous.world_size:
            details = f" of a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"
            if not coordinator.admit(kind, details):
                coordinator.rendezvous.raise_if_failed()
