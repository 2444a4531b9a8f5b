"""Turning the profiler on and off."""

from __future__ import annotations

import threading
from typing import Any, Self

from oxide.compiler.nvrtc import arch_number
from oxide.devices.cpu import CpuBackend, CpuFunction
from oxide.devices.protocol import Dim3
from oxide.errors import shown
from oxide.profiler import report
from oxide.profiler.results import KernelProfile, LaunchShape, Tally, summarize
from oxide.profiler.roofline import GPUS, Gpu, find_gpu
from oxide.ptx.profiling import Counts, total
from oxide.runtime.callers import misuse
from oxide.runtime.compiled import origins
from oxide.runtime.context import DeviceContext, chosen, open_context, open_contexts, reopened
from oxide.runtime.geometry import LaunchConfig
from oxide.runtime.streams import Device

_active: list[Profile] = []
"""Profiles may nest or overlap, and each gets all that is launched while it is active."""
_counting: set[CpuFunction] = set()
_lock = threading.RLock()
_UNNAMED = GPUS["H100"]._replace()
"""An H100 that leaves the device's architecture as it is."""


def profile(gpu: str | Gpu = _UNNAMED, *, run: bool = True) -> Profile:
    """Count what kernels do, line by line: `with ox.profile() as found:`, and then `print(found)`.

    Inside the block the current device is a CPU device, and every launch on any CPU device is counted, from any thread.
    `gpu` is a key of `oxide.profiler.GPUS`, or a `Gpu` with figures of your own. The current device then runs the code
    that this GPU would get. With `run=False`, launches are checked, compiled and recorded, and none runs.
    """
    return Profile(gpu, run=run)


class Profile:
    """What `profile` gives. `str` of it is the annotated source with advice."""

    def __init__(self, gpu: str | Gpu = _UNNAMED, *, run: bool = True) -> None:
        if not isinstance(run, bool):
            raise misuse(f"run= takes True or False, not {shown(run)}", "give one of those")
        self.gpu = find_gpu(gpu)
        self._runs = run
        self._tallies: dict[tuple[str, str], Tally] = {}
        """By PTX and entry."""

    @property
    def kernels(self) -> list[KernelProfile]:
        """In the order of their first launch. Inside the block, this waits for the work so far."""
        if self in _active:
            _wait()
            _collect()
        return [summarize(tally, self.gpu) for tally in list(self._tallies.values())]

    @property
    def total(self) -> Counts:
        """Over all the kernels."""
        return total(kernel.total for kernel in self.kernels)

    def run_cuda(self, source: str, config: LaunchConfig, /, *args: Any, name: str | None = None) -> None:
        """Launch a hand-written CUDA C++ kernel and wait for it. Nothing checks its accesses.

        A pointer takes a NumPy array or a `DeviceBuffer`. `name` chooses among several `__global__` functions.
        """
        from oxide.profiler.handwritten import CudaKernel

        if self not in _active:
            raise misuse("this profile is not active", "call run_cuda inside this profile's `with` block")
        if not isinstance(config, LaunchConfig):
            fix = "give the launch as ox.LaunchConfig(grid, block)"
            raise misuse(f"run_cuda cannot launch with {shown(config)}", fix)
        device = Device("cpu", sanitize=False, arch=self._device.arch) if self._device.sanitize else self._device
        CudaKernel(source, name, device).run(config, args)

    def __enter__(self) -> Self:
        if self in _active:
            raise misuse("this profile is active already", "call ox.profile() for another")
        current = chosen.get()
        self._device = Device._of(reopened(current) if current and current.on_host else open_context("cpu"))
        _wait()
        with _lock:
            _collect()
            _active.append(self)
            _configure()
        self._device.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        try:
            if kind is None:
                _wait()
        finally:
            with _lock:
                _collect()
                _active.remove(self)
                _configure()
            self._device.__exit__(kind, *error)

    def __str__(self) -> str:
        return report.as_text(self.kernels)


def _cpu_contexts() -> list[DeviceContext]:
    return [context for context in open_contexts() if context.on_host]


def _wait() -> None:
    """For all CPU devices. Only the faults of a profile's own are raised."""
    own = {active._device._context for active in list(_active)}
    for context in _cpu_contexts():
        if context in own:
            context.settle(*context.busy_queues())
        elif not context.sanitize:
            for queue in context.busy_queues():
                queue.synchronize()


def _configure() -> None:
    """Make the runtime do what the active profiles ask. Where they name several GPUs, the latest wins."""
    CpuBackend.observer = _observe if _active else None
    DeviceContext.profiling = ("run" if all(active._runs for active in _active) else "plan") if _active else None
    named = {one._device._context: one.gpu for one in _active if one.gpu is not _UNNAMED and one.gpu.arch}
    for context in _cpu_contexts():
        assert isinstance(context.backend, CpuBackend)
        gpu = named.get(context)
        context.arch = arch_number((gpu and gpu.arch) or str(context.key[2]))
        context.backend.retarget(context.arch, int(gpu.multiprocessors) if gpu else 0)
    if not _active:
        _counting.clear()


def _observe(function: CpuFunction, grid: Dim3, block: Dim3, shared_bytes: int) -> None:
    launch = LaunchShape(grid, block, shared_bytes)
    with _lock:
        _counting.add(function)
        for active in _active if function in origins else ():
            key = (function.ptx, function.entry)
            if key not in active._tallies:
                active._tallies[key] = Tally(origins[function], arch_number(function.arch), launch)
            active._tallies[key].add(launch)


def _collect() -> None:
    with _lock:
        for function in _counting:
            if function.profiled and (sample := function.profiled.take()).launches:
                for active in _active:
                    if tally := active._tallies.get((function.ptx, function.entry)):
                        tally.samples.append(sample)
