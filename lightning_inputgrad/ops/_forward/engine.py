"""Computes the operators from a recorded program, and gives the results their place in autograd's graph.

An operator becomes one or more *jobs* for a back end, which is the replay or the kernel. One autograd node then stands
for the whole network. It gives the same weights a gradient as nested autograd would, and can be differentiated again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from itertools import compress, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad._utils.graph import leaves_behind, spare_hooks_behind, without_autocast
from lightning_inputgrad.ops._arguments import check_square
from lightning_inputgrad.ops._forward import coefficients
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.recorder import Recording
from lightning_inputgrad.ops._forward.replay import LARGEST_COPY, Backend, Job, Reading, Replay
from lightning_inputgrad.ops._forward.steps import Flags, Gradients
from lightning_inputgrad.ops._protocol import Directions, Engine, Index, Singular, columns_of

_VALUE = Reading(0)
_LAPLACIAN = Reading(-1)


class ForwardPass(Engine):
    """``backend`` does each job, on up to ``block`` directions. Any method may still raise ``Unsupported``.

    Attributes:
        trainable_nodes: The autograd nodes through which the results lead to anything other than ``x``.
    """

    def __init__(
        self, recording: Recording, x: Tensor, with_graph: bool, backend: Callable[[Job], Backend], block: int
    ) -> None:
        self.program = recording.program
        self._backend = backend
        self._block = block
        self._inputs = self._sources = [x, *recording.constants]
        self._needs: Flags | None = None
        self._checksums: list[Tensor] = []
        self.trainable_nodes: list[Any] = []
        if with_graph:
            # The recording holds what function modes did to `fn`. Here they would act twice, and slow everything down.
            with torch_private.without_function_modes():
                pairs = zip(self.program.sources, self._inputs, strict=True)
                self._needs = tuple([source.has_gradient and tensor.requires_grad for source, tensor in pairs])
                self._is_computed = tuple([_is_computed(tensor) for tensor in self._inputs])
                with torch.no_grad():
                    self._sources = [_copy(tensor) for tensor in self._inputs]

    def derivatives(self, dims: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        columns = [*dims, *sorted(set(range(self._inputs[0].shape[1])) - set(dims))]
        slopes = []
        laplacians = []
        for start, directions in self._blocks(columns):
            summed = min(max(len(dims) - start, 0), len(directions))
            readings = (_VALUE, Reading(range(1, 1 + len(directions))), *([_LAPLACIAN] if summed else []))
            job = Job(coefficients.directional(len(directions), summed), directions, readings)
            value, slope, *laplacian = self._run(job, len(columns))
            slopes.append(slope)
            laplacians += laplacian
        jacobian = slopes[0] if len(slopes) == 1 else torch.cat(slopes, 2)
        jacobian = columns_of(jacobian, sorted(range(len(columns)), key=columns.__getitem__))
        return self._checked(value, jacobian, reduce(torch.add, laplacians))  # type: ignore[return-value]

    def laplacian(self, along: Directions) -> Tensor:
        return self._summed(along, _LAPLACIAN)

    def divergence(self, along: Directions, dims: Sequence[int]) -> Tensor:
        check_square(self.program.outputs[0].shape[1], dims)
        return self._summed(along, Reading(None, dims=tuple(dims)))

    def jacobian(self, dims: Sequence[int]) -> Tensor:
        parts: list[Tensor] = []
        for _, directions in self._blocks(dims):
            slopes = Reading(range(1, 1 + len(directions)))
            parts += self._run(Job(coefficients.directional(len(directions), 0), directions, (slopes,)), len(dims))
        return self._checked(parts[0] if len(parts) == 1 else torch.cat(parts, 2))[0]

    def hessian(self, dims: Sequence[int]) -> Tensor:
        pairs = [tuple(sorted(pair)) for pair in product(dims, repeat=2)]
        return torch.stack(self.partials(pairs), 2).unflatten(2, (len(dims), len(dims)))

    def partials(self, wanted: Sequence[Index]) -> tuple[Tensor, ...]:
        return self._checked(*self._run(_mixed_job(tuple(wanted), outputs=1)))

    def tables(self, indices: tuple[Index, ...]) -> list[dict[Index, Tensor]]:
        """Those derivatives of each output. A backward pass visits no more than it would from the plain call."""
        job = _mixed_job(indices, len(self.program.outputs))
        results = iter(self._checked(*self._run(job, visits_all_leaves=False)))
        return [{index: next(results) for index in indices} for _ in self.program.outputs]

    def _summed(self, along: Directions, reading: Reading) -> Tensor:
        parts: list[Tensor] = []
        for _, directions in self._blocks(along):
            carried = coefficients.directional(len(directions), len(directions) if reading is _LAPLACIAN else 0)
            parts = [reduce(torch.add, [*parts, *self._run(Job(carried, directions, (reading,)), len(along))])]
        return self._checked(*parts)[0]

    def _blocks(self, along: Directions) -> Iterator[tuple[int, Any]]:
        for start in range(0, len(along), self._block):
            block = along[start : start + self._block]
            yield start, block if isinstance(block, Tensor) else tuple(block)

    def _run(self, job: Job, all_directions: int = 0, visits_all_leaves: bool = True) -> list[Tensor]:
        # With frozen weights a backward pass seldom follows. And the jets of all blocks would grow as the square of D.
        keeps = self.program.trains and all_directions <= self._block
        with torch_private.without_function_modes():
            backend = self._backend(job)
            results, kept = backend.forward(self._sources, self._needs if keeps else None)
            self._checksums += backend.checksums
            backend.checksums.clear()
            if self._needs is not None:
                key = job.coeffs, job.readings, self._needs, self._is_computed
                for group in self.program.memo.get(key, partial(_groups, self.program, job, *key[2:])):
                    self._attach(
                        results, kept, _Work(self.program, job, backend, self._needs, group), visits_all_leaves
                    )
        return results

    def _attach(self, results: list[Tensor], kept: list[Tensor], work: "_Work", visits_all_leaves: bool) -> None:
        """Give the results of one group their node."""
        inputs = self._inputs
        group = work.group
        linked = [inputs[position] for position in group.sources]
        # A write would give a computed tensor another history before a second derivative asks for this one.
        work.origins = [
            _Zero.apply(tensor) if self._is_computed[position] else tensor
            for position, tensor in zip(group.sources, linked, strict=True)
        ]
        # DDP waits for each parameter that the value uses.
        leaves = leaves_behind(*(inputs[position] for position in group.unreached)) if group.unreached else ()
        weights = [inputs[position] for position in group.inner_weights]
        # Autograd frees these after the backward pass, and notices a weight that has changed before it.
        saved = [*self._sources, *kept, *weights]
        chosen = tuple([results[position] for position in group.readings])
        attached = _Propagate.apply(work, chosen, saved, *linked, *(leaves if visits_all_leaves else ()))
        for position, result in zip(group.readings, attached, strict=True):
            results[position] = result
        if not visits_all_leaves and attached[0].grad_fn is not None:
            edges = zip(group.sources, attached[0].grad_fn.next_functions, strict=True)
            self.trainable_nodes += [node for position, (node, _) in edges if position]

    def _checked(self, *results: Tensor) -> tuple[Tensor, ...]:
        if self._checksums and not torch.stack(self._checksums).sum().isfinite():
            raise Singular
        return results


@lru_cache(256)
def _mixed_job(wanted: tuple[Index, ...], outputs: int) -> Job:
    indices = coefficients.closure(wanted)
    readings = (Reading(indices.index(index), output) for output in range(outputs) for index in wanted)
    return Job(coefficients.mixed(indices), tuple(index[0] for index in indices if len(index) == 1), tuple(readings))


def _copy(tensor: Tensor) -> Tensor:
    """So that the backward pass uses what ``fn`` saw. What is only expanded must not be written out."""
    if tensor.is_contiguous():
        return tensor.clone()
    if tensor.numel() <= LARGEST_COPY:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())].clone().expand(tensor.shape)


def _is_computed(tensor: Tensor) -> bool:
    """Whether it would notice a visit that brings no gradient: that frees a graph, and gives ``None`` to a hook."""
    return not tensor.is_leaf and (not torch_private.base_of(tensor).is_leaf or bool(torch_private.hooks_of(tensor)))


class _Group(NamedTuple):
    """The readings that share a node. The other fields are positions among the sources."""

    readings: list[int]
    sources: list[int]
    # Computed tensors that the value depends on, and these readings do not.
    unreached: list[int]
    inner_weights: list[int]


def _groups(program: Program, job: Job, needs: Flags, is_computed: Flags) -> list[_Group]:
    """Readings share a node if they come from one network, and depend on the same computed tensors."""
    count = len(job.readings)
    networks = program.networks
    readings_by_key: dict[tuple, list[int]] = {}
    for position, reading in enumerate(job.readings):
        _, is_reached = program.wanted(needs, job.orders(program, [other == position for other in range(count)]))
        shared = networks[reading.output], tuple(compress(is_reached, is_computed))
        readings_by_key.setdefault(shared, []).append(position)
    groups = []
    for readings in readings_by_key.values():
        orders = job.orders(program, [position in readings for position in range(count)])
        _, is_reached = program.wanted(needs, orders)
        _, in_value = program.wanted(needs, tuple(order if order == math.inf else 0 for order in orders))
        used = list(compress(range(len(needs)), in_value))
        unreached = [position for position in used if is_computed[position] and not is_reached[position]]
        sources = [position for position in used if position not in unreached]
        groups.append(_Group(readings, sources, unreached, sorted({*program.inner_weights} & {*sources})))
    return groups


@dataclass
class _Work:
    """What the backward pass of one node needs, but for its saved tensors."""

    program: Program
    job: Job
    backend: Backend
    needs: Flags
    group: _Group
    # For each source of the group, a tensor with its history.
    origins: Sequence[Tensor] = ()

    def gradients(self, saved: Sequence[Tensor], of_group: Gradients) -> list[Tensor | None]:
        """Those of the group's sources."""
        gradients: list[Tensor | None] = [None] * len(self.job.readings)
        for position, gradient in zip(self.group.readings, of_group, strict=True):
            gradients[position] = gradient
        sources = list(saved[: len(self.needs)])
        if (create_graph := torch.is_grad_enabled()) or any(map(torch_private.is_batched, of_group)):
            with torch.enable_grad():
                return self._by_autograd(sources, gradients, create_graph)
        kept = saved[len(sources) : len(saved) - len(self.group.inner_weights)]
        found = self.backend.backward(sources, kept, gradients, self.needs)
        return [found[position] for position in self.group.sources]

    def _by_autograd(self, sources: list[Tensor], gradients: Gradients, create_graph: bool) -> list[Tensor | None]:
        """For what the adjoints cannot do: a graph of the gradients, or many of them under ``vmap``."""
        program = self.program
        job = self.job
        for position, origin in zip(self.group.sources, self.origins, strict=True):
            sources[position] = sources[position] + (origin - origin.detach())
        with without_autocast(program.device):
            pairs = zip(Replay(program, job, len(sources[0])).recorded(sources), gradients, strict=True)
            used = [(result, gradient) for result, gradient in pairs if gradient is not None and result.requires_grad]
            if not used:
                return [None] * len(self.origins)
            results, seeds = zip(*used, strict=True)
            inputs = [sources[position] for position in self.group.sources]
            found = torch.autograd.grad(results, inputs, seeds, create_graph=create_graph, allow_unused=True)
        _, is_reached = program.wanted(self.needs, job.orders(program, [entry is not None for entry in gradients]))
        return [
            gradient if is_reached[position] else None
            for position, gradient in zip(self.group.sources, found, strict=True)
        ]


class _Propagate(torch.autograd.Function):
    """Takes results that are computed already."""

    @staticmethod
    def forward(ctx: Any, work: _Work, results: tuple[Tensor, ...], saved: list[Tensor], *inputs: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.work = work
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        edges = ctx.next_functions
        found = []
        if any(gradient is not None for gradient in gradients):  # or else `taylor` has answered from its table
            found = ctx.work.gradients(ctx.saved_tensors, gradients)
        found += [None] * (len(edges) - len(found))
        spare_hooks_behind([node for (node, _), gradient in zip(edges, found, strict=True) if gradient is None])
        return None, None, None, *found


class _Zero(torch.autograd.Function):
    """Zeros that take no memory, with the history of a tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(()).expand(tensor.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
