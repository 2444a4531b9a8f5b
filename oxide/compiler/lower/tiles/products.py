"""An `Mma`, as `wgmma` or as `mma.sync`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.layouts import CHUNK, FRAGMENT_COLUMNS, RegisterLayout, fragments
from oxide.compiler.ir.tiles import Mma
from oxide.compiler.lower.tiles.stages import HOPPER, StageView, TileEmitter
from oxide.compiler.operations import matrices
from oxide.compiler.operations.tiles import JOIN_HALVES, pin, round_pair
from oxide.compiler.types import Scalar
from oxide.target import WARPGROUP, matrix_shapes

_BESIDE_ACCUMULATOR = 32
"""The other registers that one `wgmma` needs. The assembler asks for 26, or 30 with `a` in registers."""


def suits_wgmma(b: TileEmitter, node: Mma) -> bool:
    """For tf32, `wgmma` takes only some layouts and truncates, so results would depend on the launch.

    Its accumulator cannot spill, so the assembler refuses one that is too wide for a thread's share of the registers.
    """
    role = node.b.pipeline.consumers
    fits = node.b.shape[1] // 2 + _BESIDE_ACCUMULATOR <= b.registers
    return b.arch == HOPPER and node.b.element.size == 2 and role.is_warpgroups and fits


class TileProduct:
    """Both factors are seen with the depth along their rows. Offsets are from a thread's first element.

    `registers` gives those of a tile, and `casts` what values were converted from. An `accumulator` that is
    given already holds the node's first operand, or will when an earlier `wgmma` has finished.
    """

    def __init__(
        self,
        b: TileEmitter,
        node: Mma,
        registers: Callable[[ir.Value, RegisterLayout], Sequence[ir.Value]],
        casts: Mapping[ir.Value, ir.Value],
        accumulator: ir.Array | None = None,
    ) -> None:
        layout, role = node.results[0].layout, node.b.pipeline.consumers
        assert layout is not None
        self.b, self.layout, self.element, self.casts = b, layout, node.b.element, casts
        (rows, self.columns), depth = layout.shape, node.b.shape[0]
        self.left, self.right = node.a and b.view(node.a), b.view(node.b._replace(transposed=not node.b.transposed))
        factor = fragments(rows, depth, role.warps)
        self.a = {} if node.a else dict(zip(factor.offsets, registers(node.operands[1], factor), strict=True))
        self.accumulator = accumulator or self.in_array(registers(node.operands[0], layout))
        self.lent: list[ir.Array] = []
        """The registers that a `wgmma` owns until it has been waited for."""
        self.shape = matrix_shapes("warp", str(self.element))[-1]
        self.bands, self.depths = range(0, rows, layout.registers[-1].down), range(0, depth, self.shape.depth)
        self.warp = b.warp - role.first

    def in_array(self, values: Sequence[ir.Value]) -> ir.Array:
        """An instruction takes the registers that it owns for a while as a local array."""
        b, array = self.b, self.b.dense("fragments", "local", values[0].type, (len(values),))
        b.arrays[array] = array
        b.code += (ir.Store(b.place(array, k), value, b.span) for k, value in enumerate(values))
        return array

    def fragment(self, row: int, column: int) -> ir.Place:
        return self.b.place(self.accumulator, self.layout.offsets[row, column])

    def result(self) -> list[ir.Var]:
        return [self.b.load(self.b.place(self.accumulator, k), Scalar.F32) for k in range(self.layout.size)]

    def pair(self, low: ir.Value, high: ir.Value) -> ir.Value:
        """Two halves as a word. If both were f32, one instruction rounds them."""
        wide = [self.casts.get(half, half) for half in (low, high)]
        if all(value.type is Scalar.F32 for value in wide):
            return self.b.apply(round_pair(self.element), *wide)
        return self.b.apply(JOIN_HALVES, low, high)

    def halves(self, view: StageView, side: Integer | int, depth: int, is_left: bool) -> Sequence[ir.Value]:
        """16 by 16 of them, as four matrices of 8 by 8. Each run of eight lanes names the lines of one."""
        b, by_columns = self.b, view.layout.by_columns
        line, first, second = b.thread % 8, b.thread & 8, b.thread >> 1 & 8
        down, across = (first, second) if is_left else (second, first)
        place = view.place(side, depth, *((down, across + line) if by_columns else (down + line, across)))
        return b.call(matrices.ldmatrix(4, by_columns), places=[place])

    def singles(self, view: StageView, sides: Sequence[Integer | int], depth: int) -> list[ir.Value]:
        """For tf32, the instruction wants depths t and t + 4 from lane t of four.

        It gets 2t and 2t + 1 of both factors, which a lane of a tile holds already, and which give the same sum.
        """
        down, across = self.layout.within_warp(self.b.thread)
        loaded = [view.load(side, depth, down, across + k) for k in (0, 1) for side in sides]
        return [self.b.apply(matrices.TO_TF32, value) for value in loaded]

    def left_fragment(self, band: int, depth: int) -> Sequence[ir.Value]:
        is_tf32, rows = self.element is Scalar.F32, (band, band + 8)
        if self.left:
            top, _ = self.layout.of_warp(self.warp)
            if is_tf32:
                return self.singles(self.left, [top + row for row in rows], depth)
            return self.halves(self.left, top + band, depth, is_left=True)
        if is_tf32:
            return [self.b.apply(matrices.TO_TF32, self.a[row, depth + k]) for k in (0, 1) for row in rows]
        return [self.pair(self.a[row, k], self.a[row, k + 1]) for k in (depth, depth + 8) for row in rows]

    def by_warps(self) -> None:
        for depth in self.depths:
            left = [self.left_fragment(band, depth) for band in self.bands]
            right: Sequence[ir.Value] = ()
            for column in range(0, self.columns, FRAGMENT_COLUMNS):
                if self.element is Scalar.F32:
                    right = self.singles(self.right, [column], depth)
                else:
                    right = right[2:] or self.halves(self.right, column, depth, is_left=False)
                for band, words in zip(self.bands, left, strict=True):
                    self.b.call(matrices.mma(self.shape), *words, *right[:2], places=[self.fragment(band, column)])

    def along_depth(self, view: StageView, side: Integer | int) -> list[ir.Place]:
        """Where each `wgmma` finds its part of a factor. `side` is a multiple of 64."""
        start, steps = view.place(side), (view.offset(0, depth, unit=self.element.size) for depth in self.depths)
        return [start._replace(offset=int(step.value.value)) for step in steps if isinstance(step.value, ir.Const)]

    def pin(self, array: ir.Array) -> None:
        assert isinstance(array.element, Scalar)
        self.b.call(pin(array.element, array.constant_shape[0]), places=[self.b.place(array, 0)])

    def issue(self, adds: ir.Value) -> None:
        """Start it by `wgmma`, as one group. Unless the u32 `adds` is 1, what the accumulator held is ignored."""
        b, (shape,), steps = self.b, matrix_shapes("warpgroup", str(self.element)), len(self.depths)
        row = matrices.wgmma(shape, self.columns, self.left and _descriptor(self.left), _descriptor(self.right), False)
        if self.left:
            top, _ = self.layout.of_warp(self.warp & -(WARPGROUP // ir.WARP))
            left = [place for band in self.bands for place in self.along_depth(self.left, top + band)]
        else:
            words = [word for band in self.bands for depth in self.depths for word in self.left_fragment(band, depth)]
            self.pin(array := self.in_array(words))
            self.lent.append(array)
            left = [b.place(array, first) for first in range(0, len(words), 4)]
        self.pin(self.accumulator)
        self.lent.append(self.accumulator)
        b.call(matrices.WGMMA_FENCE)
        for step, right in enumerate(self.along_depth(self.right, 0)):
            for band, factor in zip(self.bands, left[step::steps], strict=True):
                b.call(row, ir.Const(1, Scalar.U32) if step else adds, places=(self.fragment(band, 0), factor, right))
        b.call(matrices.WGMMA_COMMIT)


def _descriptor(view: StageView) -> matrices.FactorLayout:
    lines, swizzle, by_columns = view.layout.lines, view.layout.swizzle, view.layout.by_columns
    return matrices.FactorLayout(swizzle, lines * swizzle if by_columns else CHUNK, 8 * swizzle, by_columns)
