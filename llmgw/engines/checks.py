"""What `apply` refuses, so that a model which cannot start is found out before its weights are copied."""

from collections import defaultdict

from llmgw.engines import loadable
from llmgw.engines.node_kinds import Hardware
from llmgw.engines.parsers import with_model_args
from llmgw.engines.profiles import check_context, check_fit, profiles_of
from llmgw.engines.registry import ENGINES
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.weights import Weights
from llmgw.util.errors import BadInput, Refused

_TRUST = "--trust-remote-code"


class Versions:
    """The versions of each engine that the fleet has, or is to get."""

    def __init__(self) -> None:
        self._anywhere: defaultdict[str, set[str]] = defaultdict(set)
        self._on_gpus: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, engine: str, version: str, *, on_gpus: bool) -> None:
        self._anywhere[engine].add(version)
        if on_gpus:
            self._on_gpus[engine].add(version)

    def of(self, engine: str) -> set[str]:
        return self._anywhere[engine]

    def for_profile(self, profile: Profile) -> set[str]:
        """A build for GPUs may be older than the CPU's."""
        if profile.gpu_count and self._on_gpus[profile.engine]:
            return self._on_gpus[profile.engine]
        return self.of(profile.engine)


def _engine_of_args(spec: ModelSpec) -> str:
    return spec.engine or spec.profiles[0].engine


def tidied(spec: ModelSpec) -> ModelSpec:
    """The same model, with each word of its `args` as an item of its own.

    Recipes have `--trust-remote-code`. It becomes the model's key, without which no code would be fetched.
    """
    trusted = spec.trust_remote_code

    def tidy(engine: str, args: list[str]) -> list[str]:
        nonlocal trusted
        words = ENGINES[engine].command.FLAGS.tidy(args)
        trusted = trusted or _TRUST in words
        return [word for word in words if word != _TRUST]

    args = tidy(_engine_of_args(spec), spec.args) if spec.args else []
    profiles = [each.model_copy(update={"args": tidy(each.engine, each.args)}) for each in spec.profiles]
    return spec.model_copy(update={"args": args, "profiles": profiles, "trust_remote_code": trusted})


def check_settings(spec: ModelSpec, versions: Versions) -> None:
    """What can be told without the weights."""
    if spec.args:
        engine = _engine_of_args(spec)
        ENGINES[engine].command.FLAGS.check(spec.args, versions.of(engine))
    for profile in spec.profiles:
        command = ENGINES[profile.engine].command
        command.check(spec, with_model_args(spec, profile.engine, profile))
        command.FLAGS.check(profile.args, versions.for_profile(profile))


def check_with_weights(spec: ModelSpec, weights: Weights, hardware: Hardware, versions: Versions) -> None:
    named = {spec.engine} if spec.engine else {profile.engine for profile in spec.profiles}
    for engine in sorted(named):
        if why := loadable.refusal(engine, spec, weights, versions.of(engine)):
            raise Refused(why)
    if weights.unconvertible and not named and not hardware.gpus:
        raise Refused(f"{weights.unconvertible}. vLLM needs no conversion, but no node has a GPU")
    if weights.format == "safetensors" and weights.shape is None and not spec.profiles:
        raise BadInput(
            "its config.json does not give the layers and heads under names that llmgw knows, so its memory "
            "cannot be estimated; give it `profiles`, such as [{engine: vllm, gpus: 1}]"
        )
    for profile in profiles_of(spec, weights, hardware):
        if why := loadable.refusal(profile.engine, spec, weights, versions.for_profile(profile)):
            raise Refused(why)
        ENGINES[profile.engine].command.check(spec, profile)
        check_context(spec, weights, profile)
        _check_heads(weights, profile)
    check_fit(spec, weights, hardware)


def _check_heads(weights: Weights, profile: Profile) -> None:
    heads = weights.shape.heads if weights.shape else 0
    tensor = ENGINES[profile.engine].command.layout(profile).tensor
    if heads % tensor:
        sizes = ", ".join(str(size) for size in range(1, 17) if heads % size == 0)
        raise BadInput(
            f"its {heads} attention heads cannot be divided among {tensor} GPUs; make `gpus`, or the "
            f"tensor-parallel size in `args`, one of {sizes}"
        )
