"""Which GGUF architectures each build of llama.cpp can load."""

import tomllib
from collections.abc import Collection
from functools import cache
from importlib.resources import files

from llmgw.engines.known_models import TABLE
from llmgw.engines.llamacpp.builds import DEFAULT_VERSION
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Weights

_FIRST_REAL_BUILD = 1000
"""A build that was made without the git history calls itself 0 or 1."""


@cache
def known_by_build() -> dict[int, frozenset[str]]:
    """It has the default build, and the newest that is published for CUDA."""
    table = tomllib.loads(files("llmgw.engines.llamacpp").joinpath(TABLE).read_text())
    return {int(build): frozenset(names) for build, names in table["names"].items()}


def _lacks(version: str, architecture: str) -> bool:
    """Builds only gain architectures, so a build surely lacks what a later one does."""
    number = version.removeprefix("<=").removeprefix("b")
    if not number.isdecimal() or int(number) < _FIRST_REAL_BUILD:
        return False
    return any(
        build >= int(number) and architecture not in names for build, names in known_by_build().items()
    )


def refusal(spec: ModelSpec, weights: Weights, versions: Collection[str]) -> str | None:
    if weights.unconvertible or weights.shape is None:
        return weights.unconvertible
    architecture, running = weights.shape.architecture, sorted(versions or [DEFAULT_VERSION])
    if not all(_lacks(version, architecture) for version in running):
        return None
    having = [build for build, names in known_by_build().items() if architecture in names]
    newer = f"build {min(having)}, which has it" if having else "a newer build"
    return (
        f"llama.cpp {' and '.join(running)} lacks the architecture {architecture}; give the nodes {newer} "
        "(`engines` in server.yaml, or `llamacpp_bin` in agent.yaml), or use the model's safetensors with vLLM"
    )
