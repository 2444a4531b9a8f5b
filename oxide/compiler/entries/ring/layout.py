"""The memory that an actor's two halves share. `loop.cuh` is given these same names.

In mapped host memory come the `Word`s, the input slots and the output slots. A slot is an envelope (if there are
envelopes), the payload and, in the output, a note. An actor that takes kernel-to-kernel messages also has an inbox in
device memory: each lane's two counters, and then each lane's slots. A lane has one sender and one type.

Counters are 64 bits wide and wrap, so only their differences mean anything.
"""

from __future__ import annotations

import enum
import hashlib

from oxide.compiler.entries.ring.options import RingOptions
from oxide.compiler.types import Element, Held, Struct, TupleType, ValueType
from oxide.tuples import NamedTuple

MAGIC = 0x52494E474B45524E
ENVELOPE_BYTES = 256
MAX_PAYLOAD_BYTES = 65536
NOTE_BYTES = 32
"""The request's id (0 if another actor sent it), the `OutputKind`, the fault's site, and its two details."""
LANES = 16
LANE_BYTES = 256
"""The sender's head and, 128 bytes on, the receiver's tail."""
MAX_ROUTES = 16
ROUTE_WORDS = 4
MAX_SENDS = 64
"""From one call of a handler, to the host and on each route."""


class Word(enum.IntEnum):
    """The eight-byte words before the queues, each of which has one writer. The first 16 are the control block."""

    FLAGS = 0  # host: is_active, should_terminate
    HAS_TERMINATED = 1
    PROCESSED = 2
    IN_FLIGHT = 3
    INPUT_HEAD = 4  # host
    INPUT_TAIL = 5
    OUTPUT_HEAD = 6
    OUTPUT_TAIL = 7  # host
    CAPACITIES = 8  # host
    MASKS = 9  # host
    HLC_PHYSICAL = 10
    HLC_LOGICAL = 11
    ERRORS = 12  # last_error, error_count

    # The host writes these two at any time,
    RECALL = 16
    WALL_CLOCK = 17
    # and these only between launches.
    LEASE_NS = 18
    LONGEST_SLEEP_NS = 19
    FIRST = 20  # Where the input's counters began.
    LANE_COUNT = 21
    MAIL_FIRST = 22  # Whether the host's messages wait until the lanes are empty.
    LANE_KINDS = 24  # For each lane: 0 if the handler is given its messages, else one more than their place in `taken`.
    ROUTES = LANE_KINDS + LANES  # For each route: its `Mode`, and the lane, capacity and slot size at its destination.

    # The device writes the rest.
    CLOCK_OFFSET = 112
    LAST_ID = 113
    BATCHES = 114
    FAULTS = 115
    REJECTED = 116
    DROPPED = 117
    SENT = 128  # Each route's head.
    TAKEN = SENT + MAX_ROUTES  # Each lane's tail.
    COUNT = TAKEN + LANES


class Recall(enum.IntEnum):
    STAY = 0
    LEAVE = 1
    """After one batch at most."""
    ABANDON = 2
    """Even from inside the handler."""


class Mode(enum.IntEnum):
    """What a route does about a full lane."""

    CLOSED = 0
    WAITS = 1
    REFUSES = 2


class OutputKind(enum.IntEnum):
    """What an output slot holds. Those after `EXTRA` are also the values of `last_error`."""

    REPLY = 0
    EXTRA = 1
    FAULT = 2
    BATCH_FAULT = 3
    BAD_MAGIC = 4
    BAD_SIZE = 5
    BAD_CHECKSUM = 6
    BAD_TYPE = 7


class Route(NamedTuple):
    destination: int
    type: Element
    limit: int
    """The most messages that one call of the handler sends on it."""


class Interface(NamedTuple):
    """All that a compiled handler exchanges with the outside, and so where everything lies."""

    options: RingOptions
    request: Element
    response: Element | None
    responses: int
    """The most output slots that one message fills."""
    routes: tuple[Route, ...]
    taken: tuple[Element, ...]
    """The types that the handler takes from its lanes by itself."""

    @property
    def payload_at(self) -> int:
        return ENVELOPE_BYTES * self.options.envelope

    def _slot(self, nbytes: int) -> int:
        return _rounded(self.payload_at + nbytes, 64 if self.options.envelope else 16)

    @property
    def input_slot(self) -> int:
        return self._slot(self.request.size)

    @property
    def output_slot(self) -> int:
        return self._slot(_rounded(self.response.size if self.response else 0, 16) + NOTE_BYTES)

    @property
    def lane_slot(self) -> int:
        return self._slot(max(kind.size for kind in (self.request, *self.taken)))

    @property
    def output_capacity(self) -> int:
        """Enough for a whole batch's responses, since a batch starts only when they are sure to fit."""
        capacity = self.options.queue_capacity
        return max(capacity, 1 << (self.responses * min(capacity, self.options.block_size) - 1).bit_length())

    @property
    def lane_capacity(self) -> int:
        return min(max(self.options.queue_capacity, MAX_SENDS), 4096)

    @property
    def input_at(self) -> int:
        return 8 * Word.COUNT

    @property
    def output_at(self) -> int:
        return self.input_at + self.options.queue_capacity * self.input_slot

    @property
    def host_bytes(self) -> int:
        return self.output_at + self.output_capacity * self.output_slot

    @property
    def inbox_bytes(self) -> int:
        return LANES * (LANE_BYTES + self.lane_capacity * self.lane_slot)


def _rounded(nbytes: int, unit: int) -> int:
    return nbytes + -nbytes % unit


def type_id(kind: Element) -> int:
    """An envelope's `message_type`: a hash of the type's names and layout, which is alike in every process."""
    return int.from_bytes(hashlib.sha256(_format_type(kind).encode()).digest()[:8], "little") | 1


def _format_type(kind: ValueType | Held) -> str:
    assert not isinstance(kind, Held)
    if isinstance(kind, TupleType):
        return f"({','.join(map(_format_type, kind.items))})"
    if isinstance(kind, Struct):
        return f"{kind.name}({','.join(f'{field.name}:{_format_type(field.type)}' for field in kind.fields)})"
    return str(kind.sized)
