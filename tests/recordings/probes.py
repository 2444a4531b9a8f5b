"""A probe is one launch of hand-written CUDA C++: an instruction or a function, its inputs, and its tolerance."""

import functools
import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np

from oxide.devices.protocol import TensorLayout
from tests.ptx.hopper import PRELUDE

THREADS = 128
DTYPES = {
    **{"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f32": np.float32, "f64": np.float64},
    **{"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2},
    **{
        f"{sign}{bits}": np.dtype(f"{kind}{bits // 8}").type
        for sign, kind in ("si", "uu", "bu")
        for bits in (8, 16, 32, 64)
    },
}
NOTHING = np.zeros(16, np.uint8)


class Tolerance(NamedTuple):
    """A value may be off by the largest of these. With none, its bits must match, but that any NaN equals any other."""

    ulps: float = 0
    relative: float = 0
    absolute: float = 0


EXACT = Tolerance()


class Probe(NamedTuple):
    name: str
    body: str
    """Statements, which see the inputs as `a`, `b` and `c`, and `out`, all as `char *`."""
    inputs: tuple[np.ndarray, ...]
    out: np.ndarray
    """What the output holds before the launch. It is compared as this type."""
    tolerance: Tolerance = EXACT
    min_arch: int = 75
    tensor: tuple[int, TensorLayout] | None = None
    """For `map`: which of `a`, `b`, `c` and `out` it describes, and how."""


class Family(NamedTuple):
    """Probes that share a kernel, and on a GPU a process."""

    name: str
    probes: list[Probe]
    head: str = ""
    """Statements before each body."""
    threads: int = THREADS
    cluster: int = 1
    only_hopper: bool = False

    def probes_for(self, arch):
        return [probe for probe in self.probes if probe.min_arch <= arch and (arch == 90 or not self.only_hopper)]

    def source(self, bodies):
        """The kernel `k`, which runs body number `form`."""
        cluster = f"__cluster_dims__({self.cluster}, 1, 1)" * (self.cluster > 1)
        tensor = ", MAP map" * any(probe.tensor for probe in self.probes)
        cases = "".join(f"case {form}: {{ {body} break; }}\n" for form, body in enumerate(bodies))
        return (
            f'{PRELUDE}#line 1 "kernel.cu"\ntypedef unsigned short u16;\n'
            f'extern "C" __global__ void __launch_bounds__({self.threads}) {cluster}\n'
            f"k(char *a, char *b, char *c, char *out, int form{tensor}) {{\n{self.head}\nswitch (form) {{\n{cases}}} }}"
        )


def size_of(type):
    return np.dtype(DTYPES[type.removesuffix("x2")]).itemsize * (1 + type.endswith("x2"))


def word(type):
    """The C type that holds the bits of a PTX type, and its constraint in `asm`."""
    return {2: ("u16", "h"), 4: ("u32", "r"), 8: ("u64", "l")}[size_of(type)]


def is_float(type):
    return "f" in type


def blank(type, count=THREADS):
    """Not zeros, which an instruction that writes nothing could pass for."""
    return np.full(count * size_of(type), 0x5A, np.uint8).view(DTYPES[type.removesuffix("x2")])


def seeded(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


@functools.cache
def uniform(type, operand, low, high, count=THREADS):
    """Whole numbers if `low` is an `int`. `operand` only changes the seed."""
    rng = seeded(type, operand, low, high)
    return (rng.integers(low, high + 1, count) if isinstance(low, int) else rng.uniform(low, high, count)).astype(
        DTYPES[type]
    )


@functools.cache
def awkward(type, operand):
    """A value for each thread: the type's edges, in an order that differs by operand, and then random ones."""
    if type.endswith("x2"):
        return np.stack([awkward(type[:-2], operand), awkward(type[:-2], operand + 3)], 1).ravel()
    dtype, rng = DTYPES[type], seeded(type, operand)
    if is_float(type):
        info = ml_dtypes.finfo(dtype)
        edges = [0, 1, 0.5, 1.5, 2.5, np.inf, np.nan, *map(float, (info.max, info.tiny, info.smallest_subnormal))]
        edges = np.array([*edges, 1 + float(info.eps), 1 + 2**-8, 1 + 2**-11, 65520, 2.0**31, 2.0**63])
        with np.errstate(over="ignore"):
            edges = np.concatenate([edges, -edges]).astype(dtype)
        rest = (rng.standard_normal(THREADS) * 2.0 ** rng.integers(-6, 7, THREADS)).astype(dtype)
    else:
        info = np.iinfo(dtype)
        edges = np.array([0, 1, 2, 7, 31, 32, 33, 64, info.max, info.max - 1, info.min, info.min + 1], dtype)
        rest = rng.integers(info.min, info.max, THREADS, dtype, endpoint=True)
    return np.concatenate([edges, rng.permutation(edges), rest])[:THREADS]
