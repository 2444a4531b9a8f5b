"""The CPU device's memory pool.

Freed memory is reused at once by the stream that freed it, and by others when that stream's work has got past the free.
Freeing takes no lock, because a finalizer may do it in the middle of an allocation.
"""

import ctypes
import mmap
import os
import threading
import weakref
from collections import deque

from oxide.errors import OutOfMemoryError
from oxide.ptx.streams import CpuStream
from oxide.tuples import NamedTuple

_ALIGNMENT = 256
_SMALLEST_MAPPING = 128 * 1024
_KEPT_BYTES = 64 * 1024 * 1024
"""How much freed memory the pool holds on to."""


class _Chunk(NamedTuple):
    address: int
    size: int
    storage: object
    """Owns the memory, which goes back to the system with it."""


class _Freed(NamedTuple):
    chunk: _Chunk
    stream: CpuStream
    ticket: int

    @property
    def unused(self) -> bool:
        return self.stream.completed.value >= self.ticket


def _size_class(nbytes: int) -> int:
    """At most an eighth more than `nbytes`. A large chunk's extra pages are never touched, so they cost nothing."""
    step = max(_ALIGNMENT, 1 << max(nbytes.bit_length() - 4, 0))
    return -(-nbytes // step) * step


def _capacity() -> int:
    """Physical memory, or the container's share of it. The system would promise more, and then kill the process."""
    capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        with open("/sys/fs/cgroup/memory.max") as file:
            return min(capacity, int(file.read()))
    except (OSError, ValueError):
        return capacity


def _obtain(size: int) -> _Chunk:
    """Zeroed memory from the system."""
    storage = bytearray(size + _ALIGNMENT) if size < _SMALLEST_MAPPING else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(storage))
    return _Chunk(address + -address % _ALIGNMENT, size, storage)


class Pool:
    """If not `eager`, memory is reused only once no work can be using it, as the sanitizer needs."""

    def __init__(self, eager: bool = True) -> None:
        self._eager = eager
        self.capacity = _capacity()
        self._live: dict[int, _Chunk] = {}
        self._host: dict[int, _Chunk] = {}
        self._returned: deque[_Freed] = deque()
        # The rest is guarded by the lock. Both dictionaries are in the order of freeing.
        self._lock = threading.Lock()
        self._kept: dict[int, _Freed] = {}
        self._kept_by_size: dict[int, dict[int, _Freed]] = {}
        self._kept_bytes = 0
        self._held_bytes = 0
        _pools.add(self)

    def allocate(self, nbytes: int, stream: CpuStream) -> int:
        size = _size_class(nbytes)
        with self._lock:
            self._collect()
            for freed in reversed(self._kept_by_size.get(size, {}).values()):
                if (self._eager and freed.stream is stream) or freed.unused:
                    chunk = self._remove(freed)
                    break
            else:
                chunk = self._grow(nbytes, size)
                self._held_bytes += size
        self._live[chunk.address] = chunk
        return chunk.address

    def free(self, address: int, stream: CpuStream) -> None:
        if chunk := self._live.pop(address, None):
            self._returned.append(_Freed(chunk, stream, stream.submitted.value))
            self.trim()

    def discard(self, address: int, nbytes: int) -> int:
        """Make the first whole pages of an idle chunk read as zeros, if it is a mapping. Returns how many bytes."""
        chunk = self._live.get(address)
        if chunk is None or not isinstance(chunk.storage, mmap.mmap) or nbytes < mmap.PAGESIZE:
            return 0
        chunk.storage.madvise(mmap.MADV_DONTNEED, 0, length := nbytes - nbytes % mmap.PAGESIZE)
        return length

    def allocate_host(self, nbytes: int) -> int:
        with self._lock:
            chunk = self._grow(nbytes, nbytes)
        self._host[chunk.address] = chunk
        return chunk.address

    def free_host(self, address: int) -> None:
        self._host.pop(address, None)

    def is_host(self, address: int) -> bool:
        return any(0 <= address - chunk.address < chunk.size for chunk in self._host.copy().values())

    def trim(self) -> None:
        """Give back what the pool should not keep, unless an allocation is under way and will."""
        if (self._returned or self._kept_bytes > _KEPT_BYTES) and self._lock.acquire(blocking=False):
            try:
                self._collect()
                self._evict(_KEPT_BYTES)
            finally:
                self._lock.release()

    def release(self) -> None:
        """Give back all that no work can be using."""
        with self._lock:
            self._collect()
            self._evict(0)

    def _collect(self) -> None:
        while self._returned:
            freed = self._returned.popleft()
            self._kept[freed.chunk.address] = freed
            self._kept_by_size.setdefault(freed.chunk.size, {})[freed.chunk.address] = freed
            self._kept_bytes += freed.chunk.size

    def _remove(self, freed: _Freed) -> _Chunk:
        chunk = freed.chunk
        del self._kept[chunk.address], self._kept_by_size[chunk.size][chunk.address]
        self._kept_bytes -= chunk.size
        return chunk

    def _evict(self, limit: int) -> None:
        excess, oldest = self._kept_bytes - limit, []
        for freed in self._kept.values():
            if excess <= 0:
                break
            if freed.unused:
                oldest.append(freed)
                excess -= freed.chunk.size
        for freed in oldest:
            self._held_bytes -= self._remove(freed).size

    def _grow(self, nbytes: int, size: int) -> _Chunk:
        for kept in (_KEPT_BYTES, 0):
            self._evict(kept)
            try:
                if self._held_bytes + nbytes <= self.capacity:
                    return _obtain(size)
            except (OSError, MemoryError):
                continue
        raise OutOfMemoryError(
            f"the CPU device cannot allocate {nbytes:,} bytes: it has {self.capacity:,}, "
            f"of which buffers hold {self._held_bytes:,}; free some buffers or use smaller ones"
        )


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _renew_locks() -> None:
    for pool in _pools:
        pool._lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)
