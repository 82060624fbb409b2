"""The one table of forward rules, by ATen name. Supporting another operation takes one entry in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Rule:
    """How an operation is recorded. The first of ``composite``, ``primitive`` and ``is_pointwise`` that applies wins.

    Attributes:
        composite: Takes the operation's arguments, and is written in torch operations, which are recorded in turn. It
            may return ``NotImplemented``.
        primitive: Takes the program and the arguments, with a ``Value`` for each tensor that depends on the input, and
            adds steps.
        is_pointwise: Autograd can supply its derivatives. Torch's tag says the same, but older versions lack some tags.
        formula: Its derivatives in arithmetic that the kernel can do, where autograd supplies them for tensors.
        is_bounded: No slope of it is infinite, although it may be written with a division.
        is_factory: It reads the layout of its argument and nothing else.
        is_copy: Torch tags it as pointwise, but it may change the layout.
        is_view: Its result shares memory with its argument, although its schema does not say so.
        reads_constants: The values of its real tensors, such as indices, may decide which steps it adds.
        takes_any_number: A number among its first two arguments becomes a constant, and decides nothing.
        returns_list: It returns a list, even one of a single tensor.
        takes_complex: It holds for complex numbers too.
        writes_scratch: It writes to a later argument, which nothing reads.
    """

    composite: Callable[..., Any] | None = None
    primitive: Callable[..., Any] | None = None
    is_pointwise: bool = False
    formula: Callable[..., Any] | None = None
    is_bounded: bool = False
    is_factory: bool = False
    is_copy: bool = False
    is_view: bool = False
    reads_constants: bool = False
    takes_any_number: bool = False
    returns_list: bool = False
    takes_complex: bool = False
    writes_scratch: bool = False


RULES: dict[str, Rule] = {}


def register(rules: Mapping[str, Rule]) -> None:
    assert RULES.keys().isdisjoint(rules), "an operation has two rules"
    RULES.update(rules)


def primitive(function: Callable[..., Any], **flags: Any) -> Rule:
    return Rule(primitive=function, **flags)


def composite(function: Callable[..., Any], **flags: Any) -> Rule:
    return Rule(composite=function, **flags)
