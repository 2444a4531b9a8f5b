"""The device protocol on an NVIDIA GPU."""

from __future__ import annotations

import atexit
import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Literal

from cuda.bindings import driver

from oxide.devices import cuda_driver
from oxide.devices.cuda_architectures import choose_arch
from oxide.devices.cuda_context import PrimaryContext
from oxide.devices.cuda_launch import CudaFunction, CudaGraph, Loader
from oxide.devices.cuda_memory import DeviceMemory, PinnedMemory
from oxide.devices.cuda_staging import STAGED_BYTES, Staging
from oxide.devices.cuda_streams import Streams
from oxide.devices.protocol import (
    Backend,
    EventHandle,
    KernelNode,
    Limits,
    MemoryInfo,
    PointerInfo,
    StreamHandle,
    TensorLayout,
)
from oxide.errors import CaptureInProgress, DriverError

_EXIT_SECONDS = 2.0
_CAPTURE_IMPLICIT = 906
"""The legacy stream's answer while a blocking stream captures."""
_SEMAPHORE_BYTES = 64

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p

_FILLS: dict[int, Callable[[int, int, int, int], tuple[int]]] = {
    1: driver.cuMemsetD8Async,
    2: driver.cuMemsetD16Async,
    4: driver.cuMemsetD32Async,
}


def _without_overreach(encoded: bytes, layout: TensorLayout) -> bytes:
    """On Blackwell, some drivers set a bit of a small tensor's map that makes it fault now and then.

    NVIDIA's remedy, in the known issues of driver 595.71.05, is to clear it. Drivers that report several versions have
    the bug, so none is exempt. The innermost axis is counted as bytes, which errs towards clearing.
    """
    reach = layout.dims[0] + sum((n - 1) * stride for n, stride in zip(layout.dims[1:], layout.strides, strict=True))
    if reach >= 128 * 1024:
        return encoded
    return (int.from_bytes(encoded, "little") & ~(1 << 85)).to_bytes(len(encoded), "little")


