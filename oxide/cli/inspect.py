"""`oxide inspect FILE:KERNEL`: what a kernel compiles to, and what it costs. It needs no GPU and launches nothing."""

import argparse
import functools
import os
import re
from collections.abc import Iterator

from oxide import config
from oxide.cli import inspect_target, inspect_tools
from oxide.cli.inspect_target import ChosenVariant, LaunchOptions
from oxide.compiler.analysis.ssa import UseDef, own_operands
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.printer import show
from oxide.compiler.nvrtc import arch_number
from oxide.compiler.types import Scalar
from oxide.devices import cuda
from oxide.errors import ArgumentError, Span
from oxide.runtime import compiled as machine_code
from oxide.runtime.compiled import CompiledKernel

_LISTINGS = {"ir": "oxide's typed IR", "cuda": "the CUDA C++", "ptx": "the PTX", "sass": "the machine code"}
_CHECKS = {"index": "bounds", "zero_division": "zero divisor", "assertion": "assert", "value": "value"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="FILE:KERNEL", help="the file is imported, so its __main__ block does not run"
    )
    parser.add_argument(
        "values",
        nargs="*",
        metavar="NAME=VALUE",
        help="a type (T=f32), a constant or function (TILE=16), None for an absent argument, "
        "or a launch's shapes and scalars (a=64x48 n=100)",
    )
    for name, what in _LISTINGS.items():
        parser.add_argument(f"--{name}", action="store_true", help=f"print {what}")
    parser.add_argument("--arch", help="such as sm_80 (default: the current GPU's, or the CPU device's)")
    parser.add_argument(
        "--grid",
        type=inspect_target.shape,
        metavar="X,Y,Z",
        help="default: as declared, or for the first output",
    )
    parser.add_argument("--block", type=inspect_target.shape, metavar="X,Y,Z", help="default: as `forall` chooses")
    parser.add_argument("--shared-bytes", type=int, default=0, metavar="N", help="the launch's dynamic shared memory")


def run(arguments: argparse.Namespace) -> int:
    kernel, module = inspect_target.find(arguments.target)
    geometry = LaunchOptions(arguments.grid, arguments.block, arguments.shared_bytes)
    arch = machine_code.target(arguments.arch or (None if cuda.device_count() else config.cpu_arch() or "sm_90"))
    target = inspect_target.choose(kernel, module, arguments.values, geometry, arch_number(arch))
    compiled = CompiledKernel(
        target.program.kernel.name, target.variant, arch, target.launch.block if target.launch else None
    )
    chosen = [name for name in _LISTINGS if getattr(arguments, name)]
    if not compiled.cubin and (arguments.sass or not chosen):
        raise ArgumentError(f"{compiled.arch} has no machine code; choose an architecture such as sm_90")
    if not chosen:
        print("\n".join(_summary(target, compiled)))
    for name in chosen:
        if len(chosen) > 1:
            print(f"// ---- {_LISTINGS[name]} ----")
        listings = {"ir": show(target.program.kernel), "cuda": compiled.cuda_source, "ptx": compiled.ptx}
        print((listings.get(name) or inspect_tools.sass(compiled.cubin)).rstrip())
    return 0


def _summary(target: ChosenVariant, compiled: CompiledKernel) -> Iterator[str]:
    kernel, launch = target.program.kernel, target.launch
    names = {array.parameter: array.name for array in kernel.arrays}
    if launch:
        shapes = "".join(f", {names.get(n, n)}={'x'.join(map(str, a.shape))}" for n, a in launch.layouts.items())
        yield f"{kernel.name} for {compiled.arch}: grid {launch.grid}, block {launch.block}{shapes}"
    else:
        yield f"{kernel.name} for {compiled.arch}: any launch"
    used = compiled._resources
    dynamic = ", and the launch's shared_bytes" * any(array.dynamic for array in kernel.arrays)
    spills = f"{used.spill_stores} bytes stored, {used.spill_loads} loaded" if used.spill_stores else "none"
    yield f"  registers      {used.registers} per thread"
    yield f"  shared memory  {compiled.shared_bytes} bytes per block{dynamic}"
    if kernel.cluster:
        yield f"  cluster        {kernel.cluster} blocks"
    if kernel.block and (added := (target.variant.block or kernel.block)[0] - kernel.block[0]):
        yield f"  producer       {added} more threads in each block"
    yield f"  local memory   {used.stack} bytes per thread"
    yield f"  spills         {spills}"
    yield from (f"  warning        {remark}" for remark in compiled._remarks)

    instructions = len(re.findall(r"^\s*(?:@\S+\s+)?[a-z][\w.:]*\.f64\b", compiled.ptx, re.MULTILINE))
    yield f"  f64            {instructions} PTX instructions" if instructions else "  f64            none"
    if instructions:
        wide = (node.span for node in ir.walk(kernel.body) if any(v.type is Scalar.F64 for v in ir.results(node)))
        yield from dict.fromkeys(f"    {_where(span)}: {_in_users_code(span).text.strip()}" for span in wide)

    reason = functools.partial(_reason, kernel, UseDef(kernel.body, with_stops=True), launch is not None)
    checks = dict.fromkeys(f"    {_describe(site)}\n      {reason(site)}" for site in target.variant.sites)
    yield f"  checks         {len(checks) or 'none'}"
    yield from checks
    if checks and not launch and (arrays := [array for array in kernel.arrays if array.parameter is not None]):
        example = f"{arrays[0].name}={'x'.join(['1024'] * len(arrays[0].shape))}"
        yield f"A launch often proves more. To see its code, give shapes, as in {example}"


def _in_users_code(span: Span) -> Span:
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    return next((place for place in span.chain() if not place.filename.startswith(package)), span)


def _where(span: Span) -> str:
    span = _in_users_code(span)
    relative = os.path.relpath(span.filename)
    return f"{span.filename if relative.startswith('..') else relative}:{span.line}"


def _describe(site: ir.Site) -> str:
    axis = re.search(r"axis \d", site.message)
    what = _CHECKS[site.kind] + (f", {axis[0]}" if axis else "")
    return f"{_where(site.span)}: {_in_users_code(site.span).snippet()} ({what})"


def _reason(kernel: ir.Function, code: UseDef, for_launch: bool, site: ir.Site) -> str:
    """Why a check is still there, from what flows into its condition."""
    conditions = [node.condition for node in code.statements if isinstance(node, ir.Check) and node.site == site]
    found = code.slice(conditions, lambda node: () if isinstance(node, ir.Load | ir.Atomic) else own_operands(node))
    if arrays := sorted({f"`{n.place.array.name}`" for n in found.statements if isinstance(n, ir.Load | ir.Atomic)}):
        return f"it depends on data loaded from {', '.join(arrays)}"
    if for_launch:
        return "this launch's shapes, scalars and geometry do not prove it, so it may fail"
    named = sorted({re.sub(r"\.shape(\d)", r".shape[\1]", v.hint) for v, _ in kernel.inputs if v in found.variables})
    return f"it depends on {', '.join(named) or 'the grid and the block'}, which only a launch gives"
