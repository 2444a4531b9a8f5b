"""An escape analysis over a module and all that it imports.

An object is followed from the variable that first holds it through every alias, view, container, parameter and result,
with no regard to order. Wherever it cannot be followed it has escaped, and anything in it may change. Modules and
classes are followed likewise, since to assign one's attribute is to rebind a variable.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from oxide.mypy_plugin import callees
from oxide.mypy_plugin.callees import Effect
from oxide.mypy_plugin.linking import Linked
from oxide.mypy_plugin.records import ClassInfo, parts_of
from oxide.mypy_plugin.scopes import Assigned, Function, PyScope, defaults_of, has_star, parameters_of

Kind: TypeAlias = Literal["assigned", "writes", "resizes", "escapes"]

ANY = "*"
"""In place of an attribute's name."""
CONSTRUCTORS = ("__init__", "__post_init__")
_ITEM, _RESULT = "[]", "()"
_CLASS_METHODS = ("__new__", "__init_subclass__", "__class_getitem__")
_SETTERS = ("setattr", "delattr", "__setattr__", "__delattr__", "object")
"""The last is `mock.patch.object`."""
_REFLECTION = re.compile(r"\b(globals|locals|vars|exec|modules|import_module)\b")
_VIEW_AXES = 64
_DEEPEST = 4
_MOST_STEPS = 100_000


class Change(NamedTuple):
    thing: object
    """An object, or the scope of a module or a class."""
    kind: Kind
    scope: PyScope
    node: ast.AST
    attribute: str = ""
    """The one that is assigned."""


class Alias(NamedTuple):
    """What an expression gives."""

    thing: object
    axes: int = 0
    """For an array, how many the view of it has at most."""
    inside: tuple[str, ...] = ()
    """If the expression gives something else, the attributes, items and calls that lead from that to the thing."""

    def within(self, *steps: str) -> Alias:
        return self._replace(inside=(*steps, *self.inside))

    def entered(self) -> Alias:
        return self._replace(inside=self.inside[1:])


def aliases(things: Iterable[object]) -> list[Alias]:
    """For those that can change."""
    return [Alias(one, one.ndim if type(one) is np.ndarray else 0) for one in things if is_changeable(one)]


def is_changeable(value: object) -> bool:
    if type(value) is tuple:
        return any(map(is_changeable, value))
    return type(value) in (list, np.ndarray) or ClassInfo.of(type(value)) is not None


def name_given(call: ast.AST, place: int) -> str:
    """The name of an attribute, as an argument gives it."""
    return _name_in(next(iter(getattr(call, "args", ())[place:]), None))


