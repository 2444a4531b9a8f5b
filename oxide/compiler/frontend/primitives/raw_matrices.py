"""The raw operations of the tensor cores."""

from __future__ import annotations

import dataclasses
from typing import Literal

from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.primitives.raw_operands import RawCall, bytes_to, constant, handles, size_from
from oxide.compiler.frontend.promotion import convert, present, real, real_as_held, whole
from oxide.compiler.frontend.registry import primitive
from oxide.compiler.frontend.type_arguments import element_named
from oxide.compiler.frontend.values import (
    NONE,
    Handle,
    Kind,
    Number,
    Tuple,
    Value,
    boolean,
    describe,
    integer,
    is_none,
)
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.schema import MACHINE_TYPES
from oxide.compiler.operations import matrices
from oxide.compiler.operations.matrices import FactorLayout
from oxide.compiler.types import Element, Scalar
from oxide.lang import raw
from oxide.target import MatrixShape, matrix_shapes

_OFFSETS = range(0, 1 << 18, 16)
_NO, _YES = boolean(False), boolean(True)


def _packed_type(frame: Frame, dtype: Value) -> tuple[Scalar, Scalar]:
    """A type that shares a word, and the unsigned one of its size."""
    kind = element_named(frame, dtype, "the first argument")
    if not isinstance(kind, Scalar) or kind.size > 2 or kind.is_bool:
        raise frame.builder.error("oxide-type", f"a word does not hold several {kind}", "name f16, bf16, i8 or u8")
    return kind, Scalar.U16 if kind.size == 2 else Scalar.U8


@primitive(raw.pack)
def _pack(frame: Frame, dtype: Value, /, *values: Value) -> Value:
    b, (kind, bits) = frame.builder, _packed_type(frame, dtype)
    if len(values) != 4 // kind.size:
        message = f"a word holds {4 // kind.size} of {kind}, not {len(values)}"
        raise b.error("oxide-type", message, "pass that many, with zeros for those that are missing")
    word: ir.Value = ir.Const(0, Scalar.U32)
    for position, value in enumerate(values):
        number = convert(b, real_as_held(b, value, "raw.pack()"), kind).value
        part = b.cast(b.op("bitcast", bits, number) if kind.is_float else b.cast(number, bits), Scalar.U32)
        word = b.op("or", Scalar.U32, word, b.op("shl", Scalar.U32, part, ir.Const(position * kind.bits, Scalar.U32)))
    return Number(word, Scalar.U32)


@primitive(raw.unpack)
def _unpack(frame: Frame, dtype: Value, word: Value, /) -> Value:
    b, (kind, bits) = frame.builder, _packed_type(frame, dtype)
    whole_word = _word(b, word)
    shifts = (ir.Const(shift, Scalar.U32) for shift in range(0, 32, kind.bits))
    parts = [b.cast(b.op("shr", Scalar.U32, whole_word, shift), bits) for shift in shifts]
    return Tuple(tuple(Number(b.op("bitcast" if kind.is_float else "cast", kind, part), kind) for part in parts))


@primitive(raw.to_tf32)
def _to_tf32(frame: Frame, value: Value, /) -> Value:
    b = frame.builder
    return Number(b.apply(matrices.TO_TF32, convert(b, real(b, value), Scalar.F32).value), Scalar.U32)


def _word(b: Builder, value: Value) -> ir.Value:
    number = real(b, value, "a fragment")
    if number.type is not Scalar.U32 and not (number.type is Scalar.INT and number.known is not None):
        fix = "make it with raw.pack(), raw.to_tf32() or raw.ldmatrix()"
        raise b.error("oxide-type", f"a word of a fragment is a u32, not {number.type}", fix)
    return convert(b, number, Scalar.U32).value


def _words(op: RawCall, value: Value, what: str) -> tuple[ir.Place, int]:
    place, length = op.registers(value, what, False)
    if place.array.element is not Scalar.U32 or length > 4:
        message = f"a fragment is up to 4 of u32, but `{place.array.name}` has {length} of {place.array.element}"
        raise op.b.error("oxide-type", message, "declare it as LocalArray(u32, 4), or pass one row of a larger one")
    return place, length


