"""Random kernels that pass an index through one-to-one maps of sizes known at run time, half of them with a slip."""

import random
import re

import numpy as np

from tests.compiler.prover.generator import HEADER, Sample

# Each maps `i` one to one, among the numbers below `a * b * c` at least, if the sizes are positive.
MAPS = [
    ["i = i // (a * b) * a * b + i % a * b + i // a % b"],
    ["i = (i % c * b + i // c % b) * a + i // (b * c)"],
    ["q, r = divmod(i, b)", "p = q // a", "i = ((q - p * a) * c + p) * b + r"],
    ["q = i // c", "i = (i - q * c) * (a * b) + q"],
    ["i = (i + k) % (a * b * c)"],
    ["i = i // a * a + (i % a + i // a) % a"],
    ["i = a * b * c - 1 - i"],
    ["q, r = i // b, i % b", "i = q * b + (b - 1 - r if q % 2 == 1 else r)"],
    ["q, r = divmod(i, 2 * c)", "p = min(a * b - 2 * q, 2)", "i = (2 * q + r % p) * c + r // p"],
    ["q = i // (a * c) * a", "p = min(a * b - q, a)", "i = (q + i % p) * c + i % (a * c) // p"],
]
# Each is one to one too, but may leave that range, so it comes last.
ENDS = [
    ["out[i] = 1"],
    ["out[i // a * (a + 2) + i % a + 1] = 1"],
    ["table[i % b, i // b] = 1"],
    ["for j in range(c):", "    out[(i // a * c + j) * a + i % a] = 1"],
    ["q, r = i // a, i % a", "if r <= q:", "    out[q * (q + 1) // 2 + r] = 1"],
    ["q, r = i // a, i % a", "if q < r:", "    out[a * q - q * (q + 1) // 2 + r - q - 1] = 1"],
    ["q, r = i // a, i % a", "if q <= r:", "    out[q * (2 * a - q + 1) // 2 + r - q] = 1"],
    ["i = 2 * i - (i & (w - 1))", "out[i] = out[i + w]", "out[i + w] = 1"],
    ["i = ((i & ~(w - 1)) << 1) | (i & (w - 1))", "out[i | w] = out[i]"],
    ["i = i // w * 2 * w + i % w", "if w < v and i < v:", "    out[i + w] = out[i + v]"],
    ["out[(i - 1) // 2 * 2 + (i - 1) % 2 + 1] = 1"],
    ["q, r = i // 2, i % 2", "for j in range(max(r, k + (r + 2 * k - k) % 2), 6, 2):", "    out[q * 6 + j] = 1"],
]
SLIPS = [
    (r"\b[abc]\b", ["a", "b", "c", "(a - 1)", "(b + 1)", "2"]),
    (r"\b[12]\b", ["0", "1", "2", "3"]),
    (r"\b[qr]\b(?!,| =)", ["(i // 2)", "i"]),
    (r" [+-] ", [" + ", " - "]),
    (r" (//|%) ", [" // ", " % "]),
    (r" <=? ", [" <= ", " < ", " != "]),
]


def _with_a_slip(draw, text):
    places = [(match, others) for pattern, others in SLIPS for match in re.finditer(pattern, text)]
    match, others = draw.choice(places)
    return text[: match.start()] + draw.choice(others) + text[match.end() :]


def generate(seed):
    draw = random.Random(seed)
    kind, threads = draw.choice(["i64", "i64", "i32", "u32", "u32", "u64"]), draw.choice([1, 2, 4])
    steps = [
        line for step in draw.sample(MAPS, draw.choice([0, 0, 1, 1, 1, 1, 1, 1, 2])) for line in step
    ] + draw.choice(ENDS)
    options, first = [f"block={threads}"], f"block.idx.x * {threads} + thread.idx.x"
    start = draw.choice(["guard", "loop", "grid"])
    head = {
        "guard": f"if (place := {first}) < a * b * c:",
        "loop": f"for place in range({first}, a * b * c, {threads} * grid.dim.x):",
        "grid": f"if (place := {first}) >= 0 and grid.dim.x == a * b * c // {threads}:",
    }[start]
    body = "\n".join([f"    {head}", f"        i = {kind}(place)", *(f"        {line}" for line in steps)])
    needs = ["a > 0", "b > 0", "c > 0", "k >= 0", "w > 0", "w & (w - 1) == 0", "v & (v - 1) == 0"]
    needs = [need for need in needs if draw.random() < 0.93] + ["a == 3"] * (fixed := draw.random() < 0.15)
    options += [f"requires=lambda a, b, c, k, w, v: {' and '.join(needs)}"]
    sizes = ", ".join(f"{name}: {kind}" for name in "abckwv")
    source = f"""{HEADER}

@ox.kernel({", ".join(options)})
def kernel(out: MutSlice[i32], table: MutSlice2D[i32], {sizes}) -> None:
{_with_a_slip(draw, body) if draw.random() < 0.5 else body}
"""
    launches = []
    for _ in range(6):
        a, b, c = (draw.choice([1, 2, 2, 3, 3, 4, 5] * 3 + [0] + [-2] * (kind[0] == "i")) for _ in range(3))
        a, (w, v) = 3 if fixed else a, (draw.choice([1, 2, 4, 8] * 3 + [0, 3]) for _ in range(2))
        blocks = {"guard": a * b * c // threads + 2, "loop": draw.randint(1, 3), "grid": a * b * c // threads}[start]
        arguments = np.zeros(700, np.int32), np.zeros((8, 130), np.int32), a, b, c, draw.randint(0, 5), w, v
        launches.append((max(blocks, 1), (threads,), arguments))
    return Sample(source, launches)
