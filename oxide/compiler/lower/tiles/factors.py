"""The words that a matrix instruction takes of a factor, from a stage or from a tile's registers.

One instruction is 32 bytes deep, and a factor is seen with the depth along its rows. For 8 rows and 16 of those bytes,
lane `4 * row + n` holds word `n` of its row. A left factor's four words alternate between rows 0 to 7 and 8 to 15, and
a right factor's between the halves of the depth.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.layouts import CHUNK
from oxide.compiler.lower.tiles.stages import StageView, TileEmitter
from oxide.compiler.operations import matrices
from oxide.compiler.operations.bits import BYTE_PERM
from oxide.compiler.operations.float8 import narrow_two
from oxide.compiler.operations.tiles import JOIN_HALVES, round_pair
from oxide.compiler.types import Scalar

_WORD = 4


class FactorWords:
    """`casts` says what values were converted from. With `rounds`, the factors are f32 that are rounded to tf32."""

    def __init__(self, b: TileEmitter, casts: Mapping[ir.Value, ir.Value], rounds: bool) -> None:
        self.b, self.casts, self.rounds = b, casts, rounds
        self.lane = b.thread % ir.WARP

    def of_registers(self, elements: Mapping[tuple[int, int], ir.Value], top: int, depth: int) -> list[ir.Value]:
        """16 rows of a left factor, of which a lane holds columns `2n` and `2n + 1` of every 8."""
        rows, size = (top, top + 8), elements[top, depth].type.size
        if self.rounds:
            return [self.word([elements[row, depth + k]]) for k in (0, 1) for row in rows]
        if size == 2:
            return [self.word([elements[row, k], elements[row, k + 1]]) for k in (depth, depth + 8) for row in rows]
        if size == _WORD:
            pairs = ([self.word([elements[row, depth + k]]) for k in (0, 1)] for row in rows)
            upper, lower = (self.dealt(self.swapped(pair, self.lane & 2), 1, 4) for pair in pairs)
            return [upper[0], lower[0], upper[1], lower[1]]
        words = []
        for start in (depth, depth + CHUNK):
            # Two columns of both rows travel as one word.
            squares = ([elements[row, first + k] for row in rows for k in (0, 1)] for first in (start, start + 8))
            both = self.gathered([self.word(square) for square in squares])
            words += [self.permuted(both, self.lane.like(selector)) for selector in (0x5410, 0x7632)]
        return words

    def of_stage(self, view: StageView, top: Integer, rows: int, depth: int, is_left: bool) -> Sequence[ir.Value]:
        """8 or 16 `rows`, from a multiple of as many."""
        b, size, by_columns = self.b, view.tile.element.size, view.layout.by_columns
        if not self.rounds and (size == 2 or not by_columns):
            # Each run of eight lanes names the lines of one matrix.
            line, first, second = b.thread % 8, b.thread >> 3 & 1, b.thread >> 4 & rows // 8 - 1
            lower, deeper = (first, second) if is_left else (second, first)
            down, across = lower * 8, deeper * (CHUNK // size)
            place = view.place(top, depth, *((down, across + line) if by_columns else (down + line, across)))
            return b.call(matrices.ldmatrix(rows // 4, by_columns), places=[place])
        if size == 1 and rows == 16:
            halves = self.transposed_bytes(view, top, depth)
        else:
            halves = [[self.loaded(view, top + row, depth, half) for row in range(0, rows, 8)] for half in (0, 1)]
        return [word for words in (halves if is_left else zip(*halves, strict=True)) for word in words]

    def loaded(self, view: StageView, top: Integer, depth: int, half: int) -> ir.Value:
        """One element at a time.

        What is rounded has depths `2n` and `2n + 1` in place of `n` and `n + 4`. A lane of a tile holds those already,
        and they give the same sum if both factors have them.
        """
        row, n, count = self.lane // 4, self.lane % 4, _WORD // view.tile.element.size
        first = n * 2 + half if self.rounds else (n + 4 * half) * count
        return self.word([view.load(top, depth, row, first + k) for k in range(count)])

    def transposed_bytes(self, view: StageView, top: Integer, depth: int) -> list[list[ir.Value]]:
        """`ldmatrix` transposes only pairs of bytes, so a lane gets two depths of two neighbouring rows from a matrix.

        The lanes from 2 on of each four get their two matrices in the other order, which keeps the banks apart.
        """
        lane = self.lane
        line = (lane & 16) + (lane & 6) * 2 + ((lane >> 2 ^ lane >> 1) & 2) + (lane & 1)
        squares = self.b.call(matrices.ldmatrix(4, True), places=[view.place(top, depth, 0, line)])
        selectors = [(lane & 2) * 0x2222 ^ (lane >> 4) * 0x1111 ^ even_or_odd for even_or_odd in (0x6420, 0x7531)]
        return [self.dealt([self.permuted(squares[k : k + 2], one) for one in selectors], 4, 8) for k in (0, 2)]

    def word(self, elements: Sequence[ir.Value]) -> ir.Value:
        """The first is in its low bits. If they were all f32, one instruction converts two."""
        b, kind = self.b, elements[0].type
        if kind is Scalar.F32:
            return b.apply(matrices.TO_TF32, *elements) if self.rounds else b.op("bitcast", Scalar.U32, *elements)
        wide = [self.casts.get(element, element) for element in elements]
        if not (kind.is_float and all(value.type is Scalar.F32 for value in wide)):
            return b.apply(JOIN_HALVES if kind.size == 2 else matrices.JOIN_BYTES, *elements)
        if kind.size == 2:
            return b.apply(round_pair(kind), *wide)
        return b.apply(JOIN_HALVES, *(b.apply(narrow_two(kind), *wide[k : k + 2]) for k in (0, 2)))

    def permuted(self, words: Sequence[ir.Value], selector: Integer) -> ir.Value:
        return self.b.apply(BYTE_PERM, *words, selector.value)

    def dealt(self, words: Sequence[ir.Value], apart: int, count: int) -> list[ir.Value]:
        """Of `count` lanes so far `apart`, number `n` has words `2n` and `2n + 1`, and gets `n` and `count + n`.

        Those in the second half give theirs in the other order.
        """
        number, half = self.lane // apart % count, count // 2
        source = self.lane + ((number >> 1) + (number & 1) * half - number) * apart
        return self.swapped(self.shuffled(words, (source, source ^ half * apart)), number & 1)

    def gathered(self, words: Sequence[ir.Value]) -> list[ir.Value]:
        """Of four neighbours, number `n` has words `n` and `4 + n`, and gets `2n` and `2n + 1`."""
        lane = self.lane
        source = (lane & -4) + (lane & 1) * 2 + (lane >> 1 & 1)
        return self.swapped(self.shuffled(self.swapped(words, lane & 1), (source, source ^ 1)), lane & 2)

    def swapped(self, words: Sequence[ir.Value], flag: Integer) -> list[ir.Value]:
        """In the lanes where the flag is not 0."""
        return [self.b.select(flag.to(Scalar.BOOL).value, words[1 - k], words[k]) for k in (0, 1)]

    def shuffled(self, words: Sequence[ir.Value], sources: Sequence[Integer]) -> list[ir.Var]:
        b, results = self.b, [self.b.variable(Scalar.U32) for _ in words]
        for result, word, source in zip(results, words, sources, strict=True):
            b.emit(ir.Collective(result, "shuffle", "warp", (word, source.to(Scalar.I32).value), b.span))
        return results
