"""Sets the replay against the IR interpreter."""

import collections

import numpy as np

import oxide as ox
from oxide.compiler.ir import nodes as ir
from oxide.compiler.launch import LaunchFacts, Layout
from oxide.compiler.prover import replay
from oxide.compiler.prover.attempts import decide
from oxide.compiler.prover.dependence import Influences
from oxide.compiler.prover.relevance import Relevance
from oxide.compiler.prover.verdicts import Conflict, RaceSide, Scenario, measure
from oxide.compiler.safety import races
from oxide.compiler.types import Scalar
from tests.compiler.prover import generator
from tests.compiler.prover.interpreter import Race, Run, Visit, admitted, launch_of
from tests.corpus import textbook
from tests.support.compile import subject


def facts_of(code, exhibit):
    """The launch of an exhibit, as the runtime would describe it."""
    inputs = exhibit.launch.inputs

    def numbers(values):
        return tuple(value.value if isinstance(value, ir.Const) else inputs[value] for value in values)

    given = [array for array in code.arrays if array.parameter is not None]
    layouts = {array.parameter: Layout(numbers(array.shape), numbers(array.strides), 16) for array in given}
    shared = [inputs[x] * source.position for x, source in code.inputs if source.kind == "dynamic_length"]
    scalars = {source: inputs[x] for x, source in code.inputs}
    return LaunchFacts(exhibit.launch.grid, exhibit.launch.block, max(shared, default=0), layouts, scalars)


def interpreted(code, exhibit, fuel=300_000):
    """The interpreter's run on an exhibit's launch and contents."""

    class Filled(Run):
        @np.errstate(all="ignore")
        def initial(self, place, indices):
            if place.array.space != "global":
                return super().initial(place, indices)
            kind = place.kind or place.array.element
            while not isinstance(kind, Scalar):
                kind = next(field.type for field in kind.fields if field.offset == place.offset)
            return exhibit.filling(place, [np.array([index]) for index in indices], kind.part).low[0].item()

    return Filled(code, facts_of(code, exhibit), (), fuel)


def check_exhibit(code, exhibit):
    """How far the interpreter bears an exhibit out. It runs the threads in an order of its own."""
    race = exhibit.race
    if np.prod(exhibit.launch.block + exhibit.launch.grid, dtype=float) > 4096:
        return "too large to interpret"
    run = interpreted(code, exhibit)
    if Race(frozenset(Visit(*side) for side in (race.first, race.second)), race.element) in run.races:
        return "real"
    deciding = Influences(code.body).deciding([run.nodes[side.statement] for side in (race.first, race.second)])
    if run.races and any(isinstance(node, ir.Store | ir.Atomic) for node in deciding.statements):
        return "real, with other threads in another order"
    if any(isinstance(node, ir.Atomic) for node in deciding.statements):
        return "rests on the order of atomics"
    assert not run.finished, f"this race is not real: {race}, {exhibit.launch}"
    return "too long to interpret"


def examine_generated(seed, folder, generate=generator.generate):
    """Replay a generated kernel, in general and in each of its launches, whatever the prover makes of it."""
    sample = generate(seed)
    (path := folder / f"seed{seed}.py").write_text(sample.source)
    try:
        code = subject(textbook.load(path).kernel)
    except ox.CompileError:
        return collections.Counter()
    if not races.needs_proof(code):
        return collections.Counter()
    relevance, counts = Relevance(code), collections.Counter()
    cases = [("kernels", races.general_scenario(code), False)]
    for grid, block, arguments in sample.launches:
        if admitted(code, launch := launch_of(code, grid, block, arguments)):
            values = tuple((source, measure(launch, source)) for _, source in relevance.inputs)
            racy = bool(Run(code, launch, arguments, fuel=100_000, enough=1).races)
            cases.append(("launches", Scenario(launch.block, launch.grid, values=values), racy))
    for what, scenario, racy in cases:
        refusal = decide(code, scenario)[0].refusal
        try:
            exhibit = replay.exhibit(code, scenario, refusal or Conflict(RaceSide(0), RaceSide(0), "budget"))
            assert refusal or not exhibit, f"a race in what was proved: {exhibit}"
            counts[f"exhibits: {check_exhibit(code, exhibit)}" if exhibit else "no exhibit"] += 1
        except Exception as error:
            error.add_note(f"seed {seed}, {scenario}:\n{sample.source}")
            raise
        what = f"racy {what}" if racy else what
        counts[what] += 1
        counts[f"{what} unproved before"] += bool(refusal and refusal.doubt)
        counts[f"{what} unproved after"] += bool(refusal and replay.confirmed(code, scenario, refusal).doubt)
    return counts
