"""Where a build of an engine comes from."""

from dataclasses import dataclass

CPU = "cpu"
"""The name of a build that needs no GPU."""


@dataclass(frozen=True)
class CondaPackage:
    """A package on conda-forge."""

    name: str
    spec: str
    cuda: str | None = None
    """The version of CUDA that it is built for."""


@dataclass(frozen=True)
class ReleasedWheel:
    """A wheel that is published only among the files of a release on GitHub."""

    repository: str
    tag: str
    pattern: str
    """Of its file's name."""
    described_as: str
    torch_build: str
    """The folder of PyTorch's index that has torch for the same CUDA."""
    fix: str
    """For when the release has none."""


@dataclass(frozen=True)
class Wheels:
    """A wheel and all that it needs, with a Python and compilers of their own."""

    requirement: str
    prereleases: bool = False
    released: ReleasedWheel | None = None
    """Takes the place of the package index's wheel."""
