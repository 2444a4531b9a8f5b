"""`oxide inspect`."""

import re
import subprocess
import sys

import pytest

from oxide.cli import inspect_tools, main
from oxide.errors import ToolchainError

SOURCE = """\
from collections.abc import Callable
from typing import TypeVar
import oxide as ox
from oxide import DisjointSlice, DisjointSlice2D, Slice, Slice2D, f32, i32

T = TypeVar("T", bound=float)
print("imported")

@ox.kernel
def gather(x: Slice[f32], where: Slice[i32], out: DisjointSlice[f32]) -> None:
    i = ox.thread.index_1d()
    if i in out:
        out[i] = x[where[i]]

@ox.device
def double(x: T) -> T:
    return x + x

@ox.kernel(block=64)
def staged(x: Slice[T], bias: Slice[T] | None, f: Callable[[T], T], size: ox.Const[int], n: int, out: DisjointSlice[T]):
    tile = ox.SharedArray(T, size)
    i = ox.thread.index_1d()
    tile[ox.thread.idx.x] = x.get(i, x[0])
    ox.block.sync()
    if i < n:
        out[i] = f(tile[63 - ox.thread.idx.x]) if bias is None else bias[i]

@ox.kernel(block=32, grid=lambda n: (n + 63) // 64)
def declared(n: int, starts: ox.Offsets[i32], out: DisjointSlice[f32]) -> None:
    for i in ox.thread.grid_stride(out):
        out[i] = starts[i]

@ox.kernel(block=1024)
def hungry(x: Slice[f32], out: DisjointSlice2D[f32]) -> None:
    i, sums = ox.thread.index_1d(), ox.LocalArray(f32, 200)
    for k in range(len(x)):
        sums[int(x[k])] += 1
    out[i, 0] = sums[i]

@ox.kernel(block=1024)
def crowded(x: Slice[f32], out: DisjointSlice[f32]) -> None:
    i, sums = ox.thread.index_1d(), ox.LocalArray(f32, 80)
    for k in range(len(x)):
        for j in range(80):
            sums[j] = sums[j] * x[k] + j
    for j in range(80):
        out[i] += sums[j]

@ox.stencil
def slope(pos: ox.GridPos, p: Slice2D[f32], out: DisjointSlice2D[f32]) -> None:
    out[pos] = pos.north(p) - p[pos]

if __name__ == "__main__":
    raise SystemExit("the main block ran")
"""
STAGED = ["T=f64", "bias=None", "f=double", "size=64"]


