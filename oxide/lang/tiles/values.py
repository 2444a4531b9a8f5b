"""Tiles, and what is done with them in registers."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, overload

from oxide.lang.marks import kernel_only, outside_kernel

T = TypeVar("T")
U = TypeVar("U")

if TYPE_CHECKING:
    from oxide.lang.slices import MutSlice, MutSlice2D, Slice, Slice2D

    Operand: TypeAlias = "Tile[Any] | float"
    Mask: TypeAlias = "Tile[Any] | bool | None"
Pair: TypeAlias = tuple[int, int]


class _Handle(Generic[T]):
    __oxide_handle__ = True

    def __init__(self) -> None:
        outside_kernel(f"a {type(self).__name__}")

    if TYPE_CHECKING:

        @property
        def shape(self) -> Pair:
            """Rows and columns."""

        @property
        def dtype(self) -> type[T]:
            """The type of an element, as `astype` takes it."""


class Tile(_Handle[T]):
    """A matrix in the block's registers. It never changes; operators give new tiles, and broadcast as NumPy's do.

    It may have any shape that fits. Multiples of 16 rows and 8 columns waste no registers.
    """

    if TYPE_CHECKING:

        def astype(self, dtype: type[U] | TypeVar, /) -> Tile[U]:
            """Each element, converted as `dtype(x)` converts it."""

        def row_sum(self) -> Tile[T]:
            """The sum of each row, as a tile of one column. Half precision is added in f32."""

        def row_max(self) -> Tile[T]:
            """The greatest of each row, as a tile of one column. A `nan` wins."""

        def row_min(self) -> Tile[T]:
            """The least of each row, as a tile of one column. A `nan` wins."""

        def row_reduce(self, function: Callable[[T, T], T], /) -> Tile[T]:
            """Each row, combined in no set order by an associative and commutative function."""

        def column_sum(self) -> Tile[T]:
            """The sum of each column, as a tile of one row. Half precision is added in f32."""

        def column_max(self) -> Tile[T]:
            """The greatest of each column, as a tile of one row. A `nan` wins."""

        def column_min(self) -> Tile[T]:
            """The least of each column, as a tile of one row. A `nan` wins."""

        def column_reduce(self, function: Callable[[T, T], T], /) -> Tile[T]:
            """Each column, combined in no set order by an associative and commutative function."""

        def transpose(self) -> Tile[T]:
            """Rows and columns exchanged. It goes through shared memory, unlike a `SharedTile`'s."""

        def __neg__(self) -> Tile[T]: ...
        def __invert__(self) -> Tile[T]: ...
        def __add__(self, other: Operand) -> Tile[Any]: ...
        def __sub__(self, other: Operand) -> Tile[Any]: ...
        def __mul__(self, other: Operand) -> Tile[Any]: ...
        def __truediv__(self, other: Operand) -> Tile[Any]: ...
        def __floordiv__(self, other: Operand) -> Tile[Any]: ...
        def __mod__(self, other: Operand) -> Tile[Any]: ...
        def __pow__(self, other: Operand) -> Tile[Any]: ...
        def __and__(self, other: Operand) -> Tile[Any]: ...
        def __or__(self, other: Operand) -> Tile[Any]: ...
        def __xor__(self, other: Operand) -> Tile[Any]: ...
        def __lshift__(self, other: Operand) -> Tile[Any]: ...
        def __rshift__(self, other: Operand) -> Tile[Any]: ...
        def __radd__(self, other: float) -> Tile[Any]: ...
        def __rsub__(self, other: float) -> Tile[Any]: ...
        def __rmul__(self, other: float) -> Tile[Any]: ...
        def __rtruediv__(self, other: float) -> Tile[Any]: ...
        def __rfloordiv__(self, other: float) -> Tile[Any]: ...
        def __rmod__(self, other: float) -> Tile[Any]: ...
        def __rpow__(self, other: float) -> Tile[Any]: ...
        def __rand__(self, other: int) -> Tile[Any]: ...
        def __ror__(self, other: int) -> Tile[Any]: ...
        def __rxor__(self, other: int) -> Tile[Any]: ...
        def __rlshift__(self, other: int) -> Tile[Any]: ...
        def __rrshift__(self, other: int) -> Tile[Any]: ...
        def __lt__(self, other: Operand) -> Tile[bool]: ...
        def __le__(self, other: Operand) -> Tile[bool]: ...
        def __gt__(self, other: Operand) -> Tile[bool]: ...
        def __ge__(self, other: Operand) -> Tile[bool]: ...
        def __eq__(self, other: Operand) -> Tile[bool]: ...  # type: ignore[override]
        def __ne__(self, other: Operand) -> Tile[bool]: ...  # type: ignore[override]


