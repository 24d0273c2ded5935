"""Tells what a file is from its first bytes, since a model's files go by many names."""

from typing import Literal

Kind = Literal["gguf", "safetensors", "lfs pointer", "html", "pickle", "other"]

HEAD = 64
"""The bytes that are enough to tell."""

_MISTAKES: dict[Kind, str] = {
    "lfs pointer": "is a Git LFS pointer, and not the file itself; run `git lfs pull` in its repository",
    "html": "is an HTML page, and not the file itself; download it again from an address with /resolve/ in it",
    "pickle": "is a pickle or a zip archive, which llmgw does not take; save the model as safetensors",
}


def kind_of(head: bytes) -> Kind:
    if head.startswith(b"GGUF"):
        return "gguf"
    # The header's length, which is far below 4 GiB, and the start of its JSON.
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        return "lfs pointer"
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "html"
    if head.startswith((b"PK\x03\x04", b"\x80\x02")):
        return "pickle"
    return "other"


def mistake(head: bytes, otherwise: str) -> str:
    """Says what a file is in place of the one that was wanted. It never quotes the file, which may be a secret."""
    return _MISTAKES.get(kind_of(head), otherwise)
