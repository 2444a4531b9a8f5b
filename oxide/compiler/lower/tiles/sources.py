"""How one launch's arrays can be copied to shared memory."""

from __future__ import annotations

from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.layouts import CHUNK
from oxide.compiler.ir.tiles import BulkStore, PipelineStep, TileSlot
from oxide.compiler.launch import LaunchFacts, Layout
from oxide.compiler.operations.tiles import MIN_ARCH
from oxide.tuples import NamedTuple

FARTHEST_BOX = 2**31 - 512
"""A box's coordinates are i32, and may lie a box beyond the end."""
FARTHEST_STORE = 2**31 - 2**20
"""A store's coordinates may lie a whole tile beyond this, and none may be negative."""
_LONGEST_STRIDE = 2**40
_MOST_DIMENSIONS = 5
"""Of a tensor map."""


class ArrayOrder(NamedTuple):
    """What matters of an array's layout. The default is that of a dense, aligned array."""

    by_columns: bool = False
    """Its columns lie closer together in memory than its rows, so its tiles are kept transposed."""
    chunked: bool = True
    """Each line starts at a multiple of `CHUNK`, and its elements are neighbours."""
    mappable: bool = True
    """A tensor map can describe it."""
    repeating: tuple[int, ...] = ()
    """The leading axes along which all the planes are the same memory, which a tensor map cannot say."""
    storable: bool = False
    """It is written, and TMA can do that: its rows are its lines, and they end on whole chunks."""


class ArrayPlanes(NamedTuple):
    """An array as a stack of matrices. The fields are those of a `TileSlot`."""

    array: ir.Array
    axes: tuple[int, ...]
    steps: tuple[int, int]

    @staticmethod
    def of(slot: TileSlot) -> ArrayPlanes:
        assert slot.array is not None
        return ArrayPlanes(slot.array, slot.axes, slot.steps)

    def order(self, layout: Layout) -> ArrayOrder:
        shape, strides = ([sizes[axis] for axis in self.axes] for sizes in (layout.shape, layout.strides))
        order = _order(Layout(tuple(shape), tuple(strides), layout.alignment), self.array.element.size)
        if self.array.access != "read":
            order = order._replace(repeating=tuple(axis for axis in order.repeating if shape[axis] > 1))
        return self.allowing(order, shape[-1] * self.array.element.size % CHUNK == 0 and max(shape) <= FARTHEST_STORE)

    def allowing(self, order: ArrayOrder, suits_stores: bool = True) -> ArrayOrder:
        """What is left of an order, given the steps."""
        chunked = order.chunked and self.steps[not order.by_columns] == 1
        dimensions = len(self.axes) - len(order.repeating)
        mappable = order.mappable and self.steps == (1, 1) and dimensions <= _MOST_DIMENSIONS
        if self.array.access != "read":
            # Nothing else matters of it, and must not make another variant.
            return ArrayOrder(storable=mappable and suits_stores and not (order.by_columns or order.repeating))
        return order._replace(chunked=chunked, mappable=mappable)


class TileTarget(NamedTuple):
    """All that the lowering of a kernel's tiles depends on."""

    arch: int
    orders: tuple[tuple[ArrayPlanes, ArrayOrder], ...]


class WindowSources:
    """The arrays that a kernel's windows slide over."""

    def __init__(self, kernel: ir.Function) -> None:
        statements = list(ir.walk(kernel.body))
        steps = [node for node in statements if isinstance(node, PipelineStep)]
        slots = [slot for step in steps for slot in step.pipeline.slots if slot.array]
        slots += (node.slot for node in statements if isinstance(node, BulkStore))
        self._planes = {planes: planes.array.parameter or 0 for planes in map(ArrayPlanes.of, slots)}
        indexed = {place.array for node in statements for place in ir.places(node)}
        self._only_windows = [parameter for planes, parameter in self._planes.items() if planes.array not in indexed]

    def typical(self, arch: int) -> TileTarget:
        def dense(planes: ArrayPlanes) -> ArrayOrder:
            last = len(planes.axes) - 1
            return planes.allowing(
                ArrayOrder(planes.axes[-2] == last, last in planes.axes[-2:], last in planes.axes[-2:])
            )

        return TileTarget(arch, tuple((planes, dense(planes)) for planes in self._planes))

    def cautious(self) -> TileTarget:
        """For any launch, on any GPU that has tiles."""
        return TileTarget(
            MIN_ARCH, tuple((planes, ArrayOrder(chunked=False, mappable=False)) for planes in self._planes)
        )

    def target(self, launch: LaunchFacts) -> TileTarget:
        return TileTarget(launch.arch, tuple((one, one.order(launch.layouts[at])) for one, at in self._planes.items()))

    def hidden(self, launch: LaunchFacts) -> LaunchFacts:
        """The launch for the planner, which would let one transposed window slow the accesses to every other array."""
        layouts = dict(launch.layouts)
        for at in self._only_windows:
            shape = layouts[at].shape
            layouts[at] = Layout(shape, (0,) * (len(shape) - 1) + (1,), CHUNK)
        return launch._replace(layouts=layouts)


def _order(layout: Layout, size: int) -> ArrayOrder:
    shape, strides = layout.shape[-2:], layout.strides[-2:]
    by_columns = strides[1] != 1 and shape[0] > 1 and (strides[0] == 1 or abs(strides[0]) < abs(strides[1]))
    (lines, length), (line_stride, step) = (shape[::-1], strides[::-1]) if by_columns else (shape, strides)
    outer = [stride * (count > 1) for count, stride in zip(layout.shape[:-2], layout.strides, strict=False)]
    repeating = tuple(axis for axis, stride in enumerate(outer) if not stride)
    used = (*outer, line_stride * (lines > 1))
    chunked = step == 1 and layout.alignment % CHUNK == 0 and all(stride * size % CHUNK == 0 for stride in used)
    mappable = (
        chunked
        and all(0 < extent <= FARTHEST_BOX for extent in layout.shape)
        and line_stride >= length
        and all(0 <= stride * size < _LONGEST_STRIDE and stride * size % CHUNK == 0 for stride in (*outer, line_stride))
    )
    return ArrayOrder(by_columns, chunked, mappable, repeating)