class Window(_Handle[T]):
    """A rectangle that slides over an array, from which a `pipeline` copies tiles."""


class SharedTile(_Handle[T]):
    """A read-only matrix in shared memory, which exists for one iteration of a `pipeline`."""

    if TYPE_CHECKING:

        def load(self) -> Tile[T]:
            """A copy in registers, which may outlive the iteration."""

        def transpose(self) -> SharedTile[T]:
            """The same memory with rows and columns exchanged. It costs nothing."""


@kernel_only
def zeros(shape: Pair, /) -> Tile[float]:
    """A tile of f32 zeros, such as an accumulator starts as."""


@kernel_only
def full(shape: Pair, value: T, /) -> Tile[T]:
    """A tile with one value everywhere. A Python float becomes an f32."""


@kernel_only
def row_numbers(rows: int, /) -> Tile[int]:
    """A tile of one column that counts from 0."""


@kernel_only
def column_numbers(columns: int, /) -> Tile[int]:
    """A tile of one row that counts from 0."""


@overload
def load(array: Slice2D[T], origin: Pair, shape: Pair, *, fill: float = 0, mask: Mask = None) -> Tile[T]: ...
@overload
def load(array: Slice[T], origin: int, shape: Pair, *, fill: float = 0, mask: Mask = None) -> Tile[T]: ...
@kernel_only
def load(array: Any, origin: Any, shape: Pair, *, fill: float = 0, mask: Mask = None) -> Any:
    """The elements from `origin` on. Those outside the array or view, or where `mask` is false, are `fill`.

    A 1-D array gives one row or one column. The mask broadcasts to the shape.
    """


@overload
def store(array: MutSlice2D[Any], origin: Pair, tile: Tile[Any], *, mask: Mask = None) -> None: ...
@overload
def store(array: MutSlice[Any], origin: int, tile: Tile[Any], *, mask: Mask = None) -> None: ...
@kernel_only
def store(array: Any, origin: Any, tile: Tile[Any], *, mask: Mask = None) -> None:
    """Write a tile from `origin` on, converting as any store does.

    What falls outside the array or view, or where `mask` is false, is left out.
    """


@overload
def atomic_add(array: MutSlice2D[Any], origin: Pair, tile: Tile[Any], *, mask: Mask = None) -> None: ...
@overload
def atomic_add(array: MutSlice[Any], origin: int, tile: Tile[Any], *, mask: Mask = None) -> None: ...
@kernel_only
def atomic_add(array: Any, origin: Any, tile: Tile[Any], *, mask: Mask = None) -> None:
    """As `store`, but each element is added by a relaxed atomic, so the tiles of different blocks may overlap."""


@kernel_only
def map(function: Callable[..., T], /, *operands: Operand) -> Tile[T]:
    """`function` of each element of some tiles and numbers, which broadcast. It may read arrays, but not write them."""


@kernel_only
def where(condition: Tile[Any] | bool, if_true: Operand, if_false: Operand, /) -> Tile[Any]:
    """One value or the other for each element, as `np.where`."""
