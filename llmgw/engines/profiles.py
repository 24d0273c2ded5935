"""Completes what a model's entry leaves out, from its weights and the fleet's hardware."""

from functools import lru_cache

from llmgw.engines import arguments, fitting, memory_notes, written
from llmgw.engines.builds import runs_on_cpu
from llmgw.engines.derive import derive, unmet
from llmgw.engines.fitting import SHORT_CONTEXT, Option, changed
from llmgw.engines.memory import Workload
from llmgw.engines.node_kinds import Hardware
from llmgw.engines.on_cpu import CPU_LIMIT, on_cpu
from llmgw.engines.registry import ENGINES
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.names import EngineName
from llmgw.proto.weights import Source, Weights
from llmgw.util.errors import BadInput, Refused
from llmgw.util.readable import format_size

_CHANGES_THE_RULES = ("GGML_CUDA_", "LLAMA_ARG_")
"""Variables with which llama.cpp may keep tensors off the GPU."""


def engines_for(weights: Weights) -> tuple[EngineName, ...]:
    """Best first. A source that names a tensor type asks for the conversion, and so for llama.cpp."""
    if any(part.format == "gguf" for part in weights.parts) or Source.parse(weights.source).quant:
        return ("llamacpp",)
    return ("vllm",) if weights.unconvertible else ("vllm", "llamacpp")


def profiles_of(spec: ModelSpec, weights: Weights, hardware: Hardware) -> tuple[Profile, ...]:
    """Never empty, and each has its context, its slots and all of its arguments.

    They follow the fleet, and are no part of a version: running replicas keep their own.
    """
    return tuple(option.profile for option in options_of(spec, weights, hardware))


def options_of(spec: ModelSpec, weights: Weights, hardware: Hardware) -> list[Option]:
    """The profiles, best first, each with the nodes that it was sized for and its need."""
    work, wishes = Workload.of(weights), _wishes(spec, weights)
    if work is None:
        if not spec.profiles:
            on_gpu = hardware.gpus or not runs_on_cpu(wishes[0].engine)
            wishes = [changed(wishes[0], gpus=1) if on_gpu else wishes[0]]
        return [Option(fitting.completed(wish, SHORT_CONTEXT), None, None) for wish in wishes]
    # A profile holds lists, so it is its text that keys the caches.
    texts = tuple(wish.model_dump_json() for wish in wishes)
    if not spec.profiles:
        return list(_derived(work, texts, hardware))
    return [option for text in texts for option in _written(work, text, hardware)]


def notes_of(spec: ModelSpec, weights: Weights, hardware: Hardware) -> list[str]:
    """The dry run's remarks on memory and context."""
    work, wishes = Workload.of(weights), _wishes(spec, weights)
    if work is None:
        return ["its size or shape is unknown, so nothing is estimated"]
    options, notes = options_of(spec, weights, hardware), []
    if spec.profiles:
        asked = [wish for wish in wishes for _ in _written(work, wish.model_dump_json(), hardware)]
    else:
        asked = [wishes[0]] * len(options)
        if not any(option.kind or not option.profile.gpu_count for option in options):
            notes.append("no GPU node has both its engine and the memory; add one, or use smaller weights")
        if runs_on_cpu(wishes[-1].engine) and all(option.profile.gpu_count for option in options):
            notes.append(
                f"in a fleet with GPUs, only weights of up to {format_size(CPU_LIMIT)} fall back to the CPU; "
                "`profiles: [{gpus: 0}]` runs it there"
            )
    return notes + memory_notes.notes(work, asked, options)


def check_context(spec: ModelSpec, weights: Weights, profile: Profile) -> None:
    """Refuses a context that the model was not trained for, or that its engine would refuse."""
    work, engine = Workload.of(weights), ENGINES[profile.engine]
    if work is None or _accepts(work, profile):
        return
    if (profile.context or 0) > work.shape.max_context:
        raise BadInput(
            f"`context` is {profile.context}, but the model was trained for {work.shape.max_context} tokens; "
            f"use that or less, or scale its positions with {engine.command.LENGTHENS_CONTEXT[0]} in `args`"
        )
    # Such as VLLM_ALLOW_LONG_MAX_MODEL_LEN, which lifts the engine's own limit.
    if not any("_LONG" in name for name in spec.env):
        raise Refused(
            f"`context` is {profile.context}, but {engine.title} accepts at most "
            f"{fitting.limit_of(work, profile)} tokens for this model; use that or less"
        )


def check_fit(spec: ModelSpec, weights: Weights, hardware: Hardware) -> None:
    """Refuses a written profile that is sure not to fit its GPUs."""
    work = Workload.of(weights)
    if work is None:
        return
    if not spec.profiles or any(name.startswith(_CHANGES_THE_RULES) for name in spec.env):
        return
    for number, wish in enumerate(_wishes(spec, weights), 1):
        if wish.gpu_count and (why := written.misfit(work, wish, hardware.gpus)):
            raise Refused(f"profile {number} {why}")


def _wishes(spec: ModelSpec, weights: Weights) -> list[Profile]:
    """The written profiles, or else a bare one for each engine, joined with what the model sets."""
    engines = (spec.engine,) if spec.engine else engines_for(weights)
    return [
        changed(
            profile,
            args=spec.args + profile.args,
            context=profile.context or spec.context,
            slots=profile.slots or spec.slots,
        )
        for profile in spec.profiles or [Profile(engine=engine) for engine in engines]
    ]


def _accepts(work: Workload, profile: Profile) -> bool:
    if arguments.lengthens_context(profile, ENGINES[profile.engine].command.LENGTHENS_CONTEXT):
        return True
    # llama.cpp has no limit of its own. Its `limit_of` only caps the default.
    limit = work.shape.max_context if profile.engine == "llamacpp" else fitting.limit_of(work, profile)
    return (profile.context or 0) <= limit


@lru_cache(maxsize=4096)
def _derived(work: Workload, texts: tuple[str, ...], hardware: Hardware) -> tuple[Option, ...]:
    wishes = [Profile.model_validate_json(text) for text in texts]
    wishes = [wish for wish in wishes if _accepts(work, wish)] or wishes
    options = [option for wish in wishes for option in derive(work, wish, hardware.gpus)]
    # More slots than the default may take more GPUs. Where those are not free, the default is better than nothing.
    usual = [changed(wish, slots=None) for wish in wishes if (wish.slots or 0) > arguments.BATCHING_SLOTS]
    options += [
        option for wish in usual for option in derive(work, wish, hardware.gpus) if _is_new(option, options)
    ]
    if runs_on_cpu(wishes[-1].engine) and (not hardware.gpus or (work.gguf_size or 0) <= CPU_LIMIT):
        options += on_cpu(work, wishes[-1], hardware.hosts)
    return tuple(options or unmet(work, wishes[0], hardware.gpus))


def _is_new(option: Option, others: list[Option]) -> bool:
    """Whether it takes other GPUs, or another share of them, than each of the others."""
    own = changed(option.profile, slots=None, context=None)
    return all(own != changed(other.profile, slots=None, context=None) for other in others)


@lru_cache(maxsize=4096)
def _written(work: Workload, text: str, hardware: Hardware) -> tuple[Option, ...]:
    wish = Profile.model_validate_json(text)
    if wish.gpu_count:
        return tuple(written.on_gpus(work, wish, hardware.gpus))
    return tuple(on_cpu(work, wish, hardware.hosts))
