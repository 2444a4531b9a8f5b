"""What a whole translation shares: its code so far, its limits, its errors and what it has read."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from oxide.compiler.frontend.values import Value
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.builder import Draft, Emitter, Statements
from oxide.compiler.launch import Guard, KernelOptions
from oxide.compiler.operations.fault_log import MAX_DETAILS
from oxide.compiler.types import Scalar
from oxide.errors import Code, CompileError, Diagnostic, Note, Span

if TYPE_CHECKING:
    from oxide.compiler.ir.layouts import RegisterLayout

MAX_STATEMENTS = 100_000
MAX_NESTING = 256
MAX_LOOP_DEPTH = 16
MAX_CALL_DEPTH = 64


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A large kernel's syntax and IR are a million objects that all stay alive, so a search for garbage is wasted."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class AlreadyReported(Exception):
    """Gives up on a statement that uses the result of one that was refused."""


class LimitExceeded(CompileError):
    """An error that ends the whole translation."""


class Traits:
    """What the primitives ask of an `Entry`."""

    open_block = open_cluster = False
    """Whether the shape may be declared though it is not known here, as when a device function is checked by itself."""
    has_open_const = False
    """Whether a `Const` parameter has no value, so that the caller could try again with one."""
    fault_details = MAX_DETAILS
    """How many numbers a failed check can send to the host."""

    def admit_breakpoint(self, b: Builder) -> None:
        """Raises `CompileError` if no launch would be waiting for it."""

    def admit_raw(self, b: Builder, name: str) -> None:
        """Raises `CompileError` if it cannot use raw operations."""


class Builder(Emitter):
    def __init__(self, span: Span, options: KernelOptions, entry: Traits) -> None:
        super().__init__(span, options.block, options.cluster)
        self.fma, self.fast_math, self.entry = options.fma, options.fast_math, entry
        self.unsafe = False
        self.inputs: list[ir.Input] = []
        self.arrays: list[ir.Array] = []
        self.guards: list[Guard] = []
        self.class_attributes: set[tuple[object, str]] = set()
        """Each class and name that was read through a struct whose instance on the host, if it has one, is unknown."""
        self.errors: list[Diagnostic] = []
        self.witness_rank = 3
        self.owners: dict[ir.Array, tuple[int, Span]] = {}
        """The rank of the witnesses that address each disjoint array, and the first place that did."""
        self.memo: dict[object, Value] = {}
        """Things that are made once for each kernel, such as constant tables."""
        self.matrices: set[ir.Array] = set()
        self.masks: dict[ir.Array, ir.Array] = {}
        """For the table of a masked array, the table of its mask."""
        self.byte_strings: set[ir.Array] = set()
        """The tables whose items are Python's `int`."""
        self.read: dict[object, tuple[object, Value]] = {}
        """Python objects that have been converted and guarded. Each is kept, so that no other takes its id."""
        self.changes: list[frozenset[object]] = []
        """The identities of each struct that has been changed in place, in order."""
        self.loop_depth = 0
        self.settled: dict[object, dict[str, list[Value]]] = {}
        """For a loop and what it starts from, the values that its iterations were found to bring back."""
        self._nesting = 0
        self.work = 0
        self.costs: dict[object, list[tuple[int, Any]]] | None = None
        """What calls have cost and given, if `estimates.py` may skip work."""
        self.has_gaps = False
        """Whether it has, so that the code is of no use."""
        self.decisions = 0
        """How many branches were decided by a known condition."""
        self.unrolls = False
        self.stepping = False
        """Whether a debugger may stop at each line."""
        self.stops = 0
        self.unevaluated: frozenset[Span] = frozenset()
        self.message_parts: dict[Span, frozenset[Span]] = {}
        """Each part of an `assert` message that is evaluated, with the places where it reads memory."""
        self._births: dict[ir.Var, int] = {}

    def error(self, code: Code, message: str, fix: str = "", *notes: Note) -> CompileError:
        return CompileError(Diagnostic(code, message, self.span, fix, notes))

    def too_large(self, what: str, fix: str) -> CompileError:
        return LimitExceeded(Diagnostic("oxide-unsupported", f"this kernel is too large: {what}", self.span, fix))

    def spend(self, amount: int = 1) -> None:
        self.work += amount
        if self.work > MAX_STATEMENTS:
            what = f"more than {MAX_STATEMENTS:,} operations after inlining"
            raise self.too_large(what, "use loops instead of repeated calls, or split it into several kernels")

    def variable(self, kind: Scalar, hint: str = "", layout: RegisterLayout | None = None) -> ir.Var:
        variable = ir.Var(kind.sized, hint, layout)
        self._births[variable] = len(self._births)
        return variable

    def input(self, kind: Scalar, source: ir.Source, hint: str = "") -> ir.Var:
        variable = ir.Var(kind.sized, hint)
        self.inputs.append(ir.Input(variable, source))
        return variable

    def unknown(self, kind: Scalar, hint: str) -> ir.Var:
        """A constant whose value only a launch will supply."""
        return self.input(kind, ir.Source("unknown", -1, len(self.inputs)), hint)

    @property
    def speculative(self) -> bool:
        """Whether there is any such constant."""
        return any(source.kind == "unknown" for _, source in self.inputs)

    def now(self) -> int:
        return len(self._births)

    def predates(self, value: ir.Value, moment: int) -> bool:
        """Whether a value existed at a `now()`, and so is visible after the construct that began then."""
        return isinstance(value, ir.Const) or self._births.get(value, -1) < moment

    @contextlib.contextmanager
    def into(self, code: Statements) -> Iterator[Statements]:
        outer, self.code = self.code, code
        self._nesting += 1
        try:
            if self._nesting > MAX_NESTING:
                what = f"conditions, loops and calls are nested more than {MAX_NESTING} deep"
                raise self.too_large(what, "replace a long `elif` chain by a table")
            yield code
        finally:
            self.code = outer
            self._nesting -= 1

    @contextlib.contextmanager
    def without_steps(self) -> Iterator[None]:
        """For code that is no part of one thread's own course."""
        outer, self.stepping = self.stepping, False
        try:
            yield
        finally:
            self.stepping = outer

    def emit(self, statement: ir.Statement | Draft) -> None:
        self.spend()
        self.code.append(statement)

    def check(self, condition: ir.Value, kind: ir.FaultKind, message: str, *details: ir.Value) -> ir.Value:
        """Fault at run time unless the condition holds. The result says whether it did."""
        if condition == ir.TRUE:
            return condition
        unsigned = bool(details) and details[0].type is Scalar.U64
        result = self.variable(Scalar.BOOL)
        self.emit(ir.Check(result, condition, ir.Site(kind, message, self.span, unsigned), details, self.span))
        return result


def literally(text: str) -> str:
    """The user's text, made safe to put in a fault's message template."""
    return text.replace("{", "{{").replace("}", "}}")
