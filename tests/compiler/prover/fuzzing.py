"""Sets the prover against two oracles: the IR interpreter and the sanitizing CPU device."""

import ast
import collections
import copy
import itertools
import math
import random
import warnings
from unittest import mock

import numpy as np

import oxide as ox
from oxide.compiler.ir import nodes as ir
from oxide.compiler.lower.limits import check_limits
from oxide.compiler.prover import attempts
from oxide.compiler.prover.prove import Prover
from oxide.compiler.prover.relevance import Relevance, Trust
from oxide.compiler.prover.verdicts import Scenario, Verdict, measure
from oxide.compiler.safety import races
from tests.compiler.prover import generator, ownership_generator
from tests.compiler.prover.interpreter import Race, Run, Visit, admitted, launch_of
from tests.corpus import irregular, textbook
from tests.support.compile import source_of, subject

UNWRITTEN = "read of unwritten memory"
_CLAIMS = ("Distinct", "Offsets")


def sanitizer_finds_a_race(kernel, grid, block, arguments, shared_bytes=0, accepted=False):
    """Run a launch with the prover out of the way. `None` if it ends in another error than a fault.

    If the launch was `accepted`, one that the rules exclude, such as a visit to a block that has gone, is raised.
    """
    arguments = [a.copy() if isinstance(a, np.ndarray) else a for a in arguments]
    # A launch that is accepted must get the code that its own proof counts on.
    proof = warnings.catch_warnings(action="ignore", category=ox.ProofWarning)
    try:
        with proof if accepted else mock.patch.object(races, "check", lambda *_: None), ox.Device("cpu", sanitize=True):
            kernel[grid, block, None, shared_bytes](*arguments)
    except ox.SanitizerError as error:
        headline = str(error).splitlines()[0]
        if accepted and "race" not in headline and UNWRITTEN not in headline:
            raise
        return True if "race" in headline else None
    except ox.LaunchError:
        return None
    except ox.KernelFault:
        pass
    return False


def covered_races(code, launch, arguments, reliance, fuel=100_000):
    """The races that the interpreter finds where a proof says that there are none.

    It silences no thread, so for a proof that counts on that it stops at the first fault.
    """
    checked = check_limits(code, code, reliance)
    return Run(checked, launch, arguments, fuel, enough=1, until_a_fault=reliance.silence, interleave=True).races


def _race_of(refusal):
    return Race(frozenset(Visit(*party) for party in (refusal.first, refusal.second)), refusal.element)


def _launch_of(refusal, scenario, arguments, cluster):
    """The grid, block and arguments of a counterexample that was found without a launch."""
    sizes, parties = dict(refusal.launch), (refusal.first, refusal.second)
    grid = [sizes.get(("grid", -1, axis), 1 + max(party.block[axis] for party in parties)) for axis in range(3)]
    grid = [blocks + -blocks % extent for blocks, extent in zip(grid, cluster or (1, 1, 1), strict=True)]
    block = [sizes.get(("block", -1, axis), scenario.block[axis] or 1) for axis in range(3)]
    if math.prod(grid + block) > 512 or any(abs(size) > 1000 for size in sizes.values()):
        return None
    given = []
    for position, argument in enumerate(arguments):
        if isinstance(argument, np.ndarray):
            shape = [sizes.get(("shape", position, axis), extent) for axis, extent in enumerate(argument.shape)]
            given.append(np.zeros(shape, argument.dtype))
        else:
            given.append(sizes.get(("scalar", position, 0), argument))
    return grid, block, given


def examine_generated(seed, folder, sanitize=False, generate=generator.generate):
    """Check the prover's every claim about one generated kernel, and count what came of it."""
    sample = generate(seed)
    path = folder / f"seed{seed}.py"
    path.write_text(sample.source)
    kernel = textbook.load(path).kernel
    try:
        code = subject(kernel)
    except ox.CompileError:
        return collections.Counter(["not a legal kernel"])
    try:
        # The sanitizer rightly reports the races that `unsafe` waives.
        return _examine(kernel, code, sample.launches, sanitize and generator.WAIVER not in sample.source)
    except Exception as error:
        # With no declared block, a divergent barrier is refused only at the launch.
        if isinstance(error, ox.CompileError) and error.code == "oxide-barrier":
            return collections.Counter(["not a legal kernel"])
        error.add_note(f"seed {seed}:\n{sample.source}")
        raise


