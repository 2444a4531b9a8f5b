"""Kernels whose addresses depend on data are proved with no launch, and their twins are refused."""

import importlib
import re
from pathlib import Path

import pytest

from oxide.compiler.safety import races
from tests.corpus import textbook
from tests.support.compile import subject

MODULES = [importlib.import_module(f"tests.corpus.irregular_{name}") for name in ("places", "queues")]
KERNELS = {name: module for module in MODULES for name in re.findall(r"\ndef (\w+)", Path(module.__file__).read_text())}


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("twins"), {}
    for module in MODULES:
        path = folder / Path(module.__file__).name
        path.write_text(textbook.with_faults(Path(module.__file__).read_text()))
        found[module] = textbook.load(path)
    return found


@pytest.mark.parametrize("name", KERNELS)
def test_it_is_proved_without_a_launch(name):
    code = subject(getattr(KERNELS[name], name))
    assert (refusal := races.check(code)) is None, refusal.render()
    assert races.reliance(code).silence


@pytest.mark.parametrize("name", KERNELS)
def test_its_twin_is_refused(name, twins):
    assert races.check(subject(getattr(twins[KERNELS[name]], name))).code == "oxide-race"
