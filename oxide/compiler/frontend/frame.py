"""One inlined activation of a function: its variables, and the paths that are leaving it."""

from __future__ import annotations

import abc
import ast
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from oxide.compiler.frontend import merging
from oxide.compiler.frontend.builder import AlreadyReported, Builder, LimitExceeded
from oxide.compiler.frontend.definitions import Definition
from oxide.compiler.frontend.merging import Edge, Variables
from oxide.compiler.frontend.values import Broken, Value
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.builder import Statements
from oxide.compiler.types import Element
from oxide.errors import CompileError, Span
from oxide.tuples import NamedTuple

RESULT = "<result>"
"""The name under which a returned or chosen value travels along an edge."""


class Closure:
    """A function together with variables that are not constants: those of a running frame, or a launch's."""

    def __init__(
        self,
        definition: Definition,
        outer: Frame | None,
        given: Mapping[str, Value],
        types: Mapping[TypeVar, Element] = {},
    ) -> None:
        self.definition = definition
        self.outer = outer
        self.given = given
        """Captured values and, under `<default NAME>`, the defaults of a function defined in a kernel."""
        self.types = types
        """For a method of a generic struct, what its class's type variables stand for."""

    def __call__(self) -> None:
        raise TypeError("a closure of device code cannot run on the host")


class LoopExits(NamedTuple):
    breaks: list[Edge]
    continues: list[Edge]


class Frame(abc.ABC):
    """The subclass in `translator.py` supplies the walk over the syntax, which every part calls back into."""

    def __init__(self, builder: Builder, closure: Closure, caller: Frame | None) -> None:
        self.builder = builder
        self.closure = closure
        self.definition = closure.definition
        self.caller = caller
        self.call_span = builder.span if caller else None
        self.variables: Variables = {}
        self.locals: frozenset[str] = frozenset()
        self.declared: dict[str, object] = {}
        """The annotations of local variables."""
        self.type_variables: dict[TypeVar, Element] = dict(
            closure.outer.type_variables if closure.outer else closure.types
        )
        self.is_kernel = caller is None
        self.borrowed: list[str] = []
        """Parameters that hold the caller's structs, so that a change to them must reach the caller."""
        self.since = len(builder.changes)
        """The moment of the call, among the changes to structs."""
        self.returns: list[Edge] = []
        self.loops: list[LoopExits] = []

    @abc.abstractmethod
    def evaluate(self, node: ast.expr) -> Value: ...

    @abc.abstractmethod
    def execute(self, body: Sequence[ast.stmt]) -> bool:
        """Translate statements. The result says whether control can reach their end."""

    @abc.abstractmethod
    def test(self, node: ast.expr, then: Callable[[], bool], otherwise: Callable[[], bool]) -> bool:
        """`branch` on an expression."""

    @abc.abstractmethod
    def assign(self, target: ast.expr, value: Value) -> None: ...

    @abc.abstractmethod
    def call(self, function: Value, *arguments: Value, **keywords: Value) -> Value: ...

    def span(self, node: ast.AST) -> Span:
        if self.definition.trusted and self.call_span:
            return self.call_span
        return self.definition.span(node, self.call_span)

    def attempt(self, action: Callable[[], object]) -> None:
        """Run `action`, and record its refusal instead of raising it."""
        try:
            action()
        except LimitExceeded:
            raise
        except CompileError as error:
            self.builder.errors.append(error.diagnostic)
        except ValueError as error:
            # Python will not write an integer of thousands of digits, as a message or a `print` may ask it to.
            if "integer string conversion" not in str(error):
                raise
            refusal = self.builder.error(
                "oxide-type", "this constant is far too large for any integer type", "use a float"
            )
            self.builder.errors.append(refusal.diagnostic)
        except AlreadyReported:
            assert self.builder.errors, "a statement was dropped, but no error says why"

    def type_argument(self, thing: object) -> object:
        """The type that a type variable stands for here. Anything else is itself."""
        return self.type_variables.get(thing, thing) if isinstance(thing, TypeVar) else thing

    def leave(self, edges: list[Edge], keyword: str = "") -> None:
        """End the current path, which will jump to wherever `edges` meet."""
        edges.append(Edge(self.builder.code, self.variables, self.builder.span, keyword))

    def join(self, code: Statements, edges: list[Edge], moment: int, outer: Variables) -> bool:
        """Emit `code` and carry on where its `edges` meet, if it has any. They parted at `moment`, with `outer`."""
        variables = merging.close(self.builder, code, edges, moment, outer)
        if variables is not None:
            self.variables = dict(variables)
        return variables is not None

    def branch(self, condition: ir.Value, then: Callable[[], bool], otherwise: Callable[[], bool]) -> bool:
        """Translate two arms, each of which says whether it reaches its end, and join those that do."""
        if isinstance(condition, ir.Const):
            self.builder.decisions += 1
            return then() if condition.value else otherwise()
        b, outer, moment = self.builder, self.variables, self.builder.now()
        arms: list[Statements] = [[], []]
        edges: list[Edge] = []
        for code, arm in zip(arms, (then, otherwise), strict=True):
            self.variables = dict(outer)
            with b.into(code):
                if arm():
                    self.leave(edges)
        if len(edges) < 2:
            # What follows the `if` continues its one open arm, so that arm's values stay visible.
            rest = edges[0].code if edges else None
            b.emit_if(condition, *([] if code is rest else code for code in arms))
            b.code.extend(rest or ())
            self.variables = edges[0].variables if edges else outer
            return bool(edges)

        meeting = merging.meet(b, edges, moment, outer)
        self.variables = meeting.variables
        if not meeting.label.parameters:
            b.emit_if(condition, *arms)
            return True
        for edge in edges:
            meeting.arrive(edge)
        b.emit_choice(condition, arms[0], arms[1], meeting.label)
        return True

    def choose(self, condition: ir.Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        """`then() if condition else otherwise()`."""

        def arm(compute: Callable[[], Value]) -> Callable[[], bool]:
            def run() -> bool:
                value = compute()
                self.variables[RESULT] = value
                return True

            return run

        self.branch(condition, arm(then), arm(otherwise))
        return self.usable(self.variables.pop(RESULT), "this value")

    def usable(self, value: Value, name: str) -> Value:
        if not isinstance(value, Broken):
            return value
        if value.code is None:
            raise AlreadyReported
        raise self.builder.error(value.code, f"{name} {value.problem}", value.fix)
