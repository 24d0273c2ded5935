"""How many requests a replica works on at a time."""

from llmgw.engines.arguments import BATCHING_SLOTS
from llmgw.engines.registry import ENGINES
from llmgw.proto.models import ModelSpec, Profile
from llmgw.util.errors import BadInput

BATCHING_TARGET = 32
"""A batching engine slows down long before it is full."""


def slots(spec: ModelSpec, profile: Profile) -> int:
    return engine_slots(profile) if spec.slots is None else spec.slots


def engine_slots(profile: Profile) -> int:
    try:
        return ENGINES[profile.engine].command.slots(profile)
    except BadInput:
        # One model's flags must not keep the table of all from being built.
        return BATCHING_SLOTS


def default_target(spec: ModelSpec, profiles: list[Profile]) -> int:
    """For scaling, from the profiles that its replicas run, if it has any yet."""
    return min([BATCHING_TARGET, *(slots(spec, profile) for profile in profiles or spec.profiles)])
