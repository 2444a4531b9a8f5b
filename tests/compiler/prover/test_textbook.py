"""The textbook kernels are proved with no launch and compute what NumPy does, and their twins are refused."""

import ast
import collections
import re

import numpy as np
import pytest

import oxide as ox
from oxide.compiler.safety import races
from tests.compiler.prover import arithmetic_generator, fuzzing
from tests.compiler.prover.interpreter import Run, launch_of
from tests.corpus import textbook
from tests.support.compile import subject

KERNELS = textbook.kernels()


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return textbook.twins(tmp_path_factory.mktemp("twins"))


def test_each_kernel_has_one_fault_and_no_unsafe():
    sources = [part for path in textbook.MODULES for part in path.read_text().split("@ox.kernel")[1:]]
    assert len(sources) == len(KERNELS) >= 30
    for source in sources:
        assert len(re.findall("# fault: ", source)) == 1 and "unsafe" not in source, source


@pytest.mark.parametrize("name", KERNELS)
def test_it_is_proved_without_a_launch(name):
    code, case = subject(KERNELS[name]), textbook.case(name)
    assert races.needs_proof(code)
    assert (refusal := races.check(code)) is None, refusal.render()
    assert races.assumes(code, launch_of(code, case.grid, case.block, case.arguments, case.shared_bytes))


@pytest.mark.parametrize("name", KERNELS)
def test_it_computes_what_numpy_does(name):
    case = textbook.case(name)
    if KERNELS[name].__module__.endswith("clusters") and int(ox.Device().arch[3:]) < 90:
        pytest.skip("this GPU has no clusters")
    KERNELS[name][case.grid, case.block, None, case.shared_bytes](*case.arguments)
    result = case.view([argument for argument in case.arguments if isinstance(argument, np.ndarray)][-1])
    if result.dtype.kind in "iu":
        np.testing.assert_array_equal(result, case.expected)
    else:
        np.testing.assert_allclose(result, case.expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", KERNELS)
def test_its_twin_has_a_race_and_is_refused(name, twins):
    code, case = subject(twins[name]), textbook.case(name)
    launch = launch_of(code, case.grid, case.block, case.arguments, case.shared_bytes)
    assert Run(code, launch, case.arguments, enough=1).races
    assert races.check(code).code == "oxide-race"


def strengthened():
    """Each kernel with a size, and what more to require of it: its value in the launch, or something nonlinear."""
    for path in textbook.MODULES:
        for node in ast.parse(path.read_text()).body:
            parameters = node.args.args if isinstance(node, ast.FunctionDef) and node.name in KERNELS else []
            if sizes := [one.arg for one in parameters if ast.unparse(one.annotation) in ("int", "i32", "u32", "u64")]:
                first, last = sizes[0], sizes[-1]
                for extra in (f"{first} == 1024", f"{last} == 1000", f"{first} * {last} * {last} % ({first} + 3) != 1"):
                    yield pytest.param(path, node.name, {first, last}, extra, id=f"{node.name}: {extra}")


@pytest.mark.parametrize(("path", "name", "sizes", "extra"), list(strengthened()))
def test_a_stronger_requirement_keeps_its_proof(path, name, sizes, extra, tmp_path):
    module = ast.parse(path.read_text())
    (kernel,) = (node for node in module.body if getattr(node, "name", "") == name)
    options = {option.arg: option.value for option in getattr(kernel.decorator_list[0], "keywords", ())}
    if old := options.pop("requires", None):
        sizes, extra = sizes | {one.arg for one in old.args.args}, f"{ast.unparse(old.body)} and {extra}"
    given = [f"{key}={ast.unparse(value)}" for key, value in options.items()]
    given.append(f"requires=lambda {', '.join(sorted(sizes))}: {extra}")
    kernel.decorator_list = [ast.parse(f"ox.kernel({', '.join(given)})", mode="eval").body]
    module.body = [node for node in module.body if node is kernel or getattr(node, "name", "") not in KERNELS]
    (tmp_path / "stronger.py").write_text(ast.unparse(module))
    assert races.check(subject(getattr(textbook.load(tmp_path / "stronger.py"), name))) is None


def test_generated_index_arithmetic(tmp_path):
    found = (fuzzing.examine_generated(seed, tmp_path, False, arithmetic_generator.generate) for seed in range(12))
    counts = sum(found, collections.Counter())
    assert counts["proved"] and counts["racing pairs refused"] and counts["counterexamples replayed"]
