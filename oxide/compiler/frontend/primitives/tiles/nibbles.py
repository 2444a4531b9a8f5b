"""`tiles.unpack_int4`.

A lane of the result holds two neighbouring columns of every eight, which are the nibbles of one byte. Each nibble goes
into the fraction of a half that is a power of two, and that power is then subtracted, so the conversion is exact.
"""

from __future__ import annotations

from collections.abc import Sequence

from oxide.compiler.frontend import calls, comparison
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.primitives.tiles import conversions, elementwise, kinds, pipelines
from oxide.compiler.frontend.primitives.tiles.kinds import TileShape
from oxide.compiler.frontend.promotion import present
from oxide.compiler.frontend.registry import primitive
from oxide.compiler.frontend.type_arguments import element_named
from oxide.compiler.frontend.values import Handle, Number, Value, boolean, describe, integer
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.layouts import FRAGMENT_COLUMNS, FRAGMENT_ROWS, Digit, RegisterLayout, fragments
from oxide.compiler.ir.tiles import LoadTile
from oxide.compiler.operations.bits import BYTE_PERM
from oxide.compiler.operations.nibbles import AND_XOR, fma_pairs
from oxide.compiler.operations.tiles import JOIN_HALVES, SPLIT_WORD
from oxide.compiler.types import Scalar
from oxide.lang import tiles
from oxide.target import round_up

_NAME = "tiles.unpack_int4"
_PACKED = (Scalar.U8, Scalar.I8, Scalar.U32, Scalar.I32)
_NO, _ZERO, _ONE = boolean(False), integer(0), integer(1)


