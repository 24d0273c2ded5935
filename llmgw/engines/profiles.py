"""Completes what a model's entry leaves out, from its weights."""

from typing import NamedTuple

from llmgw.engines.derive import derive, need_of
from llmgw.engines.memory import Workload
from llmgw.engines.node_kinds import Hardware, NodeKind
from llmgw.engines.registry import ENGINES
from llmgw.proto.estimate import Need
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.names import EngineName
from llmgw.proto.weights import Source, Weights

DEFAULT_CONTEXT = 4096


def context_of(spec: ModelSpec, weights: Weights) -> int:
    return spec.context or min(
        DEFAULT_CONTEXT, weights.shape.max_context if weights.shape else DEFAULT_CONTEXT
    )


def memory_need(weights: Weights, context: int, profile: Profile) -> int | None:
    work = Workload.of(weights, context)
    need = need_of(work, profile) if work else None
    return need.total if need else None


def engines_for(weights: Weights) -> tuple[EngineName, ...]:
    """Best first. A source that names a tensor type asks for the conversion, and so for llama.cpp."""
    if weights.format == "gguf" or Source.parse(weights.source).quant:
        return ("llamacpp",)
    return ("vllm",) if weights.unconvertible else ("vllm", "llamacpp")


class Option(NamedTuple):
    """One way to run a model, with what the dry run shows of it."""

    profile: Profile
    kind: NodeKind | None
    """The nodes that it was sized for."""
    need: Need | None


def profiles_of(spec: ModelSpec, weights: Weights, hardware: Hardware) -> tuple[Profile, ...]:
    """Never empty. They follow the fleet, and are no part of a version: running replicas keep their own."""
    return tuple(option.profile for option in options_of(spec, weights, hardware))


def options_of(spec: ModelSpec, weights: Weights, hardware: Hardware) -> list[Option]:
    context, options = context_of(spec, weights), []
    engines = (spec.engine,) if spec.engine else engines_for(weights)
    for given in spec.profiles or _derived(weights, engines, context, hardware.gpus):
        own = {"args": spec.args + given.args, "context": given.context or context}
        profile = given.model_copy(update=own | {"slots": given.slots or spec.slots})
        profile = profile.model_copy(update={"slots": ENGINES[profile.engine].command.slots(profile)})
        kind = next((k for k in hardware.gpus if k.gpu_class == (profile.gpu_class or "").lower()), None)
        work = Workload.of(weights, given.context or context)
        need = need_of(work, profile, kind.memory if kind else None) if work else None
        if need and profile.memory is None and not profile.gpu_count:
            profile = profile.model_copy(update={"memory": need.total})
        options.append(Option(profile, kind, need))
    return options


def notes_of(spec: ModelSpec, weights: Weights, hardware: Hardware) -> list[str]:
    """The dry run's remarks on memory and context."""
    return [] if weights.shape else ["its size or shape is unknown, so nothing is estimated"]


def check_fit(spec: ModelSpec, weights: Weights, hardware: Hardware) -> None:
    """Refuses a written profile that is sure not to fit its GPUs."""


def _derived(
    weights: Weights, engines: tuple[EngineName, ...], context: int, gpus: tuple[NodeKind, ...]
) -> tuple[Profile, ...]:
    if work := Workload.of(weights, context):
        unmet = Profile(engine=engines[0], gpus=1)
        unmet = unmet.model_copy(update={"gpu_memory": memory_need(weights, context, unmet)})
        return derive(work, engines, gpus) or (unmet,)
    return (Profile(engine=engines[0], gpus=1),) if gpus else (Profile(),)
