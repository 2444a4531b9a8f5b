"""`Distinct` and `Offsets` on the host: the checked copies, and the check that a launch makes of a plain array."""

import asyncio
import copy
import pickle
import re
import sys
from typing import NamedTuple, TypeVar

import numpy as np
import pytest

import oxide as ox
from benchmarks import sass
from oxide import DeviceBuffer, DisjointSlice, Slice, f32, i32, i64, library, thread
from oxide.cli import inspect_tools
from oxide.errors import ArgumentError, ValueFault
from oxide.experimental import autotune
from tests.standin import run_script
from tests.standin.torch_cuda import FakeTorch
from tests.support.programs import define, refusal

T = TypeVar("T", bound=int)
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
PLACES = pytest.mark.parametrize("place", [np.array, DeviceBuffer.from_host], ids=["host", "device"])


@ox.kernel(block=32)
def read_distinct(slots: ox.Distinct[T], out: DisjointSlice[T]) -> None:
    for i in thread.grid_stride(out):
        out[i] = slots[i]


@ox.kernel(block=32)
def read_both(slots: ox.Distinct[i64], starts: ox.Offsets[i64], out: DisjointSlice[i64]) -> None:
    for i in thread.grid_stride(out):
        out[i] = slots[i] + starts[i]


@ox.kernel(block=32)
def overwrite(x: DisjointSlice[i64]) -> None:
    for i in thread.grid_stride(x):
        x[i] = 7


def buffer(*values):
    return DeviceBuffer.from_host(values, i64)


def raised(pattern, launch, *arguments):
    with pytest.raises(ValueFault, match=pattern) as caught:
        launch(*arguments)
        ox.synchronize()
    return caught.value


# Checked copies.


@PLACES
def test_a_copy_is_kept_and_behaves_as_a_buffer(device, place):
    given = place(np.array([5, -1, 2, -1], i32))
    slots = ox.Distinct(given)
    given[0] = 2
    assert isinstance(slots, ox.Distinct) and not isinstance(slots, ox.Offsets)
    assert (len(slots), slots.shape, slots.dtype, slots.device) == (4, (4,), np.int32, device)
    assert slots.to_host().tolist() == np.asarray(slots).tolist() == [5, -1, 2, -1]
    assert repr(slots).startswith("<Distinct i32[4] on ")
    assert not hasattr(ox.Distinct, "from_host")
    assert library.sum(slots).item() == 5
    with slots:
        pass
    with pytest.raises(ox.UseAfterFreeError):
        read_distinct[1, 32](slots, DeviceBuffer.zeroed(4, i32))


@PLACES
@pytest.mark.parametrize(
    ("cls", "values", "words"),
    [
        (ox.Distinct, [4, -1, -1, 9, 4], "elements 0 and 4 are both 4"),
        (ox.Offsets, [0, 3, 3, 2], "element 2 is 3 and element 3 is 2"),
        (ox.Offsets, [-1, 3], "element 0 is -1, which is negative"),
        (ox.Offsets, [0, -2], "element 0 is 0 and element 1 is -2"),
        (ox.Distinct, [0.5], "takes integers"),
        (ox.Offsets, [True], "takes integers"),
        (ox.Distinct, [[1, 2]], "1 axis"),
    ],
)
def test_a_false_fact_is_refused_at_the_users_line(place, cls, values, words):
    with pytest.raises(ArgumentError, match=words) as caught:
        cls(place(np.array(values)))
    assert __file__ in str(caught.value) and "assert" not in str(caught.value).partition("\n")[0]
    ox.synchronize()


