"""The walk over a function's syntax. After a refusal it goes on with the next statement, so mypy can show them all."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence

from oxide.compiler.frontend import calls, expressions, locations, statements, syntax
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.values import Broken, Value


class Translator(Frame):
    def evaluate(self, node: ast.expr) -> Value:
        b = self.builder
        outer, b.span = b.span, self.span(node)
        try:
            return expressions.evaluate(self, node)
        finally:
            b.span = outer

    def execute(self, body: Sequence[ast.stmt]) -> bool:
        return all(self._statement(node) for node in body)

    def _statement(self, node: ast.stmt) -> bool:
        b, before, length = self.builder, self.variables, len(self.builder.code)
        b.spend()
        reached: list[bool] = []
        with b.at(self.span(node)):
            if self.builder.stepping:
                from oxide.compiler.frontend import stops

                stops.at_statement(self, node)
            self.attempt(lambda: reached.append(statements.execute(self, node)))
        if reached:
            return reached[0]
        del b.code[length:]
        self.variables = before | dict.fromkeys(syntax.assigned_names([node]), Broken(None))
        if any(isinstance(inner, ast.Return) for inner in syntax.in_scope([node])) and not self.is_kernel:
            self.attempt(lambda: calls.leave(self, Broken(None)))
            return False
        return True

    def test(self, node: ast.expr, then: Callable[[], bool], otherwise: Callable[[], bool]) -> bool:
        return statements.test(self, node, then, otherwise)

    def assign(self, target: ast.expr, value: Value) -> None:
        locations.assign(self, target, value)

    def call(self, function: Value, *arguments: Value, **keywords: Value) -> Value:
        outcome = calls.call(self, function, arguments, keywords)
        if outcome.changed:
            message = "a property, an operator or a function argument cannot change a struct in place"
            raise self.builder.error(
                "oxide-unsupported", message, "change it in a method that you call by name, or return a new struct"
            )
        return outcome.value
