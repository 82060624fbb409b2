"""Following writes through views while ``fn`` is recorded."""

import torch
from torch import Tensor

from lightning_inputgrad.ops._forward.layouts import Layout
from lightning_inputgrad.ops._forward.program import Program
from lightning_inputgrad.ops._forward.rules import rearranging
from lightning_inputgrad.ops._forward.values import Unsupported, Value


class Memory:
    """What a tensor shares with its views. A write through one of them shows in all."""

    __slots__ = ("content", "has_gradient", "layout", "writes")

    def __init__(self, content: Value, layout: Layout) -> None:
        self.content: Value | None = content
        self.layout, self.writes, self.has_gradient = layout, 0, content.has_gradient

    def read(self, program: Program, layout: Layout) -> Value:
        if self.content is None:
            raise Unsupported("it reads what was written through a view that does not keep the rows first")
        if layout == self.layout:
            return self.content
        whole = rearranging.as_matrix(program, self.content)
        return rearranging.gather(program, whole, self._positions(program, layout))

    def write(self, program: Program, layout: Layout, value: Value) -> None:
        if any(length > 1 and not step for length, step in zip(layout.shape, layout.strides, strict=True)):
            raise Unsupported("it writes to an expanded tensor")
        try:
            self.content = value if layout == self.layout else self._with_part(program, layout, value)
        except Unsupported:
            self.content = None  # no loss, as long as `fn` goes on with that view only
        self.writes, self.has_gradient = self.writes + 1, self.has_gradient or value.has_gradient

    def _with_part(self, program: Program, view: Layout, value: Value) -> Value:
        old, new = (rearranging.as_matrix(program, part) for part in (self.read(program, self.layout), value))
        order = torch.arange(old.shape[1], device=program.device)
        sources = torch.arange(new.shape[1], device=program.device) + old.shape[1]
        order = order.scatter(0, self._positions(program, view).flatten(), sources)
        return rearranging.gather(program, rearranging.join(program, [old, new], 1), order.view(self.layout.shape[1:]))

    def _positions(self, program: Program, view: Layout) -> Tensor:
        """Where the entries of one row of a view lie among those of the whole tensor."""
        whole = self.layout
        width = torch.Size(whole.shape[1:]).numel()
        reach = view.offset + sum(
            (length - 1) * step for length, step in zip(view.shape[1:], view.strides[1:], strict=True)
        )
        has_same_rows = view.shape[:1] == whole.shape[:1] and view.strides[0] == whole.strides[0] == width
        if not has_same_rows or reach >= width or whole.offset or view.dtype != whole.dtype:
            raise Unsupported("it writes through a view that does not keep the rows")
        order = torch.empty(width, dtype=torch.int64, device=program.device)
        order.as_strided(whole.shape[1:], whole.strides[1:]).copy_(
            torch.arange(width, device=program.device).view(whole.shape[1:])
        )
        return order.as_strided(view.shape[1:], view.strides[1:], view.offset)
