"""How each ATen operation becomes steps of a program. The replay and the kernel both run those steps.

``registry.py`` describes the kinds of rule, and ``CONTRIBUTING.md`` shows how to add one.
"""

from dataclasses import replace
from functools import cache

from lightning_inputgrad._upstream.torch_private import OperationInfo
from lightning_inputgrad.ops._forward.rules import (  # noqa: F401
    arithmetic,
    complex_numbers,
    composite,
    generic,
    lookups,
    matrices,
    rearranging,
    windows,
)
from lightning_inputgrad.ops._forward.rules.registry import RULES, Rule


@cache
def rule_of(operation: OperationInfo) -> Rule | None:
    """The registered rule, with what torch's own description of the operation adds to it."""
    rule = RULES.get(operation.name)
    if operation.is_pointwise:
        return replace(rule or Rule(), is_pointwise=True)
    return rule
