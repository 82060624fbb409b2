"""The operators on a recorded program."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad.ops._checks import check_square
from lightning_inputgrad.ops._coupling import halves, has_entries, uneven_weights
from lightning_inputgrad.ops._forward import chunks, streams
from lightning_inputgrad.ops._forward.node import propagate
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.replay import Reading, Replay
from lightning_inputgrad.ops._forward.values import Singular
from lightning_inputgrad.ops._protocol import Directions, Engine, Index

# The widest jet of the smallest chunk may be this many times a usual one. More directions are taken in blocks.
_BLOCK_CHUNKS = 4

VALUE, LAPLACIAN = Reading(0), Reading(-1)


class ForwardPass(Engine):
    """Any of its methods may still raise ``Unsupported``."""

    def __init__(self, program: Program, x: Tensor, with_graph: bool, fused: bool) -> None:
        self._program, self._with_graph, self._fused = program, with_graph, fused
        with torch_private.without_function_modes():
            self._x = x.clone() if with_graph or x.is_inference() else x.detach()
            self._sources = [self._x, *(constant.snapshot(x.device, with_graph) for constant in program.constants)]
        self._checksums: list[Tensor] = []
        # A direction takes a stream of the smallest chunk, or its own unit vector if that is larger.
        stream_entries = min(len(x), chunks.fewest_points(program)) * program.widest_point
        direction_bytes = max(stream_entries, x.shape[1]) * x.element_size()
        self._block = max(_BLOCK_CHUNKS * chunks.chunk_bytes(x.device) // direction_bytes - 2, 1)

    def trainable_nodes(self) -> list[Any]:
        """The autograd nodes through which the results lead to anything other than ``x``."""
        return [constant.grad_fn for constant in self._sources[1:] if constant.requires_grad]

    def couples_points(self) -> bool:
        """Whether points of one row depend on each other. For those of different rows, the recording has failed."""
        if self._program.points == self._program.rows:
            return False
        masks = torch.stack(halves(self._x))
        carried, readings = streams.directional(len(masks), 0), [Reading(slice(1, None))]
        replay = Replay(self._program, carried, masks * uneven_weights(self._x), readings, fused=False, keeps=False)
        (slopes,) = propagate(replay, [source.detach() for source in self._sources], with_graph=False)
        return has_entries(slopes.permute(2, 0, 1) * ~masks)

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

    def divergence(self, along: Directions, dims: Sequence[int]) -> Tensor:
        check_square(self._program.output.shape[1], dims)
        return self._summed(along, Reading(None, dims))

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
        replay = Replay(self._program, carried, directions, readings, self._fused, keeps)
        results = propagate(replay, self._sources, self._with_graph)
        self._checksums += replay.checksums
        replay.checksums.clear()
        return results

    def _checked(self, *results: Tensor) -> tuple[Tensor, ...]:
        if self._checksums and not torch.stack(self._checksums).sum().isfinite():
            raise Singular("Something is infinite or NaN, and autograd decides where that spreads")
        return results
