"""oxide's `NamedTuple`, against `typing`'s."""

import copy
import inspect
import pickle
import typing

import pytest

from oxide import tuples


class Ours(tuples.NamedTuple):
    """A record."""

    first: int
    index: str = "i"
    last: tuple[int, ...] = ()

    @property
    def doubled(self):
        return 2 * self.first


class Theirs(typing.NamedTuple):
    """A record."""

    first: int
    index: str = "i"
    last: tuple[int, ...] = ()

    @property
    def doubled(self):
        return 2 * self.first


def matched(cls):
    match cls(1, "j"):
        case cls(first, index, last=last):
            return first, index, last


USES = [
    lambda cls: (cls(1), cls(1, "j", (2,)), cls(last=(2,), first=1), cls._make(iter([1, "j", ()]))),
    lambda cls: (cls(1).first, cls(1).index, cls(1).doubled, cls(1)[1:], hash(cls(1)), hasattr(cls(1), "__dict__")),
    lambda cls: (cls._fields, cls._field_defaults, cls.__doc__, list(inspect.signature(cls).parameters)),
    lambda cls: (cls(1)._replace(last=(2,)), type(cls(1)._replace()) is cls, cls(1)._asdict()),
    lambda cls: repr(cls(1)).removeprefix(cls.__name__),
    lambda cls: [(made, type(made) is cls) for made in (copy.deepcopy(cls(1)), pickle.loads(pickle.dumps(cls(1))))],
    matched,
]
MISUSES = [
    lambda cls: cls(),
    lambda cls: cls(1, 2, 3, 4),
    lambda cls: cls(1, other=2),
    lambda cls: cls(1)._replace(other=2),
    lambda cls: setattr(cls(1), "first", 2),
]


@pytest.mark.parametrize("use", USES)
def test_it_gives_the_same(use):
    assert use(Ours) == use(Theirs)


@pytest.mark.parametrize("cls", [Ours, Theirs])
@pytest.mark.parametrize("misuse", MISUSES)
def test_it_refuses_the_same(misuse, cls):
    with pytest.raises((TypeError, ValueError, AttributeError)):
        misuse(cls)


def test_an_initializer_sets_its_fields():
    class Node:
        __init__ = tuples.initializer(("first", "second", "last"), (2, 3))

    assert vars(Node(1, last=4)) == {"first": 1, "second": 2, "last": 4}
    with pytest.raises(TypeError, match="first"):
        Node()


def test_defaults_come_last():
    with pytest.raises(TypeError, match="no default"):

        class Wrong(tuples.NamedTuple):
            first: int = 0
            last: int
