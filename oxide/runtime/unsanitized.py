"""How a launch on the sanitizing device gets into a profile."""

from __future__ import annotations

import ctypes

from oxide.runtime.arguments import Arguments
from oxide.runtime.context import open_context
from oxide.runtime.forms import form_of
from oxide.runtime.memory import BufferView, allocate
from oxide.runtime.plans import LaunchPlan, Specialization

_ALIGNMENT = 256


def unsanitized(plan: LaunchPlan, arguments: Arguments, regions: dict[int, BufferView]) -> tuple[LaunchPlan, Arguments]:
    """The same launch for the plain CPU device, on copies of the arrays as they are now.

    The sanitizer's code keeps every access narrow, so its counts would not be those of a GPU's.
    """
    context = open_context("cpu", False, f"sm_{plan.queue.context.arch}")
    plan.queue.context.settle(*plan.queue.context.busy_queues())
    operands = {}
    for position, region in regions.items():
        form, start = region._form, region._address + region._form.low
        allocation, address = allocate(context.default, form.high - form.low + _ALIGNMENT)
        context.default.synchronize()
        address += start % _ALIGNMENT
        ctypes.memmove(address, start, form.high - form.low)
        same = form_of(context, form.item, form.shape, form.strides, form.alignment)
        copy = BufferView._make(allocation, address - form.low, same)
        operand = arguments.operands[position]
        seen = form_of(context, form.item, form.shape) if operand.unchecked else same
        operands[position] = operand._replace(form=seen, region=copy, host=None, loan=None)
    arguments = arguments._replace(operands=operands)
    variant = Specialization(plan.program).select(plan.config, arguments, False, context.arch)
    return LaunchPlan(plan.parameters, plan.program, variant, plan.config, context.default), arguments
