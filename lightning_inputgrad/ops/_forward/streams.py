"""Which derivatives a jet carries, as the tables that the product rule and the chain rule need.

A jet is a tensor whose first axis holds the streams: the value, and then one derivative after another.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch

from lightning_inputgrad.ops._protocol import Index


class Term(NamedTuple):
    """``weight * a[left] * b[right]``."""

    weight: int
    left: int
    right: int


@dataclass(frozen=True, eq=False)
class Streams:
    """Lower orders come first.

    Attributes:
        orders: The order of each stream.
        leibniz: For each stream of a product ``a * b``, its terms.
        bell: ``bell[k, s]`` multiplies the k-th derivative of ``f`` in stream ``s`` of ``f(x)``, for ``k >= 2``.
            Its terms take ``left`` from ``bell[k - 1]``, or from ``x`` if that is 1, and ``right`` from ``x``.
    """

    orders: tuple[int, ...]
    leibniz: tuple[tuple[Term, ...], ...]
    bell: dict[tuple[int, int], tuple[Term, ...]]

    def __len__(self) -> int:
        return len(self.orders)

    @property
    def order(self) -> int:
        return self.orders[-1]

    def least_sizes(self, dtype: torch.dtype, bends: bool) -> list[float]:
        """For each derivative, the size below which it may underflow in a step, as with lengths in metres.

        A step that ``bends`` multiplies lower derivatives by each other to get the highest.
        """
        least = torch.finfo(dtype).tiny / torch.finfo(dtype).eps
        return [least ** (order / self.order if bends else 1) for order in self.orders[1:]]


@lru_cache(64)
def directional(directions: int, summed: int) -> Streams:
    """A slope along each direction. Then, unless ``summed`` is 0, the Laplacian over that many of the first."""
    orders = (0, *[1] * directions)
    leibniz = ((Term(1, 0, 0),), *((Term(1, 0, stream), Term(1, stream, 0)) for stream in range(1, len(orders))))
    if not summed:
        return Streams(orders, leibniz, {})
    last, squares = len(orders), range(1, summed + 1)
    terms = (Term(1, 0, last), *(Term(2, stream, stream) for stream in squares), Term(1, last, 0))
    return Streams((*orders, 2), (*leibniz, terms), {(2, last): tuple(Term(1, stream, stream) for stream in squares)})


@lru_cache(256)
def closure(wanted: tuple[Index, ...]) -> tuple[Index, ...]:
    """The derivatives that the ``wanted`` ones are computed from, themselves included."""
    return tuple(
        sorted({part for index in wanted for _, part, _ in _splits(index)}, key=lambda index: (len(index), index))
    )


@lru_cache(64)
def mixed(indices: tuple[Index, ...]) -> Streams:
    """One stream for each of ``indices``, which is a ``closure``."""
    at = {index: stream for stream, index in enumerate(indices)}
    leibniz = tuple(tuple(Term(weight, at[a], at[b]) for weight, a, b in _splits(index)) for index in indices)
    bell = {}
    for k, index in product(range(2, len(indices[-1]) + 1), indices):
        if len(index) >= k:
            # The factor that holds one chosen direction is split off. The rarest one gives the fewest terms.
            position = index.index(min(index, key=index.count))
            splits = _splits(index[:position] + index[position + 1 :])
            terms = [Term(w, at[a], at[tuple(sorted((*b, index[position])))]) for w, a, b in splits if len(a) >= k - 1]
            bell[k, at[index]] = symmetric(terms) if k == 2 else tuple(terms)
    return Streams(tuple(map(len, indices)), leibniz, bell)


def symmetric(terms: Iterable[Term]) -> tuple[Term, ...]:
    """The same sum in fewer terms, where both factors come from one jet."""
    weights: Counter[tuple[int, int]] = Counter()
    for weight, left, right in terms:
        weights[min(left, right), max(left, right)] += weight
    return tuple(Term(weight, *pair) for pair, weight in weights.items())


def _splits(index: Index) -> Iterator[tuple[int, Index, Index]]:
    """Each way to share the directions between two factors, and how often it occurs."""
    counts = Counter(index)
    for taken in product(*(range(count + 1) for count in counts.values())):
        left = Counter(dict(zip(counts, taken, strict=True)))
        weight = math.prod(map(math.comb, counts.values(), taken))
        yield weight, tuple(left.elements()), tuple((counts - left).elements())


VALUE_ONLY = directional(0, 0)
