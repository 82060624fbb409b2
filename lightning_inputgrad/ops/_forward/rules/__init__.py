"""How each ATen operation becomes steps of a program.

A primitive rule takes the program and the operation's arguments, with a ``Value`` for each tensor that depends on the
input. A composite rule is written in torch operations, which are recorded in turn.
"""

from collections.abc import Callable
from typing import Any

from lightning_inputgrad.ops._forward.rules import arithmetic, rearranging
from lightning_inputgrad.ops._forward.rules.composite import COMPOSITE

PRIMITIVE: dict[str, Callable[..., Any]] = {**arithmetic.RULES, **rearranging.RULES}

__all__ = ["COMPOSITE", "PRIMITIVE"]
