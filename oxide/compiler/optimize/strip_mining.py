"""Gives the form of a short loop to others that walk along a row of an argument, so that their runs can be wide.

| Loop | Becomes |
|---|---|
| `for j in range(64)` | `for start in range(0, 64, 4): for k in range(4): j = start + k` |
| `for j in range(n)`, along a row whose index was loaded | the same, whose iterations are skipped unless `j < n` |
| `for j in range(a, a + 4)` | `for k in range(4): j = a + k` |
| `for j in range(a, min(a + 4, n))`, or over `x[a : a + 4]` | the same, with the same test |

Each makes the same iterations in the same order. Where `a + 4` would wrap, both forms make none.
"""

from __future__ import annotations

import math
from dataclasses import replace

from oxide.compiler.analysis.dependence import jumps_out
from oxide.compiler.analysis.runs import (
    MOST_ITERATIONS,
    WIDEST,
    Runs,
    Transfer,
    constant_iterations,
    is_short,
    iterations,
    sources,
    transfers,
)
from oxide.compiler.analysis.ssa import UseDef
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.builder import Emitter, freeze
from oxide.compiler.ir.rewrite import rewritten, with_operands
from oxide.errors import Span


def strip_mine(kernel: ir.Function) -> ir.Function:
    code = UseDef(kernel.body)
    runs = Runs.hopeful(kernel, code)
    found = ((loop, _shortened(loop, runs)) for loop in code.statements if isinstance(loop, ir.Loop))
    if not (changes := {loop.label: new for loop, new in found if new}):
        return kernel

    def change(node: ir.Statement) -> ir.Body:
        return changes.get(node.label, (node,)) if isinstance(node, ir.Loop) else (node,)

    return replace(kernel, body=rewritten(kernel.body, change))


def _shortened(loop: ir.Loop, runs: Runs) -> ir.Body | None:
    counter = loop.counter
    if not counter or counter.step != ir.ONE or is_short(loop) or loop.unroll not in (None, 0):
        return None
    most = _most_iterations(counter.start, counter.stop, runs)
    most = most if most and 1 < most <= MOST_ITERATIONS else 0
    values = constant_iterations(counter)
    if not (most or values or counter.start == ir.ZERO):
        return None
    inside = list(ir.walk(loop.body))
    if any(isinstance(node, ir.Loop | ir.Collective | ir.TileStatement) for node in inside) or jumps_out((loop,)):
        return None
    nodes = [node for node in transfers(inside) if node.place.array.parameter is not None]
    # Any other loop of unknown length, such as a product's, is better unrolled as NVRTC sees fit.
    nodes = [node for node in nodes if most or values or _is_gathered(node, runs.code)]
    if not (sizes := [run.array.element.size for run in runs.along(iterations(loop), nodes) if run.width]):
        return None
    if most:
        return _counted_from_zero(loop, counter, most, runs.distance(counter.start, counter.stop) == most)
    strip = WIDEST // math.gcd(WIDEST, *sizes)
    strip = math.gcd(values.stop - values.start, strip) if values else strip
    return _nested(loop, counter, strip, is_exact=bool(values)) if strip > 1 else None


def _is_gathered(node: Transfer, code: UseDef) -> bool:
    causes = (variable for index in node.place.indices for variable in sources(code, index))
    return any(isinstance(code.makers.get(variable), ir.Load) for variable in causes)


def _most_iterations(start: ir.Value, stop: ir.Value, runs: Runs, depth: int = 4) -> int | None:
    node = runs.code.lets.get(stop)
    if (distance := runs.distance(start, stop)) is not None or not node or not depth:
        return distance
    # From any other start, one of two ends might wrap and the other not.
    if node.op != "min" and not (node.op in ("max", "select") and start == ir.ZERO):
        return None
    counts = [_most_iterations(start, end, runs, depth - 1) for end in node.operands[-2:]]
    known = [count for count in counts if count is not None]
    return min(known, default=None) if node.op == "min" else max(known) if known == counts else None


def _short(count: int) -> ir.Counter:
    return ir.Counter(ir.Var(ir.ZERO.type), ir.ZERO, ir.Const(count, ir.ZERO.type), ir.ONE)


def _skip_unless(condition: ir.Value, label: ir.Label, span: Span) -> ir.If:
    return ir.If(condition, (), (ir.Jump(label, label.parameters, span),), span)


def _counted_from_zero(loop: ir.Loop, counter: ir.Counter, count: int, is_exact: bool) -> ir.Body:
    b, short = Emitter(loop.span, None), _short(count)
    b.emit(ir.Let(counter.variable, "add", (counter.start, short.variable), loop.span))
    is_made = b.test("le", counter.start, ir.Const(counter.start.type.high - count, counter.start.type))
    if not is_exact:
        is_made = b.test("and", is_made, b.test("lt", counter.variable, counter.stop))
    if is_made != ir.TRUE:
        b.emit(_skip_unless(is_made, loop.label, loop.span))
    return (replace(loop, counter=short, body=(*freeze(b.code), *loop.body), unroll=0),)


def _nested(loop: ir.Loop, counter: ir.Counter, strip: int, is_exact: bool) -> ir.Body:
    carried, span, short = loop.label.parameters, loop.span, _short(strip)
    label = ir.Label(tuple(ir.Var(parameter.type, parameter.hint, parameter.layout) for parameter in carried))
    renamed: dict[ir.Value, ir.Value] = dict(zip(carried, label.parameters, strict=True))

    def moved(node: ir.Statement) -> tuple[ir.Statement]:
        node = with_operands(node, lambda value: renamed.get(value, value))
        return (replace(node, label=label) if isinstance(node, ir.Jump) and node.label is loop.label else node,)

    outer = counter._replace(variable=ir.Var(counter.variable.type), step=short.stop)
    b = Emitter(span, None)
    b.emit(ir.Let(counter.variable, "add", (outer.variable, short.variable), span))
    if not is_exact:
        b.emit(_skip_unless(b.test("lt", counter.variable, counter.stop), label, span))
    inner = ir.Loop(label, carried, short, (*freeze(b.code), *rewritten(loop.body, moved)), span, unroll=0)
    return (replace(loop, counter=outer, body=(inner, ir.Jump(loop.label, label.parameters, span))),)
