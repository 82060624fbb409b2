"""Which derivatives a jet carries, as the tables that the product rule and the chain rule need.

A jet is a tensor whose first axis holds its coefficients: the value, and then one derivative after another. They are
not divided by factorials. For ``u_t`` and ``u_xx`` they are ``(u, u_x, u_t, u_xx)``, and the last of a product is
``a[0] b[3] + 2 a[1] b[1] + a[3] b[0]``.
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


class Monomial(NamedTuple):
    """``weight * a[left] * b[right]``."""

    weight: int
    left: int
    right: int


@dataclass(frozen=True, eq=False)
class Coefficients:
    """Lower orders come first.

    Attributes:
        orders: The order of each coefficient.
        leibniz: For each coefficient of a product ``a * b``, its terms.
        bell: ``bell[k, s]`` multiplies the k-th derivative of ``f`` in coefficient ``s`` of ``f(x)``, for ``k >= 2``.
            Its terms take ``left`` from ``bell[k - 1]``, or from ``x`` if that is 1, and ``right`` from ``x``.
    """

    orders: tuple[int, ...]
    leibniz: tuple[tuple[Monomial, ...], ...]
    bell: dict[tuple[int, int], tuple[Monomial, ...]]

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
def directional(directions: int, summed: int) -> Coefficients:
    """A slope along each direction. Then, unless ``summed`` is 0, the Laplacian over that many of the first."""
    orders = (0, *[1] * directions)
    leibniz = (
        (Monomial(1, 0, 0),),
        *((Monomial(1, 0, coeff), Monomial(1, coeff, 0)) for coeff in range(1, len(orders))),
    )
    if not summed:
        return Coefficients(orders, leibniz, {})
    last = len(orders)
    squares = range(1, summed + 1)
    terms = (Monomial(1, 0, last), *(Monomial(2, coeff, coeff) for coeff in squares), Monomial(1, last, 0))
    return Coefficients(
        (*orders, 2), (*leibniz, terms), {(2, last): tuple(Monomial(1, coeff, coeff) for coeff in squares)}
    )


@lru_cache(256)
def closure(wanted: tuple[Index, ...]) -> tuple[Index, ...]:
    """The derivatives that the ``wanted`` ones are computed from, themselves included."""
    return tuple(
        sorted({part for index in wanted for _, part, _ in _splits(index)}, key=lambda index: (len(index), index))
    )


@lru_cache(64)
def mixed(indices: tuple[Index, ...]) -> Coefficients:
    """One coefficient for each of ``indices``, which is a ``closure``."""
    at = {index: coeff for coeff, index in enumerate(indices)}
    leibniz = tuple(tuple(Monomial(weight, at[a], at[b]) for weight, a, b in _splits(index)) for index in indices)
    bell = {}
    for k, index in product(range(2, len(indices[-1]) + 1), indices):
        if len(index) >= k:
            # The factor that holds one chosen direction is split off. The rarest one gives the fewest terms.
            position = index.index(min(index, key=index.count))
            splits = _splits(index[:position] + index[position + 1 :])
            terms = [
                Monomial(w, at[a], at[tuple(sorted((*b, index[position])))]) for w, a, b in splits if len(a) >= k - 1
            ]
            bell[k, at[index]] = symmetric(terms) if k == 2 else tuple(terms)
    return Coefficients(tuple(map(len, indices)), leibniz, bell)


def symmetric(terms: Iterable[Monomial]) -> tuple[Monomial, ...]:
    """The same sum in fewer terms, where both factors come from one jet."""
    weights: Counter[tuple[int, int]] = Counter()
    for weight, left, right in terms:
        weights[min(left, right), max(left, right)] += weight
    return tuple(Monomial(weight, *pair) for pair, weight in weights.items())


def _splits(index: Index) -> Iterator[tuple[int, Index, Index]]:
    """Each way to share the directions between two factors, and how often it occurs."""
    counts = Counter(index)
    for taken in product(*(range(count + 1) for count in counts.values())):
        left = Counter(dict(zip(counts, taken, strict=True)))
        weight = math.prod(map(math.comb, counts.values(), taken))
        yield weight, tuple(left.elements()), tuple((counts - left).elements())


VALUE_ONLY = directional(0, 0)
