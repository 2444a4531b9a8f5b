"""What to write instead of two accesses that race.

A fix must keep the meaning of the kernel, and cure the race in every launch like the one refused. So an atomic is
the one that makes the same update, a barrier is of a group that holds both threads, and one thread is left to write
only where all of them write the same element. What keeps the plain access, such as a guard or an annotation, comes
first, and `unsafe` last.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from oxide.compiler.frontend.elements import adds_by_parts
from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover.addresses import LEAST_GRID, AddressParts, Overrun, differing
from oxide.compiler.prover.dependence import Axis, Influences
from oxide.compiler.prover.relevance import Touch, is_barrier, narrowest_scope, writes
from oxide.compiler.prover.verdicts import Conflict, Scenario
from oxide.compiler.types import CLAIM_NAMES, Scalar
from oxide.errors import Span

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor"}
_INDICES: tuple[ir.Op, ...] = ("thread_idx", "block_idx")
_EXTREMES = {"min": "min", "minimum": "min", "max": "max", "maximum": "max"}


def _parsed(text: str) -> ast.stmt | None:
    try:
        return ast.parse(text.strip()).body[0]
    except (SyntaxError, ValueError, IndexError):
        return None


def _element(span: Span) -> str | None:
    """`a, i` for an access that is written `a[i]`, and the like for `a[i].field`."""
    node = getattr(_parsed(span.snippet()), "value", None)
    path: list[str] = []
    while isinstance(node, ast.Attribute):
        path, node = [node.attr, *path], node.value
    if not isinstance(node, ast.Subscript):
        return None
    array = ast.unparse(node.value)
    array = f'ox.atomic.field({array}, "{".".join(path)}")' if path else array
    return f"{array}, {ast.unparse(node.slice)}"


def _assignment(span: Span) -> tuple[str | None, str]:
    """The atomic that makes the same update as a store, if its text shows one, and the operand of that."""

    def is_target(node: ast.expr) -> bool:
        return ast.unparse(node) == ast.unparse(target)

    match _parsed(span.text.encode()[span.column :].decode(errors="ignore")):
        case ast.AugAssign(target, op, value):
            name = _OPERATORS.get(type(op))
        case ast.Assign([target], ast.BinOp(left, op, value)) if is_target(left):
            name = _OPERATORS.get(type(op))
        case ast.Assign([target], ast.BinOp(value, op, right)) if is_target(right):
            name = None if isinstance(op, ast.Sub) else _OPERATORS.get(type(op))
        case ast.Assign([target], ast.Call(call, [a, b])) if is_target(a) or is_target(b):
            name, value = _EXTREMES.get(ast.unparse(call).rpartition(".")[2]), b if is_target(a) else a
        case ast.Assign([ast.Subscript()], value):
            return None, ast.unparse(value)
        case _:
            return None, "value"
    again = any(is_target(node) for node in ast.walk(value) if isinstance(node, ast.Subscript | ast.Attribute))
    return None if again else name, ast.unparse(value)


def _column(overrun: Overrun) -> str | None:
    """The text of all that is added to a row's start."""

    def terms(node: ast.expr) -> list[ast.expr]:
        adds = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)
        return [*terms(node.left), *terms(node.right)] if isinstance(node, ast.BinOp) and adds else [node]

    total, product = (getattr(_parsed(node.span.snippet()), "value", None) for node in (overrun.total, overrun.product))
    texts = [ast.unparse(term) for term in terms(total)] if total else []
    rest = [text for text in texts if not product or text != ast.unparse(product)]
    return " + ".join(rest) if 0 < len(rest) < len(texts) else None


def _amount(node: ir.Scan | ir.Atomic) -> str:
    """The text of what a scan or an atomic adds."""
    call, position = getattr(_parsed(node.span.snippet()), "value", None), 2 * isinstance(node, ir.Atomic)
    return ast.unparse(call.args[position]) if isinstance(call, ast.Call) and len(call.args) > position else "amount"


