"""What the tests of pipelines share."""

import numpy as np

import oxide as ox

_rng = np.random.default_rng(0)


def whole(*shape, dtype=np.float16):
    """Small whole numbers, whose products add exactly in any order."""
    return _rng.integers(-3, 4, shape).astype(dtype)


def patch(array, top, left, rows, columns):
    """A rectangle of an array that is surrounded by zeros."""
    out = np.zeros((rows, columns), array.dtype)
    down, across = (np.flatnonzero([0 <= first + k < length for k in range(side)]) for first, side, length in
                    zip((top, left), (rows, columns), array.shape, strict=True))  # fmt: skip
    if len(down) and len(across):
        out[np.ix_(down, across)] = array[np.ix_(down + top, across + left)]
    return out


def run(launch, *arguments, arch="sm_90"):
    """Launch under the sanitizer, and say which of the hardware's means the code uses."""
    with ox.Device("cpu", arch=arch, sanitize=True):
        launch(*arguments)
        return means(launch.compile(*arguments, arch=arch))


def means(compiled):
    signs = {"multicast": ".multicast", "bulk store": ".global.shared::cta.bulk_group", "wgmma": "wgmma.mma_async"}
    found = {name for name, sign in signs.items() if sign in compiled.ptx}
    # A block that fills its own stages ends each pipeline's barriers.
    return found | ({"producer"} if "mbarrier.init" in compiled.ptx and "mbarrier.inval" not in compiled.ptx else set())
