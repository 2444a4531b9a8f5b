"""Kernels pickle as functions do: by name where they can be imported, and under cloudpickle otherwise by value."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, cast

from oxide.lang import marks, structs

if TYPE_CHECKING:
    from oxide.runtime.kernels import Kernel

_OPTIONS = "__oxide_options__"


def reduce_kernel(kernel: Kernel[Any]) -> tuple[Any, ...]:
    """Hand the pickler a plain function and let it choose, since a reducer cannot tell which pickler is asking.

    The function's name leads to the kernel, so it is given the name that leads to the function itself.
    """
    function = kernel._function
    function.__qualname__ = f"{kernel.__qualname__}.__wrapped__"
    function.__dict__[_OPTIONS] = type(kernel), kernel._options
    seen: set[int] = set()
    for root in (function, kernel._options.requires, kernel._options.grid):
        _pack_names(root, seen, marks.origin_of(function).names)
    return restore_kernel, (function, kernel.__qualname__)


def restore_kernel(function: FunctionType, qualname: str) -> Kernel[Any]:
    found: Any = sys.modules.get(function.__module__)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    if getattr(found, "_function", None) is not function:
        function.__qualname__ = qualname
        cls, options = function.__dict__[_OPTIONS]
        found = cls(function, options)
    return cast("Kernel[Any]", found)


def _pack_names(value: object, seen: set[int], spare: dict[str, object]) -> None:
    """Put the globals that only annotations mention where they travel with the function, as with all that it calls.

    cloudpickle sends just the globals that the bytecode loads. Those of a named tuple's fields go in `spare`.
    """
    if id(value) in seen:
        return
    seen.add(id(value))
    reached: list[object] = []
    if isinstance(value, type) and (structs.fields_of(value) or structs.is_named_tuple(value)):
        members = (member for cls in value.__mro__ for member in vars(cls).values())
        reached = [getattr(member, "fget", None) or getattr(member, "__func__", member) for member in members]
        reached += (structs.fields_of(value) or {}).values()
        reached += _of_named_tuple(value, reached, spare) if structs.is_named_tuple(value) else ()
    elif isinstance(value, FunctionType) and "__oxide_origin__" in value.__dict__:
        origin, known = marks.origin_of(value), value.__globals__
        for name in _annotation_names(value, origin.lines):
            if name in known:
                origin.names.setdefault(name, known[name])
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != type(cell)()]
        loaded = [known[name] for name in _loaded_names(value.__code__) if name in known]
        reached = [*origin.names.values(), *value.__annotations__.values(), *cells, *loaded]
    elif isinstance(value, tuple) or hasattr(value, "__args__"):
        reached = list(value if isinstance(value, tuple) else getattr(value, "__args__"))  # noqa: B009
        reached.append(getattr(value, "__origin__", None))
    for item in reached:
        _pack_names(item, seen, spare)


def _of_named_tuple(cls: type, members: list[object], spare: dict[str, object]) -> list[object]:
    """What its fields' annotations mention. No decorator has noted the source of its methods, so that is done now."""
    for member in members:
        if isinstance(member, FunctionType) and member.__module__ == cls.__module__:
            marks.origin_of(member)
    annotations = [kind for base in cls.__mro__ for kind in inspect.get_annotations(base).values()]
    texts = [text for kind in annotations if isinstance(text := getattr(kind, "__forward_arg__", kind), str)]
    known = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    found = {word: known[word] for text in texts for word in re.findall(r"\w+", text) if word in known}
    spare.update(found | spare)
    return [*annotations, *found.values()]


def _loaded_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _loaded_names(constant)


def _annotation_names(function: FunctionType, lines: list[str]) -> set[str]:
    """The words of its quoted annotations, and of those on its local variables, which Python never evaluates."""
    texts = [text for text in function.__annotations__.values() if isinstance(text, str)]
    first = function.__code__.co_firstlineno
    last = max((end for _, end, _, _ in function.__code__.co_positions() if end), default=first)
    try:
        tree = ast.parse("".join(lines))
    except SyntaxError:
        tree = ast.parse("")
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.AnnAssign) and first <= node.lineno <= last)
    texts += [ast.unparse(node.annotation) for node in nodes]
    return {word for text in texts for word in re.findall(r"\w+", text)}
