"""`tiles.mma`."""

from __future__ import annotations

from oxide.compiler.frontend import comparison
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.primitives.tiles import kinds, pipelines, slots
from oxide.compiler.frontend.primitives.tiles.kinds import TileShape, known
from oxide.compiler.frontend.promotion import present
from oxide.compiler.frontend.registry import primitive
from oxide.compiler.frontend.values import NONE, Handle, Value, boolean, describe, is_none, zero
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.tiles import Mma, StagedTile, StoreTile
from oxide.compiler.types import Scalar
from oxide.lang import tiles
from oxide.tuples import NamedTuple


class _Factor(NamedTuple):
    element: Scalar
    shape: TileShape
    mark: ir.Value
    registers: tuple[ir.Value, ...]
    """The tile, unless it is shared."""
    shared: StagedTile | None


def _factor(b: Builder, value: Value) -> _Factor:
    value = present(b, value)
    if isinstance(value, Handle) and isinstance(kind := value.kind, pipelines.Staged):
        pipelines.require_live(b, kind)
        return _Factor(kind.element, TileShape(*kind.sides(value)), value.leaves[0], (), kind.tile)
    tile = kinds.in_registers(b, value, "tiles.mma")
    slots.slot_for(b, tile.element, TileShape(tile.shape.columns, tile.shape.columns), "a factor of tiles.mma")
    return _Factor(*tile, None)


def _stored(b: Builder, factor: _Factor) -> StagedTile:
    """Every warp needs all of the right factor, so one that is in registers goes through shared memory."""
    slot = slots.slot_for(b, factor.element, factor.shape, "the right factor of tiles.mma")
    tile = StagedTile(pipelines.declare(b, (slot,), 1), 0)
    b.emit(StoreTile((), factor.registers, b.span, tile))
    return tile


def _differ(first: ir.Value, second: ir.Value) -> bool:
    return len({known(first), known(second)} - {None}) > 1


@primitive(tiles.mma)
def _mma(frame: Frame, a: Value, b: Value, accumulator: Value = NONE, *, tf32: Value = boolean(False)) -> Value:  # noqa: B008
    return _multiply(frame.builder, a, b, accumulator, tf32)


def _multiply(b: Builder, first: Value, second: Value, accumulator: Value, tf32: Value) -> Value:
    left, right = _factor(b, first), _factor(b, second)
    factors = f"a {describe(present(b, first))} by a {describe(present(b, second))}"
    loading = " after a SharedTile's .load()" if left.shared or right.shared else ""
    if left.element is not right.element:
        raise b.error(
            "oxide-type", f"tiles.mma cannot multiply {factors}", f"give both one type, with .astype{loading}"
        )
    if _differ(left.shape.columns, right.shape.rows) or left.shape.is_row:
        fix = "give the first 16 rows for each warp, and as many columns as the second has rows"
        raise b.error("oxide-type", f"tiles.mma cannot multiply {factors}", fix)
    if (rows := known(left.shape.rows)) and rows % (band := 16 * (kinds.warps(b) or 1)):
        message = f"a product has 16 rows for each warp, so here a multiple of {band}, not {rows}"
        raise b.error("oxide-type", message, f"round the rows up to {rows + -rows % band}")
    allowed = comparison.truth(b, tf32)
    if left.element is Scalar.F32 and allowed != ir.TRUE and not (b.speculative and allowed != ir.FALSE):
        message = "tensor cores round f32 factors to 10 bits of fraction"
        raise b.error(
            "oxide-type", message, f"accept that with tf32=True, or convert the factors with .astype(f16){loading}"
        )

    shape, marks = kinds.checked(b, TileShape(left.shape.rows, right.shape.columns)), [left.mark, right.mark]
    start: ir.Value = zero(Scalar.F32)
    if not is_none(accumulator):
        given = kinds.in_registers(b, accumulator, "tiles.mma's accumulator")
        if given.element is not Scalar.F32 or any(map(_differ, given.shape, shape)):
            message = f"the product of {factors} cannot be added to a {describe(present(b, accumulator))}"
            raise b.error("oxide-type", message, "give it an accumulator of f32 with the product's shape")
        shape, start, marks = given.shape, given.leaves[0], [*marks, given.mark]
    kinds.together(b, marks)

    result, shared = b.variable(Scalar.F32, layout=shape.layout(b)), right.shared or _stored(b, right)
    b.emit(Mma((result,), (start, *left.registers), b.span, left.shared, shared))
    return kinds.whole_tile(b, shape, result)
