"""`library.matmul` on the tensor cores: its machine code beside Triton's, and on a GPU its time beside cuBLAS's."""

import functools
import importlib.util
import lzma
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import oxide as ox
from benchmarks import sass
from benchmarks.harness import Result, deadline, is_stand_in, milliseconds_each, unless_rehearsed
from oxide import DeviceBuffer, library
from oxide.compiler import nvrtc
from oxide.devices import cuda
from oxide.library import tensor_product, tilings
from oxide.profiler import KernelProfile

MOST_EPILOGUE, LEAST_BUSY, LEAST_IN_FLIGHT = 200, 0.85, 3e6
TYPES: dict[str, tuple[Any, Any]] = {
    "bf16": (ox.bf16, ox.bf16),
    "fp8": (ox.f8e4m3, ox.f32),
    "int8": (ox.i8, ox.i32),
    "tf32": (ox.f32, ox.f32),
}
"""Of the factors and of the result."""


class Product(NamedTuple):
    """`x @ w.T`, as in a linear layer."""

    m: int
    n: int
    k: int
    type: str = "bf16"

    def __str__(self) -> str:
        return f"{self.type} {self.m} x {self.n} x {self.k}"


CUBES = [Product(side, side, side) for side in (4096, 8192)]
OTHER_TYPES = [Product(4096, 4096, 4096, name) for name in TYPES if name != "bf16"]
LAYERS = [
    # Llama 3 8B: queries, keys and values; the attention's output; gate and up; down; the vocabulary.
    *(Product(m, 6144, 4096) for m in (1, 64, 2048)),
    *(Product(m, 4096, 4096) for m in (16, 256)),
    *(Product(m, 28672, 4096) for m in (8, 512, 8192)),
    *(Product(m, 4096, 14336) for m in (1, 128, 4096)),
    Product(32, 128256, 4096),
    # Llama 3 70B: queries, keys and values; down.
    *(Product(m, 10240, 8192) for m in (4, 1024)),
    Product(64, 8192, 28672),
    # Llama 2 7B's up, Qwen2 7B's down, and GPT-2's up, down and vocabulary.
    Product(512, 11008, 4096),
    Product(2048, 3584, 18944),
    Product(8192, 3072, 768),
    Product(1024, 768, 3072),
    Product(512, 50257, 768),
]
_BALANCE = 295
"""An H100's operations in bf16 for each byte of its memory's bandwidth."""


class Code(NamedTuple):
    loop: list[str]
    """The shortest loop that holds every tensor-core instruction."""
    epilogue: list[str]
    """From there to the end of the loop round it, if there is one."""
    registers: int
    spilled_bytes: int
    warnings: list[str]
    """The assembler's, such as that it has serialised `wgmma`."""
    everything: list[str]

    def count(self, name: str) -> int:
        return sum(bool(re.search(rf"\b{re.escape(name)}", line)) for line in self.loop)


def _loops(lines: list[str]) -> tuple[list[str], list[str]]:
    products = [at for at, line in enumerate(lines) if re.search(r"\b[HQI]G?MMA", line)]
    branches = [(at, found[1]) for at, line in enumerate(lines) if (found := re.search(r"\bBRA\b.*(\.L\w+)", line))]
    loops = [(lines.index(f"{label}:"), end) for end, label in branches]
    # What follows the last exit is the slow paths of the waits, which jump back.
    last = max(at for at, line in enumerate(lines) if "EXIT" in line)
    around = sorted((end, start) for start, end in loops if start < products[0] and products[-1] < end < last)
    (end, start), (outer, _) = around[0], around[-1]
    loop, epilogue = lines[start : end + 1], lines[end + 1 : outer + 1]
    return [line for line in loop if not line.endswith(":")], [line for line in epilogue if not line.endswith(":")]


def code_of(kernel: ox.CompiledKernel) -> Code:
    lines, log = sass.listing(kernel.cubin), nvrtc.compile_cuda(kernel.cuda_source, kernel.arch).log
    return Code(
        *_loops(lines),
        int(re.findall(r"Used (\d+) registers", log)[0]),
        sum(map(int, re.findall(r"(\d+) bytes (?:spill|stack)", log))),
        [line for line in log.splitlines() if line.startswith("ptxas") and re.search("warning|Loss|serializ", line)],
        lines,
    )


def tritons_loop(name: str) -> list[str]:
    """For the same tile, by TMA. `scripts/triton-fixtures` made it."""
    path = Path(__file__).with_name("triton_cubins") / f"{name}.cubin.xz"
    return _loops(sass.listing(lzma.decompress(path.read_bytes())))[0]


