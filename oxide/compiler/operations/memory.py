"""One wide access to a run of neighbouring numbers, which is aligned to its whole size."""

from __future__ import annotations

from oxide.compiler.ir.schema import Intrinsic, Use, family, signature
from oxide.compiler.types import Scalar

_RUN = ("template <class T, int N> struct __align__(sizeof(T) * N) oxide_run { T at[N]; };",)
PAIR_ARCH = {Scalar.F16: 70, Scalar.BF16: 90, Scalar.F32: 90}
"""From which architecture one instruction can add to two neighbours atomically."""


def is_wide(row: Intrinsic) -> bool:
    return row.family in (wide_load, wide_store)


@family
def wide_load(kind: Scalar, length: int, wanted: tuple[int, ...], shared_row: bool = False) -> Intrinsic:
    """The results are the numbers at the `wanted` positions. `shared_row` says that each is a shared element."""
    run, unpack = f"oxide_run<{kind.stored}, {length}>", (f"{{r{k}}} = run.at[{at}];" for k, at in enumerate(wanted))
    # Only by axis does NVRTC 13.0 see that the loads of an unrolled loop are constant offsets from one address.
    code = f"{{{{ {run} run = *({run}*){'{by_axis0}' if shared_row else '{p0}'}; {' '.join(unpack)} }}}}"
    return Intrinsic("wide_load", signature((), [kind] * len(wanted)), code, places=(Use("reads"),), support=_RUN)


@family
def wide_store(kind: Scalar, length: int, shared_row: bool = False) -> Intrinsic:
    run, pack = f"oxide_run<{kind.stored}, {length}>", ", ".join(f"{{{k}}}" for k in range(length))
    # In shared memory NVRTC believes only the alignment that it can see in the address's own arithmetic.
    position = f"(u32)({{p0}} - {{array0}}) / (u32)(sizeof({run}) / sizeof *{{array0}})"
    target = f"(({run}*){{array0}})[{position}]" if shared_row else f"*({run}*){{p0}}"
    code = f"{target} = {run}{{{{{pack}}}}}"
    return Intrinsic("wide_store", signature([kind] * length), code, places=(Use("writes"),), support=_RUN)


@family
def add_pair(kind: Scalar) -> Intrinsic:
    """Two relaxed atomic adds to global memory, which are one instruction if they make an aligned run."""

    def red(form: str, address: str, operand: str, inputs: str) -> str:
        instruction = f"red.relaxed.gpu.global.add.{form} [%0], {operand};"
        return f'asm volatile("{instruction}" :: "l"(__cvta_generic_to_global({address})), {inputs} : "memory");'

    if kind is Scalar.F32:
        both = red("v2.f32", "p", "{%1, %2}", '"f"(x), "f"(y)')
        singly = [red("f32", at, "%1", f'"f"({value})') for at, value in ("px", "qy")]
    else:
        both = red(f"noftz.{kind}x2", "p", "%1", '"r"(x | (u32)y << 16)')
        singly = [red(f"noftz.{kind}", at, "%1", f'"h"({value})') for at, value in ("px", "qy")]
    name, held = f"oxide_add_pair_{kind}", kind.stored
    source = (
        f"__device__ __forceinline__ void {name}({held}* p, {held}* q, {held} x, {held} y) {{\n"
        f"  if (q == p + 1 && (u64)p % {2 * kind.size} == 0) {{ {both} }}\n"
        f"  else {{ {' '.join(singly)} }}\n}}"
    )
    code, places = f"{name}(({held}*){{p0}}, ({held}*){{p1}}, {{0}}, {{1}})", (Use("writes", "global"),) * 2
    return Intrinsic(
        "add_pair", signature([kind] * 2), code, places=places, min_arch=PAIR_ARCH[kind], support=(source,)
    )
