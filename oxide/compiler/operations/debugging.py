"""Where a debugger may stop a thread, and how the words that the thread shows there become Python's values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from oxide.compiler.ir.nodes import Array
from oxide.compiler.ir.schema import Intrinsic, Use, family, signature
from oxide.compiler.types import Scalar
from oxide.tuples import NamedTuple

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Snapshot(NamedTuple):
    """What one thread has sent to the host."""

    words: Sequence[int]
    """Its numbers and then, from the end backwards, the addresses of its arrays."""
    memory: Callable[[Array, int, tuple[int, ...]], NDArray[Any]] | None = None
    """Gives an array's elements, from its address and, unless it is a parameter, its shape."""


Reader: TypeAlias = Callable[[Snapshot], Any]


class Routine(NamedTuple):
    """One of the user's functions."""

    name: str
    filename: str
    line: int
    parameters: tuple[str, ...]
    owner: FunctionType | None
    """The function itself, or the one that it is nested in, which has its globals. mypy has none."""


class StackEntry(NamedTuple):
    routine: Routine
    line: int
    variables: Mapping[str, Reader] | None
    """`None` in a caller whose variables the debugger already has."""


@dataclass(frozen=True, eq=False)
class Stop:
    kind: Literal["breakpoint", "line", "return"]
    """Only the thread that the debugger is stepping through stops at a line or a return."""
    serial: int
    calls: tuple[StackEntry, ...]
    """The kernel first."""
    value: Reader
    """What is returned, or the arguments and keywords of `breakpoint`."""

    @property
    def number(self) -> int:
        """The first word, which the CPU device reads too."""
        return 2 * self.serial + (self.kind != "breakpoint")

    def __str__(self) -> str:
        return str(self.number)


@family
def stop_at(stop: Stop, words: tuple[Scalar, ...], arrays: int) -> Intrinsic:
    """The addresses escape and memory is clobbered, so every earlier store to those arrays has been made."""
    addresses = [f"{{shown{k}}}" for k in reversed(range(arrays))]
    values = [str(stop.number), *(f"{{{k}}}" for k in range(len(words))), *addresses]
    moves = "".join(f".reg .b64 word{k}; mov.b64 word{k}, %{k}; " for k in range(len(values)))
    inputs = ", ".join(f'"l"((u64){value})' for value in values)
    code = f'asm volatile("{{{{ {moves}brkpt; }}}}" :: {inputs} : "memory")'
    return Intrinsic("breakpoint", signature(words), code, "output", (Use("names"),) * arrays, cpu_only=True)
