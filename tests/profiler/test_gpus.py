"""Which code a profile is of, how it fills the GPU, and profiles that run nothing."""

import itertools
import mmap
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import oxide as ox
from oxide import DeviceBuffer, DisjointSlice, MutSlice, f16, f32, library
from oxide.errors import ArgumentError
from oxide.library import tilings
from oxide.profiler import GPUS, Gpu
from oxide.target import ARCHITECTURES
from tests.runtime.samples import add, increment, ones, warm, zeros
from tests.standin import build


@pytest.fixture(autouse=True)
def cpu():
    with ox.Device("cpu", sanitize=False, arch="sm_90") as device:
        yield device


def test_the_named_gpus_code_runs_on_buffers_that_were_made_before(cpu, monkeypatch):
    a, instructions = DeviceBuffer.from_host(np.ones((64, 64), f16)), {}
    monkeypatch.setattr(tilings, "choose", lambda choices, *rest: tilings.priced(choices[0], 1, *rest))
    for gpu in ("H100", "T4", "A100", "H100"):
        with ox.profile(gpu) as found:
            for _ in range(4):
                product = library.matmul(a, a)
        (kernel,) = found.kernels
        assert kernel.launches == 4 and (product.to_host() == 64).all()
        assert ("wgmma" in kernel.compiled.ptx) == (gpu == "H100")
        assert bool(found.total.tensor_operations) == (gpu != "T4")
        assert instructions.setdefault(gpu, found.total.instructions) == found.total.instructions
    assert len(set(instructions.values())) == 3 and cpu.arch == "sm_90"


def test_code_that_was_loaded_for_one_gpu_is_not_used_for_another():
    x, seen = zeros(), np.zeros(1, np.int32)
    for name, gpu in GPUS.items():
        with ox.profile(name, run=False) as planned:
            increment[1, 8](x)
        assert [(kernel.compiled.arch, kernel.estimate.gpu) for kernel in planned.kernels] == [(gpu.arch, gpu)]
    for name, arch in (("H100", 900), ("T4", 750)):
        with ox.profile(name) as found:
            found.run_cuda("__global__ void k(int* out) { *out = __CUDA_ARCH__; }", ox.LaunchConfig(1, 1), seen)
        assert seen[0] == arch


def test_every_architecture_has_a_gpus_figures():
    assert {gpu.arch for gpu in GPUS.values()} == {f"sm_{number}" for number in ARCHITECTURES}


def test_the_named_gpus_limits_hold():
    @ox.kernel
    def roomy(out: MutSlice[f32]) -> None:
        out[0] = len(ox.DynamicSharedArray(f32))

    launch = warm(roomy[1, 1, None, 100 << 10], zeros())
    with ox.profile("T4"), pytest.raises(ox.LaunchError, match="limit is 65536"):
        launch(zeros())


@pytest.mark.parametrize("options", [{"arch": "sm_80"}, {"sanitize": True}])
@pytest.mark.parametrize("outside", [False, True])
def test_any_cpu_device_is_counted(options, outside):
    device = ox.Device("cpu", **options)
    with ox.profile() as plain:
        library.map(lambda v: v + 1, ones(4096))
    with device:
        x = ones(4096)
    found = ox.profile()
    with device if outside else found, found if outside else device:
        library.map(lambda v: v + 1, x, out=(y := zeros(4096)))
        increment.forall(4096)(y)
    first, second = found.kernels
    assert first.total[2:] == plain.total[2:] and second.name == "increment" and (y.to_host() == 3).all()
    assert first.compiled.arch == first.estimate.gpu.arch == device.arch


def test_the_sanitizer_still_reports_in_a_profile():
    with ox.Device("cpu", sanitize=True), ox.profile(), pytest.raises(ox.SanitizerError):
        increment[1, 8](DeviceBuffer.empty(8, f32))


