"""Each parameter of each public host function, given each of many hostile values.

The functions are found by walking the public API, so a new one fails here until its parameters have sample values.
"""

import asyncio
import contextlib
import inspect
import itertools
import warnings
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import oxide as ox
from oxide import DeviceBuffer, experimental, f32, library, profiler
from oxide.errors import TimedOut
from tests.runtime.samples import Particle
from tests.support.actors import WAIT, Request, counter, serve, watchdog  # noqa: F401

HOST = ("oxide.runtime", "oxide.library", "oxide.patterns", "oxide.experimental", "oxide.profiler")
SPECIAL = ("__getitem__", "__setitem__", "__call__")
ABSENT = object()
MADE_BY_OXIDE = {
    *("CompiledKernel", "Kernel", "Launch", "Operation", "RingActor", "RingKernel", "Stencil", "TunedKernel"),
    *("TunedLaunch", "Estimate", "KernelProfile", "Line"),
}
"""Programs do not call these constructors."""


class Unprintable:
    def __repr__(self):
        raise RuntimeError("no repr")


class BadIndex:
    def __index__(self):
        raise RuntimeError("no index")


def freed():
    buffer = DeviceBuffer.zeroed(4, f32)
    buffer.free()
    return buffer


def endless_list():
    items = []
    items.append(items)
    return items


JUNK = """
object(); Unprintable(); [Unprintable()]; BadIndex(); (BadIndex(), 1); 'a\\0\\ud800'; endless_list(); freed()
[[1, 2], [3]]; (1, (2, 3, ())); {'a': 1}; np.array([None, 'a']); np.array(['a', 'b']); ['a', 'b']; np.ndarray; len
"""
"""No parameter has a use for these, except as `TAKES_JUNK` says."""
ODD = """
None; ''; b'ab'; iter([1, 0]); (n for n in (2, 2)); itertools.count(); []; (); [[[1]]]; {1, 2}; range(2); ...
0; -1; -(2**63); 2**31; 2**40; 2**64; 10**400; -(10**400); 10**5000; (10**5000, 1); [0, 10**400]; slice(10**400)
slice(None, None, 10**30); 1.5; np.nan; np.inf; 1e300; (np.nan, 1); 1j; True; np.True_; np.int8(-1); np.uint64(2**63)
Fraction(1, 2); Decimal(1); (1,) * 40; (1,) * 70; (None,) * 70; (2**40,) * 3; Particle; f32
np.array(1); np.array(1, f32); np.array([1, 2]); np.ones((1,) * 39 + (4,), f32); np.zeros(0, f32)
np.ma.array(np.ones(4, f32), mask=[0, 1, 0, 0]); np.zeros(4, 'M8[s]'); DeviceBuffer.zeroed(1, f32)
DeviceBuffer.zeroed(4, f32); DeviceBuffer.zeroed(4, Particle); ox.PinnedBuffer(4, f32)
"""
NAMES = {"Fraction": Fraction, "Decimal": Decimal, "Particle": Particle}
POOL = {
    text: (compile(text, text, "eval"), texts is JUNK)
    for texts in (JUNK, ODD)
    for line in texts.strip().splitlines()
    for text in line.split("; ")
}
TAKES_JUNK = ("and_then function", "autotune space", "Gpu name", "dtype")
"""A function and a candidate are judged when they run, and NumPy takes any array, even a freed one, for its dtype."""


@ox.kernel
def shift(x: ox.DisjointSlice[f32], by: f32 = 0, unused: ox.Const[int] = 0) -> None:
    i = ox.thread.index_1d()
    if i < len(x):
        x[i] += by


