"""A module with the user's modules that it imports, and which definition a name in them stands for.

Nothing is evaluated here, so the resolver may ask while it is working out a value.
"""

from __future__ import annotations

import ast
import builtins
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import TypeAlias

from oxide.lang.slices import MAX_RANK
from oxide.mypy_plugin.scopes import Assigned, Binding, Function, Imported, PyScope, SourceFile, parameters_of

Meaning: TypeAlias = PyScope | str | None
"""One of the user's modules, classes or functions; the dotted name of something in a library; or unknown."""

KERNEL_DECORATORS = ("kernel", "stencil", "ring_kernel")
_KNOWN = ("oxide.", "builtins.")
_LAUNCH_METHODS = ("forall", "using", "lazy", "compile", "start", "start_paused")


class Linked:
    def __init__(self, root: SourceFile, own: Callable[[str], SourceFile | None]) -> None:
        """`own` gives the source of a module, unless it is a library's."""
        self.root, self.own = root, own
        self._names: dict[tuple[PyScope, str], Meaning] = {}

    @functools.cached_property
    def sources(self) -> list[SourceFile]:
        """The root, and what it imports at any remove."""
        found = {self.root.module: self.root}
        pending = [self.root]
        for source in pending:
            for name in sorted(source.imports - found.keys()):
                if imported := self.own(name):
                    pending.append(found.setdefault(name, imported))
        return pending

    @functools.cached_property
    def imports(self) -> dict[str, list[tuple[PyScope, str, tuple[str, ...], str | None]]]:
        """By module, each variable that an import of it binds.

        With it come the attributes that lead from the variable to the module, and the member that it holds instead.
        """
        found: dict[str, list[tuple[PyScope, str, tuple[str, ...], str | None]]] = {}
        for scope in (scope for source in self.sources for scope in source.scopes):
            for node in scope.statements:
                for alias in node.names if isinstance(node, ast.Import) else ():
                    root, *path = [alias.asname] if alias.asname else alias.name.split(".")
                    found.setdefault(alias.name, []).append((scope, root, tuple(path), None))
                    found.setdefault(root, []).extend([(scope, root, (), None)] if path else [])
                if isinstance(node, ast.ImportFrom):
                    base = scope.source.absolute("." * node.level + (node.module or "")) or ""
                    for alias in node.names:
                        name = alias.asname or alias.name
                        found.setdefault(base, []).append((scope, name, (), alias.name))
                        found.setdefault(f"{base}.{alias.name}", []).append((scope, name, (), None))
        return found

    def attributes(self, name: str) -> Iterator[tuple[PyScope, ast.Attribute]]:
        """Each `something.name`."""
        for source in self.sources:
            for node in source.index.attributes.get(name, ()) if name in source.text else ():
                yield source.index.scopes[node], node

    def rank_in_use(self, name: str) -> int:
        """The most axes by which a table of this name is indexed, or with which a function takes it."""
        uses: list[tuple[PyScope, ast.expr]] = [*self.attributes(name)]
        for index in (source.index for source in self.sources if name in source.text):
            reads = (node for (_, variable), nodes in index.reads.items() if variable == name for node in nodes)
            uses += [(index.scopes[node], node) for node in reads]
        return min(max((self._axes_used(scope, node) for scope, node in uses), default=1), MAX_RANK) or 1

    def _axes_used(self, scope: PyScope, node: ast.expr) -> int:
        match parent := scope.source.index.parents[node]:
            case ast.Subscript(_, index) if node is parent.value:
                indices = index.elts if isinstance(index, ast.Tuple) else [index]
                own = sum(not isinstance(one, ast.Constant) or type(one.value) is int for one in indices)
                return max(own, self._axes_used(scope, parent) + own - sum(isinstance(x, ast.Slice) for x in indices))
            case ast.Attribute(attr="T"):
                return self._axes_used(scope, parent)
            case ast.Attribute(attr="shape" | "get"):
                match scope.source.index.parents[parent]:
                    case ast.Subscript(_, ast.Constant(int(axis))):
                        return axis + 1
                    case ast.Assign([ast.Tuple(items)]) | ast.Call(_, [ast.Tuple(items), *_]):
                        return len(items)
            case ast.Call() if node in parent.args and isinstance(callee := self.meaning(parent.func, scope), PyScope):
                parameters = parameters_of(callee.node) if isinstance(callee.node, Function) else []
                taken = parameters[parent.args.index(node) :]
                found = re.search(r"Slice(\d)D", ast.unparse(taken[0])) if taken else None
                return int(found[1]) if found else 0
        return 0

    @functools.cached_property
    def classes(self) -> list[PyScope]:
        return [scope for source in self.sources for scope in source.scopes if isinstance(scope.node, ast.ClassDef)]

    def lineage(self, cls: PyScope) -> list[PyScope]:
        """A class and those of the user's that it inherits from."""
        found = [cls]
        for scope in found:
            assert isinstance(scope.node, ast.ClassDef) and scope.parent
            for base in scope.node.bases:
                parent = self.meaning(base.value if isinstance(base, ast.Subscript) else base, scope.parent)
                if isinstance(parent, PyScope) and isinstance(parent.node, ast.ClassDef) and parent not in found:
                    found.append(parent)
        return found

    def methods(self, cls: PyScope) -> list[PyScope]:
        members = (member for scope in self.lineage(cls) for member in scope.children.values())
        return [member for member in members if isinstance(member.node, Function)]

    def decorators(self, scope: PyScope) -> set[str]:
        """The names of a definition's decorators, if they are oxide's or Python's own."""
        nodes = getattr(scope.node, "decorator_list", ())
        found = (self.meaning(node, scope.parent or scope) for node in nodes)
        return {name.rpartition(".")[2] for name in found if isinstance(name, str) and name.startswith(_KNOWN)}

    def is_kernel(self, meaning: Meaning) -> bool:
        return isinstance(meaning, PyScope) and not self.decorators(meaning).isdisjoint(KERNEL_DECORATORS)

    def meaning(self, node: ast.expr, scope: PyScope) -> Meaning:
        """A launch means its kernel, and a decorator with options means the decorator."""
        match node:
            case ast.Name(name):
                found = self._variable(scope.owner(name), name)
                unbound = name not in scope.owner(name).bindings
                return found or (f"builtins.{name}" if unbound and name in vars(builtins) else None)
            case ast.Attribute(owner, name):
                return self._member(self.meaning(owner, scope), name)
            case ast.Subscript(inner) | ast.Call(inner):
                found = self.meaning(inner, scope)
                configured = isinstance(found, str) and found.rpartition(".")[2] in KERNEL_DECORATORS
                return found if self.is_kernel(found) or (configured and not getattr(node, "args", ())) else None
        return None

    def _member(self, owner: Meaning, name: str) -> Meaning:
        if not isinstance(owner, PyScope):
            return owner and f"{owner}.{name}"
        if isinstance(owner.node, Function):
            return owner if name in _LAUNCH_METHODS and self.is_kernel(owner) else None
        if owner.parent:
            return next((self._variable(cls, name) for cls in self.lineage(owner) if name in cls.bindings), None)
        part = self.own(f"{owner.source.module}.{name}")
        return self._variable(owner, name) or (part.scope if part else None)

    def _variable(self, scope: PyScope, name: str) -> Meaning:
        if (scope, name) not in self._names:
            self._names[scope, name] = None
            found = {self._bound(scope, binding) for binding in scope.bindings.get(name, ())}
            for star in () if found else scope.bindings.get("*", ()):
                assert isinstance(star, Imported)
                module = self._module(star.module, scope.source)
                if isinstance(module, PyScope) or hasattr(sys.modules.get(module or ""), name):
                    found |= {self._member(module, name)} - {None}
            certain = len(found) == 1 and (scope, name) not in scope.source.rebindings
            self._names[scope, name] = found.pop() if certain else None
        return self._names[scope, name]

    def _bound(self, scope: PyScope, binding: Binding) -> Meaning:
        match binding:
            case Imported(module, member):
                found = self._module(module, scope.source)
                return self._member(found, member) if member else found
            case Assigned(value, path=(), iterated=False):
                return self.meaning(value, scope)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return scope.children[binding]
        return None

    def _module(self, name: str, importer: SourceFile) -> Meaning:
        absolute = importer.absolute(name)
        return source.scope if absolute and (source := self.own(absolute)) else absolute
