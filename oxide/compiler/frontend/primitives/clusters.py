"""`ox.cluster`."""

from __future__ import annotations

from oxide.compiler.frontend import clusters
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.primitives.cooperation import OF_ANY_GROUP, Team, over
from oxide.compiler.frontend.promotion import as_index, present
from oxide.compiler.frontend.registry import primitive
from oxide.compiler.frontend.values import Value, View, describe, integer
from oxide.lang import cluster

primitive(cluster.size)(lambda frame: integer(clusters.size(frame.builder)))
primitive(cluster.block_rank)(lambda frame: integer(clusters.block_rank(frame.builder)))
for _name in ("sum", "min", "max", "reduce", "inclusive_scan", "exclusive_scan"):
    primitive(getattr(cluster, _name))(over("cluster", OF_ANY_GROUP[_name]))


@primitive(cluster.sync)
def _sync(frame: Frame) -> Value:
    clusters.require(frame.builder, "`cluster.sync()`")
    return Team(frame, "cluster").sync()


@primitive(cluster.shared)
def _shared(frame: Frame, array: Value, rank: Value) -> Value:
    b = frame.builder
    clusters.require(b, "`cluster.shared()`")
    view = present(b, array)
    # A device function that is checked by itself has arguments in the place of its caller's shared arrays.
    spaces = ("shared", "global") if b.entry.open_cluster else ("shared",)
    if not isinstance(view, View) or any(one.space not in spaces for one in view.arrays):
        fix = "pass a SharedArray or DynamicSharedArray itself, and index the result: cluster.shared(tile, rank)[i]"
        raise b.error("oxide-type", f"cluster.shared() needs a shared array, not {describe(view)}", fix)
    return view._replace(block=as_index(b, rank, "a block's rank"))
