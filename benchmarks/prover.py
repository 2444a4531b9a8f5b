"""How long the race prover takes over the textbook kernels and their twins, on a cold cache and on a warm one."""

import dataclasses
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.harness import Result
from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover import prove, solver
from oxide.compiler.safety import races
from tests.corpus import textbook
from tests.support.compile import subject

_ROUNDS = 3


def _seconds(kernel: ir.Function, refused: bool) -> float:
    # A copy has no verdicts in memory.
    kernel, start = dataclasses.replace(kernel), time.process_time()
    if (races.check(kernel) is not None) != refused:
        raise AssertionError(f"the wrong verdict on {kernel.name}")
    return time.process_time() - start


def _times(kernels: list[ir.Function], refused: bool) -> tuple[list[float], list[float], int]:
    """Each kernel's best time cold and warm, and the number of proofs and solver calls made when warm."""
    cold, warm, calls = [], [], 0
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, OXIDE_CACHE_DIR=folder):
            cold.append([_seconds(kernel, refused) for kernel in kernels])
            with (
                mock.patch.object(prove, "prove", wraps=prove.prove) as proofs,
                mock.patch.object(solver, "satisfy", wraps=solver.satisfy) as queries,
            ):
                warm.append([_seconds(kernel, refused) for kernel in kernels])
            calls += proofs.call_count + queries.call_count
    return [*map(min, *cold)], [*map(min, *warm)], calls


def run() -> list[Result]:
    kernels = textbook.kernels()
    with tempfile.TemporaryDirectory() as folder:
        twins = {name: subject(twin) for name, twin in textbook.twins(Path(folder)).items()}
    irregular = [name for name, kernel in kernels.items() if kernel.__module__.endswith(textbook.ARITHMETIC.stem)]
    regular = [name for name in kernels if name not in irregular]
    proofs, warm, calls = _times([subject(kernels[name]) for name in regular], refused=False)
    refusals, _, more_calls = _times([twins[name] for name in regular], refused=True)
    hard_proofs, _, _ = _times([subject(kernels[name]) for name in irregular], refused=False)
    hard_refusals, _, _ = _times([twins[name] for name in irregular], refused=True)
    return [
        Result(f"median proof of {len(proofs)} textbook kernels", statistics.median(proofs), "s", limit=0.1),
        Result("slowest proof", max(proofs), "s", limit=2),
        Result("median refusal of their twins", statistics.median(refusals), "s", limit=0.1),
        Result("slowest refusal", max(refusals), "s", limit=2),
        Result("median verdict from a warm cache", statistics.median(warm), "s", statistics.median(proofs), "cold"),
        Result("proofs and solver calls on a warm cache", calls + more_calls, "calls", limit=0),
        Result(f"median proof of {len(irregular)} with hard indices", statistics.median(hard_proofs), "s", limit=0.1),
        Result("slowest proof of those", max(hard_proofs), "s", limit=3),
        Result("slowest refusal of their twins", max(hard_refusals), "s", limit=3),
    ]
