"""``gather``: the results of all ranks, on every rank."""

import pickle
from collections.abc import Iterable, Mapping
from itertools import chain, zip_longest
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from lightning_inputgrad._ranks.rendezvous import Rendezvous
from lightning_inputgrad._utils.containers import map_tensors

T = TypeVar("T")


def gather(items: Iterable[T]) -> list[T]:
    """Return the entries of all ranks, taken in turn. Every rank must call this, also one that has no entries.

    With the strategy's ``ordered=True`` and one entry for each batch, the result is the list of one process.

    Args:
        items: This rank's entries. Each may be anything that can be pickled, and their shapes may differ.

    Returns:
        The first entry of each rank, then the second of each, and so on. Tensors are detached and on the CPU.

    Example:
        >>> gather(["without a process group", "the entries stay as they are"])
        ['without a process group', 'the entries stay as they are']
    """
    if isinstance(items, (Tensor, Mapping, str, bytes)) or not isinstance(items, Iterable):
        raise TypeError(
            f"Expected a list with one entry for each batch, but got {type(items).__name__}. To gather a single "
            "value from each rank, pass `[value]`."
        )
    return in_turn(gather_objects("`gather`", portable(list(items))))


def gather_objects(purpose: str, payload: T) -> list[T]:
    """The payload of each rank. During a Trainer call under the strategy, the ranks meet first."""
    if not (dist.is_available() and dist.is_initialized()):
        return [payload]
    if Rendezvous.current is not None and not Rendezvous.current.has_stopped:
        return Rendezvous.current.gather(purpose, payload, patient=not Rendezvous.current.position.in_evaluation)
    # An error travels in place of the payload, since the other ranks would wait for a rank that raised here.
    try:
        message: bytes | str = pickle.dumps(payload)
    except Exception as error:
        message = repr(error)
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, message)
    for rank, part in enumerate(gathered):
        if isinstance(part, str):
            raise TypeError(f"Rank {rank} cannot pickle its part of {purpose} ({part}). Pass tensors and plain data.")
    return list(map(pickle.loads, gathered))


def portable(data: T) -> T:
    """Copies on the CPU, because a pickled view takes its whole storage along."""

    def copy(tensor: Tensor) -> Tensor:
        result = tensor.detach().to("cpu", copy=True)
        vars(result).update(vars(tensor))
        return result

    return map_tensors(data, copy)


def in_turn(by_rank: Iterable[list[T]]) -> list[T]:
    gap: Any = object()
    return [item for item in chain.from_iterable(zip_longest(*by_rank, fillvalue=gap)) if item is not gap]
