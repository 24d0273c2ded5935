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
    """The engine. `vllm` and `sglang` need GPUs and safetensors. Default: the model's, else `llamacpp`."""
    nodes: int = Field(1, ge=1, le=256)
    """How many nodes one replica spans. They must share a fabric."""
    gpus: int | None = Field(None, ge=0, le=64)
    """GPUs on each node. `0` runs llama.cpp on the CPU. Default: 1, or 0 for llama.cpp with neither `gpu_class` nor
    `gpu_memory`."""
    gpu_class: str | None = None
    """The GPU's model without its memory size or form factor, such as `h100`, `l40s`, `rtx4070ti` or `rtx6000ada`.
    Default: any."""
    gpu_memory: Size | None = None
    """The share of each GPU that a replica takes, so that others can use the rest. Default: the whole GPU."""
    memory: Size | None = None
    """Host memory to reserve on each node. Default: estimated for a profile without GPUs, else none."""
    power: Power | None = None
    """What a replica draws on each node. Default: its GPUs' power limits."""
    keep_within: Literal["site", "room", "row", "rack", "pdu"] | None = None
    """Keeps all of a replica's nodes in one domain of this kind."""
    selector: dict[str, str] = Field(default_factory=dict)
    """Labels that a node must have."""
    args: Arguments = Field(default_factory=list)
    """More arguments for the engine, which follow the model's."""
    context: Context | None = None
    """Tokens per request. Default: the model's `context`."""
    slots: Slots | None = None
    """Requests that the engine works on at a time. Default: the model's `slots`."""

    @property
    def gpu_count(self) -> int:
        if self.gpus is not None:
            return self.gpus
        on_cpu = self.engine == "llamacpp" and self.gpu_class is None and self.gpu_memory is None
        return 0 if on_cpu else 1


class ReplicaRange(Settings):
    """The least and most replicas of a model that scales on its load."""

    min: Count = 1
    """The model starts with this many replicas, or with `keep_serving` if that is more."""
    max: Count
    """The most replicas that it gets."""
    target: int | None = Field(None, ge=1, le=100_000)
    """Running and waiting requests for each replica, over all gateways. Default: its slots, up to 32."""
    up_after: Duration = 10.0
    """The model grows once its load has been above the target for this long."""
    down_after: Duration = 300.0
    """The model shrinks once fewer replicas would have been at most 75% full for this long. It goes to zero only if
    there was no request."""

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
    """A model, as an operator writes it in a models file."""

    name: Name
    """What clients ask for, in up to 200 printable characters."""
    aliases: list[Name] = Field(default_factory=list, max_length=100)
    """More names that clients may ask for. None may be another model's name or alias."""
    source: SourceText | None = None
    """Where the weights are: `hf:ORG/REPO[@REVISION][:QUANT]`, `file:/path` or `shared:/path`."""
    replicas: Count | ReplicaRange = 1
    """How many replicas to run, or a range within which the model scales on load."""
    context: Context | None = None
    """Tokens per request. Default: the model's own limit, or as much as fits."""
    slots: Slots | None = None
    """Requests that each replica or endpoint works on at a time. Further ones wait at the gateway. A change
    restarts nothing: gateways follow it at once, and an engine when its replica is next replaced. llama.cpp gets
    more than 4 only from `--parallel` in `args`. Default: 4 for llama.cpp, 256 for SGLang and for each
    data-parallel rank of vLLM, and no limit for an endpoint."""
    priority: int = Field(0, ge=-(10**6), le=10**6)
    """Models of a higher priority are placed first, and may stop replicas of a lower one to make room."""
    keep_serving: Count = 0
    """No drain, lend, update or fall in load takes the model below this many replicas, unless you give
    `--deadline`, `--force` or `--yes`."""
    engine: EngineName | None = None
    """The only engine that runs the model. SGLang is used only if you name it. Default: chosen from the weights."""
    args: Arguments = Field(default_factory=list)
    """Arguments for the engine, as a list or as one text in a shell's quoting. They need an `engine`, and win over
    what llmgw derives. Operators can read them, so put secrets in `env`."""
    env: dict[Annotated[str, AfterValidator(_check_variable)], Value] = Field(
        default_factory=dict, max_length=100, repr=False
    )
    """Variables for the engine, which gets none of its node's. Those that choose its GPUs, its home or its keys are
    refused. No listing, export, event or workflow history shows a value. Logs show `${NAME}` for a value of 8 or
    more characters, for one of 4 or more whose name has `TOKEN`, `KEY`, `SECRET`, `PASS`, `AUTH` or `CREDENTIAL` in
    it, and for any value that follows its name."""
    task: Task | None = None
    """What the model does. `embed` also makes embeddings with a model that generates. A model with no scoring head,
    such as Qwen3-Reranker, can `rerank` only on vLLM with `--hf-overrides`. Default: what the weights say."""
    tool_parser: ParserName | None = None
    """The engine's name for its parser of tool calls, or `none`. SGLang also takes `auto`. llama.cpp builds its own
    from the chat template, and with `none` parses no reasoning either. Default: derived from the architecture and
    the chat template."""
    reasoning_parser: ParserName | None = None
    """The engine's name for its parser of reasoning. `none` leaves the reasoning in the answer. llama.cpp takes
    `auto`, `deepseek` and `deepseek-legacy`. Default: derived like `tool_parser`."""
    trust_remote_code: bool = False
    """Fetches the repository's Python files, and lets the engine run them on your nodes."""
    adapters: dict[Name, SourceText] = Field(default_factory=dict, max_length=64)
    """The source of each LoRA adapter, by the name that clients ask for. Every replica loads them all, and their
    requests share the model's slots, queue and usage."""
    profiles: list[Profile] = Field(default_factory=list)
    """Ways to run the model, best first. Each is used until no more replicas fit it. Default: derived from the
    weights and the fleet's GPUs."""
    endpoints: list[Annotated[str, AfterValidator(_check_endpoint)]] = Field(default_factory=list)
    """In place of `source`, the base URLs of servers that llmgw routes to and does not run. Their certificates are
    checked against the system's authorities or `SSL_CERT_FILE`."""
    api_key: str | None = Field(None, pattern=r"^[!-~]+$", repr=False)
    """The key that the endpoints want."""
    upstream_model: Name | None = None
    """What the endpoints call this model. Default: its `name`."""
    apis: list[Literal["chat", "responses", "messages"]] | None = None
    """What the endpoints speak. The gateway serves the others with their chat completions. Default: all three."""
    token_ids: bool = False
    """Lets embeddings be asked for by token ids. Ids from another tokenizer, which LangChain sends by default, give
    wrong vectors."""

    @model_validator(mode="after")
    def _run_or_routed(self) -> Self:
        if self.endpoints and (self.source or self.profiles):
            raise ValueError(
                "`endpoints` are servers that llmgw does not run; remove `source` and `profiles`"
            )
        if self.endpoints and (given := [key for key in _OF_AN_ENGINE if getattr(self, key)]):
            raise ValueError(f"`endpoints` are servers that llmgw does not run; remove `{given[0]}`")
        if not self.endpoints and (self.api_key or self.upstream_model or self.apis):
            raise ValueError("`api_key`, `upstream_model` and `apis` belong with `endpoints`")
        if self.apis is not None and "chat" not in self.apis:
            raise ValueError(
                "`apis` must have `chat`, with which the others are served; write `apis: [chat]`"
            )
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
    """The contents of a models file."""

    models: ModelList
