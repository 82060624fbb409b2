"""The operators on a recorded program."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product

import torch
from torch import Tensor

from lightning_inputgrad.ops._checks import check_square
from lightning_inputgrad.ops._forward import chunks, streams
from lightning_inputgrad.ops._forward.node import propagate
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.replay import Reading, Replay
from lightning_inputgrad.ops._forward.values import Unsupported
from lightning_inputgrad.ops._protocol import Directions, Engine, Index

# The widest jet of the smallest chunk may be this many times a usual one. More directions are taken in blocks.
_BLOCK_CHUNKS = 4

VALUE, LAPLACIAN, DIVERGENCE = Reading(0), Reading(-1), Reading(None)


class ForwardPass(Engine):
    """Any of its methods may still raise ``Unsupported``."""

    def __init__(self, program: Program, x: Tensor, with_graph: bool, fused: bool) -> None:
        self._program, self._with_graph, self._fused = program, with_graph, fused
        self._x = x.clone() if x.is_inference() else x
        direction_bytes = min(len(x), chunks.FEWEST_ROWS) * program.widest_row * x.element_size()
        self._block = max(_BLOCK_CHUNKS * chunks.chunk_bytes(x.device) // direction_bytes - 2, 1)

    def derivatives(self, dims: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        columns = [*dims, *sorted(set(range(self._x.shape[1])) - set(dims))]
        slopes, laplacians = [], []
        for start, directions in self._blocks(columns):
            summed = min(max(len(dims) - start, 0), len(directions))
            readings = [VALUE, Reading(slice(1, 1 + len(directions)))]
            if summed:
                readings.append(LAPLACIAN)
            carried = streams.directional(len(directions), summed)
            value, slope, *laplacian = self._run(carried, directions, readings, len(columns))
            slopes.append(slope)
            laplacians += laplacian
        jacobian = slopes[0] if len(slopes) == 1 else torch.cat(slopes, 2)
        if columns != sorted(columns):
            parts = dict(zip(columns, jacobian.unbind(2), strict=True))
            jacobian = torch.stack([parts[column] for column in sorted(parts)], 2)
        return self._checked(value, jacobian, reduce(torch.add, laplacians))  # type: ignore[return-value]

    def laplacian(self, along: Directions) -> Tensor:
        return self._summed(along, LAPLACIAN)

    def divergence(self, along: Directions) -> Tensor:
        check_square(self._program.output.shape[1], self._x)
        return self._summed(along, DIVERGENCE)

    def jacobian(self) -> Tensor:
        count = self._x.shape[1]
        parts = [
            self._run(streams.directional(len(directions), 0), directions, [Reading(slice(1, None))], count)[0]
            for _, directions in self._blocks(range(count))
        ]
        return self._checked(parts[0] if len(parts) == 1 else torch.cat(parts, 2))[0]

    def hessian(self) -> Tensor:
        width = self._x.shape[1]
        pairs = [tuple(sorted(pair)) for pair in product(range(width), repeat=2)]
        return torch.stack(self.partials(pairs), 2).unflatten(2, (width, width))

    def partials(self, wanted: Sequence[Index]) -> tuple[Tensor, ...]:
        indices = streams.closure(tuple(wanted))
        directions = self._unit_vectors([index[0] for index in indices if len(index) == 1])
        readings = [Reading(indices.index(index)) for index in wanted]
        return self._checked(*self._run(streams.mixed(indices), directions, readings, 0))

    def _summed(self, along: Directions, reading: Reading) -> Tensor:
        def of(directions: Tensor) -> Tensor:
            carried = streams.directional(len(directions), len(directions) if reading is LAPLACIAN else 0)
            return self._run(carried, directions, [reading], len(along))[0]

        return self._checked(reduce(torch.add, (of(directions) for _, directions in self._blocks(along))))[0]

    def _blocks(self, along: Directions) -> Iterator[tuple[int, Tensor]]:
        for start in range(0, len(along), self._block):
            block = along[start : start + self._block]
            yield start, block if isinstance(block, Tensor) else self._unit_vectors(block)

    def _unit_vectors(self, columns: Sequence[int]) -> Tensor:
        # Filled one by one, since copying a list to a GPU would wait for it.
        vectors = self._x.new_zeros(len(columns), 1, self._x.shape[1])
        for vector, column in zip(vectors, columns, strict=True):
            vector.select(1, column).fill_(1)
        return vectors

    def _run(
        self, carried: streams.Streams, directions: Tensor, readings: list[Reading], total: int
    ) -> Sequence[Tensor]:
        # With frozen weights a backward pass seldom follows. And the jets of all blocks would grow as the square of D.
        keeps = self._with_graph and self._program.has_trainable_constants and total <= self._block
        plan = Replay(self._program, carried, directions, readings, self._fused, keeps)
        return propagate(plan, self._x, self._with_graph)

    def _checked(self, *results: Tensor) -> tuple[Tensor, ...]:
        # A sum shows any infinity, and needs no mask of the results' size.
        may_be_singular = self._program.has_poles and not self._x.is_meta
        if may_be_singular and not torch.stack([result.detach().sum() for result in results]).sum().isfinite():
            self._program.rewind_generator()
            raise Unsupported("A row lies on a singular point, where autograd decides what is finite")
        return results
