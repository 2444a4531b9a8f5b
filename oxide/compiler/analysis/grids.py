"""The grid that a kernel declares, which its preamble holds as one `Require` on `grid_dim` for each axis."""

from __future__ import annotations

from dataclasses import replace

from oxide.compiler.ir import nodes as ir


def declared_grid(kernel: ir.Function) -> tuple[ir.Value, ...]:
    """The number of blocks along x, y and z, or nothing if any grid is admitted."""
    return tuple(test.operands[1] for test in _tests(kernel))


def constant_grid(kernel: ir.Function) -> tuple[int | None, ...]:
    """As `declared_grid`, with `None` for a number that only a launch tells."""
    return tuple(int(size.value) if isinstance(size, ir.Const) else None for size in declared_grid(kernel))


def without_grid(kernel: ir.Function) -> ir.Function:
    """The kernel with a preamble that the host can evaluate: it computes the grid, and requires nothing of it."""
    if not (tests := _tests(kernel)):
        return kernel
    own = {value for test in tests for value in (test.result, test.operands[0])}
    kept = (node for node in kernel.preamble if own.isdisjoint((*ir.results(node), *ir.operands(node))))
    return replace(kernel, preamble=tuple(kept))


def _tests(kernel: ir.Function) -> list[ir.Let]:
    lets = [node for node in kernel.preamble if isinstance(node, ir.Let)]
    registers = {node.result for node in lets if node.op == "grid_dim"}
    return [node for node in lets if node.op == "eq" and node.operands[0] in registers]
