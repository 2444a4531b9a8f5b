"""Kernels from the textbooks, which the race prover must accept with only their launches declared.

They are in the `textbook_*` modules and `irregular_arithmetic`, which mypy can check like any user's. One line of each
kernel ends in `# fault: CODE`. With that code in the line's place the kernel has a race: that is its twin. This module
makes the twins, and gives each kernel a small launch and NumPy's answer to it.
"""

import copy
import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ARITHMETIC = Path(__file__).parent / "irregular_arithmetic.py"
MODULES = [*sorted(Path(__file__).parent.glob("textbook_*.py")), ARITHMETIC]


def with_faults(source: str) -> str:
    """A module's text with every fault planted. Each line keeps its number."""
    return re.sub(r"^( +)\S.*  # fault: (.*)$", r"\1\2", source, flags=re.MULTILINE)


def load(path: Path) -> Any:
    """Import a file of kernels."""
    spec = importlib.util.spec_from_file_location(f"generated_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _kernels(module: Any) -> dict[str, Any]:
    source = Path(module.__file__).read_text()
    return {name: getattr(module, name) for name in re.findall(r"^@ox\.kernel.*\ndef (\w+)", source, re.MULTILINE)}


def kernels(paths: list[Path] = MODULES) -> dict[str, Any]:
    modules = (importlib.import_module(f"tests.corpus.{path.stem}") for path in paths)
    return {name: kernel for module in modules for name, kernel in _kernels(module).items()}


def twins(folder: Path, paths: list[Path] = MODULES) -> dict[str, Any]:
    """Each kernel's twin, from files written to `folder`."""
    found = {}
    for path in paths:
        (folder / path.name).write_text(with_faults(path.read_text()))
        found |= _kernels(load(folder / path.name))
    return found


class Case(NamedTuple):
    """A launch, and what its last argument that is an array should then hold."""

    grid: int | tuple[int, ...]
    block: int | tuple[int, ...]
    arguments: tuple[Any, ...]
    expected: Any
    shared_bytes: int = 0
    view: Callable[[Any], Any] = np.asarray
    """What of that array to compare."""


def _ints(*shape: int) -> Any:
    return np.random.default_rng(shape).integers(-99, 100, shape, np.int32)


def _floats(*shape: int) -> Any:
    return np.random.default_rng(shape).random(shape, np.float32) + np.float32(0.5)


def _zeros(*shape: int, like: Any = np.int32) -> Any:
    return np.zeros(shape, like)


def _sums(block: int, threads: int = 0, shared_bytes: int = 0) -> Case:
    x = _ints(2 * block)
    return Case(2, threads or block, (x, _zeros(2)), x.reshape(2, -1).sum(1), shared_bytes)


def _scans(block: int, threads: int = 0, exclusive: bool = False) -> Case:
    x = _ints(2 * block)
    return Case(2, threads or block, (x, _zeros(2 * block)), x.reshape(2, -1).cumsum(1).ravel() - x * exclusive)


def _product(grid: tuple[int, int], block: int | tuple[int, int]) -> Case:
    a, b = _floats(19, 21), _floats(21, 35)
    return Case(grid, block, (a, b, _zeros(19, 35, like=np.float32)), a @ b)


def _reversed_bits(bits: int) -> list[int]:
    return [int(f"{i:0{bits}b}"[::-1], 2) for i in range(1 << bits)]


def _edit_table(a: Any, b: Any) -> Any:
    table = np.add.outer(np.arange(len(a) + 1), np.arange(len(b) + 1))
    for i, j in np.ndindex(len(a), len(b)):
        table[i + 1, j + 1] = min(table[i, j + 1] + 1, table[i + 1, j] + 1, table[i, j] + (a[i] != b[j]))
    return table


def _reductions() -> dict[str, Case]:
    x, a, bytes_ = _ints(150), _floats(5, 40), _ints(300).astype(np.uint8)
    linked, chosen = (_ints(64) > -50).astype(np.int32), np.array([1, 0, 1, 1, 0], np.int32)
    starts = np.maximum.accumulate(np.where(linked.reshape(2, 32), 0, np.arange(32)), axis=1)
    softmax = np.exp(a) / np.exp(a).sum(1, keepdims=True)
    return {
        "tree_sum": _sums(128),
        "tree_sum_of_any_block": _sums(64),
        "interleaved_sum": _sums(40, shared_bytes=160),
        "strided_index_sum": _sums(64),
        "sum_with_a_warp_tail": _sums(128),
        "sum_by_warps": _sums(128),
        "sum_in_global_memory": _sums(128, 64),
        "sum_in_one_launch": Case(2, 32, (x, _zeros(2), _zeros(1)), [x.sum()]),
        "argmax": Case(
            2, 64, (_floats(128), _zeros(2, like=np.int64)), _floats(128).reshape(2, -1).argmax(1) + np.array([0, 64])
        ),
        "softmax_rows": Case(5, 32, (a.ravel(), _zeros(200, like=np.float32), 40), softmax.ravel()),
        "normalize_rows": Case(2, 32, (a.copy(),), a / a.sum(1, keepdims=True)),
        "a_warp_per_row": Case(3, 64, (a, _floats(40), _zeros(5, like=np.float32)), a @ _floats(40)),
        "histogram": Case(2, 48, (bytes_, _zeros(256, like=np.uint32)), np.bincount(bytes_, minlength=256)),
        "compact": Case(2, 32, (x, _zeros(1), _zeros(150)), np.sort(np.maximum(x, 0)), view=np.sort),
        "label_components": Case(2, 32, (linked, _zeros(64)), starts.ravel()),
        "sum_chosen_rows": Case(1, 32, (_ints(5, 32), chosen, _zeros(32)), (chosen @ _ints(5, 32))[::-1]),
    }


def _networks() -> dict[str, Case]:
    x, pairs, wave = (
        _ints(64),
        _ints(24).reshape(4, 2, 3),
        (_floats(128) + 1j * _floats(128)[::-1]).astype(np.complex64),
    )
    stepped = np.sort(x.reshape(-1, 2, 4), axis=1).ravel()
    butterflies = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1).ravel()
    return {
        "hillis_steele": _scans(64),
        "double_buffered_scan": _scans(40),
        "blelloch": _scans(256, 128, exclusive=True),
        "brent_kung": _scans(64, 32),
        "scan_by_warps": _scans(128),
        "scan_with_a_carry": Case(1, 32, (_ints(70),), _ints(70).cumsum()),
        "bitonic_sort": Case(1, 256, (_ints(256),), np.sort(_ints(256))),
        "bitonic_sort_of_any_size": Case(1, 32, (_ints(128),), np.sort(_ints(128))),
        "bitonic_step": Case(2, 32, (x.copy(), 64, 4), stepped),
        "odd_even_sort": Case(1, 11, (_ints(21),), np.sort(_ints(21))),
        "fft": Case(2, 32, (wave, np.zeros_like(wave)), np.fft.fft(wave.reshape(2, 64)).ravel()),
        "butterfly_step": Case(2, 8, (pairs.ravel().copy(), 3), butterflies),
        "bit_reverse_in_place": Case(2, 32, (x.copy(), 6), x[_reversed_bits(6)]),
        "bit_reverse_by_hand": Case(1, 64, (x, _zeros(64)), x[_reversed_bits(6)]),
    }


