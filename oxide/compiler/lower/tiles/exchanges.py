"""An `Exchange`, as stores to the scratch memory and loads from it.

**Why it does not race.** The whole block runs it. Each piece of the tile has a barrier before its stores, which is
after every load of an earlier piece or exchange, and one before its loads. One thread stores each element, at an
address that depends on no data. The barriers are made after the proof, so they vouch for none of the user's
accesses.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.layouts import RegisterLayout
from oxide.compiler.ir.scratch import piece_of
from oxide.compiler.ir.tiles import Exchange
from oxide.compiler.lower.tiles.stages import TileEmitter
from oxide.compiler.operations.bits import UNSIGNED
from oxide.compiler.types import Scalar


def exchange(
    b: TileEmitter, node: Exchange, values: Sequence[ir.Value], old: RegisterLayout, new: RegisterLayout
) -> list[ir.Value]:
    kind, scratch = node.results[0].type, b.scratch
    assert scratch is not None
    piece = piece_of(node.shape, kind)
    plane = piece.rows * piece.pitch
    given = [_words(b, value) for value in values]
    taken: list[Sequence[ir.Value]] = [[b.thread.like(0).value] * piece.planes] * new.size

    def within(layout: RegisterLayout, corner: tuple[int, int]) -> Iterator[tuple[int, ir.Value, list[ir.Place]]]:
        """Each register that is in the piece for some thread, whether it is for this one, and its words."""
        first, farthest = layout.of_thread(b.thread), layout._replace(registers=()).shape
        sides = [min(piece[axis], node.shape[axis] - corner[axis]) for axis in (0, 1)]
        base = first[0] * piece.pitch + first[1]
        for offset, register in layout.offsets.items():
            shift = [offset[axis] - corner[axis] for axis in (0, 1)]
            if all(-farthest[axis] < shift[axis] < sides[axis] for axis in (0, 1)):
                inside: ir.Value = ir.TRUE
                for axis in (0, 1):
                    if not 0 <= shift[axis] <= sides[axis] - farthest[axis]:
                        # It is unsigned, so what is before the piece wraps to past it.
                        inside = b.test("and", inside, (first[axis] + shift[axis] < sides[axis]).value)
                at = shift[0] * piece.pitch + shift[1]
                yield register, inside, [b.place(scratch, base + (at + k * plane)) for k in range(piece.planes)]

    for corner in itertools.product(range(0, node.shape[0], piece.rows), range(0, node.shape[1], piece.columns)):
        b.sync("block")
        with b.when(ir.TRUE, *(copy.equals(0).value for copy in old.copies(b.thread))):
            for register, inside, places in within(old, corner):
                for place, word in zip(places, given[register], strict=True):
                    b.emit(ir.Store(place._replace(guard=inside), word, b.span))
        b.sync("block")
        for register, inside, places in within(new, corner):
            # A load that is skipped gives 0, and an element is in just one piece.
            loaded = [b.load(place._replace(guard=inside), Scalar.U32) for place in places]
            taken[register] = [b.op("or", Scalar.U32, *both) for both in zip(taken[register], loaded, strict=True)]
    return [_element(b, words, kind) for words in taken]


def _words(b: TileEmitter, value: ir.Value) -> list[ir.Value]:
    bits = b.op("bitcast", UNSIGNED[value.type.bits], value) if value.type.is_float else value
    if value.type.size < 8:
        return [b.cast(bits, Scalar.U32)]
    whole = Integer(b, bits).to(Scalar.U64)
    return [half.to(Scalar.U32).value for half in (whole, whole >> 32)]


def _element(b: TileEmitter, words: Sequence[ir.Value], kind: Scalar) -> ir.Value:
    bits = words[0]
    if words[1:]:
        low, high = (Integer(b, word).to(Scalar.U64) for word in words)
        bits = (high << 32 | low).value
    return b.op("bitcast", kind, b.cast(bits, UNSIGNED[kind.bits])) if kind.is_float else b.cast(bits, kind)
