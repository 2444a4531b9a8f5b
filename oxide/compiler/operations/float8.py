"""Conversions to and from the 8-bit floats: one instruction for two numbers from sm_89, and the same bits before it."""

from __future__ import annotations

import functools

from oxide.compiler.ir.schema import Intrinsic, family
from oxide.compiler.types import Scalar

_CONVERSIONS = """\
#if __CUDA_ARCH__ >= 890
__device__ u16 oxide_to_two_{kind}(f32 low, f32 high) {{
  u16 y; asm("cvt.rn.satfinite.{ptx}x2.f32 %0, %2, %1;" : "=h"(y) : "f"(low), "f"(high)); return y;
}}
__device__ {kind} oxide_to_{kind}(f32 x) {{ return oxide_to_two_{kind}(x, 0.0f); }}
__device__ u32 oxide_halves_of_{kind}(u16 x) {{
  u32 y; asm("cvt.rn.f16x2.{ptx}x2 %0, %1;" : "=r"(y) : "h"(x)); return y;
}}
__device__ f32 oxide_from_{kind}({kind} x) {{ return oxide_from_half(oxide_halves_of_{kind}(x)); }}
__device__ void oxide_from_two_{kind}(u16 x, f32& low, f32& high) {{
  u32 halves = oxide_halves_of_{kind}(x); low = oxide_from_half(halves); high = oxide_from_half(halves >> 16);
}}
#else
__device__ {kind} oxide_to_{kind}(f32 x) {{
  // A NaN becomes the number that its bits would be, were they not special.
  f32 clamped = x != x ? {all_ones}f : fminf(fmaxf(x, -{largest}f), {largest}f), size = fabsf(clamped);
  u32 bits = __float_as_uint(size);
  u32 normal = (bits + {under_half:#x} + (bits >> {dropped} & 1) >> {dropped}) - {rebias};
  // The last place of this sum is worth the least subnormal, so the addition rounds.
  u32 subnormal = __float_as_uint(size + {aligner}f) & 0xff;
  return __float_as_uint(clamped) >> 24 & 0x80 | (size < {least_normal}f ? subnormal : normal);
}}
__device__ u16 oxide_to_two_{kind}(f32 low, f32 high) {{ return oxide_to_{kind}(low) | oxide_to_{kind}(high) << 8; }}
__device__ f32 oxide_from_{kind}({kind} x) {{ return {widened}; }}
__device__ void oxide_from_two_{kind}(u16 x, f32& low, f32& high) {{
  low = oxide_from_{kind}(x); high = oxide_from_{kind}(x >> 8);
}}
#endif
__device__ {kind} oxide_to_{kind}(f64 x) {{ return oxide_to_{kind}(oxide_round_to_odd(x)); }}"""

_SHARED = """\
__device__ f32 oxide_from_half(u16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
// Rounding this again, to fewer bits, gives what rounding `x` once would.
__device__ f32 oxide_round_to_odd(f64 x) {
  f32 y; asm("cvt.rz.f32.f64 %0, %1;" : "=f"(y) : "d"(x));
  return __uint_as_float(__float_as_uint(y) | (f64)y != x);
}"""

_E4M3_HALVES = """\
// Each is the high byte of a half. Only a NaN carries into the top bit of the exponent.
__device__ u32 oxide_e4m3_halves(u32 x) {
  u32 size = x >> 1 & 0x3f803f80, y = x & 0x80008000 | size | size + 0x00800080 & 0x40004000;
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(y) : "r"(0x5c005c00)); return y;
}"""

_WIDENED = {
    Scalar.F8E4M3: "oxide_from_half((x & 0x7f) == 0x7f ? 0x7fff : (i8)x * 128 & 0xbf80) * 256.0f",
    Scalar.F8E5M2: "oxide_from_half(x << 8)",
}
"""Moved into a half, the bits are the same number times a power of two, subnormals included."""


@functools.cache
def conversions(kind: Scalar) -> tuple[str, ...]:
    """The definitions of `oxide_from_T` and `oxide_to_T`, and of their forms for two numbers."""
    row = kind.format
    stored = row.digits - 1
    return _SHARED, _CONVERSIONS.format(
        kind=kind,
        ptx=row.short_name.removeprefix("f8"),
        largest=row.largest,
        all_ones=(2 - row.epsilon) * 2 ** (2 - row.min_exponent),
        least_normal=row.least_normal,
        dropped=23 - stored,
        under_half=(1 << 22 - stored) - 1,
        rebias=126 + row.min_exponent << stored,
        aligner=row.least_normal * row.epsilon * 2**23,
        widened=_WIDENED[kind],
    )


@family
def narrow_two(kind: Scalar) -> Intrinsic:
    """The first is in the low byte."""
    code = f"oxide_to_two_{kind}({{0}}, {{1}})"
    return Intrinsic("narrow_two", "f32, f32 -> u16", code, "pure", support=conversions(kind))


@family
def widen_two(kind: Scalar) -> Intrinsic:
    code = f"oxide_from_two_{kind}({{0}}, {{r0}}, {{r1}})"
    return Intrinsic("widen_two", "u16 -> f32, f32", code, "pure", support=conversions(kind))


@family
def widen_four(kind: Scalar) -> Intrinsic:
    """A word of them as two words of f16, with no instruction that needs sm_89."""
    spread = ("__byte_perm({0}, 0, 0x1404)", "__byte_perm({0}, 0, 0x3424)")
    if kind is Scalar.F8E5M2:
        return Intrinsic("widen_four", "u32 -> u32, u32", "{{r0}} = {}; {{r1}} = {}".format(*spread), "pure")
    code = "{{r0}} = oxide_e4m3_halves({}); {{r1}} = oxide_e4m3_halves({})".format(*spread)
    return Intrinsic("widen_four", "u32 -> u32, u32", code, "pure", support=(_E4M3_HALVES,))
