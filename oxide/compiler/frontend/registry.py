"""The table from a callable that kernels may use to the code that translates it.

A handler takes the frame and then the call's arguments as values, so its own signature checks the call.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable
from typing import TypeAlias, TypeVar

from oxide.compiler.frontend.values import Value
from oxide.tuples import NamedTuple

Handler: TypeAlias = Callable[..., Value]
_H = TypeVar("_H", bound=Handler)

_PACKAGE = "oxide.compiler.frontend.primitives"
_MODULES = ["core", "iterables", "declarations", "atomics", "cooperation", "host"]
"""In the order of loading. One is loaded only when a call is not found in those before it."""
_BY_HOME = {
    "oxide.lang.math": "floats",
    "oxide.lang.bits": "bits",
    "oxide.lang.hardware": "hardware",
    "oxide.lang.hints": "hints",
    "oxide.lang.algebra": "vectors",
    "math": "stdlib_math",
    "cmath": "stdlib_math",
    "numpy": "ufuncs",
    "oxide.lang.positions": "neighbours",
    "oxide.lang.cluster": "clusters",
    "oxide.lang.barriers": "barriers",
    "oxide.lang.raw": "raw",
    **{f"oxide.lang.tiles.{name}": "tiles" for name in ("loops", "products", "values")},
    "print": "printing",
}
"""More modules, each of which serves the functions of one Python module and is tried first for them."""


class Primitive(NamedTuple):
    name: str
    handler: Handler


_functions: dict[Hashable, Primitive] = {}
_methods: dict[tuple[type, str], Primitive] = {}


def primitive(*functions: Hashable) -> Callable[[_H], _H]:
    """Register the handler of some functions or classes."""

    def register(handler: _H) -> _H:
        for function in functions:
            _functions[function] = Primitive(getattr(function, "__name__", str(function)), handler)
        return handler

    return register


def method(kind: type, name: str) -> Callable[[_H], _H]:
    """Register the handler of a method of one kind of value. The receiver is its first argument."""

    def register(handler: _H) -> _H:
        _methods[kind, name] = Primitive(name, handler)
        return handler

    return register


_K = TypeVar("_K")


def _find(table: dict[_K, Primitive], key: _K) -> Primitive | None:
    home = _BY_HOME.get("print" if key is print or key is breakpoint else str(getattr(key, "__module__", "")))
    for module in (*([home] if home else []), *_MODULES, *_BY_HOME.values()):
        if key in table:
            break
        importlib.import_module(f"{_PACKAGE}.{module}")
    return table.get(key)


def find(function: object) -> Primitive | None:
    if isinstance(function, Primitive):
        return function
    return _find(_functions, function) if isinstance(function, Hashable) else None


def find_method(kind: type, name: str) -> Primitive | None:
    return _find(_methods, (kind, name))


def method_names(kind: type) -> list[str]:
    return [name for owner, name in _methods if owner is kind]