declared = ox.kernel(block=4, grid=lambda x: len(x) // 4)(shift.__wrapped__)


@ox.stencil
def clear(pos: ox.GridPos, out: ox.DisjointSlice2D[f32]) -> None:
    out[pos] = 0


def handle(ctx: ox.RingContext, msg: ox.i32) -> None:
    pass


def recorded_graph(x):
    with ox.Graph() as graph:
        shift[1, 4](x)
    return graph


class World:
    """A receiver for each class, and a good value for each parameter, by its name or by the function's too."""

    def __init__(self, stack):
        self.stack = stack
        self.x = x = DeviceBuffer.from_host(np.arange(4, dtype=f32))
        self.state = counter()
        tuned = experimental.autotune(declared, unused=[0])
        self.receivers = {
            "DeviceBuffer": lambda: x,
            "Distinct": lambda: ox.Distinct([1, 0]),
            "Offsets": lambda: ox.Offsets([0, 1]),
            "DeclaredKernel": lambda: declared,
            "PinnedBuffer": lambda: ox.PinnedBuffer(4, f32),
            "Device": ox.Device,
            "Stream": ox.Stream,
            "Event": lambda: ox.Event().record(),
            "Graph": lambda: recorded_graph(x),
            "Kernel": lambda: ox.kernel(clear_row),
            "Launch": lambda: shift[1, 4],
            "LaunchConfig": lambda: ox.LaunchConfig,
            "Operation": lambda: ox.download(x),
            "Stencil": lambda: clear,
            "RingKernel": lambda: serve,
            "RingActor": lambda: stack.enter_context(serve.start(self.state)),
            "TunedKernel": lambda: tuned,
            "TunedLaunch": lambda: tuned[1, 4],
            "Profile": lambda: stack.enter_context(ox.profile()),
        }
        square = x.reshape(2, 2)
        self.values = {
            **dict.fromkeys(("x", "source", "buffer", "array", "a", "b", "arrays"), x),
            **dict.fromkeys(("shape", "n", "box", "block"), 4),
            **dict.fromkeys(("event", "end"), ox.Event().record()),
            **{"dtype": f32, "grid": 1, "index": 0, "value": 0, "config": (1, 4), "operations": ox.download(x)},
            **{"function": lambda v: v, "keep": lambda v: v > 0, "axes": 0, "message": Request(1), "timeout": 0.001},
            **{"messages": [], "data": bytes(256), "kernel": shift, "space": [32], "args": (x, 0.0)},
            **{"kernel function": clear_row, "stencil function": clear.__wrapped__, "ring_kernel function": handle},
            **{"transpose axes": None, "Stencil args": (square.copy(),), "RingKernel args": (self.state,)},
            **{"histogram range": (0, 4), "sum dtype": None, "cumsum dtype": None, "LaunchConfig n": 4},
            **{"Profile source": "__global__ void k(float* x, int n) {}", "Profile config": ox.LaunchConfig(1, 1)},
            "Profile args": (x, 1),
            **dict.fromkeys(("q", "k", "v"), x.reshape(1, 1, 2, 2)),
            **dict.fromkeys(("Distinct array", "Offsets array", "counts", "indices", "offsets"), np.arange(2)),
            **{f"Gpu {name}": value for name, value in profiler.GPUS["T4"]._asdict().items()},
        }


def clear_row(out: ox.DisjointSlice[f32]) -> None:
    out[ox.thread.index_1d()] = 0


def public():
    """Each function's name, the class that it is a method of, and itself."""
    for module in (ox, library, experimental, profiler):
        for name in module.__all__:
            thing = getattr(module, name)
            if not callable(thing) or not getattr(thing, "__module__", "").startswith(HOST):
                continue
            if name not in MADE_BY_OXIDE:
                yield name, None, thing
            for method, member in inspect.getmembers(thing) if inspect.isclass(thing) else ():
                is_public = not method.startswith("_") or method in SPECIAL
                if thing is not DeviceBuffer and member is getattr(DeviceBuffer, method, None):
                    continue
                if is_public and inspect.isfunction(member) and member.__module__.startswith(HOST):
                    yield f"{name}.{method}", name, member
    yield "DeclaredKernel.using", "DeclaredKernel", type(declared).using
    yield "DeclaredKernel.__call__", "DeclaredKernel", type(declared).__call__


def parameters_of(name, function):
    signature = inspect.signature(function)
    found = [one for one in signature.parameters.values() if one.name != "self" and "Never" not in str(one.annotation)]
    if name == "ring_kernel":
        options = ("block_size", "queue_capacity", "hlc", "k2k", "envelope", "kernel_id", "hlc_node_id")
        return found[:1] + [inspect.Parameter(one, inspect.Parameter.KEYWORD_ONLY, default=...) for one in options]
    return [one for one in found if one.name != "kwargs"]


FUNCTIONS = {name: (owner, function) for name, owner, function in public() if parameters_of(name, function)}


def arguments(world, name):
    """The good call, as a value for each position or keyword, and each one's parameter."""
    for one in parameters_of(name, FUNCTIONS[name][1]):
        keys = (f"{name.partition('.')[0]} {one.name}", one.name)
        known = [world.values[key] for key in keys if key in world.values]
        assert known or one.default is not one.empty, f"`{one.name}` of {name} needs a sample value"
        if one.kind is one.VAR_POSITIONAL:
            yield from ((None, one.name, value) for value in (known[0] if one.name == "args" else known[:1]))
        elif one.kind is one.KEYWORD_ONLY:
            yield one.name, one.name, ABSENT
        else:
            yield "block" if one.kind is one.VAR_KEYWORD else None, one.name, (known or [one.default])[0]


async def awaited(work):
    return await work


def call(function, given):
    """Also uses what only describes later work."""
    result = function(
        *(value for keyword, _, value in given if keyword is None),
        **{keyword: value for keyword, _, value in given if keyword and value is not ABSENT},
    )
    if inspect.iscoroutine(result):
        asyncio.run(awaited(result))
    elif isinstance(result, ox.Operation) and function.__name__ != "and_then":
        result.sync()
    elif isinstance(result, ox.RingActor):
        result.stop(WAIT)
    elif isinstance(result, experimental.TunedLaunch):
        result._any_config()
    elif isinstance(result, profiler.Gpu):
        ox.profile(result)
    ox.synchronize()


def verdict(function, given, world, is_junk):
    """What is wrong with the outcome, if anything."""
    before = world.x.to_host().tobytes()
    try:
        call(function, given)
    except TimedOut:
        return None
    except ox.OxideError as error:
        if __file__ not in str(error) or "\nfix: " not in str(error):
            return f"has no line or no fix: {error!s:.200}"
        return None if world.x.to_host().tobytes() == before else "changed a buffer"
    except Exception as error:
        return f"raised {type(error).__name__}: {error!s:.200}"
    return "was accepted" if is_junk else None


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_hostile_value_works_or_is_refused_with_the_line_and_a_fix(name):
    (owner, function), failures = FUNCTIONS[name], []
    with ox.Device("cpu"), contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        world = World(stack)
        if owner:
            function = getattr(world.receivers[owner](), function.__name__)
        good = list(arguments(world, name))
        with contextlib.suppress(TimedOut):
            call(function, good)
        for (position, (keyword, parameter, _)), (text, (code, is_junk)) in itertools.product(
            enumerate(good), POOL.items()
        ):
            if is_too_long(name, parameter, text):
                continue
            given = [*good[:position], (keyword, parameter, eval(code, globals() | NAMES)), *good[position + 1 :]]
            is_junk &= not f"{name} {parameter}".endswith(TAKES_JUNK)
            if problem := verdict(function, given, world, is_junk):
                failures.append(f"{parameter}={text} {problem}")
    assert not failures, "\n".join(failures)


def is_too_long(name, parameter, text):
    """Valid requests to wait for ever, or for gigabytes."""
    if parameter == "timeout":
        return name.startswith("RingActor.receive") and not POOL[text][1] and text not in ("''", "-1", "np.nan", "1j")
    return text == "2**31" and parameter in ("shape", "bins")


@pytest.mark.parametrize(
    "use",
    [
        lambda sizes: DeviceBuffer.zeroed(sizes, f32).shape,
        lambda sizes: DeviceBuffer.zeroed(0, f32).reshape(sizes).shape,
        lambda sizes: DeviceBuffer.zeroed((2, 3), f32).transpose(sizes).shape,
        lambda sizes: library.transpose(np.ones((2, 3), f32), sizes).shape,
        lambda sizes: ox.LaunchConfig(sizes, 1),
        lambda sizes: library.histogram(np.arange(4, dtype=f32), 2, (1 - size for size in sizes)).to_host().tolist(),
    ],
)
def test_an_iterator_means_what_its_tuple_does(use):
    assert use(iter((1, 0))) == use((1, 0))


def test_arrays_of_40_axes_broadcast_as_any_others():
    x, square = np.arange(4, dtype=f32).reshape((1,) * 38 + (2, 2)), np.arange(4, dtype=f32).reshape(2, 2)
    assert np.array_equal(library.map(lambda a, b: a + b, x, square[0]), (square + square[0]).reshape(x.shape))
    assert np.array_equal(library.matmul(x, square), (square @ square).reshape(x.shape))


def test_an_awaited_operation_names_the_line_that_described_it():
    operation = ox.upload([[1], [2, 3]])
    with pytest.raises(ox.OxideError, match=r"operation = ox.upload"):
        asyncio.run(awaited(operation))


def test_a_number_beyond_every_float_is_an_overflow_error_too():
    with pytest.raises(OverflowError, match="no float holds") as caught:
        library.elu(np.ones(4, f32), 10**400)
    assert isinstance(caught.value, ox.OxideError)
