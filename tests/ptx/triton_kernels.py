"""Launching the PTX that scripts/triton-fixtures made, as Triton's own launcher would."""

import functools
import json
import lzma
import re
from pathlib import Path

import ml_dtypes
import numpy as np

from oxide.ptx import tensor_maps
from tests.ptx.harness import launch

FOLDER = Path(__file__).with_name("triton")
DTYPES = {
    **{"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "fp64": np.float64},
    **{"i8": np.int8, "i32": np.int32, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2},
}
# Triton numbers the types of a tensor map as the GPU does, and the driver differently.
_DRIVER_TYPES = {8: 10, 9: 8, 10: 9}


class Fixture:
    def __init__(self, name):
        self.__dict__.update(json.loads(lzma.decompress((FOLDER / f"{name}.json.xz").read_bytes())))
        # In these two, many threads store one value to one word. That is harmless, but is a race to the sanitizer.
        if writers := {"specialised": "%tid.x", "cluster_sum": "%laneid"}.get(name):
            guard = (
                f"{{ .reg .b32 index; .reg .pred first; mov.b32 index, {writers}; setp.eq.b32 first, index, 0; @first"
            )
            self.ptx = re.sub(r"st\.shared\.b32 .*", lambda store: f"{guard} {store[0]} }}", self.ptx)

    def dtype(self, position):
        return np.dtype(DTYPES[re.search(r"[*<](\w+)", self.types[position])[1]])

    def __call__(self, grid, *arguments, ptx=None, **options):
        """An array is passed as a pointer or as a tensor map, whichever the kernel takes."""
        values, maps = [], iter(self.maps)
        for type, argument in zip(self.types, arguments, strict=True):
            values += _descriptor(argument, next(maps)) if type.startswith("tensordesc") else [argument]
        arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
        grid = (grid[0] * self.blocks_per_cluster, *grid[1:])
        # The last two parameters are scratch memory, which these kernels do not use.
        options |= {"entry": self.entry, "shared_bytes": self.shared_bytes, "arrays": arrays}
        launch(ptx or self.ptx, grid, self.threads, *values, 0, 0, **options)


def _descriptor(array, facts):
    type = _DRIVER_TYPES.get(facts["elem_type"], facts["elem_type"])
    geometry = array.shape[::-1], array.strides[-2::-1], facts["block_size"][::-1], [1] * array.ndim
    encoded = tensor_maps.encode(type, array.ndim, array.ctypes.data, *geometry, swizzle=facts["swizzle"])
    return [encoded, *array.shape, *(stride // array.itemsize for stride in array.strides)]


fixture = functools.cache(Fixture)