def _axis_name(axis: Axis) -> str:
    return f"{axis[0].replace('_', '.')}.{'xyz'[axis[1]]}"


class Advice:
    def __init__(self, kernel: ir.Function, scenario: Scenario, refusal: Conflict, first: Touch, second: Touch) -> None:
        self._kernel, self._refusal, self._first, self._second = kernel, refusal, first, second
        self._depends, self._array = Influences(kernel.body), first.place.array
        # A read that is part of the other access's update, as in `if x > a[i]: a[i] = x`, goes with it.
        load, store = (first, second) if isinstance(first, ir.Load) else (second, first)
        read_first = isinstance(load, ir.Load) and load.span.snippet() == store.span.snippet()
        self._lone = store if first is second or (read_first and self._depends.updates(store)) else None
        axes = [(index, axis) for index in _INDICES for axis in range(3)]
        self._differing = differing(refusal)
        self._address = AddressParts(self._depends, self._lone or (store if writes(store) else load), refusal)
        self._spread = [axis for axis, n in zip(axes, scenario.block + scenario.grid, strict=True) if n != 1]
        """The axes along which the launch may have several threads or blocks."""
        self._barriers = [node for node in ir.walk(kernel.body) if is_barrier(node)]

    def for_race(self, group: str) -> Iterator[str]:
        """`group` is the least that holds both threads."""
        first, second = self._first, self._second
        if narrowest_scope(first, second):
            yield f'give both atomics `scope="{"cluster" if self._array.space == "shared" else "device"}"`'
        elif first.place.unsafe != second.place.unsafe:
            yield "order the two by a barrier that both threads pass between them"
        elif self._lone:
            yield from self._in_a_smaller_grid()
            yield from self._alone(self._lone, group)
        else:
            yield from self._in_a_smaller_grid()
            yield from self._ordering(group)
            if isinstance(first, ir.Atomic) or isinstance(second, ir.Atomic):
                yield from self._atomic(second if isinstance(first, ir.Atomic) else first, "if either order is right")

    def for_doubt(self, culprit: ir.Statement | None) -> Iterator[str]:
        doubt = self._refusal.doubt
        if self._lone and doubt != "size":
            yield from self._about_the_data()
        if doubt == "barrier":
            masked = isinstance(culprit, ir.Collective) and culprit.mask is not None
            yield (
                "leave out `mask=`, and sync the whole warp or a `warp.tile(n)` where all of its lanes reach it"
                if masked
                else "move the barrier to where every thread reaches it"
            )
        elif doubt == "size":
            yield "write the accesses that repeat as a `for` loop"
        elif doubt == "loop":
            yield "compute the index from a `for` loop's own variable, as in `start + k * step`"
        elif doubt == "operation":
            yield "compute the index, and the conditions on the access, by integer arithmetic on the thread's place"
        if self._lone and doubt != "size":
            yield from self._atomic(self._lone, "if no two threads write one element, or any one's value may win")

    def waiver(self) -> Iterator[str]:
        """Only for what the prover cannot know: the data, or what the author has vouched for."""
        first, second = self._first, self._second
        if first.place.unsafe != second.place.unsafe:
            inside, outside = (first, second) if first.place.unsafe else (second, first)
            yield (
                f"if the reason given for line {inside.span.line} covers line {outside.span.line} too, "
                "put that in an `ox.unsafe` block as well"
            )
        elif self._refusal.doubt or (self._refusal.causes and not narrowest_scope(first, second)):
            what = "the access" if first is second else "both accesses"
            yield f'if you are sure that no two threads meet, put {what} in `with ox.unsafe("why"):`'

    def _in_a_smaller_grid(self) -> Iterator[str]:
        """For threads that lie past the part of the array that was meant for them."""
        if overrun := self._address.overrun():
            length, maker = overrun.length, self._depends.makers.get(overrun.length)
            lengths = {x: f"{a.name}.shape[{k}]" for a in self._kernel.arrays for k, x in enumerate(a.shape)}
            lengths |= {a.shape[0]: f"len({a.name})" for a in self._kernel.arrays if len(a.shape) == 1}
            if isinstance(length, ir.Const):
                bound = str(length.value)
            else:
                bound = maker.span.snippet() if maker else lengths.get(length, length.hint)
            column = _column(overrun)
            example = f", as in `if {column} < {bound}:`" if column and bound else ""
            yield f"guard the index along {'xyz'[overrun.axis]}, so that it cannot run into the next row{example}"
        for (kind, _, axis), blocks in self._refusal.launch:
            if kind == LEAST_GRID:
                yield (
                    f"launch no more blocks along {'xyz'[axis]} than the {blocks - 1} that fit, "
                    "and declare that grid with `@ox.kernel(grid=...)`"
                )
                if not overrun and all(quantity[0] != "scalar" for quantity, _ in self._refusal.launch):
                    yield f"guard the access with `if block.idx.{'xyz'[axis]} < {blocks - 1}:`"

    def _about_the_data(self) -> Iterator[str]:
        """What the prover could be told about the data that an index comes from."""
        if summing := self._address.amount():
            amount = _amount(summing)
            yield f"a negative amount would give a place out twice, so add `max({amount}, 0)` instead"
        if (found := self._address.loaded()) is None:
            return
        name, annotation = found.array.name, f"ox.{CLAIM_NAMES[found.claim]}[{found.array.element}]"
        if found.claim == "distinct":
            yield f"if no two elements of `{name}` are equal, but for negative ones, declare it as `{annotation}`"
            return
        declare = f"if `{name}` holds where each segment starts, in order, declare it as `{annotation}`"
        within = f"stay within one segment, by indexing the view `{self._array.name}[{name}[r] : {name}[r + 1]]`"
        yield within if found.array.claim else declare if found.bounded else f"{declare} and {within}"

    def _alone(self, store: Touch, group: str) -> Iterator[str]:
        """For a statement that races with itself."""
        depends, updates = self._depends, self._depends.updates(store)
        sources, chosen = depends.sources(store.place.selectors), depends.axes(store.place.selectors)
        loaded = any(isinstance(node, ir.Load | ir.Atomic) for node in sources)
        loops = [node for node in depends.around(store) if isinstance(node, ir.Loop) and node in sources]
        if self._refusal.backwards and loops and chosen and not loaded and self._is_uniform(loops[0], group):
            yield f"end each iteration of the loop with `{group}.sync()`, since threads meet in different iterations"
        # An update through a loaded index is most often a histogram's, whose indices are meant to repeat.
        scattered = self._address.loaded()
        counts = updates and scattered is not None and scattered.claim == "distinct"
        yield from () if counts else self._about_the_data()
        if updates or loaded:
            yield from self._atomic(store, "if no two threads write one element, or any one's value may win")
        yield from self._about_the_data() if counts else ()
        read = {(index, axis) for index in _INDICES for axis in ir.axes_read(self._kernel, index)}
        if read and self._differing.isdisjoint(read) and not self._kernel.cluster:
            names = " and ".join(f"`{_axis_name(axis)}`" for axis in self._spread if axis not in read)
            yield f"the kernel never reads {names}, so if those threads are not wanted, launch with a size of 1 there"
        if "tiles." in store.span.snippet():
            yield "give each block a tile of its own, by an origin that depends on `block.idx`"
        elif not (updates and loaded):
            place = "thread.index_1d()" if self._array.space == "global" else "thread.idx.x"
            yield f"if each thread is meant to have an element of its own, use an index such as `{place}`"
        # The threads that a guard leaves out must do nothing that one of the others does not.
        told_apart, private = chosen | depends.axes(depends.steering(store)), self._array.space == "shared"
        idle = [axis for axis in self._spread if axis not in told_apart]
        idle = [axis for axis in idle if axis[0] == "thread_idx" or not private or store.place.block is not None]
        if not updates and self._differing <= set(idle):
            guard = " == ".join([*map(_axis_name, idle), "0"])
            yield f"if the threads have one value, let one write it, under `if {guard}:`"
        if not (updates or loaded):
            yield from self._atomic(store, "if any one thread's value may win")

    def _atomic(self, access: Touch, proviso: str) -> Iterator[str]:
        """The atomic that does what a plain access does. `proviso` says when that is right for a load or a store."""
        kind, element = self._array.element, _element(access.span)
        if not isinstance(kind, Scalar) or kind.is_complex:
            if isinstance(access, ir.Store) and self._depends.updates(access):
                name, operand = _assignment(access.span)
                if (
                    element
                    and name
                    and ("atomic.field(" in element or (name in ("add", "sub") and adds_by_parts(kind)))
                ):
                    yield f"make the update indivisible: `ox.atomic.{name}({element}, {operand})`"
                else:
                    yield 'update each field by itself, as in `ox.atomic.add(ox.atomic.field(a, "x"), i, value)`'
            return
        if element is None:
            return
        name, operand = _assignment(access.span)
        if isinstance(access, ir.Load):
            yield f"{proviso}, read it with `ox.atomic.load({element})`"
        elif not self._depends.updates(access):
            yield f"{proviso}, write `ox.atomic.store({element}, {operand})`"
        else:
            wider = "" if kind.bits >= 32 or kind.is_float else f"give `{self._array.name}` elements of 32 bits and "
            wider = wider if self._lone else f"{proviso}, {wider}"
            yield (
                f"{wider}make the update indivisible: `ox.atomic.{name}({element}, {operand})`"
                if name
                else f"{wider}make the read and the write one atomic with the same effect, such as `ox.atomic.max`, "
                "or repeat `ox.atomic.compare_exchange` until it gives the value that was read"
            )

    def _is_uniform(self, loop: ir.Loop, group: str) -> bool:
        """Whether all of a group make the same iterations of a loop, so that a barrier may stand in it."""
        axes = self._depends.axes(loop.counter[1:] if loop.counter else ())
        return all(index == "block_idx" and group == "block" for index, _ in axes)

    def _ordering(self, group: str) -> Iterator[str]:
        """For two statements."""
        first, second, depends = self._first, self._second, self._depends
        loops = (one for one in depends.around(first) if isinstance(one, ir.Loop) and one in depends.around(second))
        loop = next(loops, None)
        overwrites = isinstance(first, ir.Load) and isinstance(second, ir.Store)
        ragged = loop is not None and not self._is_uniform(loop, group)
        # In a loop that all threads share, an iteration reads what the last wrote, which a second array would hide.
        if overwrites and (ragged or (loop is None and self._array.space == "global")):
            yield "read from one array and write to another"
        if ragged and overwrites:
            return
        if ragged:
            where = "give each access a loop of its own, and put {} between the two loops"
        elif loop and not any(is_barrier(node) and node.group == group for node in ir.walk(loop.body)):
            where = "put {} between the two and again at the end of the loop's body, where every thread reaches it"
        elif self._refusal.backwards:
            where = "put {} at the end of the loop's body, where every thread reaches it"
        elif overwrites and first.span.line == second.span.line:
            where = "read into a variable, and put {} between that and the write, where every thread reaches it"
        else:
            where = "put {} between the two, where every thread reaches it"
        if group == "grid":
            yield "make the two accesses in separate launches, one after the other"
        if group != "grid" or not self._kernel.cluster:
            hint = group == "block" and any(node.group == "warp" for node in self._barriers)
            yield where.format(f"`{group}.sync()`") + " (`warp.sync()` orders only the lanes of one warp)" * hint
        if group == "block" and any(node.barrier for node in self._barriers):
            yield "make the earlier before an `arrive()`, and the later after its `wait()`"
