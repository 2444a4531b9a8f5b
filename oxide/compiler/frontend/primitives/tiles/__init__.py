"""`ox.tiles`. Importing the modules registers their handlers."""

from oxide.compiler.frontend.primitives.tiles import elementwise, pipelines, products, transfers

__all__ = ["elementwise", "pipelines", "products", "transfers"]