@PLACES
@pytest.mark.parametrize("dtype", INTEGERS)
def test_every_integer_type_at_its_limits(place, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([high, high - 1, 1, *[low] * (1 + (low < 0))], dtype)
    assert (ox.Distinct(place(values)).to_host() == values).all()
    with pytest.raises(ValueError, match=f"elements 0 and 2 are both {high}\n"):
        ox.Distinct(place(np.array([high, 0, high], dtype)))
    starts = ox.Offsets.from_counts(place(np.array([0, high - 1, 0, 1], dtype)))
    assert starts.dtype == dtype and starts.to_host().tolist() == [0, 0, high - 1, high - 1, high]
    # The second wraps round to exactly where it began.
    for counts in ([high, 1], [high, high, 2]):
        with pytest.raises(OverflowError, match="counts 0 to 1 add up to"):
            ox.Offsets.from_counts(place(np.array(counts, dtype)))


@PLACES
def test_counts_that_are_negative_or_none(device, place):
    with pytest.raises(ValueError, match="count 1 is -1"):
        ox.Offsets.from_counts(place(np.array([3, -1, 2])))
    assert ox.Offsets.from_counts(place(np.zeros(0, i32))).to_host().tolist() == [0]
    assert len(ox.Distinct(place(np.zeros(0, i32)))) == len(ox.Offsets([])) == 0
    read_distinct[1, 32](place(np.zeros(0, i32)), place(np.zeros(0, i32)))


def test_a_list_of_python_integers_stays_whole():
    assert ox.Distinct([2**63, 1]).to_host().tolist() == [2**63, 1]
    for values in ([2**64], [2**63, -1]):
        with pytest.raises(ArgumentError, match="numbers that fit"):
            ox.Distinct(values)


@pytest.mark.parametrize("given", [None, 5, "12", {1, 2}, iter([1, 2])])
def test_what_is_no_array_is_not_told_to_convert_itself(given):
    with pytest.raises(ArgumentError, match="takes an array, not"):
        ox.Distinct(given)


def test_nothing_writes_a_checked_copy_or_a_view_of_it(device):
    slots = ox.Distinct([1, 2, 3])
    for view in (slots, slots[1:], slots[::-1], slots.reshape(-1), slots.view(i64), DeviceBuffer.from_dlpack(slots)):
        for write in (
            lambda: view.fill(0),  # noqa: B023
            lambda: view.copy_from(np.zeros(len(view), i64)),  # noqa: B023
            lambda: view.__setitem__(0, 2),  # noqa: B023
            lambda: overwrite[1, 32](view),  # noqa: B023
            lambda: library.cumsum(np.ones(len(view), i64), out=view),  # noqa: B023
        ):
            with pytest.raises(ox.OxideError, match=r"read-only|checked for a fact"):
                write()
    slots.copy().fill(0)
    assert slots.to_host().tolist() == [1, 2, 3]


def test_an_export_is_a_copy():
    torch = pytest.importorskip("torch")
    with ox.Device("cpu"):
        slots = ox.Distinct(torch.tensor([1, 2, 3]))
        for view in (slots, slots.reshape(-1)):
            torch.from_dlpack(view).fill_(0)
            with pytest.raises(BufferError, match="only a copy"):
                view.__dlpack__(copy=False)
        assert slots.to_host().tolist() == [1, 2, 3]


def test_a_handwritten_kernel_gets_a_copy():
    with ox.profile() as found:
        slots = ox.Distinct([1, 2])
        found.run_cuda("__global__ void k(long long* x) { x[0] = x[1]; }", ox.LaunchConfig(1, 1), slots)
        assert slots.to_host().tolist() == [1, 2] and found.total.global_stores == 1


def test_the_array_interface_lends_a_copy(standin):
    with ox.Device("cuda:0"):
        slots = ox.Distinct([1, 2, 3])
        first, second = slots.__cuda_array_interface__, slots.__cuda_array_interface__
        assert len({first["data"][0], second["data"][0], slots._address}) == 3
        for interface in (first, second):
            lent = DeviceBuffer.from_dlpack(type("Lent", (), {"__cuda_array_interface__": interface})())
            assert lent.to_host().tolist() == [1, 2, 3]
            lent.fill(0)
        assert slots.to_host().tolist() == [1, 2, 3]


def test_ranges_copies_and_pickles_keep_the_fact():
    starts = ox.Offsets([0, 2, 2, 5])
    for kept in (starts[:], copy.copy(starts), copy.deepcopy(starts), pickle.loads(pickle.dumps(starts))):
        assert type(kept) is ox.Offsets and kept.to_host().tolist() == [0, 2, 2, 5]
    assert type(starts[1::2]) is ox.Offsets and starts[-1].item() == 5
    assert {type(lost) for lost in (starts[::-1], starts.copy(), starts.view(i32), starts[None])} == {DeviceBuffer}


def test_a_stream_chooses_the_device(standin):
    with ox.Device("cpu"):
        given, stream = buffer(2, 0, 1), ox.Stream(ox.Device("cuda:0"))
        made = ox.Distinct(given, stream=stream), ox.Offsets.from_counts(given, stream=stream)
        assert [one.device for one in made] == [ox.Device("cuda:0")] * 2
        assert ox.Offsets.from_counts(made[0]).device == ox.Device("cuda:0")
        assert made[1].to_host().tolist() == [0, 2, 2, 3]


def test_a_spoiled_buffer_is_not_taken_for_data():
    out = DeviceBuffer.zeroed(4, i64)
    read_distinct[1, 32](ox.Distinct([1]), out)
    for _ in range(2):
        with pytest.raises(IndexError):
            ox.Offsets(out)


# Plain arrays in a launch.


@PLACES
def test_a_false_fact_stops_the_kernel(device, place):
    out, good = buffer(9, 9, 9), [0, 1, 2]
    cases = [([5, 2, 5], good, "`slots` .* 0 and 2 are both 5"), (good, [0, 3, 2], "`starts` .* 1 is 3 .* 2 is 2")]
    for slots, starts, words in cases * 2:
        error = raised(words, read_both[1, 32], place(np.array(slots)), place(np.array(starts)), out)
        assert "`read_both` did not run" in str(error) and error.filename == __file__
        assert out.to_host().tolist() == [9, 9, 9]
    read_both[1, 32](place(np.array([-1, -1, 4])), place(np.array(good)), out)
    assert out.to_host().tolist() == [-1, 0, 6]


def test_the_host_does_not_wait(standin):
    with ox.Device("cuda:0"):
        slots, out = buffer(1, 2), buffer(0, 0)
        read_distinct[1, 32](slots, out)
        slots.fill(3)
        ox.synchronize()
        standin.set(hold=True)
        read_distinct[1, 32](slots, out)
        standin.set(hold=False)
        raised("both 3", ox.synchronize)


def test_a_remembered_launch_tells_the_classes_apart(device):
    launch, out = read_both[1, 32], buffer(0, 0)
    slots, starts = ox.Distinct([2, 1]), ox.Offsets([1, 1])
    # These have the very form of a checked copy.
    same = starts.reshape(-1), slots.reshape(-1)
    for _ in range(2):
        for _ in range(3):
            launch(slots, starts, out)
        assert launch._shortcut(slots, starts, out)
        for other in (starts, same[0], buffer(1, 1)):
            raised("both 1", launch, other, starts, out)
        for other in (slots, same[1]):
            raised("which is less", launch, slots, other, out)
    launch(ox.Offsets([1, 2]), ox.Distinct([3, 4]), out)
    assert out.to_host().tolist() == [4, 6]


def test_views_and_broadcasts_are_checked_as_the_kernel_sees_them(device):
    out = buffer(0, 0, 0)
    read_distinct[1, 32](buffer(1, 1, 2, 2, 3, 3)[::-2], out)
    assert out.to_host().tolist() == [3, 2, 1]
    raised("both 4", read_distinct[1, 32], np.broadcast_to(np.int64(4), 3), out)
    with pytest.raises(ox.LaunchError, match="overlaps"):
        read_distinct[1, 32](out, out)


def test_the_kernel_reads_a_snapshot(monkeypatch):
    """Another thread changes the array as soon as it has been checked."""
    from oxide.runtime.plans import Step

    given, out, enqueue = np.arange(3), np.zeros(3, i64), Step.enqueue

    def enqueue_then_meddle(step, inbox):
        enqueue(step, inbox)
        if step.plan.program.kernel.name == "check_distinct":
            step.plan.queue.context.backend.synchronize(step.plan.queue.handle)
            given[:] = 1

    monkeypatch.setattr(Step, "enqueue", enqueue_then_meddle)
    with ox.Device("cpu", sanitize=False):
        read_distinct[1, 32](given, out)
    assert given.tolist() == [1, 1, 1] and out.tolist() == [0, 1, 2]


@pytest.mark.parametrize("shift", [0, 12, 13, 32, 50])
def test_the_work_is_linear_whatever_the_stride(shift):
    n = 4096
    slots = np.arange(n) << shift
    with ox.profile() as found:
        read_distinct[1, 32](slots, np.zeros(n, i64))
    (check,) = (kernel for kernel in found.kernels if kernel.name == "check_distinct")
    # A table that is half full takes 1.5 probes for each key, and each after the first reads the other key.
    assert check.total.bytes_loaded < 2 * 8 * n
    slots[-1] = slots[17]
    raised(f"elements 17 and {n - 1} are both {17 << shift},", read_distinct[1, 32], slots, np.zeros(n, i64))


def test_every_replay_of_a_graph_checks_again(device):
    slots, starts, out = buffer(1, 1), buffer(0, 0), buffer(0, 0)
    with ox.Graph() as graph:
        read_both[1, 32](slots, starts, out)
        with pytest.raises(ArgumentError, match="captures only"):
            ox.Distinct(slots)
    for step in range(2):
        slots.copy_from([step, step])
        raised(f"both {step}", graph.replay)
        assert out.to_host().tolist() == [0, 4 * step]
        slots.copy_from([0, 4])
        graph.replay(ox.Stream())
        assert out.to_host().tolist() == [0, 4]


def test_every_replay_of_torchs_graph_checks_again(standin, monkeypatch):
    with ox.Device("cuda:0"):
        monkeypatch.setitem(sys.modules, "torch", torch := FakeTorch())
        slots, out = buffer(3, 1), buffer(0, 0)
        with torch.graph("GLOBAL", torch.new_stream()) as graph:
            read_distinct[1, 32](slots, out)
        for step in range(2):
            slots.copy_from([step, step])
            ox.synchronize()
            raised(f"both {step}", graph.replay)
            slots.copy_from([step, 5])
            ox.synchronize()
            graph.replay()
            ox.synchronize()
            assert out.to_host().tolist() == [step, 5]
        graph.reset()
        standin.drain()
        ox.synchronize()


def test_tensors_are_checked():
    torch = pytest.importorskip("torch")
    out = torch.zeros(2, dtype=torch.int64)
    with ox.Device("cpu"):
        for _ in range(3):
            read_distinct[1, 32](torch.tensor([4, 1]), out)
        raised("both 4", read_distinct[1, 32], torch.tensor([4, 4]), out)
        assert out.tolist() == [4, 1] and ox.Offsets.from_counts(out).to_host().tolist() == [0, 4, 5]


def test_an_operation_has_the_error(device):
    async def run(slots):
        await read_distinct[1, 32].lazy(slots, out)

    out = buffer(0, 0)
    with pytest.raises(ValueFault, match="both 2"):
        asyncio.run(run(buffer(2, 2)))
    asyncio.run(run(buffer(2, 3)))
    assert out.to_host().tolist() == [2, 3]


@pytest.mark.parametrize(("sanitize", "run"), [(True, True), (False, True), (False, False)])
def test_the_sanitizer_and_the_profiler(sanitize, run):
    with ox.Device("cpu", sanitize=sanitize):
        slots, out = buffer(3, 9, -1, 9, 0, 9)[::2], buffer(0, 0, 0)
        with ox.profile(run=run) as found:
            read_both[1, 32](slots, ox.Offsets([0, 0, 1]), out)
            if not run:
                with pytest.raises(ArgumentError, match="runs no kernel"):
                    ox.Distinct(slots)
        assert [kernel.name for kernel in found.kernels] == ["copy_indices", "check_distinct", "read_both"]
        assert out.to_host().tolist() == ([3, -1, 1] if run else [0, 0, 0])


class Rows(NamedTuple):
    starts: ox.Offsets[i32]
    order: ox.Distinct[i32] | None


@ox.struct
class Job:
    rows: Rows
    out: DisjointSlice[i32]


@ox.device
def length_of(starts: ox.Offsets[T], row: int) -> T:
    return starts[row + 1] - starts[row]


@ox.kernel
def lengths(job: Job, more: tuple[ox.Distinct[i32], ...]) -> None:
    for i in thread.grid_stride(job.out):
        row = i if job.rows.order is None else job.rows.order[i]
        job.out[i] = length_of(job.rows.starts[1:], row) + more[0][i]


def test_members_of_groups_are_checked():
    out, starts, order = np.zeros(2, i32), np.array([0, 0, 2, 7], i32), np.array([1, 0], i32)
    lengths.forall(2)(Job(Rows(ox.Offsets(starts), None), out), (order,))
    assert out.tolist() == [3, 5]
    lengths.forall(2)(Job(Rows(starts, order), out), (order,))
    assert out.tolist() == [6, 2]
    raised("`job.rows.starts`", lengths.forall(2), Job(Rows(starts[::-1], order), out), (order,))
    raised(r"`more\[1\]`", lengths.forall(2), Job(Rows(starts, order), out), (order, order * 0))


def test_a_stencil_a_tuned_kernel_and_an_actor():
    @ox.stencil
    def shifted(p: ox.GridPos, starts: ox.Offsets[i64], out: ox.DisjointSlice2D[i64]) -> None:
        out[p] = starts[1]

    @ox.kernel
    def scaled(slots: ox.Distinct[i64], by: ox.Const[int], out: DisjointSlice[i64]) -> None:
        for i in thread.grid_stride(out):
            out[i] = slots[i] * by // by

    @ox.struct
    class Row:
        at: i64

    @ox.ring_kernel
    def serve(ctx: ox.RingContext, msg: Row, starts: ox.Offsets[i64]) -> Row:
        return Row(starts[msg.at])

    out, tuned = np.zeros((2, 2), i64), autotune(by=[1, 2])(scaled).forall(2)
    for make in (np.array, ox.Offsets):
        shifted(make([0, 4]), out)
        tuned(make([1, 2]), out[0])
        assert out.tolist() == [[1, 2], [4, 4]]
        with serve.start(make([0, 4])) as actor:
            assert asyncio.run(actor.ask(Row(1))).at == 4
    raised("which is less", shifted, np.array([5, 4]), out)
    raised("both 4", tuned, np.array([4, 4]), out[0])
    with pytest.raises(ValueError, match=r"`starts` .* which is less"):
        serve.start(np.array([5, 4]))


def test_only_a_plain_array_gets_a_gate():
    slots, out = buffer(1, 2), buffer(0, 0)
    gated, plain = (read_distinct[1, 32].compile(one, out).cuda_source for one in (slots, ox.Distinct(slots)))
    assert "_gate" in gated and "_gate" not in plain


@pytest.mark.skipif(sass.disassembler() is None, reason="nvdisasm is not installed")
def test_a_scatter_has_the_machine_code_of_the_unsafe_one():
    @ox.kernel(block=32)
    def proved(rows: ox.Slice2D[ox.f16], slots: ox.Distinct[i64], cache: ox.MutSlice2D[ox.f16]) -> None:
        slot = slots[ox.block.idx.x]
        if slot >= 0:
            for k in range(8):
                cache[slot, 8 * thread.idx.x + k] = rows[ox.block.idx.x, 8 * thread.idx.x + k]

    @ox.kernel(block=32)
    def trusted(rows: ox.Slice2D[ox.f16], slots: Slice[i64], cache: ox.MutSlice2D[ox.f16]) -> None:
        slot = slots[ox.block.idx.x]
        if slot >= 0:
            for k in range(8):
                with ox.unsafe("the slots are distinct"):
                    cache[slot, 8 * thread.idx.x + k] = rows[ox.block.idx.x, 8 * thread.idx.x + k]

    rows, cache = (DeviceBuffer.zeroed((n, 256), ox.f16) for n in (4, 8))
    cubins = (k[4, 32].compile(rows, ox.Distinct([5, -1, 2, -1]), cache).cubin for k in (proved, trusted))
    one, other = (re.findall(r"/\*[0-9a-f]{4}\*/\s+(.*?);", inspect_tools.sass(cubin)) for cubin in cubins)
    assert [line.replace("proved", "trusted") for line in one] == other
    assert any("STG.E.128" in line for line in one)


def test_nothing_of_it_is_loaded_until_it_is_used():
    script = """
        import sys, oxide as ox
        ours = lambda: sorted(name for name in sys.modules if name.endswith((".indices", ".claims", ".declared")))
        print(ours(), ox.Distinct([1]).shape, ours())
    """
    assert "[] (1,) ['oxide.runtime.indices']" in run_script(script).stdout


# In the language.

HELPERS = """
@ox.device
def first(slots: ox.Distinct[i32]) -> i32:
    return slots[0]
@ox.device
def forgetful(slots: Slice[i32]) -> i32:
    return first(slots)
@ox.kernel
def k(a: ox.Distinct[i32], b: ox.Distinct[i32], starts: ox.Offsets[i32], x: Slice[i32], out: DisjointSlice[i32]):
    i = thread.index_1d()
    {}
"""


@pytest.mark.parametrize(
    ("accepted", "refused", "code"),
    [
        ("out[i] = first(a[1::2])", "out[i] = first(x[1::2])", "oxide-type"),
        ("out[i] = first(a if i else b)", "out[i] = first(a if i else x)", "oxide-type"),
        ("out[i] = first(a)", "out[i] = first(starts)", "oxide-type"),
        ("out[i] = first(a)", "out[i] = forgetful(a)", "oxide-type"),
        ("out[i] = a[i]", "a[i] = out[i]", "oxide-readonly"),
        ("out[i] = a[0]", "ox.atomic.add(a, 0, 1)", "oxide-readonly"),
    ],
)
def test_a_fact_goes_only_where_it_is_declared(accepted, refused, code):
    kernel = define(HELPERS.format(accepted))["k"].compile()
    assert kernel.ptx
    with pytest.raises(ox.CompileError) as caught:
        define(HELPERS.format(refused))["k"].compile()
    assert caught.value.code == code


def test_only_integers_carry_a_fact():
    for annotation in ("ox.Distinct[f32]", "ox.Offsets[bool]", "ox.Distinct"):
        assert "integer type" in str(refusal(f"@ox.kernel\ndef k(x: {annotation}) -> None: ...  # here"))
    anything = define("U = TypeVar('U')\n@ox.kernel\ndef k(x: ox.Distinct[U]) -> None: ...")["k"]
    with pytest.raises(ox.LaunchError, match="integer dtype"):
        anything[1, 1](np.zeros(1, f32))


# Repeated launches with plain arrays.


def repeated(launch, *arguments):
    """The shortcut that such launches earn."""
    for _ in range(3):
        launch(*arguments)
    assert launch._shortcut(*arguments)
    return launch._shortcut


def test_a_shortcut_checks_each_plain_array_anew(device):
    same, out = buffer(0, 1, 2), buffer(0, 0, 0)
    shortcut = repeated(read_both[1, 32], same, same, out)
    assert shortcut(buffer(7, -1, 3), buffer(1, 1, 4), out) and out.to_host().tolist() == [8, 0, 7]
    raised("`slots` .* 0 and 2 are both 5", shortcut, buffer(5, 2, 5), same, out)
    raised("`starts` .* 1 is 3 .* 2 is 2", shortcut, same, buffer(0, 3, 2), out)
    assert out.to_host().tolist() == [8, 0, 7]
    assert shortcut(same, same, out) and out.to_host().tolist() == [0, 2, 4]
    assert not shortcut(out, same, out)
    same.free()
    assert not shortcut(same, same, out)


def test_a_shortcut_goes_by_the_callers_layout_and_not_the_snapshots(device):
    whole, out = buffer(1, 1, 2, 2, 3, 3, 0, 0), buffer(0, 0, 0)
    shortcut = repeated(read_distinct[1, 32], whole[:6:2], out)
    assert out.to_host().tolist() == [1, 2, 3]
    assert not shortcut(whole[:3], out) and not shortcut(whole[:6:2], whole[4:7])


def test_launches_in_flight_share_scratch_memory_only_within_a_stream(standin):
    with ox.Device("cuda:0"):
        streams = ox.Stream(), ox.Stream()
        shortcuts = [repeated(read_distinct[1, 32, stream], buffer(0, 1), buffer(0, 0)) for stream in streams]
        jobs = [(buffer(n, n + 1), buffer(0, 0)) for n in range(6)]
        ox.synchronize()
        standin.set(hold=True)
        assert all(shortcuts[n % 2](*job) for n, job in enumerate(jobs))
        standin.set(hold=False)
        assert [out.to_host().tolist() for _, out in jobs] == [[n, n + 1] for n in range(6)]
        assert streams[0]._queue.scratch != streams[1]._queue.scratch


def test_an_array_too_long_for_the_scratch_memory_is_still_checked(device):
    slots, out = DeviceBuffer.from_host(np.arange(200_000)), buffer(0, 0)
    for _ in range(3):
        read_distinct[8, 32](slots, out)
    assert not read_distinct[8, 32]._shortcut(slots, out)
    slots[-1:].fill(0)
    raised("0 and 199999 are both 0", read_distinct[8, 32], slots, out)


def test_a_graph_captures_a_launch_that_has_a_shortcut(device):
    slots, out = buffer(0, 1, 2, 3), buffer(0, 0, 0, 0)
    repeated(read_distinct[1, 32], slots, out)
    slots.fill(4)
    with ox.Graph() as graph:
        read_distinct[1, 32](slots, out)
    ox.synchronize()
    raised("both 4", graph.replay)


def test_a_shortcut_checks_a_tensor_on_torchs_stream(standin, monkeypatch):
    def tensor(*values):
        made = torch.tensor(np.array(values, np.int32).view(np.float32))
        made.dtype = int32
        return made

    with ox.Device("cuda:0"):
        monkeypatch.setitem(sys.modules, "torch", torch := FakeTorch())
        int32 = type(torch.Tensor.dtype)("torch.int32")
        with torch.on(torch.new_stream()):
            out = tensor(0, 0, 0)
            shortcut = repeated(read_distinct[1, 32], tensor(0, 1, 2), out)
            assert shortcut(tensor(7, 3, 5), out) and out.numpy().view(np.int32).tolist() == [7, 3, 5]
            raised("1 and 2 are both 4", shortcut, tensor(0, 4, 4), out)
            assert out.numpy().view(np.int32).tolist() == [7, 3, 5]
            assert not shortcut(out, out)
        assert not shortcut(tensor(0, 1, 2), out)
