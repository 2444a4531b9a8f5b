"""A refusal claims a race exactly when a run shows one."""

import collections
import textwrap
from unittest import mock

import numpy as np
import pytest

import oxide as ox
from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover import lockstep, replay, samples
from oxide.compiler.prover.attempts import decide
from oxide.compiler.prover.verdicts import Conflict, RaceSide
from oxide.compiler.safety import races
from tests.compiler.prover import cluster_generator, faulty_generator, generator, replaying, view_generator
from tests.compiler.prover.fuzzing import sanitizer_finds_a_race
from tests.compiler.prover.interpreter import launch_of
from tests.support.compile import subject
from tests.support.programs import define

TEMPLATE = """
from oxide.experimental import Barrier
WEIGHTS = (0.0, 1.5, 3.0, 1.25)

@ox.device
def larger(a: tuple[f32, i32], b: tuple[f32, i32]) -> tuple[f32, i32]:
    return a if a[0] >= b[0] else b

@ox.kernel({options})
def k(
    x: Slice[f32], y: Slice[f32], keys: Slice[i32], slots: ox.Distinct[i32], starts: ox.Offsets[i32],
    out: MutSlice[i32], other: MutSlice[i32], n: int, scale: f32,
) -> None:
    s, t, i = SharedArray(i32, 64), thread.idx.x, block.idx.x * block.dim.x + thread.idx.x
{body}
"""
LOOP = "j = i\nfor step in range(n):\n    out[j] = 1\n    j = "

