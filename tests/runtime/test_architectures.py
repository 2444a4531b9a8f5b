"""Devices of different architectures, clusters, and shared memory that oxide reserves."""

import pickle

import hypothesis
import numpy as np
import pytest

import oxide as ox
from oxide import DeviceBuffer, DisjointSlice, i32
from oxide.compiler import nvrtc
from oxide.errors import ArgumentError, DriverError
from oxide.experimental import raw
from oxide.testing import launch_configs

SOURCE = "__device__ int arch() { return __CUDA_ARCH__; }"


@ox.kernel
def which(out: DisjointSlice[i32]) -> None:
    with ox.unsafe("it touches no memory"):
        out[ox.thread.index_1d()] = ox.hardware.call(i32, "arch", source=SOURCE)


@ox.kernel(block=32, cluster=4)
def clustered(out: DisjointSlice[i32]) -> None:
    if (idx := ox.thread.index_1d()) in out:
        out[idx] = ox.grid.dim.x


@ox.kernel(block=1)
def reserving(out: DisjointSlice[i32]) -> None:
    mine, first, second = ox.DynamicSharedArray(i32), raw.shared(i32, 3), raw.shared(i32, 20_000)
    if ox.block.idx.x == 0:
        for k in range(len(mine)):
            mine[k] = 100_000
        for k in range(len(second)):
            second[k] = 0
        first[2] = 10_000
        out[ox.thread.index_1d()] = len(mine) + mine[0] + first[2] + second[0] + second[19_999]


def test_the_cpu_device_runs_the_code_of_the_architecture_that_it_is_told():
    launch = which[1, 1]
    for arch in (75, 86, 90):
        with ox.Device("cpu", arch=f"sm_{arch}") as device:
            out = DeviceBuffer.empty(1, i32)
            assert launch.compile(out).arch == which.compile().arch == device.arch == f"sm_{arch}"
            assert ox.Device(sanitize=True).arch == device.arch
        for _ in range(3):
            launch(out)
        assert out.to_host()[0] == 10 * arch and out.device == device == pickle.loads(pickle.dumps(device))
    assert ox.Device("cpu", arch="sm_90") == ox.Device("cpu") != ox.Device("cpu", arch="sm_80")
    assert repr(ox.Device(arch="sm_80", sanitize=False)) == "Device('cpu', arch='sm_80')"
    with ox.Device("cpu", arch="sm_80"), pytest.raises(ox.LaunchError, match=r"cpu \(sm_80"):
        launch(out)


def test_the_environment_gives_its_default(monkeypatch):
    monkeypatch.setenv("OXIDE_CPU_ARCH", "sm_89")
    assert (ox.Device("cpu").arch, ox.Device("cpu", arch="sm_90").arch) == ("sm_89", "sm_90")
    monkeypatch.setenv("OXIDE_CPU_ARCH", "89")
    with pytest.raises(ArgumentError, match="OXIDE_CPU_ARCH tells the CPU device to be '89'"):
        ox.Device("cpu")


@pytest.mark.parametrize("arch", ["sm_70", "sm_90a", 80, ["sm_80"]])
def test_it_cannot_be_anything(arch):
    with pytest.raises(ArgumentError, match="it can be only sm_75, sm_80"):
        ox.Device("cpu", arch=arch)


def test_it_has_the_multiprocessors_of_its_architecture():
    assert [ox.Device("cpu", arch=arch).multiprocessors for arch in ("sm_80", "sm_90")] == [108, 132]


def test_a_gpu_has_its_own(standin):
    assert [ox.Device(f"cuda:{ordinal}").arch for ordinal in range(2)] == ["sm_90", "sm_80"]
    with pytest.raises(ArgumentError, match="only the CPU device"):
        ox.Device("cuda:0", arch="sm_80")
    with ox.Device("cuda:1"), pytest.raises(ox.CompileError, match="cluster, which needs sm_90 or newer"):
        clustered.forall(1)(np.zeros(1, np.int32))


def test_reserved_shared_memory_comes_on_top_of_the_launchs_own(device):
    if device.arch == "sm_75":
        pytest.skip("the GPU has too little shared memory")
    out, launch = DeviceBuffer.zeroed(1, i32), reserving[1, 1, None, 40]
    with ox.Graph() as graph:
        launch(out)
    for action in (*[lambda: launch(out)] * 3, graph.replay, lambda: launch.lazy(out).sync()):
        out.fill(0)
        action()
        assert out.to_host()[0] == 110_010