def examine_owners(seed, folder, sanitize=True):
    """The same for a kernel of `ownership_generator`, whose launches may fault."""
    sample = ownership_generator.generate(seed)
    (path := folder / f"owners{seed}.py").write_text(sample.source)
    try:
        kernel = textbook.load(path).kernel
        return _examine_owners(kernel, subject(kernel), sample.launches, sanitize, seed % 4 == 0)
    except Exception as error:
        if isinstance(error, ox.CompileError) and error.code in ("oxide-barrier", "oxide-type"):
            return collections.Counter(["not a legal kernel"])
        error.add_note(f"seed {seed}:\n{sample.source}")
        raise


def _examine_owners(kernel, code, launches, sanitize, by_launch):
    """With `by_launch`, a kernel that has no proof for every launch may still get one for its own."""
    counts, launch = collections.Counter(["kernels"]), launch_of(code, *launches[0])
    alone = None
    # The words of a refusal take longer to find than the refusal.
    with mock.patch.object(races, "_prove", lambda *given: attempts.decide(*given)[0]):
        refusal = races.check(code)
        if refusal and by_launch and not (refusal := races.check(code, launch)):
            alone, launches = launch, launches[:-1]
    if refusal:
        runs = (
            Run(code, launch, arguments, 60_000, 1, until_a_fault=True, interleave=True)
            for *_, arguments in launches[:3]
        )
        return counts + collections.Counter(["refused, racy" if any(run.races for run in runs) else "refused, no race"])
    reliance = races.reliance(code, alone)
    counts.update(["accepted", *(f"accepted with {name}" for name, used in reliance._asdict().items() if used)])
    for number, (grid, block, arguments) in enumerate(launches):
        if not alone and not races.assumes(code, launch_of(code, grid, block, arguments)):
            continue
        if number < 3:
            assert not (found := covered_races(code, launch, arguments, reliance)), f"launch {number} has {found}"
        if sanitize:
            found = sanitizer_finds_a_race(kernel, grid, block, arguments, accepted=True)
            assert found is False, f"the sanitizer {'finds a race in' if found else 'stops'} launch {number}"
            counts["launches sanitized"] += 1
    return counts


def _examine(kernel, code, launches, sanitize):
    counts = collections.Counter(["kernels"])
    if not races.needs_proof(code):
        return counts
    relevance, general = Relevance(code), races.general_scenario(code)
    anywhere = Prover(relevance, general)
    refusal = anywhere.refusal()
    # With no sources, the first attempt is the only one.
    verdict = attempts.decide(code, general)[0] if relevance.sources() else Verdict(refusal)
    counts["proved" if not verdict.refusal else "unproved" if verdict.refusal.doubt else "refused with a race"] += 1
    if (
        refusal
        and not refusal.doubt
        and not refusal.causes
        and (example := _launch_of(refusal, general, launches[0][2], code.cluster))
    ):
        launch = launch_of(code, *example)
        if admitted(code, launch) and (run := Run(code, launch, example[2])).finished:
            assert _race_of(refusal) in run.races, f"this race is not real: {refusal}"
            counts["counterexamples replayed"] += 1

    # A race that is not the first of a run may rest on a racy load, and the prover makes no claim about it.
    loads = [node for node in relevance.statements if isinstance(node, ir.Load | ir.Atomic)]
    separable = not any(node.result in relevance.variables and node.place.array.access != "read" for node in loads)
    tried, inputs = set(), Relevance(code, Trust(code, True)).inputs
    for position, (grid, block, arguments) in enumerate(launches):
        launch = launch_of(code, grid, block, arguments)
        if not admitted(code, launch):
            continue
        run = Run(code, launch, arguments, fuel=100_000)
        values = tuple((source, measure(launch, source)) for _, source in inputs)
        here = Prover(relevance, scenario := Scenario(launch.block, launch.grid, values=values))
        exact = here.refusal()
        covered = general.fits(launch)
        counts["launches"] += 1
        where = f"{grid=} {block=} {arguments[-2:]}"
        # What the first attempt refuses, a later one may accept.
        own = attempts.decide(code, scenario)[0] if exact and relevance.sources() else None
        later = [one for one in (own, verdict if covered and refusal else None) if one and not one.refusal]
        for one in later:
            assert not (found := covered_races(code, launch, arguments, one.reliance)), f"missed with {where}: {found}"
            counts["launches accepted by a later attempt"] += 1
        accepted = not exact or bool(later)
        if run.races:
            assert exact and (refusal or not covered), f"missed with {where}: {next(iter(run.races))}"
        elif not accepted and exact.doubt and run.finished:
            counts["clean launches left unproved"] += 1
        if exact and not exact.doubt and not exact.causes and run.finished:
            assert _race_of(exact) in run.races, f"this race is not real with {where}: {exact}"
            counts["counterexamples replayed"] += 1
        pairs = sorted({tuple(sorted(visit.statement for visit in race.visits)) for race in run.races} - tried)
        for pair in random.Random(position).sample(pairs, min(len(pairs), 4)) if separable else ():
            tried.add(pair)
            first, second = (run.nodes[statement] for statement in pair)
            assert here.decide(first, second), f"missed the pair {pair} with {where}"
            assert not covered or anywhere.decide(first, second), f"missed the pair {pair} in general, as with {where}"
            counts["racing pairs refused"] += 1
        if sanitize and (not position or accepted) and run.finished:
            accepted = accepted and not races.check(code, launch)
            found = sanitizer_finds_a_race(kernel, grid, block, arguments, accepted=accepted)
            assert not (found and (accepted or not exact)), f"the sanitizer finds a race with {where}"
            counts["launches sanitized"] += found is not None
            counts["accepted, and clean under the sanitizer"] += found is False and accepted
    return counts


