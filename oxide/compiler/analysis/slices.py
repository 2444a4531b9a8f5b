"""A body cut down to the code that some of its statements need, so that another thread can run it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from oxide.compiler.analysis.ssa import Item, UseDef, own_operands
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.rewrite import with_bodies


def runnable_slice(body: ir.Body, roots: Iterable[ir.Statement]) -> ir.Body:
    """The roots, with the values that they use and the branches and jumps that decide whether they run.

    A check becomes its condition. Whether the result means the same in another thread is for the caller to judge.
    """
    code = UseDef(body)
    position = {node: at for at, node in enumerate(code.statements)}
    holders = {node.label: node for node in code.statements if isinstance(node, ir.Block | ir.Loop)}

    def needs(node: ir.Statement) -> Iterator[Item]:
        yield from (node.condition,) if isinstance(node, ir.Check) else own_operands(node)
        yield from code.around(node)[:1]
        if isinstance(node, ir.Load) and (array := node.place.array).space == "local":
            yield from (other for other in code.statements if _changes(other, array))

    def matters(jump: ir.Jump) -> bool:
        holder, outer = holders[jump.label], code.around(jump)
        if holder not in kept:
            return False
        end = position[holder] + sum(1 for _ in ir.walk(holder.body))
        loops = (node for node in outer[: outer.index(holder)] if isinstance(node, ir.Loop))
        skipped = code.statements[position[jump] + 1 : end + 1]
        return not (live.isdisjoint(jump.label.parameters) and kept.isdisjoint([*skipped, *loops]))

    wanted = list(roots)
    while True:
        kept, live = code.slice(wanted, needs)
        if not (jumps := [n for n in code.statements if isinstance(n, ir.Jump) and n not in kept and matters(n)]):
            break
        wanted += jumps
    labels = {old: ir.Label(tuple(one for one in old.parameters if one in live)) for old in holders}

    def given(label: ir.Label, values: tuple[ir.Value, ...]) -> tuple[ir.Value, ...]:
        return tuple(value for parameter, value in zip(label.parameters, values, strict=True) if parameter in live)

    def cut(inner: ir.Body) -> Iterator[ir.Statement]:
        for node in (with_bodies(node, cut) for node in inner if node in kept):
            if isinstance(node, ir.Block | ir.Loop):
                label = labels[node.label]
                ending = (ir.Jump(label, (), node.span),) * ir.falls_through(node.body)
                node = replace(node, initial=given(node.label, node.initial)) if isinstance(node, ir.Loop) else node
                yield replace(node, label=label, body=node.body + ending)
            elif isinstance(node, ir.Jump):
                yield replace(node, label=labels[node.label], values=given(node.label, node.values))
            else:
                yield ir.Let(node.result, "cast", (node.condition,), node.span) if isinstance(node, ir.Check) else node

    return tuple(cut(body))


def _changes(node: ir.Statement, array: ir.Array) -> bool:
    if isinstance(node, ir.Clear):
        return node.array is array
    return not isinstance(node, ir.Load) and any(place.array is array for place in ir.places(node))
