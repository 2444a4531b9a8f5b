"""Checks the IR's invariants. Tests run it after every pass; a failure is a bug in oxide."""

from __future__ import annotations

from collections.abc import Sequence, Set

from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir import tiles
from oxide.compiler.ir.evaluate import is_well_typed
from oxide.compiler.ir.factors import left_factor
from oxide.compiler.ir.layouts import RegisterLayout, fragments
from oxide.compiler.ir.printer import show
from oxide.compiler.ir.schema import MACHINE_TYPES
from oxide.compiler.types import Scalar
from oxide.target import matrix_shapes


class InvalidIR(AssertionError):
    pass


def verify(kernel: ir.Function) -> None:
    try:
        verifier = _Verifier(kernel)
        inputs = verifier.define([variable for variable, _ in kernel.inputs])
        verifier.body(kernel.preamble, inputs, frozenset())
        verifier.body(kernel.body, inputs, frozenset())
    except InvalidIR as error:
        raise InvalidIR(f"{error}\n{show(kernel)}") from None


def _expect(condition: bool, problem: str, node: ir.Statement | None = None) -> None:
    if not condition:
        raise InvalidIR(problem + (f" in the {type(node).__name__} of line {node.span.line}" if node else ""))


def _types(values: Sequence[ir.Value]) -> list[Scalar]:
    return [value.type for value in values]


def _have(values: Sequence[ir.Value], layouts: Sequence[RegisterLayout | None]) -> bool:
    """A constant suits any layout."""
    pairs = zip(values, layouts, strict=False)
    return len(values) == len(layouts) and all(isinstance(v, ir.Const) or v.layout == layout for v, layout in pairs)


class _Verifier:
    def __init__(self, kernel: ir.Function) -> None:
        self.arrays = set(kernel.arrays)
        self.assigned: set[ir.Var] = set()
        self.knows_shapes = kernel.block is not None and all(source.kind != "unknown" for _, source in kernel.inputs)

    def define(self, variables: Sequence[ir.Var]) -> set[ir.Var]:
        for variable in variables:
            _expect(variable not in self.assigned, f"{variable} is assigned twice")
            _expect(not variable.type.weak and not variable.type.is_complex, f"{variable} has no machine type")
            self.assigned.add(variable)
        return set(variables)

    def body(self, body: ir.Body, outer: Set[object], labels: frozenset[ir.Label]) -> None:
        """What is visible is variables, and each pipeline with whether it is `open` and its stage is `held`."""
        visible = set(outer)
        for position, node in enumerate(body):
            _expect(ir.falls_through(body[max(position - 1, 0) : position]), "unreachable code", node)
            layouts = (size for place in ir.places(node) for size in (*place.array.shape, *place.array.strides))
            for value in (*ir.operands(node), *layouts):
                if isinstance(value, ir.Var):
                    _expect(value in visible, f"{value} is not visible", node)
                else:
                    _expect(not value.type.weak, "a constant of a weak type", node)
                    _expect(value.type.is_float or value.type.low <= value.value <= value.type.high, "bad value", node)
            self.types(node, labels)
            _follow_protocol(node, visible)
            _expect(not self.knows_shapes or _is_laid_out(node), "bad layouts", node)
            defined = self.define(ir.results(node))
            if isinstance(node, ir.Block | ir.Loop):
                _expect(not ir.falls_through(node.body), "a path does not jump", node)
                inner = set(visible)
                if isinstance(node, ir.Loop):
                    inner |= defined | self.define(node.counter[:1] if node.counter else ())
                self.body(node.body, inner, labels | {node.label})
            else:
                for arm in ir.bodies(node):
                    self.body(arm, visible, labels)
            visible |= defined

    def types(self, node: ir.Statement, labels: frozenset[ir.Label]) -> None:
        for place in ir.places(node):
            _expect(not self.arrays.isdisjoint((place.array, place.array.declared)), "an undeclared array", node)
            _expect(len(place.indices) == len(place.array.shape), "the wrong rank", node)
            _expect(all(index.type.is_integer for index in place.selectors), "a bad index", node)
            _expect(place.guard.type is Scalar.BOOL, "a bad guard", node)
        match node:
            case ir.Let():
                _expect(is_well_typed(node), f"bad types for {node.op}", node)
            case ir.Call():
                _check_call(node)
            case ir.Collective():
                _expect(node.group != "warpgroup", "a collective of a warpgroup", node)
            case ir.If() | ir.Check() | ir.Require():
                _expect(node.condition.type is Scalar.BOOL, "a bad condition", node)
            case ir.Store() | ir.Atomic():
                _expect(node.place.array.access != "read", "a write to a read-only array", node)
            case ir.Reduce() | ir.Scan():
                row = _types(node.results)
                _expect(_types(node.terms) == row, "bad terms", node)
                _expect(isinstance(node, ir.Reduce) or _types(node.initial) in ([], row), "bad initial values", node)
                if isinstance(node.operator, str):
                    _expect(all(kind.bits >= 32 for kind in row) and not node.captured, "a bad operator", node)
                else:
                    parameters, _, results = node.operator
                    wanted = row * 2 + _types(node.captured)
                    _expect(_types(parameters) == wanted and _types(results) == row, "a bad operator", node)
            case ir.Loop():
                _expect(_types(node.initial) == _types(node.label.parameters), "bad initial values", node)
                _expect(len(set(_types(node.counter or ()))) <= 1, "a counter of mixed types", node)
            case ir.Jump():
                _expect(node.label in labels, "the label does not enclose the jump", node)
                _expect(_types(node.values) == _types(node.label.parameters), "bad values", node)