def _tiles() -> dict[str, Case]:
    a, x, text = _floats(19, 35), _floats(64), np.frombuffer(b"the quick brown fox jumps over the lazy dog", np.uint8)
    blurred = sum(np.pad(a, 1)[r : r + 19, c : c + 35] for r in range(3) for c in range(3))
    ring = x.reshape(2, 32)
    for _ in range(3):
        ring = (np.roll(ring, 1, 1) + np.roll(ring, -1, 1)) / 2
    weight, worth, best = np.array([9, 20, 5, 31], np.int32), np.array([4, 11, 3, 15], np.int32), _zeros(64)
    for w, v in zip(weight, worth, strict=True):
        best[w:] = np.maximum(best[w:], best[:-w] + v)
    edges = paths = abs(_ints(8, 8))
    square = _floats(9, 9) + 9 * np.eye(9, dtype=np.float32)
    upper = square.copy()
    for k in range(8):
        paths = np.minimum(paths, paths[:, k, None] + paths[k])
        upper[k + 1 :] -= np.outer(upper[k + 1 :, k] / upper[k, k], upper[k])
    return {
        "tiled_gemm": _product((3, 2), (16, 16)),
        "ping_pong_gemm": _product((5, 3), (8, 8)),
        "register_tile_gemm": _product((2, 1), 64),
        "transpose": Case((2, 1), (32, 8), (a, np.zeros_like(a.T, order="C")), a.T),
        "swizzled_flat_transpose": Case((3, 2), (16, 16), (a.ravel(), np.zeros_like(a.ravel()), 19, 35), a.T.ravel()),
        "stencil_with_a_halo": Case(2, 32, (x, np.zeros_like(x)), np.convolve(x, np.ones(7), "same")),
        "box_blur": Case((5, 3), (8, 8), (a, np.zeros_like(a)), blurred),
        "jacobi_in_shared_memory": Case(2, 32, (x.copy(), 3), ring.ravel()),
        "jacobi_across_the_grid": Case(2, 16, (x.copy(), np.zeros_like(x), 2), _last_sums(x, 2)),
        "nbody": Case(3, 24, (x, np.zeros_like(x)), x.sum() - 64 * x, shared_bytes=96),
        "edit_distance": Case(
            1, 32, (text, text[::-1][:37].copy(), _zeros(44, 38)), _edit_table(text, text[::-1][:37])
        ),
        "knapsack": Case(1, 64, (weight, worth, _zeros(64)), best),
        "floyd_warshall": Case(1, (8, 8), (edges.copy(),), paths),
        "gaussian_elimination": Case(1, 32, (square,), upper),
    }


