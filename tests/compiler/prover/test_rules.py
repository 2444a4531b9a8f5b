"""Each part of the race rule, with a kernel that it accepts beside a nearly identical one that it refuses."""

import re
import textwrap

import pytest

from oxide.compiler.safety import races
from tests.corpus import textbook
from tests.support.compile import subject

TEMPLATE = """\
import oxide as ox
from oxide import MutSlice, MutSlice2D, Slice, atomic, block, grid, i32, i64, thread, u8, u32, warp

ORDER, REPEATS = (2, 0, 3, 1), (2, 0, 3, 0)

@ox.struct
class Pair:
    a: i32
    b: i32

@ox.device
def copy(source: MutSlice[i32], target: MutSlice[i32], i: int) -> None:
    target[i] = source[i + 1]

@ox.kernel({options})
def kernel(x: Slice[i32], out: MutSlice[i32], other: MutSlice[i32], wide: MutSlice[i64], n: int) -> None:
    s, t, i = ox.SharedArray(i32, 256), thread.idx.x, thread.idx.x + block.idx.x * block.dim.x
{body}
"""
NOT_EMPTY = "block=64, requires=lambda other, wide: len(other) > 0 and len(wide) > 0"

# A body in which `{good|bad}` marks the difference, and perhaps the decorator's arguments.
PAIRS = {
    "an index wraps at 64 bits": "out[i * {2|2**62}] = 1",
    "an index wraps at 8 bits": "s[u8(t) * u8({4|8})] = 1",
    "a shift past the width gives 0": "s[t << {1|64}] = 1",
    "division by zero gives 0 and carries on": "s[t // min(max(n, {1|0}), 1)] = 1",
    "a step of zero makes no turns": "for k in range(0, 5, n * {0|1}):\n    out[0] = k",
    "an access out of bounds is skipped": "s[{256|255} + t // 2] = 1",
    "a failed assert stops nothing": "assert t == 0\nif t == {0|t}:\n    s[0] = 1",
    "a block's barrier orders one block": "out[i] = 1\nblock.sync()\nother[i] = out[{i ^ 1|i ^ 64}]",
    "the grid's barrier orders all": "out[i] = 1\n{grid|block}.sync()\nother[i] = out[i + 64]",
    "each axis of the grid counts": "if t == 0:\n    out[block.idx.x {* grid.dim.y |}+ block.idx.y] = 1",
    "a warp's barrier orders one warp": "s[t] = 1\nwarp.sync()\nout[i] = s[t ^ {31|32}]",
    "a tile's barrier orders one tile": "s[t] = 1\nwarp.tile(8).sync()\nout[i] = s[t ^ {7|8}]",
    "a warp's barrier orders its tiles": "s[t] = 1\nwarp.tile(8).sync()\n{warp.sync()|pass}\nout[i] = s[t ^ 8]",
    "a shuffle orders nothing": "s[t] = 1\nv = {block.sync_count(t > 3)|warp.shuffle(t, 0)}\nout[i] = s[t ^ 1] + v",
    "an atomic conflicts with a load": "atomic.add(s, 0, 1)\nout[i] = {atomic.load(s, 0)|s[0]}",
    "an atomic load conflicts with a store": "s[t] = 1\n{block.sync()|pass}\nout[i] = atomic.load(s, 0)",
    "a scope must take in both threads": 'atomic.add(out, block.idx.x // {1|2}, 1, scope="block")',
    "both scopes count": 'if i == 0:\n    atomic.add(out, 0, 1, scope={"system"|"block"})\natomic.add(out, 0, 1)',
    "a fence orders nothing by itself": "s[t] = 1\n{block.sync()|atomic.fence()}\nout[i] = s[0]",
    "unsafe waives only its own pairs": 'with ox.unsafe("why"):\n    s[0] = t\n{    |}out[i] = s[0]',
    "an unsafe barrier that all reach counts": (
        's[t] = 1\nif {block.idx.x|t} < 9:\n    with ox.unsafe("why"):\n        block.sync()\n    out[i] = s[0]'
    ),
    "fields are apart": (
        "pairs = ox.SharedArray(Pair, 1)\nif t == 0:\n    pairs[0].a = 1\nif t == 1:\n    pairs[0].{b|a} = 2"
    ),
    "a helper's arguments may be one array": "copy({other|out}, out, i)",
    "threads agree on read-only data": "s[t + x[{0|t}]] = 1",
    "threads agree on what they load together": (
        "if t == 0:\n    s[0] = x[i]\nblock.sync()\nv = s[{0|t % 2}]\nblock.sync()\ns[t + v] = 1"
    ),
    "a block's sum is one value": "s[t + {block|warp}.sum(x[i])] = 1",
    "a float's dependence on the thread is kept": "s[t + int(1.5 if {n|t} < 3 else 0.5)] = 1",
    "a table is read": "if t < 4:\n    s[{ORDER|REPEATS}[t]] = 1",
    "a loop may take no turns": "s[t] = 1\nfor _ in range({max(n, 1)|n}):\n    block.sync()\nout[i] = s[0]",
    "a turn's tail meets the next one's head": (
        "for k in range(n):\n    s[t] = k\n    block.sync()\n    out[i] = s[0]\n    {block.sync()|pass}"
    ),
    "turns without a barrier lie between two with one": (
        "for k in range(n):\n    if x[k] > 0:\n        s[t] = k\n        block.sync()\n        out[i] = s[0]\n"
        "        {block.sync()|pass}"
    ),
    "continue skips a barrier": (
        "for k in range(n):\n    s[t] = k\n    block.sync()\n    out[i] = s[0]\n    if x[k] > 0:\n"
        "        {out[i] = 0|continue}\n    block.sync()"
    ),
    "break skips a barrier": (
        "while True:\n    out[i] = s[0]\n    {block.sync()|pass}\n    if x[n] > 0:\n        break\n    block.sync()\n"
        "    n += 1\ns[t] = 1"
    ),
    "a race may come only on a late turn": "for k in range(1000):\n    s[t if k < {1000|999} else 0] = 1",
    "a loop's last value is known": "j = t\nwhile j < 100:\n    j += {64|32}\ns[j] = 1",
    "a count stays below the turn": (
        "c = 0\nfor k in range({4|5}):\n    if x[i + k] > 0:\n        s[4 * t + c] = 1\n        c += 1"
    ),
    "two blocks are two, whatever else agrees": ("j = 2 * i + {0|block.idx.x % 2}\nout[j] = out[j + 1]", ""),
    "a running minimum's index is one that was seen": (
        "m = 0\nfor k in range(n {|+ 1}):\n    if x[k + i] < x[m]:\n        m = k\nif n > 0:\n    out[i * n + m] = 1"
    ),
    "two cursors meet in the middle": (
        "low, high = i * n, i * n + n {- 1|}\nwhile low < high:\n    out[low], out[high] = 1, 2\n"
        "    low, high = low + 1, high - 1"
    ),
    "tickets are distinct": ("out[atomic.add(other, 0, {1|0})] = 1", NOT_EMPTY),
    "a ticket reserves a run": ("at = atomic.add(other, 0, 2)\nout[at] = 1\nout[at + {1|2}] = 1", NOT_EMPTY),
    "tickets are distinct for one counter": ("out[atomic.add(other, {0|block.idx.x}, 1)] = 1", NOT_EMPTY),
    "a counter must only grow": ("out[atomic.add(other, 0, 1)] = 1\natomic.{add|sub}(other, 0, 1)", NOT_EMPTY),
    "a counter that runs out is a fault, but a ticket may wrap": "out[{int|u8}(atomic.add(other, 0, 2**20))] = 1",
    "an amount must not be negative": "out[atomic.add(other, 0, {max|min}(x[i], 1))] = 1",
    "a ticket that was never drawn is not used": "out[atomic.add(other, 1, 1) {if True else 0|if t else 0}] = 1",
    "a queue hands out each job once": (
        "while True:\n    job = atomic.add(wide, 0, 1)\n    if job >= n:\n        break\n    out[job {|// 2}] = 1",
        NOT_EMPTY,
    ),
    "a shared counter serves one block": (
        "c = ox.SharedArray(i32, 1)\nif t == 0:\n    c[0] = 0\nblock.sync()\n{s|out}[atomic.add(c, 0, 1)] = x[i]"
    ),
    "a counter may be reset between tickets": (
        "c = ox.SharedArray(i32, 1)\nfor k in range(n):\n    if t == 0:\n        c[0] = 0\n    block.sync()\n"
        "    out[block.idx.x + grid.dim.x * atomic.add(c, 0, {1|k % 2})] = 1\n    block.sync()"
    ),
    "requires is assumed": ("out[i * n] = 1", "requires=lambda n: n > {0|-1}"),
}


def variants(text):
    """The text with the first of each marked choice, and with the second."""
    return [re.sub(r"\{(.*?)\|(.*?)\}", side, text) for side in (r"\1", r"\2")]


@pytest.mark.parametrize("name", PAIRS)
def test_the_line_between_safe_and_racy(name, tmp_path):
    body, options = (PAIRS[name], "block=64") if isinstance(PAIRS[name], str) else PAIRS[name]
    verdicts = []
    for side, (text, declared) in enumerate(zip(variants(body), variants(options), strict=True)):
        path = tmp_path / f"side{side}.py"
        path.write_text(TEMPLATE.format(options=declared, body=textwrap.indent(text, "    ")))
        verdicts.append(races.check(subject(textbook.load(path).kernel)))
    assert verdicts[0] is None, verdicts[0].render()
    assert verdicts[1] is not None
