"""Making tiles, and work on each element. Elements go through the ordinary translation, one by one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from oxide.compiler.frontend import calls, comparison, operators
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.primitives.tiles import conversions, kinds
from oxide.compiler.frontend.primitives.tiles.kinds import Registers, RegisterTile, TileShape, known
from oxide.compiler.frontend.promotion import convert, present, promote, real_as_held
from oxide.compiler.frontend.registry import method, primitive
from oxide.compiler.frontend.type_arguments import element_named
from oxide.compiler.frontend.values import Handle, Number, Value, zero
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.builder import freeze
from oxide.compiler.ir.integers import Integer
from oxide.compiler.types import Scalar
from oxide.errors import Note
from oxide.lang import tiles

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


def _gathered(b: Builder, shape: TileShape, results: Sequence[Number]) -> Handle:
    """A tile of Python floats would take two registers for each, so it holds f32."""
    kind = promote(b, results)
    kind = Scalar.F32 if kind is Scalar.FLOAT else Scalar.BOOL if kind.is_bool else kind
    return kinds.tile(b, kind, shape, [convert(b, number, kind).value for number in results])


def _broadcast(b: Builder, operands: Sequence[RegisterTile]) -> TileShape:
    def joined(lengths: Sequence[ir.Value]) -> ir.Value:
        long = [length for length in lengths if known(length) != 1]
        if len({known(length) for length in long} - {None}) > 1:
            shapes = " and ".join(f"{known(tile.shape.rows)} by {known(tile.shape.columns)}" for tile in operands)
            raise b.error("oxide-type", f"tiles of {shapes} do not broadcast together", "make each side equal, or 1")
        return min(long, key=lambda length: known(length) is None, default=ir.ONE)

    return kinds.checked(b, TileShape(*(joined([tile.shape[axis] for tile in operands]) for axis in (0, 1))))


def pure(
    b: Builder, compute: Callable[[], Value], what: str, is_real: Callable[[], ir.Value]
) -> tuple[Number, list[ir.Value]]:
    """One element's result, and the values from outside that it was made of.

    Its code runs once for each copy of an element, in whichever thread holds that, so it may not be able to tell.
    Padding holds anything, so code that could fault, loop or read memory runs only where the element `is_real`.
    """
    moment, first_array = b.now(), len(b.arrays)
    with b.into([]) as code, b.without_steps():
        result = real_as_held(b, compute(), f"the result of {what}")
    used, own, is_total = [result.value], b.arrays[first_array:], True
    for node in ir.walk(freeze(code)):
        used += ir.operands(node)
        is_total &= isinstance(node, ir.Let | ir.Call | ir.If | ir.Block | ir.Jump) and not ir.places(node)
        if _tells_threads_apart(node, own):
            fix = (
                "let it compute with its arguments and read arrays; tiles.row_numbers and column_numbers give positions"
            )
            message = f"{what} must be the same function in every thread, with no effects"
            raise b.error("oxide-unsupported", message, fix, Note("which this is not", node.span))
    outside = [value for value in used if b.predates(value, moment)]
    if is_total or (condition := is_real()) == ir.TRUE:
        b.code.extend(code)
        return result, outside

    def guarded() -> list[ir.Value]:
        b.code.extend(code)
        return [result.value]

    return Number(b.choose(condition, guarded, [zero(result.type)])[0], result.type), outside


def _tells_threads_apart(node: ir.Statement, own: Sequence[ir.Array]) -> bool:
    if local := [place.array for place in ir.places(node) if place.array.space == "local"]:
        return local[0] not in own
    if isinstance(node, ir.Call):
        return node.op.effect != "pure"
    if isinstance(node, ir.Convergent):
        return isinstance(node, ir.Collective) or ir.group_level(node) != ir.THREAD
    return isinstance(node, ir.Store | ir.Atomic) or (isinstance(node, ir.Let) and node.op == "thread_idx")


def each(frame: Frame, what: str, function: Callable[..., Value], operands: Sequence[Value]) -> Handle:
    b = frame.builder
    operands = [present(b, operand) for operand in operands]
    given = [
        kinds.in_registers(b, x, what) if isinstance(x, Handle) else real_as_held(b, x, what)._replace(product=None)
        for x in operands
    ]
    if not (inputs := [operand for operand in given if isinstance(operand, RegisterTile)]):
        raise b.error("oxide-type", f"{what} needs at least one Tile", "for numbers alone, leave it out")
    shape, results, used = _broadcast(b, inputs), [], list[ir.Value]()
    layout = shape.layout(b)
    columns = [conversions.broadcast(b, x, shape) if isinstance(x, RegisterTile) else [x] * layout.size for x in given]
    edges = conversions.Edges(b, layout, shape.exact(b))
    for offset, arguments in zip(layout.offsets, zip(*columns, strict=True), strict=True):
        result, outside = pure(b, functools.partial(function, *arguments), what, functools.partial(edges.hold, offset))
        own = [x.value for x, source in zip(arguments, given, strict=True) if isinstance(source, RegisterTile)]
        results.append(result)
        used += [value for value in outside if value not in own]
    kinds.together(b, [*(tile.mark for tile in inputs), *used])
    return _gathered(b, shape, results)


@method(kinds.Registers, kinds.OPERATOR)
def _operate(frame: Frame, symbol: str, operands: Sequence[Value]) -> Value:
    if symbol == "@":
        raise frame.builder.error("oxide-unsupported", "tiles have no `@`", "write tiles.mma(a, b, accumulator)")
    apply = operators.unary if len(operands) == 1 else operators.compare if symbol in _COMPARISONS else operators.binary
    return each(frame, f"`{symbol}`", lambda *numbers: apply(frame, symbol, *numbers), operands)


@primitive(tiles.map)
def _map(frame: Frame, function: Value, /, *operands: Value) -> Value:
    return each(frame, "tiles.map's function", lambda *numbers: frame.call(function, *numbers), operands)


@primitive(tiles.where)
def _where(frame: Frame, condition: Value, if_true: Value, if_false: Value, /) -> Value:
    b = frame.builder

    def choose(test: Number, *choices: Number) -> Number:
        kind = promote(b, choices)
        first, second = (convert(b, choice, kind).value for choice in choices)
        return Number(b.select(comparison.truth(b, test), first, second), kind)

    return each(frame, "tiles.where", choose, (condition, if_true, if_false))


@method(Registers, "astype")
def _astype(frame: Frame, self: Handle, dtype: Value, /) -> Value:
    b, kind = frame.builder, element_named(frame, dtype, "astype's argument")
    if not isinstance(kind, Scalar) or kind.is_complex:
        raise b.error("oxide-type", f"a tile holds real numbers, not {kind}", "use one tile for each part")
    return each(frame, "astype", lambda number: calls.cast(b, kind, number), (self,))


@primitive(tiles.full)
def _full(frame: Frame, shape: Value, value: Value, /) -> Value:
    b = frame.builder
    sides, number = kinds.shape_from(b, shape), real_as_held(b, value, "tiles.full")
    kinds.together(b, [number.value])
    return _gathered(b, sides, [number] * sides.layout(b).size)


@primitive(tiles.zeros)
def _zeros(frame: Frame, shape: Value, /) -> Value:
    return _full(frame, shape, Number(zero(Scalar.F32), Scalar.F32))


@primitive(tiles.row_numbers)
def _row_numbers(frame: Frame, rows: Value, /) -> Value:
    return _positions(frame.builder, TileShape(kinds.side(frame.builder, rows, "a tile's rows"), ir.ONE), 0)


@primitive(tiles.column_numbers)
def _column_numbers(frame: Frame, columns: Value, /) -> Value:
    return _positions(frame.builder, TileShape(ir.ONE, kinds.side(frame.builder, columns, "a tile's columns")), 1)


def _positions(b: Builder, shape: TileShape, axis: int) -> Value:
    layout = kinds.checked(b, shape).layout(b)
    first = layout.of_thread(Integer(b, b.geometry("thread_idx", 0)))[axis]
    kinds.together(b, [])
    return kinds.tile(b, Scalar.INT, shape, [(first + offset[axis]).value for offset in layout.offsets])
