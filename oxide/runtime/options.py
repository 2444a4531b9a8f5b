"""The options of `@kernel`, as the decorator and the mypy plugin both read them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from types import FunctionType
from typing import Any

from oxide.compiler.launch import BadOption, KernelOptions
from oxide.errors import shown
from oxide.lang import marks
from oxide.runtime.callers import Refusal
from oxide.runtime.geometry import check_block, check_grid, dim3, sizes_of
from oxide.target import MAX_CLUSTER

ASSUMED = {"block": None, "fma": True, "fast_math": False, "min_blocks": 0, "grid": None}
"""What mypy takes an option to be when only a run can tell. A kernel cannot be checked without any other."""


def read_options(given: Mapping[str, Any], unknown: Collection[str] = ()) -> KernelOptions:
    """The values of those that are `unknown` are not looked at. Raises `BadOption`."""
    values: dict[str, Any] = {}
    for name in given:
        try:
            values[name] = ASSUMED[name] if name in unknown else _read(name, given[name], given)
        except Refusal as refusal:
            raise BadOption(name, refusal.problem, refusal.fix) from None
    return KernelOptions(**values)


def _read(name: str, value: Any, given: Mapping[str, Any]) -> object:
    if name not in KernelOptions._fields:
        *most, last = KernelOptions._fields
        raise Refusal(f"@kernel has no option `{name}`", f"it has {', '.join(most)} and {last}")
    if value is KernelOptions._field_defaults[name]:
        return value
    match name:
        case "block":
            check_block(value := dim3(sizes_of(value, "block", 1)))
        case "grid" if isinstance(value, FunctionType):
            marks.origin_of(value)
        case "grid" if callable(value):
            fix = "write one such as `lambda out: (len(out) + 255) // 256`"
            raise Refusal(f"grid= takes sizes, a `def` or a lambda, not {shown(value)}", fix)
        case "grid":
            check_grid(value := dim3(sizes_of(value, "grid", 1)))
        case "cluster":
            if (blocks := math.prod(value := dim3(sizes_of(value, "cluster", 1)))) > MAX_CLUSTER:
                problem = f"the cluster {value} has {blocks} blocks, and the limit is {MAX_CLUSTER}"
                raise Refusal(problem, "use smaller clusters and more of them")
        case "fma" | "fast_math" if not isinstance(value, bool):
            raise Refusal(f"{name}= takes True or False, not {shown(value)}", "give one of those")
        case "requires" if not isinstance(value, FunctionType):
            fix = "write one such as `lambda a, n: len(a) >= n`"
            raise Refusal(f"requires= takes a function, not {shown(value)}", fix)
        case "requires":
            marks.origin_of(value)
        case "min_blocks" if given.get("block") is None or type(value) is not int or not 1 <= value <= 32:
            problem = f"min_blocks= needs block= too, and takes a number from 1 to 32, not {shown(value)}"
            raise Refusal(problem, "write both, as in block=256, min_blocks=2")
    return value