def _fragment(op: RawCall, value: Value, what: str) -> list[ir.Value]:
    b = op.b
    if isinstance(value := present(b, value), Tuple):
        return [_word(b, item) for item in value.items]
    place, length = _words(op, value, what)
    words = [b.variable(Scalar.U32) for _ in range(length)]
    for position, word in enumerate(words):
        b.emit(ir.Load(word, place._replace(indices=(*place.indices[:-1], constant(position))), b.span))
    return list(words)


def _accumulator(
    op: RawCall, value: Value, element: Element, group: Literal["warp", "warpgroup"]
) -> tuple[ir.Place, int, tuple[MatrixShape, ...]]:
    if not isinstance(element, Scalar) or not (shapes := matrix_shapes(group, str(element))):
        fix = "use f16, bf16, f32 (which is multiplied as TF32), i8, u8 or an 8-bit float"
        raise op.b.error("oxide-type", f"{op.name} cannot multiply {element}", fix)
    (place, length), wanted = op.registers(value, "the accumulator", True), MACHINE_TYPES[shapes[0].accumulator]
    if (array := place.array).element is not wanted:
        message = f"products of {element} are summed in {wanted}, but `{array.name}` holds {array.element}"
        raise op.b.error("oxide-type", message, f"declare it as a LocalArray of {wanted}")
    return place, length, shapes


@handles(raw.ldmatrix)
def _ldmatrix(op: RawCall, row: Value, count: Value, /, *, transposed: Value = _NO) -> Value:
    length = op.constant(count, "the count", (1, 2, 4))
    place = op.shared(op.region(row, "the row", "shared", False), constant(16), 16)
    words = op.emit(matrices.ldmatrix(length, op.flag(transposed, "transposed")), places=[place])
    return Tuple(tuple(Number(word, Scalar.U32) for word in words))


@handles(raw.stmatrix)
def _stmatrix(op: RawCall, row: Value, words: Value, /, *, transposed: Value = _NO) -> Value:
    fragment = _fragment(op, words, "the fragment")
    count = op.constant(integer(len(fragment)), "the number of words", (1, 2, 4))
    place = op.shared(op.region(row, "the row", "shared", True), constant(16), 16)
    return op.do(matrices.stmatrix(count, op.flag(transposed, "transposed")), *fragment, places=[place])


@handles(raw.mma)
def _mma(op: RawCall, accumulator: Value, a: Value, b: Value, dtype: Value, /) -> Value:
    element = element_named(op.frame, dtype, "the last argument")
    sums, length, shapes = _accumulator(op, accumulator, element, "warp")
    left, right = _fragment(op, a, "`a`"), _fragment(op, b, "`b`")
    forms = dict(zip(((4, 4, 2), (4, 2, 1)), reversed(shapes), strict=False))
    if (lengths := (length, len(left), len(right))) not in forms:
        message = "raw.mma() is given {} sums, {} words of `a` and {} of `b`".format(*lengths)
        raise op.b.error("oxide-type", message, "give it 4, 4 and 2" + ", or 4, 2 and 1" * (len(forms) - 1))
    return op.do(matrices.mma(forms[lengths]), *left, *right, places=[sums])