def _changes(node):
    """What a slip of the hand could make of one piece of a kernel."""

    def shifted(value, by):
        return ast.BinOp(value, ast.Add(), ast.Constant(by))

    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(group), "sync"))):
            yield ast.Pass()
            if narrower := {"grid": "block", "cluster": "block", "block": "warp"}.get(group):
                yield ast.parse(f"ox.{narrower}.sync()").body[0]
        case ast.Call(ast.Attribute(ast.Name("cluster"), "shared"), [array, rank]):
            yield array
            yield from (ast.Call(node.func, [array, other], []) for other in (ast.Constant(0), shifted(rank, 1)))
        case ast.Constant("cluster"):
            yield ast.Constant("block")
        case ast.Expr(ast.Call(ast.Attribute(_, "wait"))):
            yield ast.Pass()
        case ast.For(body=body) if any(getattr(inner, "attr", "") == "arrive" for inner in ast.walk(node)):
            for k in range(len(body) - 1):
                yield ast.For(node.target, node.iter, [*body[:k], body[k + 1], body[k], *body[k + 2 :]], [], lineno=0)
        case ast.Subscript(ast.Name() | ast.Call(), index):
            axes = index.elts if isinstance(index, ast.Tuple) else [index]
            for axis, by in itertools.product(range(len(axes)), () if isinstance(index, ast.Slice) else (1, -1)):
                changed = [shifted(item, by) if number == axis else item for number, item in enumerate(axes)]
                yield ast.Subscript(node.value, ast.Tuple(changed) if len(axes) > 1 else changed[0], node.ctx)
        case ast.If(test, body, otherwise):
            for weaker in [ast.Constant(True), *(test.values if isinstance(test, ast.BoolOp) else ())]:
                yield ast.If(weaker, body, otherwise)
        case ast.Compare(left, [ast.Lt() | ast.Gt() | ast.Eq() as op], right):
            yield ast.Compare(left, [ast.GtE() if isinstance(op, ast.Gt) else ast.LtE()], right)
        case ast.Call(ast.Name("range"), [start, stop, step]):
            yield ast.Call(node.func, [start, stop, shifted(step, -1)], [])


