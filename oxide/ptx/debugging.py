"""The host's side of a `brkpt` that has registers to show. `c/runtime/debugger.c` is the device's."""

import ctypes
import enum
from collections.abc import Callable, Sequence
from typing import Any

from oxide.tuples import NamedTuple

Dim3 = tuple[int, int, int]

_CALLBACK = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_uint64), ctypes.c_uint32, ctypes.POINTER(ctypes.c_uint32)
)


class Resume(enum.IntEnum):
    """`Resume` in runtime.h."""

    RUN = 0
    FOLLOW = 1
    END = 2


class Whereabouts(NamedTuple):
    thread_idx: Dim3
    block_idx: Dim3
    block_dim: Dim3
    grid_dim: Dim3


Debugger = Callable[[Sequence[int] | None, Whereabouts | None], Resume]
"""Is given a stopped thread's registers, and `None` once the launch has ended. It runs in a thread of the device's."""


def callback(debugger: Debugger) -> Any:
    """A C function. Keep it until the launches that have it are over."""

    def call(words: Any, count: int, place: Any) -> int:
        if not words:
            return debugger(None, None)
        return debugger(words[:count], Whereabouts(*(tuple(place[k : k + 3]) for k in range(0, 12, 3))))

    return _CALLBACK(call)