@dataclasses.dataclass(frozen=True)
class Matrix(Kind):
    """A `FactorLayout`. Its leaves are the indices at which it starts."""

    array: ir.Array
    swizzle: int
    transposed: bool
    leading: int | None
    stride: int

    def describe(self) -> str:
        return f"Descriptor of `{self.array.name}`"

    def suits(self, frame: Frame, annotation: object) -> bool:
        return annotation is raw.Descriptor

    def reach(self, op: RawCall, rows: int) -> int:
        """How many bytes from its start M or N `rows` of it lie in, by the manual's canonical layouts."""
        if not self.swizzle:
            return (rows // 8 - 1) * self.stride + (self.leading or 0) + 128
        if not self.transposed:
            return (rows // 8 - 1) * self.stride + 7 * self.swizzle + 32
        tiles, rest = divmod(2 * rows - 1, self.swizzle)
        if tiles and self.leading is None:
            message = f"the {rows} columns of this transposed matrix are wider than its swizzle of {self.swizzle} bytes"
            raise op.b.error("oxide-type", message, "give raw.descriptor() leading=, the bytes from tile to tile")
        return tiles * (self.leading or 0) + self.stride + 7 * self.swizzle + rest + 1


@handles(raw.descriptor)
def _descriptor(
    op: RawCall,
    start: Value,
    /,
    *,
    swizzle: Value,
    transposed: Value = _NO,
    leading: Value = NONE,
    stride: Value = NONE,
) -> Value:
    b = op.b
    region, width = op.region(start, "the matrix", "shared", False), op.constant(swizzle, "`swizzle`", (0, 32, 64, 128))
    if not width and (is_none(leading) or is_none(stride)):
        fix = "give the bytes between its 8 x 16-byte pieces: leading= along K, and stride= along M or N"
        raise b.error("oxide-type", "a matrix with no swizzle needs both `leading` and `stride`", fix)
    kind = Matrix(
        region.array,
        width,
        op.flag(transposed, "transposed"),
        None if is_none(leading) else op.constant(leading, "`leading`", _OFFSETS),
        8 * width if is_none(stride) else op.constant(stride, "`stride`", _OFFSETS),
    )
    if kind.transposed and region.array.element.size != 2:
        message = f"only f16 and bf16 can be transposed, and `{region.array.name}` holds {region.array.element}"
        raise b.error("oxide-type", message, "store the matrix with K along its rows")
    op.require_alignment(region.array, 8 * width)
    op.offset(region, 16)
    return Handle(kind, tuple(b.select(op.guard, index, ir.ZERO) for index in region.indices))


def _matrix(op: RawCall, value: Value, what: str) -> tuple[Matrix, tuple[ir.Value, ...]]:
    if not isinstance(value := present(op.b, value), Handle) or not isinstance(value.kind, Matrix):
        message = f"{what} of raw.wgmma() must be a Descriptor, not {describe(value)}"
        raise op.b.error("oxide-type", message, "make one with raw.descriptor()")
    return value.kind, value.leaves


def _factor(op: RawCall, matrix: Matrix, start: tuple[ir.Value, ...], rows: int) -> tuple[ir.Place, FactorLayout]:
    """So many rows of a matrix."""
    b, array, reach = op.b, matrix.array, constant(matrix.reach(op, rows))
    # A swizzle moves bytes within a row of its width, so a last row that is cut short cannot be used.
    size = b.index_op("and", size_from(b, array, 0), -max(matrix.swizzle, 1))
    op.require_room(array, reach, size)
    op.require_room(array, reach, b.index_op("sub", size, bytes_to(b, array, start)))
    layout = (16 if matrix.leading is None else matrix.leading, matrix.stride, matrix.transposed)
    return ir.Place(array, start, 0, ir.TRUE, True), FactorLayout(matrix.swizzle, *layout)


@handles(raw.wgmma)
def _wgmma(op: RawCall, accumulator: Value, a: Value, b: Value, /, *, add: Value = _YES) -> Value:
    builder = op.b
    right, right_start = _matrix(op, b, "`b`")
    element = right.array.element
    sums, length, (shape,) = _accumulator(op, accumulator, element, "warpgroup")
    if (columns := 2 * length) not in shape.columns:
        message = f"an accumulator of {length} elements makes N {columns}, which raw.wgmma() does not have"
        raise builder.error("oxide-type", message, "make N a multiple of 8 up to 256, and for bytes of 16 past 32")
    first_layout = None
    if isinstance(a, Handle):
        left, left_start = _matrix(op, a, "`a`")
        if left.array.element is not element:
            message = f"`{left.array.name}` holds {left.array.element}, but `{right.array.name}` holds {element}"
            raise builder.error("oxide-type", message, "give both the same element type")
        first, first_layout = _factor(op, left, left_start, shape.rows)
    else:
        op.constant(integer(op.registers(a, "`a`", False)[1]), "the number of words of `a`", (4,))
        first, _ = _words(op, a, "`a`")
    second, second_layout = _factor(op, right, right_start, columns)
    adds = builder.cast(builder.cast(whole(builder, add, "`add`").value, Scalar.BOOL), Scalar.U32)
    return op.do(matrices.wgmma(shape, columns, first_layout, second_layout), adds, places=[sums, first, second])