def _check_call(node: ir.Call) -> None:
    row, kind = node.op, node.kind
    _expect(kind in (row.admits or (None,)), f"{row} does not admit {kind}", node)
    for roles, values in ((row.operands, node.operands), (row.results, node.results)):
        wanted = [kind if role.isupper() else MACHINE_TYPES[role] for role in roles]
        _expect(wanted == _types(values), f"bad types for {row}", node)
    _expect(len(node.places) == len(row.places), f"the wrong number of places for {row}", node)
    for place, use in zip(node.places, row.places, strict=True):
        array = place.array
        # Where mypy checks a device function by itself, a parameter stands for any array.
        _expect(use.space in (None, array.space) or array.parameter is not None, f"the wrong space for {row}", node)
        _expect(use.access != "writes" or array.access != "read", "a write to a read-only array", node)
        _expect(not use.space or use.remote == (place.block is not None), f"the wrong block for {row}", node)
        fits = set(use.registers) <= {array.element} and len(use.registers) * array.element.size <= array.nbytes
        _expect(fits, f"a bad fragment for {row}", node)


def _follow_protocol(node: ir.Statement, visible: set[object]) -> None:
    _expect(all((tile.pipeline, "held") in visible for tile in tiles.staged(node)), "a stage is not held", node)
    if isinstance(node, tiles.StoreTile):
        visible.add((node.tile.pipeline, "held"))
    elif isinstance(node, tiles.PipelineStep):
        _expect(((node.pipeline, "open") in visible) != (node.op == "open"), f"`{node.op}` is out of order", node)
        _expect(len(node.origins) == len(node.pipeline.slots) * (node.op == "fill"), "the wrong windows", node)
        if node.op in ("open", "wait"):
            visible.add((node.pipeline, "open" if node.op == "open" else "held"))
        elif node.op != "fill":
            visible -= {(node.pipeline, "held"), (node.pipeline, "open" if node.op == "close" else "held")}


def _is_laid_out(node: ir.Statement) -> bool:
    given, results = ir.operands(node), ir.results(node)
    layout = results[0].layout if results else None

    def of(tile: tiles.StagedTile, shape: tuple[int, int] | None = None) -> RegisterLayout:
        return fragments(*(shape or tile.shape), tile.pipeline.consumers.warps)

    match node:
        case ir.Jump() | ir.Loop():
            layouts = [parameter.layout for parameter in node.label.parameters]
            return _have(given[: len(layouts)], layouts)
        case tiles.Pack():
            return bool(layout and _have(given, [None] * layout.size)) and set(_types(given)) == {results[0].type}
        case tiles.Unpack(_, (ir.Var(layout=source) as tile,)):
            return bool(source and _have(results, [None] * source.size)) and set(_types(results)) == {tile.type}
        case tiles.ConvertLayout(_, (ir.Var(layout=source),)):
            return bool(source and layout and source.shape == layout.shape) and _types(given) == _types(results)
        case tiles.Exchange():
            return bool(layout) and len(given) == 1 and _types(given) == _types(results)
        case tiles.LoadTile() if layout:
            return not given and layout.shape == node.tile.shape and _types(results) == [node.tile.element]
        case tiles.StoreTile():
            return _have(given + results, [of(node.tile)]) and _types(given + results) == [node.tile.element]
        case tiles.Mma(_, _, _, a, b) if layout:
            (rows, _), (depth, columns) = layout.shape, b.shape
            shared = not a or a.shape == (rows, depth)
            wanted = [of(b, (rows, columns))] * 2 + [left_factor(layout, depth)] * (not a)
            shapes = matrix_shapes("warpgroup", str(a.element if a else given[-1].type), str(b.element))
            typed = [shape.accumulator for shape in shapes] * 2 == [str(results[0].type), str(given[0].type)]
            return shared and _have(results + given, wanted) and typed
    plain = given if isinstance(node, ir.Block | tiles.ConvertLayout) else given + results
    return _have(plain, [None] * len(plain))
