"""From a decorator in the user's source to the rules that its function breaks."""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import itertools
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from oxide.compiler import rules
from oxide.compiler.entries.ring.handlers import RingEntry
from oxide.compiler.entries.ring.options import RingOptions, read_options
from oxide.compiler.entries.static import HelperEntry, OpenBlockEntry
from oxide.compiler.entries.stencil import StencilEntry, settled
from oxide.compiler.frontend import signatures
from oxide.compiler.frontend.definitions import Definition, Opaque, Unresolved
from oxide.compiler.frontend.entry import Declaration, Entry
from oxide.compiler.launch import BadOption, KernelOptions
from oxide.compiler.stencils import MAX_HALO, Tiling
from oxide.compiler.types import Struct
from oxide.errors import ArgumentError, CompileError, Diagnostic, Span
from oxide.lang import marks
from oxide.mypy_plugin import specializations, standins
from oxide.mypy_plugin.arithmetic import is_sequence
from oxide.mypy_plugin.linking import KERNEL_DECORATORS
from oxide.mypy_plugin.resolver import Resolver
from oxide.mypy_plugin.scopes import Function, PyScope, SourceFile
from oxide.mypy_plugin.specializations import Subject
from oxide.mypy_plugin.standins import Decorator, SourceDefinition, is_decorator, is_transparent, kernel_decorator
from oxide.runtime import options as kernel_options

_T = TypeVar("_T")
_LENGTHS = (2, 3, 4, 1, 5, 6, 7, 8)
_MOST_LENGTHS = 24


def span_of(source: SourceFile, node: ast.expr | ast.stmt) -> Span:
    end_line, end_column = node.end_lineno or node.lineno, node.end_col_offset or 0
    return Span(source.path, node.lineno, node.col_offset, end_line, end_column, source.lines[node.lineno - 1])


def unchecked(span: Span, reason: str, fix: str = "") -> Diagnostic:
    return Diagnostic("oxide-unsupported", f"this kernel cannot be checked: {reason}", span, fix)


