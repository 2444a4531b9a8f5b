"""A kernel that only its own launch's proof accepts gives one `ProofWarning`."""

import inspect
import warnings

import numpy as np
import pytest

import oxide as ox
from oxide import MutSlice, i32, library, thread


def strided(out: MutSlice[i32], stride: int) -> None:
    out[thread.index_1d() * stride] = 1


def _copy(function):
    other = type(function)(function.__code__, function.__globals__)
    other.__annotations__ = function.__annotations__
    return other


def test_it_comes_once_at_the_kernel_and_says_what_to_declare():
    kernel, out = ox.kernel(_copy(strided)), np.zeros(64, i32)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for stride in (1, 2, 3):
            kernel[2, 4](out, stride)
    (warning,) = caught
    assert warning.category is ox.ProofWarning and out[21] == 1
    assert (warning.filename, warning.lineno) == (__file__, inspect.getsourcelines(strided)[1])
    for words in ("`strided` is proved free of races only for this launch", "both reach", "`stride` is 0", "requires="):
        assert words in str(warning.message)


def test_as_an_error_it_stops_every_launch():
    kernel, out = ox.kernel(_copy(strided)), np.zeros(64, i32)
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            with pytest.raises(ox.ProofWarning):
                kernel[2, 4](out, 1)
    assert not out.any()


def test_there_is_none_once_that_is_declared_or_for_a_refused_launch():
    out = np.zeros(64, i32)
    with warnings.catch_warnings(action="error"):
        ox.kernel(requires=lambda stride: stride > 0)(_copy(strided))[2, 4](out, 2)
        with pytest.raises(ox.CompileError, match="oxide-race"):
            ox.kernel(_copy(strided))[2, 4](out, 0)
    assert out.sum() == 8


def test_the_library_gives_none():
    rows, numbers = np.ones((37, 70), np.float32), np.arange(5000, dtype=i32)
    with warnings.catch_warnings(action="error", category=ox.ProofWarning), ox.profile(run=False) as found:
        for call in (library.cumsum, library.sum, library.argmax, library.relu):
            call(numbers.astype(np.float32))
        for call in (library.transpose, library.softmax, library.layer_norm, library.rms_norm):
            call(rows)
        library.matmul(rows, rows.T)
    assert len(found.kernels) >= 9
