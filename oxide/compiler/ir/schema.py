"""What a row of the table of operations declares. The rows are in `compiler/operations/`.

An operation with compile-time attributes is a *family*: a typed function from those attributes to a row.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, ParamSpec, TypeAlias

from oxide.compiler.types import Scalar
from oxide.tuples import NamedTuple

Space: TypeAlias = Literal["global", "shared", "local", "constant"]
Group: TypeAlias = Literal["warp", "warpgroup", "block", "cluster", "grid"]
_P = ParamSpec("_P")


class Use(NamedTuple):
    """What an operation does with the memory that starts at one of its places."""

    access: Literal["names", "reads", "writes", "exposes"]
    """To expose is to hand out an address, through which the array may be written at any later time."""
    space: Space | None = None
    remote: bool = False
    """It is shared memory of the block that the place names."""
    registers: tuple[Scalar, ...] = ()
    """For a fragment in a local array: its elements."""
    pinned: bool = False
    """The hardware goes on using the fragment's registers after the call has returned."""


class Intrinsic(NamedTuple):
    """One row. Two are equal if their names and attributes are."""

    name: str
    signature: str
    """The operands' and results' types, as in `T, i32 -> T`. A capital letter is one of the admitted types."""
    code: str | Mapping[Scalar, str] | Callable[[Intrinsic], str]
    """How it is emitted, perhaps for each type that it admits. Only `codegen/calls.py` reads it, and says how."""
    effect: Literal["pure", "ordered", "output", "wait", "exit"] = "ordered"
    """Only a pure one may be removed, and merged or moved if it has no place. Nothing in the kernel waits for an
    output. A wait gives 0 if it ended because the launch had faulted."""
    places: tuple[Use, ...] = ()
    group: Group | None = None
    """The threads that must all make the call."""
    min_arch: int = 0
    exact_arch: bool = False
    """It exists on `min_arch` alone, and needs that architecture's own target, such as `sm_90a`."""
    cpu_only: bool = False
    """It is a debugger's stop, which no GPU can make."""
    bounds: tuple[int, int] | Mapping[Scalar, tuple[int, int]] | None = None
    """The least and greatest value of an integer result."""
    brings_data: bool = False
    """Its results come from outside the kernel and may be anything, as the contents of an argument may."""
    awaited: bool = False
    """It is a step of a protocol with the hardware, which a faulted thread must see through."""
    raw: bool = False
    """It may go on reaching its places long after it has returned, and the prover does not follow it."""
    foreign: bool = False
    """It is the user's own C++ or PTX, so a failure to compile it is their error."""
    folds: bool = False
    """The function of its name in `lang/` computes it as exactly on the host, with no optional package."""
    formula: Callable[..., Any] | None = None
    """From an emitter and the operands to the result, by plain operations, which the host can evaluate."""
    ulps: tuple[int, int] | None = None
    """CUDA's stated error in f32 and in f64, if it states one in units in the last place."""
    fast: Intrinsic | None = None
    """What takes its place under `fast_math`, for the types that that row admits."""
    support: tuple[str, ...] = ()
    """Definitions that the code needs."""
    options: tuple[str, ...] = ()
    """For NVRTC."""
    family: object = None
    attributes: tuple[Any, ...] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Intrinsic) and (self.name, *self[-2:]) == (other.name, *other[-2:])

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.name, *self[-2:]))

    def __str__(self) -> str:
        """As a message names it."""
        return f"{'raw.' * self.raw}{self.name}()" if self.name.isidentifier() else self.name

    @property
    def operands(self) -> list[str]:
        return self.signature.partition("->")[0].replace(",", " ").split()

    @property
    def results(self) -> list[str]:
        return self.signature.partition("->")[2].replace(",", " ").split()

    @property
    def admits(self) -> tuple[Scalar, ...]:
        return tuple(self.code) if isinstance(self.code, Mapping) else ()


MACHINE_TYPES = {str(kind): kind for kind in Scalar if not kind.weak and not kind.is_complex}
"""By the names that signatures give them."""


def signature(operands: Iterable[Scalar], results: Iterable[Scalar] = ()) -> str:
    return " -> ".join(", ".join(str(kind.sized) for kind in side) for side in (operands, results))


def family(make: Callable[_P, Intrinsic]) -> Callable[_P, Intrinsic]:
    """Each row that the function makes records the function and its arguments."""

    @functools.wraps(make)
    def member(*given: _P.args, **named: _P.kwargs) -> Intrinsic:
        return make(*given, **named)._replace(family=member, attributes=(*given, *sorted(named.items())))

    return member
