"""The work behind the hooks, for one state of the program's files. It loads the compiler, so it is made on demand."""

from __future__ import annotations

import ast
import functools
import os
import typing
from collections.abc import Container, Iterable, Mapping
from typing import TypeGuard

import numpy as np
from mypy.checker_state import checker_state
from mypy.errors import ErrorInfo, Errors
from mypy.nodes import Context, Expression, MypyFile, NameExpr, Var
from mypy.options import Options
from mypy.plugin import FunctionContext, MethodContext
from mypy.types import Parameters, TupleType, Type, get_proper_type

from oxide.compiler.frontend.definitions import Unresolved
from oxide.compiler.frontend.signatures import element_of
from oxide.compiler.types import Scalar, scalar_of_dtype
from oxide.errors import Diagnostic, Note, Span
from oxide.mypy_plugin import files, groups, launches, ownership, positions, reporting, widths
from oxide.mypy_plugin.certainty import Certainty
from oxide.mypy_plugin.escapes import Change
from oxide.mypy_plugin.kernels import Kernels, span_of, unchecked
from oxide.mypy_plugin.launches import Known
from oxide.mypy_plugin.linking import Linked
from oxide.mypy_plugin.ownership import Ownership
from oxide.mypy_plugin.resolver import TRUSTED, Resolver
from oxide.mypy_plugin.scopes import Function, Position, PyScope, SourceFile, first_line, has_star, position
from oxide.mypy_plugin.stubs import TypedArgument
from oxide.mypy_plugin.unknowns import describe
from oxide.runtime import binding