@pytest.fixture
def inspect(tmp_path, capsys, monkeypatch):
    (tmp_path / "my kernels.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))

    def run(kernel, *words, status=0):
        assert main(["inspect", f"my kernels.py:{kernel}", "--arch", "sm_90", *words]) == status
        captured = capsys.readouterr()
        assert "imported" not in captured.out
        return captured.err if status else captured.out

    return run


def test_a_declared_grid_is_the_default_and_the_only_one(inspect):
    assert "grid (2, 1, 1), block (32, 1, 1)" in inspect("declared", "out=1000", "n=100")
    assert "offsets" in inspect("declared", "--ir")
    assert "declared with grid=(2, 1, 1)" in inspect("declared", "out=1000", "n=100", "--grid", "3", status=2)
    assert "give n=VALUE" in inspect("declared", "out=1000", status=2)
    assert "nothing would run" in inspect("declared", "out=1000", "n=0", status=2)


def test_each_check_has_its_line_and_reason(inspect):
    anywhere = inspect("gather")
    assert re.search(r"registers +[1-9]\d* per thread", anywhere) and re.search(r"f64 +none", anywhere)
    assert re.search(r"py:13: where\[i\] \(bounds\)\n.*where.shape\[0\], which only a launch gives", anywhere)
    assert re.search(r"py:13: x\[where\[i\]\] \(bounds\)\n.*data loaded from `where`", anywhere)
    assert re.search(r"checks +1\n", inspect("gather", "out=1000"))
    assert "do not prove it" in inspect("gather", "out=1000", "where=999")


def test_types_constants_functions_and_a_launch(inspect):
    text = inspect("staged", *STAGED, "x=100", "n=100", "--grid", "2")
    assert "grid (2, 1, 1), block (64, 1, 1), x=100, out=100" in text
    assert re.search(r"shared memory +512 bytes", text) and re.search(r"checks +none", text)
    assert re.search(r"f64 +\d+ PTX", text) and "py:17: return x + x" in text


def test_local_memory_and_stencils(inspect):
    assert re.search(r"local memory +800 bytes", inspect("hungry"))
    assert re.search(r"spills +[1-9]\d* bytes stored", inspect("crowded", "x=1024"))
    assert "grid (3, 2, 1), block (16, 16, 1)" in inspect("slope", "p=20x40")


def test_listings(inspect):
    assert inspect("gather", "--ir").startswith("kernel gather")
    assert "__global__" in inspect("gather", "--cuda")
    assert ".target sm_80" in inspect("gather", "--ptx", "--arch", "sm_80")
    try:
        inspect_tools.disassembler()
    except ToolchainError as reason:
        pytest.skip(str(reason))
    assert "LDG" in inspect("gather", "--sass")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent"], "it has gather, staged, declared, hungry, crowded, slope"),
        (["staged"], "T=f32"),
        (["staged", "T=c64"], "does not admit"),
        (["staged", *STAGED[:3]], "size=16"),
        (["staged", *STAGED[:3], "size=0.5"], "has type int"),
        (["staged", *STAGED, "x=5"], "n=VALUE"),
        (["staged", *STAGED, "x=5", "n=5", "--block", "32"], "declared with block"),
        (["gather", "y=1"], "x, where, out"),
        (["gather", "x=4x4"], "needs a shape"),
        (["gather", "x=many"], "not a shape"),
        (["gather", "x=None"], "not optional"),
        (["gather", "--arch", "hopper"], "not a GPU architecture"),
        (["gather", "--arch", "compute_90"], "no machine code"),
    ],
)
def test_bad_requests(inspect, words, message):
    assert message in inspect(*words, status=2)


def test_a_file_that_fails_to_import(inspect, tmp_path):
    (tmp_path / "my kernels.py").write_text("1 / 0\n")
    assert "ZeroDivisionError" in inspect("gather", status=2)


def test_a_module_of_a_package(tmp_path):
    (tmp_path / "package").mkdir()
    for name, text in {"__init__": "", "kernels": SOURCE, "chosen": "from .kernels import gather"}.items():
        (tmp_path / "package" / f"{name}.py").write_text(text)
    command = [sys.executable, "-m", "oxide", "inspect", str(tmp_path / "package/chosen.py"), "--ptx"]
    assert ".entry gather" in subprocess.check_output(command, text=True)


def test_the_members_of_a_group_are_named_by_their_paths(tmp_path, capsys):
    (tmp_path / "grouped.py").write_text(
        "from typing import NamedTuple, TypeVar\nimport oxide as ox\nT = TypeVar('T')\n"
        "class Box(NamedTuple):\n    start: int\n"
        "@ox.kernel\ndef k(pair: tuple[ox.Slice[T], ox.DisjointSlice[T]], box: Box = Box(2)) -> None:\n"
        "    pair[1][ox.thread.index_1d()] = pair[0][box.start]\n"
    )

    def has_checks(*words):
        assert main(["inspect", str(tmp_path / "grouped.py"), "T=f32", "pair[1]=256", *words, "--cuda"]) == 0
        return "fault" in capsys.readouterr().out

    assert not has_checks("pair[0]=3")
    assert has_checks("pair[0]=3", "box.start=3") and has_checks("pair[0]=3", "box=Box(3)")
