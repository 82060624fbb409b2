"""Which batches each rank runs in one evaluation.

Samples are dealt in turn, and each rank cuts its own into batches. So only a rank's last batch can be short, and batch
``i`` starts at ``i * batch_size``. Nine samples in fours run as 4+1 and 4 on two ranks. With ``ordered``, and where
only a sampler knows what may share a batch, whole batches are dealt in turn.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch

from lightning_inputgrad._distributed.run import Dealing
from lightning_inputgrad._distributed.samplers import ENDLESS_DRAWS, Source
from lightning_inputgrad._utils.containers import length_of
from lightning_inputgrad._utils.seeding import drawing_from


class Numbering(Enum):
    """How the batches that a rank reads from a loader relate to the ``batch_idx`` that its steps get."""

    LOCAL = auto()  # they are its own, and it counts them from 0
    DEALT = auto()  # they are every n-th batch of one process
    SPLIT = auto()  # the user has split them, and they are numbered as if dealt
    REPEATED = auto()  # every rank runs the loader's single sample
    SHARED = auto()  # it reads all batches of one process, and skips those of the other ranks


@dataclass(frozen=True)
class Rules:
    rank: int
    world_size: int
    ordered: bool
    # Whether loaders that we cannot index are the same on all ranks.
    streams_are_shared: bool
    repeats_single_samples: bool
    limit: float
    apply_limit: Callable[[float], Any]
    # The sanity check takes no more batches than this.
    most_batches: float


class Listing:
    """Draws the items of all sources at once, from the ``states`` of rank 0 unless no source is random."""

    def __init__(self, most: dict[Source, int | None], states: list[Any] | None) -> None:
        self._most = most
        self._states = states
        self._items: dict[Source, Sequence[Any]] = {}

    def items(self, source: Source) -> Sequence[Any]:
        if not self._items:
            self._items = self._draw()
        return self._items[source]

    def digests(self) -> dict[str, bytes]:
        """What must be the same on all ranks, by the name of its sampler."""
        listed = {source: self.items(source) for source in self._most}
        return {
            f"{source.name} of evaluation loader {index}": _digest(source.known_size, items)
            for index, (source, items) in enumerate(listed.items())
            if not source.is_split
        }

    def _draw(self) -> dict[Source, Sequence[Any]]:
        """List all sources from rank 0's generators: shards of different permutations would overlap."""
        items = {}
        with nullcontext() if self._states is None else drawing_from(self._states):
            for source, most in self._most.items():
                # One process's loader draws its workers' seed first, and should get the same order.
                if self._states is not None:
                    torch.empty((), dtype=torch.int64, device="cpu").random_()
                size = source.known_size
                # All of an ordinary one, because the Trainer shows the whole shard whatever the limit.
                if size is not None and (most is None or most > size or size <= ENDLESS_DRAWS):
                    most = size
                items[source] = source.draw(most)
        return items


