"""Carrying derivatives forward along a tape, a chunk of rows at a time and without a graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward.jets import Chunk, Jet
from lightning_inputgrad.ops._forward.rules import RULES
from lightning_inputgrad.ops._forward.tape import Step, Tape, fill

# The size of the widest jet. A CPU wants it near its cache. A GPU wants few, large kernels.
CPU_CHUNK_BYTES = 2**20
GPU_CHUNK_BYTES = 2**27
# Below this, reading the weights costs more than the cache saves.
_FEWEST_ROWS = 16

Part = Callable[[Tensor], Tensor]


def propagate(tape: Tape, x: Tensor, directions: Sequence[int], summed: int, parts: Sequence[Part]) -> list[Tensor]:
    """Carry the slopes along ``directions``, and the Laplacian over the first ``summed`` of them, to the output.

    The output's stack holds the value, the slopes and the Laplacian. Each of ``parts`` takes what it needs from it,
    with the rows first, so that nothing else is ever held for all rows.
    """
    seed = x.new_zeros(1 + len(directions) + bool(summed), 1, x.shape[1])
    seed[1 : 1 + len(directions), 0] = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)[list(directions)]
    empty = x.new_empty(len(seed), 0, tape.columns)
    results = [x.new_empty(len(x), *part(empty).shape[1:]) for part in parts]
    row_bytes = len(seed) * max(sample.stack.numel() for sample in tape.samples) * x.element_size()
    budget = CPU_CHUNK_BYTES * torch.get_num_threads() if x.device.type == "cpu" else GPU_CHUNK_BYTES
    chunk_rows = max(budget // row_bytes, _FEWEST_ROWS)
    with torch.inference_mode():  # also skips the bookkeeping for views and versions
        plan = list(zip(map(_with_contiguous_weights, tape.steps), _last_reads(tape), strict=True))
        for start in range(0, len(x), chunk_rows):
            chunk = Chunk(start, min(start + chunk_rows, len(x)), len(x), summed)
            jets = {0: Jet(seed.repeat(1, chunk.stop - start, 1), chunk)}
            jets[0].stack[0] = x[start : chunk.stop]
            _replay(plan, jets)
            for result, part in zip(results, parts, strict=True):
                result[start : chunk.stop] = part(jets[tape.output].stack)
    return results


def _replay(plan: list[tuple[Step, set[int]]], jets: dict[int, Jet]) -> None:
    for step, last_reads in plan:
        args = fill(step.args, jets)
        for slot in last_reads:
            jets.pop(slot).spare = step.reads.count(slot) == 1
        made = step.rule(*args, **step.kwargs)
        for slot, jet in zip(step.writes, made if isinstance(made, list) else [made], strict=True):
            jet.spare, jets[slot] = False, jet


def _with_contiguous_weights(step: Step) -> Step:
    """``nn.Linear`` multiplies by a transposed view, which takes a fifth longer, in every chunk."""
    if step.rule not in (RULES["addmm"], RULES["mm"]):
        return step
    return step._replace(args=[*step.args[:-1], step.args[-1].contiguous()])


def _last_reads(tape: Tape) -> list[set[int]]:
    """For each step, the slots that nothing reads afterwards."""
    needed, last_reads = {tape.output}, []
    for step in reversed(tape.steps):
        last_reads.append(set(step.reads) - needed)
        needed.update(step.reads)
    return last_reads[::-1]
