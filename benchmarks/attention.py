"""`library.attention`: its machine code and, on a GPU that torch can use, its time beside torch's and Triton's."""

import contextlib
import functools
import importlib.util
import math
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import oxide as ox
from benchmarks import sass, tensor_cores
from benchmarks.harness import Result, deadline, is_stand_in, milliseconds_each, unless_rehearsed
from oxide import DeviceBuffer, library
from oxide.devices import cuda
from oxide.library import attention_plans
from oxide.profiler import KernelProfile

MOST_INSTRUCTIONS = 260
"""For each 64 keys."""
TFLOPS = 550
"""On an H100, for `LONG`."""


class Problem(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    causal: bool = False
    features: int = 128

    def __str__(self) -> str:
        heads = f"{self.batch} x {self.heads} heads" + f" on {self.key_heads}" * (self.key_heads < self.heads)
        return f"bf16 attention, {heads}, {self.queries} x {self.keys}" + ", causal" * self.causal

    @property
    def shapes(self) -> list[tuple[int, int, int, int]]:
        """Of `q`, `k`, `v` and the result."""
        q, k = (self.heads, self.queries), (self.key_heads, self.keys)
        return [(self.batch, *middle, self.features) for middle in (q, k, k, q)]


LONG = Problem(2, 16, 16, 8192, 8192)
DECODING = Problem(1, 32, 8, 1, 32768)
PROBLEMS = [
    LONG,
    LONG._replace(causal=True),
    DECODING,
    Problem(64, 32, 8, 1, 4096),
    Problem(8, 16, 16, 2048, 2048),
    Problem(16, 16, 16, 1024, 1024, causal=True),
]


class MainLoop(NamedTuple):
    instructions: float
    """For each 64 keys, in a step that masks none of them."""
    with_mask: float
    exponentials: int
    overlapped: int
    """The exponentials that are issued while a `wgmma` is in flight."""


def planned(problem: Problem, gpu: str = "H100") -> KernelProfile:
    """The first kernel that would run. None does."""
    with ox.Device("cpu"):
        q, k, v, out = (DeviceBuffer.empty(shape, ox.bf16) for shape in problem.shapes)
        with ox.profile(gpu=gpu, run=False) as found:
            library.attention(q, k, v, problem.causal, out=out)
    return found.kernels[0]


def main_loop(lines: list[str]) -> MainLoop:
    """Of a listing for sm_90. The mask is the code that a branch skips, and that has `-INF` but no exponential."""
    products = [at for at, line in enumerate(lines) if "HGMMA" in line]
    labels = ((at, re.search(r"\bBRA\b.*(\.L\w+)", line)) for at, line in enumerate(lines))
    branches = [(at, lines.index(f"{label[1]}:")) for at, label in labels if label]
    end, start = min((at, to) for at, to in branches if to < products[0] and products[-1] < at)
    skipped = (lines[at + 1 : to] for at, to in branches if start < at < to < end)
    masks = [part for part in skipped if "-INF" in "".join(part) and not re.search("MUFU|HGMMA", "".join(part))]
    total, mask = (
        sum(not x.endswith(":") for x in part) for part in (lines[start : end + 1], max([[], *masks], key=len))
    )
    exponentials = overlapped = 0
    is_flying = False
    for line in lines[start:end]:
        is_flying = "HGMMA" in line or (is_flying and not re.search(r"DEPBAR.LE gsb0, 0x0", line))
        exponentials += "MUFU.EX2" in line
        overlapped += "MUFU.EX2" in line and is_flying
    keys = int(re.findall(r"HGMMA\.64x(\d+)x", lines[products[0]])[0])
    return MainLoop((total - mask) * 64 / keys, total * 64 / keys, exponentials, overlapped)


def _schedule(overlaps: bool) -> Any:
    return mock.patch.object(attention_plans, "_WORTH_OVERLAPPING", 0 if overlaps else 1 << 62)


def race(device: str, problems: Sequence[Problem], rounds: int = 3, repeats: int = 10) -> Iterator[Result]:
    """Every result is checked against torch's. The contenders take turns, so that none has the cooler card.

    `device` is torch's. With `cpu`, oxide gets copies of the tensors on its current device, and Triton stays out.
    """
    import torch

    wait, end = torch.cuda.synchronize if device == "cuda" else ox.synchronize, deadline()
    sdpa = functools.partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    for problem in problems:
        if time.monotonic() > end:
            print(f"  out of time, from {problem} on")
            return
        tensors = [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in problem.shapes]
        *operands, out = (
            x if device == "cuda" else DeviceBuffer.from_host(x.float().numpy().astype(ox.bf16)) for x in tensors
        )
        ours = functools.partial(library.attention, *operands, problem.causal, out=out)
        rivals = {"torch": functools.partial(sdpa, *tensors[:3], is_causal=problem.causal)}
        is_decoding = problem.queries == 1
        if device == "cuda" and not is_decoding and importlib.util.find_spec("triton"):
            from benchmarks.contenders import triton_attention

            rivals["Triton"] = functools.partial(triton_attention.attention, *tensors[:3], problem.causal)
        expected = rivals["torch"]()
        agrees = functools.partial(
            torch.testing.assert_close, expected=expected, rtol=2e-2, atol=2e-2 * float(expected.abs().max())
        )
        schedules = {} if is_decoding else {"the simple schedule": False, "the overlapped schedule": True}
        times: dict[str, list[float]] = {name: [] for name in ("oxide", *schedules, *rivals)}
        for _ in range(rounds):
            for name in ("oxide", *schedules):
                out.fill_(torch.nan) if device == "cuda" else out.fill(torch.nan)
                with _schedule(schedules[name]) if name in schedules else contextlib.nullcontext():
                    times[name].append(milliseconds_each(ours, wait, repeats))
                agrees(out if device == "cuda" else torch.from_numpy(out.to_host().astype(ox.f32)).bfloat16())
            for name, work in rivals.items():
                agrees(work())
                times[name].append(milliseconds_each(work, wait, repeats))
        best = {name: min(found) for name, found in times.items()}
        for name in rivals:
            yield Result(str(problem), best["oxide"], "ms", best[name], name, best[name] if name == "Triton" else None)
        for name in schedules:
            yield Result(f"{problem}, by {name}", best[name], "ms", best["oxide"], "the one chosen")
        if problem == LONG:
            goal = 4 * math.prod(problem.shapes[0]) * problem.keys / TFLOPS / 1e9
            yield Result(str(problem), best["oxide"], "ms", goal, f"{TFLOPS} TFLOP/s", goal)


def _times() -> Iterator[Result]:
    if not (importlib.util.find_spec("torch") and cuda.device_count()):
        print("  skipped: the times, which need a GPU and torch")
        return
    with ox.Device("cuda:0"):
        tiny = [Problem(1, 2, 1, 70, 70, True, 32), Problem(1, 2, 1, 1, 300, False, 32)]
        results = race("cpu", tiny, 1, 1) if is_stand_in("cuda:0") else race("cuda", PROBLEMS)
        yield from unless_rehearsed("cuda:0", results)


def _machine_code() -> Iterator[Result]:
    for problem, overlaps in ((LONG, True), (LONG._replace(causal=True), True), (LONG, False)):
        with contextlib.nullcontext() if overlaps else _schedule(False):
            code = tensor_cores.code_of(planned(problem).compiled)
        loop, title = main_loop(code.everything), f"{problem}, sm_90" + ", the simple schedule" * (not overlaps)
        yield Result(f"{title}: for 64 keys", loop.instructions, "instructions", limit=MOST_INSTRUCTIONS)
        yield Result(f"{title}: for 64 keys at an edge", loop.with_mask, "instructions")
        idle = f"{title}: of {loop.exponentials} exponentials, those beside no product"
        yield Result(idle, loop.exponentials - loop.overlapped, "instructions", limit=0 if overlaps else None)
        yield Result(f"{title}: spills", code.spilled_bytes, "bytes", limit=0)
        yield Result(f"{title}: the assembler's warnings", len(code.warnings), "lines", limit=0)


def run() -> Iterator[Result]:
    yield from _times()
    kernel = planned(DECODING)
    yield Result(f"{DECODING}, on an H100", kernel.blocks, "blocks", kernel.blocks / kernel.waves, "those that fit")
    if sass.disassembler():
        yield from _machine_code()
    else:
        print("  skipped: the machine code, since nvdisasm is missing")
