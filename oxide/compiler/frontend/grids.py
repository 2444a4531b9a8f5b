"""`grid=` as requirements on `grid_dim`.

**Why the code and the proof may assume it.** `Admission` evaluates the same operations for every launch, and refuses
one whose grid differs. So `grid_dim` is the declared value whenever the kernel runs, and a constant one is folded.
"""

from __future__ import annotations

from dataclasses import replace

from oxide.compiler.frontend import objects
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.definitions import Definition, Unresolved
from oxide.compiler.frontend.host_code import for_host
from oxide.compiler.frontend.live import LiveDefinition
from oxide.compiler.frontend.values import Number, Tuple, Value, describe
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.rewrite import rewritten
from oxide.compiler.types import Scalar
from oxide.errors import CompileError


class GridBuilder(Builder):
    """Folds `grid_dim` along the axes where it is declared as a constant."""

    grid: tuple[ir.Value, ...] = ()

    def geometry(self, register: ir.Op, axis: int) -> ir.Value:
        if register == "grid_dim" and self.grid and isinstance(size := self.grid[axis], ir.Const) and size.value > 0:
            return size
        return super().geometry(register, axis)


def formula_of(b: Builder, option: object) -> Definition:
    """The function that `grid=` was given. mypy gives its definition."""
    if isinstance(option, Definition):
        return option
    try:
        return LiveDefinition(option)  # type: ignore[arg-type]
    except Unresolved as error:
        raise b.error("oxide-unsupported", str(error), error.fix) from None


def constant(b: Builder, sizes: tuple[object, ...]) -> Value:
    """To mypy, a size may be a constant whose value is unknown."""
    return Tuple(tuple(objects.from_python(b, size, f"grid.dim.{'xyz'[axis]}") for axis, size in enumerate(sizes)))


def on_the_host(b: Builder, code: ir.Body) -> ir.Body:
    """The code that computes a grid, as `for_host` gives that of `requires`."""

    def explained(node: ir.Statement) -> list[ir.Statement]:
        if isinstance(node, ir.Require):
            return [replace(node, claim=f"that `{node.span.snippet()}` in its `grid` can be computed")]
        return [node]

    try:
        return rewritten(for_host(b, code), explained)
    except CompileError as error:
        message = "`grid` is computed on the host, so it can use only shapes, scalars and plain arithmetic"
        raise CompileError(error.diagnostic._replace(message=message, fix="pass what it needs as a number")) from None


def require(b: GridBuilder, grid: Value) -> None:
    """Admit only the launches that have this grid."""
    given = grid.items if isinstance(grid, Tuple) else (grid,)
    sizes = [size for size in given if isinstance(size, Number) and size.type.is_integer]
    if not 1 <= len(sizes) == len(given) <= 3:
        is_float = any(isinstance(size, Number) and size.type.is_float for size in given)
        fix = "to round a quotient up, write (n + block - 1) // block" if is_float else "give the blocks along x, y, z"
        raise b.error("oxide-type", f"`grid` must give one to three integers, not {describe(grid)}", fix)
    if any(size.known is not None and not 0 <= size.known <= Scalar.I32.high for size in sizes):
        message = f"`grid` gives {', '.join(str(size.known) for size in sizes if size.known)} blocks along an axis"
        raise b.error("oxide-type", message, f"give sizes from 0 to {Scalar.I32.high}")
    b.grid = (*(b.cast(size.value, Scalar.I64) for size in sizes), ir.ONE, ir.ONE)[:3]
    for axis, size in enumerate(b.grid):
        same = b.variable(Scalar.BOOL)
        b.emit(ir.Let(same, "eq", (b.index_op("grid_dim", axis), size), b.span))
        b.emit(ir.Require(same, (), b.span))
