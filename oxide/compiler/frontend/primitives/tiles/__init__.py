"""`ox.tiles`. Importing the modules registers their handlers."""

from oxide.compiler.frontend.primitives.tiles import (
    elementwise,
    nibbles,
    pipelines,
    products,
    reductions,
    schedules,
    transfers,
)

__all__ = ["elementwise", "nibbles", "pipelines", "products", "reductions", "schedules", "transfers"]
