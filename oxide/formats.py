"""The floating-point formats, as data. Rounding, bits and each library's name for one all follow from its row."""

from __future__ import annotations

import importlib
import math
import struct
from typing import Any

from oxide.tuples import NamedTuple


class FloatFormat(NamedTuple):
    """Laid out as IEEE 754's binary formats are, with subnormals and NaN."""

    short_name: str
    """oxide's name for it."""
    name: str
    """NumPy's."""
    exponent_bits: int
    digits: int
    """Of the significand, with the one that is not stored."""
    dlpack: int
    """Its `DLDataTypeCode`."""
    tolerance: tuple[float, float]
    """Relative and absolute, for property tests."""
    code: str = ""
    """For the `struct` module, if that has it."""
    package: str = "numpy"
    """Which defines its NumPy type."""
    saturates: bool = False
    """Whether a conversion gives the largest finite number in place of anything beyond it, even of an infinity."""
    has_infinity: bool = True
    """Without one, the top exponent holds finite numbers too, and only all ones is NaN."""

    @property
    def bits(self) -> int:
        return self.exponent_bits + self.digits

    @property
    def min_exponent(self) -> int:
        """Of a normal number."""
        return 2 - (1 << self.exponent_bits - 1)

    @property
    def least_normal(self) -> float:
        return math.ldexp(1, self.min_exponent)

    @property
    def largest(self) -> float:
        """Of the finite numbers."""
        return self.from_bits(self.past_largest - 1)

    @property
    def past_largest(self) -> int:
        """The bits of infinity, or of NaN if there is none."""
        return (1 << self.bits - 1) - (1 << self.digits - 1 if self.has_infinity else 1)

    @property
    def epsilon(self) -> float:
        """The gap between 1 and the next number."""
        return math.ldexp(1, 1 - self.digits)

    def library(self) -> Any:
        """The package, which has `finfo` too. Raises `ImportError`."""
        return importlib.import_module(self.package)

    def round(self, value: int | float) -> float:
        """The nearest value, ties to even, with one rounding."""
        if self.saturates and abs(value) > self.largest:
            return self.largest if value > 0 else -self.largest
        if isinstance(value, float) and (self.bits == 64 or not math.isfinite(value) or not value):
            return value
        try:
            if self.code and isinstance(value, float):
                return float(struct.unpack("<" + self.code, struct.pack("<" + self.code, value))[0])
            significand, exponent = self._split(value)
            overflows = self.has_infinity and significand.bit_length() + exponent > 2 - self.min_exponent
            magnitude = math.inf if overflows else math.ldexp(significand, exponent)
        except OverflowError:
            magnitude = math.inf
        return magnitude if value >= 0 else -magnitude

    def _split(self, value: int | float) -> tuple[int, int]:
        """A finite magnitude, rounded, as an integer and the power of two that is its unit."""
        numerator, denominator = abs(value).as_integer_ratio()
        scale = denominator.bit_length() - 1
        exponent = max(numerator.bit_length() - scale, self.min_exponent + 1) - self.digits
        if (dropped := exponent + scale) <= 0:
            return numerator << -dropped, exponent
        kept, rest = divmod(numerator, 1 << dropped)
        return kept + (2 * rest + (kept & 1) > 1 << dropped), exponent

    def to_bits(self, value: float) -> int:
        """Of the value if it is one of the format's, else of the nearest. A NaN keeps the top of its payload."""
        value, stored = value if math.isinf(value) and self.has_infinity else self.round(value), self.digits - 1
        wide = int.from_bytes(struct.pack(">d", value))
        if math.isnan(value):
            magnitude = self.past_largest | 1 << stored - 1 | wide % (1 << 52) >> 52 - stored
        elif math.isinf(value) or not value:
            magnitude = self.past_largest * bool(value)
        else:
            significand, exponent = self._split(value)
            magnitude = (exponent + stored - self.min_exponent << stored) + significand
        return wide >> 63 << self.bits - 1 | magnitude

    def from_bits(self, bits: int) -> float:
        stored, sign = self.digits - 1, -1.0 if bits >> self.bits - 1 else 1.0
        if (magnitude := bits % (1 << self.bits - 1)) >= self.past_largest:
            return math.copysign(math.inf if self.has_infinity and magnitude == self.past_largest else math.nan, sign)
        steps = max((magnitude >> stored) - 1, 0)
        return sign * math.ldexp(magnitude - (steps << stored), steps + self.min_exponent - stored)


FORMATS = {
    row.name: row
    for row in (
        FloatFormat("f8e4m3", "float8_e4m3fn", 4, 4, 10, (2**-3, 2**-9), "", "ml_dtypes", True, has_infinity=False),
        FloatFormat("f8e5m2", "float8_e5m2", 5, 3, 12, (2**-2, 2**-16), "", "ml_dtypes", True),
        FloatFormat("f16", "float16", 5, 11, 2, (4e-3, 1e-3), "e"),
        FloatFormat("bf16", "bfloat16", 8, 8, 4, (3e-2, 8e-3), package="ml_dtypes"),
        FloatFormat("f32", "float32", 8, 24, 2, (1e-5, 1e-6), "f"),
        FloatFormat("f64", "float64", 11, 53, 2, (1e-12, 1e-14), "d"),
    )
}
OPTIONAL = {row.short_name: row for row in FORMATS.values() if row.package != "numpy"}
"""Those whose types are loaded only when they are named."""
