"""The hardware's limits, as data. The compiler, the launcher and the CPU device must agree on them."""

from collections.abc import Iterable, Sequence
from typing import Literal

from oxide.tuples import NamedTuple

WARPGROUP = 128
"""The threads that make a `wgmma` or a `setmaxnreg` together."""
MAX_THREADS = 1024
"""In a block."""
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_CLUSTER = 8
"""The most blocks that every GPU with clusters allows."""
MAX_STATIC_SHARED_BYTES = 48 * 1024
"""More must be dynamic, and the kernel must opt in to it."""

_PARTITIONS, _PARTITION_REGISTERS = 4, 16384
"""The register file is in four parts, each of which holds every fourth warp."""


class Architecture(NamedTuple):
    multiprocessors: int
    """Of its largest GPU."""
    warps: int
    blocks: int
    """The most of each that a multiprocessor holds."""
    shared_bytes: int
    """The most that one block can have."""
    system_bytes: int = 1024
    """The shared memory that the system takes for each block."""
    shared_grain: int = 128

    def blocks_per_multiprocessor(self, threads: int, registers: int, shared_bytes: int) -> int:
        warps = -(-threads // 32)
        by_registers = _PARTITION_REGISTERS // (32 * round_up(registers or 1, 8)) * _PARTITIONS // warps
        shared = round_up(shared_bytes + self.system_bytes, self.shared_grain)
        by_shared = (self.shared_bytes + self.system_bytes) // (shared or 1)
        return min(self.blocks, self.warps // warps, by_registers, by_shared)


ARCHITECTURES = {
    75: Architecture(72, 32, 16, 64 << 10, 0, 256),
    80: Architecture(108, 64, 32, 163 << 10),
    86: Architecture(84, 48, 16, 99 << 10),
    87: Architecture(16, 48, 16, 163 << 10),
    89: Architecture(142, 48, 24, 99 << 10),
    90: Architecture(132, 64, 32, 227 << 10),
}
"""Those that the CPU device can be."""
HOPPER = ARCHITECTURES[90]
"""No architecture has more shared memory or warps."""


class MatrixShape(NamedTuple):
    """A product that one instruction of the tensor cores makes. Factors of `f32` are multiplied as TF32."""

    factor: str
    second_factor: str
    accumulator: str
    rows: int
    columns: Sequence[int]
    depth: int
    min_arch: int


def matrix_shapes(group: Literal["warp", "warpgroup"], factor: str, second: str = "") -> tuple[MatrixShape, ...]:
    """Those of `mma.sync` or of `wgmma`, the shallowest first. There are none for types that they do not take.

    Both factors have one type, unless a `second` is given.
    """
    second = second or factor
    for factors, (accumulator, columns, depths) in _FACTORS.items():
        if factor in factors and second in factors:
            if group == "warpgroup":
                return (MatrixShape(factor, second, accumulator, 64, columns, max(depths), 90),)
            return tuple(MatrixShape(factor, second, accumulator, 16, (8,), *rest) for rest in depths.items())
    return ()


_EIGHTS, _SIXTEENS = range(8, 257, 8), (8, 16, 24, *range(32, 257, 16))
_FACTORS: dict[tuple[str, ...], tuple[str, Sequence[int], dict[int, int]]] = {
    ("f16",): ("f32", _EIGHTS, {8: 75, 16: 80}),
    ("bf16",): ("f32", _EIGHTS, {8: 80, 16: 80}),
    ("f32",): ("f32", _EIGHTS, {4: 80, 8: 80}),
    ("i8", "u8"): ("i32", _SIXTEENS, {16: 80, 32: 80}),
    ("f8e4m3", "f8e5m2"): ("f32", _EIGHTS, {32: 89}),
}
"""For types that multiply each other: the accumulator, the widths of a `wgmma`, and each depth's first architecture."""


def round_up(count: int, grain: int) -> int:
    return count + -count % grain


def register_budget(threads: int, blocks: int = 1) -> int:
    """The most registers that a thread can have if this many blocks share a multiprocessor. They come in eights."""
    warps = -(-blocks * -(-threads // 32) // _PARTITIONS)
    return min(255, _PARTITION_REGISTERS // (32 * warps) // 8 * 8)


def registers_at_entry(threads: int, min_blocks: int | None, increases: Iterable[int]) -> int:
    """What the assembler gives each thread of a kernel that uses `setmaxnreg`, given the counts of each `.inc`.

    Without a `min_blocks` that can be met it may ignore `setmaxnreg`, but need not, so that counts as one block.
    """
    budget = register_budget(threads, min_blocks if min_blocks and min_blocks * threads <= 32 * HOPPER.warps else 1)
    return min(round_up(budget, 8), max(increases, default=256))
