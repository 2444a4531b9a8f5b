"""`print`, as one call of `printf`, so that the lines of different threads do not mix."""

from __future__ import annotations

from typing import Literal, TypeAlias

from oxide.compiler.ir.schema import Intrinsic, family, signature
from oxide.compiler.operations import numerals
from oxide.compiler.operations.asm import c_string
from oxide.compiler.types import Scalar
from oxide.tuples import NamedTuple

# The fewest digits that still name the same float are those of a nearby double, which `%.15g` then shows exactly.
_SHORTEST = """\
__device__ __noinline__ f64 oxide_shortest(f32 x, int precision, int least) {
  if (x == 0 || !isfinite(x)) return x == x ? x : fabsf(x);
  f64 size = fabsf(x), decade = floor(log10(size));
  int exponent = max(ilogb(size), least);
  f64 above = ldexp(1.0, exponent - precision);
  f64 below = size == ldexp(1.0, exponent) && exponent > least ? above / 2 : above;
  for (int digits = 0; digits < 9; ++digits) {
    f64 scale = exp10(digits - decade), rounded = rint(size * scale) / scale;
    if (rounded - size < above && size - rounded < below) return copysign(rounded, (f64)x);
  }
  return x;
}"""

# For a line whose shape is known only at run time. Every argument takes 8 bytes, so none needs padding.
_COMPOSER = """\
extern "C" __device__ int vprintf(const char*, void*);
__device__ __noinline__ int oxide_append(char* format, int length, const char* piece) {
  #pragma unroll 1
  while (*piece) format[length++] = *piece++;
  return length;
}
template <int size, int most> struct oxide_line {
  char format[size];
  u64 values[most];
  int length, count;
  __device__ oxide_line() : length(0), count(0) {}
  __device__ oxide_line& text(bool shown, const char* piece) {
    length = oxide_append(format, length, shown ? piece : ""); return *this;
  }
  __device__ oxide_line& value(bool shown, u64 x) { values[count] = x; count += shown; return *this; }
  __device__ oxide_line& value(bool shown, i64 x) { return value(shown, (u64)x); }
  __device__ oxide_line& value(bool shown, f64 x) { return value(shown, __double_as_longlong(x)); }
  __device__ oxide_line& value(bool shown, const char* x) { return value(shown, (u64)x); }
  __device__ void print() { format[length] = 0; vprintf(format, values); }
};"""

Style: TypeAlias = Literal["plain", "bool", "real", "percent", "point", "repr", "integer", "text"]
_DIGITS = f'oxide_integer({numerals.BUFFER}, $ < 0 ? "-{{0}}" : "{{1}}{{0}}", $ < 0 ? 0 - (u64)$ : (u64)$, '
_STYLES: dict[Style, tuple[str, ...]] = {
    "plain": ("$",),
    "text": ("(const char*)$",),
    "bool": ('$ ? "True" : "False"',),
    "real": ("$ == $ ? $ : fabs($)",),
    "percent": ("$ == $ ? 100 * $ : fabs($)",),
    "point": ('fabs($ - rint($)) <= 5e-{0} * exp10(floor(log10(fabs($)))) && fabs($) < 1e{0} ? ".0" : ""',),
    "repr": (f"oxide_repr({numerals.BUFFER}, $, {{0}}, {{1}})", numerals.TEXT, numerals.REPR),
    "integer": (
        "oxide_padded(" + _DIGITS + "{2}, {3}, {4}, {5}), {6}, {7}, {8})",
        numerals.TEXT, numerals.INTEGER, numerals.PADDED,
    ),
}  # fmt: skip
"""The argument for `printf`, in which `$` is the value and `{0}` a detail, and then the definitions that it needs."""
SHORTEST = Intrinsic("shortest", "f32, i32, i32 -> f64", "oxide_shortest({0}, {1}, {2})", "pure", support=(_SHORTEST,))


class Conversion(NamedTuple):
    type: Scalar
    style: Style
    details: tuple[int | str, ...] = ()


class Piece(NamedTuple):
    format: str
    """For `printf`."""
    conversions: tuple[Conversion, ...]


@family
def line(pieces: tuple[Piece, ...], conditional: bool) -> Intrinsic:
    """The operands are the conversions' values and then, if it is `conditional`, whether each piece is shown."""
    every = [conversion for piece in pieces for conversion in piece.conversions]
    arguments = [_STYLES[style][0].format(*rest).replace("$", f"{{{k}}}") for k, (_, style, rest) in enumerate(every)]
    support = [text for conversion in every for text in _STYLES[conversion.style][1:]] + [_COMPOSER] * conditional
    whole = c_string("".join(piece.format for piece in pieces))
    code = f"printf({', '.join([whole, *arguments])})"
    if conditional:
        code = f"oxide_line<{len(whole)}, {len(every) + 1}>()"
        for shown, piece in enumerate(pieces, len(every)):
            code += f".text({{{shown}}}, {c_string(piece.format)})"
            code += "".join(f".value({{{shown}}}, {arguments.pop(0)})" for _ in piece.conversions)
        code += ".print()"
    types = [conversion.type for conversion in every] + [Scalar.BOOL] * (len(pieces) * conditional)
    return Intrinsic("print", signature(types), code, "output", support=tuple(support))