class Session:
    def __init__(self, options: Options, modules: Mapping[str, MypyFile], lookup: widths.Lookup) -> None:
        self.options, self.modules, self.lookup = options, modules, lookup
        self._sources: dict[str, SourceFile | str | None] = {}
        """Text says why a module cannot be read."""
        self._ranks: dict[tuple[str, Position], int | None] = {}
        self._views: set[tuple[str, Position]] = set()
        self._releases: set[tuple[str, Position]] = set()
        self._groups: dict[tuple[str, Position | None], dict[str, tuple[Position, Known]]] = {}
        """For each call that makes a group, the place of each member's argument, and what was known of it."""
        self.own = functools.cache(self._own)
        self.kernels = functools.cache(lambda source: Kernels(Resolver(self, Linked(source, self.own))))
        """Checks kernels as they are in the program that a module makes with its imports."""
        self._ownership = functools.cache(_ownership)
        self._certainty = functools.cache(lambda source: Certainty(self._linked(source), self._ownership))

    def source(self, module: str) -> SourceFile | None:
        if module not in self._sources:
            self._sources[module] = self._parse(module)
        if isinstance(found := self._sources[module], str):
            raise Unresolved(found)
        return found

    def _readable(self, module: str) -> SourceFile | None:
        try:
            return self.source(module)
        except Unresolved:
            return None

    def _own(self, module: str) -> SourceFile | None:
        """The source of a module that is part of the user's program, and not of a library that knows no kernels."""
        if module not in self.modules or module.partition(".")[0] in TRUSTED:
            return None
        path = self.modules[module].path
        is_library = "-packages" in path and b"oxide" not in (files.read(self.options, path) or b"")
        return None if is_library else self._readable(module)

    def _linked(self, source: SourceFile) -> Linked:
        return self.kernels(source).resolver.changes.linked

    def _parse(self, module: str) -> SourceFile | str | None:
        if module not in self.modules:
            return None
        path = self.modules[module].path
        # A namespace package is a folder.
        data = b"" if os.path.isdir(path) else files.read(self.options, path)
        try:
            return None if data is None else SourceFile(module, files.implementation(path), data)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            return f"the Python that runs mypy cannot parse {path}: {error}"

    def modules_reached(self, module: str) -> set[str]:
        """Those whose text a module's verdicts may rest on: of all that were read, what it imports at any remove."""
        reached, pending = {module}, [module]
        while pending:
            if isinstance(source := self._sources.get(pending.pop()), SourceFile):
                found = {name for name in self._sources if name in source.imports and name not in reached}
                reached |= found
                pending += found
        return reached

    def inferred(self, scope: PyScope, name: str) -> Scalar | None:
        if scope.parent is None:
            symbol = self.modules[scope.source.module].names.get(name)
            return widths.scalar_of(symbol.node.type) if symbol and isinstance(symbol.node, Var) else None
        checker = checker_state.type_checker
        if not isinstance(scope.node, Function) or getattr(checker, "path", None) != scope.source.path:
            return None
        for node in getattr(checker, "_type_maps", [{}])[0]:
            variable = node.node if isinstance(node, NameExpr) and node.name == name else None
            if isinstance(variable, Var) and scope.source.scope.innermost(variable.line) is scope:
                return widths.scalar_of(variable.type)
        return None

    def _scope(self, errors: Errors, line: int) -> PyScope | None:
        source = self._readable(errors.current_module() or "")
        return source.scope.innermost(line) if source else None

    def _locate(self, errors: Errors, node: Context) -> Position:
        return positions.locate(self._scope(errors, node.line), node)

    def _span(self, errors: Errors, node: Context) -> Span:
        scope, (line, column, end_line, end_column) = self._scope(errors, node.line), self._locate(errors, node)
        text = "".join(scope.source.lines[line - 1 : line]) if scope else ""
        return Span(errors.file, line, max(column, 0), end_line or line, end_column or 0, text)

    # Kernels.

    def check_decorator(self, errors: Errors, node: Context, is_helper: bool, has_function: bool) -> PyScope | None:
        """Check the function that a decorator is applied to. Gives its scope, if the decorator is on its `def`."""
        span = self._span(errors, node)
        try:
            source = self.source(errors.current_module() or "")
            if source is None:
                raise Unresolved("its source text cannot be read", "check it as a file")
        except Unresolved as error:
            self.report(errors, [unchecked(span, str(error), error.fix)])
            return None
        if scope := source.decorated.get(node.line):
            reported = self.check_function(errors, scope)
            if not reported and not is_helper and self.kernels(source).decorated(scope) is None:
                reason = "its decorator is known only when the program runs"
                self.report(errors, [unchecked(span, reason, "write @ox.kernel on the `def` itself")])
            return scope
        outer = source.scope.innermost(node.line)
        if has_function and (call := outer.call_at(self._locate(errors, node))) and call.args:
            self.report(errors, self.kernels(source).called(call, outer), span)
        return None

    def is_device_code(self, errors: Errors, line: int) -> bool:
        scope = self._scope(errors, line)
        while scope:
            linked = self._linked(scope.source)
            if linked.is_kernel(scope) or linked.decorators(scope) & {"device", "struct"}:
                return True
            scope = scope.parent
        return False

    def check_function(self, errors: Errors, scope: PyScope) -> list[ErrorInfo]:
        assert isinstance(scope.node, Function)
        found = self.kernels(scope.source).decorated(scope)
        if found is not None:
            reporting.allow_type_variables(errors, first_line(scope.node), scope.node.end_lineno or 0)
        return self.report(errors, found or (), span_of(scope.source, scope.node.decorator_list[0]))

    def sweep(self, errors: Errors, seen: Container[int]) -> list[tuple[int, str]]:
        """Check the current file's device code that is not on the lines `seen`. Gives its lines and daemon targets."""
        module = self._scope(errors, 0)
        found = []
        for scope in dict.fromkeys(module.source.decorated.values()) if module else ():
            assert isinstance(scope.node, Function) and scope.parent
            if scope.node.lineno not in seen and self.kernels(scope.source).decorated(scope) is not None:
                found.append((scope.node.lineno, scope.parent.target))
                for info in self.check_function(errors, scope):
                    info.target = scope.parent.target
        return found

    def check_importer(self, errors: Errors) -> bool:
        """Report the errors that imported kernels have only in this module's program, which changes their constants.

        mypy checks those kernels first, and not again when an importer is edited. Says whether there are any kernels.
        """
        if (module := self._scope(errors, 0)) is None:
            return False
        here = self.kernels(module.source)
        homes = [home for home in self._linked(module.source).sources[1:] if "oxide" in home.text or home.decorated]
        for home in homes:
            there = self.kernels(home)
            known = there.in_module(home)
            for change in there.resolver.overlooked(here.resolver.changes) if known else ():
                if span := self._blamed(module.source, home, change):
                    old = {(error.code, error.span[:3]) for found in known.values() for error in found}
                    note = Note(f"{describe(change)} may change a constant that the kernel relies on")
                    for error in (error for found in here.in_module(home).values() for error in found):
                        if (error.code, error.span[:3]) not in old:
                            with reporting.unconditionally(errors):
                                reporting.report(errors, error._replace(notes=(note, *error.notes)), span)
                    break
        return bool(homes)

    def _blamed(self, source: SourceFile, home: SourceFile, change: Change) -> Span | None:
        """Where a module reports a change to another's constant, unless one of its imports does that already."""
        if change.scope.source is source:
            return span_of(source, typing.cast(ast.expr, change.node)) if hasattr(change.node, "lineno") else None
        for imported in filter(None, map(self.own, source.imports)):
            reached = self._linked(imported).sources
            # With a warm cache, mypy gives the plugin no way to report in a module that makes no call.
            calls = any(isinstance(node, ast.Call) for node in imported.scope.expressions())
            if calls and home in reached and change.scope.source in reached and source not in reached:
                return None
        nodes = (node for scope in source.scopes for node in scope.statements)
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        name = change.scope.source.module.rpartition(".")[2]
        return span_of(source, next((node for node in imports if name in ast.unparse(node)), imports[0]))

    def recheck(self, errors: Errors, line: int, swept: Container[int]) -> None:
        """Check again the swept function whose signature is on a line, if there is one."""
        outer = self._scope(errors, line)
        for node, scope in outer.children.items() if outer else ():
            if node.lineno in swept and node.lineno <= line <= node.body[0].lineno:
                assert outer
                for info in self.check_function(errors, scope):
                    info.target = outer.target

    def report(self, errors: Errors, diagnostics: Iterable[Diagnostic], entry: Span | None = None) -> list[ErrorInfo]:
        """`entry` is the place for an error that is wholly in another file, as that of a `requires` may be."""
        reported = []
        with reporting.unconditionally(errors):
            for diagnostic in diagnostics:
                here = [span for span in diagnostic.span.chain() if span.filename == errors.file]
                if here and here[0] is not diagnostic.span and self._reported_elsewhere(diagnostic):
                    continue
                reported += reporting.report(errors, diagnostic, here[0] if here else entry)
        return reported

    def _reported_elsewhere(self, diagnostic: Diagnostic) -> bool:
        """Whether mypy checks the file of the helper that has this error, and finds it in the helper by itself."""
        span = diagnostic.span
        source = next((one for one in self._sources.values() if getattr(one, "path", None) == span.filename), None)
        if not isinstance(source, SourceFile) or "-packages" in source.path or self.modules[source.module].is_stub:
            return False
        options = self.options.clone_for_module(source.module)
        if options.ignore_errors or options.follow_imports != "normal" or "ignore-errors" in source.text:
            return False
        scope = source.scope.innermost(span.line)
        alone = self.kernels(scope.source).decorated(scope) if isinstance(scope.node, Function) else None
        return any((error.code, error.span.line) == (diagnostic.code, span.line) for error in alone or ())

    # Buffers.

    def width_of_alias(self, module: str, name: str) -> Scalar | None:
        source = self._readable(module)
        return _sized(self.kernels(source).resolver.attempt(ast.Name(name), source.scope)) if source else None

    def width_of_argument(self, errors: Errors, call: Context, argument: Expression) -> Scalar | None:
        """The element type that a `dtype` argument names, if it is a constant."""
        scope = self._scope(errors, call.line)
        if scope is None or (found := scope.call_at(self._locate(errors, call))) is None:
            return None
        nodes = [*found.args, *(keyword.value for keyword in found.keywords)]
        node = next((node for node in nodes if position(node) == self._locate(errors, argument)), None)
        return _sized(self.kernels(scope.source).resolver.attempt(node, scope)) if node else None

    def note_rank(self, errors: Errors, call: Context, rank: int | None) -> None:
        self._ranks[errors.file, self._locate(errors, call)] = rank

    def note_view(self, errors: Errors, subscript: Context) -> None:
        self._views.add((errors.file, self._locate(errors, subscript)))

    def operand(
        self, errors: Errors, name: str | None, node: Expression, typed: Type, at_once: bool = False
    ) -> TypedArgument:
        """An argument, with the types that it may really have."""
        scope = self._scope(errors, node.line)
        found = scope.expression_at(self._locate(errors, node)) if scope else None
        if scope is None or found is None:
            return TypedArgument(name, typed, [typed if scope is None else None])
        try:
            possible = self._certainty(scope.source).possible(scope, found, typed, at_once)
        except RecursionError:
            possible = [None]
        written = isinstance(found, ast.Tuple) and not has_star(found.elts)
        literal = not any(isinstance(part, ast.Name) for part in ast.walk(found))
        return TypedArgument(name, typed, possible, len(vars(found)["elts"]) if written else None, literal)

    def note_vetted(self, errors: Errors, node: Context, better: Type | None = None) -> None:
        if scope := self._scope(errors, node.line):
            self._certainty(scope.source).vetted[self._locate(errors, node)] = better

    def check_release(self, errors: Errors, release: Context) -> None:
        """Report the uses that can follow a buffer's `free()` or the end of its `with`."""
        self._releases.add((errors.file, self._locate(errors, release)))
        scope = self._scope(errors, release.line)
        if scope is None or (flow := self._ownership(scope)) is None:
            return
        source, found = scope.source, []
        for use in flow.uses.get(self._locate(errors, release), {}).values():
            if all((errors.file, position(node)) in self._views for node in use.needs):
                name = ast.unparse(use.node)
                message = f"`{name}` is freed as it is returned" if use.returned else f"`{name}` may have been freed"
                fix = "make it without `with`" if use.returned else "use it before it is freed, or free it later"
                note = Note("its memory is given up by the `with` or `free()`", self._span(errors, release))
                found.append(Diagnostic("oxide-freed", message, span_of(source, use.node), fix, (note,)))
        self.report(errors, found)

    def check_launch(self, errors: Errors, call: MethodContext, parameters: Parameters) -> None:
        launch = launches.LaunchCheck(call, parameters, self.lookup, _Surroundings(self, errors, call.context))
        # A stencil's call is overloaded, and mypy would take an error here to mean that another overload is wanted.
        with reporting.unconditionally(errors):
            self._report_arguments(errors, launch.problems())

    def refuse_bare_call(self, errors: Errors, call: Context) -> None:
        """In device code the front end has its own word for a call of a kernel."""
        if not self.is_device_code(errors, call.line):
            refusal = binding.needs_brackets(getattr(getattr(call, "callee", None), "name", "kernel"))
            self._report_arguments(errors, [launches.ArgumentProblem(call, refusal.problem, refusal.fix)])

    def check_group(self, errors: Errors, call: FunctionContext) -> None:
        """Judge the arrays that a group is made of, and note its members for the launches that take it."""
        knowledge, formals = _Surroundings(self, errors, call.context), groups.members_of(call.default_return_type)
        check, members = launches.ArgumentCheck(call.api.options, self.lookup, knowledge), {}
        for name, given, types, kinds in zip(
            call.callee_arg_names, call.args, call.arg_types, call.arg_kinds, strict=True
        ):
            if name in formals and len(given) == 1 and not kinds[0].is_star():
                members[name] = self._locate(errors, given[0]), knowledge.of(given[0], types[0])
                if groups.takes_arrays(formals[name]):
                    check.add(name, formals[name], given[0], types[0])
        self._groups[errors.file, self._locate(errors, call.context)] = members
        self._report_arguments(errors, check.mistyped())

    def _report_arguments(self, errors: Errors, problems: Iterable[launches.ArgumentProblem]) -> None:
        for where, message, fix, code in problems:
            reporting.report(errors, Diagnostic(code, message, self._span(errors, where), fix))