class Kernels:
    """Checks each function once, however often mypy asks."""

    def __init__(self, resolver: Resolver) -> None:
        self.resolver = resolver
        self._verdicts: dict[ast.AST, list[Diagnostic] | None] = {}
        self._structs = functools.cache(self._declared_structs)

    def decorated(self, scope: PyScope) -> list[Diagnostic] | None:
        """What is wrong with a `def`, or `None` if none of its decorators is known to be oxide's."""
        if scope.node not in self._verdicts:
            with rules.deep_stack():
                self._verdicts[scope.node] = self._decorated(scope)
        return self._verdicts[scope.node]

    def in_module(self, source: SourceFile) -> dict[ast.AST, list[Diagnostic]]:
        """What is wrong with each of a module's kernels."""
        linked, found = self.resolver.changes.linked, {}
        for scope in filter(linked.is_kernel, dict.fromkeys(source.decorated.values())):
            found[typing.cast(ast.AST, scope.node)] = self.decorated(scope) or []
        for name in KERNEL_DECORATORS if "oxide" in source.text else ():
            index = source.index
            for node in (*index.attributes.get(name, ()), *index.reads.get((source.scope, name), ())):
                call, scope = index.parents[node], index.scopes[node]
                call = index.parents[call] if isinstance(call, ast.Call) and not call.args else call
                if not isinstance(call, ast.Call) or not call.args:
                    continue
                if kernel_decorator(self.resolver.attempt(call.func, scope)):
                    found[call] = self.called(call, scope)
        return found

    def _decorated(self, scope: PyScope) -> list[Diagnostic] | None:
        assert isinstance(scope.node, Function) and scope.parent
        wrapped = False
        for node in reversed(scope.node.decorator_list):
            decorator = self.resolver.attempt(node, scope.parent)
            if not is_decorator(decorator):
                wrapped |= not is_transparent(decorator)
                continue
            span = span_of(scope.source, node)
            if isinstance(scope.node, ast.AsyncFunctionDef):
                message = f"`{scope.node.name}` is async, and device code cannot wait"
                return [Diagnostic("oxide-unsupported", message, span, "use a plain `def`")]
            if wrapped and decorator is not marks.device:
                return [unchecked(span, "another decorator comes between", "put this one directly on the `def`")]
            return self._check(decorator, self.resolver.definition(scope), span)
        return None

    def called(self, call: ast.Call, scope: PyScope) -> list[Diagnostic]:
        """What is wrong with the function in `ox.kernel(function)`."""
        if call not in self._verdicts:
            span = span_of(scope.source, call)
            with rules.deep_stack():
                decorator = self.resolver.attempt(call.func, scope)
                definition = standins.definition_of(self.resolver.attempt(call.args[0], scope))
                if definition and is_decorator(decorator):
                    if call.keywords and not isinstance(decorator, Decorator):
                        decorator = Decorator(decorator, {option.arg: option.value for option in call.keywords}, scope)
                    self._verdicts[call] = self._check(decorator, definition, span)
                elif decorator is not marks.device:
                    reason = "its function or its options are known only when the program runs"
                    self._verdicts[call] = [unchecked(span, reason, "write the decorator on the `def`")]
        return self._verdicts.get(call) or []

    def _check(self, decorator: object, definition: SourceDefinition, span: Span) -> list[Diagnostic]:
        try:
            is_plain = decorator is not marks.device and kernel_decorator(decorator) == "kernel"
            if is_plain and (names := signatures.of_any_length(definition)):
                return self._for_some_length(decorator, definition, names)
            return self._errors(decorator, definition)
        except CompileError as error:
            return [error.diagnostic]
        except Unresolved as error:
            return [unchecked(span, str(error), error.fix)]
        except Exception as error:
            # An editor's checker must outlive any fault of the compiler's, and must not pass the kernel either.
            return [unchecked(span, f"oxide failed with {type(error).__name__}: {error}", "please report this")]

    def _errors(self, decorator: object, definition: SourceDefinition) -> list[Diagnostic]:
        subject = self._subject(decorator, definition)
        if subject is None:
            return []
        generic = any(getattr(slot, "variables", ()) for slot in subject.slots)
        structs = self._structs(definition.scope.source) if generic else ()
        return specializations.check(subject._replace(structs=structs))

    def _for_some_length(self, decorator: object, definition: SourceDefinition, names: list[str]) -> list[Diagnostic]:
        """A kernel need not make sense for every length of a `tuple[X, ...]`, so the first that suits it decides."""
        alike = [(length,) * len(names) for length in _LENGTHS]
        choices, verdicts = itertools.chain(alike, itertools.product(_LENGTHS[:4], repeat=len(names))), []
        for lengths in itertools.islice(choices, _MOST_LENGTHS):
            fitted = copy.copy(definition)
            fitted.lengths = dict(zip(names, lengths, strict=True))
            verdicts.append(self._errors(decorator, fitted))
            if not any(map(specializations.is_about_types, verdicts[-1])):
                return verdicts[-1]
        return verdicts[0]

    def _subject(self, decorator: object, definition: SourceDefinition) -> Subject | None:
        if decorator is marks.device:
            slots = specializations.helper_slots(definition)
            return None if slots is None else Subject(Declaration(definition, entry=HelperEntry()), slots)
        options = _Options(self.resolver, decorator)
        if kernel_decorator(decorator) == "stencil":
            tiling = settled(definition, options.tiling(definition.span(definition.node)._replace(end_line=0)))
            declaration = Declaration(definition, KernelOptions(tiling.block), options.requires(), StencilEntry(tiling))
        elif kernel_decorator(decorator) == "ring_kernel":
            ring = options.ring()
            declaration = Declaration(definition, KernelOptions((ring.block_size, 1, 1)), entry=RingEntry(ring))
        else:
            entry = OpenBlockEntry(sizes) if (sizes := options.open_block()) else Entry()
            declaration = Declaration(definition, options.kernel(), options.requires(), entry)
        return Subject(declaration, declaration.entry.parameters(definition))

    def _declared_structs(self, source: SourceFile) -> list[Struct]:
        found = []
        for name, bindings in source.scope.bindings.items():
            if getattr(bindings[-1], "decorator_list", None) and isinstance(bindings[-1], ast.ClassDef):
                with contextlib.suppress(Unresolved):
                    found.append(signatures.struct_of(self.resolver.lookup(source.scope, name)))
        return [struct for struct in found if struct]


