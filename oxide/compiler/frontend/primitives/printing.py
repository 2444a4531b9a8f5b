"""`print`, with Python's format specifications as conversions of `printf`; and `breakpoint`."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

from oxide.compiler.frontend import array_printing, records, stops
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.promotion import convert
from oxide.compiler.frontend.registry import primitive
from oxide.compiler.frontend.values import (
    NONE,
    Complex,
    Handle,
    Maybe,
    Number,
    Record,
    Static,
    Text,
    Tuple,
    Value,
    Witness,
    describe,
    integer,
    is_none,
)
from oxide.compiler.ir import nodes as ir
from oxide.compiler.operations import numerals, printing
from oxide.compiler.types import Scalar
from oxide.errors import CompileError
from oxide.tuples import NamedTuple

_MAX_ARGUMENTS = 32
"""CUDA's limit. Past it, `printf` shows the conversions as they stand."""
_MAX_WIDTH = 9999
_SPECIFICATION = r"(?:([ -~]?)([<>^]))?([-+ ]?)(#?)(0?)(\d*)([,_]?)(\.\d+)?([bdxXoeEfFgG%]?)"
_BASES = {"b": 2, "o": 8, "d": 10, "x": 16, "X": 16}


class _Piece(NamedTuple):
    shown: ir.Value
    format: list[str]
    conversions: list[tuple[printing.Conversion, ir.Value]]


