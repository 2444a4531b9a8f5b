"""Layouts against the PTX manual's formulas, and tile statements in the printer, the verifier and the lowering."""

import dataclasses
import itertools

import pytest

import oxide as ox
from oxide import MutSlice2D, Slice2D, f16, f32
from oxide.compiler.analysis.plan import Plan
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir import tiles as statements
from oxide.compiler.ir.builder import Emitter
from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.layouts import fragments
from oxide.compiler.ir.printer import show
from oxide.compiler.ir.rewrite import rewritten
from oxide.compiler.ir.swizzles import SharedLayout
from oxide.compiler.ir.verifier import InvalidIR, verify
from oxide.compiler.lower.tiles.sources import WindowSources
from oxide.compiler.lower.tiles.statements import lower_tiles
from oxide.compiler.types import Scalar
from oxide.errors import Span
from oxide.experimental import tiles
from tests.support.compile import lower


def known(number):
    return Integer(Emitter(Span("", 0), None), ir.Const(number, Scalar.U32))


def elements(layout, thread):
    top, left = (x.value.value for x in layout.of_thread(known(thread)))
    return [(top + row, left + column) for row, column in layout.offsets]


def test_a_fragment_is_the_accumulator_of_an_mma():
    for lane in range(32):
        expected = [(lane // 4 + 8 * (k >= 2), lane % 4 * 2 + k % 2) for k in range(4)]
        assert elements(fragments(16, 8, 1), lane) == expected


@pytest.mark.parametrize("shape", [(96, 24, 3), (64, 64, 2, 8), (1, 16, 2), (64, 1, 2), (1, 1, 4)])
def test_the_first_copies_cover_a_tile_once(shape):
    layout, (rows, columns, warps, *_) = fragments(*shape), shape
    first = [t for t in range(32 * warps) if not any(copy.value.value for copy in layout.copies(known(t)))]
    assert layout.shape == (rows, columns)
    assert sorted(at for t in first for at in elements(layout, t)) == [*itertools.product(range(rows), range(columns))]


@pytest.mark.parametrize(("length", "size", "swizzle"), [(128, 2, 128), (48, 2, 32), (48, 4, 64), (64, 1, 64)])
def test_a_swizzle_folds_the_higher_bits_of_an_address_into_its_chunk(length, size, swizzle):
    layout = SharedLayout(16, length, size)
    for line, place in itertools.product(range(16), range(0, length, 3)):
        panel, rest = divmod(place * size, swizzle)
        plain = (panel * 16 + line) * swizzle + rest
        found = layout.offset(*map(known, (line & -8, place & -8, line & 7, place & 7)), size)
        assert found.value.value == plain ^ (plain >> 3 & swizzle - 16)


@ox.kernel(block=128)
def square(a: Slice2D[f16], c: MutSlice2D[f32]) -> None:
    total = tiles.zeros((64, 64))
    for x in tiles.pipeline(tiles.window(a, (0, 0), (64, 32), (0, 32)), turns=a.shape[1] // 32):
        total = tiles.mma(x, x.transpose(), total)
    tiles.store(c, (0, 0), total)


@pytest.fixture(scope="module")
def kernel():
    return lower(square)


def test_a_product_takes_and_gives_whole_tiles(kernel):
    nodes = list(ir.walk(kernel.body))
    (product,) = (node for node in nodes if isinstance(node, statements.Mma))
    assert [value.layout for value in (*product.operands, *product.results)] == [fragments(64, 64, 4)] * 2
    steps = [node.op for node in nodes if isinstance(node, statements.PipelineStep)]
    assert steps == ["open", "fill", "release", "wait", "fill", "close"]
    for text in (
        "<3 stages of f16[64x32] from @a.",
        "for warps 0:4>",
        ".0.T(%total.",
        "f32[64x64 | 2:0,1 2:8,0 8:0,8 |",
    ):
        assert text in show(kernel)


@pytest.mark.parametrize(
    ("arch", "wanted"), [(80, {"cp_async", "ldmatrix", "mma"}), (90, {"tma_load", "mbarrier_arrive", "wgmma"})]
)
def test_lowering_leaves_the_operations_of_raw(kernel, arch, wanted):
    lowered, _, maps = lower_tiles(kernel, Plan(), WindowSources(kernel).typical(arch))
    verify(lowered)
    assert wanted <= {call.op.name for call in ir.find(lowered.body, ir.Call) if call.op.raw}
    assert len(maps) == 2 * (arch == 90), "one for the window, and one for the store"
    for node in ir.walk(lowered.body):
        assert not isinstance(node, ir.TileStatement) and not any(result.layout for result in ir.results(node))


def without(op):
    return lambda node: () if isinstance(node, statements.PipelineStep) and node.op == op else (node,)


def changing(kind, change):
    return lambda node: (dataclasses.replace(node, **change(node)) if isinstance(node, kind) else node,)


def as_a_number(node):
    yield node
    if isinstance(node, statements.Mma):
        yield ir.Let(ir.Var(Scalar.F32), "neg", node.results, node.span)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (without("open"), "`fill` is out of order"),
        (without("wait"), "a stage is not held"),
        (changing(statements.PipelineStep, lambda node: {"operands": node.operands[:2]}), "the wrong windows"),
        (changing(statements.Mma, lambda node: {"b": node.a}), "bad layouts in the Mma"),
        (changing(statements.Pack, lambda node: {"operands": node.operands[1:]}), "bad layouts in the Pack"),
        (as_a_number, "bad layouts in the Let"),
    ],
)
def test_the_verifier_notices(kernel, damage, problem):
    with pytest.raises(InvalidIR, match=problem):
        verify(dataclasses.replace(kernel, body=rewritten(kernel.body, damage)))
