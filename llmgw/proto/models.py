"""`models.yaml`: what the operator wants served."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from llmgw.proto.base import Settings
from llmgw.proto.names import EngineName, Name
from llmgw.proto.units import Duration, Power, Size
from llmgw.proto.weights import Source, Task

MAX_REPLICAS = 10_000
Count = Annotated[int, Field(ge=0, le=MAX_REPLICAS)]


def _check_source(text: str) -> str:
    Source.parse(text)
    return text


def _check_endpoint(url: str) -> str:
    parts = urlsplit(url)
    plain = url.isascii() and url.isprintable() and " " not in url
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not plain:
        raise ValueError(f"{url!r} is not a base URL such as http://host:8000/v1")
    if parts.username or parts.query or parts.fragment:
        raise ValueError("an endpoint takes no user, password or query; give its key as `api_key`")
    return url.rstrip("/")


def _check_text(text: str) -> str:
    if "\0" in text:
        raise ValueError("it cannot hold a NUL character")
    return text


def _check_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", name):
        # It is not quoted, because `TOKEN=secret` is the usual mistake.
        raise ValueError("a variable's name has only letters, digits and underscores; write NAME: value")
    return name


def _check_value(value: str) -> str:
    if not value:
        # In `{A: x,y}`, YAML takes `y` for another name.
        raise ValueError("a variable needs a value; if the one before it holds a comma, put that in quotes")
    return _check_text(value)


def _listed(given: object) -> object:
    """Arguments may be one line of text, which `apply` splits as a shell would."""
    items = [given] if isinstance(given, str) else given
    if isinstance(items, dict) or (
        isinstance(items, list) and any(isinstance(i, dict | list) for i in items)
    ):
        raise ValueError(
            "write flags and their values as a list, such as [--dtype, half], and put JSON in single quotes, "
            """such as [--speculative-config, '{"method": "mtp"}']"""
        )
    return items


Value = Annotated[str, Field(max_length=2**16), AfterValidator(_check_value)]
Arguments = Annotated[list[Annotated[str, AfterValidator(_check_text)]], BeforeValidator(_listed)]
Context = Annotated[int, Field(ge=16, le=2**24)]
Slots = Annotated[int, Field(ge=1, le=100_000)]
SourceText = Annotated[str, AfterValidator(_check_source)]
ParserName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]


class Profile(Settings):
    """One way to run a model. `gpus`, `memory` and `power` are per node, `gpu_memory` is per GPU."""

    engine: EngineName = "llamacpp"
    nodes: int = Field(1, ge=1, le=256)
    gpus: int | None = Field(None, ge=0, le=64)
    gpu_class: str | None = None
    gpu_memory: Size | None = None
    """Left out, the profile takes its GPUs whole."""
    memory: Size | None = None
    """Host memory. Left out, it is estimated from the weights for a profile without GPUs."""
    power: Power | None = None
    keep_within: Literal["site", "room", "row", "rack", "pdu"] | None = None
    selector: dict[str, str] = Field(default_factory=dict)
    args: Arguments = Field(default_factory=list)
    context: Context | None = None
    """Tokens per request. Left out, it is the model's, or else what fits."""
    slots: Slots | None = None
    """Requests that the engine works on at a time. Left out, it is the model's, or else the engine's default."""

    @property
    def gpu_count(self) -> int:
        if self.gpus is not None:
            return self.gpus
        on_cpu = self.engine == "llamacpp" and self.gpu_class is None and self.gpu_memory is None
        return 0 if on_cpu else 1


class ReplicaRange(Settings):
    min: Count = 1
    max: Count
    target: int | None = Field(None, ge=1, le=100_000)
    """Requests at a time for each replica. Default: its slots, up to 32."""
    up_after: Duration = 10.0
    down_after: Duration = 300.0

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


_OF_AN_ENGINE = (
    "engine",
    "args",
    "env",
    "task",
    "adapters",
    "tool_parser",
    "reasoning_parser",
    "trust_remote_code",
)


