"""Integers as linear forms: a constant plus multiples of atoms, which are the variables that are not seen into."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from oxide.compiler.analysis.ssa import UseDef
from oxide.compiler.ir import nodes as ir
from oxide.tuples import NamedTuple

MODULUS = 256
"""A form looks through overflow and casts, so it is sure only of the bits that the narrowest integer has."""
_DEPTH = 24

Coefficient: TypeAlias = Any
"""An `int`, or a `Fraction` in a form that is only a guess."""


class Linear(NamedTuple):
    constant: Coefficient
    terms: Mapping[Any, Coefficient] = {}

    @property
    def key(self) -> frozenset[tuple[Any, Coefficient]]:
        """Equal for forms that differ by a constant."""
        return frozenset(self.terms.items())

    def plus(self, other: Linear, factor: Coefficient = 1) -> Linear:
        terms = {**self.terms, **{atom: self.terms.get(atom, 0) + factor * n for atom, n in other.terms.items()}}
        return Linear(self.constant + factor * other.constant, {atom: n for atom, n in terms.items() if n})

    def times(self, factor: Coefficient) -> Linear:
        return Linear(0).plus(self, factor)

    def without(self, atom: object) -> Linear:
        return Linear(self.constant, {other: n for other, n in self.terms.items() if other != atom})


class LinearForms:
    def __init__(self, code: UseDef) -> None:
        self.code = code
        self.known: dict[ir.Value, Linear] = {}

    def of(self, value: ir.Value, depth: int = _DEPTH) -> Linear:
        if isinstance(value, ir.Const) and value.type.is_integer:
            return Linear(int(value.value))
        if value not in self.known:
            node = self.code.lets.get(value) if depth and value.type.is_integer else None
            self.known[value] = (node and self.expand(node, depth - 1)) or Linear(0, {value: 1})
        return self.known[value]

    def expand(self, node: ir.Let, depth: int) -> Linear | None:
        """`None` if the result is an atom."""
        if node.op not in ("add", "sub", "mul", "shl", "cast", "uniform") or not node.operands[0].type.is_integer:
            return None
        a, b = self.of(node.operands[0], depth), self.of(node.operands[-1], depth)
        match node.op:
            case "add" | "sub":
                return a.plus(b, 1 if node.op == "add" else -1)
            case "mul":
                return None if a.terms and b.terms else a.times(b.constant) if a.terms else b.times(a.constant)
            case "shl":
                is_known = isinstance(node.operands[1], ir.Const) and 0 <= b.constant < 64
                return a.times(1 << b.constant) if is_known else None
        return a
