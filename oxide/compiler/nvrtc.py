"""CUDA C++ to PTX and cubin, through NVRTC and the disk cache. A cache hit never loads NVRTC."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from oxide import cache
from oxide.errors import ArgumentError, ToolchainError
from oxide.tuples import NamedTuple

if TYPE_CHECKING:
    from oxide.toolkit import Nvrtc

# `--fmad=false` leaves fusion to the code generator, so that both devices round alike. `-lineinfo` carries Python's
# lines and changes no instruction.
_OPTIONS = ("--fmad=false", "-lineinfo", "-std=c++17", "-minimal", "--ptxas-options=-v")
_HAS_OWN_CACHE = (12, 9)
"""From this version on, NVRTC initialises the driver unless it is given `--no-cache`, which earlier ones refuse."""
_INVALID_OPTION, _COMPILATION = 5, 6


class Image(NamedTuple):
    ptx: str
    cubin: bytes
    """Empty for a virtual architecture such as `compute_90`."""
    log: str = ""
    """What the assembler said, if it ran. `ptxas` reads it."""


class Rejected(ToolchainError):
    """NVRTC ran, and refused the source."""

    @property
    def log(self) -> str:
        return str(self).partition("\n")[2]


def arch_number(arch: str) -> int:
    """90 for `sm_90`, `sm_90a` and `compute_90`."""
    if not isinstance(arch, str) or not (match := re.fullmatch(r"(?:sm|compute)_([0-9]{2,3})[af]?", arch)):
        raise ArgumentError(f"{arch!r} is not a GPU architecture; write one such as 'sm_80' or 'sm_90'")
    return int(match[1])


def real(arch: str) -> str:
    return arch.replace("compute_", "sm_")


def virtual(arch: str) -> str:
    return arch.replace("sm_", "compute_")


def compile_cuda(source: str, arch: str, options: Sequence[str] = ()) -> Image:
    """Compile for `sm_NN` (PTX and cubin) or `compute_NN` (PTX alone). `options` replace the usual ones."""
    from oxide import toolkit

    arch_number(arch)
    # Headers need the declarations that `-minimal` leaves out.
    includes = any(option.startswith("-I") for option in options)
    # NVRTC 12 refuses an option that is given twice.
    replaced = {option.partition("=")[0] for option in options} | ({"-minimal"} if includes else set())
    flags = (f"-arch={arch}", *(flag for flag in _OPTIONS if flag.partition("=")[0] not in replaced), *options)
    entry = cache.load("nvrtc", cache.key(toolkit.chosen().identity, source, *flags))
    if entry is None:
        nvrtc = toolkit.load()
        entry = _run(nvrtc, source, arch, flags)
        cache.store("nvrtc", cache.key(nvrtc.copy.identity, source, *flags), entry)
    ptx, log, cubin = entry.split(b"\0", 2)
    return Image(ptx.decode(), cubin, log.decode())


def version() -> tuple[int, int]:
    """Load NVRTC and return its major and minor version."""
    from oxide import toolkit

    return toolkit.load().version


def _run(nvrtc: Nvrtc, source: str, arch: str, flags: Sequence[str]) -> bytes:
    if arch_number(arch) not in nvrtc.archs:
        known = ", ".join(f"sm_{number}" for number in nvrtc.archs)
        raise ArgumentError("NVRTC {}.{} cannot compile for {}; it knows {}".format(*nvrtc.version, arch, known))
    library, program = nvrtc.library, ctypes.c_void_p()

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        if not size.value:
            return b""
        getattr(library, f"nvrtcGet{kind}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    given = [flag.encode() for flag in (*flags, *["--no-cache"] * (nvrtc.version >= _HAS_OWN_CACHE))]
    status = library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        status = status or library.nvrtcCompileProgram(program, len(given), (ctypes.c_char_p * len(given))(*given))
        log = output("ProgramLog").replace(b"\0", b"").decode(errors="replace")
        if status:
            library.nvrtcGetErrorString.restype = ctypes.c_char_p
            by_source = status == _COMPILATION or (status == _INVALID_OPTION and "gpu-architecture" not in log)
            name = library.nvrtcGetErrorString(status).decode()
            raise (Rejected if by_source else ToolchainError)(f"NVRTC failed with {name}:\n{log}")
        assembler = "".join(line for line in log.splitlines(keepends=True) if line.startswith("ptxas"))
        return b"\0".join([output("PTX").rstrip(b"\0"), assembler.encode(), output("CUBIN")])
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
