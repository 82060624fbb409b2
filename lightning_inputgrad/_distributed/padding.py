"""Removes the padding from a ``DistributedSampler`` that the user has made.

Such a sampler repeats samples until all ranks have equally many, so those would count twice. Where the repeats cannot
be told from the real samples, this raises.
"""

from collections.abc import Hashable
from contextlib import ExitStack
from itertools import islice, zip_longest
from typing import Any

from torch.utils.data import DistributedSampler

from lightning_inputgrad._utils.containers import attributes_of, copy_with, length_of, walk
from lightning_inputgrad._utils.patching import replaced
from lightning_inputgrad._utils.seeding import cpu_states, drawing_from

# Their `DistributedSampler`s repeat samples at the end and deal them out in turn.
_ROUND_ROBIN_PACKAGES = {"torch", "lightning", "lightning_fabric", "pytorch_lightning"}
# A list of batches is a loader too, and may be long.
_MOST_OBJECTS_SEARCHED = 2000
_PADDING_FIX = (
    "Return plain `DataLoader`s over the whole data set, which are then split exactly, or pass `exact_sharding=False` "
    "to the callback to accept the padding."
)


def remove_hidden_padding(loader: Any, stack: ExitStack) -> bool:
    """Unpad the ``DistributedSampler``s inside an iterable until ``stack`` closes. Tells whether any was padded."""
    holders = loader, attributes_of(loader), attributes_of(getattr(loader, "dataset", None))
    found = (item for _, item in islice(walk(holders), _MOST_OBJECTS_SEARCHED))
    samplers = {item: None for item in found if isinstance(item, DistributedSampler)}
    # A single sample runs on every rank, as in any other loader.
    padded = [sampler for sampler in samplers if sampler.total_size > (length_of(sampler.dataset) or 0) > 1]
    for sampler in padded:
        size = len(sampler.dataset)  # type: ignore[arg-type]
        with drawing_from(cpu_states()):
            expected, _ = unpadded(sampler)
        stack.enter_context(replaced(sampler, "total_size", size))
        stack.enter_context(replaced(sampler, "num_samples", sum(len(_indices_in(item)) for item in expected)))
        # An empty loader would end those that run beside it.
        would_end_others = size < sampler.num_replicas and len(samplers) > 1
        if would_end_others or not (deals_in_turn(sampler) or _yields(sampler, expected)):
            raise ValueError(
                f"The evaluation loader {type(loader).__name__} holds a {type(sampler).__name__} that repeats some of "
                f"its {size} samples to fill the ranks, so those would count twice. {_PADDING_FIX}"
            )
    return bool(padded)


def deals_in_turn(sampler: DistributedSampler) -> bool:
    return type(sampler).__iter__.__module__.partition(".")[0] in _ROUND_ROBIN_PACKAGES


def unpadded(sampler: Any) -> tuple[list[Any], bool]:
    """What the sampler yields on this rank without its repeats, and whether it has repeats on any rank."""
    size = len(sampler.dataset)
    if sampler.total_size <= size:
        return list(sampler), False
    if deals_in_turn(sampler):
        return list(sampler)[: len(range(sampler.rank, size, sampler.num_replicas))], True
    # A subclass may pad anywhere, so ask it what each rank gets. A sample belongs to the rank that reaches it first.
    shards = [_peek(copy_with(sampler, rank=rank)) for rank in range(sampler.num_replicas)]
    items = list(sampler)
    by_rank = [[index for item in shard for index in _indices_in(item)] for shard in shards]
    owners: dict[int | None, int] = {}
    for indices in zip_longest(*by_rank):
        for rank, index in enumerate(indices):
            owners.setdefault(index, rank)
    owners.pop(None, None)
    if len(owners) != size or [index for item in items for index in _indices_in(item)] != by_rank[sampler.rank]:
        raise ValueError(
            f"Cannot tell which samples {type(sampler).__name__} repeats as padding, so some would count twice. "
            f"{_PADDING_FIX}"
        )
    unseen = {index for index, rank in owners.items() if rank == sampler.rank}
    return _first_occurrences(items, unseen), sum(map(len, by_rank)) > size


def _first_occurrences(items: list[Any], unseen: set[Any]) -> list[Any]:
    kept = []
    for item in items:
        indices = _indices_in(item)
        new = [index for index in dict.fromkeys(indices) if index in unseen]
        unseen.difference_update(new)
        if new:
            kept.append(item if new == indices else new)
    return kept


def _indices_in(item: Any) -> list[Any]:
    """A sampler yields indices, or whole batches of them as in scvi-tools."""
    plain = item.tolist() if hasattr(item, "tolist") else item
    indices = list(plain) if isinstance(plain, (list, range)) else [plain]
    if not all(isinstance(index, Hashable) for index in indices):
        raise ValueError(f"Cannot tell which samples are padding in a sampler that yields {item!r}. {_PADDING_FIX}")
    return indices


def _yields(sampler: Any, expected: list[Any]) -> bool:
    try:
        return list(map(_indices_in, _peek(sampler))) == list(map(_indices_in, expected))
    except (AssertionError, IndexError):
        return False


def _peek(sampler: Any) -> list[Any]:
    """List it without moving the generators: shards of different permutations would overlap."""
    with drawing_from(cpu_states()):
        return list(sampler)