def _holders(layout: RegisterLayout, per_element: int) -> RegisterLayout:
    """The layout of the packed tile that gives each thread the element with the byte of each of its pairs."""
    parts = layout.registers[1:], layout.lanes, layout.warps
    return RegisterLayout(*(tuple(Digit(d.base, d.down, d.across // per_element) for d in part) for part in parts))


def _require_fragments(b: Builder, shape: TileShape, per_element: int) -> None:
    if not (sides := shape.exact(b)):
        return
    rows, columns = round_up(sides[0], FRAGMENT_ROWS), round_up(sides[1], FRAGMENT_COLUMNS)
    if (wanted := fragments(rows, columns, kinds.warps(b) or 1).shape) != sides:
        message = f"{_NAME} gives each warp whole fragments of 16 by 8, so it cannot give {sides[0]} by {sides[1]}"
        raise b.error("oxide-type", message, f"round the packed tile up to {wanted[0]} by {wanted[1] // per_element}")


def _elements(frame: Frame, packed: Handle, layout: RegisterLayout) -> Sequence[ir.Value]:
    """A stage is read straight into the layout, unless the warps split its columns."""
    b, kind = frame.builder, packed.kind
    if isinstance(kind, pipelines.Staged):
        pipelines.require_live(b, kind)
        kinds.together(b, packed.leaves[:1])
        shape = TileShape(*kind.sides(packed))
        own = shape.layout(b) if any(digit.across for digit in layout.warps) else layout
        b.emit(LoadTile((whole := b.variable(kind.element, layout=own),), (), b.span, kind.tile))
        values = kinds.unpacked(b, whole, own)
    else:
        tile = kinds.in_registers(b, packed, _NAME)
        kinds.together(b, [tile.mark])
        shape, own, values = tile.shape, tile.shape.layout(b), tile.values(b)
    return values if own == layout else conversions.relaid(b, values, own, layout, shape.exact(b))


def _word(kind: Scalar, low: float, high: float | None = None) -> ir.Const:
    halves = (kind.format.to_bits(float(x)) for x in (low, low if high is None else high))
    return ir.Const(sum(half << 16 * k for k, half in enumerate(halves)), Scalar.U32)


def _widened(b: Builder, element: ir.Value, kind: Scalar, is_signed: bool, zero: int) -> ir.Value:
    """This lane's two nibbles of an element, less `zero`. Flipping the top bit of a signed one adds 8 to it."""
    word, shift = Integer(b, element).to(Scalar.U32), 0
    if element.type.size == 1:
        word = (word & 0xFF) * 0x1001
    else:
        byte = Integer(b, b.geometry("thread_idx", 0)).to(Scalar.U32) % 4
        # An f16 has room for the high nibble where it lies in its byte.
        shift = 4 * (kind is Scalar.F16)
        selector = byte * 0x101 if shift else byte + 0x4440
        word = Integer(b, b.apply(BYTE_PERM, word.value, word.like(0).value, selector.value))
        word = word if shift else word * 0x1001
    powers = (1 / kind.format.epsilon, 1 / kind.format.epsilon / 2**shift)
    biases = _word(kind, *(power + 8 * is_signed for power in powers))
    biased = b.apply(AND_XOR, word.value, word.like(0xF | 0xF << 16 + shift).value, biases)
    offsets = _word(kind, *(-(power + 8 * is_signed + zero) for power in powers))
    return b.apply(fma_pairs(kind), biased, _word(kind, 1), offsets)


def _pairs(frame: Frame, operand: Value, kind: Scalar, shape: TileShape, words: Sequence[ir.Value]) -> list[ir.Value]:
    """A number or a tile, converted, and broadcast beside the words."""
    b = frame.builder
    result = _tile(b, kind, shape, words)
    spread = elementwise.each(frame, _NAME, lambda _, number: calls.cast(b, kind, number), (result, operand))
    # mypy may know the operand's shape and not the result's, and then has more of these.
    halves = kinds.in_registers(b, spread, _NAME).values(b)
    return [b.apply(JOIN_HALVES, *halves[2 * k : 2 * k + 2]) for k in range(len(words))]


def _tile(b: Builder, kind: Scalar, shape: TileShape, words: Sequence[ir.Value]) -> Handle:
    return kinds.tile(b, kind, shape, [half for word in words for half in b.call(SPLIT_WORD, word, kind=kind)])


def _literal(value: Value) -> object:
    return value.known if isinstance(value, Number) else None


@primitive(tiles.unpack_int4)
def _unpack_int4(
    frame: Frame, packed: Value, dtype: Value, /, *, signed: Value = _NO, zero: Value = _ZERO, scale: Value = _ONE
) -> Value:
    b = frame.builder
    packed, zero, scale = (present(b, value) for value in (packed, zero, scale))
    if not (isinstance(packed, Handle) and isinstance(packed.kind, pipelines.Staged)):
        kinds.in_registers(b, packed, _NAME)
    assert isinstance(packed, Handle) and isinstance(packed.kind, kinds.TileKind)
    if (source := packed.kind).element not in _PACKED:
        message = f"{_NAME} needs integers of 8 or 32 bits, not a {describe(packed)}"
        raise b.error("oxide-type", message, "pass the packed array as u8 or i32")
    kind = element_named(frame, dtype, f"the dtype of {_NAME}")
    if not (isinstance(kind, Scalar) and kind in (Scalar.F16, Scalar.BF16)):
        raise b.error("oxide-type", f"{_NAME} gives f16 or bf16, not {kind}", "name one, and then use .astype")
    is_signed = comparison.truth(b, signed)
    if not (isinstance(is_signed, ir.Const) or b.speculative):
        raise b.error("oxide-type", f"`signed` of {_NAME} must be a constant", "write True or False")

    per_element, (rows, columns) = 2 * source.element.size, source.sides(packed)
    shape = TileShape(rows, b.index_op("mul", columns, per_element))
    _require_fragments(b, kinds.checked(b, shape), per_element)
    elements = _elements(frame, packed, _holders(shape.layout(b), per_element))
    folded = next((n for n in range(-8, 17) if _literal(zero) == n), None)
    words = [_widened(b, element, kind, is_signed == ir.TRUE, folded or 0) for element in elements]
    if folded is None:
        pairs = zip(_pairs(frame, zero, kind, shape, words), words, strict=True)
        words = [b.apply(fma_pairs(kind), pair, _word(kind, -1), word) for pair, word in pairs]
    if _literal(scale) != 1:
        pairs = zip(_pairs(frame, scale, kind, shape, words), words, strict=True)
        words = [b.apply(fma_pairs(kind), pair, word, _word(kind, -0.0)) for pair, word in pairs]
    return _tile(b, kind, shape, words)
