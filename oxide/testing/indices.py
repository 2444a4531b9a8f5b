"""Arrays for `ox.Distinct` and `ox.Offsets` parameters: always valid, and as awkward as that allows."""

from __future__ import annotations

from typing import Any

import numpy as np
from hypothesis import strategies as st

from oxide.compiler.frontend import signatures
from oxide.compiler.types import Scalar
from oxide.errors import ArgumentError
from oxide.integers import integer
from oxide.runtime.callers import describe
from oxide.testing.contents import FLAVOURS, SEEDS, Array, Flavour

_LENGTHS = st.sampled_from([0, 1, 2, 3, 5, 8, 31, 32, 33, 100, 257])
_ABSENT = {Flavour.SMALL: 0.3, Flavour.LARGE: 0.1, Flavour.EDGES: 0.7, Flavour.ONLY_EDGES: 1.0}
"""The share of the elements that have no place."""


def distinct_array(
    kind: Scalar, length: int, below: int, absent: tuple[int, ...], flavour: Flavour, seed: list[int]
) -> Array:
    """Places under `below`, among the negative numbers in `absent`. Without any of those, `length` must fit."""
    random, below = np.random.default_rng(seed), min(below, kind.high + 1)
    placed = random.random(length) >= (_ABSENT.get(flavour, 0) if absent else 0)
    placed[random.permutation(np.flatnonzero(placed))[below:]] = False
    count = int(placed.sum())
    if flavour is Flavour.ZEROS:
        places = np.arange(count, dtype=np.uint64)
    elif flavour in (Flavour.COUNTING, Flavour.EDGES):
        places = np.uint64(max(below - 1, 0)) - np.arange(count, dtype=np.uint64)
    elif flavour is Flavour.LARGE:
        places = random.permutation(count).astype(np.uint64) << np.uint64((below // (count + 1) // 2).bit_length())
    else:
        places = random.choice(min(below, 2**62), count, replace=False).astype(np.uint64)
    array: Array = random.choice(np.array(absent or (0,), kind.dtype), length)
    array[placed] = places
    return array


def offsets_array(kind: Scalar, length: int, first: int, last: int, flavour: Flavour, seed: list[int]) -> Array:
    """From `first` to `last`, if it has room for both."""
    random = np.random.default_rng(seed)
    if flavour <= Flavour.COUNTING:
        return np.array([first + (last - first) * n // max(length - 1, 1) for n in range(length)], kind.dtype)
    # With few places to cut, most segments are empty and some are long.
    count = {Flavour.SMALL: length // 3, Flavour.EDGES: 1, Flavour.ONLY_EDGES: 0}.get(flavour, 4 * length)
    cuts = np.append(random.integers(first, last, count, kind.dtype, True), np.array([first, last], kind.dtype))
    array = np.sort(random.choice(cuts, length))
    array[-1:], array[:1] = last, first
    return array


def distinct(dtype: Any, length: Any = None, below: Any = None, *, negative: bool = True) -> st.SearchStrategy[Array]:
    """A strategy for NumPy arrays that are valid for `ox.Distinct[dtype]`, empty ones included.

    Their places are under `below`, by default anywhere in the type. Unless `negative` is false, some elements are
    negative, and repeat. `length` and `below` may be numbers or strategies.
    """
    kind = _integer_type(dtype)
    absent = (-1, -1, -1, -2, kind.low) if negative and kind.low else ()
    lengths, bounds = _sizes("length", length, _LENGTHS), _sizes("below", below, st.just(kind.high + 1))

    @st.composite
    def arrays(draw: st.DrawFn) -> Array:
        count, bound = draw(lengths), min(draw(bounds), kind.high + 1)
        if count > bound and not absent:
            if length is not None and not isinstance(length, st.SearchStrategy):
                problem = f"{count} distinct {kind} elements do not fit under {bound}"
                raise ArgumentError(f"{problem}\nfix: ask for fewer, or allow negative ones in a signed type")
            count = bound
        return distinct_array(kind, count, bound, absent, draw(FLAVOURS), [draw(SEEDS)])

    return arrays()


def offsets(dtype: Any, segments: Any = None, total: Any = None) -> st.SearchStrategy[Array]:
    """A strategy for NumPy arrays that are valid for `ox.Offsets[dtype]`, often with empty segments.

    They have `segments + 1` elements, and by default may have none. With `total` they run from 0 to that, if there is a
    segment. Without it they may start above 0. `segments` and `total` may be numbers or strategies.
    """
    kind = _integer_type(dtype)
    lengths = _LENGTHS if segments is None else _sizes("segments", segments, _LENGTHS).map(lambda n: n + 1)
    totals = _sizes("total", total, _LENGTHS.map(lambda n: min(n, kind.high)))

    @st.composite
    def arrays(draw: st.DrawFn) -> Array:
        if (last := draw(totals)) > kind.high:
            raise ArgumentError(f"a total of {last} does not fit {kind}\nfix: give a wider type")
        first = 0 if total is not None else min(draw(st.sampled_from([0, 0, 0, 1, 7])), last)
        return offsets_array(kind, draw(lengths), first, last, draw(FLAVOURS), [draw(SEEDS)])

    return arrays()


def _integer_type(dtype: Any) -> Scalar:
    kind = signatures.element_of(dtype.type if isinstance(dtype, np.dtype) else dtype)
    if not isinstance(kind, Scalar) or not kind.is_integer:
        raise ArgumentError(f"indices cannot be {kind or describe(dtype)}\nfix: give an integer type, such as ox.i32")
    return kind.sized


def _sizes(name: str, given: Any, usual: st.SearchStrategy[int]) -> st.SearchStrategy[int]:
    def checked(value: Any) -> int:
        if (size := integer(value)) is None or size < 0:
            raise ArgumentError(f"`{name}` cannot be {describe(value)}\nfix: give a size from 0 up, or a strategy")
        return size

    if isinstance(given, st.SearchStrategy):
        return given.map(checked)
    return usual if given is None else st.just(checked(given))
