"""The table that a server hands to gateways."""

from typing import Literal

from pydantic import Field

from llmgw.proto.base import Message
from llmgw.proto.budgets import KeyBudget


class Dialect(Message):
    """Where an engine's API differs from the others', in the ways that a gateway must know."""

    usage_per_chunk: bool = False
    """With `continuous_usage_stats`, each chunk of a stream has the usage so far."""
    timings_per_chunk: bool = False
    """With `timings_per_token`, each chunk has timings that count the tokens so far."""
    continues_with: tuple[tuple[str, bool], ...] | None = None
    """The fields that make it go on from a last message of the assistant's. None if it cannot."""
    trims_prefill: bool = False
    """It renders that message with the model's template, which may drop the spaces at its end."""
    repeats_prefill: bool = False
    """An answer that is no stream begins with that message again."""
    completion_tokens: int | None = None
    """The `max_tokens` of a completion that gives none."""
    adapter_by: Literal["name", "suffix", "number"] = "name"
    """How a request chooses the Nth adapter: its name as `model`, `:adapterN` after the model, or N in `lora`."""
    tokenizes_chats: Literal["", "directly", "rendered"] = ""
    """Whether /tokenize takes messages directly, or once /apply-template has rendered them."""
    fetches_media: bool = False
    """It downloads any URL that a prompt gives for an image, and cannot be told not to."""
    cache_gauge: str = ""
    """The series of its /metrics that says how full its KV cache is, from 0 to 1. llama.cpp has none."""


class ReplicaBackend(Message):
    """A runner, reached over mutual TLS."""

    id: str
    node: str
    host: str
    port: int
    engine: str = ""
    slots: int = 0
    """How many requests it works on at once. 0 means no limit."""
    adapters: tuple[str, ...] = ()
    """The LoRA adapters that it has loaded, in the engine's order."""
    version: str = ""
    """Equal for replicas of one version of the model. Only such a one may continue another's answer."""
    context: int | None = None
    no_tools: str = ""
    """Why it cannot call tools, if it cannot."""
    no_seed: str = ""
    """Why it would ignore a request's seed, if it would."""


class EndpointBackend(Message):
    """A server that llmgw does not run."""

    id: str
    url: str
    """The base URL, with its `/v1` and no final slash."""
    api_key: str | None = Field(None, repr=False)
    model: str | None = None
    """Replaces the request's `model` when set."""
    slots: int = 0


class Route(Message):
    """Tells gateways the names of one model, and where its requests can go."""

    model: str
    created: int
    aliases: list[str] = Field(default_factory=list)
    adapters: list[str] = Field(default_factory=list)
    wakes: bool = False
    """While it has no backend, a waiting request makes the server start one."""
    replicas: list[ReplicaBackend] = Field(default_factory=list)
    doubted: list[str] = Field(default_factory=list)
    """The replicas that the server cannot reach. A gateway may still, so it finds out for itself."""
    endpoints: list[EndpointBackend] = Field(default_factory=list)
    apis: list[str] | None = None
    """What the endpoints speak, if not every API."""
    task: str | None = None
    context: int | None = None
    """The least of its replicas'."""
    token_ids: bool = False
    """Its embeddings may be asked for by token ids."""
    why_empty: str = ""
    """What a client is told while there is no backend."""


class KeyEntry(Message):
    """Tells gateways one API key's digest and limits."""

    name: str
    sha256: str
    models: list[str] | None = None
    """Names or aliases. None allows all."""
    expires_at: float | None = None
    suspended: bool = False
    """`expires_at` is when its account was suspended, and will be taken back if its holder signs in again."""
    rpm: int | None = None
    tpm: int | None = None
    concurrent: int | None = None
    group: str | None = None
    """The one that it charges."""
    budgets: list[KeyBudget] = Field(default_factory=list)
    """Its own, its account's and its group's."""


class RouteTable(Message):
    """All the routes and keys that a gateway needs to serve."""

    revision: int = 0
    """Rises with each change. A restore can lower it, so it is compared only within one connection."""
    routes: list[Route] = Field(default_factory=list)
    keys: list[KeyEntry] = Field(default_factory=list)
    dialects: dict[str, Dialect] = Field(default_factory=dict)
    """By engine. A backend of no known engine is asked only what every OpenAI-compatible server takes."""
    provisional: bool = False
    """From a restored store that waits to be confirmed. A table that a gateway has already is newer."""
    servers: list[str] = Field(default_factory=list)
    """The servers that a gateway may also try."""
    keys_withheld: bool = False
    """It lacks the keys of a restored backup, since some may have been revoked after that was taken."""


class TablePiece(RouteTable):
    """Part of a whole table, or of a change to one. A gateway applies the pieces together, at the last.

    `routes` and `keys` are added or replaced. The table's other fields count only in a `first` piece. With
    the defaults, a plain `RouteTable` reads as a whole table in one piece.
    """

    first: bool = True
    """It begins a whole table."""
    last: bool = True
    removed_routes: list[str] = Field(default_factory=list)
    """By model."""
    removed_keys: list[str] = Field(default_factory=list)
    """By digest."""
    heartbeats: bool = False
    """While the table is current, an empty change follows every second."""
    revoked: bool = False
    """The gateway's certificate is revoked, so it must give up its table."""
