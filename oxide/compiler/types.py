"""The types of the kernel language: what a value, an array element or a launch argument can be."""

from __future__ import annotations

import enum
import functools
from typing import Any, Literal, TypeAlias

import numpy as np

from oxide.formats import FORMATS, FloatFormat
from oxide.tuples import NamedTuple

Dim3: TypeAlias = tuple[int, int, int]
Kind: TypeAlias = Literal["bool", "signed", "unsigned", "float", "complex"]
Access: TypeAlias = Literal["read", "disjoint", "mutable"]
Claim: TypeAlias = Literal["distinct", "offsets"]
"""What `ox.Distinct` and `ox.Offsets` say of an array."""
CLAIM_NAMES: dict[Claim, str] = {"distinct": "Distinct", "offsets": "Offsets"}


class Scalar(enum.Enum):
    """A number type. Python's own four are *weak*: beside a sized type they give way, as in NumPy 2."""

    PY_BOOL = ("bool", "bool", 8, "")
    INT = ("int", "signed", 64, "")
    FLOAT = ("float", "float", 64, "")
    COMPLEX = ("complex", "complex", 128, "")
    BOOL = ("bool", "bool", 8, "bool")
    I8 = ("i8", "signed", 8, "int8")
    I16 = ("i16", "signed", 16, "int16")
    I32 = ("i32", "signed", 32, "int32")
    I64 = ("i64", "signed", 64, "int64")
    U8 = ("u8", "unsigned", 8, "uint8")
    U16 = ("u16", "unsigned", 16, "uint16")
    U32 = ("u32", "unsigned", 32, "uint32")
    U64 = ("u64", "unsigned", 64, "uint64")
    F8E4M3 = ("f8e4m3", "float", 8, "float8_e4m3fn")
    F8E5M2 = ("f8e5m2", "float", 8, "float8_e5m2")
    F16 = ("f16", "float", 16, "float16")
    BF16 = ("bf16", "float", 16, "bfloat16")
    F32 = ("f32", "float", 32, "float32")
    F64 = ("f64", "float", 64, "float64")
    C64 = ("c64", "complex", 64, "complex64")
    C128 = ("c128", "complex", 128, "complex128")

    def __init__(self, label: str, kind: Kind, bits: int, numpy_name: str) -> None:
        self.label = label
        self.kind = kind
        self.bits = bits
        self.numpy_name = numpy_name
        self.weak = not numpy_name
        self.size = bits // 8
        self.alignment = self.size // 2 if kind == "complex" else self.size
        self.is_bool = kind == "bool"
        self.is_integer = kind in ("signed", "unsigned")
        self.is_float = kind == "float"
        self.is_complex = kind == "complex"
        self.level = ("bool", "signed", "float", "complex").index(kind.removeprefix("un"))
        """Booleans, integers, floats and complex numbers, in that order. A value moves up with no cast."""
        self.is_narrow = self.is_float and bits < 32
        """Whether it is a float that is held as bits, and computed in f32."""
        self.is_float8 = self.is_float and bits == 8
        """Whether it is only for storage: as an operand it is an f32."""
        self.low: int = -(1 << (bits - 1)) if kind == "signed" else 0
        """The least value of an integer or boolean type."""
        self.high: int = 1 if kind == "bool" else self.low + (1 << bits) - 1

    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.label

    @property
    def sized(self) -> Scalar:
        """The type that holds this one in memory and in the IR."""
        return _SIZED.get(self, self)

    @property
    def stored(self) -> Scalar:
        """Its C++ type in memory, where a boolean may be any byte."""
        return Scalar.U8 if self.is_bool else self

    @property
    def part(self) -> Scalar:
        """The type of a complex number's real part. Any other type is its own."""
        return _PARTS.get(self, self)

    @property
    def format(self) -> FloatFormat:
        """Of a float type."""
        return FORMATS[self.sized.numpy_name]

    @property
    def is_numpys(self) -> bool:
        """Whether NumPy has it with no other package."""
        return not self.is_float or self.format.package == "numpy"

    @property
    def dtype(self) -> np.dtype[Any]:
        """Raises `ImportError` if it needs a package that is missing."""
        name = self.sized.numpy_name
        return np.dtype(name if self.is_numpys else getattr(self.format.library(), name))

    def wrap(self, value: int) -> int:
        """The value of this integer type that has the same low bits."""
        return (value - self.low) % (1 << self.bits) + self.low


_SIZED = {Scalar.PY_BOOL: Scalar.BOOL, Scalar.INT: Scalar.I64, Scalar.FLOAT: Scalar.F64, Scalar.COMPLEX: Scalar.C128}
_PARTS = {Scalar.COMPLEX: Scalar.FLOAT, Scalar.C64: Scalar.F32, Scalar.C128: Scalar.F64}
_PYTHON: dict[object, Scalar] = {bool: Scalar.PY_BOOL, int: Scalar.INT, float: Scalar.FLOAT, complex: Scalar.COMPLEX}
_NUMPY = {scalar.numpy_name: scalar for scalar in Scalar if not scalar.weak}


def scalar_of_dtype(dtype: np.dtype[Any]) -> Scalar | None:
    """The sized type with this layout, if there is one."""
    return _NUMPY.get(dtype.name) if dtype.isnative else None