def planned(product: Product, gpu: str = "H100", transposed: str = "b", **options: Any) -> KernelProfile:
    """The first kernel that would run. None does."""
    (m, n, k, _), (factor, result) = product, TYPES[product.type]
    with ox.Device("cpu"):
        a = DeviceBuffer.empty((k, m), factor).T if "a" in transposed else DeviceBuffer.empty((m, k), factor)
        b = DeviceBuffer.empty((n, k), factor).T if "b" in transposed else DeviceBuffer.empty((k, n), factor)
        with ox.profile(gpu=gpu, run=False) as found:
            library.matmul(a, b, tf32=True, out=DeviceBuffer.empty((m, n), result), **options)
    return found.kernels[0]


def occupancy(product: Product) -> tuple[float, int]:
    """The share of an H100's multiprocessors that are busy over all the waves, and the bytes of `w` in flight."""
    m, n, k, _ = product
    if m > 1:
        tiling = tilings.choose(tilings.configs(2, tilings.HOPPER), (1, m, n, k), 2, 132)
        _, _, columns, depth, stages, cluster, _ = tiling.config
        ahead = min(stages - 1, -(-k // depth // tiling.parts))
        return tiling.busy, tiling.blocks * ahead * columns // cluster * depth * 2
    kernel = planned(product)
    loads = max(sum("LDG.E.128" in line for line in loop) for loop in sass.innermost_loops(kernel.compiled.cubin))
    # Half of the loads are the vector's.
    resident = min(kernel.blocks, 132 * kernel.blocks_per_sm) * kernel.threads
    return kernel.blocks / (-(-kernel.blocks // 132) * 132), resident * loads // 2 * 16


_FIRST_CALL = """
import time
import oxide as ox
from oxide import library
from oxide.compiler import nvrtc

def timed(*arguments, run=nvrtc._run):
    global inside
    started = time.process_time()
    made = run(*arguments)
    inside += time.process_time() - started
    return made

inside, nvrtc._run = 0, timed
with ox.Device("cpu"):
    a = ox.DeviceBuffer.empty((4096, 4096), ox.bf16)
    started = time.process_time()
    with ox.profile(gpu="H100", run=False) as found:
        library.matmul(a, a)
    found.kernels[0].compiled.cubin
    print(time.process_time() - started, inside)
"""


def _first_call() -> Result:
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "OXIDE_CACHE_DIR": folder}
        total, inside = map(
            float, subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment).split()
        )
    return Result("first bf16 matmul, on a cold cache", total, "CPU s", inside, "NVRTC's part", 2 * inside)


def _replayed(work: Callable[[], object]) -> Callable[[], object]:
    work()
    with ox.Graph() as graph:
        work()
    return graph.replay


def _contenders(device: str, product: Product) -> tuple[Callable[[], object], Callable[[], object]]:
    """oxide's call and torch's, once their last rows have been compared. With `cpu`, oxide gets copies."""
    import torch

    (m, n, k, name), (factor, result) = product, TYPES[product.type]
    a, b = (torch.randint(-2, 3, (rows, k), device=device, dtype=torch.int8) for rows in (m, n))
    kind = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn, "int8": torch.int8, "tf32": torch.float32}[name]
    # Random fractions draw more power than small integers do, and so slow the card as real weights would.
    a, b = (x if name == "int8" else (x * torch.rand(x.shape, device=device)).to(kind) for x in (a, b))
    one = torch.ones((), device=device)
    torch.backends.cuda.matmul.allow_tf32 = True
    multiply = {
        "fp8": functools.partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.float32),
        "int8": torch._int_mm,
    }.get(name, torch.mm)
    theirs = functools.partial(multiply, a, b.T)  # type: ignore[arg-type, unused-ignore]
    x, w = (DeviceBuffer.from_host(t.view(torch.uint8).cpu().numpy().view(np.dtype(factor))) for t in (a, b))
    ours = functools.partial(library.matmul, x, w.T, tf32=True, out=DeviceBuffer.empty((m, n), result))
    found = torch.from_numpy(ours()[-256:].to_host().astype(np.float32))
    torch.testing.assert_close(found, theirs()[-256:].float().cpu(), rtol=2e-2, atol=2e-2 * k**0.5)
    return ours, theirs


def _simpler(config: tilings.TileConfig) -> dict[str, tilings.TileConfig]:
    return {
        "no multicast": config._replace(cluster=1),
        "a block for each tile, no producer": config._replace(cluster=1, persistent=False),
        "128 x 128": config._replace(columns=128, stages=6),
    }


