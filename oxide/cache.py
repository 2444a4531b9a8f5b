"""The disk cache. It is only ever an optimisation: whatever goes wrong with it costs a recompile.

An entry is a BLAKE2b digest followed by its payload, written to a temporary file and renamed, so a reader sees
a whole entry or none, and a damaged one fails its digest. Past `LIMIT` bytes, those least recently used go.
"""

import contextlib
import os
import re
import threading
from _blake2 import blake2b  # The one in `hashlib`, whose import also loads OpenSSL.
from collections.abc import Callable

from oxide import config

LIMIT = 512 << 20
VERSIONS = r"v\d+\.\d+\.\d+[\w.+]*"
KINDS = "nvrtc|cpu|verdicts|tuning"
ENTRIES = r"[0-9a-f]{64}(\.\d+\.\d+\.tmp)?"
_DIGEST_SIZE = 32
_DISK_BLOCK = 4096
_SWEEPS = 16
"""How often the folder is measured while `LIMIT` bytes are written to it."""


def key(*parts: str | bytes) -> str:
    """A name for the entry that depends on exactly these parts, and on oxide's version."""
    digest = blake2b(digest_size=_DIGEST_SIZE)
    for part in (config.VERSION, *parts):
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()


def _path(kind: str, name: str) -> str:
    return os.path.join(config.cache_dir(), f"v{config.VERSION}", kind, name)


def _seal(name: str, payload: bytes) -> bytes:
    return blake2b(name.encode() + payload, digest_size=_DIGEST_SIZE).digest()


def load(kind: str, name: str) -> bytes | None:
    """The entry's payload, or `None` if it is absent, unreadable or damaged."""
    try:
        with open(_path(kind, name), "rb") as file:
            seal, payload = file.read(_DIGEST_SIZE), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(file.name)
    return payload if seal == _seal(name, payload) else None


def store(kind: str, name: str, payload: bytes) -> None:
    """Write an entry, if the folder allows it."""
    path = _path(kind, name)
    temporary = f"{path}.{os.getpid()}.{threading.get_ident()}.tmp"
    try:
        # Entries are machine code that gets loaded, so only their owner may write them.
        os.makedirs(config.cache_dir(), mode=0o700, exist_ok=True)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(temporary, "wb") as file:
            file.write((seal := _seal(name, payload)) + payload)
        os.replace(temporary, path)
        # The seal serves as a die, so that many short-lived processes share the sweeping without a tally.
        if int.from_bytes(seal[:4]) / 2**32 < _SWEEPS * max(len(payload), _DISK_BLOCK) / LIMIT:
            _sweep()
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def children(folder: str, pattern: str) -> list[os.DirEntry[str]]:
    """The folder may hold other things, so only what oxide names counts, and links are never followed."""
    if not os.path.isdir(folder):
        return []
    with os.scandir(folder) as found:
        return [child for child in found if re.fullmatch(pattern, child.name) and not child.is_symlink()]


def files(root: str) -> list[os.DirEntry[str]]:
    """The entries of every version of oxide."""
    kinds = [kind for version in children(root, VERSIONS) for kind in children(version.path, KINDS)]
    return [entry for kind in kinds for entry in children(kind.path, ENTRIES) if entry.is_file()]


def _sweep() -> None:
    """Keep the newest entries, and leave room for what is written before the next sweep."""
    found = []
    for entry in files(config.cache_dir()):
        with contextlib.suppress(OSError):  # Another process is sweeping too.
            found.append((entry.stat().st_mtime_ns, max(entry.stat().st_size, _DISK_BLOCK), entry.path))
    room = LIMIT * 3 // 4
    for _, size, path in sorted(found, reverse=True):
        if (room := room - size) < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)


def fetch(kind: str, name: str, build: Callable[[], bytes]) -> bytes:
    """The entry's payload, built and stored first if there is none."""
    payload = load(kind, name)
    if payload is None:
        payload = build()
        store(kind, name, payload)
    return payload
