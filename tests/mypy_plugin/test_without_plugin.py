"""The public API's own types, as plain mypy and pyright see them."""

import inspect
import json
import re
import subprocess
import sys

import pytest

import oxide as ox
from tests.corpus import rules
from tests.mypy_plugin.test_numbers import PROGRAM
from tests.support import checker

# Those that use a large library are left to the project's own mypy run, which takes many seconds to read it.
LARGE = re.compile(r"^\s*(import|from) (torch|dask|distributed|cupy|scipy)\b", re.MULTILINE)
EXAMPLES = [path for path in sorted((checker.ROOT / "examples").glob("*.py")) if not LARGE.search(path.read_text())]
RIGHT = [*map(str, EXAMPLES), str(rules.KERNELS), str(rules.HOST)]

MISTAKES = """
from typing import Generic, TypeVar
import numpy as np
import oxide as ox
from oxide import DeviceBuffer, DisjointSlice, DisjointSlice2D, MutSlice, Slice, Slice2D, f32, i32, thread

@ox.device
def first(a: Slice[f32]) -> f32:
    return a[0]

@ox.kernel
def kernel(a: Slice2D[f32], c: DisjointSlice[f32], m: DisjointSlice2D[f32], out: MutSlice[f32], n: int) -> None:
    i, tile = thread.index_1d(), ox.SharedArray(f32, (4, 4))
    tile[0][1] = first(a[0]) + first(out) + first(tile[1]) + a.get((0, 1), 0) + tile.shape[1]
    m[i][2] = tile[0, 1]
    c[3] = 1.0  # E: index
    c[thread.index_2d()] = 1.0  # E: index
    m[0, i] = 1.0  # E: index
    a[0, 0] = 1.0  # E: index
    c[i] = "text"  # E: assignment
    i += 32

@ox.kernel
def views(x: ox.Slice4D[f32], out: ox.DisjointSlice4D[f32], m: ox.MutSlice3D[f32]) -> None:
    i = thread.index_2d()
    out[i, 0] = first(x[0, 1, 2]), first(x[i, 0, 1:]), first(x[0, 0].T[1]), first(m[:, 0, 1]), first(m[0, :, 1][::2])
    m[0, 1:] = out[i][0, 0] + x[0][1][2][3] + m.T[0, 1, 2]
    first(x[0, 1])  # E: arg-type
    first(m[0, :])  # E: arg-type
    first(out[i])  # E: arg-type
    out[1:] = 0.0  # E: call-overload
    x[0, 0, 0, 0, 0]  # E: call-overload
    x[0, 0, 0][1:][0] = 1.0  # E: index

a, whole = DeviceBuffer.zeroed(8, f32), DeviceBuffer.zeroed(8, i32)
kernel.forall(8)(a, a, a, a, 1)
kernel[1, 8](a, np.zeros(8), a, a, np.int32(1))
kernel[1, 8](a, a, a, a)  # E: call-overload
kernel[1, 8](a, whole, a, a, 1)  # E: call-overload
kernel[1, 8](a, a, a, a, 1.5)  # E: call-overload

T = TypeVar("T", bound=float)

@ox.struct
class Rows(Generic[T]):
    values: Slice[T]
    weights: tuple[T, T]

@ox.kernel
def grouped(rows: Rows[f32], pair: tuple[Slice[f32], DisjointSlice[f32]]) -> None:
    pair[1][thread.index_1d()] = rows.values[0] * rows.weights[1] + pair[0][0]
    rows.values[0] = 1.0  # E: index

grouped[1, 8](Rows(a, (1.0, 2.0)), (a, a))
grouped[1, 8](Rows(a, (1.0, 2.0)), (np.zeros(8), a))
grouped[1, 8](Rows(a, (1.0, 2.0)), (a, whole))  # E: call-overload

@ox.device
def place(slots: ox.Distinct[i32], i: int) -> i32:
    return slots[i]

@ox.kernel(block=8, grid=lambda n: n // 8)
def declared(n: int, slots: ox.Distinct[i32], starts: ox.Offsets[i32], x: Slice[i32]) -> None:
    place(slots[1:], starts[0] + len(starts))
    place(x, 0)  # E: arg-type
    place(starts, 0)  # E: arg-type
    slots[0] = 1  # E: index

with ox.Distinct([1, 0]) as slots:
    declared(8, slots, ox.Offsets.from_counts(slots.to_host()), slots)
declared(8, whole, whole, whole)
declared.using(ox.Stream(), shared_bytes=4)(8, np.arange(2), whole, whole)
declared.lazy(8, whole, whole, whole).sync()
declared.compile(8, whole, whole, whole).ptx
declared(8, whole, whole)  # E: call-overload
declared(8, a, whole, whole)  # E: call-overload
declared.using()(0.5, whole, whole, whole)  # E: call-overload
kernel(a, a, a, a, 1)  # E: arg-type
"""
WRONG_LINES = {line for line, _ in checker.marked(MISTAKES)}


def test_mypy(tmp_path):
    pytest.importorskip("mypy")
    checker.write(tmp_path, {"mistakes.py": MISTAKES})
    checker.configure(tmp_path, plugin=False)
    output = checker.run(tmp_path, "mistakes.py", *RIGHT)
    assert {error[:2] for error in checker.errors(output)} == {("mistakes.py", line) for line in WRONG_LINES}, output


def test_pyright(tmp_path):
    pytest.importorskip("basedpyright")
    settings = {"typeCheckingMode": "standard", "extraPaths": [str(checker.ROOT)]}
    checker.write(tmp_path, {"mistakes.py": MISTAKES, "right.py": PROGRAM, "pyrightconfig.json": json.dumps(settings)})
    command = [sys.executable, "-m", "basedpyright", "--outputjson", "--pythonpath", sys.executable]
    done = subprocess.run([*command, "mistakes.py", "right.py", *RIGHT], cwd=tmp_path, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert report["summary"]["filesAnalyzed"] == 2 + len(RIGHT)
    errors = [one for one in report["generalDiagnostics"] if one["severity"] == "error"]
    found = {(one["file"], one["range"]["start"]["line"] + 1) for one in errors}
    assert found == {(str(tmp_path / "mistakes.py"), line) for line in WRONG_LINES}, done.stdout


def test_every_public_class_function_and_module_has_a_docstring():
    things = {name: getattr(ox, name) for name in ox.__all__}
    for module in [thing for thing in things.values() if inspect.ismodule(thing)]:
        own = {
            name: thing for name, thing in vars(module).items() if getattr(thing, "__module__", "") == module.__name__
        }
        things |= {f"{module.__name__}.{name}": thing for name, thing in own.items() if not name.startswith("_")}
    documented = (inspect.isclass, inspect.isfunction, inspect.ismodule)
    ours = {name: thing for name, thing in things.items() if any(test(thing) for test in documented)}
    assert not [name for name, thing in ours.items() if not thing.__doc__]
