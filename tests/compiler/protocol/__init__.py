"""An exhaustive check of the barrier protocols that pipelines are lowered to."""
