"""What the compiler is asked to compile, and the protocol by which kernels, stencils and ring handlers differ."""

from __future__ import annotations

from oxide.compiler.frontend import calls, signatures
from oxide.compiler.frontend.builder import Traits
from oxide.compiler.frontend.definitions import Definition
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.ir import nodes as ir
from oxide.compiler.launch import KernelOptions, Parameter
from oxide.errors import Diagnostic, Span
from oxide.tuples import NamedTuple


class Entry(Traits):
    """How a function becomes a kernel. As it stands, this is `@ox.kernel`; the others are in `entries/`.

    The methods are called in this order. Each translation has its own copy, which may keep what it learns.
    """

    hidden = 0
    """How many of the function's first parameters no launch passes."""
    is_helper = False
    """Whether it is a device function by itself, whose callers decide whether it races."""
    masks: tuple[ir.Intrinsic, ...] = ()
    """The tests by which `arrange` keeps idle threads from memory."""

    def parameters(self, definition: Definition) -> tuple[Parameter, ...]:
        """What a launch passes, as the annotations describe it. Raises `CompileError`."""
        return signatures.kernel_parameters(definition)

    def begin(self, frame: Frame) -> None:
        """Before the launch's parameters are bound."""

    def run(self, frame: Frame) -> ir.Body:
        """Translate the body, and give what else every launch must meet."""
        calls.run(frame)
        return ()

    def finish(self, kernel: ir.Function) -> ir.Function:
        """The translation as the rules should see it."""
        return kernel

    def errors(self, kernel: ir.Function) -> list[Diagnostic]:
        """Rules of its own."""
        return []

    def arrange(self, kernel: ir.Function) -> tuple[ir.Function, ir.Function]:
        """What runs, and what the race proof is about."""
        return kernel, kernel

    def resource_errors(self, lowered: ir.Function) -> list[Diagnostic]:
        """Limits of its own, on what runs."""
        return []

    def enclose(self, kernel: ir.Function) -> tuple[ir.Function, tuple[ir.Site, ...]]:
        """The last step before the code generator. Also gives the checks that it records by itself."""
        return kernel, ()


class Declaration(NamedTuple):
    """A function with what its decorator says, from live objects or from source text."""

    definition: Definition
    options: KernelOptions = KernelOptions()
    requires: Definition | None = None
    """`options.requires`, as the front end reads it."""
    entry: Entry = Entry()
    unevaluated: frozenset[Span] = frozenset()
    """The parts of `assert` messages that are shown as they are written."""
