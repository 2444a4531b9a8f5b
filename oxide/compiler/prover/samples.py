"""The launches and the contents that a replay tries, the likeliest first. They are the same on every run."""

from __future__ import annotations

import itertools
import math
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set

import numpy as np

from oxide.compiler.analysis.grids import declared_grid, without_grid
from oxide.compiler.ir import evaluate
from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover import lanes
from oxide.compiler.prover.lanes import Lanes, Vector
from oxide.compiler.prover.lockstep import TrialLaunch
from oxide.compiler.prover.verdicts import Conflict, Quantity, Scenario
from oxide.compiler.types import Scalar
from oxide.target import MAX_BLOCK, MAX_GRID, MAX_THREADS

ROOMY = 1 << 20
"""The length of an axis that matters only to the checks of its indices."""
_MOST_DRAWN = 200
_SIZES = (1, 2, 3, 4, 7, 8, 16, 32, 64, 100, 256, 1024)
_FLOATS = (0.0, 1.0, 0.5, -1.0, 2.0, 100.0)


def constants(statements: Iterable[ir.Statement]) -> list[evaluate.Number]:
    """Those that some statements compare with."""
    tests = (node for node in statements if isinstance(node, ir.Let) and node.op in ("lt", "le", "eq", "ne"))
    found = (x.value for node in tests for x in node.operands if isinstance(x, ir.Const) and not x.type.is_bool)
    return [value for value in dict.fromkeys(found) if math.isfinite(value)]


def admitted(
    kernel: ir.Function, scenario: Scenario, block: Sequence[int], grid: Sequence[int], sizes: Mapping[Quantity, int]
) -> TrialLaunch | None:
    """The launch, if the scenario holds it and the kernel admits it. A declared grid takes the place of `grid`."""
    sizes = {**sizes, **dict(scenario.values)}
    inputs = {x: evaluate.convert(x.type, sizes.get(source, ROOMY)) for x, source in kernel.inputs}
    for array in kernel.arrays:
        stride = 1
        for length, step in zip(array.shape[::-1], array.strides[::-1], strict=False):
            if isinstance(step, ir.Var) and all(source not in sizes for x, source in kernel.inputs if x is step):
                inputs[step] = Scalar.I64.wrap(stride)
            stride *= int(evaluate.value_of(length, inputs))
    values, preamble = dict(inputs), without_grid(kernel).preamble
    geometry = [node for node in preamble if isinstance(node, ir.Let) and node.op == "block_dim"]
    values.update((node.result, block[int(evaluate.value_of(node.operands[0], values))]) for node in geometry)
    if evaluate.broken_requirement(tuple(node for node in preamble if node not in geometry), values):
        return None
    grid = [int(evaluate.value_of(size, values)) for size in declared_grid(kernel)] or grid
    extents = zip((*block, *grid), scenario.block + scenario.grid, MAX_BLOCK + MAX_GRID, strict=True)
    fits = all(fixed in (None, n) and 0 < n <= most for n, fixed, most in extents)
    fits = fits and not any(n % size for n, size in zip(grid, kernel.cluster or (), strict=False))
    threads = math.prod(block)
    fits = fits and threads <= MAX_THREADS and threads % scenario.multiple == 0
    return TrialLaunch(tuple(block), tuple(grid), inputs) if fits else None


