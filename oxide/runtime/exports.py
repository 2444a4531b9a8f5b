"""Lending a buffer's memory to another library, with no copy and in stream order."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from oxide.errors import CaptureInProgress, shown
from oxide.runtime import foreign, torch_streams
from oxide.runtime.context import refuse_in_graph
from oxide.runtime.memory import BufferView, Storage, unfinished
from oxide.runtime.queues import LEGACY_STREAM, Queue


def _lend(region: BufferView, raise_faults: Callable[[], None], queue: Queue) -> tuple[Storage, dict[Queue, int]]:
    """The memory, and the work on it that the borrower must still come after.

    The host waits for work that may fault, which would otherwise be read as data, and for all work on host memory.
    """
    refuse_in_graph("the export")
    context, allocation = region._form.context, region._allocation
    context.refuse_to_plan("an export")
    with context.lock:
        block = allocation.alive()
        if queue.is_capturing:
            queue.claim([(region, False)])
            raise_faults()
            return block, {}
        pending = unfinished(allocation.accesses.values())
        writes = unfinished(access for access in allocation.accesses.values() if access.writes)
        doubtful = {queue: stamp for queue, stamp in writes.items() if queue.may_fault()}
        graphs = [graph for graph in context.captures.values() if block in graph.blocks]
    for replaying in context.after_replays() if graphs else ():
        pending[replaying] = replaying.last
        if any(graph.logs for graph in graphs):
            doubtful[replaying] = replaying.last
    for other, stamp in (pending if context.on_host else doubtful).items():
        other.synchronize(stamp)
    with context.lock:
        raise_faults()
    return block, {other: stamp for other, stamp in pending.items() if stamp > other.finished}


def _follow(stream: int, pending: dict[Queue, int]) -> None:
    """Make later work on the borrower's stream wait."""
    for queue, stamp in pending.items():
        with queue.context.lock:
            queue.context.backend.wait(stream, queue.mark(stamp)[1])


class _Export:
    """Keeps memory alive for a borrower, and then orders its release after the borrower's stream."""

    def __init__(self, block: Storage, borrower: Callable[[], Queue | None] | None) -> None:
        self.block = block
        self.returned = borrower and functools.partial(_take_back, block, borrower)

    def __del__(self) -> None:
        if self.returned:
            self.block.context.dispose(self.returned)


def _take_back(block: Storage, borrower: Callable[[], Queue | None]) -> None:
    if queue := borrower():
        if queue.context.interop.is_capturing(queue.handle):
            raise CaptureInProgress
        block.used_by(queue)


def _is_asked_by_torch() -> bool:
    import traceback

    return any(frame.f_globals.get("__name__") == "torch.utils.dlpack" for frame, _ in traceback.walk_stack(None))


def _refuse_capture(queue: Queue, stream: int) -> None:
    if queue.is_capturing or queue.context.interop.is_capturing(stream):
        raise BufferError("during a stream capture, only torch's current stream can borrow a buffer; export it before")


def to_dlpack(
    region: BufferView,
    raise_faults: Callable[[], None],
    stream: int | None,
    version: tuple[int, int] | None,
    copied: bool,
) -> object:
    from oxide.runtime import dlpack

    form, context = region._form, region._form.context
    if form.item.scalar is None:
        raise BufferError(f"DLPack cannot describe {form.item} elements; use to_host()")
    if stream not in (None, -1) and (context.on_host or not isinstance(stream, int) or stream < 1):
        allowed = "None" if context.on_host else "None, -1, 1, 2 or a stream's handle"
        raise BufferError(f"on {context} the stream for DLPack must be {allowed}, not {shown(stream)}")
    # DLPack allows a negative stride, and NumPy and CuPy take one, but it aborts torch.
    if min(form.strides, default=0) < 0 and _is_asked_by_torch():
        raise BufferError("torch cannot hold a view that runs backwards; give it buffer.copy()")
    queue, stream = torch_streams.route(context.default), stream or LEGACY_STREAM
    if stream not in (-1, queue.handle) and not context.on_host:
        _refuse_capture(queue, stream)
    block, pending = _lend(region, raise_faults, queue)
    borrower = None
    if not context.on_host and stream != -1:
        _follow(stream, pending)
        borrower = torch_streams.borrower(context, stream)
    versioned = version is not None and version[0] >= dlpack.VERSION[0]
    owner = _Export(block, borrower)
    return dlpack.produce(region._address, form, foreign.dlpack_device(context), owner, versioned, copied)


def to_interface(region: BufferView, raise_faults: Callable[[], None]) -> tuple[dict[str, Any], object]:
    """The CUDA array interface, and what keeps the memory alive, since the interface carries no owner."""
    form, context = region._form, region._form.context
    if context.on_host or (form.item.scalar and not form.item.scalar.is_numpys):
        raise AttributeError(f"the CUDA array interface cannot describe {form.item} on {context}; use DLPack")
    queue = torch_streams.route(context.default)
    if not queue.is_capturing:
        _refuse_capture(queue, LEGACY_STREAM)
    block, pending = _lend(region, raise_faults, queue)
    with context.lock:
        for other, stamp in pending.items():
            context.default.wait_for(other, stamp)
    # Some borrowers ignore the stream that the interface names, and they mostly work on the legacy one.
    _follow(LEGACY_STREAM, pending)
    # `torch.as_tensor` looks like any other borrower. A negative stride aborts it, but it refuses read-only memory.
    readonly = form.readonly or (min(form.strides, default=0) < 0 and "torch" in sys.modules)
    interface = {
        "version": 3,
        "data": (region._address if form.size else 0, readonly),
        "shape": form.shape,
        "strides": None if form.contiguous else form.byte_strides,
        "typestr": form.item.dtype.str,
        "descr": np.dtype(form.item.dtype).descr,
        "stream": queue.handle if queue.is_capturing else context.default.handle,
    }
    return interface, _Export(block, torch_streams.borrower(context, LEGACY_STREAM))
