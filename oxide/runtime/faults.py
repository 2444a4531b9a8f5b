"""The host's half of the fault log: tickets for launches, and records turned into exceptions."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from oxide import errors
from oxide.compiler.operations.fault_log import HEADER, RECORD
from oxide.runtime.callers import Refusal
from oxide.tuples import NamedTuple

if TYPE_CHECKING:
    from oxide.compiler.ir.nodes import Site
    from oxide.runtime.memory import MemoryAccess
    from oxide.runtime.queues import Queue

_CLASSES: dict[str, type[errors.KernelFault]] = {
    "index": errors.IndexFault,
    "zero_division": errors.ZeroDivisionFault,
    "assertion": errors.AssertionFault,
    "value": errors.ValueFault,
}
_SLOTS = 1024


_LIBRARY = os.path.join(os.path.dirname(errors.__file__), "library", "")


def host_view(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")


class Fault(NamedTuple):
    """A failed check. It makes a new exception each time, so that no traceback is kept alive."""

    stamp: int
    site: Site
    message: str

    def error(self, remark: str = "") -> errors.KernelFault:
        message = self.message
        if self.site.span.filename.startswith(_LIBRARY) and (fix := re.search(r"\nfix: (.*?)(?: \(assert|$)", message)):
            # A line of the library would mean nothing to its caller.
            problem = message.partition("\n")[0]
            message = Refusal(f"{problem}, in a library call at or before this line", fix[1]).explain()
        message = f"{message}\n{remark}" if remark else message
        return _CLASSES[self.site.kind](message, self.site.span.filename, self.site.span.line)


def first_of(faults: Sequence[Fault]) -> errors.KernelFault:
    """The error for the earliest of some faults, which often caused the others."""
    later = len(faults) - 1
    remark = f"note: {later} later launch{'es' * (later > 1)} faulted too" if later else ""
    return min(faults, key=lambda fault: fault.stamp).error(remark)


class Reporter(NamedTuple):
    """What it takes to explain the faults of one compiled variant, and who is told of them."""

    kernel: str
    sites: tuple[Site, ...]
    inbox: list[Fault]
    refusal_fix: str = ""
    """For a check that comes before a user's kernel. Its fault means that the kernel did not run, so spoils nothing."""

    def explain(self, record: Sequence[int], stamp: int) -> Fault:
        number, place, details = record[1], record[2:8], record[8:]
        site = self.sites[number]
        problem = site.explain(details)
        if self.refusal_fix:
            return Fault(stamp, site, f"{problem}\n{site.span.traceback()}\nfix: {self.refusal_fix}")
        where = f"in kernel `{self.kernel}`, thread {tuple(place[:3])} of block {tuple(place[3:])}"
        return Fault(stamp, site, f"{problem}\n{where}\n{site.span.traceback()}")


Entry = tuple[Reporter, int | None, "Sequence[MemoryAccess]"]
"""A launch that may fault: who explains it, its stamp unless another library replays it, and what it writes."""


class FaultLog:
    """The records of launches that run one after another. Hold the context's lock."""

    def __init__(self, queue: Queue, slots: int = _SLOTS) -> None:
        backend = queue.context.backend
        self.queue = queue
        self.records = backend.allocate_host(slots * RECORD.size)
        self.address = backend.allocate(HEADER.size, queue.handle)
        header = ctypes.create_string_buffer(HEADER.pack(0, self.records, slots - 1, queue.context.flag_address))
        backend.upload(self.address, ctypes.addressof(header), HEADER.size, queue.handle)
        self.entries: list[Entry | None] = [None] * slots
        self._bytes = host_view(self.records, slots * RECORD.size)
        self._tickets = self._bytes.cast("Q")[:: RECORD.size // 8]
        self._ticket = 0
        self._halfway = 0
        queue.context.logs.append(self)

    @property
    def latest(self) -> int:
        """The stamp of the last launch that took a ticket."""
        entry = self.entries[self._ticket % _SLOTS]
        return (entry and entry[1]) or 0

    def issue(self, entry: Entry) -> int:
        """The ticket for the queue's next launch."""
        ticket = self._ticket + 1
        if not ticket % (_SLOTS // 2):
            self._make_room()
        self.entries[ticket % _SLOTS] = entry
        self._ticket = ticket
        return ticket

    def forget(self, queue: Queue) -> None:
        """Let tickets be used again by the work that follows on this queue."""
        queue.context.backend.fill(self.address, bytes(4), 2, queue.handle)

    def _make_room(self) -> None:
        """Wait for the launches whose records come up next. CUDA's own queue holds about as many."""
        backend = self.queue.context.backend
        if self._halfway:
            backend.synchronize_event(self._halfway)
            self.queue.context.collect_faults()
        else:
            self._halfway = backend.create_event()
        backend.record(self._halfway, self.queue.handle)

    def close(self, queue: Queue, stamp: int) -> None:
        """Release the log once the last launch that uses it is done."""
        context = queue.context

        def release() -> None:
            context.collect_faults()
            context.logs.remove(self)
            context.backend.free(self.address, queue.handle)
            context.backend.free_host(self.records)

        context.linger([(queue, stamp)], release)

    def collect(self) -> None:
        """Deliver each new record, and spoil what its launch wrote."""
        for slot in [slot for slot, ticket in enumerate(self._tickets) if ticket]:
            record, entry = RECORD.unpack_from(self._bytes, slot * RECORD.size), self.entries[slot]
            self._tickets[slot] = 0
            assert entry is not None
            reporter, stamp, outputs = entry
            context = self.queue.context
            fault = reporter.explain(record, context.clock if stamp is None else stamp)
            reporter.inbox.append(fault)
            if not reporter.refusal_fix:
                context.lineage.spoil(fault.stamp, outputs, fault)