def _last_sums(line: Any, steps: int) -> Any:
    for sign in (1, -1) * (steps - 1) + (1,):
        line = np.pad(line, 1, "edge")[:-2] + sign * np.pad(line, 1, "edge")[2:]
    return line


def _indexing() -> dict[str, Case]:
    x, f, a, b, square = _ints(50), _floats(50), _floats(5, 7), _floats(7, 6), _floats(7, 7)
    z, y, col = np.indices((3, 5, 4))
    relaxed, red = square.copy(), np.indices((5, 5)).sum(0) % 2 == 1
    relaxed[1:-1, 1:-1][red] = ((square[:-2, 1:-1] + square[2:, 1:-1] + square[1:-1, :-2] + square[1:-1, 2:]) / 4)[red]
    rows = _ints(8, 5)
    summed = rows.copy()
    summed[::4] += rows[2::4]
    return {
        "saxpy": Case(2, 8, (2.0, f, f[::-1].copy()), 2 * f + f[::-1]),
        "grid_stride_by_hand": Case(2, 8, (x.copy(), 50), 2 * x),
        "three_neighbours": Case(2, 32, (x, _zeros(150)), np.add.outer(x, range(3)).ravel()),
        "a_run_for_each_thread": Case(2, 32, (x, _zeros(200), 4), np.add.outer(x, range(4)).ravel()),
        "even_shares": Case(2, 5, (x.copy(),), x.reshape(10, 5).cumsum(1).ravel()),
        "flat_gemm": Case(
            (2, 2), (4, 4), (a.ravel(), b.ravel(), _zeros(30, like=np.float32), 5, 6, 7), (a @ b).ravel()
        ),
        "flat_volume": Case((2, 2, 2), (2, 3, 2), (_zeros(60), 3, 5, 4), (z + y * col).ravel()),
        "transpose_by_divmod": Case(2, 32, (b.ravel(), _zeros(42, like=np.float32), 7, 6), b.T.ravel()),
        "pad_an_image": Case((2, 2), (4, 4), (a, _zeros(63, like=np.float32)), np.pad(a, 1).ravel()),
        "reverse_in_place": Case(2, 32, (x.copy(),), x[::-1]),
        "transpose_in_place": Case((2, 2), (4, 4), (square.copy(),), square.T),
        "rotate": Case(2, 32, (x, _zeros(50), -7), np.roll(x, -7)),
        "pack_a_triangle": Case((2, 2), (4, 4), (square, _zeros(28, like=np.float32)), square[np.tril_indices(7)]),
        "red_black": Case((2, 2), (4, 4), (square.copy(), 1), relaxed),
        "pairwise_step": Case(2, 8, (rows.ravel(), 5, 2, 2), summed.ravel()),
    }


