"""`ox.tiles`. Importing the modules registers their handlers."""

from oxide.compiler.frontend.primitives.tiles import elementwise, pipelines, products, reductions, schedules, transfers

__all__ = ["elementwise", "pipelines", "products", "reductions", "schedules", "transfers"]
