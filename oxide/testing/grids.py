"""The strategy for a kernel's launch geometry."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from hypothesis import strategies as st

from oxide.compiler.types import ArrayType, Dim3
from oxide.errors import ArgumentError
from oxide.runtime.callers import refusals_as
from oxide.runtime.geometry import Dims, LaunchConfig, dim3, sizes_of, whole_clusters
from oxide.runtime.kernels import Kernel
from oxide.target import MAX_BLOCK, MAX_GRID, MAX_THREADS
from oxide.testing.cases import Case, drawn_by, values_of
from oxide.testing.instances import Instance, Instances, kernel_of
from oxide.testing.requirements import Values

_THREADS = {
    1: (32, 1, 2, 3, 7, 31, 33, 48, 64, 96, 100, 128, 160, 256, 512, 1000, 1024),
    2: (8, 1, 2, 3, 5, 16, 32, 33, 64),
    3: (4, 1, 2, 3, 8, 32),
}
"""Along one axis, by the number of axes. Shrinking leads to the first."""
_STRIDING_GRIDS = st.sampled_from([1, 2, 3, 0])
"""0 stands for a grid that covers everything in one step."""
_SPARE_BLOCKS = st.sampled_from([0, 0, 0, 1, 2])
_MOST_COOPERATING = 4
_MOST_SHARED_BYTES = 32 * 1024

Blocks = Callable[[Dim3], Sequence[int]]
"""From a block's shape to the blocks that are needed along each axis."""


def launch_configs(kernel: Kernel[...], shape: Dims, **values: Any) -> st.SearchStrategy[LaunchConfig]:
    """A strategy for the launches with which a kernel should cover `shape`, which is as for `forall`.

    They have its declared block or else any that it admits, spare blocks if it tests its index, and any number of
    blocks if it strides over the grid. Keywords give plain values for `Const`s, functions and TypeVars, if need be.
    A declared grid takes the place of `shape`, and keywords then give the arguments that it is computed from.
    """
    with refusals_as(ArgumentError):
        every, sizes = Instances(kernel_of(kernel)), sizes_of(shape, "the shape", 0)
        instances = every.fitting(values, frozenset(), {name: values[name] for name in every.variables.keys() & values})
    # A launch must suit whichever specialisation the test goes on to use.
    instance = max(instances, key=lambda each: each.survey.warp)
    known: Values = {}
    for position in sorted({source.parameter for source in instance.requirements.grid_sources}):
        if (name := kernel_of(kernel)._parameters()[position].name) not in values:
            raise ArgumentError(f"the declared grid depends on `{name}`\nfix: give it by keyword")
        with refusals_as(ArgumentError):
            known |= values_of(instance, position, name, values[name])
    return drawn_by(lambda draw: covering(draw, instance, sizes, known))