def test_a_profile_that_runs_nothing_changes_nothing():
    x, out, counts = ones(1 << 20), zeros(1 << 20), DeviceBuffer.from_host(np.full(4, 7))
    launch = warm(add.forall(len(x)), x, x, zeros(1 << 20))
    with ox.Graph() as graph:
        increment[1, 8](out)
    with ox.profile(run=False) as found:
        add[1, 256](x, x, out)
        for _ in range(3):
            launch(x, x, out)
        graph.replay()
        library.histogram(np.ones(8), 4, (0, 1), out=counts)
        library.map(lambda v: v, x[:6].reshape(2, 3), out=out[:8].reshape(2, 4)[:, :3])
        x[::2] = 5
        ox.synchronize()
    assert not out.to_host().any() and (counts.to_host() == 7).all() and x.to_host()[:2].tolist() == [5, 1]
    assert sum(kernel.launches for kernel in found.kernels if kernel.name == "add") == 4
    assert max((kernel.blocks, kernel.threads) for kernel in found.kernels) == (4096, 256)
    assert [*dict.fromkeys(kernel.name for kernel in found.kernels)] == [
        *("add", "increment", "count_in_bins", "map_rows", "strided copy")
    ]
    assert "4,096 blocks of 256 threads" in str(found) and not found.kernels[0].lines


def test_a_profile_that_runs_nothing_takes_buffers_larger_than_memory():
    small, side = zeros(), 1 << 19
    with ox.profile(run=False) as found:
        a = DeviceBuffer.zeroed((side, side), f16)
        a.fill(1)
        product = library.matmul(a, a.copy())
        x = DeviceBuffer.empty(1 << 37, f32)[:8]
        x.copy_from(small)
        for _ in range(4):
            increment[1, 8](x)
        with pytest.raises(ArgumentError, match="does not fit"):
            small.copy_from(x)
    assert product.shape == (side, side) and found.kernels[-1].launches == 4
    warm(increment[1, 8], small)
    for use in (x.to_host, x.copy, x.__dlpack__, lambda: x.fill(0), lambda: increment[1, 8](x)):
        with pytest.raises(MemoryError, match="run=False"):
            use()


def test_zeros_take_no_memory_in_a_profile_that_runs_nothing():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    used, before = ones(100_003), resident()
    with ox.profile(run=False):
        large = DeviceBuffer.zeroed(1 << 28, f32)
        used[:-1].fill(0)
    assert resident() - before < large.nbytes // 4 and not large[-9:].to_host().any()
    assert np.flatnonzero(used.to_host()).tolist() == [100_002]


def test_each_kernel_of_a_source_has_its_own_figures():
    source = """
        __global__ void small(float* x) { *x = 1; }
        __global__ void large(float* x) { __shared__ float s[999]; s[threadIdx.x] = 1; __syncthreads(); *x = s[5]; }"""
    with ox.profile(run=False) as found:
        for name in ("small", "large"):
            found.run_cuda(source, ox.LaunchConfig(1, 32), zeros(), name=name)
    assert [kernel.compiled.shared_bytes for kernel in found.kernels] == [0, 3996]
    assert all(kernel.compiled.registers for kernel in found.kernels)


def test_hand_written_code_must_assemble_for_the_named_gpu():
    def source(instruction):
        return f'__global__ void k(float* x) {{ asm volatile("{instruction};"); *x = 1; }}'

    x, launch = zeros(), ox.LaunchConfig(1, 128)
    with ox.profile("T4") as found, pytest.raises(ox.OxideError, match="sm_80 or higher"):
        found.run_cuda(source("cp.async.wait_all"), launch, x)
    assert not found.kernels
    with ox.profile("H100") as found:
        found.run_cuda(source("wgmma.fence.sync.aligned"), launch, x)
    assert "sm_90a" in str(found) and x.to_host()[0] == 1


def test_what_waits_for_a_result_is_refused_when_nothing_runs():
    x = ones()
    for action in (
        *(x.to_host, x.__dlpack__, ox.download(x).sync),
        lambda: ox.PinnedBuffer(8, f32).copy_from(x),
        lambda: increment[1, 8](np.zeros(8, np.float32)),
        lambda: library.sum(x, out=np.zeros((), np.float32)),
        lambda: library.compact(x, lambda v: v > 0),
        lambda: ox.experimental.autotune(increment, block=[32, 96]).forall(8)(x),
    ):
        with ox.profile(run=False), pytest.raises(ArgumentError, match="run=False"):
            action()


