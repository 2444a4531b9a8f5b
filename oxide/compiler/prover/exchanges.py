"""What shuffles, votes, reductions and scans give the threads of a replay. Each group is a run of `size` threads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover import lanes
from oxide.compiler.prover.lanes import Lanes, Vector

Row: TypeAlias = Sequence[Lanes]
"""The scalars of a value, each with an item for every thread."""
_JOINS: dict[str, np.ufunc] = {
    "add": np.add, "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "count": np.add, "all": np.bitwise_and, "any": np.bitwise_or,
}  # fmt: skip


def collective(node: ir.Collective, result: ir.Var, operands: Row, size: int) -> Lanes:
    if not operands:
        return lanes.unknown(result.type)
    value, everyone = operands[0], np.arange(len(operands[0].low))
    lane = everyone % size
    if node.op.startswith("shuffle"):
        given = operands[1].low.astype(np.int64) & 31
        sources = {"shuffle": given % size, "shuffle_up": lane - given, "shuffle_down": lane + given}
        source = sources.get(node.op, lane ^ given)
        moved = value.map(lambda x: x[everyone - lane + np.where((source >= 0) & (source < size), source, lane)])
        return moved._replace(unknown=moved.unknown | operands[1].unknown)
    groups, spoiled = value.low.reshape(-1, size), value.inexact.reshape(-1, size).any(1).repeat(size)
    found: Vector
    if node.op == "ballot":
        found = (groups @ (1 << np.arange(size))).repeat(size)
    elif node.op.startswith("match"):
        groups = groups.view(f"u{groups.itemsize}")
        found = ((groups[:, :, None] == groups[:, None, :]) @ (1 << np.arange(size))).ravel()
        found = found * (found == (1 << size) - 1) if node.op == "match_all" else found
    else:
        found = _JOINS[node.op.rpartition("_")[2]].reduce(groups.astype(result.type.dtype), 1).repeat(size)
    return lanes.exact(found.astype(result.type.dtype), spoiled)


def combined(node: ir.Reduce | ir.Scan, terms: Row, initial: Row, size: int, join: Callable[[Row, Row], Row]) -> Row:
    """`join` is the operator. The order in which it is applied must not show, as it may if the operator rounds."""
    everyone = np.arange(len(terms[0].low))
    lane = everyone % size

    def moved(row: Row, sources: Vector) -> Row:
        return [x.map(lambda values: values[sources]) for x in row]

    def past(distance: int, then: Row, otherwise: Row) -> Row:
        return list(map(functools.partial(lanes.choose, lane >= distance), then, otherwise))

    row = terms
    if _rounds(node):
        row = [_summable(node, x, result, size) for x, result in zip(row, node.results, strict=True)]
    for distance in (1 << k for k in range((size - 1).bit_length())):
        row = past(distance, join(moved(row, everyone - distance), row), row)
    if isinstance(node, ir.Reduce):
        return moved(row, everyone - lane + size - 1)
    if not node.exclusive:
        return row
    row = moved(row, everyone - 1)
    if initial:
        return past(1, join(initial, row), initial)
    return past(1, row, [lanes.constant(result.type, 0) for result in node.results])


def _rounds(node: ir.Reduce | ir.Scan) -> bool:
    if isinstance(node.operator, str):
        return any(result.type.is_float for result in node.results)
    lets = ir.find(node.operator.body, ir.Let)
    return any(let.result.type.is_float and let.op in ("add", "sub", "mul", "div", "fma") for let in lets)


def _summable(node: ir.Reduce | ir.Scan, term: Lanes, result: ir.Var, size: int) -> Lanes:
    """A term, with room for the roundings of any order unless every partial sum of its group is exact."""
    if not result.type.is_float:
        return term
    if node.operator != "add":
        return term._replace(unknown=np.ones_like(term.unknown))
    sixteenths = np.abs(term.low.astype(np.float64)).reshape(-1, size) * 16
    whole = (sixteenths % 1 == 0) & (term.low == term.high).reshape(-1, size)
    fits = whole.all(1) & (sixteenths.sum(1) < 2**result.type.format.digits)
    return term if fits.all() else term.widened(~fits.repeat(size) * 2 * size * np.spacing(np.abs(term.low)))
