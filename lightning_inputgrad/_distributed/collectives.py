"""Makes the collectives that users write work on exact shards, or raise on every rank where they cannot.

A rank with fewer batches makes fewer calls, and one with fewer samples sends smaller tensors. Either would hang or
abort in the backend. So the ranks meet before each collective of an evaluation, and compare the sizes before a gather.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_inputgrad._distributed.failures.rank_sync import RankSync, RankSyncError
from lightning_inputgrad._distributed.run import Run, order_of_samples
from lightning_inputgrad._distributed.uneven_parts import guard_uneven_parts
from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.containers import tensors_in
from lightning_inputgrad._utils.patching import overridden
from lightning_inputgrad._utils.signals import is_handling_signal

# The methods of a process group that need the same call on every rank, beside the gathers.
_OTHER_METHODS = ("allreduce", "broadcast", "reduce", "barrier")


class Collectives(Participant):
    """Keeps a rank out of a collective that the others will not join."""

    def __init__(self, trainer: Trainer, sync: RankSync, run: Run) -> None:
        super().__init__(trainer)
        self._sync = sync
        self._position = sync.position
        self._run = run
        self._thread = threading.get_ident()
        # Gathers stay patched after a run, because programs also gather its results later in the fit.
        self._until_next_run = ExitStack()
        self._during_run = ExitStack()
        # How many training batches had run at the last meeting, and at the last evaluation.
        self._batches_at_meeting = 0
        self._batches_at_run = 0

    def close(self) -> None:
        self._until_next_run.close()

    # --- Those of the strategy ---

    def around_barrier(self, proceed: Proceed, *args: Any, **kwargs: Any) -> None:
        with self._admitting("barrier") as is_admitted:
            if is_admitted:
                proceed(*args, **kwargs)

    def around_broadcast(self, proceed: Proceed, obj: Any, *args: Any, **kwargs: Any) -> Any:
        with self._admitting("broadcast") as is_admitted:
            return proceed(obj, *args, **kwargs) if is_admitted else obj

    def around_reduce_boolean_decision(self, proceed: Proceed, decision: bool, *args: Any, **kwargs: Any) -> bool:
        with self._admitting("reduce_boolean_decision") as is_admitted:
            return proceed(decision, *args, **kwargs) if is_admitted else decision

    def around_reduce(self, proceed: Proceed, tensor: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(tensor, Tensor) or not self._has_all_ranks(group):
            return proceed(tensor, group, *args, **kwargs)
        with self._admitting("reduce", _described(tensor)) as is_admitted:
            if not is_admitted:
                self._sync.raise_if_failed()
            return proceed(tensor, group, *args, **kwargs)

    def around_all_gather(
        self, proceed: Proceed, tensor: Tensor, group: Any = None, sync_grads: bool = False
    ) -> Tensor:
        gather = partial(proceed, group=group, sync_grads=sync_grads)
        if not isinstance(tensor, Tensor) or not self._has_all_ranks(group):
            return gather(tensor)
        meetings_before = self._position.meetings
        with self._admitting("all_gather") as is_admitted:
            if not is_admitted:
                self._sync.raise_if_failed()
            if self._position.meetings == meetings_before and not self._is_batch_after_run():
                return gather(tensor)
            return self._gather_rows(gather, tensor)

    def _gather_rows(self, gather: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """One row for each sample comes back as ``(1, rows, ...)``, in which indexing by rank fails loudly."""
        forms = self._sync.exchange((tuple(tensor.shape), tensor.dtype))
        if len(set(forms)) == 1:
            return gather(tensor)
        # A rank without rows cannot know what they look like.
        kinds = {(shape[1:], dtype) for shape, dtype in forms if shape[:1] != (0,)}
        order = None
        # No layout suits all programs in a step: a contrastive loss, for one, finds its rows by the offset of its rank.
        if len(kinds) == 1 and all(shape for shape, _ in forms) and not self._run.place:
            counts = [shape[0] for shape, _ in forms]
            order = order_of_samples(counts, self._sync.exchange(self._run.batches), self._run.splits)
        if order is None:
            raise RankSyncError(
                f"`all_gather` got tensors that differ between the ranks: {forms}. That works only outside a step, "
                f"with one row for each sample of a loader that the plugin has split. {self._advice()}"
            )
        ((row_shape, dtype),) = kinds
        rows = tensor.reshape(len(tensor), *row_shape).to(dtype)
        gathered = gather(torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *row_shape)]))
        ranks, positions = torch.from_numpy(order).to(gathered.device)
        return gathered[ranks, positions][None]

    def _advice(self) -> str:
        padding = ", or pass `exact_sharding=False` to the callback to pad the shards" if self._run.is_uneven else ""
        return f"Collect entries of any size with `lightning_inputgrad.gather(items)`{padding}."

    def _is_batch_after_run(self) -> bool:
        """Checking sizes would slow training down, so of its batches only the first after an evaluation is checked."""
        is_first = self._position.training_batches == self._batches_at_run + 1
        is_main_thread = threading.get_ident() == self._thread
        return is_first and is_main_thread and self._run.may_differ_in_samples and not self._sync.has_stopped

    def _has_all_ranks(self, group: Any) -> bool:
        return dist.get_world_size(group) == self._sync.world_size

    @contextmanager
    def _admitting(self, kind: str, details: str = "") -> Iterator[bool]:
        """Yields ``False`` if the others will not join this collective."""
        sync = self._sync
        needs_meeting = self._needs_meeting(kind)
        if threading.get_ident() != self._thread:
            yield True
        elif sync.has_stopped:  # `on_exception` hooks may save a checkpoint
            yield sync.all_stopped()
        elif needs_meeting and is_handling_signal():
            # Each rank was interrupted somewhere else, and none needs to wait for rank 0's checkpoint.
            yield kind != "barrier"
        elif self._position.call is not None:  # it is part of one that has been admitted
            yield True
        else:
            purpose = f"`{kind}`{details}{self._run.place}"
            if needs_meeting:
                self._batches_at_meeting = self._position.training_batches
                sync.meet(purpose)
            with sync.calling(purpose, is_new=not needs_meeting):
                yield True

    def _needs_meeting(self, kind: str) -> bool:
        position = self._position
        if position.in_evaluation or kind == "barrier":
            return True
        # A meeting in each training batch would slow it down. The watchdog frees a rank that waits there.
        if position.in_training_batch:
            return False
        # Each synced value is reduced by itself. Only the first could pair with another rank's surplus batch.
        return kind != "reduce" or position.training_batches > self._batches_at_meeting

    # --- Raw calls of `torch.distributed`, during and after an evaluation whose shards may differ ---

    def around_run(self, proceed: Proceed) -> Any:
        self._batches_at_run = self._position.training_batches
        with self._during_run:
            return proceed()

    def around_validation_start(self, proceed: Proceed) -> None:
        proceed()
        self._until_next_run.close()
        if self._run.may_differ_in_samples:
            self._check_calls(torch_private.GATHER_METHODS, self._until_next_run)
        if self._run.is_uneven:
            self._until_next_run.enter_context(torch_private.after_object_gathers(guard_uneven_parts))
        if self._run.differs_in_batches:
            self._check_calls(_OTHER_METHODS, self._during_run)

    def _check_calls(self, names: tuple[str, ...], stack: ExitStack) -> None:
        # The patch is on the class, which every way of importing `all_gather` leads to.
        kind = type(dist.group.WORLD)
        for name in names:
            if hasattr(kind, name):
                stack.enter_context(overridden((kind, name, self._checking(name, getattr(kind, name)))))

    def _checks(self, group: Any) -> bool:
        """Whether a raw call on ``group`` is one of the program's that we can check now."""
        position = self._position
        if position.call is not None or threading.get_ident() != self._thread or self._sync.has_stopped:
            return False
        if position.in_training_batch and not self._is_batch_after_run():
            return False
        return group.size() == self._sync.world_size and not is_handling_signal()

    def _checking(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable
        def checked(group: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._checks(group):
                return method(group, *args, **kwargs)
            is_gather = name in torch_private.GATHER_METHODS
            details = "" if is_gather else "".join(map(_described, tensors_in(args[:1])))
            with self._admitting("barrier" if name == "barrier" else f"torch.distributed {name}", details):
                if is_gather:
                    self._check_sizes(*(list(tensors_in(argument)) for argument in args[:2]))
                return method(group, *args, **kwargs)

        return checked

    def _check_sizes(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        """A rank that is sent more or less than it has room for is aborted by gloo, and undefined on NCCL."""
        world_size = self._sync.world_size
        room = [output.nbytes for output in outputs]
        if len(room) == 1:  # one tensor for all ranks
            room = [room[0] // world_size] * world_size
        sent, rooms = zip(*self._sync.exchange((sum(tensor.nbytes for tensor in inputs), room)), strict=True)
        if any(room and room != list(sent) for room in rooms):
            raise RankSyncError(
                f"The ranks pass {list(sent)} bytes to a raw `torch.distributed` gather, which needs equal sizes. "
                f"{self._advice()}"
            )


def _described(tensor: Tensor) -> str:
    return f" of a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"
