"""Training under DDP with a loss that does not reach every parameter, as a loss of derivatives misses the last bias.

DDP waits for each parameter. Its own ``find_unused_parameters`` searches the graph and adds a collective to every step,
and cannot see into reentrant checkpoints. Here a backward pass runs as it is, and the parameters that it has missed are
visited afterwards. DDP gives them the mean of the ranks, and those that no rank has used get ``None`` back.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad._distributed.failures.rank_sync import RankSync, SingleRank
from lightning_inputgrad._distributed.failures.store import StoreLost
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.graph import visit
from lightning_inputgrad._utils.patching import replaced


class UnusedParameters:
    """Follows each training step from ``begin`` to ``end``. Parameters go by their position among the trainable ones.

    It must be made right after ``wrapper``, while the flags are those that DDP has seen.
    """

    def __init__(self, wrapper: DistributedDataParallel, sync: RankSync | SingleRank) -> None:
        self._wrapper = wrapper
        self._sync: Any = sync
        self._parameters = [parameter for _, parameter in self._trainable()]
        self._known = set(map(id, self._parameters))
        self._hooks = [
            get_gradient_edge(parameter).node.register_prehook(partial(self._note, position))
            for position, parameter in enumerate(self._parameters)
        ]
        # Positions that backward passes have reached since DDP began to wait, and those left without a gradient.
        self._reached: set[int] = set()
        self._ungraded: set[int] = set()
        # False while gradients are accumulated.
        self._is_syncing = False
        # After a visit: the positions that a further backward pass has reached, which DDP no longer waits for.
        self._late: set[int] | None = None
        self._compares_always = sync.world_size == 1
        self._passes = 0
        # The key under which this rank was the first to count itself. It deletes that when the others are past it.
        self._own_keys: list[str] = []

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        with suppress(StoreLost):
            self._erase_keys()

    def begin(self) -> None:
        """DDP has begun to wait for the gradients of a step."""
        self._reached = set()
        self._ungraded = set()
        self._late = None
        self._is_syncing = self._wrapper.require_forward_param_sync

    def end(self) -> None:
        """The gradients of the step have been used."""
        self._late = None
        self._is_syncing = False

    def run_backward(self, backward: Callable[[], Any]) -> Any:
        result = backward()
        if not self._is_syncing:
            return result
        has_missed_some = len(self._reached) < len(self._parameters)
        if has_missed_some:
            self._refuse_new_parameters()
        if not self._reached:  # DDP has not noticed this pass either
            return result
        if has_missed_some:
            self._visit_the_rest()
            self._late = set()
        self._is_syncing = False
        if self._compares_always or (self._ungraded and self._all_ranks_lack_some()):
            self._compares_always = True
            self._clear_unused()
        self._passes += 1
        return result

    def _trainable(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._wrapper.module.named_parameters():
            if parameter.requires_grad and name not in self._wrapper.parameters_to_ignore:
                yield name, parameter

    def _note(self, position: int, gradients: tuple[Tensor | None]) -> None:
        if self._late is not None:
            if not self._late:
                torch_private.after_backward(self._average_late_gradients)
            self._late.add(position)
            return
        self._reached.add(position)
        if gradients[0] is None and self._is_syncing and self._parameters[position].grad is None:
            if not (self._ungraded or self._compares_always):
                self._count_in()
            self._ungraded.add(position)

    def _refuse_new_parameters(self) -> None:
        """Stock DDP would raise for the parameters that were missed. Our visit must not hide that it lacks others."""
        if self._sync.world_size == 1:
            return
        new = [name for name, p in self._trainable() if id(p) not in self._known and p.grad is not None]
        if new:
            raise RuntimeError(
                f"The parameters {new[:5]} were added, replaced or unfrozen after DDP had wrapped the model, so DDP "
                "does not average their gradients and the ranks would train apart. Create them before the fit with "
                "`requires_grad=True`, and load new values with `load_state_dict`. If you keep them equal yourself, "
                "pass `find_unused_parameters=True` to the strategy."
            )

    def _average_late_gradients(self) -> None:
        """Stock DDP would have waited for this backward pass, but our visit has made it finish early."""
        positions = sorted(self._late or ())
        self._late = set()
        positions = [position for position in positions if self._parameters[position].grad is not None]
        self._sync.meet(f"a second backward pass after DDP's, into the parameters at {positions}")
        group = self._wrapper.process_group
        for position in positions:
            gradient: Any = self._parameters[position].grad
            # What DDP has averaged already is the same on all ranks, so it stays as it is.
            dist.all_reduce(gradient.detach().div_(dist.get_world_size(group)), group=group)

    def _visit_the_rest(self) -> None:
        missed = [parameter for position, parameter in enumerate(self._parameters) if position not in self._reached]
        with ExitStack() as stack:
            for parameter in missed:
                if not parameter.requires_grad:  # frozen since, as by `toggle_optimizer`
                    stack.enter_context(replaced(parameter, "requires_grad", True))
            visit(*missed)

    # Avoid an all_reduce in every step: only ranks with unused parameters write to the store. They count themselves
    # there before DDP can finish, and read the count after it has.

    def _key(self) -> str:
        return f"ungraded {dist.get_process_group_ranks(self._wrapper.process_group)[0]} {self._passes}"

    def _count_in(self) -> None:
        store = self._sync.store
        if store.ask(partial(store.count, self._key(), 1), self._sync.limit()) == 1:
            self._own_keys.append(self._key())

    def _all_ranks_lack_some(self) -> bool:
        device = self._parameters[0].device
        store = self._sync.store
        torch.zeros((), device=device).item()  # a GPU may not have finished DDP's collectives yet
        self._erase_keys(self._sync.limit(), but=self._key())
        count = store.ask(partial(store.count, self._key()), self._sync.limit())
        return count == dist.get_world_size(self._wrapper.process_group)

    def _erase_keys(self, patience: float | None = None, but: str | None = None) -> None:
        if outdated := [key for key in self._own_keys if key != but]:
            self._own_keys = [key for key in self._own_keys if key == but]
            self._sync.store.ask(partial(self._sync.store.erase, *outdated), patience)

    def _clear_unused(self) -> None:
        used = [position not in self._ungraded for position in range(len(self._parameters))]
        users = torch.tensor(used, dtype=torch.int32, device=self._parameters[0].device)
        dist.all_reduce(users, group=self._wrapper.process_group)
        if self._ungraded:
            for parameter, count in zip(self._parameters, users.tolist(), strict=True):
                if count == 0:
                    parameter.grad = None
