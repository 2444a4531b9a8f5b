"""Probes of every matrix instruction that the CPU device runs. Fragments are random words, so no layout is assumed."""

import itertools

import numpy as np

from oxide.ptx.instructions.matrices import _ACCUMULATORS, _BYTES, _FLOAT8, _SHAPES
from tests.recordings.probes import EXACT, THREADS, Family, Probe, Tolerance, blank, is_float, size_of, uniform

OPERAND_BYTES = 8192
UNIT = {"f16": 2**-10, "f32": 2**-23, "f64": 2**-52}
"""The unit in the last place of 1."""

TILE = f"""__shared__ __align__(1024) u32 tile[{OPERAND_BYTES}];
for (int n = T; n < {OPERAND_BYTES}; n += {THREADS})
    tile[n] = ((u32 *)(n < {OPERAND_BYTES // 4} ? a : b))[n % {OPERAND_BYTES // 4}];
proxy_fence(); __syncthreads();"""
"""A, then B, then B twice more in case a GPU reads further than the CPU device."""


def _operand(type, position, whole, nbytes=OPERAND_BYTES):
    ends = {"s8": (-128, 127), "u8": (0, 255)}.get(type, (-2, 2) if whole else (-1.0, 1.0))
    return uniform(type, position, *ends, nbytes // size_of(type))


def _addends(type, whole, count):
    if type != "s32":
        return _operand(type, 2, whole, max(OPERAND_BYTES, count * size_of(type)))
    near = uniform("s32", 2, 0, 99_999, max(count, 2048))
    return np.choose(np.arange(len(near)) % 3, [near, 2**31 - 1 - near, -(2**31) + near])


def _products(name, body, types, k, count, rounds=True, min_arch=80):
    """Small whole numbers give exact sums in any order, and so test the layout. Then fractions test the rounding.

    PTX leaves open the order of the k additions and how they round, and no partial sum is above k + 1.
    """
    d, a, b = types
    for whole in (True, False) if is_float(d) and rounds else (True,):
        inputs = _operand(a, 0, whole), _operand(b, 1, whole), _addends(d, whole, count)
        # Sums of 8-bit floats keep few more bits than a half has.
        tolerance = EXACT if whole else Tolerance(absolute=2 * (k + 1) ** 2 * (2**-13 if a in _FLOAT8 else UNIT[d]))
        yield Probe(name + ", fractions" * (not whole), body, inputs, blank(d, count), tolerance, min_arch)


def _forms():
    """The types of D, A and B, and any modifier."""
    for a, accumulators in _ACCUMULATORS.items():
        for d in accumulators:
            others = _BYTES if a in _BYTES else _FLOAT8 if a in _FLOAT8 else (a,)
            for b, modifier in itertools.product(others, ("", ".satfinite") if d == "s32" else ("",)):
                yield (d, a, b), modifier


def _group(start, count):
    return f"{{{', '.join(f'%{start + n}' for n in range(count))}}}"


def _with_sums(d, count, statement):
    """`statement`, between the load of `count` accumulator registers and their store."""
    c_type, kind = {"f32": ("float", "f"), "f64": ("double", "d")}.get(d, ("u32", "r"))
    sums = ", ".join(f'"+{kind}"(d[{n}])' for n in range(count))
    each = f'_Pragma("unroll") for (int n = 0; n < {count}; n++)'
    return (
        f"{c_type} d[{count}]; {each} d[n] = (({c_type} *)c)[T * {count} + n]; {statement.replace('SUMS', sums)}"
        f"{each} (({c_type} *)out)[T * {count} + n] = d[n];"
    )


def _words(array, count, wide=False):
    c_type, kind = ("double", "d") if wide else ("u32", "r")
    return [f'"{kind}"((({c_type} *){array})[T * {count} + {n}])' for n in range(count)]


def _mma():
    for (d, a, b), modifier in _forms():
        for shape in _SHAPES[a]:
            m, k = map(int, shape[1:].split("n8k"))
            row = 32 * (8 if d == "f64" else 4)
            sums, left, right = m * 8 * size_of(d) // row, m * k * size_of(a) // row, 8 * k * size_of(b) // row
            text = f"mma.sync.aligned.{shape}.row.col{modifier}.{d}.{a}.{b}.{d}"
            groups = _group(0, sums), _group(sums, left), _group(sums + left, right), _group(0, sums)
            reads = ", ".join(_words("a", left, d == "f64") + _words("b", right, d == "f64"))
            body = _with_sums(d, sums, f'ASM("{text} {", ".join(groups)};" : SUMS : {reads});')
            least = (
                90 if d == "f64" and m == 16 else 75 if (a, shape) == ("f16", "m16n8k8") or shape == "m8n8k16" else 80
            )
            yield from _products(text, body, (d, a, b), k, m * 8, min_arch=89 if a in _FLOAT8 else least)


def _moves():
    counting = (np.arange(256, dtype=np.uint16), np.arange(32, dtype=np.uint32) * 11 % 32)
    fill = "for (int n = 0; n < 4; n++) rows[4 * T + n] = {}; __syncwarp();"
    address = "AT(rows + 4 * ((u32 *)b)[T])"
    for count, trans in itertools.product((1, 2, 4), ("", ".trans")):
        text = f"ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16"
        writes = ", ".join(f'"=r"(((u32 *)out)[T * {count} + {n}])' for n in range(count))
        body = fill.format("((u32 *)a)[4 * T + n]")
        body += f'ASM("{text} {_group(0, count)}, [%{count}];" : {writes} : {address});'
        yield Probe(text, body, counting, blank("u16", 64 * count))
        text, reads = text.replace("ld", "st"), ", ".join(_words("a", count))
        body = fill.format("~0u") + f'ASM("{text} [%0], {_group(1, count)};" :: {address}, {reads});'
        body += "__syncwarp(); for (int n = 0; n < 4; n++) ((u32 *)out)[4 * T + n] = rows[4 * T + n];"
        yield Probe(text, body, counting, blank("u16", 256), min_arch=90)
    text = "movmatrix.sync.aligned.m8n8.trans.b16"
    body = f'ASM("{text} %0, %1;" : "=r"(((u32 *)out)[T]) : "r"(((u32 *)a)[T]));'
    yield Probe(text, body, counting, blank("u16", 64))


def _descriptor(offset, swizzle):
    """For an operand at this byte of the tile, in either major order."""
    leading, stride = (16 * swizzle, 8 * swizzle) if swizzle else (128, 256)
    fields = leading // 16 << 16 | stride // 16 << 32 | {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 62
    return f'"l"((at(tile) + {offset}) / 16 + {fields}ull)'


def _wgmma(types, modifier="", n=8, in_registers=False, swizzle=0, transposes=(0, 0), scales=(1, 1), adds=1, skip=0):
    d, a, b = types
    k, sums = 32 // size_of(a), n * size_of(d) // 8
    reads = [
        *(_words("a", 4) if in_registers else [_descriptor(skip, swizzle)]),
        _descriptor(OPERAND_BYTES + skip, swizzle),
    ]
    options = [adds, *scales * is_float(d), *transposes[in_registers:] * (size_of(a) == 2)]
    operands = _group(0, sums), _group(sums, 4) if in_registers else f"%{sums}", f"%{sums + len(reads) - 1}", *options
    text = f"wgmma.mma_async.sync.aligned.m64n{n}k{k}{modifier}.{d}.{a}.{b}"
    steps = f"wgmma.fence.sync.aligned; {text} {', '.join(map(str, operands))};"
    steps += " wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    notes = {
        "A in registers": in_registers,
        f"swizzle {swizzle}": swizzle,
        f"{skip} bytes along K": skip,
        f"transposes {transposes}": any(transposes),
        f"scales {scales}": -1 in scales,
        "no addend": not adds,
    }
    name = ", ".join([text, *(note for note, applies in notes.items() if applies)])
    body = _with_sums(d, sums, f'ASM("{steps}" : SUMS : {", ".join(reads)});')
    return _products(name, body, types, k, 64 * n, rounds=n == 8 and name == text, min_arch=90)


def _warpgroups():
    halves = "f32", "f16", "f16"
    for types, modifier in _forms():
        if types[0] != "f64":
            yield from _wgmma(types, modifier)
            if not modifier:
                yield from _wgmma(types, in_registers=True)
    for swizzle, transposes in itertools.product((0, 32, 64, 128), ((0, 0), (1, 0), (0, 1))):
        yield from _wgmma(halves, n=24, swizzle=swizzle, transposes=transposes)
    for types in (("f32", "tf32", "tf32"), ("s32", "s8", "s8"), ("f16", "f16", "f16")):
        yield from _wgmma(types, n=16, swizzle=128, skip=32)
    yield from _wgmma(("f32", "bf16", "bf16"), n=128, in_registers=True, swizzle=128, transposes=(0, 1))
    yield from _wgmma(("f16", "f16", "f16"), n=256)
    yield from _wgmma(halves, adds=0)
    for scales in ((-1, 1), (1, -1), (-1, -1)):
        yield from _wgmma(halves, scales=scales)


def families():
    yield Family("mma", [*_mma(), *_moves()], "__shared__ __align__(16) u32 rows[128];", threads=32)
    yield Family("wgmma", list(_warpgroups()), TILE, only_hopper=True)
