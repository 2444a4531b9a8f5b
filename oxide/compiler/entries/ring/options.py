"""The arguments of `@ox.ring_kernel`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from oxide.compiler.launch import BadOption
from oxide.errors import shown
from oxide.integers import integer
from oxide.tuples import NamedTuple

_RANGES = {
    "block_size": (1, 1024),
    "queue_capacity": (1, 1 << 24),
    "kernel_id": (0, 2**64 - 1),
    "hlc_node_id": (0, 2**64 - 1),
    "idle_sleep_ns": (0, 1_000_000),
}


class RingOptions(NamedTuple):
    block_size: int = 128
    queue_capacity: int = 1024
    hlc: bool = True
    k2k: bool = False
    envelope: bool = True
    kernel_id: int = 0
    hlc_node_id: int = 0
    idle_sleep_ns: int = 1000


def read_options(given: Mapping[str, object]) -> RingOptions:
    """Raises `BadOption`."""
    values: dict[str, Any] = {name: _read(name, value) for name, value in given.items()}
    return RingOptions(**values)


def _read(name: str, value: Any) -> int:
    if name not in RingOptions._fields:
        raise BadOption(name, f"@ring_kernel has no option `{name}`", f"it has {', '.join(RingOptions._fields)}")
    if name not in _RANGES:
        if not isinstance(value, bool):
            raise BadOption(name, f"{name}= cannot be {shown(value)}", "give True or False")
        return value
    low, high = _RANGES[name]
    if isinstance(value, bool) or (number := integer(value)) is None or not low <= number <= high:
        kind = "a power of two" if name == "queue_capacity" else "an integer"
        raise BadOption(name, f"{name}= cannot be {shown(value)}", f"give {kind} from {low} to {high:,}")
    if name == "queue_capacity" and number & number - 1:
        raise BadOption(name, f"queue_capacity={number} is not a power of two", f"use {1 << number.bit_length()}")
    return number