class _Line:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.pieces = [_Piece(ir.TRUE, [], [])]

    @contextlib.contextmanager
    def only_if(self, condition: ir.Value) -> Iterator[None]:
        outer = self.pieces[-1].shown
        self.pieces.append(_Piece(self.b.test("and", outer, condition), [], []))
        yield
        self.pieces.append(_Piece(outer, [], []))

    def emit(self) -> None:
        b, pieces = self.b, [piece for piece in self.pieces if piece.format and piece.shown != ir.FALSE]
        values = [value for piece in pieces for _, value in piece.conversions]
        if len(values) > _MAX_ARGUMENTS:
            message = f"one print shows at most {_MAX_ARGUMENTS} integers, or half as many floats"
            raise b.error("oxide-unsupported", message, 'split it in two, and give the first `end=" "`')
        conditional = any(piece.shown != ir.TRUE for piece in pieces)
        parts = (printing.Piece("".join(format), tuple(how for how, _ in given)) for _, format, given in pieces)
        b.call(printing.line(tuple(parts), conditional), *values, *(piece.shown for piece in pieces if conditional))

    def text(self, text: str) -> None:
        if "\0" in text:
            raise self.b.error("oxide-unsupported", "a kernel cannot print a NUL character", "remove it")
        self.pieces[-1].format.append(text.replace("%", "%%"))

    def conversion(self, format: str, value: ir.Value, style: printing.Style, *details: int | str) -> None:
        self.pieces[-1].format.append(format)
        self.pieces[-1].conversions.append((printing.Conversion(value.type, style, details), value))

    def value(self, value: Value, specification: str = "", conversion: str = "") -> None:
        if isinstance(value, Witness):
            coordinates = tuple(map(integer, value.coordinates))
            value = Tuple(coordinates) if len(coordinates) > 1 else coordinates[0]
        self.b.spend()
        if any(len(digits.lstrip("0")) > len(str(_MAX_WIDTH)) for digits in re.findall(r"\d+", specification)):
            raise self.b.error("oxide-unsupported", "this format is too wide", f"use numbers up to {_MAX_WIDTH}")
        if isinstance(value, Maybe):
            with self.only_if(value.present):
                self.value(value.value, specification, conversion)
            with self.only_if(self.b.test("not", value.present)):
                self.text("None")
        elif is_none(value):
            # Python would refuse to format it. Here that may be on a path that is never taken.
            self.text("None")
        elif isinstance(value, Static) and isinstance(value.object, str):
            self.known(value.object, specification, conversion)
        elif isinstance(value, Number) and value.type.weak and value.known is not None:
            self.known(value.known, specification, conversion)
        elif specification and (conversion or not isinstance(value, Number)):
            raise self.refuse(value, specification)
        elif isinstance(value, Number):
            self.number(value, specification)
        elif isinstance(value, Handle) and isinstance(value.kind, array_printing.Written):
            self.conversion("%s", value.leaves[0], "text")
        elif isinstance(value, Text) and conversion in ("", "s"):
            for piece in value.pieces:
                if isinstance(piece, str):
                    self.text(piece)
                else:
                    self.value(piece.value, piece.specification, piece.conversion)
        elif isinstance(value, Tuple) and value.cls:
            labels = (f"{name}=" for name in value.cls._fields)
            self.items(f"{value.cls.__name__}(", list(zip(labels, value.items, strict=True)), ")")
        elif isinstance(value, Tuple):
            opening, closing = ("[", "]") if value.is_list is True else ("(", ",)" if len(value.items) == 1 else ")")
            self.items(opening, [("", item) for item in value.items], closing)
        elif isinstance(value, Record):
            fields = zip(records.options(self.b, value.type), value.fields, strict=True)
            self.items(
                f"{value.type.name.partition('[')[0]}(",
                [(f"{field.name}=", item) for field, item in fields if field.repr],
                ")",
            )
        elif isinstance(value, Complex):
            self.text("(")
            self.shortest(value.real, "", point=False)
            self.shortest(value.imag, "+", point=False)
            self.text("j)")
        else:
            raise self.b.error("oxide-type", f"a kernel cannot print {describe(value)}", "print its numbers one by one")

    def known(self, thing: Any, specification: str, conversion: str) -> None:
        convert = {"r": repr, "s": str, "a": ascii}.get(conversion, lambda same: same)
        try:
            self.text(format(convert(thing), specification))
        except (ValueError, TypeError, OverflowError) as error:
            raise self.b.error(
                "oxide-type", f"this format is wrong: {error}", "give a format that Python takes for it"
            ) from None

    def items(self, opening: str, items: list[tuple[str, Value]], closing: str) -> None:
        self.text(opening)
        for position, (label, item) in enumerate(items):
            self.text(", " * (position > 0) + label)
            self.value(item, conversion="r")
        self.text(closing)

    def refuse(self, value: Value, specification: str) -> CompileError:
        message = f"a kernel cannot print {describe(value)} in the format {specification!r}"
        fix = (
            f"an integer takes Python's formats up to a width of {numerals.MAX_WIDTH}, but not = or c or n; "
            "a float takes < or >, a sign, #, 0, a width, a precision, and one of e E f F g G %"
        )
        return self.b.error("oxide-unsupported", message, fix)

    def number(self, number: Number, specification: str) -> None:
        if not specification and number.type.is_bool:
            self.conversion("%s", number.value, "bool")
            return
        if not specification and number.type.is_float:
            self.shortest(number, "", point=True)
            return
        parsed = re.fullmatch(_SPECIFICATION, specification, re.ASCII)
        if parsed is None:
            raise self.refuse(number, specification)
        fill, align, sign, alternate, zeros, width, comma, precision, letter = parsed.groups("")
        as_float = letter in tuple("eEfFgG%") or (number.type.is_float and not letter)
        if as_float:
            refused = bool(fill.strip() or align == "^" or comma or (zeros and align))
        else:
            refused = bool(precision) or number.type.is_float or (comma == "," and letter not in "d")
        flags = "-" * (align == "<") + sign.strip("-") + zeros
        if refused:
            raise self.refuse(number, specification)
        if not as_float:
            self.integer(number, parsed)
        elif letter == "%" and align == "<":
            raise self.refuse(number, specification)
        elif letter == "F" or zeros:
            # CUDA has no `%F`, which differs from `%f` only in these words, and C never pads them with zeros.
            b, value = self.b, convert(self.b, number, Scalar.F64).value
            finite: ir.Value = ir.TRUE
            for word in (math.inf, -math.inf, math.nan):
                met = b.test("eq", value, ir.Const(word, Scalar.F64)) if word == word else b.test("ne", value, value)
                finite = b.test("and", finite, b.test("not", met))
                with self.only_if(met):
                    self.known(word, specification, "")
            with self.only_if(finite):
                self.real(number, flags, alternate, width, precision, letter.replace("F", "f"))
        else:
            self.real(number, flags, alternate, width, precision, letter)

    def real(self, number: Number, flags: str, alternate: str, width: str, precision: str, letter: str) -> None:
        if letter == "%":
            narrower = max(int(width or 0) - 1, 0) or ""
            value = convert(self.b, number, Scalar.F64).value
            self.conversion(f"%{flags}{alternate}{narrower}{precision}f%%", value, "percent")
        elif letter or precision:
            value = convert(self.b, number, Scalar.F64).value
            self.conversion(f"%{flags}{alternate}{width}{precision}{letter or 'g'}", value, "real")
        else:
            self.shortest(number, flags + width, point=not width)

    def integer(self, number: Number, parsed: re.Match[str]) -> None:
        fill, align, sign, alternate, zeros, width, comma, _, letter = parsed.groups("")
        huge, plus, letter = number.type is Scalar.U64, sign.strip("-"), letter or "d"
        value = convert(self.b, number, Scalar.U64 if huge else Scalar.I64).value
        if letter == "d" and not (fill or comma or align == "^" or (zeros and align) or (huge and plus)):
            self.conversion(f"%{'-' * (align == '<')}{plus}{zeros}{width}ll{'u' if huge else 'd'}", value, "plain")
            return
        if int(width or 0) > numerals.MAX_WIDTH:
            raise self.refuse(number, parsed[0])
        prefix = f"0{letter}" if alternate and letter != "d" else ""
        ten, least = ord("A" if letter == "X" else "a"), int(width or 0) if zeros and not align else 0
        digits = (prefix, plus, _BASES[letter], ten, ord(comma) if comma else 0, least)
        padding = (ord(fill or zeros or " "), int(width or 0), "<^>".index(align or ">"))
        self.conversion("%s", value, "integer", *digits, *padding)

    def shortest(self, number: Number, flags: str, point: bool) -> None:
        """With `point`, a whole number ends in `.0`."""
        b = self.b
        if number.type.is_float8:
            # The fewest digits that tell 448 from its neighbours would be 450.
            number = convert(b, number, Scalar.F32)
        if number.type.bits < 64:
            limits = (
                ir.Const(limit, Scalar.I32) for limit in (number.type.format.digits, number.type.format.min_exponent)
            )
            value, digits = b.apply(printing.SHORTEST, b.cast(number.value, Scalar.F32), *limits), 15
            self.conversion(f"%{flags}.{digits}g", value, "plain")
            self.point(value, digits, point)
        elif plain := re.fullmatch(r"(-?)(\+?)([1-9]\d*)?", flags):
            left, plus, width = plain.groups("")
            self.conversion(f"%{left}{width}s", number.value, "repr", int(bool(plus)), int(point or bool(width)))
        else:
            self.conversion(f"%{flags}.16g", number.value, "real")
            self.point(number.value, 16, point)

    def point(self, value: ir.Value, digits: int, wanted: bool) -> None:
        """`%g` drops the fraction of a number that rounds to a whole one at this many digits."""
        if wanted:
            self.conversion("%s", value, "point", digits)


@primitive(print)
def _print(frame: Frame, /, *values: Value, sep: Value = NONE, end: Value = NONE, flush: Value = NONE) -> Value:
    b = frame.builder
    separator, ending = (_option(b, *option) for option in (("sep", sep, " "), ("end", end, "\n")))
    line = _Line(b)
    for position, value in enumerate(array_printing.written(frame, value) for value in values):
        line.text(separator * (position > 0))
        line.value(value)
    line.text(ending)
    line.emit()
    return NONE


@primitive(breakpoint)
def _breakpoint(frame: Frame, /, *arguments: Value, **keywords: Value) -> Value:
    frame.builder.entry.admit_breakpoint(frame.builder)
    stops.at_breakpoint(frame, arguments, keywords)
    return NONE


def _option(b: Builder, name: str, value: Value, default: str) -> str:
    if is_none(value):
        return default
    if not (isinstance(value, Static) and isinstance(value.object, str)):
        raise b.error("oxide-type", f"{name}= must be a constant string, not {describe(value)}", "write one in place")
    return value.object
