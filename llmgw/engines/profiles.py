"""Completes what a model's entry leaves out, from its weights."""

from llmgw.engines.derive import CPU_LIMIT, derive, need_of
from llmgw.engines.memory import Workload
from llmgw.engines.node_kinds import NodeKind
from llmgw.engines.registry import ENGINES
from llmgw.proto.errors import BadInput, Refused
from llmgw.proto.estimate import Estimate, ProfileEstimate
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.names import EngineName
from llmgw.proto.readable import format_size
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


def check_profiles(spec: ModelSpec) -> None:
    for profile in spec.profiles:
        ENGINES[profile.engine].command.check(spec, profile)


def check_context(spec: ModelSpec, weights: Weights) -> None:
    if spec.context and weights.shape and spec.context > weights.shape.max_context:
        raise BadInput(
            f"`context` is {spec.context}, but the model was trained for {weights.shape.max_context} tokens; "
            "use that or less"
        )


def check_engines(spec: ModelSpec, weights: Weights, gpus: tuple[NodeKind, ...]) -> None:
    """Refuses a model whose weights its engines cannot load."""
    named = {profile.engine for profile in spec.profiles}
    if weights.unconvertible and "llamacpp" in named:
        raise Refused(weights.unconvertible)
    if weights.unconvertible and not named and not gpus:
        raise Refused(f"{weights.unconvertible}. vLLM needs no conversion, but no node has a GPU")
    if weights.format == "gguf" and (others := sorted(named - {"llamacpp"})):
        raise BadInput(f"its weights are GGUF, and {others[0]} needs safetensors; write `engine: llamacpp`")
    if weights.format == "safetensors" and weights.shape is None and not named:
        raise BadInput(
            "its config.json does not give the layers and heads under names that llmgw knows, so its memory "
            "cannot be estimated; give it `profiles`, such as [{engine: vllm, gpus: 1}]"
        )


def engines_for(weights: Weights) -> tuple[EngineName, ...]:
    """Best first. A source that names a tensor type asks for the conversion, and so for llama.cpp."""
    if weights.format == "gguf" or Source.parse(weights.source).quant:
        return ("llamacpp",)
    return ("vllm",) if weights.unconvertible else ("vllm", "llamacpp")


def profiles_of(spec: ModelSpec, weights: Weights, gpus: tuple[NodeKind, ...] = ()) -> tuple[Profile, ...]:
    """Never empty. They follow the fleet, and are no part of a version: running replicas keep their own."""
    context = context_of(spec, weights)

    def complete(profile: Profile) -> Profile:
        if profile.memory is not None or profile.gpu_count:
            return profile
        return profile.model_copy(update={"memory": memory_need(weights, context, profile)})

    chosen = spec.profiles or _derived(weights, context, gpus) or [_unmet(weights, context)]
    return tuple(map(complete, chosen))


def _derived(weights: Weights, context: int, gpus: tuple[NodeKind, ...]) -> tuple[Profile, ...]:
    if work := Workload.of(weights, context):
        return derive(work, engines_for(weights), gpus)
    return (Profile(engine=engines_for(weights)[0], gpus=1),) if gpus else (Profile(),)


def _unmet(weights: Weights, context: int) -> Profile:
    """What the model would take of one GPU, so that the planner can say what each node lacks."""
    profile = Profile(engine=engines_for(weights)[0], gpus=1)
    return profile.model_copy(update={"gpu_memory": memory_need(weights, context, profile)})


def estimate(spec: ModelSpec, weights: Weights, gpus: tuple[NodeKind, ...]) -> Estimate:
    context, profiles = context_of(spec, weights), profiles_of(spec, weights, gpus)
    work, entries, notes = Workload.of(weights, context), [], []
    for profile in profiles:
        sizes = [kind.memory for kind in gpus if kind.gpu_class == (profile.gpu_class or "").lower()]
        need = need_of(work, profile, max(sizes, default=None)) if work else None
        entries.append(ProfileEstimate(profile=profile, need=need))
        given = profile.gpu_memory if profile.gpu_count else profile.memory
        if spec.profiles and need and given is not None and given < need.total:
            notes.append(f"profile {len(entries)} reserves {format_size(given)}, less than the estimate")
    if work is None:
        notes.append("its size or shape is unknown, so nothing is estimated")
    if not spec.profiles:
        if not _derived(weights, context, gpus):
            notes.append("no GPU node has both its engine and the memory; lower `context`, or add one")
        if "llamacpp" in engines_for(weights) and all(profile.gpu_count for profile in profiles):
            notes.append(
                f"in a fleet with GPUs, only weights of up to {format_size(CPU_LIMIT)} fall back to the CPU; "
                "`profiles: [{gpus: 0}]` runs it there"
            )
    return Estimate(
        task=weights.task, context=context, derived=not spec.profiles, profiles=entries, notes=notes
    )
