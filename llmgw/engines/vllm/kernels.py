"""The kernels that vLLM must be told to use, because its own choice would need a download."""

from llmgw.proto.models import Profile
from llmgw.proto.weights import Weights


def offline_args(weights: Weights, profile: Profile, capability: str | None) -> list[str]:
    return []