class _Options:
    """The arguments of a decorator."""

    def __init__(self, resolver: Resolver, decorator: object) -> None:
        self.given: dict[str, object] = {}
        """An `Unresolved` stands for one that cannot be evaluated."""
        self.spans: dict[str, Span] = {}
        if not isinstance(decorator, Decorator):
            return
        for name, node in decorator.options.items():
            if name is None:
                raise Unresolved("its options are given by `**`", "write each one by name")
            self.spans[name] = span_of(decorator.scope.source, node)
            try:
                self.given[name] = resolver.evaluate(node, decorator.scope)
            except Unresolved as error:
                self.given[name] = error

    def _read(self, reader: Callable[..., _T], *arguments: object) -> _T:
        try:
            return reader(*arguments)
        except BadOption as error:
            raise CompileError(Diagnostic("oxide-type", error.problem, self.spans[error.name], error.fix)) from None

    def _needed(self, name: str) -> object:
        if isinstance(value := self.given.get(name), Unresolved):
            raise value
        return value

    def _assuming(self, assumed: Mapping[str, object]) -> dict[str, object]:
        """Those of these options that are given, with what is assumed in place of each part that is unknown."""
        found = {}
        for name, value in ((name, self.given[name]) for name in assumed if name in self.given):
            parts = [assumed[name] if isinstance(part, Opaque | Unresolved) else part for part in _parts(value)]
            found[name] = tuple(parts) if is_sequence(value) else parts[0]
        return found

    def kernel(self) -> KernelOptions:
        given = {name: value for name, value in self.given.items() if name != "requires"}
        if (grid := self._open_grid()) is not None:
            del given["grid"]
        vague = [name for name in given if any(isinstance(part, Opaque | Unresolved) for part in _parts(given[name]))]
        for name in (name for name in vague if name in KernelOptions._fields and name not in kernel_options.ASSUMED):
            self._needed(name)
            raise Unresolved(f"its `{name}` is known only when the program runs", "write it as a constant")
        options = self._read(kernel_options.read_options, given, kernel_options.ASSUMED.keys() & vague)
        return options if grid is None else options._replace(grid=grid)

    def _open_grid(self) -> Any:
        """The definition of a grid's function, or its sizes if some are unknown, as a factory's parameter is."""
        if definition := standins.definition_of(given := self.given.get("grid")):
            return definition
        sizes = tuple(_parts(given))
        return sizes if any(isinstance(size, Opaque) for size in sizes) else None

    def open_block(self) -> list[int | Opaque]:
        """The sizes of a block, if some are unknown, as a factory's parameter is."""
        given = _parts(self.given.get("block"))
        sizes = [size for size in given if isinstance(size, Opaque) or (isinstance(size, int) and size > 0)]
        if not len(sizes) == len(given) <= 3 or not any(isinstance(size, Opaque) for size in sizes):
            return []
        return [*sizes, 1, 1][:3]

    def tiling(self, span: Span) -> Tiling:
        """A stencil's. An unknown halo admits any offset, and an unknown boundary is taken to wrap."""
        self._needed("tile")
        try:
            return Tiling.of(**self._assuming({"tile": 4, "halo": MAX_HALO, "boundary": "wrap", "shared": None}))
        except ArgumentError as error:
            raise CompileError(Diagnostic("oxide-type", str(error), span)) from None

    def ring(self) -> RingOptions:
        """A ring kernel's. An unknown switch is taken to be on, and an unknown number to be its default."""
        assumed = {name: isinstance(usual, bool) or usual for name, usual in RingOptions._field_defaults.items()}
        return self._read(read_options, self._assuming(assumed))

    def requires(self) -> Definition | None:
        if (function := self._needed("requires")) is None:
            return None
        if (definition := standins.definition_of(function)) is None:
            raise Unresolved("its `requires` is known only when the program runs", "write it as a lambda")
        return definition


def _parts(value: object) -> list[object]:
    return list(value) if is_sequence(value) else [value]
