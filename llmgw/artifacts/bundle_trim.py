"""Cuts a prefix down to what runs llmgw, and frees it of the folder that it was installed in."""

import re
import struct
from pathlib import Path

from llmgw.artifacts.bundle_source import SITE
from llmgw.util.files import remove

_STDLIB = SITE.rpartition("/")[0]
_KEPT = {"": {"bin", "lib", "ssl"}, "bin": {"python", "python3", "python3.12", "uv"}, "ssl": {"cacert.pem"}}
_UNUSED = [
    *(f"{_STDLIB}/{name}" for name in ("config-*", "ensurepip", "idlelib", "lib2to3", "pydoc_data", "test")),
    *(f"{_STDLIB}/{name}" for name in ("tkinter", "turtle*", "*.orig")),
    *(f"{_STDLIB}/lib-dynload/{name}" for name in ("_tkinter*", "_test*", "_ctypes_test*", "xx*", "_xx*")),
    # The scripts name the Python that installed them, and RECORD holds their digests.
    *(f"{SITE}/{name}" for name in ("bin", ".lock", "*.dist-info/RECORD", "numpy/**/tests")),
    *(f"{SITE}/**/*.{kind}" for kind in ("a", "c", "cpp", "h", "pxd", "pyi", "pyx", "rs")),
    f"{SITE}/temporalio/bridge/sdk-core",
    "**/__pycache__",
]
_ELF = b"\x7fELF\x02\x01"  # 64-bit and little-endian, as both platforms are.


def trim(prefix: Path) -> None:
    for folder, kept in _KEPT.items():
        for path in list((prefix / folder).iterdir()):
            if path.name not in kept:
                remove(path)
    for pattern in _UNUSED:
        for path in list(prefix.glob(pattern)):
            remove(path)
    _drop_unused_libraries(prefix)
    for path in list(prefix.rglob("*")):
        if path.is_file() and not path.is_symlink() and not path.is_relative_to(prefix / SITE):
            content = path.read_bytes()
            if (changed := _relocated(_stripped(content), bytes(prefix))) != content:
                mode = path.stat().st_mode
                path.unlink()  # It is a hard link into the cache.
                path.write_bytes(changed)
                path.chmod(mode)


def _drop_unused_libraries(prefix: Path) -> None:
    """Keeps each library whose name a kept program holds, which covers dlopen as well as linking."""
    unused = {path.name: path for path in (prefix / "lib").iterdir() if path != prefix / _STDLIB}
    pending = [prefix / "bin/python3.12", *(prefix / _STDLIB).rglob("*.so*")]
    while pending:
        path = pending.pop()
        if path.is_symlink():
            names = [path.readlink().name]
        else:
            content = path.read_bytes() if path.is_file() else b""
            names = [name.decode() for name in re.findall(rb"lib[\w+.-]{1,40}\.so[.0-9]*(?=\0)", content)]
        pending += [unused.pop(name) for name in names if name in unused]
    for path in unused.values():
        remove(path)


def _stripped(content: bytes) -> bytes:
    """A program less its debugging data, which lies past all that is loaded. strip knows one architecture."""
    if not content.startswith(_ELF):
        return content
    (table,), (size, count) = struct.unpack_from("<Q", content, 32), struct.unpack_from("<HH", content, 54)
    segments = [struct.unpack_from("<8xQ16xQ", content, table + index * size) for index in range(count)]
    if not segments:
        return content
    kept = bytearray(content[: max(table + count * size, *map(sum, segments))])
    kept[40:48], kept[60:64] = bytes(8), bytes(4)  # The header's mention of the sections.
    return bytes(kept)


def _relocated(content: bytes, prefix: bytes) -> bytes:
    """Root on a node must not read OpenSSL's settings from a path that may be some user's there."""
    if not content.startswith(_ELF):
        return content.replace(prefix, b"/usr")
    return re.sub(
        re.escape(prefix) + rb"[^\0]*",
        lambda text: text[0].replace(prefix, b"/usr").ljust(len(text[0]), b"\0"),
        content,
    )
