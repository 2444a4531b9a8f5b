"""The tensor cores. An accumulator is one place: the first of its elements in a local array."""

from __future__ import annotations

from oxide.compiler.ir.schema import MACHINE_TYPES, Intrinsic, Use, family, signature
from oxide.compiler.operations.asm import instruction, vector
from oxide.compiler.types import Scalar
from oxide.target import WARPGROUP, MatrixShape
from oxide.tuples import NamedTuple

PENDING = range(8)
"""How many groups a wait may leave."""
_FACTORS = {"f32": "tf32", "i8": "s8", "f8e4m3": "e4m3", "f8e5m2": "e5m2"}
_SUMS = {"f32": "f32", "i32": "s32"}
_SWIZZLES = {0: 0, 128: 1, 64: 2, 32: 3}
_START = """\
// The mask leaves a loop. The sum is hidden, or NVRTC would take it apart and make it again for each step.
__device__ u32 oxide_matrix_start(u32 array, u32 address) {
  u32 start = ((array & 0x3FFFF) >> 4) + (address - array >> 4); asm("" : "+r"(start)); return start;
}"""


class FactorLayout(NamedTuple):
    """How a factor of a `wgmma` lies in shared memory. All but `transposed` are in bytes."""

    swizzle: int
    leading: int
    stride: int
    transposed: bool = False

    def at(self, place: int) -> str:
        """The place's constant offset is added last, so that the steps along a tile share the rest."""
        array = f"(u32)__cvta_generic_to_shared({{array{place}}})"
        start = f"oxide_matrix_start({array}, {{s{place}}})"
        low = f"{start} + (({{o{place}}} >> 4) + {self.leading >> 4 << 16}u)"
        return f"(u64)(u32)({low}) | {self.stride >> 4 << 32 | _SWIZZLES[self.swizzle] << 62}ull"


def _by_warpgroup(row: Intrinsic) -> Intrinsic:
    return row._replace(group="warpgroup", exact_arch=True)


def _factors(shape: MatrixShape) -> str:
    return ".".join(_FACTORS.get(name, name) for name in (shape.factor, shape.second_factor))


_BYTES = [kind for kind in MACHINE_TYPES.values() if kind.size == 1 and not kind.is_bool]
_JOINED = "__byte_perm(__byte_perm({0}, {1}, 0x40), __byte_perm({2}, {3}, 0x40), 0x5410)"

JOIN_BYTES = Intrinsic("join_bytes", "T, T, T, T -> u32", dict.fromkeys(_BYTES, _JOINED), "pure")
TO_TF32 = Intrinsic(
    "to_tf32", "f32 -> u32", 'asm("cvt.rna.tf32.f32 %0, %1;" : "=r"({r0}) : "f"({0}))', "pure", min_arch=80, raw=True
)
WGMMA_COMMIT = _by_warpgroup(instruction("wgmma_commit", "->", "wgmma.commit_group.sync.aligned;", 90))
WGMMA_FENCE = _by_warpgroup(instruction("wgmma_fence", "->", "wgmma.fence.sync.aligned;", 90, around="{pins}@"))


@family
def wgmma_wait(pending: int) -> Intrinsic:
    ptx = f"wgmma.wait_group.sync.aligned {pending};"
    return _by_warpgroup(instruction("wgmma_wait", "->", ptx, 90, around="@{pins}"))


@family
def ldmatrix(count: int, transposed: bool = False) -> Intrinsic:
    ptx = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {{$r}}, [$p0];"
    return instruction("ldmatrix", signature((), [Scalar.U32] * count), ptx, 75, Use("reads", "shared"), group="warp")


@family
def stmatrix(count: int, transposed: bool = False) -> Intrinsic:
    ptx = f"stmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 [$p0], {vector(0, count)};"
    return instruction("stmatrix", signature([Scalar.U32] * count), ptx, 90, Use("writes", "shared"), group="warp")


@family
def mma(shape: MatrixShape) -> Intrinsic:
    """The operands are the words of `a`, and then those of `b`."""
    factors, total = _factors(shape), _SUMS[shape.accumulator]
    words = shape.depth * MACHINE_TYPES[shape.factor].size // 16
    name = f"mma.sync.aligned.m16n8k{shape.depth}.row.col.{total}.{factors}.{total}"
    ptx = f"{name} {{$p0}}, {vector(0, 2 * words)}, {vector(2 * words, words)}, {{$p0}};"
    sums = Use("writes", "local", registers=(MACHINE_TYPES[shape.accumulator],) * 4)
    return instruction("mma", signature([Scalar.U32] * 3 * words), ptx, shape.min_arch, sums, group="warp")


@family
def wgmma(shape: MatrixShape, columns: int, a: FactorLayout | None, b: FactorLayout, pinned: bool = True) -> Intrinsic:
    """The places are the accumulator, `a` and `b`. With no descriptor, `a` is four words of a local array.

    The product is added to the accumulator unless the operand is 0. Without `pinned`, the caller pins the fragments.
    """
    factors, total = _factors(shape), MACHINE_TYPES[shape.accumulator]
    flips = "".join(f", {int(side.transposed)}" for side in (a, b) if side and MACHINE_TYPES[shape.factor].size == 2)
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k{shape.depth}.{_SUMS[shape.accumulator]}.{factors}"
    operands = f"{{$p0}}, {'$w1' if a else '{$p1}'}, $w0, p{', 1, 1' * total.is_float}{flips}"
    ptx = f"{{ .reg .pred p; setp.ne.u32 p, $0, 0; {name} {operands}; }}"
    sums = Use("writes", "local", registers=(total,) * (shape.rows * columns // WARPGROUP), pinned=pinned)
    shared, words = Use("reads", "shared"), Use("reads", "local", registers=(Scalar.U32,) * 4, pinned=pinned)
    places, descriptors = (sums, shared if a else words, shared), (b.at(2), a.at(1) if a else "")
    row = instruction("wgmma", "u32 ->", ptx, shape.min_arch, *places, wide=descriptors, support=(_START,))
    return _by_warpgroup(row)
