"""Which NVRTC to use, and loading it. Finding one loads nothing, so a run from the disk cache never pays for that.

It is loaded by its path, and not through cuda.bindings, which takes any copy that another library has loaded.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator

from oxide import cache, config
from oxide.errors import ToolchainError
from oxide.tuples import NamedTuple

MAJORS = (13, 12)
OLDEST = (12, 4)
INSTALL = {
    13: "pip install 'nvidia-cuda-nvrtc>=13.0.88,<14'",
    12: "pip install 'nvidia-cuda-nvrtc-cu12>=12.4' 'cuda-bindings>=12.9.4,<13'",
}
_WHEEL_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}
_HEADER_WHEELS = {13: ("cu13",), 12: ("cuda_runtime", "cuda_cccl", "cuda_nvcc")}


class Copy(NamedTuple):
    """An NVRTC on disk."""

    major: int
    path: str
    identity: str
    """For cache keys. It changes when the file is replaced."""


class Nvrtc(NamedTuple):
    """One that is loaded."""

    copy: Copy
    version: tuple[int, int]
    archs: tuple[int, ...]
    library: ctypes.CDLL


def _copy_at(major: int, path: str) -> Copy | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return Copy(major, os.path.abspath(path), f"{major}:{status.st_size}:{status.st_mtime_ns}")


def _toolkit_folders() -> Iterator[str]:
    yield os.path.join(sys.prefix, "lib")
    yield from filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    for home in filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")):
        yield os.path.join(home, "lib64")
    yield from (f"/usr/lib/{os.uname().machine}-linux-gnu", "/usr/lib64")


def _first(major: int, folders: Iterator[str]) -> Copy | None:
    return next(filter(None, (_copy_at(major, os.path.join(at, f"libnvrtc.so.{major}")) for at in folders)), None)


def _wheel(major: int) -> Copy | None:
    return _first(major, (os.path.join(entry, _WHEEL_FOLDERS[major]) for entry in sys.path))


def installed(major: int) -> Copy | None:
    """A wheel's, or else conda's or the CUDA toolkit's."""
    return _wheel(major) or _first(major, _toolkit_folders())


def header_folders() -> list[str]:
    """Where CUDA's and CCCL's headers are for the chosen NVRTC: in NVIDIA's wheels, else in a toolkit."""
    wheels = [os.path.join(entry, "nvidia", name) for entry in sys.path for name in _HEADER_WHEELS[chosen().major]]
    roots = [*wheels, os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"]
    candidates = [os.path.abspath(os.path.join(root, "include", inner)) for root in roots for inner in ("", "cccl")]
    return list(dict.fromkeys(filter(os.path.isdir, candidates)))


def driver_version() -> int | None:
    """Such as 12040 for CUDA 12.4, or `None` with no driver. Asking does not initialise CUDA."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if failed else version.value or None


@functools.cache
def chosen() -> Copy:
    """The newest whose cubins the driver can load. One serves every device, so the CPU device runs the GPU's code."""
    if major := config.nvrtc():
        if copy := installed(major):
            return copy
        raise ToolchainError(f"OXIDE_NVRTC is {major}, but NVRTC {major} is not installed; {INSTALL[major]}")
    # Only where there is a choice is the driver loaded.
    newer, older = _wheel(13), installed(12)
    if older and (driver_version() or 13000) < 13000:
        return older
    if copy := newer or _wheel(12) or installed(13) or older:
        return copy
    major = 12 if (driver_version() or 13000) < 13000 else 13
    raise ToolchainError(f"NVRTC is not installed; install it with: {INSTALL[major]}")


@functools.cache
def load() -> Nvrtc:
    major, path, _ = copy = chosen()
    numbers = ctypes.c_int(), ctypes.c_int()
    try:
        library = ctypes.CDLL(path)
        library.nvrtcVersion(*map(ctypes.byref, numbers))
        version = numbers[0].value, numbers[1].value
        name = "{}.{}".format(*version)
        if version < OLDEST:
            oldest = "{}.{}".format(*OLDEST)
            raise ToolchainError(f"{path} is NVRTC {name}, and oxide needs {oldest} or newer; {INSTALL[major]}")
        # NVRTC opens this by its bare name, and some releases do not look beside themselves.
        ctypes.CDLL(os.path.join(os.path.dirname(os.path.realpath(path)), f"libnvrtc-builtins.so.{name}"))
    except (OSError, AttributeError) as error:
        fix = f"reinstall it with: {INSTALL[major]} --force-reinstall"
        raise ToolchainError(f"NVRTC could not be loaded ({error}); {fix}") from None
    count = ctypes.c_int()
    library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    archs = (ctypes.c_int * count.value)()
    library.nvrtcGetSupportedArchs(archs)
    # The file may have been replaced since it was found.
    return Nvrtc(_copy_at(major, path) or copy, version, tuple(archs), library)


def supported_archs() -> tuple[int, ...]:
    """Such as 90 for `sm_90`, from the disk cache if it can."""
    entry = cache.fetch("nvrtc", cache.key(chosen().identity), lambda: " ".join(map(str, load().archs)).encode())
    return tuple(map(int, entry.split()))
