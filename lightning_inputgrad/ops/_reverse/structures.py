"""The Hessians of a batch of structures. One backward pass serves the same atom and axis of every structure."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_inputgrad.ops._arguments import check_floating
from lightning_inputgrad.ops._reverse.autograd import ReversePass
from lightning_inputgrad.ops._reverse.coupling import INTERACTING, scattered, tolerance_of


def checked_batch(batch: object, x: object) -> Tensor:
    check_floating("x", x)
    assert isinstance(x, Tensor)
    if x.ndim != 2 or not x.numel():
        raise ValueError(f"Expected `x` of shape (atoms, D) with `batch`, but got {tuple(x.shape)}.")
    if not isinstance(batch, Tensor) or batch.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"Expected `batch` to be a tensor of integers, but got {getattr(batch, 'dtype', type(batch))}.")
    if batch.shape != (len(x),):
        raise ValueError(
            f"Expected `batch` of shape ({len(x)},), one entry for each atom, but got {tuple(batch.shape)}."
        )
    if batch.min() < 0:
        raise ValueError(f"Expected `batch` to count the structures from 0, but it holds {batch.min().item()}.")
    return batch.to(x.device, torch.int64, copy=True)


def energies(batch: Tensor, fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """``fn(x)`` as a column."""
    result = fn(x)
    least = int(batch.max()) + 1
    check_floating("fn(x)", result)
    if result.ndim > 2 or result.shape[1:].numel() != 1 or result.numel() < least:
        raise ValueError(
            f"Expected `fn(x)` of shape ({least},), one number for each structure, but got {tuple(result.shape)}."
        )
    return result.reshape(-1, 1)


def numbers_of_atoms(batch: Tensor, sizes: Tensor) -> Tensor:
    """The position of each atom within its structure, for structures of these ``sizes``."""
    by_structure = batch.argsort(stable=True)
    starts = (sizes.cumsum(0) - sizes)[batch[by_structure]]
    return torch.empty_like(batch).index_put_((by_structure,), torch.arange(len(batch), device=batch.device) - starts)


class StructurePass(ReversePass):
    """``x`` holds the atoms, and ``fn`` gives a row for each structure."""

    def check_independence(self) -> None:
        """``blocks`` has done that."""

    def blocks(self, batch: Tensor) -> list[Tensor]:
        """An ``(n, D, n, D)`` tensor for each structure."""
        (slope,) = self._slopes(again=True)
        self._check_structures(slope, batch)
        width = self._x.shape[1]
        sizes = batch.bincount(minlength=len(self._y))
        numbers = numbers_of_atoms(batch, sizes)
        axes = torch.eye(width, dtype=slope.dtype, device=slope.device)
        largest = int(sizes.max())
        parts = []
        keys = []
        for number in range(largest):
            gradients = [self._pull(slope, (numbers == number)[:, None] * axis) for axis in axes]
            # Only the structures that have such an atom, so that the memory is that of the result.
            (partners,) = (sizes[batch] > number).nonzero(as_tuple=True)
            parts.append(torch.stack(gradients, 1)[partners])
            keys.append((batch[partners] * largest + number) * largest + numbers[partners])
        pairs = torch.cat(parts)[torch.cat(keys).argsort()].split(sizes.square().tolist())
        shaped = (part.view(size, size, width, width) for part, size in zip(pairs, sizes.tolist(), strict=True))
        return list(self._finish(*(block.transpose(1, 2) for block in shaped)))

    def _check_structures(self, slope: Tensor, batch: Tensor) -> None:
        """Scaling a structure's number and its displacement scales its own response, and no other.

        Second derivatives show this even at rest, where all forces are zero.
        """
        factors = 1 + scattered(self._y)
        displacements = scattered(self._x) - 0.5
        with self._guarded(True):
            scaled_slope = self._pull(self._y, factors, again=True)
        expected = (factors[batch] ** 2 * self._pull(slope, displacements)).detach()
        got = self._pull(scaled_slope, factors[batch] * displacements).detach()
        sizes = expected.abs().nan_to_num(0, 0, 0)
        tolerance = tolerance_of(self._x, self._y)
        if ((got - expected).abs() > tolerance * (sizes.amax(1, keepdim=True) + sizes.mean())).any():
            raise ValueError(INTERACTING)