def test_and_counts_towards_the_architectures_limit():
    out, room = np.zeros(1, np.int32), 99 * 1024 - 81_024
    with ox.Device("cpu", arch="sm_86"):
        reserving[1, 1, None, room](out)
        with pytest.raises(ox.LaunchError, match=r"101380 bytes .* 81024 of them .* limit is 101376 on sm_86"):
            reserving[1, 1, None, room + 4](out)


def test_static_arrays_before_it_are_padded_as_ptxas_pads_them():
    @ox.kernel(block=1)
    def mixed(out: DisjointSlice[i32]) -> None:
        small, large, i = ox.SharedArray(i32, 4), raw.shared(i32, 256), ox.thread.index_1d()
        small[i % 4] = large[i % 256] = 1
        out[i] = small[out[i]] + large[out[i]]

    compiled = mixed.compile(arch="sm_90")
    assert "1024 bytes smem" in nvrtc.compile_cuda(compiled.cuda_source, compiled.arch).log
    with ox.Device("cpu", arch="sm_75"), pytest.raises(ox.LaunchError, match="needs 65540 bytes"):
        mixed[1, 1, None, 62 * 1024 + 4](np.zeros(1, np.int32))


def test_forall_rounds_up_to_whole_clusters(device):
    if int(device.arch[3:]) < 90:
        pytest.skip("the GPU has no clusters")
    out = np.zeros(129, np.int32)
    pickle.loads(pickle.dumps(clustered)).forall(len(out))(out)
    assert (out == 8).all() and clustered.forall(0).config.grid == (0, 1, 1)
    with pytest.raises(ox.LaunchError, match=r"cluster=\(4, 1, 1\), which must divide the grid.*\(6, 1, 1\)"):
        clustered[6, 32](out)


@hypothesis.given(launch_configs(clustered, 129))
def test_so_do_the_strategies(config):
    assert config.grid[0] % 4 == 0 and config.grid[0] >= 5


@pytest.mark.parametrize(
    ("cluster", "message"),
    [(16, "16 blocks, and the limit is 8"), ((3, 3), "9 blocks"), (0, "less than 1"), (2.0, "must be an integer")],
)
def test_a_bad_cluster_is_refused_by_the_decorator(cluster, message):
    with pytest.raises(ArgumentError, match=message):
        ox.kernel(cluster=cluster)


def test_clusters_need_sm_90_and_exclude_a_grid_barrier():
    with pytest.raises(ox.CompileError, match="cluster, which needs sm_90 or newer, but the target is sm_89"):
        clustered.compile(arch="sm_89")

    @ox.kernel(cluster=2)
    def both() -> None:
        ox.grid.sync()

    with pytest.raises(ox.CompileError, match="cannot sync its grid"):
        both.compile()


def test_the_stand_in_enforces_the_drivers_rules(standin):
    from oxide.devices.protocol import TensorLayout

    hopper, ampere = (ox.Device(f"cuda:{ordinal}")._context.backend for ordinal in range(2))
    layout = TensorLayout(7, (8, 4), (32,), (8, 4), (1, 1), 0, 0, 0)
    source = """
        struct __align__(64) Map { char bytes[128]; };
        extern "C" __global__ void __cluster_dims__(2, 1, 1) k(const __grid_constant__ Map map) {}
    """
    cubin, memory = nvrtc.compile_cuda(source, "sm_90a").cubin, hopper.allocate(64, hopper.default_stream)

    def launch(blocks, encoded):
        hopper.load(cubin, "k", "T").bind((blocks, 1, 1), (1, 1, 1), 0, hopper.default_stream)(encoded)

    for rule, action in {
        "code for sm_90a cannot run on sm_80": lambda: ampere.load(cubin, "k", "T"),
        "the device has no tensor maps": lambda: ampere.tensor_map(memory, layout),
        "not aligned to 16": lambda: hopper.tensor_map(memory + 4, layout),
        "a stride is not": lambda: hopper.tensor_map(memory, layout._replace(strides=(40,))),
        "wider than the swizzle": lambda: hopper.tensor_map(memory, layout._replace(box=(16, 4), swizzle=1)),
        "does not divide the grid": lambda: launch(3, bytes(128)),
        "did not make this tensor map": lambda: launch(2, bytes(128)),
        "past its allocation": lambda: launch(2, hopper.tensor_map(memory, layout._replace(dims=(8, 4000)))),
    }.items():
        with pytest.raises(DriverError):
            action()
        assert rule in standin.violations()
    hopper.free(memory, hopper.default_stream)
