"""From a handler and its state to a running actor, with every check that a launch makes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import FunctionType
from typing import Any, cast

import numpy as np

from oxide.compiler.entries.ring.handlers import RingEntry
from oxide.compiler.entries.ring.options import RingOptions
from oxide.compiler.entries.ring.serving import ADDRESSES
from oxide.compiler.ir.nodes import Source
from oxide.compiler.launch import KernelOptions, Variant
from oxide.compiler.pipeline import Program
from oxide.errors import LaunchError
from oxide.patterns.ring.actors import RingActor
from oxide.patterns.ring.nodes import Node
from oxide.runtime import binding, claims, transfers
from oxide.runtime.arguments import Arguments, ArrayOperand
from oxide.runtime.callers import Refusal, misuse, refusals_as
from oxide.runtime.compiled import CodeOrigin, CompiledKernel, load, target
from oxide.runtime.forms import form_of
from oxide.runtime.geometry import LaunchConfig
from oxide.runtime.kernels import Kernel
from oxide.runtime.memory import BufferView
from oxide.runtime.queues import Queue
from oxide.runtime.torch_streams import refuse_in_capture
from oxide.runtime.values import Number


class Starter:
    def __init__(self, function: FunctionType, options: RingOptions) -> None:
        self._name, self._config = function.__name__, LaunchConfig(1, options.block_size)
        self._kernel: Kernel[...] = Kernel(function, KernelOptions(self._config.block), RingEntry(options))

    def _prepare(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Queue, Arguments, Program, Variant]:
        parameters = self._kernel._parameters()
        try:
            given = self._kernel._arrange(args, kwargs)
        except Refusal as refusal:
            names = ", ".join(self._kernel._names)
            raise Refusal(refusal.problem, f"call it as {self._name}.start({names})") from None
        for parameter in parameters:
            if parameter.kind == "tensor_map":
                raise Refusal(f"an actor cannot take the tensor map `{parameter.name}`", "pass its array instead")
        queue, arguments, specialization, _ = self._kernel[self._config]._check(given, wait=True)
        context = queue.context
        # An actor works on a copy of a NumPy array, even where a launch could use the array itself.
        copied = {
            position: operand._replace(form=form_of(context, operand.form.item, operand.form.shape))
            for position, operand in arguments.operands.items()
            if operand.host is not None
        }
        arguments = arguments._replace(operands=arguments.operands | copied)
        variant = specialization.select(self._config, arguments, context.sanitize, context.arch)
        return queue, arguments, specialization.program, variant

    def compile(self, args: Sequence[Any], kwargs: dict[str, Any], arch: str | None) -> CompiledKernel:
        with refusals_as(LaunchError, self._name):
            queue, _, program, variant = self._prepare(args, kwargs)
        return CompiledKernel(program.kernel.name, variant, target(arch, queue.context), self._config.block)

    def start(self, args: Sequence[Any], kwargs: dict[str, Any], paused: bool) -> RingActor[Any, Any]:
        with refusals_as(LaunchError, self._name):
            return self._start(*self._prepare(args, kwargs), paused)

    def _checked(self, queue: Queue, position: int, operand: ArrayOperand) -> BufferView:
        """An actor has no gate, so a plain array for a `Distinct` or an `Offsets` is checked before it starts."""
        parameter, region = self._kernel._parameters()[position], operand.region
        assert parameter.claim
        if region is None:
            region = BufferView._allocate(queue, operand.form.item, operand.form.shape)
            transfers.upload(queue, region, cast(transfers.HostArray, operand.host))
        copy, problem = claims.checked_copy(queue, parameter.claim, region)
        if operand.loan is not None:
            operand.loan.give_back(queue, False)
        if problem:
            raise misuse(f"{binding.declared(parameter)}, but {problem}", binding.CLAIM_FIXES[parameter.claim])
        return copy

    def _start(
        self, queue: Queue, arguments: Arguments, program: Program, variant: Variant, paused: bool
    ) -> RingActor[Any, Any]:
        refuse_in_capture("start()", queue.context)
        queue.context.refuse_to_plan("an actor")
        checked = {at: self._checked(queue, at, one) for at, one in arguments.operands.items() if one.unchecked}
        function = load(CodeOrigin(self._name, variant), self._config.block, queue.context)
        node = Node(queue.context, self._name, cast(RingEntry, program.entry).interface, variant)
        regions = {
            position: checked.get(position) or _region(node, queue, arguments, position, position in program.written)
            for position in arguments.operands
        }
        launch = function.bind((1, 1, 1), self._config.block, 0, node.residence.queue.handle)
        state = [
            None if source.parameter == ADDRESSES else _number(source, arguments, regions) for source in variant.sources
        ]

        def enqueue() -> None:
            addresses = node.addresses()
            pairs = zip(variant.sources, state, strict=True)
            launch(*[addresses[source.position] if value is None else value for source, value in pairs])

        node.begin(enqueue, [(region, position in program.written) for position, region in regions.items()], paused)
        return RingActor(node)


def _region(node: Node, queue: Queue, arguments: Arguments, position: int, written: bool) -> BufferView:
    """Where the kernel finds an array. A NumPy array is copied in now and, if it is written, back at the end."""
    operand = arguments.operands[position]
    if (host := operand.host) is not None:
        region = BufferView._allocate(queue, operand.form.item, operand.form.shape)
        transfers.upload(queue, region, host)
        if written:
            node.afterwards.append(lambda: np.copyto(host, transfers.download(queue, region)))
        return region
    assert operand.region is not None
    with queue.context.lock:
        queue.context.collect_faults()
        for fault in operand.region._faults():
            raise fault.error("note: that launch wrote this buffer, which cannot be read until it is written again")
    if operand.loan is not None:
        # The lender's pending work is ordered before this queue, and the actor has another.
        queue.synchronize()
        node.afterwards.append(functools.partial(operand.loan.give_back, queue, written))
    return operand.region


def _number(source: Source, arguments: Arguments, regions: dict[int, BufferView]) -> Number:
    kind, parameter, position = source
    if kind == "scalar":
        return arguments.leaves[parameter][position]
    region = regions[parameter]
    if kind == "pointer":
        return region._address
    return (region._form.shape if kind == "shape" else region._form.strides)[position]