# Each is a body, and perhaps the decorator's arguments.
CERTAIN = {
    "halves through a float": "out[int(i * 0.5)] = 1",
    "a quotient": "out[int(i / 3)] = 1",
    "a root": "out[int(math.sqrt(i))] = 1",
    "a logarithm": "out[int(math.log2(i + 3.5))] = 1",
    "a sine": "out[int(32 + 20 * math.sin(i + 0.5))] = 1",
    "rounding": "out[round(i * 0.9)] = 1",
    "a float that runs out of digits": "out[int(f16(i))] = 1",
    "a float's bits": "out[bits.bitcast(i32, f32(i)) >> 23] = 1",
    "a float's remainder": "out[int(i % 48.0)] = 1",
    "a table of floats": "if i < 4:\n    out[int(WEIGHTS[i])] = 1",
    "a hash": "h = u32(i) * u32(2654435761)\nh ^= h >> 15\nh *= u32(2246822519)\nout[bits.mulhi(h, u32(65536))] = 1",
    "a rotation that is cut short": "out[bits.rotate_left(u32(i), 30) & 1023] = 1",
    "the lowest bit": "out[bits.ffs(i + 1)] = 1",
    "a power": "out[(t - 3) ** (t % 2 + 2) + 100] = 1",
    "indices in shared memory": "s[t] = t // 2\nblock.sync()\nout[block.idx.x * 64 + s[63 - t]] = t",
    "indices that only differ within a block": "s[t] = t\nblock.sync()\nout[s[63 - t] + 32 * block.idx.x] = t",
    "indices in a local array": "a = LocalArray(i32, 4)\na[t % 4] = i\nout[a[1]] = 1",
    "indices in global memory": "other[i] = i\nblock.sync()\nout[int(other[i ^ 1] / 2)] = 1",
    "a shuffle": "out[warp.shuffle(i, t // 2)] = 1",
    "a shuffle off the end": "out[warp.shuffle_down(i, 1)] = 1",
    "a shuffle from before the start": "out[warp.tile(8).shuffle_up(i, 2)] = 1",
    "a scan with zeros": "s[block.exclusive_scan(t % 2)] = 1",
    "a scan of each warp": "s[warp.inclusive_scan(1)] = 1",
    "a ballot": "s[bits.popc(warp.ballot(t % 3 == 0) & ((1 << warp.lane_id()) - 1))] = 1",
    "a match": "s[bits.ffs(warp.match_any(t // 4)) - 1 + 32 * warp.warp_id()] = 1",
    "a count": "s[t % block.sync_count(t < 48)] = 1",
    "a sum of floats": "s[t % int(block.sum(f32(0.5)))] = 1",
    "the user's operator": "s[t % block.reduce((f32(t % 7), i32(t)), larger)[1]] = 1",
    "a loop's growing steps": LOOP + "j + step * step",
    "a loop that squares": (LOOP + "j * j % 1021", "block=64, requires=lambda n: n > 20 and n % 7 == 0"),
    "a search": "j = i + 1\nwhile j != 1 and j < 10**6:\n    j = j // 2 if j % 2 == 0 else 3 * j + 1\nout[j] = 1",
    "a float that counts": "v = 0.0\nwhile v < 2:\n    out[i + int(v)] = 1\n    v += 0.25",
    "any block": ("out[int(i * 0.75)] = 1", ""),
    "a declared grid": ("out[int(i * 0.999)] = 1", "block=32, grid=lambda n: n // 32, requires=lambda n: n % 32 == 0"),
    "another block's memory": (
        "s[t] = 0\ncluster.sync()\ncluster.shared(s, 0)[int(t * 1.0)] = 1\ncluster.sync()", "block=64, cluster=2",
    ),
    "a read with no barrier": "s[int(t * 1.0)] = 1\nwarp.sync()\nout[i] = s[63 - t]",
    "a read before the wait": "b = Barrier()\ns[int(t * 1.0)] = 1\nw = b.arrive()\nout[i] = s[63 - t]\nb.wait(w)",
    "a write after the arrival": "b = Barrier()\nw = b.arrive()\ns[int(t * 1.0)] = 1\nb.wait(w)\nout[i] = s[63 - t]",
    "a scope that is too narrow": 'atomic.add(out, int(t * 1.0) + 0 * i, block.idx.x, scope="block")',
}  # fmt: skip
POSSIBLE = {
    "a histogram of floats": "out[int(x[i] * 10)] += 1",
    "a histogram of logarithms": "out[int(math.log(x[i]) + 5.5)] += 1",
    "cells of particles": "out[int(math.floor(x[i] / scale)) + 16 * int(math.floor(y[i] / scale))] = i",
    "a threshold": "if x[i] > 1e6:\n    out[0] = i",
    "a narrow band": "if 0.3 < x[i] < 0.31:\n    out[0] = i",
    "nearly zero": "if 0 < abs(x[i]) < 1e-9:\n    out[0] = i",
    "one value": "if x[i] == 42.5:\n    out[0] = i",
    "two arrays": "if x[i] > y[i] + 2:\n    out[0] = i",
    "not a number": "if math.isnan(x[i]):\n    out[0] = i",
    "a distance": "if math.sqrt(x[i] * x[i] + y[i] * y[i]) < scale:\n    out[0] += 1",
    "a sigmoid": "if 1 / (1 + math.exp(-x[i])) > 0.9:\n    out[0] = i",
    "a peak": "if x[i] > x[i + 1] and x[i + 1] < x[i + 2]:\n    out[0] = i",
    "a softmax": "e = math.exp(x[i] - block.max(x[i]))\nif e / block.sum(e) > 0.01:\n    out[block.idx.x] = t",
    "fast math": ("if math.exp(x[i]) > 2:\n    out[0] = i", "block=64, fast_math=True"),
    "a tie for the greatest": "if x[i] == block.max(x[i]):\n    out[block.idx.x] = t",
    "a float that is passed": "out[int(i * scale)] = 1",
    "blocks far apart": ("if x[i] > 0:\n    out[i % 2**19] = 1", "block=1024"),
    "a scatter staged in shared memory": "s[t] = keys[i]\nblock.sync()\nout[s[63 - t]] = 1",
    "a scatter through a shuffle": "out[warp.shuffle_xor(keys[i], 1)] = 1",
    "an exchange": "out[atomic.exchange(other, 0, i // 2)] = 1",
    "a distinct index, halved by a float": "out[int(slots[i] * 0.5)] = 1",
    "the end of a segment, by a float": "for j in range(starts[i], int(starts[i + 1] + 1.0)):\n    out[j] = 1",
    "a bisection": (
        "low, high = 0, n\nwhile low < high:\n    middle = (low + high) // 2\n"
        "    low, high = (middle + 1, high) if y[middle] < x[i] else (low, middle)\nout[low] += 1"
    ),
    "a tree with no barrier": (
        "s[t] = i\nblock.sync()\nd = 32\nwhile d:\n    if t < d and x[s[t + d]] > x[s[t]]:\n        s[t] = s[t + d]\n"
        "    d //= 2"
    ),
}
RIGHT = {
    "doubles through a float": "s[int(t * 2.0)] = 1",
    "a root of a square": "s[int(math.sqrt(t * t))] = 1",
    "a float that is never negative": "if x[i] * x[i] < -1:\n    out[0] = 1",
    "two tests that exclude each other": "if x[i] > 1 and x[i] < 0:\n    out[0] = 1",
    "a sine that stays small": "out[4 * i + int(math.sin(x[i]) + 1.5)] = 1",
    "a clamped float": "out[4 * i + int(min(max(x[i], 0.0), 3.0))] = 1",
    "a sum of floats in any order": "s[t if block.sum(f32(0.1) * t) > 201 else 0] = 1",
    "a rotation": "out[bits.rotate_left(u64(i), 3)] = 1",
    "indices in shared memory": "s[t] = int(t * 1.0)\nblock.sync()\nout[block.idx.x * 64 + s[63 - t]] = t",
    "a butterfly": "s[warp.shuffle_xor(int(t * 1.0), 5)] = 1",
    "a scan of ones": "s[int(block.exclusive_scan(f32(1)))] = 1",
    "a distinct index, through a float": "out[int(f64(slots[i]))] = 1",
    "a segment, through a float": "for j in range(starts[i], int(f64(starts[i + 1]))):\n    out[j] = 1",
    "a barrier": "s[int(t * 1.0)] = 1\nblock.sync()\nout[i] = s[63 - t]",
    "a warp's barrier": "s[int(t * 1.0)] = 1\nwarp.sync()\nout[i] = s[t ^ 31]",
    "a split barrier": "b = Barrier()\ns[int(t * 1.0)] = 1\nb.wait(b.arrive())\nout[i] = s[63 - t]",
    "the grid's barrier": "out[int(i * 1.0)] = 1\ngrid.sync()\nother[i] = out[i + 64]",
    "what another block wrote": "other[i] = i\ngrid.sync()\nout[int(1.0 * other[(i + 64) % (64 * grid.dim.x)])] = 1",
    "what a lost thread wrote": "other[i + int(ox.math.j0(1.0 + t))] = i\nblock.sync()\nout[int(other[i] / 1)] = 1",
    "a thread that has faulted": "assert t % 2 == 0\ns[int(t * 0.5)] = 1",
    "a launch that is not admitted": ("s[int(t * (n * 0.25))] = 1", "block=64, requires=lambda n: n == 4 or n == 8"),
    "a barrier that only some may reach": (
        's[int(t * 1.0)] = 1\nwith ox.unsafe("a test"):\n    if t < 4:\n        block.sync()\n    else:\n'
        "        other[i] = 1\n        block.sync()\nout[i] = s[63 - t]"
    ),
    "unwritten shared memory": "out[int(1.0 * s[t])] = 1",
    "a loop that never ends": "v = 0.5\nwhile v < 1:\n    v *= v\nout[int(v)] = 1",
}
UNSEEN = Conflict(RaceSide(0), RaceSide(0), "budget")


