"""Element types as mypy's types carry them.

To a checker `f32` and `f64` are both `float`. A `DeviceBuffer` keeps the difference in a second type argument, such as
`Literal["f32"]`. A slice keeps it in an extra attribute, which only launches read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, get_args

from mypy.nodes import SymbolTableNode, TypeAlias, TypeInfo
from mypy.types import AnyType, Instance, LiteralType, TupleType, Type, TypeOfAny, UnionType, get_proper_type

from oxide.compiler.types import CLAIM_NAMES, Access, Scalar, slice_name
from oxide.lang.slices import MAX_RANK

BUFFER = "oxide.runtime.buffers.DeviceBuffer"
SLICES: dict[str, tuple[int, Access]] = {
    f"oxide.lang.slices.{slice_name(access, rank)}": (rank, access)
    for access in get_args(Access)
    for rank in range(1, MAX_RANK + 1)
}
CLAIMS = {f"oxide.runtime.indices.{name}": claim for claim, name in CLAIM_NAMES.items()}
SLICES.update(dict.fromkeys(CLAIMS, (1, "read")))

Lookup = Callable[[str], SymbolTableNode | None]

_ATTRIBUTE = "element type"
_BY_NAME = {kind.label: kind for kind in Scalar if not kind.weak}
_PYTHON = {f"builtins.{kind}": kind for kind in Scalar if kind.weak}
_NUMPY = {f"numpy.{kind.numpy_name}": kind for kind in _BY_NAME.values()} | {"numpy.bool": Scalar.BOOL}
"""Before NumPy 2.6, its stubs write most of these as one of the families with a number of bits."""
_FAMILIES = {
    "numpy.signedinteger": "i",
    "numpy.unsignedinteger": "u",
    "numpy.floating": "f",
    "numpy.complexfloating": "c",
}
_BUILTINS = {"bool": "bool", "signed": "int", "unsigned": "int", "float": "float", "complex": "complex"}


class ArrayInfo(NamedTuple):
    """What a type says of an array. `None` is unknown."""

    element: Type | None
    width: Scalar | None
    rank: int | None = None


def named(fullname: str) -> Scalar | None:
    """The type that one of oxide's aliases stands for."""
    module, _, name = fullname.rpartition(".")
    return _BY_NAME.get(name) if module == "oxide.lang.scalars" else None


def scalar_of(kind: Type | None) -> Scalar | None:
    """The type of a Python or NumPy number."""
    kind = get_proper_type(kind)
    kind = kind.fallback if isinstance(kind, LiteralType) else kind
    if not isinstance(kind, Instance):
        return None
    name = kind.type.fullname
    if name in _FAMILIES and isinstance(bits := get_proper_type(kind.args[0]), Instance):
        count = bits.type.name.strip("_Bit")
        return _BY_NAME.get(f"{_FAMILIES[name]}{int(count) * (1 + ('complex' in name))}") if count.isdigit() else None
    return _PYTHON.get(name) or _NUMPY.get(name)


def instance(lookup: Lookup, fullname: str) -> Instance | None:
    """A class, or an alias of one, with `Any` for its arguments."""
    node = symbol.node if (symbol := lookup(fullname)) else None
    if isinstance(node, TypeAlias):
        return target if isinstance(target := get_proper_type(node.target), Instance) else None
    if isinstance(node, TypeInfo):
        return Instance(node, [AnyType(TypeOfAny.special_form)] * len(node.defn.type_vars))
    return None


def builtin_for(lookup: Lookup, width: Scalar) -> Instance:
    found = instance(lookup, f"builtins.{_BUILTINS[width.kind]}")
    assert found
    return found


def _literal(lookup: Lookup, width: Scalar) -> LiteralType:
    text = instance(lookup, "builtins.str")
    assert text
    return LiteralType(width.sized.label, text)


def with_width(lookup: Lookup, array: Instance, width: Scalar) -> Instance:
    """A buffer's or a slice's type, made to hold these numbers."""
    if array.type.fullname == BUFFER:
        return array.copy_modified(args=[builtin_for(lookup, width), _literal(lookup, width)])
    return array.copy_with_extra_attr(_ATTRIBUTE, _literal(lookup, width))


def _width(kind: Type | None) -> Scalar | None:
    kind = get_proper_type(kind)
    return _BY_NAME.get(str(kind.value)) if isinstance(kind, LiteralType) else None


def of_slice(formal: Instance) -> ArrayInfo:
    width = _width(formal.extra_attrs.attrs.get(_ATTRIBUTE)) if formal.extra_attrs else None
    return ArrayInfo(formal.args[0], width, SLICES[formal.type.fullname][0])


def of_array(lookup: Lookup, kind: Type) -> ArrayInfo | None:
    """`None` unless it is a `DeviceBuffer` or a NumPy array."""
    kind = get_proper_type(kind)
    if not isinstance(kind, Instance) or len(kind.args) != 2:
        return None
    first, second = map(get_proper_type, kind.args)
    if kind.type.fullname == BUFFER:
        return ArrayInfo(None if isinstance(first, AnyType) else first, _width(second))
    if kind.type.fullname != "numpy.ndarray":
        return None
    width = scalar_of(second.args[0]) if isinstance(second, Instance) and second.args else None
    return ArrayInfo(width and builtin_for(lookup, width), width, rank_of(first))


def rank_of(shape: Type) -> int | None:
    """The number of axes in a shape of this type."""
    shape = get_proper_type(shape)
    if isinstance(shape, TupleType):
        return len(shape.items) if all(scalar_of(item) or is_any(item) for item in shape.items) else None
    return 1 if scalar_of(shape) is Scalar.INT else None


def mentions_arrays(kind: Type) -> bool:
    """Whether it is an array, or may hold one."""
    kind = get_proper_type(kind)
    if isinstance(kind, Instance):
        return kind.type.fullname in (BUFFER, "numpy.ndarray") or any(map(mentions_arrays, kind.args))
    return isinstance(kind, TupleType | UnionType) and any(map(mentions_arrays, kind.items))


def is_any(kind: Type) -> bool:
    return isinstance(get_proper_type(kind), AnyType)


def only(lookup: Lookup, result: Type, made: ArrayInfo, sure: ArrayInfo) -> Type:
    """A NumPy array's type, without those of its claims that are not sure."""
    kind = get_proper_type(result if sure.width or not made.width else with_dtype(lookup, result, None))
    if sure.rank is None and made.rank is not None and isinstance(kind, Instance):
        return kind.copy_modified(args=[instance(lookup, "builtins.tuple") or kind.args[0], kind.args[1]])
    return kind


def with_dtype(lookup: Lookup, result: Type, width: Scalar | None) -> Type:
    """A NumPy array's or dtype's type, with another element type. `None` is `Any`."""
    kind = get_proper_type(result)
    element = (width and instance(lookup, f"numpy.{width.sized.numpy_name}")) or AnyType(TypeOfAny.special_form)
    if isinstance(kind, Instance) and kind.type.fullname == "numpy.dtype":
        return kind.copy_modified(args=[element])
    if isinstance(kind, Instance) and kind.type.fullname == "numpy.ndarray":
        return kind.copy_modified(args=[kind.args[0], with_dtype(lookup, kind.args[1], width)])
    return result
