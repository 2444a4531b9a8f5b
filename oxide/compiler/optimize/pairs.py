"""Converts the 8-bit floats of a wide access two at a time, as the hardware's instruction does.

A loop over a run converts one number in each iteration, and keeps the run in a small local array. So that array is
first made to hold f32, which moves each conversion next to the wide access.

**Why the meaning is the same.** An array is widened only if every value that it is given has just been converted from
f32, or if every value that is read from it is only converted to f32. Zero is zero in both types.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from oxide.compiler.analysis.ssa import UseDef
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.builder import Emitter, freeze
from oxide.compiler.ir.rewrite import rewritten, with_operands
from oxide.compiler.operations.float8 import narrow_two, widen_two
from oxide.compiler.operations.memory import wide_load, wide_store
from oxide.compiler.optimize.dead_code import remove_dead_code
from oxide.compiler.types import Scalar

_MOST_BYTES = 32
"""Of an array that is widened. A longer one would cost more in registers than it saves in instructions."""


def pair_conversions(kernel: ir.Function) -> ir.Function:
    """It must follow the passes that make wide accesses."""
    while widened := next(filter(None, (_widened(kernel, array) for array in kernel.arrays)), None):
        kernel = widened
    return remove_dead_code(replace(kernel, body=_paired(kernel.body)))


class _Casts:
    """The conversions between f32 and the 8-bit floats."""

    def __init__(self, body: ir.Body) -> None:
        self.narrowed: dict[ir.Value, ir.Value] = {}
        """The f32 that each was made from."""
        self.widened: dict[ir.Value, list[ir.Var]] = defaultdict(list)
        """The f32 values that are made from each."""
        self.other_uses: set[ir.Value] = set()
        for node in ir.walk(body):
            if isinstance(node, ir.Let) and node.op == "cast":
                (given,), result = node.operands, node.result
                if given.type is Scalar.F32 and result.type.is_float8:
                    self.narrowed[result] = given
                elif given.type.is_float8 and result.type is Scalar.F32:
                    self.widened[given].append(result)
                    continue
            self.other_uses.update(ir.operands(node))


def _substituted(body: ir.Body, values: dict[ir.Value, ir.Value]) -> ir.Body:
    return rewritten(body, lambda node: [with_operands(node, lambda value: values.get(value, value))])


def _widened(kernel: ir.Function, array: ir.Array) -> ir.Function | None:
    """The kernel with this array holding f32, if that moves its conversions and adds none."""
    kind = array.element
    if array.space != "local" or not (isinstance(kind, Scalar) and kind.is_float8) or array.nbytes > _MOST_BYTES:
        return None
    uses = [node for node in ir.walk(kernel.body) if any(place.array is array for place in ir.places(node))]
    loaded = [node.result for node in uses if isinstance(node, ir.Load)]
    stored = [node.value for node in uses if isinstance(node, ir.Store)]
    casts = _Casts(kernel.body)
    early = casts.other_uses.isdisjoint(loaded)
    is_plain = sum(value.type is kind for value in (*loaded, *stored)) == len(uses)
    if not is_plain or not (early or all(value in casts.narrowed for value in stored)):
        return None
    wide = replace(array, element=Scalar.F32)
    values: dict[ir.Value, ir.Value] = {}

    def change(node: ir.Statement) -> Iterator[ir.Statement]:
        if isinstance(node, ir.Clear) and node.array is array:
            yield replace(node, array=wide)
        elif isinstance(node, ir.Load) and node.place.array is array:
            yield ir.Load(held := ir.Var(Scalar.F32), node.place._replace(array=wide), node.span)
            if early:
                values.update(dict.fromkeys(casts.widened[node.result], held))
            yield ir.Let(node.result, "cast", (held,), node.span)
        elif isinstance(node, ir.Store) and node.place.array is array:
            if early:
                yield ir.Let(held := ir.Var(Scalar.F32), "cast", (node.value,), node.span)
            yield ir.Store(node.place._replace(array=wide), held if early else casts.narrowed[node.value], node.span)
        else:
            yield node

    body = _substituted(rewritten(kernel.body, change), values)
    return remove_dead_code(replace(kernel, body=body, arrays=tuple(wide if a is array else a for a in kernel.arrays)))


def _byte_of(code: UseDef, value: ir.Value) -> tuple[ir.Value, int] | None:
    """The word that a value was cut from, and its place there."""
    bits = code.operands("bitcast", value)
    shifted = code.operands("cast", bits[0]) if bits else None
    if not shifted or shifted[0].type is not Scalar.U32:
        return None
    match code.operands("shr", shifted[0]):
        case word, ir.Const(8 | 16 | 24 as shift):
            return word, int(shift) // 8
    return shifted[0], 0


def _paired(body: ir.Body) -> ir.Body:
    """Each wide access whose numbers are all converted becomes one of half as many u16."""
    casts, code = _Casts(body), UseDef(body)
    values: dict[ir.Value, ir.Value] = {}

    def store(node: ir.Call, kind: Scalar, length: int, shared_row: bool = False) -> Iterator[ir.Statement]:
        words = tuple(ir.Var(Scalar.U16) for _ in range(length // 2))
        for k, word in enumerate(words):
            given = tuple(casts.narrowed[value] for value in node.operands[2 * k : 2 * k + 2])
            yield ir.Call((word,), narrow_two(kind), given, node.span)
        yield replace(node, op=wide_store(Scalar.U16, length // 2, shared_row), operands=words)

    def load(
        node: ir.Call, kind: Scalar, length: int, wanted: tuple[int, ...], shared_row: bool = False
    ) -> Iterator[ir.Statement]:
        words = {at // 2: ir.Var(Scalar.U16) for at in wanted}
        row = wide_load(Scalar.U16, length // 2, tuple(words), shared_row)
        yield replace(node, op=row, results=tuple(words.values()))
        numbers = {k: (ir.Var(Scalar.F32), ir.Var(Scalar.F32)) for k in words}
        yield from (ir.Call(numbers[k], widen_two(kind), (word,), node.span) for k, word in words.items())
        for at, result in zip(wanted, node.results, strict=True):
            values.update(dict.fromkeys(casts.widened[result], numbers[at // 2][at % 2]))

    def from_word(node: ir.Let, word: ir.Value, byte: int) -> Iterable[ir.Statement]:
        """A checked run is loaded as words. NVRTC merges the calls that this makes for two neighbours."""
        b = Emitter(node.span, None)
        half = b.cast(b.op("shr", Scalar.U32, word, ir.Const(16 * (byte // 2), Scalar.U32)), Scalar.U16)
        values[node.result] = b.call(widen_two(node.operands[0].type), half)[byte % 2]
        return freeze(b.code)

    def change(node: ir.Statement) -> Iterable[ir.Statement]:
        match node:
            case ir.Let(result, "cast", (x,)) if result in casts.widened.get(x, ()) and (found := _byte_of(code, x)):
                return from_word(node, *found)
            case ir.Call(op=row) if row.family is wide_store and all(x in casts.narrowed for x in node.operands):
                return store(node, *row.attributes)
            case ir.Call(op=row) if row.family is wide_load and row.attributes[0].is_float8:
                return load(node, *row.attributes) if casts.other_uses.isdisjoint(node.results) else [node]
        return [node]

    return _substituted(rewritten(body, change), values)