def race(
    device: str, products: Sequence[Product], share: float | None, variants: bool = False, repeats: int = 10
) -> Iterator[Result]:
    """The two take turns, so that neither has the cooler card. oxide's call is replayed as a graph.

    `device` is torch's, and `share` is how much of cuBLAS's speed each must reach. `variants` times simpler schedules.
    """
    import torch

    wait, end = torch.cuda.synchronize if device == "cuda" else ox.synchronize, deadline()
    for product in (product for product in products if time.monotonic() < end):
        ours, theirs = _contenders(device, product)
        works = _replayed(ours), theirs
        times = [[milliseconds_each(work, wait, repeats) for work in works] for _ in range(3)]
        mine, cublas = map(min, zip(*times, strict=True))
        yield Result(str(product), mine, "ms", cublas, "cuBLAS", share and cublas / share)
        best = tilings.configs(np.dtype(TYPES[product.type][0]).itemsize, int(ox.Device().arch[3:]))[0]
        for name, config in _simpler(best).items() if variants else ():
            with mock.patch.object(tensor_product.tilings, "configs", return_value=(config,)):
                work = _replayed(ours)
            yield Result(f"{product}, {name}", milliseconds_each(work, wait, repeats), "ms", cublas, "cuBLAS")


def _races(device: str, cubes: list[Product], others: list[Product], layers: list[Product]) -> Iterator[Result]:
    yield from race(device, cubes, 0.95, variants=True)
    yield from race(device, others, 0.85)
    ratios = []
    for result in race(device, layers, None):
        ratios.append(result.value / (result.baseline or 1))
        yield result
    name = f"time of {len(ratios)} layers over cuBLAS's, geometric mean"
    if ratios:
        yield Result(name, statistics.geometric_mean(ratios), "x", limit=1 / 0.9)


def _times() -> Iterator[Result]:
    if not (importlib.util.find_spec("torch") and cuda.device_count()):
        print("  skipped: the times, which need a GPU and torch")
        return
    with ox.Device("cuda:0"):
        if is_stand_in("cuda:0"):
            small = [Product(32, 64, 64, name) for name in TYPES]
            yield from unless_rehearsed("cuda:0", _races("cpu", small[:1], small[2:], [Product(1, 64, 64)]))
        else:
            yield from _races("cuda", CUBES, OTHER_TYPES, LAYERS)


def _assembled(title: str, code: Code) -> Iterator[Result]:
    yield Result(f"{title}: spills", code.spilled_bytes, "bytes", limit=0)
    yield Result(f"{title}: the assembler's warnings", len(code.warnings), "lines", limit=0)


def run() -> Iterator[Result]:
    yield from _times()
    for product in CUBES + OTHER_TYPES:
        code, triton = code_of(planned(product).compiled), len(tritons_loop(product.type))
        name = f"{product}: main loop, with {sum('GMMA.' in line for line in code.loop)} wgmma"
        yield Result(name, len(code.loop), "instructions", triton, "Triton", triton)
        drains = sum("DEPBAR.LE gsb0, 0x0" in line for line in code.loop)
        yield Result(f"{product}: waits in it that drain the tensor cores", drains, "", limit=0)
        yield from _assembled(str(product), code)
        if product in CUBES:
            yield Result(f"{product}: epilogue", len(code.epilogue), "instructions", limit=MOST_EPILOGUE)
    fused = planned(CUBES[0], beta=1, activation=library.gelu)
    yield from _assembled(f"{CUBES[0]} with beta and gelu", code_of(fused.compiled))
    ampere = code_of(planned(CUBES[0], "A100", transposed="").compiled)
    yield Result(f"{CUBES[0]} on sm_80: main loop, with {ampere.count('HMMA')} HMMA", len(ampere.loop), "instructions")
    yield from _assembled(f"{CUBES[0]} on sm_80", ampere)
    for product in LAYERS:
        (m, n, k, _), (busy, in_flight) = product, occupancy(product)
        yield Result(f"{product}: idle multiprocessors", 100 * (1 - busy), "%", limit=100 * (1 - LEAST_BUSY))
        if m * n * k / (m * n + (m + n) * k) < _BALANCE:
            name = f"{product}: 3 MB over the {in_flight / 1e6:.1f} in flight"
            yield Result(name, LEAST_IN_FLIGHT / in_flight, "x", limit=1)
    yield _first_call()
