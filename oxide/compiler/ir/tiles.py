"""The statements that work on whole tiles. They mean the same on every GPU, so one proof serves them all.

A tile in registers is a `Var` with a layout, or a constant that each of its elements equals. All the threads that hold
it run each of these statements together. `lower/tiles.py` replaces them for one launch.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.layouts import SWIZZLE_PERIOD, RegisterLayout, Role
from oxide.compiler.ir.nodes import _node
from oxide.compiler.types import Scalar
from oxide.tuples import NamedTuple

StepOp: TypeAlias = Literal["open", "fill", "wait", "release", "close"]


class TileSlot(NamedTuple):
    """The place of one tile in each stage of a pipeline."""

    element: Scalar
    rows: int
    columns: int
    array: ir.Array | None = None
    """What its windows lie in. With none, the tile comes from registers."""
    axes: tuple[int, ...] = ()
    """The array's axes in the order of an `Origin`: those of the plane, that of the rows and that of the columns."""
    steps: tuple[int, int] = (1, 1)
    """How many of the array's rows, and columns, lie between the window's."""

    @property
    def nbytes(self) -> int:
        return self.rows * self.columns * self.element.size


@_node
class Pipeline:
    """Stages of shared memory, which iterations use in rotation. A tile on its way from registers has one stage."""

    slots: tuple[TileSlot, ...]
    stages: int
    consumers: Role
    """The warps that read the stages. Which ones fill them depends on the GPU."""
    outer: Pipeline | None
    """The pipeline whose loop this one is in. Those that are not nested share their memory."""
    producer: bool | None = None
    """Whether its author wants a producer warp."""

    @property
    def start(self) -> int:
        """In bytes, from the first pipeline's."""
        return self.outer.end if self.outer else 0

    @property
    def end(self) -> int:
        return self.start + self.stages * self.offset()

    def offset(self, slot: int | None = None) -> int:
        """The bytes of a stage that come before a slot, or all of them."""
        return sum(earlier.nbytes + -earlier.nbytes % SWIZZLE_PERIOD for earlier in self.slots[:slot])


class StagedTile(NamedTuple):
    """A tile in the stage that its pipeline's consumers hold now."""

    pipeline: Pipeline
    slot: int
    transposed: bool = False

    @property
    def element(self) -> Scalar:
        return self.pipeline.slots[self.slot].element

    @property
    def shape(self) -> tuple[int, int]:
        _, rows, columns, *_ = self.pipeline.slots[self.slot]
        return (columns, rows) if self.transposed else (rows, columns)


class Origin(NamedTuple):
    """Where a window lies in one iteration. As operands, it is `has_plane` and then an index for each axis."""

    has_plane: ir.Value
    """False after a failed bounds check, when the window holds only zeros."""
    plane: tuple[ir.Value, ...]
    """The indices of the array's other axes."""
    top: ir.Value
    left: ir.Value


class Pack(ir.TileStatement):
    """The result is the tile whose registers, in this thread, are the operands."""

    is_pure = True


class Unpack(ir.TileStatement):
    """The results are this thread's registers of the operand."""

    is_pure = True


class ConvertLayout(ir.TileStatement):
    """The result is the operand, in another layout."""

    is_pure = True


@_node
class Exchange(ir.TileStatement):
    """The result is the operand in any other layout, by way of the kernel's scratch memory. It orders nothing else."""

    shape: tuple[int, int]
    """Of the tile, without either layout's padding."""
    uses_scratch = True


@_node
class PipelineStep(ir.TileStatement):
    """The operands are an iteration, the number of iterations and, for a `fill`, the origin of each window.

    - `open` makes the stages ready for their first copies.
    - `fill` starts the copies for an iteration, if the loop has it, once its stage is released. It may be put off until
      the pipeline's next step.
    - `wait` waits for an iteration's copies. The consumers then hold its stage.
    - `release` says that they are done with an iteration's stage. Iteration -1 has none.
    - `close` waits for every copy and every consumer. Its iteration is the first that was not waited for.

    Iteration `i + stages - 1` is filled after `i - 1` is released, and before `i` is.
    """

    op: StepOp
    pipeline: Pipeline

    @property
    def origins(self) -> list[Origin]:
        found, rest = [], self.operands[2:]
        for slot in self.pipeline.slots if rest else ():
            assert slot.array is not None
            size = 1 + len(slot.array.shape)
            (has_plane, *plane, top, left), rest = rest[:size], rest[size:]
            found.append(Origin(has_plane, tuple(plane), top, left))
        return found


@_node
class ClipTile(ir.TileStatement):
    """Zero what a window's copy took from beyond the edges of its view.

    The operands are the first row to keep and the one after the last, and then the same of the columns.
    """

    tile: StagedTile


@_node
class BulkStore(ir.TileStatement):
    """The statements from one that has operands to the next that has none store a tile, which TMA may do instead.

    The operands are an `Origin`, and then the thread's elements. Its `has_plane` is false where TMA would reach other
    elements than those statements do.
    """

    slot: TileSlot
    layout: RegisterLayout

    @property
    def origin(self) -> Origin:
        has_plane, *plane, top, left = self.operands[: 1 + len(self.slot.axes)]
        return Origin(has_plane, tuple(plane), top, left)


@_node
class StoreTile(ir.TileStatement):
    """Put the operand in a pipeline of one slot and one stage, which its consumers then hold."""

    tile: StagedTile


@_node
class LoadTile(ir.TileStatement):
    """The result is a shared tile's copy in registers."""

    tile: StagedTile


@_node
class Mma(ir.TileStatement):
    """The result is `a @ b` plus the first operand. If `a` is not in shared memory, it is the second operand.

    Nothing can see the result before a later statement takes it, so the product need only have finished by then, and
    before its factors' stages are released.
    """

    a: StagedTile | None
    b: StagedTile
    truncates: bool = False
    """Factors of f32 lose their last 13 bits, where they would be rounded."""


def staged(node: ir.Statement) -> list[StagedTile]:
    """The shared tiles that a statement reads."""
    if isinstance(node, Mma):
        return [node.a, node.b] if node.a else [node.b]
    return [node.tile] if isinstance(node, LoadTile | ClipTile) else []


def written(node: ir.Statement) -> list[StagedTile]:
    """The shared tiles that a statement fills from registers."""
    return [node.tile] if isinstance(node, StoreTile) else []


def stage_memory(kernel: ir.Function) -> tuple[int, int]:
    """Where in dynamic shared memory a kernel's stages start, and their bytes."""
    users = (node for node in ir.walk(kernel.body) if isinstance(node, PipelineStep | StoreTile))
    size = max(((node.tile if isinstance(node, StoreTile) else node).pipeline.end for node in users), default=0)
    return kernel.reserved_shared + -kernel.reserved_shared % (SWIZZLE_PERIOD if size else 1), size