class ShardPlan:
    """Assigns this rank's batches to each source. ``sources`` has ``None`` for a loader that cannot be indexed."""

    def __init__(self, sources: Sequence[Source | None], mode: str, rules: Rules, states: list[Any] | None) -> None:
        self._rules = rules
        self._mode = mode
        # The sources that run together, in the order in which they run.
        self.parts = parts = [[source] for source in sources] if mode == "sequential" else [list(sources)]
        most = {source: self._most_items(source, part) for part in parts for source in part if source}
        self.listing = Listing(most, states)
        # What `trainer.num_val_batches`, `num_test_batches` and `num_predict_batches` report.
        self.counts: dict[Source, float] = {}
        self._dealt_whole: set[Source] = set()
        self.numbering = [self._plan(part) for part in parts]

    def dealing(self, loader: int) -> Dealing | None:
        """What the ranks take in turn from that loader, if we know where each rank's samples stand."""
        part = self.parts[loader]
        sources = [source for source in part if source is not None]
        if len(sources) < len(part) or self.numbering[loader] is Numbering.REPEATED:
            return None
        if any(source.is_split for source in sources):
            return None
        first = sources[0]
        if first.recuts_batches:
            return Dealing.BATCHES if self._rules.ordered else None
        if not first.is_batched:
            return Dealing.ITEMS
        return Dealing.BATCHES if first.is_custom or first in self._dealt_whole else Dealing.SAMPLES

    def _most_items(self, source: Source, part: Sequence[Source | None]) -> int | None:
        """How many items can be needed at most. That is what makes an endless sampler usable."""
        rules = self._rules
        ends = [rules.limit * (1 if rules.ordered else rules.world_size)] if isinstance(rules.limit, int) else []
        if self._mode == "min_size":
            lengths = (length_of(other.loader) for other in part if other and not other.is_split)
            ends += [length + rules.world_size for length in lengths if length is not None]
        return min(ends) * source.group if ends else None

    def _plan(self, part: Sequence[Source | None]) -> Numbering:
        """Plan loaders that run together."""
        rules = self._rules
        ours = [source for source in part if source is not None]
        is_whole = len(ours) == len(part) and not any(source.is_split for source in ours)
        # Which batches such a loader makes in one process shows only in reading all of them.
        is_recut = rules.ordered and any(source.recuts_batches for source in ours)
        if is_whole and rules.repeats_single_samples and len(ours) == 1 and self._is_single_sample(ours[0]):
            whole = self._share(ours[0], 0, 1)
            self._assign(ours[0], whole, rules.apply_limit(len(whole)))
            return Numbering.REPEATED
        if is_whole and not is_recut and (rules.ordered or not self._stay_aligned(ours)):
            self._deal_batches(ours)
            return Numbering.DEALT if rules.ordered else Numbering.LOCAL
        if rules.ordered and (is_whole or rules.streams_are_shared) and not any(source.is_split for source in ours):
            for source in ours:
                whole = self._share(source, 0, 1)
                self._assign(source, whole, rules.apply_limit(len(whole)))
            return Numbering.SHARED
        for source in ours:
            self._deal_samples(source, is_cycled=self._mode == "max_size_cycle" and not is_whole)
        return Numbering.SPLIT if rules.ordered else Numbering.LOCAL

    def _assign(self, source: Source, positions: Sequence[range], count: float) -> None:
        source.assign(positions, partial(self.listing.items, source))
        self.counts[source] = count

    def _size(self, source: Source) -> int:
        size = source.known_size
        return len(self.listing.items(source)) if size is None else size

    def _share(self, source: Source, rank: int, world_size: int) -> "_Batches":
        return _Batches(range(rank, self._size(source), world_size), source)

    def _is_single_sample(self, source: Source) -> bool:
        return self._size(source) == 1 and not (source.is_custom and length_of(self.listing.items(source)[0]) != 1)

    def _stay_aligned(self, sources: Sequence[Source]) -> bool:
        """Whether zipped loaders that are split by sample still end together, so that none is cut or repeated."""
        world_size = self._rules.world_size
        layouts = [(0, 1), *((rank, world_size) for rank in range(world_size))]
        return all(len({len(self._share(source, *layout)) for source in sources}) == 1 for layout in layouts)

    def _deal_samples(self, source: Source, is_cycled: bool) -> None:
        rules = self._rules
        if source.is_split:
            share = self._share(source, 0, 1)
            longest = max(len(share), length_of(source.loader) or 0)
        else:
            share = self._share(source, rules.rank, rules.world_size)
            longest = len(self._share(source, 0, rules.world_size))
            if is_cycled and not share:  # an empty loader would end the others, and this one repeats anyway
                share = self._share(source, 0, 1)
        self._assign(source, share, min(len(share), rules.apply_limit(longest)))

    def _deal_batches(self, sources: Sequence[Source]) -> None:
        rules = self._rules
        self._dealt_whole.update(sources)
        wholes = [self._share(source, 0, 1) for source in sources]
        if rules.ordered:
            limits = [rules.apply_limit(len(whole)) for whole in wholes]
        else:  # the limit holds for each rank
            shares = (math.ceil(len(whole) / rules.world_size) for whole in wholes)
            limits = [rules.world_size * rules.apply_limit(share) for share in shares]
        lengths = [min(limit, len(whole)) for limit, whole in zip(limits, wholes, strict=True)]
        is_cycled = self._mode == "max_size_cycle"
        total = min(lengths) if self._mode == "min_size" or (is_cycled and not all(wholes)) else max(lengths)
        total = int(min(total, rules.most_batches)) if rules.ordered else total
        for source, whole, length in zip(sources, wholes, lengths, strict=True):
            numbers = range(rules.rank, total if is_cycled else min(total, len(whole)), rules.world_size)
            positions = [whole[number % len(whole)] for number in numbers]
            self._assign(source, positions, length if rules.ordered else len(numbers))


class _Batches(Sequence[range]):
    """Positions, cut into batches as they are asked for: a sampler may state any length."""

    def __init__(self, positions: range, source: Source) -> None:
        self._positions = positions
        self._size = source.group
        full_batches, left_over = divmod(len(positions), source.group)
        self._length = full_batches + (left_over > 0 and not source.drop_last)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if index >= self._length:
            raise IndexError(index)
        return self._positions[index * self._size : (index + 1) * self._size]


def _digest(size: int | None, items: Sequence[Any]) -> bytes:
    if isinstance(items, range):
        return repr(items).encode()
    # Tensors print only in part, so they go as lists.
    plain = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    return hashlib.sha256(repr((size, plain)).encode()).digest()