class ModelSpec(Settings):
    name: Name
    aliases: list[Name] = Field(default_factory=list, max_length=100)
    source: SourceText | None = None
    replicas: Count | ReplicaRange = 1
    context: Context | None = None
    """Tokens per request. Default: the model's own limit, or what fits."""
    slots: Slots | None = None
    """Requests that a gateway gives each replica or endpoint at a time. Default: what the engine takes."""
    priority: int = Field(0, ge=-(10**6), le=10**6)
    keep_serving: Count = 0
    engine: EngineName | None = None
    """The only engine that runs it."""
    args: Arguments = Field(default_factory=list)
    """They come before each profile's own."""
    env: dict[Annotated[str, AfterValidator(_check_variable)], Value] = Field(
        default_factory=dict, max_length=100, repr=False
    )
    """Any value may be a secret."""
    task: Task | None = None
    tool_parser: ParserName | None = None
    """Default: derived from the weights. `none` turns it off."""
    reasoning_parser: ParserName | None = None
    trust_remote_code: bool = False
    adapters: dict[Name, SourceText] = Field(default_factory=dict, max_length=64)
    """The source of each LoRA adapter, by the name that clients call it by."""
    profiles: list[Profile] = Field(default_factory=list)
    endpoints: list[Annotated[str, AfterValidator(_check_endpoint)]] = Field(default_factory=list)
    api_key: str | None = Field(None, pattern=r"^[!-~]+$", repr=False)
    upstream_model: Name | None = None
    """What the endpoints call this model, where that differs from `name`."""

    @model_validator(mode="after")
    def _run_or_routed(self) -> Self:
        if self.endpoints and (self.source or self.profiles):
            raise ValueError(
                "`endpoints` are servers that llmgw does not run; remove `source` and `profiles`"
            )
        if self.endpoints and (given := [key for key in _OF_AN_ENGINE if getattr(self, key)]):
            raise ValueError(f"`endpoints` are servers that llmgw does not run; remove `{given[0]}`")
        if not self.endpoints and (self.api_key or self.upstream_model):
            raise ValueError("`api_key` and `upstream_model` belong with `endpoints`")
        if not (self.endpoints or self.source or self.profiles):
            raise ValueError("a model needs a `source`, such as hf:ORG/REPO, or `endpoints`")
        return self

    @field_validator("profiles")
    @classmethod
    def _of_the_models_engine(cls, profiles: list[Profile], info: ValidationInfo) -> list[Profile]:
        if (engine := info.data.get("engine")) is None:
            return profiles
        for profile in profiles:
            if "engine" in profile.model_fields_set and profile.engine != engine:
                raise ValueError(f"the model's `engine` is {engine}, but a profile names {profile.engine}")
        return [profile.model_copy(update={"engine": engine}) for profile in profiles]

    @model_validator(mode="after")
    def _args_have_an_engine(self) -> Self:
        if self.args and not self.engine and len({profile.engine for profile in self.profiles}) != 1:
            raise ValueError(
                "each engine has flags of its own, so `args` need an `engine`, such as `engine: vllm`"
            )
        return self

    @property
    def engine_settings(self) -> dict[str, object]:
        """What a replica starts with, besides its files. A change of any makes a new version."""
        return {
            key: getattr(self, key) for key in ("context", "profiles", *_OF_AN_ENGINE) if key != "adapters"
        }

    @property
    def wanted(self) -> int:
        """With a range, the least."""
        if self.endpoints:
            return 0
        if isinstance(self.replicas, int):
            return self.replicas
        return max(self.replicas.min, min(self.keep_serving, self.replicas.max))

    @property
    def range(self) -> ReplicaRange | None:
        return None if self.endpoints or isinstance(self.replicas, int) else self.replicas


def check_unique(models: list[ModelSpec]) -> list[ModelSpec]:
    seen: set[str] = set()
    for model in models:
        if model.name in seen:
            raise ValueError(f"two models are named {model.name!r}; rename or remove one")
        seen.add(model.name)
    meant: dict[str, str] = {}
    for model in models:
        for alias in model.aliases:
            if alias in seen:
                raise ValueError(f"{alias!r} is a model's name, so it cannot be an alias of {model.name!r}")
            if meant.get(alias) == model.name:
                raise ValueError(f"{model.name!r} lists the alias {alias!r} twice; remove one")
            if alias in meant:
                raise ValueError(
                    f"{alias!r} is an alias of both {meant[alias]!r} and {model.name!r}; remove one"
                )
            meant[alias] = model.name
    taken = seen | meant.keys()
    for model in models:
        if both := sorted(taken & model.adapters.keys()):
            raise ValueError(
                f"the adapter {both[0]!r} of {model.name!r} has the name of a model, an alias or another "
                "adapter; rename one"
            )
        taken |= model.adapters.keys()
    return models


ModelList = Annotated[list[ModelSpec], AfterValidator(check_unique)]


class ModelsFile(Settings):
    models: ModelList
