"""Makes one wide access of the accesses to neighbouring fields of an element, as far as its alignment allows.

This is what makes a small vector one load or store. NVRTC does not do it, because it sees only the fields' offsets.
A wide load may also read fields that were not asked for, whose values go unused. A wide store is made only where
every one of its bytes was being stored.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.rewrite import with_bodies
from oxide.compiler.operations.memory import wide_load, wide_store
from oxide.compiler.types import Scalar


def widen_fields(kernel: ir.Function) -> ir.Function:
    """It must follow the passes that reason about each `Load` and `Store`."""
    return replace(kernel, body=tuple(_body(kernel.body)))


def _body(body: ir.Body) -> Iterator[ir.Statement]:
    for _, group in itertools.groupby(body, _wide_place):
        nodes = list(group)
        accesses = [node for node in nodes if isinstance(node, ir.Load | ir.Store)]
        if len(accesses) > 1 and (wide := _wide(accesses)):
            yield wide
            continue
        yield from (with_bodies(node, _body) for node in nodes)


def _type_of(node: ir.Load | ir.Store) -> Scalar:
    return node.result.type if isinstance(node, ir.Load) else node.value.type


def _wide_place(node: ir.Statement) -> object:
    """Equal for accesses of one kind and type to one aligned part of an element, and for no other statements."""
    if not isinstance(node, ir.Load | ir.Store) or _type_of(node).is_bool:
        return node
    array, _, offset, guard = node.place[:4]
    if array.space not in ("global", "shared") or array.element.alignment <= _type_of(node).size:
        return node
    part = offset // array.element.alignment
    return type(node), _type_of(node), array, node.place.selectors, guard, node.place.silenced, part


def _wide(accesses: list[ir.Load | ir.Store]) -> ir.Call | None:
    first, kind = accesses[0], _type_of(accesses[0])
    width = first.place.array.element.alignment
    slots, length = tuple(node.place.offset % width // kind.size for node in accesses), width // kind.size
    places = (first.place._replace(offset=first.place.offset // width * width),)
    if results := tuple(node.result for node in accesses if isinstance(node, ir.Load)):
        return ir.Call(results, wide_load(kind, length, slots), (), first.span, places)
    values = tuple(node.value for node in accesses if isinstance(node, ir.Store))
    return ir.Call((), wide_store(kind, length), values, first.span, places) if slots == (*range(length),) else None
