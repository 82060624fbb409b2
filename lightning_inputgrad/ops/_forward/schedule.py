"""The part of a replay that is the same for every chunk."""

import math
from collections.abc import Iterator

from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.steps import RESULT, Flags
from lightning_inputgrad.ops._forward.values import Value


class Schedule:
    """Which tensors each step may overwrite, must keep and reads last."""

    def __init__(self, program: Program, needs: Flags | None, overwrites: bool = True) -> None:
        self._program = program
        sources = (0, *(constant.value.slot for constant in program.constants))
        self._needing = {slot for slot, flag in zip(sources, needs or (), strict=False) if flag}
        last_reader = {slot: instruction.writes for instruction in program.instructions for slot in instruction.reads}
        last_reader[program.output.slot] = -1
        owned = {0}
        self._entries = []
        for instruction in program.instructions:
            step, reads, writes = instruction
            keeps = None
            if step.has_adjoint and not self._needing.isdisjoint(reads):
                self._needing.add(writes)
                keeps = step.keeps(tuple(slot in self._needing for slot in reads))
                owned -= {reads[position] for position in keeps if position != RESULT}
            last_reads = {slot for slot in reads if last_reader[slot] == writes}
            spare = tuple(
                overwrites and slot in owned and slot in last_reads and reads.count(slot) == 1 for slot in reads
            )
            if step.is_view and not spare[0]:
                owned.discard(reads[0])
            elif RESULT not in (keeps or ()):
                owned.add(writes)
            self._entries.append((instruction, spare, keeps, last_reads))

    def __iter__(self) -> Iterator[tuple]:
        return iter(self._entries)

    def wanted(self, order: float) -> list[Flags]:
        """Which gradients each step passes back, if the loss uses derivatives of ``order`` and above.

        The last bias has no part in a derivative. Like autograd, we give it no gradient rather than zeros.
        """
        values, wanted = self._program.values, []
        # For each slot, the lowest order of its derivatives that the loss depends on.
        lowest = {self._program.output.slot: order}
        for step, reads, writes in reversed(self._program.instructions):
            result_order, degrees, flags = lowest.get(writes, math.inf), [values[slot].degree for slot in reads], []
            is_reached = step.has_adjoint and _has_derivative(values[writes], result_order)
            for position, slot in enumerate(reads):
                operand_order = 0 if step.mixes_orders(position, degrees) else result_order
                flags.append(is_reached and slot in self._needing and _has_derivative(values[slot], operand_order))
                if flags[-1]:
                    lowest[slot] = min(operand_order, lowest.get(slot, math.inf))
            wanted.append(tuple(flags))
        return wanted[::-1]


def _has_derivative(value: Value, order: float) -> bool:
    """Whether a gradient can pass through derivatives of ``order`` and above. ``x @ W + b`` has none of order 2."""
    if value.slot == 0:  # the input's slopes are fixed directions, so only its value leads to `x`
        return order == 0
    return order < math.inf and order <= value.degree
