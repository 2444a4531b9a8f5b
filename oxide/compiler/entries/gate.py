"""The gate of a launch whose `Distinct` or `Offsets` is still to be checked when the kernel is enqueued.

**Why the proof holds.** The checks come earlier in the stream, and leave a word that is not zero if a fact is false.
Nothing writes that word while the kernel runs, so either every thread returns before its first statement, or all go on
with the facts true. The gate is put round code that is already proved and planned, so that code is the same with it.
"""

from __future__ import annotations

from dataclasses import replace

from oxide.compiler.frontend.entry import Entry
from oxide.compiler.ir import nodes as ir
from oxide.compiler.types import Scalar

_GATE = ir.Intrinsic("gate", "u64 ->", "if (*(const u32*){0}) return", "exit")


class GateEntry(Entry):
    gate: int | None = None
    """The position of the hidden argument that holds the word, if there is a gate."""

    def enclose(self, kernel: ir.Function) -> tuple[ir.Function, tuple[ir.Site, ...]]:
        if self.gate is None:
            return kernel, ()
        address = ir.Var(Scalar.U64, "gate")
        inputs = (*kernel.inputs, ir.Input(address, ir.Source("pointer", self.gate)))
        return replace(kernel, inputs=inputs, body=(ir.Call((), _GATE, (address,), kernel.span), *kernel.body)), ()
