"""How many requests a replica works on at a time."""

from llmgw.engines.launch import common, llamacpp
from llmgw.proto.errors import BadInput
from llmgw.proto.models import ModelSpec, Profile

_FLAGS = {"vllm": ("--max-num-seqs",), "sglang": ("--max-running-requests",)}
BATCHING_SLOTS = 256
"""vLLM's default on all but the largest GPUs. Past it, requests wait where keys take turns, not in the engine."""
BATCHING_TARGET = 32
"""A batching engine slows down long before it is full."""


def slots(spec: ModelSpec, profile: Profile) -> int:
    return engine_slots(profile) if spec.slots is None else spec.slots


def engine_slots(profile: Profile) -> int:
    if profile.engine == "llamacpp":
        return llamacpp.slots(profile)
    try:
        return common.number_in(profile, _FLAGS[profile.engine]) or BATCHING_SLOTS
    except BadInput:
        # The engine judges its own flags. One model's must not keep the table of all from being built.
        return BATCHING_SLOTS


def default_target(spec: ModelSpec, profiles: list[Profile]) -> int:
    """For scaling, from the profiles that its replicas run, if it has any yet."""
    return min([BATCHING_TARGET, *(slots(spec, profile) for profile in profiles or spec.profiles)])
