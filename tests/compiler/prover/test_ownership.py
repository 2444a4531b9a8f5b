"""Kernels whose addresses depend on data are proved with no launch and agree with NumPy, and their twins race."""

import numpy as np
import pytest

import oxide as ox
from oxide.compiler.safety import races
from tests.compiler.prover.interpreter import Run, launch_of
from tests.corpus import irregular, textbook
from tests.support.compile import subject

KERNELS = textbook.kernels(irregular.MODULES)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return textbook.twins(tmp_path_factory.mktemp("twins"), irregular.MODULES)


@pytest.mark.parametrize("name", KERNELS)
def test_it_is_proved_without_a_launch(name):
    code = subject(KERNELS[name])
    assert (refusal := races.check(code)) is None, refusal.render()
    assert races.reliance(code).silence


@pytest.mark.parametrize("name", KERNELS)
def test_it_computes_what_numpy_does(name):
    case = irregular.case(name)
    with ox.Device("cpu", sanitize=True):
        KERNELS[name][case.grid, case.block](*case.arguments)
    np.testing.assert_array_equal(case.view(case.arguments[-1]), case.expected)


@pytest.mark.parametrize("name", KERNELS)
def test_its_twin_has_a_race_and_is_refused(name, twins):
    code, case = subject(twins[name]), irregular.case(name)
    launch = launch_of(code, case.grid, case.block, case.arguments)
    assert Run(code, launch, case.arguments, enough=1, until_a_fault=True, interleave=True).races
    assert races.check(code).code == "oxide-race"
