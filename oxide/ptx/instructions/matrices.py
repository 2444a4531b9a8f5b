"""The tensor cores' instructions. A thread only suspends; `c/hardware` works on its warp's registers in the frame."""

from oxide.ptx.instructions.memory import locate, take_space
from oxide.ptx.operation import PtxOperation, Translator
from oxide.ptx.steps import MatrixOp, Wgmma
from oxide.ptx.syntax import SIZES, Group, Operand, Register

_BYTES, _FLOAT8 = ("s8", "u8"), ("e4m3", "e5m2")
"""Each type of either pair can be multiplied by the other."""
_FACTOR_SIZES = SIZES | dict.fromkeys(_FLOAT8, 1)
# For each type of operand: its accumulators, and the shapes of `mma`.
_ACCUMULATORS = {
    "f16": ("f32", "f16"),
    "bf16": ("f32",),
    "tf32": ("f32",),
    **dict.fromkeys(_BYTES, ("s32",)),
    **dict.fromkeys(_FLOAT8, ("f32",)),
    "f64": ("f64",),
}
_SHAPES = {
    **dict.fromkeys(("f16", "bf16"), ("m16n8k8", "m16n8k16")),
    **dict.fromkeys(_BYTES, ("m8n8k16", "m16n8k16", "m16n8k32")),
    **dict.fromkeys(_FLOAT8, ("m16n8k32",)),
    "tf32": ("m16n8k4", "m16n8k8"),
    "f64": ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"),
}


def _in_frame(operation: PtxOperation, operand: Operand, type: str, written: bool = False) -> str:
    """The name of a register of exactly this size that holds the operand."""
    if not isinstance(operand, Register) or SIZES[operand.type] != SIZES[type]:
        if written:
            raise operation.error(f"needs .{type} registers for its results")
        value, operand = operation.read(operand, type), Register("an operand", type)
        operation.write(operand, type, value)
    return operation.activation.register(operand)


def _fragment(
    operation: PtxOperation, operand: Operand, count: int, type: str = "b32", written: bool = False
) -> tuple[str, ...]:
    return tuple(_in_frame(operation, element, type, written) for element in operation.elements(operand, count))


def _types(operation: PtxOperation) -> tuple[str, str, str]:
    """Those of D, A and B."""
    d, a = operation.require("f32", "f16", "s32", "f64"), operation.require(*_ACCUMULATORS)
    if d not in _ACCUMULATORS[a]:
        raise operation.error(f"cannot accumulate .{a} in .{d}")
    return d, a, operation.require(*(_BYTES if a in _BYTES else _FLOAT8 if a in _FLOAT8 else (a,)))


def _fields(operation: PtxOperation, d: str, a: str, b: str, m: int, n: int, k: int) -> str:
    saturates = int(d == "s32" and bool(operation.take("satfinite")))
    types = f".a = TYPE_{a.upper()}, .b = TYPE_{b.upper()}, .d = TYPE_{d.upper()}"
    return f"{types}, .m = {m}, .n = {n}, .k = {k}, .saturates = {saturates}"


