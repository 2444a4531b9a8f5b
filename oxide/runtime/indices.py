"""`Distinct` and `Offsets`: arrays of indices that carry a fact, as annotations and as checked copies.

**Why the fact stays true.** It is tested on a copy that nothing else refers to. That copy is read-only, as is every
view of it, so no launch, library call or method writes it. Another library need not respect that, so its allocation
is `sealed`: an export lends a further copy.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeVar, cast

import numpy as np

from oxide.compiler.types import CLAIM_NAMES, Claim
from oxide.errors import TooLarge
from oxide.lang.slices import Slice
from oxide.runtime import foreign
from oxide.runtime.binding import CLAIM_FIXES
from oxide.runtime.buffers import DeviceBuffer
from oxide.runtime.callers import conversion, describe, misuse
from oxide.runtime.context import refuse_in_graph
from oxide.runtime.forms import form_of, item_of
from oxide.runtime.host_data import host_data
from oxide.runtime.memory import BufferView
from oxide.runtime.streams import Device, Stream, queue_of
from oxide.runtime.torch_streams import refuse_in_capture

if TYPE_CHECKING:
    import typing_extensions
    from numpy.typing import NDArray

    from oxide.runtime.queues import Queue

    _T = typing_extensions.TypeVar("_T", default=int)
else:
    _T = TypeVar("_T")


class _NoConstructor:
    """Hides one of a buffer's constructors, which would give an array that nothing had checked."""

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"{owner.__name__} is made only by ox.{owner.__name__}(array), which checks the array")


class _Sealed(DeviceBuffer[Any]):
    __slots__ = ()

    if not TYPE_CHECKING:
        empty = zeroed = from_host = from_dlpack = _NoConstructor()

    def __new__(cls, array: Any, /, *, stream: Stream | None = None) -> Self:
        if cls._claim is None:
            raise TypeError("only Distinct and Offsets can be made")
        what = f"ox.{CLAIM_NAMES[cls._claim]}"
        source = _integers(what, array, stream)
        if isinstance(source, DeviceBuffer):
            copy, problem = _checked_copy(cls._claim, source, stream)
        else:
            problem = _violation(cls._claim, source)
        if problem:
            raise misuse(f"{what} was given an array in which {problem}", CLAIM_FIXES[cls._claim])
        return cls._seal(copy if isinstance(source, DeviceBuffer) else DeviceBuffer.from_host(source, stream=stream))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def _seal(cls, copy: BufferView) -> Self:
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
        return type(self)(self)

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
    def from_counts(counts: Any, /, *, stream: Stream | None = None) -> Offsets[int]:
        """0 and the running sums of the counts, in their type."""
        source = _integers("ox.Offsets.from_counts", counts, stream)
        if isinstance(source, DeviceBuffer):
            if (made := _from_counts_on_device(source, stream)) is not None:
                return made
            stream, source = stream or Stream(source.device), source.to_host()  # To say what is wrong.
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
        # NumPy makes floats of no integers at all, and of some that `int64` cannot hold.
        whole = isinstance(array, list | tuple | range) and all(type(value) is int for value in array)
        source = np.array(host_data(array, np.int64 if whole and min(array, default=-1) < 0 else None))
        if whole and source.dtype.kind not in "iu":
            source = host_data(array, np.uint64)
        if not source.ndim and not hasattr(array, "shape"):
            raise misuse(f"{what} takes an array, not {describe(array)}", "give an array or a list of integers")
    if source.dtype.kind not in "iu":
        raise misuse(f"{what} takes integers, but the array holds {source.dtype}", conversion("i64"))
    if source.ndim != 1:
        raise misuse(f"{what} takes an array with 1 axis, not one of shape {source.shape}", "reshape it to 1 axis")
    return source


def _queue_for(source: DeviceBuffer[Any], stream: Stream | None) -> Queue:
    """On the stream's device, or else the array's own."""
    queue = queue_of(stream, source._form.context if stream is None else None)
    refuse_in_capture("the check of a Distinct or an Offsets, which waits,", queue.context)
    queue.context.refuse_to_plan("the check of an array on the device")
    source._usable("the array")
    return queue


def _checked_copy(claim: Claim, source: DeviceBuffer[Any], stream: Stream | None) -> tuple[BufferView, str | None]:
    from oxide.runtime import claims

    queue, form = _queue_for(source, stream), source._form
    if not form.size or form.context is not queue.context or form.alignment < form.item.size:
        source = source.copy(stream=stream)
    return claims.checked_copy(queue, claim, source) if form.size else (source, None)


def _from_counts_on_device(counts: DeviceBuffer[Any], stream: Stream | None) -> Offsets[Any] | None:
    """Nothing if the sums are not offsets. As `_running_sums` argues, that finds every bad count."""
    queue = _queue_for(counts, stream)
    if counts._form.context is not queue.context:
        counts = counts.copy(stream=stream)
    with Device._of(queue.context):
        sums = DeviceBuffer.zeroed(len(counts) + 1, counts.dtype, stream=stream)
        DeviceBuffer._running_sums(counts, sums[1:], stream)
    copy, problem = _checked_copy("offsets", sums, stream)
    return None if problem else cast(Any, Offsets)._seal(copy)  # type: ignore[no-any-return, unused-ignore]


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
