"""What every benchmark shares: the shape of a result, and fair timing."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple


class Result(NamedTuple):
    name: str
    value: float
    unit: str
    baseline: float | None = None
    baseline_name: str = ""
    limit: float | None = None
    """The largest `value` that meets the target, worked out from the baseline of the same run."""

    @property
    def met(self) -> bool:
        return self.limit is None or self.value <= self.limit


class Incomplete(Exception):
    """Some of a benchmark's cases failed. It carries the results of the others, unless they have been yielded."""

    def __init__(self, results: list[Result], failures: list[str]) -> None:
        super().__init__("\n".join(failures))
        self.results, self.failures = results, failures


def deadline() -> float:
    """When a benchmark that starts now must end, by `time.monotonic`. `OXIDE_BENCHMARK_SECONDS` sets a limit."""
    return time.monotonic() + float(os.environ.get("OXIDE_BENCHMARK_SECONDS", math.inf))


def milliseconds_each(work: Callable[[], object], wait: Callable[[], object], repeats: int) -> float:
    """By the host's clock, so a short call is timed with its cost on the host."""
    work()
    wait()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - started) * 1e3 / repeats


def is_stand_in(device: str) -> bool:
    """Whether the tests' stand-in for the driver is behind a device's name."""
    from oxide import Device

    return "not a GPU" in Device(device)._context.backend.description


def unless_rehearsed(device: str, results: Iterable[Result]) -> Iterator[Result]:
    """The results, if the device is real. On the stand-in the work is done, and its figures are dropped."""
    rehearsed = is_stand_in(device)
    for result in results:
        if rehearsed:
            print(f"  rehearsed on the stand-in, so no figure: {result.name.strip()}", flush=True)
        else:
            yield result


def replace_text(path: Path, text: str) -> None:
    """Whenever the process is killed, the file has its old text or its new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.new")
    unfinished.write_text(text, errors="replace")
    unfinished.replace(path)


def best_times(*actions: Callable[[], object], rounds: int = 7) -> list[float]:
    """Each action's best time in seconds. They take turns, so that a busy moment hurts them alike."""
    best = [float("inf")] * len(actions)
    for _ in range(rounds):
        for position, action in enumerate(actions):
            start = time.perf_counter()
            action()
            best[position] = min(best[position], time.perf_counter() - start)
    return best
