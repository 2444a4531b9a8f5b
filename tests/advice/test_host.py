"""Every fix that the runtime, the library, the devices, the patterns and the profiler print, applied."""

from collections import deque
from pathlib import Path
from types import SimpleNamespace

import pytest
from cuda import bindings

import oxide as ox
from oxide import config
from oxide.compiler.entries.ring.layout import Word
from oxide.compiler.types import Scalar
from oxide.devices import cuda_driver
from oxide.devices.cuda_backend import CudaBackend
from oxide.runtime import context
from oxide.runtime.forms import Item
from tests.advice import cases, texts
from tests.advice.host import samples

FOLDER = Path(__file__).with_name("host")
ON_THE_CPU = cases.read(
    *(
        FOLDER / f"{name}.txt"
        for name in ("buffers", "groups", "indices", "launches", "library", "rings", "tensor_maps")
    )
)
WITH_TORCH, ON_THE_STANDIN = cases.read(FOLDER / "torch.txt"), cases.read(FOLDER / "standin.txt")


@pytest.fixture(autouse=True)
def cpu():
    with ox.Device("cpu", sanitize=False):
        yield


def check(case):
    cases.check(case)
    whole = cases.advice(case).whole
    names_the_line = 'File "<program' in whole or samples.__file__ in whole
    assert names_the_line or whole.startswith("fix: "), whole


@cases.each(ON_THE_CPU)
def test_the_fix_works(case):
    check(case)


@cases.each(WITH_TORCH)
def test_the_fix_works_with_torch(case):
    pytest.importorskip("torch")
    check(case)


@cases.each(ON_THE_STANDIN)
def test_the_fix_works_on_a_gpu(case, standin):
    check(case)


def printed(action):
    with pytest.raises(ox.OxideError) as caught:
        action()
    return str(caught.value)


def of_the_environment():
    """The fixes that no test can apply, such as a new driver, each with a message that must say it."""

    def under(action, *patches):
        with pytest.MonkeyPatch.context() as patch:
            for change in patches:
                patch.setattr(*change)
            return printed(action)

    def unloadable():
        raise OSError("/usr/lib/libcuda.so.1: file too short")

    def without_ml_dtypes(scalar):
        raise ImportError

    def with_driver(version):
        answers = {"cuDriverGetVersion": version, "cuDeviceGetCount": 1}
        return cuda_driver._start.__wrapped__, (cuda_driver, "_ask", answers.get)

    cpu, gpu = ox.Device("cpu")._context.backend, ox.Device("cuda:0")._context.backend
    yield "it may have been destroyed", printed(lambda: cpu.synchronize(-1))
    yield "free some buffers", printed(lambda: cpu.allocate(2**50, cpu.default_stream))
    yield "by way of the host", printed(lambda: gpu.copy_from_peer(0, cpu, 0, 0, gpu.default_stream))
    yield "begin again", printed(lambda: gpu.capture_number(gpu.default_stream))
    yield "reinstall it", under(cuda_driver.device_count, (cuda_driver, "_library", unloadable))
    yield "reinstall the NVIDIA", under(cuda_driver._start.__wrapped__, (cuda_driver, "_library", object))
    yield "driver 525", under(*with_driver(11080))
    for chosen, words in ((13, "unset OXIDE_NVRTC"), (None, "pip install")):
        yield words, under(*with_driver(12040), (config, "nvrtc", lambda n=chosen: n), (bindings, "__version__", "13"))
    yield "'spawn'", under(lambda: CudaBackend(0), (cuda_driver, "_started_in", -1))
    yield "forkserver", printed(context._ForkedLock().__enter__)
    bf16 = Item.of_scalar(Scalar.BF16)
    yield "install ml_dtypes", under(lambda: bf16.dtype, (Scalar, "dtype", property(without_ml_dtypes)))
    with samples.serve.start() as actor:
        yield "start it again", cut_short(actor._residence)


def cut_short(residence):
    """As when Ctrl-C stops the CPU device while a handler runs."""
    ended = SimpleNamespace(is_done=lambda event: True, synchronize_event=lambda event: None)
    stopped = SimpleNamespace(**vars(residence))
    stopped.context, stopped.queue = SimpleNamespace(backend=ended, on_host=True), SimpleNamespace()
    stopped._launches, stopped._enqueue, stopped.words = deque([(1, 0)]), True, {Word.IN_FLIGHT: 1}
    return printed(lambda: type(residence)._reap(stopped))


def test_every_fix_has_a_case(standin):
    pytest.importorskip("torch")
    reached = list(map(cases.advice, (*ON_THE_CPU, *WITH_TORCH, *ON_THE_STANDIN)))
    for words, message in of_the_environment():
        assert words in message
        reached.append(texts.Printed(message))
    assert not texts.unreached("host", reached)
