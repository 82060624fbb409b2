"""Writes down the operations of ``tiles.cpp``, by arithmetic on symbols that stand in for tensors.

The formulas in ``derivatives`` and ``jets`` run once on symbols. ``a * b + 2 * c`` then only collects two terms, and
becomes one ``PRODUCTS`` operation when its result is needed as a factor. So the kernel needs no formula for a
derivative.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partialmethod
from typing import Any

from lightning_inputgrad.ops._forward.kernel.operations import Block, Code, Operation, Rows, Term


@dataclass
class Writer:
    """Collects operations by stage. What is the same for all points is computed ``before`` the tiles."""

    before: list[Operation] = field(default_factory=list)
    each_tile: list[Operation] = field(default_factory=list)
    after: list[Operation] = field(default_factory=list)
    _ones: dict[int, Rows] = field(default_factory=dict)

    def stages(self) -> list[list[Operation]]:
        return [self.before, self.each_tile, self.after]

    def compute(self, code: Code, width: int, terms: Sequence[Term] = (), size: int = 0, **fields: Any) -> Rows:
        """Add an operation with a new result, which has ``width`` rows unless a ``size`` is given."""
        lasts = code not in (Code.LOAD, Code.LOAD_GRADIENT) and _all_last(terms)
        result = Rows(Block(size or width, lasts))
        (self.before if lasts else self.each_tile).append(Operation(code, width, result, terms, **fields))
        return result

    def write_sum(self, result: Rows, width: int, terms: Sequence[Term]) -> None:
        constant = sum(term.weight for term in terms if term.left is None)
        products = [Term(weight, left, right or self._ones_of(width)) for weight, left, right in terms if left]
        stage = self.before if result.block.lasts and _all_last(terms) else self.each_tile
        stage.append(Operation(Code.PRODUCTS, width, result, products, number=constant))

    def _ones_of(self, width: int) -> Rows:
        if width not in self._ones:
            self._ones[width] = self.compute(Code.PRODUCTS, width, number=1)
        return self._ones[width]

    def symbol(self, code: Code, width: int, terms: Sequence[Term] = (), **fields: Any) -> "Symbol":
        return Symbol(self, width, [Term(1, self.compute(code, width, terms, **fields))])

    def constant(self, width: int, value: float) -> "Symbol":
        return Symbol(self, width, [Term(value)] if value else [])

    def joined(self, parts: Sequence["Symbol"]) -> "Symbol":
        width = sum(part.width for part in parts)
        terms = [term for part in parts for term in part.terms]
        if len(parts) == 1 or not terms:
            return Symbol(self, width, terms)
        block = Block(width, _all_last(terms))
        start = 0
        for part in parts:
            self.write_sum(Rows(block, start), part.width, part.terms)
            start += part.width
        return Symbol(self, width, [Term(1, Rows(block))])


def _all_last(terms: Iterable[Term]) -> bool:
    return all(rows.block.lasts for term in terms for rows in term[1:] if rows is not None)


class Symbol:
    """A sum of products with ``width`` columns, which is computed only once it is needed as a factor.

    It has those methods of a tensor that the formulas in ``derivatives`` and ``jets`` use. Without terms it is zero,
    and causes no work.
    """

    def __init__(self, writer: Writer, width: int, terms: list[Term]) -> None:
        self.writer = writer
        self.width = width
        self.terms = terms
        self._sine_and_cosine: Rows | None = None

    def rows(self) -> Rows:
        """Where it stands, computed."""
        if len(self.terms) != 1 or self.terms[0].weight != 1 or not self.terms[0].left or self.terms[0].right:
            result = Rows(Block(self.width, _all_last(self.terms)))
            self.writer.write_sum(result, self.width, self.terms)
            self.terms = [Term(1, result)]
        assert self.terms[0].left is not None
        return self.terms[0].left

    def columns(self, start: int, width: int) -> "Symbol":
        def moved(rows: Rows | None) -> Rows | None:
            return rows and rows._replace(start=rows.start + start)

        return Symbol(
            self.writer, width, [Term(weight, moved(left), moved(right)) for weight, left, right in self.terms]
        )

    def mixed(self, groups: Sequence[Sequence[int]]) -> "Symbol":
        """Each column of the result is the sum of a group of ours."""
        if not self.terms:
            return Symbol(self.writer, len(groups), [])
        return self.writer.symbol(Code.MIX, len(groups), [Term(1, self.rows())], groups=groups)

    def like(self, other: "Symbol | float") -> "Symbol":
        return other if isinstance(other, Symbol) else self.writer.constant(self.width, float(other))

    def clone(self) -> "Symbol":
        return self._with(self.terms)

    def _with(self, terms: list[Term]) -> "Symbol":
        return Symbol(self.writer, self.width, terms)

    def _as_factor(self) -> Term:
        if len(self.terms) > 1 or self.terms[0].right:
            self.rows()
        return self.terms[0]

    # --- Arithmetic ---

    def __add__(self, other: "Symbol") -> "Symbol":
        return self._with([*self.terms, *other.terms])

    def __sub__(self, other: "Symbol") -> "Symbol":
        return self + -other

    def __neg__(self) -> "Symbol":
        return self * -1

    def __mul__(self, other: "Symbol | float") -> "Symbol":
        if not isinstance(other, Symbol):
            return self._with([term._replace(weight=term.weight * other) for term in self.terms if other])
        if not self.terms or not other.terms:
            return self._with([])
        first = self._as_factor()
        second = other._as_factor()
        return self._with([Term(first.weight * second.weight, *filter(None, (first.left, second.left)))])

    __rmul__ = __mul__

    def __truediv__(self, other: "Symbol | float") -> "Symbol":
        return self._apply(Code.DIVIDE, other) if self.terms else self._with([])

    def __pow__(self, exponent: "Symbol | float") -> "Symbol":
        if isinstance(exponent, Symbol) or 2 * exponent != int(2 * exponent):
            return (self.log() * exponent).exp()
        if exponent < 0:
            return (self**-exponent).reciprocal()
        if exponent % 1:
            return self ** (exponent - 0.5) * self.sqrt()
        if exponent < 2:
            return self.clone() if exponent else self.like(1)
        half = self ** (exponent // 2)
        return half * half * self ** (exponent % 2)

    mul = __mul__
    div = __truediv__
    neg = __neg__
    pow = __pow__

    def add(self, other: "Symbol | float", alpha: float = 1) -> "Symbol":
        return self + self.like(other) * alpha

    def where(self, mask: "Symbol", other: "Symbol | float") -> "Symbol":
        return mask * self + mask.eq(0) * self.like(other)

    def addcmul(self, left: "Symbol", right: "Symbol", value: float = 1) -> "Symbol":
        return self + left * right * value

    def copy_(self, other: "Symbol") -> "Symbol":
        self.terms = other.terms
        self._sine_and_cosine = None
        return self

    def add_(self, other: "Symbol", alpha: float = 1) -> "Symbol":
        return self.copy_(self.add(other, alpha))

    def mul_(self, other: "Symbol") -> "Symbol":
        return self.copy_(self * other)

    def addcmul_(self, left: "Symbol", right: "Symbol", value: float = 1) -> "Symbol":
        return self.copy_(self.addcmul(left, right, value))

    def new_full(self, shape: tuple, value: float) -> "Symbol":
        return self.like(value)

    def expand_as(self, other: "Symbol") -> "Symbol":
        return self

    # --- Functions ---

    def _apply(self, code: Code, other: "Symbol | float | None" = None) -> "Symbol":
        right = None if other is None else self.like(other).rows()
        return self.writer.symbol(code, self.width, [Term(1, self.rows(), right)])

    # The kernel has an instruction for each of these.
    gt: Any = partialmethod(_apply, Code.GREATER)
    eq: Any = partialmethod(_apply, Code.EQUAL)
    fmod: Any = partialmethod(_apply, Code.FMOD)
    round: Any = partialmethod(_apply, Code.ROUND)
    sqrt: Any = partialmethod(_apply, Code.SQRT)
    exp: Any = partialmethod(_apply, Code.EXP)
    expm1: Any = partialmethod(_apply, Code.EXPM1)
    log: Any = partialmethod(_apply, Code.LOG)
    log1p: Any = partialmethod(_apply, Code.LOG1P)
    tanh: Any = partialmethod(_apply, Code.TANH)
    atan: Any = partialmethod(_apply, Code.ATAN)
    sigmoid: Any = partialmethod(_apply, Code.SIGMOID)
    erf: Any = partialmethod(_apply, Code.ERF)
    erfc: Any = partialmethod(_apply, Code.ERFC)

    def exp_(self) -> "Symbol":
        return self.copy_(self.exp())

    def erf_(self) -> "Symbol":
        return self.copy_(self._apply(Code.QUICK_ERF))

    def lt(self, other: "Symbol | float") -> "Symbol":
        return self.like(other).gt(self)

    def sign(self) -> "Symbol":
        return self.gt(0) - self.lt(0)

    sgn = sign

    def exp2(self) -> "Symbol":
        return (self * math.log(2)).exp()

    def abs(self) -> "Symbol":
        return self * self.sign()

    def relu(self) -> "Symbol":
        return self * self.gt(0)

    def reciprocal(self) -> "Symbol":
        return self.like(1) / self

    def floor(self) -> "Symbol":
        nearest = self.round()
        return nearest - nearest.gt(self)

    def ceil(self) -> "Symbol":
        return -(-self).floor()

    def trunc(self) -> "Symbol":
        return self.sign() * self.abs().floor()

    def frac(self) -> "Symbol":
        return self - self.trunc()

    def remainder(self, divisor: float) -> "Symbol":
        rest = self.fmod(divisor)
        return rest + (rest * divisor).lt(0) * divisor

    def sinh(self) -> "Symbol":
        return (self.expm1() - (-self).expm1()) * 0.5

    def cosh(self) -> "Symbol":
        return (self.exp() + (-self).exp()) * 0.5

    def tan(self) -> "Symbol":
        return self.sin() / self.cos()

    def asin(self) -> "Symbol":
        return (self / ((-self).add(1) * self.add(1)).sqrt()).atan()

    def acos(self) -> "Symbol":
        return ((-self).add(1) / self.add(1)).sqrt().atan() * 2

    def asinh(self) -> "Symbol":
        square = self * self
        return self.sign() * (self.abs() + square / square.add(1).sqrt().add(1)).log1p()

    def acosh(self) -> "Symbol":
        return (self.add(-1) + (self.add(-1) * self.add(1)).sqrt()).log1p()

    def atanh(self) -> "Symbol":
        return (self.log1p() - (-self).log1p()) * 0.5

    def softplus_and_slope(self, beta: float, threshold: float) -> tuple["Symbol", "Symbol"]:
        terms = [Term(1, (self * beta).rows())]
        codes = (Code.SOFTPLUS, Code.SOFTPLUS_SLOPE)
        value, slope = (self.writer.symbol(code, self.width, terms, number=threshold) for code in codes)
        return value * (1 / beta), slope

    def sin(self) -> "Symbol":
        if self._sine_and_cosine is None:
            terms = [Term(1, self.rows())]
            self._sine_and_cosine = self.writer.compute(Code.SINE_AND_COSINE, self.width, terms, size=2 * self.width)
        return self._with([Term(1, self._sine_and_cosine)])

    def cos(self) -> "Symbol":
        return self.sin().columns(self.width, self.width)