class _Surroundings:
    """What the function around a call tells of its arguments."""

    def __init__(self, session: Session, errors: Errors, call: Context) -> None:
        self.session, self.errors, self.file = session, errors, errors.file
        scope = session._scope(errors, call.line)
        self.flow = session._ownership(scope) if scope else None

    def of(self, expression: Expression, typed: Type) -> Known:
        referent = self.flow.arguments.get(self.session._locate(self.errors, expression)) if self.flow else None
        return Known(typed, self.session.operand(self.errors, None, expression, typed, at_once=True).possible, referent)

    def members(self, group: Known) -> Mapping[str | int, Known]:
        parts = dict(group.referent.parts) if group.referent else {}
        if parts and group.referent and group.referent.rank:
            made = self.session._groups.get((self.file, group.referent.rank.origin), {})
            if made or not isinstance(get_proper_type(group.type), TupleType):
                return {name: known._replace(referent=parts.get(at)) for name, (at, known) in made.items()}
            parts = {}
        kind = get_proper_type(group.type)
        if not isinstance(kind, TupleType) or groups.field_names(kind.partial_fallback.type):
            return {}
        options = [get_proper_type(one) for one in group.possible]
        referents = [*parts.values()] if len(parts) == len(kind.items) else [None] * len(kind.items)
        return {
            at: Known(item, [one.items[at] if _is_like(one, kind) else None for one in options], referent)
            for at, (item, referent) in enumerate(zip(kind.items, referents, strict=True))
        }

    def rank(self, array: Known) -> int | None:
        if array.referent is None or (rank := array.referent.rank) is None:
            return None
        start = self.session._ranks.get((self.file, rank.origin)) if rank.origin else 0
        return None if start is None else start + rank.more

    def overlap(self, one: Known, other: Known) -> bool:
        return bool(one.referent and other.referent and ownership.overlap(one.referent, other.referent, self._is_view))

    def is_freed(self, array: Known) -> bool:
        releases = array.referent.freed if array.referent else ()
        return any(
            (self.file, at) in self.session._releases and all(map(self._is_view, needs)) for at, needs in releases
        )

    def _is_view(self, node: ast.expr) -> bool:
        return (self.file, position(node)) in self.session._views


def _is_like(one: object, other: TupleType) -> TypeGuard[TupleType]:
    return isinstance(one, TupleType) and len(one.items) == len(other.items)


def _ownership(scope: PyScope) -> Ownership | None:
    try:
        return Ownership(scope)
    except RecursionError:
        return None


def _sized(dtype: object) -> Scalar | None:
    if isinstance(dtype, str) and dtype.isalnum():
        try:
            dtype = np.dtype(dtype)
        except TypeError:
            return None
    kind = scalar_of_dtype(dtype) if isinstance(dtype, np.dtype) else element_of(dtype)
    return kind.sized if isinstance(kind, Scalar) else None