def _name_in(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ANY


class Search:
    """Follows some objects to every expression that may give them."""

    def __init__(self, linked: Linked) -> None:
        self.linked = linked
        self._found: list[Change] = []
        self._seen: set[object] = set()
        self._pending: list[tuple[PyScope, ast.AST, Alias]] = []

    def run(self) -> list[Change]:
        while self._pending:
            scope, node, alias = self._pending.pop()
            if len(alias.inside) > _DEEPEST or len(self._seen) > _MOST_STEPS:
                self._found.append(Change(alias.thing, "escapes", scope, node))
            elif not self.linked.is_kernel(scope) and node in scope.source.index.parents:
                self._use(scope, node, scope.source.index.parents[node], alias)
        return self._found

    def _is_new(self, where: object, alias: Alias) -> bool:
        key = where, id(alias.thing), alias.axes, alias.inside
        new = key not in self._seen
        self._seen.add(key)
        return new

    def _change(self, scope: PyScope, node: ast.AST, alias: Alias, kind: Kind, attribute: str = "") -> None:
        # Device code calls only device code, in which a store is followed like any other.
        if kind == "escapes" and "device" in self.linked.decorators(scope):
            return
        if not alias.inside or kind == "escapes":
            self._found.append(Change(alias.thing, kind, scope, node, attribute))

    # Where a value goes.

    def expression(self, scope: PyScope, node: ast.AST, *given: Alias) -> None:
        self._pending += [(scope, node, alias) for alias in given if self._is_new(node, alias)]

    def variable(self, scope: PyScope, name: str, alias: Alias) -> None:
        if not self._is_new((scope, name), alias):
            return
        index = scope.source.index
        for node in index.reads.get((scope, name), ()):
            self.expression(index.scopes[node], node, alias)
        if len(alias.inside) > _DEEPEST:
            self._found.append(Change(alias.thing, "escapes", scope, scope.node))
        elif not isinstance(scope.node, Function | ast.Lambda):
            self.namespace(scope, alias.within(name))

    def namespace(self, scope: PyScope, alias: Alias) -> None:
        """`alias` is what a module or a class gives."""
        if not self._is_new(scope, alias):
            return
        if scope.parent:
            assert isinstance(scope.node, ast.ClassDef)
            self.variable(scope.parent.owner(scope.node.name), scope.node.name, alias)
            for method in self.linked.methods(scope):
                self.receiver(method, alias, on_class=None if alias.inside else True)
            return
        for importer, name, path, member in self.linked.imports.get(scope.source.module, ()):
            if member is None:
                self.variable(importer.owner(name), name, alias.within(*path))
            elif alias.inside and member in (alias.inside[0], ANY):
                name = alias.inside[0] if member == ANY else name
                self.variable(importer.owner(name), name, alias.entered())
        self._reflection(scope, alias)

    def _reflection(self, module: PyScope, alias: Alias) -> None:
        """The ways to a module that do not import it by name."""
        for source in dict.fromkeys([module.source, *self.linked.sources]):
            if not _REFLECTION.search(source.text):
                continue
            index, own = source.index, source is module.source
            for name in ("globals", "locals", "vars", "exec") if own else ():
                for node in index.reads.get((module, name), ()):
                    scope, call = index.scopes[node], index.parents[node]
                    if name == "exec" and len(getattr(call, "args", ())) < 2:
                        self._change(scope, node, alias, "escapes")
                    elif isinstance(call, ast.Call) and not call.args and (name == "globals" or scope is module):
                        self._dictionary(scope, call, alias)
            finders = [*index.attributes.get("modules", ()), *index.attributes.get("import_module", ())]
            for found in (index.parents[node] for node in finders):
                key = found.slice if isinstance(found, ast.Subscript) else next(iter(getattr(found, "args", ())), None)
                if _name_in(key) == module.source.module or (own and getattr(key, "id", "") == "__name__"):
                    self.expression(index.scopes[found], found, alias)

    def receiver(self, method: PyScope, alias: Alias, on_class: bool | None) -> None:
        """Give a method's first parameter, if that is a class, an instance, or with `None` either."""
        assert isinstance(method.node, Function)
        marks = self.linked.decorators(method)
        takes_class = "classmethod" in marks or method.node.name in _CLASS_METHODS
        if "staticmethod" not in marks and on_class in (None, takes_class):
            self._parameter(method, 0, alias)
            for node in method.source.index.reads.get((method.source.scope, "super"), ()):
                if method.source.index.scopes[node] is method:
                    self.expression(method, method.source.index.parents[node], alias)

    def _parameter(self, function: PyScope, place: int | str | None, alias: Alias) -> None:
        """`None` is any place."""
        assert isinstance(function.node, Function)
        arguments = function.node.args
        named = _parameters_at(function.node, place)
        for parameter in named:
            self.variable(function, parameter.arg, alias)
        for rest in (arguments.vararg, arguments.kwarg) if place is None or not named else ():
            if rest:
                self.variable(function, rest.arg, alias.within(_ITEM))

    def _bind(self, scope: PyScope, target: ast.expr, alias: Alias) -> None:
        match target:
            case ast.Name(name):
                self.variable(scope.owner(name), name, alias)
            case ast.Tuple(items) | ast.List(items):
                starred = has_star(items)
                for place, item in enumerate(items):
                    for part in _items(alias, None if starred else place):
                        rest = isinstance(item, ast.Starred)
                        self._bind(scope, getattr(item, "value", item) if rest else item, part.within(*[_ITEM] * rest))
            case ast.Attribute(owner, name):
                # Whose attribute it is is not followed, so any attribute of that name may give it.
                for outer, node in self.linked.attributes(name):
                    self.expression(outer, node, alias)
                if isinstance(holder := self.linked.meaning(owner, scope), PyScope):
                    self.variable(holder, name, alias)
            case ast.Subscript(slice=ast.Slice()):
                for part in _copied(alias):
                    self._change(scope, target, part, "escapes")
            case _:
                self._change(scope, target, alias, "escapes")

    # What is done with it.

    def _use(self, scope: PyScope, node: ast.AST, parent: ast.AST, alias: Alias) -> None:
        if isinstance(parent, ast.AugAssign) and node is parent.target and not alias.inside:
            self._change(scope, node, alias, "resizes" if type(alias.thing) is list else "writes")
        match parent:
            case ast.Attribute():
                self._attribute(scope, parent, parent.attr, alias)
            case ast.Subscript() if node is parent.value:
                self._subscript(scope, parent, alias)
            case ast.Call() if node is parent.func:
                if alias.inside:
                    # An instance has the attributes of its class.
                    self.expression(scope, parent, alias.entered() if alias.inside[0] == _RESULT else alias)
            case ast.Call():
                before = parent.args[: parent.args.index(node)]  # type: ignore[arg-type]
                self._argument(scope, parent, None if has_star([*before, node]) else len(before), alias)
            case ast.keyword() if isinstance(call := scope.source.index.parents[parent], ast.Call):
                self._argument(scope, call, parent.arg, alias if parent.arg else alias.entered())
            case ast.Assign() | ast.AnnAssign() | ast.NamedExpr() if node is parent.value:
                for target in parent.targets if isinstance(parent, ast.Assign) else [parent.target]:
                    self._bind(scope, target, alias)
                self.expression(scope, parent, *[alias] * isinstance(parent, ast.NamedExpr))
            case ast.For() | ast.AsyncFor() | ast.comprehension() if node is parent.iter:
                for part in _items(alias):
                    self._bind(scope, parent.target, part)
            case ast.Starred():
                self.expression(scope, parent, *_items(alias))
            case ast.Tuple(items) | ast.List(items) if isinstance(parent.ctx, ast.Load):
                fixed = isinstance(parent, ast.Tuple) and not has_star(items)
                self.expression(scope, parent, alias.within(f"[{items.index(node)}]" if fixed else _ITEM))  # type: ignore[arg-type]
            case ast.Set() | ast.Dict() | ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                self.expression(scope, parent, alias.within(_ITEM))
            case ast.IfExp() | ast.BoolOp() | ast.Await() if node is not getattr(parent, "test", None):
                self.expression(scope, parent, alias)
            case ast.BinOp():
                self.expression(scope, parent, *(part.within(_ITEM) for part in _copied(alias)))
            case ast.AugAssign() if node is parent.value:
                for part in _copied(alias):
                    self._bind(scope, parent.target, part.within(_ITEM))
            case ast.Return():
                self._returned(scope, parent, alias)
            case ast.arguments():
                function = scope.children.get(scope.source.index.parents[parent])  # type: ignore[call-overload]
                names = [name for name, default in defaults_of(parent).items() if default is node]
                self.variable(function or scope.owner(names[0]), names[0], alias)
            case ast.ClassDef() if node in parent.bases:
                if alias.inside:
                    self.namespace(scope.children[parent], alias)
            case ast.Lambda():
                self.expression(scope, parent, alias.within(_RESULT))
            case ast.Match() if not isinstance(alias.thing, PyScope):
                self._change(scope, node, alias, "escapes")
            case ast.Yield() | ast.YieldFrom() | ast.withitem() | ast.Raise():
                self._change(scope, node, alias, "escapes")

    def _returned(self, function: PyScope, node: ast.AST, alias: Alias) -> None:
        assert isinstance(function.node, Function) and function.parent
        name = function.node.name
        if not isinstance(function.parent.node, ast.ClassDef):
            self.variable(function.parent.owner(name), name, alias.within(_RESULT))
        elif name.startswith("__"):
            self._change(function, node, alias, "escapes")
        else:
            is_property = any("property" in ast.unparse(mark) for mark in function.node.decorator_list)
            for scope, use in self.linked.attributes(name):
                self.expression(scope, use, alias if is_property else alias.within(_RESULT))

    def _attribute(self, scope: PyScope, node: ast.Attribute | ast.Call, name: str, alias: Alias) -> None:
        """`node` is `alias.name`, or `getattr` of it."""
        thing, parent = alias.thing, scope.source.index.parents[node]
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            self._assigned(scope, node, name, alias)
            if not isinstance(parent, ast.AugAssign):
                return
        if name == "__dict__":
            self._dictionary(scope, node, alias)
        elif alias.inside:
            if alias.inside[0].startswith("["):
                steps = _CONTAINER_METHODS.get(name, (_ITEM,))
                self.expression(scope, node, alias.entered().within(_RESULT, *steps))
            elif ANY in (name, alias.inside[0]) or name == alias.inside[0]:
                self.expression(scope, node, alias.entered())
            elif name == "__class__":
                self.expression(scope, node, alias)
        elif type(thing) is np.ndarray:
            effect = callees.ARRAY_ATTRIBUTES.get(name, "writes")
            call = parent if isinstance(parent, ast.Call) and parent.func is node else None
            self._apply(scope, call or node, "views" if call and callees.may_not_copy(call) else effect, alias)
        elif type(thing) is list:
            self._apply(scope, parent, callees.LIST_METHODS.get(name, "resizes"), alias)
        elif name in ("__setattr__", "__delattr__"):
            self._assigned(scope, node, name_given(parent, 0), alias)
        elif name in CONSTRUCTORS and not isinstance(thing, PyScope) and not isinstance(parent, ast.Assign):
            self._change(scope, node, alias, "escapes")
        elif ClassInfo.of(type(thing)):
            fields = [part for field, part in vars(thing).items() if name in (field, ANY, "_replace", "_asdict")]
            steps = (_RESULT, ANY) if name in _COPIERS else ()
            self.expression(scope, node, *(one.within(*steps) for one in aliases(fields)))
            if name == ANY and isinstance(parent, ast.Call) and parent.func is node:
                self._change(scope, node, alias, "escapes")

    def _assigned(self, scope: PyScope, node: ast.AST, name: str, alias: Alias) -> None:
        if type(alias.thing) is np.ndarray:
            self._change(scope, node, alias, "writes" if name in ("flat", "real", "imag") else "resizes")
        else:
            self._change(scope, node, alias, "assigned", ANY if name in ("__dict__", "__class__") else name)

    def _dictionary(self, scope: PyScope, node: ast.AST, alias: Alias) -> None:
        """`node` is `vars(alias)`."""
        index = scope.source.index
        match parent := index.parents[node]:
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                self._assigned(scope, parent, _name_in(parent.slice), alias)
                return
            case ast.Attribute(attr="get" | "items" | "keys" | "values" | "copy") | ast.Subscript():
                pass
            case ast.Call(function) if self.linked.meaning(function, scope) in _DICTIONARY_READERS:
                pass
            case ast.Compare() | ast.FormattedValue() | ast.For() | ast.comprehension() | ast.keyword(arg=None):
                pass
            case _:
                self._assigned(scope, node, ANY, alias)
        parts = [alias.entered()] if alias.inside else aliases(parts_of(alias.thing))
        if isinstance(parent, ast.Subscript) and alias.inside and _name_in(parent.slice) not in (ANY, alias.inside[0]):
            return
        self.expression(scope, node, *(part.within(_ITEM) for part in parts))

    def _subscript(self, scope: PyScope, node: ast.Subscript, alias: Alias) -> None:
        indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        whole = [index for index in indices if not _is_slice(index, scope)]
        if not isinstance(node.ctx, ast.Load):
            resizes = type(alias.thing) is list and (isinstance(node.ctx, ast.Del) or not whole)
            self._change(scope, node, alias, "resizes" if resizes else "writes")
            if not isinstance(scope.source.index.parents[node], ast.AugAssign):
                return
        if isinstance(alias.thing, PyScope) and not alias.inside:
            self.expression(scope, node, alias)
        elif type(alias.thing) is np.ndarray and not alias.inside:
            plain = all(index in whole or isinstance(index, ast.Slice) for index in indices)
            axes = alias.axes - len(whole) if plain else _VIEW_AXES
            self.expression(scope, node, *[alias._replace(axes=axes)] * (axes > 0))
        elif whole:
            place = getattr(node.slice, "value", None)
            self.expression(scope, node, *_items(alias, place if type(place) is int else None))
        else:
            self.expression(scope, node, *(part.within(_ITEM) for part in _items(alias)))

    def _argument(self, scope: PyScope, call: ast.Call, place: int | str | None, alias: Alias) -> None:
        callee = self.linked.meaning(call.func, scope)
        name = callee.rpartition(".")[2] if isinstance(callee, str) else getattr(call.func, "attr", "")
        if place == "out" and not isinstance(callee, PyScope):
            for part in (alias, *(_items(alias) if alias.inside else ())):
                self._change(scope, call, part, "writes")
        elif name in _SETTERS and place == 0 and len(call.args) > 1 and not isinstance(callee, PyScope):
            self._assigned(scope, call, name_given(call, 1), alias)
        elif callee == "builtins.getattr" and place == 0:
            self._attribute(scope, call, name_given(call, 1), alias)
        elif callee == "builtins.vars":
            self._dictionary(scope, call, alias)
        elif callee == "builtins.type" and alias.inside:
            self.expression(scope, call, alias)
        elif callee == "dataclasses.field":
            self.expression(scope, call, alias.entered() if place == "default_factory" and alias.inside else alias)
        elif callee == "dataclasses.replace" and isinstance(place, str):
            self.expression(scope, call, alias.within(place))
        elif isinstance(callee, str):
            self._apply(scope, call, callees.effect_of(callee, call, place), alias)
        elif isinstance(callee, PyScope) and callee.parent:
            self._passed(scope, call, callee, place, alias)
        else:
            self._passed_to_a_value(scope, call, name, place, alias)

    def _passed(self, scope: PyScope, call: ast.Call, callee: PyScope, place: int | str | None, alias: Alias) -> None:
        after_receiver = place + 1 if isinstance(place, int) else place
        if isinstance(callee.node, ast.ClassDef):
            holder = alias.within(place if isinstance(place, str) else ANY)
            self.expression(scope, call, holder)
            for method in self.linked.methods(callee):
                self.receiver(method, holder, on_class=False)
                if (name := getattr(method.node, "name", "")) in (*CONSTRUCTORS, "__new__"):
                    self._parameter(method, None if name == "__post_init__" else after_receiver, alias)
        elif self.linked.is_kernel(callee):
            assert isinstance(callee.node, Function) and callee.parent
            # A stencil and a ring kernel have parameters that no launch passes.
            place = place if "kernel" in self.linked.decorators(callee) or isinstance(place, str) else None
            kinds = [parameter.annotation for parameter in _parameters_at(callee.node, place)]
            if not all(self._is_read_only(kind, callee) for kind in kinds):
                self._change(scope, call, alias, "writes")
        else:
            self._parameter(callee, after_receiver if "classmethod" in self.linked.decorators(callee) else place, alias)

    def _is_read_only(self, annotation: ast.expr | None, kernel: PyScope) -> bool:
        """Whether a kernel's parameter is certainly a `Slice`."""
        if isinstance(annotation, ast.BinOp):
            return self._is_read_only(annotation.left, kernel)
        found = self.linked.meaning(annotation.value, kernel) if isinstance(annotation, ast.Subscript) else None
        return isinstance(found, str) and bool(re.fullmatch(r"Slice(\dD)?|Distinct|Offsets", found.rpartition(".")[2]))

    def _passed_to_a_value(
        self, scope: PyScope, call: ast.Call, name: str, place: int | str | None, alias: Alias
    ) -> None:
        """The callee is a method of an object that is not followed, or is not known at all."""
        members = (member for cls in self.linked.classes for member in cls.children.values())
        methods = [one for one in members if isinstance(one.node, Function) and one.node.name == name]
        for method in methods:
            shifted = isinstance(place, int) and "staticmethod" not in self.linked.decorators(method)
            self._parameter(method, place + 1 if isinstance(place, int) and shifted else place, alias)
        match call.func:
            case ast.Subscript(slice=ast.Tuple()) | ast.Call(ast.Attribute(attr="forall" | "using")):
                self._change(scope, call, alias, "writes")
            case _ if name in callees.KEEPING_METHODS or not (methods or name in callees.READING_METHODS):
                self._change(scope, call, alias, "escapes")

    def _apply(self, scope: PyScope, result: ast.AST, effect: Effect, alias: Alias) -> None:
        match effect:
            case "returns":
                self.expression(scope, result, alias)
            case "views" if type(alias.thing) is np.ndarray:
                self.expression(scope, result, alias._replace(axes=_VIEW_AXES))
            case "copies" if ClassInfo.of(type(alias.thing)) and not alias.inside:
                for name, value in vars(alias.thing).items():
                    self.expression(scope, result, *(part.within(name) for part in aliases([value])))
            case "copies" if alias.inside and not alias.inside[0].startswith("["):
                self.expression(scope, result, alias)
            case "copies" | "zips" | "picks":
                steps = {"copies": (_ITEM,), "zips": (_ITEM, _ITEM), "picks": ()}[effect]
                self.expression(scope, result, *(part.within(*steps) for part in _items(alias)))
            case "writes" | "resizes" | "escapes":
                self._change(scope, result, alias, effect)


_CONTAINER_METHODS = {"items": (_ITEM, _ITEM)} | dict.fromkeys(("get", "pop", "setdefault", "__getitem__"), ())
"""What leads from a method's result to an item of the container. For any other it is one subscript."""
_COPIERS = ("_replace", "_asdict")
_DICTIONARY_READERS = ("builtins.print", "builtins.dict", "builtins.list", "builtins.sorted", "json.dumps")


def _items(alias: Alias, place: int | None = None) -> list[Alias]:
    """What indexing or iterating gives, at one place or at any."""
    thing = alias.thing
    if alias.inside:
        first = alias.inside[0]
        if not first.startswith("["):
            # A NamedTuple gives its fields so.
            return [alias.entered()] * (first != _RESULT)
        return [alias.entered()] * (place is None or first in (_ITEM, f"[{place}]"))
    if type(thing) is np.ndarray:
        return [alias._replace(axes=alias.axes - 1)] * (alias.axes > 1)
    chosen = slice(place, place + 1) if place is not None and type(thing) is tuple else slice(None)
    return aliases(parts_of(thing)[chosen])


def _copied(alias: Alias) -> list[Alias]:
    """What a copy shares with it."""
    return _items(alias) if type(alias.thing) in (list, tuple) or (alias.inside and alias.inside[0][0] == "[") else []


def _is_slice(index: ast.expr, scope: PyScope) -> bool:
    """Whether an index may keep its axis, or add one."""
    if isinstance(index, ast.Name):
        values = (one.value for one in scope.owner(index.id).bindings.get(index.id, ()) if isinstance(one, Assigned))
        return any(not isinstance(value, ast.Name) and _is_slice(value, scope) for value in values)
    if isinstance(index, ast.Constant):
        return index.value is None or index.value is ...
    return isinstance(index, ast.Slice | ast.Starred) or bool(re.search(r"\b(slice|s_|newaxis)\b", ast.unparse(index)))


def _parameters_at(function: Function, place: int | str | None) -> list[ast.arg]:
    if isinstance(place, int):
        return [*function.args.posonlyargs, *function.args.args][place : place + 1]
    return [parameter for parameter in parameters_of(function) if place in (None, parameter.arg)]
