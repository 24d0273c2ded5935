"""What `apply --dry-run` says of how a model would run."""

from llmgw.engines.fitting import Option
from llmgw.engines.launch import MOST_OF_WHAT_IS_FREE, Setting, fraction
from llmgw.engines.node_kinds import Hardware
from llmgw.engines.profiles import notes_of, options_of
from llmgw.engines.registry import ENGINES
from llmgw.proto.calls import Rendezvous, ShardSpec
from llmgw.proto.estimate import Estimate, ProfileEstimate
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.weights import Weights

_FIRST_PORT = 61000


def as_launched(spec: ModelSpec, weights: Weights, profile: Profile, capability: str | None) -> Profile:
    """The profile that a node is given. The operator's `args` come last, so that they win."""
    derived = ENGINES[profile.engine].command.model_args(spec, weights, profile, capability)
    return profile.model_copy(update={"args": derived + profile.args})


def estimate(spec: ModelSpec, weights: Weights, hardware: Hardware) -> Estimate:
    entries, notes = [], notes_of(spec, weights, hardware)
    for option in options_of(spec, weights, hardware):
        profile, engine = option.profile, ENGINES[option.profile.engine]
        assert profile.context, "a complete profile has a context"
        parsers = engine.parsers.choose(spec, weights, profile)
        if parsers.no_tools:
            notes.append(f"it cannot call tools: {parsers.no_tools}")
        entries.append(
            ProfileEstimate(
                profile=profile,
                need=option.need,
                context=profile.context,
                slots=engine.command.slots(profile),
                tool_parser=parsers.tool,
                reasoning_parser=parsers.reasoning,
                command=_command(spec, weights, option, profile.context),
            )
        )
    return Estimate(
        task=weights.task,
        context=entries[0].context,
        derived=not spec.profiles,
        profiles=entries,
        notes=list(dict.fromkeys(notes)),
    )


def _command(spec: ModelSpec, weights: Weights, option: Option, context: int) -> list[str]:
    """The first rank's, with words in capitals for the paths and addresses that only its node will know."""
    engine, kind = ENGINES[option.profile.engine], option.kind
    profile = as_launched(spec, weights, option.profile, kind.capability if kind else None)
    gpu_size = kind.memory if kind and kind.memory else profile.gpu_memory
    meeting = Rendezvous(host="FIRST_NODE", port=_FIRST_PORT, own_address="FIRST_NODE")
    shard = ShardSpec(
        replica="dry-run",
        node="NODE",
        model=spec.name,
        task=weights.task,
        context=context,
        profile=profile,
        gpus=list(range(profile.gpu_count)),
        load_timeout=0,
        backoff=0,
        finish_streams=0,
        rendezvous=meeting if profile.nodes > 1 else None,
    )
    setting = Setting(
        program=engine.builds.PROGRAM.removeprefix("bin/"),
        weights="WEIGHTS",
        home="HOME",
        projector="PROJECTOR" if weights.projector else None,
        lora_adapters={name: f"ADAPTER_{n}" for n, name in enumerate(sorted(weights.adapters), 1)},
        gpu_size=gpu_size,
        port=_FIRST_PORT,
    )
    launch = engine.command.launch(shard, setting)
    if launch.share_of_free and gpu_size:
        flag, share = launch.share_of_free
        return [*launch.command, flag, fraction(share, gpu_size, MOST_OF_WHAT_IS_FREE)]
    return launch.command