def kernel_of(case):
    body, options = (case, "block=64") if isinstance(case, str) else case
    return define(TEMPLATE.format(options=options, body=textwrap.indent(body, "    ")))["k"]


def exhibit_of(code):
    scenario = races.general_scenario(code)
    return replay.exhibit(code, scenario, decide(code, scenario)[0].refusal or UNSEEN)


@pytest.mark.parametrize("name", CERTAIN)
def test_a_certain_race_is_a_race(name):
    found = races.check(code := subject(kernel_of(CERTAIN[name])))
    assert found.code == "oxide-race" and "may both" not in found.message, found.render()
    assert not exhibit_of(code).race.causes


@pytest.mark.parametrize("name", POSSIBLE)
def test_a_race_for_some_contents_says_so(name):
    found = races.check(subject(kernel_of(POSSIBLE[name])))
    assert found.code == "oxide-race" and "may both" in found.message, found.render()


@pytest.mark.parametrize("name", RIGHT)
def test_no_race_is_claimed_that_no_run_has(name):
    code = subject(kernel_of(RIGHT[name]))
    found = races.check(code)
    assert exhibit_of(code) is None
    assert found is None or found.code == "oxide-unproved", found.render()


def arguments_of(code, exhibit):
    """Those of the template's kernel, as an exhibit has them."""
    facts, given = replaying.facts_of(code, exhibit), []
    for array in (array for array in code.arrays if array.parameter is not None):
        place, indices = ir.Place(array, (), 0, ir.TRUE), np.arange(facts.layouts[array.parameter].shape[0])
        with np.errstate(all="ignore"):
            contents = np.resize(exhibit.filling(place, [indices], array.element).low, len(indices))
        given.append(contents)
    return [*given, *(facts.scalars.get(ir.Source("scalar", position), 0) for position in (7, 8))]


