"""Reads why an engine failed from its log."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KnownFailure:
    words: str
    """What the log holds when this is the cause."""
    fix: str


_COMPILER = (
    "it compiles GPU kernels as it starts; install a C compiler on the node (build-essential, or gcc-c++)"
)
_TOOLKIT = "it compiles GPU kernels as it starts; install the CUDA toolkit at /usr/local/cuda on the node"
OF_TORCH = (
    KnownFailure("Failed to find C compiler", _COMPILER),
    KnownFailure("No working C++ compiler", _COMPILER),
    KnownFailure(
        "Python.h: No such file", "its Python lacks the header files; install python3-dev on the node"
    ),
    KnownFailure("Could not find nvcc", _TOOLKIT),
)
