"""A `wgmma` runs on while its threads do, and is waited for where its result is first used.

Products finish in the order in which they were issued, so a wait leaves the later ones in flight. None stays in flight
past a step that gives up a stage, or into code that the assembler cannot follow, with one exception: a loop that only
adds products to its accumulators keeps the last iteration's in flight while it issues the next.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

from oxide.compiler.analysis.dependence import jumps_out
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir import tiles
from oxide.compiler.lower.tiles.products import TileProduct
from oxide.compiler.lower.tiles.registers import TileRegisters
from oxide.compiler.operations.matrices import PENDING, wgmma_wait
from oxide.tuples import NamedTuple


class Flights:
    """The products that are in flight in one straight run of code, the oldest first."""

    def __init__(self, registers: TileRegisters) -> None:
        self._registers, self._b = registers, registers.b
        self._flying: list[tuple[ir.Var | None, TileProduct]] = []

    def start(self, result: ir.Var, product: TileProduct) -> None:
        self._flying.append((result, product))

    def take_over(self, tile: ir.Value) -> ir.Array | None:
        """The accumulator of a tile that is in flight, for a product that is its only user and adds to it in place."""
        for at, (result, product) in enumerate(self._flying):
            if result is tile:
                self._flying[at] = None, product
                return product.accumulator
        return None

    def before(self, node: ir.Statement) -> None:
        """Wait for whatever a statement needs, or may not overlap."""
        if self._flying:
            inside = list(ir.walk((node,)))
            if jumps_out((node,)) or any(_stops_products(inner, inner is not node) for inner in inside):
                self.land()
            else:
                self.land({operand for inner in inside for operand in ir.operands(inner)})

    def land(self, needed: Collection[ir.Value] | None = None) -> None:
        """Wait for some tiles, or for all."""
        due = [at for at, (result, _) in enumerate(self._flying, 1) if needed is None or result in needed]
        if not due:
            return
        count = max(due[-1], len(self._flying) - PENDING[-1])
        done, self._flying = self._flying[:count], self._flying[count:]
        self._b.call(wgmma_wait(len(self._flying)))
        busy = {array for _, product in self._flying for array in product.lent}
        for result, product in done:
            for array in product.lent:
                product.pin(array) if array not in busy else None
            if result is not None:
                self._registers.registers[result] = product.result()


def _stops_products(node: ir.Statement, nested: bool) -> bool:
    """A check may call a function, across which the assembler serialises every `wgmma` of the kernel."""
    if isinstance(node, tiles.PipelineStep):
        return nested or node.op not in ("wait", "fill")
    if isinstance(node, ir.TileStatement):
        return not node.is_pure and (nested or not isinstance(node, tiles.Mma | tiles.LoadTile))
    return isinstance(node, ir.Check) or (isinstance(node, ir.Call) and (node.op.effect != "pure" or node.op.foreign))


class Accumulation(NamedTuple):
    """A pipeline's loop that leaves its products in flight."""

    release: tiles.PipelineStep
    """It is put off until this iteration's products are issued, and the last one's are done."""
    sums: dict[tiles.Mma, ir.Var]
    """The loop's variable to which each product adds."""


def uses(statements: Iterable[ir.Statement]) -> Counter[ir.Value]:
    return Counter(operand for node in statements for operand in ir.operands(node))


def accumulation(loop: ir.Loop, wgmmas: Collection[ir.Statement]) -> Accumulation | None:
    *body, back = loop.body
    products = [node for node in body if isinstance(node, tiles.Mma)]
    releases = [node for node in body if isinstance(node, tiles.PipelineStep) and node.op == "release"]
    if not (isinstance(back, ir.Jump) and back.label is loop.label and len(releases) == 1 and loop.counter):
        return None
    # A factor in registers would be overwritten by the next iteration's.
    if not 0 < len(products) <= PENDING[-1] or not all(node in wgmmas and node.a for node in products):
        return None
    clips = [node for node in body if isinstance(node, tiles.ClipTile)]
    others = [node for node in body if node not in (*releases, *clips)]
    if releases[0].pipeline.stages < 2 or jumps_out(tuple(body)):
        return None
    if any(_stops_products(inner, inner is not node) for node in others for inner in ir.walk((node,))):
        return None
    count, sums = uses(ir.walk(loop.body)), {}
    latest: dict[ir.Value, ir.Var] = {parameter: parameter for parameter in loop.label.parameters}
    for node in products:
        if count[node.operands[0]] != 1 or node.operands[0] not in latest:
            return None
        sums[node] = latest[node.results[0]] = latest.pop(node.operands[0])
    given = dict(zip(loop.label.parameters, back.values, strict=True))
    ends = ((value, variable) for value, variable in latest.items() if variable in sums.values())
    return Accumulation(releases[0], sums) if all(given[v] is x and count[x] == 1 for x, v in ends) else None