def test_names_and_files_are_the_users(tmp_path):
    (path := tmp_path / "größe 核.py").write_text(
        "import oxide as ox\n@ox.kernel\ndef größe_核(x: ox.MutSlice[ox.f32]) -> None:\n"
        "    ox.atomic.add(x, ox.thread.idx.x % 3, ox.math.sin(ox.f32(len(x))))\n"
    )
    names = {}
    exec(compile(path.read_text(), str(path), "exec"), names)
    with ox.profile() as found, pytest.raises(IndexError):
        zeros(8)[::2].fill(1)
        names["größe_核"][1, 32](np.zeros(2, np.float32))
    copy, kernel = found.kernels
    assert kernel.name == "größe_核" and {line.filename for line in kernel.lines} == {"", str(path)}
    assert all(line.text for line in copy.lines) and os.getcwd() not in str(found)


def test_a_launch_that_leaves_the_gpu_idle_is_warned_of():
    for blocks, warned in ((4, True), (132, False)):
        with ox.profile(run=False) as found:
            increment[blocks, 1024](zeros())
        assert ("GPU idle" in " ".join(str(found).split())) == warned
        assert (found.kernels[0].blocks_per_sm, found.kernels[0].waves) == (2, blocks / 264)


def test_spills_are_warned_of():
    @ox.kernel
    def hungry(out: DisjointSlice[f32], n: int) -> None:
        held, i = ox.LocalArray(f32, 96), ox.thread.index_1d()
        for _ in range(n):
            for j in ox.unroll(range(96)):
                held[j] = held[j] * out[i] + held[(j + 1) % 96] + 1
        out[i] = held[0]

    for threads in (128, 1024):
        with ox.profile(run=False) as found:
            hungry[1, threads](zeros(1024), 3)
        assert ("spill" in str(found)) == bool(found.kernels[0].compiled.spilled_bytes) == (threads == 1024)


def test_a_gpu_of_an_unknown_architecture_is_refused():
    with pytest.raises(ArgumentError, match="choose from sm_75"):
        ox.profile(Gpu("new", 1, 1, 1, 1, 1, arch="sm_120"))


def test_a_cooperative_grid_is_limited_as_on_the_gpu():
    @ox.kernel(block=1024)
    def meet() -> None:
        ox.grid.sync()

    with ox.Device("cpu", arch="sm_75"), pytest.raises(ox.LaunchError, match="at most 72 blocks"):
        meet[73, 1024]()


_ORACLE = """
#include <cstdio>
#include <cuda_occupancy.h>
int main() {
    cudaOccDeviceProp gpu; cudaOccFuncAttributes kernel; cudaOccDeviceState state; cudaOccResult result;
    int arch, warps, threads; size_t shared;
    while (scanf("%d %d %zu %zu %d %d %zu", &arch, &warps, &gpu.sharedMemPerBlockOptin, &gpu.reservedSharedMemPerBlock,
                 &threads, &kernel.numRegs, &shared) == 7) {
        gpu.computeMajor = arch / 10, gpu.computeMinor = arch % 10, gpu.maxThreadsPerMultiprocessor = 32 * warps;
        gpu.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024, gpu.warpSize = 32, gpu.numSms = 1;
        gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536, gpu.sharedMemPerBlock = 48 << 10;
        gpu.sharedMemPerMultiprocessor = gpu.sharedMemPerBlockOptin + gpu.reservedSharedMemPerBlock;
        kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN, kernel.maxDynamicSharedSizeBytes = gpu.sharedMemPerBlockOptin;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, threads, shared)) return 1;
        printf("%d\\n", result.activeBlocksPerMultiprocessor);
    }
}
"""


def test_occupancy_is_that_of_nvidias_calculator(tmp_path):
    command = ["c++", "-x", "c++", "-", "-I", build._header().parent, "-o", tmp_path / "oracle"]
    subprocess.run(command, input=_ORACLE, text=True, check=True)
    sizes = itertools.product((1, 33, 96, 160, 256, 384, 1024), (8, 33, 40, 72, 168, 255), (0, 1, 5000, 32641, 65536))
    cases = list(itertools.product(ARCHITECTURES.items(), sizes))
    rows = [(arch, gpu.warps, gpu.shared_bytes, gpu.system_bytes, *launch) for (arch, gpu), launch in cases]
    text = "\n".join(" ".join(map(str, row)) for row in rows)
    answers = subprocess.run([tmp_path / "oracle"], input=text, capture_output=True, text=True, check=True).stdout
    assert [gpu.blocks_per_multiprocessor(*launch) for (_, gpu), launch in cases] == [*map(int, answers.split())]
