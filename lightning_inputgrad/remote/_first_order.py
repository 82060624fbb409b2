"""A gradient from another process has no graph. Differentiating it must raise, where it would count as a constant."""

from functools import partial

from lightning_inputgrad._utils.graph import refusing_derivative

first_order_only = partial(
    refusing_derivative,
    "`lightning_inputgrad.remote` carries first derivatives only, and this is a second derivative across a process "
    "boundary. Take the inner derivative within one process, and send or return its result.",
)
