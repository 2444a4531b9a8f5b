"""Name resolution: all that the front end asks about the world outside a function's own syntax.

The decorator answers from live Python objects (`live.py`). The mypy plugin answers from source text, with the
real objects of trusted modules such as oxide and NumPy, and stand-ins for the user's.
"""

from __future__ import annotations

import abc
import ast
from collections.abc import Mapping

from oxide.compiler.launch import Guard
from oxide.compiler.types import Scalar
from oxide.errors import Span
from oxide.tuples import NamedTuple


class Unresolved(Exception):
    """A definition cannot answer. The front end reports the message at the place that asked."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message)
        self.fix = fix


class Opaque(NamedTuple):
    """What a static resolver gives for a constant whose type it knows but whose value it does not."""

    type: Scalar
    name: str
    """Two with one name have one value."""
    shape: tuple[int, ...] = ()
    """Not empty for a constant table of such numbers. A length that is not known is -1."""


class Definition(abc.ABC):
    """A function that can be translated. Wherever a device function or a method may be, one of these may be instead."""

    def __init__(self, node: ast.FunctionDef | ast.Lambda, filename: str, lines: list[str]) -> None:
        self.node = node
        self.filename = filename
        self.lines = lines
        self.name = node.name if isinstance(node, ast.FunctionDef) else "<lambda>"
        self.trusted = False
        """Part of oxide's own library: its errors and faults are reported at the user's call."""
        self.lengths: Mapping[str, int] | None = None
        """For a kernel: how many items each parameter that is annotated `tuple[X, ...]` has, if not the usual two."""

    @abc.abstractmethod
    def lookup(self, name: str, guards: list[Guard]) -> object:
        """The closure cell, global or builtin of this name, or `MISSING`. Adds what would make the answer stale."""

    @abc.abstractmethod
    def annotation(self, name: str) -> object:
        """A parameter's annotation, or that of `"return"`, as a typing object. `MISSING` if there is none."""

    @abc.abstractmethod
    def default(self, name: str) -> object:
        """A parameter's default value, or `MISSING`."""

    def guards_of_default(self, name: str) -> list[Guard]:
        """What would make a parameter's `default` stale."""
        return []

    def span(self, node: ast.AST, caller: Span | None = None) -> Span:
        """Where a node of this function's file is."""
        line: int = getattr(node, "lineno", self.node.lineno)
        return Span(
            self.filename,
            line,
            getattr(node, "col_offset", 0),
            getattr(node, "end_lineno", None) or line,
            getattr(node, "end_col_offset", None) or 0,
            self.lines[line - 1].rstrip("\r\n") if line <= len(self.lines) else "",
            self.name,
            caller,
        )
