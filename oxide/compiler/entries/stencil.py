"""A stencil as an ordinary kernel, with one block for each tile:

    if the tile and its halo lie inside the arrays:
        copy heavily read inputs to shared memory, and sync
        the body, whose reads of neighbours are plain loads
    elif this cell exists:
        the body again, whose reads of neighbours apply the boundary rule

**Why a read of a neighbour needs no bounds check.** The launch is refused unless the array has the domain's shape,
each offset is checked against the halo, and the two arms above then keep every index inside the domain. A position
that is absent, or made up by an escape, is held only by a faulted thread, which makes no unchecked read.

**Why the shared tile needs no proof.** Thread `t` of `n` writes its cells `t`, `t + n`, ..., every read follows the
barrier, and the user's code cannot name it.
"""

from __future__ import annotations

import ast
import dataclasses
import math
from collections.abc import Sequence

from oxide.compiler.analysis.ranges import in_any_launch
from oxide.compiler.entries.gate import GateEntry
from oxide.compiler.frontend import arrays, calls, signatures
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.definitions import Definition
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.primitives.core import witness
from oxide.compiler.frontend.primitives.neighbours import OFFSET_FAULT, StencilSite, inside, require_domain
from oxide.compiler.frontend.values import Value, View, Witness
from oxide.compiler.ir import nodes as ir
from oxide.compiler.launch import Parameter
from oxide.compiler.stencils import Tiling
from oxide.compiler.types import Scalar
from oxide.errors import CompileError, Diagnostic
from oxide.lang.positions import GridPos
from oxide.target import MAX_STATIC_SHARED_BYTES

_READS_PER_COPY = 8
"""The L1 cache serves repeated reads nearly as fast as shared memory does, and needs no barrier. So an input is
copied only if each cell that is copied will be read about this often."""
_MAX_COPIES_PER_THREAD = 32
_PLAINLY_BOUNDED = 2**15 - 1
"""A bound on an offset that is below this comes from the code, not from the range of a type."""


class StencilEntry(GateEntry):
    """The kernel's declared block must be the tiling's."""

    hidden = 1

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling

    def parameters(self, definition: Definition) -> tuple[Parameter, ...]:
        return _parameters(definition, self.tiling)

    def run(self, frame: Frame) -> ir.Body:
        return _run(frame, self.tiling)

    def errors(self, kernel: ir.Function) -> list[Diagnostic]:
        return _offset_errors(kernel)


def _parameters(definition: Definition, tiling: Tiling) -> tuple[Parameter, ...]:
    """What a launch passes, which is all but the first. Raises `CompileError`."""
    first = _position(definition)
    span = definition.span(first or definition.node)
    if first is None or signatures.annotation_at(definition, first.arg, span) is not GridPos:
        message = "a stencil's first parameter is its position"
        raise CompileError(Diagnostic("oxide-type", message, span, "begin with `pos: ox.GridPos`"))
    rest = signatures.kernel_parameters(definition, skip=1)
    if tiling.domain(rest) is None:
        message = f"a stencil with tile={tiling.tile} needs an array of {len(tiling.tile)} axes to cover"
        fix = f"give it an output such as `out: DisjointSlice{len(tiling.tile)}D[f32]`, or change the tile"
        raise CompileError(Diagnostic("oxide-type", message, span, fix))
    return rest


def settled(definition: Definition, tiling: Tiling) -> Tiling:
    """With no tile given, a stencil is 3-D if the array that it covers has three axes besides any of channels."""
    if not tiling.provisional:
        return tiling
    declared, first = _parameters(definition, tiling), _position(definition)
    domain = tiling.domain(declared)
    assert first is not None and domain is not None
    has_channels = any(_names_channel(node, first.arg) for node in ast.walk(definition.node))
    return tiling.as_volume() if declared[domain].rank - has_channels >= 3 else tiling


def _names_channel(node: ast.AST, position: str) -> bool:
    match node:
        case (
            ast.Subscript(slice=ast.Tuple([ast.Name(name), _]))
            | ast.Subscript(ast.Subscript(slice=ast.Name(name)))
            | ast.Call(ast.Attribute(ast.Name(name)), keywords=[*_, ast.keyword("channel")])
        ):
            return name == position
    return False


def _position(definition: Definition) -> ast.arg | None:
    return next(iter((*definition.node.args.posonlyargs, *definition.node.args.args)), None)