def _clusters() -> dict[str, Case]:
    x, line, keys, square = _ints(256), _floats(128), abs(_ints(300)), _ints(16, 16)
    ring = line.reshape(1, 128)
    for _ in range(3):
        ring = (np.roll(ring, 1, 1) + np.roll(ring, -1, 1)) / 2
    halves = x.reshape(2, 128)
    return {
        "pass_round_a_cluster": Case(8, 32, (x, _zeros(256)), np.roll(x.reshape(2, 4, 32), 1, 1).ravel()),
        "all_reduce_by_butterfly": Case(8, 32, (x, _zeros(256)), np.tile(x.reshape(2, 4, 32).sum(1), 4).ravel()),
        "scan_across_a_cluster": Case(8, 32, (x, _zeros(256)), halves.cumsum(1).ravel()),
        "jacobi_across_a_cluster": Case(4, 32, (line.copy(), 3), ring.ravel()),
        "distributed_histogram": Case(4, 32, (keys, _zeros(100)), np.bincount(keys, minlength=100), shared_bytes=200),
        "gather_in_a_cluster": Case(2, 32, (x[:64], _zeros(64)), np.sort(np.maximum(x[:64], 0)), view=np.sort),
        "bitonic_sort_in_a_cluster": Case(4, 32, (x[:128].copy(),), np.sort(x[:128])),
        "transpose_in_a_cluster": Case((2, 2), (8, 8), (square, _zeros(16, 16)), square.T),
        "reverse_through_global_memory": Case(4, 64, (x.copy(),), halves[:, ::-1].ravel()),
        "jacobi_with_split_barriers": Case(1, 128, (line.copy(), 3), ring.ravel()),
        "ping_pong_with_a_split_barrier": Case(1, 32, (_ints(5, 32), _zeros(32)), _ints(5, 32).sum(0)[::-1]),
    }


