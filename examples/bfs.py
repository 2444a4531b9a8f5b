"""Breadth-first search of a graph in CSR form, a level for each launch.

A warp takes a vertex of the frontier, and its lanes take the edges. One atomic reserves room in the next frontier for
all that they find, and a ballot tells each lane its place in that room.
"""

import numpy as np
from numpy.typing import NDArray

import oxide as ox
from oxide import DeviceBuffer, MutSlice, Slice, atomic, bits, i32, thread, warp

UNSEEN = -1


@ox.kernel(block=128, grid=lambda frontier: (len(frontier) + 3) // 4)
def expand(
    starts: Slice[i32],
    targets: Slice[i32],
    frontier: Slice[i32],
    level: i32,
    levels: MutSlice[i32],
    count: MutSlice[i32],
    following: MutSlice[i32],
) -> None:
    job, lane = thread.index_1d() // 32, warp.lane_id()
    if job >= len(frontier):
        return
    edges = targets[starts[frontier[job]] : starts[frontier[job] + 1]]
    for chunk in range(0, len(edges), 32):
        target, is_new = i32(0), False
        if chunk + lane < len(edges):
            target = edges[chunk + lane]
            # Of all the threads that reach a vertex, exactly one wins it.
            is_new = atomic.compare_exchange(levels, target, UNSEEN, level) == UNSEEN
        winners, first = warp.ballot(is_new), i32(0)
        if lane == 0 and winners != 0:
            first = atomic.add(count, 0, bits.popc(winners))
        first = warp.shuffle(first, 0)
        if is_new:
            following[first + bits.popc(winners & ((1 << lane) - 1))] = target


def search(starts: DeviceBuffer[i32], targets: DeviceBuffer[i32], source: int) -> NDArray[np.int32]:
    """Each vertex's distance from the source, or `UNSEEN`."""
    vertices = len(starts) - 1
    with (
        DeviceBuffer.empty(vertices, i32) as levels,
        DeviceBuffer.empty((2, vertices), i32) as queues,
        DeviceBuffer.empty(1, i32) as count,
    ):
        levels.fill(UNSEEN)
        levels[source : source + 1].fill(0)
        queues[0, :1].fill(source)
        level, size = 0, 1
        while size:
            count.fill(0)
            expand(starts, targets, queues[level % 2, :size], level + 1, levels, count, queues[1 - level % 2])
            level, size = level + 1, int(count)
        return levels.to_host()


def main() -> None:
    rng, vertices = np.random.default_rng(0), 20_000
    degrees = np.minimum(rng.zipf(2.0, vertices), 500)
    degrees[0] = 40
    starts, targets = np.append(0, np.cumsum(degrees)), rng.integers(0, vertices, degrees.sum())
    with DeviceBuffer.from_host(starts, i32) as on_device, DeviceBuffer.from_host(targets, i32) as edges:
        levels = search(on_device, edges, 0)

    sources, expected = np.repeat(np.arange(vertices), degrees), np.full(vertices, UNSEEN)
    level, reached = 0, np.array([0])
    while len(reached):
        expected[reached] = level
        level, reached = level + 1, targets[(expected[sources] == level) & (expected[targets] == UNSEEN)]
    np.testing.assert_array_equal(levels, expected)
    print(f"bfs: the {level} levels of {vertices:,} vertices and {len(targets):,} edges match NumPy's")


if __name__ == "__main__":
    main()
