"""What follows from a whole program: quicker steps, and the tensors that need watching."""

from collections import defaultdict

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward import steps
from lightning_inputgrad.ops._forward.program import Instruction, Program

# With fewer inputs, multiplying out their unit vectors costs nothing worth saving.
_FEWEST_PLAIN_INPUTS = 32


def improve(program: Program) -> None:
    readers = defaultdict(list)
    for instruction in program.instructions:
        for slot in instruction.reads:
            readers[slot].append(instruction)
    only_summed: set[int] = set()
    for step, _, writes in reversed(program.instructions):
        if writes != program.output.slot and all(_sums(reader, writes, only_summed) for reader in readers[writes]):
            only_summed.add(writes)
            if isinstance(step, steps.Pointwise) and step.before_sums and program.dtype == torch.float32:
                step.slopes = step.before_sums
    if len(readers[0]) == 1 and program.values[0].shape[1] >= _FEWEST_PLAIN_INPUTS:
        (first,) = readers[0]
        if type(first.step) is steps.Linear:
            position = program.instructions.index(first)
            program.instructions[position] = first._replace(step=steps.InputLayer())
            program.takes_plain_input = True


def _sums(reader: Instruction, slot: int, only_summed: set[int]) -> bool:
    """Whether ``slot`` goes through ``reader`` into linear layers only, whose sums drown what is tiny."""
    if isinstance(reader.step, steps.Linear):
        return True
    passes_on = isinstance(reader.step, (steps.Join, steps.Reshape)) or (
        isinstance(reader.step, steps.Divide) and reader.reads[1] != slot
    )
    return passes_on and reader.writes in only_summed


def hidden_slots(program: Program) -> set[int]:
    """The jets in which an infinity could escape the result, and yet reach the weights on the way back."""
    hiding = [instruction for instruction in program.instructions if instruction.step.hides]
    unchecked = {slot for instruction in hiding for slot in instruction.reads if program.values[slot].has_gradient}
    return unchecked - {0, *(instruction.writes for instruction in hiding)}


def inner_weights(program: Program) -> list[Tensor]:
    """The trainable matrices that lead to a nonlinearity. Autograd refuses a backward pass after a change to one."""
    bent: set[int] = set()
    matrices = set()
    for step, reads, writes in reversed(program.instructions):
        if writes in bent or isinstance(step, steps.Pointwise):
            bent.update(reads)
            if isinstance(step, steps.Linear):
                matrices.add(reads[1])
    constants = (constant for constant in program.constants if constant.value.has_gradient)
    return [constant.original for constant in constants if constant.value.slot in matrices]
