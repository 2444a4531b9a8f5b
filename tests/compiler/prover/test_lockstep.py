"""Whatever a replay claims to know of a value is what the device computes."""

import numpy as np
import pytest

from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover import lanes
from oxide.compiler.prover.lockstep import Excerpt, Lockstep, TrialLaunch
from tests.support.compile import subject
from tests.support.programs import define

TEMPLATE = """
PAIRS = np.array([[1.5, -2], [7, 0.25]], f32)

@ox.device
def affine(f: tuple[i32, i32], g: tuple[i32, i32]) -> tuple[i32, i32]:
    return f[0] * g[0], f[1] * g[0] + g[1]

@ox.kernel(block=(16, 4))
def k(x: Slice[f32], keys: Slice[i32], out: MutSlice[i64]) -> None:
    t = thread.idx.y * 16 + thread.idx.x
    v, n, s, mine, found = x[t], keys[t], SharedArray(i32, 64), LocalArray(i32, 4), SharedArray(i64, 64)
    s[t], mine[t % 4], total = n, n, 0
    for j in range(t % 7, n % 5 - 3, -2):
        if j == 1:
            continue
        if j + n == 4:
            break
        total += j * n
    block.sync()
    found[t] = {}
    block.sync()
    out[t] = result = found[t]
    assert result != 12345678
"""
EXPRESSIONS = [
    "total + mine[1] + s[63 - t]",
    "int(v * 1000.1 + 0.3) + int(f64(v) * 77.7 - n) + int(f16(v) * f16(9.1))",
    "int(100 * math.exp(v / 4)) + int(100 * math.sin(v)) + int(math.log(abs(v) + 1.5) * 50)",
    "int(1000 / (1 + math.exp(-v))) + int(math.sqrt(math.exp(v)) * 9) + (math.tanh(v) != 0.5)",
    "math.floor(v) + 10 * math.ceil(v) + 100 * round(v) + int(v % 1.5 * 99) + int(v // 0.3) + int(n / 7 * 1000)",
    "bits.bitcast(i32, v) + int(ox.math.frexp(v)[1]) + int(PAIRS[t % 2, n % 2] * 4)",
    "bits.popc(n) + bits.clz(n) + bits.brev(n) + bits.mulhi(n, i32(2**30)) + bits.rotate_left(n, t) + n**3",
    "warp.shuffle(n, t * 5 - 9) + warp.shuffle_up(n, 3) * 3 + warp.shuffle_down(n, t % 4) * 5",
    "warp.tile(8).shuffle_xor(n, t % 11) + warp.tile(4).shuffle(n, n) * 7",
    "int(warp.ballot(n > 0)) + int(warp.tile(8).ballot(n > 3)) + warp.all(n > -9) + 2 * warp.any(n > 8)",
    "int(warp.match_any(n % 3)) + int(warp.tile(2).match_all(n > 0))",
    "block.sync_count(n > 0) + 100 * block.sync_and(n > -99) + 200 * block.sync_or(n > 99)",
    "block.exclusive_scan(n) + 3 * warp.inclusive_scan(n) + block.max(n) + warp.min(n) + warp.tile(4).sum(n)",
    "block.inclusive_scan((n % 2 * 2 + 1, n), affine)[1]",
    "int(block.sum(v) * 3) + int(block.inclusive_scan(v)) + int(warp.max(v) * 100)",
    "atomic.add(s, t, 5) + atomic.max(s, t, 2) + atomic.compare_exchange(s, t, 2, 9) + atomic.exchange(s, t, 1) * 3",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_known_values_are_the_devices(expression):
    random, kernel = np.random.default_rng(0), define(TEMPLATE.format(expression))["k"]
    given = [random.normal(0, 3, 64).astype(np.float32), random.integers(-9, 10, 64, np.int32)]
    kernel[1, (16, 4)](*given, expected := np.zeros(64, np.int64))

    def contents(place, indices, _):
        return lanes.exact(given[place.array.parameter][indices[0]])

    code = subject(kernel)
    launch = TrialLaunch((16, 4, 1), (1, 1, 1), {x: 64 if source.kind == "shape" else 1 for x, source in code.inputs})
    run = Lockstep(Excerpt(code), launch, [(0, 0, 0)], contents, 10**6)
    assert run.race() is None
    found = run._value([*ir.find(code.body, ir.Store)][-1].value)
    known = np.broadcast_to(~found.unknown, 64)
    assert known.sum() > 56
    np.testing.assert_array_equal(found.low[known], expected[known])
