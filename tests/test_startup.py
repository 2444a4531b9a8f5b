"""What `import oxide` and a first, cached compile load. `benchmarks/startup.py` has the times.

A module costs about 0.15 ms, a dataclass up to 0.4 and a class of `typing.NamedTuple` 0.1. If a limit is passed, import
the newcomer where it is used, or take `NamedTuple` from `oxide.tuples`.
"""

import json

import pytest

from tests.standin import environment_without_gpu, run_script

PROGRAM = """
import dataclasses, json, sys, numpy

def loaded(before):
    modules = sorted({*sys.modules} - before)
    ours = [name for name in modules if name.startswith("oxide")]
    classes = {x for name in ours for x in vars(sys.modules[name]).values() if isinstance(x, type)}
    classes = [cls for cls in classes if cls.__module__ in ours]
    slow = [cls.__name__ for cls in classes if dataclasses.is_dataclass(cls) or {"_make", "_fields"} <= {*vars(cls)}]
    return {"modules": modules, "slow classes": slow}

before = {*sys.modules}
import oxide as ox
imported, before = loaded(before), {*sys.modules}

@ox.kernel
def vecadd(a: ox.Slice[ox.f32], b: ox.Slice[ox.f32], c: ox.DisjointSlice[ox.f32]) -> None:
    idx = ox.thread.index_1d()
    if idx in c:
        c[idx] = a[idx] + b[idx]

assert vecadd.compile(arch="sm_90").cubin
print(json.dumps({"import": imported, "compile": loaded(before)}))
"""

UNUSED = {
    "frontend": ["array_printing", "loops", "matching", "messages", "recording", "reinterpreting", "stops"],
    "ir": ["layouts", "tiles"],
    "lower": ["aliases", "collectives", "tiles"],
    "optimize": ["pairs", "strip_mining", "wide_fields", "wide_loops", "wide_sequences"],
    "codegen": ["calls", "cooperation"],
    "safety": ["convergence", "races"],
}


@pytest.fixture(scope="module")
def phases():
    run_script(PROGRAM, env=(variables := environment_without_gpu()))
    return json.loads(run_script(PROGRAM, env=variables).stdout)


@pytest.mark.parametrize(("phase", "modules", "classes"), [("import", 76, 62), ("compile", 88, 6)])
def test_little_is_loaded(phases, phase, modules, classes):
    assert sum(name.startswith("oxide") for name in phases[phase]["modules"]) <= modules
    assert len(phases[phase]["slow classes"]) <= classes


def test_vecadd_loads_nothing_that_it_has_no_use_for(phases):
    unused = {"hashlib", "traceback"} | {f"oxide.compiler.{part}.{name}" for part in UNUSED for name in UNUSED[part]}
    assert not unused & {*phases["import"]["modules"], *phases["compile"]["modules"]}