def _multiply(operation: PtxOperation) -> None:
    operation.require_all("sync", "aligned")
    if operation.require("row", "col") != "row" or operation.require("row", "col") != "col":
        raise operation.error("needs the layouts .row.col")
    d, a, b = _types(operation)
    operation.require(d)
    if d == "f64":
        operation.take("rn")
    m, k = map(int, operation.require(*_SHAPES[a])[1:].split("n8k"))
    operation.arity(4)
    word = "b64" if d == "f64" else "b32"
    # In registers for each lane.
    parts, results = k * _FACTOR_SIZES[a] // (4 * SIZES[word]), m // 8 if d == "f16" else m // 4
    counts = (parts * m // 8, parts, results)
    reads = [_fragment(operation, *source, word) for source in zip(operation.operands[1:], counts, strict=True)]
    writes = _fragment(operation, operation.operands[0], results, word, written=True)
    fields = _fields(operation, d, a, b, m, 8, k)
    operation.suspend_for("SITE_MATRIX", MatrixOp("MATRIX_MMA", fields, writes, sum(reads, ())))


def _move_rows(operation: PtxOperation) -> None:
    """`ldmatrix` and `stmatrix`. To a monitor, each row is an access by the lane that gives its address."""
    operation.require_all("sync", "aligned", "m8n8", "b16")
    operation.arity(2)
    loads, count = operation.opcode == "ldmatrix", int(operation.require("x1", "x2", "x4")[1])
    registers, place = operation.operands if loads else operation.operands[::-1]
    fragment = _fragment(operation, registers, count, written=loads)
    space = take_space(operation, "shared", "shared::cta")
    operation.emit(f"if (lane < {8 * count}) {{")
    address = locate(operation, place, space, 16, "READS" if loads else "WRITES", "", wide=True)
    operation.emit(f"warp->operands[0][lane] = {address}; warp->operands[1][lane] = {address} >> 32; }}")
    fields = f".transposes_a = {int(bool(operation.take('trans')))}"
    matrix = (
        MatrixOp("MATRIX_LOAD", fields, writes=fragment) if loads else MatrixOp("MATRIX_STORE", fields, reads=fragment)
    )
    operation.suspend_for("SITE_MATRIX", matrix._replace(amount=count))


def _transpose(operation: PtxOperation) -> None:
    operation.require_all("sync", "aligned", "m8n8", "trans", "b16")
    operation.arity(2)
    reads = _fragment(operation, operation.operands[1], 1)
    writes = _fragment(operation, operation.operands[0], 1, written=True)
    operation.suspend_for("SITE_MATRIX", MatrixOp("MATRIX_TRANSPOSE", "", writes, reads))


def _warpgroup_multiply(operation: PtxOperation) -> None:
    d, a, b = _types(operation)
    k = 32 // _FACTOR_SIZES[a]
    widths = [n for n in range(8, 257, 8) if d != "s32" or n < 32 or n % 16 == 0]
    shape = operation.take(*(f"m64n{n}k{k}" for n in widths))
    if not shape or d == "f64":
        raise operation.error(f"does not have a shape that .{a} allows")
    n = int(shape[4:].partition("k")[0])
    in_registers = len(operation.operands) > 1 and isinstance(operation.operands[1], Group)
    sign_count, transpose_count = 0 if d == "s32" else 2, 2 - in_registers if _FACTOR_SIZES[a] == 2 else 0
    operation.arity(4 + sign_count + transpose_count)
    results, left, right, adds, *options = operation.operands
    signs = [operation.immediate(sign, (1, -1), "scales of 1 or -1") for sign in options[:sign_count]]
    flips = [0, 0, *(operation.immediate(flip, (0, 1), "transpositions of 0 or 1") for flip in options[sign_count:])]

    writes = _fragment(operation, results, n // 4 if d == "f16" else n // 2, written=True)
    a_registers = _fragment(operation, left, 4) if in_registers else (_in_frame(operation, left, "b64"),)
    flag = Register("whether to add", "b64")
    operation.write(flag, "b64", operation.read(adds, "pred"))
    reads = (*writes, *a_registers, _in_frame(operation, right, "b64"), _in_frame(operation, flag, "b64"))
    row = operation.add_access("READS | IN_SHARED | OF_ASYNC_PROXY", 16, agent="AGENT_WARPGROUP")
    fields = (
        f"{_fields(operation, d, a, b, 64, n, k)}, .access = {row}, .a_in_registers = {int(in_registers)}, "
        f".negates = {signs.count(-1) % 2}, .transposes_a = {flips[-2]}, .transposes_b = {flips[-1]}"
    )
    product = Wgmma(row, a_registers if in_registers else ())
    operation.suspend_for("SITE_WARPGROUP", MatrixOp("MATRIX_WGMMA", fields, writes, reads, product=product))


def _warpgroup(operation: PtxOperation) -> None:
    action = operation.require("mma_async", "fence", "commit_group", "wait_group")
    operation.require_all("sync", "aligned")
    if action == "mma_async":
        return _warpgroup_multiply(operation)
    operation.arity(int(action == "wait_group"))
    groups = [operation.immediate(count, range(64), "a count of groups below 64") for count in operation.operands]
    operation.suspend_for(
        "SITE_MATRIX", MatrixOp(f"MATRIX_{action.removesuffix('_group').upper()}", amount=sum(groups))
    )


TRANSLATORS: dict[str, Translator] = {
    "mma": _multiply,
    **dict.fromkeys(("ldmatrix", "stmatrix"), _move_rows),
    "movmatrix": _transpose,
    "wgmma": _warpgroup,
}