def _changes_of_owner(node):
    """The same for a kernel whose addresses come from data."""
    match node:
        case ast.Subscript(ast.Name(claim), element) if claim in _CLAIMS:
            yield ast.Subscript(ast.Name("Slice"), element)
            return
        case ast.Call(ast.Name("max" | "min"), [value, _]):
            yield value
        case ast.Attribute(group, "exclusive_scan" | "inclusive_scan" as name):
            yield ast.Attribute(group, "inclusive_scan" if name == "exclusive_scan" else "exclusive_scan")
            yield ast.Attribute(ast.parse("ox.warp.tile(2)").body[0].value, name)
        case ast.Call(ast.Attribute(_, "shuffle" | "shuffle_xor"), [value, lane]):
            yield ast.Call(node.func, [value, ast.BinOp(lane, ast.BitXor(), ast.Constant(1))], [])
        case ast.Call(ast.Attribute(ast.Name("atomic"), "add"), [array, index, amount]):
            for less in (ast.BinOp(amount, ast.FloorDiv(), ast.Constant(2)), ast.UnaryOp(ast.USub(), amount)):
                yield ast.Call(node.func, [array, index, less], [])
    yield from _changes(node)
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and not isinstance(node.slice, ast.Tuple):
        yield ast.Subscript(node.value, ast.Call(ast.parse("ox.u8").body[0].value, [node.slice], []), node.ctx)


def mutants(modules=textbook.MODULES):
    """Each kernel's name, with the text of a module in which it has one slip."""
    for path in modules:
        module = ast.parse(path.read_text())
        kernels = [node for node in module.body if isinstance(node, ast.FunctionDef)]
        kernels = [node for node in kernels if ast.unparse(node.decorator_list[0]).startswith("ox.kernel")]
        header = "\n".join(ast.unparse(node) for node in module.body if node not in kernels)
        for kernel in kernels:
            owns = path in irregular.MODULES
            claims = [one.annotation for one in kernel.args.args if ast.unparse(one.annotation).startswith(_CLAIMS)]
            for node in itertools.chain(claims, *map(ast.walk, kernel.body)):
                for change in (_changes_of_owner if owns else _changes)(node):
                    yield kernel.name, f"{header}\n{ast.unparse(copy.deepcopy(kernel, {id(node): change}))}\n"


def _without_dropped_facts(name, mutant, arguments):
    """The arguments, with repeats and falls in each array that the mutant takes as a plain `Slice`."""
    before, after = (source_of(one).parameters() for one in (textbook.kernels(irregular.MODULES)[name], mutant))
    return tuple(
        np.resize(given[[0, len(given) // 2]], len(given)) if old.claim != new.claim else given
        for given, old, new in zip(arguments, before, after, strict=True)
    )


def examine_mutant(name, source, path, sanitize=False):
    """Check that the prover refuses a mutant's launch if an oracle finds a race in it, and count what came of it."""
    path.write_text(source)
    owns = name in textbook.kernels(irregular.MODULES)
    kernel, case = getattr(textbook.load(path), name), (irregular if owns else textbook).case(name)
    try:
        code = subject(kernel)
    except ox.CompileError:
        return collections.Counter(["not a legal kernel"])
    if owns:
        case = case._replace(arguments=_without_dropped_facts(name, kernel, case.arguments))
    launch = launch_of(code, case.grid, case.block, case.arguments, case.shared_bytes)
    # The sanitizer alone can say whether such a kernel races after a fault.
    run = Run(code, launch, case.arguments, 600_000, enough=1, until_a_fault=owns, interleave=owns)
    found = bool(run.races)
    counts = collections.Counter(["mutants"])
    refusal = races.check(code, launch)
    # A launch that never ends would hang the device too.
    if sanitize and (run.finished or Run(code, launch, case.arguments, 600_000, watch=False).finished):
        flagged = sanitizer_finds_a_race(kernel, case.grid, case.block, case.arguments, case.shared_bytes, not refusal)
        counts["flagged by the sanitizer"] += bool(flagged)
        found |= bool(flagged)
    general = races.check(code) if races.assumes(code, launch) else refusal
    assert not found or (refusal and general), f"a missed race:\n{source}"
    if not found and not run.finished:
        counts["faulting" if owns and run.fuel >= 0 else "endless"] += 1
    elif found or not refusal:
        counts["racy and refused" if found else "clean and accepted"] += 1
    else:
        with_other_data = refusal.code == "oxide-race" and "may both" in refusal.message
        counts["refused for a race with other data" if with_other_data else "false alarms"] += 1
    return counts
