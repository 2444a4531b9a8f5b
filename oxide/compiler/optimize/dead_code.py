"""Removes what nothing uses: values, label parameters, empty branches, needless labels and arrays."""

from __future__ import annotations

from dataclasses import replace

from oxide.compiler.analysis.ssa import UseDef, own_operands
from oxide.compiler.ir import nodes as ir


def remove_dead_code(kernel: ir.Function) -> ir.Function:
    body = kernel.body
    while True:
        sweep = _Sweep(_live(body))
        body = sweep.body(body)
        # Only the loss of a branch can make more values dead.
        if not sweep.lost_branch:
            break
    barriers = {node.barrier for node in ir.find(body, ir.Collective)}
    used = {place.array for node in ir.walk(body) for place in ir.places(node)} | barriers
    tiles = ir.find(body, ir.TileStatement)
    if any(array.trusted for array in kernel.arrays) and any(node.uses_scratch for node in tiles):
        from oxide.compiler.ir.scratch import is_scratch

        used |= {array for array in kernel.arrays if is_scratch(array)}
    if unused := {array for array in kernel.arrays if array not in used and array.parameter is None}:
        body = _Sweep(_live(body), unused).body(body)
    return replace(kernel, body=body, arrays=tuple(array for array in kernel.arrays if array not in unused))


def _is_removable(node: ir.Statement) -> bool:
    if isinstance(node, ir.TileStatement):
        return node.is_pure
    return isinstance(node, ir.Let | ir.Load) or (isinstance(node, ir.Call) and node.op.effect == "pure")


def _live(body: ir.Body) -> set[ir.Var]:
    code = UseDef(body)
    return code.slice((node for node in code.statements if not _is_removable(node)), own_operands).variables


class _Sweep:
    def __init__(self, live: set[ir.Var], unused: set[ir.Array] | None = None) -> None:
        self.live = live
        self.unused = unused or set()
        self.labels: dict[ir.Label, ir.Label] = {}
        self.lost_branch = False

    def label(self, old: ir.Label) -> ir.Label:
        if old not in self.labels:
            self.labels[old] = ir.Label(tuple(parameter for parameter in old.parameters if parameter in self.live))
        return self.labels[old]

    def kept(self, label: ir.Label, values: tuple[ir.Value, ...]) -> tuple[ir.Value, ...]:
        return tuple(value for parameter, value in zip(label.parameters, values, strict=True) if parameter in self.live)

    def body(self, body: ir.Body) -> ir.Body:
        out: list[ir.Statement] = []
        for node in body:
            match node:
                case ir.If():
                    self.branch(replace(node, then=self.body(node.then), otherwise=self.body(node.otherwise)), out)
                case ir.Block():
                    self.block(ir.Block(self.label(node.label), self.body(node.body), node.span), out)
                case ir.Loop():
                    initial = self.kept(node.label, node.initial)
                    out.append(replace(node, label=self.label(node.label), initial=initial, body=self.body(node.body)))
                case ir.Jump():
                    out.append(
                        ir.Jump(self.label(node.label), self.kept(node.label, node.values), node.span, node.keyword)
                    )
                case ir.Atomic() if node.result not in self.live:
                    out.append(replace(node, result=None))
                case ir.Clear() if node.array in self.unused:
                    pass
                case _ if not _is_removable(node) or not self.live.isdisjoint(ir.results(node)):
                    out.append(node)
        return tuple(out)

    def branch(self, node: ir.If, out: list[ir.Statement]) -> None:
        if node.then or node.otherwise:
            out.append(node)
        else:
            self.lost_branch = True

    def block(self, node: ir.Block, out: list[ir.Statement]) -> None:
        """A label with no parameters is needless if every jump to it is to the very next statement."""
        if not node.label.parameters:
            body = self.without_last_jumps(node.body, node.label)
            if not any(isinstance(inner, ir.Jump) and inner.label is node.label for inner in ir.walk(body)):
                out.extend(body)
                return
        out.append(node)

    def without_last_jumps(self, body: ir.Body, label: ir.Label) -> ir.Body:
        last = body[-1] if body else None
        if isinstance(last, ir.Jump) and last.label is label:
            return body[:-1]
        if not isinstance(last, ir.If):
            return body
        then, otherwise = (self.without_last_jumps(arm, label) for arm in (last.then, last.otherwise))
        return (*body[:-1], ir.If(last.condition, then, otherwise, last.span)) if then or otherwise else body[:-1]