SANITIZED = [
    "a logarithm", "a float that runs out of digits", "a hash", "a match", "the user's operator", "a search",
    "a write after the arrival", "a declared grid", "a narrow band", "cells of particles", "a softmax",
    "a distinct index, halved by a float", "the end of a segment, by a float",
]  # fmt: skip


@pytest.mark.parametrize("name", SANITIZED)
def test_the_sanitizer_finds_what_a_replay_shows(name, monkeypatch):
    monkeypatch.setattr(samples, "ROOMY", 1 << 16)
    kernel = kernel_of((CERTAIN | POSSIBLE)[name])
    exhibit = exhibit_of(code := subject(kernel))
    assert sanitizer_finds_a_race(kernel, exhibit.launch.grid, exhibit.launch.block, arguments_of(code, exhibit))


def test_the_interpreter_finds_what_a_replay_shows(tmp_path):
    generators = (generator, cluster_generator, faulty_generator, view_generator)
    found = (replaying.examine_generated(seed, tmp_path, generators[seed % 4].generate) for seed in range(8))
    counts = sum(found, collections.Counter())
    assert counts["exhibits: real"] > 10 and counts["no exhibit"]


def test_the_message_has_the_true_threads_and_element():
    found = races.check(subject(kernel_of("if t > 40:\n    s[int(math.sqrt(t + 8))] = 1")))
    assert found.message.startswith("threads (41,0,0) and (42,0,0) of block 0 both reach `s[7]`")


def test_the_note_names_the_load_and_not_the_arithmetic():
    found = races.check(subject(kernel_of("if y[i] < 5:\n    out[int(x[i] * 10)] = 1")))
    assert found.notes[0].span.snippet() == "x[i]"


def test_a_launch_is_replayed_with_its_own_sizes():
    code = subject(kernel_of("s[int(t * (n * 0.25))] = 1"))
    arrays = [np.zeros(64)] * 7
    assert races.check(code, launch_of(code, 1, 64, [*arrays, 3, 0.0])).code == "oxide-race"
    assert races.check(code, launch_of(code, 1, 64, [*arrays, 4, 0.0])).code == "oxide-unproved"


def test_a_launch_that_is_too_long_to_run_is_shown_by_a_shorter_one():
    nearest = "best = 0\nfor j in range(n):\n    if abs(y[j] - x[i]) < abs(y[best] - x[i]):\n        best = j\n"
    code = subject(kernel_of(nearest + "out[best] += 1"))
    found = races.check(code, launch_of(code, 1, 64, [*[np.zeros(10**5)] * 7, 10**5, 0.0]))
    assert "may both" in found.message and "`n` is " in found.notes[-1].message


def test_a_replay_keeps_to_its_budget():
    code = subject(kernel_of(RIGHT["a loop that never ends"]))
    with mock.patch.object(lockstep.Lockstep, "_spend", autospec=True, side_effect=lockstep.Lockstep._spend) as spy:
        assert exhibit_of(code) is None
    assert replay._BUDGET // 2 < sum(call.args[1] for call in spy.call_args_list) < replay._BUDGET + 1000


def test_a_failure_in_the_replay_leaves_a_doubt():
    code = subject(kernel_of(POSSIBLE["a threshold"]))
    refusal = decide(code, scenario := races.general_scenario(code))[0].refusal
    with mock.patch.object(lockstep.Lockstep, "race", side_effect=ImportError):
        assert replay.confirmed(code, scenario, refusal).doubt == "operation"


def test_an_actors_message_is_filled_like_an_argument():
    source = """
        @ox.ring_kernel
        def k(ctx: ox.RingContext, msg: f32, state: MutSlice[i64]) -> None:
            if msg * msg > {}:
                state[0] += 1
        """
    for limit, code in (("4", "oxide-race"), ("math.inf", "oxide-unproved")):
        with pytest.raises(ox.CompileError) as caught:
            define(source.format(limit))["k"].compile(np.zeros(1, np.int64))
        assert caught.value.code == code