def covering(draw: st.DrawFn, instance: Instance, shape: Sequence[int], values: Values) -> LaunchConfig:
    """A launch with a thread for each element of a shape. A witness of lower rank owns the trailing axes."""
    survey = instance.survey
    rank = max(survey.block_axes | survey.grid_axes, default=0) + 1
    owns_rows = any(reach.per_thread or survey.block for reach in survey.reaches)
    extent = dim3([math.prod(shape)] if rank == 1 and not owns_rows else shape[:rank][::-1])
    return _draw(draw, instance, values, lambda block: [-(-n // t) for n, t in zip(extent, block, strict=True)], extent)


def suiting(draw: st.DrawFn, case: Case) -> LaunchConfig:
    """A launch whose blocks reach the end of every array that the kernel indexes by them."""
    instance, survey = case.instance, case.instance.survey
    arrays = [value for value, kind in zip(case.arguments, instance.types, strict=True) if isinstance(kind, ArrayType)]
    # Where the code says nothing, there is a thread for each element, or for each place along the longest axis.
    most = max((a.size if len(survey.grid_axes) == 1 else max(a.shape) for a in arrays), default=1)
    outputs = [reach for reach in survey.reaches if reach.length.parameter in instance.program.written]
    reaches = outputs if outputs and not survey.guarded else survey.reaches
    lengths = {
        source: n - (source in instance.sizes.ends) for source, n in case.values.items() if source.kind == "shape"
    }

    def blocks(block: Dim3) -> list[int]:
        needed = [
            [
                math.ceil(lengths[reach.length] / (reach.elements * (threads if reach.per_thread else 1)))
                for reach in reaches
                if reach.axis == axis
            ]
            for axis, threads in enumerate(block)
        ]
        return [max(counts, default=-(-most // threads)) for counts, threads in zip(needed, block, strict=True)]

    own = {axis: case.values[source] for source, axis in survey.thread_lengths.items()}
    return _draw(draw, instance, case.values, blocks, blocks((1, 1, 1)), own, max(lengths.values(), default=0))


def _draw(
    draw: st.DrawFn,
    instance: Instance,
    values: Values,
    blocks: Blocks,
    extent: Sequence[int],
    own: dict[int, int] | None = None,
    longest: int = 0,
) -> LaunchConfig:
    """`own` has the lengths that one block must span, and `longest` what dynamic shared memory may have to hold."""
    survey = instance.survey
    spans = {axis: extent[axis] for axis in survey.block_axes - survey.grid_axes if own is None} | (own or {})
    declared = instance.requirements.grid(values)
    block = survey.block or _draw_block(draw, instance, extent, spans, declared or MAX_GRID)
    grid = [1, 1, 1]
    for axis in sorted(() if declared else survey.grid_axes):
        grid[axis] = blocks(block)[axis]
        if axis in survey.strided:
            grid[axis] = draw(_STRIDING_GRIDS) or max(grid[axis], 1)
            grid[axis] = min(grid[axis], _MOST_COOPERATING) if instance.program.cooperative else grid[axis]
        elif survey.guarded and not instance.program.cooperative and _one_rate(instance, axis):
            grid[axis] += draw(_SPARE_BLOCKS)
    if 0 in spans.values():
        grid[0] = 0
    dynamic = sum(array.element.size for array in instance.program.kernel.arrays if array.dynamic)
    shared_bytes = min(dynamic * max(math.prod(block), longest), _MOST_SHARED_BYTES)
    return LaunchConfig(declared or whole_clusters(grid, instance.program.kernel.cluster), block, None, shared_bytes)


def _one_rate(instance: Instance, axis: int) -> bool:
    """False if, say, one array has an element for each thread and another one for each block."""
    return len({reach[2:] for reach in instance.survey.reaches if reach.axis == axis}) <= 1


def _draw_block(
    draw: st.DrawFn, instance: Instance, extent: Sequence[int], spans: dict[int, int], grid: Sequence[int]
) -> Dim3:
    survey = instance.survey
    fixed = {axis: max(-(-n // survey.warp) * survey.warp, 1) for axis, n in spans.items()} | survey.block_hint
    usual = _blocks(frozenset(survey.block_axes), survey.warp, tuple(fixed.items()))
    fit = [b for b in usual if all(n <= t * most for n, t, most in zip(extent, b, grid, strict=True))]
    if instance.program.cooperative and not survey.strided:
        fit = [b for b in fit if math.prod(extent) <= math.prod(b) * _MOST_COOPERATING] or [max(usual, key=math.prod)]
    if instance.requirements.has_remainder and not survey.guarded:
        # Such a kernel asks for whole blocks instead of testing its index.
        fit = [block for block in fit if not any(n % t for n, t in zip(extent, block, strict=True))] or fit
    return (fit or usual)[draw(st.integers(0, len(fit or usual) - 1))]


@functools.lru_cache(maxsize=256)
def _blocks(axes: frozenset[int], warp: int, fixed: tuple[tuple[int, int], ...]) -> list[Dim3]:
    """Blocks that are 1 along each axis whose index is not read, since threads there would repeat the work."""
    free = [_THREADS[len(axes)] if axis in axes else (warp if not axes and not axis else 1,) for axis in range(3)]
    chosen = [(dict(fixed)[axis],) if axis in dict(fixed) else free[axis] for axis in range(3)]
    for options in (chosen, free):
        every = map(dim3, itertools.product(*options))
        legal = [b for b in every if math.prod(b) <= MAX_THREADS and b[2] <= MAX_BLOCK[2]]
        if whole := [block for block in legal if not math.prod(block) % warp]:
            return whole
    return [(warp, 1, 1)]
