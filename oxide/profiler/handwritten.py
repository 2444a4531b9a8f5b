"""Running a kernel that is written in CUDA C++, so that it can be compared with one of oxide's."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from oxide.compiler.launch import Variant
from oxide.compiler.nvrtc import Rejected, compile_cuda
from oxide.compiler.targets import target_of_source
from oxide.errors import LaunchError
from oxide.ptx.parser import parse
from oxide.ptx.syntax import PtxVariable
from oxide.runtime.buffers import DeviceBuffer
from oxide.runtime.callers import Refusal, describe, misuse
from oxide.runtime.compiled import CodeOrigin, load
from oxide.runtime.geometry import LaunchConfig, check_limits
from oxide.runtime.streams import Device

_OPTIONS = ("--fmad=true",)
"""nvcc fuses by default, and the comparison should be with what nvcc users get."""
_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
_FLOATS = {"f32": "<f4", "f64": "<f8"}


class CudaKernel:
    """The one `__global__` function of some source, or the one called `name`."""

    def __init__(self, source: str, name: str | None, device: Device) -> None:
        if not isinstance(source, str):
            raise misuse(f"the source must be CUDA C++ in a str, not {describe(source)}", "give the text")
        if not isinstance(name, str | None):
            raise misuse(f"name= takes a str, not {describe(name)}", "give the __global__ function's name")
        if "\0" in source or source.encode(errors="replace").decode() != source:
            raise misuse("the source holds a NUL or a lone surrogate", "remove it")
        self._device = device
        try:
            ptx = compile_cuda(source, target_of_source(source, device.arch), _OPTIONS).ptx
        except Rejected as error:
            raise misuse(str(error), "correct the CUDA C++ at the lines that NVRTC names", Rejected) from None
        entries = {entry: function for entry, function in parse(ptx).functions.items() if function.is_entry}
        chosen = [
            entry for entry in entries if name is None or entry == name or entry.startswith(f"_Z{len(name)}{name}")
        ]
        if len(chosen) != 1:
            known = ", ".join(entries) or "none"
            problem = f"one __global__ function must be chosen, and the source has: {known}"
            raise misuse(problem, "give name= the name of exactly one __global__ function")
        self.entry = chosen[0]
        self._parameters = entries[self.entry].parameters
        for position, parameter in enumerate(self._parameters, 1):
            if parameter.size not in _CODES:
                problem = f"parameter {position} of {self.entry} is a struct of {parameter.size} bytes"
                raise misuse(problem, "take its fields one by one, or a pointer to it")
        codes = "".join(_CODES[parameter.size] for parameter in self._parameters)
        self._origin = CodeOrigin(self.entry, Variant(source, self.entry, _OPTIONS, (), codes, ()), is_cuda=True)

    def run(self, config: LaunchConfig, arguments: Sequence[Any]) -> None:
        """Launch and wait. NumPy arrays are copied in, and back where the kernel changed them."""
        device, context = self._device, self._device._context
        if any(isinstance(given, np.ndarray) and given.flags.writeable for given in arguments):
            context.refuse_to_plan("a launch that may write a NumPy array")
        if len(arguments) != len(self._parameters):
            problem = f"{self.entry} takes {len(self._parameters)} arguments, not {len(arguments)}"
            raise misuse(problem, "pass one for each parameter", LaunchError)
        try:
            config = LaunchConfig(*config)
            check_limits(config, context.backend.limits)
        except Refusal as refusal:
            raise LaunchError(refusal.explain(self.entry)) from None
        with device:
            copies = {id(given): DeviceBuffer.from_host(given) for given in arguments if isinstance(given, np.ndarray)}
        # Nothing says that this kernel only reads a `Distinct` or an `Offsets`, so like any borrower it gets a copy.
        sealed = (given for given in arguments if isinstance(given, DeviceBuffer) and given._allocation.sealed)
        copies |= {id(given): given.copy() for given in sealed}
        values = [
            self._bits(position, copies.get(id(given), given), parameter, device)
            for position, (given, parameter) in enumerate(zip(arguments, self._parameters, strict=True), 1)
        ]
        if 0 in config.grid:
            return
        backend, function = context.backend, load(self._origin, config.block, context)
        launch = function.bind(config.grid, config.block, config.shared_bytes, backend.default_stream)
        device.synchronize()
        launch(*values, run=not context.is_planning)
        backend.synchronize(backend.default_stream)
        for given in arguments:
            if isinstance(given, np.ndarray) and given.flags.writeable:
                result = copies[id(given)].to_host()
                if result.tobytes() != given.tobytes():
                    given[...] = result

    def _bits(self, position: int, value: Any, parameter: PtxVariable, device: Device) -> int:
        size = parameter.size
        if isinstance(value, DeviceBuffer) and size == 8 and parameter.type not in _FLOATS:
            value._usable("a launch")
            if value.device != device:
                problem = f"argument {position} of {self.entry} is on {value.device}"
                raise misuse(problem, "make it in the profile", LaunchError)
            if not value._form.contiguous:
                problem = f"argument {position} of {self.entry} is a view with strides, which a pointer cannot carry"
                raise misuse(problem, "pass a contiguous buffer, and read any result from that", LaunchError)
            return value._address
        if parameter.type in _FLOATS:
            if isinstance(value, int | float | np.integer | np.floating):
                with contextlib.suppress(OverflowError), np.errstate(over="ignore"):
                    return int.from_bytes(np.array(value, _FLOATS[parameter.type]).tobytes(), "little")
        elif isinstance(value, int | np.integer) and -(1 << 8 * size - 1) <= value < 1 << 8 * size:
            return int(value) % (1 << 8 * size)
        problem = f"argument {position} of {self.entry} is {describe(value)}, which does not suit "
        problem += f"a parameter of {size} bytes and type .{parameter.type}"
        raise misuse(problem, "pass an array for a pointer, and a number that fits for a number", LaunchError)
