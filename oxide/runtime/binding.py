"""The rules for matching arguments to a kernel's parameters that need no device.

A launch puts values to them, and the mypy plugin what it can tell from types, so the two refuse alike.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import TypeVar

from oxide.compiler.launch import KernelOptions, Parameter
from oxide.compiler.types import CLAIM_NAMES, Claim, slice_name
from oxide.runtime.callers import Refusal

CLAIM_FIXES: dict[Claim, str] = {
    "distinct": "give each element a place of its own, or a negative one for none",
    "offsets": "make the array from the length of each segment, with ox.Offsets.from_counts",
}


class BadArgument(Refusal):
    def __init__(self, culprit: int | str | None, problem: str, fix: str) -> None:
        super().__init__(problem, fix)
        self.culprit = culprit
        """The position or the keyword of the argument to blame, if there is one."""


def check_call(
    kernel: str,
    names: Sequence[str],
    unnamed: int,
    optional: Container[str],
    count: int,
    keywords: Collection[str],
    is_declared: bool = False,
) -> None:
    """Refuse a call with `count` arguments by position. The first `unnamed` parameters take no keyword.

    `is_declared` says whether the kernel declares its block and its grid.
    """
    fix = f"its parameters are ({', '.join(names)})"
    if count > len(names):
        raise BadArgument(len(names), f"it takes {len(names)} arguments, but it was given {count}", fix)
    for name in keywords:
        if name in names[:count]:
            raise BadArgument(name, f"`{name}` was given twice", fix)
        if name not in names[unnamed:]:
            hint = f"; a stream goes in {kernel}[grid, block, stream] or forall(n, stream=...)"
            hint = f"; a stream goes in {kernel}.using(stream)(...)" if is_declared else hint
            raise BadArgument(name, f"it has no keyword parameter `{name}`", fix + hint * (name == "stream"))
    if missing := [f"`{name}`" for name in names[count:] if name not in keywords and name not in optional]:
        raise BadArgument(None, f"it takes {len(names)} arguments, but nothing was given for {', '.join(missing)}", fix)


def needs_brackets(kernel: str, options: KernelOptions | None = None) -> Refusal:
    """For a call of a kernel that does not declare both its block and its grid."""
    problem, missing = "a kernel needs to be told how many threads to run", "block= and grid="
    if options and (options.block or options.grid):
        missing = "grid=" if options.block else "block="
        problem += f", and this one declares no {missing}"
    return Refusal(problem, f"write {kernel}.forall(n)(...) or {kernel}[grid, block](...), or declare {missing}")


def declared(parameter: Parameter) -> str:
    element = parameter.type.__name__ if isinstance(parameter.type, TypeVar) else parameter.type
    if parameter.kind in ("value", "const"):
        return f"`{parameter.name}` has type {element}"
    family = "TensorMap" if parameter.kind == "tensor_map" else slice_name(parameter.access, parameter.rank)
    if parameter.claim:
        return f"`{parameter.name}` is an ox.{CLAIM_NAMES[parameter.claim]}[{element}]"
    return f"`{parameter.name}` is a {family}[{element}]"


def not_an_array(parameter: Parameter, given: str) -> Refusal:
    fix = "pass a DeviceBuffer, a NumPy array or another library's device array"
    return Refusal(f"{declared(parameter)}, but it was given {given}", fix)


def axes(rank: int) -> str:
    return f"{rank} {'axis' if rank == 1 else 'axes'}"


def wrong_rank(parameter: Parameter, rank: int, detail: str = "", copies: bool = False) -> Refusal:
    """With `copies`, reshaping may give another array."""
    fix = f"reshape {'a contiguous copy of ' * copies}it to {axes(parameter.rank)}"
    return Refusal(f"{declared(parameter)}, but the array has {axes(rank)}{detail}", fix, copies=copies)


def wrong_elements(parameter: Parameter, wanted: object, held: object, dtype: str) -> Refusal:
    variable = parameter.type.__name__ if isinstance(parameter.type, TypeVar) else None
    reason = f" with {variable} = {wanted} from another argument" if variable else ""
    return Refusal(f"{declared(parameter)}{reason}, but the array holds {held}", f"make the array with dtype {dtype}")


def read_only(parameter: Parameter) -> Refusal:
    fix = "pass a writable copy, and read the result from that"
    return Refusal(f"{declared(parameter)}, but the array is read-only", fix)


def not_integers(parameter: Parameter, held: object) -> Refusal:
    return Refusal(f"{declared(parameter)}, but the array holds {held}", "make the array with an integer dtype")


def rivals(parameters: Sequence[Parameter], arrays: Iterable[int]) -> list[tuple[int, int]]:
    """The pairs of array arguments that must not overlap."""
    pairs = itertools.combinations(arrays, 2)
    return [(one, other) for one, other in pairs if {parameters[one].access, parameters[other].access} != {"read"}]


def aliases(
    parameters: Sequence[Parameter], arrays: Iterable[int], overlap: Callable[[int, int], bool]
) -> Iterator[BadArgument]:
    for one, other in rivals(parameters, arrays):
        if overlap(one, other):
            written, rival = sorted((parameters[one], parameters[other]), key=lambda each: each.access == "read")
            problem = f"{declared(written)}, so the kernel may write it, but it overlaps `{rival.name}`"
            yield BadArgument(other, problem, "pass separate arrays, or work in place through a single parameter")
