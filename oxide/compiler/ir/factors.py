"""Which threads hold the factors of a product."""

from __future__ import annotations

import math

from oxide.compiler.ir.layouts import Digit, RegisterLayout, fragments


def left_factor(product: RegisterLayout, depth: int) -> RegisterLayout:
    """Each warp has the whole depth of its rows. So where warps split the product's columns, they hold copies."""
    by_rows, *others = product.warps
    copies = [Digit(math.prod(digit.base for digit in others), 0, 0)] if others else []
    return fragments(product.shape[0], depth, by_rows.base)._replace(warps=(by_rows, *copies))
