"""A variable's value in many threads at once, for a replay. Each thread's is exact, between two floats, or unknown.

A float is between two after a math function, by its stated error, and after a sum whose order may show. Whatever is
computed from it is exact again if both ends give one answer, as a comparison or a conversion to an integer mostly does.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from oxide.compiler.ir import evaluate
from oxide.compiler.ir import nodes as ir
from oxide.compiler.types import Scalar
from oxide.lang import bits, math

Vector: TypeAlias = "np.ndarray[Any, Any]"
"""One item for each thread, or one for them all."""

NOWHERE, EVERYWHERE = np.zeros(1, bool), np.ones(1, bool)
_MONOTONE = frozenset(
    "add sub mul neg fma lt le cast uniform floor ceil trunc round rint sqrt exp exp2 expm1 log log2 log10 log1p tanh "  # noqa: SIM905
    "erf atan fmin fmax saturate isnan".split()
)
_MONOTONE_BUT_AT_ZERO = frozenset({"div", "abs", "rcp", "rsqrt", "isinf", "isfinite", "signbit"})
_ROUGH = frozenset({"fast_exp", "fast_exp10", "fast_log", "fast_log2", "fast_log10", "fast_tanh"})
_ROUGHNESS = 2.0**-9
"""More than the relative error of those, and its square more than their absolute error near 0."""
_OPERATORS: dict[str, Callable[..., Any]] = {
    "float_mod": np.mod,
    "float_floordiv": np.floor_divide,
    "true_divide": lambda a, b: int(a) / int(b),
    "integer_power": lambda base, exponent: pow(int(base), max(int(exponent), 0), 1 << 64),
}


class Lanes(NamedTuple):
    low: Vector
    high: Vector
    """The same object as `low` if every known value is exact."""
    unknown: Vector

    @property
    def inexact(self) -> Vector:
        return self.unknown if self.high is self.low else self.unknown | (self.low < self.high)

    def widened(self, slack: Vector) -> Lanes:
        slack = np.where(np.isfinite(slack), slack, 0).astype(self.low.dtype)
        return Lanes(self.low - slack, self.high + slack, self.unknown)

    def map(self, function: Callable[[Vector], Vector]) -> Lanes:
        """The values moved among the threads."""
        low = function(self.low)
        return Lanes(low, low if self.high is self.low else function(self.high), function(self.unknown))


def exact(values: Vector, unknown: Vector = NOWHERE) -> Lanes:
    return Lanes(values, values, unknown)


def constant(kind: Scalar, value: evaluate.Number) -> Lanes:
    return exact(np.array([value], kind.dtype))


def unknown(kind: Scalar) -> Lanes:
    return exact(np.zeros(1, kind.dtype), EVERYWHERE)


def choose(condition: Vector, then: Lanes, otherwise: Lanes) -> Lanes:
    low = high = np.where(condition, then.low, otherwise.low)
    if then.high is not then.low or otherwise.high is not otherwise.low:
        high = np.where(condition, then.high, otherwise.high)
    alike = then.unknown is otherwise.unknown
    return Lanes(low, high, then.unknown if alike else np.where(condition, then.unknown, otherwise.unknown))


def apply(op: ir.Op, kind: Scalar, operands: Sequence[Lanes]) -> Lanes:
    """The result of a `Let` that does not read the geometry."""
    first, last = operands[0], operands[-1]
    if op == "select":
        chosen = choose(first.low, operands[1], last)
        return chosen._replace(unknown=_either([first.unknown, chosen.unknown]))
    if op == "bitcast":
        return exact(first.low.view(kind.dtype), first.inexact)
    if op == "fma":
        return _over_corners(op, kind, operands, functools.partial(_fma, kind))
    if all(x.high is x.low for x in operands):
        values = evaluate.apply_to_arrays(op, kind, [x.low for x in operands])
        return exact(values, _either([x.unknown for x in operands]))
    if op in ("eq", "ne"):
        apart = (first.high < last.low) | (last.high < first.low)
        operands = [exact(x.low, x.unknown | (x.inexact & ~apart)) for x in operands]
    name = "" if op == "cast" and kind.is_bool else op
    return _over_corners(name, kind, operands, lambda *ends: exact(evaluate.apply_to_arrays(op, kind, ends)))


def call(node: ir.Call, operands: Sequence[Lanes], wanted: Vector, spend: Callable[[int], None]) -> list[Lanes]:
    """The results in the `wanted` threads. `spend` is told how many values the host is about to compute."""
    row = node.op
    name = row.name.removeprefix("fast_") if row.name in _ROUGH else row.name
    on_host = getattr(bits, name, None) or getattr(math, name, None) if row.folds or row.name in _ROUGH else None
    if (function := _OPERATORS.get(row.name, on_host)) is None or row.foreign or node.places:
        return [unknown(result.type) for result in node.results]
    error = row.ulps[node.kind is Scalar.F64] if row.ulps else 0

    def at(position: int, kind: Scalar, *ends: Vector) -> Lanes:
        columns = [np.broadcast_to(end, wanted.shape)[wanted] for end in ends]
        keys = list(zip(*(column.view(f"u{column.itemsize}").tolist() for column in columns), strict=True))
        samples = {key: index for index, key in enumerate(keys)}
        spend(len(samples))
        found = {key: _on_host(function, position, kind, [x[k] for x in columns]) for key, k in samples.items()}
        values, failed = np.zeros(wanted.shape, kind.dtype), np.zeros(wanted.shape, bool)
        failed[wanted] = [found[key] is None for key in keys]
        values[wanted] = [0 if found[key] is None else found[key] for key in keys]
        if row.name in _ROUGH:
            return exact(values, failed).widened((np.abs(values) + _ROUGHNESS) * _ROUGHNESS)
        # The host's own answer may be off by one unit.
        return (
            exact(values, failed).widened((error + 1) * np.spacing(np.abs(values))) if error else exact(values, failed)
        )

    kinds = enumerate(result.type for result in node.results)
    return [_over_corners(name, kind, operands, functools.partial(at, position, kind)) for position, kind in kinds]


def _on_host(function: Callable[..., Any], position: int, kind: Scalar, operands: Sequence[Any]) -> Any:
    try:
        results = function(*operands)
    except (ArithmeticError, ValueError):
        return None
    result = results[position] if isinstance(results, tuple) else results
    return kind.wrap(int(result)) if kind.is_integer else result


def _either(masks: Sequence[Vector]) -> Vector:
    return functools.reduce(operator.or_, [mask for mask in masks if mask is not NOWHERE] or [NOWHERE])


def _over_corners(name: str, kind: Scalar, operands: Sequence[Lanes], function: Callable[..., Lanes]) -> Lanes:
    """A function of values that may lie between two. It has its extremes at their ends, if it is monotone."""
    if name in _MONOTONE_BUT_AT_ZERO:
        x = operands[-1]
        operands = [*operands[:-1], x._replace(unknown=x.unknown | (x.inexact & (x.low <= 0) & (x.high >= 0)))]
    elif name not in _MONOTONE:
        operands = [exact(x.low, x.inexact) for x in operands]
    ends = [(x.low,) if x.high is x.low else (x.low, x.high) for x in operands]
    corners = [function(*corner) for corner in itertools.product(*ends)]
    lost = _either([x.unknown for x in (*operands, *corners)])
    if len(corners) == 1 and corners[0].high is corners[0].low:
        return exact(corners[0].low, lost)
    low = functools.reduce(np.minimum, [x.low for x in corners])
    high = functools.reduce(np.maximum, [x.high for x in corners])
    if not kind.is_float:
        return exact(low, lost | (low != high))
    lost = lost | (np.isnan(low) & _either([~np.isnan(x.low) for x in corners]))
    return Lanes(low, high if (low < high).any() else low, lost)


def _fma(kind: Scalar, *operands: Vector) -> Lanes:
    """In double precision, with room for its roundings wherever they might show."""
    a, b, c = (x.astype(np.float64) for x in operands)
    product = a * b
    total = product + c
    short = (a == a.astype(np.float32)) & (b == b.astype(np.float32)) | (a == 0) | (b == 0)
    rounds_once = (kind is Scalar.F64) | ((total - product == c) & (total - c == product))
    slack = np.spacing(np.abs(product)) + np.spacing(np.abs(total))
    slack = np.where((short & rounds_once) | ~np.isfinite(total), 0, slack)
    low, high = (evaluate.convert_array(kind, total + sign * slack) for sign in (-1, 1))
    return Lanes(low, high, np.isinf(product) & np.isfinite(a) & np.isfinite(b))