def _orders() -> dict[str, Case]:
    a, x, wide = _ints(11, 14), _ints(120), _ints(8, 12)

    def moved(grid: int, block: int, sizes: tuple[int, ...], expected: Any) -> Case:
        return Case(grid, block, (x, _zeros(expected.size), *sizes), expected.ravel())

    pitched = np.pad(np.pad(x.reshape(6, 4, 5), ((0, 0), (0, 0), (0, 2))).reshape(6, 28), ((0, 0), (0, 3)))
    windows = np.lib.stride_tricks.sliding_window_view(x.reshape(6, 4, 5), (2, 2), (1, 2))
    return {
        "tiles_in_groups": Case(13, (4, 4), (a, _zeros(11, 14)), a),
        "groups_of_any_size": Case(12, (4, 4), (a.ravel(), _zeros(154), 11, 14, 2), a.ravel()),
        "persistent_groups": Case(5, 8, (a, _zeros(11, 14), 2), a),
        "serpentine_groups": Case(154, 1, (a, _zeros(11, 14)), a),
        "diagonal_transpose": Case((3, 2), (4, 4), (wide.ravel(), _zeros(96), 8, 12), wide.T.ravel()),
        "channels_last": moved(2, 16, (3, 4, 5), x.reshape(2, 3, 4, 5).transpose(0, 2, 3, 1)),
        "permute_five_axes": moved(4, 32, (2, 3, 2, 5, 2), x.reshape(2, 3, 2, 5, 2).transpose(3, 1, 4, 0, 2)),
        "reverse_axes": moved(4, 32, (4, 5, 6), x.reshape(4, 5, 6).T),
        "into_a_pitched_volume": moved(2, 16, (4, 5, 7, 31), pitched),
        "im2col": moved(2, 16, (72, 2, 3, 4), windows.transpose(0, 3, 4, 1, 2)),
        "pixel_shuffle": moved(2, 32, (3, 5, 2), x.reshape(2, 2, 2, 3, 5).transpose(0, 3, 1, 4, 2)),
        "into_tiles": moved(2, 32, (12, 2), x.reshape(5, 2, 6, 2).transpose(0, 2, 1, 3)),
        "fftshift": moved(2, 32, (4, 5), np.fft.fftshift(x.reshape(6, 4, 5), (1, 2))),
        "unsigned_rotation": moved(4, 32, (120, 247), np.roll(x, -247)),
        "into_planes": Case(2, 16, (x[:96], _zeros(96), 32), x[:96].reshape(32, 3).T.ravel()),
        "unguarded_transpose": moved(15, 8, (10, 12), x.reshape(10, 12).T),
        "unsigned_flip": Case((3, 3), (4, 4), (x, _zeros(120), 10, 12), x.reshape(10, 12)[::-1].ravel()),
        "two_steps_for_each_thread": Case(
            (2, 3), (4, 2), (x, _zeros(108), 6, 16, 18), np.pad(x[:96].reshape(6, 16), ((0, 0), (0, 2))).ravel()
        ),
    }


def _triangles_and_butterflies() -> dict[str, Case]:
    x, square, stack, eliminated = _ints(64), _ints(7, 7), _ints(3, 7, 7), _ints(21, 21)
    pairs, fours = x.reshape(-1, 2, 4), x.reshape(-1, 4, 2)
    butterflies = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1).ravel()
    hadamard, strict = np.kron([[1, 1], [1, -1]], [[1, 1], [1, -1]]), np.triu_indices(7, 1)
    eliminated[6:, 6:] -= np.outer(eliminated[6:, 5], eliminated[5, 6:])
    return {
        "condensed_distances": Case((2, 2), (4, 4), (x[:7], _zeros(21)), abs(x[:7, None] - x[:7])[strict]),
        "upper_triangle_by_rows": Case(3, 4, (square, _zeros(28)), square[np.triu_indices(7)]),
        "unsigned_upper_triangle": Case((2, 2), (4, 4), (square.ravel(), _zeros(21), 7), square[strict]),
        "lower_triangles": Case(
            (2, 2, 3), (4, 4), (stack.ravel(), _zeros(84), 7), stack[:, np.tri(7, dtype=bool)].ravel()
        ),
        "unsigned_segmented_scan": Case(2, 32, (x, _zeros(64), 8), x.reshape(8, 8).cumsum(1).ravel()),
        "unsigned_merge_step": Case(2, 16, (x.copy(), 4), np.sort(pairs, axis=1).ravel()),
        "walsh_radix_four": Case(2, 8, (x.copy(), 2), (hadamard @ fours).ravel()),
        "butterfly_by_shifts": Case(2, 16, (x.copy(), 2), butterflies),
        "butterfly_by_masks": Case(2, 16, (x.copy(), 4), butterflies),
        "clipped_tiles": Case((2, 2), (4, 4), (_zeros(441), 21, 3), np.pad(np.ones((15, 15)), 3).ravel()),
        "clipped_tiles_of_a_fixed_size": Case((2, 2), (8, 4), (_ints(21, 21).ravel(), 21, 5), eliminated.ravel()),
    }


@functools.cache
def _cases() -> dict[str, Case]:
    return _clusters() | _reductions() | _networks() | _tiles() | _indexing() | _orders() | _triangles_and_butterflies()


def case(name: str) -> Case:
    """A kernel's launch, with arrays of its own."""
    return copy.deepcopy(_cases()[name])
