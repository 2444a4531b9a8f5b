"""Makes one instruction of two atomic adds to neighbouring floats, as `tiles.atomic_add` makes them.

**Why it keeps the meaning.** Both are relaxed and give no result, and nothing between them reaches memory that another
thread can. The instruction is atomic for each element. It tests the two addresses as it runs and otherwise adds singly,
so the guess that they are neighbours decides only the speed.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeGuard

from oxide.compiler.analysis.linear import Linear, LinearForms
from oxide.compiler.analysis.ssa import UseDef
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.rewrite import with_bodies
from oxide.compiler.operations.memory import PAIR_ARCH, add_pair


def pair_atomics(kernel: ir.Function, arch: int) -> ir.Function:
    forms = LinearForms(UseDef(kernel.body))

    def is_candidate(node: ir.Statement) -> TypeGuard[ir.Atomic]:
        if not isinstance(node, ir.Atomic) or node.result or node.place.array.space != "global":
            return False
        is_plain = (node.op, node.order, node.scope) == ("add", "relaxed", "device")
        return is_plain and PAIR_ARCH.get(node.operands[0].type, arch + 1) <= arch

    def follows(first: ir.Place, second: ir.Place) -> bool:
        if first._replace(indices=()) != second._replace(indices=()) or not first.indices:
            return False
        steps = [forms.of(y).plus(forms.of(x), -1) for x, y in zip(first.indices, second.indices, strict=True)]
        return steps == [Linear(0)] * (len(steps) - 1) + [Linear(1)]

    def paired(body: ir.Body) -> ir.Body:
        done: list[ir.Statement] = []
        waiting: ir.Atomic | None = None
        for node in body:
            if not is_candidate(node):
                if not (isinstance(node, ir.Let) or (isinstance(node, ir.Load) and node.place.array.space == "local")):
                    waiting = None
                done.append(with_bodies(node, paired))
            elif waiting and waiting.span == node.span and follows(waiting.place, node.place):
                done.remove(waiting)
                row, places = add_pair(node.operands[0].type), (waiting.place, node.place)
                done.append(ir.Call((), row, (*waiting.operands, *node.operands), node.span, places))
                waiting = None
            else:
                done.append(waiting := node)
        return tuple(done)

    return replace(kernel, body=paired(kernel.body))