def launches(
    kernel: ir.Function,
    scenario: Scenario,
    refusal: Conflict,
    steering: Set[ir.Var],
    compared: Sequence[evaluate.Number],
) -> Iterator[TrialLaunch]:
    """The counterexample's, and other small ones. `steering` has the inputs that bear on more than checks."""
    chosen, draw = dict(refusal.launch if refusal.first.block else ()), random.Random(0)
    required = {x for node in ir.walk(kernel.preamble) for x in ir.operands(node)}
    free = [
        (x, source)
        for x, source in kernel.inputs
        if source.kind in ("scalar", "unknown")
        or (source.kind in ("shape", "dynamic_length") and x in steering | required)
    ]
    named = [int(n) + k for n in (*constants(ir.walk(kernel.preamble)), *compared) for k in (0, 1) if 0 <= n < ROOMY]

    def extents(kind: str, least: Sequence[int], units: Sequence[int]) -> list[int]:
        places = [side.thread if kind == "block" else side.block for side in (refusal.first, refusal.second)]
        reached = [1 + max(place[axis] if place else 0 for place in places) for axis in range(3)]
        wanted = [max(chosen.get((kind, -1, axis), 1), reached[axis], least[axis]) for axis in range(3)]
        fixed = scenario.block if kind == "block" else scenario.grid
        return [size or n + -n % unit for size, n, unit in zip(fixed, wanted, units, strict=True)]

    seen, swept = set(), [*dict.fromkeys([*named, *_SIZES[::-1]])]
    for number in range(_MOST_DRAWN):
        wide = 1 if number == 0 else 32 if scenario.block[1:] == (1, 1) else 4
        block = extents("block", (wide, min(wide, 4), min(wide, 2)), (scenario.multiple, 1, 1))
        blocks = 1 if number == 0 else 2 if number < 3 else max(2, 4096 // math.prod(block))
        grid = extents("grid", (blocks, min(blocks, 2), min(blocks, 2)), kernel.cluster or (1, 1, 1))
        threads = block[0] * grid[0]
        sizes: dict[Quantity, int] = {}
        for x, source in free:
            if number < 4:
                usual = (threads, 4, threads, 4 * threads)[number] if source.kind != "scalar" or x in steering else 4
                keep = number == 0 or (number == 2 and source.kind != "shape")
                sizes[source] = chosen.get(source, usual) if keep else usual
            elif x in required and number % 2:
                sizes[source] = swept[(number - 4) // 2 % len(swept)]
            else:
                sizes[source] = draw.choice([*_SIZES, *named, *[chosen.get(source, threads), threads] * 4])
        launch = admitted(kernel, scenario, block, grid, sizes)
        if launch and (key := (launch.block, launch.grid, *launch.inputs.values())) not in seen:
            seen.add(key)
            yield launch


def clusters(kernel: ir.Function, launch: TrialLaunch, refusal: Conflict, threads: int) -> list[tuple[int, ...]]:
    """The blocks of the counterexample's clusters, and of others from both ends of the grid up to about `threads`."""
    shape = kernel.cluster or (1, 1, 1)
    counts = [n // size for n, size in zip(launch.grid, shape, strict=True)]
    named = [tuple(map(operator.floordiv, side.block, shape)) for side in (refusal.first, refusal.second)]
    named = [at for at in named if at and all(n < count for n, count in zip(at, counts, strict=True))]
    most = max(threads // math.prod((*launch.block, *shape)), len({*named}), 1)
    near = [tuple(min(int(axis == k), count - 1) for k, count in enumerate(counts)) for axis in (3, 0, 1, 2)]
    first = (
        (n % counts[0], n // counts[0] % counts[1], n // (counts[0] * counts[1]))
        for n in range(min(most, math.prod(counts)))
    )
    chosen = list(dict.fromkeys([*named, *near, tuple(count - 1 for count in counts), *first]))[:most]
    ranks = [rank[::-1] for rank in itertools.product(*map(range, shape[::-1]))]
    return [
        tuple(n * size + k for n, size, k in zip(at, shape, rank, strict=True))
        for at in sorted(chosen, key=lambda at: at[::-1])
        for rank in ranks
    ]


class Filling:
    """One choice of what the arguments hold. The first few give every array one pattern, and the rest a mixture."""

    PATTERNS = ("zeros", "ones", "iota", "small", "signed", "negative", "large", "compared", "fractions", "extreme")

    def __init__(self, number: int, compared: Sequence[evaluate.Number]) -> None:
        self._number, self._compared = number, compared or [2]

    def scalars(self, launch: TrialLaunch) -> TrialLaunch:
        """Floats that are passed by value count as contents."""
        draw, plain = random.Random(self._number), self._number < len(_FLOATS)
        floats = {
            x: evaluate.convert(x.type, _FLOATS[self._number] if plain else draw.choice([*_FLOATS, *self._compared]))
            for x in launch.inputs
            if x.type.is_float
        }
        return launch._replace(inputs={**launch.inputs, **floats})

    def __call__(self, place: ir.Place, indices: Sequence[Vector], kind: Scalar) -> Lanes:
        array = place.array
        seed = 1009 * self._number + 31 * (array.parameter or 0) + place.offset
        pattern = self.PATTERNS[
            self._number if self._number < len(self.PATTERNS) else _mixed(seed) % len(self.PATTERNS)
        ]
        iota: Vector = sum((index.astype(np.int64) * 7**k for k, index in enumerate(indices[::-1])), np.zeros(1, int))
        noise = _mixed(iota + (seed << 32))
        if array.claim:
            values = _claimed(array.claim, self.PATTERNS.index(pattern), iota, noise, kind)
            return lanes.exact(values.astype(kind.dtype), values > kind.high)
        if pattern == "compared":
            # Half of these fillings have one value throughout, which more threads agree on.
            factors = (1 - 2**-6, 1 + 2**-6) if kind.is_float else ()
            near = np.array([y for x in self._compared for y in (x, x + 1, x - 1, *(x * k for k in factors))])
            values = near[(noise if self._number % 2 else noise * 0 + _mixed(seed + 1)) % len(near)]
        elif pattern == "extreme":
            ends = [math.inf, -math.inf, math.nan, 1e30, -1e30] if kind.is_float else [kind.low, kind.high, 0, 1]
            values = np.array(ends, float if kind.is_float else kind.dtype)[noise % len(ends)]
        else:
            makers: dict[str, Callable[[], Vector]] = {
                "zeros": lambda: iota * 0,
                "ones": lambda: iota * 0 + 1,
                "iota": lambda: iota,
                "small": lambda: noise % 4,
                "signed": lambda: noise % 9 - 4,
                "negative": lambda: iota * 0 - 1,
                "large": lambda: noise % 1000,
                "fractions": lambda: noise % 16 / 16 if kind.is_float else noise,
            }
            values = makers[pattern]()
        return lanes.exact(evaluate.convert_array(kind, values))


def _claimed(claim: str, variant: int, iota: Vector, noise: Vector, kind: Scalar) -> Vector:
    """Contents of which a claim holds. They may be too great for the type, if a shorter array's would not be."""
    if claim == "offsets":
        step = (1, 2, 0, 3, 40)[variant % 5]
        return np.asarray(np.minimum(iota * step + noise % (step + 1) * (variant > 2), min(kind.high, Scalar.I64.high)))
    values: Vector = (iota, iota ^ 1, 2 * iota, iota ^ 31, iota + 1)[variant % 5]
    return np.where((variant >= 5) & (kind.low < 0) & (noise % 2 == 0), -1, values)


def _mixed(x: Vector | int) -> Vector:
    """31 bits that look random."""
    bits = np.asarray(x).astype(np.uint64) + np.uint64(1)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        bits = bits * np.uint64(factor)
        bits = bits ^ bits >> np.uint64(29)
    return (bits >> np.uint64(33)).astype(np.int64)
