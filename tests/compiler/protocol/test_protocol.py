"""Every interleaving of the generated code's warps is free of races and deadlocks, and no tampered one is."""

import functools
import itertools

import pytest

import oxide as ox
from oxide import MutSlice2D, Slice2D, block, f16, f32, tiles
from tests.compiler.protocol.search import Search, Violation
from tests.compiler.protocol.traces import Lowered
from tests.support.compile import specialize

PROTOCOLS = {"own": (False, None), "producer": (True, None), "multicast": (True, 2)}


@functools.cache
def lowered(protocol, shape, stages, threads):
    """Each iteration of each pipeline has its own columns. Four warps multiply by `wgmma`, and fewer by `mma.sync`."""
    (producer, cluster), rows = PROTOCOLS[protocol], threads // 2

    @ox.device
    def summed(a: Slice2D[f16], left: int, n: int, total: tiles.Tile[f32]) -> tiles.Tile[f32]:
        own = tiles.window(a, (block.idx.x * rows, left), (rows, 16), (0, 16))
        common = tiles.window(a, (0, left), (16, 16), (0, 16))
        for k, (x, y) in enumerate(tiles.pipeline(own, common, turns=n, stages=stages, producer=producer)):
            total = tiles.mma(x, y.transpose(), total)
            if shape == "broken off" and k == 1:
                break
        return total

    @ox.kernel(block=threads, cluster=cluster)
    def kernel(a: Slice2D[f16], out: MutSlice2D[f32], count: int, n: int) -> None:
        total = tiles.zeros((rows, 16))
        if shape == "nested":
            outer = tiles.window(a, (0, 128), (rows, 16), (0, 256))
            for tile, x in enumerate(tiles.pipeline(outer, turns=count, stages=stages, producer=producer)):
                total = summed(a, 256 * tile, n, total)
                total += tiles.mma(x, x.transpose()).row_sum()
        else:
            for tile in range(count):
                total = summed(a, 256 * tile, n, total)
                if shape == "consecutive":
                    total = summed(a, 256 * tile + 128, 1, total)
        tiles.atomic_add(out, (0, 0), total)

    return Lowered(specialize(kernel))


def case(protocol, shape, stages, threads, count, n):
    """The traces, and the columns that the products must read."""
    own = [16 * k for k in range(min(n, 2) if shape == "broken off" else n)] + [128] * (
        shape in ("nested", "consecutive")
    )
    traces = lowered(protocol, shape, stages, threads).traces({2: count, 3: n})
    return traces, [256 * tile + column for tile in range(count) for column in own]


@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("threads", [64, 128])
@pytest.mark.parametrize(
    ("protocol", "shape"),
    [*itertools.product(["own", "producer"], ["single", "consecutive", "nested"]), ("own", "broken off")],
)
def test_in_one_block(protocol, shape, stages, threads):
    assert lowered(protocol, shape, stages, threads).warps == threads // 32 + (protocol == "producer")
    for count, n in itertools.product((1, 2), range(5)):
        assert Search(*case(protocol, shape, stages, threads, count, n)).run() > 1


@pytest.mark.parametrize(
    ("shape", "stages", "threads", "most"),
    [
        ("single", 1, 32, 8), ("single", 2, 32, 8), ("single", 3, 32, 4), ("single", 2, 128, 1),
        ("consecutive", 1, 32, 8), ("consecutive", 2, 32, 1), ("nested", 1, 32, 8), ("nested", 2, 32, 1),
    ],
)  # fmt: skip
def test_with_multicast(shape, stages, threads, most):
    """Two blocks have far more states, so they get at `most` so many iterations in all."""
    for count, n in itertools.product((1, 2), range(5)):
        if count * n <= most:
            traces, columns = case("multicast", shape, stages, threads, count, n)
            assert not n or any(event.kind == "copy" and event.tile[0] == 1 for event in traces[0, threads // 32])
            assert Search(traces, columns).run() > 1


def without(event):
    return []


def changed(by):
    return lambda event: [event._replace(number=by(event.number))]


def is_a(kind, number=lambda _: True):
    return lambda event: event.kind == kind and number(event.number)


is_release, is_expectation = is_a("arrive", lambda nbytes: not nbytes), is_a("arrive", bool)
is_empty_count, is_full_count = is_a("init", lambda count: count > 1), is_a("init", lambda count: count == 1)
FILLER, CONSUMER = "the warp that fills", "one that does not"
TAMPERINGS = {
    "no wait for the copies": (CONSUMER, is_a("wait"), without, "not there"),
    "no wait for a free stage": (FILLER, lambda x: x.kind == "wait" and x.barrier[1] % 16, without, "race|arrivals"),
    "the wrong parity": (CONSUMER, is_a("wait"), changed(lambda parity: parity ^ 1), "not there|deadlock|miss"),
    "no release": (CONSUMER, is_release, without, "deadlock"),
    "two releases": (CONSUMER, is_release, lambda event: [event, event], "race|miss"),
    "too few arrivals awaited": (FILLER, is_empty_count, changed(lambda count: count - 1), "race|miss"),
    "too many arrivals awaited": (FILLER, is_empty_count, changed(lambda count: count + 1), "deadlock"),
    "a second filler awaited": (FILLER, is_full_count, changed(lambda count: 2), "deadlock"),
    "too few bytes": (FILLER, is_expectation, changed(lambda nbytes: nbytes - 256), "race"),
    "too many bytes": (FILLER, is_expectation, changed(lambda nbytes: nbytes + 256), "deadlock"),
}


def tampered(traces, warp, chosen, change):
    return traces | {warp: [new for old in traces[warp] for new in (change(old) if chosen(old) else [old])]}


@pytest.mark.parametrize("name", TAMPERINGS)
@pytest.mark.parametrize(("protocol", "threads"), [("own", 128), ("producer", 128), ("multicast", 32)])
def test_a_tampered_protocol_fails(protocol, threads, name):
    role, chosen, change, complaint = TAMPERINGS[name]
    traces, columns = case(protocol, "single", 2, threads, 1, 4)
    warp = next(at for at, trace in traces.items() if any(map(is_a("copy"), trace)) == (role == FILLER))
    with pytest.raises(Violation, match=complaint):
        Search(tampered(traces, warp, chosen, change), columns).run()


@pytest.mark.parametrize("protocol", ["own", "producer"])
@pytest.mark.parametrize(
    ("threads", "chosen", "change"), [(128, is_a("land", bool), changed(lambda _: 2)), (64, is_a("fence"), without)]
)
def test_a_stage_must_not_be_released_while_it_may_be_read(protocol, threads, chosen, change):
    traces, columns = case(protocol, "single", 2, threads, 1, 4)
    with pytest.raises(Violation, match="not there"):
        Search(tampered(traces, (0, 1), chosen, change), columns).run()


@pytest.mark.parametrize(("at", "complaint"), [(0, "outside its life"), (-1, "after its end")])
def test_a_cluster_needs_its_first_and_its_last_barrier(at, complaint):
    traces, columns = case("multicast", "single", 2, 32, 1, 2)
    for trace in traces.values():
        del trace[[k for k, event in enumerate(trace) if event.kind == "sync"][at]]
    with pytest.raises(Violation, match=complaint):
        Search(traces, columns).run()
