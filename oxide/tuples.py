"""Records that are quick to define, for oxide's own use.

`typing.NamedTuple` compiles source text for each class and for each of its annotations, which for the hundred that a
first kernel needs is a fifth of the time to start. Here classes with as many fields share their code. To mypy this
`NamedTuple` is `typing`'s. A class that users see in a kernel, or that is generic, takes the real one.
"""

import collections
import functools
from types import CodeType, FunctionType
from typing import TYPE_CHECKING


@functools.cache
def _assignments(length: int) -> CodeType:
    parameters = ", ".join(f"_{index}" for index in range(length))
    scope: dict[str, FunctionType] = {}
    exec(f"def __init__(self, {parameters}): " + "; ".join(f"self._{k} = _{k}" for k in range(length)), scope)
    return scope["__init__"].__code__


def initializer(fields: tuple[str, ...], defaults: tuple[object, ...]) -> FunctionType:
    """An `__init__` that sets these attributes, for a dataclass, whose own would be compiled for it alone."""
    code = _assignments(len(fields)).replace(co_varnames=("self", *fields), co_names=fields)
    return FunctionType(code, {}, "__init__", defaults)


if TYPE_CHECKING:
    from typing import NamedTuple as NamedTuple
else:
    _Field = type(collections.namedtuple("_", "first").first)

    @functools.cache
    def _constructor(length):
        """The code of `__new__` for so many fields, whatever their names."""
        fields = "".join(f"_{index}, " for index in range(length))
        return eval(f"lambda _cls, {fields}: _new(_cls, ({fields}))").__code__

    _new = tuple.__new__

    class _Methods(tuple):
        __slots__ = ()

        @classmethod
        def _make(cls, values):
            return cls(*values)

        def _replace(self, /, **changes):
            changed = _new(type(self), map(changes.pop, self._fields, self))
            if changes:
                raise TypeError(f"{type(self).__name__} has no field {', '.join(changes)}")
            return changed

        def _asdict(self):
            return dict(zip(self._fields, self, strict=True))

        def __getnewargs__(self):
            return tuple(self)

        def __repr__(self):
            return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"

    class _Maker(type):
        def __new__(cls, name, _, members):
            made = type(name, (_Methods,), members | {"__slots__": ()})
            made._fields = made.__match_args__ = fields = tuple(made.__annotations__)
            made._field_defaults = defaults = {field: members[field] for field in fields if field in members}
            if fields[len(fields) - len(defaults) :] != tuple(defaults):
                raise TypeError(f"in {name}, a field with no default follows one that has one")
            code = _constructor(len(fields)).replace(co_varnames=("_cls", *fields), co_qualname=f"{name}.__new__")
            made.__new__ = staticmethod(FunctionType(code, globals(), "__new__", tuple(defaults.values())))
            for index, field in enumerate(fields):
                setattr(made, field, _Field(index, None))
            return made

    NamedTuple = type.__new__(_Maker, "NamedTuple", (), {})