def scalar_of_class(cls: object) -> Scalar | None:
    """The type that a class such as `int` or `f32` stands for."""
    if not isinstance(cls, type):
        return None
    if cls in _PYTHON:
        return _PYTHON[cls]
    if issubclass(cls, np.generic):
        return _NUMPY.get({"longlong": "int64", "ulonglong": "uint64"}.get(cls.__name__, cls.__name__))
    return None


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "lshift", "rshift", "and", "or", "xor")
_OTHERS = ("neg", "pos", "abs", "invert", "bool", "int", "float", "complex", "index", "round", "floor", "ceil", "trunc",
           "lt", "le", "gt", "ge", "eq", "ne")  # fmt: skip
NUMERIC_METHODS = [f"__{name}__" for name in (*_OTHERS, *(side + name for side in ("", "r", "i") for name in _BINARY))]


@functools.lru_cache(maxsize=256)
def overridden(cls: type) -> frozenset[str]:
    """The operators, conversions and attributes that a subclass of `int` changes, other than as `IntFlag` does."""
    names = {
        name
        for name in (*NUMERIC_METHODS, "real", "imag")
        if getattr(cls, name, None) not in (getattr(int, name, None), getattr(enum.IntFlag, name, None))
    }
    if any(member.value != int.__int__(member) for member in getattr(cls, "__members__", {}).values()):
        names.add("value")
    return frozenset(names)


class Field(NamedTuple):
    name: str
    type: ValueType | Held
    offset: int


class Held(NamedTuple):
    """The type of a field that memory cannot hold, such as a slice."""

    annotation: object
    size: int = 0
    alignment: int = 1


class Struct(NamedTuple):
    """An `@ox.struct` class, laid out as C would."""

    name: str
    fields: tuple[Field, ...]
    size: int
    alignment: int
    cls: object
    """The class itself, or the static resolver's stand-in for it."""
    arguments: tuple[Element, ...] = ()
    """For the type variables of a generic class."""
    holds_arrays: bool = False
    """Or anything else that is `Held`. It then has no layout, and cannot be stored or given to another thread."""

    def __str__(self) -> str:
        return self.name


Element: TypeAlias = Scalar | Struct


class ArrayType(NamedTuple):
    access: Access
    rank: int
    element: Element
    claim: Claim | None = None

    def __str__(self) -> str:
        return f"{slice_name(self.access, self.rank, self.claim)}[{self.element}]"


class MapType(NamedTuple):
    """A tensor map."""

    rank: int
    element: Element
    box: tuple[int, ...] = ()
    """In NumPy's order. mypy does not know it."""
    swizzle: int = 0


class TupleType(NamedTuple):
    """In a struct it is laid out as one, which for items of one type is C's array."""

    items: tuple[Element | TupleType, ...]

    def __str__(self) -> str:
        return f"tuple[{', '.join(map(str, self.items))}]"

    @property
    def fields(self) -> tuple[Field, ...]:
        fields, end = [], 0
        for position, item in enumerate(self.items):
            fields.append(Field(str(position), item, end + -end % item.alignment))
            end = fields[-1].offset + item.size
        return tuple(fields)

    @property
    def alignment(self) -> int:
        return max((item.alignment for item in self.items), default=1)

    @property
    def size(self) -> int:
        end = sum(field.offset + field.type.size for field in self.fields[-1:])
        return end + -end % self.alignment


ValueType: TypeAlias = Scalar | Struct | TupleType
"""What consists of numbers alone."""


class Resident(NamedTuple):
    """A number or a struct that was given as an array with no axes, and that the kernel reads from there."""

    type: Element
    element: Element
    """The array's."""


class Constant(NamedTuple):
    """The argument of a `Const` parameter, or `None` for an optional argument that is absent."""

    value: bool | int | float | None
    label: str
    """The value's `repr`, which keeps 1, 1.0 and True apart, and 0.0 and -0.0."""

    @staticmethod
    def of(value: bool | int | float | None) -> Constant:
        return Constant(value, repr(value))


class FunctionType(NamedTuple):
    """A function argument: its code, and the types of the captured numbers that travel with it."""

    function: object
    """Hashable, and equal for two functions that compile alike."""
    captured: tuple[tuple[str, Element | TupleType], ...]


class Unknown(NamedTuple):
    """A `Const` or function argument that only a launch will supply. mypy checks kernels with these."""

    type: Element | TupleType | None
    """The constant's type, or the type that the function returns."""
    callable: bool = False


class WitnessType(NamedTuple):
    """A witness argument, for checking a device function by itself."""

    rank: int


ArgumentType: TypeAlias = (
    Scalar | Struct | TupleType | ArrayType | MapType | Constant | FunctionType | Unknown | WitnessType | Resident
)
"""All that the compiler knows of one argument. A kernel has one specialisation per tuple of these."""


def slice_name(access: Access, rank: int, claim: Claim | None = None) -> str:
    if claim:
        return CLAIM_NAMES[claim]
    family = {"read": "Slice", "disjoint": "DisjointSlice", "mutable": "MutSlice"}[access]
    return family + ("" if rank == 1 else f"{rank}D")


def leaves(argument: ArgumentType | Held) -> list[Scalar]:
    """The real numbers that an argument passed by value consists of, depth first; real parts before imaginary."""
    match argument:
        case Scalar():
            return [argument.part] * (2 if argument.is_complex else 1)
        case Struct():
            return [leaf for field in argument.fields for leaf in leaves(field.type)]
        case TupleType():
            return [leaf for item in argument.items for leaf in leaves(item)]
        case FunctionType():
            return [leaf for _, item in argument.captured for leaf in leaves(item)]
        case _:
            return []