def _run(kernel: Frame, tiling: Tiling) -> ir.Body:
    """Translate a stencil whose other parameters are bound. Gives the requirements on its arrays' shapes."""
    b, rank = kernel.builder, len(tiling.tile)
    declared = _parameters(kernel.definition, tiling)
    by_position = {array.parameter: array for array in b.arrays}
    edge = StencilSite(tiling, by_position[tiling.domain(declared)])
    for position, parameter in enumerate(declared):
        if parameter.access == "disjoint" and parameter.rank >= rank and position in by_position:
            with b.at(parameter.span):
                require_domain(b, edge, by_position[position])

    coordinates = witness(b, rank).coordinates
    origins = [
        b.index_op("mul", b.geometry("block_idx", rank - 1 - axis), size) for axis, size in enumerate(tiling.tile)
    ]
    is_interior: ir.Value = ir.TRUE
    for origin, size, halo, length in zip(origins, tiling.tile, tiling.halo, edge.shape, strict=True):
        starts = b.test("le", ir.Const(halo, Scalar.I64), origin)
        ends = b.test("le", b.index_op("add", origin, size + halo), length)
        is_interior = b.test("and", is_interior, b.test("and", starts, ends))

    # The edge comes first, because it counts the reads from which the interior decides what to copy.
    with b.into([]) as otherwise:
        exists = inside(b, coordinates, edge.shape)
        before = len(b.arrays)
        with b.into([]) as body:
            _body(kernel, Witness(coordinates, edge))
        b.emit_if(exists, body, [])
    if b.errors:
        return ()
    interior = dataclasses.replace(edge, interior=True, copies={}, reads={})
    # The body's own shared arrays are about to be declared a second time.
    room = MAX_STATIC_SHARED_BYTES - _shared_bytes(b.arrays) - _shared_bytes(b.arrays[before:])
    with b.into([]) as then:
        for array in _worth_copying(edge, room):
            interior.copies[array] = _copy(kernel, tiling, array, origins)
        if interior.copies:
            b.emit(ir.Collective(None, "sync", "block", (), b.span))
        _body(kernel, Witness(coordinates, interior))
    b.emit_if(is_interior, then, otherwise)
    return tuple(statement for statements in edge.requirements.values() for statement in statements)


def _body(kernel: Frame, position: Witness) -> None:
    frame = type(kernel)(kernel.builder, kernel.closure, None)
    name = _position(kernel.definition)
    assert name is not None
    given: dict[str, Value] = {name.arg: position}
    frame.variables, frame.type_variables = given | kernel.variables, dict(kernel.type_variables)
    calls.run(frame)


def _shared_bytes(declared: Sequence[ir.Array]) -> int:
    return sum(array.nbytes + 16 for array in declared if array.space == "shared")


def _padded(tiling: Tiling) -> tuple[int, ...]:
    return tuple(size + 2 * halo for size, halo in zip(tiling.tile, tiling.halo, strict=True))


def _worth_copying(edge: StencilSite, room: int) -> list[ir.Array]:
    """The most read first, for as long as they fit."""
    cells, threads = math.prod(_padded(edge.tiling)), math.prod(edge.tiling.tile)
    if edge.tiling.shared is False or cells > _MAX_COPIES_PER_THREAD * threads:
        return []
    chosen = []
    for array, offsets in sorted(edge.reads.items(), key=lambda item: -sum(item[1].values())):
        pays = edge.tiling.shared or sum(offsets.values()) * threads >= _READS_PER_COPY * cells
        if pays and (size := cells * array.element.size + 16) <= room:
            chosen.append(array)
            room -= size
    return chosen


def _copy(frame: Frame, tiling: Tiling, array: ir.Array, origins: Sequence[ir.Value]) -> ir.Array:
    """Copy an interior tile and its halo to shared memory. Neighbouring threads take neighbouring cells."""
    b, shape = frame.builder, _padded(tiling)
    copy = dataclasses.replace(b.dense(f"{array.name} tile", "shared", array.element, shape), trusted=True)
    b.arrays.append(copy)
    thread: ir.Value = ir.Const(0, Scalar.I64)
    for axis, size in enumerate(tiling.tile):
        thread = b.index_op("add", b.index_op("mul", thread, size), b.geometry("thread_idx", len(shape) - 1 - axis))
    cells, threads = math.prod(shape), math.prod(tiling.tile)
    for first in range(0, cells, threads):
        cell = b.index_op("add", thread, first)
        wanted = ir.TRUE if first + threads <= cells else b.test("lt", cell, ir.Const(cells, Scalar.I64))
        with b.into([]) as code:
            local = _unravel(b, cell, shape)
            corners = [b.index_op("sub", origin, halo) for origin, halo in zip(origins, tiling.halo, strict=True)]
            source = tuple(b.index_op("add", corner, index) for corner, index in zip(corners, local, strict=True))
            value = arrays.load(frame, View((array,), prefix=source), checked=False)
            arrays.store(frame, View((copy,), prefix=local), value, checked=False)
        b.emit_if(wanted, code, [])
    return copy


def _unravel(b: Builder, number: ir.Value, shape: Sequence[int]) -> tuple[ir.Value, ...]:
    indices = []
    for size in reversed(shape[1:]):
        indices.append(b.index_op("mod", number, size))
        number = b.index_op("floordiv", number, size)
    return (number, *reversed(indices))


def _offset_errors(kernel: ir.Function) -> list[Diagnostic]:
    """The offsets that loops or arithmetic carry beyond the halo. One that only a launch can bound stays a check."""
    checks = [node for node in ir.find(kernel.body, ir.Check) if OFFSET_FAULT in node.site.message]
    if not checks:
        return []
    ranges = in_any_launch(kernel, peel=True)
    errors = []
    for check in checks:
        _, halo, shifted = check.details
        assert isinstance(halo, ir.Const)
        if check.result not in ranges.unproved:
            continue
        ends = ranges.values.get(shifted, ()) if isinstance(shifted, ir.Var) else (int(shifted.value),)
        beyond = [end - halo.value for end in ends if halo.value < abs(end - halo.value) < _PLAINLY_BOUNDED]
        if beyond:
            worst = max(beyond, key=abs)
            message = check.site.message.replace("is {0}", "may be {0}").format(worst, halo.value)
            fix = f"raise halo= to {abs(worst)}, or keep the offset within it"
            errors.append(Diagnostic("oxide-type", message, check.span, fix))
    return list(dict.fromkeys(errors))
