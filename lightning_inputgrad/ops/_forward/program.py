"""What ``fn`` does to its input, as a list of steps that can be replayed on any rows.

Each tensor has a numbered *slot*. For ``tanh(x @ w)``, slots 0 and 1 are the sources ``x`` and ``w``, a ``Linear`` step
reads both and writes slot 2, and a ``Pointwise`` step writes slot 3. A finished program never changes, so what follows
from it is cached.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_inputgrad._utils.containers import Recent
from lightning_inputgrad.ops._forward import steps
from lightning_inputgrad.ops._forward.steps import Flags, Step
from lightning_inputgrad.ops._protocol import Shape, Unsupported

# `dtype.to_complex()` and `to_real()` corrupt a reference count in torch 2.3.
COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}
REAL = {complex_dtype: real_dtype for real_dtype, complex_dtype in COMPLEX.items()}

# With fewer inputs, multiplying out their unit vectors costs nothing worth saving.
_FEWEST_PLAIN_INPUTS = 32
# The bound on a program's `memo`.
_MOST_ANSWERS = 64

# For each output, the lowest order of its derivatives that a loss uses. Infinite if it uses none.
Orders = tuple[float, ...]


class Value(NamedTuple):
    """A tensor of the program. In a replay it has the coefficients as a new first axis, and only a chunk of its rows.

    Attributes:
        slot: Its number. Slot 0 is the input.
        shape: The shape that ``fn`` sees.
        axis: Where its rows are. That axis may be a multiple of their number, with each row's entries together.
        degree: Its degree as a polynomial in the input. At 0 it has only one coefficient.
        has_gradient: Whether autograd would follow it.
        batch_repeats: How often ``axis`` runs through all rows. Viewing ``(L, N, E)`` as a matrix makes it ``L``.
    """

    slot: int
    shape: Shape
    axis: int | None
    dtype: torch.dtype
    degree: float
    has_gradient: bool
    batch_repeats: int = 1

    def has_derivative(self, order: float) -> bool:
        """Whether a gradient passes through derivatives of ``order`` and above. ``x @ W + b`` has none of order 2."""
        if self.slot == 0:  # the input's slopes are fixed directions, so only its value leads to `x`
            return order == 0
        return order < math.inf and order <= self.degree


class Instruction(NamedTuple):
    step: Step
    reads: tuple[int, ...]
    writes: int


class Size(NamedTuple):
    """Of a program, for one point and one coefficient. Views do not count as steps."""

    multiply_adds: int
    # The numbers that all steps write.
    entries: int
    steps: int
    outputs: int
    # The numbers in a jet.
    widest: int
    mean: int


class Program:
    """The input is a matrix of ``points``. They form ``rows`` of equally many, which a replay never takes apart.

    Attributes:
        sources: The input, and then the constants.
        tensors: What each constant stands for while the program is recorded, by its slot.
        arguments: The slots of the tensors that ``fn`` was given.
        members: The slots of those that it returned.
        outputs: The members as matrices, each on its own or all side by side.
    """

    def __init__(self, points: int, width: int, rows: int, dtype: torch.dtype, device: torch.device) -> None:
        self.points = points
        self.rows = rows
        self.dtype = dtype
        self.device = device
        self.values = [Value(0, (points, width), 0, dtype, degree=1, has_gradient=True)]
        self.sources = [self.values[0]]
        self.tensors: dict[int, Tensor] = {}
        self.instructions: list[Instruction] = []
        self.arguments: list[int] = []
        self.members: list[int] = []
        self.outputs: list[Value] = []
        # Whether infinities are likely: a slope can be one, or a mask may hide one. Forward and reverse mode spread
        # them in different ways.
        self.has_poles = False
        # Whether `fn` scales by a number so large or small that derivatives may underflow.
        self.has_extreme_factor = False
        # How many numbers go through a function whose slopes are not written out.
        self.autograd_entries = 0
        # Whether the first step takes the input's value alone, and its slopes from the directions.
        self.takes_plain_input = False
        # While it is recorded: by the id of each transposed weight, the weight itself and that transpose.
        self.transposes: dict[int, tuple[Tensor, Tensor]] = {}
        # The constants that are Python numbers in `fn`, by their slot.
        self.operand_numbers: dict[int, float] = {}
        # For each slot, the function and the line of `fn` that have made it.
        self.origins: dict[int, str] = {}
        # Answers that serve each further call with this program.
        self.memo = Recent(_MOST_ANSWERS)

    # --- Recording ---

    def constant(self, tensor: Tensor, ndim: int, axis: int | None, batch_repeats: int = 1) -> Value:
        """Add a tensor that does not depend on the input, with leading axes of length 1 up to ``ndim``."""
        if tensor.ndim and tensor.device != self.device:
            raise Unsupported("it uses a tensor on another device")
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        if tensor.is_complex():
            dtype = COMPLEX[self.dtype]
        shape = (1,) * (ndim - tensor.ndim) + tuple(tensor.shape)
        value = self.source(shape, axis, dtype, tensor.requires_grad, batch_repeats)
        self.tensors[value.slot] = tensor
        return value

    def source(
        self, shape: Shape, axis: int | None, dtype: torch.dtype, has_gradient: bool, batch_repeats: int = 1
    ) -> Value:
        value = Value(len(self.values), shape, axis, dtype, 0, has_gradient, batch_repeats)
        self.values.append(value)
        self.sources.append(value)
        return value

    def add(
        self, step: Step, operands: Sequence[Value], shape: Shape, axis: int | None, batch_repeats: int | None = None
    ) -> Value:
        """Add a step. Its result has the ``batch_repeats`` of its operands, unless they are given."""
        slots, _, _, dtypes, degrees, gradients, _ = zip(*operands, strict=True)
        found = {operand.batch_repeats for operand in operands if operand.axis is not None} or {1}
        if len(found) > 1:
            raise Unsupported("its operands have their rows in different orders")
        has_gradient = step.has_adjoint and any(gradients)
        dtype = step.dtype or dtypes[-1]
        degree = step.degree(degrees)
        value = Value(len(self.values), shape, axis, dtype, degree, has_gradient, batch_repeats or found.pop())
        self.values.append(value)
        self.instructions.append(Instruction(step, slots, value.slot))
        return value

    def finish(self, outputs: list[Value]) -> None:
        """Drop all that the ``outputs`` do not depend on, and put quicker steps where they can stand."""
        self.outputs = outputs
        needed = self.behind(0, *(output.slot for output in outputs))
        self.instructions = [instruction for instruction in self.instructions if instruction.writes in needed]
        self.sources = [source for source in self.sources if source.slot in needed]
        readers = defaultdict(list)
        for instruction in self.instructions:
            for slot in instruction.reads:
                readers[slot].append(instruction)
        returned = {output.slot for output in outputs}
        before_layers: set[int] = set()
        for step, _, writes in reversed(self.instructions):
            if writes not in returned and all(_ends_in_layer(user, writes, before_layers) for user in readers[writes]):
                before_layers.add(writes)
                if isinstance(step, steps.Pointwise) and step.before_layers and self.dtype == torch.float32:
                    step.derivatives = step.before_layers
        if len(readers[0]) == 1 and 0 not in returned and self.values[0].shape[1] >= _FEWEST_PLAIN_INPUTS:
            (first,) = readers[0]
            if type(first.step) is steps.Linear:
                layer = steps.InputLayer(first.step.is_transposed)
                self.instructions[self.instructions.index(first)] = first._replace(step=layer)
                self.takes_plain_input = True

    def forget_tensors(self) -> None:
        self.tensors.clear()
        self.transposes.clear()

    # --- What follows from a finished program ---

    def behind(self, *slots: int) -> set[int]:
        """Those slots, and all that they are computed from."""
        found = set(slots)
        for instruction in reversed(self.instructions):
            if instruction.writes in found:
                found.update(instruction.reads)
        return found

    @cached_property
    def size(self) -> Size:
        results = [self.values[instruction.writes] for instruction in self.instructions]
        jets = results if self.takes_plain_input else [self.values[0], *results]
        widths = {jet.slot: math.ceil(math.prod(jet.shape) / self.points) for jet in jets if jet.axis is not None}
        multiply_adds = entries = computing = 0
        for step, reads, writes in self.instructions:
            if type(step) in (steps.Linear, steps.MatrixProduct):
                multiply_adds += widths[writes] * self.values[reads[0]].shape[-1]
            if not step.is_view:
                entries += widths.get(writes, 0)
                computing += 1
        outputs = sum(output.shape[1] * (2 if output.dtype.is_complex else 1) for output in self.outputs)
        mean = sum(widths.values()) // len(widths)
        return Size(multiply_adds, entries, max(computing, 1), outputs, max(widths.values()), mean)

    @cached_property
    def trains(self) -> bool:
        return any(source.has_gradient for source in self.sources[1:])

    @cached_property
    def has_nested_members(self) -> bool:
        """Whether one member is computed from another."""
        return any(first in self.behind(second) for first, second in permutations(self.members, 2))

    @cached_property
    def ignored_arguments(self) -> list[int]:
        """The positions of the arguments that some member does not depend on."""
        used_by_all = set.intersection(*map(self.behind, self.members))
        return [position for position, slot in enumerate(self.arguments) if slot not in used_by_all]

    @cached_property
    def networks(self) -> list[int]:
        """A number for each output. It is the same for outputs that share a trainable step with saved tensors."""
        trainable = {source.slot for source in self.sources[1:] if source.has_gradient}
        saving = set()
        for step, reads, writes in self.instructions:
            if not trainable.isdisjoint(reads):
                trainable.add(writes)
                if step.keeps((True,) * len(reads)):
                    saving.add(writes)
        used = [self.behind(output.slot) & saving for output in self.outputs]
        numbers = list(range(len(used)))
        for first, second in permutations(range(len(used)), 2):
            if used[first] & used[second]:
                numbers = [numbers[first] if number == numbers[second] else number for number in numbers]
        return numbers

    @cached_property
    def partly_read(self) -> set[int]:
        """The jets in which an infinity could escape the results, and yet reach the weights on the way back."""
        dropping = [instruction for instruction in self.instructions if instruction.step.drops_entries]
        read = {slot for instruction in dropping for slot in instruction.reads if self.values[slot].has_gradient}
        return read - {0, *(instruction.writes for instruction in dropping)}

    @cached_property
    def inner_weights(self) -> list[int]:
        """The positions among the sources of the trainable matrices that lead to a nonlinearity.

        Autograd refuses a backward pass after a change to one.
        """
        bent: set[int] = set()
        matrices = set()
        for step, reads, writes in reversed(self.instructions):
            if writes in bent or isinstance(step, steps.Pointwise):
                bent.update(reads)
                if isinstance(step, steps.Linear):
                    matrices.add(reads[1])
        sources = enumerate(self.sources)
        return [position for position, source in sources if source.has_gradient and source.slot in matrices]

    def needing_gradient(self, needs: Flags) -> set[int]:
        """The slots that lead to a source that ``needs`` a gradient."""
        found = {source.slot for source, flag in zip(self.sources, needs, strict=True) if flag}
        for step, reads, writes in self.instructions:
            if step.has_adjoint and not found.isdisjoint(reads):
                found.add(writes)
        return found

    def wanted(self, needs: Flags, orders: Orders) -> tuple[list[Flags], Flags]:
        """Which gradients each step passes back, and which sources get one.

        The last bias has no part in a derivative. Like autograd, we give it no gradient rather than zeros.
        """
        return self.memo.get((needs, orders), lambda: self._find_wanted(self.needing_gradient(needs), orders))

    def _find_wanted(self, needing: set[int], orders: Orders) -> tuple[list[Flags], Flags]:
        # For each slot, the lowest order of its derivatives that the loss depends on.
        lowest: dict[int, float] = defaultdict(lambda: math.inf)
        for output, order in zip(self.outputs, orders, strict=True):
            lowest[output.slot] = min(order, lowest[output.slot])
        of_steps = []
        for step, reads, writes in reversed(self.instructions):
            is_reached = step.has_adjoint and self.values[writes].has_derivative(lowest[writes])
            degrees = [self.values[slot].degree for slot in reads]
            flags = []
            for position, slot in enumerate(reads):
                order = 0 if step.mixes_orders(position, degrees) else lowest[writes]
                flags.append(is_reached and slot in needing and self.values[slot].has_derivative(order))
                if flags[-1]:
                    lowest[slot] = min(order, lowest[slot])
            of_steps.append(tuple(flags))
        of_sources = (source.slot in needing and source.has_derivative(lowest[source.slot]) for source in self.sources)
        return of_steps[::-1], tuple(of_sources)

    def may_couple_points(self) -> bool:
        """Whether the steps let a point depend on another of its row, for any values of the input and the constants.

        Each test row has NaN in some points, which must stay there. Any two points are apart in one of the rows.
        """
        per_row = self.points // self.rows
        if per_row == 1 or self.device.type == "meta":
            return False
        positions = torch.arange(per_row, device="cpu")
        bits = torch.stack([(positions >> bit) % 2 == 1 for bit in range((per_row - 1).bit_length())])
        is_marked = torch.cat([bits, ~bits]).view(1, -1, 1)

        def constant(value: Value) -> Tensor:
            shape = list(value.shape)
            if value.axis is not None:
                shape[value.axis] = shape[value.axis] // self.rows * 2 * len(bits)
            is_index = not (value.dtype.is_floating_point or value.dtype.is_complex)
            return torch.full((), 0 if is_index else 1, dtype=value.dtype, device="cpu").expand(1, *shape)

        slots = {0: torch.where(is_marked, math.nan, constant(self.values[0]))}
        for step, reads, writes in self.instructions:
            if self.values[writes].degree:
                operands = [slots[slot] if slot in slots else constant(self.values[slot]) for slot in reads]
                slots[writes] = step.spread(operands)
        return any((slots[output.slot].isnan() & ~is_marked).any() for output in self.outputs)


def _ends_in_layer(reader: Instruction, slot: int, before_layers: set[int]) -> bool:
    """Whether ``slot`` goes through ``reader`` into linear layers only."""
    step = reader.step
    if isinstance(step, steps.Linear):
        return True
    is_dividend = isinstance(step, steps.Divide) and reader.reads[1] != slot
    passes_on = step.is_view or isinstance(step, steps.Join) or is_dividend
    return passes_on and reader.writes in before_layers
