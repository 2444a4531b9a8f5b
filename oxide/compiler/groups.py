"""Arguments that are taken apart: tuples and structs that hold arrays or have type variables, and named tuples.

Each member is a `Parameter` of its own, named by its path, such as `a.values`. So the launcher, the plan and the prover
see only plain parameters, and every rule on those holds for a member with no case of its own. Only the front end puts
the group together again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from oxide.compiler.types import Constant
from oxide.tuples import NamedTuple


class ArgumentGroup(NamedTuple):
    name: str
    """Its path."""
    cls: type
    """`tuple`, a `NamedTuple` or a struct."""
    annotation: object
    members: tuple[tuple[str | int, ArgumentGroup | None], ...]
    """By field or position. `None` stands for the next parameter."""
    optional: bool

    @property
    def size(self) -> int:
        """How many parameters it has."""
        return sum(inner.size if inner else 1 for _, inner in self.members)

    @property
    def absent(self) -> Constant:
        """The argument of each of its parameters when the group itself is `None`."""
        return Constant(None, self.name)

    def path(self, key: str | int) -> str:
        return f"{self.name}[{key}]" if isinstance(key, int) else f"{self.name}.{key}"

    def nested(self, start: int) -> Iterator[tuple[int, ArgumentGroup]]:
        """This group and those in it, each with the position of its first parameter."""
        yield start, self
        for _, inner in self.members:
            yield from inner.nested(start) if inner else ()
            start += inner.size if inner else 1


def declared(parameters: Sequence[object]) -> Iterator[tuple[int, ArgumentGroup | None]]:
    """For each parameter as it is written, the position of its first member and its group, if it is one."""
    position = 0
    while position < len(parameters):
        yield position, (group := getattr(parameters[position], "group", None))
        position += group.size if group else 1


def every(parameters: Sequence[object]) -> list[tuple[int, ArgumentGroup]]:
    """The groups at any depth, outer ones first."""
    return [found for start, group in declared(parameters) if group for found in group.nested(start)]
