"""`Distinct` and `Offsets`: arrays of indices that carry a fact, as annotations and as checked copies.

**Why the fact stays true.** It is tested on a copy that nothing else refers to. That copy is read-only, as is every
view of it, so no launch, library call or method writes it. Another library need not respect that, so its allocation
is `sealed`: an export lends a further copy.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np

from oxide.compiler.types import CLAIM_NAMES, Claim
from oxide.errors import TooLarge
from oxide.lang.slices import Slice
from oxide.runtime import foreign
from oxide.runtime.buffers import DeviceBuffer
from oxide.runtime.callers import conversion, misuse
from oxide.runtime.context import refuse_in_graph
from oxide.runtime.forms import form_of, item_of
from oxide.runtime.host_data import host_data
from oxide.runtime.streams import Stream

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oxide.runtime.streams import Device

_T = TypeVar("_T")
_FIXES: dict[Claim, str] = {
    "distinct": "give each element a place of its own, or a negative one for none",
    "offsets": "make it from the length of each segment, with ox.Offsets.from_counts",
}


class _Sealed(DeviceBuffer[Any]):
    __slots__ = ()

    def __new__(cls, array: Any, /, *, stream: Stream | None = None) -> Self:
        if cls._claim is None:
            raise TypeError("only Distinct and Offsets can be made")
        what = f"ox.{CLAIM_NAMES[cls._claim]}"
        source = _integers(what, array, stream)
        if isinstance(source, DeviceBuffer):
            source = source.to_host(stream=stream)
        if problem := _violation(cls._claim, source):
            raise misuse(f"{what} was given an array in which {problem}", _FIXES[cls._claim])
        return cls._seal(DeviceBuffer.from_host(source, stream=stream))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def _seal(cls, copy: DeviceBuffer[Any]) -> Self:
        """From a buffer that has the fact, and that nobody else has seen."""
        form, copy._allocation.sealed = copy._form, True
        return cls._make(copy._allocation, copy._address, form_of(form.context, form.item, form.shape, readonly=True))

    def __getitem__(self, index: Any) -> DeviceBuffer[Any]:  # type: ignore[override, unused-ignore]
        """A range that runs forwards keeps the fact."""
        view = super().__getitem__(index)
        keeps = view.ndim == 1 and view._form.strides[0] > 0
        return self._make(view._allocation, view._address, view._form) if keeps else view

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.to_host(),)

    def __copy__(self) -> Self:
        return self._seal(self.copy())

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __repr__(self) -> str:
        return super().__repr__().replace("DeviceBuffer", type(self).__name__, 1).replace(", read-only", "")


if TYPE_CHECKING:

    class _Checked(Slice[_T]):
        """A checker must take an element for a number, as in a kernel, so it is not told that this is a buffer."""

        _claim: ClassVar[Claim | None]

        def __init__(self, array: Any, /, *, stream: Stream | None = None) -> None: ...
        @property
        def dtype(self) -> np.dtype[Any]: ...
        @property
        def device(self) -> Device: ...
        @property
        def nbytes(self) -> int: ...
        def to_host(self, *, stream: Stream | None = None) -> NDArray[Any]: ...
        def copy(self, *, stream: Stream | None = None) -> DeviceBuffer[Any]: ...
        def astype(self, dtype: Any, *, stream: Stream | None = None) -> DeviceBuffer[Any]: ...
        def free(self) -> None: ...
        def __enter__(self) -> Self: ...
        def __exit__(self, kind: object, *error: object) -> None: ...
        def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]: ...
        def __dlpack__(self, *, stream: int | None = None) -> Any: ...
        def __dlpack_device__(self) -> tuple[int, int]: ...

else:

    class _Checked(_Sealed, Slice[_T]):
        pass


class Distinct(_Checked[_T]):
    """A read-only 1-D array of integers in which no two that are not negative are equal.

    A negative element means "no place", and may repeat. So `out[slots[i]] = v` is proved free of races.
    `Distinct(array)` checks once and keeps a copy. A launch that is given a plain array checks it each time.
    """

    _claim: ClassVar[Claim | None] = "distinct"


class Offsets(_Checked[_T]):
    """A read-only 1-D array of integers in which none is negative, and none is less than the one before.

    So the segments `range(starts[r], starts[r + 1])` are proved disjoint. `Offsets(array)` checks once and keeps a
    copy. A launch that is given a plain array checks it each time.
    """

    _claim: ClassVar[Claim | None] = "offsets"

    @staticmethod
    def from_counts(counts: Any, /, *, stream: Stream | None = None) -> Offsets[Any]:
        """0 and the running sums of the counts, in their type."""
        source = _integers("ox.Offsets.from_counts", counts, stream)
        if isinstance(source, DeviceBuffer):
            source = source.to_host(stream=stream)
        return Offsets(_running_sums(source), stream=stream)


def _integers(what: str, array: Any, stream: Stream | None) -> DeviceBuffer[Any] | NDArray[Any]:
    """An array on a device, or else a copy on the host that no other thread can change."""
    refuse_in_graph(f"{what}()")
    source: DeviceBuffer[Any] | NDArray[Any]
    if isinstance(array, DeviceBuffer):
        source = array
    elif (
        foreign.is_array(array)
        and not isinstance(array, np.ndarray)
        and (foreign.gpu_of(array) or not hasattr(array, "__array__"))
    ):
        source = DeviceBuffer.from_dlpack(array, stream=stream)
    else:
        source = np.array(host_data(array, np.int64 if isinstance(array, list | tuple | range) and not array else None))
    if source.dtype.kind not in "iu":
        raise misuse(f"{what} takes integers, but the array holds {source.dtype}", conversion("i64"))
    if source.ndim != 1:
        raise misuse(f"{what} takes an array with 1 axis, not one of shape {source.shape}", "reshape it to 1 axis")
    return source


def _violation(claim: Claim, values: NDArray[Any]) -> str | None:
    """Which elements of a host array belie a claim, in the words of `claim_kernels.py`."""
    if claim == "offsets":
        if len(values) and values[0] < 0:
            return f"element 0 is {values[0]}, which is negative"
        for i in np.flatnonzero(values[1:] < values[:-1])[:1] + 1:
            return f"element {i - 1} is {values[i - 1]} and element {i} is {values[i]}, which is less"
        return None
    ordered = np.sort(values)
    for value in ordered[1:][(ordered[1:] == ordered[:-1]) & (ordered[1:] >= 0)][:1]:
        first, second = np.flatnonzero(values == value)[:2]
        return f"elements {first} and {second} are both {value}"
    return None


def _running_sums(counts: NDArray[Any]) -> NDArray[Any]:
    """The first sum that goes wrong is less than the one before, whether it wrapped or its count was negative."""
    sums = np.zeros(len(counts) + 1, counts.dtype.newbyteorder("="))
    np.cumsum(counts, dtype=sums.dtype, out=sums[1:])
    for i in np.flatnonzero(sums[1:] < sums[:-1])[:1]:
        if counts[i] < 0:
            problem = f"ox.Offsets.from_counts was given an array in which count {i} is {counts[i]}, which is negative"
            raise misuse(problem, "give an empty segment the count 0")
        problem = f"counts 0 to {i} add up to {int(sums[i]) + int(counts[i])}, which does not fit {item_of(sums.dtype)}"
        raise misuse(problem, conversion("i64") if sums.itemsize < 8 else "give smaller counts", TooLarge)
    return sums