class CudaBackend:
    """One GPU. Its pool and default stream last as long as the process, so make one backend for each."""

    kind: Literal["cuda"] = "cuda"
    staged_bytes = STAGED_BYTES

    def __init__(self, ordinal: int) -> None:
        if cuda_driver.is_forked():
            raise DriverError(cuda_driver.FORKED)
        count = cuda_driver.device_count()
        if not 0 <= ordinal < count:
            names = ", ".join(f"cuda:{other}" for other in range(count))
            found = f"this machine has {names}" if count else "no NVIDIA driver or GPU was found; use the device 'cpu'"
            raise DriverError(f"there is no device cuda:{ordinal}: {found}")

        self._context = context = PrimaryContext(ordinal)
        self.name = context.name
        attribute = driver.CUdevice_attribute
        major = context.attribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        minor = context.attribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        model = context.get(driver.cuDeviceGetName, 256, context.device).partition(b"\0")[0].decode(errors="replace")
        self.description = f"{model}, compute capability {major}.{minor}"
        self._is_blackwell = 10 <= major <= 12
        self.arch = choose_arch(10 * major + minor, f"{self.name} ({self.description})")
        self.limits = Limits(
            multiprocessors=context.attribute(attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
            threads_per_block=context.attribute(attribute.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
            block=(
                context.attribute(attribute.CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X),
                context.attribute(attribute.CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y),
                context.attribute(attribute.CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z),
            ),
            grid=(
                context.attribute(attribute.CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X),
                context.attribute(attribute.CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y),
                context.attribute(attribute.CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z),
            ),
            shared_bytes=context.attribute(attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        )

        self._streams = Streams(context)
        self._memory = DeviceMemory(context, self._streams)
        self._pinned = PinnedMemory(context)
        self._staging = Staging(context, self._streams, self._pinned)
        self._loader = Loader(context, self._streams, self.limits.shared_bytes)
        self.default_stream = self._streams.create()
        # Work in flight gets a moment to finish, but an endless kernel does not keep the process from exiting.
        # Nothing is closed, because exit hooks that were registered earlier run later and may use the device.
        atexit.register(context.release, self._streams.settle, _EXIT_SECONDS)

    def __repr__(self) -> str:
        return f"<CudaBackend {self.name}: {self.description}>"

    def memory(self) -> MemoryInfo:
        return self._memory.measure()

    def allocate(self, nbytes: int, stream: StreamHandle) -> int:
        return self._memory.allocate(nbytes, stream)

    def free(self, address: int, stream: StreamHandle) -> None:
        self._check_legacy(stream)
        self._memory.free(address, stream)

    def _check_legacy(self, stream: StreamHandle) -> None:
        """A finalizer may get here at any time, and must not break a capture."""
        if stream == driver.CU_STREAM_LEGACY and self.is_capturing(stream):
            raise CaptureInProgress("the legacy stream is unusable while a blocking stream captures; end the capture")

    def trim(self) -> None:
        self._memory.trim()

    def allocate_host(self, nbytes: int) -> int:
        return self._pinned.allocate(nbytes)

    def free_host(self, address: int) -> None:
        self._pinned.free(address)

    def locate(self, address: int) -> PointerInfo | None:
        status, found = self._context.attempt(cuda_driver.describe_pointer, address)
        if status != cuda_driver.INVALID_VALUE:  # a permitted answer, taken to mean an unknown address
            self._context.check("cuPointerGetAttributes", status)
        return found

    # A copy of pageable memory can block inside the driver until the stream's earlier work is done. Ctrl-C cannot
    # reach it there, so that work is waited for out here first.

    def upload(self, destination: int, source: int, nbytes: int, stream: StreamHandle) -> None:
        if not nbytes:
            return
        # The caller cannot tell memory that another library pinned from pageable memory, and may change either.
        if source in self._pinned:
            self._context.do(driver.cuMemcpyHtoDAsync, destination, source, nbytes, stream)
        elif not self._staging.upload(destination, source, nbytes, stream):
            self.synchronize(stream)
            self._context.do(driver.cuMemcpyHtoDAsync, destination, source, nbytes, stream)
            self._context.do(driver.cuStreamSynchronize, stream)  # Ctrl-C must not end this one.

    def download(self, destination: int, source: int, nbytes: int, stream: StreamHandle) -> None:
        if not nbytes:
            return
        if self.locate(destination) is None:
            self.synchronize(stream)
        self._context.do(driver.cuMemcpyDtoHAsync, destination, source, nbytes, stream)

    def copy(self, destination: int, source: int, nbytes: int, stream: StreamHandle) -> None:
        if nbytes:
            self._context.do(driver.cuMemcpyDtoDAsync, destination, source, nbytes, stream)

    def copy_from_peer(self, destination: int, peer: Backend, source: int, nbytes: int, stream: StreamHandle) -> None:
        if not isinstance(peer, CudaBackend):
            raise DriverError(f"{peer.name} is not a peer of {self.name}; copy by way of the host")
        peer._context.check_usable()
        if nbytes:
            peer._memory.share_with(self._memory)
            self._memory.copy_from(destination, peer._memory, source, nbytes, stream)

    def fill(self, destination: int, pattern: bytes, count: int, stream: StreamHandle) -> None:
        if count:
            self._context.do(_FILLS[len(pattern)], destination, int.from_bytes(pattern, sys.byteorder), count, stream)

    def load(self, image: bytes, entry: str, parameters: str) -> CudaFunction:
        return self._loader.load(image, entry, parameters)

    def tensor_map(self, address: int, layout: TensorLayout) -> bytes:
        status, encoded = self._context.attempt(cuda_driver.encode_tensor_map, address, layout)
        self._context.check("cuTensorMapEncodeTiled", status)
        return _without_overreach(encoded, layout) if self._is_blackwell else encoded

    def build_graph(self, nodes: Sequence[KernelNode]) -> Callable[[StreamHandle], None]:
        return CudaGraph(self._context, nodes)

    def create_stream(self) -> StreamHandle:
        return self._streams.create()

    def synchronize(self, stream: StreamHandle) -> None:
        self._streams.synchronize(stream)

    def is_idle(self, stream: StreamHandle) -> bool:
        return self._context.is_ready(driver.cuStreamQuery, stream)

    def wait_for_foreign(self, stream: StreamHandle, foreign: int) -> None:
        self._streams.order(stream, foreign or driver.CU_STREAM_LEGACY)

    def signal_foreign(self, foreign: int, stream: StreamHandle) -> None:
        self._streams.order(foreign or driver.CU_STREAM_LEGACY, stream)

    def is_capturing(self, foreign: int) -> bool:
        status, state = self._context.attempt(driver.cuStreamIsCapturing, foreign or driver.CU_STREAM_LEGACY)
        if status != _CAPTURE_IMPLICIT:
            self._context.check("cuStreamIsCapturing", status)
        return bool(status or state)

    def _capture(self, foreign: int) -> tuple[int, driver.CUgraph]:
        status, state, number, graph, *_ = self._context.attempt(driver.cuStreamGetCaptureInfo, foreign)
        self._context.check("cuStreamGetCaptureInfo", status)
        if state != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            raise DriverError(
                "an earlier error has invalidated this stream's capture; end the capture, and begin again"
            )
        return int(number), graph

    def capture_number(self, foreign: int) -> int:
        return self._capture(foreign)[0]

    def watch_graph(self, foreign: int) -> Callable[[], bool]:
        """Give the graph a user object, whose destructor posts a semaphore.

        The driver runs it on its own thread, perhaps at exit. So it is a C function, and its memory is not Python's.
        """
        graph, semaphore = self._capture(foreign)[1], ctypes.c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
        _libc.sem_init(semaphore, 0, 0)
        post = driver.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value or 0)
        unwaited = int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        owned = self._context.get(driver.cuUserObjectCreate, semaphore.value or 0, post, 1, unwaited)
        move = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        self._context.do(driver.cuGraphRetainUserObject, graph, owned, 1, move)

        def is_gone() -> bool:
            if semaphore and not _libc.sem_trywait(semaphore):
                _libc.free(semaphore)
                semaphore.value = None
            return not semaphore

        return is_gone

    def create_event(self, timing: bool = False) -> EventHandle:
        return self._streams.create_event(timing)

    def destroy_event(self, event: EventHandle) -> None:
        self._context.release(driver.cuEventDestroy, event)

    def record(self, event: EventHandle, stream: StreamHandle) -> None:
        self._check_legacy(stream)
        self._context.do(driver.cuEventRecord, event, stream)

    def wait(self, stream: StreamHandle, event: EventHandle) -> None:
        self._context.do(driver.cuStreamWaitEvent, stream, event, 0)

    def is_done(self, event: EventHandle) -> bool:
        return self._context.is_ready(driver.cuEventQuery, event)

    def synchronize_event(self, event: EventHandle) -> None:
        self._streams.synchronize_event(event)

    def elapsed_ms(self, start: EventHandle, end: EventHandle) -> float:
        return self._context.get(driver.cuEventElapsedTime, start, end)
